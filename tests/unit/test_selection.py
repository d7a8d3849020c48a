"""Which weights `qfx.quantize` selects, in which formats, and how it validates its arguments."""

import gc
import types
import warnings
import weakref

import pytest
import torch
from torch import nn
from transformers.pytorch_utils import Conv1D

import qfx
from qfx.quantization.reasons import Reason
from tests.helpers import TinyLanguageModel, assert_unchanged, snapshot_parameters


def get_formats(model):
    return {name: getattr(weight, "format", None) for name, weight in model.named_parameters() if weight.ndim > 1}


def get_float_names(model):
    return [name for name, format in get_formats(model).items() if format is None]


@pytest.mark.parametrize("entry_point", [qfx.quantize, qfx.quantize_compile])
def test_the_model_keeps_its_identity_class_and_keys(entry_point):
    model = TinyLanguageModel()
    keys = list(model.state_dict())
    assert entry_point(model) is model
    assert type(model) is TinyLanguageModel and list(model.state_dict()) == keys
    assert set(get_formats(model).values()) == {"int8"}
    assert model.lm_head.weight is model.embed.weight


@pytest.mark.parametrize("tied", [True, False])
def test_embedding_and_head_take_int8_under_int4(tied):
    model = qfx.quantize(TinyLanguageModel(tied=tied), "int4")
    assert model.embed.weight.format == model.lm_head.weight.format == "int8"
    assert model.layers[0].up.weight.format == "int4"


def test_the_first_matching_override_wins():
    overrides = {"lm_head": "int4", "layers.1.down": {"group_size": 32}, "*.down": "int8"}
    model = qfx.quantize(TinyLanguageModel(), "int4", group_size=128, overrides=overrides)
    weights = [model.embed, model.layers[0].up, model.layers[0].down, model.layers[1].down]
    actual = [(layer.weight.format, layer.weight.packing.spec.group_size) for layer in weights]
    assert actual == [("int4", 128), ("int4", 128), ("int8", 128), ("int4", 32)]


@pytest.mark.parametrize("format", ["int4", "nf4", "fp4"])
def test_double_quant_follows_the_main_format(format):
    overrides = {"0.down": {"group_size": 32}, "1.up": "mxfp4", "1.down": {"double_quant": False}}
    model = qfx.quantize(TinyLanguageModel(), format, double_quant=True, overrides=overrides)
    specs = [weight.packing.spec for weight in model.parameters() if weight.ndim == 2]
    assert [spec.format_name for spec in specs] == ["int8", format, format, "mxfp4", format]
    assert [spec.scale_type for spec in specs] == ["float32", "int8", "int8", "e8m0", "bfloat16"]


def test_patterns_match_whole_name_components():
    model = qfx.quantize(TinyLanguageModel(depth=12), skip=["layers.1"])
    assert get_float_names(model) == ["layers.1.up.weight", "layers.1.down.weight"]
    projections = nn.ModuleDict({name: nn.Linear(8, 8) for name in ("kv_proj", "qkv_proj", "a[0]", "a0")})
    assert get_float_names(qfx.quantize(projections, skip=["kv_proj", "a[0]"])) == ["kv_proj.weight", "a[0].weight"]


def test_skipping_either_name_of_a_tied_weight_keeps_the_tie():
    model = qfx.quantize(TinyLanguageModel(), skip="lm_head")
    assert get_float_names(model) == ["embed.weight"] and model.lm_head.weight is model.embed.weight


def test_a_later_call_keeps_codes_and_skipped_weights():
    model = qfx.quantize(TinyLanguageModel(), "int4", skip="layers.0.up")
    before = model.layers[1].up.weight.dequantize()
    qfx.quantize(model, "int8", kernels="reference")
    assert torch.equal(model.layers[1].up.weight.dequantize(), before)
    assert get_float_names(model) == ["layers.0.up.weight"]
    layer = qfx.explain(model, torch.tensor([1])).layers[-1]
    assert layer.kernels == "reference" and "already int4" in layer.reason
    qfx.quantize(model, skip="embed")
    assert "already int8" in qfx.explain(model, torch.tensor([1])).layers[0].reason
    assert get_float_names(qfx.quantize(model, overrides={"layers.0.up": "int8"})) == []


