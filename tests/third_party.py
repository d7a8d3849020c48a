"""The checkpoints in tests/data/third_party, and helpers that wrap imported weights."""

import json

import numpy
import torch
from safetensors.torch import load_file
from torch import nn

import qfx
from qfx.checkpoints.importers import find_weights
from qfx.kernels import PackedWeightSpec
from tests.helpers import ROOT, get_test_device

THIRD_PARTY_DIRECTORY = ROOT / "tests" / "data" / "third_party"
CHECKPOINT_NAMES = sorted(path.parent.name for path in THIRD_PARTY_DIRECTORY.glob("*/reference.npz"))


def load_checkpoint(name):
    """Returns the checkpoint's tensors and its quantization config."""
    config = THIRD_PARTY_DIRECTORY / name / "config.json"
    quantization = json.loads(config.read_text())["quantization_config"] if config.exists() else None
    tensors = load_file(THIRD_PARTY_DIRECTORY / name / "model.safetensors")
    return {key: tensor.clone() for key, tensor in tensors.items()}, quantization


def load_reference_weights(name):
    """Returns each quantized weight as its own library dequantizes it: a float32 [N, K] matrix."""
    with numpy.load(THIRD_PARTY_DIRECTORY / name / "reference.npz") as arrays:
        return {key: torch.from_numpy(array) for key, array in arrays.items()}


def import_weights(tensors, config, reference):
    weights = find_weights(tensors, config)
    return {key: weights[key].read(values.shape) for key, values in reference.items()}


def create_imported_weight(imported, kernels="reference", dtype=torch.float32):
    (spec, inner_tensors), device = imported, torch.device(get_test_device(kernels))
    assert spec.is_valid
    assert {name: (tensor.shape, tensor.dtype) for name, tensor in inner_tensors.items()} == {
        name: (spec.get_canonical_shape(name), spec.get_tensor_dtype(name)) for name in spec.inner_tensor_names
    }
    packed_spec = PackedWeightSpec.create(spec, device, kernels, "auto")
    packed = packed_spec.layout.pack(spec, {name: tensor.to(device) for name, tensor in inner_tensors.items()})
    return qfx.QuantizedTensor.from_inner_tensors(packed, packed_spec, dtype, spec.shape, (spec.column_count, 1))


def wrap_in_linear(weight):
    layer = nn.Linear(1, 1, bias=False)
    layer.weight = nn.Parameter(weight, requires_grad=False)
    return layer


def assert_same_values(actual, expected):
    """Allows for float32 rounding, which depends on the order of two multiplications."""
    torch.testing.assert_close(actual.cpu(), expected, rtol=3e-7, atol=0)
