"""Detects changes to a model: between `generate()` calls, between two steps, and during a capture."""

import contextlib
import dataclasses
import functools
import itertools
import operator
import sys
import types
import weakref
from collections.abc import Callable, Container, Iterable, Iterator, Mapping
from typing import Any

import torch
from torch import nn
from transformers import DynamicCache, EncoderDecoderCache, PreTrainedConfig
from transformers.masking_utils import ALL_MASK_ATTENTION_FUNCTIONS
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

from ....compiler.in_place import CompiledForward, DiscoveryForward
from ....errors import UnsupportedStepError
from ....quantization.discovery.deferred import DEFERRED_ATTRIBUTE
from ....quantization.plan import SKIP_REASONS_ATTRIBUTE
from ....tensor import QuantizedTensor
from ....torch_compat.dispatch import disable_subclass_functions
from ....torch_compat.dynamo import get_stance
from ....torch_compat.hooks import (
    GLOBAL_FORWARD_HOOK_DICTS,
    HOOK_ATTRIBUTES,
    get_forward_hook_dicts,
    get_python_operators,
)
from ....torch_compat.modules import get_buffer_dict
from .buffers import SUPPORTED_LAYERS

# Compared by value, or by identity and kept alive.
_ATOMIC_TYPES = frozenset(
    {type(None), bool, int, float, str, torch.dtype, torch.device, type, types.FunctionType, types.BuiltinFunctionType}
)
# A hook selects the fallback path, and a decode step reads none of the others.
_IGNORED_ATTRIBUTES = HOOK_ATTRIBUTES | {
    "generate",
    "generation_config",
    "hf_quantizer",
    "_cache",
    "_compiled_call",
    "_last_compile_config",
    SKIP_REASONS_ATTRIBUTE,
    DEFERRED_ATTRIBUTE,
}
_STATE_TYPES = (type(None), bool, int, float, str, tuple, torch.Tensor)
_SHARED_MODULES = (
    "torch.nn.functional",
    "transformers.integrations.moe",
    "transformers.integrations.sdpa_attention",
    "transformers.masking_utils",
)
_CACHE_CLASSES = (DynamicCache, EncoderDecoderCache, *SUPPORTED_LAYERS)


class ModelSnapshot:
    """Everything that a captured step depends on, other than its inputs and the values in the model's tensors.

    `state` is equal for two snapshots if one capture serves both. It refers to no module or tensor.
    """

    def __init__(self, model: nn.Module) -> None:
        self.tensors: list[torch.Tensor] = []
        self.containers: list[Any] = []  # the dicts and sequences that were read, and those that hold forward hooks
        self._indices: dict[int, int] = {}
        self.module_types: set[type] = set()
        with disable_subclass_functions():
            model_state = self._describe(model)
        self.state = model_state, get_namespaces(self.module_types), _get_global_settings()
        # These keep the memory that a graph reads allocated.
        self.storages = [tensor.untyped_storage() for tensor in self.tensors]

    def _describe(self, value: Any) -> Any:
        cls: type = type(value)
        return _get_describer(cls)(self, value)

    def _describe_dict(self, items: dict[Any, Any], ignored_keys: Container[Any] = ()) -> dict[Any, Any]:
        self.containers.append(items)
        return {
            key: item if type(item) in _ATOMIC_TYPES else self._describe(item)
            for key, item in list(items.items())
            if key not in ignored_keys and type(item) is not DiscoveryForward
        }

    def _describe_sequence(self, items: Iterable[Any]) -> list[Any]:
        self.containers.append(items)
        return [item if type(item) in _ATOMIC_TYPES else self._describe(item) for item in items]

    def _describe_attributes(self, value: Any) -> Any:
        if id(value) in self._indices:
            return self._indices[id(value)]
        self._indices[id(value)] = len(self._indices)
        return type(value), self._describe_dict(getattr(value, "__dict__", {}), _IGNORED_ATTRIBUTES)

    def _describe_module(self, module: nn.Module) -> Any:
        self.module_types.add(type(module))
        self.containers += get_forward_hook_dicts(module)
        return self._describe_attributes(module)

    def _describe_partial(self, function: functools.partial[Any]) -> Any:
        return self._describe_sequence((function.func, function.args, function.keywords))

    def _describe_method(self, method: types.MethodType) -> Any:
        return self._describe_sequence((method.__func__, method.__self__))

    def _describe_compiled_forward(self, forward: CompiledForward) -> Any:
        return self._describe_identity(forward.compiler)

    def _describe_quantized_tensor(self, weight: QuantizedTensor) -> Any:
        self.containers.append(vars(weight))
        return id(weight.signature), weight.storage_offset(), list(map(self._describe_tensor, weight.inner_tensors))

    def _describe_tensor(self, tensor: torch.Tensor) -> Any:
        if tensor.layout != torch.strided:
            return self._describe_identity(tensor)
        self.tensors.append(tensor)
        # A kernel takes a CPU scalar by value, so a graph would miss a write to it.
        scalar = tensor.item() if tensor.is_cpu and tensor.ndim == 0 else None
        return tensor.data_ptr(), tensor.shape, tensor.stride(), tensor.dtype, scalar

    def _describe_identity(self, value: Any) -> Any:
        """The reference distinguishes `value` from a later object at the same address."""
        return id(value), weakref.ref(value) if type(value).__weakrefoffset__ else value


