"""The implementations that the benchmark times. Each `create_*_contenders` function returns a dict by name."""

import copy
import functools
import importlib.util
import itertools
import math
import pathlib
import statistics
from dataclasses import replace

import torch
import torch.nn.functional as F
from torch import nn

import qfx
from qfx.kernels import build
from qfx.kernels.cpp.layout import copy_to_huge_pages
from qfx.ops.linear import run_linear

from ..common.worker import Worker

REPOSITORY_ROOT = pathlib.Path(__file__).resolve().parents[2]
GROUP_SIZE = 64
ONNX_BLOCK_SIZES = (GROUP_SIZE, 128, 256)  # smaller blocks are slower
MAX_COPY_COUNT = 1024


def _get_copy_count(byte_count, rotation_bytes):
    return min(max(2, math.ceil(rotation_bytes / byte_count)), MAX_COPY_COUNT)


class Contender:
    """Calls `function(x, weight)` on copies of a weight in rotation, so that each call misses the CPU caches.

    `byte_count` is the size of one copy, and `rotation_bytes` that of all copies together.
    """

    def __init__(self, create_copy, byte_count, function, rotation_bytes, dtype=torch.float32):
        self.byte_count, self._function, self._dtype = byte_count, function, dtype
        self._weights = itertools.cycle([create_copy() for _ in range(_get_copy_count(byte_count, rotation_bytes))])

    @classmethod
    def from_weight(cls, weight, *arguments, **keywords):
        return cls(lambda: copy.deepcopy(weight), *arguments, **keywords)

    def bind_input(self, x):
        """Returns the zero-argument function to time."""
        x = x.to(self._dtype)
        return lambda: self._function(x, next(self._weights))

    def get_matmul_seconds(self, call_seconds):
        """Returns the seconds per matmul, given the median seconds per call of the bound function."""
        return call_seconds


class OnnxContender:
    """`Contender`'s interface for ONNX Runtime. The worker times each run itself, which excludes the IPC latency."""

    def __init__(self, worker, byte_count):
        self.byte_count, self._worker, self._samples = byte_count, worker, []

    def bind_input(self, x):
        self._worker.call("prepare_input", len(x))
        self._samples.clear()
        return lambda: self._samples.append(self._worker.call("measure_matmul"))

    def get_matmul_seconds(self, call_seconds):
        return statistics.median(self._samples[1:])  # the first call is the warm-up


def create_qfx_op_contenders(linear, formats, rotation_bytes):
    """Calls qfx's matmul without a module around it, as the peers' ops are called."""
    return {format: _create_qfx_op_contender(linear, format, rotation_bytes) for format in formats}


def _create_qfx_op_contender(linear, format, rotation_bytes):
    n, k = linear.weight.shape
    # Speed does not depend on the values, so one tile of 16 quantized rows is repeated.
    tile = qfx.quantize(nn.Linear(k, 16, bias=False), format).weight
    packed_spec = replace(tile.packing, spec=replace(tile.packing.spec, shape=(n, k)))
    inner_tensors = [tensor.expand(math.ceil(n / 16), -1, -1) for tensor in tile.inner_tensors]
    return Contender(
        lambda: [copy_to_huge_pages(tensor) for tensor in inner_tensors],
        sum(tensor.nbytes for tensor in inner_tensors),
        lambda x, tensors: run_linear(x, tensors, packed_spec, range(n)),
        rotation_bytes,
        linear.weight.dtype,
    )


def create_qfx_module_contenders(linear, formats, rotation_bytes):
    """Calls a whole `nn.Linear`, eager and compiled."""
    contenders = {}
    for format in formats:
        eager_module = qfx.quantize(copy.deepcopy(linear), format)
        modules = {"eager": eager_module, "compiled": qfx.quantize_compile(copy.deepcopy(eager_module), format)}
        for mode, module in modules.items():
            contenders[f"{format} {mode}"] = Contender.from_weight(
                module, eager_module.weight.nbytes, _call_module, rotation_bytes, linear.weight.dtype
            )
    return contenders


def _call_module(x, module):
    return module(x)


def create_float_contenders(matrix, rotation_bytes):
    weights = {"float32": matrix.float(), "bfloat16": matrix.bfloat16()}
    return {
        name: Contender.from_weight(weight, weight.nbytes, F.linear, rotation_bytes, weight.dtype)
        for name, weight in weights.items()
    }


