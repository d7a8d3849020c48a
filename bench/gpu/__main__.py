"""Verifies and times qfx on a GPU against its peers: linears, plain generate() on Llama-3.1-8B, and calibration.

It needs no network, and writes each result as a line of JSON when it is measured. The exit status is non-zero if a
contender fails, or if an H100 or an H200 misses a target.
"""

import os
import sys

from qfx import check

from .calibration import run_calibration_part
from .generation import GenerationPart
from .kernel_check import run_check_part
from .linear import run_linear_part
from .options import parse_options
from .processes import ProcessPool
from .results import ResultLog
from .summary import format_summary
from .targets import TARGET_GPUS, evaluate_targets


def run_parts(pool, options):
    if "check" in options.parts:
        run_check_part(pool, options)
    # The peers' whole-model compilations overlap the linear part.
    generation = GenerationPart(pool, options) if "generate" in options.parts else None
    if "linear" in options.parts:
        run_linear_part(pool, options, generation.peer_processes if generation else [])
    if generation:
        generation.run()
    if "calibration" in options.parts:
        run_calibration_part(pool, options)


def main():
    options = parse_options(__doc__)
    if options.rehearse:
        os.environ.update(TRITON_INTERPRET="1", CUDA_VISIBLE_DEVICES="")
    log, environment = ResultLog(options.out), check.describe_environment()
    log.write_record(kind="environment", lines=environment)
    try:
        with ProcessPool(log, options.total_timeout) as pool:
            run_parts(pool, options)
    finally:
        has_targets = not options.rehearse and any(gpu in environment[-1] for gpu in TARGET_GPUS)
        target_results = evaluate_targets(log.records) if has_targets else []
        print(format_summary(log.records, target_results), end="", flush=True)
    has_failure = any("failure" in record for record in log.records)
    sys.exit(int(has_failure or not all(result.is_met for result in target_results)))


if __name__ == "__main__":
    main()
