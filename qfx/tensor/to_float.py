"""Turns a quantized weight into a float tensor in place, so that a write to it is exact.

The Python object keeps its identity, so every module that holds the weight, and every tie, sees the change.
"""

import contextlib
import math
from collections.abc import Iterator

import torch
from torch import nn

from ..errors import InPlaceWriteError
from ..ops.views import get_storage_span
from ..torch_compat.dispatch import disable_dispatch_modes, disable_subclass_functions
from ..torch_compat.optimizers import get_trained_parameter_ids
from ..torch_compat.subclass import PARAMETER_FLAG, swap_tensor_contents
from .packed import PackedTensor

type Replacement = tuple[PackedTensor, torch.Tensor]


class QuantizedWriteError(InPlaceWriteError):
    """An op must write to `target`. `QuantizedTensor.__torch_function__` converts it to float and retries the call."""

    target: PackedTensor | None = None


def create_write_error(op_name: str, target: PackedTensor) -> QuantizedWriteError:
    if target.is_traced:
        problem = "a compiled graph cannot change; leave it in float with skip=, or call qfx.dequantize(model) first"
    elif target.is_empty:
        problem = "is quantized and has no values yet; load it first"
    else:
        problem = "is quantized; if it is sharded, write to it before sharding, or else call qfx.dequantize(model)"
    error = QuantizedWriteError(f"{op_name} would write to {target.label}, which {problem}")
    error.target = None if target.is_traced or target.is_empty else target
    return error


@contextlib.contextmanager
def convert_to_float(weight: PackedTensor) -> Iterator[None]:
    """Dequantizes the base of `weight` and all its views onto one storage. Reverts that if the block raises."""
    base = weight.get_view_base()
    _check_not_trained(base)
    with _disable_interception():
        pairs = _dequantize_with_views(base)
        if any(tensor is weight for tensor, _ in pairs):
            pairs += _dequantize_copies(base)
        else:  # the op that created `weight` would have copied the float weight
            pairs = [(weight, _wrap_values(weight, weight.dequantize()))]
    with contextlib.ExitStack() as undo:
        for pair in pairs:
            swap_tensor_contents(*pair)
            undo.callback(swap_tensor_contents, *pair)
        yield
        undo.pop_all()


def replace_with_float(weight: PackedTensor, values: torch.Tensor) -> None:
    """Makes `weight` an alias of the float `values`. As after `weight.data = values`, its views keep the old values."""
    _check_not_trained(weight)
    with _disable_interception():
        alias = torch.empty(0, dtype=values.dtype, device=values.device)
        # A result that was computed from a [K, N] weight has inherited its permuted strides.
        alias.data = values.contiguous() if values.stride() == weight.stride() else values
        pairs = [(weight, _wrap_values(weight, alias)), *_dequantize_copies(weight)]
        if weight.find_views() and not weight.is_empty:
            pairs += _dequantize_with_views(weight)[1:]
    for pair in pairs:
        swap_tensor_contents(*pair)


@contextlib.contextmanager
def _disable_interception() -> Iterator[None]:
    with disable_subclass_functions(), disable_dispatch_modes(), torch.inference_mode(False), torch.no_grad():
        yield


def _dequantize_with_views(base: PackedTensor) -> list[Replacement]:
    """Returns the replacements of `base` and then of its views, which share one storage."""
    values = base.dequantize()  # contiguous: a [K, N] weight has permuted strides only while it is quantized
    aliases = [(base, values), *((view, _map_view(view, base, values)) for view in base.find_views())]
    return [(tensor, _wrap_values(tensor, alias)) for tensor, alias in aliases if alias is not None]


def _dequantize_copies(base: PackedTensor) -> list[Replacement]:
    """Returns the replacements of backups such as `base.data.clone()`.

    Code restores one with `base.data = backup`, and a float tensor's setter would take the wrapper's null storage.
    """
    return [pair for copy in base.find_copies() if not copy.is_empty for pair in _dequantize_with_views(copy)]


def _check_not_trained(weight: PackedTensor) -> None:
    # DDP hooks the gradient accumulator, which the conversion replaces.
    if weight.requires_grad and id(weight) in get_trained_parameter_ids():
        raise InPlaceWriteError(
            f"{weight.label} is quantized, and an optimizer or DDP cannot train it; "
            "set requires_grad=False, leave it in float with skip=, or call qfx.dequantize(model) first"
        )


def is_contiguous_as_float(view: PackedTensor) -> bool:
    """Returns whether `view` would be contiguous if its base were a float tensor."""
    base = view.get_view_base()
    if base.is_contiguous():
        return view.is_contiguous()
    with disable_dispatch_modes():
        float_view = _map_view(view, base, torch.empty(base.shape, device="meta"))
    return float_view is not None and float_view.is_contiguous()


def _wrap_values(weight: PackedTensor, values: torch.Tensor) -> torch.Tensor:
    """Returns an alias of `values` with the role, `requires_grad` and user attributes of `weight`."""
    is_parameter = isinstance(weight, nn.Parameter)
    tensor = nn.Parameter(values, False) if is_parameter else values.detach()
    tensor.requires_grad_(weight.requires_grad and weight.is_leaf)
    vars(tensor).update(weight.get_user_attributes())
    vars(tensor).pop(PARAMETER_FLAG, None)
    return tensor


def _map_view(view: PackedTensor, base: PackedTensor, values: torch.Tensor) -> torch.Tensor | None:
    """Returns the view of `values` that equals `view` of `base`, or None if the float weight would have been copied."""
    offset = int(view.storage_offset() - base.storage_offset())
    if values.stride() == base.stride():
        return values.as_strided(view.shape, view.stride(), values.storage_offset() + offset)

    def map_offset(offset: int) -> int:
        return int(math.sumprod(_unravel_offset(offset, base), values.stride()))

    start = map_offset(offset)
    stride = [
        map_offset(offset + step) - start if size > 1 else 1
        for size, step in zip(view.shape, view.stride(), strict=True)
    ]
    end = map_offset(offset + get_storage_span(view.shape, view.stride()))
    if min(stride, default=0) < 0 or end != start + get_storage_span(view.shape, stride):
        return None
    return values.as_strided(view.shape, stride, values.storage_offset() + start)


def _unravel_offset(offset: int, tensor: torch.Tensor) -> list[int]:
    """Returns the index of the element that is `offset` storage elements after the first one of `tensor`."""
    index = [0] * tensor.ndim
    for axis in sorted(range(tensor.ndim), key=tensor.stride, reverse=True):
        if tensor.shape[axis] > 1 and tensor.stride(axis):
            index[axis], offset = divmod(offset, tensor.stride(axis))
    return index
