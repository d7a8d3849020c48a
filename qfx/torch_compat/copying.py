"""Makes the method overrides that qfx sets on a module instance act on a shallow copy of that module.

A shallow copy shares the values of the original's `__dict__`, so its overrides would stay bound to the original.
`copy.copy` looks up `__copy__` on the class, but `__reduce_ex__` and `__setstate__` on the instance, so two more
instance attributes can rebind them without changing any class.

An override is a `functools.partial` of a qfx function and the module, or an object with a `module` attribute and a
`rebind_override(module)` method that returns the override for another module.
"""

import functools
from collections.abc import Callable
from typing import Any

from torch import nn

from ..utils import pickle_by_stable_name


def rebind_overrides_on_copy(module: nn.Module) -> None:
    """Installs the copy hooks, unless the class defines its own `__copy__`. Idempotent."""
    if not hasattr(type(module), "__copy__"):
        for name, function in _COPY_HOOKS.items():
            vars(module).setdefault(name, functools.partial(function, module))


def remove_copy_hooks_if_unused(module: nn.Module) -> None:
    names = {name for name, value in vars(module).items() if _is_override(value, module)}
    if names <= _COPY_HOOKS.keys():
        for name in names:
            del vars(module)[name]


def copy_without_rebinding[Module: nn.Module](module: Module) -> Module:
    """Returns a shallow copy whose overrides still act on `module`."""
    module_copy = object.__new__(type(module))
    vars(module_copy).update(module.__getstate__())
    return module_copy


@pickle_by_stable_name
def reduce_module(module: nn.Module, protocol: int) -> Any:
    reduced: Any = type(module).__reduce_ex__(module, protocol)
    if isinstance(reduced, str) or len(reduced) < 3 or reduced[2] is None:  # no state is transferred
        return reduced
    return create_empty_module, reduced[:2], *reduced[2:]


@pickle_by_stable_name
def create_empty_module(constructor: Callable[..., nn.Module], arguments: tuple[Any, ...]) -> nn.Module:
    module = constructor(*arguments)
    vars(module)["__setstate__"] = functools.partial(_set_state, module)
    return module


@pickle_by_stable_name
def replicate_module(module: nn.Module) -> nn.Module:
    """Creates a replica for `nn.DataParallel`, which copies `__dict__` without `copy.copy`."""
    replica = type(module)._replicate_for_data_parallel(module)
    _rebind_overrides(replica, module)
    return replica


_COPY_HOOKS: dict[str, Callable[..., Any]] = {
    "__reduce_ex__": reduce_module,
    "_replicate_for_data_parallel": replicate_module,
}


def _set_state(module: nn.Module, state: Any) -> None:
    del vars(module)["__setstate__"]
    module.__setstate__(state)
    # After `deepcopy` or unpickling, the hook and the overrides already refer to `module`.
    for original in getattr(vars(module).get("__reduce_ex__"), "args", ()):
        if original is not module:
            _rebind_overrides(module, original)


def _rebind_overrides(module: nn.Module, original: nn.Module) -> None:
    for name, value in list(vars(module).items()):
        if _is_override(value, original):
            is_partial = isinstance(value, functools.partial)
            vars(module)[name] = functools.partial(value.func, module) if is_partial else value.rebind_override(module)


def _is_override(value: Any, module: nn.Module) -> bool:
    if isinstance(value, functools.partial):
        is_qfx_function = str(getattr(value.func, "__module__", "")).startswith("qfx.")
        return is_qfx_function and len(value.args) == 1 and value.args[0] is module
    return hasattr(type(value), "rebind_override") and value.module is module
