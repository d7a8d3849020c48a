"""The data that `explain` and `compare` return. Field names are public, as attributes and as JSON keys."""

from __future__ import annotations

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from ..ops.execution_log import SourceLine

if TYPE_CHECKING:  # importing it would load Dynamo
    from ..compiler.records import GraphBreak

_BLOCK_INDEX = re.compile(r"(?<![^.])\d+(?![^.])")


@dataclass(frozen=True)
class Launch:
    """One kernel that read a weight."""

    kernel: str
    regime: str  # the tile configuration, or the M that the kernel was built for or called with
    fused_ops: tuple[str, ...]
    graph: int | None  # an index into `Report.graphs`; None for an eager call
    core: str = ""  # for a CPU matmul, its GEMM library: a key of `Report.cores`


@dataclass(frozen=True)
class Layer:
    """One weight, and how the run used it."""

    name: str
    format: str  # for a float weight, its dtype
    nbytes: int
    status: str  # "fused", "dequantized", "float", or "unused" if the run never read it
    reason: str
    advice: str  # empty if the weight is fused
    shape: tuple[int, ...]
    float_nbytes: int
    error: float | None  # relative L2 quantization error; None if the weight is float or the error is unknown
    kernels: str  # the kernel backend; empty for a float weight
    launches: tuple[Launch, ...]
    source: SourceLine | None  # the line that uses the weight; for a dequantized one, that of the unmatched op
    compiled: bool  # whether a compiled graph read it
    tied: tuple[str, ...]  # the other names of a tied weight

    @property
    def fused_ops(self) -> tuple[str, ...]:
        return tuple({op: None for launch in self.launches for op in launch.fused_ops})


@dataclass(frozen=True)
class Node:
    """One FX node."""

    name: str
    op: str
    type: str
    inputs: tuple[str, ...]
    weights: tuple[str, ...]  # with `*` for the index of a repeated block
    rewritten: bool  # whether the pass removed or created the node
    unmatched: bool  # whether it still reads a dequantized weight after the pass
    kernel: str  # a key of `Graph.kernels`; empty if Inductor generated no kernel for the node
    source: SourceLine | None


@dataclass(frozen=True, repr=False)
class Graph:
    """One compiled graph: its FX text and nodes before and after the pass, and the generated source."""

    before: str
    after: str
    code: str
    layers: tuple[str, ...]  # the names of the weights that it ran on
    nodes_before: tuple[Node, ...]
    nodes_after: tuple[Node, ...]
    kernels: dict[str, str]  # each kernel's source, by name
    recompile: str  # the guard failure that caused this compile; empty for a code object's first graph

    def __repr__(self) -> str:
        return f"<Graph serving {len(self.layers)} weights>"


@dataclass(frozen=True, repr=False)
class ReportData:
    model: str  # the checkpoint or class name
    layers: list[Layer]
    graphs: list[Graph]
    graph_breaks: list[GraphBreak]
    nbytes: int  # of all parameters, including biases and norms
    float_nbytes: int
    keeps_float: bool  # whether the backend holds float weights beside its packed copies
    cores: dict[str, str]  # the source of each C++ GEMM library that the kernels call, by name
    decode_steps: tuple[str, ...] = ()  # for the `generate()` calls: "replayed", or "not replayed, because ..."

    @property
    def recompiles(self) -> list[str]:
        return [graph.recompile for graph in self.graphs if graph.recompile]


@dataclass(frozen=True)
class LayerError:
    """One weight's effect on the output of the op that reads it."""

    name: str
    format: str
    error: float  # relative L2, on the inputs that the op gets in the float model


@dataclass(frozen=True, repr=False)
class ComparisonData:
    layers: list[LayerError]  # by descending error
    output_error: float | None  # of the model's first float output; None if it has none
    overrides: dict[str, Any]  # a suggested `overrides` argument for `quantize`
    report: ReportData


def merge_names(names: Sequence[str]) -> str:
    """Returns the first dotted name, with `*` for each index at which another name differs."""
    others = [name.split(".") for name in names[1:]]
    return ".".join(
        "*" if component.isdigit() and any(other[index : index + 1] != [component] for other in others) else component
        for index, component in enumerate(names[0].split("."))
    )


def group_layers(layers: Iterable[Layer]) -> list[tuple[str, list[Layer]]]:
    """Groups layers that differ only in block index and error. Returns each group with its merged name, in order."""
    groups: dict[tuple[object, ...], list[Layer]] = {}
    for layer in layers:
        key = (layer.shape, layer.format, layer.status, layer.reason, layer.compiled, layer.fused_ops, layer.source)
        groups.setdefault((_BLOCK_INDEX.sub("*", layer.name), *key), []).append(layer)
    return [(merge_names([layer.name for layer in group]), group) for group in groups.values()]
