"""`activations="int8"` and `"fp8"`. The code runs on a GPU if there is one, and otherwise in the interpreter."""

import copy
import pickle
import re

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils._pytree import tree_leaves
from torchao.quantization import Int8Tensor, PerRow
from torchao.quantization.quantize_.workflows import Float8Tensor

import qfx
from qfx import errors
from qfx.compiler.backend.entry_point import backend
from qfx.formats.reference import dequantize_rows
from qfx_cli import parser
from tests.experts import Experts, create_tokens
from tests.gpu.common import DEVICE, get_triton_tolerance
from tests.helpers import (
    LinearWrapper,
    TinyLanguageModel,
    assert_all_fused,
    assert_near,
    create_reference,
    needs_cuda_build,
    needs_fp8,
)
from tools.gpu_emulation.launches import parse_launches

pytest.importorskip("triton")
pytestmark = needs_cuda_build

from tools.gpu_emulation.machine_code import compile_sources  # noqa: E402
from tools.gpu_emulation.program import GpuProgram, emit_model_source  # noqa: E402

ACTIVATIONS = ["int8", pytest.param("fp8", marks=needs_fp8)]
# On Gaussian input, quantizing adds about 0.7% (int8) or 2.6% (fp8). An H100 accumulates fp8 below float32 precision.
EMULATION_TOLERANCE = {"int8": 1e-3, "fp8": 3e-3}


def round_rows(x, activations):
    """Quantizes and dequantizes each row with torchao, whose int8 levels are -128 to 127 and not symmetric."""
    rows = x.float().reshape(-1, x.shape[-1])
    if activations == "fp8":
        return Float8Tensor.from_hp(rows, granularity=PerRow(), hp_value_lb=1e-30).dequantize().view(x.shape)
    scales = rows.abs().amax(-1, keepdim=True).clamp(min=1e-30) / 127
    return Int8Tensor.from_hp(rows, PerRow(), scale=scales).dequantize().view(x.shape)


def create_w8a8_reference(model, activations):
    """Returns the dequantized model in float32, with the input of each linear rounded to 8 bits."""
    reference = create_reference(model).float()
    for module in reference.modules():
        if isinstance(module, nn.Linear):
            module.register_forward_pre_hook(lambda _, inputs: round_rows(inputs[0], activations))
    return reference


def compute_representable_magnitudes(weight):
    """Returns the largest magnitude that any code would have in each row."""
    spec = weight.packing.spec
    inner_tensors = weight.packing.layout.unpack(spec, weight.packing.map_tensors_by_name(weight.inner_tensors))
    codes = torch.arange(2**spec.format.bits) - spec.format.is_signed * 2 ** (spec.format.bits - 1)
    levels = codes[:, None, None].expand(-1, spec.padded_row_count, spec.padded_column_count)
    return dequantize_rows(spec, levels, inner_tensors, torch.float32).abs().amax((0, 2))[: spec.row_count, None]


def count_8_bit_gemms(source):
    return source.count("accumulator = tl.dot(weights.to(x.dtype, bitcast=True)")


def run_and_compare(model, activations, x):
    program = GpuProgram(model, x)
    bound = EMULATION_TOLERANCE[activations] + get_triton_tolerance(x.dtype) / 2
    for actual, expected in zip(
        program(x), tree_leaves(create_w8a8_reference(model, activations)(x.float())), strict=True
    ):
        assert actual.dtype == x.dtype
        assert_near(actual.float(), expected, bound)
    return program


class NormalizedProjections(nn.Module):
    def __init__(self, combine, width, output_widths):
        super().__init__()
        self.combine, self.norm = combine, nn.RMSNorm(width)
        self.linears = nn.ModuleList(nn.Linear(width, output_width, bias=False) for output_width in output_widths)

    def forward(self, x):
        normalized = self.norm(x)
        return self.combine(*(linear(normalized) for linear in self.linears))


@pytest.mark.parametrize("activations", ACTIVATIONS)
def test_norm_with_quantization_and_swiglu_with_residual_are_two_kernels(activations):
    model = NormalizedProjections(lambda gate, up: F.silu(gate) * up + 0.125, 256, (70, 70))
    qfx.quantize(model, activations, activations=activations)
    program = run_and_compare(model, activations, torch.randn(2, 70, 256))
    quantize, gemm = parse_launches(program.source)
    assert quantize.startswith(("triton_per_", "triton_red_")) and gemm.startswith("triton_tem_")
    assert count_8_bit_gemms(program.source) == 1
    assert f"'X': '*{'i8' if activations == 'int8' else 'fp8e4nv'}'" in program.source.replace("arg_", "")


