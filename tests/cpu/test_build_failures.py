"""A corrupt cache entry is rebuilt. Any other failure to build or cache gives the reference kernels and one warning."""

import contextlib
import errno
import shutil
import warnings

import pytest
import torch
from torch import nn
from torch._inductor import codecache, cpp_builder, cpu_vec_isa
from torch._inductor.utils import clear_caches

import qfx
from qfx.kernels import build
from qfx.kernels.cpp import launch
from qfx.torch_compat import code_cache
from tests.helpers import (
    TinyLanguageModel,
    assert_all_fused,
    assert_near,
    compile_with,
    create_reference,
    get_tolerance,
)

CORRUPTIONS = {
    "truncated": lambda content: content[: len(content) // 3],
    "empty": lambda content: b"",
    "zeroed": lambda content: content[: len(content) // 3].ljust(len(content), b"\0"),
}
BINDING_SOURCE = '#include <cstdint>\nextern "C" void kernel(int64_t* out) { *out = 42; }'


def clear_memory_caches():
    torch.compiler.reset()
    clear_caches()
    for function in (launch._load_gemm_kernel, launch._load_call_site, launch._load_embedding_kernel):
        function.cache_clear()


@pytest.fixture(autouse=True)
def switch_cache(tmp_path, monkeypatch):
    """Starts with an empty cache. The value is a function that acts like a new process with the given directory."""

    def switch(directory):
        monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(directory))
        clear_memory_caches()

    cpu_vec_isa.pick_vec_isa(), build.find_missing_tool()  # memoized before a test breaks the toolchain
    monkeypatch.setattr("qfx.errors._emitted_warnings", set())
    switch(tmp_path / "cache")
    yield switch
    clear_memory_caches()


@contextlib.contextmanager
def assert_one_warning(expected_text):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", qfx.QfxWarning)
        yield
    build.failures.clear()
    (message,) = [str(warning.message) for warning in caught if warning.category is qfx.QfxWarning]
    assert expected_text in message


def call_binding():
    out = torch.zeros(1, dtype=torch.int64)
    build.load_cpp_kernel(["int64_t*"], BINDING_SOURCE)(out)
    return out.item()


def copy_corrupted(source, destination, corrupt_functions):
    """Copies a cache, since modifying a library that this process has loaded would crash it."""
    shutil.copytree(source, destination)
    for index, path in enumerate(sorted(destination.rglob("*.so")) + sorted(destination.glob("??/*.py"))):
        path.write_bytes(corrupt_functions[index % len(corrupt_functions)](path.read_bytes()))


def get_binary_sizes(directory):
    return {path.name.partition("-")[0]: path.stat().st_size for path in directory.rglob("qfx/binaries/*/*")}


def test_corrupt_libraries_call_sites_and_wrappers_are_rebuilt(tmp_path, switch_cache):
    def run_model():
        torch.manual_seed(0)
        model, x = nn.Sequential(*(nn.Linear(64, 64, bias=False) for _ in range(4))), torch.randn(3, 64)
        model = qfx.quantize_compile(nn.Sequential(model, nn.Identity()))
        for _ in range(4):
            assert_near(model(x), create_reference(model)(x), 4 * get_tolerance())
        assert_all_fused(qfx.explain(model, x))

    run_model()
    expected = get_binary_sizes(tmp_path / "cache")
    assert len(expected) >= 3  # a GEMM library, a call site and a native wrapper
    copy_corrupted(tmp_path / "cache", tmp_path / "corrupt", list(CORRUPTIONS.values()))
    switch_cache(tmp_path / "corrupt")
    run_model()
    assert get_binary_sizes(tmp_path / "corrupt") == pytest.approx(expected, rel=0.05)


@pytest.mark.parametrize("corrupt", CORRUPTIONS.values(), ids=CORRUPTIONS)
def test_inductors_own_corrupt_binary_and_source_are_not_used(tmp_path, switch_cache, corrupt):
    source = 'extern "C" int get_answer() { return 42; }'
    codecache.CppCodeCache.load(source)
    build.load_python_module("def get_answer():\n    return 42\n")
    copy_corrupted(tmp_path / "cache", tmp_path / "corrupt", [corrupt])
    switch_cache(tmp_path / "corrupt")
    assert build.load_shared_library(source).get_answer() == 42
    assert build.load_python_module("def get_answer():\n    return 42\n").get_answer() == 42


def test_an_intact_entry_that_does_not_load_is_rebuilt(tmp_path, switch_cache):
    call_binding()
    (path,) = (tmp_path / "cache").rglob("*.so")
    switch_cache(tmp_path / "other")
    key = code_cache._get_binary_key(path.name.partition("-")[0], b"not a library")
    code_cache.write_cache_file(code_cache._get_binary_path(key), b"not a library")
    assert call_binding() == 42


def test_a_corrupt_precompiled_header_is_deleted(tmp_path, monkeypatch):
    (header := tmp_path / "header.h").write_text("corrupt")
    monkeypatch.setattr(codecache, "_precompile_header", lambda *args, **kwargs: str(header))
    (precompiled := tmp_path / "header.h.gch").write_bytes(b"corrupt")
    assert call_binding() == 42 and not precompiled.exists()


def break_compiler(tmp_path, monkeypatch):
    """Installs a compiler that reports its version and fails every build. Returns its error message."""
    compiler = tmp_path / "g++"
    compiler.write_text(f"""#!/bin/sh
case " $* " in *" -o "*) echo "internal compiler error" >&2; exit 1;; esac
exec {cpp_builder.get_cpp_compiler()} "$@"
""")
    compiler.chmod(0o755)
    monkeypatch.setattr(cpp_builder, "get_cpp_compiler", lambda *args, **kwargs: str(compiler))
    return "internal compiler error"


def make_cache_unwritable(tmp_path, monkeypatch):
    # Permissions do not restrict root, but no user can create a directory where there is a file.
    (tmp_path / "cache").mkdir(exist_ok=True)
    for name in ("qfx", "locks"):
        (tmp_path / "cache" / name).touch()
    return str(tmp_path / "cache")


def fill_disk(tmp_path, monkeypatch):
    def write_atomic(*args, **kwargs):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(codecache, "write_atomic", write_atomic)
    return "No space left on device"


def mount_noexec(tmp_path, monkeypatch):
    def create_loader(error_type):
        def load_library(path, key):
            raise error_type(f"{path}: failed to map segment from shared object")

        return staticmethod(load_library)

    monkeypatch.setattr(codecache.CppCodeCache, "_load_library_inner", create_loader(OSError))
    monkeypatch.setattr(codecache.CppPythonBindingsCodeCache, "_load_library_inner", create_loader(ImportError))
    return "noexec"


@pytest.mark.parametrize("inject_fault", [break_compiler, make_cache_unwritable, fill_disk, mount_noexec])
def test_a_failure_gives_the_reference_and_one_warning(inject_fault, tmp_path, monkeypatch):
    ids, x = torch.arange(6).view(2, 3), torch.randn(3, 64)
    with assert_one_warning(inject_fault(tmp_path, monkeypatch)):
        model = qfx.quantize(TinyLanguageModel())
        torch.testing.assert_close(model(ids), create_reference(model)(ids))
        assert qfx.explain(model, ids).layers[1].status == "dequantized"
        for entry_point in ("quantize_compile", "backend"):
            layer = qfx.quantize(nn.Linear(64, 64))
            expected = create_reference(layer)(x)
            torch.testing.assert_close(compile_with(entry_point, layer)(x), expected)
    assert not list(tmp_path.rglob("build-*"))


def test_a_failed_build_is_not_repeated(tmp_path, monkeypatch):
    layer, x = qfx.quantize(nn.Linear(64, 64)), torch.randn(3, 64)
    with assert_one_warning(break_compiler(tmp_path, monkeypatch)):
        layer(x)
        monkeypatch.setattr(build, "use_binary_cache", lambda: pytest.fail("the kernel was looked up again"))
        layer(x)


def test_a_backward_graph_that_cannot_be_built_runs_eagerly(tmp_path, monkeypatch):
    # With symbolic sizes, the backward graph is built together with the forward graph.
    model = qfx.quantize_compile(nn.Sequential(nn.Linear(64, 64), nn.Tanh()), dynamic=False)
    x = torch.randn(3, 64, requires_grad=True)
    with torch.enable_grad():
        output, (expected,) = model(x), torch.autograd.grad(create_reference(model)(x).sum(), x)
        with assert_one_warning(break_compiler(tmp_path, monkeypatch)):
            assert_near(torch.autograd.grad(output.sum(), x)[0], expected, 4 * get_tolerance())


def test_other_errors_propagate():
    with pytest.raises(ValueError, match="not a build error"), build.use_cpp_toolchain():
        raise ValueError("not a build error")


def test_a_cache_directory_that_cannot_be_created_is_reported_as_a_missing_tool(tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path / "file" / "cache"))
    monkeypatch.setattr(build, "find_missing_tool", build.find_missing_tool.__wrapped__)
    assert str(tmp_path / "file" / "cache") in build.get_cpp_unsupported_reason()
