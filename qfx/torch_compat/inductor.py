"""Patches that observe or adjust Inductor for the duration of one compile or call."""

import contextlib
from collections.abc import Callable, Iterable, Iterator
from typing import Any
from unittest import mock

import torch
from torch._inductor import config
from torch._inductor.codegen.cpp import CppScheduling
from torch._inductor.codegen.triton import TritonScheduling
from torch._inductor.decomposition import select_decomp_table
from torch._inductor.graph import GraphLowering
from torch._inductor.output_code import CompiledFxGraph as CompiledFxGraph

increment_version = torch._C._increment_version  # what AOTAutograd's wrapper does to the inputs that a graph mutates


@contextlib.contextmanager
def disable_decompositions(ops: Iterable[Any], config_patches: dict[str, Any]) -> Iterator[None]:
    """Removes `ops` from Inductor's own table, since passing `compile_fx` another table disables its cache."""
    with config.patch(config_patches):
        decompositions = select_decomp_table()
    removed = {op: decompositions.pop(op) for op in ops if op in decompositions}
    try:
        yield
    finally:
        decompositions.update(removed)


@contextlib.contextmanager
def observe_output_code(observer: Callable[[str], None]) -> Iterator[None]:
    """Calls `observer` with the source of each module that Inductor generates or loads from a cache."""
    previous_observer = GraphLowering.save_output_code

    def save_output_code(code: str) -> None:
        observer(code)
        if previous_observer:
            previous_observer(code)

    with mock.patch.object(GraphLowering, "save_output_code", save_output_code):
        yield


@contextlib.contextmanager
def observe_kernels(observer: Callable[[str, Any], None]) -> Iterator[None]:
    """Calls `observer(kernel_name, scheduler_nodes)` for each C++ or Triton kernel that Inductor generates."""

    def create_patch(scheduling_class: Any) -> Any:
        original = scheduling_class.define_kernel

        def define_kernel(scheduling: Any, source: str, scheduler_nodes: Any, *args: Any, **kwargs: Any) -> str:
            kernel_name = original(scheduling, source, scheduler_nodes, *args, **kwargs)
            observer(kernel_name, scheduler_nodes)
            return kernel_name

        return mock.patch.object(scheduling_class, "define_kernel", define_kernel)

    with create_patch(CppScheduling), create_patch(TritonScheduling):
        yield


@contextlib.contextmanager
def collect_compiled_graphs() -> Iterator[list[CompiledFxGraph]]:
    """Collects the graphs that Inductor compiles or loads from a cache."""
    graphs, original = [], CompiledFxGraph.post_compile

    def post_compile(graph: CompiledFxGraph, *args: Any, **kwargs: Any) -> None:
        graphs.append(graph)
        original(graph, *args, **kwargs)

    with mock.patch.object(CompiledFxGraph, "post_compile", post_compile):
        yield graphs


@contextlib.contextmanager
def collect_wrapper_calls(graph: CompiledFxGraph) -> Iterator[list[tuple[list[Any], Any]]]:
    """Collects the inputs and outputs of each call of `graph`'s generated wrapper."""
    calls: list[tuple[list[Any], Any]] = []
    wrapper: Any = graph.current_callable

    def call_wrapper(inputs: list[Any]) -> Any:
        calls.append((list(inputs), wrapper(inputs)))  # the wrapper empties `inputs`
        return calls[-1][1]

    with mock.patch.object(graph, "current_callable", call_wrapper):
        yield calls
