"""Injects faults into the kernels. A faulty kernel falls back to the next candidate, and then to the reference."""

import warnings
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import qfx
from qfx import check
from qfx.formats import WeightSpec
from qfx.kernels.triton import attention, autotune, gemm, launch, verification, w8a8
from qfx.kernels.triton.config import REGIME_ROW_COUNTS, GemmProblem, WeightSlice, list_candidates
from qfx.kernels.triton.runtime import GPUS, get_gpu
from qfx.ops.attention import MASKED_ATTENTION
from tests.gpu.common import DEVICE, enable_triton_backend
from tests.helpers import TRITON_DEVICE, assert_near, create_reference, get_statuses, needs_fp8, needs_triton
from tools.gpu_emulation.launches import parse_launches

pytestmark = needs_triton

FAULTS = {
    "wrong_result": "accumulator0 *= 1.1",
    "not_a_number": "accumulator0 *= float('nan')",
    "compile_error": "accumulator0 = tl.no_such_function(accumulator0)",
}


def clear_memory_caches():
    verification._selected_indices.clear()
    for function in (launch._get_launcher, autotune._get_source, gemm.build_gemm_kernel):
        function.cache_clear()
    attention.get_attention_source.cache_clear()
    attention._build_kernels.cache_clear()


@pytest.fixture
def preferred_candidate():
    """Overrides the fixture of that name, so that timings count."""


@pytest.fixture(autouse=True)
def timed_workloads(monkeypatch, tmp_path):
    """Verifies in the interpreter too, with empty caches. The second candidate takes half the time of the first."""
    workloads = []

    def measure_seconds(workload):
        workloads.append(workload)
        return 1 / len(workloads)

    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(verification, "VERIFIED_DEVICE_TYPES", {TRITON_DEVICE})
    monkeypatch.setattr(verification, "measure_seconds", measure_seconds)
    clear_memory_caches()
    yield workloads
    clear_memory_caches()
    verification.rejections.clear()


def inject_fault(monkeypatch, emitter_name, statement):
    emit = getattr(gemm, emitter_name)
    monkeypatch.setattr(gemm, emitter_name, lambda *arguments: [*emit(*arguments), statement])


def create_layer(entry_point=qfx.quantize):
    layer = entry_point(nn.Linear(128, 24, device=DEVICE, dtype=torch.float16), "int4", kernels="triton")
    return layer, torch.randn(3, 128, device=DEVICE).half()


