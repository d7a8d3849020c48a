"""Runs tasks as coroutines that can suspend at any call depth.

Each task has a thread, but only one runs at a time and the order is fixed, so results do not depend on timing.
"""

import contextlib
import contextvars
import ctypes
import functools
import sys
import threading
import time
from collections.abc import Callable, Sequence
from typing import Any

import torch

from ...errors import QfxError
from .global_flags import FlagRecorder

type RestoreFunction = Callable[[], None]
type SuspendFunction = Callable[[], None]
type Task = Callable[[SuspendFunction], object]

_OMP_PAUSE_SOFT = 1
_DEADLOCK_TIMEOUT_SECONDS = 60.0  # a task that uses under 1% of this in CPU time counts as blocked


def run_round_robin(
    tasks: Sequence[Task], after_round: Callable[[], object], snapshot_state: Callable[[], RestoreFunction]
) -> None:
    """Runs each task until it suspends or returns, calls `after_round`, and repeats. An error cancels all tasks.

    Each task sees its own version of torch's global flags, and of the state that `snapshot_state` saves.
    """
    coroutines = pending = [_Coroutine(task) for task in tasks]
    restore_caller_state = snapshot_state()
    suspended: dict[_Coroutine, RestoreFunction] = {}
    try:
        while pending:
            for coroutine in pending:
                suspended.pop(coroutine, restore_caller_state)()
                coroutine.resume(may_deadlock=bool(suspended))
                if not coroutine.is_done:
                    suspended[coroutine] = snapshot_state()
            restore_caller_state()
            pending = [coroutine for coroutine in pending if not coroutine.is_done]
            after_round()
    finally:
        for coroutine in [*suspended, *coroutines]:  # suspended ones first: they may hold a lock that another awaits
            coroutine.cancel()
        restore_caller_state()


class _Cancelled(BaseException):
    """Unwinds a suspended task, past any `except Exception` in the model."""


class _Coroutine:
    def __init__(self, task: Task) -> None:
        self.is_done = self._is_cancelled = False
        self._error: BaseException | None = None
        self._resumed, self._yielded = threading.Semaphore(0), threading.Semaphore(0)
        # A new thread inherits neither the default device nor the current CUDA stream.
        scopes: list[Any] = [torch.cuda.stream(torch.cuda.current_stream())] if torch.cuda.is_initialized() else []
        scopes += [device] if (device := torch.get_default_device()).type != "cpu" else []
        context = contextvars.copy_context()
        self._thread = threading.Thread(target=context.run, args=(self._run_task, task, scopes), daemon=True)

    def resume(self, may_deadlock: bool) -> None:
        """Runs the task until it suspends or ends, and re-raises its error."""
        if self._thread.ident is None:
            self._thread.start()
        self._resumed.release()
        cpu_seconds = time.process_time()
        while not self._yielded.acquire(timeout=_DEADLOCK_TIMEOUT_SECONDS):
            if may_deadlock and time.process_time() - cpu_seconds < _DEADLOCK_TIMEOUT_SECONDS / 100:
                raise QfxError("the model waits for a lock that another calibration batch holds; pass only one batch")
            cpu_seconds = time.process_time()
        if self._error:
            raise self._error

    def cancel(self) -> None:
        self._is_cancelled = True
        self._resumed.release()
        if self._thread.ident is not None:
            self._thread.join()
        self._error = None  # its traceback references the task's tensors

    def _run_task(self, task: Task, scopes: list[Any]) -> None:
        try:
            with contextlib.ExitStack() as stack:
                for scope in scopes:
                    stack.enter_context(scope)
                self._wait_until_resumed()
                task(functools.partial(self._suspend, stack.enter_context(FlagRecorder())))
        except BaseException as error:
            self._error = error
        finally:
            self.is_done = True
            self._yielded.release()

    def _suspend(self, flags: FlagRecorder) -> None:
        # OpenMP keeps one worker per core for each calling thread, and hundreds of tasks may be suspended.
        if sys.platform == "linux" and (release_workers := getattr(ctypes.CDLL(None), "omp_pause_resource_all", None)):
            release_workers(_OMP_PAUSE_SOFT)
        with flags.revert_temporarily():
            self._yielded.release()
            self._wait_until_resumed()

    def _wait_until_resumed(self) -> None:
        if not self._is_cancelled:
            self._resumed.acquire()
        if self._is_cancelled:
            raise _Cancelled
