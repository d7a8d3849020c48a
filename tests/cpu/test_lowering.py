"""The C++ lowering of quantized linears, and epilogue fusion."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import qfx
from qfx.kernels.cpp.gemm import generate_gemm_library
from qfx.kernels.cpp.instruction_sets import get_host_instruction_set
from qfx.torch_compat.pytree import tree_leaves
from tests.epilogues import EPILOGUES
from tests.helpers import (
    DTYPES,
    LinearWrapper,
    assert_all_fused,
    assert_near,
    compile_with,
    create_reference,
    get_tolerance,
    run_python,
)
from tools.gpu_emulation.launches import parse_launches


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(("format", "shape"), [("int8", (3, 5, 128)), ("int4", (1, 1, 128)), ("int4", (7, 100))])
def test_bias_silu_residual_and_cast_are_one_kernel(format, shape, dtype):
    cast = torch.float16 if dtype == torch.float32 else torch.float32
    model = LinearWrapper(lambda layer, x, r: (F.silu(layer(x)) + r).to(cast), shape[-1], shape[-1]).to(dtype)
    inputs = torch.randn(shape).to(dtype), torch.randn(shape).to(dtype)
    qfx.quantize_compile(model, format)
    assert_near(model(*inputs), create_reference(model)(*inputs), get_tolerance(format, dtype) + 1e-3)
    (graph,) = qfx.explain(model, *inputs).graphs
    (kernel,) = parse_launches(graph.code)
    assert kernel.startswith("cpp_") and f"qfx_{format}_{get_host_instruction_set().name}" in graph.code
    assert "#pragma omp parallel" not in graph.code  # the epilogue runs inside the GEMM library's parallel region
    assert "#pragma omp parallel" in generate_gemm_library(model.linear.weight.packing).source


@pytest.mark.parametrize("entry_point", ["quantize_compile", "backend"])
@pytest.mark.parametrize(
    ("format", "double_quant"), [("int4", True), ("nf4", True), ("fp4", False), ("mxfp4", False), ("fp8", False)]
)
def test_every_format_and_scale_type_is_fused(format, double_quant, entry_point):
    model = LinearWrapper(lambda layer, x: F.silu(layer(x)), 200, 40)
    reference = create_reference(qfx.quantize(copy.deepcopy(model), format, double_quant=double_quant))
    compiled, x = compile_with(entry_point, model, format, double_quant=double_quant), torch.randn(9, 200)
    assert_near(compiled(x), reference(x), get_tolerance(format))
    report = qfx.explain(compiled, x)
    assert_all_fused(report)
    (kernel,) = parse_launches(report.graphs[0].code)
    assert kernel.startswith("cpp_") and f"qfx_{format}_" in report.graphs[0].code
    assert ("UNITS" in report.graphs[0].code) == double_quant


@pytest.mark.parametrize("name", EPILOGUES)
def test_epilogues_equal_the_reference(name):
    width = 40 if list(EPILOGUES).index(name) % 2 else 48  # with and without a partial tile
    model = qfx.quantize_compile(LinearWrapper(EPILOGUES[name], width, width), activations="exact")
    reference = create_reference(model)
    for batch in [(3, 5), (2, 37)]:
        inputs = torch.randn(*batch, width), torch.randn(*batch, width)
        torch.testing.assert_close(tree_leaves(model(*inputs)), tree_leaves(reference(*inputs)), rtol=1e-3, atol=1e-4)
    assert_all_fused(qfx.explain(model, *inputs))


def test_a_bfloat16_matmul_with_other_users_is_also_stored():
    model = qfx.quantize_compile(LinearWrapper(EPILOGUES["read_twice"], bias=False).bfloat16())
    inputs = torch.randn(2, 3, 5, 64).bfloat16()
    for actual, expected in zip(model(*inputs), create_reference(model)(*inputs), strict=True):
        assert_near(actual, expected, get_tolerance(dtype=torch.bfloat16))


def test_a_failed_bounds_check_in_an_epilogue_raises():
    model = qfx.quantize_compile(LinearWrapper(lambda layer, x, table, ids: layer(x) + table[ids], 256, 256))
    with pytest.raises(RuntimeError, match="index out of bounds"):
        model(torch.randn(9, 256), torch.randn(4, 256), torch.arange(9))


@pytest.mark.parametrize("shape", [(0, 64), (2, 0, 64)])
def test_empty_inputs(shape):
    assert qfx.quantize_compile(nn.Linear(64, 7))(torch.randn(shape)).shape == (*shape[:-1], 7)


def test_eager_and_compiled_calls_give_the_same_bits():
    layer, x = qfx.quantize(nn.Linear(200, 50, bias=False), "int4"), torch.randn(9, 200)
    eager = layer(x)
    assert torch.equal(qfx.quantize_compile(layer)(x), eager)


def test_freezing_does_not_constant_fold_the_dequantize():
    model, x = qfx.quantize_compile(nn.Linear(64, 64).eval()), torch.randn(2, 64)
    with torch._inductor.config.patch(freezing=True):
        assert_near(model(x), create_reference(model)(x), get_tolerance())
    assert "qfx_int8" in qfx.explain(model, x).graphs[0].code


def test_the_portable_kernels_compile_in_a_graph():
    script = """
        import torch, qfx
        model, x = qfx.quantize_compile(torch.nn.Linear(100, 20), "int4"), torch.randn(5, 100)
        assert "qfx_int4_portable" in qfx.explain(model, x).graphs[0].code
        torch.testing.assert_close(model(x), x @ model.weight.dequantize().T + model.bias)
        print("equal")
    """
    assert "equal" in run_python(script, ATEN_CPU_CAPABILITY="default").stdout
