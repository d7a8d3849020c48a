"""Seeded mutations of every checkpoint in tests/data. Each loads the original values, or raises `QfxError`."""

import copy
import functools
import json
import random
import re
from dataclasses import dataclass

import pytest
import torch
import transformers
from safetensors import safe_open
from safetensors.torch import load_file, save_file
from torch import nn

import qfx
from tests.checkpoints.common import MixedModel
from tests.checkpoints.test_round_trip import V1_IMPORTED_NAMES
from tests.helpers import ROOT
from tests.stored.models import create_mlp

DATA_DIRECTORY = ROOT / "tests" / "data"
FIXTURE_NAMES = sorted(
    str(path.parent.relative_to(DATA_DIRECTORY)) for path in DATA_DIRECTORY.rglob("model.safetensors")
)
TRIAL_COUNT = 4  # for each fixture and mutation
MODEL_FACTORIES = {  # for fixtures without a config.json; the default is `MixedModel`
    "imported": lambda: nn.ModuleDict({name: nn.Linear(64, 16, bias=False) for name in V1_IMPORTED_NAMES}),
    "mlp": create_mlp,
    "moshi-q8": lambda: nn.Sequential(nn.Linear(64, 40, bias=False), nn.LayerNorm(40), nn.Linear(40, 24, bias=False)),
}
# Tensors that change a layer's output in some library.
EXTRA_SUFFIXES = [
    "bias", "weight", "weight_scale", "weight_scale_inv", "weight_zero_point", "weight_global_scale", "pre_quant_scale",
    "scales", "lora_A.weight", "weight._data", "weight.nested_absmax",
]  # fmt: skip
FIELD_VALUES = [
    None, True, False, -1, 0, 1, 3, 4, 8, 16, 33, 64, 128, 2**70, 1.5, "", "other", "int", "float", "channel", "tensor",
    "awq", "fp8", "bitsandbytes", "compressed-tensors", "nf4", [], [1], [16, 33], [128, 128], {}, {"key": 1},
]  # fmt: skip


@dataclass
class Fixture:
    tensors: dict
    metadata: dict
    config: dict | None

    @classmethod
    def read(cls, directory):
        with safe_open(path := directory / "model.safetensors", "pt") as file:
            tensors, metadata = {key: tensor.clone() for key, tensor in load_file(path).items()}, file.metadata()
        config_path = directory / "config.json"
        return cls(tensors, metadata or {}, json.loads(config_path.read_text()) if config_path.exists() else None)

    def write(self, directory):
        directory.mkdir()
        save_file(self.tensors, directory / "model.safetensors", self.metadata)
        if self.config:
            (directory / "config.json").write_text(json.dumps(self.config))


def drop_tensor(fixture, rng):
    del fixture.tensors[key := rng.choice(sorted(fixture.tensors))]
    return key


def drop_layer(fixture, rng):
    prefix = re.split(r"\.weight\b|\.\w+$", rng.choice(sorted(fixture.tensors)))[0]
    fixture.tensors = {key: tensor for key, tensor in fixture.tensors.items() if not key.startswith(prefix)}
    return prefix


def add_tensor(fixture, rng):
    source = rng.choice(sorted(fixture.tensors))
    key = rng.choice([f"{source.rpartition('.')[0]}.{rng.choice(EXTRA_SUFFIXES)}", source.removeprefix("model.")])
    fixture.tensors.setdefault(key, torch.full(fixture.tensors[source].shape, 3.0))
    return key


def rename_tensor(fixture, rng):
    components = (key := rng.choice(sorted(fixture.tensors))).split(".")
    index = rng.randrange(len(components))
    components[index] = "7" if components[index].isdigit() else rng.choice([*EXTRA_SUFFIXES, f"{components[index]}_x"])
    if (new_key := ".".join(components)) not in fixture.tensors:
        fixture.tensors[new_key] = fixture.tensors.pop(key)
    return key, new_key


def iterate_objects(fields):
    yield fields
    for value in fields.values():
        if isinstance(value, dict) and value:
            yield from iterate_objects(value)


def add_config_field(fixture, rng):
    fields = rng.choice(list(iterate_objects(fixture.config["quantization_config"])))
    name = rng.choice(["other", "rotation", "bits", "format", "group_size", "sym", "version", "weight_scale_semantics"])
    return name, fields.setdefault(name, copy.deepcopy(rng.choice(FIELD_VALUES)))


def change_config_field(fixture, rng):
    fields = rng.choice(list(iterate_objects(fixture.config["quantization_config"])))
    name = rng.choice(sorted(fields))
    # Only this field tells asymmetric v1 from v2, so its default would be a valid description of other weights.
    values = [value for value in FIELD_VALUES if value or fields[name] != "gptq_v2"]
    fields[name] = copy.deepcopy(rng.choice(values))
    return name, fields[name]


def change_stride(fixture, rng):
    manifest = json.loads(fixture.metadata["qfx"])
    entry = manifest["weights"][name := rng.choice(sorted(manifest["weights"]))]
    stride, shape = entry["stride"], entry["shape"]
    if rng.random() < 0.5:  # a dense layout with another axis order
        axis_order = rng.sample(range(len(shape)), len(shape))
        stride[:] = torch.empty_permuted(shape, axis_order, device="meta").stride()
    else:
        index = rng.randrange(len(stride))
        stride[index] = rng.choice([0, 1, stride[index] // 2, stride[index] - 1, stride[index] + 1])
    fixture.metadata["qfx"] = json.dumps(manifest)
    return name, stride


def get_loaders(name):
    def load_into_model(directory):
        return qfx.load(create_model(), directory, kernels="reference")

    if not (DATA_DIRECTORY / name / "config.json").exists():
        create_model = MODEL_FACTORIES.get((DATA_DIRECTORY / name).name, MixedModel)
        return [load_into_model]
    config = transformers.AutoConfig.from_pretrained(DATA_DIRECTORY / name)
    del config.quantization_config
    create_model = functools.partial(transformers.AutoModelForCausalLM.from_config, config, dtype=torch.float32)
    options = {"dtype": torch.float32, "kernels": "reference", "disable": True}
    return [load_into_model, functools.partial(qfx.from_pretrained, **options)]


def get_values(model):
    tensors = model.state_dict().items()
    return {name: value.dequantize() if isinstance(value, qfx.QuantizedTensor) else value for name, value in tensors}


@pytest.mark.parametrize("name", FIXTURE_NAMES)
def test_mutated_checkpoint_loads_the_original_values_or_is_rejected(name, tmp_path):
    original, loaders, rng = Fixture.read(DATA_DIRECTORY / name), get_loaders(name), random.Random(name)
    expected = get_values(loaders[0](DATA_DIRECTORY / name))
    mutations = [drop_tensor, drop_layer, add_tensor, rename_tensor]
    mutations += [add_config_field, change_config_field] if original.config else []
    mutations += [change_stride] * 3 if "qfx" in original.metadata else []
    error_count = 0
    for index, mutate in enumerate(mutations * TRIAL_COUNT):
        fixture = Fixture(dict(original.tensors), dict(original.metadata), copy.deepcopy(original.config))
        description = f"{mutate.__name__}: {mutate(fixture, rng)}"
        fixture.write(directory := tmp_path / str(index))
        for load in loaders:
            try:
                actual = get_values(load(directory))
            except qfx.QfxError:
                error_count += 1
            except Exception as error:
                raise AssertionError(description) from error
            else:
                torch.testing.assert_close(actual, expected, rtol=0, atol=0, msg=description)
    assert error_count >= 2 * TRIAL_COUNT
