"""Generates the C++ that converts stored codes and scales to the operands of a dot product."""

import functools
import math
from collections.abc import Iterable
from dataclasses import dataclass

from ...formats import Format
from .instruction_sets import FLOAT_DOT, DotProduct, InstructionSet

# Decoded as a normal number, a subnormal x gives (x + smallest normal) / 2, which `subnormal` inverts.
_LOAD_FLOAT16 = """[](Int32s half) {
  const Int32s normal = ((half & 0x7fff) << 13) + (112 << 23), subnormal = (Int32s)((Floats)normal * 2.f - 0x1p-14f);
  return (Floats)((subnormal < normal ? subnormal : normal) | (half >> 15 << 31));
}(widen_halves(data))"""

# For each scale type: its C++ type, and an expression that loads `Floats` from `data`.
SCALE_LOADS = {
    "float32": ("float", "load_as<Floats>(data)"),
    "bfloat16": ("uint16_t", "(Floats)(widen_halves(data) << 16)"),
    "float16": ("uint16_t", _LOAD_FLOAT16),
    "e8m0": ("uint8_t", "(Floats)((widen_bytes(data) & 255) << 23)"),
    "int8": ("int8_t", "__builtin_convertvector(widen_bytes(data), Floats)"),  # the second-level scale is applied last
}


@dataclass(frozen=True)
class LevelDecoder:
    """Converts codes to `level * multiplier + bias`, rounded to an integer if `dot.is_integer`."""

    dot: DotProduct
    body: str  # of the C++ function `decode_levels`
    multiplier: float = 1
    bias: int = 0
    max_level: int = 0  # in magnitude, after the multiplier and before the bias
    max_activation: int = 0
    uses_winograd: bool = False  # see `Microkernel`; if so, `max_activation` leaves headroom to add a level

    def can_overflow(self, block_size: int) -> bool:
        """Returns whether `block_size` products of the largest level and the largest activation exceed an int32."""
        return block_size * self.max_level * 2 ** (self.dot.lane_bits - 1) >= 2**31


@functools.cache
def create_level_decoder(format: Format, instruction_set: InstructionSet, is_exact: bool) -> LevelDecoder:
    """Returns the decoder for the fastest dot product that supports `format`, or for float32 if `is_exact`."""
    dots = [dot for dot in instruction_set.integer_dots if dot.code_bits == format.bits and not is_exact]
    if not dots:
        return LevelDecoder(FLOAT_DOT, _generate_float_decode(format, instruction_set))
    multiplier = _choose_multiplier(format, max(dot.max_level for dot in dots))
    low, high = (round(level * multiplier) for level in format.level_range)
    max_level = max(-low, high)
    dot = next(dot for dot in dots if max_level <= dot.max_level)
    bias = -low if dot.is_unsigned else 0
    if not format.codebook:
        body = "return codes;"
    elif format.bits == 4:  # 16 bytes for a byte shuffle, repeated in each 128-bit lane
        entries = [round(level * multiplier) + bias & 255 for level in format.codebook]
        body = _declare_constant("Codes codebook", entries * (instruction_set.vector_bytes // 16))
        body += instruction_set.look_up_bytes
    else:
        body = _generate_minifloat_decode(format, instruction_set, multiplier)
    # 8-bit lanes have no headroom for Winograd's additions, and scaling their sums would cancel the gain.
    uses_winograd = instruction_set.supports_winograd and dot.lane_bits == 16
    max_activation = 2 ** (dot.lane_bits - 1) - 1 - uses_winograd * (max_level + 1)
    return LevelDecoder(dot, body, multiplier, bias, max_level, max_activation, uses_winograd)


def _choose_multiplier(format: Format, max_integer: int) -> float:
    """Returns the multiplier that maps the codebook to integers up to `max_integer` with the least rounding error."""
    if not format.codebook:
        return 1
    absmax = max(map(abs, format.level_range))
    if format.bits == 8:  # a power of two keeps all but the smallest levels exact
        return 2 ** (int(max_integer / absmax).bit_length() - 1)

    def compute_error(multiplier: float) -> float:  # weighted by a Gaussian, since few weights have the outer levels
        errors = ((round(level * multiplier) / multiplier - level, level / absmax) for level in format.codebook)
        return sum(error**2 * math.exp(-2 * relative_level**2) for error, relative_level in errors)

    return min((sixteenths / 16 for sixteenths in range(16, int(16 * max_integer / absmax) + 1)), key=compute_error)


def _generate_minifloat_decode(format: Format, instruction_set: InstructionSet, multiplier: float) -> str:
    """Returns C++ that multiplies two int16 lookups: a significand and a signed power of two. Subnormals become 0."""
    count = 2 ** (format.bits - 1 - format.exponent_bits)  # of mantissa values
    significands = [(count + mantissa) * 2**14 // count for mantissa in range(count)]
    powers = [round(2 * level * multiplier) for level in format.codebook[::count]]  # the product is divided by 2^15
    return instruction_set.decode_minifloat.format(
        mantissa_bits=count.bit_length() - 1,
        significands=_join_literals(significands * (32 // count)),
        significand_bytes=_join_literals([significand >> 8 for significand in significands] * (16 // count)),
        powers=_join_literals(powers),
        power_bytes=_join_literals((power + 128) % 256 - 128 for power in powers[:16]),
    )


def _generate_float_decode(format: Format, instruction_set: InstructionSet) -> str:
    if not format.codebook:
        return "return __builtin_convertvector(codes, Floats);"
    if format.bits == 4:
        return _declare_constant("float codebook[]", format.codebook) + instruction_set.look_up_floats
    mantissa_bits, bias = format.bits - 1 - format.exponent_bits, 2 ** (format.exponent_bits - 1) - 1
    return f"""// Decoded as a normal number, a subnormal x gives (x + smallest normal) / 2, which `subnormal` inverts.
  const Floats normal = (Floats)(((codes & {2 ** (format.bits - 1) - 1}) << {23 - mantissa_bits}) + {127 - bias << 23});
  const Int32s subnormal = (Int32s)multiply_add(normal, splat<Floats>(2.f), splat<Floats>({-(2.0 ** (1 - bias))}f));
  const Int32s magnitude = subnormal < (Int32s)normal ? subnormal : (Int32s)normal;
  return (Floats)(magnitude | (codes >> {format.bits - 1} << 31));"""


def _declare_constant(declarator: str, entries: Iterable[float]) -> str:
    return f"alignas(64) static constexpr {declarator} = {{{_join_literals(entries)}}};\n  "


def _join_literals(entries: Iterable[float]) -> str:
    return ", ".join(map(repr, entries))
