"""`torch.compile(backend="qfx")`, which runs on packed copies and never changes the model."""

import copy

import pytest
import torch
from torch import nn

import qfx
from tests.helpers import (
    Block,
    LinearWrapper,
    TinyLanguageModel,
    assert_all_fused,
    assert_near,
    assert_unchanged,
    create_reference,
    get_statuses,
    get_tolerance,
    run_python,
    snapshot_parameters,
)

IDS = torch.arange(12).view(3, 4)


def create_quantized_reference(model, **options):
    return create_reference(qfx.quantize(copy.deepcopy(model), **options))


def test_the_backend_is_found_without_importing_qfx():
    script = """
        import torch
        model, x = torch.nn.Linear(64, 64), torch.randn(2, 64)
        error = (torch.compile(model, backend="qfx", options={"format": "int4"})(x) - model(x)).norm()
        print(float(error.detach() / model(x).norm().detach()))
    """
    assert 0.01 < float(run_python(script).stdout) < 0.15


@pytest.mark.parametrize(
    "options", [{}, {"format": "int4", "group_size": 32, "overrides": {"down": "int8"}, "activations": "exact"}]
)
def test_a_float_model_runs_quantized_and_is_unchanged(options):
    model = TinyLanguageModel()
    before, compiled = snapshot_parameters(model), torch.compile(model, backend="qfx", options=options or None)
    assert_near(compiled(IDS), create_quantized_reference(model, **options)(IDS), get_tolerance())
    assert_all_fused(qfx.explain(compiled, IDS))
    assert_unchanged(model, before)
    model.to(torch.bfloat16)


@pytest.mark.parametrize("prepare", [qfx.quantize, qfx.quantize_compile])
def test_a_quantized_model_keeps_its_formats_and_skips(prepare):
    model = prepare(TinyLanguageModel(), "int4", skip="layers.0.up", activations="exact")
    compiled = torch.compile(model, backend="qfx", dynamic=True, fullgraph=True)
    assert_near(compiled(IDS), create_reference(model)(IDS), get_tolerance())
    report = qfx.explain(compiled, IDS)
    assert [layer.format for layer in report.layers] == ["int8", "float32", "int4", "int4", "int4"]
    assert len(report.graphs) == 1
    model.to(torch.bfloat16)


def test_kernel_options_apply_to_a_quantized_model():
    model, x = qfx.quantize(Block(), "int4"), torch.randn(3, 64)
    compiled = torch.compile(model, backend="qfx", options={"activations": "exact"})
    assert_near(compiled(x), create_reference(model)(x), get_tolerance(rounds_activations=False))
    assert model.up.weight.packing.activations == "auto"


@pytest.mark.parametrize(
    "keywords", [{"mode": "max-autotune"}, {"mode": "reduce-overhead"}, {"options": {"mode": "max-autotune"}}]
)
def test_modes_are_accepted(keywords):
    model, x = Block(), torch.randn(3, 64)
    compiled = torch.compile(model, backend="qfx", **keywords)
    assert_near(compiled(x), create_quantized_reference(model)(x), get_tolerance())
    assert_all_fused(qfx.explain(compiled, x))


def test_every_kind_of_weight_mutation_is_detected(tmp_path):
    model, x = Block(), torch.randn(3, 64)
    torch.save(model.state_dict(), tmp_path / "block.pt")
    model.load_state_dict(torch.load(tmp_path / "block.pt", mmap=True), assign=True)
    compiled, up = torch.compile(model, backend="qfx"), model.up
    other = torch.compile(model, backend="qfx", options={"group_size": 32})
    numpy_view = model.down.weight.data = model.down.weight.data.clone()
    numpy_view = numpy_view.numpy()
    changes = [
        lambda: up.weight.data[5, 7].add_(3),
        lambda: numpy_view.__imul__(2),
        lambda: numpy_view.__setitem__((3, 5), 50),
        lambda: up.weight.mul_(2),
        lambda: model.load_state_dict(Block().state_dict()),
        lambda: setattr(up.weight, "data", torch.randn(128, 64)),
        lambda: setattr(up, "weight", nn.Parameter(torch.randn(128, 64))),
        lambda: up.share_memory(),
        lambda: up.weight.data[5, 7].add_(30),
    ]
    compiled(x), other(x)
    for change in changes:
        change()
        assert_near(compiled(x), create_quantized_reference(model)(x), get_tolerance())
        assert_near(other(x), create_quantized_reference(model, group_size=32)(x), get_tolerance())
    assert up.weight.is_shared()


def test_a_graph_that_mutates_a_weight_runs_on_the_float_weight():
    model, x = LinearWrapper(lambda layer, x: x @ layer.weight.clamp_(-0.01, 0.01).T), torch.randn(3, 64)
    with pytest.warns(qfx.QfxWarning, match="writes to a weight"):
        actual = torch.compile(model, backend="qfx")(x)
    assert model.linear.weight.abs().max() <= 0.01
    torch.testing.assert_close(actual, model(x))


