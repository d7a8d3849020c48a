"""Quantizes a matrix by round-to-nearest on searched scales, one row chunk at a time."""

from collections.abc import Iterator, Sequence

import torch
import torch.nn.functional as F

from ..errors import QfxError
from ..formats import InnerTensors, WeightSpec
from ..formats.reference import decode_group_tensor, pack_words
from ..formats.spec import round_up
from .rounding import clamp_divisors, round_to_codes
from .scale_search import Grid, search_scales, uses_scale_search

# The size of a row chunk. On a CPU, its temporaries fit in cache.
_CPU_CHUNK_ELEMENTS, _ACCELERATOR_CHUNK_ELEMENTS = 1 << 19, 1 << 24
# Keeps a group's range finite in float32 after division by the column scales.
_MAX_WEIGHT_MAGNITUDE = 1e35
# Column scales multiply the activations, which may be float16.
_MIN_COLUMN_SCALE_EXPONENT = -6
# Relative to the group's largest. A column whose inputs were near zero during calibration may have larger ones later.
_MIN_IMPORTANCE = 1e-4

# For `estimate_importance`. With fewer rows, a column's statistics are mostly sampling noise.
_MIN_ROWS_TO_ESTIMATE, _MAX_ESTIMATED_IMPORTANCE = 32, 1000.0
# The importance added per squared log2 power below and above the median column's, and per unit of relative kurtosis.
# They were tuned on small language models, whose KL divergence changes little if they are halved.
_LOW_POWER_SLOPE, _HIGH_POWER_SLOPE, _KURTOSIS_SLOPE = 2.0, 0.8, 5.0


def check_weight_values(name: str, weight: torch.Tensor) -> None:
    """Raises `QfxError` if `weight` has a value that is not finite, or is too large to quantize."""
    if weight.is_meta:  # it is checked when its values are loaded
        return
    extremes = torch.stack([weight.detach().amin(), weight.detach().amax()])
    if not extremes.isfinite().all():
        raise QfxError(f"{name} holds {'NaN' if extremes.isnan().any() else 'inf'}, which cannot be quantized")
    if float(extremes.abs().amax()) > _MAX_WEIGHT_MAGNITUDE:
        raise QfxError(f"{name} holds a value beyond {_MAX_WEIGHT_MAGNITUDE:g}, which cannot be quantized")


def quantize_matrix(spec: WeightSpec, matrix: torch.Tensor, importance: torch.Tensor | None = None) -> InnerTensors:
    """Returns the inner tensors, in the canonical layout, of an [N, K] `matrix` that passes `check_weight_values`.

    `importance` weights each column's squared error, and should be proportional to the mean square of its input. It is
    float32 [K], or [experts, K] for experts with equal row counts. If it is None or all zeros, it is estimated.
    """
    tensors = compute_scale_tensors(spec, matrix, importance)
    codes = spec.create_zeros("codes", matrix.device)
    for rows, chunk in _split_rows(spec, matrix):
        chunk_codes = round_to_codes(spec.format, split_groups(spec, chunk, tensors), *decode_grid(spec, tensors, rows))
        codes[rows] = pack_words(spec.format, chunk_codes.flatten(1))
    return {"codes": codes, **tensors}


