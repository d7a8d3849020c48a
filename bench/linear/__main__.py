"""Times one CPU linear in each format, against float, ATen, ONNX Runtime, bitsandbytes and the memory bandwidth.

Exits non-zero if a target is missed. bitsandbytes is in the `peers` extra. ONNX Runtime runs in a separate environment,
which `make bench` creates.
"""

import argparse
import contextlib
import shutil
import sys

import torch
from torch import nn

from qfx.formats import FORMATS
from qfx.measure import describe_machine, time_interleaved

from .contenders import (
    REPOSITORY_ROOT,
    create_aten_contenders,
    create_bandwidth_contenders,
    create_bitsandbytes_contenders,
    create_float_contenders,
    create_onnx_contenders,
    create_qfx_module_contenders,
    create_qfx_op_contenders,
)
from .targets import (
    IRREGULAR_ROW_COUNTS,
    IRREGULAR_SHAPES,
    LLAMA_SHAPES,
    MIN_ATEN_SPEEDUPS,
    ROW_COUNTS,
    SQUARE_SHAPE,
    compute_speedups,
)

DEFAULT_ONNX_PYTHON = REPOSITORY_ROOT / ".venv-onnx" / "bin" / "python"


def parse_options():
    parser = argparse.ArgumentParser(prog="python -m bench.linear", description=__doc__)
    add = parser.add_argument
    add("--shape", type=int, nargs=2, metavar=("N", "K"), help="default: Llama-3-8B's shapes and five irregular ones")
    add("--rows", type=int, nargs="+", metavar="M")
    add("--dtype", choices=["float32", "bfloat16", "float16"], default="float32", help="of qfx's inputs and outputs")
    add("--formats", nargs="+", choices=FORMATS, default=list(FORMATS))
    add("--seconds", type=float, default=0.15, help="the duration of each measurement")
    add("--rotate-mb", type=int, default=256, help="the total size of a weight's copies; must exceed the CPU caches")
    add("--onnx-python", metavar="PATH", help="an interpreter with onnx and onnxruntime; default: .venv-onnx's")
    options = parser.parse_args()
    if options.onnx_python and not shutil.which(options.onnx_python):
        parser.error(f"--onnx-python={options.onnx_python} is not an executable")
    options.onnx_python = shutil.which(options.onnx_python or DEFAULT_ONNX_PYTHON)
    options.rotation_bytes = options.rotate_mb << 20
    return options


def create_contenders(shape, options, exit_stack):
    (n, k), rotation_bytes = shape, options.rotation_bytes
    linear = nn.Linear(k, n, bias=False, dtype=getattr(torch, options.dtype))
    matrix = linear.weight.detach().float()
    contenders = create_float_contenders(matrix, rotation_bytes) | create_aten_contenders(matrix, rotation_bytes)
    if options.onnx_python and shape not in IRREGULAR_SHAPES:
        contenders |= create_onnx_contenders(matrix, rotation_bytes, options.onnx_python, exit_stack)
    if shape not in IRREGULAR_SHAPES + LLAMA_SHAPES[1:]:  # bitsandbytes is too slow to time at every shape
        contenders |= create_bitsandbytes_contenders(matrix, rotation_bytes)
    contenders |= create_qfx_op_contenders(linear, options.formats, rotation_bytes)
    if shape == SQUARE_SHAPE:
        formats = [format for format in options.formats if format in MIN_ATEN_SPEEDUPS]
        contenders |= create_qfx_module_contenders(linear, formats, rotation_bytes)
    return contenders


def measure_problem(shape, m, contenders, bandwidth_contenders, duration_seconds):
    """Prints the table for `shape` and `m` rows. Returns a message for each missed target."""
    (n, k), missed_targets = shape, []
    if m == 1:
        contenders = contenders | bandwidth_contenders
    x = torch.randn(m, k)
    functions = {name: contender.bind_input(x) for name, contender in contenders.items()}
    call_seconds = time_interleaved(functions, duration_seconds, round_count=5 if m < 256 else 2)
    seconds_by_name = {name: contenders[name].get_matmul_seconds(seconds) for name, seconds in call_seconds.items()}
    byte_rates = {name: contenders[name].byte_count / seconds for name, seconds in seconds_by_name.items()}
    bandwidth = max(byte_rates.get(name, 0) for name in bandwidth_contenders)
    print(f"\n{f'N={n} K={k} M={m}':<22}{'ms':>9}{'GB/s':>7}  speedup over")
    for name, seconds in seconds_by_name.items():
        line = f"{name:<22}{seconds * 1e3:9.3f}{byte_rates[name] / 1e9:7.1f}"
        if name.split()[0] in FORMATS:
            speedups = compute_speedups(name, shape, m, seconds_by_name, contenders[name].byte_count, bandwidth)
            for baseline, (speedup, target) in speedups.items():
                line += f"  {baseline} {speedup:.2f}"
                if speedup < target:
                    message = f"{name} at {shape}, M={m}, is {speedup:.2f}x {baseline}; the target is {target}x"
                    missed_targets.append(message)
        print(line, flush=True)
    return missed_targets


def measure_shape(shape, options, bandwidth_contenders):
    """Prints one table per row count. Returns a message for each missed target."""
    missed_targets = []
    with contextlib.ExitStack() as exit_stack:
        contenders = create_contenders(shape, options, exit_stack)
        for m in options.rows or (IRREGULAR_ROW_COUNTS if shape in IRREGULAR_SHAPES else ROW_COUNTS):
            missed_targets += measure_problem(shape, m, contenders, bandwidth_contenders, options.seconds)
    return missed_targets


@torch.no_grad()
def main():
    options, missed_targets = parse_options(), []
    print(describe_machine())
    if not options.onnx_python:
        print(f"Skipping ONNX Runtime and its target: {DEFAULT_ONNX_PYTHON} does not exist. `make bench` creates it.")
    bandwidth_contenders = create_bandwidth_contenders(options.rotation_bytes)
    for shape in [tuple(options.shape)] if options.shape else LLAMA_SHAPES + IRREGULAR_SHAPES:
        missed_targets += measure_shape(shape, options, bandwidth_contenders)
    sys.exit("\n".join(missed_targets) or None)


if __name__ == "__main__":
    main()
