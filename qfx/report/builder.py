"""Builds a `Report` from an `ExecutionLog`: one `Layer` for each weight, and one `Graph` for each compiled graph."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

import torch
from torch import nn

from ..formats.spec import MIN_FUSED_GROUP_SIZE
from ..interop.accelerate import find_offloaded_weights
from ..kernels.cpp.gemm import GemmLibrary, generate_gemm_library
from ..ops.execution_log import ExecutionLog, SourceLine, get_storage_id
from ..quantization import QuantizationConfig, create_plans
from ..quantization.convert import load_weight_values
from ..quantization.plan import get_skip_reason, is_quantized
from ..quantization.reasons import Reason
from ..tensor import QuantizedTensor
from ..tensor.packed import get_quantization_error
from ..torch_compat.distributed import get_local_tensor
from .records import Graph, Launch, Layer, Node, merge_names
from .views import Report

if TYPE_CHECKING:  # importing it would load Dynamo
    from ..compiler.records import GraphRecord, NodeRecord

type GraphInput = tuple[GraphRecord, int]  # a graph, and the index of one of its inputs

_NEVER_QUANTIZED = "neither qfx.quantize nor a graph of the qfx backend has replaced it"
_FLOAT_ADVICE: dict[Reason | None, str] = {
    Reason.SKIPPED: "To quantize it, name it in overrides= and not in skip=.",
    Reason.UNKNOWN_USAGE: "Call qfx.quantize(model, example_inputs=...) with inputs that use it.",
    Reason.ROUTER: "To quantize it anyway, name it in overrides=.",
    Reason.ADAPTER: "Merge the adapter and call qfx.quantize(model) again, or name it in overrides=.",
    Reason.WRITTEN: "Call qfx.quantize(model) to quantize its new values.",
    Reason.SHARDED: "Call qfx.quantize(model) before sharding.",
    Reason.HELD_BY_OPTIMIZER: "Quantize with example_inputs= before the optimizer or DDP gets the parameters.",
}
_DEFAULT_FLOAT_ADVICE = "It runs exactly, at full size. To quantize it, hold it in an nn.Linear or an nn.Embedding."


@dataclass(frozen=True)
class ObservedWeight:
    """A weight, with the keys under which an `ExecutionLog` records it."""

    names: tuple[str, ...]
    parameter: torch.Tensor
    values: torch.Tensor  # what ran: the parameter, its shard, its offloaded values or the backend's packed copy
    message: str  # why it is float, or why it was not quantized as requested
    storage_ids: frozenset[int]  # of its codes and of their copies
    graph_inputs: tuple[GraphInput, ...]


class WeightCollector:
    """Finds the weights that a logged run used, and the graph inputs that each was passed as."""

    def __init__(self, log: ExecutionLog) -> None:
        self._log = log
        self._values: dict[int, torch.Tensor] = {}  # what graphs ran on, by parameter id
        self._inputs_by_parameter: dict[int, list[GraphInput]] = defaultdict(list)
        self._inputs_by_storage: dict[int, list[GraphInput]] = defaultdict(list)
        for record, inputs in log.graph_inputs.items():
            for parameter_id, values in inputs.items():
                graph_input = record, log.input_indices[record, parameter_id]
                self._values.setdefault(parameter_id, values)
                self._inputs_by_parameter[parameter_id].append(graph_input)
                if isinstance(values, QuantizedTensor):
                    self._inputs_by_storage[get_storage_id(values.codes)].append(graph_input)

    def collect_from_model(self, model: nn.Module) -> list[ObservedWeight]:
        offloaded_weights, weights = find_offloaded_weights(model), []
        for plan in create_plans(model, QuantizationConfig.create()):
            if nn.parameter.is_lazy(plan.weight):
                continue
            values = self._values.get(id(plan.weight))
            values = get_local_tensor(load_weight_values(plan, offloaded_weights) if values is None else values)
            logged, stored = self._log.skip_reasons.get(id(plan.weight)), get_skip_reason(plan.parameter_refs[0])
            if isinstance(values, QuantizedTensor):
                message = stored if logged is None else logged
            else:
                message = logged or stored or plan.message or _NEVER_QUANTIZED
            names = tuple(ref.name for ref in plan.parameter_refs)
            weights.append(self._create_weight(names, plan.weight, values, message))
        return weights

    def collect_from_graphs(self) -> list[ObservedWeight]:
        """Returns the quantized graph inputs. Without a model, only those have a name."""
        quantized = (values for values in self._values.values() if isinstance(values, QuantizedTensor))
        return [self._create_weight((values.label,), values, values, "") for values in quantized]

    def _create_weight(
        self, names: tuple[str, ...], parameter: torch.Tensor, values: torch.Tensor, message: str
    ) -> ObservedWeight:
        storage_ids = {get_storage_id(values.codes)} if isinstance(values, QuantizedTensor) else set()
        for original_id, copy in self._log.copies:  # with FSDP or offloading, graphs run on copies
            if original_id in storage_ids:
                storage_ids.add(copy.cdata)
        inputs = [graph_input for storage_id in storage_ids for graph_input in self._inputs_by_storage[storage_id]]
        unique_inputs = tuple(dict.fromkeys(self._inputs_by_parameter[id(parameter)] + inputs))
        return ObservedWeight(names, parameter, values, message, frozenset(storage_ids), unique_inputs)


def build_report(title: str, weights: Sequence[ObservedWeight], log: ExecutionLog, vector_nbytes: int = 0) -> Report:
    """Returns the report on `weights`. `vector_nbytes` is the size of the other parameters, such as biases."""
    layers = [_build_layer(weight, log) for weight in weights]
    libraries = (_find_gemm_library(weight) for weight, layer in zip(weights, layers, strict=True) if layer.launches)
    compiled_weights = (weight for weight in weights if weight.graph_inputs)
    return Report(
        model=title,
        layers=layers,
        graphs=[_build_graph(record, weights) for record in log.graph_inputs],
        graph_breaks=list(dict.fromkeys(entry for record in log.graph_inputs for entry in record.trace.graph_breaks)),
        nbytes=vector_nbytes + sum(layer.nbytes for layer in layers),
        float_nbytes=vector_nbytes + sum(layer.float_nbytes for layer in layers),
        keeps_float=any(is_quantized(weight.values) > is_quantized(weight.parameter) for weight in compiled_weights),
        cores={library.name: library.source for library in libraries if library},
    )


def _build_layer(weight: ObservedWeight, log: ExecutionLog) -> Layer:
    values, unmatched_ops = weight.values, _find_unmatched_ops(weight, log)
    if isinstance(values, QuantizedTensor):
        format, kernel_backend = values.format, values.packing.kernel_backend
        error = get_quantization_error(values.codes)
        status, reason, advice = _diagnose_weight(weight, values, log, sorted(unmatched_ops))
    else:
        format, kernel_backend, error = str(values.dtype).removeprefix("torch."), "", None
        status, reason, advice = "float", "", _get_float_advice(weight.message)
    return Layer(
        name=weight.names[0],
        format=format,
        nbytes=values.nbytes,
        status=status,
        reason="; ".join(filter(None, (reason, weight.message))),
        advice=advice,
        shape=tuple(values.shape),
        float_nbytes=values.numel() * values.element_size(),
        error=error,
        kernels=kernel_backend,
        launches=tuple(dict.fromkeys(_find_launches(weight, log))) if kernel_backend else (),
        source=next(filter(None, (*unmatched_ops.values(), *_find_source_lines(weight, log))), None),
        compiled=bool(weight.graph_inputs),
        tied=weight.names[1:],
    )


def _get_float_advice(message: str) -> str:
    if message == _NEVER_QUANTIZED:
        return "Call qfx.quantize(model), or compile the code that uses it."
    return _FLOAT_ADVICE.get(Reason.from_message(message), _DEFAULT_FLOAT_ADVICE)


def _diagnose_weight(
    weight: ObservedWeight, values: QuantizedTensor, log: ExecutionLog, unmatched_ops: list[str]
) -> tuple[str, str, str]:
    """Returns the status, reason and advice of a quantized weight."""
    packed_spec = values.packing
    if not weight.storage_ids & log.dequantized.keys():
        if weight.graph_inputs or weight.storage_ids & log.fused.keys():
            return "fused", "", ""
        return "unused", "this run did not read it", "Explain a call that reaches it."
    if packed_spec.kernel_backend == "reference":
        advice = 'Quantize with kernels="auto", on a CPU with a C++ compiler or on a GPU that Triton supports.'
        return "dequantized", "it runs on the reference kernels", advice
    if packed_spec.spec.group_size < MIN_FUSED_GROUP_SIZE:
        advice = f"Quantize the float weight again, in groups of {MIN_FUSED_GROUP_SIZE} or more."
        return "dequantized", f"there is no kernel for groups of {packed_spec.spec.group_size}", advice
    if not packed_spec.has_kernel(values.dtype):
        advice = "Cast the model to float32, bfloat16 or float16."
        return "dequantized", f"there is no kernel for {values.dtype}", advice
    if not unmatched_ops:
        advice = 'Compile with qfx.quantize_compile or backend="qfx".'
        return "dequantized", "no fused kernel matches its use in a graph that qfx did not compile", advice
    advice = "Multiply by the weight as it is and apply that op to the result, or leave the weight in float with skip=."
    return "dequantized", f"no fused kernel matches its use in {', '.join(unmatched_ops)}", advice


def _find_unmatched_ops(weight: ObservedWeight, log: ExecutionLog) -> dict[str, SourceLine | None]:
    """Returns the source line of each op that read the dequantized weight, by op name."""
    ops = {op: line for storage_id in weight.storage_ids for op, line in log.dequantized.get(storage_id, {}).items()}
    for record, input_index in weight.graph_inputs:
        for node in record.nodes_after:
            if input_index in node["dequantized"]:
                op = "the graph's output" if node["op"] == "output" else node["op"]
                ops.setdefault(op, record.trace.get_source_line(node["origin"]))
    return ops


def _find_source_lines(weight: ObservedWeight, log: ExecutionLog) -> Iterator[SourceLine | None]:
    for record, input_index in weight.graph_inputs:
        readers = (node for node in record.nodes_before if input_index in node["reads"] and node["op"] != "input")
        yield from (record.trace.get_source_line(node["origin"]) for node in readers)
    yield from map(log.fused.get, weight.storage_ids)


def _find_launches(weight: ObservedWeight, log: ExecutionLog) -> Iterator[Launch]:
    library_name = library.name if (library := _find_gemm_library(weight)) else ""
    for record, input_index in weight.graph_inputs:
        graph_index = list(log.graph_inputs).index(record)
        readers = [kernel for kernel in record.kernels if input_index in kernel["reads"]]
        matmuls = [kernel for kernel in readers if kernel["regime"]]
        for kernel in matmuls:
            yield Launch(kernel["name"], kernel["regime"], tuple(kernel["fused_ops"]), graph_index, library_name)
        if not matmuls:
            yield from (Launch(kernel["name"], "lookup", (), graph_index) for kernel in readers)
    if row_counts := sorted({m for storage_id in weight.storage_ids for m in log.row_counts.get(storage_id, ())}):
        regime = f"M = {row_counts[0]}" + (f" to {row_counts[-1]}" if row_counts[1:] else "")
        yield Launch(library_name or "qfx_linear", regime, (), None, library_name)
    elif weight.storage_ids & log.fused.keys():
        yield Launch("qfx_embedding", "lookup", (), None)


def _find_gemm_library(weight: ObservedWeight) -> GemmLibrary | None:
    values = weight.values
    if isinstance(values, QuantizedTensor) and values.packing.kernel_backend == "cpp":
        return generate_gemm_library(values.packing.kernel_spec) if values.packing.has_kernel(values.dtype) else None
    return None


def _build_graph(record: GraphRecord, weights: Sequence[ObservedWeight]) -> Graph:
    input_names: dict[int, list[str]] = {}  # the blocks that share a graph each pass their own weight
    for weight in weights:
        for graph, input_index in weight.graph_inputs:
            if graph is record:
                input_names.setdefault(input_index, []).append(weight.names[0])
    weight_names = {input_index: merge_names(names) for input_index, names in input_names.items()}
    keys_before = {(node["name"], node["op"]) for node in record.nodes_before}
    unchanged_keys = keys_before & {(node["name"], node["op"]) for node in record.nodes_after}

    def build_node(node: NodeRecord) -> Node:
        is_rewritten = (node["name"], node["op"]) not in unchanged_keys
        return Node(
            name=node["name"],
            op=node["op"],
            type=node["type"],
            inputs=tuple(node["inputs"]),
            weights=tuple(weight_names[index] for index in node["reads"] if index in weight_names),
            rewritten=is_rewritten,
            unmatched=bool(node["dequantized"]) and not is_rewritten,
            kernel=_find_kernel_name(node, record, weight_names.keys() & node["reads"] if is_rewritten else set()),
            source=record.trace.get_source_line(node["origin"]),
        )

    return Graph(
        before=record.before,
        after=record.after,
        code=record.code,
        layers=tuple(weight.names[0] for weight in weights if any(graph is record for graph, _ in weight.graph_inputs)),
        nodes_before=tuple(map(build_node, record.nodes_before)),
        nodes_after=tuple(map(build_node, record.nodes_after)),
        kernels={kernel["name"]: _extract_kernel_source(kernel["name"], record.code) for kernel in record.kernels},
        recompile=record.trace.recompile_reason,
    )


def _find_kernel_name(node: NodeRecord, record: GraphRecord, weight_indices: set[int]) -> str:
    """Returns the kernel that computes `node`, or else one that reads its weights. Matmul kernels are preferred."""
    kernels = [kernel for kernel in record.kernels if node["name"] in kernel["nodes"]]
    kernels = kernels or [kernel for kernel in record.kernels if weight_indices.intersection(kernel["reads"])]
    return min(kernels, key=lambda kernel: not kernel["regime"])["name"] if kernels else ""


def _extract_kernel_source(name: str, code: str) -> str:
    match = re.search(rf"^{re.escape(name)} = async_compile\..*?'''\n(.*?)'''", code, re.DOTALL | re.MULTILINE)
    return match[1].strip() if match else code
