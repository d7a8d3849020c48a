"""`calibration=batches`, on models that are not language models."""

import copy
import gc
import sys
import threading
import weakref

import pytest
import torch
import torch.nn.functional as F
import transformers.integrations.moe  # noqa: F401  (registers grouped_mm_fallback)
from torch import nn
from torch.utils._python_dispatch import is_in_torch_dispatch_mode

import qfx
from qfx.algorithms.gptq import HessianAccumulator
from qfx.quantization.calibration import hessians
from tests.experts import EXPERT_MATMULS, Experts, create_tokens
from tests.helpers import (
    Block,
    LinearWrapper,
    ParameterWrapper,
    assert_all_fused,
    assert_unchanged,
    create_reference,
    run_python,
    snapshot_parameters,
)

LOW_RANK_BASIS = torch.randn(6, 64, generator=torch.Generator().manual_seed(1)) / 2


def create_inputs(*shape):
    """Returns inputs that are nearly low-rank, like real activations."""
    return torch.randn(*shape, 6) @ LOW_RANK_BASIS + 0.1 * torch.randn(*shape, 64)


def compute_error(original, model, *arguments):
    return float((create_reference(model)(*arguments) - original(*arguments)).square().sum())


def create_blocks(depth=3):
    return nn.Sequential(*(Block() for _ in range(depth)))


def have_equal_weights(first, second):
    return all(map(torch.equal, first.parameters(), second.parameters()))


@pytest.fixture
def one_block_at_a_time(monkeypatch):
    monkeypatch.setattr(hessians, "_MAX_CPU_HESSIAN_BYTES", 1)


class Attention(nn.MultiheadAttention):
    def __init__(self, is_cross_attention):
        super().__init__(64, 4, batch_first=True)
        self.is_cross_attention = is_cross_attention

    def forward(self, x):
        other = x.flip(1) if self.is_cross_attention else x
        return super().forward(x, other, other)[0]


class Pointwise(nn.Conv1d):
    def forward(self, x):
        return super().forward(x.mT)


LINEARS = {
    "module": lambda: nn.Linear(64, 48),
    "read by its parent": lambda: LinearWrapper(lambda linear, x: x @ linear.weight.T),
    "cast first": lambda: LinearWrapper(lambda linear, x: F.linear(x.double(), linear.weight.double())),
    "in chunks": lambda: LinearWrapper(lambda linear, x: sum(F.linear(x, chunk) for chunk in linear.weight.chunk(2))),
    "called twice": lambda: LinearWrapper(lambda linear, x: linear(x) + linear(x.flip(-1))),
    "[K, N]": lambda: ParameterWrapper(lambda w, x: x @ w, 64, 48),
    "on the left": lambda: ParameterWrapper(lambda w, x: w @ x.mT, 48, 64),
    "einsum": lambda: ParameterWrapper(lambda w, x: torch.einsum("btk,khd->bthd", x, w), 64, 4, 8),
    "convolution": lambda: Pointwise(64, 48, 1),
    "self-attention": lambda: Attention(is_cross_attention=False).eval(),
    "cross-attention": lambda: Attention(is_cross_attention=True).eval(),
    "encoder layer": lambda: nn.TransformerEncoderLayer(64, 4, 128, batch_first=True).eval(),
}


@pytest.mark.parametrize("form", LINEARS)
def test_every_form_of_linear_is_calibrated(form):
    original, batches, x = LINEARS[form](), list(create_inputs(3, 8, 20)), create_inputs(8, 20)
    model = qfx.quantize(copy.deepcopy(original), "int4", calibration=batches)
    data_free = qfx.quantize(copy.deepcopy(original), "int4", calibration=None, example_inputs=x)
    assert compute_error(original, model, x) < 0.4 * compute_error(original, data_free, x)
    assert not any("data-free" in layer.reason for layer in qfx.explain(model, x).layers)


