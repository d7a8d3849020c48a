"""The models in tests/data/stored-v*. Pickles name this module, so its path and class names must not change."""

import torch
from torch import nn


def create_mlp():
    return nn.Sequential(*(nn.Sequential(nn.Linear(64, 64), nn.GELU()) for _ in range(2)))


class BareWeightBlock(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.randn(64, 64) / 8)

    def forward(self, x):
        return x @ self.weight


class BareWeightModel(BareWeightBlock):
    """No module type shows how its weights are used, so `quantize_compile` defers them until the first call."""

    def __init__(self):
        super().__init__()
        self.blocks = nn.Sequential(BareWeightBlock(), BareWeightBlock())

    def forward(self, x):
        return self.blocks(x) @ self.weight
