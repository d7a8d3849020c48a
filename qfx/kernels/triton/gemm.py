"""The source of the GEMM and dequantize kernels, for Inductor templates and eager calls, and their eager launchers.

The GEMM computes `W @ x.T` and transposes it, because only the left operand of `wgmma` can stay in registers.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.torch_version import TorchVersion

from ...formats.spec import ceil_div
from .config import GemmConfig, GemmProblem
from .decoding import Float32Decoder, PackedHalfDecoder, WeightReader
from .gemv import emit_gemv
from .layout import STRIP_ROWS
from .ptx import emit_dependency_wait
from .runtime import Gpu, define_kernel, get_triton_type, indent_lines

DEQUANTIZE_CONFIG = GemmConfig(block_m=1, block_n=64, block_k=128, num_stages=1)
_REDUCTION_BLOCK_SIZE = 256

# Takes x, the weights' inner tensors, the output, and the arguments for `_list_row_parameters`.
type GemmLauncher = Callable[[torch.Tensor, Sequence[torch.Tensor], torch.Tensor, tuple[Any, ...]], None]


def get_gemm_grid(
    config: GemmConfig, grid_n: int, m: Any, group_count: Any = 0, cdiv: Callable[[Any, Any], Any] = ceil_div
) -> tuple[Any, int, int]:
    # Each group of a grouped GEMM may end in a partial tile. Only a grid's first axis may exceed 65,535.
    return (cdiv(m, config.block_m) + group_count) * grid_n, config.split_k, 1


def emit_gemm_body(problem: GemmProblem, config: GemmConfig) -> str:
    """Returns a kernel body that reads X, X_STRIDE, M, `problem.weight_parameters` and `_list_row_parameters`.

    It defines `result`, a float32 [block_m, block_n], with its indices `out_m` and `out_n` and the mask `in_bounds`.
    With split-K, `result` is the partial sum of index `out_split`.
    """
    emit_main_loop = emit_gemv if config.is_gemv else _emit_dot_loop
    lines = [
        # The GEMV waits later, after its prefetches, unless it must first load the group offsets.
        *(emit_dependency_wait(problem.gpu) if problem.is_grouped or not config.is_gemv else []),
        *_emit_input_indices(problem, config),
        *emit_weight_indices(problem, config),
        "out_split = tl.program_id(1)",
        *emit_main_loop(problem, config),
        "result = accumulator0" + (" * tl.sigmoid(accumulator0) * accumulator1" if problem.is_gated else ""),
        *(["result = tl.where(is_in_group, result, 0.0)"] if problem.is_grouped else []),
        f"out_m = (m_start + tl.arange(0, {config.block_m})).to(INDEX_DTYPE)[:, None]",
        "in_bounds = (out_m < m_end) & n_in_bounds[None, :]",
        "out_n = out_n[None, :]",
    ]
    return indent_lines(lines)


def _emit_input_indices(problem: GemmProblem, config: GemmConfig) -> list[str]:
    """Defines the block's rows of x, `m_start` to `m_end`, and its tile index along N, `pid_n`."""
    block_m = config.block_m
    lines = [
        f"grid_m = (M + {block_m - 1}) // {block_m}" + (" + GROUP_COUNT" if problem.is_grouped else ""),
        "pid_m = tl.program_id(0) % grid_m",
        "pid_n = tl.program_id(0) // grid_m",
    ]
    if not problem.is_grouped:
        return [*lines, f"m_start = pid_m * {block_m}", "m_end = M"]
    # A group that starts at row `start` owns pid_m from `start // block_m + group`. The rows after the last group count
    # as one more. Surplus blocks return before they read a weight. Clamps keep invalid offsets inside the tensors.
    max_first_row = problem.spec.row_count - problem.n
    return [
        *lines,
        "group = 0",
        "for first_group in range(0, GROUP_COUNT, 128):",
        "    groups = first_group + tl.arange(0, 128)",
        f"    last_pid_m = tl.load(GROUP_OFFSETS + groups, groups < GROUP_COUNT, 0) // {block_m} + groups",
        "    group += tl.sum(((last_pid_m < pid_m) & (groups < GROUP_COUNT)).to(tl.int32))",
        "is_in_group = group < GROUP_COUNT",
        "m_start = tl.maximum(tl.load(GROUP_OFFSETS + group - 1, group > 0, 0), 0)",
        "m_end = tl.minimum(tl.where(is_in_group, tl.load(GROUP_OFFSETS + group, is_in_group, 0), M), M)",
        f"m_start += tl.maximum(pid_m - group - m_start // {block_m}, 0) * {block_m}",
        f"FIRST_ROW = tl.minimum(tl.maximum(tl.load(FIRST_ROWS + group, is_in_group, 0), 0), {max_first_row})",
        f"if (m_start >= m_end) | (pid_n * {config.block_n} >= FIRST_ROW % {STRIP_ROWS} + {problem.n}):",
        "    return",
    ]


