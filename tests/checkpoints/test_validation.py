"""Every tensor and config field of a checkpoint is interpreted or named in an error, and published ones still load."""

import codecs
import json
import math

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file
from torch import nn
from transformers.pytorch_utils import Conv1D

import qfx
from qfx_cli.checkpoint import Checkpoint
from tests.checkpoints.common import assert_same_tensors, read_file, write_file
from tests.checkpoints.test_corruption import edit_header
from tests.checkpoints.test_pretrained import create_bert, create_mixtral
from tests.language_models import create_gpt2, create_llama
from tests.third_party import (
    assert_same_values,
    create_imported_weight,
    import_weights,
    load_checkpoint,
    load_reference_weights,
)

OPTIONS = {"kernels": "reference", "calibration": None}
UP_PROJ = "model.layers.0.mlp.up_proj"


def save_with_edit(model, directory, removed=(), added=None):
    model.save_pretrained(directory)
    tensors = load_file(directory / "model.safetensors")
    assert tensors.keys() >= set(removed)
    kept = {key: tensor.clone() for key, tensor in tensors.items() if key not in removed}
    save_file(kept | (added or {}), directory / "model.safetensors", {"format": "pt"})
    return directory


def load_with_qfx(directory, **options):
    return qfx.from_pretrained(directory, disable=True, **OPTIONS, **options)


def load_with_transformers(directory, model_class=transformers.AutoModelForCausalLM):
    return model_class.from_pretrained(directory, quantization_config=qfx.QfxConfig(**OPTIONS))


def write_checkpoint(directory, tensors, **quantization_config):
    save_file(tensors, directory / "model.safetensors")
    (directory / "config.json").write_text(json.dumps({"quantization_config": quantization_config}))
    return directory


@pytest.mark.parametrize("load", [load_with_qfx, load_with_transformers])
@pytest.mark.parametrize("key", [f"{UP_PROJ}.weight", "model.norm.weight", "lm_head.weight"])
def test_float_checkpoint_with_a_missing_weight_is_rejected(key, load, tmp_path):
    with pytest.raises(qfx.QfxError, match=rf"model\.safetensors: {key} is missing"):
        load(save_with_edit(create_llama(), tmp_path, [key]))


def test_only_a_whole_head_of_another_class_may_be_missing(tmp_path):
    original, classifier = create_bert(), transformers.BertForSequenceClassification
    for model in (
        load_with_transformers(save_with_edit(original, tmp_path), classifier),
        load_with_qfx(tmp_path, architectures=[classifier.__name__]),
    ):
        assert type(model.classifier.weight) is type(model.bert.pooler.dense.weight) is nn.Parameter
    save_with_edit(original, tmp_path, added={"classifier.weight": torch.ones(2, 64)})
    with pytest.raises(qfx.QfxError, match=r"classifier\.bias is missing"):
        load_with_transformers(tmp_path, classifier)
    save_with_edit(create_llama(), tmp_path, ["model.norm.weight"])
    for model_class in (transformers.AutoModel, transformers.AutoModelForSequenceClassification):
        with pytest.raises(qfx.QfxError, match=r"norm\.weight is missing"):
            load_with_transformers(tmp_path, model_class)


@pytest.mark.parametrize(
    "key",
    [
        f"{UP_PROJ}.weight_scale",
        f"{UP_PROJ}.bias",
        f"{UP_PROJ}.lora_A.weight",
        "model.layers.0.self_attn.q_norm.weight",
        "model.layers.9.input_layernorm.weight",
        "model.embed_norm.weight",
        "lm_head.bias",
        "norm.weight",
    ],
)
def test_tensor_that_the_model_would_ignore_is_rejected(key, tmp_path):
    with pytest.raises(qfx.QfxError, match=key):
        load_with_qfx(save_with_edit(create_llama(), tmp_path, added={key: torch.full((64,), 2.0)}))


