import copy
import gc
import inspect
import pickle
import weakref

import pytest
import torch
from torch import nn

import qfx
from qfx.compiler.in_place import find_compile_targets
from tests.helpers import Block, TinyLanguageModel, assert_all_fused, assert_near, create_reference, get_tolerance
from tests.language_models import create_llama

IDS = torch.arange(12).view(3, 4)
SIZES = [(2, 2), (1, 1), (1, 7), (5, 1), (3, 64), (64, 3), (1, 2), (2, 1), (8, 128), (17, 17), (1, 300), (4, 9)]


def test_twelve_sizes_need_four_graphs_for_all_blocks():
    model = qfx.quantize_compile(TinyLanguageModel(depth=12))
    reference, batches = create_reference(model), [torch.randint(300, size) for size in SIZES]
    report = qfx.explain(model, run=lambda: [model(ids) for ids in batches])
    assert_all_fused(report)
    assert len(report.graphs) == 4 and all(len(graph.layers) == 24 for graph in report.graphs)
    with torch.compiler.set_stance("fail_on_recompile"):
        for ids in batches:
            assert_near(model(ids), reference(ids), get_tolerance())


def test_forward_itself_is_compiled_and_keeps_its_signature():
    model, x = qfx.quantize_compile(Block()), torch.randn(3, 64)
    assert len(qfx.explain(model, run=lambda: model.forward(x=x)).graphs) == 1
    assert list(inspect.signature(model.forward).parameters) == ["x"]
    assert x.__dict__ == {}


def test_compile_targets_are_repeated_blocks_or_the_whole_model():
    without_blocks = qfx.quantize(nn.Sequential(nn.Linear(8, 8), nn.ReLU(), nn.Linear(8, 8)))
    assert find_compile_targets(without_blocks) == [without_blocks]
    stack = qfx.quantize(nn.Sequential(nn.Linear(64, 64), Block(), Block()))
    assert find_compile_targets(stack) == [stack[1], stack[2]]
    nested = qfx.quantize(nn.ModuleDict({"a": nn.ModuleList([nn.ModuleList([Block()])])}))
    assert find_compile_targets(nested) == [nested["a"][0][0]]


def test_models_of_one_class_each_use_their_own_weights():
    int8_model, int4_model = (qfx.quantize_compile(TinyLanguageModel(), format) for format in ("int8", "int4"))
    first_output = int8_model(IDS)
    expected = first_output.clone()
    for model, format in ((int4_model, "int4"), (int8_model, "int8")):
        assert_near(model(IDS), create_reference(model)(IDS), get_tolerance(format))
    assert torch.equal(first_output, expected)


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))])
def test_a_copy_is_compiled_and_independent(duplicate):
    model = qfx.quantize_compile(TinyLanguageModel())
    expected = model(IDS)
    model_copy = duplicate(model)
    model.load_state_dict(TinyLanguageModel().state_dict())
    assert torch.equal(model_copy(IDS), expected) and not torch.equal(model(IDS), expected)
    assert len(qfx.explain(model_copy, IDS).graphs) == 1


def test_changes_after_compiling_take_effect():
    model = qfx.quantize_compile(TinyLanguageModel())
    up = model.layers[1].up
    changes = [
        lambda: model.load_state_dict(TinyLanguageModel().state_dict()),
        lambda: up.weight.data.copy_(torch.randn(128, 64)),
        lambda: setattr(up.weight, "data", qfx.quantize(nn.Linear(64, 128), "int4").weight.data),
        lambda: setattr(up, "weight", nn.Parameter(torch.randn(128, 64))),
        lambda: model.to(torch.bfloat16),
    ]
    for change in changes:
        before = model(IDS)
        change()
        after = model(IDS)
        assert not torch.equal(after.float(), before)
        assert_near(after, create_reference(model)(IDS), get_tolerance("int4", after.dtype))


def test_a_wrong_width_names_the_layer_and_leaves_the_model_working():
    model, x = qfx.quantize_compile(Block()), torch.randn(3, 64)
    for _ in ("cold", "warm"):
        with pytest.raises(qfx.QfxError, match=r"up.weight takes inputs of width 64.*\(3, 65\)"):
            model(torch.randn(3, 65))
        assert_near(model(x), create_reference(model)(x), get_tolerance())
    assert all(layer.compiled for layer in qfx.explain(model, x).layers)


class GraphBreakBlock(Block):
    def forward(self, x):
        hidden = self.up(x)
        torch._dynamo.graph_break()
        return self.down(hidden.relu())


def test_graph_breaks_stay_fused():
    model, x = qfx.quantize_compile(nn.Sequential(GraphBreakBlock(), GraphBreakBlock())), torch.randn(3, 64)
    assert_near(model(x), create_reference(model)(x), get_tolerance())
    report = qfx.explain(model, run=lambda: (model(x), model(torch.randn(9, 64))))
    assert_all_fused(report)
    assert len(report.graphs) == 2


