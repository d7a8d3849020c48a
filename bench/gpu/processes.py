"""Runs each contender in its own process, so that an exception, a CUDA fault or a timeout affects only that one."""

import contextlib
import signal
import statistics
import time
from concurrent.futures import ThreadPoolExecutor

from ..common.worker import Worker, WorkerError

_STARTUP_TIMEOUT_SECONDS = 120
_SAMPLE_TIMEOUT_SECONDS = 120
# A contender with a sample longer than this is left out of later rounds.
_MAX_REPEATED_SAMPLE_SECONDS = 5
# Preparation stops this fraction of the total timeout early, which leaves time to measure the prepared contenders.
_MEASUREMENT_RESERVE = 0.1


class ProcessPool(contextlib.ExitStack):
    """Owns the contenders' processes, and the deadline that bounds all their timeouts."""

    def __init__(self, log, total_timeout):
        super().__init__()
        self.log, self._total_timeout, self._start_time = log, total_timeout, time.monotonic()

    def start_process(self, name, runner_class, *arguments, environment=None):
        """Returns immediately, while a new process constructs `runner_class(*arguments)`."""
        process = ContenderProcess(self, name, runner_class, arguments, environment)
        self.callback(process.close)
        return process

    def limit_timeout(self, timeout, *, is_preparation):
        available = self._total_timeout * (1 - _MEASUREMENT_RESERVE * is_preparation)
        return max(0, min(timeout, self._start_time + available - time.monotonic()))


class ContenderProcess:
    def __init__(self, pool, name, runner_class, arguments, environment):
        self.name, self._pool, self._executor = name, pool, ThreadPoolExecutor(1)
        self._worker_future = self.submit(self._start_worker, runner_class, arguments, environment)

    def _start_worker(self, runner_class, arguments, environment):
        factory = f"{runner_class.__module__}:{runner_class.__name__}"
        timeout = self._pool.limit_timeout(_STARTUP_TIMEOUT_SECONDS, is_preparation=True)
        try:
            return Worker(factory, *arguments, environment=environment, timeout=timeout, process_group=0)
        except WorkerError as error:
            self._pool.log.write_record(kind="startup", name=self.name, failure=str(error))
            return None

    def submit(self, function, *arguments):
        """Runs `function` in this process's control thread, after those already submitted. Returns a future."""
        return self._executor.submit(function, *arguments)

    def is_running(self):
        worker = self._worker_future.result()
        return worker is not None and worker.process.poll() is None

    def call(self, method, *arguments, timeout, fields, is_preparation=True):
        """Returns the runner method's result. After a failure, logs it with `fields` and returns None."""
        if self._worker_future.result() is None:
            return None
        try:
            if not self.is_running():
                raise WorkerError("the process has exited")
            timeout = self._pool.limit_timeout(timeout, is_preparation=is_preparation)
            return self._worker_future.result().call(method, *arguments, timeout=timeout)
        except WorkerError as error:
            self._pool.log.write_record(**fields, name=self.name, failure=str(error))
            return None

    def call_and_log(self, method, *arguments, fields, **options):
        """Like `call`, and logs the dict that the method returns. Returns whether the call succeeded."""
        result = self.call(method, *arguments, fields=fields, **options)
        if result:
            self._pool.log.write_record(**fields, name=self.name, **result)
        return result is not None

    def send_signal(self, signal_number):
        if self.is_running():
            self._worker_future.result().process.send_signal(signal_number)

    def kill(self):
        if worker := self._worker_future.result():
            worker.kill()

    def close(self):
        self.kill()
        self._executor.shutdown(wait=False, cancel_futures=True)


def map_concurrently(function, processes):
    """Returns the result of `function(process)` by process."""
    futures = {process: process.submit(function, process) for process in processes}
    return {process: future.result() for process, future in futures.items()}


@contextlib.contextmanager
def suspend_processes(processes):
    """Keeps processes that are still compiling off the GPU."""
    for process in processes:
        process.send_signal(signal.SIGSTOP)
    try:
        yield
    finally:
        for process in processes:
            process.send_signal(signal.SIGCONT)


def measure_interleaved(processes, problem, round_count, fields, method="measure"):
    """Calls each runner's `method(problem)` once per round. Returns the median result by contender name."""
    samples, active = {}, list(processes)
    for _ in range(round_count):
        for process in list(active):
            start_time = time.monotonic()
            sample = process.call(method, problem, timeout=_SAMPLE_TIMEOUT_SECONDS, fields=fields, is_preparation=False)
            if sample is not None:
                samples.setdefault(process.name, []).append(sample)
            if sample is None or time.monotonic() - start_time > _MAX_REPEATED_SAMPLE_SECONDS:
                active.remove(process)
    return {name: statistics.median(values) for name, values in samples.items()}
