"""Lets the blocks of a transformers model share the guards on library classes and globals, for one call of the model.

Only user code could patch those between two blocks. So guards are shared only during a call of the blocks' parent, and
only if that call can run no user code. A forward hook cannot delimit the call, since a `KeyboardInterrupt` skips it.
"""

import functools
import threading
from typing import Any

import torch
from torch import nn

from ...torch_compat.copying import rebind_overrides_on_copy
from ...torch_compat.hooks import CALL_METHOD_NAME, get_forward_hook_dicts
from ...torch_compat.modules import get_submodule_dict
from ...utils import pickle_by_stable_name
from ..library_code import is_library_code


class _BlockLoop(threading.local):
    checked_replays: set[object] | None = None  # those whose library guards passed; None if guards are not shared


block_loop = _BlockLoop()


def enable_guard_sharing(parent: nn.Module) -> None:
    if _get_module_name(type(parent).forward).startswith("transformers.models."):
        vars(parent).setdefault(CALL_METHOD_NAME, functools.partial(run_block_loop, parent))
        rebind_overrides_on_copy(parent)


def disable_guard_sharing(module: nn.Module) -> None:
    if getattr(vars(module).get(CALL_METHOD_NAME), "func", None) is run_block_loop:
        del vars(module)[CALL_METHOD_NAME]


@pickle_by_stable_name
def run_block_loop(parent: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
    """Runs `parent(*args, **kwargs)`. Pickled with the model."""
    call_module = getattr(type(parent), CALL_METHOD_NAME)
    if torch.compiler.is_compiling():
        return call_module(parent, *args, **kwargs)
    try:
        block_loop.checked_replays = None if _has_user_code_outside_blocks(parent) else set()
        return call_module(parent, *args, **kwargs)
    finally:
        block_loop.checked_replays = None


def has_user_code(module: nn.Module) -> bool:
    """Returns whether the module's class, hooks or instance `forward` are user code. Ignores its submodules."""
    cls: Any = type(module)
    pre_hooks, hooks = get_forward_hook_dicts(module)
    if (pre_hooks or hooks) and not all(map(is_library_code, (*pre_hooks.values(), *hooks.values()))):
        return True
    if (override := vars(module).get("forward")) is not None and getattr(override, "replaced_method", True):
        return True  # not one of qfx's overrides, or one that calls the user's
    return not _is_library_class(cls, cls.__call__, cls.forward)


def _has_user_code_outside_blocks(module: nn.Module) -> bool:
    if has_user_code(module):
        return True
    if hasattr(vars(module).get("forward"), "compiler"):
        return False  # a block ends the sharing itself, unless it replays a graph of library code
    children = get_submodule_dict(module).values()
    return any(child is not None and _has_user_code_outside_blocks(child) for child in children)


@functools.lru_cache(256)
def _is_library_class(cls: type, *methods: Any) -> bool:
    return _get_module_name(cls).partition(".")[0] in ("torch", "transformers") and all(map(is_library_code, methods))


def _get_module_name(definition: Any) -> str:
    return str(getattr(definition, "__module__", ""))
