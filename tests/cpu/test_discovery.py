"""Discovery of weights whose usage only a call shows."""

import copy
import gc
import pickle
import weakref

import pytest
import torch
import torch.nn.functional as F
import transformers
from torch import nn
from torch.nn.utils import parametrizations, prune
from torch.utils.checkpoint import checkpoint

import qfx
from tests.helpers import (
    ParameterWrapper,
    assert_all_fused,
    assert_near,
    assert_unchanged,
    compile_with,
    create_reference,
    get_statuses,
    get_tolerance,
    snapshot_parameters,
)
from tests.language_models import SMALL_CONFIG

# x is [3, 5, 64]. Each entry has a function and the axis of the square weight that it reduces.
USAGES = {
    "linear": (lambda w, x: F.linear(x, w), 1),
    "linear_transposed": (lambda w, x: F.linear(x, w.T), 0),
    "matmul": (lambda w, x: x @ w, 0),
    "matmul_transposed": (lambda w, x: x @ w.T, 1),
    "weight_first": (lambda w, x: w @ x.mT, 1),
    "weight_first_transposed": (lambda w, x: w.T @ x[0].T, 0),
    "vector": (lambda w, x: w @ x[0, 0], 1),
    "addmm": (lambda w, x: torch.addmm(x[1], x[0], w, alpha=0.5, beta=2), 0),
    "einsum": (lambda w, x: torch.einsum("bsk,kn->bsn", x, w), 0),
    "einsum_weight_first": (lambda w, x: torch.einsum("nk,bsk->bsn", w, x), 1),
    "chunks": (lambda w, x: F.linear(x, w.chunk(2)[0]) * F.linear(x, w.chunk(2)[1]), 1),
    "cast": (lambda w, x: x.bfloat16() @ w.bfloat16(), 0),
}


def quantize_as_linear(weight, input_axis):
    """Returns the values that the same matrix is quantized to inside an `nn.Linear`."""
    layer = nn.Linear(1, 1)
    layer.weight = nn.Parameter(weight.detach().movedim(input_axis, -1).contiguous())
    return qfx.quantize(layer, "int4").weight.dequantize().movedim(-1, input_axis)


def prepare_model(entry, model, *inputs):
    if entry == "example_inputs":
        return qfx.quantize(model, "int4", activations="exact", example_inputs=inputs)
    return compile_with(entry, model, "int4", activations="exact")


@pytest.mark.parametrize("entry", ["example_inputs", "quantize_compile", "backend"])
@pytest.mark.parametrize("usage", USAGES)
def test_a_bare_parameter_is_grouped_along_its_input_axis(usage, entry):
    (function, input_axis), x = USAGES[usage], torch.randn(3, 5, 64)
    model = ParameterWrapper(function, 64, 64)
    expected = function(quantize_as_linear(model.weight, input_axis), x)
    compiled = prepare_model(entry, model, x)
    assert_near(compiled(x), expected, get_tolerance(dtype=expected.dtype, rounds_activations=False))
    assert_all_fused(qfx.explain(compiled, x))
    assert isinstance(model.weight, qfx.QuantizedTensor) == (entry != "backend")


@pytest.mark.parametrize("entry", ["example_inputs", "quantize_compile", "backend"])
@pytest.mark.parametrize(
    ("equation", "shape"), [("bsk,khd->bshd", (64, 4, 16)), ("bshd,hdn->bsn", (4, 16, 64))], ids=["split", "merged"]
)
def test_einsum_over_heads(equation, shape, entry):
    x = torch.randn(3, 5, *shape[: len(equation.partition(",")[0]) - 2])
    model = ParameterWrapper(lambda w, x: torch.einsum(equation, x, w), *shape)
    expected = torch.einsum(equation, x, quantize_as_linear(model.weight.view(64, 64), 0).reshape(shape))
    compiled = prepare_model(entry, model, x)
    assert_near(compiled(x), expected, get_tolerance(rounds_activations=False))
    assert_all_fused(qfx.explain(compiled, x))


