"""The method overrides of a quantized model act on the copy that they are called on."""

import copy
import functools
import pickle

import pytest
import torch
import transformers
from torch import nn

import qfx
from tests.checkpoints.common import assert_same_tensors
from tests.language_models import create_llama

COPY_FUNCTIONS = {
    "copy": copy.copy,
    "deepcopy": copy.deepcopy,
    "copy of a copy": lambda model: copy.copy(copy.copy(model)),
    "deepcopy of a copy": lambda model: copy.deepcopy(copy.copy(model)),
    "copy of a pickle": lambda model: copy.copy(pickle.loads(pickle.dumps(model, 2))),
}


def get_bound_modules(module):
    return {value.args[0] for value in vars(module).values() if isinstance(value, functools.partial)}


@pytest.mark.parametrize("kind", COPY_FUNCTIONS)
def test_a_copy_saves_itself(kind, tmp_path):
    model = qfx.quantize(create_llama())
    duplicate = COPY_FUNCTIONS[kind](model)
    assert get_bound_modules(duplicate) == {duplicate} and get_bound_modules(model) == {model}
    assert type(duplicate) is type(model) and vars(duplicate).keys() == vars(model).keys()
    duplicate.generation_config = transformers.GenerationConfig(eos_token_id=77)
    duplicate.save_pretrained(tmp_path)
    loaded = qfx.from_pretrained(tmp_path, disable=True)
    assert loaded.generation_config.eos_token_id == 77 != model.generation_config.eos_token_id
    assert_same_tensors(loaded, model)


def test_a_data_parallel_replica_has_its_own_overrides():
    replica = qfx.quantize(create_llama())._replicate_for_data_parallel()
    assert get_bound_modules(replica) == {replica}


def test_a_users_override_stays_bound_to_the_original():
    model = qfx.quantize(create_llama())
    model.describe = functools.partial(repr, model)
    assert copy.copy(model).describe is model.describe


def test_dequantize_removes_the_copy_hooks():
    model = create_llama()
    names = set(vars(model))
    assert set(vars(qfx.dequantize(qfx.quantize(model)))) == names


def test_a_copy_of_a_sentence_transformers_module_saves_itself(tmp_path):
    class Dense(nn.Linear):
        def save_torch_weights(self, path):
            torch.save((self.label, self.weight.detach()), path)

    module = qfx.quantize(Dense(64, 64))
    module.label, duplicate = "original", copy.copy(module)
    duplicate.label = "copy"
    duplicate.save_torch_weights(tmp_path / "weights.pt")
    label, weight = torch.load(tmp_path / "weights.pt")
    assert label == "copy" and torch.equal(weight, module.weight.dequantize())