def compute_scale_tensors(spec: WeightSpec, matrix: torch.Tensor, importance: torch.Tensor | None) -> InnerTensors:
    """Returns every inner tensor of `quantize_matrix` except the codes."""
    device = matrix.device
    tensors = {name: spec.create_zeros(name, device) for name in spec.kernel_tensor_names if name != "codes"}
    if spec.column_order_count:  # an imported weight is being overwritten, and keeps its spec
        tensors["column_order"] = torch.arange(spec.column_count, device=device).repeat(spec.column_order_count, 1)
    if spec.has_column_affine:
        tensors |= _compute_column_affine(spec, [chunk for _, chunk in _split_rows(spec, matrix)])
    is_float16 = matrix.dtype == torch.float16 and not spec.has_column_affine
    max_value = torch.finfo(torch.float16).max if is_float16 else torch.inf
    expert_importance = _compute_group_importance(spec, matrix, importance, tensors)
    for rows, chunk in _split_rows(spec, matrix):
        row_importance = expert_importance
        if len(expert_importance) > 1:
            rows_per_expert = spec.row_count // len(expert_importance)
            row_importance = expert_importance[torch.arange(rows.start, rows.stop, device=device) // rows_per_expert]
        for name, values in search_scales(spec, split_groups(spec, chunk, tensors), row_importance, max_value).items():
            tensors[name][rows] = values
    return tensors


def split_groups(spec: WeightSpec, chunk: torch.Tensor, inner_tensors: InnerTensors) -> torch.Tensor:
    """Returns the rows `chunk` [R, K] as float32 [R, groups, group size], with the column affine removed."""
    values = chunk.float()
    if spec.has_column_affine:
        values = (values - inner_tensors["column_offset"]) / inner_tensors["column_scale"]
    return _pad_to_groups(spec, values, "replicate")  # repeating a column does not change its group's range


def decode_grid(spec: WeightSpec, inner_tensors: InnerTensors, rows: slice) -> Grid:
    """Returns the scales of `rows`, and their offsets if the format has them."""
    sliced = {name: inner_tensors[name][rows] for name in spec.kernel_tensor_names if name != "codes"}
    decoded = {name: decode_group_tensor(spec, sliced, name).unsqueeze(-1) for name in spec.group_tensor_names}
    return decoded["scales"], decoded.get("offsets")


def estimate_importance(chunks: Sequence[torch.Tensor]) -> torch.Tensor:
    """Returns float32 [K]: a data-free estimate of each column's input power, from the row `chunks` of a matrix.

    After training, columns with large inputs tend to have much smaller or larger weights than the rest, or heavy tails.
    If no column stands out, every estimate is near 1.
    """
    row_count, moments = sum(map(len, chunks)), chunks[0].new_zeros((2, chunks[0].shape[1]), dtype=torch.float32)
    if row_count < _MIN_ROWS_TO_ESTIMATE:
        return moments[0] + 1
    for chunk in chunks:
        values = chunk.float()
        squares = (values / clamp_divisors(values.abs().amax(1, keepdim=True))).square_()  # cannot overflow
        squares /= clamp_divisors(squares.mean(1, keepdim=True))
        moments += torch.stack([squares.sum(0), squares.square_().sum(0)])
    power, fourth_moment = clamp_divisors(moments)
    log_power, kurtosis = power.log2() - power.median().log2(), fourth_moment / power / power
    # Each term counts only the excess over the sampling noise of a normally distributed column.
    power_slope = torch.where(log_power < 0, _LOW_POWER_SLOPE, _HIGH_POWER_SLOPE)
    power_term = (log_power.square() - 16 / row_count).clamp(min=0) * power_slope
    kurtosis_term = (kurtosis / kurtosis.median() - 1 - (3 / row_count) ** 0.5).clamp(min=0) * _KURTOSIS_SLOPE
    return (1 + power_term + kurtosis_term).nan_to_num(1.0).clamp(max=_MAX_ESTIMATED_IMPORTANCE)


def _compute_group_importance(
    spec: WeightSpec, matrix: torch.Tensor, measured: torch.Tensor | None, inner_tensors: InnerTensors
) -> torch.Tensor:
    """Returns [experts, groups, group size]: 1 for the most important column of each group, and 0 for padding."""
    measured = matrix.new_zeros(spec.column_count, dtype=torch.float32) if measured is None else measured
    importance = measured.to(matrix.device).reshape(-1, spec.column_count).clone()
    if uses_scale_search(spec.format):
        experts, is_measured = matrix.chunk(len(importance)), importance.any(1).tolist()
        for index, expert in enumerate(experts):
            if not is_measured[index]:  # a column affine has already normalized the outlier columns
                chunks = [chunk for _, chunk in _split_rows(spec, expert)]
                importance[index] = 1 if spec.has_column_affine else estimate_importance(chunks)
    if spec.has_column_affine:
        importance *= inner_tensors["column_scale"].square()
    groups, column_mask = _pad_to_groups(spec, importance), _pad_to_groups(spec, torch.ones_like(importance[:1]))
    return (groups / clamp_divisors(groups.amax(-1, keepdim=True))).clamp(min=_MIN_IMPORTANCE) * column_mask


def _compute_column_affine(spec: WeightSpec, chunks: Sequence[torch.Tensor]) -> InnerTensors:
    """Returns the column scales and offsets of an embedding or output head, from its row `chunks`.

    The rows of such a matrix share a large mean vector, and a few columns are far larger than the rest. With both
    factored out, the codes store only what differs between rows.
    """
    absmax = torch.stack([chunk.abs().amax() for chunk in chunks]).amax().float()
    divisor = torch.where(absmax > 0, absmax, 1.0)  # so that no square overflows
    mean = torch.stack([(chunk.float() / divisor).sum(0) for chunk in chunks]).sum(0) / spec.row_count
    if any(_has_zero_group(spec, chunk) for chunk in chunks):
        mean = torch.zeros_like(mean)  # an embedding's padding row must stay exactly zero
    deviation = torch.stack([(chunk.float() / divisor - mean).square().sum(0) for chunk in chunks]).sum(0).sqrt()
    # A power of two scales an activation without rounding it.
    exponent = (deviation / deviation.amax()).nan_to_num(1.0).log2().round().clamp(min=_MIN_COLUMN_SCALE_EXPONENT)
    return {"column_scale": exponent.exp2(), "column_offset": mean * divisor}


def _has_zero_group(spec: WeightSpec, chunk: torch.Tensor) -> bool:
    padded = F.pad(chunk, (0, round_up(spec.column_count, spec.group_size) - spec.column_count))
    return bool((padded.unflatten(1, (-1, spec.group_size)).abs().amax(-1) == 0).any())


def _pad_to_groups(spec: WeightSpec, values: torch.Tensor, mode: str = "constant") -> torch.Tensor:
    if padding := spec.padded_column_count - spec.column_count:
        values = F.pad(values, (spec.leading_padding, padding - spec.leading_padding), mode=mode)
    return values.contiguous().unflatten(1, (-1, spec.group_size))


def _split_rows(spec: WeightSpec, matrix: torch.Tensor) -> Iterator[tuple[slice, torch.Tensor]]:
    element_count = _CPU_CHUNK_ELEMENTS if matrix.is_cpu else _ACCELERATOR_CHUNK_ELEMENTS
    chunk_size = max(1, element_count // spec.padded_column_count)
    for index, chunk in enumerate(matrix.detach().split(chunk_size)):
        yield slice(index * chunk_size, index * chunk_size + len(chunk)), chunk
