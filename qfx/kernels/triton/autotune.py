"""Selects a GEMM's config by running the candidates on random weights of the real shape."""

import contextlib
import functools
import itertools
import json
import math
from collections.abc import Callable, Sequence
from dataclasses import astuple, replace
from typing import Any

import torch

from ...formats import SECOND_LEVEL_SCALES, InnerTensors, WeightSpec
from ...torch_compat.code_cache import write_cache_file
from . import verification
from .config import GemmConfig, GemmProblem, constrain_dot_config, constrain_gemv_config, get_max_split_k
from .gemm import create_launcher, emit_dequantize_body, emit_gemm_body
from .layout import CHUNK_WORDS, STRIP_ROWS, TritonLayout
from .runtime import get_launch_context
from .verification import Trial, select_candidate

# Timed launches rotate through copies of the weights, so that each copy has left the L2 cache before it is read again.
_ROTATED_BYTES, _MAX_COPY_COUNT = 128 << 20, 16
_SAMPLED_ROW_COUNT = 256  # per weight, for the comparison with the reference
_DEQUANTIZE_TRIAL_M = 600
_MAX_BLOCK_K = 512


def select_gemm_config(
    problem: GemmProblem, candidates: Sequence[GemmConfig | None], device: torch.device
) -> GemmConfig | None:
    """Returns the fastest of `candidates` that agrees with the reference, or raises `NoValidKernelError`."""

    def create_trial() -> Trial[GemmConfig | None]:
        # M fills the smallest candidate's tile, so that the selection holds for its whole regime.
        m = min(config.block_m if config else _DEQUANTIZE_TRIAL_M for config in candidates)
        return create_gemm_trial(problem, m, device)

    spec, get_source = problem.spec, functools.partial(_get_source, problem)
    description = f"a {problem.dtype} {spec.format_name} matmul with N={problem.n}, K={spec.column_count}"
    is_timed = not problem.is_grouped  # a grouped GEMM's time depends on the routing
    return select_candidate(description, candidates, create_trial, device, problem.precision, is_timed, get_source)


@functools.lru_cache(256)
def _get_source(problem: GemmProblem, config: GemmConfig | None) -> str:
    return f"{config}{emit_gemm_body(problem, config) if config else emit_dequantize_body(problem)}"


def tune_gemm_config(problem: GemmProblem, initial: GemmConfig, m: int, device: torch.device) -> GemmConfig:
    """Returns the fastest config near `initial`, for `mode="max-autotune"`. One search serves a whole regime."""
    if torch.are_deterministic_algorithms_enabled():
        return initial
    path = verification.get_cache_path("config", f"{problem}{_get_source(problem, initial)}")
    with contextlib.suppress(OSError, ValueError, TypeError):
        return GemmConfig(*map(int, json.loads(path.read_bytes())))  # type: ignore[arg-type]
    try:
        with verification.use_real_tensors(device):
            config = _search_configs(problem, initial, create_gemm_trial(problem, m, device))
    except torch.OutOfMemoryError:
        return initial
    write_cache_file(path, json.dumps(astuple(config)))
    return config


def _search_configs(problem: GemmProblem, initial: GemmConfig, trial: Trial[GemmConfig | None]) -> GemmConfig:
    """Runs coordinate descent, which compiles far fewer kernels than a grid search."""

    @functools.cache
    def measure_config(config: GemmConfig | None) -> float:
        if verification.get_failure_reason(lambda: trial, config, problem.precision):
            return math.inf  # such as a tile that is too large for this GPU
        return verification.measure_seconds(lambda: trial.run_workload(config))

    best = initial
    while (better := min([best, *_list_neighbors(problem, best)], key=measure_config)) != best:
        best = better
    return best


