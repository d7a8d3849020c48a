"""Measures throughput and memory after warm-up. Each contender has its own process, and their runs are interleaved."""

import contextlib
import functools
import sys
from typing import NamedTuple

import torch

from qfx.measure import time_interleaved

from ..common.worker import WorkerError
from .contenders import start_worker
from .report import get_short_name, print_table

DECODE_STEP_COUNT = 64
QFX_OPTIONS = {"calibration": None}  # calibration changes the weights' values, but not the kernels' speed


class Workload(NamedTuple):
    batch_size: int
    length: int
    iteration_count: int  # new tokens for a decoder, and forward calls for an encoder


class ContenderPool:
    """The workers for one model. A worker that fails is recorded in `report` and removed."""

    def __init__(self, model_id, is_decoder, round_count, report):
        self._model_id, self._is_decoder, self._round_count, self._report = model_id, is_decoder, round_count, report
        self._workers, self._import_rss_bytes = {}, {}

    def start_workers(self, names):
        for name in names:
            print(f"Loading {name} ...", file=sys.stderr)
            with self._handle_failure(name):
                self._workers[name] = worker = start_worker(
                    name, self._model_id, torch.get_num_threads(), is_decoder=self._is_decoder, qfx_options=QFX_OPTIONS
                )
                if sys.platform == "linux":
                    self._import_rss_bytes[name] = worker.call("get_peak_rss_bytes")
                worker.call("load_model")
                worker.call("quantize_model")

    def close(self):
        for worker in self._workers.values():
            worker.close()

    def measure_memory(self, prompt_length):
        """Prints peak RSS. Call it before other measurements, so that the peak covers only loading and one run."""
        workload = Workload(1, prompt_length, 1 + DECODE_STEP_COUNT)
        columns = {"Imports alone": self._import_rss_bytes}
        self._call_workers("generate_tokens", *workload)
        columns["Until the first result"] = self._call_workers("get_peak_rss_bytes")
        self._call_workers("reset_peak_rss")
        self._call_workers("generate_tokens", *workload)
        columns["In a later run"] = self._call_workers("get_peak_rss_bytes")
        megabytes = {
            heading: {name: byte_count / 1e6 for name, byte_count in column.items()}
            for heading, column in columns.items()
        }
        print_table(f"{get_short_name(self._model_id)}: peak resident memory of the process, MB", megabytes)

    def measure_decode(self, part, batch_size, prompt_length):
        """Times the decode steps as a full run minus a prefill-only run, so that `generate()` needs no timing hook."""
        total_seconds, prefill_seconds = self._time_workloads(
            Workload(batch_size, prompt_length, 1 + DECODE_STEP_COUNT), Workload(batch_size, prompt_length, 1)
        )
        step_rates = {}
        for name, seconds in total_seconds.items():
            if seconds > prefill_seconds[name]:
                step_rates[name] = DECODE_STEP_COUNT / (seconds - prefill_seconds[name])
            else:
                message = "timing noise exceeded the duration of the decode steps; increase --rounds"
                self._report.record_failure(self._model_id, name, message)
        byte_counts = self._call_workers("count_weight_bytes")
        gb_per_s = {name: byte_counts[name] * rate / 1e9 for name, rate in step_rates.items() if byte_counts.get(name)}
        rates = {name: batch_size * rate for name, rate in step_rates.items()}
        title = f"decode, batch {batch_size}, after {prompt_length} tokens"
        self._report.record_throughput(self._model_id, part, title, rates, {"GB/s of weights": gb_per_s})

    def measure_prefill(self, prompt_length):
        (seconds_by_name,) = self._time_workloads(Workload(1, prompt_length, 1))
        rates = {name: prompt_length / seconds for name, seconds in seconds_by_name.items()}
        self._report.record_throughput(self._model_id, "prefill", f"prefill of {prompt_length} tokens", rates, {})

    def measure_encoder(self, part, workload):
        (seconds_by_name,) = self._time_workloads(workload)
        batch_size, length, call_count = workload
        rates = {name: call_count * batch_size * length / seconds for name, seconds in seconds_by_name.items()}
        latencies = {name: seconds / call_count * 1e3 for name, seconds in seconds_by_name.items()}
        title = f"batch {batch_size}, length {length}"
        self._report.record_throughput(self._model_id, part, title, rates, {"ms a call": latencies})

    def _time_workloads(self, *workloads):
        """Returns the median seconds by contender name, for each workload. The first workload must be the largest."""
        print(f"Warming up for {workloads[0].batch_size} x {workloads[0].length} tokens ...", file=sys.stderr)
        self._call_workers("prepare_workload", *workloads[0])
        method = "generate_tokens" if self._is_decoder else "encode_tokens"

        def run_workload(name, workload):
            if name in self._workers:
                with self._handle_failure(name):
                    self._workers[name].call(method, *workload)

        functions = {
            (name, workload): functools.partial(run_workload, name, workload)
            for name in self._workers
            for workload in workloads
        }
        seconds = time_interleaved(functions, seconds=0, round_count=self._round_count)
        return [{name: seconds[name, workload] for name in self._workers} for workload in workloads]

    def _call_workers(self, method, *arguments):
        """Calls `method` in every worker. Returns the results by contender name."""
        results = {}
        for name, worker in list(self._workers.items()):
            with self._handle_failure(name):
                results[name] = worker.call(method, *arguments)
        return results

    @contextlib.contextmanager
    def _handle_failure(self, name):
        try:
            yield
        except WorkerError as error:
            self._report.record_failure(self._model_id, name, error)
            if name in self._workers:
                self._workers.pop(name).close()
