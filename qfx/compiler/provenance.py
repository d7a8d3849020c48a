"""Describes a graph's nodes for `explain`, and records which of them Inductor fuses into each kernel."""

import contextlib
import operator
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import fx
from torch._inductor.scheduler import BaseSchedulerNode
from torch._inductor.virtualized import V
from torch.utils._dtype_abbrs import dtype_abbrs

from ..lowering.regimes import collect_regimes
from ..ops.views import RESHAPES
from ..passes import get_dequantized_inputs
from ..torch_compat.inductor import observe_kernels
from .records import DynamoTrace, GraphRecord, KernelRecord, NodeRecord

# The ATen ops that each `qfx::` op includes besides its matmuls.
_BUILT_IN_OPS = {
    "qfx.gated_linear": ["silu", "mul"],
    "qfx.w8a8_gated_linear": ["silu", "mul"],
    "qfx.biased_linear": ["add"],
}


def describe_nodes(graph: fx.Graph, trace: DynamoTrace) -> list[NodeRecord]:
    """Returns the forward nodes. Returns none for a `torch.cond` branch, whose inputs are not Dynamo's."""
    if not _get_input_indices(graph.nodes):
        return []
    dynamo_indices = {name: index for index, name in enumerate(trace.node_names)}
    return [
        NodeRecord(
            name=node.name,
            op=_get_op_name(node),
            type=_format_type(node.meta.get("val")),
            inputs=[input_node.name for input_node in node.all_input_nodes],
            reads=_get_input_indices([node, *node.all_input_nodes, *get_dequantized_inputs(node)]),
            dequantized=_get_input_indices(get_dequantized_inputs(node)),
            origin=dynamo_indices.get(_get_dynamo_node_name(node)),
        )
        for node in graph.nodes
        if "backward" not in node.meta.get("partitioner_tag", "") and not node.name.startswith("tangents_")
    ]


@contextlib.contextmanager
def record_kernels(record: GraphRecord) -> Iterator[None]:
    """Appends each forward kernel that Inductor generates to `record.kernels`."""

    def record_kernel(name: str, schedule: Iterable[Any]) -> None:
        if not V.graph.is_backward:
            record.kernels.append(_describe_kernel(name, schedule, record, regimes))

    with collect_regimes() as regimes, observe_kernels(record_kernel):
        yield


def _describe_kernel(name: str, schedule: Iterable[Any], record: GraphRecord, regimes: dict[str, str]) -> KernelRecord:
    fused_nodes = [item for item in schedule if isinstance(item, BaseSchedulerNode)]
    scheduler_nodes: Any = [node for fused_node in fused_nodes for node in fused_node.get_nodes()]
    origins = {origin for scheduler_node in scheduler_nodes for origin in scheduler_node.node.origins}
    nodes = [node for node in V.graph.graph.nodes if node in origins]
    template = next((scheduler_node for scheduler_node in scheduler_nodes if scheduler_node.is_template()), None)
    if template is None or not nodes:
        names = [node.name for node in nodes if not _get_op_name(node).endswith("linear")]
        return KernelRecord(name=name, regime="", fused_ops=[], nodes=names, reads=_get_read_inputs(scheduler_nodes))
    # A buffer's origins also include the ops that produced its inputs, which ran in other kernels.
    matmul = next((node for node in reversed(nodes) if node in template.node.origins), nodes[0])
    epilogue = _get_descendants(matmul, nodes)
    epilogue_ops = [_get_op_name(node).partition(".")[2] for node in epilogue if _is_compute_op(node)]
    return KernelRecord(
        name=name,
        regime=regimes.get(template.node.get_name(), ""),
        fused_ops=_get_built_in_ops(matmul) + epilogue_ops,
        nodes=[*(node.name for node in (matmul, *epilogue)), *_get_replaced_node_names(matmul, record)],
        reads=_get_read_inputs([template]),
    )


def _get_built_in_ops(matmul: fx.Node) -> list[str]:
    if _get_op_name(matmul) == "qfx.normalized_linear":
        is_gated = matmul.args[4]
        return ["rms_norm", *(_BUILT_IN_OPS["qfx.gated_linear"] if is_gated else ())]
    return _BUILT_IN_OPS.get(_get_op_name(matmul), [])


def _get_read_inputs(scheduler_nodes: Iterable[Any]) -> list[int]:
    buffer_names = {dependency.name for node in scheduler_nodes for dependency in node.read_writes.reads}
    return _get_input_indices(node for node in V.graph.graph.nodes if node.name in buffer_names)


def _get_replaced_node_names(replacement: fx.Node, record: GraphRecord) -> list[str]:
    """Returns the recorded nodes that a later pass replaced with `replacement`, as happens to attention."""
    lowered_names, dynamo_name = {node.name for node in replacement.graph.nodes}, _get_dynamo_node_name(replacement)
    origins = {node["name"]: node["origin"] for node in record.nodes_after if node["name"] not in lowered_names}
    dynamo_names = record.trace.node_names
    return [name for name, origin in origins.items() if origin is not None and dynamo_names[origin] == dynamo_name]


def _get_descendants(root: fx.Node, candidates: list[fx.Node]) -> list[fx.Node]:
    reachable = {root}
    for node in root.graph.nodes:
        if reachable.intersection(node.all_input_nodes):
            reachable.add(node)
    return [node for node in candidates if node in reachable and node is not root]


def _is_compute_op(node: fx.Node) -> bool:
    is_view = node.target is operator.getitem or node.target in RESHAPES or getattr(node.target, "is_view", False)
    return not is_view and isinstance(node.meta.get("val"), torch.Tensor)


def _get_input_indices(nodes: Iterable[fx.Node]) -> list[int]:
    """Returns the index among Dynamo's inputs of each placeholder in `nodes`. An inner tensor gives its weight's."""
    indices = set()
    for node in nodes:
        descriptor: Any = node.meta.get("desc") if node.op == "placeholder" else None
        while hasattr(descriptor, "base"):
            descriptor = descriptor.base
        if (index := getattr(descriptor, "idx", None)) is not None:
            indices.add(index)
    return sorted(indices)


def _get_dynamo_node_name(node: fx.Node) -> str:
    name, sources = "", node.meta.get("from_node")
    while sources:
        name, sources = sources[0].name, sources[0].from_node
    return name


def _get_op_name(node: fx.Node) -> str:
    if node.op != "call_function":
        return "input" if node.op == "placeholder" else node.op
    return str(getattr(node.target, "overloadpacket", None) or getattr(node.target, "__name__", node.target))


def _format_type(value: Any) -> str:
    if isinstance(value, torch.Tensor):
        return f"{dtype_abbrs.get(value.dtype, value.dtype)}[{', '.join(map(str, value.shape))}]"
    return ""
