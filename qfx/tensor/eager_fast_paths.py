"""Common eager calls that bypass the dispatcher, when neither autograd nor a mode has to see them.

Also the calls that return a view or a copy depending on strides, which differ once a [K, N] weight is quantized.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F

from ..kernels.backends import KERNEL_DTYPES
from ..kernels.build import KernelUnavailableError
from ..kernels.cpp.launch import has_cpp_embedding_kernel, launch_cpp_embedding
from ..ops.execution_log import record_fused
from ..ops.library import check_input
from ..ops.linear import run_linear
from ..ops.views import LHS_INDEX, RHS_INDEX, get_viewed_rows, has_index_dtype
from ..torch_compat import dispatch
from .packed import PackedTensor
from .to_float import is_contiguous_as_float


def _try_linear(input: Any, weight: Any, bias: Any = None, *, side: int = LHS_INDEX) -> Any:
    if not isinstance(weight, PackedTensor) or weight.is_traced or type(input) is not torch.Tensor or input.is_nested:
        return NotImplemented
    spec = weight.packing.spec
    if side == LHS_INDEX and _is_full_matrix(weight):
        rows: range | None = range(spec.row_count)
    else:
        rows = get_viewed_rows(spec, weight, side) if weight.ndim == 2 else None
    if rows is None or input.is_meta:
        return NotImplemented
    check_input(weight.label, input, weight.codes, weight.packing)
    tensors = (input, weight) if bias is None else (input, weight, bias)
    if not _can_bypass_dispatcher(*tensors) or (bias is not None and bias.ndim != 1):
        return NotImplemented
    dtype = weight.dtype
    if dispatch.is_any_autocast_enabled():
        device_type = input.device.type
        if not torch.is_autocast_enabled(device_type) or any(tensor.dtype not in KERNEL_DTYPES for tensor in tensors):
            return NotImplemented
        dtype = torch.get_autocast_dtype(device_type)
        input, bias = input.to(dtype), None if bias is None else bias.to(dtype)
    if input.dtype != dtype or (bias is not None and bias.dtype != dtype):
        return NotImplemented
    output = run_linear(input, weight.inner_tensors, weight.packing, rows)
    return output if bias is None else output.add_(bias)


def _try_matmul(*args: Any, **kwargs: Any) -> Any:
    return _try_linear(*args, side=RHS_INDEX) if len(args) == 2 and not kwargs else NotImplemented


def _try_embedding(input: Any, weight: Any, max_norm: float | None = None, **gradient_options: Any) -> Any:
    if not isinstance(weight, PackedTensor) or weight.is_traced or weight.is_empty or max_norm is not None:
        return NotImplemented
    if type(input) is not torch.Tensor or input.is_nested or not input.is_cpu or input.dtype != torch.int64:
        return NotImplemented
    has_kernel = _is_full_matrix(weight) and has_cpp_embedding_kernel(weight.packing, weight.dtype)
    if not (has_kernel and _can_bypass_dispatcher(input, weight)):
        return NotImplemented
    try:
        output = launch_cpp_embedding(input, weight.inner_tensors, weight.packing, weight.dtype)
    except KernelUnavailableError as error:
        error.warn()
        return NotImplemented
    record_fused(weight.codes)
    return output


def _try_select_expert(weight: Any, index: Any) -> Any:
    if not isinstance(weight, PackedTensor) or weight.is_traced or weight.ndim != 3:
        return NotImplemented
    if not _can_bypass_dispatcher(weight):
        return NotImplemented
    if type(index) is torch.Tensor and index.ndim == 0 and has_index_dtype(index):
        index = int(index)
    if type(index) is not int or not 0 <= index < weight.shape[0]:
        return NotImplemented
    expert_stride, *stride = weight.stride()
    return weight.create_view(weight.shape[1:], stride, int(weight.storage_offset()) + index * expert_stride)


def _try_reshape(func: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Returns a view if the float weight would have given one, so that a write to the result reaches the weight."""
    weight = args[0] if args else None
    if not isinstance(weight, PackedTensor) or weight.is_traced or weight.is_empty or weight.requires_grad:
        return NotImplemented
    if weight.is_contiguous() or not is_contiguous_as_float(weight):
        return NotImplemented
    with dispatch.disable_dispatch_modes():
        shape = func(weight.create_meta_view(), *args[1:], **kwargs).shape
    return weight.view(shape)


def _try_contiguous(weight: Any, *args: Any, **kwargs: Any) -> Any:
    """Returns an independent weight if the float weight would have been copied, as by `weight.t().contiguous()`."""
    is_plain_call = isinstance(weight, PackedTensor) and not (
        args or kwargs or weight.is_traced or weight.requires_grad
    )
    if is_plain_call and weight.is_contiguous() and not is_contiguous_as_float(weight):
        return weight.create_alias()
    return NotImplemented


def _is_full_matrix(weight: PackedTensor) -> bool:
    spec = weight.packing.spec
    return weight.shape == spec.shape and weight.stride() == (spec.column_count, 1)


def _can_bypass_dispatcher(*tensors: torch.Tensor) -> bool:
    return (
        tensors[0].layout == torch.strided
        and not tensors[0].is_neg()
        and not (torch.is_grad_enabled() and any(tensor.requires_grad for tensor in tensors))
        and not dispatch.are_ops_intercepted()
    )


# Each takes the arguments of its key, and returns `NotImplemented` to fall back to the dispatcher.
FAST_PATHS: dict[Any, Callable[..., Any]] = {
    F.linear: _try_linear,
    F.embedding: _try_embedding,
    torch.matmul: _try_matmul,
    torch.Tensor.matmul: _try_matmul,
    torch.Tensor.__matmul__: _try_matmul,
    torch.Tensor.__getitem__: _try_select_expert,
    torch.Tensor.contiguous: _try_contiguous,
    **{
        func: functools.partial(_try_reshape, func)
        for owner in (torch, torch.Tensor)
        for func in (owner.reshape, owner.flatten, owner.ravel)
    },
}
