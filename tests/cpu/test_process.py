"""Process-wide guarantees: global state, threads, caches and missing tools."""

import concurrent.futures
import threading

import pytest
import torch

import qfx
from tests.helpers import TinyLanguageModel, run_python


def test_no_global_state_changes():
    script = """
        import logging, random, numpy, torch, torch._dynamo.config, torch._inductor.config
        import torch._functorch.config

        def get_state():
            matmul, modules = torch.backends.cuda.matmul, (torch._dynamo, torch._inductor, torch._functorch)
            return {
                **{(module.__name__, key): repr(value) for module in modules
                   for key, value in module.config.get_config_copy().items()},
                "rng": (torch.get_rng_state().tolist(), random.getstate(), numpy.random.get_state()[1].tolist()),
                "threads": (torch.get_num_threads(), torch.get_num_interop_threads()),
                "precision": (matmul.fp32_precision, matmul.allow_bf16_reduced_precision_reduction),
                "modes": (torch.is_grad_enabled(), torch.get_default_dtype()),
                "attention": torch.backends.mha.get_fastpath_enabled(),
                "logging": (logging.root.level, len(logging.root.handlers)),
            }

        models, x = [torch.nn.Linear(64, 64) for _ in range(3)], torch.randn(3, 64)
        torch.compile(models[0])(x)  # excludes the changes that torch.compile itself makes
        before = get_state()
        import qfx
        qfx.explain(qfx.quantize_compile(models[1], "int4"), x)
        torch.compile(models[2], backend="qfx", mode="max-autotune")(x)
        print([key for key, value in get_state().items() if before[key] != value])
    """
    assert run_python(script).stdout.strip() == "[]"


def test_import_is_silent_and_loads_no_heavy_module():
    script = """
        import sys, qfx
        assert not {"torch._inductor", "torch._dynamo", "torchao", "transformers", "triton", "rich"} & set(sys.modules)
    """
    process = run_python(script)
    assert process.stdout == process.stderr == ""


@pytest.mark.parametrize("entry", ["quantize", "quantize_compile", "backend"])
def test_concurrent_calls_equal_serial_ones(entry):
    model = TinyLanguageModel()
    batches = [torch.randint(300, (2 + index, 11 - index)) for index in range(8)]
    if entry == "backend":
        model = torch.compile(model, backend="qfx", dynamic=True, options={"format": "int4"})
    else:
        getattr(qfx, entry)(model, "int4")
    barrier = threading.Barrier(len(batches))

    @torch.no_grad()
    def run_model(ids):
        barrier.wait()
        return [model(ids) for _ in range(5)]

    with concurrent.futures.ThreadPoolExecutor(len(batches)) as pool:
        cold, warm = list(pool.map(run_model, batches)), list(pool.map(run_model, batches))
    for ids, first, second in zip(batches, cold, warm, strict=True):
        assert all(torch.equal(result, model(ids)) for result in first + second)
    if entry == "quantize_compile":
        assert len(qfx.explain(model, run=lambda: [model(ids) for ids in batches]).graphs) == 1


def test_each_call_may_come_from_a_new_thread():
    script = """
        import threading, torch, qfx
        model = qfx.quantize_compile(torch.nn.Linear(64, 16))
        for shape in [(3, 64), (1, 64), (2, 3, 64)]:
            thread = threading.Thread(target=lambda: print(model(torch.randn(shape)).shape[-1]))
            thread.start()
            thread.join()
    """
    assert run_python(script).stdout.split() == ["16"] * 3


@pytest.mark.parametrize("format", ["int8", "int4"])
def test_processes_share_a_cache_across_formats(format):
    script = """
        import sys, torch, qfx
        model, x = qfx.quantize_compile(torch.nn.Linear(64, 16), sys.argv[1], group_size=64), torch.randn(3, 64)
        assert f"qfx_{sys.argv[1]}" in qfx.explain(model, x).graphs[0].code
        print(float((model(x) - x @ model.weight.dequantize().T - model.bias).abs().max().detach()))
    """
    assert float(run_python(script, format).stdout) < 0.02


def test_missing_compiler_and_triton_warn_once(tmp_path):
    script = """
        import sys, warnings
        sys.modules["triton"] = None
        import torch, qfx
        from tests.helpers import TinyLanguageModel, create_reference
        model, float_model, ids = TinyLanguageModel(), TinyLanguageModel(), torch.arange(6).view(2, 3)
        float_model.load_state_dict(model.state_dict())
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always", qfx.QfxWarning)
            expected = create_reference(qfx.quantize_compile(model))(ids)
            torch.testing.assert_close(model(ids), expected)
            torch.testing.assert_close(torch.compile(float_model, backend="qfx")(ids), expected)
        assert {layer.status for layer in qfx.explain(model, ids).layers} == {"dequantized"}
        print(*(warning.message for warning in caught if warning.category is qfx.QfxWarning), sep="\\n")
    """
    (warning,) = run_python(script, CXX="no-such-compiler", TORCHINDUCTOR_CACHE_DIR=str(tmp_path)).stdout.splitlines()
    assert "no C++ compiler" in warning


def test_progress_is_shown_only_on_a_terminal():
    script = """
        import os, pty, sys, termios, fcntl, struct, qfx
        from tests.helpers import TinyLanguageModel
        qfx.quantize(TinyLanguageModel())
        screen, terminal = pty.openpty()
        fcntl.ioctl(terminal, termios.TIOCSWINSZ, struct.pack("4H", 24, 80, 0, 0))
        sys.stderr = open(terminal, "w")
        qfx.quantize(TinyLanguageModel())
        print("done", file=sys.stderr, flush=True)
        print(os.read(screen, 4096))
    """
    process = run_python(script)
    assert "Quantizing:" in process.stdout and "%|" in process.stdout and "Quantizing" not in process.stderr