@pytest.mark.filterwarnings("ignore::qfx.QfxWarning")
@pytest.mark.parametrize("entry", ["example_inputs", "quantize_compile", "backend"])
@pytest.mark.parametrize(
    ("function", "reason"),
    [(lambda w, x: x + w[:5], "no linear op"), (lambda w, x: F.linear(x[..., :32], w[:, :32]), "part of each")],
    ids=["added", "partial_rows"],
)
def test_other_parameters_stay_float_with_a_reason(function, reason, entry):
    model, x = ParameterWrapper(function, 64, 64), torch.randn(3, 5, 64)
    expected = model(x)
    compiled = prepare_model(entry, model, x)
    torch.testing.assert_close(compiled(x), expected)
    (layer,) = qfx.explain(compiled, x).layers
    assert layer.status == "float" and reason in layer.reason


class Stack(nn.Module):
    """Bare parameters inside repeated blocks and outside them."""

    def __init__(self, function=lambda w, x: x + (x @ w).tanh()):
        super().__init__()
        self.layers = nn.ModuleList(ParameterWrapper(function, 64, 64) for _ in range(3))
        self.projection = nn.Parameter(torch.randn(64, 32))

    def forward(self, x):
        for layer in self.layers:
            x = layer(x)
        return x @ self.projection


def multiply_with_graph_break(w, x):
    torch._dynamo.graph_break()
    return x + (x @ w).tanh()


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode, torch.enable_grad])
@pytest.mark.parametrize("arguments", [(), (multiply_with_graph_break,)], ids=["one_graph", "graph_break"])
def test_the_first_call_already_equals_the_reference(arguments, mode):
    model, x = qfx.quantize_compile(Stack(*arguments)), torch.randn(3, 5, 64)
    float_storages = [weakref.ref(weight.untyped_storage()) for weight in model.parameters()]
    with mode():
        first = model(x).detach()
    assert_near(first, create_reference(model)(x), get_tolerance())
    report = qfx.explain(model, x)
    assert_all_fused(report)
    assert [graph.layers for graph in report.graphs] == [tuple(f"layers.{i}.weight" for i in range(3))]
    gc.collect()
    assert not any(storage() for storage in float_storages)
    assert model.half()(x.half()).dtype == torch.float16


def test_the_first_call_runs_the_models_code_once():
    calls = []
    model = qfx.quantize_compile(Stack(lambda w, x: calls.append(1) or x @ w))
    model(torch.randn(2, 64))
    assert len(calls) == 3


@pytest.mark.parametrize("copy_model", [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))])
def test_a_copy_made_before_the_first_call_finds_its_own_weights(copy_model):
    model, x = qfx.quantize_compile(Stack(multiply)), torch.randn(3, 64)
    other = copy_model(model)
    assert_all_fused(qfx.explain(other, x))
    assert not any(isinstance(weight, qfx.QuantizedTensor) for weight in model.parameters())
    assert torch.equal(model(x), other(x))


def multiply(w, x):
    return x @ w


def test_skip_and_overrides_reach_bare_parameters():
    model = qfx.quantize_compile(Stack(), skip="layers.1", overrides={"projection": "int4"})
    report = qfx.explain(model, torch.randn(3, 64))
    assert [layer.format for layer in report.layers] == ["int4", "int8", "float32", "int8"]


def test_a_weight_on_a_branch_that_is_taken_later():
    class Branching(nn.Module):
        def __init__(self):
            super().__init__()
            self.first, self.second = (nn.Parameter(torch.randn(64, 64)) for _ in range(2))

        def forward(self, x, other):
            return x @ (self.second if other else self.first)

    model, x = qfx.quantize_compile(Branching()), torch.randn(3, 64)
    assert get_statuses(qfx.explain(model, x, False)) == {"first": "fused", "second": "float"}
    assert_near(model(x, True), create_reference(model)(x, True), get_tolerance())
    assert get_statuses(qfx.explain(model, x, True)) == {"first": "unused", "second": "fused"}


