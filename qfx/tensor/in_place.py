"""The in-place updates after which a weight is still quantized. `to_float.py` handles every other write.

Each is exact, or gives an empty weight its first values.
"""

import math
from typing import Any

import torch

from ..algorithms import check_weight_values
from ..errors import QfxError
from ..formats import SECOND_LEVEL_SCALES
from ..formats.reference import decode_group_tensor, encode_e8m0
from ..kernels import PackedWeightSpec
from ..torch_compat.subclass import set_wrapper_data, swap_tensor_contents
from .packed import PackedTensor, get_quantization_error, set_quantization_error
from .to_float import replace_with_float


def get_axis_order(weight: PackedTensor) -> tuple[int, ...] | None:
    """Returns the permutation under which `weight` flattens to its [N, K] matrix, or None for a partial view."""
    order = sorted(range(weight.ndim), key=weight.stride, reverse=True)
    has_all_elements = weight.numel() == math.prod(weight.packing.spec.shape)
    return tuple(order) if has_all_elements and weight.create_meta_view().permute(order).is_contiguous() else None


def repack_with_settings[T: PackedTensor](
    source: T, kernels: str, activations: str, device: torch.device, label: str, copy: bool
) -> T:
    """Returns the exact codes of `source`, with the options and label of the weight that it replaces."""
    weight = source.repack(PackedWeightSpec.create(source.packing.spec, device, kernels, activations), device, copy)
    weight.label = label
    return weight


def quantize_like[T: PackedTensor](weight: T, source: torch.Tensor, device: torch.device) -> T:
    """Returns a replacement for `weight`. A quantized `source` with the same strides keeps its format and codes."""
    if (axis_order := get_axis_order(weight)) is None:
        raise QfxError(f"cannot write to part of {weight.label}; call qfx.dequantize(model) first")
    packed_spec = weight.get_packing_for(device)
    if isinstance(source, type(weight)) and _get_view_key(source) == _get_view_key(weight):
        return repack_with_settings(source, packed_spec.kernels, packed_spec.activations, device, weight.label, True)
    if source.is_meta and device.type != "meta":
        raise QfxError(f"the new value of {weight.label} is on the meta device, and has no values")
    values = source.detach().dequantize() if isinstance(source, PackedTensor) else source.detach()
    values = values.to(device, weight.dtype).expand(weight.shape)
    check_weight_values(f"the new value of {weight.label}", values)
    return weight.from_float(values, packed_spec, axis_order, weight.label)


def _get_view_key(weight: PackedTensor) -> tuple[object, ...]:
    return weight.packing.spec.shape, weight.shape, weight.stride(), weight.storage_offset()


def try_overwrite(weight: PackedTensor, source: torch.Tensor) -> bool:
    """Runs `weight.copy_(source)` and returns True, if `weight` is empty or can take the codes of `source`."""
    has_usable_codes = isinstance(source, PackedTensor) and _get_view_key(source) == _get_view_key(weight)
    if not weight.is_empty and not (has_usable_codes and get_axis_order(weight) is not None):
        return False
    replacement, base = quantize_like(weight, source, weight.device), weight.get_view_base()
    aliases = [base, *base.find_views()]
    if replacement.packing == weight.packing:
        copy_inner_tensors(weight, replacement)
        replacement = weight
    for alias in aliases:
        alias.set_inner_tensors(replacement)
    return True


def copy_inner_tensors(weight: PackedTensor, source: PackedTensor) -> None:
    with torch.inference_mode(False):
        for target, values in zip(weight.inner_tensors, source.inner_tensors, strict=True):
            if target.shape == values.shape:
                target.copy_(values)
            else:  # after `to_empty`, an inner tensor has no elements
                target.set_(values)  # type: ignore[call-overload]
    set_quantization_error(weight.codes, get_quantization_error(source.codes))
    weight.set_inner_tensors(weight)  # updates the signature, which includes `is_empty`


def try_rescale(weight: PackedTensor, factor: Any) -> bool:
    """Multiplies the scales in place and returns True, if `factor` is a power of two and the result is exact."""
    is_power_of_two = isinstance(factor, int | float) and math.frexp(factor)[0] == 0.5
    if not is_power_of_two or get_axis_order(weight) is None or weight.is_empty:
        return False
    spec, inner_tensors = weight.packing.spec, weight.named_tensors
    if SECOND_LEVEL_SCALES in inner_tensors:
        names: tuple[str, ...] = (SECOND_LEVEL_SCALES,)
    else:
        names = ("scales",) if spec.format.has_zero_point else spec.group_tensor_names
    original = {name: inner_tensors[name] for name in (*names, "column_offset") if name in inner_tensors}
    if spec.scale_type == "e8m0":
        original["scales"] = decode_group_tensor(spec, inner_tensors, "scales")
    scaled = {name: values * factor for name, values in original.items()}
    if not all(torch.equal(values / factor, original[name]) for name, values in scaled.items()):
        return False
    if spec.scale_type == "e8m0":
        scaled["scales"] = encode_e8m0(scaled["scales"])
        if not torch.equal(scaled["scales"] == 0, inner_tensors["scales"] == 0):
            return False
    for name, values in scaled.items():
        inner_tensors[name].copy_(values)
    torch.autograd.graph.increment_version(weight.codes)
    return True


def assign_data(weight: PackedTensor, source: torch.Tensor) -> None:
    """Implements `weight.data = source`. The inherited setter would change only the wrapper, and keep the old codes."""
    if not isinstance(source, PackedTensor):
        if source.is_floating_point() and not weight.is_empty and not source.is_meta:
            replace_with_float(weight, source)
            return
        if source.shape != weight.shape or not source.is_floating_point():
            raise QfxError(
                f"{weight.label} is {weight.dtype} {tuple(weight.shape)}, and cannot become "
                f"{source.dtype} {tuple(source.shape)}; call qfx.dequantize(model) first"
            )
        source = quantize_like(weight.create_alias(dtype=source.dtype), source, source.device)
    if source.codes is not weight.codes:
        weight.unlink_view_base()
    if source.is_meta == weight.is_meta:
        set_wrapper_data(weight, source)
        weight.set_inner_tensors(source)
        return
    # torch's setter cannot move a tensor to or from the meta device.
    with torch.inference_mode(False):
        replacement = source.create_alias().requires_grad_(weight.requires_grad)
    replacement.__dict__.update({**weight.__dict__, **replacement.__dict__, "label": weight.label})
    swap_tensor_contents(weight, replacement)
