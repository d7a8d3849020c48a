"""Every format in every regime, as emitted for a GPU."""

import random

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import qfx
from qfx.check import VARIANTS
from qfx.kernels.triton.config import REGIME_ROW_COUNTS
from tests.gpu.common import DEVICE, enable_tf32, get_triton_tolerance
from tests.helpers import DTYPES, LinearWrapper, assert_near, create_reference, needs_cuda_build
from tools.gpu_emulation.launches import parse_launches

pytest.importorskip("triton")
pytestmark = needs_cuda_build

from tools.gpu_emulation.machine_code import compile_sources  # noqa: E402
from tools.gpu_emulation.program import GpuProgram, emit_model_source  # noqa: E402


class EveryFormat(nn.Module):
    def __init__(self, k, n, dtype):
        super().__init__()
        layers = [nn.Linear(k, n, dtype=dtype) for _ in VARIANTS]
        for layer in layers:
            layer.weight.mul_(100.0 ** (torch.arange(k) // 32 % 2))
        self.layers = nn.ModuleList(
            qfx.quantize(layer, **options) for layer, options in zip(layers, VARIANTS.values(), strict=True)
        )

    def forward(self, x):
        return [layer(x) for layer in self.layers]


def check_every_format(m, k, n, dtype, target="sm_90"):
    model, x = EveryFormat(k, n, dtype), torch.randn(m, k).to(dtype)
    program = GpuProgram(model, x, target=target)
    for actual, expected in zip(program(x), create_reference(model).double()(x.double()), strict=True):
        assert_near(actual, expected.to(dtype), get_triton_tolerance(dtype))
    names = parse_launches(program.source)
    assert sum(name.startswith("triton_tem_") for name in names) == len(VARIANTS)
    assert not any(name.startswith("torch.ops.qfx") for name in names)
    return program.source


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("m", REGIME_ROW_COUNTS)
def test_ragged_shapes(m, dtype):
    source = check_every_format(m, 530, 70, dtype)
    dequantizes = m > (128 if dtype == torch.float32 else 512)
    assert ("extern_kernels.mm" in parse_launches(source)) == dequantizes
    assert ("out_split + " in source or "*out_split" in source) == (m <= 128)
    assert "tf32" not in source.replace("allow_tf32", "")


@pytest.mark.parametrize("target", ["sm_80", "gfx942"])
def test_the_source_for_other_gpus(target):
    check_every_format(3, 150, 20, torch.bfloat16, target)


@pytest.mark.parametrize(("target", "m"), [("sm_90", 3), ("sm_90", 520), ("gfx942", 70)])
def test_ragged_shapes_compile(target, m):
    source = emit_model_source(target, EveryFormat(531, 70, torch.float16), torch.randn(m, 531).half())
    (binaries,) = compile_sources([source], target)
    assert len(binaries) == len(VARIANTS) and all(binary.register_count for binary in binaries)


@pytest.mark.parametrize("variant", VARIANTS)
def test_seeded_row_ranges_eagerly(variant):
    rng = random.Random(variant)
    for m in REGIME_ROW_COUNTS:
        k, n, dtype = rng.randint(1, 700), rng.randint(2, 90), rng.choice(DTYPES[1:])
        start, layer = rng.randrange(n - 1), nn.Linear(k, n, device=DEVICE, dtype=dtype)
        weight = qfx.quantize(layer, kernels="triton", **VARIANTS[variant]).weight[start : rng.randint(start + 2, n)]
        x = torch.randn(m, k, device=DEVICE).to(dtype)
        expected = x.double() @ weight.dequantize().double().T
        assert_near(F.linear(x, weight), expected.to(dtype), 2 * get_triton_tolerance(dtype))


@pytest.mark.parametrize("variant", VARIANTS)
@pytest.mark.parametrize(
    ("dtype", "magnitude"),
    [(torch.float16, 1e-3), (torch.float16, 65504), (torch.bfloat16, 1e-30), (torch.bfloat16, 1e34)],
)
def test_every_code_at_extreme_magnitudes(variant, dtype, magnitude):
    layer = nn.Linear(256, 16, bias=False, device=DEVICE, dtype=dtype)
    layer.weight.copy_(torch.linspace(-1, 1, 4096)[torch.randperm(4096)].view(16, 256) * magnitude)
    weight = qfx.quantize(layer, kernels="triton", **VARIANTS[variant]).weight
    actual = layer(torch.eye(256, device=DEVICE, dtype=dtype)).T
    torch.testing.assert_close(actual, weight.dequantize(), rtol=0, atol=2 * torch.finfo(dtype).eps * magnitude)


def test_tf32_is_used_if_enabled():
    with enable_tf32():
        assert "input_precision='tf32'" in GpuProgram(qfx.quantize(nn.Linear(64, 64)), torch.randn(3, 64)).source


def test_the_split_k_reduction_fuses_into_its_consumer():
    model = LinearWrapper(lambda layer, x: F.rms_norm(layer(x) + x[:, :64], (64,)), 2048, 64)
    qfx.quantize(model.half(), "int4")
    x = torch.randn(5, 2048).half()
    program = GpuProgram(model, x)
    assert len(parse_launches(program.source)) == 2
    assert_near(program(x)[0], create_reference(model)(x), 2e-3)
