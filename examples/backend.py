"""Runs a model on qfx's kernels without changing it, and without importing qfx."""

import torch
from torch import nn

model = nn.Sequential(nn.Linear(256, 1024), nn.GELU(), nn.Linear(1024, 256)).eval()
compiled_model = torch.compile(model, backend="qfx", options={"format": "int8"})

x = torch.randn(8, 256)
with torch.no_grad():
    expected, actual = model(x), compiled_model(x)
print(f"Error against float: {(actual - expected).norm() / expected.norm():.2%}")