def _list_neighbors(problem: GemmProblem, config: GemmConfig) -> list[GemmConfig]:
    changes: list[dict[str, Any]] = []
    if config.is_gemv:
        bounds = {"block_n": (16, 64), "num_warps": (2, 16), "block_k": (64, 256), "num_stages": (1, 4)}
    else:
        bounds = {"block_k": (1, _MAX_BLOCK_K), "split_k": (1, get_max_split_k(problem))}
        changes += [{"block_n": size, "num_warps": count} for size, count in ((64, 4), (128, 4), (128, 8))]
        changes += [{"num_stages": 3}, {"num_stages": 5}]
    for name, (minimum, maximum) in bounds.items():
        current = getattr(config, name)
        changes += [{name: value} for value in (current // 2, current * 2) if minimum <= value <= maximum]
    constrain = constrain_gemv_config if config.is_gemv else constrain_dot_config
    return [constrain(problem, replace(config, **change)) for change in changes]


def create_gemm_trial(problem: GemmProblem, m: int, device: torch.device) -> Trial[GemmConfig | None]:
    problem, generator = drop_unread_rows(problem), torch.Generator(device).manual_seed(0)
    samples = torch.randn(m + 1, problem.spec.column_count, device=device, generator=generator)
    x, gamma = samples.to(problem.dtype).split(m)
    weights = [create_random_weight(weight.spec, generator) for weight in problem.weight_slices]
    tensors = [tensor for weight in weights for tensor in weight.values()] + ([gamma] if problem.norm else [])
    first_row, group_count = None, 0
    row_arguments: tuple[Any, ...] = ()
    if problem.is_grouped:  # an empty group, and one with every row
        group_count = 2
        row_arguments = torch.tensor([0, m], device=device), torch.tensor([0, 0], device=device), group_count
    elif problem.weight_slices[0].first_row is None:
        first_row, row_arguments = 0, (0,)

    def run_config(config: GemmConfig | None, weight_copies: Sequence[Sequence[torch.Tensor]]) -> torch.Tensor:
        # The gate is not linear, so with split-K it is applied after the reduction.
        defers_gate = problem.is_gated and config is not None and config.split_k > 1
        launched = replace(problem, is_gated=False) if defers_gate else problem
        launch, output = create_launcher(launched, config, m, first_row, group_count), x.new_empty(m, launched.n)
        with get_launch_context(device):
            for copy in weight_copies:
                launch(x, copy, output.fill_(torch.nan) if len(weight_copies) == 1 else output, row_arguments)
        return _apply_gate(*output.chunk(2, 1)) if defers_gate else output

    return create_cold_cache_trial(compute_reference(problem, x, weights, gamma[0]), run_config, tensors)


def create_cold_cache_trial[Config](
    reference: tuple[torch.Tensor, torch.Tensor], run: Callable[[Config, Any], torch.Tensor], tensors: list[Any]
) -> Trial[Config]:
    """Wraps `run(config, weight_copies)`, which runs the kernel on each copy of `tensors` and returns its output."""
    expected, columns = reference

    @functools.cache
    def get_copies() -> list[list[torch.Tensor]]:
        count = min(_ROTATED_BYTES // sum(tensor.nbytes for tensor in tensors), _MAX_COPY_COUNT)
        return [tensors, *([tensor.clone() for tensor in tensors] for _ in range(count))] * 2

    return Trial(expected, lambda config: run(config, [tensors])[:, columns], lambda config: run(config, get_copies()))


def drop_unread_rows(problem: GemmProblem) -> GemmProblem:
    """Truncates each weight after its slice, so that a trial does not allocate a whole stack of experts."""
    weight_slices = []
    for weight in problem.weight_slices:
        shape = (weight.first_row or 0) + weight.row_count, weight.spec.column_count
        weight_slices.append(replace(weight, spec=replace(weight.spec, shape=shape)))
    return replace(problem, weight_slices=tuple(weight_slices))


def create_random_weight(spec: WeightSpec, generator: torch.Generator) -> InnerTensors:
    """Returns uniform codes, with scales that give the outputs a standard deviation of about 1 or less."""
    max_scale = 1 / (spec.format.level_range[1] * spec.column_count**0.5)
    inner_tensors = {}
    for name in spec.kernel_tensor_names:
        tensor = torch.empty(spec.get_canonical_shape(name), dtype=spec.get_tensor_dtype(name), device=generator.device)
        if name == "codes":  # random codes are valid in any order, so they skip the expensive repacking
            tensor.random_(-(2**31), 2**31, generator=generator)
            for code in spec.format.nan_codes:
                tensor.view(torch.uint8).masked_fill_(tensor.view(torch.uint8) == code, 0)
            inner_tensors[name] = tensor.view(len(tensor) // STRIP_ROWS, -1, CHUNK_WORDS)
            continue
        if spec.scale_type == "e8m0":
            exponent = 127 + round(math.log2(max_scale))
            tensor.random_(exponent - 2, exponent + 1, generator=generator)
        elif tensor.dtype == torch.int8:
            tensor.random_(-127, 128, generator=generator)
        elif name == "offsets" and spec.format.has_zero_point:
            tensor.random_(-15, 1, generator=generator)
        elif name == "offsets":
            tensor.uniform_(-9 * max_scale, -6 * max_scale, generator=generator)
        else:
            maximum = max_scale / 128 if name == SECOND_LEVEL_SCALES else max_scale
            tensor.uniform_(maximum / 2, maximum, generator=generator)
        inner_tensors[name] = TritonLayout().pack_tensor(spec, name, tensor)
    return inner_tensors


def compute_reference(
    problem: GemmProblem, x: torch.Tensor, weights: Sequence[InnerTensors], gamma: Any = None
) -> tuple[torch.Tensor, torch.Tensor]:
    """Returns sampled output columns in float64, and their indices, which include each slice's first and last."""
    x, outputs, columns = x.double(), [], []
    if norm := problem.norm:
        x = torch.rms_norm(x, x.shape[1:], gamma.double() + norm.has_unit_offset, norm.epsilon)
    starts = itertools.accumulate((weight.row_count for weight in problem.weight_slices), initial=0)
    for weight, tensors, start in zip(problem.weight_slices, weights, starts, strict=False):
        count = min(weight.row_count, _SAMPLED_ROW_COUNT)
        rows = torch.arange(count, device=x.device) * (weight.row_count - 1) // max(count - 1, 1)
        outputs.append(x @ TritonLayout().decode_rows(weight.spec, tensors, rows + (weight.first_row or 0), x.dtype).T)
        columns.append(start + rows)
    return (_apply_gate(*outputs), columns[0]) if problem.is_gated else (torch.cat(outputs, 1), torch.cat(columns))


def _apply_gate(gate: torch.Tensor, up: torch.Tensor) -> torch.Tensor:
    return gate * gate.sigmoid() * up
