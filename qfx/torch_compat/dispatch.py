"""The dispatcher: operators, modes and fake tensors."""

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch._guards import detect_fake_mode as detect_fake_mode
from torch._higher_order_ops.auto_functionalize import auto_functionalized as auto_functionalized
from torch._ops import HigherOrderOperator as HigherOrderOperator
from torch._ops import OpOverload as OpOverload
from torch._subclasses import FakeTensor as FakeTensor
from torch._subclasses import FakeTensorMode as FakeTensorMode
from torch._subclasses.fake_tensor import is_fake as is_fake
from torch._subclasses.fake_tensor import maybe_get_fake_mode as maybe_get_fake_mode
from torch.autograd import forward_ad
from torch.utils._python_dispatch import TorchDispatchMode as TorchDispatchMode
from torch.utils._python_dispatch import _disable_current_modes

from .pytree import tree_leaves

disable_autocast = torch._C._DisableAutocast
disable_dispatch_modes = _disable_current_modes
disable_subclass_functions = torch._C.DisableTorchFunctionSubclass
count_dispatch_modes = torch._C._len_torch_dispatch_stack
is_any_autocast_enabled = torch._C._is_any_autocast_enabled


def get_schema(op: OpOverload) -> Any:
    return op._schema


@functools.cache
def is_composite(op: Any) -> bool:
    return torch._C._dispatch_has_kernel_for_dispatch_key(op.name(), "CompositeImplicitAutograd")


def get_mutated_arguments(op: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> list[Any]:
    """Returns the arguments that the schema of `op` declares as written, with lists flattened."""
    arguments = enumerate(op._schema.arguments)
    mutated = [(index, entry.name) for index, entry in arguments if entry.alias_info and entry.alias_info.is_write]
    return tree_leaves([args[index] if index < len(args) else kwargs.get(name) for index, name in mutated])


def are_ops_intercepted() -> bool:
    """Returns whether a dispatch mode, functorch, `jit.trace` or forward AD would miss a direct kernel call."""
    return bool(
        count_dispatch_modes()
        or torch._C._are_functorch_transforms_active()
        or torch._C._get_tracing_state()
        or forward_ad._current_level >= 0
    )
