"""GPTQ (Frantar et al., 2022): quantizes one column at a time, and adjusts later columns to cancel its rounding error.

Columns are processed in descending order of the Hessian diagonal. Scales are fixed beforehand, so groups stay
contiguous and that order is not stored.
"""

import collections
import itertools
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

import torch

from ..formats import Format, InnerTensors, WeightSpec
from ..formats.reference import pack_words
from ..utils import release_freed_memory
from .matrix import compute_scale_tensors, decode_grid, quantize_matrix, split_groups
from .rounding import round_to_codes, round_to_levels

# Each column costs several small ops, so matrices of one shape are processed as a batch of up to this many elements.
_CPU_BATCH_ELEMENTS, _ACCELERATOR_BATCH_ELEMENTS = 1 << 24, 1 << 27
_BLOCK_SIZE = 32  # columns per lazy batch update
_HESSIAN_TILE_SIZE = 256  # the Hessian is symmetric, so only tiles in its lower triangle are computed

# Damping regularizes against unseen inputs, so it grows with column_count / sample_count. It is relative to the mean
# of the Hessian diagonal.
_MIN_DAMPING, _DAMPING_SLOPE = 0.05, 0.6
# A few outlier columns can dominate that mean, so each entry is first clamped to this multiple of the median.
_MAX_DIAGONAL_TO_MEDIAN = 10


class HessianAccumulator:
    """Sums `x.T @ x` over a linear's inputs. Fewer samples than columns, as an expert gets, are stored as they are."""

    def __init__(self, column_count: int) -> None:
        self.column_count, self.sample_count = column_count, 0
        self._pending_inputs: list[torch.Tensor] = []
        self._lower_triangle: torch.Tensor | None = None

    def add_inputs(self, inputs: torch.Tensor) -> None:
        """Adds `inputs`, float32 [M, column_count], which the caller must not modify afterwards."""
        self.sample_count += len(inputs)
        self._pending_inputs.append(inputs)
        if self.sample_count >= self.column_count:
            if self._lower_triangle is None:
                self._lower_triangle = inputs.new_zeros(self.column_count, self.column_count)
            self._add_pending_inputs_to(self._lower_triangle)
            self._pending_inputs.clear()

    def add_to(self, lower_triangle: torch.Tensor) -> None:
        if self._lower_triangle is not None:
            lower_triangle.add_(self._lower_triangle)
        self._add_pending_inputs_to(lower_triangle)

    def get_diagonal(self) -> torch.Tensor:
        if self._lower_triangle is None:
            return torch.cat(self._pending_inputs).square().sum(0)
        return self._lower_triangle.diagonal()

    def _add_pending_inputs_to(self, lower_triangle: torch.Tensor) -> None:
        if pending := self._pending_inputs:
            inputs = pending[0] if len(pending) == 1 else torch.cat(pending)
            for start in range(0, self.column_count, _HESSIAN_TILE_SIZE):
                stop = start + _HESSIAN_TILE_SIZE
                lower_triangle[start:stop, :stop].addmm_(inputs[:, start:stop].T, inputs[:, :stop])


def sum_hessians(hessians: Sequence[HessianAccumulator], device: torch.device) -> torch.Tensor:
    """Returns the sum of `hessians` as a full symmetric matrix."""
    total = torch.zeros((hessians[0].column_count,) * 2, dtype=torch.float32, device=device)
    for hessian in hessians:
        hessian.add_to(total)
    return total.tril_().add_(total.tril(-1).T)


@dataclass(frozen=True)
class GptqProblem:
    """An [N, K] matrix, and the Hessian of the inputs to each range of its rows. Ranges may overlap."""

    spec: WeightSpec
    matrix: torch.Tensor
    hessians: Mapping[range, HessianAccumulator]


@dataclass(frozen=True)
class _RowChunk:
    """A range of rows that have the same Hessians. The first three fields describe the whole matrix."""

    spec: WeightSpec
    matrix: torch.Tensor
    inner_tensors: InnerTensors
    rows: slice
    hessians: list[HessianAccumulator]

    @property
    def row_count(self) -> int:
        return self.rows.stop - self.rows.start


