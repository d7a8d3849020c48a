import copy
import json
import math

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import qfx
from tests.helpers import (
    Block,
    ParameterWrapper,
    TinyLanguageModel,
    assert_unchanged,
    create_reference,
    snapshot_parameters,
)

IDS = torch.arange(24).view(3, 8)


def compute_relative_error(actual, expected):
    return float((actual - expected).norm() / expected.norm())


def create_model_pair(original, *args, **kwargs):
    return original, qfx.quantize(copy.deepcopy(original), *args, **kwargs)


def test_layer_error_excludes_earlier_layers():
    original, model = create_model_pair(TinyLanguageModel(tied=False), "int4")
    reference, expected, before = create_reference(model), {}, snapshot_parameters(original)

    def create_hook(name):
        def hook(module, args, output):
            expected[f"{name}.weight"] = compute_relative_error(reference.get_submodule(name)(*args), output)

        return hook

    hooked = copy.deepcopy(original)
    for name, module in hooked.named_modules():
        if hasattr(module, "weight"):
            module.register_forward_hook(create_hook(name))
    output_error = compute_relative_error(model(IDS), hooked(IDS))
    comparison = qfx.compare(original, model, IDS)
    assert {layer.name: layer.error for layer in comparison.layers} == pytest.approx(expected, rel=1e-3)
    assert [layer.name for layer in comparison.layers] == sorted(expected, key=expected.get, reverse=True)
    assert comparison.output_error == pytest.approx(output_error, rel=1e-3)
    with torch.inference_mode():
        assert qfx.compare(original, model, run=lambda module: module(IDS)).layers == comparison.layers
    assert_unchanged(original, before)


@pytest.mark.parametrize("corrupted", ["embed", "layers.0.up", "layers.2.down", "lm_head"])
def test_corrupted_layer_ranks_first(corrupted):
    original, model = create_model_pair(TinyLanguageModel(depth=3, tied=False), "int4")
    weight = original.get_submodule(corrupted).weight
    noisy_weight = weight + 0.3 * weight.std() * torch.randn_like(weight)
    model.get_submodule(corrupted).load_state_dict({"weight": noisy_weight}, strict=False)
    comparison = qfx.compare(original, model, IDS)
    first, second, *_ = comparison.layers
    (report_layer,) = [layer for layer in comparison.report.layers if layer.name == first.name]
    assert report_layer.error == pytest.approx(
        compute_relative_error(model.get_submodule(corrupted).weight.dequantize(), weight), rel=1e-4
    )
    assert first.name == f"{corrupted}.weight" and first.error > 3 * second.error


def test_printed_overrides_evaluate_and_reduce_error():
    original = nn.Sequential(*(Block() for _ in range(3)))
    # One outlier per group sets the group's scale, and its input is always zero.
    original[1].down.weight[:, ::32], original[1].up.bias[::32] = 3, -99
    x, (_, model) = torch.randn(16, 64), create_model_pair(original, "int4")
    comparison = qfx.compare(original, model, x)
    assert comparison.layers[0].name == "1.down.weight" and comparison.overrides == {"1.down.weight": "int8"}
    expression = f"create_model_pair(original, 'int4', {str(comparison).splitlines()[-1]})"
    assert compute_relative_error(eval(expression)[1](x), original(x)) < comparison.output_error / 2
    overrides = qfx.compare(*create_model_pair(original), x).overrides
    assert overrides == {"1.down.weight": {"format": "int8", "group_size": 32}}
    assert create_model_pair(original, overrides=overrides)[1][1].down.weight.packing.spec.group_size == 32


@pytest.mark.parametrize(
    ("function", "shape"),
    [
        (lambda weight, x: torch.einsum("bk,kn->bn", x, weight), (64, 48)),
        (lambda weight, x: torch.bmm(weight[torch.tensor([2, 0])], x.unsqueeze(-1)), (3, 48, 64)),
        (lambda weight, x: F.linear(x, weight[1]), (3, 48, 64)),
        (torch.autocast("cpu")(lambda weight, x: F.linear(x, weight).float()), (48, 64)),
    ],
)
def test_matmuls_outside_linear_modules(function, shape):
    x = torch.randn(2, 64)
    original, model = create_model_pair(ParameterWrapper(function, *shape), "int4", example_inputs=x)
    (layer,) = qfx.compare(original, model, x).layers
    assert layer.error == pytest.approx(compute_relative_error(create_reference(model)(x), original(x)), rel=1e-3)


def test_eval_mode_attention_reports_each_linear():
    original, model = create_model_pair(nn.TransformerEncoderLayer(64, 4, 128, batch_first=True).eval(), "int4")
    layers = qfx.compare(original, model, torch.randn(2, 5, 64)).layers
    assert len(layers) == 4 and all(0.03 < layer.error < 0.1 for layer in layers)


def test_backend_is_compared_through_packed_copies():
    original, x = nn.Sequential(nn.Linear(72, 24)), torch.randn(3, 72)
    comparison = qfx.compare(original, torch.compile(original, backend="qfx"), x)
    assert comparison.layers == qfx.compare(*create_model_pair(original), x).layers


def test_float_weight_with_nan_ranks_first():
    original, model = create_model_pair(Block(), skip="down")
    model.down.weight[0, 0] = math.nan
    comparison = qfx.compare(original, model, torch.randn(2, 64))
    assert (comparison.layers[0].name, comparison.layers[0].error) == ("down.weight", math.inf)
    assert json.loads(comparison.to_json())["layers"][0]["error"] is None and "inf%" in str(comparison)


def test_invalid_arguments_raise():
    (original, model), x = create_model_pair(Block()), torch.randn(2, 64)
    for arguments, message in [
        ((model, original, x), "float_model's up.weight is quantized"),
        ((Block(32), model, x), r"float_model is another model: it has no up.weight of shape \(128, 64\)"),
        ((Block().to("meta"), model, x), "float_model's up.weight is on the meta device"),
        (("Block", model, x), "float_model must be an nn.Module"),
        ((original, original, x), "is model quantized"),
        ((original, model), "inputs or run="),
    ]:
        with pytest.raises(qfx.QfxError, match=message):
            qfx.compare(*arguments)


def test_autocast_cache_does_not_hide_weights():
    original, model = create_model_pair(TinyLanguageModel(), "int4")
    with torch.enable_grad(), torch.autocast("cpu"):
        original(IDS)
        assert len(qfx.compare(original, model, IDS).layers) == 5


@pytest.mark.parametrize("is_training", [False, True])
def test_buffers_are_restored(is_training):
    class Averaging(Block):
        def __init__(self):
            super().__init__()
            self.register_buffer("average", torch.zeros(64))

        def forward(self, x):
            self.average = self.average + 1 if self.training else self.average.add_(1)
            return super().forward(x) + self.average

    original, model = create_model_pair(Averaging().train(is_training))
    qfx.explain(model, x := torch.randn(2, 64))
    assert qfx.compare(original, model, x).output_error < 0.01
    assert not original.average.any() and not model.average.any()
