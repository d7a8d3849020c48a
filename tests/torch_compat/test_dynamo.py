"""The Dynamo behavior that qfx relies on."""

import pytest
import torch
from torch import nn
from torch._dynamo.exc import TensorifyScalarRestartAnalysis

from qfx.torch_compat import dynamo


def compile_with_observer(function, observer):
    """Compiles `function` with a backend that calls `observer(graph_module)` and does not optimize."""
    return torch.compile(function, backend=lambda module, inputs: observer(module) or module.forward)


def test_frame_compiles_are_intercepted_only_on_a_cache_miss():
    dtypes = []

    def record_frame(compile_frame, frame, *args):
        result = compile_frame(frame, *args)
        if frame.f_code is add_one.__code__:  # torch's own helpers arrive too, and are skipped
            dtypes.append(frame.f_locals["x"].dtype)
            assert result.guarded_code.guard_manager.root.check(dict(frame.f_locals))
        return result

    def add_one(x):
        return x + 1

    context = torch._dynamo.optimize("eager")
    dynamo.intercept_frame_compiles(context, record_frame)
    compiled = context(add_one)
    for dtype in (torch.float32, torch.float32, torch.int64):
        assert compiled(torch.zeros(2, dtype=dtype)).tolist() == [1, 1]
    assert dtypes == [torch.float32, torch.int64]


def test_a_disabled_context_is_not_intercepted():
    context = torch._dynamo.optimize("eager", disable=True)
    dynamo.intercept_frame_compiles(context, pytest.fail)
    assert context(abs)(-1) == 1


ACTIVATION = nn.ReLU()


def test_a_global_that_aliases_an_argument_is_guarded(monkeypatch):
    compiled, x = torch.compile(lambda module, x: ACTIVATION(module(x)), backend="eager"), torch.ones(2)
    module = ACTIVATION
    with dynamo.guard_global_aliases():
        compiled(module, x)
    monkeypatch.setitem(globals(), "ACTIVATION", nn.Tanh())
    assert torch.equal(compiled(module, x), x.tanh())


class State:
    scale = 2


class IndexedLayer(nn.Module):
    def __init__(self, index):
        super().__init__()
        self.index, self.state = index, State()

    def forward(self, x):
        before = dynamo.evaluate_while_tracing(inspect_layer, None, self, self.index)
        self.state.scale = 3
        return x + 1, before, dynamo.evaluate_while_tracing(inspect_layer, None, self, self.index)


def inspect_layer(layer, index):
    return index.source.name.endswith(".index"), dynamo.is_accessed_in_trace(layer.realize().value.state)


def test_a_trace_time_query_sees_sources_and_accesses_without_a_guard():
    x, compiled = torch.ones(2), torch.compile(IndexedLayer.forward, backend="eager", fullgraph=True)
    assert IndexedLayer(0)(x)[1:] == (None, None)
    assert compiled(IndexedLayer(0), x)[1:] == ((True, False), (True, True))
    with torch.compiler.set_stance("fail_on_recompile"):
        compiled(IndexedLayer(1), x)


def test_input_sources_and_the_recompile_reason():
    facts = []

    def record_facts(module):
        (placeholder,) = module.graph.find_nodes(op="placeholder")
        facts.append((dynamo.get_input_source(placeholder).name, dynamo.get_recompile_reason()))

    compiled = compile_with_observer(lambda x: x + 1, record_facts)
    compiled(torch.ones(2))
    compiled(torch.ones(2, dtype=torch.int64))
    assert facts[0] == ("L['x']", "") and "dtype mismatch" in facts[1][1]


def test_a_graph_break_before_the_first_op_is_found():
    def break_and_add(x):
        torch._dynamo.graph_break()
        return x + 1

    breaks = []
    compile_with_observer(break_and_add, lambda _: breaks.append(dynamo.get_preceding_graph_break()))(torch.ones(2))
    assert ["graph_break" in item.reason for item in breaks] == [True]


def test_a_restart_passes_through_the_weakref_cleanup():
    attempts = []

    def restart_once(module):
        attempts.append(module)
        with dynamo.clear_weakrefs_on_restart():
            if len(attempts) == 1:
                raise TensorifyScalarRestartAnalysis

    compile_with_observer(lambda x: x + 1, restart_once)(torch.ones(2))
    assert len(attempts) == 2


def test_the_stance_and_compiled_functions_are_detected():
    with torch.compiler.set_stance("force_eager"):
        assert (dynamo.get_stance().stance, dynamo.get_stance().backend) == ("force_eager", None)
    assert dynamo.is_torch_compiled(torch.compile(inspect_layer))
    assert not dynamo.is_torch_compiled(torch.compiler.disable(inspect_layer))
    assert not dynamo.is_torch_compiled(inspect_layer)


def test_a_reinterpreted_tensor_shares_memory_but_is_not_a_view():
    buffer = dynamo.empty_strided_cpu((4,), (1,), torch.float32)
    alias = dynamo.reinterpret_tensor(buffer, (2,), (1,), 1)
    assert alias.data_ptr() == buffer[1:].data_ptr() and alias._base is None
