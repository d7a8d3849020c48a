"""The problem sizes, and qfx's minimum speedups on them. bench/README.md lists the targets that it misses."""

from typing import NamedTuple

from qfx.formats import FORMATS

# Shapes are (n, k).
SQUARE_SHAPE = (4096, 4096)
LLAMA_SHAPES = [SQUARE_SHAPE, (1024, 4096), (14336, 4096), (4096, 14336)]  # Llama-3-8B
IRREGULAR_SHAPES = [(256, 256), (257, 257), (1000, 999), (3001, 300), (320, 2500)]
ROW_COUNTS, IRREGULAR_ROW_COUNTS = [1, 8, 32, 512], [1, 3, 8, 13, 32, 512]

# Over float32 and bfloat16, where n and k are at least 256.
MIN_FLOAT_SPEEDUPS = dict.fromkeys(FORMATS, 1.0) | {"fp8": 0.9}
# Of a whole module at SQUARE_SHAPE, over ATen's kernel of the same bit width.
MIN_ATEN_SPEEDUPS = {"int8": 1.4, "int4": 2.0}
# At LLAMA_SHAPES and m=1.
MIN_BANDWIDTH_FRACTION = 0.85
# At LLAMA_SHAPES and m>1: int4 over ONNX Runtime's fastest block size, and int8 over the faster of float32 and ATen.
MIN_ONNX_SPEEDUP, MIN_INT8_SPEEDUP = 2.0, 1.7


class Speedup(NamedTuple):
    value: float
    target: float  # 0 if no target applies


def compute_speedups(name, shape, m, seconds_by_name, byte_count, bandwidth):
    """Returns the `Speedup` of the qfx contender `name` by baseline. `bandwidth` is in bytes per second."""
    format, _, module_mode = name.partition(" ")
    seconds, is_module = seconds_by_name[name], bool(module_mode)
    is_llama_op = shape in LLAMA_SHAPES and not is_module
    is_llama_batch = is_llama_op and m in ROW_COUNTS[1:]
    float_target = MIN_FLOAT_SPEEDUPS[format] if min(shape) >= 256 and not is_module else 0
    speedups = {dtype: Speedup(seconds_by_name[dtype] / seconds, float_target) for dtype in ("float32", "bfloat16")}
    if aten_seconds := seconds_by_name.get(f"ATen int{FORMATS[format].bits}"):
        speedups["ATen"] = Speedup(aten_seconds / seconds, MIN_ATEN_SPEEDUPS[format] if is_module else 0)
    if m == 1:
        speedups["bandwidth"] = Speedup(byte_count / seconds / bandwidth, MIN_BANDWIDTH_FRACTION if is_llama_op else 0)
    onnx_seconds = [value for peer, value in seconds_by_name.items() if peer.startswith("ONNX")]
    if format == "int4" and onnx_seconds:
        speedups["ONNX Runtime"] = Speedup(min(onnx_seconds) / seconds, MIN_ONNX_SPEEDUP if is_llama_batch else 0)
    if format == "int8" and aten_seconds and is_llama_batch:
        baseline_seconds = min(seconds_by_name["float32"], aten_seconds)
        speedups["float32 and ATen"] = Speedup(baseline_seconds / seconds, MIN_INT8_SPEEDUP)
    return speedups
