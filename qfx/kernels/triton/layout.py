"""The Triton weight layout: strips of 16 rows, in the fragment order of a tensor core's left operand.

Codes are int32 [strips, chunks, 128]. A chunk is one 16-byte load by each of a warp's 32 threads, and its words are
indexed by (row % 8, lane % 4, row // 8, half of the chunk). A word holds pairs of adjacent columns, 8 columns apart,
starting at column `2 * (lane % 4)`. So each thread decodes exactly the weights that the matmul needs from it.

Scales and offsets are [strips, groups, 8, 2], where the last two axes are row % 8 and row // 8.
"""

import torch

from ...formats import ROW_ALIGNMENT, Format, WeightSpec
from ...formats.reference import pack_words, unpack_words
from ..layout import CanonicalLayout

STRIP_ROWS = ROW_ALIGNMENT
CHUNK_WORDS = 128
_MAX_REPACKED_WORDS = 1 << 22  # at a time, which bounds temporary memory


class TritonLayout(CanonicalLayout):
    def pack_tensor(self, spec: WeightSpec, name: str, canonical: torch.Tensor) -> torch.Tensor:
        strip_count = len(canonical) // STRIP_ROWS
        if name != "codes":
            permuted = canonical.reshape(strip_count, 2, 8, -1).permute(0, 3, 2, 1)
            return permuted.clone(memory_format=torch.contiguous_format)
        words = torch.cat([_pack_pairs(spec.format, rows) for rows in _split_rows(canonical)])
        return words.view(strip_count, 2, 8, -1, 4, 2).permute(0, 3, 2, 4, 1, 5).reshape(strip_count, -1, CHUNK_WORDS)

    def gather_rows(self, name: str, tensor: torch.Tensor, rows: torch.Tensor) -> torch.Tensor:
        strip, half, row = rows >> 4, (rows >> 3) & 1, rows & 7
        if name != "codes":
            return tensor.permute(0, 3, 2, 1)[strip, half, row]
        return tensor.unflatten(-1, (8, 4, 2, 2)).permute(0, 4, 2, 1, 3, 5)[strip, half, row].flatten(-3)

    def unpack_codes(self, spec: WeightSpec, words: torch.Tensor) -> torch.Tensor:
        codes = unpack_words(spec.format, words)
        pairs = codes.unflatten(-1, (-1, 2)) if uses_codebook_lookup(spec.format) else codes.unflatten(-1, (2, -1)).mT
        return pairs.unflatten(-3, (-1, 4, 2)).movedim(-4, -2).flatten(-5)

    def get_canonical_words(self, spec: WeightSpec, words: torch.Tensor) -> torch.Tensor:
        return torch.cat([pack_words(spec.format, self.unpack_codes(spec, rows)) for rows in _split_rows(words)])


def uses_codebook_lookup(format: Format) -> bool:
    # A lookup needs a pair's codes in adjacent bits. Arithmetic decoding needs one in each half of the word.
    return bool(format.codebook) and not format.exponent_bits


def _split_rows(words: torch.Tensor) -> tuple[torch.Tensor, ...]:
    return words.split(max(1, _MAX_REPACKED_WORDS // words.shape[1]))


def _pack_pairs(format: Format, canonical: torch.Tensor) -> torch.Tensor:
    """Reorders the codes within each row, so that every word holds the column pairs of one thread."""
    codes = unpack_words(format, canonical).to(torch.uint8)
    pairs = codes.view(len(canonical), -1, 2, format.codes_per_word // 2, 4, 2).movedim(-2, -4)
    return pack_words(format, (pairs if uses_codebook_lookup(format) else pairs.mT).flatten(1))