def emit_weight_indices(problem: GemmProblem, config: GemmConfig) -> list[str]:
    """Defines the weight's `first_strip`, `last_strip` and `rows` for `pid_n`, and the output's `out_n`, `n_in_bounds`.

    With several output slices, it also points CODES0, SCALES0 and so on at the slice that contains `pid_n`.
    """
    lines, first_pid_n, n_start = [], 0, 0
    for index, weight in enumerate(problem.output_slices):
        values = {
            "first_row": "FIRST_ROW" if weight.first_row is None else weight.first_row,
            "n_start": n_start,
            "n_end": n_start + weight.row_count,
            "first_pid_n": first_pid_n,
        }
        if index:
            values |= {f"{name.upper()}0": f"{name.upper()}{index}" for name in problem.spec.kernel_tensor_names}
            values = {name: f"tl.where(pid_n >= {first_pid_n}, {value}, {name})" for name, value in values.items()}
        lines += [f"{name} = {value}" for name, value in values.items()]
        first_pid_n, n_start = first_pid_n + weight.count_blocks(config.block_n), n_start + weight.row_count
    return [
        *lines,
        f"first_strip = first_row // {STRIP_ROWS} + (pid_n - first_pid_n) * {config.block_n // STRIP_ROWS}",
        f"last_strip = (first_row + n_end - n_start - 1) // {STRIP_ROWS}",
        f"rows = first_strip * {STRIP_ROWS} + tl.arange(0, {config.block_n})",
        "out_n = (rows - first_row + n_start).to(INDEX_DTYPE)",
        "n_in_bounds = (out_n >= n_start) & (out_n < n_end)",
    ]


