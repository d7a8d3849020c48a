"""The eager embedding kernel."""

import random

import pytest
import torch
from torch import nn

import qfx
from qfx.check import VARIANTS
from qfx.kernels.triton import embedding, verification
from tests.gpu.common import DEVICE
from tests.helpers import DTYPES, TRITON_DEVICE, needs_triton

pytestmark = needs_triton


@pytest.mark.parametrize("variant", VARIANTS)
def test_seeded_lookups_equal_the_dequantized_rows_exactly(variant, monkeypatch):
    rng, launch, index_counts = random.Random(variant), embedding._launch_kernel, []

    def record_launch(indices, *arguments):
        index_counts.append(len(indices))
        return launch(indices, *arguments)

    monkeypatch.setattr(embedding, "_launch_kernel", record_launch)
    monkeypatch.setattr(verification, "VERIFIED_DEVICE_TYPES", {TRITON_DEVICE})
    for row_count in (21, 300):  # 256 rows or more get column scales and offsets
        layer = nn.Embedding(row_count, rng.randint(64, 600), device=DEVICE, dtype=rng.choice(DTYPES))
        qfx.quantize(layer, kernels="triton", overrides={"weight": VARIANTS[variant]})
        indices = torch.tensor([[0, row_count - 1], [8, rng.randrange(row_count)]], device=DEVICE, dtype=torch.int32).T
        assert torch.equal(layer(indices), layer.weight.dequantize()[indices])
    assert index_counts.count(4) == (0 if variant == "int4 double" else 2)
