"""In-memory models that torchao or bitsandbytes has quantized, and qfx's formats through torchao's `quantize_`."""

import copy
import sys

import accelerate
import pytest
import torch
import transformers
from torch import nn
from torchao import quantization as ao

import qfx
from tests.helpers import Block, TinyLanguageModel, assert_all_fused, assert_near, get_statuses, get_tolerance
from tests.third_party import THIRD_PARTY_DIRECTORY, assert_same_values, load_reference_weights

ROW, GROUP, ASYMMETRIC = ao.PerRow(), ao.PerGroup(32), ao.MappingType.ASYMMETRIC
TORCHAO_CONFIGS = {
    "int8": lambda: ao.Int8WeightOnlyConfig(set_inductor_config=False),
    "int8 groups": lambda: ao.Int8WeightOnlyConfig(granularity=GROUP, set_inductor_config=False),
    "int8 tensor": lambda: ao.Int8WeightOnlyConfig(granularity=ao.PerTensor(), set_inductor_config=False),
    "int4z": lambda: ao.IntxWeightOnlyConfig(torch.int4, GROUP),
    "int4z asymmetric": lambda: ao.IntxWeightOnlyConfig(torch.int4, GROUP, ASYMMETRIC),
    "int4z of 2 bits": lambda: ao.IntxWeightOnlyConfig(torch.int2, ao.PerAxis(0), ASYMMETRIC),
    "int8z of 6 bits": lambda: ao.IntxWeightOnlyConfig(torch.int6, GROUP, ASYMMETRIC),
    "fp8": lambda: ao.Float8WeightOnlyConfig(set_inductor_config=False),
}


def quantize_with_torchao(model, variant):
    if variant in TORCHAO_CONFIGS:
        ao.quantize_(model, TORCHAO_CONFIGS[variant]())
        return {name: weight.dequantize() for name, weight in model.named_parameters() if weight.ndim == 2}
    for layer in model.children():
        layer.weight = nn.Parameter(ao.to_nf4(layer.weight, 64, 32), requires_grad=False)
    return {name: weight.get_original_weight() for name, weight in model.named_parameters() if weight.ndim == 2}


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("variant", [*TORCHAO_CONFIGS, "ao_nf4_{}"])
def test_torchao_weights_keep_their_values(variant, dtype):
    model = Block().to(dtype)
    values = quantize_with_torchao(model, variant)
    qfx.quantize(model, "int4", kernels="reference")
    for name, expected in values.items():
        weight = model.get_parameter(name)
        assert weight.format == variant.split()[0].format(str(dtype).removeprefix("torch."))
        assert weight.dtype == dtype and torch.equal(weight.dequantize(), expected)
    assert "not recognized" not in repr(model)


def test_torchao_model_compiles_to_qfx_kernels():
    model, x = Block(), torch.randn(5, 64)
    quantize_with_torchao(model.up, "int4z asymmetric")
    model.down.weight = nn.Parameter(ao.to_nf4(model.down.weight, 64, 32), requires_grad=False)
    expected = model(x)
    assert_near(qfx.quantize_compile(model)(x) - x, expected - x, 2 * get_tolerance("int4"))
    report = qfx.explain(model, x)
    assert_all_fused(report)
    assert "qfx_int4z" in report.graphs[0].code and "qfx_ao_nf4" in report.graphs[0].code


def test_torchao_experts_blocks_and_smoothing():
    model, x = nn.ModuleDict({"smoothed": nn.Linear(64, 32), "blocks": nn.Linear(256, 256)}), torch.randn(3, 64)
    model.experts = nn.Parameter(ao.Float8Tensor.from_hp(torch.randn(3, 24, 64)), requires_grad=False)
    blocks = ao.Float8Tensor.from_hp(model.blocks.weight, granularity=ao.PerBlock((128, 128)))
    model.blocks.weight = nn.Parameter(blocks, requires_grad=False)
    quantize_with_torchao(model.smoothed, "int8")
    model.smoothed.weight.act_pre_scale = torch.rand(64) + 0.5
    experts, smoothed = model.experts.dequantize(), model.smoothed(x)
    qfx.quantize(model)
    assert (model.experts.format, model.blocks.weight.format) == ("fp8", "fp8")
    assert torch.equal(model.experts.dequantize(), experts)
    assert torch.equal(model.blocks.weight.dequantize(), blocks.dequantize())
    assert_near(model.smoothed(x), smoothed, get_tolerance())


def test_skipped_and_unknown_torchao_weights_stay_and_are_reported():
    model, x = nn.Sequential(*(nn.Linear(64, 64) for _ in range(4))), torch.randn(2, 64)
    quantize_with_torchao(model[:2], "int8")
    ao.quantize_(model[2], ao.Float8WeightOnlyConfig(torch.float8_e5m2, set_inductor_config=False))
    qfx.quantize(model, skip="1")
    class_names = [type(layer.weight).__name__ for layer in model]
    assert class_names == ["QuantizedTensor", "Int8Tensor", "Float8Tensor", "QuantizedTensor"]
    assert list(get_statuses(qfx.explain(model, x)).values()) == ["fused", "float", "float", "fused"]