def _emit_dot_loop(problem: GemmProblem, config: GemmConfig) -> list[str]:
    """Defines `accumulator0`, and `accumulator1` if gated, as float32 [block_m, block_n]."""
    k, block_m, block_k = problem.spec.column_count, config.block_m, config.block_k
    step_count = ceil_div(k, block_k * config.split_k)
    k_end, permutes_columns = step_count * block_k * config.split_k, _needs_column_permutation(problem)
    precision = f"input_precision={'tf32' if problem.uses_tf32 else 'ieee'!r}"
    x_mask = "(x_rows < m_end)" + (f" & (x_columns + step * {block_k} < {k})" if k_end > k else "")
    prologue, loop, epilogue = [], [f"x = tl.load(x_pointers + step * {block_k}, {x_mask}, 0.0)"], []
    if permutes_columns:
        permuted = f"tl.permute(tl.reshape(x, {(block_k // 16, 2, 4, 2, block_m)}), (0, 2, 1, 3, 4))"
        loop.append(f"x = tl.reshape({permuted}, {(block_k, block_m)})")
    for index in range(1 + problem.is_gated):
        reader, accumulator = _create_reader(problem, config, index, k_end), f"accumulator{index}"
        prologue += [*reader.emit_pointers(), f"{accumulator} = tl.zeros({(config.block_n, block_m)}, tl.float32)"]
        loop += reader.emit_weights(permutes_columns)
        if block_m <= 16 and problem.gpu.capability == 90:
            # Triton fences each `wgmma` that accumulates in place. Scaling the result first leaves one fence per step.
            loop.append(f"{accumulator} += tl.dot(weights, x, {precision}) * 0.5")
            epilogue.append(f"{accumulator} *= 2.0")
        else:
            loop.append(f"{accumulator} = tl.dot(weights, x, {accumulator}, {precision})")
        if row_scales := reader.emit_row_scales():
            prologue.append(f"row_scales{index} = {row_scales}[:, None]")
            epilogue.append(f"{accumulator} *= row_scales{index}")
        epilogue.append(f"{accumulator} = tl.trans({accumulator})")
    return [
        f"k_start = out_split * {step_count * block_k}",
        f"x_rows = (m_start + tl.arange(0, {block_m}))[None, :]",
        f"x_columns = (k_start + tl.arange(0, {block_k}))[:, None]",
        "x_pointers = X + x_rows.to(tl.int64) * X_STRIDE + x_columns",
        *prologue,
        f"for step in range({step_count}):",
        *(f"    {line}" for line in loop),
        *epilogue,
    ]


def _needs_column_permutation(problem: GemmProblem) -> bool:
    # Triton < 3.8 gives each `mma.sync` thread four adjacent columns. Permuting x keeps the weights in registers.
    import triton

    return problem.gpu.uses_mma_sync and problem.dtype != torch.float32 and TorchVersion(triton.__version__) < "3.8"


def _create_reader(problem: GemmProblem, config: GemmConfig, index: int, k_end: int) -> WeightReader:
    decoder_class = PackedHalfDecoder if problem.gpu.is_nvidia and problem.dtype != torch.float32 else Float32Decoder
    return WeightReader(problem.spec, decoder_class(problem.spec.format, problem.dtype), config, index, k_end)


def get_dequantize_grid(problem: GemmProblem, runtime_first_row: int | None = None) -> tuple[int, int, int]:
    grid_k = ceil_div(problem.spec.column_count, DEQUANTIZE_CONFIG.block_k)
    return problem.count_n_blocks(DEQUANTIZE_CONFIG.block_n, runtime_first_row) * grid_k, 1, 1


def emit_dequantize_body(problem: GemmProblem) -> str:
    """Defines `result`, a tile of the [N, K] weight, with its indices `out_n` and `out_k` and the mask `in_bounds`."""
    k, block_k, triton_type = problem.spec.column_count, DEQUANTIZE_CONFIG.block_k, get_triton_type(problem.dtype)
    grid_k = ceil_div(k, block_k)
    reader = _create_reader(problem, DEQUANTIZE_CONFIG, 0, grid_k * block_k)
    row_scales = reader.emit_row_scales()
    lines = [
        f"pid_n = tl.program_id(0) // {grid_k}",
        f"k_start = tl.program_id(0) % {grid_k} * {block_k}",
        "step: tl.constexpr = 0",
        *emit_weight_indices(problem, DEQUANTIZE_CONFIG),
        *reader.emit_pointers(),
        *reader.emit_weights(),
        f"result = (weights * {row_scales}[:, None]).to({triton_type})" if row_scales else "result = weights",
        f"out_k = (k_start + tl.arange(0, {block_k}))[None, :]",
        f"in_bounds = n_in_bounds[:, None] & (out_k < {k})",
        "out_n = out_n[:, None]",
    ]
    return indent_lines(lines)