def test_conv1d_is_grouped_along_its_input_axis():
    layer = Conv1D(64, 64)
    layer.weight.copy_(torch.randn(64, 64) * torch.logspace(-3, 3, 64))  # one magnitude per output
    values = layer.weight.clone()
    errors = qfx.quantize(layer).weight.dequantize() - values
    assert (errors.norm(dim=0) < 0.02 * values.norm(dim=0)).all()


def test_routers_stay_float():
    model = nn.ModuleDict({"gate": nn.Linear(64, 4), "experts": nn.ModuleList(nn.Linear(64, 64) for _ in range(4))})
    assert get_float_names(qfx.quantize(model)) == ["gate.weight"]


def test_peft_adapters_stay_trainable():
    layer = nn.ModuleDict({"base_layer": nn.Linear(64, 64), "lora_A": nn.ModuleDict({"default": nn.Linear(64, 4)})})
    layer.adapter_layer_names = ("lora_A", "lora_B")
    assert get_float_names(qfx.quantize(layer)) == ["lora_A.default.weight"]


def test_float_storage_is_freed():
    model = TinyLanguageModel()
    storages = [weakref.ref(weight.untyped_storage()) for weight in model.parameters() if weight.ndim == 2]
    assert all(storage() is not None for storage in storages)
    qfx.quantize(model)
    gc.collect()
    assert all(storage() is None for storage in storages)


def test_dequantize_restores_plain_tied_parameters():
    model = qfx.quantize_compile(TinyLanguageModel())
    values = model.embed.weight.dequantize()
    assert qfx.dequantize(model) is model
    assert {type(weight) for weight in model.parameters()} == {nn.Parameter}
    assert model.lm_head.weight is model.embed.weight and torch.equal(model.embed.weight, values)
    assert not any("forward" in module.__dict__ for module in model.modules())


@pytest.mark.parametrize(
    ("create_layer", "message"),
    [
        (lambda: nn.Conv2d(256, 256, 3), "overlapping windows"),
        (lambda: nn.Embedding(1024, 256, max_norm=1.0), "max_norm"),
        (lambda: nn.LazyLinear(8), "lazy"),
        (lambda: nn.utils.parametrizations.weight_norm(nn.Linear(512, 512)), "example_inputs"),
    ],
)
def test_large_float_weights_warn(create_layer, message):
    with pytest.warns(qfx.QfxWarning, match=rf"left 1\..*{message}"):
        qfx.quantize(nn.Sequential(nn.Linear(8, 8), create_layer()))


def test_a_model_without_weights_warns_but_a_skipped_weight_does_not():
    with pytest.warns(qfx.QfxWarning, match="no weight"):
        qfx.quantize(nn.ReLU())
    with warnings.catch_warnings():
        warnings.simplefilter("error", qfx.QfxWarning)
        qfx.quantize(nn.Sequential(nn.Linear(8, 8), nn.Linear(512, 512)), skip="1")


