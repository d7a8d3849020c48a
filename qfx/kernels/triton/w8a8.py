"""GEMMs on 8-bit tensor cores: 8-bit weights and 8-bit activations, each with one scale per row.

A thread's 16 bytes of stored 8-bit codes already form its fragment of the left operand, except that each run of 16
columns is permuted. A dot product does not depend on the column order, so the activations are permuted to match
while they are quantized, and the weight is neither repacked nor decoded. Weights in any other format are requantized
on each call. Throughout, `activations` is "int8" or "fp8".
"""

import functools
import math
from collections.abc import Sequence
from dataclasses import replace

import torch

from ...formats import COLUMN_ALIGNMENT, FORMATS, InnerTensors, WeightSpec
from ...formats.reference import decode_group_tensor
from .autotune import compute_reference, create_cold_cache_trial, create_random_weight, drop_unread_rows
from .config import GemmConfig, GemmProblem, Precision, WeightSlice
from .decoding import Float32Decoder, WeightReader
from .gemm import DEQUANTIZE_CONFIG, emit_dequantize_body, emit_weight_indices, get_dequantize_grid, get_gemm_grid
from .layout import CHUNK_WORDS, STRIP_ROWS, TritonLayout
from .runtime import Gpu, define_kernel, get_gpu, get_launch_context, indent_lines
from .verification import Trial, select_candidate

CODE_DTYPES = {"int8": torch.int8, "fp8": torch.float8_e4m3fn}
_MIN_CAPABILITIES = {"int8": 80, "fp8": 89}
# Adding this to a float32 rounds it to the nearest integer, which is left in the low bits. It runs at the full
# arithmetic rate, unlike a conversion instruction.
_ROUNDING_BIAS = 1.5 * 2**23
_MIN_MAGNITUDE = 2.0**-110  # keeps the scale of an all-zero row, and its reciprocal, normal in float32
# Consecutive blocks cover this many tiles of x before the next weight tile, so both operands stay in the L2 cache.
_GROUP_M = 16

# Triton waits for each integer `wgmma` before it loads the next operands, so int8 needs two blocks per SM, as here.
_DEFAULT_CONFIG = GemmConfig(block_m=128, block_n=128, num_warps=4, num_stages=3)
_LARGE_M_CONFIGS = [GemmConfig(*tile, num_warps=8, num_stages=4) for tile in ((256, 128), (128, 256))]
# With small M, larger tiles would leave SMs idle.
_SMALL_M_CONFIGS = [GemmConfig(*tile, num_warps=4, num_stages=4) for tile in ((64, 128), (128, 64))]

# The M at which each regime is timed, by `is_large_m`. Neither fills its last tile.
TIMED_ROW_COUNTS = {False: 250, True: 2040}
_REQUANTIZE_TRIAL_ROWS = 80
# The loosest tolerance: fp8 tensor cores accumulate below float32 precision, and requantizing may round either way.
_LOW_PRECISION: Precision = "8-bit"


def get_w8a8_unsupported_reason(gpu: Gpu, activations: str) -> str | None:
    capability = _MIN_CAPABILITIES[activations]
    return None if gpu.capability >= capability else f"it needs an NVIDIA GPU from sm_{capability}, not {gpu.name}"


def get_operand_spec(spec: WeightSpec, activations: str) -> WeightSpec:
    """Returns the spec in which the tensor cores read a weight. Any other stored spec must be requantized."""
    return WeightSpec.create(activations, spec.shape, group_size=None)


def quantize_rows(x: torch.Tensor, activations: str) -> tuple[torch.Tensor, torch.Tensor]:
    """Returns the codes of x, padded and permuted as the GEMM reads them, and a float32 scale for each row."""
    scales = _compute_scales(x.float().abs().amax(-1, keepdim=True), activations)
    padded = torch.constant_pad_nd(x, (0, -x.shape[-1] % COLUMN_ALIGNMENT))
    # The stored codes hold each run of 16 columns in the order 0, 8, 1, 9, 2, 10, and so on.
    permuted = padded.unflatten(-1, (-1, 2, 8)).mT.flatten(-3)
    return _round_to_codes(permuted, scales, activations), scales


