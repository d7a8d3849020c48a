"""Progress, warnings and errors. They go to standard error, so that standard output holds only the result."""

import contextlib
import logging
import sys
import threading
import warnings
from collections.abc import Iterator
from typing import Any

_REFRESH_SECONDS = 0.5
# These log about imports, a missing GPU toolkit, and `generate()` settings that the command overrides.
_NOISY_LOGGERS = ("torch.utils", "torchao", "transformers.generation")


def get_qfx_exception(name: str) -> Any:
    """Returns the class `name` of `qfx.errors` without importing qfx, or `()`, which matches no type, before that."""
    return getattr(sys.modules.get("qfx.errors"), name, ())


def _escape(text: str) -> str:
    """Escapes control characters as `qfx.errors.escape_control_characters` does. Importing that would import torch."""
    return "".join(character if character.isprintable() else repr(character)[1:-1] for character in text)


def print_message(level: str, message: object) -> None:
    """Prints `message` on one line, above any progress bar."""
    from tqdm import tqdm

    tqdm.write(f"qfx: {level}: {_escape(' '.join(str(message).split()))}", file=sys.stderr)


@contextlib.contextmanager
def show_timer(title: str) -> Iterator[None]:
    """Shows `title` and the elapsed time, if standard error is a terminal. Nested progress bars appear below it."""
    if not sys.stderr.isatty():
        yield
        return
    from tqdm import tqdm

    finished = threading.Event()
    with tqdm(desc=_escape(title), bar_format="{desc} ... {elapsed}", leave=False) as timer:

        def refresh_timer() -> None:
            while not finished.wait(_REFRESH_SECONDS):
                timer.refresh()

        thread = threading.Thread(target=refresh_timer, daemon=True)
        thread.start()
        try:
            yield
        finally:
            finished.set()
            thread.join()


def show_step(title: str) -> contextlib.AbstractContextManager[None]:
    """Shows a timer on a terminal, and otherwise logs one line."""
    if not sys.stderr.isatty():
        print(f"{_escape(title)} ...", file=sys.stderr, flush=True)
    return show_timer(title)


@contextlib.contextmanager
def silence_libraries() -> Iterator[None]:
    """Hides other libraries' warnings, which are about calls that the command's user cannot change."""

    def show_warning(message: Warning | str, category: type[Warning], *args: Any, **kwargs: Any) -> None:
        if issubclass(category, get_qfx_exception("QfxWarning")):
            print_message("warning", message)

    with warnings.catch_warnings(), contextlib.ExitStack() as stack:
        warnings.showwarning = show_warning
        for logger in map(logging.getLogger, _NOISY_LOGGERS):
            stack.callback(logger.setLevel, logger.level)
            logger.setLevel(logging.ERROR)
        yield


@contextlib.contextmanager
def use_transient_progress_bars() -> Iterator[None]:
    """Shows transformers' progress bars only on a terminal, and clears them when they finish."""
    from transformers.utils.logging import set_tqdm_hook

    def create_bar(factory: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        return factory(*args, **kwargs | {"leave": False, "disable": not sys.stderr.isatty()})

    previous_hook = set_tqdm_hook(create_bar)
    try:
        yield
    finally:
        set_tqdm_hook(previous_hook)
