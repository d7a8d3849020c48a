"""The `check` part: the cases of `qfx check`, spread over processes."""

import os

import torch

from qfx import check

from .processes import map_concurrently

_MAX_PROCESS_COUNT = 16
_CASE_TIMEOUT_SECONDS = 120


class CheckRunner:
    def run_case(self, case):
        passed, line = check.run_case(case)
        if not passed:
            raise AssertionError(line)
        return {"result": line}


def run_check_part(pool, options):
    if options.device == "cpu":
        cases = [check.CheckCase("cpu", "nf4", torch.bfloat16, is_compiled=False, kernels="triton", row_counts=(1,))]
    else:
        cases = list(check.get_cases(options.device))[::-1]  # the slow, compiled cases first
    process_count = min(os.cpu_count(), _MAX_PROCESS_COUNT, len(cases))
    environment = {"TORCHINDUCTOR_COMPILE_THREADS": "1"}
    cases_by_process = {
        pool.start_process("qfx", CheckRunner, environment=environment): cases[index::process_count]
        for index in range(process_count)
    }

    def run_cases(process):
        for case in cases_by_process[process]:
            process.call_and_log("run_case", case, timeout=_CASE_TIMEOUT_SECONDS, fields={"kind": "check"})
        process.kill()

    map_concurrently(run_cases, cases_by_process)
