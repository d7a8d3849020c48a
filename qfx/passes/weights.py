"""Follows a node back through views, casts and expert gathers to a `qfx::dequantize`."""

import operator
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import fx
from torch.fx.experimental.symbolic_shapes import is_concrete_int
from torch.utils.checkpoint import CheckpointPolicy

from ..kernels import PackedWeightSpec
from ..kernels.backends import KERNEL_DTYPES
from ..ops.dequantize import DEQUANTIZE
from ..ops.views import REINTERPRETATIONS, RESHAPES, WeightView, get_leading_indices, has_index_dtype
from ..torch_compat.dispatch import detect_fake_mode
from .rewriting import get_fake_value

aten = torch.ops.aten

_COPIES = (torch.ops.prims.convert_element_type.default, aten.clone.default)


@dataclass(frozen=True)
class WeightMatch:
    """Describes a node whose values all come from one dequantized weight."""

    inner_tensors: list[fx.Node]
    packed_spec: PackedWeightSpec
    view: WeightView
    expert_indices: fx.Node | None = None  # a tensor or a symbolic int, if experts were gathered


def find_weight(node: Any) -> WeightMatch | None:
    chain: list[fx.Node] = []
    while isinstance(node, fx.Node) and node.op == "call_function" and node.args:
        if node.target is DEQUANTIZE:
            return _apply_chain(node, chain[::-1])
        if not (_is_view(node.target) or node.target in _COPIES or get_leading_indices(node.target, node.args[1:])):
            return None
        chain.append(node)
        node = node.args[0]
    return None


def _is_view(op: Any) -> bool:
    return (op is operator.getitem or op in RESHAPES or getattr(op, "is_view", False)) and op not in REINTERPRETATIONS


def _apply_chain(dequantize: Any, chain: list[fx.Node]) -> WeightMatch | None:
    packed_spec, expert_indices = PackedWeightSpec.from_key(dequantize.args[1]), None
    view: WeightView | None = WeightView(packed_spec.spec, get_fake_value(dequantize))
    with detect_fake_mode([get_fake_value(dequantize)]) or torch.no_grad():
        for node in chain:
            if view is None:
                return None
            if (indices := _get_dynamic_indices(node)) is not None:
                expert_indices = indices
                if node.target is aten.select.int:
                    view = view.apply_gather(())
                else:
                    is_gather = has_index_dtype(get_fake_value(indices))
                    view = view.apply_gather(get_fake_value(node).shape[:-2]) if is_gather else None
            elif node.target in _COPIES:
                view = view.apply_copy() if get_fake_value(node).dtype in KERNEL_DTYPES else None
            elif view.is_copied or node.target is aten.reshape.default:
                args, kwargs = fx.map_arg((node.args[1:], node.kwargs), get_fake_value)
                view = view.apply_view(node.target, args, kwargs)
            else:
                view = replace(view, strided=get_fake_value(node))
    return WeightMatch(list(dequantize.args[0]), packed_spec, view, expert_indices) if view else None


def _get_dynamic_indices(node: Any) -> Any:
    """Returns the index of `stack[index]`, if it is a tensor or a symbolic int."""
    if node.target is aten.select.int and node.args[1] == 0 and not is_concrete_int(get_fake_value(node.args[2])):
        return node.args[2]
    return get_leading_indices(node.target, node.args[1:])


def recompute_in_backward(graph: fx.Graph) -> None:
    """Stops the partitioner from saving a dequantized weight for the backward pass."""
    for node in graph.nodes:
        if find_weight(node):
            node.meta["recompute"] = CheckpointPolicy.MUST_RECOMPUTE


def get_dequantized_inputs(node: fx.Node) -> list[fx.Node]:
    """Returns the codes of each weight whose float values `node` reads. A view or cast of a weight reads none."""
    weights = [] if find_weight(node) else map(find_weight, node.all_input_nodes)
    return [weight.inner_tensors[0] for weight in weights if weight]
