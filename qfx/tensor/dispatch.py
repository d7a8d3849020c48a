"""`__torch_dispatch__` for a quantized weight: by default, dequantize it and then run the op.

A registered implementation avoids the float copy, or returns `NotImplemented` to get the default. While qfx compiles a
graph, matmuls and embeddings get the default and the FX passes fuse them, since those also handle symbolic views.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch

from ..errors import QfxError
from ..kernels.backends import WEIGHT_DTYPES
from ..ops import views
from ..ops.dequantize import dispatch_embedding, dispatch_index
from ..ops.execution_log import record_copy, record_dequantized
from ..ops.library import check_loaded, is_compiling_with_qfx
from ..ops.matmul import MATMUL_OPS
from ..ops.views import LHS_INDEX, REINTERPRETATIONS, RESHAPES, RHS_INDEX, WeightView
from ..torch_compat.call_stack import is_in_accelerate_offload, is_in_module_conversion
from ..torch_compat.dispatch import disable_dispatch_modes, get_mutated_arguments, is_composite
from ..torch_compat.pytree import tree_leaves, tree_map_only
from ..torch_compat.subclass import disable_dynamo
from .decompositions import DECOMPOSITIONS
from .in_place import try_overwrite, try_rescale
from .matmul import GROUPED_MATMUL_NAMES, create_lazy_copy, try_grouped_matmul, try_lazy_gather, try_matmul
from .packed import PackedTensor
from .sharding import try_distributed_op
from .to_float import create_write_error

aten = torch.ops.aten

# For ops whose first argument is the weight. Each is called with the op and its arguments.
_IMPLEMENTATIONS: dict[Any, Callable[..., Any]] = {}


@disable_dynamo
def dispatch_op(op: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    if is_composite(op):  # under inference_mode, `linear`, `matmul` and `to` arrive undecomposed
        return op.decompose(*args, **kwargs)
    result = try_distributed_op(op, args, kwargs)
    if result is NotImplemented:
        result = _try_quantized_op(op, args, kwargs)
    return _run_dequantized(op, args, kwargs) if result is NotImplemented else result


def _try_quantized_op(op: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    if op in MATMUL_OPS:
        side = RHS_INDEX if isinstance(args[RHS_INDEX], PackedTensor) else LHS_INDEX
        if not isinstance(weight := args[side], PackedTensor) or _is_handled_by_pass(weight):
            return NotImplemented
        return try_matmul(weight, WeightView(weight.packing.spec, weight), None, side, args, kwargs)
    if op.name() in GROUPED_MATMUL_NAMES:
        return try_grouped_matmul(*args, **kwargs)
    if op in DECOMPOSITIONS:
        return DECOMPOSITIONS[op](*args, **kwargs)
    implementation = _create_view if op.is_view or op in RESHAPES else _IMPLEMENTATIONS.get(op)
    is_applicable = args and isinstance(args[0], PackedTensor)
    return implementation(op, *args, **kwargs) if implementation and is_applicable else NotImplemented


def _run_dequantized(op: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    for target in get_mutated_arguments(op, args, kwargs):
        if isinstance(target, PackedTensor) and not target.is_meta:  # a write to a meta tensor has no effect
            raise create_write_error(str(op.overloadpacket), target)
    has_real_input = any(isinstance(leaf, torch.Tensor) and not leaf.is_meta for leaf in tree_leaves((args, kwargs)))

    def dequantize_argument(weight: PackedTensor) -> torch.Tensor:
        if has_real_input and weight.is_meta and op is not aten.copy_.default:
            check_loaded(weight.label, weight.codes)
        if not weight.is_traced:
            record_dequantized(weight.codes, str(op.overloadpacket))
        return weight.dequantize_strided()

    args, kwargs = tree_map_only(PackedTensor, dequantize_argument, (args, kwargs))
    return op(*args, **kwargs)


def _is_handled_by_pass(weight: PackedTensor) -> bool:
    return weight.is_traced and is_compiling_with_qfx.get()


def create_memory_access_error(weight: PackedTensor) -> QfxError:
    advice = "use its dequantize(), qfx.dequantize(model), or qfx.save"
    return QfxError(f"{weight.label} is quantized and has no float memory to read; {advice}")


def dequantize_for_offload(weight: PackedTensor) -> torch.Tensor:
    """Returns a float copy for accelerate to write to disk. Raises for other callers, which expect an alias."""
    if not is_in_accelerate_offload():
        raise create_memory_access_error(weight)
    return weight.detach().dequantize()


def _create_view(op: Any, weight: PackedTensor, *args: Any, **kwargs: Any) -> Any:
    if op in REINTERPRETATIONS:
        return op(dequantize_for_offload(weight), *args, **kwargs)
    # A fast path, because mixture-of-experts models transpose each expert stack once per token.
    if op is aten.transpose.int and weight.ndim >= 2 and not weight.is_traced:
        size, stride, (i, j) = list(weight.shape), list(weight.stride()), args
        size[i], size[j], stride[i], stride[j] = size[j], size[i], stride[j], stride[i]
        with torch.inference_mode(weight.is_inference()):
            return weight.create_view(size, stride, int(weight.storage_offset()))
    if any(isinstance(leaf, torch.SymInt | torch.Tensor) for leaf in tree_leaves((args, kwargs))):
        return NotImplemented
    with disable_dispatch_modes():
        meta_view = weight.create_meta_view()
        results = meta_view.reshape(*args) if op in RESHAPES else op(meta_view, *args, **kwargs)
    if op in RESHAPES and not views.shares_storage(results, meta_view):
        # The view was valid for the contiguous float weight, but this tensor's strides may be permuted.
        if weight.is_traced:
            return weight.dequantize().view(*args)
        with torch.inference_mode(weight.is_inference()):
            view = weight.create_view(weight.shape, weight.stride(), int(weight.storage_offset()))
            return create_lazy_copy(view, is_view=True).view(*args)
    with torch.inference_mode(weight.is_inference()):  # a view shares the version counter of its base
        return tree_map_only(
            torch.Tensor, lambda view: weight.create_view(view.shape, view.stride(), view.storage_offset()), results
        )


def _register_implementation(*ops: Any) -> Callable[[Callable], Callable]:
    def add_to_table(implementation: Callable) -> Callable:
        _IMPLEMENTATIONS.update(dict.fromkeys(ops, implementation))
        return implementation

    return add_to_table


@_register_implementation(aten.clone.default, aten._to_copy.default)
def _copy_weight(op: Any, weight: PackedTensor, **options: Any) -> Any:
    """Keeps the codes through clones, casts and moves. Ignores `channels_last`, which only affects speed."""
    dtype, device = options.get("dtype") or weight.dtype, options.get("device") or weight.device
    is_clone, needs_contiguous = op is aten.clone.default, options.get("memory_format") == torch.contiguous_format
    if dtype not in WEIGHT_DTYPES:
        return NotImplemented
    if 0 in weight.stride():
        return create_lazy_copy(weight) if is_clone and needs_contiguous and _can_be_lazy(weight) else NotImplemented
    if needs_contiguous and not weight.is_contiguous():
        return NotImplemented
    if weight.is_traced:
        return NotImplemented if is_clone or device != weight.device else weight.create_alias(dtype=dtype)
    copy = weight.repack(weight.get_packing_for(device), device).create_alias(dtype=dtype)
    record_copy(weight.codes, copy.codes)
    return copy


@_register_implementation(aten.empty_like.default)
def _create_empty_weight(op: Any, weight: PackedTensor, device: torch.device | None = None, **options: Any) -> Any:
    if device is None or not is_in_module_conversion():
        return NotImplemented
    packed_spec = weight.packing.to_device(device)
    return weight.create_alias(packed_spec.create_empty_tensors(device), packed_spec)


@_register_implementation(aten.copy_.default)
def _copy_in_place(op: Any, weight: PackedTensor, source: torch.Tensor, non_blocking: bool = False) -> Any:
    return weight if not (weight.is_traced or weight.is_meta) and try_overwrite(weight, source) else NotImplemented


@_register_implementation(aten.record_stream.default)
def _record_stream(op: Any, weight: PackedTensor, stream: Any) -> None:
    """The schema declares a write, but the op only delays the reuse of memory."""
    for tensor in weight.inner_tensors:
        op(tensor, stream)


@_register_implementation(aten.mul_.Tensor, aten.div_.Tensor)
def _rescale_in_place(op: Any, weight: PackedTensor, other: Any) -> Any:
    factor = 1 / other if op is aten.div_.Tensor and isinstance(other, int | float) and other else other
    return weight if not weight.is_traced and try_rescale(weight, factor) else NotImplemented


@_register_implementation(aten.embedding.default)
def _run_embedding(op: Any, weight: PackedTensor, indices: torch.Tensor, *gradient_options: Any) -> Any:
    if not _can_use_embedding_op(weight):
        return NotImplemented
    if not views.has_index_dtype(indices):
        raise QfxError(f"{weight.label} takes int32 or int64 indices, but got {indices.dtype}")
    if not indices.is_meta:
        check_loaded(weight.label, weight.codes)
    return dispatch_embedding(indices, weight.inner_tensors, weight.packing.key, weight.dtype)


@_register_implementation(aten.index.Tensor, aten.index_select.default)
def _run_index(op: Any, weight: PackedTensor, *args: Any) -> Any:
    indices = views.get_leading_indices(op, args)
    if indices is None or not views.has_index_dtype(indices) or weight.is_empty:
        return NotImplemented
    indices = indices.reshape(-1) if op is aten.index_select.default else indices
    if _can_use_embedding_op(weight):
        return dispatch_index(indices, weight.inner_tensors, weight.packing.key, weight.dtype)
    return try_lazy_gather(weight, indices) if _can_be_lazy(weight) else NotImplemented


def _can_use_embedding_op(weight: PackedTensor) -> bool:
    return not _is_handled_by_pass(weight) and WeightView(weight.packing.spec, weight).is_full_matrix()


def _can_be_lazy(weight: PackedTensor) -> bool:
    return weight.ndim >= 3 and not weight.is_traced and not weight.is_empty