def quantize_with_gptq(problems: Sequence[GptqProblem], report_progress: Callable[[int], object]) -> list[InnerTensors]:
    """Returns each problem's inner tensors, in the canonical layout. Rows without inputs use `quantize_matrix`.

    `report_progress` is called with the number of matrix elements finished since its previous call.
    """
    results, chunks_by_shape = [], collections.defaultdict(list)
    for problem in problems:
        spec, device = problem.spec, problem.matrix.device
        inner_tensors, chunks = _prepare_problem(problem)
        results.append(inner_tensors)
        report_progress(problem.matrix.numel() - spec.column_count * sum(chunk.row_count for chunk in chunks))
        for chunk in chunks:
            chunks_by_shape[chunk.row_count, spec.column_count, spec.format, spec.group_size, device].append(chunk)
    for (row_count, column_count, *_, device), chunks in chunks_by_shape.items():
        batch_size = max(1, _get_batch_elements(device) // (column_count * (row_count + column_count)))
        for batch in itertools.batched(chunks, batch_size):
            _compute_codes(batch)
            release_freed_memory()
            report_progress(row_count * column_count * len(batch))
    return results


def _get_batch_elements(device: torch.device) -> int:
    return _CPU_BATCH_ELEMENTS if device.type == "cpu" else _ACCELERATOR_BATCH_ELEMENTS


def _prepare_problem(problem: GptqProblem) -> tuple[InnerTensors, list[_RowChunk]]:
    """Returns the inner tensors with their final scales, and the row chunks whose codes are still to be computed."""
    spec, matrix = problem.spec, problem.matrix
    nonzero_hessians = {rows: hessian for rows, hessian in problem.hessians.items() if hessian.get_diagonal().any()}
    bounds = sorted({0, spec.row_count, *(bound for rows in nonzero_hessians for bound in (rows.start, rows.stop))})
    row_step, calibrated_ranges = math.gcd(*bounds), []
    importance = matrix.new_zeros((spec.row_count // row_step, spec.column_count), dtype=torch.float32)
    for start, stop in itertools.pairwise(bounds):
        if hessians := [hessian for rows, hessian in nonzero_hessians.items() if start in rows]:
            diagonal, damping = _compute_diagonal_and_damping(hessians)
            importance[start // row_step : stop // row_step] = (diagonal + damping) / diagonal.amax()
            calibrated_ranges.append((start, stop, hessians))
    if len(calibrated_ranges) < len(bounds) - 1:
        tensors = quantize_matrix(spec, matrix, importance if calibrated_ranges else None)
    else:
        tensors = {"codes": spec.create_zeros("codes", matrix.device)} | compute_scale_tensors(spec, matrix, importance)
    chunk_size = max(spec.column_count, _get_batch_elements(matrix.device) // spec.column_count)
    return tensors, [
        _RowChunk(spec, matrix, tensors, slice(first_row, min(stop, first_row + chunk_size)), hessians)
        for start, stop, hessians in calibrated_ranges
        for first_row in range(start, stop, chunk_size)
    ]


def _compute_diagonal_and_damping(hessians: list[HessianAccumulator]) -> tuple[torch.Tensor, torch.Tensor]:
    """Returns the diagonal of the sum of `hessians`, and the scalar damping to add to it."""
    diagonal = torch.stack([hessian.get_diagonal() for hessian in hessians]).sum(0)
    clamped_mean = diagonal.clamp(max=_MAX_DIAGONAL_TO_MEDIAN * diagonal[diagonal > 0].median()).mean()
    sample_count = sum(hessian.sample_count for hessian in hessians)
    return diagonal, clamped_mean * (_MIN_DAMPING + _DAMPING_SLOPE * len(diagonal) / sample_count)


def _compute_codes(chunks: Sequence[_RowChunk]) -> None:
    """Runs GPTQ on `chunks` of one shape and format, and writes their codes into their inner tensors."""
    format, group_size = chunks[0].spec.format, chunks[0].spec.group_size
    orders, factors = zip(*map(_factorize_hessian, chunks), strict=True)
    feedback = torch.stack(factors)
    del factors
    values = [split_groups(chunk.spec, chunk.matrix[chunk.rows], chunk.inner_tensors) for chunk in chunks]
    grids = [decode_grid(chunk.spec, chunk.inner_tensors, chunk.rows) for chunk in chunks]
    scales = torch.stack([scales[..., 0].T for scales, _ in grids])
    offset_list = [offsets[..., 0].T for _, offsets in grids if offsets is not None]
    offsets = torch.stack(offset_list) if offset_list else None
    columns = torch.stack([groups.flatten(1).T[order] for groups, order in zip(values, orders, strict=True)])
    _propagate_errors(format, columns, feedback, torch.stack(orders) // group_size, scales, offsets)
    for chunk, groups, grid, order, targets in zip(chunks, values, grids, orders, columns, strict=True):
        groups = groups.flatten(1).T.index_copy(0, order, targets).T.reshape(groups.shape)
        chunk.inner_tensors["codes"][chunk.rows] = pack_words(format, round_to_codes(format, groups, *grid).flatten(1))


def _factorize_hessian(chunk: _RowChunk) -> tuple[torch.Tensor, torch.Tensor]:
    """Returns the column order, and a matrix whose [i, j] is the fraction of step j's error added at a later step i."""
    diagonal, damping = _compute_diagonal_and_damping(chunk.hessians)
    ascending_order = diagonal.argsort(stable=True)
    hessian = sum_hessians(chunk.hessians, diagonal.device).div_(damping)
    # Rescale outlier input channels so that diag(hessian) <= sample_count. Otherwise, sampling noise in their
    # off-diagonal entries moves other channels' weights outside the quantization range.
    sample_count = sum(accumulator.sample_count for accumulator in chunk.hessians)
    channel_scales = (sample_count / hessian.diagonal()).clamp(max=1).sqrt()
    hessian.mul_(channel_scales).mul_(channel_scales[:, None]).diagonal().add_(1)
    if (column_scale := chunk.inner_tensors.get("column_scale")) is not None:
        hessian.mul_(column_scale).mul_(column_scale[:, None])
    for axis in (0, 1):  # one copy at a time, since these matrices determine calibration's peak memory
        hessian = hessian.index_select(axis, ascending_order)
    factor, error_code = torch.linalg.cholesky_ex(hessian)
    for exponent in range(-2, 1):  # with very many columns, float32 rounding errors can exceed the damping
        if error_code:
            hessian.diagonal().mul_(1 + 10.0**exponent)
            factor, error_code = torch.linalg.cholesky_ex(hessian)
    del hessian
    return ascending_order.flip(0), factor.div_(factor.diagonal().clone()).T.flip(0, 1)


def _propagate_errors(
    format: Format,
    columns: torch.Tensor,
    feedback: torch.Tensor,
    group_indices: torch.Tensor,
    scales: torch.Tensor,
    offsets: torch.Tensor | None,
) -> None:
    """Updates `columns` [batch, K, rows] in place to the error-compensated values that are to be rounded.

    `feedback` [batch, K, K] is from `_factorize_hessian`. `group_indices` [batch, K] is each column's index into
    `scales` and `offsets` [batch, groups, rows].
    """
    errors, batch_indices = columns.clone(), torch.arange(len(columns), device=columns.device)[None]
    for start in range(0, columns.shape[1], _BLOCK_SIZE):
        block = slice(start, start + _BLOCK_SIZE)
        targets = torch.baddbmm(columns[:, block], feedback[:, block, :start], errors[:, :start])
        targets = targets.transpose(0, 1).contiguous()  # so that each step works on contiguous memory
        block_errors, block_feedback = errors[:, block], feedback[:, block, block]
        block_scales = scales[batch_indices, group_indices[:, block].T]
        block_offsets = None if offsets is None else offsets[batch_indices, group_indices[:, block].T]
        for step, (target, scale, error) in enumerate(zip(targets, block_scales, block_errors.unbind(1), strict=True)):
            target.unsqueeze(1).baddbmm_(block_feedback[:, step : step + 1, :step], block_errors[:, :step])
            offset = None if block_offsets is None else block_offsets[step]
            error.sub_(format.dequantize(round_to_levels(format, target, scale, offset), scale, offset))
        columns[:, block] = targets.transpose(0, 1)
