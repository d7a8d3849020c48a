"""FP8 and MXFP4 checkpoints.

FP8 has an E4M3 `weight`, with a scale for each block, each row or the whole tensor. MXFP4, as in gpt-oss, has
`_blocks` of shape [E, N, K / 32, 16], and each block's E8M0 exponent in `_scales`.
"""

import functools
import math
from collections.abc import Sequence

import torch

from ...formats.importing import E8M0_NAN, CanonicalWeight, assemble_weight, has_e4m3_nan
from ...formats.spec import ceil_div
from . import base
from .base import Checkpoint, Config, PrefixedTensors, Shape, ThirdPartyWeight, ThirdPartyWeights

FULL_AXIS = 2**31  # a block size that spans any axis
MXFP4_BLOCK_SIZE = 32
_DEFAULT_FP8_BLOCK_SHAPE = (128, 128)
_E4M3_NAMES = ("e4m3", "fp8", "float8_e4m3", "float8_e4m3fn")


def find_fp8_weights(checkpoint: Checkpoint, config: Config) -> ThirdPartyWeights:
    # The block shape must come from the config: with partial blocks, tensor shapes do not determine it.
    block_shape = config.get("weight_block_size", _DEFAULT_FP8_BLOCK_SHAPE)
    if block_shape is not None and not is_block_shape(block_shape):
        variant = f"FP8's weight_block_size {block_shape!r:.80}"
        raise base.create_unsupported_error(variant, "two sizes, such as [128, 128]")
    for field in ("fmt", "format", "checkpoint_format"):
        if str(config.get(field) or "e4m3").lower() not in _E4M3_NAMES:
            raise base.create_unsupported_error(f"FP8's {field} {config[field]!r:.80}", "e4m3")
    # Despite its name, `weight_scale_inv` multiplies the codes. Only GPTQModel's divides them.
    is_gptqmodel = config.get("weight_scale_method") is not None
    if is_gptqmodel and config["weight_scale_method"] not in ("tensor", "row", "block"):
        variant = f"FP8's weight_scale_method {config['weight_scale_method']!r:.80}"
        raise base.create_unsupported_error(variant, "tensor, row and block")
    semantics = config.get("weight_scale_semantics") or ("inverse" if is_gptqmodel else "multiplier")
    if semantics not in ("inverse", "multiplier"):
        raise base.create_unsupported_error(f"FP8's weight_scale_semantics {semantics!r:.80}", "inverse and multiplier")
    is_divisor = semantics == "inverse"
    block_shapes = [*([tuple(block_shape)] if block_shape else []), (FULL_AXIS, FULL_AXIS), (1, FULL_AXIS)]
    weights = {}
    for suffix in ("_scale_inv",) if is_divisor else ("_scale", "_scale_inv"):
        reader = functools.partial(
            _read_fp8_weight, scale_suffix=suffix, block_shapes=block_shapes, is_divisor=is_divisor
        )
        for tensors in base.find_by_suffix(checkpoint, suffix):
            if suffix == "_scale_inv" or tensors.prefix.endswith("weight") or "" in tensors:
                keys = tensors.get_keys(["", suffix], ["_activation_scale"])
                keys += base.find_activation_keys(checkpoint, tensors.prefix.removesuffix("weight"))
                # GPTQModel transposes a `Conv1D`'s weight to [N, K].
                weights[tensors.prefix] = ThirdPartyWeight(tensors, keys, reader, may_be_transposed=not is_divisor)
    return weights


def _read_fp8_weight(
    tensors: PrefixedTensors, shape: Shape, scale_suffix: str, block_shapes: list[Shape], is_divisor: bool
) -> CanonicalWeight:
    codes = tensors.read("", [torch.float8_e4m3fn])
    if codes.ndim < 2 or (math.prod(codes.shape[:-1]), codes.shape[-1]) != shape:
        raise tensors.create_shape_error("", codes.shape, f"{shape[0]} rows of {shape[1]}")
    scales, block_shape = read_block_scales(tensors, scale_suffix, codes.shape, block_shapes)
    if is_divisor and not (scales := scales.float().reciprocal()).isfinite().all():
        raise tensors.create_error(scale_suffix, 'holds zero, but weight_scale_semantics is "inverse"')
    check_fp8_codes(tensors, "", codes)
    return assemble_weight("fp8", shape, codes.view(torch.uint8).reshape(shape), scales, block_shape)


