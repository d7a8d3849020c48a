"""`qfx::linear` and its fused, grouped and W8A8 variants."""

import itertools
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ..errors import QfxError
from ..formats import ROW_ALIGNMENT
from ..kernels import PackedWeightSpec
from ..kernels.build import KernelUnavailableError
from ..kernels.cpp.launch import launch_cpp_gemm
from ..kernels.packed_spec import GroupedGemmOffsets, RowSelection
from ..kernels.triton.launch import launch_triton_gemm
from ..kernels.triton.w8a8 import get_operand_spec
from ..torch_compat.subclass import is_exporting
from .dequantize import DEQUANTIZE, EMBEDDING, run_dequantize
from .execution_log import record_fused
from .library import UNNAMED_WEIGHT, Tensors, check_input, define_op, run_aot_inductor_hooks

_LAUNCHERS = {"cpp": launch_cpp_gemm, "triton": launch_triton_gemm}


def unflatten_weights[T](
    inner_tensors: Sequence[T], keys: Sequence[str], row_bounds: Sequence[int]
) -> Iterator[tuple[list[T], PackedWeightSpec, range]]:
    """Splits the flat arguments of `qfx::linear` into each weight's inner tensors, packed spec and rows."""
    remaining = iter(inner_tensors)
    for key, start, stop in zip(keys, row_bounds[::2], row_bounds[1::2], strict=True):
        packed_spec = PackedWeightSpec.from_key(key)
        yield [next(remaining) for _ in packed_spec.spec.inner_tensor_names], packed_spec, range(start, stop)


def dispatch_linear(x: Tensor, inner_tensors: Tensors, packed_spec: PackedWeightSpec, rows: RowSelection) -> Tensor:
    """Returns `x @ weight[rows].T` through the dispatcher, so that a tracer records it."""
    if packed_spec.spec.has_input_transform and (isinstance(rows, GroupedGemmOffsets) or is_exporting()):
        return apply_input_transform(dispatch_linear, x, inner_tensors, packed_spec, rows)
    if isinstance(rows, range):
        return LINEAR(x, inner_tensors, [packed_spec.key], [rows.start, rows.stop])[0]
    return GROUPED_LINEAR(x, inner_tensors, packed_spec.key, rows.group_offsets, rows.first_rows, len(rows))


def run_linear(x: Tensor, inner_tensors: Tensors, packed_spec: PackedWeightSpec, rows: RowSelection) -> Tensor:
    """Returns `x @ weight[rows].T` for real tensors. The caller must check the arguments, since kernels do not."""
    if isinstance(rows, range) and not packed_spec.has_kernel(x.dtype):
        return _run_dequantized(x, inner_tensors, packed_spec.key, rows)
    if packed_spec.spec.has_input_transform:
        return apply_input_transform(run_linear, x, inner_tensors, packed_spec, rows)
    output = x.new_empty((*x.shape[:-1], len(rows)))
    try:
        if output.numel():
            _LAUNCHERS[packed_spec.kernel_backend](x.contiguous(), inner_tensors, packed_spec, rows, output)
    except KernelUnavailableError as error:
        error.warn()
        return _run_dequantized(x, inner_tensors, packed_spec.key, rows)
    record_fused(inner_tensors[0], x)
    return output


def _run_dequantized(x: Tensor, inner_tensors: Tensors, key: str, rows: RowSelection) -> Tensor:
    if isinstance(rows, range):
        return x @ run_dequantize(inner_tensors, key, x.dtype, rows).T
    output = x.new_zeros(len(x), len(rows))
    group_bounds = itertools.pairwise([0, *rows.group_offsets.tolist()])
    for (start, stop), first in zip(group_bounds, rows.first_rows.tolist(), strict=True):
        if stop > start:
            output[start:stop] = _run_dequantized(x[start:stop], inner_tensors, key, range(first, first + len(rows)))
    return output


def apply_input_transform(
    linear: Callable[..., Tensor], x: Tensor, inner_tensors: Tensors, packed_spec: PackedWeightSpec, rows: RowSelection
) -> Tensor:
    """Applies the column affine, column order and leading padding to `x`, so that no kernel has to handle them."""
    spec, named_tensors = packed_spec.spec, packed_spec.map_tensors_by_name(inner_tensors)

    def run_kernel(x: Tensor, rows: RowSelection) -> Tensor:
        return linear(x, inner_tensors[: len(spec.kernel_tensor_names)], packed_spec.kernel_spec, rows)

    if spec.column_order_count:
        return _run_in_column_order(run_kernel, x, rows, named_tensors["column_order"], spec.rows_per_column_order)
    scaled = (x * named_tensors["column_scale"]).to(x.dtype) if spec.has_column_affine else x
    output = run_kernel(F.pad(scaled, (spec.leading_padding, 0)) if spec.leading_padding else scaled, rows)
    return output.add_((x * named_tensors["column_offset"]).sum(-1, keepdim=True)) if spec.has_column_affine else output


