"""The entry point for eager matmuls on the Triton kernels."""

import functools
from collections.abc import Sequence

import torch

from ..packed_spec import PackedWeightSpec, RowSelection, get_launch_arguments
from .autotune import select_gemm_config
from .config import GemmProblem, WeightSlice, is_tf32_enabled, list_candidates
from .gemm import GemmLauncher, create_launcher
from .runtime import get_gpu, get_launch_context
from .verification import can_verify_now


def launch_triton_gemm(
    x: torch.Tensor,
    inner_tensors: Sequence[torch.Tensor],
    packed_spec: PackedWeightSpec,
    rows: RowSelection,
    out: torch.Tensor,
) -> None:
    """Writes `x @ weight[rows].T` to `out`. `x` is a contiguous [..., K], and `out` a contiguous [..., N]."""
    first_row, group_count = (rows.start, 0) if isinstance(rows, range) else (None, rows.group_offsets.numel())
    sizes = x.numel() // packed_spec.spec.column_count, len(rows), first_row, group_count
    device, is_aligned = x.device, not any(tensor.data_ptr() % 16 for tensor in (x, *inner_tensors))
    with get_launch_context(device):
        modes = is_tf32_enabled(x.dtype, device), can_verify_now(device), torch.are_deterministic_algorithms_enabled()
        launch = _get_launcher(packed_spec.key, *sizes, x.dtype, device, is_aligned, *modes)
        launch(x, inner_tensors, out, get_launch_arguments(rows))


@functools.lru_cache(4096)
def _get_launcher(
    key: str,
    m: int,
    n: int,
    first_row: int | None,
    group_count: int,
    dtype: torch.dtype,
    device: torch.device,
    is_aligned: bool,
    uses_tf32: bool,
    *selection_modes: bool,
) -> GemmLauncher:
    """Selects a kernel. `selection_modes`, the global state that the selection reads, is only a cache key."""
    weight = WeightSlice(PackedWeightSpec.from_key(key).spec, n, first_row=None)
    problem = GemmProblem((weight,), dtype, get_gpu(device), is_grouped=first_row is None, uses_tf32=uses_tf32)
    candidates = list_candidates(problem, m / max(group_count, 1), bool, is_aligned)
    return create_launcher(problem, select_gemm_config(problem, candidates, device), m, first_row, group_count)
