"""Matmuls outside the FX passes, with a quantized weight or a `LazyCopy` of one.

Experts are the rows of one [E * N, K] matrix. `weight[indices]` returns a `LazyCopy`, so that a `bmm` with it reads the
codes of those experts. Each `try_` function returns `NotImplemented` if no kernel accepts its arguments.
"""

import contextlib
import copy
import functools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from ..errors import InPlaceWriteError, QfxError
from ..formats import WeightSpec
from ..ops.dequantize import EMBEDDING
from ..ops.execution_log import record_dequantized
from ..ops.library import check_input
from ..ops.matmul import MATMUL_OPS, bind_linear, get_other_operands, match_matmul, run_grouped_matmul, run_matmul
from ..ops.views import LHS_INDEX, REINTERPRETATIONS, RESHAPES, RHS_INDEX, WeightView, get_storage_span, has_index_dtype
from ..torch_compat import subclass
from ..torch_compat.dispatch import disable_dispatch_modes, get_mutated_arguments, is_composite
from ..torch_compat.pytree import tree_map_only
from .packed import PackedTensor
from .to_float import convert_to_float

aten = torch.ops.aten

# Names rather than ops, because the second exists only after transformers has registered it.
GROUPED_MATMUL_NAMES = ("aten::_grouped_mm", "transformers::grouped_mm_fallback")


def try_matmul(
    weight: PackedTensor, view: WeightView, expert_indices: Any, side: int, args: Sequence[Any], kwargs: dict[str, Any]
) -> Any:
    """Runs one of `MATMUL_OPS`, whose operand `args[side]` is `view` of `weight`."""
    operand, others = args[side], get_other_operands(args, side)
    x, match = others[-1], match_matmul(view, side, weight.packing, operand.dtype)
    if match is None or not all(_is_plain_tensor(other, operand.dtype) for other in others):
        return NotImplemented
    if x.ndim != operand.ndim or x.shape[:-2] != operand.shape[:-2]:
        return NotImplemented
    check_input(weight.label, x if side == RHS_INDEX else x.mT, weight.codes, weight.packing)
    return run_matmul(bind_linear(weight.inner_tensors, weight.packing), match, expert_indices, side, others, **kwargs)


def try_grouped_matmul(left: Any, right: Any, offs: Any = None, bias: Any = None, out_dtype: Any = None) -> Any:
    """Runs one of `GROUPED_MATMUL_NAMES`."""
    weight, x, side = (right, left, RHS_INDEX) if isinstance(right, PackedTensor) else (left, right, LHS_INDEX)
    if not isinstance(weight, PackedTensor) or weight.ndim != 3 or bias is not None or out_dtype not in (None, x.dtype):
        return NotImplemented
    if offs is None:
        return torch.bmm(left, right) if x.ndim == 3 else NotImplemented
    batch = WeightView(weight.packing.spec, weight).get_batch(side) if weight.packing.has_kernel(weight.dtype) else None
    if batch is None or x.ndim != 2 or not _is_plain_tensor(x, weight.dtype):
        return NotImplemented
    if offs.shape != (len(batch.experts.first_rows),) or not has_index_dtype(offs):
        return NotImplemented
    x = x if side == RHS_INDEX else x.t()
    check_input(weight.label, x, weight.codes, weight.packing)
    output = run_grouped_matmul(bind_linear(weight.inner_tensors, weight.packing), batch.experts, x, offs)
    return output if side == RHS_INDEX else output.t().contiguous()


def _is_plain_tensor(tensor: torch.Tensor, dtype: torch.dtype) -> bool:
    return not isinstance(tensor, (PackedTensor, LazyCopy)) and tensor.dtype == dtype and tensor.layout == torch.strided


@dataclass(eq=False)
class _LazyStorage:
    """The state that a `LazyCopy` shares with its views."""

    weight: PackedTensor
    expert_indices: torch.Tensor | None
    compute_values: Callable[[], torch.Tensor]
    codes_version: int
    is_view: bool = False  # set if the caller asked for a view, and expects a write to reach the weight
    values: torch.Tensor | None = None  # retained once they may have been written to

    def get_retained_values(self) -> torch.Tensor | None:
        """Returns `values`, or for a view, the memory of the weight once that is float."""
        if self.is_view and not isinstance(self.weight, PackedTensor):
            return self.weight.detach().contiguous()
        return self.values

    def check_unchanged(self) -> None:
        if not isinstance(self.weight, PackedTensor):
            raise QfxError("a quantized weight was written to after it was indexed; index its dequantize() instead")
        if not self.is_view and subclass.get_version_counter(self.weight.codes) != self.codes_version:
            raise QfxError(f"{self.weight.label} changed after it was indexed; index its dequantize() to keep values")


