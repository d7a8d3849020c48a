"""Triton statements that load a tile of a weight and dequantize it in registers. Every kernel shares them.

A *level* is the value of a code before scaling. Decoders read the generated variables `words` (int32 codes), `scales`
and `offsets`, and produce the two adjacent columns that a tensor-core fragment keeps in one register.
"""

import itertools
import math
from dataclasses import dataclass

import torch

from ...formats import SECOND_LEVEL_SCALES, WORD_BITS, Format, SourceExpression, WeightSpec
from ...formats.description import INT8_OFFSET_MULTIPLIER
from .config import GemmConfig
from .layout import CHUNK_WORDS, STRIP_ROWS, uses_codebook_lookup
from .ptx import PTX_TYPES, emit_asm
from .runtime import get_triton_type

_BOTH_HALVES = 0x10001  # multiplying by it copies a 16-bit value into both halves of a word
# By scale type, converts a scale or offset in the top bits of the int32 `entry` to float32.
_ENTRY_CONVERSIONS = {
    "float32": "entry.to(tl.float32, bitcast=True)",
    "bfloat16": "entry.to(tl.float32, bitcast=True)",
    "float16": "(entry >> 16).to(tl.int16).to(tl.float16, bitcast=True).to(tl.float32)",
    "e8m0": "((entry >> 1) & 0x7f800000).to(tl.float32, bitcast=True)",
    "int8": "(entry >> 24).to(tl.float32)",
}


@dataclass(frozen=True)
class Float32Decoder:
    """Decodes one weight at a time, in float32. Works for every GPU and dtype."""

    format: Format
    dtype: torch.dtype

    @property
    def level_divisor(self) -> float:
        """Decoded levels are divided by this power of two, so scales must be multiplied by it."""
        return 1.0

    def emit_operand(self, value: str) -> str:
        """Converts a float32 expression to the type that `scales` and `offsets` must have."""
        return value

    def emit_setup(self) -> list[str]:
        """Returns the statements that all pairs of `words` share."""
        return []

    def emit_pair(self, index: int, is_scaled: bool) -> str:
        """Returns pair `index` of each word, along a new last axis. `is_scaled` applies `scales` and `offsets`."""
        format, pair_count = self.format, self.format.codes_per_word // 2
        positions = (2 * index, 2 * index + 1) if uses_codebook_lookup(format) else (index, index + pair_count)
        levels = [self._emit_level(format.extract_code(SourceExpression("words"), position)) for position in positions]
        values = [format.dequantize(level, "scales", "offsets") if is_scaled else level for level in levels]
        return f"tl.join({', '.join(values)}).to({get_triton_type(self.dtype)})"

    def _emit_level(self, code: SourceExpression) -> SourceExpression:
        if self.format.exponent_bits:  # through float16, since some GPUs flush float32 subnormals
            bits, unit = _emit_widened_float(self.format, torch.float16, code, 0, 1)
            return SourceExpression(f"{bits}.to(tl.int16).to(tl.float16, bitcast=True).to(tl.float32)") * (1 / unit)
        if not self.format.codebook:
            return SourceExpression(f"{code}.to(tl.float32)")
        levels = [repr(level) for level in self.format.codebook]
        for bit in range(self.format.bits):
            levels = [f"tl.where({code & 1 << bit} != 0, {odd}, {even})" for even, odd in itertools.batched(levels, 2)]
        return SourceExpression(levels[0])


