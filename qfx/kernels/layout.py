"""The canonical layout of a weight's inner tensors. Each kernel backend's layout is a permutation of it."""

import torch

from ..formats import InnerTensors, WeightSpec
from ..formats.reference import dequantize_rows, restore_column_order, unpack_words

_CHUNK_ELEMENTS = 1 << 22  # bounds the temporaries of `decode_matrix`


class CanonicalLayout:
    """The layout that `WeightSpec` documents. Subclasses override `pack_tensor`, and the methods that invert it."""

    def pack_tensor(self, spec: WeightSpec, name: str, canonical: torch.Tensor) -> torch.Tensor:
        """Returns the inner tensor `name`, converted from the canonical layout to this one."""
        return canonical

    def clone_tensor(self, tensor: torch.Tensor) -> torch.Tensor:
        return tensor.clone()

    def gather_rows(self, name: str, tensor: torch.Tensor, rows: torch.Tensor) -> torch.Tensor:
        """Returns [*rows.shape, entries per row]. The codes within a row stay in this layout's order."""
        return tensor[rows]

    def unpack_codes(self, spec: WeightSpec, words: torch.Tensor) -> torch.Tensor:
        """Returns one code per column, in column order, from the `words` that `gather_rows` returned."""
        return unpack_words(spec.format, words).flatten(-2)

    def get_canonical_words(self, spec: WeightSpec, words: torch.Tensor) -> torch.Tensor:
        """Returns the `words` that `gather_rows` returned, with their codes in the canonical order."""
        return words

    def pack(self, spec: WeightSpec, canonical: InnerTensors) -> InnerTensors:
        return canonical | {name: self.pack_tensor(spec, name, canonical[name]) for name in spec.kernel_tensor_names}

    def unpack(self, spec: WeightSpec, inner_tensors: InnerTensors, rows: torch.Tensor | None = None) -> InnerTensors:
        """Returns `inner_tensors` in the canonical layout: the rows with indices `rows`, or by default all."""
        rows = torch.arange(spec.padded_row_count, device=inner_tensors["codes"].device) if rows is None else rows
        gathered = self._gather_tensors(spec, inner_tensors, rows)
        return gathered | {"codes": self.get_canonical_words(spec, gathered["codes"])}

    def decode_rows(
        self, spec: WeightSpec, inner_tensors: InnerTensors, rows: torch.Tensor, dtype: torch.dtype
    ) -> torch.Tensor:
        """Returns the dequantized rows with indices `rows`: [*rows.shape, K]."""
        gathered = self._gather_tensors(spec, inner_tensors, rows)
        values = dequantize_rows(spec, self.unpack_codes(spec, gathered["codes"]), gathered, dtype)
        return restore_column_order(spec, values, gathered["column_order"], rows) if spec.column_order_count else values

    def decode_matrix(
        self, spec: WeightSpec, inner_tensors: InnerTensors, rows: range, dtype: torch.dtype
    ) -> torch.Tensor:
        """Returns the dequantized range `rows`, computed in row chunks."""
        matrix = inner_tensors["codes"].new_empty((len(rows), spec.column_count), dtype=dtype)
        chunk_size = max(1, _CHUNK_ELEMENTS // spec.padded_column_count)
        indices = torch.arange(rows.start, rows.stop, device=matrix.device)
        for chunk, chunk_indices in zip(matrix.split(chunk_size), indices.split(chunk_size), strict=True):
            chunk.copy_(self.decode_rows(spec, inner_tensors, chunk_indices, dtype))
        return matrix

    def _gather_tensors(self, spec: WeightSpec, tensors: InnerTensors, rows: torch.Tensor) -> InnerTensors:
        names = spec.kernel_tensor_names
        return tensors | {name: self.gather_rows(name, tensors[name], rows).contiguous() for name in names}
