"""A save replaces only the checkpoint that it was asked to replace, and writes only what qfx can load."""

import json
import os
import shutil

import pytest
import torch
import transformers
from safetensors.torch import save_file
from torch import nn

import qfx
from tests.checkpoints.common import assert_same_tensors
from tests.language_models import create_gpt2, create_llama
from tests.third_party import THIRD_PARTY_DIRECTORY

SAVE_FUNCTIONS = {
    "save": qfx.save,
    "save_pretrained": lambda model, directory: model.save_pretrained(directory),
    "export": qfx.export_compressed_tensors,
}
needs_posix = pytest.mark.skipif(os.name != "posix", reason="needs POSIX permissions and symbolic links")


def read_directory(directory):
    return {path.name: (path.read_bytes(), path.stat().st_mode) for path in directory.iterdir()}


def assert_rejected(save, directory, message):
    before = read_directory(directory)
    with pytest.raises(qfx.QfxError, match=message):
        save()
    assert read_directory(directory) == before


@pytest.mark.parametrize("shard_size", ["200KB", "1GB"])
@pytest.mark.parametrize("kind", [*SAVE_FUNCTIONS, "module"])
def test_another_models_weights_are_not_replaced(kind, shard_size, tmp_path):
    create_gpt2().save_pretrained(tmp_path, max_shard_size=shard_size)
    model, save = qfx.quantize(nn.Linear(64, 64) if kind == "module" else create_llama()), SAVE_FUNCTIONS.get(kind)
    assert_rejected(lambda: (save or qfx.save)(model, tmp_path), tmp_path, r"\.safetensors, which holds .* another")


def test_a_model_of_another_size_is_another_model(tmp_path):
    config = create_gpt2().config
    config.n_layer = 1
    transformers.GPT2LMHeadModel(config).save_pretrained(tmp_path / "gpt2")
    assert_rejected(lambda: qfx.save(create_gpt2(), tmp_path / "gpt2"), tmp_path / "gpt2", "another model")
    (tmp_path / "linear").mkdir()
    save_file(nn.Linear(32, 64).state_dict(), tmp_path / "linear" / "model.safetensors")
    assert_rejected(lambda: qfx.save(nn.Linear(64, 64), tmp_path / "linear"), tmp_path / "linear", "another model")


@pytest.mark.parametrize("name", ["gptq-v1", "ct-w4", "fp8-mixtral"])
def test_a_model_replaces_the_third_party_checkpoint_that_it_came_from(name, tmp_path):
    shutil.copytree(THIRD_PARTY_DIRECTORY / name, tmp_path, dirs_exist_ok=True)
    qfx.save(model := qfx.from_pretrained(tmp_path, disable=True), tmp_path)
    assert_same_tensors(qfx.from_pretrained(tmp_path, disable=True), model)


def test_a_module_replaces_its_float_weights_and_any_qfx_checkpoint(tmp_path):
    save_file((model := nn.Linear(64, 64)).state_dict(), tmp_path / "model.safetensors")
    qfx.save(qfx.quantize(model), tmp_path)
    qfx.export_compressed_tensors(qfx.quantize(create_llama()), tmp_path)
    qfx.save(model, tmp_path)
    assert_same_tensors(qfx.load(nn.Linear(64, 64), tmp_path), model)


def test_shards_that_no_index_lists_are_kept(tmp_path):
    model = qfx.quantize(create_llama())
    model.save_pretrained(tmp_path, max_shard_size="80KB")
    save_file({"other": torch.ones(3)}, tmp_path / "model-00001-of-00099.safetensors")
    model.save_pretrained(tmp_path)
    assert sorted(path.name for path in tmp_path.glob("model*")) == [
        "model-00001-of-00099.safetensors",
        "model.safetensors",
    ]


def test_a_config_that_other_files_need_is_not_replaced(tmp_path):
    model = qfx.quantize(create_llama())
    (tmp_path / "config.json").write_text(json.dumps({"learning_rate": 0.1}))
    assert_rejected(lambda: qfx.save(model, tmp_path), tmp_path, "not a transformers model's config")
    create_gpt2().config.save_pretrained(tmp_path)
    torch.save({}, tmp_path / "pytorch_model.bin")
    assert_rejected(lambda: qfx.save(model, tmp_path), tmp_path, r"needed to load pytorch_model\.bin")
    directory = shutil.copytree(THIRD_PARTY_DIRECTORY / "ct-w4", tmp_path / "packed")
    model = qfx.from_pretrained(directory, disable=True)
    assert_rejected(lambda: model.save_pretrained(directory, variant="qfx"), directory, "needed to load model")


@needs_posix
def test_replaced_files_keep_their_permissions(tmp_path):
    (model := qfx.quantize(create_llama())).save_pretrained(tmp_path)
    modes = {"model.safetensors": 0o400, "config.json": 0o640, "generation_config.json": 0o600, ".": 0o750}
    for name, mode in modes.items():
        (tmp_path / name).chmod(mode)
    model.save_pretrained(tmp_path)
    assert {name: (tmp_path / name).stat().st_mode & 0o777 for name in modes} == modes
    model.save_pretrained(tmp_path, max_shard_size="80KB")
    assert {path.stat().st_mode & 0o007 for path in tmp_path.iterdir()} == {0}


@needs_posix
def test_the_targets_of_symbolic_links_are_unchanged(tmp_path):
    (model := create_llama()).save_pretrained(tmp_path / "blobs", max_shard_size="200KB")
    (tmp_path / "blobs" / "README.md").write_text("mine")
    (tmp_path / "snapshot").mkdir()
    for path in (tmp_path / "blobs").iterdir():
        (tmp_path / "snapshot" / path.name).symlink_to(path)
    (tmp_path / "latest").symlink_to("snapshot")
    before = read_directory(tmp_path / "blobs")
    qfx.save(qfx.quantize(model), tmp_path / "latest")
    assert read_directory(tmp_path / "blobs") == before
    assert (tmp_path / "latest").is_symlink() and (tmp_path / "snapshot" / "README.md").is_symlink()
    assert_same_tensors(qfx.load(create_llama(), tmp_path / "snapshot"), model)


def test_lazily_conjugated_and_negated_buffers_keep_their_values(tmp_path):
    def build(values):
        module = nn.Module()
        for name, tensor in {"plain": values, "conjugate": values.conj(), "negated": values[:1].conj().imag}.items():
            module.register_buffer(name, tensor)
        return module

    qfx.save(saved := build(torch.randn(4, dtype=torch.complex64)), tmp_path)
    with torch.device("meta"):
        model = build(torch.empty(4, dtype=torch.complex64))
    torch.testing.assert_close(qfx.load(model, tmp_path).state_dict(), saved.state_dict(), rtol=0, atol=0)


def test_what_cannot_be_loaded_is_not_written(tmp_path):
    (model := qfx.quantize(create_llama())).save_pretrained(tmp_path)
    assert_rejected(lambda: model.save_pretrained(tmp_path, distributed_checkpoint=True), tmp_path, "distributed_")
    model.register_buffer("phases", torch.ones(2, dtype=torch.complex128))
    assert_rejected(lambda: qfx.save(model, tmp_path), tmp_path, "phases cannot be saved.*complex128")
    del model.phases
    model.lm_head.weight.scales.fill_(torch.inf)
    assert_rejected(lambda: qfx.save(model, tmp_path), tmp_path, r"lm_head\.weight cannot be saved: its scales")