@pytest.mark.parametrize("entry", ["example_inputs", "quantize_compile", "backend"])
def test_discovery_under_autocast(entry):
    model, x = ParameterWrapper(multiply, 64, 64), torch.randn(3, 64)
    with torch.enable_grad(), torch.autocast("cpu"):
        model(x)  # fills autocast's cache
        compiled = prepare_model(entry, model, x)
        assert compiled(x).dtype == torch.bfloat16
        assert_all_fused(qfx.explain(compiled, x))


@pytest.mark.parametrize("checkpointed", [False, True])
def test_the_first_call_gives_the_gradients_of_the_reference(checkpointed):
    model = qfx.quantize_compile(Stack(multiply_with_graph_break), "int4", activations="exact")
    x = torch.randn(3, 64, requires_grad=True)

    def compute_gradient(model):
        with torch.enable_grad():
            output = checkpoint(model, x, use_reentrant=False) if checkpointed else model(x)
            return torch.autograd.grad(output.square().sum(), x)[0]

    assert_near(
        compute_gradient(model), compute_gradient(create_reference(model)), get_tolerance(rounds_activations=False)
    )


def test_a_weight_held_by_an_optimizer_stays_float_and_trains():
    model, x = qfx.quantize_compile(Stack()), torch.randn(3, 64)
    optimizer, before = torch.optim.SGD(model.layers[1].parameters(), lr=1), model.layers[1].weight.clone()
    report = qfx.explain(model, x)
    assert [layer.status for layer in report.layers] == ["fused", "fused", "float", "fused"]
    assert "an optimizer" in report.layers[2].reason
    with torch.enable_grad():
        model(x).sum().backward()
    optimizer.step()
    assert not torch.equal(model.layers[1].weight, before)


@pytest.mark.parametrize("is_optimizer_first", [False, True])
def test_an_optimizer_is_found_after_gc_freeze(is_optimizer_first):
    model = ParameterWrapper(multiply, 64, 64)
    if not is_optimizer_first:
        qfx.quantize_compile(model)
    optimizer = torch.optim.SGD(model.parameters(), lr=1)
    if is_optimizer_first:
        qfx.quantize_compile(model)
    gc.freeze()
    try:
        model(torch.randn(3, 64))
    finally:
        gc.unfreeze()
    assert optimizer.param_groups[0]["params"][0] is model.weight


@pytest.mark.parametrize("is_copy", [False, True])
@pytest.mark.parametrize("source", ["layers.0.weight", "projection"])
def test_a_tie_made_before_the_first_call_is_kept(source, is_copy):
    model, x = Stack(multiply), torch.randn(3, 64)
    model.projection = nn.Parameter(torch.randn(64, 64))
    qfx.quantize_compile(model)
    model = copy.deepcopy(model) if is_copy else model
    model.layers[0].weight = model.layers[2].weight = model.projection = model.alias = model.get_parameter(source)
    first = model(x)
    assert model.layers[0].weight is model.layers[2].weight is model.projection is model.alias
    tied, other = model.alias.dequantize(), model.layers[1].weight.dequantize()
    assert_near(first, x @ tied @ other @ tied @ tied, get_tolerance())


def test_a_late_tie_to_a_skipped_weight_stays_float():
    model, x = qfx.quantize_compile(Stack(multiply), skip="layers.1"), torch.randn(3, 64)
    model.layers[1].weight = weight = model.layers[0].weight
    model(x)
    assert model.layers[0].weight is weight and model.layers[1].weight is weight


@pytest.mark.parametrize("entry", ["example_inputs", "quantize_compile"])
def test_a_list_in_the_model_follows_its_weight(entry):
    model, x = ParameterWrapper(lambda w, x: x @ model.aliases[0], 64, 64), torch.randn(3, 64)
    model.aliases = [model.weight]
    expected = x @ quantize_as_linear(model.weight, 0)
    prepare_model(entry, model, x)
    for _ in range(2):
        assert_near(model(x), expected, get_tolerance(rounds_activations=False))
    assert model.aliases[0] is model.weight


