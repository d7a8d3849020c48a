"""The limits of `bench.machine_code` on a sample of its kernels, and the launches of a real model's shapes."""

import math
import re

import pytest
import torch
import transformers
from torch import nn

import qfx
from qfx.kernels.triton.runtime import GPUS
from tests.gpu.common import enable_tf32
from tests.helpers import needs_cuda_build, run_python

pytest.importorskip("triton")
pytestmark = needs_cuda_build

from bench.machine_code import check_limits, compile_variants, is_gemv  # noqa: E402
from tools.gpu_emulation.machine_code import compile_sources  # noqa: E402
from tools.gpu_emulation.program import emit_model_source  # noqa: E402

TENSOR_CORE_OPCODES = {"sm_80": "HMMA", "sm_89": "HMMA", "sm_90": "HGMMA", "sm_100": "UTCHMMA|HMMA", "sm_120": "HMMA"}
TENSOR_CORE_OPCODES |= {"gfx90a": "v_mfma", "gfx942": "v_mfma", "gfx1100": "v_wmma", "gfx1201": "v_wmma"}


@pytest.mark.parametrize(
    ("target", "variants", "dtype", "m"),
    [
        ("sm_90", ["int4 g128", "int4", "int4 double", "nf4", "mxfp4", "int8", "fp8"], torch.bfloat16, 13),
        ("sm_90", ["int4", "int8"], torch.float16, 130),
        *((target, ["int4", "nf4"], torch.bfloat16, 1) for target in GPUS if target != "sm_90"),
    ],
)
def test_dot_kernel_meets_the_limits(target, variants, dtype, m):
    for variant, binary in zip(variants, compile_variants(target, variants, dtype, m, candidate_index=-1), strict=True):
        assert check_limits(binary, target, variant, dtype, m)[1] == [], variant
        assert re.search(TENSOR_CORE_OPCODES[target], binary.assembly)
        assert target not in ("sm_80", "sm_89") or not re.search(r"local_alloc %weights", binary.gpu_ir)


@pytest.mark.parametrize(
    ("target", "variants", "m"),
    [
        ("sm_90", ["int4 g128", "int4 double", "nf4", "mxfp4", "int8", "fp8"], 13),
        *((target, ["int4"], 1) for target in ("sm_80", "sm_89", "sm_100", "sm_120")),
    ],
)
def test_gemv_kernel_meets_the_limits(target, variants, m):
    for variant, binary in zip(variants, compile_variants(target, variants, torch.bfloat16, m), strict=True):
        assert is_gemv(binary) and check_limits(binary, target, variant, torch.bfloat16, m)[1] == [], variant
        assert ("griddepcontrol.wait" in binary.gpu_ir) == (GPUS[target].capability >= 90)


@pytest.mark.parametrize("target", ["gfx90a", "gfx942", "gfx1100"])
def test_tf32_compiles_on_amd(target):
    with enable_tf32():
        (binary,) = compile_variants(target, ["int8"], torch.float32, 1)
    assert ("tf32" in binary.gpu_ir) == (target == "gfx942")


def test_float32_uses_no_tensor_cores():
    (binary,) = compile_variants("sm_90", ["int4"], torch.float32, 1)
    assert "FFMA" in binary.assembly and not re.search("HG?MMA", binary.assembly)


class DecoderLayer(nn.Module):
    def __init__(self):
        super().__init__()
        config = transformers.LlamaConfig(intermediate_size=14336, num_key_value_heads=8, attn_implementation="eager")
        self.layer = transformers.models.llama.modeling_llama.LlamaDecoderLayer(config, 0)

    def forward(self, x):
        return self.layer(x, position_embeddings=(x[..., :128], x[..., 128:256]))


def emit_decode_source(model, k):
    x = torch.empty(1, 1, k, dtype=torch.bfloat16, device="meta")
    return emit_model_source("sm_90", qfx.quantize(model.bfloat16(), "int4", group_size=128), x)


def get_grid_sizes(source):
    grids = re.findall(r"triton_tem_\w+\.run\(.*, (\d+), (\d+), (\d+), stream=", source)
    return [math.prod(map(int, grid)) for grid in grids]


def test_llama_3_8b_fills_an_h100_with_four_launches_a_layer():
    with torch.device("meta"):
        layer = DecoderLayer()
        linears = [nn.Linear(*child.weight.shape[::-1]) for child in layer.modules() if isinstance(child, nn.Linear)]
        linears.append(nn.Linear(4096, 128256))
    source = emit_decode_source(layer, 4096)
    grid_sizes = get_grid_sizes(source)
    assert len(grid_sizes) == 4 and min(grid_sizes) >= 132
    assert all(get_grid_sizes(emit_decode_source(linear, linear.in_features))[0] >= 132 for linear in linears)
    (binaries,) = compile_sources([source], "sm_90")
    assert [check_limits(binary, "sm_90", "int4 g128", torch.bfloat16, 1)[1] for binary in binaries] == [[]] * 4


def test_the_eager_kernels_compile():
    run_python("""
        import torch, triton
        from triton.backends.compiler import GPUTarget
        from qfx.formats import WeightSpec
        from qfx.kernels.triton import gemm
        from qfx.kernels.triton.config import GemmProblem, WeightSlice, list_candidates
        from qfx.kernels.triton.runtime import GPUS

        weights = (WeightSlice(WeightSpec.create("int4", (100, 600), 64), 30, None),)
        plain, grouped = (GemmProblem(weights, torch.bfloat16, GPUS["sm_90"], flag) for flag in (False, True))
        kernels = [
            gemm.build_gemm_kernel(problem, config)
            for problem in (plain, grouped)
            for config in list_candidates(problem, 1, bool, is_aligned=True)
        ]
        assert len(kernels) == 4
        types = dict.fromkeys(["M", "GROUP_COUNT", "SIZE", "FIRST_ROW"], "i32")
        types |= {"CODES0": "*i32", "GROUP_OFFSETS": "*i64", "FIRST_ROWS": "*i64", "PARTIALS": "*fp32"}
        for kernel in [*kernels, gemm._build_dequantize_kernel(plain), gemm._build_reduction_kernel(4, plain.gpu)]:
            source = triton.compiler.ASTSource(kernel, {name: types.get(name, "*bf16") for name in kernel.arg_names})
            assert triton.compile(source, target=GPUTarget("cuda", 90, 32)).asm["cubin"]
    """)
