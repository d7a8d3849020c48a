"""What `explain` needs to know about one compile.

One graph serves many weights, so a record identifies a weight by its index among Dynamo's inputs.
"""

import contextlib
import hashlib
import json
import traceback
from dataclasses import dataclass, field
from typing import Self, TypedDict

from torch import fx

from ..errors import get_first_line
from ..ops.execution_log import SourceLine, get_traced_line
from ..torch_compat.code_cache import get_cache_directory, write_cache_file
from ..torch_compat.dynamo import get_preceding_graph_break, get_recompile_reason

_MISSING_GRAPH_TEXT = "# This graph came from a cache that holds its code but not its FX text."
_CACHED_FIELDS = ("before", "after", "nodes_before", "nodes_after", "kernels")


@dataclass(frozen=True)
class GraphBreak:
    reason: str
    source: SourceLine | None


@dataclass(frozen=True)
class DynamoTrace:
    """The facts that come from Dynamo. Unlike Inductor's, they are available on a cache hit."""

    node_names: tuple[str, ...] = ()
    stack_traces: tuple[str, ...] = ()  # one for each node
    op_sequence: str = ""  # equal for graphs that differ only in node names and source lines
    graph_breaks: tuple[GraphBreak, ...] = ()  # those directly before and after the graph
    recompile_reason: str = ""

    @classmethod
    def from_graph(cls, module: fx.GraphModule) -> Self:
        nodes = list(module.graph.nodes)
        # A break before a function's first op ends no graph, so only the graph that follows can report it.
        reasons = (get_preceding_graph_break(), getattr(module, "compile_subgraph_reason", None))
        graph_breaks = [
            GraphBreak(get_first_line(item.reason), get_traced_line("".join(traceback.format_list(item.user_stack))))
            for item in reasons
            if item and item.graph_break
        ]
        return cls(
            node_names=tuple(node.name for node in nodes),
            stack_traces=tuple(node.stack_trace or "" for node in nodes),
            op_sequence=" ".join(getattr(node.target, "__name__", node.op) for node in nodes),
            graph_breaks=tuple(graph_breaks),
            recompile_reason=get_recompile_reason(),
        )

    def get_source_line(self, node_index: int | None) -> SourceLine | None:
        return None if node_index is None else get_traced_line(self.stack_traces[node_index])


class NodeRecord(TypedDict):
    name: str
    op: str  # "input" for a placeholder
    type: str
    inputs: list[str]  # node names
    reads: list[int]  # the Dynamo inputs that it reads, directly or dequantized
    dequantized: list[int]  # those that it reads dequantized
    origin: int | None  # the index of the Dynamo node that it was traced from


class KernelRecord(TypedDict):
    name: str
    regime: str  # empty unless the kernel is one of qfx's templates
    fused_ops: list[str]
    nodes: list[str]
    reads: list[int]


@dataclass(eq=False)
class GraphRecord:
    before: str = ""  # the FX graph's text before qfx's passes
    after: str = ""  # and after them
    code: str = ""  # the module that Inductor generated
    nodes_before: list[NodeRecord] = field(default_factory=list)
    nodes_after: list[NodeRecord] = field(default_factory=list)
    kernels: list[KernelRecord] = field(default_factory=list)
    trace: DynamoTrace = field(default_factory=DynamoTrace)

    def sync_with_cache(self, source_hash: str) -> None:
        """Loads the fields that a hit in Inductor's cache left empty, and saves the record if qfx's passes ran."""
        # The code's first line holds a counter that differs between processes.
        key = source_hash + self.trace.op_sequence + self.code.partition("\n")[2]
        path = get_cache_directory() / f"{hashlib.sha256(key.encode()).hexdigest()}.json"
        has_run_passes = bool(self.before)
        with contextlib.suppress(OSError, ValueError):
            for name, cached_value in json.loads(path.read_bytes()).items():
                setattr(self, name, getattr(self, name) or cached_value)
        if has_run_passes:
            write_cache_file(path, json.dumps({name: getattr(self, name) for name in _CACHED_FIELDS}))
        elif not self.before:
            self.before = self.after = _MISSING_GRAPH_TEXT