def is_block_shape(value: object) -> bool:
    return isinstance(value, list | tuple) and len(value) == 2 and all(map(base.is_valid_size, value))


def check_fp8_codes(tensors: PrefixedTensors, suffix: str, codes: torch.Tensor) -> None:
    if has_e4m3_nan(codes):
        raise tensors.create_error(suffix, "holds NaN")


def read_block_scales(
    tensors: PrefixedTensors, suffix: str, weight_shape: Sequence[int], block_shapes: Sequence[Shape]
) -> tuple[torch.Tensor, Shape]:
    """Returns the 2-D scales of an [..., N, K] weight, and the element of `block_shapes` that matches them best."""
    *expert_axes, row_count, column_count = weight_shape
    if tensors.read(suffix).element_size() == 1:
        scales = torch.exp2(read_e8m0_scales(tensors, suffix).float() - 127)
    else:
        scales = tensors.read_scales(suffix)
    grids = [(*expert_axes, ceil_div(row_count, block[0]), ceil_div(column_count, block[1])) for block in block_shapes]
    # Axes of size 1 are ignored below, so [N, 1] row scales can also match [1, N] block scales. Try exact shapes first.
    candidates = sorted(zip(block_shapes, grids, strict=True), key=lambda pair: (pair[1] != scales.shape, -pair[0][1]))
    for block_shape, grid in candidates:
        if [size for size in scales.shape if size != 1] == [size for size in grid if size != 1]:
            if not all(map(base.is_valid_tiling, (row_count, column_count), block_shape)):
                problem = f"has blocks of {block_shape}, which do not divide a weight of {(row_count, column_count)}"
                raise tensors.create_error(suffix, problem)
            scales = scales.reshape(grid)
            if expert_axes:  # each expert starts a new block, so expand to one scale per row
                scales = scales[..., torch.arange(row_count, device=scales.device) // block_shape[0], :]
                block_shape = (1, block_shape[1])
            return scales.flatten(0, -2), block_shape
    raise tensors.create_shape_error(suffix, scales.shape, " or ".join(map(str, grids)))


def find_mxfp4_weights(checkpoint: Checkpoint, config: Config | None) -> ThirdPartyWeights:
    """Without a `config`, a weight needs both suffixes, since a float model may use either one."""
    return {
        tensors.prefix: ThirdPartyWeight(tensors, tensors.get_keys(["_blocks", "_scales"]), _read_mxfp4_weight)
        for tensors in base.find_by_suffix(checkpoint, "_blocks", "_scales")
        if config is not None or ("_blocks" in tensors and "_scales" in tensors)
    }


def _read_mxfp4_weight(tensors: PrefixedTensors, shape: Shape) -> CanonicalWeight:
    row_count, column_count = shape
    blocks = tensors.read("_blocks", [torch.uint8])
    row_shape = (column_count / MXFP4_BLOCK_SIZE, MXFP4_BLOCK_SIZE // 2)
    if blocks.shape[-2:] != row_shape or math.prod(blocks.shape[:-2]) != row_count:
        raise tensors.create_shape_error("_blocks", blocks.shape, f"{row_count} rows of {column_count}")
    scales = read_e8m0_scales(tensors, "_scales", blocks.shape[:-1]).reshape(row_count, -1)
    return assemble_weight("mxfp4", shape, blocks.reshape(row_count, -1), scales, (1, MXFP4_BLOCK_SIZE))


def read_e8m0_scales(tensors: PrefixedTensors, suffix: str, *shapes: tuple[int, ...]) -> torch.Tensor:
    """Returns the biased exponents as uint8."""
    scales = tensors.read(suffix, [torch.uint8, torch.float8_e8m0fnu], *shapes).view(torch.uint8)
    if (scales == E8M0_NAN).any():
        raise tensors.create_error(suffix, "holds NaN")
    return scales
