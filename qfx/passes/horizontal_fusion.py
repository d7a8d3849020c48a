"""Merges linears that share an input into one op, which is lowered to one kernel."""

import collections
from typing import Any

import torch
from torch import fx

from ..kernels import PackedWeightSpec
from ..kernels.packed_spec import should_generate_template
from ..ops.linear import BIASED_LINEAR, GATED_LINEAR, LINEAR, unflatten_weights
from ..ops.views import RESHAPES, is_known_equal
from .rewriting import PARTITIONER_KEYS, get_fake_value, get_only_user, insert_call, trace_function

aten = torch.ops.aten

# A kernel selects its weight with a chain of comparisons, which an unrolled loop over experts would make long.
_MAX_MERGED_WEIGHTS = 4


def merge_linears(graph: fx.Graph) -> None:
    """Replaces each SwiGLU by `qfx::gated_linear`, then merges the remaining linears."""
    for siblings in _group_linears(graph):
        for gate in list(siblings):
            if gate in siblings and (swiglu := _match_swiglu(gate, siblings)):
                up, output = swiglu
                gated = insert_call(output, GATED_LINEAR, _concatenate_arguments([gate, up]), get_fake_value(output))
                output.replace_all_uses_with(gated)
                siblings.remove(gate)
                siblings.remove(up)
        is_cpp = bool(siblings) and PackedWeightSpec.from_key(siblings[0].args[2][0]).kernel_backend == "cpp"
        if is_cpp:
            # A merged C++ kernel can add biases but takes no other epilogue, and an epilogue saves more than a merge.
            siblings = [linear for linear in siblings if not _has_epilogue(linear)]
        for start in range(0, len(siblings) - 1, _MAX_MERGED_WEIGHTS):
            _merge_group(siblings[start : start + _MAX_MERGED_WEIGHTS], fuse_biases=is_cpp)
    graph.eliminate_dead_code()


def _group_linears(graph: fx.Graph) -> list[list[Any]]:
    """Returns the groups of single-weight linears that one kernel could compute, in graph order."""
    groups = collections.defaultdict(list)
    for node in graph.nodes:
        if node.target is LINEAR and len(node.args[2]) == 1:
            ((inner_tensors, packed_spec, rows),) = unflatten_weights(*node.args[1:])
            if (
                packed_spec.kernel_backend != "reference"
                and not packed_spec.spec.has_input_transform
                and should_generate_template(rows, packed_spec)
                # Only placeholders are certain to be defined before the group's first linear.
                and all(tensor.op == "placeholder" for tensor in inner_tensors)
            ):
                groups[node.args[0], packed_spec.fusion_key, *map(node.meta.get, PARTITIONER_KEYS)].append(node)
    return list(groups.values())


def _merge_group(linears: list[fx.Node], fuse_biases: bool) -> None:
    target, args = LINEAR, _concatenate_arguments(linears)
    bias_matches = [_match_bias(linear) for linear in linears] if fuse_biases else []
    if any(biases := [bias for _, bias in bias_matches]):
        target, args = BIASED_LINEAR, (*args, biases)
    merged = insert_call(linears[0], target, args, [get_fake_value(linear)[0] for linear in linears])
    for index, linear in enumerate(linears):
        for getitem in list(linear.users):
            getitem.args = merged, index
    for add, bias in bias_matches:
        if bias:
            add.replace_all_uses_with(add.args[0])


def _concatenate_arguments(linears: list[Any]) -> tuple[Any, ...]:
    flat_weights = ([item for linear in linears for item in linear.args[index]] for index in (1, 2, 3))
    return linears[0].args[0], *flat_weights


def _match_bias(linear: fx.Node) -> tuple[Any, fx.Node | None]:
    """Returns the node that adds the linear's bias and that bias, or the linear's output and None."""
    output = next(iter(linear.users))
    add = get_only_user(output)
    if add and add.target is aten.add.Tensor and add.kwargs.get("alpha", 1) == 1:
        left, bias = add.args
        if left is output and isinstance(bias, fx.Node) and bias.op == "placeholder":
            vector, y = get_fake_value(bias), get_fake_value(output)
            if torch.is_tensor(vector) and vector.dtype == y.dtype and is_known_equal(vector.shape, y.shape[-1:]):
                return add, bias
    return output, None


def _has_epilogue(linear: fx.Node) -> bool:
    return len(linear.users) != 1 or _has_pointwise_user(_match_bias(linear)[0])


def _has_pointwise_user(node: fx.Node) -> bool:
    """Returns whether a pointwise op reads `node`, directly or through reshapes that keep the last axis."""
    return any(
        _has_pointwise_user(user) and is_known_equal(get_fake_value(user).shape[-1], get_fake_value(node).shape[-1])
        if user.target in RESHAPES and get_fake_value(user).ndim
        else torch.Tag.pointwise in getattr(user.target, "tags", ())
        for user in node.users
    )


def _match_swiglu(gate: Any, siblings: list[Any]) -> tuple[fx.Node, fx.Node] | None:
    """Returns the sibling `up` and the node `silu(gate) * up`, if no intermediate result has another user."""
    for up in siblings:
        gate_output, up_output = get_only_user(gate), get_only_user(up)
        mul = up_output and get_only_user(up_output)
        if up is gate or not (gate_output and mul) or mul.target is not aten.mul.Tensor:
            continue
        activation = mul.args[0] if mul.args[1] is up_output else mul.args[1]
        if gate.args[3] == up.args[3] and _is_silu(activation, gate_output, mul):
            return up, mul
    return None


def _is_silu(result: Any, x: fx.Node, consumer: fx.Node) -> bool:
    """Compares `result` with a trace of `silu(x)`, whose decomposition depends on the dtype and the torch version."""
    matched: set[fx.Node] = set()

    def is_match(node: Any, pattern: Any) -> bool:
        if not isinstance(pattern, fx.Node) or not isinstance(node, fx.Node):
            return node == pattern
        matched.add(node)
        if pattern.op == "placeholder":
            return node is x
        is_same_call = (node.target, node.kwargs, len(node.args)) == (pattern.target, pattern.kwargs, len(pattern.args))
        return is_same_call and all(map(is_match, node.args, pattern.args))

    pattern = trace_function(lambda x: aten.silu(x), [x]).output_node().all_input_nodes[0]
    return is_match(result, pattern) and {user for node in matched for user in node.users} <= {consumer, *matched}