def _run_in_column_order(
    linear: Callable, x: Tensor, rows: RowSelection, orders: Tensor, rows_per_order: int
) -> Tensor:
    """Permutes `x` by GPTQ's activation order. Each order covers `rows_per_order` rows, and no group spans two."""

    def run_permuted(order: Tensor, rows: RowSelection) -> Tensor:
        return linear(x.gather(-1, order.expand_as(x)), rows)

    if len(orders) == 1 or not len(rows):
        return run_permuted(orders[0], rows)
    if isinstance(rows, GroupedGemmOffsets):
        # Input rows after the last group produce zeros under any order.
        groups = (torch.arange(x.shape[0], device=x.device)[:, None] >= rows.group_offsets[:-1]).sum(1)
        return run_permuted(orders[(rows.first_rows[groups] // rows_per_order).clamp(0, len(orders) - 1)], rows)
    first_bound = (rows.start // rows_per_order + 1) * rows_per_order
    bounds = [rows.start, *range(first_bound, rows.stop, rows_per_order), rows.stop]
    outputs = [
        run_permuted(orders[start // rows_per_order], range(start, stop)) for start, stop in itertools.pairwise(bounds)
    ]
    return torch.cat(outputs, -1) if len(outputs) > 1 else outputs[0]


def _parse_weights(x: Tensor, *flat_weights: Any) -> Iterator[tuple[Tensors, PackedWeightSpec, range]]:
    for inner_tensors, packed_spec, rows in unflatten_weights(*flat_weights):
        check_input(UNNAMED_WEIGHT, x, inner_tensors[0], packed_spec)
        if not 0 <= rows.start <= rows.stop <= (row_count := packed_spec.spec.row_count):
            raise QfxError(f"qfx::linear: rows=[{rows.start}, {rows.stop}) is out of range for {row_count=}")
        yield inner_tensors, packed_spec, rows


def _run_linears(x: Tensor, *flat_weights: Any) -> Tensors:
    return [run_linear(x, *weight) for weight in _parse_weights(x, *flat_weights)]


def _infer_linears(x: Tensor, *flat_weights: Any) -> Tensors:
    run_aot_inductor_hooks()
    return [x.new_empty((*x.shape[:-1], len(rows))) for _, _, rows in _parse_weights(x, *flat_weights)]


def _compute_biased(linears: Callable[..., Tensors], *args: Any) -> Tensors:
    *linear_args, biases = args
    return [y if bias is None else y + bias for y, bias in zip(linears(*linear_args), biases, strict=True)]


def _compute_gated(linears: Callable[..., Tensors], *args: Any) -> Tensor:
    gate, up = linears(*args)
    return torch.ops.aten.silu(gate) * up


def _compute_normalized(linears: Callable[..., Tensors], x: Tensor, *args: Any) -> Tensors:
    *flat_weights, is_gated, gamma, epsilon, has_unit_offset = args
    normalized = F.rms_norm(x.float(), x.shape[-1:], gamma.float() + has_unit_offset, epsilon).to(x.dtype)
    return [_compute_gated(linears, normalized, *flat_weights)] if is_gated else linears(normalized, *flat_weights)


def _parse_groups(
    x: Tensor, inner_tensors: Tensors, key: str, ends: Tensor, first_rows: Tensor, n: int
) -> tuple[PackedWeightSpec, GroupedGemmOffsets]:
    packed_spec = PackedWeightSpec.from_key(key)
    check_input(UNNAMED_WEIGHT, x, inner_tensors[0], packed_spec)
    if x.ndim != 2 or not packed_spec.has_kernel(x.dtype) or not 0 <= n <= packed_spec.spec.row_count:
        raise QfxError(f"qfx::grouped_linear: no {packed_spec.kernel_backend} kernel for {n=}, {x.ndim=}, {x.dtype=}")
    expected = (ends.numel(),), torch.int64, x.device
    if any((vector.shape, vector.dtype, vector.device) != expected for vector in (ends, first_rows)):
        raise QfxError(f"qfx::grouped_linear: ends and first_rows must be int64 vectors of equal length on {x.device}")
    return packed_spec, GroupedGemmOffsets(ends.contiguous(), first_rows.contiguous(), n)


def _run_grouped_linear(x: Tensor, inner_tensors: Tensors, *args: Any) -> Tensor:
    return run_linear(x, inner_tensors, *_parse_groups(x, inner_tensors, *args))


def _infer_grouped_linear(x: Tensor, *args: Any) -> Tensor:
    run_aot_inductor_hooks()
    return x.new_empty((x.shape[0], _parse_groups(x, *args)[1].n))


def _infer_w8a8_linears(x: Tensor, *args: Any) -> Tensors:
    *flat_weights, dtype, _, _ = args
    return [x.new_empty((*x.shape[:-1], len(rows)), dtype=dtype) for _, _, rows in unflatten_weights(*flat_weights)]


def _infer_requantize(x: Tensor, inner_tensors: Tensors, key: str, *_: Any) -> Tensor:
    packed_spec = PackedWeightSpec.from_key(key)
    row_count, word_count = get_operand_spec(packed_spec.spec, packed_spec.activations).get_canonical_shape("codes")
    return inner_tensors[0].new_empty((row_count // ROW_ALIGNMENT, word_count * ROW_ALIGNMENT))


def _define_fused_op(schema: str, compute: Callable) -> Any:
    return define_op(schema, partial(compute, _run_linears), partial(compute, _infer_linears))


# Several weights may share x. Each has one key in `packings`, a start and a stop in `rows`, and one output.
_ARGUMENTS = "Tensor x, Tensor[] parts, str[] packings, int[] rows"
LINEAR = define_op(f"linear({_ARGUMENTS}) -> Tensor[]", _run_linears, _infer_linears)
BIASED_LINEAR = _define_fused_op(f"biased_linear({_ARGUMENTS}, Tensor?[] biases) -> Tensor[]", _compute_biased)
# SwiGLU over two weights: silu(x @ first.T) * (x @ second.T).
GATED_LINEAR = _define_fused_op(f"gated_linear({_ARGUMENTS}) -> Tensor", _compute_gated)
# `linear`, or `gated_linear` with its result in a list, applied to `rms_norm(x) * (gamma + has_unit_offset)`.
NORMALIZED_LINEAR = _define_fused_op(
    f"normalized_linear({_ARGUMENTS}, bool gated, Tensor gamma, float epsilon, bool has_unit_offset) -> Tensor[]",
    _compute_normalized,
)
# Each group of x's rows is multiplied by different rows of one weight. See `GroupedGemmOffsets`.
GROUPED_LINEAR = define_op(
    "grouped_linear(Tensor x, Tensor[] parts, str packing, Tensor ends, Tensor first_rows, int n) -> Tensor",
    _run_grouped_linear,
    _infer_grouped_linear,
)

# The W8A8 ops have no eager implementation: only the FX pass creates them, and Inductor lowers them to templates.
# x and x_scales come from `quantize_rows`, each weight has its operand spec, and `config` holds a `GemmConfig`.
_W8A8_SIGNATURE = f"({_ARGUMENTS}, ScalarType dtype, Tensor x_scales, int[] config) -> Tensor"
W8A8_LINEAR = define_op(f"w8a8_linear{_W8A8_SIGNATURE}[]", None, _infer_w8a8_linears)
W8A8_GATED_LINEAR = define_op(f"w8a8_gated_linear{_W8A8_SIGNATURE}", None, lambda *args: _infer_w8a8_linears(*args)[0])
# Returns the weight's codes in its operand spec, for the row scales `scales`. x is only a scheduling dependency.
REQUANTIZE = define_op(
    "requantize(Tensor x, Tensor[] parts, str packing, Tensor scales, ScalarType dtype) -> Tensor",
    None,
    _infer_requantize,
)


# Input gradients, for direct calls of the ops. A model's matmuls keep the backward of the ATen op that was replaced.
def _save_linear_inputs(ctx: Any, inputs: tuple[Any, ...], output: Tensors) -> None:
    _, inner_tensors, ctx.keys, ctx.row_bounds = inputs
    ctx.save_for_backward(*inner_tensors)


def _compute_linear_gradient(ctx: Any, gradients: Tensors) -> tuple[Any, ...]:
    weights = unflatten_weights(ctx.saved_tensors, ctx.keys, ctx.row_bounds)
    input_gradient = sum(
        gradient @ DEQUANTIZE(inner_tensors, packed_spec.key, gradient.dtype)[rows.start : rows.stop]
        for gradient, (inner_tensors, packed_spec, rows) in zip(gradients, weights, strict=True)
    )
    return input_gradient, [None] * len(ctx.saved_tensors), None, None


def _save_grouped_inputs(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    _, inner_tensors, ctx.key, group_offsets, first_rows, _ = inputs
    ctx.save_for_backward(group_offsets, first_rows, *inner_tensors)


def _compute_grouped_gradient(ctx: Any, gradient: Tensor) -> tuple[Any, ...]:
    group_offsets, first_rows, *inner_tensors = ctx.saved_tensors
    m_indices, n_indices = (torch.arange(size, device=gradient.device) for size in gradient.shape)
    groups = torch.searchsorted(group_offsets, m_indices, right=True)
    weights = EMBEDDING(F.pad(first_rows, (0, 1))[groups, None] + n_indices, inner_tensors, ctx.key, gradient.dtype)
    gradient = gradient.where(groups[:, None] < group_offsets.numel(), 0)
    return (gradient[:, None] @ weights)[:, 0], [None] * len(inner_tensors), None, None, None, None


torch.library.register_autograd(LINEAR, _compute_linear_gradient, setup_context=_save_linear_inputs)
torch.library.register_autograd(GROUPED_LINEAR, _compute_grouped_gradient, setup_context=_save_grouped_inputs)
