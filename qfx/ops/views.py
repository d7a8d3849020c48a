"""Determines which rows of a weight a chain of views, copies and expert gathers selects.

Only the chain's final strides matter. A copy is treated as a view, since it changes no value.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch.fx.experimental.symbolic_shapes import statically_known_true, sym_eq

from ..formats import WeightSpec
from ..torch_compat.subclass import get_storage_id

aten = torch.ops.aten

LHS_INDEX, RHS_INDEX = -2, -1  # the indices of a matmul's operands in its arguments
RESHAPES = (aten.view.default, aten.reshape.default, aten._unsafe_view.default)
REINTERPRETATIONS = (aten.view.dtype, aten._neg_view.default)  # views that change the values


@dataclass(frozen=True)
class ExpertRows:
    """Evenly spaced experts in an [E * N, K] weight. Each has `row_count` rows, starting at one of `first_rows`."""

    first_rows: range
    row_count: int

    def create_first_rows(self, device: torch.device) -> torch.Tensor:
        return torch.arange(self.first_rows.start, self.first_rows.stop, self.first_rows.step, device=device)


@dataclass(frozen=True)
class ExpertBatch:
    """How the matrices of a batched matmul operand map to experts."""

    experts: ExpertRows
    experts_per_matrix: int = 1  # concatenated along N
    is_tiled: bool = False  # whether a broadcast repeats experts as 0 1 0 1, rather than 0 0 1 1


@dataclass(frozen=True)
class WeightView:
    """`strided` is a view of the [N, K] matrix or, after a gather, of the concatenation of the gathered experts."""

    spec: WeightSpec
    strided: Any  # a tensor of which only the shape, strides and offset are read, or the list that a split returned
    gathered: ExpertRows | None = None
    gathered_count: Any = 0
    is_copied: bool = False  # if so, the real tensor's strides may differ from those of `strided`
    has_flat_batch: bool = False  # whether a copy has merged batch axes that `strided` still has

    def apply_copy(self) -> "WeightView":
        return replace(self, is_copied=True)

    def apply_view(self, op: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> "WeightView | None":
        if self.has_flat_batch or (self.is_copied and op is aten.as_strided.default):
            return None
        if op not in RESHAPES:
            return replace(self, strided=op(self.strided, *args, **kwargs))
        reshaped = self.strided.reshape(*args)
        if shares_storage(self.strided, reshaped):
            return replace(self, strided=reshaped)
        keeps_matrices = reshaped.ndim == 3 and is_known_equal(self.strided.shape[-2:], reshaped.shape[-2:])
        return replace(self, is_copied=True, has_flat_batch=True) if keeps_matrices else None

    def apply_gather(self, indices_shape: Sequence[Any]) -> "WeightView | None":
        """Returns the view of `weight[indices]`, if this is a static 3-D stack of distinct experts."""
        shape = self.strided.shape
        if len(shape) != 3 or self.gathered or self.has_flat_batch or not all(map(_is_static, shape)):
            return None
        for side in (LHS_INDEX, RHS_INDEX):
            if (batch := self.get_batch(side)) and is_known_equal(len(batch.experts.first_rows), shape[0]):
                result = self.strided.new_empty((*indices_shape, batch.experts.row_count, self.spec.column_count))
                strided = result if side == LHS_INDEX else result.mT
                return WeightView(self.spec, strided, batch.experts, math.prod(indices_shape), is_copied=True)
        return None

    def get_rows(self, side: int) -> range | None:
        """Returns the rows that a matmul with this view on `side` reads, if they are the same for its whole batch."""
        if self.gathered or any(not is_known_equal(stride, 0) for _, stride in self._get_batch_axes()):
            return None
        return get_viewed_rows(self.spec, self.strided, side)

    def is_full_matrix(self) -> bool:
        return self.strided.ndim == 2 and self.get_rows(LHS_INDEX) == range(self.spec.row_count)

    def get_batch(self, side: int) -> ExpertBatch | None:
        """Returns the experts that a matmul with this view on `side` reads."""
        batch, span = self._match_batch(side), self.spec.rows_per_column_order
        if batch and self.spec.column_order_count > 1:  # all rows of an expert must share one column order
            experts = batch.experts
            return batch if all(row % span + experts.row_count <= span for row in experts.first_rows) else None
        return batch

    def _match_batch(self, side: int) -> ExpertBatch | None:
        rows, axes = get_viewed_rows(self.spec, self.strided, side), self._get_batch_axes()
        is_broadcast = [is_known_equal(stride, 0) for _, stride in axes]
        expert_axes = [axis for axis, is_skipped in zip(axes, is_broadcast, strict=True) if not is_skipped]
        matrix_stride = expert_axes[-1][1] if expert_axes else len(rows or ()) * self.spec.column_count
        # The broadcast axes must all precede or all follow the expert axes, which must be flattenable.
        if not rows or is_broadcast not in (sorted(is_broadcast), sorted(is_broadcast, reverse=True)):
            return None
        if not _is_static(matrix_stride):
            return None
        matrix_count: Any = 1
        for size, stride in reversed(expert_axes):
            if not is_known_equal(stride, matrix_count * matrix_stride):
                return None
            matrix_count = matrix_count * size
        row_step, remainder = divmod(int(matrix_stride), self.spec.column_count)
        is_tiled = bool(expert_axes) and is_broadcast[0]
        if remainder or not (self.gathered or _is_static(matrix_count)):
            return None
        if not self.gathered:
            first_rows = range(rows.start, rows.start + int(matrix_count) * row_step, row_step)
            return ExpertBatch(ExpertRows(first_rows, len(rows)), is_tiled=is_tiled) if first_rows else None
        first_rows, row_count = self.gathered.first_rows, self.gathered.row_count
        experts_per_matrix = max(len(rows) // row_count, 1)
        if not (
            (rows.stop <= row_count or rows == range(experts_per_matrix * row_count))
            and (not expert_axes or row_step == experts_per_matrix * row_count)
            and is_known_equal(matrix_count * experts_per_matrix, self.gathered_count)
        ):
            return None
        first_rows = range(first_rows.start + rows.start, first_rows.stop + rows.start, first_rows.step)
        return ExpertBatch(ExpertRows(first_rows, len(rows) // experts_per_matrix), experts_per_matrix, is_tiled)

    def _get_batch_axes(self) -> list[tuple[Any, Any]]:
        axes = zip(self.strided.shape[:-2], self.strided.stride()[:-2], strict=True)
        return [(size, stride) for size, stride in axes if not is_known_equal(size, 1)]


def get_viewed_rows(spec: WeightSpec, view: torch.Tensor, side: int) -> range | None:
    """Returns the rows in the first matrix of `view`, if they are whole and a matmul on `side` contracts over K."""
    layout = (*view.shape[-2:], *view.stride()[-2:], view.storage_offset())
    if len(layout) < 5 or not all(map(_is_static, layout)):
        return None
    n, k, row_stride, column_stride, offset = map(int, layout)
    if side == RHS_INDEX:
        n, k, row_stride, column_stride = k, n, column_stride, row_stride
    is_row_major = (k == 1 or column_stride == 1) and (n == 1 or row_stride == k)
    has_whole_rows = n > 0 and k == spec.column_count and offset % k == 0
    return range(offset // k, offset // k + n) if is_row_major and has_whole_rows else None


def get_storage_span(size: Sequence[int], stride: Sequence[int]) -> int:
    """Returns the storage offset of a view's last element, relative to its first."""
    return sum((length - 1) * step for length, step in zip(size, stride, strict=True))


def shares_storage(first: torch.Tensor, second: torch.Tensor) -> bool:
    return get_storage_id(first) == get_storage_id(second)


def get_leading_indices(op: Any, args: Sequence[Any]) -> Any:
    """Returns the indices if `op(weight, *args)` indexes only the first axis, and otherwise None."""
    if op is aten.index.Tensor and len(args[0]) == 1:
        return args[0][0]
    return args[1] if op is aten.index_select.default and args[0] == 0 else None


def has_index_dtype(tensor: torch.Tensor) -> bool:
    return tensor.dtype in (torch.int32, torch.int64)


def is_known_equal(first: Any, second: Any) -> bool:
    """Returns whether two sizes, or two tuples of sizes, are provably equal. Adds no guard."""
    if type(first) is int and type(second) is int:
        return first == second
    return statically_known_true(sym_eq(first, second))


def _is_static(size: Any) -> bool:
    return isinstance(size, int) or size.node.expr.is_number
