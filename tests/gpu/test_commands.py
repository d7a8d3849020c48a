"""`python -m qfx check` and `python -m bench.gpu`."""

import json
import math
import subprocess
import sys

import pytest
import torch

import qfx
from bench.gpu.linear import GemmProblem, LinearRunner
from bench.gpu.linear_contenders import LINEAR_CONTENDERS, LinearContender
from bench.gpu.llama import build_llama
from bench.gpu.processes import ProcessPool, measure_interleaved
from bench.gpu.reference import verify_logits
from bench.gpu.results import ResultLog, select_records
from bench.gpu.targets import evaluate_targets
from qfx import check
from qfx.ops import linear as ops
from tests.helpers import ROOT, TRITON_DEVICE, needs_triton

FAULTY_RUNNER_SOURCE = """
import os
import time


class FaultyRunner:
    def __init__(self, fault):
        assert fault != "startup"
        self.fault = fault

    def measure(self, problem):
        assert self.fault != "exception"
        if self.fault == "exit":
            os._exit(7)
        if self.fault == "timeout":
            time.sleep(600)
        return problem
"""


def run_module(*arguments):
    return subprocess.run([sys.executable, "-m", *map(str, arguments)], cwd=ROOT, capture_output=True, text=True)


def test_check_passes_and_describes_the_machine():
    result = run_module("qfx", "check", "--format", "nf4")
    assert result.returncode == 0, result.stdout + result.stderr
    assert torch.__version__ in result.stdout and result.stdout.count(" ok, ") == 3 * len(check.get_devices())


@pytest.mark.parametrize("fault", [lambda out: out.mul_(1.1), lambda out: out.fill_(torch.nan), lambda out: 1 / 0])
def test_check_detects_a_fault_in_one_regime(fault, monkeypatch):
    launch = ops._LAUNCHERS["cpp"]

    def launch_with_fault(*arguments):
        launch(*arguments)
        if len(arguments[-1]) == check.REGIME_ROW_COUNTS[2]:
            fault(arguments[-1])

    monkeypatch.setitem(ops._LAUNCHERS, "cpp", launch_with_fault)
    passed, line = check.run_case(check.CheckCase("cpu", "int8", torch.float32, is_compiled=False))
    assert not passed and "FAILED" in line


@needs_triton
def test_gpu_benchmark_rehearses_every_part(tmp_path):
    arguments = ["--parts", "check", "linear", "generate", "calibration", "--workloads", "decode", "prefill"]
    arguments += ["--contenders", "cublas", "bfloat16", "bfloat16-compiled", "qfx-int4-g128"]
    result = run_module("bench.gpu", "--rehearse", "--total-timeout", 1200, "--out", tmp_path / "gpu.jsonl", *arguments)
    assert result.returncode == 0, result.stdout + result.stderr
    records = [json.loads(line) for line in (tmp_path / "gpu.jsonl").read_text().splitlines()]
    assert select_records(records, kind="check") and select_records(records, kind="calibration", layers=1)
    assert {record["name"] for record in select_records(records, kind="linear")} == {"cublas", "qfx-int4-g128"}
    assert {(record["name"], record["workload"]) for record in select_records(records, kind="generate")} == {
        ("bfloat16-compiled", "decode"),
        *((name, workload) for name in ("bfloat16", "qfx-int4-g128") for workload in ("decode", "prefill")),
    }
    verifications = select_records(records, kind="verification", name="qfx-int4-g128")
    assert len(verifications) == 2 and all(record["error"] < record["error_bound"] for record in verifications)
    assert "tokens/s" in result.stdout


@needs_triton
@pytest.mark.parametrize("variant", check.VARIANTS)
def test_gpu_benchmark_times_every_format(variant):
    runner = LinearRunner(f"qfx-{variant.replace(' ', '-')}", [1], torch.bfloat16, TRITON_DEVICE)
    problem = GemmProblem(1, 48, 256) if TRITON_DEVICE == "cpu" else GemmProblem(1, 4096, 4096)
    assert runner.prepare(problem) > 0
    assert runner.measure(problem) > 0


