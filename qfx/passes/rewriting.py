"""Helpers for running rules, matching nodes, and replacing a node by the trace of a function."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import fx

from ..torch_compat.dispatch import detect_fake_mode, disable_autocast
from ..torch_compat.fx_tracing import fwd_only

# The partitioner reads these to assign a node to the forward or backward graph, and to decide on recomputing it.
PARTITIONER_KEYS = ("partitioner_tag", "recompute", "ac_graph_id")
_PROVENANCE_KEYS = ("seq_nr", "stack_trace", "nn_module_stack", "from_node")


def apply_rules(graph: fx.Graph, rules: Sequence[Callable[[fx.Node], None]]) -> None:
    """Applies each rule in turn to every call that has users, then removes dead code."""
    for rule in rules:
        for node in list(graph.nodes):
            if node.op == "call_function" and node.users:
                rule(node)
    graph.eliminate_dead_code()


def get_fake_value(node: Any) -> Any:
    """Returns a node's fake tensor or symbolic size. A constant is returned as it is."""
    return node.meta["val"] if isinstance(node, fx.Node) else node


def is_call(node: Any, target: Any) -> bool:
    return getattr(node, "target", None) is target


def get_only_user(node: fx.Node) -> fx.Node | None:
    return next(iter(node.users)) if len(node.users) == 1 else None


def get_operand_pairs(node: Any, *targets: Any) -> list[tuple[Any, Any]]:
    """Returns the two operands in both orders if `node` calls one of the commutative `targets`, and otherwise []."""
    if not isinstance(node, fx.Node) or node.target not in targets or node.kwargs or len(node.args) != 2:
        return []
    left, right = node.args
    return [(left, right), (right, left)]


def insert_call(anchor: fx.Node, target: Any, args: tuple[Any, ...], fake_value: Any, **kwargs: Any) -> fx.Node:
    """Inserts a call of `target` before `anchor`, with the partitioner tags and provenance of `anchor`."""
    with anchor.graph.inserting_before(anchor):
        node = anchor.graph.call_function(target, args, kwargs)
    copy_metadata(node, anchor)
    node.meta["val"] = fake_value
    return node


def copy_metadata(node: fx.Node, source: fx.Node) -> None:
    node.meta.update({key: source.meta[key] for key in (*PARTITIONER_KEYS, *_PROVENANCE_KEYS) if key in source.meta})


def trace_function(function: Callable[..., torch.Tensor], inputs: Sequence[fx.Node]) -> fx.Graph:
    fake_inputs = [get_fake_value(node) for node in inputs]
    with detect_fake_mode(fake_inputs) or torch.no_grad(), disable_autocast():
        return fwd_only(torch.func.functionalize(function), fake_inputs).graph


def insert_trace(anchor: fx.Node, function: Callable[..., Any], inputs: Sequence[fx.Node]) -> list[fx.Node]:
    """Inserts the trace of `function(*inputs)` before `anchor`, and returns its outputs."""
    traced = trace_function(function, inputs)
    node_map = dict(zip(traced.find_nodes(op="placeholder"), inputs, strict=True))
    with anchor.graph.inserting_before(anchor):
        outputs: Any = anchor.graph.graph_copy(traced, node_map)
    for original, copy in node_map.items():
        if original.op != "placeholder":
            copy_metadata(copy, anchor)
    return list(outputs) if isinstance(outputs, tuple | list) else [outputs]


def replace_with_trace(node: fx.Node, function: Callable[..., torch.Tensor], inputs: Sequence[fx.Node]) -> None:
    """Replaces all uses of `node` by the trace of `function(*inputs)`."""
    node.replace_all_uses_with(insert_trace(node, function, inputs)[0])