def compute_weight_scales(spec: WeightSpec, inner_tensors: InnerTensors, activations: str) -> torch.Tensor:
    """Returns row scales in the Triton layout. They cover each group's representable range, so no code is read."""
    scales = decode_group_tensor(spec, inner_tensors, "scales")
    offsets = decode_group_tensor(spec, inner_tensors, "offsets") if spec.format.has_offset else None
    min_level, max_level = spec.format.level_range
    min_level -= spec.format.is_signed  # imported int8 weights may use -128
    low, high = (spec.format.dequantize(level, scales, offsets).abs() for level in (min_level, max_level))
    return _compute_scales(torch.maximum(low, high).amax(1, keepdim=True), activations)


def _get_max_level(activations: str) -> float:
    return float(FORMATS[activations].level_range[1])


def _compute_scales(magnitudes: torch.Tensor, activations: str) -> torch.Tensor:
    return magnitudes.clamp(min=_MIN_MAGNITUDE) / _get_max_level(activations)


def _round_to_codes(values: torch.Tensor, scales: torch.Tensor, activations: str) -> torch.Tensor:
    # Inductor may compute `values` twice and round only the copy that gave `scales`, so levels can exceed the limit.
    limit = _get_max_level(activations)
    levels = (values.float() * scales.reciprocal()).clamp(-limit, limit)
    rounded = (levels + _ROUNDING_BIAS).view(torch.int32) if activations == "int8" else levels
    return rounded.to(CODE_DTYPES[activations])


def emit_w8a8_gemm_body(problem: GemmProblem, config: GemmConfig) -> str:
    """Returns a kernel body that reads X and X_SCALES (from `quantize_rows`), M and `problem.weight_parameters`.

    It defines `result`, a float32 [block_m, block_n], with its indices `out_m` and `out_n` and the mask `in_bounds`.
    """
    spec, block_m, block_n, block_k = problem.spec, config.block_m, config.block_n, config.block_k
    readers = [_create_reader(spec, config, index) for index in range(1 + problem.is_gated)]
    stacked_n, accumulator_type = block_n * len(readers), "tl.int32" if spec.format_name == "int8" else "tl.float32"
    loop = [f"x = tl.load(x_pointers + step * {block_k})"]
    for reader in readers:
        loop += [*reader.emit_words(), f"words{reader.index} = tl.reshape(words, {(block_n, block_k // 4)})"]
    # The gate and up tiles are stacked, since Triton waits for each integer `tl.dot` separately.
    stacked = f"tl.reshape(tl.permute(tl.join(words0, words1), (2, 0, 1)), {(stacked_n, block_k // 4)})"
    unstacked = f"tl.split(tl.permute(tl.reshape(output, {(2, block_n, block_m)}), (1, 2, 0)))"
    loop += [
        f"words = {stacked if problem.is_gated else 'words0'}",
        *(f"byte{index} = (words >> {8 * index}).to(tl.int8)" for index in range(4)),
        f"weights = tl.reshape(tl.join(tl.join(byte0, byte2), tl.join(byte1, byte3)), {(stacked_n, block_k)})",
        f"accumulator = tl.dot(weights.to(x.dtype, bitcast=True), x, accumulator, out_dtype={accumulator_type})",
    ]
    lines = [
        f"group_blocks = {_GROUP_M * problem.count_n_blocks(block_n)}",
        f"first_pid_m = tl.program_id(0) // group_blocks * {_GROUP_M}",
        f"group_size_m = tl.minimum((M + {block_m - 1}) // {block_m} - first_pid_m, {_GROUP_M})",
        "pid_n = tl.program_id(0) % group_blocks // group_size_m",
        f"m_start = (first_pid_m + tl.program_id(0) % group_blocks % group_size_m) * {block_m}",
        f"out_m = (m_start + tl.arange(0, {block_m})).to(INDEX_DTYPE)",
        *emit_weight_indices(problem, config),
        "k_start: tl.constexpr = 0",
        *(line for reader in readers for line in reader.emit_pointers()),
        "x_rows = tl.minimum(out_m, M - 1)[None, :]",
        f"x_pointers = X + x_rows * {spec.padded_column_count} + tl.arange(0, {block_k})[:, None]",
        f"accumulator = tl.zeros({(stacked_n, block_m)}, {accumulator_type})",
        f"for step in range({spec.padded_column_count // block_k}):",
        *(f"    {line}" for line in loop),
        "output = accumulator.to(tl.float32)",
        f"output0, output1 = {unstacked}" if problem.is_gated else "output0 = output",
        "x_scales = tl.load(X_SCALES + x_rows)",
    ]
    for index, reader in enumerate(readers):
        lines.append(f"output{index} = output{index} * {reader.emit_row_scales()}[:, None] * x_scales")
    if problem.is_gated:  # the sigmoid as a squared rsqrt: the division in `tl.sigmoid` spills in the widest tile
        lines.append(f"sigmoid_root = tl.rsqrt(1.0 + tl.exp2(output0 * {-1 / math.log(2)}))")
        lines.append("output0 = output0 * sigmoid_root * sigmoid_root * output1")
    lines += [
        "result = tl.trans(output0)",
        "out_m = out_m[:, None]",
        "in_bounds = (out_m < M) & n_in_bounds[None, :]",
        "out_n = out_n[None, :]",
    ]
    return indent_lines(lines)