@pytest.mark.parametrize(
    ("build", "keys"),
    [
        (create_llama, ["model.layers.0.self_attn.rotary_emb.inv_freq", "v_head.summary.weight"]),
        (create_gpt2, ["transformer.h.0.attn.bias", "transformer.h.0.attn.masked_bias"]),
        (create_bert, ["bert.pooler.dense.weight", "cls.seq_relationship.weight", "bert.embeddings.position_ids"]),
    ],
)
def test_obsolete_buffers_and_other_heads_are_ignored(build, keys, tmp_path):
    save_with_edit(original := build(), tmp_path, added={key: torch.ones(4) for key in keys})
    assert_same_tensors(load_with_qfx(tmp_path), qfx.quantize(original, **OPTIONS))


def test_head_of_a_class_without_a_base_model_may_be_missing(tmp_path):
    sizes = {"d_model": 48, "encoder_layers": 1, "decoder_layers": 1, "encoder_ffn_dim": 64, "decoder_ffn_dim": 64}
    transformers.WhisperModel(transformers.WhisperConfig(**sizes)).save_pretrained(tmp_path)
    model = load_with_transformers(tmp_path, transformers.WhisperForAudioClassification)
    assert type(model.projector.weight) is nn.Parameter and model.encoder.layers[0].fc1.weight.format == "int8"


def test_none_overrides_only_config_attributes(tmp_path):
    (original := create_llama()).config.eos_token_id = 5
    original.half().save_pretrained(tmp_path)
    omitted = dict.fromkeys(
        ["format", "dtype", "gguf_file", "cache_dir", "quantization_config", "device_map", "config"]
    )
    model = load_with_qfx(tmp_path, eos_token_id=None, **omitted)
    assert (model.config.eos_token_id, model.dtype, model.lm_head.weight.format) == (None, torch.float16, "int8")


def test_the_caller_may_drop_layers(tmp_path):
    assert len(load_with_qfx(save_with_edit(create_llama(), tmp_path), num_hidden_layers=1).model.layers) == 1


def test_gap_in_expert_indices_is_rejected(tmp_path):
    key = "model.layers.0.block_sparse_moe.experts.{}.w2.weight"
    save_with_edit(create_mixtral(), tmp_path, [key.format(3)], {key.format(11): torch.ones(64, 96)})
    with pytest.raises(qfx.QfxError, match="missing for index 3"):
        load_with_qfx(tmp_path)


@pytest.mark.parametrize(
    ("method", "scale_shape", "block_size"), [("tensor", (), None), ("row", (32,), None), ("block", (2, 2), [16, 32])]
)
@pytest.mark.parametrize("semantics", ["inverse", "multiplier", None])
def test_gptqmodel_fp8_scale_semantics(semantics, method, scale_shape, block_size, tmp_path):
    codes, scales = torch.randn(32, 64).to(torch.float8_e4m3fn), torch.rand(scale_shape) + 2
    config = {"weight_scale_method": method, "weight_block_size": block_size, "weight_scale_semantics": semantics}
    write_checkpoint(tmp_path, {"weight": codes, "weight_scale_inv": scales}, quant_method="fp8", **config)
    expanded = scales.repeat_interleave(16, 0).repeat_interleave(32, 1) if block_size else scales.view(-1, 1)
    expected = codes.float() * expanded if semantics == "multiplier" else codes.float() / expanded
    assert_same_values(qfx.load(nn.Linear(64, 32, bias=False), tmp_path).weight.dequantize(), expected)


def test_square_k_by_n_weight_loads_only_if_its_library_defines_the_axis_order(tmp_path):
    codes, scale = torch.randn(64, 64).to(torch.float8_e4m3fn), torch.tensor(4.0)
    groups = {"group_0": {"weights": {"type": "float"}}}
    for config in (
        {"quant_method": "fp8"},
        {"quant_method": "compressed-tensors", "format": "float-quantized", "config_groups": groups},
    ):
        write_checkpoint(tmp_path, {"weight": codes, "weight_scale": scale, "bias": torch.zeros(64)}, **config)
        with pytest.raises(qfx.QfxError, match=r"weight could be stored as \[N, K\] or as \[K, N\]"):
            qfx.load(Conv1D(64, 64), tmp_path)
    tensors = {"weight": codes, "weight_scale_inv": scale, "bias": torch.zeros(64)}
    write_checkpoint(tmp_path, tensors, quant_method="fp8", weight_scale_method="tensor")
    assert torch.equal(qfx.load(Conv1D(64, 64), tmp_path).weight.dequantize(), codes.float().T / 4)


