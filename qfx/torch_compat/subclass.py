"""The private names that a wrapper tensor subclass and its custom ops need."""

import sys
from collections.abc import Callable
from types import FunctionType
from typing import Any

import torch
from torch._prims_common import suggest_memory_format as suggest_memory_format

make_wrapper_subclass = torch.Tensor._make_wrapper_subclass
set_wrapper_data = torch._C.TensorBase.data.__set__  # type: ignore[attr-defined]
disabled_torch_function: Any = torch._C._disabled_torch_function_impl
disable_subclass_dispatch = torch._C._DisableTorchDispatch
preserve_version_counters = torch.autograd._unsafe_preserve_version_counter
disable_dynamo = torch._disable_dynamo  # unlike torch.compiler.disable, imports Dynamo only on the first call
_aten_library = torch.library.Library("aten", "IMPL")

PARAMETER_FLAG = "_is_param"  # the attribute that `nn.Parameter` sets on an instance of a tensor subclass


def swap_tensor_contents(first: torch.Tensor, second: torch.Tensor) -> None:
    """Swaps the type, attributes and data of two tensors. Both Python objects keep their identity.

    `torch.utils.swap_tensors` does the same, but raises if Dynamo, a view or an autograd graph refers to a tensor.
    Here weak references follow the Python object, and C++ references follow the data.
    """
    torch._C._swap_tensor_impl(first, second)  # type: ignore[attr-defined]
    first.__class__, second.__class__ = second.__class__, first.__class__
    first.__dict__, second.__dict__ = second.__dict__, first.__dict__


def register_data_assignment_check(check: Callable[[torch.Tensor, torch.Tensor], bool]) -> None:
    """Makes `target.data = source` call `check(target, source)` first, and raise if that returns False.

    The setter has no hook for a subclass `source`, but it dispatches this op. Only subclasses and modes reach the key.
    """
    op = torch.ops.aten._has_compatible_shallow_copy_type.default

    def is_compatible(target: torch.Tensor, source: torch.Tensor) -> bool:
        with torch._C.DisableTorchFunction():
            return check(target, source) and op.decompose(target, source)

    _aten_library.impl("_has_compatible_shallow_copy_type", is_compatible, "PythonTLSSnapshot")


def get_state_dict_hooks(module: torch.nn.Module) -> dict[int, Any]:
    return module._state_dict_hooks


def get_version_counter(tensor: torch.Tensor) -> int:
    return tensor._version


def get_storage_id(tensor: torch.Tensor) -> int:
    """Returns the address of the tensor's `StorageImpl`, which is unique for meta and empty tensors too."""
    return tensor.untyped_storage()._cdata


def is_exporting() -> bool:
    """Returns whether `torch.export` or AOTInductor is tracing. Neither runs qfx's passes."""
    virtualized = sys.modules.get("torch._inductor.virtualized")
    return torch.compiler.is_exporting() or (virtualized is not None and virtualized.V.aot_compilation is True)


def is_inductor_imported() -> bool:
    return "torch._inductor.compile_fx" in sys.modules


def skip_dynamo_frames[T: type](cls: T) -> T:
    """Stops Dynamo from compiling each method of `cls` as a separate graph when it has skipped the calling frame."""
    eval_frame: Any = torch._C._dynamo.eval_frame
    skip = eval_frame._FrameExecStrategy(eval_frame._FrameAction.SKIP, eval_frame._FrameAction.SKIP)
    for member in vars(cls).values():
        for function in (member, *(getattr(member, name, None) for name in ("__func__", "fget", "fset"))):
            if isinstance(function, FunctionType):
                eval_frame.set_code_exec_strategy(function.__code__, skip)
    return cls
