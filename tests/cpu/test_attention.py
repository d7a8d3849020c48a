"""Compares the C++ attention kernels in a quantized graph with float64 arithmetic."""

import random

import pytest
import torch
import torch.nn.functional as F

import qfx
from tests.helpers import LinearWrapper, assert_near, get_tolerance


def attend(linear, x, query, key, value, mask, repeats_heads, is_causal=False):
    heads_per_key_head = query.shape[1] // key.shape[1]
    if repeats_heads:  # as transformers does with a mask
        key, value = (
            tensor[:, :, None].expand(-1, -1, heads_per_key_head, -1, -1).flatten(1, 2) for tensor in (key, value)
        )
    return linear(x), F.scaled_dot_product_attention(
        query, key, value, mask, is_causal=is_causal, enable_gqa=not repeats_heads
    )


def attend_in_float64(query, key, value, mask):
    key, value = (tensor.double().repeat_interleave(query.shape[1] // tensor.shape[1], 1) for tensor in (key, value))
    scores = query.double() @ key.mT / query.shape[3] ** 0.5
    if mask is not None:
        scores = scores.masked_fill(~mask, -torch.inf) if mask.dtype == torch.bool else scores + mask
    return (scores.softmax(-1).nan_to_num() @ value).to(query.dtype)


@pytest.mark.parametrize(
    ("dtype", "heads", "key_heads", "head_dim", "mask_type", "repeats_heads"),
    [
        (torch.float32, 6, 2, 64, None, False),
        (torch.float32, 6, 3, 20, torch.bool, True),
        (torch.bfloat16, 4, 1, 40, torch.bfloat16, False),
        (torch.float16, 3, 3, 128, torch.bool, False),
    ],
)
def test_one_query(dtype, heads, key_heads, head_dim, mask_type, repeats_heads):
    model, x = qfx.quantize_compile(LinearWrapper(attend), dynamic=False), torch.randn(1, 64)
    rng, graphs = random.Random(0), []
    for length in (129, 2, 128, 1000, *(rng.randint(2, 400) for _ in range(6))):
        batch = rng.randint(2, 5)
        query = torch.randn(batch, heads, 1, head_dim, dtype=dtype) * 3
        key, value = (
            torch.randn(batch, key_heads, length + 3, head_dim, dtype=dtype)[:, :, 1:-2].detach() for _ in range(2)
        )
        mask = None if mask_type is None else torch.randn(batch, 1, 1, length, dtype=dtype)
        if mask_type == torch.bool:
            mask = mask > 0
            mask[0], mask[1, ..., :-1], mask[1, ..., -1] = False, False, True
        for tensor, axes in ((query, [0]), (key, [0, 2]), (value, [0, 2]), *([(mask, [0, 3])] if mask_type else [])):
            torch._dynamo.maybe_mark_dynamic(tensor, axes)
        inputs = x, query, key, value, mask, repeats_heads
        expected = attend_in_float64(query, key, value, mask)
        assert_near(model(*inputs)[1], expected, get_tolerance(dtype=dtype, rounds_activations=False))
        graphs = graphs or qfx.explain(model, *inputs).graphs
    (graph,) = graphs
    assert f"HEADS_PER_KEY_HEAD = {heads // key_heads}," in graph.code
    assert "torch.ops.aten._scaled_dot" not in graph.code


@pytest.mark.parametrize(("kind", "head_dim"), [("plain", 64), ("causal", 20), ("masked", 33), ("biased", 32)])
def test_many_queries(kind, head_dim):
    model, x, rng = qfx.quantize_compile(LinearWrapper(attend), dynamic=False), torch.randn(1, 64), random.Random(0)
    for query_count, length in ((70, 200), (2, 2), (64, 96), (17, 3), (33, 97), *((rng.randint(2, 300),) * 2,) * 2):
        query = (torch.randn(2, query_count, 4, head_dim) * 3).transpose(1, 2).detach()
        key, value = torch.randn(2, 2, length, head_dim), torch.randn(2, 2, length, head_dim)
        mask = {
            "masked": torch.randn(2, 1, query_count, length) > 0.5,
            "biased": torch.randn(4, length, query_count).mT[None].detach(),
        }.get(kind)
        for tensor, axes in ((query, [2]), (key, [2]), (value, [2]), *([] if mask is None else [(mask, [2, 3])])):
            torch._dynamo.maybe_mark_dynamic(tensor, axes)
        inputs = x, query, key, value, mask, False, kind == "causal"
        mask = torch.ones(query_count, length, dtype=torch.bool).tril() if kind == "causal" else mask
        result = model(*inputs)[1]
        assert_near(result, attend_in_float64(query, key, value, mask), get_tolerance(rounds_activations=False))
        assert result.stride() == attend(model.linear, *inputs)[1].stride()
    code = qfx.explain(model, *inputs).graphs[0].code
    assert "qfx_attention" in code or torch.backends.cpu.get_cpu_capability() not in ("AVX2", "AVX512")


@pytest.mark.parametrize("query_count", [1, 5])
def test_a_nan_affects_only_its_own_row(query_count):
    model, x = qfx.quantize_compile(LinearWrapper(attend)), torch.randn(1, 64)
    query, key, value = torch.randn(3, 2, query_count, 16), torch.randn(3, 2, 200, 16), torch.randn(3, 2, 200, 16)
    baseline = model(x, query, key, value, None, False)[1]
    key[0, 0, 150, 3] = key[1, 1, 0, 0] = torch.nan
    result = model(x, query, key, value, None, False)[1]
    assert result[0, 0].isnan().all() and result[1, 1].isnan().all() and torch.equal(result[2], baseline[2])


def test_gradients_use_atens_kernel():
    model, x = qfx.quantize_compile(LinearWrapper(attend)), torch.randn(1, 64)
    query, key, value = (torch.randn(2, 2, length, 16, requires_grad=True) for length in (1, 5, 5))
    with torch.enable_grad():
        results = model(x, query, key, value, None, False)[1], attend_in_float64(query, key, value, None)
        gradients = [torch.autograd.grad(tensor.square().sum(), key)[0] for tensor in results]
    assert_near(*gradients, 1e-5)


def test_a_head_dim_that_is_computed_from_a_symbolic_size():
    """As in Swin's later stages."""

    def forward(linear, x):
        heads = linear(x).view(*x.shape[:2], -1, x.shape[2] // 4).transpose(1, 2)
        return F.scaled_dot_product_attention(heads, heads, heads)

    model, x = qfx.quantize_compile(LinearWrapper(forward), dynamic=True), torch.randn(2, 5, 64)
    assert_near(model(x), forward(model.linear, x), get_tolerance(rounds_activations=False))
