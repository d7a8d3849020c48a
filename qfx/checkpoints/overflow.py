"""Detects stored values that the model's dtype cannot represent, such as a bfloat16 weight above float16's maximum."""

import torch

from ..formats.reference import decode_group_tensor
from ..tensor import QuantizedTensor


def overflows_dtype(source: torch.Tensor, dtype: torch.dtype) -> bool:
    """Returns whether a value of `source`, as `CheckpointReader.read` provides it, would become inf in `dtype`."""
    if not (source.is_floating_point() and dtype.is_floating_point and source.numel()):
        return False
    if not isinstance(source, QuantizedTensor):
        if dtype != torch.float16 or source.dtype == dtype or _get_max_magnitude(source) <= torch.finfo(dtype).max:
            return False
        return bool((source.to(dtype).isinf() & source.isfinite()).any())
    if _compute_magnitude_bound(source) <= torch.finfo(dtype).max:
        return False
    # With column scales, rounding can take a float16 weight slightly out of range, and dequantization clamps it.
    headroom = 2 if source.packing.spec.has_column_affine else 1
    return not (source.dequantize() / headroom).to(dtype).isfinite().all()


def _compute_magnitude_bound(weight: QuantizedTensor) -> float:
    """Returns an upper bound on the magnitude of `weight`'s values, without reading its codes."""
    spec, tensors = weight.packing.spec, weight.unpack_canonical()
    maxima = {name: _get_max_magnitude(decode_group_tensor(spec, tensors, name)) for name in spec.group_tensor_names}
    max_level = max(map(abs, spec.format.level_range)) + 1  # an imported int8 code may be -128
    bound = spec.format.dequantize(max_level, maxima["scales"], maxima.get("offsets"))
    if spec.has_column_affine:
        return bound * _get_max_magnitude(tensors["column_scale"]) + _get_max_magnitude(tensors["column_offset"])
    return bound


def _get_max_magnitude(tensor: torch.Tensor) -> float:
    return float(torch.stack(tensor.aminmax()).abs().amax())
