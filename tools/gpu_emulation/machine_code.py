"""Compiles emitted kernels for real GPUs, in a child process that has the interpreter off."""

import json
import os
import re
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any
from unittest import mock

import triton
from torch._inductor.async_compile import AsyncCompile
from triton.backends.compiler import GPUTarget

from qfx.errors import QfxError
from qfx.kernels.build import load_python_module
from qfx.kernels.triton.runtime import GPUS


@dataclass(frozen=True)
class KernelBinary:
    name: str
    assembly: str  # SASS or AMDGCN
    gpu_ir: str  # Triton's GPU IR, which shows what passes through shared memory
    num_warps: int
    register_count: int
    spilled_bytes: int
    shared_bytes: int


def compile_sources(sources: Sequence[str], target: str) -> list[list[KernelBinary]]:
    """Returns the binaries of the template kernels in each of Inductor's `sources`, for `GPUS[target]`."""
    environment = {name: text for name, text in os.environ.items() if name != "TRITON_INTERPRET"}
    environment["PYTHONPATH"] = os.pathsep.join(sys.path)
    request = json.dumps([sources, target])
    child = subprocess.run(
        [sys.executable, "-m", __name__], input=request, env=environment, capture_output=True, text=True
    )
    if child.returncode:
        raise QfxError(f"a kernel did not compile for target={target!r}:\n{child.stderr}")
    return [[KernelBinary(*fields) for fields in binaries] for binaries in json.loads(child.stdout.splitlines()[-1])]


def _load_template_kernels(source: str) -> list[tuple[str, Any]]:
    """Loads `source` without `AsyncCompile`, which needs a device, and returns its (name, kernel) pairs."""

    def define_kernel(_: AsyncCompile, name: str, text: str, **options: Any) -> Any:
        return getattr(_load_without_driver(text), name)

    with mock.patch.multiple(AsyncCompile, triton=define_kernel, wait=mock.Mock()):
        module = _load_without_driver(source)
    return [(name, kernel) for name, kernel in vars(module).items() if name.startswith("triton_tem_")]


def _load_without_driver(source: str) -> Any:
    return load_python_module(source.replace("triton_helpers.set_driver_to_gpu()", ""))


def _compile_kernel(name: str, kernel: Any, target: str) -> tuple[Any, ...]:
    meta, (config,), capability = kernel.triton_meta, kernel.configs, GPUS[target].capability
    binary = triton.compile(
        triton.compiler.ASTSource(kernel.fn, meta["signature"], meta["constants"], meta["configs"][0]),
        target=GPUTarget("cuda" if capability else "hip", capability or target, GPUS[target].warp_size),
        options={"num_warps": config.num_warps, "num_stages": config.num_stages},
    )
    if capability:
        assembly = disassemble_cubin(binary.asm["cubin"])
        fields = r"REG:(\d+)", r"STACK:(\d+)"
    else:
        assembly = binary.asm["amdgcn"]
        fields = r"\.vgpr_count:\s+(\d+)", r"\.private_segment_fixed_size:\s+(\d+)"
    register_count, spilled_bytes = (int(re.findall(field, assembly)[0]) for field in fields)
    return name, assembly, binary.asm["ttgir"], config.num_warps, register_count, spilled_bytes, binary.metadata.shared


def disassemble_cubin(cubin: bytes) -> str:
    tool = triton.knobs.nvidia.cuobjdump.path
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(cubin)
        file.flush()
        # cuobjdump looks for nvdisasm on PATH. Triton installs both in one directory.
        command, environment = [tool, "-res-usage", "-sass", file.name], {"PATH": os.path.dirname(tool)}
        return subprocess.run(command, env=environment, check=True, capture_output=True, text=True).stdout


if __name__ == "__main__":
    requested_sources, requested_target = json.load(sys.stdin)
    kernel_lists = map(_load_template_kernels, requested_sources)
    print(json.dumps([[_compile_kernel(*kernel, requested_target) for kernel in kernels] for kernels in kernel_lists]))
