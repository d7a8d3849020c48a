"""Lets a template report its regime, the range of M or the tile configuration that it chose, to `explain`."""

import contextlib
import contextvars
from collections.abc import Iterator
from typing import Any

_regimes: contextvars.ContextVar[dict[str, str]] = contextvars.ContextVar("regimes")


def record_regime(output_buffer: Any, regime: str) -> None:
    _regimes.get({})[output_buffer.get_name()] = regime


@contextlib.contextmanager
def collect_regimes() -> Iterator[dict[str, str]]:
    """Collects the regime of each template that is lowered, by the name of its output buffer."""
    token = _regimes.set({})
    try:
        yield _regimes.get()
    finally:
        _regimes.reset(token)
