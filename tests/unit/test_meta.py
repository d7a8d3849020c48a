"""Quantizing on the meta device, and loading afterwards."""

import copy

import pytest
import torch
from torch import nn

import qfx
from tests.helpers import (
    ParameterWrapper,
    TinyLanguageModel,
    assert_all_fused,
    assert_near,
    create_reference,
    get_tolerance,
)

INPUT_IDS = torch.arange(10).view(2, 5)


def quantize_on_meta(entry_point, create_model=TinyLanguageModel, format="int4"):
    with torch.device("meta"):
        return entry_point(create_model(), format, activations="exact")


def load_weights(model, state, load_method):
    if load_method == "to_empty":
        model.to_empty(device="cpu")
    model.load_state_dict(state, assign=load_method == "assign")


@pytest.mark.parametrize("entry_point", [qfx.quantize, qfx.quantize_compile])
@pytest.mark.parametrize("load_method", ["assign", "to_empty"])
@pytest.mark.parametrize("checkpoint_kind", ["float", "quantized"])
def test_loading_gives_the_codes_of_a_model_that_was_never_on_meta(checkpoint_kind, load_method, entry_point):
    original = TinyLanguageModel()
    expected, model = qfx.quantize(copy.deepcopy(original), "int4"), quantize_on_meta(entry_point)
    load_weights(model, (original if checkpoint_kind == "float" else expected).state_dict(), load_method)
    assert model.lm_head.weight is model.embed.weight
    for actual, expected_weight in zip(model.parameters(), expected.parameters(), strict=True):
        assert type(actual) is type(expected_weight) and torch.equal(actual, expected_weight)
    assert_near(model(INPUT_IDS), create_reference(expected)(INPUT_IDS), get_tolerance(rounds_activations=False))
    assert_all_fused(qfx.explain(model, INPUT_IDS))


@pytest.mark.parametrize("entry_point", [qfx.quantize, qfx.quantize_compile])
@pytest.mark.parametrize("load_method", ["assign", "to_empty"])
def test_unloaded_weight_error_names_the_weight(load_method, entry_point):
    model, state = quantize_on_meta(entry_point), TinyLanguageModel().state_dict()
    with pytest.raises(qfx.QfxError, match=r"embed\.weight is empty"):
        model(INPUT_IDS)
    missing = {"layers.1.down.weight": state.pop("layers.1.down.weight")}
    if load_method == "to_empty":
        model.to_empty(device="cpu")
    model.load_state_dict(state, assign=load_method == "assign", strict=False)
    with pytest.raises(qfx.QfxError, match=r"layers\.1\.down\.weight is empty"):
        model(INPUT_IDS)
    model.load_state_dict(missing, assign=load_method == "assign", strict=False)
    assert_near(model(INPUT_IDS), create_reference(model)(INPUT_IDS), get_tolerance(rounds_activations=False))


def test_shapes_can_be_traced_on_meta():
    assert quantize_on_meta(qfx.quantize)(INPUT_IDS.to("meta")).shape == (2, 5, 300)


@pytest.mark.parametrize("load_method", ["assign", "to_empty"])
def test_discovered_parameters_load_from_meta(load_method):
    def create_model():
        return ParameterWrapper(lambda w, x: x @ w, 64, 48)

    original, x = create_model(), torch.randn(3, 64)
    expected = create_reference(qfx.quantize(copy.deepcopy(original), "int4", example_inputs=x))(x)
    with torch.device("meta"):
        discovered_model = qfx.quantize(create_model(), "int4", activations="exact", example_inputs=x.to("meta"))
    for model in (discovered_model, quantize_on_meta(qfx.quantize_compile, create_model)):
        load_weights(model, original.state_dict(), load_method)
        assert_near(model(x), expected, get_tolerance(rounds_activations=False))
        assert_all_fused(qfx.explain(model, x))


@pytest.mark.parametrize("load_method", ["assign", "to_empty"])
def test_non_finite_checkpoint_error_names_the_weight(load_method):
    state = TinyLanguageModel().state_dict()
    state["layers.0.up.weight"][0, 0] = torch.inf
    with pytest.raises((qfx.QfxError, RuntimeError), match=r"layers\.0\.up\.weight"):
        load_weights(quantize_on_meta(qfx.quantize), state, load_method)


def test_device_moves_the_whole_model():
    model = qfx.quantize(TinyLanguageModel(), device="meta")
    assert all(weight.is_meta for weight in model.parameters()) and model.embed.weight.format == "int8"
    assert model.lm_head.weight is model.embed.weight


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_device_never_holds_the_float_model():
    model = nn.Sequential(*(nn.Linear(2048, 2048) for _ in range(32)))
    float_bytes = sum(weight.nbytes for weight in model.parameters())
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    qfx.quantize(model, device="cuda")
    assert torch.cuda.max_memory_allocated() - before < float_bytes / 2
    assert_all_fused(qfx.explain(model, torch.randn(2, 2048, device="cuda")))


@pytest.mark.parametrize(("device", "message"), [("no_such", "device='no_such'"), ("cpu", "load it first")])
def test_unusable_device_raises(device, message):
    model = nn.Linear(64, 8, device="meta")
    with pytest.raises(qfx.QfxError, match=message):
        qfx.quantize(model, device=device)
    assert type(model.weight) is nn.Parameter