def test_past_the_recompile_limit_the_same_kernels_run_eagerly(monkeypatch):
    monkeypatch.setattr("qfx.compiler.block_compiler.MAX_GRAPHS_PER_VARIANT", 1)
    model = qfx.quantize_compile(Block())
    with torch._dynamo.config.patch(recompile_limit=1):
        for x in (torch.randn(3, 64), torch.randn(2, 3, 64)):
            assert_near(model(x), create_reference(model)(x), get_tolerance())
        report = qfx.explain(model, x)
    assert_all_fused(report)
    assert report.graphs == []


def test_hooks_and_an_earlier_forward_still_run():
    model, x, hook_calls = Block(), torch.randn(3, 64), []
    model.forward = lambda x: Block.forward(model, x) * 2
    model.register_forward_hook(lambda *_: hook_calls.append("hook"))
    qfx.quantize_compile(qfx.quantize_compile(model))
    actual = model(x)
    assert hook_calls == ["hook"]
    assert_near(actual, Block.forward(qfx.dequantize(model), x) * 2, get_tolerance())
    assert torch.equal(model(x), Block.forward(model, x) * 2)


def test_a_hook_added_after_compiling_runs():
    model, x = qfx.quantize_compile(Block()), torch.randn(3, 64)
    assert not torch.equal(model(x), x)
    model.down.register_forward_hook(lambda module, inputs, output: output * 0)
    assert torch.equal(model(x), x)


class NamedBlock(Block):
    def __init__(self, name):
        super().__init__()
        self.name = name

    def forward(self, x):
        return super().forward(x) / len(self.name)


def test_blocks_that_cannot_share_graphs_do_not_each_get_one(monkeypatch):
    monkeypatch.setattr("qfx.compiler.block_compiler.MAX_RECOMPILED_BLOCKS", 2)
    model = qfx.quantize_compile(nn.Sequential(*(NamedBlock("x" * count) for count in range(1, 6))))
    x = torch.randn(3, 64)
    with pytest.warns(qfx.QfxWarning, match="NamedBlock blocks cannot share graphs"):
        assert_near(model(x), create_reference(model)(x), get_tolerance())
    report = qfx.explain(model, x)
    assert_all_fused(report)
    assert len(report.graphs) == 2


def test_float_weights_and_then_the_model_are_freed():
    model = TinyLanguageModel()
    storages = [weakref.ref(weight.untyped_storage()) for weight in model.parameters() if weight.ndim == 2]
    qfx.quantize_compile(model)(IDS)
    codes = [weakref.ref(block.up.weight.codes.untyped_storage()) for block in model.layers]
    gc.collect()
    assert all(storage() is None for storage in storages)
    del model
    gc.collect()
    assert all(storage() is None for storage in codes)


class GainBlock(Block):
    gain = 1.0

    def forward(self, x):
        return super().forward(x) * self.gain


@pytest.mark.parametrize("is_unpickled", [False, True])
def test_a_shallow_copy_runs_its_own_attributes(is_unpickled):
    model, x = qfx.quantize_compile(GainBlock()), torch.randn(3, 64)
    model = pickle.loads(pickle.dumps(model)) if is_unpickled else model
    expected = create_reference(model)(x)
    model(x)
    model_copy = copy.copy(model)
    model_copy.gain = 3.0
    assert_near(model_copy(x), expected * 3, get_tolerance())
    assert_near(model(x), expected, get_tolerance())
    assert_all_fused(qfx.explain(model_copy, x))


def test_a_shallow_copy_of_the_module_that_holds_the_blocks_runs_its_own_attributes():
    model = qfx.quantize_compile(create_llama()).model
    outputs = []
    for module in (model, create_reference(model)):
        module_copy = copy.copy(module)
        module_copy.config = copy.copy(module.config)
        module_copy.config.num_hidden_layers = 1
        outputs.append(module_copy(IDS, use_cache=False)[0])
    assert_near(*outputs, get_tolerance())


GRAPH_MODULE_TRACERS = {
    "symbolic_trace": lambda model, x: torch.fx.symbolic_trace(model),
    "export": lambda model, x: torch.export.export(model, (x,)).module(),
}


@pytest.mark.parametrize("tracer", GRAPH_MODULE_TRACERS)
@pytest.mark.parametrize("is_nested", [False, True])
def test_a_graph_module_is_compiled(tracer, is_nested):
    x = torch.randn(3, 64)
    model = GRAPH_MODULE_TRACERS[tracer](Block(), x)
    model = qfx.quantize_compile(nn.Sequential(model) if is_nested else model)
    for _ in range(2):
        assert_near(model(x), create_reference(model)(x), get_tolerance())
    assert_all_fused(qfx.explain(model, x))


def test_a_compiled_graph_module_can_be_edited_and_copied():
    model, x = torch.fx.symbolic_trace(nn.Sequential(nn.Linear(64, 64))), torch.randn(3, 64)
    expected = -qfx.quantize_compile(model)(x)
    output_node = model.graph.output_node()
    with model.graph.inserting_before(output_node):
        output_node.args = (model.graph.call_function(torch.neg, output_node.args),)
    model.recompile()
    for module in (model, copy.copy(model), copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        assert_near(module(x), expected, get_tolerance())
