"""GPTQ, its Hessian accumulator, and bit allocation."""

import pytest
import torch

from qfx.algorithms import gptq, quantize_matrix
from qfx.algorithms.bit_allocation import AllocationOption, allocate_bits
from qfx.algorithms.gptq import GptqProblem, HessianAccumulator, quantize_with_gptq, sum_hessians
from qfx.formats import FORMATS, WeightSpec
from qfx.quantization.calibration.bit_allocation import compute_quantization_error


def create_correlated_inputs(m, k):
    return torch.randn(m, 8) @ torch.randn(8, k) + 0.3 * torch.randn(m, k)


def accumulate_hessian(*batches):
    accumulator = HessianAccumulator(batches[0].shape[1])
    for batch in batches:
        accumulator.add_inputs(batch)
    return accumulator


def run_gptq(spec, matrix, hessians):
    return quantize_with_gptq([GptqProblem(spec, matrix, hessians)], lambda element_count: None)[0]


def compute_loss(spec, matrix, inner_tensors, x, rows=slice(None)):
    return float((x @ compute_quantization_error(spec, matrix, inner_tensors)[rows].T).square().sum())


@pytest.mark.parametrize("sizes", [[3], [100, 100], [299, 1], [400, 7, 500, 2]])
def test_the_accumulated_hessian_equals_x_transposed_times_x(sizes):
    x = torch.randn(sum(sizes), 300)
    accumulator = accumulate_hessian(*x.split(sizes))
    torch.testing.assert_close(sum_hessians([accumulator], x.device), x.T @ x, rtol=1e-4, atol=1e-3)
    torch.testing.assert_close(accumulator.get_diagonal(), x.square().sum(0))


@pytest.mark.parametrize("k", [33, 128, 200])
@pytest.mark.parametrize("format, double_quant", [*((name, False) for name in FORMATS), ("int4", True), ("nf4", True)])
def test_every_format_halves_the_error_on_unseen_inputs(format, double_quant, k):
    matrix, (seen, unseen) = torch.randn(40, k), create_correlated_inputs(2000, k).chunk(2)
    spec = WeightSpec.create(format, (40, k), FORMATS[format].group_sizes[0], double_quant=double_quant)
    inner_tensors, baseline = (
        run_gptq(spec, matrix, {range(40): accumulate_hessian(seen)}),
        quantize_matrix(spec, matrix),
    )
    assert {name: (tensor.shape, tensor.dtype) for name, tensor in inner_tensors.items()} == {
        name: (tensor.shape, tensor.dtype) for name, tensor in baseline.items()
    }
    assert compute_loss(spec, matrix, inner_tensors, unseen) < 0.5 * compute_loss(spec, matrix, baseline, unseen)


def test_the_result_equals_gptq_as_published():
    k, spec = 70, WeightSpec.create("int4", (9, 70), 32)
    matrix, x = torch.randn(9, k), create_correlated_inputs(500, k) * torch.rand(k)
    accumulator = accumulate_hessian(x)
    inner_tensors = run_gptq(spec, matrix, {range(9): accumulator})
    diagonal, damping = gptq._compute_diagonal_and_damping([accumulator])
    order = diagonal.argsort(descending=True)
    hessian = (x.double().T @ x.double() + damping * torch.eye(k))[order][:, order]
    inverse, remaining = torch.linalg.cholesky(hessian.inverse(), upper=True), matrix.double()[:, order]
    expected = torch.empty_like(matrix)
    for step, column in enumerate(order):
        scale, offset = (inner_tensors[name][:9, column // 32].double() for name in ("scales", "offsets"))
        expected[:, column] = rounded = ((remaining[:, step] - offset) / scale).round().clamp(0, 15) * scale + offset
        remaining -= torch.outer((remaining[:, step] - rounded) / inverse[step, step], inverse[step])
    torch.testing.assert_close(compute_quantization_error(spec, matrix, inner_tensors) + matrix, expected)


def test_overlapping_ranges_sum_their_hessians_and_uncalibrated_rows_use_quantize_matrix():
    spec, matrix = WeightSpec.create("int4", (128, 64), 64), torch.randn(128, 64)
    first, second = create_correlated_inputs(500, 64), create_correlated_inputs(500, 64)
    inner_tensors = run_gptq(
        spec, matrix, {range(64): accumulate_hessian(first), range(32, 96): accumulate_hessian(second)}
    )
    baseline = quantize_matrix(spec, matrix)
    for x, rows in ((first, slice(64)), (second, slice(32, 96))):
        assert compute_loss(spec, matrix, inner_tensors, x, rows) < 0.3 * compute_loss(spec, matrix, baseline, x, rows)
    uncalibrated = quantize_matrix(WeightSpec.create("int4", (32, 64), 64), matrix[96:])
    assert all(torch.equal(inner_tensors[name][96:], uncalibrated[name]) for name in uncalibrated)


def test_a_head_with_a_column_affine_and_more_rows_than_one_batch(monkeypatch):
    monkeypatch.setattr(gptq, "_CPU_BATCH_ELEMENTS", 100 * 64)
    spec, x = WeightSpec.create("int4", (300, 64), 64, has_column_affine=True), create_correlated_inputs(500, 64)
    matrix = torch.randn(300, 64) * torch.logspace(-0.5, 0.5, 64) + torch.randn(64)
    inner_tensors = run_gptq(spec, matrix, {range(300): accumulate_hessian(x)})
    assert compute_loss(spec, matrix, inner_tensors, x) < 0.3 * compute_loss(
        spec, matrix, quantize_matrix(spec, matrix), x
    )


DEGENERATE_INPUTS = {
    "one row": lambda: torch.randn(1, 64),
    "zeros": lambda: torch.zeros(100, 64),
    "zero columns": lambda: torch.randn(100, 64) * (torch.arange(64) < 5),
    "tiny": lambda: torch.randn(100, 64) * 1e-15,
    "correlated outlier columns": lambda: torch.randn(100, 64) + torch.randn(100, 1) * 1e6 * (torch.arange(64) < 9),
}


@pytest.mark.parametrize("kind", DEGENERATE_INPUTS)
def test_degenerate_inputs_keep_the_error_bounded_and_zeros_exact(kind):
    spec, matrix = WeightSpec.create("int4", (16, 64), 32), torch.randn(16, 64)
    matrix[3], matrix[:, 32:][5] = 0, 0
    error = compute_quantization_error(
        spec, matrix, run_gptq(spec, matrix, {range(16): accumulate_hessian(DEGENERATE_INPUTS[kind]())})
    )
    assert error.norm() < 0.3 * matrix.norm()
    assert not error[3].any() and not error[5, 32:].any()


def test_bit_allocation_applies_the_best_upgrades_first():
    options = [
        [AllocationOption(8, 0), AllocationOption(4, 1)],
        [AllocationOption(4, 9), AllocationOption(5, 8.9), AllocationOption(8, 0)],
        [AllocationOption(40, 50), AllocationOption(80, 0)],
    ]
    assert allocate_bits(options, 48) == [1, 0, 0]
    assert allocate_bits(options, 52) == [1, 2, 0]
    assert allocate_bits(options, 87) == [0, 2, 0]  # the upgrade that does not fit is skipped
    assert allocate_bits(options, 92) == [1, 2, 1]
