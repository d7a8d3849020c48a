"""`GemmProblem`, `GemmConfig`, and the heuristics that choose candidate configs for a problem."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, Literal

import torch

from ...formats import WeightSpec
from ...formats.spec import ceil_div
from .layout import STRIP_ROWS
from .runtime import Gpu, get_gpu

# One value of M in each regime (a range of M that shares a kernel), for checks. Dynamo specializes on M = 1.
REGIME_ROW_COUNTS = (1, 13, 70, 130, 520)

MAX_SPLIT_K_ROWS = 128
MAX_FUSED_ROWS = 512
MAX_DEQUANTIZED_ELEMENTS = 1 << 28  # the float copy of an output head would take gigabytes
_MAX_SPLIT_K = 16
_MIN_COLUMNS_PER_SPLIT = 256
_MIN_OCCUPANCY = 0.9  # blocks per SM, from which a launch counts as filling the GPU
_MAX_STATIC_SHARED_BYTES = 47 << 10  # the limit is 48 KB per block; Triton's own allocations take the rest

type Precision = torch.dtype | Literal["tf32", "8-bit"]


@dataclass(frozen=True)
class WeightSlice:
    """A range of rows of a weight."""

    spec: WeightSpec
    row_count: int
    first_row: int | None  # None if it is a kernel argument

    def count_blocks(self, block_n: int, runtime_first_row: int | None = None) -> int:
        """Counts blocks from the strip boundary before the first row. Assumes the worst case if that row is unknown."""
        first_row = runtime_first_row if self.first_row is None else self.first_row
        return ceil_div(self.row_count + (STRIP_ROWS - 1 if first_row is None else first_row % STRIP_ROWS), block_n)


@dataclass(frozen=True)
class RmsNorm:
    """`x * rsqrt(mean(x * x) + epsilon) * gamma`. With `has_unit_offset`, the last factor is `1 + gamma`."""

    epsilon: float
    has_unit_offset: bool


@dataclass(frozen=True)
class GemmProblem:
    """`x @ W.T` for each W in `weight_slices`, concatenated along N. The slices have the same format and K."""

    weight_slices: tuple[WeightSlice, ...]
    dtype: torch.dtype
    gpu: Gpu
    is_grouped: bool = False  # each group of x's rows has its own first weight row; see `GroupedGemmOffsets`
    is_gated: bool = False  # the result is silu(x @ W0.T) * (x @ W1.T)
    uses_tf32: bool = False
    norm: RmsNorm | None = None  # applied to x, which must have one row; its weight is the parameter GAMMA

    @property
    def spec(self) -> WeightSpec:
        return self.weight_slices[0].spec

    @property
    def precision(self) -> Precision:
        return "tf32" if self.uses_tf32 else self.dtype

    @property
    def output_slices(self) -> tuple[WeightSlice, ...]:
        """The slices that have their own columns in the result."""
        return self.weight_slices[:1] if self.is_gated else self.weight_slices

    @property
    def n(self) -> int:
        return sum(weight.row_count for weight in self.output_slices)

    @property
    def weight_parameters(self) -> list[str]:
        """The kernel's parameter names for the weights, such as CODES0, SCALES0, CODES1 and SCALES1."""
        indices, names = range(len(self.weight_slices)), self.spec.kernel_tensor_names
        return [f"{name.upper()}{index}" for index in indices for name in names] + (["GAMMA"] if self.norm else [])

    def count_n_blocks(self, block_n: int, runtime_first_row: int | None = None) -> int:
        return sum(weight.count_blocks(block_n, runtime_first_row) for weight in self.output_slices)


