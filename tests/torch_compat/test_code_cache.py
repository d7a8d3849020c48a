"""The behavior of Inductor's code caches that the binary cache depends on."""

import ctypes
import inspect

import pytest
import torch
from torch._inductor import codecache, config, exc

from qfx.torch_compat import code_cache

LIBRARY_SOURCE = 'extern "C" int get_answer() { return 42; }'
BINDING_SOURCE = '#include <cstdint>\nextern "C" void kernel(int64_t* out) { *out = 42; }'


def call_library():
    library = codecache.CppCodeCache.load(LIBRARY_SOURCE)
    assert isinstance(library, ctypes.CDLL)
    return library.get_answer()


def call_binding():
    out = torch.zeros(1, dtype=torch.int64)
    codecache.CppPythonBindingsCodeCache.load_pybinding(["int64_t*"], BINDING_SOURCE)(out)
    return out.item()


@pytest.fixture
def cache_directory(tmp_path, monkeypatch):
    monkeypatch.setattr(code_cache, "get_cache_directory", lambda: tmp_path / "qfx")
    return tmp_path / "qfx"


def test_load_async_is_one_classmethod_that_subclasses_inherit():
    method = vars(codecache.CppCodeCache)["load_async"]
    assert isinstance(method, classmethod) and "submit_fn" in inspect.signature(method.__func__).parameters
    assert "load_async" not in vars(codecache.CppPythonBindingsCodeCache)


def test_the_patch_is_reentrant_and_is_removed():
    original = vars(codecache.CppCodeCache)["load_async"]
    with code_cache.use_binary_cache():
        replacement = vars(codecache.CppCodeCache)["load_async"]
        with code_cache.use_binary_cache():
            assert vars(codecache.CppCodeCache)["load_async"] is replacement is not original
    assert vars(codecache.CppCodeCache)["load_async"] is original


@pytest.mark.parametrize("call_kernel", [call_library, call_binding])
def test_a_cached_binary_loads_without_inductors_build(call_kernel, cache_directory, monkeypatch):
    assert not code_cache.has_cached_binaries()
    with code_cache.use_binary_cache():
        assert call_kernel() == 42
    assert code_cache.has_cached_binaries()
    failing_build = classmethod(lambda *args, **kwargs: pytest.fail("Inductor's load_async was called"))
    monkeypatch.setattr(codecache.CppCodeCache, "load_async", failing_build)
    with code_cache.use_binary_cache():
        assert call_kernel() == 42


def test_cache_artifacts_include_binaries(cache_directory):
    with code_cache.CacheArtifactManager.with_fresh_cache():
        with code_cache.use_binary_cache():
            call_library()
        artifacts, _ = torch.compiler.save_cache_artifacts()
    (path,) = cache_directory.rglob("*.so")
    content = path.read_bytes()
    path.unlink()
    torch.compiler.load_cache_artifacts(artifacts)
    assert path.read_bytes() == content
    path.unlink()
    path.write_bytes(content[:100])
    torch.compiler.load_cache_artifacts(artifacts)
    assert path.read_bytes() == content


def test_cpp_options_have_the_prefix_that_the_key_selects():
    assert {"cpp.cxx", "cpp.threads"} <= config.get_config_copy().keys()


def test_a_compile_failure_is_a_build_error():
    assert code_cache.has_cpp_compiler()
    with pytest.raises(exc.CppCompileError) as failure:
        codecache.CppCodeCache.load("not C++")
    assert "error" in code_cache.describe_build_error(failure.value)
    assert code_cache.describe_build_error(ValueError()) is None
    assert failure.value in code_cache.get_causes(exc.InductorError(failure.value, None))


def test_a_build_writes_only_its_entry_in_the_binary_cache(cache_directory, monkeypatch):
    with code_cache.use_binary_cache():
        call_library()  # memoizes Inductor's probes of the CPU
        monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(cache_directory.parent))
        call_binding()
    paths = [path for path in cache_directory.parent.rglob("*") if path.is_file()]
    assert [(path.parents[1].name, path.suffix) for path in paths] == [("binaries", ".so")] * 2


def test_write_cache_file_creates_directories_and_ignores_os_errors(tmp_path):
    path = tmp_path / "directory" / "file"
    code_cache.write_cache_file(path, "text")
    code_cache.write_cache_file(path / "child", "text")
    assert path.read_text() == "text"
