"""Ambiguous checkpoints and models, for which a wrong guess would silently load wrong weights or delete files."""

import json
import os
import shutil
from unittest import mock

import accelerate
import peft
import pytest
import torch
import transformers
from safetensors.torch import save_file
from torch import nn

import qfx
from qfx.checkpoints import atomic
from tests.checkpoints.common import assert_same_tensors
from tests.language_models import SMALL_CONFIG, create_llama

INPUT_IDS = torch.arange(12)[None]


def create_llama_with(**options):
    return transformers.LlamaForCausalLM(
        transformers.LlamaConfig(**SMALL_CONFIG, intermediate_size=96, **options)
    ).eval()


@pytest.mark.parametrize("shape", [(32, 1), (32,), (1, 32)])
def test_fp8_row_scales_are_distinguished_from_block_scales(shape, tmp_path):
    codes, scales = torch.randn(32, 4096).to(torch.float8_e4m3fn), torch.rand(shape) + 0.1
    save_file({"0.weight": codes, "0.weight_scale": scales}, tmp_path / "model.safetensors")
    (tmp_path / "config.json").write_text(json.dumps({"quantization_config": {"quant_method": "fbgemm_fp8"}}))
    model = qfx.load(nn.Sequential(nn.Linear(4096, 32, bias=False)), tmp_path)
    expanded_scales = scales.repeat_interleave(128, 1) if shape == (1, 32) else scales.view(32, 1)
    assert torch.equal(model[0].weight.dequantize(), codes.float() * expanded_scales)


def test_third_party_codes_and_injected_adapters_are_not_saved(tmp_path):
    third_party, adapted = qfx.quantize(create_llama(), skip="up_proj"), qfx.quantize(create_llama())
    layer = third_party.model.layers[1].mlp.up_proj
    layer.weight = nn.Parameter(layer.weight.to(torch.float8_e4m3fn))
    for save in (qfx.save, qfx.export_compressed_tensors, lambda model, directory: model.save_pretrained(directory)):
        with pytest.raises(qfx.QfxError, match=r"layers\.1\.mlp\.up_proj is still quantized by another"):
            save(third_party, tmp_path)
    adapted.add_adapter(peft.LoraConfig(target_modules=["q_proj"]))
    with pytest.raises(qfx.QfxError, match="has adapters"):
        qfx.save(adapted, tmp_path)
    assert not os.listdir(tmp_path)


def test_rotary_frequencies_come_from_the_config(tmp_path):
    rope = {"rope_type": "dynamic", "factor": 4.0, "rope_theta": 1e4}
    model, other = (create_llama_with(rope_parameters=dict(rope), max_position_embeddings=16) for _ in range(2))
    expected = qfx.quantize(model)(INPUT_IDS).logits
    model(torch.arange(100)[None])
    qfx.save(model, tmp_path)
    assert torch.equal(qfx.load(other, tmp_path)(INPUT_IDS).logits, expected)


def test_interrupted_save_does_not_replace_newer_weights(tmp_path):
    with mock.patch.object(atomic, "_move_pending_files"):
        qfx.save(qfx.quantize(create_llama()), tmp_path)
    create_llama().save_pretrained(tmp_path, max_shard_size="200KB")
    before = sorted(os.listdir(tmp_path))
    with pytest.raises(qfx.QfxError, match="newer than the interrupted save"):
        qfx.load(create_llama(), tmp_path)
    assert sorted(os.listdir(tmp_path)) == before


def test_shards_of_different_saves_are_rejected(tmp_path):
    for name in "ab":
        qfx.quantize(create_llama()).save_pretrained(tmp_path / name, max_shard_size="80KB")
    shutil.copy(min((tmp_path / "b").glob("model-*")), tmp_path / "a")
    with pytest.raises(qfx.QfxError, match="not from the same save"):
        qfx.load(create_llama(), tmp_path / "a")


def test_saving_a_variant_preserves_the_default_float_weights(tmp_path):
    (model := create_llama()).save_pretrained(tmp_path)
    qfx.quantize(create_llama()).save_pretrained(tmp_path, variant="int8")
    assert torch.equal(
        transformers.AutoModelForCausalLM.from_pretrained(tmp_path)(INPUT_IDS).logits, model(INPUT_IDS).logits
    )


def test_failed_upload_keeps_the_local_save(tmp_path):
    model = qfx.quantize(create_llama())
    with mock.patch("transformers.modeling_utils.hf_api", side_effect=ConnectionError), pytest.raises(ConnectionError):
        model.save_pretrained(tmp_path, push_to_hub=True)
    assert_same_tensors(qfx.load(create_llama(), tmp_path), model)


def test_load_applies_pending_ties(tmp_path):
    (model := create_llama_with(tie_word_embeddings=True)).save_pretrained(tmp_path)
    with accelerate.init_empty_weights():
        empty = create_llama_with(tie_word_embeddings=True)
    assert torch.equal(qfx.load(empty, tmp_path)(INPUT_IDS).logits, model(INPUT_IDS).logits)
    assert empty.lm_head.weight is empty.model.embed_tokens.weight


class Counter(nn.Module):
    def __init__(self, count):
        super().__init__()
        self.count = count

    def get_extra_state(self):
        return torch.tensor(self.count)

    def set_extra_state(self, state):
        if state < 0:
            raise ValueError("negative")
        self.count = int(state)


def test_rejected_extra_state_is_rolled_back(tmp_path):
    qfx.save(nn.Sequential(Counter(5), Counter(-1)), tmp_path)
    model = nn.Sequential(Counter(1), Counter(2))
    with pytest.raises(qfx.QfxError, match="negative"):
        qfx.load(model, tmp_path)
    assert [module.count for module in model] == [1, 2]