def test_linears_that_share_an_input_quantize_it_once():
    model = NormalizedProjections(lambda *outputs: outputs, 64, (130, 7, 33, 16, 20))
    program = run_and_compare(qfx.quantize(model, activations="int8"), "int8", torch.randn(129, 64))
    assert count_8_bit_gemms(program.source) == 2  # four weights and one
    assert len(re.findall(r"empty_strided_cuda\(.*torch\.int8\)", program.source)) == 1


@pytest.mark.parametrize(
    ("activations", "dtype"), [("int8", torch.bfloat16), pytest.param("fp8", torch.float16, marks=needs_fp8)]
)
def test_ragged_shapes_with_bias_at_other_row_counts(activations, dtype):
    model = qfx.quantize(nn.Linear(150, 37).to(dtype), activations, activations=activations)
    program = run_and_compare(model, activations, torch.randn(513, 150).to(dtype))
    assert count_8_bit_gemms(program.source) == 1
    x = torch.randn(2300, 150).to(dtype)  # more than one group of M blocks
    assert_near(program(x)[0].float(), create_w8a8_reference(model, activations)(x.float()), 4e-3)


def test_column_scales_of_a_head_apply_before_quantization():
    model, ids = qfx.quantize(TinyLanguageModel(depth=0), activations="int8"), torch.randint(300, (2, 70))
    program = GpuProgram(model, ids)
    assert model.lm_head.weight.packing.spec.has_column_affine and count_8_bit_gemms(program.source) == 1
    assert_near(program(ids)[0], create_reference(model)(ids), 1e-2)


def test_experts_keep_float_activations():
    inputs = create_tokens(130)
    model = qfx.quantize(Experts("all_experts", "EKN"), activations="int8", example_inputs=inputs)
    assert_near(GpuProgram(model, *inputs)(*inputs)[0], model.compute_expected(*inputs), get_triton_tolerance())


def test_a_range_of_rows():
    model = LinearWrapper(lambda layer, x: F.linear(x, layer.weight[5:90]), 64, 100, bias=False)
    model, x = qfx.quantize(model, activations="int8"), torch.randn(130, 64)
    assert_near(GpuProgram(model, x)(x)[0], create_reference(model)(round_rows(x, "int8")), EMULATION_TOLERANCE["int8"])


@pytest.mark.filterwarnings("ignore::RuntimeWarning")  # NumPy's, in the interpreter
@pytest.mark.parametrize("activations", ACTIVATIONS)
@pytest.mark.parametrize(("dtype", "smallest", "largest"), [(torch.float16, 1e-3, 6e4), (torch.float32, 1e-25, 3e38)])
def test_extreme_rows_equal_the_reference_and_affect_no_other_row(activations, dtype, smallest, largest):
    model = qfx.quantize(nn.Linear(64, 32, bias=False).to(dtype), activations, activations=activations)
    x = torch.randn(130, 64)
    x[0], x[1], x[2, 5], x[3] = 0, x[1] * smallest, -largest, x[3].sign() * largest / 4
    x[4, 7], x[5, 9] = torch.nan, torch.inf
    x = x.to(dtype)
    (actual,), expected = GpuProgram(model, x)(x), create_w8a8_reference(model, activations)(x.float())
    assert not actual[0].any() and not actual[4:6].isfinite().any()
    for rows in (1, 2, 3, slice(6, None)):
        assert_near(actual[rows].float(), expected[rows], 3e-3)


@pytest.mark.parametrize(
    ("options", "activations", "dtype"),
    [
        ({"format": "int4", "double_quant": True}, "int8", torch.bfloat16),
        ({"format": "nf4"}, "int8", torch.float32),
        ({"format": "int8", "group_size": 32}, "int8", torch.float16),
        pytest.param({"format": "int4z", "group_size": 128}, "fp8", torch.float16, marks=needs_fp8),
        pytest.param({"format": "int8"}, "fp8", torch.float32, marks=needs_fp8),
    ],
    ids=str,
)
def test_other_formats_are_requantized_to_the_nearest_level(options, activations, dtype):
    """Each row of x is one-hot, which quantizes exactly, so the output shows the requantized weight."""
    model = nn.Linear(150, 70, bias=False)
    model.weight *= torch.logspace(-1, 1, 70)[:, None]
    model.weight[3] = 0
    qfx.quantize(model.to(dtype), **options, activations=activations)
    x = torch.eye(150, dtype=dtype).repeat(4, 1)
    program = GpuProgram(model, x)
    assert count_8_bit_gemms(program.source) == 1 and "extern_kernels" not in " ".join(parse_launches(program.source))
    actual, expected = program(x)[0][-150:].T.float(), model.weight.dequantize().float()
    magnitudes = compute_representable_magnitudes(model.weight)
    half_step = magnitudes / 254 if activations == "int8" else expected.abs() / 16 + magnitudes * 1e-5
    assert ((actual - expected).abs() <= half_step + 2 * torch.finfo(dtype).eps * expected.abs()).all()


