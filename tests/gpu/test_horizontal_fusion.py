"""Linears that share an input, as they are emitted for a GPU."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils._pytree import tree_leaves

import qfx
from tests.gpu.common import DEVICE, get_triton_tolerance
from tests.helpers import assert_near, create_reference, needs_cuda_build
from tools.gpu_emulation.launches import parse_launches

pytest.importorskip("triton")
pytestmark = needs_cuda_build

from tools.gpu_emulation.program import GpuProgram  # noqa: E402


class ParallelLinears(nn.Module):
    def __init__(self, function, k, output_widths, bias=False):
        super().__init__()
        self.function, self.linears = function, nn.ModuleList(nn.Linear(k, n, bias=bias) for n in output_widths)

    def forward(self, x):
        return self.function(*(linear(x) for linear in self.linears))


def return_all(*outputs):
    return outputs


def run_and_count_launches(model, x):
    """Compares the outputs with the reference, and returns the counts of GEMM launches and of other launches."""
    program = GpuProgram(model, x)
    for actual, expected in zip(program(x), tree_leaves(create_reference(model)(x)), strict=True):
        assert_near(actual, expected, 2 * get_triton_tolerance(x.dtype))
    names = parse_launches(program.source)
    gemm_count = sum(name.startswith("triton_tem_") for name in names)
    return gemm_count, len(names) - gemm_count


@pytest.mark.parametrize("batch", [(1,), (2, 5), (40,)])
@pytest.mark.parametrize(("format", "k"), [("int8", 100), ("int4", 2048)])
def test_q_k_and_v_are_one_launch(format, k, batch):
    model = qfx.quantize(ParallelLinears(return_all, k, (100, 7, 33), bias=True).half(), format)
    assert run_and_count_launches(model, torch.randn(*batch, k).half())[0] == 1


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("options", [{"format": "int8"}, {"format": "int4", "double_quant": True}], ids=str)
def test_swiglu_and_its_epilogue_are_one_kernel(options, dtype):
    model = qfx.quantize(ParallelLinears(lambda gate, up: up * F.silu(gate) + 1, 100, (70, 70)).to(dtype), **options)
    assert run_and_count_launches(model, torch.randn(2, 3, 100).to(dtype)) == (1, 0)


@pytest.mark.parametrize(("m", "k", "gemm_count"), [(40, 4096, 1), (130, 128, 2), (520, 128, 2)])
def test_swiglu_in_the_other_regimes(m, k, gemm_count):
    model = qfx.quantize(ParallelLinears(lambda gate, up: F.silu(gate) * up, k, (40, 40)).half(), "nf4")
    assert run_and_count_launches(model, torch.randn(m, k).half())[0] == gemm_count


NOT_SWIGLU = {
    "gelu": lambda gate, up: F.gelu(gate) * up,
    "sigmoid": lambda gate, up: gate.sigmoid() * up,
    "sum": lambda gate, up: F.silu(gate) + up,
    "gate_is_read": lambda gate, up: (F.silu(gate) * up, gate),
    "up_is_read": lambda gate, up: (F.silu(gate) * up, up),
    "activation_is_read": lambda gate, up: (activation := F.silu(gate), activation * up),
    "gate_times_itself": lambda gate, up: (F.silu(gate) * gate, up),
    "squared": lambda gate, up: (gate, up * up),
}


@pytest.mark.parametrize("name", NOT_SWIGLU)
def test_patterns_similar_to_swiglu_equal_the_reference(name):
    model = qfx.quantize(ParallelLinears(NOT_SWIGLU[name], 64, (48, 48)))
    assert run_and_count_launches(model, torch.randn(3, 64))[0] == 1


def test_only_weights_with_equal_specs_are_fused():
    overrides = {"linears.1": "int8", "linears.2": {"group_size": 32}}
    model = qfx.quantize(ParallelLinears(return_all, 128, [32] * 8), "int4", overrides=overrides)
    assert run_and_count_launches(model, torch.randn(3, 128))[0] == 4  # the six with equal specs fuse as four and two


def test_row_ranges_of_one_weight_are_fused():
    class ChunkedLinear(nn.Linear):
        def forward(self, x):
            return [F.linear(x, chunk) for chunk in self.weight.chunk(3)]

    assert run_and_count_launches(qfx.quantize(ChunkedLinear(64, 3 * 21, bias=False)), torch.randn(3, 64))[0] == 1


@pytest.mark.parametrize("k", [64, 1024])
def test_outputs_are_contiguous_and_unaliased(k):
    model, x = qfx.quantize(ParallelLinears(return_all, k, (32, 32, 16))), torch.randn(2, 3, k)
    results = GpuProgram(model, x)(x)
    assert all(result.is_contiguous() and result.untyped_storage().nbytes() == result.nbytes for result in results)
    model.function = lambda a, b, c: (a + 1, b.as_strided((2, 8), (32, 1)) + 1, c)
    assert run_and_count_launches(model, x)[0] == 1


def test_attention_trains_at_a_second_length():
    def attend(*qkv):
        return F.scaled_dot_product_attention(*(x.unflatten(-1, (2, -1)).transpose(1, 2) for x in qkv))

    model = qfx.quantize_compile(ParallelLinears(attend, 64, (64, 64, 64)).to(DEVICE), kernels="triton")
    reference = create_reference(model)
    for length in (3, 5):
        x = torch.randn(2, length, 64, device=DEVICE, requires_grad=True)
        with torch.enable_grad():
            gradients = [torch.autograd.grad(module(x).square().sum(), x)[0] for module in (model, reference)]
        assert_near(*gradients, 1e-4)


def test_multihead_attention_with_biases():
    class CrossAttention(nn.MultiheadAttention):
        def forward(self, x):
            memory = x.flip(0)
            return super().forward(x, memory, memory.clone(), need_weights=True)[0]

    assert run_and_count_launches(qfx.quantize(CrossAttention(40, 2)), torch.randn(5, 2, 40))[0] == 4