def test_a_first_call_never_mixes_float_and_quantized_values_of_a_weight():
    def look_up_and_multiply(table, ids):
        torch._dynamo.graph_break()
        return table[ids] @ table.T

    model, ids = ParameterWrapper(look_up_and_multiply, 300, 64), torch.arange(5)
    expected = model(ids)
    with pytest.warns(qfx.QfxWarning, match="another op read its float values"):
        torch.testing.assert_close(qfx.quantize_compile(model)(ids), expected)
    torch.testing.assert_close(model(ids), expected)


COMPUTED_WEIGHTS = {
    "weight_norm": lambda: parametrizations.weight_norm(nn.Linear(512, 512)),
    "convolution": lambda: parametrizations.weight_norm(nn.Conv1d(512, 256, 3)),
    "orthogonal": lambda: parametrizations.orthogonal(nn.Linear(512, 512), use_trivialization=False),
    "pruned": lambda: prune.random_unstructured(nn.Linear(512, 512), "weight", 0.5),
    "scaled": lambda: ParameterWrapper(lambda w, x: x @ (w * 0.5).tanh(), 512, 512),
}


@pytest.mark.parametrize(
    ("name", "entry"),
    [
        *((name, "example_inputs") for name in COMPUTED_WEIGHTS),
        ("weight_norm", "quantize_compile"),
        ("scaled", "backend"),
    ],
)
def test_a_computed_weight_stays_float_with_a_warning(name, entry):
    model, x = nn.Sequential(nn.Linear(512, 512), COMPUTED_WEIGHTS[name]()), torch.randn(512, 512)
    expected = model[1](F.linear(x, quantize_as_linear(model[0].weight, 1), model[0].bias))
    with pytest.warns(qfx.QfxWarning, match=r"left 1\..* in float .*computed from it"):
        actual = prepare_model(entry, model, x)(x)
    assert_near(actual, expected, get_tolerance(rounds_activations=False))


@pytest.mark.parametrize("apply_norm", [parametrizations.spectral_norm, nn.utils.spectral_norm])
def test_spectral_norm_equals_the_reference(apply_norm):
    model, x = apply_norm(nn.Linear(64, 64)).eval(), torch.randn(3, 64)
    reference = create_reference(qfx.quantize(model, example_inputs=x))
    assert_near(model(x), reference(x), 10 * get_tolerance())  # the kernel for `u @ W @ v` also rounds `v`


@pytest.mark.filterwarnings("error::qfx.QfxWarning")
def test_a_large_position_table_does_not_warn():
    model = nn.Sequential(ParameterWrapper(lambda w, x: (x + w).tanh(), 512, 512), nn.Linear(512, 8))
    qfx.quantize(model, example_inputs=torch.randn(512, 512))


def test_a_method_other_than_forward():
    class Encoder(Stack):
        def encode(self, x):
            return self.layers[0](x) @ self.projection

    model, x = qfx.quantize_compile(Encoder()), torch.randn(3, 64)
    assert_near(model.encode(x), create_reference(model).encode(x), get_tolerance())
    assert model.projection.format == "int8" and "encode" not in model.__dict__


def test_a_bare_table_that_is_also_the_head_takes_int8():
    model = ParameterWrapper(lambda table, ids: table[ids] @ table.T, 300, 64)
    assert_all_fused(qfx.explain(qfx.quantize_compile(model, "int4"), torch.arange(5)))
    assert model.weight.format == "int8"


@pytest.mark.parametrize("assign", [False, True])
def test_saved_codes_load_into_a_deferred_weight(assign):
    x, model = torch.randn(3, 64), qfx.quantize_compile(Stack(), "int4")
    source = qfx.quantize(Stack(), example_inputs=x)
    model.load_state_dict(source.state_dict(), assign=assign)
    for actual, expected in zip(model.parameters(), source.parameters(), strict=True):
        assert torch.equal(actual.codes, expected.codes) and not actual.requires_grad
    assert_near(model(x), source(x), get_tolerance())