PUBLISHED_FIELDS = [
    ("gptq-v1", transformers.GPTQConfig(4, group_size=32, sym=False, dataset="c4").to_dict()),
    ("gptq-v1", {"model_name_or_path": "a", "model_file_base_name": "b", "static_groups": False, "use_exllama": True}),
    ("gptq-v1", {"method": "gptq", "meta": {"uri": "a"}, "dynamic": {"-:a": {}, "+:b": {"bits": 8, "mse": 2.0}}}),
    ("gptq-v1", {"autoround_version": "0.4", "iters": 200, "extra_config": {"a": {"bits": 16, "data_type": "float"}}}),
    ("awq", transformers.AwqConfig(group_size=32).to_dict() | {"do_fuse": False, "exllama_config": {"version": 1}}),
    ("awq", {"group_size": 33}),  # the shapes of the scales determine the group size
    ("fp8", {"fmt": "float8_e4m3fn", "ignored_layers": ["lm_head"], "weight_per_tensor": False, "later_field": None}),
    ("mxfp4", transformers.Mxfp4Config().to_dict()),
]


@pytest.mark.parametrize(("name", "fields"), PUBLISHED_FIELDS)
def test_informational_config_fields_are_accepted(name, fields):
    (tensors, config), reference = load_checkpoint(name), load_reference_weights(name)
    for key, imported in import_weights(tensors, config | fields, reference).items():
        assert_same_values(create_imported_weight(imported).dequantize(), reference[key])


def create_group_config(**weights):
    return {"config_groups": {"group_0": {"weights": {"num_bits": 4, "group_size": 32, **weights}}}}


@pytest.mark.parametrize(
    ("name", "fields", "message"),
    [
        *((name, {"shift": 1}, r"quantization_config\.shift") for name in ("awq", "bnb-nf4", "ct-w4", "fp8", "mxfp4")),
        ("gptq-v1", {"spinquant_config": {"r1": True}}, "spinquant_config"),
        ("gptq-v1", {"dynamic": {"+:a": {"pack_dtype": "int8"}}}, r"dynamic\['\+:a'\]\.pack_dtype"),
        ("gptq-v1", {"extra_config": {"a": {"data_type": "mx_fp"}}}, "mx_fp"),
        ("gptq-v1", {"format": "gptq_v2"}, "several layouts"),
        ("gptq-v1-8bit", {"checkpoint_format": "gptq_v2"}, "symmetric zero points of gptq,"),
        ("fp8", {"weight_scale_semantics": "log2"}, "log2"),
        ("fp8", {"weight_block_size": [16, 33]}, "do not divide"),
        ("ct-w4", create_group_config(sub_block_structure=[1, 8]), r"group_0\.weights\.sub_block_structure"),
        ("ct-w4-asym", create_group_config(symmetric=True), "weight_zero_point is not zero"),
        ("ct-w8a8", create_group_config(group_size=-1), "num_bits is 4"),
    ],
)
def test_config_field_that_would_change_the_weights_is_named(name, fields, message):
    (tensors, config), reference = load_checkpoint(name), load_reference_weights(name)
    with pytest.raises(qfx.QfxError, match=message):
        import_weights(tensors, config | fields, reference)


def test_kv_cache_scales_of_float_layers_are_ignored(tmp_path):
    save_with_edit(original := create_llama(), tmp_path, added={"model.layers.0.self_attn.k_scale": torch.ones(1)})
    config = {"quant_method": "compressed-tensors", "kv_cache_scheme": {"num_bits": 8}}
    (tmp_path / "quantize_config.json").write_text(json.dumps(config))
    assert_same_tensors(load_with_qfx(tmp_path), qfx.quantize(original, **OPTIONS))


