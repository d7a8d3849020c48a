"""Compiles and loads generated source, through Inductor's code caches."""

import contextlib
import functools
import pathlib
import sys
import sysconfig
from collections.abc import Callable, Iterator
from typing import Any

from ..errors import warn_once
from ..torch_compat import code_cache
from ..torch_compat.code_cache import build_lock as build_lock
from ..torch_compat.code_cache import import_codecache, use_binary_cache

failures: list[str] = []  # why each build failed in this process, unless a tool is missing
_unavailable_sources: set[str] = set()  # a failed build takes seconds, so it is not repeated on each call


class KernelUnavailableError(Exception):
    """A kernel or graph is not in the cache, and cannot be built, cached or loaded. The caller runs the reference."""

    def warn(self) -> None:
        """Warns once per process: later failures usually have the same cause as the first."""
        if failures:
            warn_once(f"qfx runs some ops more slowly, since it cannot build or cache their kernels: {failures[0]}")
        else:
            reason = find_missing_tool()
            warn_once(f"qfx runs some ops more slowly: their kernels are not in the compile cache, and {reason}")


@functools.cache
def find_missing_tool() -> str | None:
    """Returns a message that names the missing part of the C++ toolchain, or None if it is complete."""
    if sys.platform == "win32":
        return "the C++ kernels need GCC or Clang, on Linux or macOS"
    try:
        if not code_cache.has_cpp_compiler():
            return "no C++ compiler was found (install g++, or set CXX)"
    except OSError as error:
        return f"the C++ compiler (CXX) or the compile cache (TORCHINDUCTOR_CACHE_DIR) is unusable: {error}"
    if sys.platform == "linux" and not pathlib.Path(sysconfig.get_path("include"), "Python.h").exists():
        return "Python.h was not found (install Python's development headers)"
    return None


def get_cpp_unsupported_reason() -> str | None:
    """Returns why C++ kernels can be neither built nor loaded from the binary cache, or None."""
    reason = find_missing_tool()
    with contextlib.suppress(OSError):
        if reason and code_cache.has_cached_binaries():
            return None
    return reason


@contextlib.contextmanager
def use_cpp_toolchain() -> Iterator[None]:
    """Enables the binary cache. Raises `KernelUnavailableError` if the compiler, the cache or the loader fails."""
    try:
        with use_binary_cache():
            yield
    except Exception as error:
        for cause in code_cache.get_causes(error):
            if isinstance(cause, KernelUnavailableError):  # from a graph that loads a GEMM library
                raise KernelUnavailableError from error
            if reason := code_cache.describe_build_error(cause):
                if not find_missing_tool():
                    failures.append(reason)
                raise KernelUnavailableError(reason) from error
        raise


def load_cpp_kernel(argument_types: list[str], source: str) -> Callable[..., None]:
    """Returns a Python binding of the `extern "C" void kernel(...)` that `source` defines."""
    return _load_cpp(source, lambda cache: cache.CppPythonBindingsCodeCache.load_pybinding(argument_types, source))


def load_shared_library(source: str) -> Any:
    """Returns `source` as a `ctypes.CDLL`, which is never unloaded."""
    return _load_cpp(source, lambda cache: cache.CppCodeCache.load(source))


def _load_cpp(source: str, load: Callable[[Any], Any]) -> Any:
    if source in _unavailable_sources:
        raise KernelUnavailableError
    try:
        with use_cpp_toolchain():
            return load(import_codecache())
    except KernelUnavailableError:
        _unavailable_sources.add(source)
        raise


def load_python_module(source: str) -> Any:
    """Returns `source` as a module that is backed by a file, since Triton reads a kernel's source from disk."""
    with use_binary_cache():
        return import_codecache().PyCodeCache.load(source)
