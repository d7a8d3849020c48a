"""`warmup`, `explain`, `compare`, `example_inputs` and calibration leave no trace in a model, its inputs or the RNG."""

import collections
import concurrent.futures
import copy
import dataclasses

import pytest
import torch
import transformers
from torch import nn

import qfx
from tests.helpers import LinearWrapper, assert_near, create_reference, get_tolerance
from tests.language_models import create_llama

OPTIONS = {"kernels": "reference"}


def run_compare(model, x):
    float_model = copy.deepcopy(model)
    qfx.compare(float_model, qfx.quantize(model, **OPTIONS), x)


def run_compare_as_float_model(model, x):
    qfx.compare(model, qfx.quantize(copy.deepcopy(model), **OPTIONS), x)
    qfx.quantize(model, **OPTIONS)


# Each leaves `model` quantized.
CALLS = {
    "warmup": lambda model, x: qfx.warmup(qfx.quantize(model, **OPTIONS), [x]),
    "explain": lambda model, x: qfx.explain(qfx.quantize(model, **OPTIONS), x),
    "compare": run_compare,
    "compare_float_model": run_compare_as_float_model,
    "example_inputs": lambda model, x: qfx.quantize(model, example_inputs=x, **OPTIONS),
    "calibration": lambda model, x: qfx.quantize(model, calibration=[x, x], **OPTIONS),
}


@dataclasses.dataclass
class StreamState:
    total: torch.Tensor
    step: int = 0


class StatefulModel(nn.Module):
    """Its output depends on every kind of state that it keeps."""

    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(64, 64)
        for name in ("rebound", "updated", "resized"):
            self.register_buffer(name, torch.zeros(1, 64))
        self.register_buffer("unset", None)
        self.plain, self.count, self.history = torch.zeros(64), 0, {"window": collections.deque(maxlen=2)}
        self.stream = StreamState(torch.zeros(64))

    def forward(self, x):
        mean = x.mean(0)
        self.rebound = self.rebound + mean
        self.updated.add_(mean)
        self.resized.data = torch.cat([self.resized, mean[None]])
        self.unset = mean if self.unset is None else self.unset + mean
        self.plain.add_(mean)
        self.count += 1
        self.created = getattr(self, "created", 0) + 1
        self.history["window"].append(mean)
        self.stream.total, self.stream.step = self.stream.total + mean, self.stream.step + 1
        state = self.rebound + self.updated + self.resized.sum(0) + self.unset + self.plain + self.stream.total
        return self.linear(x + state + sum(self.history["window"]) + self.count + self.created + self.stream.step)


def assert_behaves_as_original(model, original, x):
    original.linear.weight.copy_(model.linear.weight.dequantize())
    for _ in range(2):
        assert_near(model(x.clone()), original(x.clone()), get_tolerance())


@pytest.mark.parametrize("is_training", [False, True])
@pytest.mark.parametrize("call", CALLS)
def test_every_kind_of_state_is_restored(call, is_training):
    model, x = StatefulModel().train(is_training), torch.randn(4, 64)
    original = copy.deepcopy(model)
    CALLS[call](model, x)
    assert_behaves_as_original(model, original, x)


def test_state_is_restored_after_a_compiled_call():
    model, x = StatefulModel().eval(), torch.randn(4, 64)
    original = copy.deepcopy(model)
    assert qfx.explain(qfx.quantize_compile(model, **OPTIONS), x).graphs
    with torch.compiler.set_stance("force_eager"):
        assert_behaves_as_original(model, original, x)


@pytest.mark.parametrize("call", [call for call in CALLS if call != "calibration"])  # which rejects such a model
def test_a_parameter_that_holds_state_is_restored(call):
    def update_bias(linear, x):
        linear.bias.data += 1
        return linear(x)

    model, x = LinearWrapper(update_bias), torch.randn(4, 64)
    original = copy.deepcopy(model)
    CALLS[call](model, x)
    assert_behaves_as_original(model, original, x)


@pytest.mark.parametrize("call", CALLS)
def test_an_input_that_the_model_overwrites_is_restored(call):
    x = torch.randn(4, 64)
    expected = x.clone()
    CALLS[call](LinearWrapper(lambda linear, x: linear(x.mul_(2))), x)
    assert torch.equal(x, expected)


def test_compare_gives_both_models_the_same_cache_and_dropout_masks():
    original, ids = create_llama(), torch.randint(3, 300, (2, 6))
    cache = original(ids).cache
    model = qfx.quantize(copy.deepcopy(original), **OPTIONS)
    expected, actual = (module(ids, cache=copy.deepcopy(cache)).logits for module in (original, model))
    error = qfx.compare(original, model, ids, cache=cache).output_error
    assert error == pytest.approx(float((actual - expected).norm() / expected.norm()), rel=1e-3)
    assert cache.get_seq_length() == 6
    original = nn.Sequential(nn.Dropout(), nn.Linear(64, 64))
    model = qfx.quantize(copy.deepcopy(original), **OPTIONS)
    assert qfx.compare(original, model, torch.randn(4, 64)).output_error < 0.02


