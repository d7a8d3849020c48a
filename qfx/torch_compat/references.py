"""Reference counts, which show whether any other code can reach a tensor's memory."""

import sys
import types
from typing import Any

import torch

_get_storage_address = torch._C._storage_address  # type: ignore[attr-defined]
_get_storage_use_count = torch._C._storage_Use_Count


def is_sole_owner(owner: Any, attribute: str) -> bool:
    """Returns whether `owner.<attribute>` is the only reference to a tensor, and no other tensor uses its storage.

    The caller must not hold the tensor in a variable. External memory, such as a NumPy array's, is not detected.
    """
    return _count_references(owner, attribute) == _SOLE_OWNER_COUNTS


def _count_references(owner: Any, attribute: str) -> tuple[int, int, int]:
    tensor = getattr(owner, attribute)
    return sys.getrefcount(tensor), tensor._use_count(), _get_storage_use_count(_get_storage_address(tensor))


# Measured, since the interpreter's own references differ between Python versions.
_SOLE_OWNER_COUNTS = _count_references(types.SimpleNamespace(tensor=torch.empty(1, device="cpu")), "tensor")