def create_aten_contenders(matrix, rotation_bytes):
    """Uses bfloat16 inputs. ATen's kernels are not vectorized for other dtypes, and are ten times slower with them."""
    (n, k), aten, dtype = matrix.shape, torch.ops.aten, torch.bfloat16
    if n % 16 or k % GROUP_SIZE:
        return {}

    def create_contender(op, codes, *arguments):
        scales = arguments[-1]
        return Contender.from_weight(
            (codes, *arguments), codes.nbytes + scales.nbytes, lambda x, weight: op(x, *weight), rotation_bytes, dtype
        )

    int8_codes, int8_scales = torch.randint(-127, 128, (n, k), dtype=torch.int8), torch.rand(n, dtype=dtype)
    int4_codes = aten._convert_weight_to_int4pack_for_cpu(torch.randint(16, (n, k), dtype=torch.int32), 1)
    int4_scales = torch.rand(k // GROUP_SIZE, n, 2, dtype=dtype)
    return {
        "ATen int8": create_contender(aten._weight_int8pack_mm, int8_codes, int8_scales),
        "ATen int4": create_contender(aten._weight_int4pack_mm_for_cpu, int4_codes, GROUP_SIZE, int4_scales),
    }


def create_bitsandbytes_contenders(matrix, rotation_bytes):
    if not importlib.util.find_spec("bitsandbytes") or matrix.shape[1] % GROUP_SIZE:
        return {}
    from bitsandbytes.nn import Linear4bit, Params4bit

    layer = Linear4bit(*matrix.shape[::-1], bias=False, compute_dtype=torch.bfloat16, quant_type="nf4", device="meta")
    layer.weight = Params4bit(matrix.bfloat16(), False, quant_type="nf4", compress_statistics=False, module=layer)
    layer.to("cpu").eval()
    byte_count = layer.weight.nbytes + layer.weight.quant_state.absmax.nbytes
    return {"bitsandbytes NF4": Contender.from_weight(layer, byte_count, _call_module, rotation_bytes, torch.bfloat16)}


def create_onnx_contenders(matrix, rotation_bytes, python, exit_stack):
    """Starts one worker per block size with the interpreter `python`. `exit_stack` closes them."""
    (n, k), contenders = matrix.shape, {}
    for block_size in ONNX_BLOCK_SIZES:
        byte_count = n * math.ceil(k / block_size) * (block_size // 2 + 4)  # 4-bit codes and a float32 scale
        arguments = n, k, block_size, _get_copy_count(byte_count, rotation_bytes), torch.get_num_threads()
        environment = {"PYTHONPATH": str(REPOSITORY_ROOT)}
        factory = f"{__package__}.onnx_runner:MatMulNBitsRunner"
        worker = exit_stack.enter_context(Worker(factory, *arguments, python=python, environment=environment))
        contenders[f"ONNX Runtime {block_size}"] = OnnxContender(worker, byte_count)
    return contenders


_READ_KERNEL_SOURCE = """
#include <cstdint>
#include <omp.h>
typedef int64_t CacheLine __attribute__((vector_size(64)));
extern "C" void kernel(
    const int64_t* words, int64_t word_count, int64_t stream_count, int64_t prefetch_distance, int64_t* output) {
  #pragma omp parallel
  {
    // Cache lines per stream. An odd count maps the streams to different cache sets.
    const int64_t line_count = (word_count / 8 / omp_get_num_threads() / stream_count - 1) | 1;
    const CacheLine* lines =
        reinterpret_cast<const CacheLine*>(words) + line_count * stream_count * omp_get_thread_num();
    CacheLine checksum = {};
    for (int64_t line = 0; line < line_count; line++)
      for (int64_t stream = 0; stream < stream_count; stream++) {
        if (prefetch_distance) __builtin_prefetch(lines + stream * line_count + line + prefetch_distance);
        checksum ^= lines[stream * line_count + line];
      }
    #pragma omp atomic
    *output ^= checksum[0] ^ checksum[1] ^ checksum[2] ^ checksum[3] ^ checksum[4] ^ checksum[5] ^ checksum[6] ^
        checksum[7];
  }
}
"""
# (stream_count, prefetch_distance in cache lines)
_READ_PATTERNS = {"read": (1, 0), "read ahead": (1, 64), "read 4 streams ahead": (4, 32)}


def create_bandwidth_contenders(rotation_bytes):
    """Reads a buffer of `rotation_bytes`, which is in huge pages like qfx's weights, to measure memory bandwidth."""
    kernel = build.load_cpp_kernel(["const int64_t*", "int64_t", "int64_t", "int64_t", "int64_t*"], _READ_KERNEL_SOURCE)
    buffer = copy_to_huge_pages(torch.randint(1 << 60, (rotation_bytes // 8,)))
    output = torch.zeros(1, dtype=torch.int64)

    def read_words(pattern, x, words):
        kernel(words, len(words), *pattern, output)

    return {
        name: Contender(lambda: buffer, buffer.nbytes, functools.partial(read_words, pattern), rotation_bytes)
        for name, pattern in _READ_PATTERNS.items()
    }
