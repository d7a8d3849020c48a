"""Remote method calls on an object in a subprocess.

Contenders in one process would share Dynamo's guards and recompile limit, Inductor's config, a thread pool and the
peak RSS. This module imports only the standard library, so a worker loads only what its object needs.
"""

import os
import pkgutil
import signal
import subprocess
import sys
import traceback
from multiprocessing.connection import Connection, Pipe


class WorkerError(Exception):
    """The remote call raised or timed out, or the worker process exited."""


class Worker:
    """A `python` subprocess that holds the result of `factory(*arguments)`, where `factory` is "module:name"."""

    def __init__(self, factory, *arguments, python=sys.executable, environment=None, timeout=None, process_group=None):
        self.connection, child_connection = Pipe()
        with child_connection:
            self.process = subprocess.Popen(
                [python, "-m", __name__, str(child_connection.fileno())],
                pass_fds=[child_connection.fileno()],
                env=os.environ | (environment or {}),
                stdout=sys.stderr,  # the parent's stdout is reserved for result tables
                process_group=process_group,
            )
        try:
            self.call(factory, *arguments, timeout=timeout)
        except WorkerError:
            self.close()
            raise

    def call(self, method, *arguments, timeout=None):
        """Returns the result of the object's `method`. Kills the process after `timeout` seconds."""
        try:
            self.connection.send((method, arguments))
            if not self.connection.poll(timeout):
                self.kill()
                raise WorkerError(f"{method} exceeded timeout={timeout:.0f} s")
            result, error_message = self.connection.recv()
        except (EOFError, ConnectionError):
            raise WorkerError(f"the worker process exited with status {self.process.wait()}") from None
        if error_message:
            raise WorkerError(error_message)
        return result

    def kill(self):
        """Kills the process and, with `process_group=0`, its children, such as compile workers."""
        if self.process.poll() is None:
            pid = self.process.pid
            (os.killpg if os.getpgid(pid) == pid else os.kill)(pid, signal.SIGKILL)
        self.process.wait()

    def close(self):
        self.connection.close()
        self.process.wait()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.close()


def _serve_requests(connection):
    """Constructs the object on the first request, and calls one of its methods on each later one."""
    instance = None
    while True:
        try:
            name, arguments = connection.recv()
        except EOFError:
            return
        result = error_message = None
        try:
            if instance is None:
                instance = pkgutil.resolve_name(name)(*arguments)
            else:
                result = getattr(instance, name)(*arguments)
        except Exception as error:
            traceback.print_exc()
            error_message = f"{type(error).__name__}: {error}".splitlines()[0]
        connection.send((result, error_message))


if __name__ == "__main__":
    _serve_requests(Connection(int(sys.argv[1])))
