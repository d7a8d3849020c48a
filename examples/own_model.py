"""Quantizes a plain PyTorch model, saves it, and loads it without allocating the float weights."""

import tempfile

import torch
from torch import nn

import qfx


def build_model():
    return nn.Sequential(nn.Linear(256, 1024), nn.GELU(), nn.Linear(1024, 256)).eval()


model, x = build_model(), torch.randn(8, 256)
with torch.no_grad():
    expected = model(x)
    actual = qfx.quantize_compile(model)(x)
print(f"Error against float: {(actual - expected).norm() / expected.norm():.2%}")
print(qfx.explain(model, x))

with tempfile.TemporaryDirectory() as directory:
    qfx.save(model, directory)
    with torch.device("meta"):
        meta_model = build_model()
    loaded_model = qfx.load(meta_model, directory)
    print("Loaded:", loaded_model[0].weight.format)
