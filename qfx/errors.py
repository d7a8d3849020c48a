"""qfx's exceptions and warnings, and helpers that format their messages."""

import warnings

_emitted_warnings: set[str] = set()


class QfxError(RuntimeError):
    """Raised for invalid arguments, unsupported models and corrupt checkpoints. The model is left unchanged."""


class InPlaceWriteError(QfxError):
    """An op tried to modify a quantized weight in place."""


class UnsupportedStepError(Exception):
    """A `generate()` call cannot replay its decode step, and takes the fallback path. The message says why."""


class QfxWarning(UserWarning):
    """Warns that a result is correct, but larger or slower than the caller may expect."""


def warn(message: str) -> None:
    warnings.warn(message, QfxWarning, stacklevel=2)


def warn_once(message: str) -> None:
    # Compiling resets the registry with which `warnings` suppresses duplicates.
    if message not in _emitted_warnings:
        _emitted_warnings.add(message)
        warn(message)


def get_first_line(message: object) -> str:
    return str(message).strip().partition("\n")[0]


def escape_control_characters(text: str, allowed: str = "") -> str:
    """Escapes unprintable characters that are not in `allowed`, so that `text` cannot control a terminal."""
    return "".join(char if char.isprintable() or char in allowed else repr(char)[1:-1] for char in text)