def emit_requantize_body(problem: GemmProblem, target: WeightSpec) -> str:
    """Returns a kernel body that reads `problem.weight_parameters` and SCALES1, the row scales of `target`.

    It defines `result`, a tile of `target`'s codes as [strips, words], with `out_strip`, `out_word` and `in_bounds`.
    """
    reader, limit = _create_reader(target, DEQUANTIZE_CONFIG, 1), _get_max_level(target.format_name)
    strip_count, word_count = reader.strip_count, reader.chunk_count * CHUNK_WORDS
    encodings = {
        "int8": f"(levels + {_ROUNDING_BIAS}).to(tl.int32, bitcast=True) & 255",
        "fp8": "levels.to(tl.float8e4nv).to(tl.uint8, bitcast=True).to(tl.int32)",
    }
    # The axes are strip, row // 8, row % 8, chunk, half of the chunk, column // 8, lane % 4 and column % 2.
    fragment_shape = (strip_count, 2, 8, reader.chunk_count, 2, 2, 4, 2)
    lines = [
        f"levels = result.to(tl.float32) * (1.0 / {reader.emit_row_scales()})[:, None]",
        f"levels = tl.minimum(tl.maximum(levels, {-limit}), {limit})",
        f"codes = tl.reshape({encodings[target.format_name]}, {fragment_shape})",
        "even, odd = tl.split(tl.permute(codes, (0, 3, 2, 6, 1, 4, 7, 5)))",
        "low, high = tl.split(even | (odd << 8))",
        f"result = tl.reshape(low | (high << 16), {(strip_count, word_count)})",
        f"out_strip = (first_strip + tl.arange(0, {strip_count})).to(INDEX_DTYPE)[:, None]",
        f"out_word = (k_start * 4 + tl.arange(0, {word_count}))[None, :]",
        f"in_bounds = (out_strip <= last_strip) & (out_word < {target.padded_column_count * 4})",
    ]
    return f"{emit_dequantize_body(problem)}\n{indent_lines(lines)}"


def _create_reader(spec: WeightSpec, config: GemmConfig, index: int) -> WeightReader:
    """Returns a reader for words and row scales. Its decoder only has to leave the scales unchanged."""
    return WeightReader(spec, Float32Decoder(spec.format, torch.float32), config, index)


def select_w8a8_config(problem: GemmProblem, is_large_m: bool, device: torch.device) -> GemmConfig:
    """Returns the fastest config that agrees with the reference, or raises `NoValidKernelError`."""
    problem, m, activations = drop_unread_rows(problem), TIMED_ROW_COUNTS[is_large_m], problem.spec.format_name
    return select_candidate(
        f"a {problem.dtype} matmul with {activations} activations, M={m}, N={problem.n}, K={problem.spec.column_count}",
        _list_configs(problem, is_large_m),
        functools.partial(_create_w8a8_trial, problem, m, device),
        device,
        problem.dtype if activations == "int8" else _LOW_PRECISION,
        is_timed=True,
        get_source=lambda config: f"{config}{emit_w8a8_gemm_body(problem, config)}",
    )


