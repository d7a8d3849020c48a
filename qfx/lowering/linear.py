"""Registers the lowerings of the `qfx::` linear ops, which dispatch to the template of each weight's kernel backend."""

import contextlib
from collections.abc import Callable, Sequence
from typing import Any

import sympy
import torch
from torch._inductor import config as inductor_config
from torch._inductor import ir
from torch._inductor.lowering import fallback_handler, lowerings, make_fallback, register_lowering
from torch._inductor.virtualized import V

from ..kernels.packed_spec import GroupedGemmOffsets, PackedWeightSpec, RowSelection, WeightOperands, can_use_template
from ..kernels.triton.config import GemmConfig, RmsNorm
from ..kernels.triton.verification import NoValidKernelError
from ..ops.attention import DECODE_ATTENTION, MASKED_ATTENTION
from ..ops.library import is_compiling_with_qfx
from ..ops.linear import REQUANTIZE, W8A8_GATED_LINEAR, W8A8_LINEAR, unflatten_weights
from .cpp import lower_cpp_linear, lower_cpp_merged_linears
from .triton import lower_triton_linear, lower_triton_requantize, lower_triton_w8a8

make_fallback(torch.ops.qfx.check_indices.default)
make_fallback(torch.ops.qfx.dequantize.default)
make_fallback(DECODE_ATTENTION)
make_fallback(MASKED_ATTENTION)


def _register_with_fallback(op: Any) -> Callable[[Callable[..., Any]], None]:
    """Registers a lowering. If it returns None or has no valid kernel, the graph calls the eager op."""

    def register(lower: Callable[..., Any]) -> None:
        def lower_or_fall_back(*arguments: Any) -> Any:
            with contextlib.suppress(NoValidKernelError):
                if (result := lower(*arguments)) is not None:
                    return result
            return fallback_handler(op, add_to_fallback_set=False)(*arguments)

        register_lowering(op, type_promotion_kind=None)(lower_or_fall_back)

    return register


@_register_with_fallback(torch.ops.qfx.linear.default)
def lower_linear(x: Any, *flat_weights: Any) -> Any:
    if not (weights := _get_template_weights(x, *flat_weights)):
        return None
    if len({packed_spec.fusion_key for _, packed_spec, _ in weights}) == 1:
        return _lower_to_backend(x, weights)
    return [_lower_to_backend(x, [weight])[0] for weight in weights]


@_register_with_fallback(torch.ops.qfx.biased_linear.default)
def lower_biased_linear(x: Any, inner_tensors: Any, keys: Any, rows: Any, biases: Sequence[Any]) -> Any:
    if not (weights := _get_template_weights(x, inner_tensors, keys, rows)):
        return None
    operands = _realize_operands(x, weights)
    return lower_cpp_merged_linears(*operands, [None if bias is None else _realize_input(bias) for bias in biases])


@_register_with_fallback(torch.ops.qfx.gated_linear.default)
def lower_gated_linear(x: Any, *flat_weights: Any) -> Any:
    if not (weights := _get_template_weights(x, *flat_weights)):
        return None
    outputs = _lower_to_backend(x, weights, is_gated=True)
    if len(outputs) == 1:  # the kernel has applied the gate
        return outputs[0]
    (gate, up), multiply = outputs, lowerings[torch.ops.aten.mul.Tensor]
    return multiply(multiply(gate, lowerings[torch.ops.aten.sigmoid.default](gate)), up)


@_register_with_fallback(torch.ops.qfx.normalized_linear.default)
def lower_normalized_linear(
    x: Any, inner_tensors: Any, keys: Any, rows: Any, is_gated: bool, gamma: Any, *norm: Any
) -> Any:
    if not (weights := _get_template_weights(x, inner_tensors, keys, rows)):
        return None
    return lower_triton_linear(*_realize_operands(x, weights), is_gated, RmsNorm(*norm), _realize_input(gamma))