@pytest.mark.parametrize("layout", ["ENK", "EKN"])
@pytest.mark.parametrize("form", EXPERT_MATMULS)
def test_experts_are_calibrated_and_one_without_tokens_gets_the_data_free_fit(form, layout):
    original, (batch, held_out) = Experts(form, layout), [(create_inputs(200), create_tokens(200)[1]) for _ in range(2)]
    model = qfx.quantize(copy.deepcopy(original), "int4", calibration=[batch])
    data_free = qfx.quantize(copy.deepcopy(original), "int4", calibration=None, example_inputs=batch)
    assert compute_error(original, model, *held_out) < 0.3 * compute_error(original, data_free, *held_out)
    if form != "all_experts":
        single_expert, orient = nn.Linear(64, 48), torch.t if layout == "EKN" else torch.clone
        single_expert.weight.copy_(orient(original.stack[2]))
        assert torch.equal(orient(model.stack.dequantize()[2]), qfx.quantize(single_expert, "int4").weight)
        assert "48 of its 288 rows" in qfx.explain(model, *held_out).layers[0].reason


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float64])
@pytest.mark.parametrize("format", ["nf4", "int8"])
def test_other_dtypes_and_formats(format, dtype):
    original, x = nn.Linear(64, 64).to(dtype), create_inputs(500).to(dtype)
    model, data_free = (qfx.quantize(copy.deepcopy(original), format, calibration=batches) for batches in ([x], None))
    errors = (layer.weight.double().dequantize() - original.weight.double() for layer in (model, data_free))
    calibrated, uncalibrated = ((x.double() @ matrix.T).norm() for matrix in errors)
    assert model.weight.dtype == dtype and calibrated < 0.5 * uncalibrated


def test_the_callers_autocast_and_inference_mode_apply_to_the_model_but_not_to_gptq():
    original, x = create_blocks(), create_inputs(500).bfloat16()
    with torch.autocast("cpu"), torch.inference_mode():
        model = qfx.quantize(copy.deepcopy(original), "int4", calibration=[x])
    data_free = qfx.quantize(copy.deepcopy(original), "int4")
    assert compute_error(original, model, x.float()) < 0.3 * compute_error(original, data_free, x.float())


def test_a_weight_that_no_batch_reaches_is_reported():
    model, x = Block(), create_inputs(100)
    model.unused = nn.Linear(64, 64)
    data_free = qfx.quantize(copy.deepcopy(model), "int4")
    reasons = [layer.reason for layer in qfx.explain(qfx.quantize(model, "int4", calibration=[x]), x).layers]
    assert reasons == ["", "", "this run did not read it; data-free fit: no calibration input reached it"]
    assert have_equal_weights(model.unused, data_free.unused)


def test_the_memory_budget_bounds_live_hessians_and_keeps_the_result(monkeypatch):
    alive, live_counts, calls = weakref.WeakSet(), [], []

    class CountingAccumulator(HessianAccumulator):
        def add_inputs(self, rows):
            alive.add(self)
            live_counts.append(len(alive))
            super().add_inputs(rows)

    original, batches = create_blocks(12), [create_inputs(50), create_inputs(3, 20), create_inputs(7)]
    unbounded = qfx.quantize(copy.deepcopy(original), "int4", calibration=batches)
    monkeypatch.setattr(hessians, "_MAX_CPU_HESSIAN_BYTES", 1)
    monkeypatch.setattr(hessians, "HessianAccumulator", CountingAccumulator)
    for block in original:
        block.register_forward_pre_hook(lambda block, arguments: calls.append(block))
    thread_count = threading.active_count()
    qfx.quantize(original, "int4", calibration=iter(batches))
    assert max(live_counts) == 2  # one block's linears
    assert len(calls) == 12 * len(batches)  # which makes time linear in depth
    assert threading.active_count() == thread_count and not is_in_torch_dispatch_mode()
    for first, second in zip(original.parameters(), unbounded.parameters(), strict=True):
        assert (first == second).float().mean() > 0.99  # a batched matmul may round differently


@pytest.mark.skipif(sys.platform != "linux", reason="counts threads in /proc")
def test_a_suspended_batch_holds_one_thread_and_no_openmp_workers():
    script = """
        import os, torch, qfx
        from qfx.quantization.calibration import hessians
        from tests.helpers import Block
        hessians._MAX_CPU_HESSIAN_BYTES = 1
        torch.set_num_threads(3)
        model, counts = torch.nn.Sequential(Block(), Block()), []
        model[1].register_forward_pre_hook(lambda *_: counts.append(len(os.listdir("/proc/self/task"))))
        qfx.quantize(model, "int4", calibration=torch.randn(20, 1000, 64).unbind())
        print(counts[-1] - counts[0], torch.get_num_threads())
    """
    growth, thread_count = map(int, run_python(script, OMP_WAIT_POLICY="passive").stdout.split())
    assert growth < 30 and thread_count == 3


