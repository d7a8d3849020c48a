"""`QuantizedTensor`, which connects `PackedTensor` to torch's subclass, pickle and FSDP protocols."""

from collections.abc import Callable, Sequence
from multiprocessing.reduction import ForkingPickler
from typing import Any, NoReturn

import torch

from ..errors import warn_once
from ..formats import InnerTensors
from ..kernels import PackedWeightSpec
from ..torch_compat import call_stack
from ..torch_compat.dispatch import HigherOrderOperator, OpOverload, disable_subclass_functions
from ..torch_compat.pytree import tree_map_only
from ..torch_compat.subclass import skip_dynamo_frames
from ..utils import pickle_by_stable_name
from . import sharding
from .dispatch import create_memory_access_error, dequantize_for_offload, dispatch_op
from .eager_fast_paths import FAST_PATHS
from .in_place import assign_data, quantize_like
from .matmul import LazyCopy
from .packed import PackedTensor
from .serialization import deserialize_weight, serialize_weight
from .to_float import QuantizedWriteError, convert_to_float


@skip_dynamo_frames
class QuantizedTensor(PackedTensor):
    """A weight stored as codes and scales, with the shape and dtype of the float weight that it replaces.

    Every op that reads it acts as on the dequantized weight. Matmuls and embeddings read the codes directly. A write
    that the codes cannot represent turns it into a float tensor, in place.

        >>> weight = qfx.quantize(torch.nn.Linear(256, 256), "int4").weight
        >>> weight.format, weight.nbytes, weight.dequantize().dtype
        ('int4', 36864, torch.float32)
    """

    @staticmethod
    def __new__(cls: type["QuantizedTensor"], data: torch.Tensor, requires_grad: bool = False) -> Any:
        """Acts like `nn.Parameter`, for libraries that rebuild a parameter by calling its type."""
        if not data.is_meta and isinstance(old := call_stack.get_parameter_replaced_by_accelerate(), cls):
            if call_stack.is_in_accelerate_load():
                data = quantize_like(old.create_alias(dtype=data.dtype), data, data.device)
            elif not isinstance(data, cls):
                warn_once(
                    "accelerate put float weights in place of quantized ones; load and offload first, then quantize"
                )
        return torch.nn.Parameter(data, requires_grad)

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        pass

    @classmethod
    def __torch_function__(
        cls, func: Callable[..., Any], types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        # Defining this method also disables the fused paths of torch's attention modules, which hide their linears.
        with disable_subclass_functions():
            is_eager = not torch.compiler.is_dynamo_compiling()
            if is_eager and (fast_path := FAST_PATHS.get(func)):
                result = fast_path(*args, **(kwargs or {}))
                if result is not NotImplemented:
                    return result
            if isinstance(func, HigherOrderOperator):  # such as torch.cond, which accepts only plain tensors
                args = tree_map_only(cls, cls.dequantize_strided, args)
            # DTensor and compiled graphs call an `OpOverload`, and depend on the type of the tensors that they hold.
            if is_eager and not isinstance(func, OpOverload):
                return _call_with_writes(func, args, kwargs or {})
            return func(*args, **(kwargs or {}))

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, func: Any, types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        with disable_subclass_functions():
            return dispatch_op(func, args, kwargs or {})

    def __tensor_flatten__(self) -> tuple[list[str], tuple[Any, ...]]:
        # Tracing an empty weight raises, so its context can carry the label for that error without causing recompiles.
        context = (*self._flatten_context, self.label) if self.is_empty else self._flatten_context
        return list(self.packing.spec.inner_tensor_names), context

    @staticmethod
    def __tensor_unflatten__(
        inner_tensors: InnerTensors, context: tuple[Any, ...], size: Sequence[int], stride: Sequence[int]
    ) -> "QuantizedTensor":
        key, dtype, *offset_and_label = context
        packed_spec = PackedWeightSpec.from_key(key)
        return QuantizedTensor.from_inner_tensors(inner_tensors, packed_spec, dtype, size, stride, *offset_and_label)

    def _stable_hash_for_caching(self) -> str:
        return repr((self.__tensor_flatten__(), self.shape, self.stride(), self.device, self.requires_grad))

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        if self.is_traced:  # torch 2.11 pickles example inputs to compute a cache key
            return str, (self._stable_hash_for_caching(),)
        return restore_weight, (serialize_weight(self),)

    def __deepcopy__(self, memo: dict[int, Any]) -> torch.Tensor:
        copy = self.dequantize() if call_stack.is_in_peft_module_copy() else self.repack(self.packing, self.device)
        return torch.nn.Parameter(copy, self.requires_grad) if isinstance(self, torch.nn.Parameter) else copy

    def __repr__(self) -> str:  # type: ignore[override]
        return f"QuantizedTensor({self.format}, shape={tuple(self.shape)}, {self.dtype}, {self.device})"

    fsdp_pre_all_gather = sharding.prepare_all_gather
    fsdp_post_all_gather = sharding.finish_all_gather

    @property  # type: ignore[override]
    def data(self) -> torch.Tensor:
        return self.detach()

    @data.setter
    def data(self, source: torch.Tensor) -> None:
        assign_data(self, source.materialize("data", retain=True) if isinstance(source, LazyCopy) else source)

    # The wrapper's own storage is a null pointer, so every method that would use it is overridden.
    def _reject_memory_access(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise create_memory_access_error(self)

    storage = __dlpack__ = _reject_memory_access

    def data_ptr(self) -> int:
        return self.codes.data_ptr() if call_stack.is_direct_caller_finding_ties() else self._reject_memory_access()

    def numpy(self, *, force: bool = False) -> Any:
        return dequantize_for_offload(self).numpy(force=force)

    def tolist(self) -> Any:
        return self.dequantize().tolist()

    def share_memory_(self) -> "QuantizedTensor":
        for tensor in self.inner_tensors:
            tensor.share_memory_()
        return self

    def is_shared(self) -> bool:
        return self.codes.is_shared()


def _call_with_writes(func: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """Calls `func`, after converting each quantized tensor that it writes to.

    Only the dispatcher knows which arguments an op writes to, and a tensor cannot be swapped while an op holds it.
    """
    try:
        return func(*args, **kwargs)
    except QuantizedWriteError as error:
        if (target := error.target) is None:
            raise
        error.target = None
    with convert_to_float(target):
        return _call_with_writes(func, args, kwargs)


def _reduce_for_process(weight: QuantizedTensor) -> tuple[Any, ...]:
    """Shares the inner tensors with another process, as torch shares a float weight's storage.

    `__reduce_ex__` would send temporary tensors, whose shared memory is freed before a spawned process attaches it.
    """
    view = tuple(weight.shape), weight.stride(), weight.storage_offset()
    arguments = weight.named_tensors, weight.packing.key, weight.dtype, view, weight.label
    return _rebuild_shared_weight, (*arguments, isinstance(weight, torch.nn.Parameter))


def _rebuild_shared_weight(
    inner_tensors: InnerTensors, key: str, dtype: torch.dtype, view: Any, label: str, is_parameter: bool
) -> torch.Tensor:
    size, stride, offset = view
    packed_spec = PackedWeightSpec.from_key(key)
    weight = QuantizedTensor.from_inner_tensors(inner_tensors, packed_spec, dtype, size, stride, offset, label)
    return torch.nn.Parameter(weight, requires_grad=False) if is_parameter else weight


ForkingPickler.register(QuantizedTensor, _reduce_for_process)


@pickle_by_stable_name
def restore_weight(state: dict[str, Any]) -> torch.Tensor:
    return deserialize_weight(QuantizedTensor, state)
