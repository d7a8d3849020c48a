"""Timers and CUDA graphs. On a CPU, under `--rehearse`, they use plain calls and the host clock."""

import time

import torch

_SAMPLE_SECONDS = 0.003


def measure_wall_time(function):
    """Returns the seconds until `function` has returned and the GPU is idle."""
    synchronize_device()
    start_time = time.perf_counter()
    function()
    synchronize_device()
    return time.perf_counter() - start_time


def measure_with_cold_cache(function, device):
    """Returns the median seconds by Triton's `do_bench`, which empties the L2 cache before each call."""
    if device == "cpu":
        return measure_wall_time(function)
    from triton.testing import do_bench

    return do_bench(function, warmup=2, rep=10, return_mode="median") / 1e3


def synchronize_device():
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()


class GraphTimer:
    """Times replays of a CUDA graph of `function`."""

    def __init__(self, function, device):
        self._function = function  # keeps the graph's input tensors alive
        self._graph = self._replay_count = None
        if device != "cpu":
            self._graph = torch.cuda.CUDAGraph()
            stream = torch.cuda.Stream()
            synchronize_device()
            with torch.cuda.stream(stream):
                function()  # compiles, and allocates per-stream workspaces, outside the capture
            with torch.cuda.graph(self._graph, stream=stream):
                function()

    def measure_seconds(self):
        if self._graph is None:
            return measure_wall_time(self._function)
        if self._replay_count is None:
            self._replay_count = max(1, round(_SAMPLE_SECONDS / self._measure_replays(1)))
        return self._measure_replays(self._replay_count)

    def _measure_replays(self, replay_count):
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        self._graph.replay()  # keeps the GPU busy while the timed replays are queued
        start.record()
        for _ in range(replay_count):
            self._graph.replay()
        end.record()
        end.synchronize()
        return start.elapsed_time(end) / 1e3 / replay_count
