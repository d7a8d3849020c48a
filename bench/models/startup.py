"""Measures the time to the first result, in new processes and with qfx's default options."""

import sys
import tempfile

import torch

from ..common.worker import WorkerError
from .contenders import start_worker
from .model_cache import ensure_deeper_checkpoint
from .report import get_short_name, print_table

NEW_TOKEN_COUNT = 16
DEPTH_MULTIPLIER = 4
CASES = EMPTY_CACHES, SECOND_PROCESS, DEEPER_MODEL = "empty caches", "second process", f"{DEPTH_MULTIPLIER}x layers"
PHASES = ("Loading", "Quantizing", "First generate()")


def measure_startup(model_id, prompt_length, startup_names, depth_names, report):
    """Runs every contender with empty compile caches, and prints one table per case.

    Those in `startup_names` run again on the filled caches. Those in `depth_names` also run a deeper model.
    """
    results = {case: {} for case in CASES}
    for name in dict.fromkeys([*startup_names, *depth_names]):
        try:
            with tempfile.TemporaryDirectory() as cache_directory:
                results[EMPTY_CACHES][name] = _time_phases(name, model_id, prompt_length, cache_directory)
                if name in startup_names:
                    results[SECOND_PROCESS][name] = _time_phases(name, model_id, prompt_length, cache_directory)
            if name in depth_names:
                checkpoint = ensure_deeper_checkpoint(model_id, DEPTH_MULTIPLIER)
                with tempfile.TemporaryDirectory() as cache_directory:
                    results[DEEPER_MODEL][name] = _time_phases(name, checkpoint, prompt_length, cache_directory)
        except WorkerError as error:
            report.record_failure(model_id, name, error)
    for case, seconds_by_name in results.items():
        report.measurements |= {(model_id, case, name): seconds[-1] for name, seconds in seconds_by_name.items()}
        columns = {
            phase: {name: seconds[index] for name, seconds in seconds_by_name.items()}
            for index, phase in enumerate(PHASES)
        }
        print_table(f"{get_short_name(model_id)}: seconds to the first {NEW_TOKEN_COUNT} tokens, {case}", columns)


def _time_phases(name, model_id, prompt_length, cache_directory):
    """Returns the seconds of each of `PHASES` in a new process."""
    print(f"Starting {name} on {get_short_name(model_id)} ...", file=sys.stderr)
    # Inductor stores precompiled headers under TMPDIR, regardless of TORCHINDUCTOR_CACHE_DIR.
    environment = {"TORCHINDUCTOR_CACHE_DIR": f"{cache_directory}/inductor", "TMPDIR": cache_directory}
    with start_worker(name, model_id, torch.get_num_threads(), environment=environment) as worker:
        calls = [("load_model",), ("quantize_model",), ("generate_tokens", 1, prompt_length, NEW_TOKEN_COUNT)]
        return [worker.call("measure_method", *call) for call in calls]