@pytest.mark.parametrize("call", ["warmup", "explain", "example_inputs"])
def test_a_model_that_rescales_its_weights_in_its_first_call_does_so_once(call):
    sizes = {"vocab_size": 300, "hidden_size": 64, "num_hidden_layers": 3, "rescale_every": 1}
    model, ids = transformers.RwkvForCausalLM(transformers.RwkvConfig(**sizes)).eval(), torch.randint(300, (1, 4))
    for weight in model.parameters():
        weight.normal_(std=0.3)
    expected = qfx.quantize(copy.deepcopy(model), **OPTIONS)(ids).logits
    CALLS[call](model, ids)
    assert_near(model(ids).logits, expected, get_tolerance())


@pytest.mark.parametrize("call", ["explain", "example_inputs", "calibration"])
def test_hooks_that_a_first_call_installs_are_not_installed_twice(call):
    model, inputs = create_llama(), {"input_ids": torch.randint(300, (1, 4)), "output_hidden_states": True}
    if call == "explain":
        qfx.explain(qfx.quantize(model, **OPTIONS), **inputs)
    else:
        CALLS[call](model, inputs)
    assert len(model(**inputs).hidden_states) == model.config.num_hidden_layers + 1


def test_explain_keeps_a_dtype_that_the_call_selects():
    model, x = qfx.quantize(nn.Sequential(nn.Linear(64, 64), nn.BatchNorm1d(64)), **OPTIONS), torch.randn(4, 64)
    qfx.explain(model, run=lambda: model.double()(x.double()))
    assert_near(model(x.double()), create_reference(model)(x.double()), get_tolerance())
    assert model[1].num_batches_tracked == 1


def run_in_other_thread(function):
    with concurrent.futures.ThreadPoolExecutor(1) as pool:
        return pool.submit(function).result()


def create_model_with_concurrent_draws(draws):
    """Returns a model with dropout, during whose every call another thread appends a random number to `draws`."""

    def draw_concurrently(linear, x):
        draws.append(run_in_other_thread(lambda: torch.rand((), dtype=torch.float64).item()))
        return linear(nn.functional.dropout(x) + torch.randn_like(x))

    return LinearWrapper(draw_concurrently)


@pytest.mark.parametrize("call", CALLS)
def test_another_thread_never_draws_a_number_twice(call):
    draws, x = [], torch.randn(4, 64)
    for model in [create_model_with_concurrent_draws(draws) for _ in range(2)]:
        CALLS[call](model, x)
    draws += torch.rand(10_000, dtype=torch.float64).tolist()
    assert len(set(draws)) == len(draws) > 10_000


@pytest.mark.parametrize("call", ["example_inputs", "calibration"])
def test_another_thread_keeps_its_seeded_sequence(call):
    draws, x = [], torch.randn(4, 64)
    model, generator = create_model_with_concurrent_draws(draws), torch.default_generator.clone_state()
    CALLS[call](model, x)
    draws.append(torch.rand((), dtype=torch.float64).item())
    assert draws == torch.rand(len(draws), dtype=torch.float64, generator=generator).tolist()


@pytest.mark.parametrize("call", CALLS)
def test_a_model_that_draws_in_eval_mode_does_not_advance_the_rng(call):
    model, x = LinearWrapper(lambda linear, x: linear(x + torch.rand(64))).eval(), torch.randn(4, 64)
    state = torch.get_rng_state()
    CALLS[call](model, x)
    assert torch.equal(torch.get_rng_state(), state)


@pytest.mark.parametrize("call", CALLS)
def test_a_flag_that_another_thread_sets_is_kept(call, monkeypatch):
    def set_flag_concurrently(linear, x):
        run_in_other_thread(lambda: setattr(torch.backends.cudnn, "benchmark", True))
        return linear(x)

    monkeypatch.setattr(torch.backends.cudnn, "benchmark", False)
    CALLS[call](LinearWrapper(set_flag_concurrently), torch.randn(4, 64))
    assert torch.backends.cudnn.benchmark


@pytest.mark.parametrize("call", ["compare_float_model", "calibration"])
def test_other_models_stay_compiled_while_a_compiled_model_runs_eagerly(call):
    stances = []
    model = LinearWrapper(lambda linear, x: stances.append(torch._dynamo.eval_frame._stance.stance) or linear(x))
    quantized, x = qfx.quantize(copy.deepcopy(model), **OPTIONS), torch.randn(4, 64)
    model.compile(backend=lambda *_: pytest.fail("the model was compiled"))
    qfx.quantize(model, calibration=[x], **OPTIONS) if call == "calibration" else qfx.compare(model, quantized, x)
    assert set(stances) == {"default"} and model._compiled_call_impl is not None