@functools.lru_cache(1024)
def _get_describer(cls: type) -> Callable[[ModelSnapshot, Any], Any]:
    describers: list[tuple[bool, Callable[[ModelSnapshot, Any], Any]]] = [
        (cls is QuantizedTensor, ModelSnapshot._describe_quantized_tensor),
        (cls in (torch.Tensor, nn.Parameter), ModelSnapshot._describe_tensor),
        (issubclass(cls, nn.Module), ModelSnapshot._describe_module),
        (issubclass(cls, dict), ModelSnapshot._describe_dict),
        (issubclass(cls, list | tuple | set | frozenset), ModelSnapshot._describe_sequence),
        (issubclass(cls, PreTrainedConfig) or dataclasses.is_dataclass(cls), ModelSnapshot._describe_attributes),
        (cls is functools.partial, ModelSnapshot._describe_partial),
        (cls is types.MethodType, ModelSnapshot._describe_method),
        (cls is CompiledForward, ModelSnapshot._describe_compiled_forward),
    ]
    return next((describer for applies, describer in describers if applies), ModelSnapshot._describe_identity)


def get_namespaces(module_types: Iterable[type]) -> dict[str, dict[str, Any]]:
    """Returns the functions and constants of each class and Python module that a decode step reads or bypasses."""
    namespaces = {
        namespace_name: {name: item for name, item in list(namespace.items()) if _is_read_by_step(name, item)}
        for namespace_name, namespace in _find_namespaces(module_types).items()
    }
    return namespaces | {
        "torch": get_python_operators(torch),
        "torch.Tensor": get_python_operators(torch.Tensor),
        "ALL_ATTENTION_FUNCTIONS": {"sdpa": ALL_ATTENTION_FUNCTIONS["sdpa"]},
        "ALL_MASK_ATTENTION_FUNCTIONS": {name: ALL_MASK_ATTENTION_FUNCTIONS[name] for name in ("sdpa", "eager")},
    }


def _find_namespaces(module_types: Iterable[type]) -> dict[str, Mapping[str, Any]]:
    classes = {base: None for cls in (*module_types, *_CACHE_CLASSES) for base in cls.__mro__[:-1]}
    modeling_modules = [cls.__module__ for cls in classes if cls.__module__.startswith("transformers.models.")]
    return {
        **{f"{cls.__module__}.{cls.__qualname__}": vars(cls) for cls in classes},
        **{name: vars(sys.modules[name]) for name in (*_SHARED_MODULES, *modeling_modules) if name in sys.modules},
    }


def _is_read_by_step(name: str, item: Any) -> bool:
    """Excludes `generate` itself, constructors, and the globals that Dynamo adds."""
    is_code_or_constant = callable(item) or type(item) in (property, bool, int, float, str)
    return is_code_or_constant and (name == "__call__" or not (name == "generate" or name.startswith("__")))


def _get_global_settings() -> tuple[Any, ...]:
    cuda = torch.backends.cuda
    return (
        torch.get_default_dtype(),
        torch.get_num_threads(),
        torch.are_deterministic_algorithms_enabled(),
        cuda.matmul.fp32_precision,
        cuda.matmul.allow_bf16_reduced_precision_reduction,
        cuda.matmul.allow_fp16_reduced_precision_reduction,
        cuda.flash_sdp_enabled(),
        cuda.mem_efficient_sdp_enabled(),
        cuda.math_sdp_enabled(),
        cuda.cudnn_sdp_enabled(),
        get_stance().stance,
    )


class MutationDetector:
    """A per-token check for user callbacks, which may change the model between two steps.

    It compares the model's attributes, hooks, code and tensor addresses by identity, with no Python call for each.
    """

    def __init__(self, snapshot: ModelSnapshot) -> None:
        containers = [*snapshot.containers, *GLOBAL_FORWARD_HOOK_DICTS, vars(torch), vars(torch.Tensor)]
        containers += _find_namespaces(snapshot.module_types).values()
        for registry in (ALL_ATTENTION_FUNCTIONS, ALL_MASK_ATTENTION_FUNCTIONS):
            containers += registry._global_mapping, registry._local_mapping
        self._views = [container.values() if isinstance(container, Mapping) else container for container in containers]
        self._tensors = snapshot.tensors
        self._values, self._addresses = self._get_values(), self._get_addresses()

    def has_changed(self) -> bool:
        values = self._get_values()
        are_same = len(values) == len(self._values) and all(map(operator.is_, values, self._values))
        return not are_same or self._get_addresses() != self._addresses

    def _get_values(self) -> list[Any]:
        return list(itertools.chain.from_iterable(self._views))

    def _get_addresses(self) -> list[int]:
        return list(map(torch.Tensor.data_ptr, self._tensors))


@contextlib.contextmanager
def forbid_state_changes(model: nn.Module) -> Iterator[None]:
    """Restores each attribute and buffer that the enclosed code changes, and then raises `UnsupportedStepError`.

    A capture runs extra steps, which would corrupt a model that keeps state in its modules.
    """
    namespaces = [namespace for module in model.modules() for namespace in (vars(module), get_buffer_dict(module))]
    saved_namespaces = [dict(namespace) for namespace in namespaces]
    buffers = [buffer for buffer in model.buffers() if type(buffer) is torch.Tensor]
    saved_buffers = [buffer.clone() for buffer in buffers]
    try:
        yield
    finally:
        changes = [
            *map(_restore_namespace, namespaces, saved_namespaces),
            *map(_restore_buffer, buffers, saved_buffers),
        ]
    if any(changes):
        raise UnsupportedStepError("a decode step changes the state of the model's modules")


def _restore_namespace(namespace: dict[str, Any], saved: dict[str, Any]) -> bool:
    items = list(namespace.items())
    names = [name for name, value in items if type(value) in _STATE_TYPES and value is not saved.get(name)]
    for name in names:
        if name in saved:
            namespace[name] = saved[name]
        else:
            del namespace[name]
    return bool(names)


def _restore_buffer(buffer: torch.Tensor, saved: torch.Tensor) -> bool:
    has_changed = not torch.equal(buffer, saved)
    if has_changed:
        buffer.copy_(saved)
    return has_changed
