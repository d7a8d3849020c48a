"""Records how each weight is executed while `qfx.explain` runs, and from which line of user code."""

import contextlib
import linecache
import os
import re
import sys
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from types import FrameType
from typing import Any, Self

import torch
from torch.multiprocessing.reductions import StorageWeakRef

from ..torch_compat.subclass import get_storage_id as get_storage_id

_INTERNAL_FILE_PREFIXES = (
    os.path.dirname(torch.__file__) + os.sep,
    sys.modules["qfx"].__path__[0] + os.sep,
    "<eval_with_key>",  # code that FX generates
)
_FRAME_PATTERN = re.compile(r'File "(.*)", line (\d+), in ')


@dataclass(frozen=True)
class SourceLine:
    file: str
    line: int
    code: str

    @classmethod
    def from_location(cls, file: str, line: int) -> Self:
        return cls(file, line, linecache.getline(file, line).strip())

    def __str__(self) -> str:
        return f"{self.file}:{self.line}: {self.code}".rstrip(": ")


def _get_running_line() -> SourceLine | None:
    """Returns the innermost line on the call stack that belongs to neither torch nor qfx."""
    frame: FrameType | None = sys._getframe(1)
    while frame is not None:
        is_generated = frame.f_globals.get("__name__", "").startswith("torch.")
        if not is_generated and not frame.f_code.co_filename.startswith(_INTERNAL_FILE_PREFIXES):
            return SourceLine.from_location(frame.f_code.co_filename, frame.f_lineno)
        frame = frame.f_back
    return None


def get_traced_line(stack_trace: str) -> SourceLine | None:
    """Returns the innermost line of user code in an FX node's `stack_trace`."""
    for file, line in reversed(_FRAME_PATTERN.findall(stack_trace)):
        if not file.startswith(_INTERNAL_FILE_PREFIXES):
            return SourceLine.from_location(file, int(line))
    return None


@dataclass(eq=False)
class ExecutionLog:
    """Identifies a weight by the storage id of its codes, because an op in a graph receives only inner tensors."""

    fused: dict[int, SourceLine | None] = field(default_factory=dict)  # the first eager kernel call of each weight
    row_counts: dict[int, set[int]] = field(default_factory=dict)  # M of each eager matmul
    dequantized: dict[int, dict[str, SourceLine | None]] = field(default_factory=dict)  # by consuming op, where known
    copies: list[tuple[int, StorageWeakRef]] = field(default_factory=list)  # (original, codes of the copy)
    # By graph and parameter id: the tensor that the graph received, which is the parameter or its packed copy.
    graph_inputs: dict[Any, dict[int, Any]] = field(default_factory=dict)
    input_indices: dict[tuple[Any, int], int] = field(default_factory=dict)  # by graph and parameter id
    skip_reasons: dict[int, Any] = field(default_factory=dict)  # the backend's, by parameter id


active_logs: list[ExecutionLog] = []
# Each wrapper receives a function that makes a new graph's first call, and must return that function's result.
first_call_wrappers: list[Callable[[Callable[[], Any]], Any]] = []


@contextlib.contextmanager
def record_execution() -> Iterator[ExecutionLog]:
    active_logs.append(log := ExecutionLog())
    try:
        yield log
    finally:
        active_logs.remove(log)


def record_fused(codes: torch.Tensor, x: torch.Tensor | None = None) -> None:
    for log in active_logs:
        if (weight_id := get_storage_id(codes)) not in log.fused:
            log.fused[weight_id] = _get_running_line()
        if x is not None:
            log.row_counts.setdefault(weight_id, set()).add(x.shape[:-1].numel())


def record_dequantized(codes: torch.Tensor, *op_names: str) -> None:
    for log in active_logs:
        log.dequantized.setdefault(get_storage_id(codes), {}).update((name, _get_running_line()) for name in op_names)


def record_copy(original: torch.Tensor, copy: torch.Tensor) -> None:
    for log in active_logs:
        # The weak reference prevents the reuse of the copy's storage id.
        log.copies.append((get_storage_id(original), StorageWeakRef(copy.untyped_storage())))


def record_graph_call(graph: Any, inputs: Sequence[Any], substituted: Sequence[Any], reasons: dict[int, Any]) -> None:
    """Records that `graph` was called with `inputs`, and ran on `substituted`, in which packed copies replace some."""
    for log in active_logs:
        log.skip_reasons.update(reasons)
        graph_inputs = log.graph_inputs.setdefault(graph, {})
        for index, (original, actual) in enumerate(zip(inputs, substituted, strict=True)):
            if isinstance(original, torch.nn.Parameter):
                graph_inputs[id(original)], log.input_indices[graph, id(original)] = actual, index
