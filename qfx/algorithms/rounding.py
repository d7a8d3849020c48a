"""Rounds values to the nearest level of a format, given their scales and offsets."""

import functools
import logging
from collections.abc import Callable

import torch

from ..formats import Format

_SMALLEST_NORMAL = torch.finfo(torch.float32).tiny
_BUCKET_COUNT = 1 << 16


def round_to_codes(
    format: Format, values: torch.Tensor, scales: torch.Tensor, offsets: torch.Tensor | None
) -> torch.Tensor:
    """Returns the integer code nearest to each value. The tensors are float32, have equal rank, and are broadcast."""
    shifted, divisors = _subtract_offsets(format, values, scales, offsets), clamp_divisors(scales)
    if format.codebook:
        _, codes, thresholds = _create_bucket_tables(format, values.device)
        return _look_up_nearest(codes, thresholds, shifted / divisors)
    block_size = tuple(size if count == 1 else 1 for size, count in zip(values.shape, scales.shape, strict=True))
    zero_points = torch.zeros_like(divisors)
    return _import_quantize_affine()(shifted, block_size, divisors, zero_points, torch.int8, *format.level_range)


def round_to_levels(
    format: Format, values: torch.Tensor, scales: torch.Tensor, offsets: torch.Tensor | None
) -> torch.Tensor:
    """Returns the float32 levels of the codes that `round_to_codes` gives, with less overhead for inner loops."""
    ratios = _subtract_offsets(format, values, scales, offsets) / clamp_divisors(scales)
    if format.codebook:
        levels, _, thresholds = _create_bucket_tables(format, values.device)
        return _look_up_nearest(levels, thresholds, ratios)
    return ratios.round_().clamp_(*format.level_range)


def clamp_divisors(divisors: torch.Tensor) -> torch.Tensor:
    """Returns `divisors` with zeros and subnormals replaced by the smallest normal float32 of the same sign."""
    return divisors.abs().clamp_(min=_SMALLEST_NORMAL).copysign_(divisors)


def _subtract_offsets(
    format: Format, values: torch.Tensor, scales: torch.Tensor, offsets: torch.Tensor | None
) -> torch.Tensor:
    return values if offsets is None else values - (offsets * scales if format.has_zero_point else offsets)


def _look_up_nearest(entries: torch.Tensor, thresholds: torch.Tensor, ratios: torch.Tensor) -> torch.Tensor:
    flat = ratios.flatten().contiguous()
    buckets = (flat.view(torch.int32) >> 16).add_(_BUCKET_COUNT // 2)
    is_above = flat > thresholds.index_select(0, buckets)
    return entries.index_select(0, buckets.add_(is_above, alpha=_BUCKET_COUNT)).view(ratios.shape)


@functools.cache
def _create_bucket_tables(format: Format, device: torch.device) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    """Returns the levels, codes and thresholds for `_look_up_nearest`, which is several times faster than bisection.

    A bucket is all floats with the same high 16 bits. It has one nearest level up to its threshold, stored at the
    bucket's index, and another above it, stored `_BUCKET_COUNT` entries later.
    """
    entries = reversed(list(enumerate(format.codebook)))  # of two codes with equal levels, the first one wins
    code_by_level = {level: code for code, level in entries if code not in format.nan_codes}
    levels = torch.tensor(sorted(code_by_level), dtype=torch.float32, device=device)
    codes = torch.tensor([code_by_level[level] for level in sorted(code_by_level)], dtype=torch.int32, device=device)
    midpoints = (levels[:-1] + levels[1:]) / 2
    # Ties are common with power-of-two scales. Rounding them to the even code avoids a bias.
    boundaries = torch.where(codes[1:] % 2 == 0, torch.nextafter(midpoints, levels[:-1]), midpoints)
    high_bits = torch.arange(-_BUCKET_COUNT // 2, _BUCKET_COUNT // 2, dtype=torch.int32, device=device) << 16
    minimums = torch.where(high_bits < 0, high_bits | 0xFFFF, high_bits).view(torch.float32)
    ranks = torch.bucketize(minimums.where(minimums.isfinite(), high_bits), boundaries).clamp(max=len(boundaries) - 1)
    rank_pairs = torch.cat([ranks, ranks + 1])
    return levels[rank_pairs], codes[rank_pairs], boundaries[ranks]


@functools.cache
def _import_quantize_affine() -> Callable[..., torch.Tensor]:
    """Imports torchao on first use, and suppresses its log warnings about features that qfx does not use."""
    loggers = [logging.getLogger(name) for name in ("torchao", "torch.utils._pytree")]

    def is_error(record: logging.LogRecord) -> bool:
        return record.levelno >= logging.ERROR

    for logger in loggers:
        logger.addFilter(is_error)
    try:
        from torchao.quantization import quantize_affine
    finally:
        for logger in loggers:
            logger.removeFilter(is_error)
    return quantize_affine
