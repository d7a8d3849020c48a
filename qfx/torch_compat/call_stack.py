"""Call stack inspection, for libraries that handle a weight with ordinary tensor ops and offer no hook.

Each predicate identifies one call site where an op must act differently than it does in user code. They depend on the
names of functions and of their parameters, which tests/torch_compat/test_call_stack.py checks.
"""

import operator
import sys
from collections.abc import Iterator
from types import FrameType
from typing import Any

from torch import nn

_MAX_SEARCH_DEPTH = 32


def find_caller_frame(package: str, *function_names: str) -> FrameType | None:
    """Returns the innermost frame that runs one of `function_names` from a module whose name starts with `package`."""
    frame: FrameType | None = sys._getframe(1)
    for _ in range(_MAX_SEARCH_DEPTH):
        if frame is None or (
            frame.f_code.co_name in function_names and frame.f_globals.get("__name__", "").startswith(package)
        ):
            return frame
        frame = frame.f_back
    return None


def get_calling_modules() -> Iterator[nn.Module]:
    """Yields the modules whose methods are on the call stack, outermost first."""
    frames: list[FrameType] = []
    frame: FrameType | None = sys._getframe()
    while frame is not None:
        if frame.f_code.co_varnames[:1] == ("self",):
            frames.append(frame)
        frame = frame.f_back
    for frame in reversed(frames):
        if isinstance(module := frame.f_locals.get("self"), nn.Module):
            yield module


def is_in_module_conversion() -> bool:
    """Returns whether `Module._apply` is running.

    `Module.to_empty` replaces a weight by `empty_like(weight)`, which elsewhere must be a writable float tensor.
    """
    return find_caller_frame("torch.nn.modules", "_apply") is not None


def is_in_distribute_tensor() -> bool:
    """Returns whether `distribute_tensor` is running.

    DTensor allocates shards with `clone`, `empty_like` and `pad`, and has no subclass hook for that.
    """
    return find_caller_frame("torch.distributed", "distribute_tensor") is not None


def is_in_fsdp_sharding() -> bool:
    """Returns whether FSDP2 is creating or resetting a sharded parameter.

    FSDP2 creates shards with `new_zeros` and `copy_`. Its extension hooks cover only the all-gather.
    """
    return find_caller_frame("torch.distributed", "_init_sharded_param", "reset_sharded_param") is not None


def get_ddp_broadcast_arguments() -> dict[str, Any] | None:
    """Returns the `broadcast` keywords of the DDP parameter synchronization that is running, if any.

    DDP broadcasts a flattened float copy from C++, so a weight receives only the final `copy_`, without the group.
    """
    frame = find_caller_frame("torch.distributed", "_sync_params_and_buffers")
    return {"group": frame.f_locals["process_group"], "group_src": frame.f_locals["src"]} if frame else None


def is_direct_caller_finding_ties() -> bool:
    """Returns whether accelerate or PEFT called the caller of this function.

    accelerate and PEFT identify tied weights by `data_ptr()`. Other callers would read it as float memory.
    """
    return sys._getframe(2).f_globals.get("__name__", "").startswith(("accelerate.", "peft."))


def is_in_accelerate_offload() -> bool:
    """Returns whether accelerate is writing a weight to disk.

    accelerate only reads the result of `numpy()` or `view(dtype)`. Other callers may write through that alias.
    """
    return find_caller_frame("accelerate.", "offload_weight") is not None


def is_in_accelerate_load() -> bool:
    """Returns whether accelerate is loading a checkpoint.

    accelerate loads a checkpoint and onloads an offloaded weight alike, and bypasses `load_state_dict`'s hooks.
    """
    return find_caller_frame("accelerate.", "load_checkpoint_in_model") is not None


def get_parameter_replaced_by_accelerate() -> Any:
    """Returns the parameter that accelerate is replacing, if any. It passes only the new data to the old type."""
    frame = find_caller_frame("accelerate.", "set_module_tensor_to_device")
    return operator.attrgetter(frame.f_locals["tensor_name"])(frame.f_locals["module"]) if frame else None


def is_in_peft_module_copy() -> bool:
    """Returns whether PEFT is copying one of its `modules_to_save`.

    PEFT trains a `deepcopy` of each of its `modules_to_save`. Any other `deepcopy` must stay quantized.
    """
    return find_caller_frame("peft.utils.other", "update") is not None
