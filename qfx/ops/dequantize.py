"""The ops that return a weight's float values: `qfx::dequantize` and `qfx::embedding`."""

import contextlib

import torch

from ..kernels import PackedWeightSpec
from ..kernels.build import KernelUnavailableError
from ..kernels.triton.embedding import MAX_INDEX_COUNT, has_embedding_kernel, launch_embedding
from ..torch_compat.subclass import is_exporting
from .execution_log import record_dequantized, record_fused
from .library import Tensors, define_op


def run_dequantize(inner_tensors: Tensors, key: str, dtype: torch.dtype, rows: range | None = None) -> torch.Tensor:
    """Returns the values of `rows`, or of all rows, without going through the dispatcher."""
    packed_spec = PackedWeightSpec.from_key(key)
    record_dequantized(inner_tensors[0])
    rows = range(packed_spec.spec.row_count) if rows is None else rows
    return packed_spec.layout.decode_matrix(
        packed_spec.spec, packed_spec.map_tensors_by_name(inner_tensors), rows, dtype
    )


def dispatch_dequantize(inner_tensors: Tensors, packed_spec: PackedWeightSpec, dtype: torch.dtype) -> torch.Tensor:
    """Calls `qfx::dequantize`, or decomposes it during export, so that an AOTInductor package calls no Python."""
    if not is_exporting():
        return DEQUANTIZE(inner_tensors, packed_spec.key, dtype)
    rows = torch.arange(packed_spec.spec.row_count, device=inner_tensors[0].device)
    return packed_spec.layout.decode_rows(packed_spec.spec, packed_spec.map_tensors_by_name(inner_tensors), rows, dtype)


def dispatch_embedding(indices: torch.Tensor, inner_tensors: Tensors, key: str, dtype: torch.dtype) -> torch.Tensor:
    """Calls `qfx::embedding`, or decomposes it during export."""
    return (decompose_embedding if is_exporting() else EMBEDDING)(indices, inner_tensors, key, dtype)


def dispatch_index(indices: torch.Tensor, inner_tensors: Tensors, key: str, dtype: torch.dtype) -> torch.Tensor:
    """Returns `weight[indices]`. Unlike in an embedding, a negative index counts from the end."""
    rows = indices.where(indices >= 0, indices + PackedWeightSpec.from_key(key).spec.row_count)
    return dispatch_embedding(rows.to(inner_tensors[0].device), inner_tensors, key, dtype)


def decompose_embedding(indices: torch.Tensor, inner_tensors: Tensors, key: str, dtype: torch.dtype) -> torch.Tensor:
    """Computes `qfx::embedding` with ATen ops, which Inductor fuses into one loop."""
    packed_spec = PackedWeightSpec.from_key(key)
    spec = packed_spec.spec
    if indices.is_cpu and not is_exporting():
        rows = _CHECK_INDICES(indices, spec.row_count)
    else:
        # Negative indices and those of padding rows would pass the device's bounds check, so move them out of range.
        rows = indices.masked_fill((indices < 0) | (indices >= spec.row_count), spec.padded_row_count)
    return packed_spec.layout.decode_rows(spec, packed_spec.map_tensors_by_name(inner_tensors), rows, dtype)


def _run_embedding(indices: torch.Tensor, inner_tensors: Tensors, key: str, dtype: torch.dtype) -> torch.Tensor:
    record_fused(inner_tensors[0])
    packed_spec, flat_indices = PackedWeightSpec.from_key(key), indices.reshape(-1)
    spec = packed_spec.spec
    output_shape = (*indices.shape, spec.column_count)
    has_kernel = packed_spec.kernel_backend == "triton" and packed_spec.has_kernel(dtype) and has_embedding_kernel(spec)
    if has_kernel and 0 < len(flat_indices) <= MAX_INDEX_COUNT and indices.device == inner_tensors[0].device:
        with contextlib.suppress(KernelUnavailableError):
            rows = _check_indices(flat_indices, spec.row_count) if indices.is_cpu else flat_indices
            return launch_embedding(rows, packed_spec.map_tensors_by_name(inner_tensors), spec, dtype).view(
                output_shape
            )
    return decompose_embedding(flat_indices, inner_tensors, key, dtype).view(output_shape)


def _check_indices(indices: torch.Tensor, row_count: int) -> torch.Tensor:
    if indices.numel():
        for index in map(int, torch.aminmax(indices)):
            if not 0 <= index < row_count:
                raise IndexError(f"index out of range: {index}, in an embedding of {row_count} rows")
    return indices.clone(memory_format=torch.contiguous_format)


def _infer_dequantize(inner_tensors: Tensors, key: str, dtype: torch.dtype) -> torch.Tensor:
    return inner_tensors[0].new_empty(PackedWeightSpec.from_key(key).spec.shape, dtype=dtype)


def _infer_embedding(indices: torch.Tensor, inner_tensors: Tensors, key: str, dtype: torch.dtype) -> torch.Tensor:
    return inner_tensors[0].new_empty((*indices.shape, PackedWeightSpec.from_key(key).spec.column_count), dtype=dtype)


_ARGUMENTS = "Tensor[] parts, str packing, ScalarType dtype"
DEQUANTIZE = define_op(f"dequantize({_ARGUMENTS}) -> Tensor", run_dequantize, _infer_dequantize)
EMBEDDING = define_op(f"embedding(Tensor indices, {_ARGUMENTS}) -> Tensor", _run_embedding, _infer_embedding)
# A separate op, because a failed check inside Inductor's parallel loop aborts the process.
_CHECK_INDICES = define_op(
    "check_indices(Tensor indices, int rows) -> Tensor", _check_indices, lambda x, _: x.new_empty(x.shape)
)
