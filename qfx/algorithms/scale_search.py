"""Chooses each group's scale and offset, its *grid*, to minimize the weighted squared error.

Each group is normalized to a common range, so all groups have the same candidate grids. The error of every candidate at
every point of that range is then a constant table, and one `embedding_bag` scores up to 256 candidates. Least squares
refines the best one. After rounding to the storage type, it is used only if it beats the min/max grid.

mxfp4 and fp8 evaluate a few scales directly, and int8 always uses the min/max grid.
"""

import functools
from dataclasses import dataclass

import torch
import torch.nn.functional as F

from ..formats import SECOND_LEVEL_SCALES, Format, InnerTensors, WeightSpec
from ..formats.description import INT8_OFFSET_MULTIPLIER
from ..formats.reference import encode_e8m0
from .rounding import clamp_divisors, round_to_levels

type Grid = tuple[torch.Tensor, torch.Tensor | None]  # float32 scales and offsets: [rows, groups, 1]

_POINT_COUNT = 512  # the resolution of the error table over the normalized range
_FP8_SCALES_PER_OCTAVE = 11  # prime, so that no candidate's levels coincide with another's
# Candidates with an offset: the fraction of the group's range that is clipped at either end.
_CLIP_FRACTIONS = torch.linspace(-0.03, 0.15, 16, dtype=torch.float32, device="cpu")
# Candidates without an offset: the largest level, relative to the group's largest magnitude.
_ABSMAX_RATIOS = torch.linspace(0.75, 1.55, 64, dtype=torch.float32, device="cpu")
# Candidates with a zero point: the grid's range, relative to the group's range extended to include zero.
_RANGE_RATIOS = torch.linspace(0.72, 1.18, 24, dtype=torch.float32, device="cpu")

_INT8_MAX = 127
_FLOAT32_EXPONENT_MASK = 0x7F800000


def uses_scale_search(format: Format) -> bool:
    """Returns False for 8-bit integers, where no grid is much better than min/max."""
    return format.bits < 8 or bool(format.codebook)


def search_scales(spec: WeightSpec, groups: torch.Tensor, importance: torch.Tensor, max_value: float) -> InnerTensors:
    """Returns the encoded scales, offsets and second-level scales for `groups` [rows, groups, group size].

    `importance` weights each squared error. It is at most 1, and broadcasts against `groups`. No level dequantizes to a
    magnitude above `max_value`.
    """
    format, low, high = spec.format, groups.amin(-1, keepdim=True), groups.amax(-1, keepdim=True)
    encoder, max_level = _ScaleEncoder(spec), format.level_range[1]
    if format.has_zero_point:
        low, high = low.clamp(max=0), high.clamp(min=0)
    if not uses_scale_search(format):
        return encoder.encode(_compute_min_max_grid(encoder, low, high, max_value))
    absmax = torch.maximum(high, -low).abs()
    extent = clamp_divisors(high - low if format.has_offset else absmax)
    origin = low if _has_additive_offset(format) else None  # a zero point is in levels, and keeps zero exact
    # Errors are measured on normalized values too, where no square overflows or underflows.
    points = (groups if origin is None else groups - origin) / extent
    importance = importance.expand_as(groups).contiguous()

    if spec.scale_type == "e8m0":
        below, above = encoder.round_down_and_up("scales", absmax / max_level)
        candidates: list[Grid] = [(below, None), (2 * above, None)]
    elif format.bits == 8:  # a float's levels repeat every octave, and fp8 has more octaves than a group needs
        min_scales, count = absmax / max_level, _FP8_SCALES_PER_OCTAVE
        candidates = [(encoder.round("scales", min_scales * 2 ** (step / count)), None) for step in range(1, count)]
    else:
        scales, offsets = _refine_grid(format, points, importance, _find_best_candidate(format, points, importance))
        refined = scales * extent, offsets if offsets is None or origin is None else offsets * extent + origin
        encoder = _ScaleEncoder.create_for_grids(spec, [refined, (extent / max_level, origin)])
        candidates = _round_grid(encoder, refined)

    def compute_error(scales: torch.Tensor, offsets: torch.Tensor | None) -> torch.Tensor:
        scales, offsets = scales / extent, offsets if offsets is None or origin is None else (offsets - origin) / extent
        levels = round_to_levels(format, points, scales, offsets)
        if offsets is not None and format.has_zero_point:
            levels, offsets = levels.add_(offsets), None
        errors = levels.mul_(scales).sub_(points)
        return _sum_groups((errors if offsets is None else errors.add_(offsets)).square_().mul_(importance))

    best_grid = _compute_min_max_grid(encoder, low, high, max_value)
    best_error = compute_error(*best_grid)
    for grid in candidates:
        error = compute_error(*grid)
        is_better = (error < best_error) & _is_in_range(format, grid, max_value)
        best_grid, best_error = _select_grid(is_better, grid, best_grid), torch.where(is_better, error, best_error)
    return encoder.encode(best_grid)