@dataclass(frozen=True)
class PackedHalfDecoder(Float32Decoder):
    """Decodes two 16-bit weights per PTX instruction, on NVIDIA GPUs. Levels are exact, and a weight is rounded once.

    Integers and small floats are decoded by moving their bits into a 16-bit float, and other codebooks with `prmt`.
    """

    @property
    def level_divisor(self) -> float:
        if self.dtype == torch.bfloat16:
            return 64.0  # one multiplication raises the smallest subnormal, 2^-133, to at most 2^-6
        # Keeps levels below 4, so that a scale has the magnitude of its weights and fits float16 whenever they do.
        return 2.0 ** (math.floor(math.log2(max(self.format.codebook or self.format.level_range))) - 1)

    def emit_operand(self, value: str) -> str:
        return _emit_ptx(f"cvt.rn.{PTX_TYPES[self.dtype]}x2.f32 $0, $1, $1", value)

    def emit_setup(self) -> list[str]:
        if not uses_codebook_lookup(self.format):
            return []
        # `prmt` selects 4 of 8 bytes. So both halves of the codebook are looked up, and the code's top bit selects one.
        codebook = [self._get_bits(level / self.level_divisor) for level in self.format.codebook]
        lines = [
            "selectors = words & 0x77777777",
            f"half_selectors = {_emit_ptx('lop3.b32 $0, $1, 0x44444444, 0x32103210, 0xea', 'words >> 1')}",
        ]
        for half, byte in itertools.product(range(2), range(2)):  # the half of the word, and the byte of the level
            selector, half_selector = (SourceExpression(name) >> 16 * half for name in ("selectors", "half_selectors"))
            level_bytes = [bits >> 8 * byte & 255 for bits in codebook]
            constants = [f"{int.from_bytes(word, 'little'):#x}" for word in itertools.batched(level_bytes, 4)]
            lookups = [_emit_ptx(f"prmt.b32 $0, {a}, {b}, $1", selector) for a, b in itertools.batched(constants, 2)]
            lines.append(f"bytes{half}{byte} = {_emit_ptx('prmt.b32 $0, $1, $2, $3', *lookups, half_selector)}")
        return lines

    def emit_pair(self, index: int, is_scaled: bool) -> str:
        pair, triton_type = self.emit_packed_pair(index, is_scaled), get_triton_type(self.dtype)
        return f"tl.join({pair}.to(tl.int16), ({pair} >> 16).to(tl.int16)).to({triton_type}, bitcast=True)"

    def emit_packed_pair(self, index: int, is_scaled: bool) -> str:
        """Returns `emit_pair`'s values as one int32 per pair, which is the operand type of `mma.sync`."""
        levels = self._emit_packed_levels(index)
        if not is_scaled:
            return levels
        if self.format.has_zero_point:  # the addition is exact
            return self.emit_fma(self.emit_fma(levels, 1.0, "offsets"), "scales", -0.0)
        return self.emit_fma(levels, "scales", "offsets" if self.format.has_offset else -0.0)

    def emit_fma(self, *operands: str | float) -> str:
        """Returns `a * b + c` on packed pairs. A float operand is a constant for both halves."""
        packed = [operand if isinstance(operand, str) else self._emit_constant(operand) for operand in operands]
        return _emit_ptx(f"fma.rn.{PTX_TYPES[self.dtype]}x2 $0, $1, $2, $3", *packed)

    def _emit_packed_levels(self, index: int) -> str:
        format, words, first_bit = self.format, SourceExpression("words"), index * self.format.bits
        if uses_codebook_lookup(format):
            selector = (0x5140, 0x7362)[index % 2]
            return _emit_ptx(f"prmt.b32 $0, $1, $2, {selector:#x}", f"bytes{index // 2}0", f"bytes{index // 2}1")
        if format.exponent_bits:
            bits, unit = _emit_widened_float(format, self.dtype, words, first_bit, _BOTH_HALVES)
            return self.emit_fma(bits, 1 / unit / self.level_divisor, -0.0)
        # A float whose low byte is `code` equals `base + code * step`.
        base, step = (1024.0, 1.0) if self.dtype == torch.float16 else (0.0, 2.0**-133)
        shift, bias = first_bit % 8, 2 ** (format.bits - 1) if format.is_signed else 0
        and_mask, xor_mask = (2**format.bits - 1) << shift, self._get_bits(base) | bias << shift
        mask_and_flip = f"lop3.b32 $0, $1, {and_mask * _BOTH_HALVES:#x}, {xor_mask * _BOTH_HALVES:#x}, 0x6a"
        floats = _emit_ptx(mask_and_flip, words >> first_bit - shift)
        factor = 1 / (step * 2**shift * self.level_divisor)
        return self.emit_fma(floats, factor, -(base * factor + bias / self.level_divisor))

    def _emit_constant(self, value: float) -> str:
        return f"tl.full((), {_to_int32(self._get_bits(value) * _BOTH_HALVES)}, tl.int32)"

    def _get_bits(self, value: float) -> int:
        return int(torch.tensor(value, dtype=self.dtype, device="cpu").view(torch.uint16))