@pytest.mark.parametrize("format", [None, "int8", "int4", "mxfp4"])
def test_weight_that_overflows_float16_is_rejected(format, tmp_path):
    for magnitude in (4e4, 1e6):
        saved, model = nn.Linear(64, 16), nn.Linear(64, 16).half()
        saved.weight.data[3, 5] = magnitude
        qfx.save(qfx.quantize(saved, format, **OPTIONS) if format else saved, tmp_path)
        if magnitude > torch.finfo(torch.float16).max:
            with pytest.raises(qfx.QfxError, match=r"weight.* overflow the model's torch\.float16"):
                qfx.load(model, tmp_path)
        else:
            assert math.isclose(qfx.load(model, tmp_path).weight.dequantize()[3, 5], magnitude, rel_tol=0.25)


def test_transposed_view_loads_only_with_the_manifest_checksum(tmp_path):
    saved, path = qfx.quantize(nn.Linear(64, 64), **OPTIONS), tmp_path / "model.safetensors"
    saved.weight = nn.Parameter(saved.weight.T, requires_grad=False)
    qfx.save(saved, tmp_path)
    assert_same_tensors(qfx.load(nn.Linear(64, 64), tmp_path), saved)
    tensors, manifest = read_file(path)
    edit_header(path, lambda header: header["__metadata__"].update(qfx=json.dumps(manifest | {"notes": {"a": "b"}})))
    with pytest.raises(qfx.QfxError, match="qfx_sha256"):
        qfx.load(nn.Linear(64, 64), tmp_path)
    for stride in ([1, 64], [0, 1], [63, 1]):
        manifest["weights"]["weight"]["stride"] = stride
        write_file(path, tensors, manifest)
        with pytest.raises(qfx.QfxError, match="weight has stride"):
            qfx.load(nn.Linear(64, 64), tmp_path)


def test_meta_attribute_is_rejected_before_the_model_changes(tmp_path):
    qfx.save(nn.Linear(64, 16), tmp_path)
    model = nn.Linear(64, 16, device="meta")
    model.table = torch.ones(4, device="meta")
    with pytest.raises(qfx.QfxError, match="table is on the meta device"):
        qfx.load(model, tmp_path)
    assert model.weight.is_meta


@pytest.mark.parametrize("is_quantized", [False, True])
def test_json_files_may_have_a_byte_order_mark(is_quantized, tmp_path):
    original = qfx.quantize(create_llama(), **OPTIONS) if is_quantized else create_llama()
    original.generation_config = transformers.GenerationConfig(eos_token_id=[5, 7])
    original.save_pretrained(tmp_path, max_shard_size="80KB")
    for path in tmp_path.glob("*.json"):
        path.write_bytes(codecs.BOM_UTF8 + path.read_bytes().replace(b"\n", b"\r\n"))
    for model in (load_with_qfx(tmp_path), Checkpoint(str(tmp_path), {"device": "cpu", "disable": True}).load_model()):
        assert model.generation_config.eos_token_id == [5, 7] and model.name_or_path == str(tmp_path)
        assert not hasattr(model.config, "transformers_weights")
        assert_same_tensors(model, qfx.quantize(original, **OPTIONS))


@pytest.mark.parametrize("file_name", ["generation_config.json", "config.json"])
def test_generation_config_equals_that_of_transformers_and_can_be_saved(file_name, tmp_path):
    create_llama().save_pretrained(tmp_path)
    fields = json.loads((tmp_path / file_name).read_text()) | {"temperature": 0.5}  # invalid without `do_sample`
    (tmp_path / "generation_config.json").unlink()
    (tmp_path / file_name).write_text(json.dumps(fields))
    model, expected = load_with_qfx(tmp_path), transformers.AutoModelForCausalLM.from_pretrained(tmp_path)
    assert model.generation_config == expected.generation_config and model.generation_config.temperature == 0.5
    model.save_pretrained(tmp_path / "saved")


def test_malformed_generation_config_is_rejected(tmp_path):
    create_llama().save_pretrained(tmp_path)
    (tmp_path / "generation_config.json").write_text('{"eos_token_id": [5, 7],}')
    with pytest.raises(qfx.QfxError, match=r"generation_config\.json cannot be read"):
        load_with_qfx(tmp_path)