def test_experts_in_a_list_see_every_batch_in_whatever_order_they_are_reached(one_block_at_a_time):
    class Routed(nn.Module):
        def __init__(self):
            super().__init__()
            self.experts = nn.ModuleList(nn.Linear(64, 64) for _ in range(2))

        def forward(self, x, order):
            return sum(self.experts[index](x) for index in order)

    original, first, second = Routed(), create_inputs(100), create_inputs(100).flip(-1)
    reordered, in_order = (
        qfx.quantize(copy.deepcopy(original), "int4", calibration=[(first, [0, 1]), (second, order)])
        for order in ([1, 0], [0, 1])
    )
    assert have_equal_weights(reordered, in_order)


def test_a_model_in_training_keeps_its_state_and_gets_the_same_codes():
    original = nn.Sequential(nn.Linear(64, 64), nn.BatchNorm1d(64), nn.Dropout(), nn.Linear(64, 64))
    loader = torch.utils.data.DataLoader(create_inputs(100), batch_size=30)
    state = torch.get_rng_state()
    model = qfx.quantize(copy.deepcopy(original), "int4", calibration=loader)
    assert torch.equal(state, torch.get_rng_state())
    assert all(module.training for module in model.modules()) and not model[1].running_mean.any()
    assert have_equal_weights(model, qfx.quantize(original.eval(), "int4", calibration=loader))


def test_a_calibrated_model_compiles_and_frees_its_float_weights():
    model, x = create_blocks(2), create_inputs(100)
    storage = weakref.ref(model[0].up.weight.untyped_storage())
    assert_all_fused(qfx.explain(qfx.quantize_compile(model, "int4", calibration=[{"input": x}]), x))
    gc.collect()
    assert storage() is None


def iterate_failing_batches():
    yield create_inputs(5)
    raise OSError("the disk is gone")


INVALID_BATCHES = [
    (lambda: [], "calibration is empty"),
    (lambda: iter(()), "calibration is empty"),
    (lambda: "data.txt", "unknown calibration: 'data.txt'"),
    (lambda: True, "must be 'auto', None or an iterable"),
    (lambda: ["some text"], "batch 0 holds no tensor.*tokenize"),
    (lambda: [[1, 2, 3]], "batch 0 holds no tensor"),
    (lambda: [create_inputs(5), None], "batch 1 holds no tensor"),
    (lambda: [{}], "batch 0 holds no tensor"),
    (lambda: [create_inputs(0)], "batch 0 is empty"),
    (lambda: [create_inputs(5), torch.randn(5, 63)], "failed on calibration batch 1"),
    (lambda: [create_inputs(5).long()], "failed on calibration batch 0"),
    (lambda: [{"y": create_inputs(5)}], "failed on calibration batch 0: TypeError"),
    (lambda: [create_inputs(5), create_inputs(5) * torch.nan], "the input of 0.up.weight holds NaN or inf"),
    (iterate_failing_batches, "reading calibration failed: OSError: the disk is gone"),
]


@pytest.mark.parametrize("create_batches, message", INVALID_BATCHES)
def test_invalid_batches_raise_and_leave_the_model_unchanged(create_batches, message, one_block_at_a_time):
    model, thread_count = create_blocks(), threading.active_count()
    before = snapshot_parameters(model)
    with pytest.raises(qfx.QfxError, match=message):
        qfx.quantize_compile(model, "int4", calibration=create_batches())
    assert_unchanged(model, before)
    assert model.training and threading.active_count() == thread_count


@pytest.mark.parametrize("raised, expected", [(ValueError, qfx.QfxError), (KeyboardInterrupt, KeyboardInterrupt)])
def test_a_failure_after_some_blocks_were_calibrated_leaves_the_model_unchanged(raised, expected, one_block_at_a_time):
    def raise_error(*arguments):
        raise raised

    model, thread_count = create_blocks(), threading.active_count()
    model[1].register_forward_hook(raise_error)
    before = snapshot_parameters(model)
    with pytest.raises(expected):
        qfx.quantize(model, "int4", calibration=[create_inputs(5), create_inputs(5)])
    assert_unchanged(model, before)
    assert threading.active_count() == thread_count


