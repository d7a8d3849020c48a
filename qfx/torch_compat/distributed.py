"""Private state of `torch.distributed`: a DTensor's shard, FSDP's module flag and the default store."""

import sys
from typing import Any

import torch


def get_local_tensor(tensor: torch.Tensor) -> torch.Tensor:
    """Returns this rank's shard of a DTensor, or `tensor` itself. Unlike `to_local`, it creates no autograd view."""
    module = sys.modules.get("torch.distributed.tensor")
    return tensor._local_tensor if module and isinstance(tensor, module.DTensor) else tensor


def is_managed_by_fsdp(module: torch.nn.Module) -> bool:
    return hasattr(module, "_is_fsdp_managed_module")


def get_default_store() -> Any:
    return torch.distributed.distributed_c10d._get_default_store()
