"""Converts a third-party library's codes and scales to a `WeightSpec` and inner tensors, without rounding any value."""

import math
from collections.abc import Sequence
from dataclasses import replace

import torch

from .description import ALL_FORMATS, FLOAT_SCALE_DTYPES
from .reference import pack_nibbles, unpack_nibbles
from .spec import COLUMN_ALIGNMENT, MAX_GROUP_SIZE, InnerTensors, WeightSpec, round_up

type CanonicalWeight = tuple[WeightSpec, InnerTensors]  # the inner tensors are in the canonical layout

E8M0_NAN = 255
_SCALE_TYPES = {dtype: name for name, dtype in FLOAT_SCALE_DTYPES.items()}


def assemble_weight(
    format_name: str,
    shape: tuple[int, int],
    codes: torch.Tensor,
    scales: torch.Tensor,
    block_shape: tuple[int, int],
    zero_points: torch.Tensor | None = None,
    column_order: torch.Tensor | None = None,
) -> CanonicalWeight:
    """Returns the weight whose rows are the bytes `codes`, low bits first, with one scale for each `block_shape` block.

    A block whose shape no kernel supports is split into smaller groups, which repeat its scale.
    """
    format, (row_count, column_count), device = ALL_FORMATS[format_name], shape, codes.device
    is_whole_row = block_shape[1] >= column_count and format.scale_type != "e8m0"
    if is_whole_row and not format.has_offset:
        assert column_order is None, "column_order must be None for a weight with one scale per row"
        spec = WeightSpec.create(format_name, shape, None)
    else:
        scale_type = "e8m0" if format.scale_type == "e8m0" else _SCALE_TYPES.get(scales.dtype, "float32")
        block_width = round_up(column_count, COLUMN_ALIGNMENT) if is_whole_row else block_shape[1]
        group_shape = 1, math.gcd(block_width, MAX_GROUP_SIZE)
        spec = WeightSpec(format_name, shape, group_shape, scale_type, column_order_count=int(column_order is not None))
    tensors = {name: spec.create_zeros(name, device) for name in spec.inner_tensor_names}
    tensors["codes"].view(torch.uint8)[:row_count, : codes.shape[1]] = codes.view(torch.uint8)
    block_rows = torch.arange(row_count, device=device) // block_shape[0]
    block_columns = torch.arange(0, column_count, spec.group_size, device=device) // block_shape[1]
    for name, values in (("scales", scales), ("offsets", None if zero_points is None else -zero_points.float())):
        if values is not None:
            tensors[name][:row_count, : len(block_columns)] = values.to(spec.scale_dtype)[:, block_columns][block_rows]
    if column_order is not None:
        tensors["column_order"].copy_(column_order)
    return spec, tensors


def assemble_flat_blocks(
    format_name: str, shape: tuple[int, int], packed: torch.Tensor, scales: torch.Tensor, block_size: int
) -> CanonicalWeight:
    """Returns a weight from QLoRA's layout: the flattened matrix's 4-bit codes, high nibble first.

    A block of `block_size` codes, or even one byte, may cross a row boundary.
    """
    (row_count, column_count), flat = shape, view_as_bytes(packed.flatten())
    flat = flat >> 4 | flat << 4
    if column_count % 2:
        codes = pack_nibbles(unpack_nibbles(flat)[: row_count * column_count].view(shape))
    else:
        codes = flat.view(row_count, -1)
    group_size = math.gcd(column_count, block_size)
    scales = scales[torch.arange(0, row_count * column_count, group_size, device=scales.device) // block_size]
    return assemble_weight(format_name, shape, codes, scales.view(row_count, -1), (1, group_size))


def find_codebook_format(codebook: torch.Tensor) -> str | None:
    """Returns the name of the 4-bit format with this `codebook`: an exact match, or else one in `codebook.dtype`."""
    known = [format for format in ALL_FORMATS.values() if len(format.codebook) == len(codebook) == 16]
    exact = (format for format in known if format.codebook == tuple(codebook.tolist()))
    rounded = (format for format in known if torch.allclose(codebook, codebook.new_tensor(format.codebook), 1e-6, 0))
    match = next(exact, None) or next(rounded, None)
    return match.name if match else None


def stack_weights(weights: Sequence[CanonicalWeight]) -> CanonicalWeight | None:
    """Concatenates the rows of `weights`, such as experts. Returns None if their specs are incompatible."""
    specs, (first_spec, first_tensors) = [spec for spec, _ in weights], weights[0]
    row_specs = {replace(spec, shape=(1, spec.column_count), column_order_count=0) for spec in specs}
    if len(row_specs) > 1 or first_spec.has_column_affine:
        return None
    stacked_spec = replace(first_spec, shape=(sum(spec.row_count for spec in specs), first_spec.column_count))
    stacked, padding_count = {}, stacked_spec.padded_row_count - stacked_spec.row_count
    for name in stacked_spec.kernel_tensor_names:
        padding = first_tensors[name].new_zeros((padding_count, stacked_spec.get_canonical_shape(name)[1]))
        stacked[name] = torch.cat([*(tensors[name][: spec.row_count] for spec, tensors in weights), padding])
    if any(spec.column_order_count for spec in specs):
        identity = torch.arange(stacked_spec.column_count, device=stacked["codes"].device)[None]
        orders = torch.cat([tensors.get("column_order", identity) for _, tensors in weights])
        unique_orders, order_indices = orders.unique(dim=0, return_inverse=True)
        row_counts = [spec.rows_per_column_order for spec in specs for _ in range(max(spec.column_order_count, 1))]
        row_order_indices = order_indices.repeat_interleave(order_indices.new_tensor(row_counts))
        stacked["column_order"] = unique_orders[get_run_values(row_order_indices)]
        stacked_spec = replace(stacked_spec, column_order_count=len(stacked["column_order"]))
    return stacked_spec, stacked


def get_run_values(values: torch.Tensor) -> torch.Tensor:
    """Splits the vector `values` into the fewest constant runs of equal length, and returns the value of each run."""
    return values[:: math.gcd(*values.unique_consecutive(return_counts=True)[1].tolist())]


def has_e4m3_nan(codes: torch.Tensor) -> bool:
    """Detects E4M3's two NaN encodings, 0x7F and 0xFF, which the kernels would decode as numbers."""
    return bool(codes.view(torch.int8).amax() == 0x7F or codes.view(torch.uint8).amax() == 0xFF)


def view_as_bytes(tensor: torch.Tensor) -> torch.Tensor:
    """Returns `tensor` [..., W] of any dtype as uint8 [..., W * itemsize]."""
    return tensor.contiguous().unsqueeze(-1).view(torch.uint8).flatten(-2)
