"""Cross-compiles the Arm GEMM libraries, and runs them under QEMU."""

import functools
import hashlib
import os
import subprocess

import pytest
import torch

from qfx.kernels import PackedWeightSpec
from qfx.kernels.cpp.gemm import generate_gemm_library
from qfx.kernels.cpp.instruction_sets import NEON_DOT
from qfx.torch_compat.code_cache import get_cache_directory
from tests.cpp_targets import find_cross_compiler, find_tool

COMPILER, EMULATOR = find_cross_compiler("aarch64"), find_tool("qemu-aarch64", "qemu-execve-aarch64")
needs_arm_tools = pytest.mark.skipif(
    not (COMPILER and EMULATOR),
    reason="needs an aarch64 g++ and qemu-aarch64: install micromamba, or Debian's g++-aarch64-linux-gnu and qemu-user",
)

# Reads length-prefixed arrays from stdin: the sizes, x and the inner tensors. Writes the result to stdout as float32.
MAIN_SOURCE = """
#include <cstdio>
int main() {
  const void* arrays[6] = {};
  for (int64_t bytes, i = 0; fread(&bytes, 8, 1, stdin); i++) {
    void* array = malloc(bytes);
    if (fread(array, 1, bytes, stdin) != size_t(bytes)) return 1;
    arrays[i] = array;
  }
  const int64_t *sizes = (const int64_t*)arrays[0], m = sizes[1], n = sizes[7];
  const qfx::WeightSlice slice = {{arrays[2], arrays[3], arrays[4], arrays[5]}, sizes[6], sizes[8], n};
  float* y = new float[m * n];
  qfx::run_gemm(int64_t(&LIBRARY), {arrays[1], qfx::InputType(sizes[0]), m, sizes[2], sizes[3], sizes[4], sizes[5],
                &slice, 1}, [&](const qfx::EpilogueArguments& args) {
    for (int64_t row = args.m_start; row < args.m_end; row++)
      std::copy_n(args.accumulators + (row - args.m_start) * qfx::EPILOGUE_WIDTH,
                  args.n_end - args.n_start, y + row * n + args.n_start);
  });
  fwrite(y, sizeof(float), m * n, stdout);
}
"""


@functools.cache
def create_arm_kernel(key, dtype, is_grouped):
    """Returns a replacement for the result of `launch._load_gemm_kernel`."""
    assert not is_grouped
    library = generate_gemm_library(PackedWeightSpec.from_key(key), NEON_DOT)
    program = _build_program(library.source + MAIN_SOURCE.replace("LIBRARY", library.name))

    def kernel(*arguments):
        *inputs, out = (value for value in arguments if isinstance(value, torch.Tensor))
        sizes = [[torch.float32, torch.bfloat16, torch.float16].index(dtype), *arguments[len(inputs) + 1 :]]
        arrays = [
            tensor.detach().flatten().view(torch.uint8).numpy().tobytes() for tensor in (torch.tensor(sizes), *inputs)
        ]
        message = b"".join(len(array).to_bytes(8, "little") + array for array in arrays)
        # The oldest common server CPU with the dot product extension, so any newer instruction fails.
        process = subprocess.run(
            [EMULATOR, "-cpu", "neoverse-n1", program], input=message, capture_output=True, check=True
        )
        out.copy_(torch.frombuffer(bytearray(process.stdout), dtype=torch.float32).view(out.shape))

    return kernel


def _build_program(source):
    program = get_cache_directory() / f"arm-{hashlib.sha256(source.encode()).hexdigest()[:16]}"
    if not program.exists():
        program.parent.mkdir(parents=True, exist_ok=True)
        temporary_path = program.with_suffix(f".{os.getpid()}")
        flags = ["-std=c++17", "-O2", "-ffp-contract=off", "-fopenmp", "-static"]
        process = subprocess.run(
            [COMPILER, *flags, "-xc++", "-", "-o", temporary_path], input=source, capture_output=True, text=True
        )
        assert process.returncode == 0, process.stderr
        temporary_path.replace(program)
    return program
