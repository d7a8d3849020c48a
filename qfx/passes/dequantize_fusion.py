"""Fuses `qfx::dequantize` into its consumer, which becomes `qfx::linear`, `qfx::grouped_linear` or `qfx::embedding`."""

import operator
from typing import Any

import torch
from torch import fx
from torch.fx.experimental.symbolic_shapes import guard_int, has_free_unbacked_symbols

from ..ops.dequantize import EMBEDDING, decompose_embedding, dispatch_index
from ..ops.linear import LINEAR, apply_input_transform, dispatch_linear, unflatten_weights
from ..ops.matmul import MATMUL_OPS, bind_linear, get_other_operands, match_matmul, run_matmul
from ..ops.views import LHS_INDEX, RESHAPES, RHS_INDEX, get_leading_indices, has_index_dtype, is_known_equal
from .rewriting import get_fake_value, get_only_user, is_call, replace_with_trace
from .weights import WeightMatch, find_weight

aten = torch.ops.aten


def fuse_matmul(node: fx.Node) -> None:
    """Fuses `mm`, `addmm`, `bmm` or `baddbmm`, if an operand consists of whole rows or experts of a weight."""
    for side in (RHS_INDEX, LHS_INDEX) if node.target in MATMUL_OPS else ():
        if not (weight := find_weight(node.args[side])):
            continue
        # The number of experts that one matrix concatenates is the router's top-k, which is constant, so specialize.
        for size in weight.view.strided.shape[-2:] if weight.view.gathered else ():
            if not has_free_unbacked_symbols(size):
                guard_int(size)
        if match := match_matmul(weight.view, side, weight.packed_spec, get_fake_value(node).dtype):
            _replace_matmul(node, weight, side, match)
            return


def _replace_matmul(node: Any, weight: WeightMatch, side: int, match: Any) -> None:
    operands, output = get_other_operands(node.args, side), node
    if side == RHS_INDEX and isinstance(match, range) and (unflattened := _find_unflattened_linear(node, operands)):
        operands[-1], output = unflattened

    def compute_matmul(*values: Any) -> torch.Tensor:
        inner_tensors = list(values[len(operands) :])
        indices = inner_tensors.pop() if weight.expert_indices else None
        if indices is not None:
            codes = inner_tensors[0]
            indices = indices.to(codes.device) if torch.is_tensor(indices) else codes.new_full((), indices).long()
        linear = bind_linear(inner_tensors, weight.packed_spec)
        return run_matmul(linear, match, indices, side, values[: len(operands)], **node.kwargs)

    index_inputs = [weight.expert_indices] if weight.expert_indices else []
    replace_with_trace(output, compute_matmul, [*operands, *weight.inner_tensors, *index_inputs])


def _find_unflattened_linear(matmul: fx.Node, operands: list[Any]) -> tuple[fx.Node, fx.Node] | None:
    """Returns the input and output outside the reshapes that make a linear 2-D.

    Inductor fuses an epilogue into a GPU template only if it has the same shape as the template's output.
    """
    (*bias, x), output = operands, get_only_user(matmul)
    if output is None or output.target not in RESHAPES or x.target not in RESHAPES:
        return None
    input_shape, output_shape = get_fake_value(x.args[0]).shape, get_fake_value(output).shape
    if len(input_shape) < 2 or any(get_fake_value(term).ndim > 1 for term in bias):
        return None
    is_match = is_known_equal(input_shape, (*output_shape[:-1], get_fake_value(x).shape[-1]))
    return (x.args[0], output) if is_match else None


def fuse_embedding(node: Any) -> None:
    if node.target is aten.embedding.default and (weight := _find_full_matrix(node.args[0])):
        node.target, node.kwargs = EMBEDDING, {}
        node.args = node.args[1], weight.inner_tensors, weight.packed_spec.key, get_fake_value(node).dtype


def fuse_index(node: Any) -> None:
    """Fuses `weight[indices]` and `index_select` on the first axis."""
    indices = get_leading_indices(node.target, node.args[1:])
    if indices is not None and has_index_dtype(get_fake_value(indices)) and (weight := _find_full_matrix(node.args[0])):

        def compute_index(indices: torch.Tensor, *inner_tensors: torch.Tensor) -> torch.Tensor:
            indices = indices.reshape((-1,) if node.target is aten.index_select.default else indices.shape)
            return dispatch_index(indices, inner_tensors, weight.packed_spec.key, get_fake_value(node).dtype)

        replace_with_trace(node, compute_index, [indices, *weight.inner_tensors])


def _find_full_matrix(node: Any) -> WeightMatch | None:
    weight = find_weight(node)
    return weight if weight and weight.view.is_full_matrix() else None


def inline_embedding(node: Any) -> None:
    if node.target is EMBEDDING:
        indices, inner_tensors, key, dtype = node.args
        inputs = [indices, *inner_tensors]
        replace_with_trace(node, lambda indices, *tensors: decompose_embedding(indices, tensors, key, dtype), inputs)


def inline_input_transform(node: Any) -> None:
    """Moves the input transform of one output of a `qfx::linear` out of the op, into ATen ops."""
    if node.target is not operator.getitem or not is_call(node.args[0], LINEAR):
        return
    x, *flat_weights = node.args[0].args
    inner_tensors, packed_spec, rows = list(unflatten_weights(*flat_weights))[node.args[1]]

    def compute_linear(x: torch.Tensor, *inner_tensors: torch.Tensor) -> torch.Tensor:
        return apply_input_transform(dispatch_linear, x, inner_tensors, packed_spec, rows)

    if packed_spec.spec.has_input_transform:
        replace_with_trace(node, compute_linear, [x, *inner_tensors])