def create_launcher(
    problem: GemmProblem, config: GemmConfig | None, m: int, runtime_first_row: int | None = None, group_count: int = 0
) -> GemmLauncher:
    """Returns a function that runs the GEMM eagerly. With `config=None`, it dequantizes and calls `torch.mm`."""
    if config is None:
        return _create_dequantize_launcher(problem, runtime_first_row)
    grid = get_gemm_grid(config, problem.count_n_blocks(config.block_n, runtime_first_row), m, group_count)
    gemm, options = build_gemm_kernel(problem, config)[grid], config.launch_options | problem.gpu.launch_options
    if config.split_k == 1:
        return lambda x, tensors, output, row_arguments: gemm(x, *tensors, output, m, *row_arguments, **options)
    size = m * problem.n
    reduce = _build_reduction_kernel(config.split_k, problem.gpu)[ceil_div(size, _REDUCTION_BLOCK_SIZE),]

    def launch(x: torch.Tensor, tensors: Sequence[torch.Tensor], output: torch.Tensor, row_arguments: Any) -> None:
        partial_sums = output.new_empty((config.split_k, size), dtype=torch.float32)
        gemm(x, *tensors, partial_sums, m, *row_arguments, **options)
        reduce(partial_sums, output, size, **problem.gpu.launch_options)

    return launch


def _create_dequantize_launcher(problem: GemmProblem, runtime_first_row: int | None) -> GemmLauncher:
    n, k = problem.n, problem.spec.column_count
    dequantize = _build_dequantize_kernel(problem)[get_dequantize_grid(problem, runtime_first_row)]

    def launch(x: torch.Tensor, tensors: Sequence[torch.Tensor], output: torch.Tensor, row_arguments: Any) -> None:
        weight = x.new_empty((n, k))
        dequantize(*tensors, weight, *row_arguments, **DEQUANTIZE_CONFIG.launch_options, enable_fp_fusion=True)
        torch.mm(x.view(-1, k), weight.T, out=output.view(-1, n))

    return launch


def _list_row_parameters(problem: GemmProblem) -> list[str]:
    """Returns the kernel parameters that select the weight's rows at run time."""
    if problem.is_grouped:
        return ["GROUP_OFFSETS", "FIRST_ROWS", "GROUP_COUNT"]
    return ["FIRST_ROW"] if problem.weight_slices[0].first_row is None else []


@functools.cache
def build_gemm_kernel(problem: GemmProblem, config: GemmConfig) -> Any:
    body = f"""\
    X_STRIDE: tl.constexpr = {problem.spec.column_count}
{emit_gemm_body(problem, config)}
    tl.store(Y + (out_split * M + out_m) * {problem.n} + out_n, result, in_bounds)"""
    parameters = ["X", *problem.weight_parameters, "Y", "M", *_list_row_parameters(problem)]
    return define_kernel("qfx_linear", parameters, body, ["M", "GROUP_COUNT"])


@functools.cache
def _build_dequantize_kernel(problem: GemmProblem) -> Any:
    store = f"    tl.store(Y + out_n * {problem.spec.column_count} + out_k, result, in_bounds)"
    parameters = [*problem.weight_parameters, "Y", *_list_row_parameters(problem)]
    return define_kernel("qfx_dequantize", parameters, f"{emit_dequantize_body(problem)}\n{store}")


@functools.cache
def _build_reduction_kernel(split_k: int, gpu: Gpu) -> Any:
    """Returns a kernel that adds split-K's partial sums in a fixed order, so that results are deterministic."""
    loads = [f"tl.load(PARTIALS + {split} * SIZE.to(INDEX_DTYPE) + index, index < SIZE)" for split in range(split_k)]
    lines = [
        *emit_dependency_wait(gpu),
        f"index = tl.program_id(0).to(INDEX_DTYPE) * {_REDUCTION_BLOCK_SIZE} + tl.arange(0, {_REDUCTION_BLOCK_SIZE})",
        f"tl.store(Y + index, {' + '.join(loads)}, index < SIZE)",
    ]
    return define_kernel("qfx_sum", ["PARTIALS", "Y", "SIZE"], indent_lines(lines), ["SIZE"])