def _emit_widened_float(
    format: Format, dtype: torch.dtype, words: SourceExpression, first_bit: int, mask_multiplier: int
) -> tuple[SourceExpression, float]:
    """Returns the small float at `first_bit` with its fields moved to those of `dtype`, and the value that 1.0 gets."""
    mantissa_bits, magnitude_bits = -int(math.log2(torch.finfo(dtype).eps)), format.bits - 1

    def move_bits(source: int, target: int, width: int) -> SourceExpression:
        shifted = words << target - source if target >= source else words >> source - target
        return shifted & _to_int32((2**width - 1 << target) * mask_multiplier)

    magnitude = move_bits(first_bit, mantissa_bits - (magnitude_bits - format.exponent_bits), magnitude_bits)
    bits = SourceExpression(f"({magnitude} | {move_bits(first_bit + magnitude_bits, 15, 1)})")
    return bits, torch.finfo(dtype).tiny * 2.0 ** (2 ** (format.exponent_bits - 1) - 2)


def _emit_ptx(instruction: str, *operands: str) -> SourceExpression:
    return SourceExpression(emit_asm(f"{instruction};", "r", [("r", operand) for operand in operands], is_pure=True))


def _to_int32(word: int) -> int:
    return word - (word >> WORD_BITS - 1 << WORD_BITS)


