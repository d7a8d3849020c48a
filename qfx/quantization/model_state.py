"""Saves and restores the state that a call can leave in a model: attributes, buffers, and the contents of both."""

import collections
import contextlib
import dataclasses
import types
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from torch import nn

from ..tensor import QuantizedTensor
from ..torch_compat.distributed import get_local_tensor, is_managed_by_fsdp
from ..torch_compat.hooks import HOOK_ATTRIBUTES, get_forward_hook_dicts
from ..torch_compat.modules import get_parameter_dict, get_submodule_dict

type Container = dict[Any, Any] | list[Any] | set[Any] | collections.deque[Any]

_MAX_CLONED_PARAMETER_BYTES = 1 << 26  # in total; a write to any other parameter is only detected
_SAMPLES_PER_AXIS = 8
_SCALAR_TYPES = frozenset({bool, int, float, str, bytes, types.NoneType})
_MISSING = object()


def find_mutable_state(modules: Iterable[nn.Module], inputs: Any = ()) -> tuple[list[Container], list[torch.Tensor]]:
    """Returns the containers and tensors that `inputs` and the attributes of `modules` reach, without the parameters.

    An object counts as its `__dict__` if it is a record, or a class from the same package as the module, such as a KV
    cache. Other objects, such as a logger or a queue, do not belong to the model.
    """
    containers: list[Container] = []
    tensors: list[torch.Tensor] = []
    pending, visited_ids = [(inputs, "transformers")], set()
    for module in modules:
        attributes, package = vars(module), _get_package(module)
        containers.append(attributes)
        ignored_ids = id(get_parameter_dict(module)), id(get_submodule_dict(module))
        pending += [
            (value, package)
            for name, value in list(attributes.items())
            if name not in HOOK_ATTRIBUTES and id(value) not in ignored_ids and not _is_qfx_attribute(name, value)
        ]
    while pending:
        value, package = pending.pop()
        if type(value) in _SCALAR_TYPES or id(value) in visited_ids:
            continue
        visited_ids.add(id(value))
        if isinstance(value, torch.Tensor):
            tensors += [] if isinstance(value, nn.Parameter) else [value]
        elif isinstance(value, dict | list | set | collections.deque | tuple):
            containers += [] if isinstance(value, tuple) else [value]
            pending += [(item, package) for item in list(value.values() if isinstance(value, dict) else value)]
        elif hasattr(value, "__dict__") and not isinstance(value, nn.Module | type):
            is_record = dataclasses.is_dataclass(value) or isinstance(value, types.SimpleNamespace)
            if is_record or _get_package(value) == package != "torch":
                pending.append((vars(value), package))
    return containers, tensors


def _get_package(value: Any) -> str:
    return str(type(value).__module__).partition(".")[0]


def _is_qfx_attribute(name: Any, value: Any) -> bool:
    """qfx's own records and method overrides change for good when a call quantizes a deferred weight."""
    return (isinstance(name, str) and name.startswith("_qfx")) or (callable(value) and _get_package(value) == "qfx")


def snapshot_containers(containers: Iterable[Container]) -> Callable[..., None]:
    """Returns a function that restores the items of `containers`. It writes only to those that have changed."""
    snapshots = [(items, dict(items) if isinstance(items, dict) else list(items)) for items in containers]

    def restore_containers(resolve_value: Callable[[Any, Any], Any] = lambda saved, current: saved) -> None:
        """`resolve_value` chooses the value of each dict entry that has changed."""
        for items, snapshot in snapshots:
            if isinstance(items, dict):
                _restore_dict(items, snapshot, resolve_value)
            elif list(map(id, items)) != list(map(id, snapshot)):
                items.clear()
                items.update(snapshot) if isinstance(items, set) else items.extend(snapshot)

    return restore_containers


def _restore_dict(items: dict[Any, Any], snapshot: Any, resolve_value: Callable[[Any, Any], Any]) -> None:
    for key in [*snapshot, *(items.keys() - snapshot.keys())]:
        saved, current = snapshot.get(key, _MISSING), items.get(key, _MISSING)
        if saved is current or _is_qfx_attribute(key, saved) or _is_qfx_attribute(key, current):
            continue
        if (value := resolve_value(saved, current)) is not _MISSING:
            items[key] = value
        elif current is not _MISSING:
            del items[key]


def find_calibration_containers(model: nn.Module) -> list[Container]:
    """Returns all that calibration rolls back. That includes forward hooks, since it also resets flags for them."""
    modules = [module for module in model.modules() if not any(map(nn.parameter.is_lazy, module.parameters(False)))]
    hook_dicts = [hooks for module in modules for hooks in get_forward_hook_dicts(module)]
    return [*find_mutable_state(modules)[0], *hook_dicts]


@contextlib.contextmanager
def preserve_tensors(tensors: Iterable[torch.Tensor]) -> Iterator[None]:
    """Undoes in-place writes to `tensors`, including `resize_` and assignments to `data`."""
    snapshots = [(tensor, tensor.data, tensor.detach().clone()) for tensor in tensors if _has_values(tensor)]
    try:
        yield
    finally:
        for tensor, alias, clone in snapshots:
            with torch.inference_mode(tensor.is_inference()), torch.no_grad():
                is_converted = (tensor.device, tensor.dtype) != (alias.device, alias.dtype)
                if type(tensor) is torch.Tensor and not is_converted and not tensor.is_set_to(alias):
                    tensor.data = alias
                if not is_converted and not _are_equal(tensor, clone):
                    tensor.copy_(clone)


