"""The `generate` part: plain `model.generate()` on Llama-3.1-8B, with one process per contender."""

import os
import tempfile
import threading

from .model_contenders import MODEL_CONTENDERS
from .processes import ContenderProcess, map_concurrently, measure_interleaved

_ROUND_COUNT = 3
_LOAD_TIMEOUT_SECONDS = 90
_EXPLAIN_TIMEOUT_SECONDS = 30
_CACHE_VARIABLES = ("TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR", "XDG_CACHE_HOME")


class GenerationPart:
    """The constructor starts the peers' long compilations in the background, and `run` does the rest."""

    def __init__(self, pool, options):
        self._pool, self._options = pool, options
        # A model takes 16 GB until it is converted, so only one is loaded at a time.
        self._load_lock = threading.Lock()
        self._workloads = {}  # by process; a workload is removed if its first call fails
        for name in options.model_contenders:
            if workloads := [
                workload for workload in options.workloads if workload in MODEL_CONTENDERS[name].workloads
            ]:
                self._workloads[self._start_process(name)] = workloads
        self.peer_processes = [process for process in self._workloads if not MODEL_CONTENDERS[process.name].is_qfx]
        self._peer_futures = [process.submit(self._start_peer, process) for process in self.peer_processes]

    def run(self):
        qfx_processes = [process for process in self._workloads if process not in self.peer_processes]
        # qfx times its candidate kernels in the first call, so no other process may be quantizing on the GPU then.
        map_concurrently(self._load_model, qfx_processes)
        map_concurrently(self._measure_first_call, qfx_processes)
        for future in self._peer_futures:
            future.result()
        for workload in self._options.workloads:
            self._measure_workload(workload)
        map_concurrently(self._explain_model, qfx_processes)
        map_concurrently(ContenderProcess.kill, self._workloads)

    def _start_process(self, name):
        from .model_runner import ModelRunner  # imports transformers, which the other parts do not need

        options = self._options
        # With fixed segments, the quantized weights pin the memory of the float weights that they replace.
        environment = {"PYTORCH_ALLOC_CONF": os.environ.get("PYTORCH_ALLOC_CONF", "expandable_segments:True")}
        if MODEL_CONTENDERS[name].is_qfx:  # its first call is measured on empty caches
            directory = self._pool.enter_context(tempfile.TemporaryDirectory(ignore_cleanup_errors=True))
            environment |= {variable: f"{directory}/{variable.lower()}" for variable in _CACHE_VARIABLES}
        arguments = name, options.generate_layers, options.device, options.tune_peers
        return self._pool.start_process(name, ModelRunner, *arguments, environment=environment)

    def _start_peer(self, process):
        self._load_model(process)
        self._measure_first_call(process)

    def _load_model(self, process):
        is_running = process.is_running()  # waits for its imports without holding the lock
        with self._load_lock:
            fields = {"kind": "load"}
            if not (is_running and process.call_and_log("load_model", timeout=_LOAD_TIMEOUT_SECONDS, fields=fields)):
                self._drop_process(process)

    def _measure_first_call(self, process):
        for workload in self._workloads[process][:1]:
            if not self._call_with_workload(process, "measure_call", "first_call", workload):
                self._workloads[process].remove(workload)

    def _measure_workload(self, workload):
        processes = [process for process, workloads in self._workloads.items() if workload in workloads]
        # Verification keeps the GPU busy, so it waits until every process has compiled and chosen its kernels.
        warmed = self._select_successful(processes, "measure_call", "warmup", workload)
        verified = self._select_successful(warmed, "verify_generation", "verification", workload)
        fields = self._get_fields("generate", workload)
        rates = measure_interleaved(verified, workload, _ROUND_COUNT, fields)
        for name, rate in rates.items():
            self._pool.log.write_record(**fields, name=name, tokens_per_s=rate)
        for process in processes:
            if process in self.peer_processes and workload == self._workloads[process][-1]:
                self._drop_process(process)

    def _explain_model(self, process):
        if self._workloads[process] and process.is_running():
            workload = self._workloads[process][0]
            fields = self._get_fields("explain", workload)
            process.call_and_log("explain_model", workload, timeout=_EXPLAIN_TIMEOUT_SECONDS, fields=fields)

    def _drop_process(self, process):
        self._workloads[process] = []
        process.kill()

    def _select_successful(self, processes, *arguments):
        results = map_concurrently(lambda process: self._call_with_workload(process, *arguments), processes)
        return [process for process in processes if results[process]]

    def _call_with_workload(self, process, method, kind, workload):
        fields = self._get_fields(kind, workload)
        return process.call_and_log(method, workload, timeout=self._options.generate_timeout, fields=fields)

    def _get_fields(self, kind, workload):
        return {"kind": kind, "workload": workload, "layers": self._options.generate_layers}