def test_batches_raise_if_calibration_cannot_run():
    with pytest.raises(qfx.QfxError, match="meta device"):
        qfx.quantize(Block().to("meta"), "int4", calibration=[create_inputs(5)])
    with pytest.raises(qfx.QfxError, match="reached any"):
        qfx.quantize(LinearWrapper(lambda linear, x: x), "int4", calibration=[create_inputs(5)])
    with pytest.raises(Exception, match=r"call qfx\.quantize first"):
        torch.compile(Block(), backend="qfx", options={"calibration": [create_inputs(5)]})(create_inputs(5))


def compute_average_bits(model):
    weights = [weight for weight in model.parameters() if isinstance(weight, qfx.QuantizedTensor)]
    return 8 * sum(weight.nbytes for weight in weights) / sum(weight.numel() for weight in weights)


@pytest.mark.parametrize("bits", [4.8, 5.5, 7])
@pytest.mark.parametrize(
    "format, formats", [("int8", {"int4", "int8"}), ("nf4", {"nf4", "int8"}), ("fp8", {"int4", "fp8"})]
)
def test_a_budget_is_met(bits, format, formats):
    model = nn.Sequential(*(nn.Linear(128, 128) for _ in range(40)))
    qfx.quantize(model, format, bits=bits, calibration=None, overrides={"7": "mxfp4"})
    assert compute_average_bits(model) == pytest.approx(bits, rel=0.01)
    assert model[7].weight.format == "mxfp4" and {layer.weight.format for layer in model} == {*formats, "mxfp4"}


@pytest.mark.filterwarnings("ignore:qfx stores")
@pytest.mark.parametrize("sensitive_index", range(4))
def test_a_budget_gives_8_bits_to_the_most_sensitive_layer(sensitive_index):
    class WeightedSum(nn.ModuleList):
        def forward(self, x):
            return sum(layer(x) * (10 if index == sensitive_index else 1) for index, layer in enumerate(self))

    model = qfx.quantize(WeightedSum(nn.Linear(64, 64) for _ in range(4)), bits=6, calibration=[create_inputs(100)])
    assert [layer.weight.format for layer in model] == [
        "int8" if index == sensitive_index else "int4" for index in range(4)
    ]


@pytest.mark.parametrize(
    "keywords, message",
    [
        ({"bits": "5"}, "bits must be a number"),
        ({"bits": float("nan")}, "bits must be a number"),
        ({"bits": 3}, "bits must be a number from 4"),
        ({"bits": 4}, r"the minimum for this model is 4\.5"),
        ({"bits": 5, "group_size": 32}, "bits chooses each weight's group_size"),
    ],
)
def test_an_invalid_budget_raises_and_leaves_the_model_unchanged(keywords, message):
    model = create_blocks()
    before = snapshot_parameters(model)
    with pytest.raises(qfx.QfxError, match=message):
        qfx.quantize(model, **keywords)
    assert_unchanged(model, before)


def test_a_budget_warns_if_it_cannot_be_met_or_measured():
    with pytest.warns(qfx.QfxWarning, match=r"stores 8\.\d+ bits"):
        qfx.quantize(create_blocks(), bits=12, calibration=None)
    with pytest.warns(qfx.QfxWarning, match="no inputs to measure"):
        qfx.quantize(create_blocks(20), bits=6)
    with pytest.warns(qfx.QfxWarning, match="could not measure.*no gradient"):
        qfx.quantize(LinearWrapper(lambda linear, x: linear(x).argmax()), bits=8.5, calibration=[create_inputs(9)])


def test_overrides_do_not_inherit_from_the_trial_format_of_a_budget():
    model = nn.Sequential(*(nn.Linear(128, 128) for _ in range(40)))
    expected = qfx.quantize(copy.deepcopy(model[7]), "int4").weight
    qfx.quantize(model, bits=6, calibration=None, overrides={"7": "int4"})
    assert model[7].weight.packing.spec == expected.packing.spec


@pytest.mark.parametrize("format", ["int4", "int8"])
def test_a_second_call_keeps_the_record_of_an_uncalibrated_weight(format):
    model, x = nn.Linear(64, 64), create_inputs(100)
    model.unused = nn.Linear(64, 64)
    qfx.quantize(qfx.quantize(model, "int4", calibration=[x]), format)
    assert "no calibration input reached it" in qfx.explain(model, x).layers[1].reason
