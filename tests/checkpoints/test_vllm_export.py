"""Checks exports against a model of the rules by which vLLM 0.33 finds each layer's scheme in the config."""

import json

import pytest
import torch
import transformers
from safetensors.torch import load_file

import qfx
from qfx.interop.vllm import get_merge_key
from tests.helpers import create_reference

pytestmark = pytest.mark.filterwarnings("ignore:qfx (stores|rounded|exported)")

SIZES = {"vocab_size": 300, "hidden_size": 128, "num_hidden_layers": 2, "num_attention_heads": 4, "head_dim": 32}
EXPERT_OPTIONS = {"num_local_experts": 2, "num_experts_per_tok": 1, "num_key_value_heads": 2}
CONFIG_OPTIONS = {
    "llama": {"intermediate_size": 256, "num_key_value_heads": 2},
    "mixtral": {"intermediate_size": 96, **EXPERT_OPTIONS},  # its down projections need smaller groups
    "qwen3_moe": {"moe_intermediate_size": 128, **EXPERT_OPTIONS},
    "gpt_oss": {"intermediate_size": 128, **EXPERT_OPTIONS},
}
MERGED_LINEARS = {"qkv_proj": ("q_proj", "k_proj", "v_proj"), "gate_up_proj": ("gate_proj", "up_proj")}


def create_model(kind):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(kind, **SIZES, **CONFIG_OPTIONS[kind])
    return transformers.AutoModelForCausalLM.from_config(config, dtype=torch.float32).eval()


def look_up_scheme(config, shard_names):
    """Returns the scheme of the layer that vLLM merges from `shard_names`, or None for a float layer."""
    (is_ignored,) = {name in config["ignore"] for name in shard_names}  # vLLM raises if they differ
    schemes = {target: group["weights"] for group in config["config_groups"].values() for target in group["targets"]}
    if is_ignored:
        return None
    return schemes[shard_names[0]] if schemes.keys() >= set(shard_names) else schemes.get("Linear")


def look_up_schemes(config, module_name):
    """Returns the schemes with which vLLM's releases read the checkpoint's `module_name`."""
    if ".experts." in module_name:  # expert 0 decides; older releases use the first naming for every model
        experts_name = module_name.partition(".experts.")[0] + ".experts"
        names = ("gate_proj", "up_proj", "down_proj", "w1", "w2", "w3")
        return [look_up_scheme(config, [f"{experts_name}.0.{name}"]) for name in names]
    parent_name, _, name = module_name.rpartition(".")
    shards = next((shards for shards in MERGED_LINEARS.values() if name in shards), [name])
    return [look_up_scheme(config, [f"{parent_name}.{shard}".lstrip(".") for shard in shards])]


def describe_stored_scheme(tensors, module_name):
    if f"{module_name}.weight_packed" not in tensors:
        return None
    column_count = int(tensors[f"{module_name}.weight_shape"][1])
    return {
        "num_bits": 32 * tensors[f"{module_name}.weight_packed"].shape[1] // column_count,
        "group_size": column_count // tensors[f"{module_name}.weight_scale"].shape[1],
        "symmetric": f"{module_name}.weight_zero_point" not in tensors,
    }


def assert_vllm_reads_each_layer_as_stored(directory):
    config = json.loads((directory / "config.json").read_text())["quantization_config"]
    tensors = load_file(directory / "model.safetensors")
    for key, tensor in tensors.items():
        module_name, _, suffix = key.rpartition(".")
        if tensor.ndim == 3 or (tensor.ndim == 2 and suffix in ("weight", "weight_packed")):
            module_name = key if tensor.ndim == 3 else module_name
            stored = describe_stored_scheme(tensors, module_name)
            for scheme in look_up_schemes(config, module_name):
                if scheme is not None and stored is not None:
                    group_size = scheme["group_size"] or int(tensors[f"{module_name}.weight_shape"][1])
                    scheme = {name: scheme[name] for name in stored} | {"group_size": group_size}
                assert scheme == stored, key


@pytest.mark.parametrize(
    "options",
    [
        {"format": "int4s"},
        {"format": "int4s", "double_quant": True},
        {"format": "int4s", "overrides": {"o_proj": "int8"}},
        {"format": "int4s", "skip": "*.1.mlp.*"},
        {"format": "int8", "overrides": {"*.0.mlp.*_proj": "int4z"}},
        {"format": "int4s", "bits": 6.5},
    ],
    ids=str,
)
@pytest.mark.parametrize("kind", CONFIG_OPTIONS)
def test_vllm_reads_each_layer_with_its_stored_scheme(kind, options, tmp_path):
    model = qfx.quantize(create_model(kind), calibration=None, **options)
    qfx.export_compressed_tensors(model, tmp_path)
    assert_vllm_reads_each_layer_as_stored(tmp_path)
    loaded = qfx.from_pretrained(tmp_path, dtype=torch.float32, disable=True)
    actual, expected = (create_reference(module).state_dict() for module in (loaded, model))
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


@pytest.mark.parametrize(
    ("kind", "options", "message"),
    [
        ("llama", {"overrides": {"v_proj": "int8"}}, r"q_proj\.weight is symmetric 4-bit.*v_proj\.weight is .* 8-bit"),
        ("llama", {"overrides": {"k_proj": "int4z"}}, r"k_proj\.weight is asymmetric"),
        ("llama", {"overrides": {"up_proj": {"format": "int4s", "group_size": 32}}}, "up_proj.*group_size=32"),
        ("llama", {"skip": "q_proj"}, r"q_proj\.weight is float"),
        ("mixtral", {"overrides": {"down_proj": "int8"}}, r"experts\.down_proj is symmetric 8-bit"),
        ("qwen3_moe", {"skip": "gate_up_proj"}, r"experts\.gate_up_proj is float"),
    ],
)
def test_merged_layers_of_different_schemes_are_rejected(kind, options, message, tmp_path):
    model = qfx.quantize(create_model(kind), "int4s", calibration=None, **options)
    with pytest.raises(qfx.QfxError, match=message):
        qfx.export_compressed_tensors(model, tmp_path / "out")
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize("bits", [5.5, 6, 7])
def test_a_measured_budget_gives_merged_linears_one_format(bits, tmp_path):
    model = qfx.quantize(create_model("llama"), bits=bits, calibration=[torch.randint(300, (2, 32))])
    for block in model.model.layers:
        for parent, names in zip((block.self_attn, block.mlp), MERGED_LINEARS.values(), strict=True):
            specs = [getattr(parent, name).weight.packing.spec for name in names]
            assert len({(spec.format_name, spec.group_size) for spec in specs}) == 1
    qfx.export_compressed_tensors(model, tmp_path, requantize="int4z")
    assert_vllm_reads_each_layer_as_stored(tmp_path)


@pytest.mark.parametrize(
    ("first", "second", "is_merged"),
    [
        ("0.attention.query.weight", "0.attention.value.weight", True),
        ("0.attn.q_proj.base_layer.weight", "0.attn.k_proj.weight", True),
        ("0.encoder_attn.k_proj.weight", "0.encoder_attn.v_proj.weight", True),
        ("0.mlp.experts.0.w1.weight", "0.mlp.experts.7.w2.weight", True),
        ("0.encoder_attn.q_proj.weight", "0.encoder_attn.v_proj.weight", False),
        ("0.attn.q_proj.weight", "1.attn.k_proj.weight", False),
        ("0.mlp.shared_experts.up_proj.weight", "0.mlp.shared_experts.down_proj.weight", False),
    ],
)
def test_merge_keys(first, second, is_merged):
    assert (get_merge_key(first, 64) == get_merge_key(second, 64)) == is_merged