def _create_memory_method(name: str, retain: bool) -> Any:
    return lambda self, *args, **kwargs: getattr(self.materialize(name, retain), name)(*args, **kwargs)


class LazyCopy(torch.Tensor):
    """A float copy of a weight or of some experts, computed only if an op other than a matmul reads it."""

    lazy_storage: _LazyStorage
    weight_view: WeightView | None  # None after a view that `WeightView` cannot represent

    @staticmethod
    def __new__(cls: Any, meta: torch.Tensor, storage: _LazyStorage, weight_view: WeightView | None) -> Any:
        layout = meta.shape, meta.stride(), meta.storage_offset()
        tensor = subclass.make_wrapper_subclass(cls, *layout, dtype=meta.dtype, device=storage.weight.device)
        tensor.lazy_storage, tensor.weight_view = storage, weight_view
        return tensor

    def __init__(self, *args: Any) -> None:
        pass

    def materialize(self, op_name: str, retain: bool = False) -> torch.Tensor:
        """Returns the float values for `op_name`. A caller that may write to them must set `retain`."""
        storage, values = self.lazy_storage, self.lazy_storage.get_retained_values()
        if values is None:
            if retain and storage.is_view:
                label = storage.weight.label
                raise InPlaceWriteError(f"{op_name} could write to {label}, which is quantized, through a view")
            storage.check_unchanged()
            record_dequantized(storage.weight.codes, op_name)
            with torch.inference_mode(False), torch.no_grad():
                values = storage.compute_values()
            storage.values = values if retain else None
        return values.as_strided(self.shape, self.stride(), values.storage_offset() + self.storage_offset())

    def __deepcopy__(self, memo: dict[int, Any]) -> torch.Tensor:
        return copy.deepcopy(self.materialize("deepcopy"))

    __torch_function__ = subclass.disabled_torch_function

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, func: Any, types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        return _dispatch_lazy_op(func, args, kwargs or {})


# These methods read the tensor's memory without going through the dispatcher.
for _name in ("data_ptr", "storage", "untyped_storage", "numpy", "__dlpack__"):
    setattr(LazyCopy, _name, _create_memory_method(_name, retain=True))
for _name in ("tolist", "__reduce_ex__", "__repr__"):
    setattr(LazyCopy, _name, _create_memory_method(_name, retain=False))
subclass.skip_dynamo_frames(LazyCopy)


def try_lazy_gather(weight: PackedTensor, indices: torch.Tensor) -> Any:
    """Returns `weight[indices]`, for a stack of experts."""
    view = _get_gather_view(weight.packing.spec, weight.shape, weight.stride(), weight.storage_offset(), indices.shape)
    if view is None or view.gathered is None:
        return NotImplemented
    experts, is_transposed = view.gathered, not view.strided.is_contiguous()
    indices = indices.to(weight.device, copy=True)

    def compute_values() -> torch.Tensor:
        first_rows = experts.create_first_rows(indices.device)[indices]
        rows = first_rows[..., None] + torch.arange(experts.row_count, device=indices.device)
        values = EMBEDDING(rows, weight.inner_tensors, weight.packing.key, weight.dtype)
        return values.mT.contiguous() if is_transposed else values

    with disable_dispatch_modes():
        meta = torch.empty(view.strided.shape, dtype=weight.dtype, device="meta")
    return LazyCopy(
        meta, _LazyStorage(weight, indices, compute_values, subclass.get_version_counter(weight.codes)), view
    )


@functools.lru_cache(maxsize=256)
def _get_gather_view(spec: WeightSpec, size: Any, stride: Any, offset: int, indices_shape: Any) -> WeightView | None:
    with disable_dispatch_modes():
        stack = torch.empty(spec.shape, device="meta").as_strided(size, stride, offset)
        return WeightView(spec, stack).apply_gather(indices_shape)


def create_lazy_copy(weight: PackedTensor, is_view: bool = False) -> LazyCopy:
    """Returns `weight.contiguous()`, which `matmul` calls on a stack of experts that it has broadcast."""
    with disable_dispatch_modes():
        meta_view = weight.create_meta_view()
        meta, view = meta_view.contiguous(), WeightView(weight.packing.spec, meta_view).apply_copy()
    version = subclass.get_version_counter(weight.codes)
    return LazyCopy(meta, _LazyStorage(weight, None, weight.dequantize, version, is_view), view)


