"""The hooks and modes through which user code runs around a module's call."""

from types import BuiltinFunctionType
from typing import Any

import torch
from torch import nn
from torch.nn.modules.module import (
    _global_backward_hooks,
    _global_backward_pre_hooks,
    _global_forward_hooks,
    _global_forward_pre_hooks,
)
from torch.overrides import _get_current_function_mode_stack
from torch.utils._device import DeviceContext

GLOBAL_FORWARD_HOOK_DICTS = (_global_forward_pre_hooks, _global_forward_hooks)
GLOBAL_HOOK_DICTS = (*GLOBAL_FORWARD_HOOK_DICTS, _global_backward_pre_hooks, _global_backward_hooks)
# The method that `module(...)` looks up on the instance, and that runs the module's hooks and its `forward`.
CALL_METHOD_NAME = "_call_impl"
# The attributes of every `nn.Module` that hold its hooks and related bookkeeping, as opposed to its state.
HOOK_ATTRIBUTES = frozenset(vars(nn.Module())) - {"training", "_parameters", "_buffers", "_modules"}
_OPERATOR_NAMES = {torch: dir(torch._C._VariableFunctions), torch.Tensor: dir(torch._C.TensorBase)}


def get_python_operators(owner: Any) -> dict[str, Any]:
    """Returns the operators of `torch` or `torch.Tensor` that are not builtins, which includes each patched one."""
    namespace = vars(owner)
    operators = ((name, namespace[name]) for name in _OPERATOR_NAMES[owner] if name in namespace)
    return {name: item for name, item in operators if type(item) is not BuiltinFunctionType and callable(item)}


def get_forward_hook_dicts(module: nn.Module) -> tuple[dict[int, Any], dict[int, Any]]:
    """Returns the module's forward pre-hooks and forward hooks."""
    return module._forward_pre_hooks, module._forward_hooks


def has_compiled_call(module: nn.Module) -> bool:
    """Returns whether `module.compile()` was called."""
    return module._compiled_call_impl is not None


def has_function_mode() -> bool:
    """Returns whether a `TorchFunctionMode` is active, other than the one that sets the default device."""
    return any(type(mode) is not DeviceContext for mode in _get_current_function_mode_stack())


def has_saved_tensors_hooks() -> bool:
    """Returns whether saved-tensor hooks are active, as they are inside `torch.utils.checkpoint`."""
    return torch._C._autograd._top_saved_tensors_default_hooks(True) is not None