@dataclass(frozen=True)
class GemmConfig:
    """A block computes a [block_m, block_n] tile over one of `split_k` ranges of K, in steps of `block_k` columns."""

    block_m: int
    block_n: int = 64
    block_k: int = 128
    split_k: int = 1
    num_warps: int = 4
    num_stages: int = 3
    is_gemv: bool = False  # selects gemv.py's kernel, where `block_k` and `num_stages` apply to each warp

    @property
    def launch_options(self) -> dict[str, Any]:
        return {"num_warps": self.num_warps, "num_stages": 1 if self.is_gemv else self.num_stages}

    @property
    def staged_row_bytes(self) -> int:
        """The GEMV's row stride for x in shared memory. The padding avoids bank conflicts in `ldmatrix`."""
        return 2 * self.block_k + 16

    def get_shared_bytes(self, problem: GemmProblem) -> int:
        """Returns the GEMV's exact use (partial sums reuse x's buffer), or an estimate slightly above `tl.dot`'s."""
        weight_rows = self.block_n * (1 + problem.is_gated)
        if self.is_gemv:
            return self.num_warps * self.block_m * max(self.staged_row_bytes, 4 * weight_rows)
        column_bytes = weight_rows * (problem.spec.format.bits + 1) // 8 + self.block_m * problem.dtype.itemsize
        return self.num_stages * self.block_k * column_bytes


def is_tf32_enabled(dtype: torch.dtype, device: torch.device) -> bool:
    return dtype == torch.float32 and get_gpu(device).has_tf32 and torch.backends.cuda.matmul.fp32_precision == "tf32"


def list_candidates(
    problem: GemmProblem, m: Any, guard: Callable[[Any], bool], is_aligned: bool
) -> list[GemmConfig | None]:
    """Returns the configs for `m` rows of x, in order of preference. None means dequantize, then call `torch.mm`.

    `m` may be symbolic: `guard` evaluates a condition on it and guards the graph on the result. A branch inside the
    kernel would double its register use. `is_aligned` is whether all operand addresses are multiples of 16 bytes.
    """
    dot = choose_dot_config(problem, m, guard)
    if not (is_aligned and has_gemv(problem.spec, problem.dtype, problem.gpu) and guard(m <= 16)):
        return [] if problem.norm else [dot]
    gemv = _choose_gemv_config(problem, 1 if m == 1 and not problem.is_grouped else 16)
    if problem.norm or dot is None:
        return [gemv]
    # With small N, only split-K launches enough blocks to fill the GPU.
    gemv_blocks, dot_blocks = (problem.count_n_blocks(config.block_n, 0) * config.split_k for config in (gemv, dot))
    return [dot, gemv] if gemv_blocks < _MIN_OCCUPANCY * problem.gpu.sm_count <= dot_blocks else [gemv, dot]


def has_gemv(spec: WeightSpec, dtype: torch.dtype, gpu: Gpu) -> bool:
    # The GEMV needs `mma.sync`, and rows of x that are whole 16-byte vectors.
    return gpu.is_nvidia and dtype != torch.float32 and spec.column_count % 8 == 0


def _choose_gemv_config(problem: GemmProblem, block_m: int) -> GemmConfig:
    # Every block reads all of x, so for block_m > 1 a block takes two strips, if that still fills the GPU.
    fills_gpu = problem.count_n_blocks(2 * STRIP_ROWS, 0) >= _MIN_OCCUPANCY * problem.gpu.sm_count
    block_n = STRIP_ROWS * (2 if block_m > 1 and not problem.is_gated and fills_gpu else 1)
    # For block_m > 1, a second stage takes so many registers that an SM holds only one block.
    config = GemmConfig(block_m, block_n, block_k=128, num_warps=8, num_stages=2 if block_m == 1 else 1, is_gemv=True)
    return constrain_gemv_config(problem, config)


