"""Small helpers for pickling, heap memory and progress bars."""

import contextlib
import ctypes
import sys
from collections.abc import Callable, Iterator

type ProgressCallback = Callable[[float], object]

_malloc_trim = getattr(ctypes.CDLL(None), "malloc_trim", None) if sys.platform == "linux" else None


def pickle_by_stable_name[Definition: Callable[..., object]](definition: Definition) -> Definition:
    """Makes pickles refer to a function or class through `qfx.pickling`, which must list it."""
    definition.__module__ = "qfx.pickling"
    return definition


def release_freed_memory() -> None:
    """Trims glibc's heap, in which freed temporaries between long-lived tensors can add 50% to a model's size."""
    if _malloc_trim:
        _malloc_trim(0)


@contextlib.contextmanager
def show_progress(title: str, total: float) -> Iterator[ProgressCallback]:
    """Yields a callback that advances a progress bar. It is shown only in a terminal or notebook, if `total` > 0."""
    if not total or sys.stderr is None or not (sys.stderr.isatty() or "ipykernel" in sys.modules):
        yield lambda amount: None
        return
    from tqdm import tqdm

    bar_format = "{l_bar}{bar}| {elapsed}, {remaining} left"
    # Progress arrives in bursts, so smoothing=0 estimates the remaining time from the overall average rate.
    with tqdm(total=total, desc=title, bar_format=bar_format, leave=False, smoothing=0, miniters=0) as bar:
        yield lambda amount: bar.update(min(amount, total - bar.n))