@pytest.mark.parametrize(("format", "row_count"), [("int8", 1), ("int8", 128), ("int4", 512)])
def test_few_rows_keep_the_weight_only_kernels(format, row_count):
    model = qfx.quantize(nn.Linear(64, 32), format, activations="int8")
    assert count_8_bit_gemms(emit_model_source("sm_90", model, torch.randn(row_count, 64))) == 0


@pytest.mark.parametrize(("target", "activations"), [("sm_80", "fp8"), ("gfx942", "int8")])
def test_a_gpu_without_the_tensor_cores_warns_and_keeps_float_activations(target, activations, monkeypatch):
    monkeypatch.setattr(errors, "_emitted_warnings", set())
    model = qfx.quantize(nn.Linear(64, 32), activations, activations=activations)
    with pytest.warns(qfx.QfxWarning, match=f"activations='{activations}' acts as 'auto': it needs an NVIDIA"):
        assert count_8_bit_gemms(emit_model_source(target, model, torch.randn(130, 64))) == 0


def test_the_backend_switches_kernels_with_the_row_count_and_explain_shows_it():
    model = nn.Linear(64, 32).to(DEVICE)
    compiled = torch.compile(model, backend=backend, dynamic=True, options={"kernels": "triton", "activations": "int8"})
    quantized, x = qfx.quantize(copy.deepcopy(model).cpu()), torch.randn(130, 64)
    assert_near(compiled(x.to(DEVICE)), create_w8a8_reference(quantized, "int8")(x), EMULATION_TOLERANCE["int8"])
    report = qfx.explain(compiled, x.to(DEVICE))
    assert_all_fused(report)
    assert report.layers[0].launches[0].regime.startswith("int8 tensor cores")
    assert_near(compiled(x[:5].to(DEVICE)), create_reference(quantized)(x[:5]), get_triton_tolerance())


def test_eager_calls_and_graphs_with_gradients_keep_float_activations():
    model = qfx.quantize(nn.Linear(64, 32).to(DEVICE), kernels="triton", activations="int8")
    reference, x = create_reference(model), torch.randn(130, 64, device=DEVICE, requires_grad=True)
    assert_near(model(x), reference(x), get_triton_tolerance())
    qfx.quantize_compile(model)
    with torch.enable_grad():
        actual, expected = (torch.autograd.grad(module(x).square().sum(), x)[0] for module in (model, reference))
    assert_near(actual, expected, 1e-4)


def test_a_cpu_warns_and_runs_as_with_auto(monkeypatch):
    monkeypatch.setattr(errors, "_emitted_warnings", set())
    model, x = nn.Linear(64, 32), torch.randn(130, 64)
    expected = qfx.quantize(copy.deepcopy(model))(x)
    qfx.quantize_compile(model, activations="int8", options={"force_disable_caches": True})
    with pytest.warns(qfx.QfxWarning, match="activations='int8' acts as 'auto': it needs the Triton kernels"):
        assert_near(model(x), expected, 1e-6)


@pytest.mark.parametrize("activations", ["int8", "fp8"])
def test_the_setting_survives_checkpoints_pickles_and_the_command_line(activations, tmp_path):
    model = qfx.quantize(nn.Linear(64, 32), "int4", activations=activations)
    qfx.save(model, tmp_path)
    for restored in (qfx.load(nn.Linear(64, 32), tmp_path), pickle.loads(pickle.dumps(model))):
        assert restored.weight.packing.activations == activations
    assert parser.parse_arguments(["bench", "MODEL", "--activations", activations]).activations == activations


def test_the_kernels_compile_for_8_bit_tensor_cores_without_spills():
    sources = []
    for format, activations in [("int8", "int8"), ("int4", "fp8")]:
        with torch.device("meta"):
            model = NormalizedProjections(lambda q, gate, up: (q, F.silu(gate) * up), 4096, [4096] * 3).bfloat16()
            x = torch.empty(2048, 4096, dtype=torch.bfloat16)
        sources.append(emit_model_source("sm_90", qfx.quantize(model, format, activations=activations), x))
    for binaries, instruction in zip(compile_sources(sources, "sm_90"), ("IGMMA", "QGMMA"), strict=True):
        assert not any(binary.spilled_bytes for binary in binaries)
        gemms = [binary for binary in binaries if instruction in binary.assembly]
        assert len(gemms) == 2
        assert not any(re.search(r"local_alloc %(weights|accumulator)", gemm.gpu_ir) for gemm in gemms)
