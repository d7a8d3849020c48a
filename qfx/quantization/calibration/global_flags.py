"""Keeps the process-wide flags that one calibration batch sets, as with `sdpa_kernel`, from applying to the others.

Comparing the flags before and after a batch would also undo what another thread has set. A profile function is local
to its thread, so it shows which changes are the batch's own.
"""

import contextlib
import functools
import sys
from collections.abc import Callable, Iterator
from typing import Any

import torch

from ...torch_compat.execution_state import FLAG_SETTER_PREFIXES, get_sdp_priority_order, set_sdp_priority_order

# The getter and setter of each flag that `sdpa_kernel` or a backend's `flags()` sets temporarily.
_FLAGS: list[tuple[Callable[[], Any], Callable[[Any], Any]]] = [
    (get_sdp_priority_order, set_sdp_priority_order),
    *(
        (getattr(torch.backends.cuda, f"{kernel}_sdp_enabled"), getattr(torch.backends.cuda, f"enable_{kernel}_sdp"))
        for kernel in ("flash", "mem_efficient", "math", "cudnn")
    ),
    *(
        (functools.partial(getattr, backend, name), functools.partial(setattr, backend, name))
        for backend, names in (
            (torch.backends.cudnn, ("enabled", "benchmark", "deterministic", "fp32_precision")),
            (torch.backends.cuda.matmul, ("fp32_precision",)),
            (torch.backends.mkldnn, ("enabled",)),
        )
        for name in names
    ),
]


class FlagRecorder:
    """Records the flags that the current thread changes inside a `with` block, and restores them on exit."""

    def __init__(self) -> None:
        self._original_values: dict[int, Any] = {}  # by index in `_FLAGS`
        self._values_before_call: list[Any] = []

    def __enter__(self) -> "FlagRecorder":
        self._outer_profile = sys.getprofile()
        sys.setprofile(self._record_event)
        return self

    def __exit__(self, *_: Any) -> None:
        sys.setprofile(self._outer_profile)
        _swap_flags(self._original_values)

    @contextlib.contextmanager
    def revert_temporarily(self) -> Iterator[None]:
        sys.setprofile(self._outer_profile)
        own_values, self._original_values = _swap_flags(self._original_values), {}
        try:
            yield
        finally:
            self._original_values = _swap_flags(own_values)
            sys.setprofile(self._record_event)

    def _record_event(self, frame: Any, event: str, function: Any) -> None:
        if event not in ("c_call", "c_return") or not function.__name__.startswith(FLAG_SETTER_PREFIXES):
            return
        values = [get_flag() for get_flag, _ in _FLAGS]
        if event == "c_call":
            self._values_before_call = values
            return
        for index, (before, after) in enumerate(zip(self._values_before_call, values, strict=True)):
            if before != after and self._original_values.setdefault(index, before) == after:
                del self._original_values[index]


def _swap_flags(values: dict[int, Any]) -> dict[int, Any]:
    """Sets the flags in `values`, and returns the previous values of those that changed."""
    previous_values = {index: _FLAGS[index][0]() for index in values}
    for index, value in values.items():
        _FLAGS[index][1](value)
    return {index: value for index, value in previous_values.items() if value != values[index]}