def test_wrong_linear_is_not_timed(monkeypatch):
    def zero_weight(linear, row_counts):
        linear.weight.zero_()
        return linear

    monkeypatch.setitem(LINEAR_CONTENDERS, "wrong", LinearContender(zero_weight))
    with pytest.raises(ArithmeticError, match="relative error=1 "):
        LinearRunner("wrong", [1], torch.bfloat16, TRITON_DEVICE).prepare(GemmProblem(1, 2048, 2048))


@pytest.mark.parametrize("activations", [None, "int8", "fp8"])
def test_logits_are_verified_against_the_dequantized_model(activations):
    model = build_llama(2, "cpu")
    sequences = torch.randint(model.config.vocab_size, (2, 9))
    qfx.quantize(model, "int4", calibration=None, kernels="reference")
    logits = model(sequences[:, :-1]).logits[:, -3:]
    verify_logits(model, sequences, logits, activations)
    for wrong_logits in (logits * 1.2, logits.roll(1, 1), logits * math.nan):
        with pytest.raises(ArithmeticError):
            verify_logits(model, sequences, wrong_logits, activations)


def test_failing_contenders_do_not_stop_the_others(tmp_path, monkeypatch):
    (tmp_path / "faulty_runner.py").write_text(FAULTY_RUNNER_SOURCE)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr("bench.gpu.processes._SAMPLE_TIMEOUT_SECONDS", 2)
    from faulty_runner import FaultyRunner

    log, environment = ResultLog(tmp_path / "gpu.jsonl"), {"PYTHONPATH": f"{tmp_path}:{ROOT}"}
    faults = ["startup", "exception", "exit", "timeout"]
    with ProcessPool(log, total_timeout=120) as pool:
        processes = [pool.start_process(name, FaultyRunner, name, environment=environment) for name in [*faults, "ok"]]
        assert measure_interleaved(processes, 3.0, round_count=2, fields={}) == {"ok": 3.0}
    failures = {record["name"]: record["failure"] for record in log.records}
    assert sorted(failures) == sorted(faults) and len(log.records) == len(faults)
    assert "timeout=2 s" in failures["timeout"] and "status 7" in failures["exit"]


@pytest.mark.parametrize("factor", [0.99, 1.01])
def test_each_target_is_evaluated_at_its_threshold(factor):
    linear = {"kind": "linear", "name": "qfx-int4-g128", "n": 4096, "k": 4096}
    records = [{**linear, "m": m, "vs_humming": ratio} for m, ratio in [(1, 2), (16, factor), (32, 0.85 * factor)]]
    square = {**linear, "n": 8192, "k": 8192}
    records += [{**square, "m": 1, "vs_cublas": 3.2 * factor, "do_bench_vs_cublas": 2.16 * factor}]
    records += [{**square, "name": "qfx-int8", "m": m, "vs_cublas": 1.8 * factor} for m in (8, 64)]
    rates = {
        "decode": {"torchao-int4": 250, "bfloat16-compiled": 100},
        "prefill": {"bfloat16": 900, "bfloat16-compiled-layers": 1000},
    }
    rates["decode"] |= {"qfx-int4-g128": 500 * factor, "qfx-int4": 500 * factor, "qfx-int8": 170 * factor}
    rates["prefill"] |= {"qfx-int8-a8": 1400 * factor, "qfx-fp8-a8": 1400 * factor}
    records += [
        {"kind": "generate", "layers": 32, "workload": workload, "name": name, "tokens_per_s": rate}
        for workload in rates
        for name, rate in rates[workload].items()
    ]
    records += [
        {"kind": "first_call", "layers": 32, "name": "qfx-int8", "seconds": 30 / factor},
        {"kind": "calibration", "layers": 32, "name": "qfx-int4", "seconds": 300 / factor},
        # No target applies to a peer, a shallower model or a failure.
        {"kind": "first_call", "layers": 32, "name": "torchao-int4", "seconds": 100},
        {"kind": "calibration", "layers": 4, "name": "qfx-int4", "seconds": 10},
        {"kind": "first_call", "layers": 32, "name": "qfx-int4", "failure": "RuntimeError"},
    ]
    assert [result.is_met for result in evaluate_targets(records)] == [factor > 1] * 12
