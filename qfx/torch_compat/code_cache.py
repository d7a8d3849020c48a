"""Inductor's code caches, and the patches that replace its cache of C++ binaries by qfx's *binary cache*.

Inductor keys a binary by the compiler's version and command line. Computing that key takes seconds in each process, and
is impossible without a compiler. It also trusts any file that exists, and loading a truncated library raises SIGBUS.
The binary cache is keyed by source and platform, has a checksum in each file name, and is included in
`torch.compiler.save_cache_artifacts()`.

Inductor is imported inside functions, so that `import qfx` does not load it.
"""

import contextlib
import contextvars
import functools
import hashlib
import os
import pathlib
import re
import subprocess
import sysconfig
import tempfile
import threading
from collections.abc import Callable, Iterator
from typing import Any, ClassVar
from unittest import mock

import torch
from torch.compiler._cache import CacheArtifact, CacheArtifactFactory, CacheArtifactManager

build_lock = threading.RLock()  # Inductor's code caches are not thread-safe
_BINARY_KEY_PATTERN = re.compile(r"[0-9a-f]+/[0-9a-f]+-[0-9a-f]+\.so")  # platform/source-checksum.so
_build_directory = contextvars.ContextVar("build_directory", default="")


def import_codecache() -> Any:
    """Returns the module that defines `CppCodeCache`, `CppPythonBindingsCodeCache` and `PyCodeCache`."""
    from torch._inductor import codecache

    return codecache


def _check_cache_root() -> None:
    """Raises the `OSError` that importing Dynamo would raise. After that failure, Dynamo cannot be imported again."""
    os.makedirs(os.path.abspath(os.environ.get("TORCHINDUCTOR_CACHE_DIR") or tempfile.gettempdir()), exist_ok=True)


def has_cpp_compiler() -> bool:
    """Raises `OSError` if the compiler is not executable, or if Inductor cannot create its cache directory."""
    _check_cache_root()
    from torch._inductor import cpp_builder, exc

    try:
        cpp_builder.get_cpp_compiler()
    except exc.InvalidCxxCompiler:
        return False
    return True


def get_causes(error: BaseException | None) -> Iterator[BaseException]:
    """Yields `error` and each exception that it wraps, outermost first."""
    from torch._inductor import exc

    while error is not None:
        yield error
        is_wrapper = isinstance(error, exc.LoweringException)  # raised `from None`
        error = error.__context__ if is_wrapper else getattr(error, "inner_exception", error.__cause__)


def describe_build_error(error: BaseException) -> str | None:
    """Returns one line if `error` is a failure of the compiler, the file system or the dynamic loader, or else None."""
    from torch._inductor import exc

    if isinstance(error, exc.CppCompileError):
        lines = error.output.strip().splitlines() or ["no output"]
        return f"{error.cmd[0]} failed: {next((line for line in lines if 'error' in line), lines[0])}"
    if isinstance(error, OSError | subprocess.SubprocessError | exc.InvalidCxxCompiler):
        return str(error).strip().partition("\n")[0] or type(error).__name__
    return None


def get_cache_directory() -> pathlib.Path:
    """Returns qfx's directory inside Inductor's cache."""
    from torch._inductor.runtime.runtime_utils import cache_dir

    return pathlib.Path(cache_dir(), "qfx")


def write_cache_file(path: pathlib.Path, content: str | bytes) -> None:
    with contextlib.suppress(OSError):  # a read-only cache must not stop the model
        import_codecache().write_atomic(str(path), content, make_dirs=True)


@CacheArtifactFactory.register
class _BinaryArtifact(CacheArtifact):
    """A shared library. Its `key` is its path relative to the binary cache's directory."""

    @staticmethod
    def type() -> str:
        return "qfx_binary"

    def populate_cache(self) -> None:
        if _BINARY_KEY_PATTERN.fullmatch(self.key):
            write_cache_file(_get_binary_path(self.key), self.content)


def has_cached_binaries() -> bool:
    _check_cache_root()
    return any(_get_binary_path(_get_platform_digest()).glob("*-*.so"))


@contextlib.contextmanager
def use_binary_cache() -> Iterator[None]:
    """Makes Inductor use the binary cache, and rewrite any corrupt source file in its own cache. Reentrant."""
    from torch._inductor.output_code import CompiledFxGraph

    codecache = import_codecache()
    with build_lock, contextlib.ExitStack() as stack:
        load_async = vars(codecache.CppCodeCache)["load_async"].__func__
        if not isinstance(load_async, functools.partial):
            get_default_directory = codecache.cache_dir
            patches: list[tuple[Any, str, Any]] = [
                (codecache.CppCodeCache, "load_async", classmethod(functools.partial(_load_async, load_async))),
                (codecache, "cache_dir", lambda: _build_directory.get() or get_default_directory()),
                (codecache, "write", functools.partial(_write_source, codecache.write)),
                (CompiledFxGraph, "write_to_disk", _create_wrapper_writer(CompiledFxGraph.write_to_disk)),
            ]
            for patch in patches:
                stack.enter_context(mock.patch.object(*patch))
        yield


def _write_source(original: Any, content: str | bytes, *args: Any, **kwargs: Any) -> tuple[str, str]:
    key, path = original(content, *args, **kwargs)
    _repair_source(path, content)
    return key, path


def _create_wrapper_writer(original: Any) -> Callable[[Any], str]:
    def write_to_disk(graph: Any) -> str:
        _repair_source(path := original(graph), graph.source_code)
        return path

    return write_to_disk


