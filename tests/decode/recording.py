"""A CPU executor that replays as a CUDA graph does: the same operations on the same tensors, with no model code."""

import contextlib
import functools
import threading
from dataclasses import dataclass

import torch
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_leaves

from qfx.compiler.backend.entry_point import CompiledGraph

HOST_READS = {"_local_scalar_dense", "item", "is_nonzero", "nonzero", "masked_select", "equal", "_unique2"}

_thread_state = threading.local()
_run_compiled_graph = CompiledGraph.run


class Recorder(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls = []

    @classmethod
    def ignore_compile_internals(cls):
        return True

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if op.overloadpacket.__name__ in HOST_READS:
            raise RuntimeError(f"{op} reads a tensor on the host during capture")
        return self.record(op, args, kwargs or {})

    def record(self, function, args, kwargs):
        outputs = function(*args, **kwargs)
        self.calls.append((function, args, kwargs, tree_leaves(outputs)))
        return outputs

    def replay(self, token_count):
        for function, args, kwargs, recorded_outputs in self.calls:
            for recorded, output in zip(recorded_outputs, tree_leaves(function(*args, **kwargs)), strict=True):
                if type(recorded) is torch.Tensor and recorded.data_ptr() != output.data_ptr():
                    recorded.copy_(output)


class CpuEvent:
    """Replaces `torch.Event`, which has no CPU implementation."""

    def __init__(self, **settings):
        pass

    def record(self):
        pass

    def synchronize(self):
        pass


def is_recording():
    return getattr(_thread_state, "recorder", None) is not None


def run_compiled_graph(graph, *inputs):
    """Replaces `CompiledGraph.run`. Inductor's kernels bypass the dispatcher, so a graph is recorded as one call."""
    recorder = getattr(_thread_state, "recorder", None)
    if recorder is None:
        return _run_compiled_graph(graph, *inputs)
    assert graph._has_run, "a block was compiled during capture"
    with _disable_current_modes():
        return recorder.record(functools.partial(_run_compiled_graph, graph), inputs, {})


@dataclass(frozen=True)
class RecordingExecutor:
    device: torch.device
    max_idle_bytes = 1 << 30
    break_even_step_count = 0
    needs_direct_attention = False

    def activate(self):
        return contextlib.nullcontext()

    def release_cached_memory(self):
        pass

    def capture(self, function, memory):
        function()
        _thread_state.recorder = recorder = Recorder()
        try:
            with recorder:
                outputs = function()
        finally:
            _thread_state.recorder = None
        return recorder.replay, outputs
