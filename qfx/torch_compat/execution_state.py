"""State that changes how ops run: the thread's mode stacks, the SDPA backend order, and a module's compiled call."""

import contextlib
import types
from collections.abc import Iterator
from typing import Any

import torch
from torch import nn, overrides
from torch.utils import _python_dispatch

get_sdp_priority_order = torch._C._get_sdp_priority_order
set_sdp_priority_order = torch._C._set_sdp_priority_order
# The names of the builtins through which `torch.backends` sets its flags start with one of these.
FLAG_SETTER_PREFIXES = ("_set_sdp", "_set_cudnn", "_set_cublas", "_set_mkldnn", "_set_fp32", "_set_float32")


@contextlib.contextmanager
def push_thread_dispatch_mode(mode: _python_dispatch.TorchDispatchMode) -> Iterator[None]:
    """Enters `mode` for this thread. `with mode` also sets global flags, which interleaved threads would leave set."""
    torch._C._push_on_torch_dispatch_stack(mode)
    try:
        yield
    finally:
        torch._C._pop_torch_dispatch_stack(None)


def suspend_dispatch_mode(mode: _python_dispatch.TorchDispatchMode | None) -> Any:
    """Returns a context manager that pops `mode` temporarily, if it is the innermost dispatch mode."""
    is_innermost = mode is not None and _python_dispatch._get_current_dispatch_mode() is mode
    return _python_dispatch._pop_mode_temporarily() if is_innermost else contextlib.nullcontext()


def suspend_function_mode(mode_class: type) -> Any:
    """Returns a context manager that pops the innermost function mode temporarily, if it is a `mode_class`."""
    is_innermost = isinstance(overrides._get_current_function_mode(), mode_class)
    return overrides._pop_mode_temporarily() if is_innermost else contextlib.nullcontext()


@contextlib.contextmanager
def bypass_torch_compile(model: nn.Module) -> Iterator[None]:
    """Makes the modules that torch has compiled run eagerly. `torch.compiler.set_stance` would affect every model."""
    with contextlib.ExitStack() as undo:
        for module in model.modules():
            for name, value in _get_eager_attributes(module).items():
                attributes = vars(module)
                if name in attributes:
                    undo.callback(attributes.__setitem__, name, attributes[name])
                else:
                    undo.callback(attributes.pop, name, None)
                attributes[name] = value
        yield


def _get_eager_attributes(module: nn.Module) -> dict[str, Any]:
    """Returns the attributes that undo `module.compile()`, and `torch.compile` of `module` or of its `forward`."""
    attributes: dict[str, Any] = {} if module._compiled_call_impl is None else {"_compiled_call_impl": None}
    function = getattr(module.forward, "__func__", module.forward)
    if "_orig_mod" in module._modules:
        attributes["forward"] = module.get_submodule("_orig_mod").__call__
    elif original := getattr(function, "_torchdynamo_orig_callable", None):
        is_method = isinstance(module.forward, types.MethodType)
        attributes["forward"] = types.MethodType(original, module) if is_method else original
    return attributes
