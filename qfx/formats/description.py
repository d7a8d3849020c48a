"""The quantization formats.

A *code* is a stored integer of 4 or 8 bits. Its *level* is the code itself, or its entry in the format's codebook.
`Format.extract_code` and `Format.dequantize` use only operators that tensors, Triton and C++ vectors share. On tensors
they are the reference implementation, and on `SourceExpression`s they generate source. Decoders that are specialized
for integer dot products or packed 16-bit floats are generated from the format's fields instead.
"""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch

WORD_BITS = 32

# The storage dtype of scales and offsets, by scale type. An e8m0 scale is the exponent field of a float32.
FLOAT_SCALE_DTYPES = {"float32": torch.float32, "bfloat16": torch.bfloat16, "float16": torch.float16}
SCALE_DTYPES = FLOAT_SCALE_DTYPES | {"e8m0": torch.uint8, "int8": torch.int8}
# Int8 scales and offsets are multiplied by their row's second-level scale. Offsets are also multiplied by this, the
# typical ratio of an offset to its scale.
INT8_OFFSET_MULTIPLIER = 8


class SourceExpression(str):
    """An expression in generated C++ or Triton. Its operators return the source of the combined expression."""

    def __add__(self, other: object) -> "SourceExpression":
        return SourceExpression(f"({self} + {other})")

    def __mul__(self, other: object) -> "SourceExpression":
        return SourceExpression(f"({self} * {other})")

    def __and__(self, other: object) -> "SourceExpression":
        return SourceExpression(f"({self} & {other})")

    def __lshift__(self, bits: int) -> "SourceExpression":
        return SourceExpression(f"({self} << {bits})") if bits else self

    def __rshift__(self, bits: int) -> "SourceExpression":
        return SourceExpression(f"({self} >> {bits})") if bits else self


@dataclass(frozen=True)
class Format:
    """A weight's value is `level * scale + offset`, or `(level + offset) * scale` if `has_zero_point`."""

    name: str
    bits: int
    is_signed: bool
    has_offset: bool
    group_sizes: tuple[int | None, ...]  # the first is the default; None is one scale per row
    codebook: tuple[float, ...] = ()  # the level of each code; empty if the level is the code
    exponent_bits: int = 0  # nonzero if the codebook is a minifloat: sign, exponent and mantissa bits
    scale_type: str = "bfloat16"  # of group scales; bfloat16 has float32's range
    nan_codes: tuple[int, ...] = ()  # other libraries read these as NaN, so they are never stored
    has_zero_point: bool = False  # the offset is a negated zero point

    @property
    def codes_per_word(self) -> int:
        return WORD_BITS // self.bits

    @property
    def can_double_quant(self) -> bool:
        return self.bits == 4 and self.scale_type == "bfloat16" and not self.has_zero_point

    @cached_property
    def level_range(self) -> tuple[float, float]:
        if self.codebook:
            levels = [level for code, level in enumerate(self.codebook) if code not in self.nan_codes]
            return min(levels), max(levels)
        max_signed_level = 2 ** (self.bits - 1) - 1
        return (-max_signed_level, max_signed_level) if self.is_signed else (0, 2**self.bits - 1)

    def extract_code(self, lane: Any, position: Any, lane_bits: int = WORD_BITS) -> Any:
        """Returns the code at index `position` of the integer `lane`, counted from its low bits."""
        if self.is_signed:
            return (lane << (lane_bits - self.bits * (position + 1))) >> (lane_bits - self.bits)
        return (lane >> (self.bits * position)) & (2**self.bits - 1)

    def dequantize(self, level: Any, scale: Any, offset: Any) -> Any:
        """Returns the weight's value."""
        if self.has_zero_point:
            return (level + offset) * scale
        return level * scale + offset if self.has_offset else level * scale


# Quantiles of the normal distribution, from Dettmers et al., "QLoRA" (2023), appendix E.
_NF4_CODEBOOK = (
    -1.0, -0.6961928009986877, -0.5250730514526367, -0.39491748809814453,
    -0.28444138169288635, -0.18477343022823334, -0.09105003625154495, 0.0,
    0.07958029955625534, 0.16093020141124725, 0.24611230194568634, 0.33791524171829224,
    0.44070982933044434, 0.5626170039176941, 0.7229568362236023, 1.0,
)  # fmt: skip
_INT4S_CODEBOOK = tuple(float(code - 8) for code in range(16))
# bitsandbytes' FP4 is not E2M1: its levels are in a different order, and its subnormal is far smaller.
_BNB_FP4_CODEBOOK = tuple(sign * twelfths / 12 for sign in (1, -1) for twelfths in (0, 0.0625, 8, 12, 4, 6, 2, 3))


def _create_minifloat_format(name: str, bits: int, exponent_bits: int, **fields: Any) -> Format:
    """Returns a float format with subnormals and no infinity, like the OCP's E2M1 and E4M3."""
    mantissa_count, bias = 2 ** (bits - 1 - exponent_bits), 2 ** (exponent_bits - 1) - 1
    magnitudes = [
        (mantissa / mantissa_count + (exponent > 0)) * 2.0 ** (max(exponent, 1) - bias)
        for exponent in range(2**exponent_bits)
        for mantissa in range(mantissa_count)
    ]
    codebook = (*magnitudes, *(-magnitude for magnitude in magnitudes))
    return Format(name, bits, False, False, codebook=codebook, exponent_bits=exponent_bits, **fields)


def _create_torchao_nf4_format(name: str, dtype: torch.dtype) -> Format:
    """Returns torchao's NF4, whose levels are rounded to four decimals and then to the weight's `dtype`."""
    levels = torch.tensor([round(level, 4) for level in _NF4_CODEBOOK], dtype=dtype, device="cpu")
    return Format(name, 4, False, False, (64, 32, 128), tuple(levels.tolist()))


# The formats that a user can request.
FORMATS = {
    format.name: format
    for format in (
        Format("int8", bits=8, is_signed=True, has_offset=False, group_sizes=(None, 32, 64, 128)),
        Format("int4", bits=4, is_signed=False, has_offset=True, group_sizes=(64, 32, 128)),
        Format("nf4", bits=4, is_signed=False, has_offset=False, group_sizes=(64, 32, 128), codebook=_NF4_CODEBOOK),
        _create_minifloat_format("fp4", bits=4, exponent_bits=2, group_sizes=(64, 32, 128)),
        _create_minifloat_format("mxfp4", bits=4, exponent_bits=2, group_sizes=(32,), scale_type="e8m0"),
        _create_minifloat_format("fp8", 8, exponent_bits=4, group_sizes=(None, 32, 64, 128), nan_codes=(0x7F, 0xFF)),
        Format("int4z", bits=4, is_signed=False, has_offset=True, group_sizes=(64, 32, 128), has_zero_point=True),
        Format("int4s", bits=4, is_signed=False, has_offset=False, group_sizes=(64, 32, 128), codebook=_INT4S_CODEBOOK),
    )
}

# Adds the formats that only weights imported from other libraries have.
ALL_FORMATS = FORMATS | {
    format.name: format
    for format in (
        Format("int8z", bits=8, is_signed=True, has_offset=True, group_sizes=(128, 32, 64), has_zero_point=True),
        Format("bnb_fp4", 4, is_signed=False, has_offset=False, group_sizes=(64, 32, 128), codebook=_BNB_FP4_CODEBOOK),
        *(_create_torchao_nf4_format(f"ao_nf4_{name}", dtype) for name, dtype in FLOAT_SCALE_DTYPES.items()),
    )
}