def test_a_write_to_one_weight_leaves_the_others_quantized():
    def clamp_and_multiply(layer, x):
        layer.weight.clamp_(-0.05, 0.05)
        return layer(x)

    model, x = nn.Sequential(LinearWrapper(clamp_and_multiply), nn.Linear(64, 64)), torch.randn(3, 64)
    reference = create_quantized_reference(model, format="int4", skip="0.linear")
    compiled = torch.compile(model, backend="qfx", options={"format": "int4", "activations": "exact"})
    with pytest.warns(qfx.QfxWarning, match=r"left 0\.linear\.weight in float"):
        assert_near(compiled(x), reference(x), get_tolerance(rounds_activations=False))
    assert torch.equal(model[0].linear.weight, reference[0].linear.weight)
    written, other = qfx.explain(compiled, x).layers
    assert (written.status, written.reason, other.status) == ("float", "the model writes to it", "fused")


def test_reaching_the_recompile_limit_warns():
    compiled = torch.compile(Block(), backend="qfx")
    with torch._dynamo.config.patch(recompile_limit=1), pytest.warns(qfx.QfxWarning, match="recompile limit"):
        compiled(torch.randn(3, 64))


def test_plain_torch_compile_keeps_weights_packed():
    model = qfx.quantize_compile(TinyLanguageModel())
    compiled = torch.compile(model)
    assert_near(compiled(IDS), create_reference(model)(IDS), get_tolerance())
    assert_all_fused(qfx.explain(compiled, IDS))


def test_an_unchanged_weight_is_packed_once(monkeypatch):
    compiled, x = torch.compile(Block(), backend="qfx"), torch.randn(3, 64)
    expected = compiled(x)
    monkeypatch.setattr(
        "qfx.compiler.backend.packed_copies.quantize_or_repack_weight", lambda *_: pytest.fail("packed again")
    )
    assert torch.equal(compiled(x), expected)


def test_twelve_instances_share_a_graph_but_not_weights():
    models, x = [Block() for _ in range(12)], torch.randn(3, 64)
    torch.compile(models[0], backend="qfx")(x)
    with torch.compiler.set_stance("fail_on_recompile"):
        for model in models:
            assert_near(torch.compile(model, backend="qfx")(x), create_quantized_reference(model)(x), get_tolerance())


class GraphBreakLanguageModel(TinyLanguageModel):
    def forward(self, ids):
        x = self.embed(ids)
        for layer in self.layers:
            torch._dynamo.graph_break()
            x = layer(x)
        return self.lm_head(x)


def test_skip_applies_where_blocks_share_graphs():
    model = GraphBreakLanguageModel(depth=4)
    compiled = torch.compile(model, backend="qfx", options={"skip": ["layers.2"]})
    assert_near(compiled(IDS), create_quantized_reference(model, skip=["layers.2", "embed"])(IDS), get_tolerance())
    # A graph break inside a loop makes Dynamo skip that frame, which contains the embedding.
    outside, *skipped = [layer for layer in qfx.explain(compiled, IDS).layers if layer.status != "fused"]
    assert outside.name == "embed.weight" and "nor a graph of the qfx backend" in outside.reason
    assert [layer.name for layer in skipped] == ["layers.2.up.weight", "layers.2.down.weight"]
    assert "skip pattern 'layers.2'" in skipped[0].reason


def test_a_compiled_submodule_is_planned_by_its_name_in_the_calling_model():
    """The contract for `PlanCache`'s use of the call stack: Dynamo's sources do not reach the root model."""
    model = TinyLanguageModel()
    for layer in model.layers:
        layer.compile(backend="qfx", options={"skip": ["layers.1.up"]})
    statuses = get_statuses(qfx.explain(model, IDS))
    assert [statuses[f"layers.{index}.up.weight"] for index in range(2)] == ["fused", "float"]


def test_a_function_that_closes_over_a_model():
    model, x = Block(), torch.randn(3, 64)
    compiled = torch.compile(lambda x: model(x) * 2, backend="qfx")
    assert_near(compiled(x), create_quantized_reference(model)(x) * 2, get_tolerance())
    assert set(get_statuses(qfx.explain(model, run=lambda: compiled(x))).values()) == {"fused"}


def test_gradients_reach_the_float_weights():
    model = TinyLanguageModel()
    reference = create_quantized_reference(model)
    with torch.enable_grad():
        for variant in (torch.compile(model, backend="qfx"), reference):
            variant(IDS).square().sum().backward()
    for actual, expected in zip(model.parameters(), reference.parameters(), strict=True):
        assert_near(actual.grad, expected.grad, get_tolerance())


@pytest.mark.parametrize(
    ("options", "message"),
    [({"format": "int3"}, "unknown format"), ({"skip": ["nope"]}, "matches no weight"), ({"fromat": 1}, "'fromat'")],
)
def test_invalid_options_raise(options, message):
    with pytest.raises(Exception, match=f"QfxError.*{message}"):
        torch.compile(Block(), backend="qfx", options=options)(torch.randn(3, 64))


def test_a_nan_weight_is_named():
    model = Block()
    model.down.weight[0, 0] = torch.nan
    with pytest.raises(Exception, match=r"down\.weight holds NaN"):
        torch.compile(model, backend="qfx")(torch.randn(3, 64))
