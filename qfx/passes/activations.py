"""With `activations="int8"` or `"fp8"`, replaces linears with a large M by the W8A8 ops, for a GPU's tensor cores.

Each shared input is quantized once, by ATen ops that Inductor fuses into its producer. Kernels are verified here rather
than during lowering, so that a linear whose kernels fail can remain the weight-only op.
"""

import functools
from dataclasses import astuple, replace
from typing import Any

import torch
from torch import fx
from torch.fx.experimental.symbolic_shapes import guard_or_false

from ..errors import warn_once
from ..formats import COLUMN_ALIGNMENT, WeightSpec
from ..kernels import PackedWeightSpec
from ..kernels.packed_spec import can_use_template
from ..kernels.triton import w8a8
from ..kernels.triton.config import MAX_DEQUANTIZED_ELEMENTS, MAX_FUSED_ROWS, MAX_SPLIT_K_ROWS, GemmProblem, WeightSlice
from ..kernels.triton.runtime import get_gpu
from ..kernels.triton.verification import NoValidKernelError
from ..ops.linear import GATED_LINEAR, LINEAR, REQUANTIZE, W8A8_GATED_LINEAR, W8A8_LINEAR, unflatten_weights
from .rewriting import get_fake_value, insert_trace

_REPLACEMENTS = {LINEAR: W8A8_LINEAR, GATED_LINEAR: W8A8_GATED_LINEAR}
_MAX_COLUMNS = (1 << 17) - COLUMN_ALIGNMENT  # an int32 sum of this many int8 products cannot overflow


def quantize_activations(graph: fx.Graph) -> None:
    if any(node.name.startswith("tangents_") for node in graph.find_nodes(op="placeholder")):
        return  # the graph's backward part would not match the changed forward part
    quantized_inputs: dict[tuple[fx.Node, str], list[fx.Node]] = {}
    node: Any
    for node in list(graph.nodes):
        if node.target not in _REPLACEMENTS or not (config := _select_gemm_config(node)):
            continue
        x, weights = node.args[0], list(unflatten_weights(*node.args[1:]))
        dtype = get_fake_value(x).dtype
        activations = weights[0][1].activations  # the same for all merged weights, as part of their `fusion_key`
        if (x, activations) not in quantized_inputs:
            quantize = functools.partial(w8a8.quantize_rows, activations=activations)
            quantized_inputs[x, activations] = insert_trace(node, quantize, [x])
        x_codes, x_scales = quantized_inputs[x, activations]
        # Keyed by codes, so that several row ranges of one weight share its requantized copy.
        unique_weights = {tensors[0]: (tensors, packed_spec) for tensors, packed_spec, _ in weights}
        operands = {codes: _insert_operand(node, x_codes, *weight, dtype) for codes, weight in unique_weights.items()}
        operand_tensors = [tensor for tensors, _, _ in weights for tensor in operands[tensors[0]]]
        keys = [replace(packed_spec, spec=_get_operand_spec(packed_spec)).key for _, packed_spec, _ in weights]
        node.target = _REPLACEMENTS[node.target]
        node.args = x_codes, operand_tensors, keys, node.args[3], dtype, x_scales, [*map(int, astuple(config))]


def _select_gemm_config(linear: Any) -> Any:
    """Returns a `GemmConfig`, or None to keep float activations. Guards on M only where lowering would guard too."""
    x, weights = get_fake_value(linear.args[0]), list(unflatten_weights(*linear.args[1:]))
    if not all(_is_supported(x, packed_spec, rows) for _, packed_spec, rows in weights):
        return None
    packed_spec = weights[0][1]
    row_count = x.numel() // packed_spec.spec.column_count
    if not guard_or_false(row_count > MAX_SPLIT_K_ROWS):
        return None
    is_large_m = guard_or_false(row_count > MAX_FUSED_ROWS)
    slices = tuple(
        WeightSlice(_get_operand_spec(packed_spec), len(rows), rows.start) for _, packed_spec, rows in weights
    )
    problem = GemmProblem(slices, x.dtype, get_gpu(x.device), is_gated=linear.target is GATED_LINEAR)
    try:
        if _needs_requantizing(packed_spec):
            if not is_large_m:  # requantizing reads and writes the whole weight on every call
                return None
            w8a8.verify_requantize(packed_spec.spec, packed_spec.activations, x.dtype, x.device)
        return w8a8.select_w8a8_config(problem, is_large_m, x.device)
    except NoValidKernelError:
        return None


def _is_supported(x: torch.Tensor, packed_spec: PackedWeightSpec, rows: range) -> bool:
    spec, activations, kernel_backend = packed_spec.spec, packed_spec.activations, packed_spec.kernel_backend
    if activations not in w8a8.CODE_DTYPES:
        return False
    reason: str | None = f"it needs the Triton kernels, not {kernel_backend!r} on {x.device}"
    if kernel_backend != "triton" or (reason := w8a8.get_w8a8_unsupported_reason(get_gpu(x.device), activations)):
        warn_once(f"activations={activations!r} acts as 'auto': {reason}")
        return False
    return (
        can_use_template(rows, packed_spec, x.dtype)
        and spec.column_count <= _MAX_COLUMNS
        and not (_needs_requantizing(packed_spec) and spec.row_count * spec.column_count > MAX_DEQUANTIZED_ELEMENTS)
    )


def _get_operand_spec(packed_spec: PackedWeightSpec) -> WeightSpec:
    return w8a8.get_operand_spec(packed_spec.spec, packed_spec.activations)


def _needs_requantizing(packed_spec: PackedWeightSpec) -> bool:
    return packed_spec.spec != _get_operand_spec(packed_spec)


def _insert_operand(
    linear: fx.Node, x_codes: fx.Node, inner_tensors: list[fx.Node], packed_spec: PackedWeightSpec, dtype: torch.dtype
) -> list[fx.Node]:
    """Returns the weight's codes and row scales in the format of the activations."""
    if not _needs_requantizing(packed_spec):
        return inner_tensors

    def requantize_weight(x: torch.Tensor, *tensors: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        named_tensors = packed_spec.map_tensors_by_name(tensors)
        scales = w8a8.compute_weight_scales(packed_spec.spec, named_tensors, packed_spec.activations)
        return REQUANTIZE(x, tensors, packed_spec.key, scales, dtype), scales

    return insert_trace(linear, requantize_weight, [x_codes, *inner_tensors])
