"""Chooses the kernel backend for a device: "cpp", "triton" or "reference"."""

import importlib.util
import os

import torch

from ..errors import QfxError, warn_once
from . import build
from .triton.runtime import get_gpu

KERNEL_OPTIONS = ("auto", "triton", "cpp", "reference")  # the values of `kernels=`
ACTIVATION_OPTIONS = ("auto", "exact", "int8", "fp8")  # the values of `activations=`
KERNEL_DTYPES = (torch.float32, torch.bfloat16, torch.float16)
WEIGHT_DTYPES = (*KERNEL_DTYPES, torch.float64)


def choose_kernel_backend(kernels: str, device: torch.device) -> str:
    """Returns the backend that the option `kernels` selects on `device`. Raises `QfxError` if it cannot run there."""
    if device.type == "meta":  # the backend is chosen again when the weight is materialized
        return "reference"
    if kernels == "auto":
        backend = {"cpu": "cpp", "cuda": "triton"}.get(device.type, "reference")
        if reason := get_unsupported_reason(backend, device):
            warn_once(f"qfx is using its reference kernels, which are correct but slow: {reason}")
            return "reference"
        return backend
    if reason := get_unsupported_reason(kernels, device):
        raise QfxError(f"kernels={kernels!r} cannot run: {reason}")
    if kernels == "triton" and device.type == "cpu":
        from .triton.interpreter.shims import install_shims

        install_shims()
    return kernels


def get_unsupported_reason(kernel_backend: str, device: torch.device) -> str | None:
    """Returns why `kernel_backend` cannot run on `device`, or None if it can."""
    if kernel_backend == "cpp":
        return build.get_cpp_unsupported_reason() if device.type == "cpu" else f"C++ kernels need a CPU, not {device}"
    if kernel_backend != "triton":
        return None
    if importlib.util.find_spec("triton") is None:
        return "Triton is not installed"
    if device.type == "cpu" and os.environ.get("TRITON_INTERPRET") == "1":
        return None
    if device.type != "cuda":
        return f"Triton kernels need a CUDA or ROCm GPU, not {device} (or a CPU with TRITON_INTERPRET=1)"
    if (architecture := get_gpu(device).amd_architecture).startswith("gfx10"):
        return f"Triton does not support {device}, which is {architecture}"
    if torch.cuda.get_device_capability(device) < (8, 0):
        return f"{device} is older than sm_80"
    return None


def can_compile(device: torch.device) -> bool:
    """Returns whether Inductor has the toolchain to build code for `device`."""
    if device.type == "cpu":
        # The binary cache does not cover the backward graph, which is compiled later.
        return (build.find_missing_tool() if torch.is_grad_enabled() else build.get_cpp_unsupported_reason()) is None
    return device.type == "mps" or importlib.util.find_spec("triton") is not None
