"""The `linear` part: single linears under CUDA graphs, with weights that rotate past the L2 cache."""

import copy
import gc
import math
from typing import NamedTuple

import torch
from torch import nn

import qfx

from .linear_contenders import LINEAR_CONTENDERS
from .processes import ContenderProcess, map_concurrently, measure_interleaved, suspend_processes
from .reference import compute_relative_error, require_error_below
from .timing import GraphTimer, measure_with_cold_cache

# (n, k) of Llama-3.1-8B's merged q, k and v; o; merged gate and up; and down.
LLAMA_SHAPES = [(6144, 4096), (4096, 4096), (28672, 4096), (4096, 14336)]
SQUARE_SHAPE = (8192, 8192)
ROW_COUNTS = [1, 8, 16, 32, 64, 128, 256, 1024, 4096]

_ROUND_COUNT = 5
_L2_CACHE_MULTIPLE = 3
_MIN_CALLS_PER_GRAPH = 16  # amortizes the graph's launch
_MAX_REPEATED_ROW_COUNT = 256  # above this, one pass over the copies is long enough
_MAX_QFX_ERROR = 0.01  # against the dequantized weight
_MAX_PEER_ERROR = 0.2  # against the float weight; 4-bit rounding alone gives about 0.1


class GemmProblem(NamedTuple):
    m: int
    n: int
    k: int


class LinearRunner:
    """Holds one contender's layers and graphs, in a worker process."""

    def __init__(self, name, row_counts, dtype, device):
        torch.set_grad_enabled(False)
        self._contender, self._row_counts = LINEAR_CONTENDERS[name], row_counts
        self._dtype, self._device = dtype, device
        self._layers, self._timers = {}, {}

    def prepare(self, problem):
        """Compiles, verifies and captures `problem`. Returns the size of the stored weight in bytes."""
        m, n, k = problem
        if (n, k) not in self._layers:
            self._layers[n, k] = self._build_layers(n, k)
        layers, byte_count, reference_weight, max_error = self._layers[n, k]
        x = torch.randn(m, k, device=self._device, dtype=self._dtype)
        require_error_below(compute_relative_error(layers[-1](x), x @ reference_weight.T), max_error)
        if x.is_cuda and m <= _MAX_REPEATED_ROW_COUNT:
            layers = layers * math.ceil(_MIN_CALLS_PER_GRAPH / len(layers))

        def call_layers():
            for layer in layers:
                layer(x)

        self._timers[problem] = GraphTimer(call_layers, self._device), len(layers)
        return byte_count

    def measure(self, problem):
        timer, call_count = self._timers[problem]
        return timer.measure_seconds() / call_count

    def measure_cold(self, problem):
        layers, *_ = self._layers[problem.n, problem.k]
        x = torch.randn(problem.m, problem.k, device=self._device, dtype=self._dtype)
        return measure_with_cold_cache(lambda: layers[0](x), self._device)

    def _build_layers(self, n, k):
        linear = nn.Linear(k, n, bias=False, device=self._device, dtype=self._dtype).requires_grad_(False)
        layer = self._contender.convert(copy.deepcopy(linear), self._row_counts)
        if isinstance(getattr(layer, "weight", None), qfx.QuantizedTensor):
            return *_replicate_layer(layer, self._device), layer.weight.dequantize(), _MAX_QFX_ERROR
        return *_replicate_layer(layer, self._device), linear.weight, _MAX_PEER_ERROR


def _replicate_layer(layer, device):
    """Returns enough copies of `layer` to overflow the L2 cache, and the size of one in bytes."""
    if device == "cpu":
        return [layer], layer.weight.nbytes
    gc.collect()  # a later collection could free other tensors between the two readings
    bytes_before = torch.cuda.memory_stats()["requested_bytes.all.current"]
    first_copy = copy.deepcopy(layer)
    byte_count = torch.cuda.memory_stats()["requested_bytes.all.current"] - bytes_before
    copy_count = _L2_CACHE_MULTIPLE * torch.cuda.get_device_properties().L2_cache_size // byte_count
    return [layer, first_copy, *(copy.deepcopy(layer) for _ in range(copy_count))], byte_count


def run_linear_part(pool, options, background_processes):
    """`background_processes` may compile meanwhile, and are suspended during the measurement."""
    problems_by_process = _start_processes(pool, options)

    def prepare_problems(process):
        return {
            problem: process.call("prepare", problem, timeout=options.linear_timeout, fields=_get_fields(problem))
            for problem in problems_by_process[process]
            if process.is_running()
        }

    byte_counts = map_concurrently(prepare_problems, problems_by_process)
    with suspend_processes(background_processes):
        for problem in _list_problems(options.shapes, options.rows):
            prepared_processes = [process for process in byte_counts if byte_counts[process].get(problem)]
            fields = _get_fields(problem)
            seconds = measure_interleaved(prepared_processes, problem, _ROUND_COUNT, fields)
            cold_round_count = int(problem[1:] == SQUARE_SHAPE)
            cold_seconds = measure_interleaved(prepared_processes, problem, cold_round_count, fields, "measure_cold")
            for process in prepared_processes:
                if process.name in seconds:
                    metrics = _compute_metrics(process.name, seconds, byte_counts[process][problem])
                    if cold_seconds.keys() >= {"cublas", process.name}:
                        metrics["do_bench_vs_cublas"] = cold_seconds["cublas"] / cold_seconds[process.name]
                    pool.log.write_record(**fields, name=process.name, **metrics)
    map_concurrently(ContenderProcess.kill, problems_by_process)


def _start_processes(pool, options):
    """Returns each process's problems. A contender that compiles kernels gets one process per shape."""
    problems_by_process = {}
    for name in options.linear_contenders:
        is_split = LINEAR_CONTENDERS[name].compiles_kernels
        for shapes in [[shape] for shape in options.shapes] if is_split else [options.shapes]:
            arguments = name, options.rows, getattr(torch, options.dtype), options.device
            environment = {"TORCHINDUCTOR_COMPILE_THREADS": "1"}
            process = pool.start_process(name, LinearRunner, *arguments, environment=environment)
            problems_by_process[process] = _list_problems(shapes, options.rows)
    return problems_by_process


def _list_problems(shapes, row_counts):
    return [GemmProblem(m, n, k) for n, k in shapes for m in row_counts]


def _get_fields(problem):
    return {"kind": "linear", **problem._asdict()}


def _compute_metrics(name, seconds, byte_count):
    metrics = {"us": seconds[name] * 1e6, "gb_per_s": byte_count / seconds[name] / 1e9}
    humming_prefix = "humming-int8" if "int8" in name or "fp8" in name else "humming-int4"
    for metric, prefix in (("vs_cublas", "cublas"), ("vs_humming", humming_prefix)):
        if baselines := [value for peer, value in seconds.items() if peer.startswith(prefix)]:
            metrics[metric] = min(baselines) / seconds[name]
    return metrics
