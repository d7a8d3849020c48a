"""The GEMV kernel, and the RMSNorm that the pass fuses into it."""

import random

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils._pytree import tree_leaves
from transformers.models.gemma3.modeling_gemma3 import Gemma3RMSNorm
from transformers.models.llama.modeling_llama import LlamaRMSNorm
from transformers.models.t5.modeling_t5 import T5LayerNorm

import qfx
from qfx.check import VARIANTS
from qfx.formats import WeightSpec
from qfx.formats.description import ALL_FORMATS
from qfx.kernels.triton import verification
from qfx.kernels.triton.autotune import create_gemm_trial
from qfx.kernels.triton.config import GemmConfig, GemmProblem, WeightSlice, constrain_gemv_config
from qfx.kernels.triton.gemm import create_launcher
from qfx.kernels.triton.runtime import get_gpu
from tests.gpu.common import DEVICE, enable_triton_backend, get_triton_tolerance
from tests.helpers import assert_near, create_reference, needs_cuda_build
from tools.gpu_emulation.launches import parse_launches

pytest.importorskip("triton")
pytestmark = needs_cuda_build

from tools.gpu_emulation.program import GpuProgram  # noqa: E402

HALF_DTYPES = [torch.float16, torch.bfloat16]


@pytest.mark.parametrize("dtype", HALF_DTYPES)
@pytest.mark.parametrize("variant", VARIANTS)
def test_seeded_shapes_and_configs_equal_the_reference(variant, dtype):
    rng = random.Random(f"{variant}{dtype}")
    m, n, k, is_gated = rng.randint(1, 16), rng.randint(1, 40), 8 * rng.randint(1, 130), rng.random() < 0.5
    layers = [nn.Linear(k, n, device=DEVICE, dtype=dtype) for _ in range(1 + is_gated)]
    weights = [qfx.quantize(layer, kernels="triton", **VARIANTS[variant]).weight for layer in layers]
    weight_slices = tuple(WeightSlice(weight.packing.spec, n, 0) for weight in weights)
    problem = GemmProblem(weight_slices, dtype, get_gpu(DEVICE), is_gated=is_gated)
    sizes = (rng.choice(choices) for choices in ((1, 8, 16) if m < 4 else (8, 16), (16, 32), (64, 128, 256)))
    config = GemmConfig(*sizes, num_warps=rng.choice((1, 2, 4, 8)), num_stages=rng.randint(1, 3), is_gemv=True)
    # Infinities around x expose out-of-bounds reads.
    x = torch.full((m + 2, k), torch.inf, device=DEVICE, dtype=dtype)[1:-1].normal_()
    output = torch.full((m, n), torch.nan, device=DEVICE, dtype=dtype)
    launch = create_launcher(problem, constrain_gemv_config(problem, config), m)
    launch(x, [tensor for weight in weights for tensor in weight.inner_tensors], output, ())
    gate, *up = (x.double() @ weight.dequantize().double().T for weight in weights)
    assert_near(output, (F.silu(gate) * up[0] if is_gated else gate).to(dtype), 2 * get_triton_tolerance(dtype))


@pytest.mark.parametrize("name", ALL_FORMATS)
def test_imported_scale_types_equal_the_reference(name):
    enable_triton_backend()
    rng, format = random.Random(name), ALL_FORMATS[name]
    scale_type = "e8m0" if format.scale_type == "e8m0" else rng.choice(["float32", "float16"])
    spec, dtype = WeightSpec(name, (20, 200), (1, 32), scale_type), rng.choice(HALF_DTYPES)
    problem = GemmProblem((WeightSlice(spec, 20, 0),), dtype, get_gpu(DEVICE))
    trial = create_gemm_trial(problem, 8, DEVICE)
    config = constrain_gemv_config(problem, GemmConfig(8, 16, is_gemv=True))
    assert verification.get_failure_reason(lambda: trial, config, dtype) is None