def run_and_list_warnings(layer, x):
    """Compares two outputs with the reference, and returns qfx's warnings."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for _ in range(2):
            assert_near(layer(x), create_reference(layer)(x), 2e-3)
    return [str(warning.message) for warning in caught if warning.category is qfx.QfxWarning]


def get_regime(layer, x):
    (kernel_launch,) = qfx.explain(layer, x).layers[0].launches
    return kernel_launch.regime


@pytest.mark.parametrize("entry_point", [qfx.quantize, qfx.quantize_compile])
@pytest.mark.parametrize("fault", FAULTS)
def test_a_faulty_kernel_falls_back_to_the_next_candidate(fault, entry_point, monkeypatch):
    inject_fault(monkeypatch, "emit_gemv", FAULTS[fault])
    layer, x = create_layer(entry_point)
    (message,) = run_and_list_warnings(layer, x)
    assert "candidate 0 for a torch.float16 int4 matmul with N=24, K=128" in message
    assert get_statuses(qfx.explain(layer, x))["weight"] == "fused"


@pytest.mark.parametrize("entry_point", [qfx.quantize, qfx.quantize_compile])
def test_the_reference_runs_if_every_kernel_is_faulty(entry_point, monkeypatch):
    inject_fault(monkeypatch, "emit_gemv", FAULTS["compile_error"])
    inject_fault(monkeypatch, "_emit_dot_loop", FAULTS["wrong_result"])
    layer, x = create_layer(entry_point)
    assert len(run_and_list_warnings(layer, x)) == 1
    assert get_statuses(qfx.explain(layer, x))["weight"] == "dequantized"


def test_a_fused_norm_falls_back_with_its_kernel(monkeypatch):
    inject_fault(monkeypatch, "emit_gemv", FAULTS["wrong_result"])
    model = nn.Sequential(nn.RMSNorm(128, eps=0.1), nn.Linear(128, 24)).to(DEVICE, torch.float16)
    model[0].weight.normal_()
    qfx.quantize_compile(model, kernels="triton")
    x = torch.randn(1, 128, device=DEVICE).half()
    assert len(run_and_list_warnings(model, x)) == 1
    assert "normalized_linear" in qfx.explain(model, x).graphs[0].after


def test_faulty_attention_falls_back_to_the_reference(monkeypatch):
    enable_triton_backend()
    emit = attention._emit_combine_body
    monkeypatch.setattr(attention, "_emit_combine_body", lambda problem: emit(problem).replace("tl.exp2", "tl.exp"))
    query, keys, values = (torch.randn(1, 2, length, 16, device=DEVICE) for length in (1, 100, 100))
    mask = torch.rand(1, 1, 1, 100, device=DEVICE) < 0.5
    with pytest.warns(qfx.QfxWarning, match="decode attention with head_dim=16"):
        actual = MASKED_ATTENTION(0.25, query, keys, values, mask)
    assert_near(actual, F.scaled_dot_product_attention(query, keys, values, mask), 1e-5)


def test_check_reports_a_kernel_that_was_replaced(monkeypatch):
    inject_fault(monkeypatch, "emit_gemv", FAULTS["wrong_result"])
    monkeypatch.setattr(check, "_REPEAT_COUNT", 1)
    case = check.CheckCase(TRITON_DEVICE, "int8", torch.float16, False, "triton", row_counts=(1,))
    with pytest.warns(qfx.QfxWarning):
        passed, line = check.run_case(case)
    assert not passed and "has a relative error of" in line


def test_the_fastest_is_selected_once_and_stored(timed_workloads):
    layer, x = create_layer(qfx.quantize_compile)
    random_state = torch.get_rng_state()
    layer(x)
    assert torch.equal(random_state, torch.get_rng_state())
    assert get_regime(layer, x) == "tiles of 16 x 64" and len(timed_workloads) == 2
    eager_layer, _ = create_layer()
    assert not run_and_list_warnings(eager_layer, x) and len(timed_workloads) == 4
    clear_memory_caches()
    assert not run_and_list_warnings(eager_layer, x) and len(timed_workloads) == 4


def test_a_failure_reaches_neither_the_selection_cache_nor_the_graph_cache(tmp_path):
    with pytest.MonkeyPatch.context() as patch:
        inject_fault(patch, "emit_gemv", FAULTS["compile_error"])
        inject_fault(patch, "_emit_dot_loop", FAULTS["compile_error"])
        assert run_and_list_warnings(*create_layer(qfx.quantize_compile)) and not list(tmp_path.glob("qfx/kernel-*"))
    clear_memory_caches()
    verification.rejections.clear()
    layer, x = create_layer(qfx.quantize_compile)
    assert parse_launches(qfx.explain(layer, x).graphs[0].code)[0].startswith("triton_tem_")


@pytest.mark.parametrize("entry_point", [qfx.quantize, qfx.quantize_compile])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_correct_kernels_pass_in_every_regime(dtype, entry_point, tmp_path):
    layer = entry_point(nn.Linear(520, 24, device=DEVICE, dtype=dtype), "int4", kernels="triton")
    for m in REGIME_ROW_COUNTS:
        x = torch.randn(m, 520, device=DEVICE).to(dtype)
        assert_near(layer(x), create_reference(layer)(x), 1e-2)
    assert not verification.rejections and len(list(tmp_path.glob("qfx/kernel-*"))) >= 2


def test_one_row_is_timed_on_one_row():
    weight_slice = WeightSlice(WeightSpec.create("int4", (1024, 4096), 64), 1024, 0)
    problem = GemmProblem((weight_slice,), torch.bfloat16, GPUS["sm_90"])
    candidates = list_candidates(problem, 1, bool, is_aligned=True)
    assert [config.block_m for config in candidates] == [16, 1]
    with mock.patch.object(autotune, "select_candidate") as select_candidate:
        autotune.select_gemm_config(problem, candidates, DEVICE)
    create_trial = select_candidate.call_args.args[2]
    assert len(create_trial().expected) == 1


def test_a_kernel_runs_unverified_if_its_trial_has_no_memory(monkeypatch, tmp_path):
    def raise_out_of_memory(*arguments):
        raise torch.OutOfMemoryError

    monkeypatch.setattr(autotune, "create_random_weight", raise_out_of_memory)
    monkeypatch.setattr(verification, "unverified_kernels", set())
    assert not run_and_list_warnings(*create_layer()) and not list(tmp_path.glob("qfx/kernel-*"))
    assert len(verification.unverified_kernels) == 1


def test_nothing_is_timed_under_deterministic_algorithms(timed_workloads, tmp_path):
    layer, x = create_layer(qfx.quantize_compile)
    torch.use_deterministic_algorithms(True, warn_only=True)
    try:
        assert "K split between warps" in get_regime(layer, x)
    finally:
        torch.use_deterministic_algorithms(False)
    assert not timed_workloads and list(tmp_path.glob("qfx/kernel-*"))


def inject_w8a8_fault(monkeypatch, emitter_name, statement, is_affected=lambda _: True):
    """`is_affected` takes the GEMM's config, or the requantize kernel's target spec."""
    emit = getattr(w8a8, emitter_name)

    def emit_with_fault(problem, variant):
        return emit(problem, variant) + f"\n    {statement}" * is_affected(variant)

    monkeypatch.setattr(w8a8, emitter_name, emit_with_fault)


def compile_w8a8_layer(monkeypatch, format, activations, row_count):
    monkeypatch.setattr(w8a8, "TIMED_ROW_COUNTS", {False: 130, True: 130})
    layer = nn.Linear(128, 24, device=DEVICE, dtype=torch.float16)
    qfx.quantize_compile(layer, format, kernels="triton", activations=activations)
    return layer, torch.randn(row_count, 128, device=DEVICE).half()


def test_a_faulty_8_bit_gemm_falls_back_to_the_fastest_other_config(monkeypatch, timed_workloads):
    inject_w8a8_fault(
        monkeypatch, "emit_w8a8_gemm_body", "result *= 1.1", lambda config: config.block_m == config.block_n
    )
    layer, x = compile_w8a8_layer(monkeypatch, "int8", "int8", 130)
    with pytest.warns(qfx.QfxWarning, match="candidate 0 for a torch.float16 matmul with int8 activations"):
        assert_near(layer(x), create_reference(layer)(x), 1e-2)
    assert get_regime(layer, x) == "int8 tensor cores, tiles of 128 x 64" and len(timed_workloads) == 2


@pytest.mark.parametrize(
    ("emitter_name", "statement"),
    [("emit_w8a8_gemm_body", "result = tl.no_such_function(result)"), ("emit_requantize_body", "result ^= 64")],
)
def test_faulty_8_bit_kernels_fall_back_to_float_activations(emitter_name, statement, monkeypatch):
    inject_w8a8_fault(monkeypatch, emitter_name, statement)
    assert len(run_and_list_warnings(*compile_w8a8_layer(monkeypatch, "int4", "int8", 520))) == 1


@pytest.mark.parametrize(("format", "activations"), [("fp8", "int8"), pytest.param("int4", "fp8", marks=needs_fp8)])
def test_correct_8_bit_kernels_are_accepted(format, activations, monkeypatch):
    layer, x = compile_w8a8_layer(monkeypatch, format, activations, 520)
    assert_near(layer(x), create_reference(layer)(x), 5e-2)
    assert not verification.rejections
    assert get_regime(layer, x) == f"requantized for {activations} tensor cores"


@pytest.mark.parametrize("is_gated", [False, True])
def test_every_8_bit_config_agrees_with_the_reference(is_gated, monkeypatch, timed_workloads):
    enable_triton_backend()
    monkeypatch.setattr(w8a8, "TIMED_ROW_COUNTS", {False: 130, True: 260})
    weight_slices = (WeightSlice(WeightSpec.create("int8", (200, 300), None), 150, 5),) * 2
    problem = GemmProblem(weight_slices, torch.float32, get_gpu(DEVICE), is_gated=is_gated)
    for is_large_m in (False, True):
        w8a8.select_w8a8_config(problem, is_large_m, DEVICE)
    assert not verification.rejections and len(timed_workloads) == (4 if is_gated else 6)
