import copy
import inspect
import json
import logging
import runpy
import shutil

import pytest
import torch
from torch import nn
from torch._dynamo.utils import counters
from torch._inductor.runtime.runtime_utils import cache_dir

import qfx
from qfx.ops.execution_log import SourceLine
from tests.helpers import FORMAT_NAMES, Block, TinyLanguageModel, assert_all_fused, compile_with, get_statuses
from tools.gpu_emulation.launches import parse_launches

IDS = torch.arange(12).view(3, 4)


def find_source_line(function, substring):
    lines, first = inspect.getsourcelines(function)
    ((number, text),) = [(number, text) for number, text in enumerate(lines, first) if substring in text]
    return SourceLine(inspect.getsourcefile(function), number, text.strip())


class UnmatchedOps(nn.Module):
    def __init__(self):
        super().__init__()
        self.plain, self.cumulative, self.bounded = (nn.Linear(64, 64, bias=False) for _ in range(3))

    def forward(self, x):
        print(end="")
        x = self.plain(x)
        x = x @ self.cumulative.weight.cumsum(0)
        return x @ self.bounded.weight.tanh()


def test_layer_fields_and_printed_table():
    model = qfx.quantize_compile(TinyLanguageModel(depth=3), "int4", skip="layers.2.down")
    report = qfx.explain(model, IDS)
    embed, up, *_, skipped = report.layers
    assert (embed.name, embed.format, embed.tied) == ("embed.weight", "int8", ("lm_head.weight",))
    assert (up.format, up.nbytes, up.status, up.reason) == ("int4", 128 * 64 * 9 // 16, "fused", "")
    assert (skipped.format, skipped.nbytes, skipped.status) == ("float32", 128 * 64 * 4, "float")
    lines = [" ".join(line.split()) for line in str(report).splitlines()]
    max_error = max(layer.error for layer in report.layers if ".up." in layer.name)
    assert f"layers.*.up.weight 3 128x64 int4 13.8 kB {max_error:.2%} fused (cpp, compiled) add, relu" in lines
    assert "layers.2.down.weight 1 64x128 float32 32.8 kB float" in lines
    assert "layers.2.down.weight: it matches the skip pattern 'layers.2.down'" in lines and "skip=" in skipped.advice
    assert report.float_nbytes == sum(parameter.nbytes for parameter in TinyLanguageModel(depth=3).parameters())
    assert report.nbytes == sum(parameter.nbytes for parameter in model.parameters()) and not report.keeps_float
    assert len(report.recompiles) == 1 and "down" in report.recompiles[0] and report.graph_breaks == []
    assert up.source == skipped.source == find_source_line(Block.forward, "self.up")
    assert embed.source == find_source_line(TinyLanguageModel.forward, "self.embed")
    assert [(launch.regime, launch.graph) for launch in embed.launches] == [("M = 12", None)]
    (launch,) = up.launches
    graph = report.graphs[launch.graph]
    assert launch.fused_ops == ("add", "relu") and launch.kernel in parse_launches(graph.code)
    assert "clamp_min" in graph.kernels[launch.kernel] and f"void {launch.core}(" in report.cores[launch.core]
    removed, created = (
        {node.op for node in nodes if node.rewritten} for nodes in (graph.nodes_before, graph.nodes_after)
    )
    assert (
        {"qfx.dequantize", "aten.addmm"} <= removed and "qfx.linear" in created and "aten.relu" not in removed | created
    )
    assert lines[-1].startswith("6 fused, 1 float;") and lines[-1].endswith("compiled graphs: 2")


def test_status_reflects_the_actual_run():
    model, x = qfx.quantize(nn.ModuleDict({"used": nn.Linear(64, 8), "unused": nn.Linear(64, 8)})), torch.randn(2, 64)
    assert get_statuses(qfx.explain(model, run=lambda: model["used"](x))) == {
        "used.weight": "fused",
        "unused.weight": "unused",
    }
    aot_eager_function = torch.compile(lambda: model["used"].weight * 2, backend="aot_eager")
    layer, _ = qfx.explain(model, run=aot_eager_function).layers
    assert layer.status == "dequantized" and "qfx did not compile" in layer.reason
    (layer,) = qfx.explain(qfx.quantize_compile(nn.Linear(64, 8), kernels="reference"), x).layers
    assert layer.status == "dequantized" and "reference kernels" in layer.reason


def test_graph_records_survive_a_cache_hit(tmp_path, monkeypatch):
    def compile_graph():
        torch.compiler.reset()
        report = qfx.explain(qfx.quantize_compile(nn.Linear(72, 24)), torch.randn(3, 72))
        assert_all_fused(report)
        return report.graphs[0]

    monkeypatch.setattr("qfx.compiler.records.get_cache_directory", lambda: tmp_path / "qfx")
    with torch.compiler.config.patch(cache_key_tag=f"{cache_dir()}{tmp_path}{torch.seed()}"):
        first = compile_graph()
        counters.clear()
        second = compile_graph()
        assert counters["inductor"]["fxgraph_cache_hit"] == 1
        assert second == first and "qfx.linear" in second.after
        shutil.rmtree(tmp_path / "qfx")
        assert compile_graph().code == first.code
        monkeypatch.setattr("qfx.compiler.inductor._get_source_hash", lambda: "another version of qfx")
        counters.clear()
        assert "qfx.linear" in compile_graph().after and counters["inductor"]["fxgraph_cache_hit"] == 0


def test_explain_restores_buffers_and_rng_state():
    model, x = qfx.quantize(nn.Sequential(Block(), nn.BatchNorm1d(64), nn.Dropout())), torch.randn(4, 64)
    state = torch.get_rng_state()
    assert_all_fused(qfx.explain(model, x))
    assert torch.equal(torch.get_rng_state(), state) and not model[1].running_mean.any()


def test_explain_requires_either_inputs_or_run():
    for arguments, keywords in [((), {}), ((IDS,), {"run": print})]:
        with pytest.raises(qfx.QfxError, match="inputs or run="):
            qfx.explain(Block(), *arguments, **keywords)
    with pytest.raises(qfx.QfxError, match="run must be a function"):
        qfx.explain(Block(), run=IDS)


@pytest.mark.parametrize("entry", ["eager", "in place", "backend"])
def test_unmatched_op_is_reported_with_its_source_line(entry):
    model, x = (
        qfx.quantize(UnmatchedOps()) if entry == "eager" else compile_with(entry, UnmatchedOps()),
        torch.randn(1, 64),
    )
    model(x)  # the report must not depend on compiling during the call
    report = qfx.explain(model, x)
    plain, cumulative, bounded = report.layers
    assert (plain.status, plain.advice, plain.source) == (
        "fused",
        "",
        find_source_line(UnmatchedOps.forward, "self.plain"),
    )
    for layer, op in [(cumulative, "cumsum"), (bounded, "tanh")]:
        assert (layer.status, layer.reason) == ("dequantized", f"no fused kernel matches its use in aten.{op}")
        assert (
            layer.source == find_source_line(UnmatchedOps.forward, op)
            and "skip=" in layer.advice
            and layer.error < 0.01
        )
        assert f"test_explain.py:{layer.source.line}: {layer.source.code}" in str(report)
    expected_breaks = [] if entry == "eager" else [find_source_line(UnmatchedOps.forward, "print")]
    assert [graph_break.source for graph_break in report.graph_breaks] == expected_breaks
    assert report.keeps_float == (entry == "backend") and [launch.regime for launch in plain.launches] == ["M = 1"]


def test_cached_graph_reports_current_line_numbers(tmp_path):
    for blank_lines in (1, 5):
        script = tmp_path / f"moved_by_{blank_lines}.py"
        script.write_text("\n" * blank_lines + "def forward(self, x):\n    return x + self.weight.tanh()\n")
        model = type("Moved", (nn.Linear,), {"forward": runpy.run_path(str(script))["forward"]})(64, 16)
        torch.compiler.reset()
        counters.clear()
        (layer,) = qfx.explain(qfx.quantize_compile(model), torch.randn(64)).layers
        assert layer.reason.endswith("tanh") and (layer.source.file, layer.source.line) == (
            str(script),
            blank_lines + 2,
        )
    assert counters["inductor"]["fxgraph_cache_hit"] == 1


def get_reported_errors(model):
    return [layer.error for layer in qfx.explain(model, run=lambda: None).layers]


def compute_weight_error(model, original):
    return float((model.weight.dequantize().double() - original.weight).norm() / original.weight.double().norm())


@pytest.mark.parametrize("format", FORMAT_NAMES)
def test_error_is_reported_without_the_float_weight(format):
    for original, scale, bound in [(nn.Linear(72, 40), 1e30, 1e-4), (nn.Embedding(1500, 200), 1, 0.03)]:
        original.weight.mul_(scale)
        model = qfx.quantize(copy.deepcopy(original), overrides={"weight": format})
        assert get_reported_errors(model) == [pytest.approx(compute_weight_error(model, original), rel=bound)]


def test_error_tracks_the_codes_and_is_unknown_after_loading(tmp_path):
    original, other = nn.Linear(64, 32), nn.Linear(64, 32)
    model = qfx.quantize(copy.deepcopy(original), "int4", calibration=[torch.randn(99, 64)])
    assert get_reported_errors(copy.deepcopy(model).half()) == [
        pytest.approx(compute_weight_error(model, original), rel=1e-4)
    ]
    qfx.save(model, tmp_path)
    other.weight.pow_(3)
    model.load_state_dict(other.state_dict())
    assert get_reported_errors(model) == [pytest.approx(compute_weight_error(model, other), rel=1e-4)]
    model.load_state_dict(qfx.load(other, tmp_path).state_dict())
    assert get_reported_errors(model) == [None] and "unknown" in str(qfx.explain(model, torch.randn(64)))


def test_qfx_debug_writes_a_report_for_each_compile(tmp_path, monkeypatch, caplog, capsys):
    directory, x = tmp_path / "new" / "directory", torch.randn(1, 64)
    monkeypatch.setenv("QFX_DEBUG", str(directory))
    caplog.set_level(logging.INFO, "qfx")
    model, layer = torch.compile(UnmatchedOps(), backend="qfx"), qfx.quantize(nn.Linear(72, 24))
    assert torch.equal(model(x), model(x))
    torch.compile(lambda x: layer(x), backend="qfx")(torch.randn(1, 72))
    assert sorted(path.suffix for path in directory.iterdir()) == sorted([".html", ".json", ".py", ".txt"] * 2)
    first, second = (json.loads(path.read_text()) for path in sorted(directory.glob("*.json")))
    assert first["layers"] == json.loads(qfx.explain(model, x).to_json())["layers"]
    assert [(entry["name"], entry["status"]) for entry in second["layers"]] == [("weight", "fused")]
    assert [record.getMessage().split()[0] for record in caplog.records if "qfx" in record.name] == [
        "compiled",
        "wrote",
    ] * 2
    assert capsys.readouterr().out == ""
    monkeypatch.setenv("QFX_DEBUG", str(next(directory.iterdir())))
    torch.compiler.reset()
    with pytest.warns(qfx.QfxWarning, match="QFX_DEBUG=.* cannot be written"):
        assert model(x).shape == x.shape