def test_example_inputs_for_a_model_that_is_already_compiled(recwarn):
    model = qfx.quantize(qfx.quantize_compile(Stack()), "int4", example_inputs=torch.randn(3, 64))
    assert {weight.format for weight in model.parameters()} == {"int4"}
    assert not [warning for warning in recwarn if warning.category is qfx.QfxWarning]


def test_example_inputs_may_be_keywords_and_preserve_running_statistics():
    model = nn.Sequential(ParameterWrapper(multiply, 64, 64), nn.BatchNorm1d(64), nn.Dropout())
    x, state = torch.randn(3, 64), torch.get_rng_state()
    qfx.quantize(model, example_inputs={"input": x})
    assert model[0].weight.format == "int8"
    assert not model[1].running_mean.any() and torch.equal(torch.get_rng_state(), state)


def test_invalid_example_inputs_raise_and_leave_the_model_unchanged():
    model = Stack()
    before = snapshot_parameters(model)
    with pytest.raises(qfx.QfxError, match="example_inputs"):
        qfx.quantize_compile(model, example_inputs=torch.randn(3, 7))
    assert_unchanged(model, before)


def test_a_nan_in_a_bare_parameter_is_named():
    model = Stack()
    model.layers[1].weight[3, 3] = torch.nan
    with pytest.raises(qfx.QfxError, match=r"layers\.1\.weight"):
        qfx.quantize_compile(model)(torch.randn(3, 64))


CONVOLUTIONS = {
    "1x1": (lambda: nn.Conv2d(64, 48, 1), (2, 64, 5, 7)),
    "1x1_strided_padded": (lambda: nn.Conv2d(64, 48, 1, stride=2, padding=1, bias=False), (2, 64, 5, 7)),
    "1d": (lambda: nn.Conv1d(64, 48, 1), (2, 64, 9)),
    "unbatched": (lambda: nn.Conv1d(64, 48, 1), (64, 9)),
    "patches": (lambda: nn.Conv2d(3, 48, 8, stride=8), (2, 3, 35, 24)),
    "tubelets": (lambda: nn.Conv3d(3, 48, (2, 4, 4), stride=(2, 4, 4)), (2, 3, 4, 8, 8)),
    "bare": (lambda: ParameterWrapper(lambda w, x: F.conv2d(x, w, stride=4), 48, 3, 4, 4), (2, 3, 8, 8)),
}


@pytest.mark.parametrize("name", CONVOLUTIONS)
def test_convolutions_that_are_linears(name):
    create_model, shape = CONVOLUTIONS[name]
    model, x = create_model(), torch.randn(shape)
    compiled = torch.compile(copy.deepcopy(model), backend="qfx")
    expected = create_reference(qfx.quantize(model, example_inputs=x))(x)
    for variant in (compiled, copy.deepcopy(model), qfx.quantize_compile(model)):
        assert_near(variant(x), expected, get_tolerance())
        assert variant(x).stride() == expected.stride()
        assert_all_fused(qfx.explain(variant, x))


def test_overlapping_windows_stay_float():
    model = qfx.quantize(nn.Sequential(nn.Conv2d(8, 8, 3), nn.Conv2d(8, 8, 1)))
    first, second = qfx.explain(model, torch.randn(1, 8, 5, 5)).layers
    assert (first.status, second.status) == ("float", "fused") and "overlapping" in first.reason


@pytest.mark.parametrize("is_checkpoint_quantized", [False, True])
def test_compiling_keeps_a_new_head_trainable(tmp_path, is_checkpoint_quantized):
    config = transformers.BertConfig(**SMALL_CONFIG, intermediate_size=96)
    base_model = transformers.BertModel(config)
    (qfx.quantize(base_model) if is_checkpoint_quantized else base_model).save_pretrained(tmp_path)
    options = {} if is_checkpoint_quantized else {"quantization_config": qfx.QfxConfig()}
    model = qfx.quantize_compile(transformers.BertForTokenClassification.from_pretrained(tmp_path, **options))
    assert type(model.classifier.weight) is nn.Parameter and model.classifier.weight.requires_grad
    assert qfx.quantize_compile(model, overrides={"classifier": "int8"}).classifier.weight.format == "int8"
