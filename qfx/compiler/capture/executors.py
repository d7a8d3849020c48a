"""Captures a function's device work once and replays it. `EXECUTOR_FACTORIES` has one entry per device type."""

import contextlib
import functools
import gc
import threading
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import torch

from ...torch_compat.cuda import release_graph_pool
from ...torch_compat.dynamo import compile_lock
from .cpu_graph import CpuGraph

# Held for each replay, and from the start of a warm-up run to the end of its capture. Other threads' decode loops
# therefore block here, with no CUDA call in progress, before a capture begins.
_launch_lock = threading.RLock()
_last_streams: dict[torch.device, Any] = {}
# After a failed `capture_end`, the pinned-memory allocator keeps a raw pointer to the graph.
_failed_graphs: list[Any] = []


class StepMemory(NamedTuple):
    weights: Sequence[torch.UntypedStorage] = ()  # the caller keeps them allocated during each replay
    kv_buffers: Sequence[torch.Tensor] = ()  # filled from the front, along dimension 2


class Executor(Protocol):
    """Hashable. Buffers that were used under one executor may be reused under an equal one."""

    @property
    def max_idle_bytes(self) -> int:
        """The limit on the buffers that one model keeps between `generate()` calls."""

    @property
    def break_even_step_count(self) -> int:
        """About how many replays save the time that one capture takes, or 0 if that is only a few."""

    @property
    def needs_direct_attention(self) -> bool:
        """Whether a replay is slower than an uncaptured step unless attention skips the cache's unused slots."""

    def activate(self) -> contextlib.AbstractContextManager[Any]:
        """Orders the enclosed tensor operations after this executor's earlier replays."""

    def release_cached_memory(self) -> None:
        """Returns the allocator's unused memory to the device."""

    def capture(self, function: Callable[[], Any], memory: StepMemory) -> tuple[Callable[[int], None], Any]:
        """Runs `function` once to warm it up, then records it. The tensors that it writes are left unspecified.

        Returns a function that repeats the recorded work, and the outputs that each repetition overwrites. That
        function takes the number of tokens in the cache, including the new one.
        """


@dataclass(frozen=True)
class CudaGraphExecutor:
    device: torch.device
    stream: torch.cuda.Stream
    break_even_step_count = 0
    needs_direct_attention = False

    @classmethod
    def create(cls, device: torch.device) -> "CudaGraphExecutor":
        return cls(device, torch.cuda.current_stream(device))

    @property
    def max_idle_bytes(self) -> int:
        return int(torch.cuda.get_device_properties(self.device).total_memory) // 16

    def activate(self) -> contextlib.AbstractContextManager[Any]:
        return torch.cuda.stream(self.stream)

    def release_cached_memory(self) -> None:
        with _launch_lock, torch.cuda.device(self.device):
            torch.cuda.empty_cache()

    def capture(self, function: Callable[[], Any], memory: StepMemory) -> tuple[Callable[[int], None], Any]:
        with _launch_lock, torch.cuda.device(self.device):
            self._wait_for_other_streams()
            capture_stream = _get_capture_stream(self.device)
            capture_stream.wait_stream(self.stream)
            try:
                # A graph's destructor would free cuBLAS's workspaces, and during the capture would invalidate it.
                with torch.cuda.stream(capture_stream), _disable_garbage_collection():
                    _allocate_cublas_workspaces(self.device)
                    function()
                    with compile_lock:  # a compile in another thread would synchronize the device
                        graph, outputs = self._capture_graph(function)
            finally:
                self.stream.wait_stream(capture_stream)
        return functools.partial(self._replay, graph), outputs

    def _capture_graph(self, function: Callable[[], Any]) -> tuple[torch.cuda.CUDAGraph, Any]:
        """Captures without `torch.cuda.graph`, which would synchronize the device and empty the allocator's cache."""
        graph, pool = torch.cuda.CUDAGraph(), torch.cuda.graph_pool_handle()
        with _use_private_generator_state(self.device):
            # The default mode, "global", makes other threads' allocations and synchronizations fail.
            graph.capture_begin(pool, capture_error_mode="thread_local")
        try:
            outputs = function()
        except BaseException:
            with contextlib.suppress(RuntimeError):
                self._end_capture(graph, pool)
            raise
        self._end_capture(graph, pool)
        return graph, outputs

    def _end_capture(self, graph: torch.cuda.CUDAGraph, pool: Any) -> None:
        try:
            graph.capture_end()
        except RuntimeError:
            _failed_graphs.append(graph)
            with contextlib.suppress(RuntimeError):  # if this raises, the graph releases the pool itself
                release_graph_pool(self.device, pool)
            raise

    def _replay(self, graph: torch.cuda.CUDAGraph, token_count: int) -> None:
        with _launch_lock:
            self._wait_for_other_streams()
            graph.replay()

    def _wait_for_other_streams(self) -> None:
        """Serializes replays across streams: all graphs are captured on one stream, and share its workspaces."""
        last_stream = _last_streams.get(self.device)
        if last_stream is not None and last_stream != self.stream:
            self.stream.wait_stream(last_stream)
        _last_streams[self.device] = self.stream


@dataclass(frozen=True)
class CpuGraphExecutor:
    device: torch.device
    max_idle_bytes = 512 << 20
    break_even_step_count = 24
    needs_direct_attention = True

    def activate(self) -> contextlib.AbstractContextManager[Any]:
        return contextlib.nullcontext()

    def release_cached_memory(self) -> None:
        pass

    def capture(self, function: Callable[[], Any], memory: StepMemory) -> tuple[Callable[[int], None], Any]:
        function()
        graph = CpuGraph(*memory)
        return graph.replay, graph.record(function)


EXECUTOR_FACTORIES: dict[str, Callable[[torch.device], Executor]] = {
    "cpu": CpuGraphExecutor,
    "cuda": CudaGraphExecutor.create,
}


@functools.cache
def _get_capture_stream(device: torch.device) -> torch.cuda.Stream:
    # torch assigns streams round-robin per priority, so this one is not among those of a plain `Stream()`.
    return torch.cuda.Stream(device, priority=-1)


@contextlib.contextmanager
def _disable_garbage_collection() -> Iterator[None]:
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


@functools.cache
def _get_workspace_pool(device: torch.device) -> torch.cuda.MemPool:
    with torch.cuda.device(device):
        return torch.cuda.MemPool()


def _allocate_cublas_workspaces(device: torch.device) -> None:
    """Allocates this thread's and stream's workspaces in a pool that is never released.

    A graph keeps their addresses, but torch frees them whenever Inductor captures or another graph is destroyed.
    """
    matrix = torch.zeros(16, 16, dtype=torch.float16, device=device)
    output = torch.empty_like(matrix)
    with torch.cuda.use_mem_pool(_get_workspace_pool(device), device):
        torch.mm(matrix, matrix, out=output)
        torch.addmm(matrix[0], matrix, matrix, out=output)  # a bias selects cuBLASLt


@contextlib.contextmanager
def _use_private_generator_state(device: torch.device) -> Iterator[None]:
    """Gives the default generator a temporary copy of its state.

    In torch 2.11, `capture_begin` flags that state until `capture_end` succeeds. While the flag is set, sampling raises
    in every other thread, and after a failed capture in this one too.
    """
    generator = torch.cuda.default_generators[device.index]
    shared_state = generator.graphsafe_get_state()
    generator.graphsafe_set_state(generator.clone_state())
    try:
        yield
    finally:
        generator.graphsafe_set_state(shared_state)