def _repair_source(path: str, content: str | bytes) -> None:
    """Rewrites `path` unless it holds `content`. Inductor's keys ignore leading and trailing whitespace."""
    expected = content.encode() if isinstance(content, str) else content
    if pathlib.Path(path).read_bytes().replace(b"\r\n", b"\n").strip() != expected.replace(b"\r\n", b"\n").strip():
        import_codecache().write_atomic(path, expected)


def _load_async(original: Any, code_cache: Any, *args: Any, submit_fn: Any = None, **kwargs: Any) -> Callable[[], Any]:
    from torch._inductor import config, exc

    options = config.get_config_copy().items()
    cpp_options = [(name, value) for name, value in options if name.startswith("cpp.") and name != "cpp.cxx"]
    digest = _compute_digest(code_cache.__name__, args, sorted(kwargs.items()), cpp_options)
    if (library := _load_cached_binary(code_cache, digest)) is not None:
        return lambda: library
    start_build = functools.partial(_start_build, original, code_cache, digest, args, kwargs)
    # Inductor keeps its precompiled header outside the cache directory, so it may be unwritable or corrupt on its own.
    try:
        wait_for_library = start_build(submit_fn)
    except OSError:
        wait_for_library = start_build(submit_fn, uses_precompiled_header=False)

    @functools.cache
    def wait_or_retry() -> Any:
        try:
            return wait_for_library()
        except exc.CppCompileError as error:
            if "-include" not in error.cmd:
                raise
            header_path = error.cmd[error.cmd.index("-include") + 1]
        library = start_build(None, uses_precompiled_header=False)()
        for suffix in (".gch", ".pch"):  # the next build precompiles the header again
            with contextlib.suppress(OSError):
                os.unlink(header_path + suffix)
        return library

    return wait_or_retry


def _load_cached_binary(code_cache: Any, digest: str) -> Any:
    """Returns an extension module or a `ctypes.CDLL`, or None if no entry is valid. Deletes corrupt entries."""
    for path in _get_binary_path(_get_platform_digest()).glob(f"{digest}-*.so"):
        with contextlib.suppress(OSError):  # a valid entry may need a library that this machine lacks
            content = path.read_bytes()
            if path == _get_binary_path(_get_binary_key(digest, content)):
                return _load_binary(code_cache, digest, content)
            path.unlink()
    return None


def _start_build(
    load_async: Any,
    code_cache: Any,
    digest: str,
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
    submit_fn: Any,
    uses_precompiled_header: bool = True,
) -> Callable[[], Any]:
    """Returns a function that waits for the build, moves the binary into the binary cache, and loads it.

    Inductor builds in an empty temporary directory, so it cannot reuse the output of an interrupted build.
    """
    from torch._inductor import cpu_vec_isa

    cpu_vec_isa.pick_vec_isa()  # its slow probes belong in the shared cache, and are memoized
    (platform_directory := _get_binary_path(_get_platform_digest())).mkdir(parents=True, exist_ok=True)
    directory = tempfile.TemporaryDirectory(prefix="build-", dir=platform_directory, ignore_cleanup_errors=True)

    class SingleBuild(code_cache):
        cache: ClassVar[dict[str, Any]] = {}

        @staticmethod
        def _get_uncompiled_header(device: str) -> str | None:
            return code_cache._get_uncompiled_header(device) if uses_precompiled_header else None

        @staticmethod
        def _load_library(path: str, key: str) -> Any:
            content = pathlib.Path(path).read_bytes()
            os.replace(path, _get_binary_path(_get_binary_key(digest, content)))
            return _load_binary(code_cache, digest, content)

    with contextlib.ExitStack() as cleanup:
        cleanup.enter_context(directory)
        token = _build_directory.set(directory.name)
        try:
            wait_for_library = load_async(SingleBuild, *args, submit_fn=submit_fn, **kwargs)
        finally:
            _build_directory.reset(token)
        cleanup.pop_all()

    def wait_and_clean_up() -> Any:
        with directory:
            return wait_for_library()

    return wait_and_clean_up


def _load_binary(code_cache: Any, digest: str, content: bytes) -> Any:
    key = _get_binary_key(digest, content)
    try:
        library = code_cache._load_library(str(_get_binary_path(key)), f"qfx_{digest}")
    except ImportError as error:  # an extension module's form of a `dlopen` failure
        raise OSError(str(error)) from error
    CacheArtifactManager.record_artifact(_BinaryArtifact.type(), key, content)
    return library


def _get_binary_key(digest: str, content: bytes) -> str:
    return f"{_get_platform_digest()}/{digest}-{hashlib.sha256(content).hexdigest()[:16]}.so"


def _get_binary_path(key: str) -> pathlib.Path:
    return get_cache_directory() / "binaries" / key


@functools.cache
def _get_platform_digest() -> str:
    """Returns a hash of the torch and Python ABIs and of every CPU feature, since a binary may use any of them."""
    features = sorted(name for name, value in torch.cpu.get_capabilities().items() if value is True)
    versions = torch.__version__, torch.version.git_version, sysconfig.get_config_var("EXT_SUFFIX")
    return _compute_digest(features, torch.backends.cpu.get_cpu_capability(), *versions)


def _compute_digest(*values: object) -> str:
    return hashlib.sha256(repr(values).encode()).hexdigest()[:32]