def constrain_gemv_config(problem: GemmProblem, config: GemmConfig) -> GemmConfig:
    """Makes `block_k` whole groups and a divisor of K, and drops warps that are idle or exceed static shared memory."""
    spec, k = problem.spec, problem.spec.padded_column_count
    config = replace(config, block_k=math.gcd(max(config.block_k, 0 if spec.has_row_scales else spec.group_size), k))
    while config.num_warps > 1 and (
        config.num_warps * config.block_k >= 2 * k or config.get_shared_bytes(problem) > _MAX_STATIC_SHARED_BYTES
    ):
        config = replace(config, num_warps=config.num_warps // 2)
    return config


def choose_dot_config(problem: GemmProblem, m: Any, guard: Callable[[Any], bool]) -> GemmConfig | None:
    """Returns the config of the `tl.dot` kernel, or None if dequantizing and calling `torch.mm` is faster.

    These cases are known to spill registers, as `bench.machine_code` reports:
    - float32 with M <= 128, on gfx1100 and gfx1201.
    - int8 in groups of 32 with 16 < M <= 128, on sm_89 with Triton 3.6.
    """
    spec, gpu = problem.spec, problem.gpu
    uses_tensor_cores = problem.dtype != torch.float32 or problem.uses_tf32
    can_dequantize = not problem.is_grouped and problem.n * spec.column_count <= MAX_DEQUANTIZED_ELEMENTS
    if guard(m <= 16):
        would_spill = 100 <= gpu.capability < 120 and spec.group_size != 128
        config, blocks_per_sm = GemmConfig(block_m=16, block_k=128 if would_spill else 256, num_stages=4), 2
    elif not guard(m > MAX_SPLIT_K_ROWS):
        config, blocks_per_sm = GemmConfig(block_m=64, block_n=128, num_warps=8, num_stages=4), 1
    elif can_dequantize and (not uses_tensor_cores or guard(m > MAX_FUSED_ROWS)):
        return None
    else:
        config, blocks_per_sm = GemmConfig(block_m=128, block_n=128, block_k=64, num_warps=8, num_stages=4), 0
    if problem.dtype == torch.float32:
        config = GemmConfig(block_m=16, block_k=64)
    if config.block_m > 16 and (gpu.uses_mma_sync or not gpu.is_nvidia):
        config = replace(config, block_m=64, block_k=64, num_warps=4)  # more warps would decode the same weights twice
    if not gpu.is_nvidia:
        config = replace(config, num_stages=2)  # AMD GPUs have 64 KB of shared memory
    if not gpu.is_nvidia and gpu.warp_size == 32:  # larger tiles exceed RDNA's 256 registers
        block_m = 16 if spec.group_size == 128 else min(config.block_m, 32)
        config = GemmConfig(block_m, block_n=32, block_k=64, num_warps=2, num_stages=1)
    return constrain_dot_config(problem, replace(config, split_k=_choose_split_k(problem, config, blocks_per_sm)))


def get_max_split_k(problem: GemmProblem) -> int:
    # A grouped GEMM launches enough blocks without split-K.
    return 1 if problem.is_grouped else max(1, min(_MAX_SPLIT_K, problem.spec.column_count // _MIN_COLUMNS_PER_SPLIT))


def _choose_split_k(problem: GemmProblem, config: GemmConfig, blocks_per_sm: int) -> int:
    """Returns the power-of-two split-K factor that launches about `blocks_per_sm` blocks per SM."""
    split_k, max_split_k, block_count = 1, get_max_split_k(problem), problem.count_n_blocks(config.block_n, 0)
    while 2 * split_k <= max_split_k and block_count * split_k < 0.7 * blocks_per_sm * problem.gpu.sm_count:
        split_k *= 2
    return split_k


def constrain_dot_config(problem: GemmProblem, config: GemmConfig) -> GemmConfig:
    """Adjusts `block_k` and `num_stages` for whole groups, 128-bit loads, the size of K and the shared memory limit."""
    spec, gpu = problem.spec, problem.gpu
    thread_count = config.num_warps * gpu.warp_size
    full_load_columns = 128 * thread_count // (config.block_n * spec.format.bits)
    min_block_k = max(64, full_load_columns, 0 if spec.has_row_scales else spec.group_size)
    config = replace(config, block_k=max(config.block_k, min_block_k))
    while config.block_k > min_block_k and (
        config.block_k >= 2 * spec.column_count or config.get_shared_bytes(problem) > gpu.shared_bytes
    ):
        config = replace(config, block_k=config.block_k // 2)
    # With exactly one word of scales per thread, Triton 3.8 sends the decoded weights through shared memory.
    has_float_group_scales = spec.scale_dtype.is_floating_point and not spec.has_row_scales
    is_one_word_per_thread = config.block_n * config.block_k == 2 * thread_count * spec.group_size
    if gpu.uses_mma_sync and problem.dtype != torch.float32 and has_float_group_scales and is_one_word_per_thread:
        config = replace(config, block_k=config.block_k // 2 if config.block_k > min_block_k else config.block_k * 2)
    while config.num_stages > 1 and config.get_shared_bytes(problem) > gpu.shared_bytes:
        config = replace(config, num_stages=config.num_stages - 1)
    return config
