"""Compares each kernel with the reference at its first use on a GPU, and selects the fastest that agrees."""

import contextlib
import functools
import hashlib
import logging
import pathlib
import uuid
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import torch

from ...errors import get_first_line, warn
from ...torch_compat.code_cache import get_cache_directory, write_cache_file
from ...torch_compat.dispatch import disable_dispatch_modes
from ...torch_compat.triton import delay_cuda_stream
from ..build import KernelUnavailableError, build_lock
from .config import Precision
from .runtime import get_gpu

_log = logging.getLogger(__name__)

# The interpreter is not verified at run time: it behaves the same on every machine, so the test suite covers it.
VERIFIED_DEVICE_TYPES = {"cuda"}
# Relative L2 error by precision. It covers rounding the operands and outputs to that precision.
_MAX_ERRORS = {torch.float32: 1e-4, "tf32": 5e-3, torch.float16: 5e-3, torch.bfloat16: 1.2e-2, "8-bit": 3e-2}
# A later candidate must win by this factor, so that timing noise does not change the selection.
_MIN_SPEEDUP = 1.05
_DELAY_CYCLES = 5_000_000

rejections: list[str] = []  # one message for each kernel that failed in this process
unverified_kernels: set[str] = set()
_selected_indices: dict[object, int | None] = {}


class NoValidKernelError(KernelUnavailableError):
    """Every candidate was rejected, so the caller computes the reference."""

    def warn(self) -> None:
        """Does nothing: rejecting the first candidate has already warned."""


class Trial[Candidate](NamedTuple):
    """Runs the candidates of one kernel on fixed random inputs."""

    expected: torch.Tensor
    compute_output: Callable[[Candidate], torch.Tensor]
    run_workload: Callable[[Candidate], object] = lambda candidate: None  # the work that is timed


def select_candidate[Candidate](
    description: str,
    candidates: Sequence[Candidate],
    create_trial: Callable[[], Trial[Candidate]],
    device: torch.device,
    precision: Precision,
    is_timed: bool = False,
    get_source: Callable[[Candidate], str] = str,
) -> Candidate:
    """Returns the first candidate, or the fastest, that compiles and agrees with the reference.

    Args:
        description: names the kernel in the warning.
        candidates: configs or source strings, in order of preference.
        create_trial: called unless the selection is cached, in memory or on disk.
        device: where the candidates run.
        precision: selects the error tolerance.
        is_timed: whether to time the candidates. `torch.use_deterministic_algorithms` turns timing off.
        get_source: returns a candidate's cache key, which must change whenever its code does.

    Raises:
        NoValidKernelError: no candidate passed.
    """
    if not candidates:
        raise NoValidKernelError
    if device.type not in VERIFIED_DEVICE_TYPES:
        return candidates[0]
    is_timed = is_timed and len(candidates) > 1 and not torch.are_deterministic_algorithms_enabled()
    gpu = get_gpu(device)
    key = gpu, description, tuple(map(get_source, candidates)), is_timed
    if key not in _selected_indices:
        path = get_cache_path("kernel", repr(key))
        # Lowering holds this lock and loading a kernel takes it, so a separate lock could deadlock.
        with build_lock, use_real_tensors(device):
            with contextlib.suppress(OSError, ValueError, IndexError):
                _selected_indices[key] = range(len(candidates))[int(path.read_text())]
            if key not in _selected_indices:
                rejection_count, description = len(rejections), f"{description} on {gpu.name}"
                # Falling back to the reference would need even more memory than the trial.
                with contextlib.suppress(torch.OutOfMemoryError):
                    if can_verify_now(device):
                        _selected_indices[key] = _run_trial(create_trial, candidates, precision, is_timed, description)
                if key not in _selected_indices:
                    _log.info("%s runs unverified", description)
                    unverified_kernels.add(description)
                    return candidates[0]
                if len(rejections) == rejection_count:  # a failure may be transient, so it is not stored
                    write_cache_file(path, str(_selected_indices[key]))
    if (index := _selected_indices[key]) is None:
        raise NoValidKernelError
    return candidates[index]


def _run_trial[Candidate](
    create_trial: Callable[[], Trial[Candidate]],
    candidates: Sequence[Candidate],
    precision: Precision,
    is_timed: bool,
    description: str,
) -> int | None:
    """Returns the index of the selected candidate, or None if all fail."""
    seconds, get_trial = {}, functools.cache(create_trial)
    for index, candidate in enumerate(candidates):
        if reason := get_failure_reason(get_trial, candidate, precision):
            _record_rejection(f"candidate {index} for {description} {reason}")
        elif is_timed:
            seconds[index] = measure_seconds(functools.partial(get_trial().run_workload, candidate))
        else:
            return index
    _log.debug("seconds by candidate for %s: %s", description, seconds)
    return next((index for index in seconds if seconds[index] <= _MIN_SPEEDUP * min(seconds.values())), None)


def get_failure_reason[Candidate](
    get_trial: Callable[[], Trial[Candidate]], candidate: Candidate, precision: Precision
) -> str | None:
    """Returns None if `candidate` runs and agrees with the reference. An error in `get_trial` is a failure too."""
    try:
        trial = get_trial()
        output = trial.compute_output(candidate)
    except torch.OutOfMemoryError:
        raise
    except Exception as error:
        return f"failed with {type(error).__name__}: {get_first_line(error)}"
    relative_error = float((output - trial.expected).norm() / trial.expected.norm())
    return None if relative_error <= _MAX_ERRORS[precision] else f"has a relative error of {relative_error:.1e}"


def _record_rejection(message: str) -> None:
    _log.info("%s", message)
    rejections.append(message)
    if len(rejections) == 1:
        warn(f"qfx replaced a GPU kernel with one that is correct, but may be slower: {message}. See `qfx check`")


def can_verify_now(device: torch.device) -> bool:
    # Verification reads results on the host, which is not allowed during CUDA graph capture.
    return device.type != "cuda" or not torch.cuda.is_current_stream_capturing()


def measure_seconds(workload: Callable[[], object]) -> float:
    """Returns the minimum GPU time of three runs. Each is enqueued behind a delay, which hides launch overhead."""
    workload()
    timings = []
    for _ in range(3):
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        delay_cuda_stream(_DELAY_CYCLES)
        start.record()
        workload()
        end.record()
        end.synchronize()
        timings.append(start.elapsed_time(end) / 1e3)
    return min(timings)


@contextlib.contextmanager
def use_real_tensors(device: torch.device) -> Iterator[None]:
    """Disables the caller's modes: it may be Inductor with fake tensors, or user code under autocast."""
    cuda_device = torch.cuda.device(device if device.type == "cuda" else -1)
    with disable_dispatch_modes(), torch.no_grad(), torch.autocast(device.type, enabled=False), cuda_device:
        yield


def get_cache_path(prefix: str, key: str) -> pathlib.Path:
    import triton

    digest = hashlib.sha256(f"{torch.__version__}{triton.__version__}{key}".encode()).hexdigest()
    return get_cache_directory() / f"{prefix}-{digest}"


def get_graph_cache_version() -> str:
    """Returns a component of Inductor's graph cache keys. `invalidate_unverified_graphs` changes it."""
    with contextlib.suppress(OSError):
        return (get_cache_directory() / "graph-version").read_text()
    return ""


def invalidate_unverified_graphs() -> None:
    """Hides cached graphs from later processes if any has a fallback or an unverified kernel. Call after a compile."""
    if rejections or unverified_kernels:
        write_cache_file(get_cache_directory() / "graph-version", uuid.uuid4().hex)
