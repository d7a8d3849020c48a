"""The speed targets for an H100 or an H200."""

from dataclasses import dataclass

from .linear import SQUARE_SHAPE
from .llama import LAYER_COUNT
from .results import select_records

TARGET_GPUS = ("H100", "H200")

_MAX_SMALL_ROW_COUNT = 16
_MIN_SMALL_SPEEDUP, _MIN_LARGE_SPEEDUP = 1.0, 0.85  # over Humming
# Minimum speedups over cuBLAS at SQUARE_SHAPE, by row count. Those for do_bench are Marlin's published ones.
_SQUARE_TARGETS = {
    ("qfx-int4-g128", "vs_cublas"): {1: 3.2, 8: 3.2, 16: 3.2, 64: 1.8, 128: 1.2, 4096: 0.9},
    ("qfx-int8", "vs_cublas"): {1: 1.8, 8: 1.8, 16: 1.8},
    ("qfx-int4-g128", "do_bench_vs_cublas"): {1: 2.16, 16: 2.13, 64: 1.36, 128: 1.05, 1024: 0.59},
}
_BFLOAT16_PREFILLS = ("bfloat16-compiled-layers", "bfloat16")
# (workload, contender, baselines, minimum speedup over the fastest baseline)
_GENERATE_TARGETS = [
    ("decode", "qfx-int4-g128", ("torchao-int4",), 2.0),
    ("decode", "qfx-int4", ("torchao-int4",), 2.0),
    ("decode", "qfx-int8", ("bfloat16-compiled",), 1.7),
    ("prefill", "qfx-int8-a8", _BFLOAT16_PREFILLS, 1.4),
    ("prefill", "qfx-fp8-a8", _BFLOAT16_PREFILLS, 1.4),
]
_MAX_SECONDS = {"first_call": 30, "calibration": 300}


@dataclass(frozen=True)
class TargetResult:
    is_met: bool
    description: str


def evaluate_targets(records):
    """Returns a result for each target that `records` measure. Only a model of full depth counts."""
    model_records = select_records(records, layers=LAYER_COUNT)
    linear_results = [*_evaluate_linears(records), *_evaluate_square_linears(records)]
    return [*linear_results, *_evaluate_rates(model_records), *_evaluate_durations(model_records)]


def _evaluate_square_linears(records):
    for (name, metric), minimums in _SQUARE_TARGETS.items():
        for record in select_records(records, name=name, n=SQUARE_SHAPE[0], k=SQUARE_SHAPE[1]):
            if metric in record and (minimum := minimums.get(record["m"])):
                description = f"{name} square, m={record['m']}: {metric} is {record[metric]:.2f}; target {minimum}"
                yield TargetResult(record[metric] >= minimum, description)


def _evaluate_linears(records):
    linears = [record for record in select_records(records, name="qfx-int4-g128") if "vs_humming" in record]
    linears = [record for record in linears if (record["n"], record["k"]) != SQUARE_SHAPE]
    for is_small, minimum in ((True, _MIN_SMALL_SPEEDUP), (False, _MIN_LARGE_SPEEDUP)):
        if selected := [record for record in linears if (record["m"] <= _MAX_SMALL_ROW_COUNT) == is_small]:
            worst = min(selected, key=lambda record: record["vs_humming"])
            met_count = sum(record["vs_humming"] >= minimum for record in selected)
            yield TargetResult(
                met_count == len(selected),
                f"qfx-int4-g128 linears, m {'<=' if is_small else '>'} {_MAX_SMALL_ROW_COUNT}: {met_count} of "
                f"{len(selected)} reach {minimum}x Humming; the lowest is {worst['vs_humming']:.2f}x, "
                f"at m={worst['m']}, n={worst['n']}, k={worst['k']}",
            )


def _evaluate_rates(records):
    for workload, name, baselines, minimum in _GENERATE_TARGETS:
        selected = select_records(records, kind="generate", workload=workload)
        rates = {record["name"]: record["tokens_per_s"] for record in selected}
        baseline = max(rates.keys() & baselines, key=rates.get, default=None)
        if name in rates and baseline:
            speedup = rates[name] / rates[baseline]
            yield TargetResult(speedup >= minimum, f"{name} {workload}: {speedup:.2f}x {baseline}; target {minimum}x")


def _evaluate_durations(records):
    for kind, maximum in _MAX_SECONDS.items():
        for record in select_records(records, kind=kind):
            if record["name"].startswith("qfx"):
                description = f"{record['name']} {kind}: {record['seconds']:.1f} s; target {maximum} s"
                yield TargetResult(record["seconds"] <= maximum, description)
