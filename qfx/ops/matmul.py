"""Computes an ATen matmul that has a quantized operand with `qfx::linear` or `qfx::grouped_linear`."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from ..kernels import PackedWeightSpec
from ..kernels.packed_spec import GroupedGemmOffsets, RowSelection
from .linear import dispatch_linear
from .views import LHS_INDEX, RHS_INDEX, ExpertBatch, ExpertRows, WeightView

aten = torch.ops.aten

MATMUL_OPS = (aten.mm.default, aten.addmm.default, aten.bmm.default, aten.baddbmm.default)
# With more expert indices than this, some repeat, and sorting them lets the kernel read each expert once.
_MAX_UNSORTED_INDICES = 16

type Linear = Callable[[Tensor, RowSelection], Tensor]  # computes x @ weight[rows].T


def bind_linear(inner_tensors: Sequence[Tensor], packed_spec: PackedWeightSpec) -> Linear:
    return lambda x, rows: dispatch_linear(x, inner_tensors, packed_spec, rows)


def match_matmul(view: WeightView, side: int, packed_spec: PackedWeightSpec, dtype: torch.dtype) -> Any:
    """Returns the `range` of rows or the `ExpertBatch` that a kernel would read for `view` on `side`, or None."""
    return (view.get_rows(side) or view.get_batch(side)) if packed_spec.has_kernel(dtype) else None


def get_other_operands(args: Sequence[Any], side: int) -> list[Any]:
    """Returns a matmul's tensors other than the one on `side`: the bias, if any, and x."""
    return [*args[:LHS_INDEX], args[LHS_INDEX if side == RHS_INDEX else RHS_INDEX]]


def run_matmul(
    linear: Linear, match: Any, expert_indices: Tensor | None, side: int, operands: Sequence[Tensor], **scalars: float
) -> Tensor:
    """Returns the matmul's result, from the results of `match_matmul` and `get_other_operands`."""
    (*bias, x), alpha, beta = operands, scalars.get("alpha", 1), scalars.get("beta", 1)
    multiply: Any = linear if isinstance(match, range) else functools.partial(_run_batched, linear, expert_indices)
    output = multiply(x, match) if side == RHS_INDEX else multiply(x.mT, match).mT.contiguous()
    if alpha != 1:
        output = output * alpha
    return output.add_(bias[0], alpha=beta) if bias and beta != 0 else output


def run_grouped_matmul(linear: Linear, experts: ExpertRows, x: Tensor, group_offsets: Tensor) -> Tensor:
    """Multiplies the rows of `x` from `group_offsets[i - 1]` to `group_offsets[i]` by expert i."""
    return linear(x, GroupedGemmOffsets(group_offsets.long(), experts.create_first_rows(x.device), experts.row_count))


def _run_batched(linear: Linear, indices: Tensor | None, x: Tensor, batch: ExpertBatch) -> Tensor:
    """Regroups `x`, which is [B, M, K] or [M, K], so that the rows for one weight matrix are adjacent."""
    *batch_shape, m, k = x.shape
    n, experts_per_matrix = batch.experts.row_count, batch.experts_per_matrix
    matrix_count = len(batch.experts.first_rows) if indices is None else indices.numel() // experts_per_matrix
    if x.numel() == 0:
        return x.new_zeros((*batch_shape, m, experts_per_matrix * n))
    repeat_count = (batch_shape[0] if batch_shape else 1) // matrix_count
    if batch.is_tiled:
        x = x.reshape(repeat_count, matrix_count, m, k).transpose(0, 1)
    x = x.reshape(matrix_count, repeat_count * m, k)
    if experts_per_matrix > 1:
        x = x[:, None].expand(-1, experts_per_matrix, -1, -1).flatten(0, 1)
    y = _run_expert_bmm(linear, batch.experts, None if indices is None else indices.flatten(), x)
    if experts_per_matrix > 1:
        y = y.view(matrix_count, experts_per_matrix, repeat_count * m, n).transpose(1, 2)
    if batch.is_tiled:
        y = y.reshape(matrix_count, repeat_count, m, experts_per_matrix * n).transpose(0, 1)
    return y.reshape(*batch_shape, m, experts_per_matrix * n).contiguous()


def _run_expert_bmm(linear: Linear, experts: ExpertRows, indices: Tensor | None, x: Tensor) -> Tensor:
    """Multiplies `x[i]` by expert `indices[i]`, or i. Indexing checks the bounds and wraps negative indices."""
    (batch_size, m, _), n, device = x.shape, experts.row_count, x.device
    if indices is None or (isinstance(batch_size, int) and batch_size <= _MAX_UNSORTED_INDICES):
        first_rows = experts.create_first_rows(device)
        group_offsets = torch.arange(1, batch_size + 1, device=device) * m
        groups = GroupedGemmOffsets(group_offsets, first_rows if indices is None else first_rows[indices], n)
        return linear(x.flatten(0, 1), groups).view(batch_size, m, n)
    all_indices = torch.arange(len(experts.first_rows), device=device)
    indices, order = all_indices[indices].sort()
    sorted_rows, group_offsets = x[order].flatten(0, 1), torch.searchsorted(indices, all_indices, right=True) * m
    y = run_grouped_matmul(linear, experts, sorted_rows, group_offsets).view(batch_size, m, n)
    return torch.empty_like(y).index_copy_(0, order, y)
