"""The formats and scale types that only imported weights have, as emitted for a GPU."""

import pytest
import torch
from torch import nn

from tests.gpu.common import get_triton_tolerance
from tests.helpers import assert_near, needs_cuda_build
from tests.third_party import (
    create_imported_weight,
    import_weights,
    load_checkpoint,
    load_reference_weights,
    wrap_in_linear,
)
from tools.gpu_emulation.launches import parse_launches

pytest.importorskip("triton")
pytestmark = needs_cuda_build

from tools.gpu_emulation.machine_code import compile_sources  # noqa: E402
from tools.gpu_emulation.program import GpuProgram  # noqa: E402

KEY = "model.layers.0.mlp.down_proj.weight"
CHECKPOINTS = ["gptq-v2-act-order", "ct-w8-asym", "bnb-fp4", "fp8"]


class ParallelLayers(nn.ModuleList):
    def forward(self, x):
        return [layer(x) for layer in self]


def test_zero_points_and_wide_scales_are_decoded_in_pairs():
    dtype = torch.bfloat16
    weights = [import_weights(*load_checkpoint(name), load_reference_weights(name))[KEY] for name in CHECKPOINTS]
    model = ParallelLayers(wrap_in_linear(create_imported_weight(weight, dtype=dtype)) for weight in weights)
    x = torch.randn(3, 96).to(dtype)
    program = GpuProgram(model, x)
    for actual, name in zip(program(x), CHECKPOINTS, strict=True):
        expected = x.float() @ load_reference_weights(name)[KEY].T
        assert_near(actual, expected.to(dtype), get_triton_tolerance(dtype))
    assert sum(name.startswith("triton_tem_") for name in parse_launches(program.source)) == len(CHECKPOINTS)
    if not torch.cuda.is_available():  # a GPU has just compiled them
        (binaries,) = compile_sources([program.source], "sm_90")
        assert len(binaries) == len(CHECKPOINTS) and not any(binary.spilled_bytes for binary in binaries)
