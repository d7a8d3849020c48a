import copy
import random

import pytest
import torch
import transformers.integrations.moe  # noqa: F401  (registers grouped_mm_fallback)
from torch import nn

import qfx
from tests.experts import EXPERT_MATMULS, Experts, create_tokens
from tests.helpers import (
    FORMAT_NAMES,
    KERNEL_BACKENDS,
    assert_all_fused,
    assert_near,
    create_reference,
    get_statuses,
    get_test_device,
    get_tolerance,
)

LAYOUTS = ["ENK", "EKN"]


@pytest.mark.parametrize("kernels", KERNEL_BACKENDS)
@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("matmul", EXPERT_MATMULS)
def test_eager_calls(matmul, layout, kernels):
    device = get_test_device(kernels)
    model, example_inputs = Experts(matmul, layout).to(device), [tensor.to(device) for tensor in create_tokens(3)]
    qfx.quantize(model, "int4", kernels=kernels, activations="exact", example_inputs=example_inputs)
    assert model.stack.packing.spec.column_count == 64
    for token_count in (1, 40):
        inputs = [tensor.to(device) for tensor in create_tokens(token_count)]
        assert_near(model(*inputs), model.compute_expected(*inputs), get_tolerance(rounds_activations=False))
    if kernels != "reference":
        assert_all_fused(qfx.explain(model, *example_inputs))


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("matmul", EXPERT_MATMULS)
def test_compiled_calls(matmul, layout):
    # Dynamo traces grouped_mm in bfloat16 only.
    dtype = torch.bfloat16 if matmul == "grouped_mm" else torch.float32
    model = qfx.quantize_compile(Experts(matmul, layout).to(dtype))
    for token_count in (3, 40, 1):
        inputs = create_tokens(token_count, dtype=dtype)
        assert_near(model(*inputs), model.compute_expected(*inputs), get_tolerance(dtype=dtype))
        report = qfx.explain(model, *inputs)
        assert_all_fused(report)
        if matmul != "looped":
            (graph,) = report.graphs
            assert "qfx.grouped_linear" in graph.after and "torch.ops.qfx" not in graph.code.partition("def call")[2]


@pytest.mark.parametrize("matmul", [matmul for matmul in EXPERT_MATMULS if matmul != "looped"])
def test_compile_backend(matmul):
    dtype = torch.bfloat16 if matmul == "grouped_mm" else torch.float32
    model, inputs = Experts(matmul).to(dtype), create_tokens(5, dtype=dtype)
    expected = qfx.quantize(copy.deepcopy(model), example_inputs=inputs).compute_expected(*inputs)
    compiled = torch.compile(model, backend="qfx")
    assert_near(compiled(*inputs), expected, get_tolerance(dtype=dtype))
    assert_all_fused(qfx.explain(compiled, *inputs))


@pytest.mark.parametrize("kernels", [backend for backend in KERNEL_BACKENDS if backend != "reference"])
@pytest.mark.parametrize("matmul", [matmul for matmul in EXPERT_MATMULS if matmul != "all_experts"])
def test_an_expert_with_no_token_is_not_read(matmul, kernels):
    inputs = [tensor.to(get_test_device(kernels)) for tensor in create_tokens(20)]
    model = qfx.quantize(Experts(matmul).to(get_test_device(kernels)), kernels=kernels, example_inputs=inputs)
    expected = model(*inputs)
    model.stack.scales.view(-1)[2 * 48 : 3 * 48] = torch.nan
    assert model.stack.dequantize()[2].isnan().all()
    assert torch.equal(model(*inputs), expected)


@pytest.mark.parametrize("kernels", [backend for backend in KERNEL_BACKENDS if backend != "reference"])
@pytest.mark.parametrize("seed", range(8))
def test_seeded_shapes(seed, kernels):
    choose = random.Random(seed).choice
    k, n, format = choose([2, 33, 100, 288]), choose([2, 7, 16, 150]), FORMAT_NAMES[seed % len(FORMAT_NAMES)]
    model = Experts(choose(["gathered", "einsum", "grouped_mm_fallback"]), choose(LAYOUTS), k, n).to(
        get_test_device(kernels)
    )
    inputs = [tensor.to(get_test_device(kernels)) for tensor in create_tokens(choose([1, 2, 9, 70]), k)]
    qfx.quantize(
        model, format, double_quant=format == "nf4", kernels=kernels, activations="exact", example_inputs=inputs
    )
    assert_near(model(*inputs), model.compute_expected(*inputs), get_tolerance(rounds_activations=False))
    assert_all_fused(qfx.explain(model, *inputs))


@pytest.mark.parametrize("entry_point", [qfx.quantize, qfx.quantize_compile])
@pytest.mark.parametrize("matmul", ["gathered", "grouped_mm_fallback"])
def test_input_gradients(matmul, entry_point):
    x, ids = create_tokens(9)
    model = entry_point(Experts(matmul), example_inputs=(x, ids))
    with torch.enable_grad():
        x.requires_grad_()
        actual, expected = (
            torch.autograd.grad(module(x, ids).square().sum(), x)[0] for module in (model, create_reference(model))
        )
    assert_near(actual, expected, get_tolerance())


@pytest.mark.parametrize("entry_point", [qfx.quantize, qfx.quantize_compile])
def test_out_of_range_expert_index_raises(entry_point):
    x, ids = create_tokens(3)
    model = entry_point(Experts("gathered"), example_inputs=(x, ids))
    with pytest.raises((IndexError, RuntimeError), match=r"out of (bounds|range)"):
        model(x, ids + 6)


class MixtureOfExperts(nn.Module):
    def __init__(self):
        super().__init__()
        self.router, self.experts = nn.Linear(64, 6), Experts("gathered")

    def forward(self, x):
        routing_weights, ids = self.router(x).softmax(-1).topk(2)
        return (self.experts(x, ids) * routing_weights[..., None]).sum(1)


@pytest.mark.parametrize("entry_point", [qfx.quantize_compile, lambda model: torch.compile(model, backend="qfx")])
def test_the_router_stays_float(entry_point):
    report = qfx.explain(entry_point(MixtureOfExperts()), torch.randn(5, 64))
    assert get_statuses(report) == {"router.weight": "float", "experts.stack": "fused"}
