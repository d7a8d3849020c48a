"""The reference dequantization in ATen ops, which defines the value of every weight."""

import functools

import torch

from ..torch_compat.dispatch import is_fake
from .description import INT8_OFFSET_MULTIPLIER, Format
from .spec import SECOND_LEVEL_SCALES, InnerTensors, WeightSpec


def pack_words(format: Format, codes: torch.Tensor) -> torch.Tensor:
    """Packs integer `codes` [..., K] into int32 words [..., K * bits / 32], low bits first."""
    packed = codes.to(torch.uint8).contiguous()
    return (pack_nibbles(packed & 15) if format.bits == 4 else packed).view(torch.int32)


def unpack_words(format: Format, words: torch.Tensor) -> torch.Tensor:
    """Unpacks int32 `words` [..., W] into codes [..., W, codes per word]."""
    positions = torch.arange(format.codes_per_word, dtype=torch.int32, device=words.device)
    return format.extract_code(words.unsqueeze(-1), positions)


def pack_nibbles(codes: torch.Tensor) -> torch.Tensor:
    """Packs uint8 `codes` below 16 in pairs, low nibble first. An odd last code is paired with zero."""
    packed = codes[..., ::2].clone(memory_format=torch.contiguous_format)
    packed[..., : codes.shape[-1] // 2] |= codes[..., 1::2] << 4
    return packed


def unpack_nibbles(packed: torch.Tensor) -> torch.Tensor:
    """Unpacks uint8 [..., B] into [..., 2 * B], low nibble first."""
    return torch.stack([packed & 15, packed >> 4], -1).flatten(-2)


def dequantize_rows(
    spec: WeightSpec, codes: torch.Tensor, inner_tensors: InnerTensors, dtype: torch.dtype
) -> torch.Tensor:
    """Returns values [..., K] in stored column order, from `codes` [..., padded K] and those rows' `inner_tensors`."""
    groups = codes.unflatten(-1, (spec.groups_per_row, spec.group_size))
    scales = decode_group_tensor(spec, inner_tensors, "scales").unsqueeze(-1)
    offsets = decode_group_tensor(spec, inner_tensors, "offsets").unsqueeze(-1) if "offsets" in inner_tensors else None
    values = dequantize_codes(spec.format, groups, scales, offsets).flatten(-2)
    end_column = spec.leading_padding + spec.column_count
    if spec.groups_per_row > 1 and spec.column_count % spec.group_size:
        # Inductor may split a C++ loop by the group size and drop the remainder. `as_strided` forces it to realize
        # whole groups first.
        values = values.contiguous()
        values = values.as_strided((*values.shape[:-1], end_column), values.stride())
    values = values[..., spec.leading_padding : end_column]
    if spec.has_column_affine:
        values = values * inner_tensors["column_scale"] + inner_tensors["column_offset"]
        if dtype == torch.float16:  # the scale search cannot keep every column within float16's range
            values = values.clamp(torch.finfo(dtype).min, torch.finfo(dtype).max)
    return values.to(dtype).contiguous()


def decode_group_tensor(spec: WeightSpec, inner_tensors: InnerTensors, name: str) -> torch.Tensor:
    """Returns the inner tensor `name`, "scales" or "offsets", as float32. An e8m0 value of 0 decodes to zero."""
    if spec.scale_type == "e8m0":
        return (inner_tensors[name].int() << 23).view(torch.float32)
    if spec.scale_type == "int8":
        multiplier = INT8_OFFSET_MULTIPLIER if name == "offsets" else 1
        return inner_tensors[name].float() * (inner_tensors[SECOND_LEVEL_SCALES] * multiplier)
    return inner_tensors[name].float()


def encode_e8m0(scales: torch.Tensor) -> torch.Tensor:
    """Returns the uint8 exponents of float32 `scales` that are powers of two."""
    return (scales.view(torch.int32) >> 23).to(torch.uint8)


def dequantize_codes(
    format: Format, codes: torch.Tensor, scales: torch.Tensor, offsets: torch.Tensor | None
) -> torch.Tensor:
    """Returns the float32 values of integer `codes`. `scales` and `offsets` are float32, and are broadcast."""
    if not format.codebook:
        return format.dequantize(codes.float(), scales, offsets)
    codes = codes.int()
    levels = compute_levels(format, codes) if is_fake(codes) else _get_codebook(format, codes.device)[codes]
    return format.dequantize(levels, scales, offsets)


def compute_levels(format: Format, codes: torch.Tensor) -> torch.Tensor:
    """Returns `codebook[codes]` from pointwise ops, which fuse and add no constant tensor to a traced graph."""
    if not format.exponent_bits:
        levels = [torch.full_like(codes, level, dtype=torch.float32) for level in format.codebook]
        for bit in range(format.bits):
            is_set = codes & 1 << bit != 0
            levels = [high.where(is_set, low) for low, high in zip(levels[::2], levels[1::2], strict=True)]
        return levels[0]
    mantissa_bits = format.bits - 1 - format.exponent_bits
    unsigned_codes = codes & 2 ** (format.bits - 1) - 1
    shift = ((unsigned_codes >> mantissa_bits) - 1).clamp(min=0)
    # Every level is an integer multiple of the smallest subnormal, `codebook[1]`.
    magnitudes = (unsigned_codes - (shift << mantissa_bits) << shift).float() * format.codebook[1]
    return magnitudes.where(codes == unsigned_codes, -magnitudes)


@functools.cache
def _get_codebook(format: Format, device: torch.device) -> torch.Tensor:
    return torch.tensor(format.codebook, dtype=torch.float32, device=device)


def restore_column_order(
    spec: WeightSpec, values: torch.Tensor, column_order: torch.Tensor, rows: torch.Tensor
) -> torch.Tensor:
    """Returns `values`, the result of `dequantize_rows` for row indices `rows`, in the original column order."""
    inverse_order = column_order.argsort()
    if spec.column_order_count == 1:
        return values.index_select(-1, inverse_order[0])
    return values.gather(-1, inverse_order[rows // spec.rows_per_column_order])


def are_permutations(column_order: torch.Tensor) -> bool:
    """Returns whether each row is a permutation. Compiled code indexes by `column_order` with no bounds check."""
    identity = torch.arange(column_order.shape[1], device=column_order.device)
    return column_order.is_meta or bool((column_order.sort().values == identity).all())
