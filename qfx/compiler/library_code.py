"""Distinguishes library code, whose effects qfx knows, from user code, which no shortcut may skip."""

import functools
import sys
import types
from typing import Any

from ..torch_compat.dynamo import is_torch_compiled

# Code from these packages keeps its state in module attributes, and patches no class or global during a forward pass.
_LIBRARY_PACKAGES = frozenset(
    {"torch", "transformers", "peft", "qfx", "accelerate", "huggingface_hub", "kernels", "typing_extensions"}
    | sys.stdlib_module_names - {"unittest"}
)


def is_library_code(function: Any) -> bool:
    """Returns whether a function, or the class of another object, comes from `_LIBRARY_PACKAGES`."""
    if isinstance(function, type):
        return True  # its methods are checked if the model has an instance of it
    if isinstance(function, functools.partial):
        return is_library_code(function.func)
    if isinstance(function, types.MethodType | staticmethod):
        return is_library_code(function.__func__)
    if isinstance(function, property):
        return is_library_code(function.fget)
    # `functools.wraps` copies `__module__`, but not the globals.
    is_function = isinstance(function, types.FunctionType)
    module_name = function.__globals__.get("__name__", "") if is_function else type(function).__module__
    if module_name.partition(".")[0] not in _LIBRARY_PACKAGES:
        return False
    if is_torch_compiled(function):
        return False  # a `CpuGraph` would not record its kernels
    wrapped = getattr(function, "__dict__", {}).get("__wrapped__")
    return wrapped is None or is_library_code(wrapped)
