"""Why a `generate()` call does not replay its decode steps, for `explain`."""

import contextlib
from collections.abc import Iterator

REPLAYED = "replayed"

_recorders: dict[int, dict[str, None]] = {}


@contextlib.contextmanager
def record_decode_paths() -> Iterator[dict[str, None]]:
    """Collects, as an ordered set, `REPLAYED` and each reason for the fallback path."""
    paths: dict[str, None] = {}
    _recorders[id(paths)] = paths
    try:
        yield paths
    finally:
        del _recorders[id(paths)]


def report_decode_path(path: str) -> None:
    for paths in list(_recorders.values()):
        paths[path] = None


def report_fallback(reason: object) -> None:
    report_decode_path(f"not replayed, because {reason}")