class WeightReader:
    """Emits the loads of [block_n, block_k] tiles from the kernel parameters CODES{index}, SCALES{index} and so on.

    The statements read `first_strip`, `last_strip`, `rows`, `step` and `k_start`, which must start a group. `k_end` is
    the largest column bound of any step; loads are masked if it exceeds the stored columns.

    No operation between a load and `tl.dot` may depend on `tl.arange`: Triton 3.6 would send the decoded tile through
    shared memory.
    """

    def __init__(self, spec: WeightSpec, decoder: Float32Decoder, config: GemmConfig, index: int, k_end: int = 0):
        self.spec, self.decoder, self.config, self.index = spec, decoder, config, index
        self.chunk_columns = CHUNK_WORDS * spec.format.codes_per_word // STRIP_ROWS
        self.strip_count, self.chunk_count = config.block_n // STRIP_ROWS, config.block_k // self.chunk_columns
        # Per-row scales are not loaded in the loop: they apply to the finished accumulator.
        self.group_tensor_names = () if spec.has_row_scales else spec.group_tensor_names
        self._group_count = 1 if spec.has_row_scales else config.block_k // spec.group_size
        self._words_per_group = STRIP_ROWS * spec.scale_dtype.itemsize // 4
        self._needs_mask = k_end > spec.padded_column_count

    def emit_pointers(self) -> list[str]:
        spec, index, chunk_columns, group_words = self.spec, self.index, self.chunk_columns, self._words_per_group
        row_to_word = f"// {8 // group_words}" if group_words <= 8 else f"* {group_words // 8}"
        first_chunk = f"strip * {spec.padded_column_count // chunk_columns} + k_start // {chunk_columns}"
        return [
            "# Strips past the end repeat the last one, so loads need no row mask.",
            f"strip = tl.minimum(first_strip + tl.arange(0, {self.strip_count}), last_strip).to(tl.int64)",
            f"codes_pointers{index} = CODES{index} + tl.arange(0, {self.chunk_count * CHUNK_WORDS})[None, :]"
            f" + (({first_chunk}) * {CHUNK_WORDS})[:, None]",
        ] + [
            # Loaded as int32, since Triton does not pipeline narrower loads.
            f"{name}_pointers{index} = {name.upper()}{index}.to(tl.pointer_type(tl.int32))"
            f" + ((strip * {spec.groups_per_row} + k_start // {spec.group_size}) * {group_words})[:, None, None]"
            f" + (tl.arange(0, {self._group_count}) * {group_words})[None, :, None]"
            f" + (tl.arange(0, 8) {row_to_word})[None, None, :]"
            for name in self.group_tensor_names
        ]

    def emit_words(self) -> list[str]:
        """Defines `words`, one step's codes, with the axes (strip, row // 8, row % 8, chunk, half of it, lane % 4)."""
        word_count, shape = self.chunk_count * CHUNK_WORDS, (self.strip_count, self.chunk_count, 8, 4, 2, 2)
        columns = f"(tl.arange(0, {word_count}) // {CHUNK_WORDS} * {self.chunk_columns})[None, :]"
        return [
            "words = " + self._emit_load(f"codes_pointers{self.index} + step * {word_count}", columns),
            f"words = tl.permute(tl.reshape(words, {shape}), (0, 4, 2, 1, 5, 3))",
        ]

    def emit_weights(self, permutes_columns: bool = False) -> list[str]:
        """Defines `weights`, one step's [block_n, block_k] tile, before `emit_row_scales` is applied.

        `permutes_columns` reorders each run of 16 columns so that a thread's four columns are adjacent.
        """
        block_n, is_scaled = self.config.block_n, bool(self.group_tensor_names)
        names = [f"pair{index}" for index in range(self.spec.format.codes_per_word // 2)]
        # Each join appends an axis, so the last axes are the bits of the pair's index, lowest first.
        index_bits = len(names).bit_length() - 1
        order = (0, 1, *range(3 + index_bits, 4, -1), *((2, 4) if permutes_columns else (4, 2)), 3)
        return [
            *self.emit_words(),
            f"words = tl.reshape(words, {(block_n, self._group_count, self.chunk_count * 8 // self._group_count)})",
            *(line for name in self.group_tensor_names for line in self._emit_group_load(name)),
            *self.decoder.emit_setup(),
            *(f"{name} = {self.decoder.emit_pair(index, is_scaled)}" for index, name in enumerate(names)),
            f"pairs = tl.reshape({_emit_join(names)}, {(block_n, 2 * self.chunk_count, 4, 2, *[2] * index_bits)})",
            f"weights = tl.reshape(tl.permute(pairs, {order}), {(block_n, self.config.block_k)})",
        ]

    def emit_row_scales(self) -> str | None:
        """Returns the vector of per-row scales or second-level scales for `rows`, or None if the weight has neither."""
        spec = self.spec
        if not spec.has_row_scales and spec.scale_type != "int8":
            return None
        name, factor = ("scales", self.decoder.level_divisor) if spec.has_row_scales else (SECOND_LEVEL_SCALES, 1.0)
        offset = f"tl.minimum(rows // {STRIP_ROWS}, last_strip) * {STRIP_ROWS} + rows % 8 * 2 + rows // 8 % 2"
        return f"(tl.load({name.upper()}{self.index} + {offset}) * {factor})"

    def emit_group_operand(self, name: str) -> str:
        """Converts the "scales" or "offsets" value in the top bits of the int32 `entry` to the decoder's operand."""
        scale_type, divisor = self.spec.scale_type, self.decoder.level_divisor
        if name == "scales":
            factor = divisor
        elif self.spec.format.has_zero_point:  # it is added to levels that are already divided
            factor = 1 / divisor
        else:
            factor = INT8_OFFSET_MULTIPLIER if scale_type == "int8" else 1
        return self.decoder.emit_operand(_ENTRY_CONVERSIONS[scale_type] + (f" * {factor}" if factor != 1 else ""))

    def _emit_group_load(self, name: str) -> list[str]:
        """Defines `name`, which is "scales" or "offsets", as [block_n, groups in the step, 1]."""
        bits, group_count = 8 * self.spec.scale_dtype.itemsize, self._group_count
        columns = f"(tl.arange(0, {group_count}) * {self.spec.group_size})[None, :, None]"
        pointers = f"{name}_pointers{self.index} + step * {group_count * self._words_per_group}"
        loaded, halves = self._emit_load(pointers, columns), f"entry << {bits}, entry & -{2 ** (32 - bits)}"
        if bits == 8:
            # Masks select a row's half of the word. A shift by `arange` would send the tile through shared memory.
            masks = [f"(tl.arange(0, 8) % 2 == {parity})[None, None, :]" for parity in (0, 1)]
            even, odd = (self._emit_load(pointers, columns, mask) for mask in masks)
            loaded = f"({even} << 16) | {odd}"
        elif bits == 32:
            halves = f"entry, tl.permute({self._emit_load(pointers + ' + 1', columns)}, (0, 2, 1))"
        return [
            # Transposed first: from Triton 3.8, a join along the contiguous axis changes the `mma.sync` weight layout.
            f"entry = tl.permute({loaded}, (0, 2, 1))",
            f"entry = tl.join({halves})",
            f"entry = tl.reshape(tl.permute(entry, (0, 3, 1, 2)), {(self.config.block_n, group_count, 1)})",
            f"{name} = {self.emit_group_operand(name)}",
        ]

    def _emit_load(self, pointers: str, columns: str, *masks: str) -> str:
        if self._needs_mask:
            masks += (f"({columns} + k_start + step * {self.config.block_k} < {self.spec.padded_column_count})",)
        return f"tl.load({pointers}, {' & '.join(masks)}, 0)" if masks else f"tl.load({pointers})"


def _emit_join(names: list[str]) -> str:
    middle = len(names) // 2
    return f"tl.join({_emit_join(names[:middle])}, {_emit_join(names[middle:])})" if middle else names[0]
