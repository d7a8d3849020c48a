"""Converts torchao's quantized tensor subclasses to qfx's canonical layout."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import nn

from ..formats.importing import (
    CanonicalWeight,
    assemble_flat_blocks,
    assemble_weight,
    find_codebook_format,
    pack_nibbles,
)

_AFFINE_CLASSES = ("Int8Tensor", "IntxUnpackedToInt8Tensor", "Float8Tensor")
_SUB_BYTE_DTYPES = ("torch.int1", "torch.int2", "torch.int3", "torch.int4")


def is_weight(weight: torch.Tensor) -> bool:
    return type(weight).__module__.startswith("torchao.") and type(weight).__name__ in (*_AFFINE_CLASSES, "NF4Tensor")


def import_weight(weight: Any, order: Sequence[int], input_axis_count: int) -> CanonicalWeight | None:
    """Returns `weight.permute(order)` as an [N, K] matrix, whose K is the last `input_axis_count` axes.

    Returns None if qfx has no format for it.
    """
    sizes, split = [weight.shape[axis] for axis in order], -input_axis_count
    shape = math.prod(sizes[:split]), math.prod(sizes[split:])
    if type(weight).__name__ not in _AFFINE_CLASSES:
        return _import_nf4_weight(weight, shape) if list(order) == sorted(order) else None
    if weight.qdata.dtype not in (torch.int8, torch.float8_e4m3fn) or weight.qdata.shape != weight.shape:
        return None
    stored_block_shape = weight.block_size or weight.shape
    block_shape = [stored_block_shape[axis] for axis in order]
    if input_axis_count > 1 and block_shape[split:] != sizes[split:]:
        return None

    def expand_to_rows(block_values: torch.Tensor) -> torch.Tensor:
        block_counts = [size // block for size, block in zip(weight.shape, stored_block_shape, strict=True)]
        grid = block_values.reshape(block_counts).permute(*order)
        for axis, block in enumerate(block_shape[:split]):
            grid = grid.repeat_interleave(block, axis)
        return grid.reshape(shape[0], -1)

    codes, scales = weight.qdata.permute(*order).reshape(shape).contiguous(), expand_to_rows(weight.scale)
    zero_points = getattr(weight, "zero_point", None)
    zero_points = expand_to_rows(zero_points).float() if zero_points is not None and zero_points.any() else None
    format_name = "fp8" if codes.is_floating_point() else "int8" if zero_points is None else "int8z"
    if str(getattr(weight, "target_dtype", None)) in _SUB_BYTE_DTYPES:
        format_name, codes = "int4z", pack_nibbles((codes + 8).view(torch.uint8))
        zero_points = torch.full_like(scales, 8) if zero_points is None else zero_points + 8
    group_size = math.prod(block_shape[split:])
    spec, inner_tensors = assemble_weight(format_name, shape, codes, scales, (1, group_size), zero_points)
    if (input_scale := getattr(weight, "act_pre_scale", None)) is not None:  # equivalent to scaling the columns
        column_scale = input_scale.float().flatten().expand(shape[1]).clone()
        inner_tensors |= {"column_scale": column_scale, "column_offset": torch.zeros_like(column_scale)}
        spec = replace(spec, has_column_affine=True)
    return spec, inner_tensors


def _import_nf4_weight(weight: Any, shape: tuple[int, int]) -> CanonicalWeight | None:
    format_name = find_codebook_format(weight.nf4)
    if format_name is None or not weight.is_contiguous():
        return None
    scales = weight.dequantize_scalers(weight.quantized_scalers, weight.quantization_factor, weight.scaler_block_size)
    return assemble_flat_blocks(format_name, shape, weight.quantized_data, scales, weight.block_size)


def remove_quantization_state(module: nn.Module) -> None:
    """Deletes the `extra_repr` that torchao sets on a layer to describe its weight."""
    vars(module).pop("extra_repr", None)