INVALID_ARGUMENTS = [
    ({"format": "int3"}, "unknown format: 'int3'; choose from int8, int4"),
    ({"format": 4}, "unknown format: 4"),
    ({"format": "int4", "group_size": 48}, "bad group_size 48: int4 takes 32, 64, 128"),
    ({"format": "mxfp4", "group_size": 64}, "bad group_size 64: mxfp4 takes 32"),
    ({"double_quant": True}, "does not apply to int8; it shrinks the scales of int4, nf4, fp4"),
    ({"format": "mxfp4", "double_quant": True}, "does not apply to mxfp4"),
    ({"format": "nf4", "double_quant": "yes"}, "must be True or False"),
    ({"overrides": {"up": {"format": "fp8", "double_quant": True}}}, r"in overrides\['up'\] does not apply to fp8"),
    ({"group_size": 0}, "bad group_size 0"),
    ({"group_size": 64.0}, "bad group_size 64.0"),
    ({"kernels": "cuda"}, "unknown kernels: 'cuda'"),
    ({"activations": "int4"}, "unknown activations"),
    ({"skip": ["layers.0.dwn"]}, r"'layers.0.dwn' matches no weight.*: layers.0.down.weight"),
    ({"skip": [3]}, "skip takes name patterns"),
    ({"overrides": ["up"]}, "overrides must map"),
    ({"overrides": {"up": "int2"}}, r"unknown format in overrides\['up'\]"),
    ({"overrides": {"up": {"bits": 4}}}, "unknown key 'bits'"),
    ({"overrides": {"upp": "int4"}}, "overrides pattern 'upp' matches no weight"),
    ({"mode": "fastest"}, "unknown mode 'fastest'"),
    ({"groupsize": 64}, "unknown argument 'groupsize'"),
    ({"options": {"no_such": 1}}, "unknown option 'no_such'"),
    ({"options": {"format": "int4"}}, "as arguments"),
]


@pytest.mark.parametrize(("keywords", "message"), INVALID_ARGUMENTS)
def test_invalid_arguments_raise_and_leave_the_model_unchanged(keywords, message):
    model = TinyLanguageModel()
    before = snapshot_parameters(model)
    with pytest.raises(qfx.QfxError, match=message):
        qfx.quantize_compile(model, **keywords)
    assert_unchanged(model, before)


@pytest.mark.parametrize(("value", "description"), [(torch.nan, "NaN"), (-torch.inf, "inf"), (3e38, "a value beyond")])
def test_an_out_of_range_weight_raises_and_leaves_the_model_unchanged(value, description):
    model = TinyLanguageModel()
    model.layers[1].down.weight[3, 5] = value
    before = snapshot_parameters(model)
    with pytest.raises(qfx.QfxError, match=f"layers.1.down.weight holds {description}"):
        qfx.quantize_compile(model)
    assert_unchanged(model, before)


def test_triton_on_a_cpu_needs_the_interpreter(monkeypatch):
    monkeypatch.delenv("TRITON_INTERPRET", raising=False)
    model = TinyLanguageModel()
    before = snapshot_parameters(model)
    with pytest.raises(qfx.QfxError, match="kernels='triton' cannot run"):
        qfx.quantize(model, kernels="triton")
    assert_unchanged(model, before)


def test_a_non_module_raises():
    with pytest.raises(qfx.QfxError, match=r"must be a torch\.nn\.Module, but is a dict"):
        qfx.quantize({})
    pipeline = types.SimpleNamespace(unet=nn.Linear(4, 4), scheduler=object(), text_encoder=nn.Linear(4, 4))
    with pytest.raises(qfx.QfxError, match=r"one at a time: model\.unet, model\.text_encoder$"):
        qfx.quantize_compile(pipeline)


@pytest.mark.parametrize("device", ["mps", "xpu"])
def test_other_devices_take_the_reference_path(device):
    assert qfx.kernels.choose_kernel_backend("auto", torch.device(device)) == "reference"


@pytest.mark.parametrize("reason", Reason)
def test_every_reason_is_decoded_from_its_message(reason):
    assert Reason.from_message(reason.value.format("'layers.0'", 7)) is reason


@pytest.mark.parametrize(
    ("message", "expected"),
    [
        ("it matches the skip pattern 'lm_head'", Reason.SKIPPED),
        ("no call has shown how it is used; pass example_inputs= that reach it", Reason.UNKNOWN_USAGE),
        ("no linear op reads it directly", Reason.NOT_LINEAR),
        ("it routes tokens to experts, where a small error picks another expert", Reason.ROUTER),
        ("it is an adapter, which is meant to be trained", Reason.ADAPTER),
        ("it is already sharded; quantize before sharding, whatever overrides says", Reason.SHARDED),
        ("a message from a later release", None),
        ("", None),
    ],
)
def test_messages_in_existing_files_keep_their_meaning(message, expected):
    assert Reason.from_message(message) is expected
