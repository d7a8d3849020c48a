import json

import torch
from safetensors import safe_open
from safetensors.torch import load_file, save_file
from torch import nn

import qfx
from tests.experts import Experts

INPUT_IDS = torch.arange(10).view(2, 5) * 25
EXACT_OPTIONS = {"activations": "exact", "calibration": None}


class MixedModel(nn.Module):
    """Has a tied embedding with column scales, unaligned shapes, [E, K, N] experts, and both kinds of buffer."""

    def __init__(self, k=40):
        super().__init__()
        self.embed, self.head = nn.Embedding(260, k), nn.Linear(k, 260, bias=False)
        self.head.weight = self.embed.weight
        self.up, self.kept = nn.Linear(k, 72), nn.Linear(72, 72)
        self.experts = Experts("looped", "EKN", k=72, n=k)
        self.register_buffer("steps", torch.randint(1, 100, ()))
        self.register_buffer("phase", torch.rand(k), persistent=False)

    def forward(self, ids):
        x = self.kept(self.up(self.embed(ids.flatten()) + self.phase))
        expert_ids = torch.stack([ids.flatten() % 6, (ids.flatten() + 1) % 6], 1)
        return self.head(self.experts(x, expert_ids).sum(1)) / self.steps


def create_quantized_model(format="int4", dtype=torch.float32, **options):
    return qfx.quantize(
        MixedModel().to(dtype), format, skip="kept", example_inputs=INPUT_IDS, **EXACT_OPTIONS | options
    )


def build_on_meta(build=MixedModel):
    with torch.device("meta"):
        return build()


def assert_same_tensors(model, expected):
    """Compares quantized weights by their codes and scales, not by their dequantized values."""
    tensors, expected_tensors = (
        {**module.state_dict(), **dict(module.named_buffers())} for module in (model, expected)
    )
    assert tensors.keys() == expected_tensors.keys()
    assert any(isinstance(tensor, qfx.QuantizedTensor) for tensor in expected_tensors.values())
    for name, tensor in tensors.items():
        other = expected_tensors[name]
        assert (type(tensor), tensor.dtype, tensor.shape) == (type(other), other.dtype, other.shape), name
        if isinstance(tensor, qfx.QuantizedTensor):
            assert (tensor.packing.spec, tensor.stride()) == (other.packing.spec, other.stride()), name
            tensor, other = tensor.unpack_canonical(), other.unpack_canonical()
        torch.testing.assert_close(tensor, other, rtol=0, atol=0, check_device=False, msg=name)


def read_file(path):
    with safe_open(path, "pt") as file:
        return {key: tensor.clone() for key, tensor in load_file(path).items()}, json.loads(file.metadata()["qfx"])


def write_file(path, tensors, manifest):
    save_file(tensors, path, {"format": "pt", "qfx": json.dumps(manifest, separators=(",", ":"))})
