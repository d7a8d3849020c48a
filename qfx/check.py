"""Checks each format's kernels on this machine against the dequantized weights, for every dtype and range of M."""

import copy
import importlib.metadata
import platform
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import nn

from .api import dequantize, quantize, quantize_compile
from .formats import FORMATS
from .kernels.backends import KERNEL_DTYPES
from .kernels.triton import verification
from .kernels.triton.config import REGIME_ROW_COUNTS
from .report import explain

# Each format with its defaults, plus the non-default ways of storing scales.
VARIANTS: dict[str, dict[str, Any]] = {name: {"format": name} for name in FORMATS} | {
    "int4 g128": {"format": "int4", "group_size": 128},
    "int4 double": {"format": "int4", "double_quant": True},
    "int8 g32": {"format": "int8", "group_size": 32},
}

_HIDDEN_SIZE, _INTERMEDIATE_SIZE = 200, 328  # not multiples of any tile or group size
_REPEAT_COUNT = 101  # makes K large enough that each split-K slice still runs many iterations
_DTYPE_TOLERANCE = {torch.float32: 1e-5, torch.float16: 2e-3, torch.bfloat16: 1.6e-2}
_CPU_ROUNDING_TOLERANCE = {8: 1e-3, 4: 3e-2}  # for activation rounding, by bits per weight


@dataclass(frozen=True)
class CheckCase:
    device: str
    variant: str
    dtype: torch.dtype
    is_compiled: bool
    kernels: str = "auto"
    row_counts: tuple[int, ...] = REGIME_ROW_COUNTS

    def __str__(self) -> str:
        dtype, mode = str(self.dtype).removeprefix("torch."), "compiled" if self.is_compiled else "eager"
        return f"{self.device:<7}{self.variant:<13}{dtype:<10}{mode:<9}"


class _TestModel(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.gate, self.up = (nn.Linear(_HIDDEN_SIZE, _INTERMEDIATE_SIZE, bias=False) for _ in range(2))
        self.down = nn.Linear(_INTERMEDIATE_SIZE, _HIDDEN_SIZE)
        self.long_k = nn.Linear(_REPEAT_COUNT * _HIDDEN_SIZE, _HIDDEN_SIZE)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return torch.stack([self.down(F.silu(self.gate(x)) * self.up(x)), self.long_k(x.repeat(1, _REPEAT_COUNT))])


def get_devices() -> list[str]:
    return ["cpu", *(f"cuda:{index}" for index in range(torch.cuda.device_count()))]


def get_cases(device: str) -> Iterator[CheckCase]:
    """Yields every eager case and two compiled ones. Compiling is slow, and both modes share one kernel source."""
    yield from (CheckCase(device, variant, dtype, False) for variant in VARIANTS for dtype in KERNEL_DTYPES)
    yield from (CheckCase(device, "int8", torch.float16, True), CheckCase(device, "int4", torch.bfloat16, True))


def run_case(case: CheckCase) -> tuple[bool, str]:
    """Returns whether `case` passed, and its line of the report."""
    rejection_count = len(verification.rejections)
    try:
        errors = _measure_errors(case)
    except Exception as error:
        return False, f"{case}FAILED: {type(error).__name__}: {error}"
    if rejections := verification.rejections[rejection_count:]:
        return False, f"{case}FAILED: {'; '.join(rejections)}"
    bits = FORMATS[VARIANTS[case.variant]["format"]].bits
    rounds_activations = case.device == "cpu" and case.kernels != "triton"
    bound = _DTYPE_TOLERANCE[case.dtype] + rounds_activations * _CPU_ROUNDING_TOLERANCE[bits]
    if failures := [f"{error:.1e} at M={m}" for m, error in errors.items() if not error <= bound]:
        return False, f"{case}FAILED: error of {', '.join(failures)}; the bound is {bound:.1e}"
    return True, f"{case}ok, error up to {max(errors.values()):.1e}"


@torch.no_grad()
def _measure_errors(case: CheckCase) -> dict[int, float]:
    """Returns the relative L2 error for each M in `case.row_counts`."""
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(0)
        model = _TestModel().to(case.device, case.dtype)
        x = torch.randn(max(case.row_counts), _HIDDEN_SIZE).to(case.device, case.dtype)
    quantize(model, kernels=case.kernels, **VARIANTS[case.variant])
    expected = dequantize(copy.deepcopy(model)).double()(x.double())
    if case.is_compiled:
        quantize_compile(model)
    errors = {m: _compute_max_relative_error(model(x[:m]), expected[:, :m]) for m in case.row_counts}
    if unfused := [layer for layer in explain(model, x[:1]).layers if layer.status != "fused"]:
        raise RuntimeError(f"{unfused[0].name} is {unfused[0].status}: {unfused[0].reason}")
    return errors


def _compute_max_relative_error(actual: torch.Tensor, expected: torch.Tensor) -> float:
    return float(((actual - expected).flatten(1).norm(dim=1) / expected.flatten(1).norm(dim=1)).amax())


def describe_environment() -> list[str]:
    installed = {package.name: package.version for package in importlib.metadata.distributions()}
    versions = ", ".join(f"{name} {installed.get(name, 'not installed')}" for name in ("qfx", "triton", "torchao"))
    lines = [
        f"{versions}, torch {torch.__version__}, Python {platform.python_version()}, {platform.platform()}",
        f"cpu: {platform.machine()}, {torch.backends.cpu.get_cpu_capability()}, {torch.get_num_threads()} threads",
    ]
    for device in get_devices()[1:]:
        gpu = torch.cuda.get_device_properties(device)
        lines.append(f"{device}: {gpu.name}, capability {gpu.major}.{gpu.minor}, {gpu.total_memory >> 30} GiB")
    return lines
