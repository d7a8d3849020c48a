import pytest
import torch
from torch import nn

import qfx
from tests.helpers import assert_near, get_tolerance


@pytest.fixture(params=["int8", "int4", "column_affine"])
def weight(request):
    if request.param == "column_affine":
        return qfx.quantize(nn.Embedding(300, 100)).weight
    return qfx.quantize(nn.Linear(100, 40), request.param).weight


def test_ops_pass_opcheck(weight):
    inner_tensors, key = weight.inner_tensors, weight.packing.key
    with torch.enable_grad():
        x = torch.randn(2, 3, 100, requires_grad=True)
        results = [
            torch.library.opcheck(torch.ops.qfx.dequantize.default, (inner_tensors, key, torch.float16)),
            torch.library.opcheck(
                torch.ops.qfx.embedding.default, (torch.tensor([[1, 39]]), inner_tensors, key, torch.float32)
            ),
            torch.library.opcheck(torch.ops.qfx.linear.default, (x, inner_tensors * 2, [key] * 2, [0, 40, 5, 21])),
        ]
    assert {outcome for result in results for outcome in result.values()} == {"SUCCESS"}


@pytest.mark.parametrize("is_compiled", [False, True])
def test_linear_accepts_several_weights_and_row_ranges(weight, is_compiled):
    other, x = qfx.quantize(nn.Linear(100, 7)).weight, torch.randn(5, 100)
    keys = [weight.packing.key, other.packing.key]

    def run_linears(x, inner_tensors):
        return torch.ops.qfx.linear(x, inner_tensors, keys, [5, 37, 0, 7])

    first, second = (torch.compile(run_linears, backend="qfx") if is_compiled else run_linears)(
        x, weight.inner_tensors + other.inner_tensors
    )
    assert_near(first, x @ weight.dequantize()[5:37].T, get_tolerance(weight.format))
    assert_near(second, x @ other.dequantize().T, get_tolerance())


def test_out_of_range_rows_raise(weight):
    with pytest.raises(qfx.QfxError, match=r"rows=\[0, 999\)"):
        torch.ops.qfx.linear(torch.randn(1, 100), weight.inner_tensors, [weight.packing.key], [0, 999])


def test_grouped_linear_passes_opcheck():
    weight, group_offsets, first_rows = qfx.quantize(nn.Linear(100, 60), "int4").weight, [2, 2, 5], [40, 0, 20]
    with torch.enable_grad():
        x = torch.randn(6, 100, requires_grad=True)
        arguments = (
            x,
            weight.inner_tensors,
            weight.packing.key,
            torch.tensor(group_offsets),
            torch.tensor(first_rows),
            20,
        )
        assert set(torch.library.opcheck(torch.ops.qfx.grouped_linear.default, arguments).values()) == {"SUCCESS"}
        values = weight.dequantize()
        expected = torch.cat([x[:2] @ values[40:].T, x[2:5] @ values[20:40].T, torch.zeros(1, 20)])
        actual = torch.ops.qfx.grouped_linear(*arguments)
        assert_near(actual, expected, get_tolerance("int4"))
        assert_near(*(torch.autograd.grad(y.sum(), x)[0] for y in (actual, expected)), get_tolerance())


@pytest.mark.parametrize(
    ("group_offsets", "first_rows"), [([3, 2], [0, 0]), ([2, 9], [0, 0]), ([2, 4], [0, 41]), ([4], [-1])]
)
def test_out_of_range_groups_raise(group_offsets, first_rows):
    weight, groups = qfx.quantize(nn.Linear(100, 60)).weight, map(torch.tensor, (group_offsets, first_rows))
    with pytest.raises(RuntimeError, match="qfx: "):
        torch.ops.qfx.grouped_linear(torch.randn(4, 100), weight.inner_tensors, weight.packing.key, *groups, 20)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_eager_embedding_returns_the_dequantized_rows(dtype):
    for row_count, width in ((7, 33), (300, 100)):  # only the larger has column scales
        embedding = qfx.quantize(torch.nn.Embedding(row_count, width, dtype=dtype))
        for ids in (
            torch.randint(row_count, (3, 200)).T,
            torch.tensor(row_count - 1),
            torch.zeros(2, 0, dtype=torch.long),
        ):
            assert torch.equal(embedding(ids), embedding.weight.dequantize()[ids])
        for invalid_index in (-1, row_count):
            with pytest.raises(IndexError, match=f"{invalid_index}, in an embedding of {row_count} rows"):
                embedding(torch.tensor([0, invalid_index]))
