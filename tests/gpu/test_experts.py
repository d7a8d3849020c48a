"""The grouped kernel as it is emitted for a GPU."""

import pytest
import torch
import transformers.integrations.moe  # noqa: F401  (registers grouped_mm_fallback)

import qfx
from qfx.formats import WeightSpec
from qfx.kernels.triton.config import GemmProblem, WeightSlice, list_candidates
from qfx.kernels.triton.runtime import GPUS
from tests.experts import Experts, create_tokens
from tests.gpu.common import get_triton_tolerance
from tests.helpers import assert_near, needs_cuda_build
from tools.gpu_emulation.launches import parse_launches

pytest.importorskip("triton")
pytestmark = needs_cuda_build

from tools.gpu_emulation.machine_code import compile_sources  # noqa: E402
from tools.gpu_emulation.program import GpuProgram, emit_model_source  # noqa: E402


class SortedExperts(Experts):
    """Takes its tokens already sorted, since the interpreter cannot run Triton's sort."""

    def forward(self, x, offsets):
        return torch.ops.transformers.grouped_mm_fallback(x, self.stack.mT, offsets).relu()


@pytest.mark.parametrize(("format", "dtype"), [("int8", torch.float32), ("int4", torch.float16)])
@pytest.mark.parametrize("offsets", [(0, 1, 1, 2, 3, 3), (70, 70, 75, 140, 141, 150)], ids=["decode", "prefill"])
def test_sorted_tokens(offsets, format, dtype):
    offsets = torch.tensor(offsets, dtype=torch.int32)
    x = torch.randn(offsets[-1], 100).to(dtype)
    model = qfx.quantize(SortedExperts("gathered", k=100, n=70).to(dtype), format, example_inputs=(x, offsets))
    program = GpuProgram(model, x, offsets)
    assert parse_launches(program.source)[-1].startswith("triton_tem_")
    ids = torch.searchsorted(offsets, torch.arange(len(x)), right=True)[:, None]
    assert_near(program(x, offsets)[0], model.compute_expected(x, ids)[:, 0].relu(), get_triton_tolerance(dtype))


def test_every_expert_on_every_token_runs_and_compiles():
    inputs = create_tokens(5, dtype=torch.bfloat16)
    model = qfx.quantize(Experts("all_experts", "EKN").bfloat16(), "int4", example_inputs=inputs)
    program = GpuProgram(model, *inputs)
    assert_near(program(*inputs)[0], model.compute_expected(*inputs), get_triton_tolerance(torch.bfloat16))
    for target in ("sm_90", "gfx942"):
        ((binary,),) = compile_sources([emit_model_source(target, model, *inputs)], target)
        assert binary.register_count


def test_one_token_has_a_block_for_each_strip_of_each_chosen_expert():
    """Qwen3-30B-A3B's smallest matmul: 8 of 128 experts, each 768 x 2048."""
    weight_slice = WeightSlice(WeightSpec.create("int4", (128 * 768, 2048), 64), 768, None)
    problem = GemmProblem((weight_slice,), torch.bfloat16, GPUS["sm_90"], is_grouped=True)
    config, *_ = list_candidates(problem, 8 / 128, bool, is_aligned=True)
    assert config.is_gemv and 8 * problem.count_n_blocks(config.block_n, 0) >= 2 * problem.gpu.sm_count


def test_experts_on_the_gemv_kernel():
    offsets = torch.tensor((0, 1, 1, 2, 20, 20), dtype=torch.int32)
    x = torch.randn(20, 136).half()
    model = qfx.quantize(SortedExperts("gathered", k=136, n=70).half(), "int4", example_inputs=(x, offsets))
    program = GpuProgram(model, x, offsets)
    assert "mma.sync" in program.source
    ids = torch.searchsorted(offsets, torch.arange(len(x)), right=True)[:, None]
    assert_near(program(x, offsets)[0], model.compute_expected(x, ids)[:, 0].relu(), get_triton_tolerance(x.dtype))