@subclass.disable_dynamo
def _dispatch_lazy_op(op: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    if is_composite(op):
        return op.decompose(*args, **kwargs)
    if isinstance(tensor := args[0], LazyCopy):
        if op.is_view or op in RESHAPES or torch.Tag.inplace_view in op.tags:
            return _create_lazy_view(op, tensor, args[1:], kwargs)
        if tensor.lazy_storage.get_retained_values() is None and _is_float_copy(op, tensor, kwargs):
            return _copy_lazily(op, tensor, kwargs)
    for side in (RHS_INDEX, LHS_INDEX) if op in MATMUL_OPS else ():
        operand = args[side]
        if isinstance(operand, LazyCopy) and operand.weight_view and operand.lazy_storage.get_retained_values() is None:
            storage = operand.lazy_storage
            storage.check_unchanged()
            result = try_matmul(storage.weight, operand.weight_view, storage.expert_indices, side, args, kwargs)
            if result is not NotImplemented:
                return result
    op_name, mutated = str(op.overloadpacket), get_mutated_arguments(op, args, kwargs)
    with _make_writable(mutated, op_name):
        args, kwargs = tree_map_only(LazyCopy, lambda tensor: tensor.materialize(op_name), (args, kwargs))
        result = op(*args, **kwargs)
    return mutated[0] if len(mutated) == 1 and isinstance(result, torch.Tensor) else result


@contextlib.contextmanager
def _make_writable(targets: Sequence[Any], op_name: str) -> Iterator[None]:
    """Gives each `LazyCopy` in `targets` float memory: the weight's if it is a view, and otherwise its own."""
    with contextlib.ExitStack() as stack:
        for target in targets:
            if isinstance(target, LazyCopy):
                if target.lazy_storage.is_view and isinstance(weight := target.lazy_storage.weight, PackedTensor):
                    stack.enter_context(convert_to_float(weight))
                if target.lazy_storage.is_view and not target.lazy_storage.weight.is_contiguous():
                    raise InPlaceWriteError(f"{op_name} cannot write to a reshaped, non-contiguous view of a weight")
                target.materialize(op_name, retain=True)
        yield


def _create_lazy_view(op: Any, tensor: LazyCopy, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    if op in REINTERPRETATIONS:
        return op(tensor.materialize(str(op.overloadpacket), retain=True), *args, **kwargs)
    if torch.Tag.inplace_view in op.tags:
        with subclass.disable_subclass_dispatch():
            tensor.weight_view = None
            return op(tensor, *args, **kwargs)
    with disable_dispatch_modes():
        results = op(_create_meta_view(tensor), *args, **kwargs)
        view = tensor.weight_view.apply_view(op, args, kwargs) if tensor.weight_view else None
    view = view if isinstance(results, torch.Tensor) else None
    with torch.inference_mode(tensor.is_inference()):
        return tree_map_only(torch.Tensor, lambda meta: LazyCopy(meta, tensor.lazy_storage, view), results)


def _is_float_copy(op: Any, tensor: LazyCopy, kwargs: dict[str, Any]) -> bool:
    is_cast = op is aten._to_copy.default and kwargs.get("device", tensor.device) == tensor.device
    return op is aten.clone.default or (is_cast and (kwargs.get("dtype") or tensor.dtype).is_floating_point)


def _copy_lazily(op: Any, tensor: LazyCopy, kwargs: dict[str, Any]) -> LazyCopy:
    source, options = tensor.lazy_storage, {name: kwargs[name] for name in ("dtype", "memory_format") if name in kwargs}
    with disable_dispatch_modes():
        meta_view = _create_meta_view(tensor)
        meta = op(meta_view, **options)

    def compute_values() -> torch.Tensor:
        return op(_apply_strides(source.compute_values(), meta_view), **options)

    storage = _LazyStorage(source.weight, source.expert_indices, compute_values, source.codes_version)
    return LazyCopy(meta, storage, tensor.weight_view)


def _create_meta_view(tensor: torch.Tensor) -> torch.Tensor:
    size = tensor.storage_offset() + max(1 + get_storage_span(tensor.shape, tensor.stride()), 0)
    return _apply_strides(torch.empty(size, dtype=tensor.dtype, device="meta"), tensor)


def _apply_strides(base: torch.Tensor, view: torch.Tensor) -> torch.Tensor:
    return base.as_strided(view.shape, view.stride(), view.storage_offset())
