"""Third-party checkpoints through `qfx.from_pretrained` and `qfx.load`, and models exported as compressed-tensors."""

import json
import shutil

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file
from torch import nn

import qfx
from qfx.checkpoints.importers import find_weights
from tests.helpers import assert_all_fused, assert_near, create_reference, get_statuses, get_tolerance
from tests.third_party import (
    CHECKPOINT_NAMES,
    THIRD_PARTY_DIRECTORY,
    assert_same_values,
    load_checkpoint,
    load_reference_weights,
)

MODEL_NAMES = [name for name in CHECKPOINT_NAMES if name != "moshi-q8"]
INPUT_IDS = torch.arange(12).view(2, 6)


def load_float_config(directory):
    config = transformers.AutoConfig.from_pretrained(directory)
    del config.quantization_config
    return config


def create_float_reference(name):
    """Loads the checkpoint with transformers, with each quantized weight replaced by its reference values."""
    (tensors, quantization), config = load_checkpoint(name), load_float_config(THIRD_PARTY_DIRECTORY / name)
    quantized_keys = {key for weight in find_weights(tensors, quantization).values() for key in weight.keys}
    state = {key: tensor.float() for key, tensor in tensors.items() if key not in quantized_keys}
    for key, values in load_reference_weights(name).items():
        if config.model_type == "gpt_oss":
            values = values.unflatten(0, (config.num_local_experts, -1))
        state[key] = values.mT.contiguous() if config.model_type in ("gpt2", "gpt_oss") else values
    model_type = getattr(transformers, config.architectures[0])
    return model_type.from_pretrained(None, config=config, state_dict=state, dtype=torch.float32)


def get_quantized_names(model):
    return {name for name, weight in model.named_parameters() if isinstance(weight, qfx.QuantizedTensor)}


def assert_same_model(model, reference):
    assert model.state_dict().keys() == reference.state_dict().keys()
    for name, weight in model.named_parameters():
        assert_same_values(
            weight.dequantize() if name in get_quantized_names(model) else weight, reference.get_parameter(name)
        )


@pytest.mark.parametrize("name", MODEL_NAMES)
def test_from_pretrained_matches_the_reference_and_fuses_every_linear(name, tmp_path):
    model, reference = (
        qfx.from_pretrained(THIRD_PARTY_DIRECTORY / name, dtype=torch.float32, disable=True),
        create_float_reference(name),
    )
    assert_same_model(model, reference)
    assert_near(model(INPUT_IDS).logits, reference(INPUT_IDS).logits, 0.04)
    quantized_element_count = sum(model.get_parameter(key).numel() for key in get_quantized_names(model))
    assert quantized_element_count == sum(values.numel() for values in load_reference_weights(name).values())
    layers = get_statuses(qfx.explain(model, INPUT_IDS))
    assert {layers[key] for key in get_quantized_names(model)} == {"fused"}
    qfx.save(model, tmp_path)
    with torch.device("meta"):
        saved, direct = (type(reference)(reference.config).eval() for _ in range(2))
    for loaded in (qfx.load(saved, tmp_path), qfx.load(direct, THIRD_PARTY_DIRECTORY / name)):
        assert get_quantized_names(loaded) == get_quantized_names(model)
        assert torch.equal(loaded(INPUT_IDS).logits, model(INPUT_IDS).logits)


def test_experts_in_activation_order_compile():
    model, x = (
        qfx.from_pretrained(THIRD_PARTY_DIRECTORY / "gptq-v1-mixtral", dtype=torch.float32, disable=True),
        torch.randn(2, 6, 64),
    )
    actual, expected = (source.model.layers[0].mlp for source in (model, create_float_reference("gptq-v1-mixtral")))
    assert actual.experts.gate_up_proj.packing.spec.column_order_count == 2
    assert_near(qfx.quantize_compile(actual)(x), expected(x), 3 * get_tolerance("int4"))
    (graph,) = qfx.explain(actual, x).graphs
    assert "grouped_linear" in graph.after and "qfx.dequantize" not in graph.after


def test_moshi_checkpoint_loads_into_a_plain_model():
    with torch.device("meta"):
        model = nn.Sequential(nn.Linear(64, 40, bias=False), nn.LayerNorm(40), nn.Linear(40, 24, bias=False))
    qfx.load(model, THIRD_PARTY_DIRECTORY / "moshi-q8")
    for key, values in load_reference_weights("moshi-q8").items():
        assert_same_values(model.get_parameter(key).dequantize(), values)
    assert_all_fused(qfx.explain(model, torch.randn(3, 64)))


def copy_with_edit(name, directory, edit):
    shutil.copytree(THIRD_PARTY_DIRECTORY / name, directory, dirs_exist_ok=True)
    edit(tensors := load_checkpoint(name)[0])
    save_file(tensors, directory / "model.safetensors", {"format": "pt"})
    return directory


def iterate_loaders(directory):
    yield lambda: qfx.from_pretrained(directory, dtype=torch.float32, disable=True)
    yield lambda: qfx.load(
        transformers.AutoModelForCausalLM.from_config(load_float_config(directory), dtype=torch.float32), directory
    )


@pytest.mark.parametrize(
    ("name", "scale"),
    [("fp8", "weight_scale_inv"), ("ct-w8a8", "weight_scale"), ("gptq-v1", "scales"), ("bnb-int8", "SCB")],
)
def test_codes_without_scales_are_rejected(name, scale, tmp_path):
    copy_with_edit(name, tmp_path, lambda tensors: tensors.pop(f"model.layers.0.mlp.up_proj.{scale}"))
    for load in iterate_loaders(tmp_path):
        with pytest.raises(qfx.QfxError, match=r"model\.safetensors.*mlp\.up_proj"):
            load()