def _list_configs(problem: GemmProblem, is_large_m: bool) -> list[GemmConfig]:
    """Returns the candidates in order of preference. A gated GEMM divides `block_n` between its two weights."""
    configs = []
    for config in (_DEFAULT_CONFIG, *(_LARGE_M_CONFIGS if is_large_m else _SMALL_M_CONFIGS)):
        block_n = config.block_n // (1 + problem.is_gated)
        if problem.is_gated and block_n < STRIP_ROWS * config.num_warps:
            continue  # a thread must hold the same rows of both weights, so each warp needs a strip of each
        block_k = math.gcd(config.block_k, problem.spec.padded_column_count)  # so that no load needs a mask
        max_stages = problem.gpu.shared_bytes // (block_k * (config.block_m + config.block_n))
        configs.append(replace(config, block_n=block_n, block_k=block_k, num_stages=min(config.num_stages, max_stages)))
    return configs


def _create_w8a8_trial(problem: GemmProblem, m: int, device: torch.device) -> Trial[GemmConfig]:
    generator, activations = torch.Generator(device).manual_seed(0), problem.spec.format_name
    x = torch.randn(m, problem.spec.column_count, dtype=torch.float32, device=device, generator=generator)
    codes, scales = quantize_rows(x, activations)
    weights = [create_random_weight(weight.spec, generator) for weight in problem.weight_slices]
    reference = compute_reference(problem, _round_to_codes(x, scales, activations).float() * scales, weights)

    def run_config(config: GemmConfig, weight_copies: Sequence[Sequence[torch.Tensor]]) -> torch.Tensor:
        store = f"    tl.store(Y + out_m * {problem.n} + out_n, result, in_bounds)"
        parameters = ["X", "X_SCALES", *problem.weight_parameters, "Y", "M"]
        kernel = define_kernel("qfx_w8a8", parameters, f"{emit_w8a8_gemm_body(problem, config)}\n{store}", ["M"])
        launch = kernel[get_gemm_grid(config, problem.count_n_blocks(config.block_n), m)]
        output = x.new_full((m, problem.n), torch.nan, dtype=problem.dtype)
        with get_launch_context(device):
            for copy in weight_copies:
                launch(codes, scales, *copy, output, m, **config.launch_options, enable_fp_fusion=True)
        return output

    return create_cold_cache_trial(reference, run_config, [tensor for weight in weights for tensor in weight.values()])


def verify_requantize(spec: WeightSpec, activations: str, dtype: torch.dtype, device: torch.device) -> None:
    """Raises `NoValidKernelError` unless the requantize kernel for `spec` agrees with the reference."""
    spec = replace(spec, shape=(_REQUANTIZE_TRIAL_ROWS, spec.column_count))
    problem = GemmProblem((WeightSlice(spec, spec.row_count, 0),), dtype, get_gpu(device))
    target = get_operand_spec(spec, activations)
    description = f"requantizing a {dtype} {spec.format_name} weight with K={spec.column_count} to {activations}"
    create_trial = functools.partial(_create_requantize_trial, problem, target, device)
    select_candidate(description, (emit_requantize_body(problem, target),), create_trial, device, _LOW_PRECISION)


def _create_requantize_trial(problem: GemmProblem, target: WeightSpec, device: torch.device) -> Trial[str]:
    spec, layout, rows = problem.spec, TritonLayout(), torch.arange(target.row_count, device=device)
    inner_tensors = create_random_weight(spec, torch.Generator(device).manual_seed(0))
    scales = compute_weight_scales(spec, inner_tensors, target.format_name)
    row_scales = layout.gather_rows("scales", scales, rows)
    weight = layout.decode_rows(spec, inner_tensors, rows, problem.dtype)

    def compute_output(body: str) -> torch.Tensor:
        zeros = inner_tensors["codes"].new_zeros(target.get_canonical_shape("codes"))
        codes = layout.pack_tensor(target, "codes", zeros)
        store = f"    tl.store(Y + out_strip * {codes.stride(0)} + out_word, result, in_bounds)"
        kernel = define_kernel("qfx_requantize", [*problem.weight_parameters, "SCALES1", "Y"], f"{body}\n{store}")
        launch = kernel[get_dequantize_grid(problem)]
        with get_launch_context(device):
            launch(*inner_tensors.values(), scales, codes, **DEQUANTIZE_CONFIG.launch_options, enable_fp_fusion=True)
        return layout.decode_rows(target, {"codes": codes, "scales": scales}, rows, torch.float32)

    return Trial(_round_to_codes(weight, row_scales, target.format_name).float() * row_scales, compute_output)
