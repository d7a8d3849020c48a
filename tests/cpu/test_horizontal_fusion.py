"""Linears that share an input run in one C++ call."""

import random

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils._pytree import tree_leaves

import qfx
from tests.helpers import assert_all_fused, assert_near, create_reference, get_tolerance
from tools.gpu_emulation.launches import parse_launches


class SharedInputLinears(nn.Module):
    def __init__(self, function, k, output_sizes, biases=None):
        super().__init__()
        self.function = function
        self.linears = nn.ModuleList(
            nn.Linear(k, n, bias) for n, bias in zip(output_sizes, biases or [False] * 9, strict=False)
        )

    def forward(self, x):
        return self.function(*(linear(x) for linear in self.linears))


def collect_outputs(*outputs):
    return outputs


def count_launches(model, x, format="int8"):
    """Checks the outputs against the reference, and returns the number of kernel launches."""
    for actual, expected in zip(tree_leaves(model(x)), tree_leaves(create_reference(model)(x)), strict=True):
        assert_near(actual, expected, 2 * get_tolerance(format, x.dtype))
    report = qfx.explain(model, x)
    assert_all_fused(report)
    return len(parse_launches(report.graphs[-1].code))


@pytest.mark.parametrize(
    ("format", "dtype", "biases"),
    [("int8", torch.float32, None), ("int4", torch.float32, [True] * 3), ("nf4", torch.bfloat16, [True, False, True])],
)
def test_q_k_and_v_are_one_call_with_their_biases(format, dtype, biases):
    model = qfx.quantize_compile(SharedInputLinears(collect_outputs, 200, (300, 7, 33), biases).to(dtype), format)
    generator = random.Random(format)
    for batch in [(1, 1), *((generator.randint(2, 4), generator.randint(2, 70)) for _ in range(3))]:
        x = torch.randn(*batch, 200).to(dtype)
        assert count_launches(model, x, format) == 1
    assert all(result.is_contiguous() and result.untyped_storage().nbytes() == result.nbytes for result in model(x))


@pytest.mark.parametrize(("format", "dtype"), [("int8", torch.float32), ("int4", torch.bfloat16)])
def test_swiglu_and_its_epilogue_are_one_call(format, dtype):
    model = qfx.quantize_compile(
        SharedInputLinears(lambda gate, up: up * F.silu(gate) + 1, 100, (270, 270)).to(dtype), format
    )
    for rows in (2, 3, 47):
        assert count_launches(model, 5 * torch.randn(2, rows, 100).to(dtype), format) == 1


def test_a_linear_with_another_epilogue_keeps_it():
    model = qfx.quantize_compile(SharedInputLinears(lambda a, b, c: (F.gelu(a), b, c), 64, (48, 48, 20), [True] * 3))
    assert count_launches(model, torch.randn(2, 3, 64)) == 2


def test_results_may_be_unused_or_read_by_other_kernels():
    def slice_outputs(a, b, c):
        return a[..., :8] * b[..., 8:16], b.transpose(0, 1) + 1

    assert (
        count_launches(qfx.quantize_compile(SharedInputLinears(slice_outputs, 64, (48, 48, 20))), torch.randn(2, 3, 64))
        == 2
    )


def test_only_weights_with_equal_fusion_keys_are_merged():
    model = SharedInputLinears(collect_outputs, 128, [32] * 4)
    qfx.quantize_compile(model, "int4", overrides={"linears.1": "int8", "linears.2": {"group_size": 32}})
    assert count_launches(model, torch.randn(3, 128), "int4") == 3


def test_row_ranges_of_one_weight_are_merged():
    class ChunkedLinear(nn.Linear):
        def forward(self, x):
            return [F.linear(x, chunk) for chunk in self.weight.chunk(3)]

    assert count_launches(qfx.quantize_compile(ChunkedLinear(64, 3 * 21, bias=False)), torch.randn(3, 64)) == 1


def test_gradients_reach_the_input_and_the_biases():
    model = qfx.quantize_compile(
        SharedInputLinears(lambda *outputs: torch.cat(outputs, -1), 64, (32, 32, 16), [True] * 3)
    )
    x, gradients = torch.randn(2, 3, 64, requires_grad=True), []
    with torch.enable_grad():
        for module in (model, create_reference(model)):
            gradients.append(torch.autograd.grad(module(x).square().sum(), [x, module.linears[1].bias]))
    for actual, expected in zip(*gradients, strict=True):
        assert_near(actual, expected, 2 * get_tolerance())


def test_cpp_wrapper_includes_the_gemm_library():
    model, x = SharedInputLinears(collect_outputs, 64, (32, 16), [True] * 2), torch.randn(3, 64)
    compiled = torch.compile(qfx.quantize(model), backend="qfx", options={"cpp_wrapper": True})
    for actual, expected in zip(compiled(x), create_reference(model)(x), strict=True):
        assert_near(actual, expected, get_tolerance())