@_register_with_fallback(torch.ops.qfx.grouped_linear.default)
def lower_grouped_linear(x: Any, inner_tensors: Any, key: str, group_offsets: Any, first_rows: Any, n: int) -> Any:
    packed_spec = PackedWeightSpec.from_key(key)
    rows = GroupedGemmOffsets(_realize_input(group_offsets), _realize_input(first_rows), n)
    if group_offsets.get_numel() == 0 or not _has_template(x, packed_spec, rows):
        return None
    return _lower_to_backend(x, [(inner_tensors, packed_spec, rows)])[0]


# The ops for 8-bit activations need no fallback: the FX pass inserts them only after verifying their kernels.
@register_lowering(W8A8_LINEAR, type_promotion_kind=None)
def lower_w8a8_linear(*arguments: Any) -> list[Any]:
    return _lower_w8a8(False, *arguments)


@register_lowering(W8A8_GATED_LINEAR, type_promotion_kind=None)
def lower_w8a8_gated_linear(*arguments: Any) -> Any:
    return _lower_w8a8(True, *arguments)[0]


@register_lowering(REQUANTIZE, type_promotion_kind=None)
def lower_requantize(x: Any, inner_tensors: Sequence[Any], key: str, scales: Any, dtype: torch.dtype) -> Any:
    buffers = [_realize_input(tensor) for tensor in (x, *inner_tensors, scales)]
    return lower_triton_requantize(PackedWeightSpec.from_key(key), dtype, buffers)


def _get_template_weights(x: Any, *flat_weights: Any) -> WeightOperands | None:
    """Returns an op's weights if every one has a template."""
    weights = list(unflatten_weights(*flat_weights))
    return weights if all(_has_template(x, packed_spec, rows) for _, packed_spec, rows in weights) else None


def _has_template(x: Any, packed_spec: PackedWeightSpec, rows: RowSelection) -> bool:
    inductor_backend = inductor_config.cpu_backend if x.get_device().type == "cpu" else inductor_config.cuda_backend
    return (
        # Under another Dynamo backend, the cache key would not cover qfx's source. AOTInductor's key is the source.
        (is_compiling_with_qfx.get() or (V.graph.aot_mode and packed_spec.kernel_backend == "cpp"))
        and packed_spec.kernel_backend == inductor_backend
        and x.get_numel() != 0
        and len(rows) > 0
        and can_use_template(rows, packed_spec, x.get_dtype())
    )


def _lower_to_backend(x: Any, weights: WeightOperands, is_gated: bool = False) -> list[Any]:
    operands = _realize_operands(x, weights)
    if weights[0][1].kernel_backend == "triton":
        return lower_triton_linear(*operands, is_gated)
    if is_gated or len(weights) == 1:
        return [lower_cpp_linear(*operands)]
    return lower_cpp_merged_linears(*operands, [None] * len(weights))


def _lower_w8a8(
    is_gated: bool, x: Any, inner_tensors: Any, keys: Any, rows: Any, dtype: Any, x_scales: Any, config_fields: Any
) -> list[Any]:
    operands = _realize_operands(x, list(unflatten_weights(inner_tensors, keys, rows)))
    return lower_triton_w8a8(*operands, _realize_input(x_scales), dtype, GemmConfig(*config_fields), is_gated)


def _realize_operands(x: Any, weights: WeightOperands) -> tuple[Any, WeightOperands, list[Any]]:
    """Returns x as a contiguous matrix, the weights as buffers, and x's batch shape."""
    *batch_shape, k = x.get_size()
    x.realize()  # otherwise each linear that reads x would compute its own copy
    matrix_shape = [sympy.prod(batch_shape), V.graph.sizevars.guard_int(k)]
    matrix = _realize_input(lowerings[torch.ops.aten.view.default](x, matrix_shape))
    return matrix, [([*map(_realize_input, tensors)], packed, rows) for tensors, packed, rows in weights], batch_shape


def _realize_input(tensor: Any) -> Any:
    return ir.ExternKernel.realize_input(ir.ExternKernel.require_contiguous(tensor))
