"""The ops that the FX pass removes and adds, for each way of writing a matmul."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import qfx
from tests.helpers import LinearWrapper, assert_all_fused, assert_near, create_reference, get_tolerance

# x is [3, 5, 64], and the weight is [48, 64].
MATCHED = {
    "linear": lambda layer, x: layer(x),
    "vector": lambda layer, x: layer(x[0, 0]),
    "rank_4": lambda layer, x: layer(x[None].transpose(1, 2)),
    "matmul": lambda layer, x: x @ layer.weight.T,
    "weight_first": lambda layer, x: layer.weight @ x[0].T,
    "einsum": lambda layer, x: torch.einsum("bsk,nk->bsn", x, layer.weight),
    "addmm": lambda layer, x: torch.addmm(x[0, :, :48], x[0], layer.weight.t(), alpha=0.5, beta=2),
    "addmm_ignoring_bias": lambda layer, x: torch.addmm(layer.bias / 0, x[0], layer.weight.t(), beta=0),
    "bmm": lambda layer, x: torch.bmm(x, layer.weight.t().expand(x.shape[0], -1, -1)),
    "bmm_weight_first": lambda layer, x: torch.bmm(layer.weight.expand(x.shape[0], -1, -1), x.mT),
    "baddbmm": lambda layer, x: torch.baddbmm(layer.bias, x, layer.weight.t().expand(x.shape[0], -1, -1)),
    "views": lambda layer, x: x @ layer.weight.view(6, 8, 64).flatten(0, 1).permute(1, 0),
    "rows": lambda layer, x: F.linear(x, layer.weight[5:40]),
    "chunk": lambda layer, x: F.linear(x, layer.weight.chunk(3)[1]),
    "cast": lambda layer, x: F.linear(x.bfloat16(), layer.weight.bfloat16()),
    "cast_after_symbolic_view": lambda layer, x: x.half() @ layer.weight[16:].t().expand(x.shape[0], -1, -1)[0].half(),
    "autocast": lambda layer, x: torch.autocast("cpu")(layer.forward)(x),
}
UNMATCHED = {
    "aten.mul": lambda layer, x: F.linear(x, layer.weight * 2),
    "aten.mm": lambda layer, x: x[0, :, :48] @ layer.weight,
    "aten.addmm": lambda layer, x: F.linear(x[0, :, :32], layer.weight[:, :32], layer.bias),
    "aten.sum": lambda layer, x: layer(x) + layer.weight.sum(1),
}


def check_and_explain(model, x):
    expected = create_reference(model)(x)
    assert_near(model(x), expected, get_tolerance(dtype=expected.dtype))
    return qfx.explain(model, x)


@pytest.mark.parametrize("forward", MATCHED.values(), ids=MATCHED)
def test_matmuls_are_fused(forward):
    model, x = qfx.quantize(LinearWrapper(forward, 64, 48)), torch.randn(3, 5, 64)
    assert_all_fused(check_and_explain(model, x))
    report = check_and_explain(qfx.quantize_compile(model, fullgraph=True), x)
    assert_all_fused(report)
    (graph,) = report.graphs
    assert "qfx.dequantize" in graph.before and "qfx.linear" not in graph.before
    assert "qfx.linear" in graph.after and "qfx.dequantize" not in graph.after and "mm.default" not in graph.after


@pytest.mark.parametrize("op", UNMATCHED)
def test_unmatched_op_is_correct_and_reported(op):
    model, x = qfx.quantize(LinearWrapper(UNMATCHED[op], 64, 48)), torch.randn(3, 5, 64)
    for report in (check_and_explain(model, x), check_and_explain(qfx.quantize_compile(model), x)):
        (layer,) = report.layers
        assert layer.status == "dequantized" and layer.reason.endswith(op)


@pytest.mark.parametrize(("k", "n"), [(1, 1), (8, 8), (33, 1), (1, 7)])
def test_small_matmuls_are_fused(k, n):
    assert_all_fused(check_and_explain(qfx.quantize_compile(nn.Linear(k, n), activations="exact"), torch.randn(1, k)))


@pytest.mark.parametrize(
    ("rows", "format", "double_quant"),
    [(300, "int8", False), (20, "int4", False), (300, "nf4", True), (20, "mxfp4", False), (300, "fp8", False)],
)
def test_embeddings_are_fused(rows, format, double_quant):
    model = qfx.quantize_compile(
        nn.Embedding(rows, 100), overrides={"weight": {"format": format, "double_quant": double_quant}}
    )
    report = check_and_explain(model, torch.randint(rows, (3, 5)))
    assert_all_fused(report)
    assert "qfx.embedding" in report.graphs[0].after and "qfx.dequantize" not in report.graphs[0].code
    for index in (-1, rows):
        with pytest.raises(IndexError, match=f"index out of range: {index}"):
            model(torch.tensor([[0, 1], [2, index]]))


@pytest.mark.parametrize("options", [{}, {"norm_first": True, "activation": "gelu"}])
def test_encoder_layers_are_fused(options):
    layer = nn.TransformerEncoderLayer(64, 4, 128, batch_first=True, **options)
    encoder = nn.TransformerEncoder(layer, 2, enable_nested_tensor=not options).eval()
    x, padding = torch.randn(2, 5, 64), torch.arange(5) >= torch.tensor([[5], [3]])
    reference = create_reference(qfx.quantize_compile(encoder))
    actual, expected = (model(x, src_key_padding_mask=padding)[~padding] for model in (encoder, reference))
    assert_near(actual, expected, get_tolerance())
    assert_all_fused(qfx.explain(encoder, x, src_key_padding_mask=padding))


@pytest.mark.parametrize("case", ["self", "masked", "cross", "other_width"])
def test_multihead_attention_is_fused(case):
    width = 40 if case == "other_width" else 64
    attention = nn.MultiheadAttention(64, 4, batch_first=True, kdim=width, vdim=width).eval()
    x = torch.randn(2, 5, 64)
    memory = x if case in ("self", "masked") else torch.randn(2, 7, width)
    options = {"attn_mask": torch.ones(5, 5).triu(1).bool(), "average_attn_weights": False} if case == "masked" else {}
    reference = create_reference(qfx.quantize_compile(attention))
    for actual, expected in zip(
        *(module(x, memory, memory, **options) for module in (attention, reference)), strict=True
    ):
        assert_near(actual, expected, get_tolerance())
    assert_all_fused(qfx.explain(attention, x, memory, memory, **options))


@pytest.mark.skipif(torch.__version__ < (2, 16), reason="torch.cond rejects tensor subclasses")
def test_linear_inside_torch_cond():
    model = LinearWrapper(lambda layer, x: torch.cond(x.sum() > 0, lambda x: layer(x), lambda x: -layer(x), (x,)))
    x = torch.randn(3, 64)
    expected = create_reference(qfx.quantize(copy.deepcopy(model)))(x)
    assert_near(torch.compile(model, backend="qfx")(x), expected, get_tolerance())
    assert_near(qfx.quantize(model)(x), expected, get_tolerance())
    assert_near(qfx.quantize_compile(model)(x), expected, get_tolerance())


def test_backward_is_correct_and_saves_no_float_weight():
    model, x = qfx.quantize_compile(LinearWrapper(lambda layer, x: layer(x).tanh(), 64, 48)), torch.randn(3, 64)
    saved = []
    with torch.enable_grad():
        x.requires_grad_()
        with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t) or t, lambda t: t):
            output = model(x)
        (gradient,), (expected,) = (torch.autograd.grad(y.sum(), x) for y in (output, create_reference(model)(x)))
    assert_near(gradient, expected, get_tolerance())
    assert saved and not any(t.is_floating_point() and t.numel() >= 64 * 48 for t in saved)


def test_user_pass_still_runs():
    graphs = []
    model = qfx.quantize_compile(nn.Linear(64, 8), options={"joint_custom_pre_pass": graphs.append})
    assert_all_fused(check_and_explain(model, torch.randn(2, 64)))
    assert len(graphs) == 1
