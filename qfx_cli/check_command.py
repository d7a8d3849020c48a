"""`qfx check`, the one subcommand that runs without transformers."""

import argparse

from qfx import check

from .parser import UsageError
from .terminal import show_timer


def run_check(arguments: argparse.Namespace) -> bool:
    """Prints one line for each selected case. Returns whether all passed."""
    devices = check.get_devices()
    if arguments.device not in (None, *devices):
        raise UsageError(f"argument --device: {arguments.device!r} is not available; choose from {', '.join(devices)}")
    print(*check.describe_environment(), "", sep="\n")
    cases = [
        case
        for device in ([arguments.device] if arguments.device else devices)
        for case in check.get_cases(device)
        if arguments.format in (None, check.VARIANTS[case.variant]["format"])
    ]
    failure_count = 0
    for number, case in enumerate(cases, 1):
        with show_timer(f"Checking {number} of {len(cases)}"):
            passed, line = check.run_case(case)
        failure_count += not passed
        print(line, flush=True)
    print(f"\n{failure_count} failed. Paste all of this into a bug report." if failure_count else "\nAll passed.")
    return not failure_count