def test_autogptq_zero_biases_are_dropped(tmp_path):
    key = "model.layers.0.mlp.up_proj.bias"
    for load in iterate_loaders(
        copy_with_edit("gptq-v1", tmp_path, lambda tensors: tensors.update({key: torch.zeros(96)}))
    ):
        assert_same_model(load(), create_float_reference("gptq-v1"))
    copy_with_edit("gptq-v1", tmp_path, lambda tensors: tensors.update({key: torch.ones(96)}))
    with pytest.raises(qfx.QfxError, match=key):
        load()


def create_tiny_model(kind="llama", **changes):
    config = load_float_config(
        THIRD_PARTY_DIRECTORY / {"llama": "fp8", "mixtral": "fp8-mixtral", "gpt_oss": "mxfp4"}[kind]
    )
    config.update({"vocab_size": 300, **changes})
    return transformers.AutoModelForCausalLM.from_config(config, dtype=torch.float32).eval()


EXPORT_MODEL_FACTORIES = {
    "int8": lambda: qfx.quantize(create_tiny_model(tie_word_embeddings=True)),
    "int4z": lambda: qfx.quantize(create_tiny_model(), "int4z", calibration=[INPUT_IDS], skip="o_proj"),
    "mixed": lambda: qfx.quantize(
        create_tiny_model(), "int4z", calibration=None, overrides={"down_proj": {"format": "int8", "group_size": 32}}
    ),
    "experts": lambda: qfx.quantize(create_tiny_model("mixtral"), "int4s", group_size=32, calibration=None),
    "imported": lambda: qfx.from_pretrained(THIRD_PARTY_DIRECTORY / "ct-w8-asym", dtype=torch.float32, disable=True),
}


@pytest.mark.parametrize("kind", EXPORT_MODEL_FACTORIES)
def test_an_export_has_the_same_values(kind, tmp_path):
    model = EXPORT_MODEL_FACTORIES[kind]()
    config = model.config.to_json_string()
    qfx.export_compressed_tensors(model, tmp_path)
    assert model.config.to_json_string() == config
    loaded = qfx.from_pretrained(tmp_path, dtype=torch.float32, disable=True)
    assert get_quantized_names(loaded) == get_quantized_names(model) - {"model.embed_tokens.weight", "lm_head.weight"}
    for actual, expected in zip(
        create_reference(loaded).parameters(), create_reference(model).parameters(), strict=True
    ):
        assert torch.equal(actual, expected)
    ignored = json.loads((tmp_path / "config.json").read_text())["quantization_config"]["ignore"]
    assert "lm_head" in ignored and ("model.layers.0.self_attn.o_proj" in ignored) == (kind == "int4z")


@pytest.mark.parametrize("name", ["ct-w4", "ct-w4-asym", "ct-w8-asym"])
def test_an_export_has_the_bytes_that_compressed_tensors_wrote(name, tmp_path):
    qfx.export_compressed_tensors(qfx.from_pretrained(THIRD_PARTY_DIRECTORY / name, disable=True), tmp_path)
    actual, expected = load_file(tmp_path / "model.safetensors"), load_checkpoint(name)[0]
    assert actual.keys() == expected.keys()
    for key, tensor in expected.items():  # a row's scale is repeated for each of its groups
        assert actual[key].dtype == tensor.dtype and (actual[key] == tensor).all(), key


@pytest.mark.parametrize("kind", EXPORT_MODEL_FACTORIES)
def test_compressed_tensors_reads_an_export(kind, tmp_path):
    pytest.importorskip("compressed_tensors")
    model = EXPORT_MODEL_FACTORIES[kind]()
    qfx.export_compressed_tensors(model, tmp_path)
    served, info = transformers.AutoModelForCausalLM.from_pretrained(
        tmp_path, dtype=torch.float32, output_loading_info=True
    )
    assert not any(info.values())
    assert_near(served(INPUT_IDS).logits, create_reference(model)(INPUT_IDS).logits, 1e-6)


def test_int4_is_rounded_again_only_on_request(tmp_path):
    model = qfx.quantize(create_tiny_model(), "int4", calibration=None)
    with pytest.raises(qfx.QfxError, match=r"q_proj\.weight is int4.*'int4z'"):
        qfx.export_compressed_tensors(model, tmp_path / "out")
    assert not (tmp_path / "out").exists()
    with pytest.warns(qfx.QfxWarning, match="rounded 7 int4 weights again") as caught:
        qfx.export_compressed_tensors(model, tmp_path, requantize="int4z")
    loaded = qfx.from_pretrained(tmp_path, disable=True)
    pairs = [
        [source.get_parameter(name).dequantize() for source in (loaded, model)] for name in get_quantized_names(loaded)
    ]
    worst = max((new - old).norm() / old.norm() for new, old in pairs)
    assert worst < 0.1 and any(f"{worst:.1%}" in str(warning.message) for warning in caught)


def test_weights_that_cannot_be_packed_warn_or_raise(tmp_path):
    model = qfx.quantize(create_tiny_model("gpt_oss"), skip="*_bias")
    with pytest.warns(qfx.QfxWarning, match="gate_up_proj and 1 more in float"):
        qfx.export_compressed_tensors(model, tmp_path)
    key = "model.layers.0.mlp.experts.down_proj"
    assert torch.equal(load_file(tmp_path / "model.safetensors")[key], model.get_parameter(key).dequantize())
    unsupported_models = {
        "nf4": qfx.quantize(create_tiny_model(), "nf4", calibration=None),
        "no linear": create_tiny_model(),
        "Linear": nn.Linear(8, 8),
    }
    for message, unsupported in unsupported_models.items():
        with pytest.raises(qfx.QfxError, match=message):
            qfx.export_compressed_tensors(unsupported, tmp_path)
