"""`qfx.warmup`, the limit on graphs, and serving with no C++ compiler."""

import concurrent.futures
import contextlib
import copy
import random
import warnings

import pytest
import torch
import transformers
from torch import nn
from torch._dynamo.utils import counters

import qfx
from qfx.kernels import build
from tests.helpers import LinearWrapper, TinyLanguageModel, assert_near, create_reference, get_tolerance, run_python
from tests.language_models import GREEDY_OPTIONS, SMALL_CONFIG, assert_generates_as_reference, create_llama


@contextlib.contextmanager
def assert_no_compile(monkeypatch):
    graph_count = counters["stats"]["unique_graphs"]
    with monkeypatch.context() as patch, warnings.catch_warnings():
        patch.setattr(build, "use_binary_cache", lambda: pytest.fail("C++ was built"))
        patch.setattr("qfx.errors._emitted_warnings", set())
        warnings.simplefilter("error", qfx.QfxWarning)
        yield
    assert counters["stats"]["unique_graphs"] == graph_count


def serve_in_threads(serve_request, requests):
    def serve_in_grad_mode(index):
        with torch.inference_mode() if index % 2 else torch.no_grad():
            serve_request(*requests[index // 2])

    with concurrent.futures.ThreadPoolExecutor(3) as pool:
        list(pool.map(serve_in_grad_mode, range(2 * len(requests))))


def create_random_requests(left_padded):
    generator = random.Random(0)
    sizes = [(1, 2), (2, 2), (1, 70), (4, 4), *((generator.randint(1, 9), generator.randint(2, 40)) for _ in range(4))]
    for size in sizes:
        for is_padded in (False, True):
            mask = torch.ones(size, dtype=torch.long)
            mask[-1, 0 if left_padded else -1] = not is_padded
            yield torch.randint(3, 300, size), mask


def test_a_language_model_needs_no_examples(monkeypatch):
    model = qfx.quantize_compile(create_llama())
    reference, state = create_reference(model), torch.get_rng_state()
    assert qfx.warmup(model) is model and torch.equal(state, torch.get_rng_state())

    def serve_request(ids, mask):
        assert_generates_as_reference(model, reference, ids, attention_mask=mask)
        first = model.generate(ids, attention_mask=mask, return_dict_in_generate=True, **GREEDY_OPTIONS)
        ids = torch.cat((first.sequences, ids), 1)
        mask = torch.cat((mask, mask.new_ones(len(ids), ids.shape[1] - mask.shape[1])), 1)
        assert_generates_as_reference(model, reference, ids, attention_mask=mask, cache=first.cache)

    with assert_no_compile(monkeypatch):
        serve_in_threads(
            serve_request, [*create_random_requests(left_padded=True), (torch.tensor([[5]]), torch.tensor([[1]]))]
        )


def test_one_example_serves_an_encoder(monkeypatch):
    model = qfx.quantize_compile(
        transformers.BertModel(transformers.BertConfig(**SMALL_CONFIG, intermediate_size=96)).eval()
    )
    reference, ids = create_reference(model), torch.randint(300, (1, 9))
    qfx.warmup(model, [{"input_ids": ids, "attention_mask": torch.ones_like(ids)}])

    def serve_request(ids, mask):
        assert_near(*(module(ids, attention_mask=mask)[0] for module in (model, reference)), get_tolerance())

    with assert_no_compile(monkeypatch):
        serve_in_threads(serve_request, list(create_random_requests(left_padded=False)))


def test_an_eager_request_causes_no_later_recompile(monkeypatch):
    model, ids = qfx.quantize_compile(create_llama()), torch.randint(3, 300, (1, 5))
    model.generate(ids, **GREEDY_OPTIONS)
    with torch.compiler.set_stance("force_eager"):
        model.generate(ids, **GREEDY_OPTIONS)
    with assert_no_compile(monkeypatch):
        model.generate(ids, **GREEDY_OPTIONS)


def test_a_block_that_warmup_never_reached_warns_and_a_copy_still_compiles(monkeypatch):
    model, x = qfx.quantize_compile(nn.Linear(64, 16)), torch.randn(2, 64)
    model_copy = copy.deepcopy(model)
    qfx.warmup(model, lambda: qfx.quantize(nn.Linear(64, 16))(x))
    with assert_no_compile(monkeypatch), pytest.warns(qfx.QfxWarning, match="warmup ran no such call"):
        model(x)
    assert qfx.explain(model_copy, x).graphs


def run_with_graph_break(linear, x):
    x = linear(x)
    torch._dynamo.graph_break()
    return linear(x.relu())


@pytest.mark.parametrize("function", [lambda linear, x: linear(x).relu(), run_with_graph_break])
def test_a_call_that_warmup_missed_runs_eagerly_and_warns(monkeypatch, function):
    model, x = qfx.quantize_compile(LinearWrapper(function)), torch.randn(2, 3, 64)
    qfx.warmup(model, lambda: model(x[0]))
    with assert_no_compile(monkeypatch), pytest.warns(qfx.QfxWarning, match="warmup ran no such call"):
        assert_near(model(x), create_reference(model)(x), get_tolerance())
    assert qfx.explain(qfx.warmup(model, lambda: model(x)), x).graphs


def test_warmup_preserves_running_statistics():
    model = qfx.quantize(nn.Sequential(nn.Linear(64, 64), nn.BatchNorm1d(64)))
    qfx.warmup(model, torch.randn(4, 64))
    assert not model[1].running_mean.any() and model[1].num_batches_tracked == 0


@pytest.mark.parametrize(
    ("examples", "message"),
    [(None, "is empty"), ([], "is empty"), ("text", "must be inputs"), (3, "must be inputs"), ([(1, 2)], "example 0")],
)
def test_bad_examples_leave_the_model_able_to_compile(examples, message):
    model = qfx.quantize_compile(TinyLanguageModel())
    with pytest.raises(qfx.QfxError, match=message):
        qfx.warmup(model, examples)
    assert qfx.explain(model, torch.randint(300, (2, 3))).graphs


def test_a_call_beyond_the_graph_limit_warns(monkeypatch):
    monkeypatch.setattr("qfx.compiler.block_compiler.MAX_GRAPHS_PER_VARIANT", 1)
    model, x = qfx.quantize_compile(nn.Linear(64, 16)), torch.randn(2, 3, 64)
    with torch._dynamo.config.patch(recompile_limit=1):
        model(x[0])
        with pytest.warns(qfx.QfxWarning, match="reached the limit of 1 graphs"):
            assert_near(model(x), create_reference(model)(x), get_tolerance())
        assert qfx.explain(model, x[0]).graphs


def test_cache_artifacts_run_where_there_is_no_compiler(tmp_path):
    script = """
        import pathlib, sys, warnings, torch, qfx
        from tests.helpers import TinyLanguageModel, assert_all_fused, assert_near, create_reference, get_tolerance
        torch.set_grad_enabled(False)
        artifacts, ids = pathlib.Path(sys.argv[1]), torch.arange(6).view(2, 3)
        is_serving = artifacts.exists()
        if is_serving:
            torch.compiler.load_cache_artifacts(artifacts.read_bytes())
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always", qfx.QfxWarning)
            model = qfx.quantize_compile(TinyLanguageModel())
            qfx.warmup(model, lambda: model(ids))
            assert_near(model(ids[:, :2]), create_reference(model)(ids[:, :2]), get_tolerance())
            assert_all_fused(report := qfx.explain(model, ids))
            assert "qfx_int8" in report.graphs[0].code and not [w for w in caught if w.category is qfx.QfxWarning]
            if is_serving:
                other = qfx.quantize_compile(TinyLanguageModel(), "fp4")
                assert_near(other(ids), create_reference(other)(ids), get_tolerance())
        print(*(item.message for item in caught if item.category is qfx.QfxWarning), sep="\\n")
        artifacts.write_bytes(torch.compiler.save_cache_artifacts()[0])
    """
    run_python(script, tmp_path / "artifacts")
    environment_without_compiler = {"PATH": str(tmp_path), "TORCHINDUCTOR_CACHE_DIR": str(tmp_path / "cache")}
    (warning,) = run_python(script, tmp_path / "artifacts", **environment_without_compiler).stdout.splitlines()
    assert "not in the compile cache, and no C++ compiler" in warning