def _has_values(tensor: torch.Tensor) -> bool:
    if nn.parameter.is_lazy(tensor) or isinstance(get_local_tensor(tensor), QuantizedTensor):
        return False
    if tensor.layout != torch.strided or tensor.is_meta or tensor.is_nested:
        return False
    return type(tensor) is not torch.Tensor or not tensor.numel() or tensor.untyped_storage().nbytes() > 0  # as in FSDP


def _are_equal(first: torch.Tensor, second: torch.Tensor) -> bool:
    """Like `torch.equal`, except that NaN equals NaN."""
    first, second = get_local_tensor(first), get_local_tensor(second)
    if (first.shape, first.dtype, first.device) != (second.shape, second.dtype, second.device):
        return False
    return torch.equal(first, second) or bool(((first == second) | (first != first) & (second != second)).all())


@contextlib.contextmanager
def preserve_inputs(inputs: Any) -> Iterator[None]:
    """Undoes what the block changes in `inputs`, such as a KV cache or a tensor that the model updates in place."""
    containers, tensors = find_mutable_state((), inputs)
    with contextlib.ExitStack() as stack:
        stack.callback(snapshot_containers(containers))
        stack.enter_context(preserve_tensors(tensors))
        yield


@contextlib.contextmanager
def preserve_state(model: nn.Module) -> Iterator[None]:
    """Undoes what the block changes in `model`.

    A first call may initialize a model for good, by adding modules or hooks or by rescaling its weights. The model then
    keeps its parameters and its non-tensor attributes, since a flag among those stops it from doing so twice.
    """
    containers, tensors = find_mutable_state(model.modules())
    restore_containers, structure = snapshot_containers(containers), _describe_structure(model)
    parameters = _ParameterSnapshot(model)
    try:
        with preserve_tensors(tensors):
            yield
    finally:
        is_initialized = _describe_structure(model) != structure or not parameters.try_restore()
        is_converted = parameters.is_converted()

        def resolve_value(saved: Any, current: Any) -> Any:
            if isinstance(saved, torch.Tensor) and isinstance(current, torch.Tensor):
                return saved.to(current.device, current.dtype) if is_converted else saved
            return current if is_initialized else saved

        restore_containers(resolve_value)


def _describe_structure(model: nn.Module) -> list[Any]:
    return [
        (path, list(get_parameter_dict(module)), *map(list, get_forward_hook_dicts(module)))
        for path, module in model.named_modules()
    ]


class _ParameterSnapshot:
    """Clones the smallest parameters, and samples the others. It holds no parameter, so a deferred one can be freed."""

    def __init__(self, model: nn.Module) -> None:
        self._model, parameters = model, _get_local_parameters(model)
        self._types = {name: (tensor.device, tensor.dtype) for name, tensor in parameters.items()}
        self._clones: dict[str, torch.Tensor] = {}
        self._samples: dict[str, tuple[type, list[torch.Tensor]]] = {}
        total_bytes = 0
        for name, tensor in sorted(parameters.items(), key=lambda item: item[1].numel()):
            is_plain = type(tensor) in (torch.Tensor, nn.Parameter)
            total_bytes += tensor.nbytes if is_plain else 0
            if is_plain and total_bytes <= _MAX_CLONED_PARAMETER_BYTES:
                self._clones[name] = tensor.detach().clone()
            else:
                self._samples[name] = type(tensor), _sample_values(tensor)

    def is_converted(self) -> bool:
        """Returns whether the model has moved to another device or dtype, as a method such as `encode` may do."""
        current = {name: (tensor.device, tensor.dtype) for name, tensor in _get_local_parameters(self._model).items()}
        return any(current.get(name, original) != original for name, original in self._types.items())

    def try_restore(self) -> bool:
        """Restores the cloned parameters and returns True, unless one without a clone has changed."""
        parameters = _get_local_parameters(self._model)
        for name, (tensor_type, samples) in self._samples.items():
            tensor = parameters.get(name)
            is_just_quantized = isinstance(tensor, QuantizedTensor) and tensor_type is not QuantizedTensor
            if tensor is None or is_just_quantized or (tensor.device, tensor.dtype) != self._types[name]:
                continue
            if type(tensor) is not tensor_type or not all(map(_are_equal, _sample_values(tensor), samples)):
                return False
        for name, clone in self._clones.items():
            tensor = parameters.get(name)
            if tensor is None or isinstance(tensor, QuantizedTensor) or tensor.shape != clone.shape:
                continue
            if not _are_equal(tensor.detach(), clone := clone.to(tensor.device, tensor.dtype)):
                with torch.inference_mode(tensor.is_inference()), torch.no_grad():
                    tensor.copy_(clone)
        return True


def _get_local_parameters(model: nn.Module) -> dict[str, torch.Tensor]:
    """Returns the dense, unsharded parameters that have values. FSDP may free their storage at any time."""
    if any(map(is_managed_by_fsdp, model.modules())):
        return {}
    parameters = ((name, tensor) for name, tensor in model.named_parameters() if not nn.parameter.is_lazy(tensor))
    return {
        name: tensor
        for name, tensor in parameters
        if get_local_tensor(tensor) is tensor and tensor.layout == torch.strided and not tensor.is_meta
    }


def _sample_values(parameter: torch.Tensor) -> list[torch.Tensor]:
    """Returns evenly spaced elements, or none for another library's tensor subclass."""
    if isinstance(parameter, QuantizedTensor):
        tensors = list(parameter.inner_tensors)
    else:
        tensors = [parameter.detach()] if type(parameter) in (torch.Tensor, nn.Parameter) else []
    return [
        tensor[tuple(slice(None, None, max(size // _SAMPLES_PER_AXIS, 1)) for size in tensor.shape)].clone()
        for tensor in tensors
    ]
