"""`WeightSpec`: the hashable metadata of a quantized weight. Its data is a dict of inner tensors."""

import math
from dataclasses import asdict, dataclass, replace
from functools import cached_property
from typing import Any, Self

import torch

from .description import ALL_FORMATS, FLOAT_SCALE_DTYPES, SCALE_DTYPES, Format

type InnerTensors = dict[str, torch.Tensor]

# Every kernel backend's layout has the same padding, so converting between layouts is a permutation.
ROW_ALIGNMENT, COLUMN_ALIGNMENT = 16, 64
# An imported weight may have groups smaller than the minimum. It is then dequantized for each use.
MIN_FUSED_GROUP_SIZE, MAX_GROUP_SIZE = 32, 128

# Checkpoints, pickles and exported programs store this inner tensor and these fields of `WeightSpec` under other names.
SECOND_LEVEL_SCALES = "units"
_STORED_FIELD_NAMES = {
    "block_shape": "block",
    "has_column_affine": "balanced",
    "leading_padding": "lead",
    "column_order_count": "orders",
}


def ceil_div(dividend: int, divisor: int) -> int:
    return -(-dividend // divisor)


def round_up(size: int, alignment: int) -> int:
    return ceil_div(size, alignment) * alignment


@dataclass(frozen=True)
class WeightSpec:
    """Describes a quantized [N, K] matrix whose rows are output features.

    In the canonical layout, which is the same on every device and is the one that files store, its inner tensors are:

    - `codes`: int32 [padded N, padded K * bits / 32], low bits first.
    - `scales`, and `offsets` if the format has them: [padded N, groups per row].
    - `SECOND_LEVEL_SCALES`, if `scale_type` is int8: float32 [padded N, 1].
    - `column_scale` and `column_offset`, if `has_column_affine`: float32 [K], applied to the dequantized values.
    - `column_order`, if `column_order_count`: int64 [column_order_count, K], the original index of each stored column
      (GPTQ's activation order). Each permutation applies to an equal range of rows, such as an expert.

    A new field needs a default, so that existing files still load.
    """

    format_name: str
    shape: tuple[int, ...]
    block_shape: tuple[int, int]  # the rows and columns that share a scale
    scale_type: str
    has_column_affine: bool = False
    leading_padding: int = 0  # padding columns before the K real ones, in a shard that starts inside a group
    column_order_count: int = 0

    @classmethod
    def create(
        cls,
        format_name: str,
        shape: tuple[int, ...],
        group_size: int | None,
        has_column_affine: bool = False,
        double_quant: bool = False,
    ) -> Self:
        """Returns the spec with the format's scale type, or with one float32 scale per row if `group_size` is None."""
        if group_size is None:
            return cls(format_name, shape, (1, round_up(shape[-1], COLUMN_ALIGNMENT)), "float32", has_column_affine)
        format = ALL_FORMATS[format_name]
        scale_type = "int8" if double_quant and format.can_double_quant else format.scale_type
        return cls(format_name, shape, (1, group_size), scale_type, has_column_affine)

    @classmethod
    def from_stored(cls, fields: dict[str, Any]) -> Self:
        """Returns the inverse of `to_stored`. If `fields` comes from a file, the caller must check `is_valid`."""
        fields = {**fields, "shape": tuple(fields["shape"]), "block": tuple(fields["block"])}
        if unknown_names := fields.keys() & _STORED_FIELD_NAMES.keys():  # `cls` rejects all other unknown names
            raise TypeError(f"a stored spec has no field {min(unknown_names)!r}")
        field_names = {stored_name: name for name, stored_name in _STORED_FIELD_NAMES.items()}
        return cls(**{field_names.get(name, name): value for name, value in fields.items()})

    def to_stored(self) -> dict[str, Any]:
        """Returns the fields under the names that files and op arguments use."""
        return {_STORED_FIELD_NAMES.get(name, name): value for name, value in asdict(self).items()}

    @cached_property
    def format(self) -> Format:
        return ALL_FORMATS[self.format_name]

    @property
    def scale_dtype(self) -> torch.dtype:
        return SCALE_DTYPES[self.scale_type]

    @cached_property
    def row_count(self) -> int:
        return self.shape[-2]

    @cached_property
    def column_count(self) -> int:
        return self.shape[-1]

    @property
    def group_size(self) -> int:
        return self.block_shape[1]

    @property
    def padded_row_count(self) -> int:
        return round_up(self.row_count, ROW_ALIGNMENT)

    @cached_property
    def padded_column_count(self) -> int:
        return round_up(self.leading_padding + self.column_count, math.lcm(COLUMN_ALIGNMENT, self.group_size))

    @property
    def groups_per_row(self) -> int:
        return self.padded_column_count // self.group_size

    @property
    def rows_per_column_order(self) -> int:
        return self.row_count // max(self.column_order_count, 1)

    @cached_property
    def has_row_scales(self) -> bool:
        """Whether each row has one float32 scale and no offset."""
        is_whole_row = self.group_size == round_up(self.column_count, COLUMN_ALIGNMENT) and not self.leading_padding
        return is_whole_row and self.scale_type == "float32" and not self.format.has_offset

    @cached_property
    def group_tensor_names(self) -> tuple[str, ...]:
        return ("scales", "offsets") if self.format.has_offset else ("scales",)

    @cached_property
    def kernel_tensor_names(self) -> tuple[str, ...]:
        """The inner tensors that are indexed by row. GEMM kernels read no others."""
        return ("codes", *self.group_tensor_names, *((SECOND_LEVEL_SCALES,) if self.scale_type == "int8" else ()))

    @cached_property
    def inner_tensor_names(self) -> tuple[str, ...]:
        affine_names = ("column_scale", "column_offset") if self.has_column_affine else ()
        return self.kernel_tensor_names + affine_names + (("column_order",) if self.column_order_count else ())

    @property
    def nbytes(self) -> int:
        names = self.inner_tensor_names
        return sum(math.prod(self.get_canonical_shape(name)) * self.get_tensor_dtype(name).itemsize for name in names)

    def get_tensor_dtype(self, name: str) -> torch.dtype:
        if name in self.group_tensor_names:
            return self.scale_dtype
        return {"codes": torch.int32, "column_order": torch.int64}.get(name, torch.float32)

    def get_canonical_shape(self, name: str) -> tuple[int, ...]:
        if name == "codes":
            return self.padded_row_count, self.padded_column_count // self.format.codes_per_word
        if name in self.kernel_tensor_names:
            return self.padded_row_count, 1 if name == SECOND_LEVEL_SCALES else self.groups_per_row
        return (self.column_order_count, self.column_count) if name == "column_order" else (self.column_count,)

    def create_zeros(self, name: str, device: torch.device) -> torch.Tensor:
        """Returns the inner tensor `name` in the canonical layout, filled with zeros."""
        return torch.zeros(self.get_canonical_shape(name), dtype=self.get_tensor_dtype(name), device=device)

    @cached_property
    def has_input_transform(self) -> bool:
        """Whether a matmul must first scale, permute or pad its input, since kernels know only plain columns."""
        return self.has_column_affine or self.leading_padding > 0 or self.column_order_count > 0

    def strip_input_transform(self) -> Self:
        """Returns the spec of the matrix that a kernel multiplies with the transformed input."""
        shape = self.row_count, self.leading_padding + self.column_count
        return replace(self, shape=shape, has_column_affine=False, leading_padding=0, column_order_count=0)

    @property
    def is_valid(self) -> bool:
        """Whether qfx could have created this spec. Kernel source is generated from it, so a stored one must pass."""
        order_count = self.column_order_count
        if not (
            all(type(name) is str for name in (self.format_name, self.scale_type))
            and self.format_name in ALL_FORMATS
            and len(self.shape) == len(self.block_shape) == 2
            and all(type(size) is int and size > 0 for size in (*self.shape, *self.block_shape))
            and self.block_shape[0] == 1
            and all(type(count) is int and count >= 0 for count in (self.leading_padding, order_count))
            and self.leading_padding < self.group_size
            and type(self.has_column_affine) is bool
            and not (order_count and (self.has_column_affine or self.leading_padding or self.row_count % order_count))
        ):
            return False
        if self.format.scale_type == "e8m0":
            return self.scale_type == "e8m0" and self.group_size in self.format.group_sizes
        if self.scale_type == "int8":
            return self.format.can_double_quant and self.group_size in self.format.group_sizes
        return self.scale_type in FLOAT_SCALE_DTYPES and (self.has_row_scales or MAX_GROUP_SIZE % self.group_size == 0)
