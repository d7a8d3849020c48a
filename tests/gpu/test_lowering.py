"""The code emitted for a GPU. It runs on one if there is one, and otherwise in Triton's interpreter."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils._pytree import tree_leaves

import qfx
from tests.epilogues import EPILOGUES
from tests.gpu.common import DEVICE, get_triton_tolerance
from tests.helpers import (
    DTYPES,
    FORMATS,
    LinearWrapper,
    TinyLanguageModel,
    assert_all_fused,
    assert_near,
    create_reference,
    needs_cuda_build,
)
from tools.gpu_emulation.launches import parse_launches

pytest.importorskip("triton")
pytestmark = needs_cuda_build

from tools.gpu_emulation.program import GpuProgram  # noqa: E402


def create_epilogue_model(format, group_size, dtype, width):
    output_dtype = torch.float16 if dtype == torch.float32 else torch.float32
    model = LinearWrapper(lambda layer, x, residual: (F.silu(layer(x)) + residual).to(output_dtype), width, width)
    return qfx.quantize(model.to(dtype), format, group_size=group_size)


def create_inputs(batch, width, dtype=torch.float32):
    return [torch.randn(*batch, width).to(dtype) for _ in range(2)]


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(("format", "group_size"), FORMATS)
def test_bias_silu_residual_and_cast_are_one_kernel(format, group_size, dtype):
    width = 256 if group_size == 64 else 150
    model = create_epilogue_model(format, group_size, dtype, width)
    program = GpuProgram(model, *create_inputs((2, 5), width, dtype))
    (kernel,) = parse_launches(program.source)
    assert kernel.startswith("triton_tem_")
    for batch in [(2, 5), (3, 2)]:
        inputs = create_inputs(batch, width, dtype)
        assert_near(program(*inputs)[0], create_reference(model)(*inputs), get_triton_tolerance(dtype) + 1e-3)


@pytest.mark.parametrize(
    ("batch", "block_m"), [((), 1), ((1,), 1), ((16,), 16), ((17,), 64), ((1, 5), 16), ((5, 1), 16), ((2, 3, 22), 128)]
)
def test_block_m_depends_on_the_row_count(batch, block_m):
    model, inputs = create_epilogue_model("int4", 64, torch.float16, 128), create_inputs(batch, 128, torch.float16)
    program = GpuProgram(model, *inputs)
    assert len(parse_launches(program.source)) == 1 and f"TILE_M : tl.constexpr = {block_m}\n" in program.source
    assert_near(program(*inputs)[0], create_reference(model)(*inputs), 2e-3)


@pytest.mark.parametrize("name", EPILOGUES)
def test_epilogues_equal_the_reference(name):
    model, inputs = qfx.quantize(LinearWrapper(EPILOGUES[name], 72, 72)), create_inputs((3, 7), 72)
    program = GpuProgram(model, *inputs)
    assert "dequantize" not in " ".join(parse_launches(program.source))
    torch.testing.assert_close(program(*inputs), tree_leaves(create_reference(model)(*inputs)), rtol=1e-3, atol=1e-4)


def test_a_whole_model_with_embedding_and_head():
    model, ids = qfx.quantize(TinyLanguageModel(), "int4"), torch.randint(300, (2, 5))
    program = GpuProgram(model, ids)
    assert all(kernel.startswith("triton_") for kernel in parse_launches(program.source))
    assert_near(program(ids)[0], create_reference(model)(ids), get_triton_tolerance())


def test_a_range_of_rows():
    model = qfx.quantize(LinearWrapper(lambda layer, x: F.linear(x, layer.weight[5:90]), 100, 100, bias=False), "int4")
    x = torch.randn(3, 100)
    program = GpuProgram(model, x)
    assert len(parse_launches(program.source)) == 1
    assert_near(program(x)[0], create_reference(model)(x), get_triton_tolerance())


@pytest.mark.parametrize("entry_point", ["quantize_compile", "backend"])
def test_kernels_option_selects_triton(entry_point):
    model, x = nn.Linear(100, 20).to(DEVICE), torch.randn(3, 100, device=DEVICE)
    if entry_point == "backend":
        compiled = torch.compile(model, backend="qfx", options={"kernels": "triton"})
    else:
        compiled = qfx.quantize_compile(model, kernels="triton")
    actual, report = compiled(x), qfx.explain(compiled, x)
    assert_all_fused(report)
    assert parse_launches(report.graphs[0].code)[0].startswith("triton_tem_")
    (launch,) = report.layers[0].launches
    assert (launch.kernel, launch.fused_ops) == (parse_launches(report.graphs[0].code)[0], ("add",))
    assert launch.regime == "tiles of 16 x 64" and "tl.dot" in report.graphs[0].kernels[launch.kernel]
    assert_near(actual, create_reference(qfx.quantize(model))(x), get_triton_tolerance())