def test_an_unaligned_input_uses_the_dot_kernel():
    layer = qfx.quantize(nn.Linear(128, 16, device=DEVICE, dtype=torch.float16), "int4", kernels="triton")
    x = torch.randn(257, device=DEVICE).half()[1:].view(2, 128)
    assert_near(layer(x), create_reference(layer)(x), 2e-3)


class NormalizedLinears(nn.Module):
    def __init__(self, norm, function, width=200):
        super().__init__()
        self.norm, self.function = norm, function
        self.gate, self.up = (nn.Linear(width, 40, bias=False) for _ in range(2))
        for weight in norm.parameters():
            weight.normal_()

    def forward(self, x):
        normalized = self.norm(x)
        return self.function(self.gate(normalized), self.up(normalized), normalized)


def run_and_count_launches(model, x):
    """Compares the outputs with the reference in float64, and returns the launch count."""
    program = GpuProgram(qfx.quantize(model.to(x.dtype)), x)
    for actual, expected in zip(program(x), tree_leaves(create_reference(model).double()(x.double())), strict=True):
        assert_near(actual, expected.to(x.dtype), 2 * get_triton_tolerance(x.dtype))
    assert not any(name.startswith("torch.ops") for name in parse_launches(program.source))
    assert ("'launch_pdl': True" in program.source) == get_gpu(DEVICE).has_dependent_launch
    return len(parse_launches(program.source))


def apply_swiglu(gate, up, normalized):
    return F.silu(gate) * up


@pytest.mark.parametrize("norm_class", [LlamaRMSNorm, Gemma3RMSNorm, T5LayerNorm, nn.RMSNorm])
def test_rms_norm_and_swiglu_are_one_launch(norm_class):
    model = NormalizedLinears(norm_class(200, eps=0.5), apply_swiglu)
    assert run_and_count_launches(model, torch.randn(1, 1, 200).bfloat16()) == 1


@pytest.mark.parametrize("magnitude", [0, 1e-4, 2e4])
def test_a_fused_norm_does_not_overflow_float16(magnitude):
    model = NormalizedLinears(LlamaRMSNorm(200, eps=1e-12), apply_swiglu)
    assert run_and_count_launches(model, (torch.randn(1, 200).clamp(-3, 3) * magnitude).half()) == 1


class CustomNorm(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function, self.weight = function, nn.Parameter(torch.ones(200))

    def forward(self, x):
        return self.function(x, self.weight)


def compute_reciprocal_rms(x, power=2, axis=-1):
    return torch.rsqrt(x.pow(power).mean(axis, keepdim=True) + 1e-2)


NOT_RMS_NORM = {
    "other_power": lambda x, weight: x * compute_reciprocal_rms(x, power=4) * weight,
    "other_axis": lambda x, weight: x * compute_reciprocal_rms(x, axis=0) * weight,
    "other_statistic_input": lambda x, weight: x * compute_reciprocal_rms(x + 1) * weight,
    "other_offset": lambda x, weight: x * compute_reciprocal_rms(x) * (weight + 2),
    "scalar_weight": lambda x, weight: x * compute_reciprocal_rms(x) * weight[:1],
    "no_weight": lambda x, weight: x * compute_reciprocal_rms(x),
}


@pytest.mark.parametrize("name", NOT_RMS_NORM)
def test_patterns_similar_to_rms_norm_equal_the_reference(name):
    run_and_count_launches(NormalizedLinears(CustomNorm(NOT_RMS_NORM[name]), apply_swiglu), torch.randn(1, 200).half())


@pytest.mark.parametrize(("m", "function"), [(3, apply_swiglu), (1, lambda gate, up, x: (F.silu(gate) * up, x))])
def test_a_norm_with_several_rows_or_another_user_is_not_fused(m, function):
    assert run_and_count_launches(NormalizedLinears(LlamaRMSNorm(200), function), torch.randn(m, 200).half()) == 2
