"""Private torch names that the Triton kernels need. Inductor's runtime imports Triton, so it is imported on use."""

from collections.abc import Mapping
from typing import Any

import torch


def delay_cuda_stream(cycle_count: int) -> None:
    """Enqueues a kernel that spins for `cycle_count` GPU clock cycles."""
    torch.cuda._sleep(cycle_count)


def get_inductor_maximum() -> Any:
    """Returns the NaN-propagating combine function of Inductor's max reductions."""
    from torch._inductor.runtime import triton_helpers

    return triton_helpers.maximum


def patch_interpreter_block_sizes(block_sizes: Mapping[tuple[str, ...], int]) -> None:
    """Makes Inductor launch interpreted kernels with the XBLOCK that `block_sizes` has for their axis names."""
    from torch._inductor.runtime.triton_heuristics import CachingAutotuner

    compute_grid = CachingAutotuner._interpret_args_grid

    def compute_patched_grid(kernel: Any, arguments: Any, config: Any) -> Any:
        if "XBLOCK" in config.kwargs and (block_size := block_sizes.get(tuple(kernel.size_hints or ()))):
            config.kwargs["XBLOCK"] = block_size
        return compute_grid(kernel, arguments, config)

    CachingAutotuner._interpret_args_grid = compute_patched_grid  # type: ignore[method-assign, assignment]
