import functools
import types

import pytest
import torch
from transformers.generation.utils import DeferredStopCheck

from qfx import errors
from qfx.compiler.backend.entry_point import CompiledGraph
from qfx.compiler.capture import executors
from tests.decode.recording import CpuEvent, RecordingExecutor, is_recording, run_compiled_graph
from tests.helpers import TRITON_DEVICE


@pytest.fixture(autouse=True)
def counts(request, monkeypatch):
    """Counts captures and replays: of CUDA graphs if there is a GPU, and otherwise of the recording executor.

    A test module with `USES_CPU_GRAPH` gets the CPU's own executor.
    """
    executor_class = executors.CudaGraphExecutor
    if hasattr(request.module, "USES_CPU_GRAPH"):
        executor_class = executors.CpuGraphExecutor
    elif TRITON_DEVICE == "cpu":
        executor_class = RecordingExecutor
        monkeypatch.setitem(executors.EXECUTOR_FACTORIES, "cpu", RecordingExecutor)
        monkeypatch.setattr(CompiledGraph, "run", run_compiled_graph)
        monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", is_recording)
    counts, capture = types.SimpleNamespace(captures=0, replays=0), executor_class.capture

    def capture_and_count(executor, *arguments):
        counts.captures += 1
        replay, outputs = capture(executor, *arguments)

        @functools.wraps(replay)
        def replay_and_count(token_count):
            counts.replays += 1
            replay(token_count)

        return replay_and_count, outputs

    monkeypatch.setattr(executor_class, "capture", capture_and_count)
    monkeypatch.setattr(errors, "_emitted_warnings", set())
    return counts


@pytest.fixture
def eager_blocks():
    """Skips Inductor, which takes seconds for each block class."""
    with torch.compiler.set_stance("force_eager"):
        yield


@pytest.fixture(autouse=True)
def deferred_stop_check(request, monkeypatch):
    """Makes transformers defer its stop check on a CPU exactly when it would on a GPU."""
    if TRITON_DEVICE == "cpu" and not hasattr(request.module, "USES_CPU_GRAPH"):
        is_supported = DeferredStopCheck.is_supported
        on_gpu = staticmethod(lambda device, *args, **kwargs: is_supported(torch.device("cuda"), *args, **kwargs))
        monkeypatch.setattr(DeferredStopCheck, "is_supported", on_gpu)
        monkeypatch.setattr(torch, "Event", CpuEvent)
