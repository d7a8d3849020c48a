"""Measures the size, speed and error of whole models, for `qfx bench` and the benchmarks."""

import functools
import platform
import statistics
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import nn

from .utils import show_progress

type Sequences = torch.Tensor | list[torch.Tensor]  # of token ids
type Metrics = dict[str, dict[str, float | None]]  # by model name, then by a key of `_COLUMNS`

_DECODE_PROMPT_LENGTH, _DECODE_TOKEN_COUNT = 16, 32
_FORWARD_TIMING_SECONDS = 1.0

# Each metric's heading, divisor and format spec.
_COLUMNS = {
    "bytes": ("MB", 1e6, ",.1f"),
    "prompt_tokens_per_s": ("prompt tokens/s", 1, ",.0f"),
    "decode_tokens_per_s": ("decode tokens/s", 1, ",.1f"),
    "seconds_per_call": ("ms a call", 1e-3, ",.2f"),
    "kl": ("KL", 1, ".4f"),
    "same_top_token": ("same top token", 1, ".1%"),
    "perplexity": ("perplexity", 1, ",.2f"),
    "relative_error": ("relative error", 1, ".2%"),
}


class AccuracyMetrics(NamedTuple):
    kl: float  # mean KL divergence per token, in nats
    top1_match_rate: float
    perplexity: float


def describe_machine() -> str:
    capability = torch.backends.cpu.get_cpu_capability()
    return f"{platform.machine()} {capability}, {torch.get_num_threads()} threads, torch {torch.__version__}"


def count_parameter_bytes(model: nn.Module) -> int:
    return sum(weight.nbytes for weight in model.parameters())


@torch.no_grad()
def compute_log_probabilities(model: nn.Module, sequences: Sequences) -> Iterator[torch.Tensor]:
    """Yields the teacher-forced log-probabilities [T, vocabulary] of each sequence."""
    for ids in sequences:
        yield model(ids[None]).logits[0].float().log_softmax(-1)


def measure_accuracy(
    reference: Iterable[torch.Tensor], model: nn.Module, sequences: Sequences, start_position: int = 0
) -> AccuracyMetrics:
    """Compares `model` with the log-probabilities `reference`, at positions from `start_position` on."""
    total_kl = total_nll = match_count = token_count = 0.0
    for ids, expected, actual in zip(sequences, reference, compute_log_probabilities(model, sequences), strict=True):
        ids, expected, actual = ids[start_position:], expected[start_position:], actual[start_position:]
        total_kl += float(F.kl_div(actual, expected, log_target=True, reduction="sum"))
        total_nll += float(F.nll_loss(actual[:-1], ids[1:], reduction="sum"))
        match_count += int((actual.argmax(-1) == expected.argmax(-1)).sum())
        token_count += len(ids)
    # Unlike math.exp, Tensor.exp overflows to infinity without raising.
    perplexity = torch.tensor(total_nll / max(1, token_count - len(sequences)), dtype=torch.float64).exp()
    return AccuracyMetrics(total_kl / token_count, match_count / token_count, float(perplexity))


def time_interleaved[Key](
    functions: Mapping[Key, Callable[[], object]],
    seconds: float,
    round_count: int = 5,
    on_progress: Callable[[], object] = lambda: None,
) -> dict[Key, float]:
    """Returns each function's median seconds per call, after one warmup call.

    The functions alternate for `round_count` rounds, so that machine noise affects them equally. Each runs for about
    `seconds` in total, and at least once per round. `on_progress` is called after each function in each round.
    """
    samples: dict[Key, list[float]] = {key: [] for key in functions}
    for function in functions.values():
        function()
    for _ in range(round_count):
        for key, function in functions.items():
            end = deadline = time.perf_counter() + seconds / round_count
            while end <= deadline:
                start = time.perf_counter()
                function()
                end = time.perf_counter()
                samples[key].append(end - start)
            on_progress()
    return {key: statistics.median(durations) for key, durations in samples.items()}


def measure_language_models(
    models: Mapping[str, Any], ids: torch.Tensor, round_count: int, start_position: int = 0
) -> Metrics:
    """Measures causal language models on the sequence `ids`. Error is against the first, from `start_position` on."""
    prompt = ids[:_DECODE_PROMPT_LENGTH]
    workloads = {"prefill": (ids, 1), "first token": (prompt, 1), "decode": (prompt, 1 + _DECODE_TOKEN_COUNT)}
    functions = {
        (name, workload): functools.partial(_generate_greedily, model, *arguments)
        for name, model in models.items()
        for workload, arguments in workloads.items()
    }
    with show_progress("Timing", len(functions) * round_count) as advance:
        seconds = time_interleaved(functions, 0, round_count, lambda: advance(1))
    reference = list(compute_log_probabilities(next(iter(models.values())), [ids]))
    metrics: Metrics = {}
    for name, model in models.items():
        agreement = measure_accuracy(reference, model, [ids], start_position)
        decode_seconds = seconds[name, "decode"] - seconds[name, "first token"]  # noise can make it negative
        metrics[name] = {
            "bytes": count_parameter_bytes(model),
            "prompt_tokens_per_s": len(ids) / seconds[name, "prefill"],
            "decode_tokens_per_s": _DECODE_TOKEN_COUNT / decode_seconds if decode_seconds > 0 else None,
            "kl": agreement.kl,
            "same_top_token": agreement.top1_match_rate,
            "perplexity": agreement.perplexity,
        }
    return metrics


def _generate_greedily(model: Any, ids: torch.Tensor, token_count: int) -> None:
    options = {"min_new_tokens": token_count, "max_new_tokens": token_count, "do_sample": False, "num_beams": 1}
    model.generate(ids[None], attention_mask=torch.ones_like(ids[None]), **options).cpu()  # the copy synchronizes


@torch.no_grad()
def measure_forward_passes(models: Mapping[str, Any], inputs: Mapping[str, Any], round_count: int) -> Metrics:
    """Measures one forward pass of each model. Error is the relative L2 error of output 0, against the first model."""
    functions = {name: lambda model=model: model(**inputs)[0].cpu() for name, model in models.items()}
    with show_progress("Timing", len(functions) * round_count) as advance:
        seconds = time_interleaved(functions, _FORWARD_TIMING_SECONDS, round_count, lambda: advance(1))
    outputs = {name: function().double() for name, function in functions.items()}
    expected = next(iter(outputs.values()))
    return {
        name: {
            "bytes": count_parameter_bytes(model),
            "seconds_per_call": seconds[name],
            "relative_error": float((outputs[name] - expected).norm() / expected.norm()),
        }
        for name, model in models.items()
    }


def format_metrics_table(metrics: Metrics) -> str:
    keys = list(next(iter(metrics.values())))
    rows = [["", *(_COLUMNS[key][0] for key in keys)]]
    rows += [[name, *(_format_cell(key, row[key]) for key in keys)] for name, row in metrics.items()]
    name_width, *widths = (max(map(len, column)) for column in zip(*rows, strict=True))
    return "\n".join("  ".join([name.ljust(name_width), *map(str.rjust, cells, widths)]) for name, *cells in rows)


def _format_cell(key: str, value: float | None) -> str:
    _, divisor, format_spec = _COLUMNS[key]
    return "-" if value is None else format(value / divisor, format_spec)