@pytest.fixture
def bnb(monkeypatch):
    with monkeypatch.context() as patch:
        patch.setitem(sys.modules, "kernels", None)  # otherwise the import downloads a kernel
        return pytest.importorskip("bitsandbytes")


def test_failed_quantize_restores_third_party_layers(bnb):
    model = nn.Sequential(bnb.nn.LinearNF4(64, 64).to("cpu"), nn.Linear(64, 64), nn.Linear(64, 64))
    quantize_with_torchao(model[1], "int8")
    model[2].weight[0, 0] = torch.nan
    x, before = torch.randn(2, 64), list(model.parameters())
    expected = model[:2](x)
    with pytest.raises(qfx.QfxError, match=r"2\.weight"):
        qfx.quantize(model)
    assert all(actual is original for actual, original in zip(model.parameters(), before, strict=True))
    assert type(model[0]) is bnb.nn.LinearNF4 and torch.equal(model[:2](x), expected)


@pytest.mark.parametrize("name", ["bnb-nf4-nested", "bnb-fp4", "bnb-int8", "bnb-nf4-gpt2"])
def test_bitsandbytes_transformers_model_is_imported(bnb, name, tmp_path):
    model, ids = (
        transformers.AutoModelForCausalLM.from_pretrained(THIRD_PARTY_DIRECTORY / name, device_map="cpu"),
        torch.arange(9)[None],
    )
    for module in model.modules():
        module.support_avx512bf16_for_cpu = False  # that kernel takes only some shapes
    expected = model(ids).logits
    qfx.quantize(model, skip=["lm_head", "wpe" if "gpt2" in name else "embed_tokens"])
    for key, values in load_reference_weights(name).items():
        assert_same_values(model.get_parameter(key).dequantize(), values.T if "gpt2" in name else values)
    assert not any(type(module).__module__.startswith("bitsandbytes") for module in model.modules())
    layers = get_statuses(qfx.explain(model, ids))
    assert {layers[key] for key in load_reference_weights(name)} == {"fused"}
    assert_near(model(ids).logits, expected, 0.05 if "int8" in name else 0.02)  # kernels round activations
    qfx.save(model.to(torch.float32), tmp_path)  # transformers raises when casting a bitsandbytes model
    reloaded = transformers.AutoModelForCausalLM.from_pretrained(tmp_path)
    assert torch.equal(reloaded(ids).logits, model(ids).logits)


def test_bitsandbytes_layers_are_imported_after_a_forward_pass(bnb):
    """A forward pass moves the int8 scales, and may repack 4-bit codes."""
    linear_4bit, linear_8bit = bnb.nn.LinearNF4(128, 64), bnb.nn.Linear8bitLt(64, 32, has_fp16_weights=False)
    model = nn.Sequential(bnb.nn.EmbeddingFP4(10, 128), linear_4bit, linear_8bit).to("cpu")
    values = [bnb.functional.dequantize_4bit(layer.weight.data, layer.weight.quant_state) for layer in model[:2]]
    values.append(bnb.functional.int8_vectorwise_dequant(linear_8bit.weight.data, linear_8bit.weight.SCB))
    linear_8bit(torch.randn(2, 64))
    accelerate.hooks.add_hook_to_module(linear_8bit, accelerate.hooks.ModelHook())  # as with a device_map
    linear_4bit.weight.data, _ = bnb.functional._convert_weight_packed_for_cpu(
        linear_4bit.weight.data, linear_4bit.weight.quant_state
    )
    qfx.quantize(model)
    assert [type(layer) for layer in model] == [nn.Embedding, nn.Linear, nn.Linear]
    for layer, expected, bound in zip(model, values, (0, 2**-8, 1e-7), strict=True):  # its scales became bfloat16
        assert_near(layer.weight.dequantize(), expected, bound)
    assert_all_fused(qfx.explain(model, torch.arange(4)))
    assert list(model.state_dict()) == ["0.weight", "1.weight", "1.bias", "2.weight", "2.bias"]
    model.load_state_dict(model.state_dict())


def test_torchao_quantize_accepts_a_qfx_config():
    model, ids = TinyLanguageModel(depth=1, tied=False), torch.arange(6)
    expected = qfx.quantize(copy.deepcopy(model), "nf4", group_size=32, skip=["embed", "lm_head"])
    config = qfx.TorchAoConfig("nf4", group_size=32)
    ao.quantize_(model, config, lambda module, name: name.endswith(("up", "down")))
    assert model.layers[0].up.weight.format == "nf4" and torch.equal(model(ids), expected(ids))
    ao.quantize_(model, ao.FqnToConfig({"embed.weight": config, "lm_head": qfx.TorchAoConfig()}), None)
    assert [weight.format for weight in model.parameters() if weight.ndim == 2] == ["nf4", "nf4", "nf4", "int8"]
    assert_all_fused(qfx.explain(model, ids))


def test_torchao_config_validates_arguments_and_layers():
    with pytest.raises(qfx.QfxError, match="group_size"):
        qfx.TorchAoConfig("int4", group_size=7)
    for layer, message in ((nn.LayerNorm(8), "no matrix"), (nn.Conv1d(4, 4, 3), "convolution")):
        with pytest.raises(qfx.QfxError, match=message):
            ao.quantize_(layer, qfx.TorchAoConfig(), lambda *_: True)
