"""Operations that a captured decode step needs, and that have no public name."""

from typing import Any

import torch

zero_tensors = torch._foreach_zero_  # one launch for the whole list


def release_graph_pool(device: torch.device, pool: Any) -> None:
    """Ends allocation from a failed capture's `pool`, and releases it. Raises if `capture_end` already did so."""
    torch._C._cuda_endAllocateToPool(device.index, pool)
    torch._C._cuda_releasePool(device.index, pool)
