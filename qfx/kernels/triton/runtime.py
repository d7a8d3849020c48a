"""GPU properties that code generation depends on, and the loading of generated kernels."""

import contextlib
import threading
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from .. import build

_interpreter_lock = threading.RLock()  # Triton's interpreter keeps its state in globals


@dataclass(frozen=True)
class Gpu:
    name: str
    capability: int  # NVIDIA compute capability, such as 90; 0 on AMD
    sm_count: int
    shared_bytes: int  # shared memory limit per block
    amd_architecture: str = ""  # such as "gfx942"

    @property
    def is_nvidia(self) -> bool:
        return self.capability > 0

    @property
    def warp_size(self) -> int:
        """64 on CDNA; 32 on RDNA and NVIDIA."""
        return 64 if self.amd_architecture.startswith("gfx9") else 32

    @property
    def has_tf32(self) -> bool:
        return self.amd_architecture in ("", "gfx942")

    @property
    def uses_mma_sync(self) -> bool:
        """Whether `tl.dot` compiles to `mma.sync`, and not to `wgmma` (Hopper), `tcgen05` (Blackwell) or `mfma`."""
        return self.is_nvidia and not 90 <= self.capability < 120

    @property
    def has_dependent_launch(self) -> bool:
        """Whether a kernel can start before its predecessor ends (programmatic dependent launch)."""
        return self.capability >= 90

    @property
    def launch_options(self) -> dict[str, bool]:
        """Triton options for a kernel that contains `emit_dependency_wait`."""
        return {"enable_fp_fusion": True} | ({"launch_pdl": True} if self.has_dependent_launch else {})


GPUS = {
    "sm_80": Gpu("NVIDIA A100", 80, 108, 163 << 10),
    "sm_89": Gpu("NVIDIA L40S", 89, 142, 99 << 10),
    "sm_90": Gpu("NVIDIA H100", 90, 132, 227 << 10),
    "sm_100": Gpu("NVIDIA B200", 100, 148, 227 << 10),
    "sm_120": Gpu("NVIDIA GeForce RTX 5090", 120, 170, 99 << 10),
    "gfx90a": Gpu("AMD Instinct MI210", 0, 104, 64 << 10, "gfx90a"),
    "gfx942": Gpu("AMD Instinct MI300X", 0, 304, 64 << 10, "gfx942"),
    "gfx1100": Gpu("AMD Radeon RX 7900 XTX", 0, 48, 64 << 10, "gfx1100"),
    "gfx1201": Gpu("AMD Radeon RX 9070 XT", 0, 32, 64 << 10, "gfx1201"),
}


def get_gpu(device: torch.device) -> Gpu:
    """Returns the properties of `device`. Triton's interpreter, which runs on CPU tensors, counts as an H100."""
    if device.type == "cpu":
        return GPUS["sm_90"]
    properties = torch.cuda.get_device_properties(device)
    name, sm_count = properties.name, properties.multi_processor_count
    if properties.gcnArchName.startswith("gfx"):
        architecture = properties.gcnArchName.partition(":")[0]  # feature flags follow the colon
        return Gpu(name, 0, sm_count, GPUS["gfx942"].shared_bytes, architecture)
    return Gpu(name, 10 * properties.major + properties.minor, sm_count, properties.shared_memory_per_block_optin)


def get_launch_context(device: torch.device) -> contextlib.AbstractContextManager:
    """Returns the context in which kernels may be launched on tensors of `device`."""
    return torch.cuda.device(device) if device.type == "cuda" else _interpreter_lock


def define_kernel(name: str, parameters: Sequence[str], body: str, do_not_specialize: Collection[str] = ()) -> Any:
    """Returns a `triton.jit` function. New values of the parameters in `do_not_specialize` do not recompile it."""
    source = f"""
import triton
import triton.language as tl

@triton.jit(do_not_specialize={[parameter for parameter in parameters if parameter in do_not_specialize]})
def {name}({", ".join(parameters)}):
    INDEX_DTYPE: tl.constexpr = tl.int64
{body}
"""
    return getattr(build.load_python_module(source), name)


def indent_lines(lines: Iterable[str]) -> str:
    return "\n".join(f"    {line}" for line in lines)


def get_triton_type(dtype: torch.dtype) -> str:
    return f"tl.{str(dtype).removeprefix('torch.')}"