@dataclass(frozen=True)
class _ScaleEncoder:
    """Rounds float32 [rows, groups, 1] values to `spec.scale_type`. `name` is "scales" or "offsets"."""

    spec: WeightSpec
    second_level_scales: torch.Tensor | None = None

    @classmethod
    def create_for_grids(cls, spec: WeightSpec, grids: list[Grid]) -> "_ScaleEncoder":
        """Returns an encoder whose range covers the scales and offsets of all `grids`."""
        if spec.scale_type != "int8":
            return cls(spec)
        values = [scales for scales, _ in grids]
        values += [offsets / INT8_OFFSET_MULTIPLIER for _, offsets in grids if offsets is not None]
        # One step is left as headroom, since rounding an offset down increases the scale that covers the group.
        return cls(spec, torch.cat(values, 1).abs().amax(1, keepdim=True) / (_INT8_MAX - 1))

    def round_down_and_up(self, name: str, values: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        if self.second_level_scales is not None:
            ratios, step = self._divide_by_step(name, values)
            return ratios.floor() * step, ratios.ceil() * step
        if self.spec.scale_type == "e8m0":
            below = (values.view(torch.int32) & _FLOAT32_EXPONENT_MASK).view(torch.float32)
            return below, torch.where(below < values, clamp_divisors(2 * below), below)
        if self.spec.scale_type == "float16":
            values = values.clamp(torch.finfo(torch.float16).min, torch.finfo(torch.float16).max)
        nearest = values.to(self.spec.scale_dtype)
        error = nearest.float() - values
        other = torch.nextafter(nearest, torch.where(error > 0, -torch.inf, torch.inf).to(nearest.dtype))
        return torch.where(error > 0, other, nearest).float(), torch.where(error < 0, other, nearest).float()

    def round(self, name: str, values: torch.Tensor) -> torch.Tensor:
        below, above = self.round_down_and_up(name, values)
        return torch.where(values - below <= above - values, below, above)

    def encode(self, grid: Grid) -> InnerTensors:
        """Returns the inner tensors of a `grid` that is already rounded. The inverse of `decode_group_tensor`."""
        tensors = {name: values for name, values in zip(("scales", "offsets"), grid, strict=True) if values is not None}
        for name, values in tensors.items():
            if self.second_level_scales is not None:
                values = self._divide_by_step(name, values)[0].round()
            elif self.spec.scale_type == "e8m0":
                values = encode_e8m0(values)
            tensors[name] = values.to(self.spec.scale_dtype).squeeze(-1)
        if self.second_level_scales is not None:
            tensors[SECOND_LEVEL_SCALES] = self.second_level_scales.squeeze(-1)
        return tensors

    def _divide_by_step(self, name: str, values: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        """Returns `values` in int8 steps, not yet rounded, and the size of a step."""
        assert self.second_level_scales is not None
        step = self.second_level_scales * (INT8_OFFSET_MULTIPLIER if name == "offsets" else 1)
        return (values / torch.where(step > 0, step, 1.0)).clamp(-_INT8_MAX, _INT8_MAX), step


def _compute_min_max_grid(encoder: _ScaleEncoder, low: torch.Tensor, high: torch.Tensor, max_value: float) -> Grid:
    """Returns the storable grid that covers [low, high]. It is rounded inwards only to stay within `max_value`."""
    format, offsets, (min_level, max_level) = encoder.spec.format, None, encoder.spec.format.level_range
    if format.has_zero_point:
        _, scales = encoder.round_down_and_up("scales", (high - low) / (max_level - min_level))
        offsets = (low / clamp_divisors(scales)).round().clamp(min=min_level - max_level) - min_level
        scales = (max_value / torch.maximum(-(min_level + offsets), max_level + offsets)).minimum(scales)
        return encoder.round_down_and_up("scales", scales)[0], offsets
    if format.has_offset:
        below, above = encoder.round_down_and_up("offsets", low)
        offsets = torch.where(below < -max_value, above, below)
        low, high = low - offsets, high - offsets
    below, above = encoder.round_down_and_up("scales", torch.maximum(low.abs(), high.abs()) / max_level)
    return torch.where(_is_in_range(format, (above, offsets), max_value), above, below), offsets


def _find_best_candidate(format: Format, points: torch.Tensor, importance: torch.Tensor) -> Grid:
    (scales, offsets), error_table = _create_candidates(format, points.device)
    start = _get_range_start(format)
    points_per_unit = (_POINT_COUNT - 1) / (1 - start)
    indices = (points * points_per_unit).add_(0.5 - start * points_per_unit).int().flatten(0, 1)
    errors = F.embedding_bag(indices, error_table, mode="sum", per_sample_weights=importance.flatten(0, 1))
    best_indices = errors.min(-1).indices.view(*points.shape[:2], 1)
    return scales[best_indices], None if offsets is None else offsets[best_indices]


@functools.cache
def _create_candidates(format: Format, device: torch.device) -> tuple[Grid, torch.Tensor]:
    """Returns the candidate grids for the normalized range, and their squared errors: [points, candidates]."""
    max_level, offsets = format.level_range[1], None
    if format.has_zero_point:
        zero_points = torch.arange(max_level + 1, dtype=torch.float32, device=device)
        offsets, scales = torch.cartesian_prod(-zero_points, _RANGE_RATIOS.to(device) / max_level).unbind(1)
    elif format.has_offset:
        offsets, upper_clips = torch.cartesian_prod(_CLIP_FRACTIONS, _CLIP_FRACTIONS).to(device).unbind(1)
        scales = (1 - upper_clips - offsets) / max_level
    else:
        scales = _ABSMAX_RATIOS.to(device) / max_level
        if any(-level not in format.codebook for level in format.codebook):  # a negative scale gives a different grid
            scales = torch.cat([scales, -scales])
    points = torch.linspace(_get_range_start(format), 1, _POINT_COUNT, dtype=torch.float32, device=device)[:, None]
    values = format.dequantize(round_to_levels(format, points, scales, offsets), scales, offsets)
    return (scales, offsets), (values - points).square()


def _refine_grid(format: Format, points: torch.Tensor, importance: torch.Tensor, grid: Grid) -> Grid:
    """Returns the weighted least-squares grid for the levels that `grid` assigns to `points`."""
    levels = round_to_levels(format, points, *grid)
    if format.has_zero_point and grid[1] is not None:
        levels += grid[1]
    elif format.has_offset:
        total = clamp_divisors(_sum_groups(importance))
        mean_level, mean_point = _sum_groups(importance * levels) / total, _sum_groups(importance * points) / total
        levels -= mean_level
    weighted_levels = importance * levels
    variance = _sum_groups(weighted_levels * levels)
    scales = _sum_groups(weighted_levels.mul_(points)) / variance
    offsets = mean_point - scales * mean_level if _has_additive_offset(format) else grid[1]
    # If nearly all points have the same level, the fitted scale is ill-conditioned.
    return _select_grid((scales / grid[0] - 1).abs() < 0.5, (scales, offsets), grid)


def _round_grid(encoder: _ScaleEncoder, grid: Grid) -> list[Grid]:
    """Returns storable grids near `grid` that have the same midpoint. Int8 scales are coarse, so they give two."""
    (scales, offsets), format = grid, encoder.spec.format
    is_coarse = encoder.spec.scale_type == "int8"
    choices = encoder.round_down_and_up("scales", scales) if is_coarse else (encoder.round("scales", scales),)
    if offsets is None or format.has_zero_point:
        return [(rounded, offsets) for rounded in choices]
    middle_level = sum(format.level_range) / 2
    return [(rounded, encoder.round("offsets", offsets + (scales - rounded) * middle_level)) for rounded in choices]


def _has_additive_offset(format: Format) -> bool:
    return format.has_offset and not format.has_zero_point


def _get_range_start(format: Format) -> int:
    """Returns the lower end of the normalized range. The upper end is 1."""
    return 0 if _has_additive_offset(format) else -1


def _is_in_range(format: Format, grid: Grid, max_value: float) -> torch.Tensor:
    first, last = (format.dequantize(level, *grid).abs() for level in format.level_range)
    return torch.maximum(first, last) <= max_value


def _select_grid(condition: torch.Tensor, grid: Grid, other: Grid) -> Grid:
    offsets = None if grid[1] is None or other[1] is None else torch.where(condition, grid[1], other[1])
    return torch.where(condition, grid[0], other[0]), offsets


def _sum_groups(values: torch.Tensor) -> torch.Tensor:
    return values.sum(-1, keepdim=True)
