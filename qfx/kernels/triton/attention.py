"""Attention for one query per sequence over a preallocated KV cache, with RoPE and the cache write inside it.

As in flash decoding, a block computes the query heads of one KV head over one split of the cache: every
`split_count`-th tile of positions. It loads only the positions that the mask selects, so the launch is the same at
every sequence length. A second kernel combines the splits in a fixed order.
"""

import functools
import math
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from ...formats.spec import ceil_div
from .ptx import emit_dependency_wait
from .runtime import Gpu, define_kernel, get_triton_type, indent_lines

_MAX_SPLIT_COUNT = 32
_MIN_DOT_SIZE = 16
# `debug` keeps the assertion on `position`.
_COMPILE_OPTIONS = {"num_warps": 4, "num_stages": 2, "debug": True, "sanitize_overflow": False}


class AttentionInputs(NamedTuple):
    """Every tensor but `position` is 4-D, with a contiguous last axis. The last five may be None."""

    query: torch.Tensor  # [batch, heads, 1, head_dim]
    keys: torch.Tensor  # [batch, kv_heads, capacity, head_dim]
    values: torch.Tensor
    mask: torch.Tensor  # bool [batch, 1, 1, capacity]
    new_key: Any = None  # [batch, kv_heads, 1, head_dim], stored at `position` before attending
    new_value: Any = None
    position: Any = None  # int64 [1]
    cos: Any = None  # [batch, 1, 1, head_dim]; rotates `query` and `new_key`
    sin: Any = None


@dataclass(frozen=True)
class AttentionProblem:
    head_count: int
    kv_head_count: int
    head_dim: int
    scale: float
    dtype: torch.dtype
    gpu: Gpu
    writes_cache: bool
    has_rope: bool

    @property
    def padded_head_dim(self) -> int:
        return max(_MIN_DOT_SIZE, 1 << (self.head_dim - 1).bit_length())

    @property
    def block_positions(self) -> int:
        """The cache positions per tile, such that a tile of keys takes at most 16 KB."""
        return min(64, (16 << 10) // (self.padded_head_dim * self.dtype.itemsize))


def launch_attention(problem: AttentionProblem, inputs: AttentionInputs) -> torch.Tensor:
    """Returns a contiguous [batch, heads, 1, head_dim]."""
    batch_size, _, capacity, _ = inputs.keys.shape
    block_count = batch_size * problem.kv_head_count
    blocks_per_head = ceil_div(2 * problem.gpu.sm_count, block_count)  # for two blocks per SM
    split_count = min(ceil_div(capacity, problem.block_positions), blocks_per_head, _MAX_SPLIT_COUNT)
    output = inputs.query.new_empty(inputs.query.shape)
    # Each split's weighted sum of values, then its maximum score, its softmax denominator and padding.
    partials = output.new_empty((*output.shape[:2], split_count, problem.head_dim + 4), dtype=torch.float32)
    tensors = [tensor for tensor in inputs if tensor is not None]
    strides = [getattr(inputs, name).stride(axis) for name, axis in _list_strides(problem)]
    options = problem.gpu.launch_options | _COMPILE_OPTIONS
    split_kernel, combine_kernel = _build_kernels(problem)
    split_kernel[block_count, split_count](*tensors, *strides, partials, capacity, **options)
    combine_kernel[batch_size * problem.head_count,](partials, output, split_count, **options)
    return output


@functools.cache
def get_attention_source(problem: AttentionProblem) -> str:
    return _emit_split_body(problem) + _emit_combine_body(problem)


@functools.cache
def _build_kernels(problem: AttentionProblem) -> tuple[Any, Any]:
    strides = [f"{name}_stride{axis}" for name, axis in _list_strides(problem)]
    parameters = [name.upper() for name in (*_list_tensor_names(problem), *strides, "partials", "capacity")]
    combine_parameters = ["PARTIALS", "OUTPUT", "SPLIT_COUNT"]
    return (
        define_kernel("qfx_attention", parameters, _emit_split_body(problem), ["CAPACITY", "MASK_STRIDE0"]),
        define_kernel("qfx_combine_attention", combine_parameters, _emit_combine_body(problem), ["SPLIT_COUNT"]),
    )


def _list_tensor_names(problem: AttentionProblem) -> list[str]:
    names = ["query", "keys", "values", "mask"] + ["new_key", "new_value", "position"] * problem.writes_cache
    return names + ["cos", "sin"] * problem.has_rope


def _list_strides(problem: AttentionProblem) -> list[tuple[str, int]]:
    """Returns the (tensor name, axis) of each stride that the kernel takes."""
    axis_counts = {"keys": 3, "values": 3, "query": 2, "new_key": 2, "new_value": 2, "position": 0}
    return [(name, axis) for name in _list_tensor_names(problem) for axis in range(axis_counts.get(name, 1))]


def _emit_token_load(problem: AttentionProblem, name: str, head: str, is_rotated: bool) -> list[str]:
    """Defines `name` as the new token's [heads, head_dim]. With `is_rotated`, it applies RoPE."""
    parameter = name.upper()
    lines = [
        f"row = {parameter} + batch * {parameter}_STRIDE0 + {head} * {parameter}_STRIDE1",
        f"{name} = tl.load(row + dim, dim_mask, 0.0)",
    ]
    rotated = f"{name}.to(tl.float32) * cos + tl.load(row + paired_dim, dim_mask, 0.0).to(tl.float32) * sin"
    return lines + [f"{name} = ({rotated}).to({get_triton_type(problem.dtype)})"] * is_rotated


def _emit_split_body(problem: AttentionProblem) -> str:
    head_dim, block_positions = problem.head_dim, problem.block_positions
    group_size = problem.head_count // problem.kv_head_count
    block_heads = max(_MIN_DOT_SIZE, 1 << (group_size - 1).bit_length())
    lines = [
        *emit_dependency_wait(problem.gpu),
        f"batch = (tl.program_id(0) // {problem.kv_head_count}).to(tl.int64)",
        f"kv_head = (tl.program_id(0) % {problem.kv_head_count}).to(tl.int64)",
        "split, split_count = tl.program_id(1), tl.num_programs(1)",
        f"dim = tl.arange(0, {problem.padded_head_dim})[None, :]",
        f"dim_mask = dim < {head_dim}",
        f"group_index = tl.arange(0, {block_heads})",
        f"head = kv_head * {group_size} + tl.minimum(group_index, {group_size - 1})",
        "KEYS += batch * KEYS_STRIDE0 + kv_head * KEYS_STRIDE1",
        "VALUES += batch * VALUES_STRIDE0 + kv_head * VALUES_STRIDE1",
        "MASK += batch * MASK_STRIDE0",
    ]
    if problem.has_rope:
        lines += [
            f"paired_dim = tl.where(dim < {head_dim // 2}, dim + {head_dim // 2}, dim - {head_dim // 2})",
            "cos = tl.load(COS + batch * COS_STRIDE0 + dim, dim_mask, 0.0).to(tl.float32)",
            "sin = tl.load(SIN + batch * SIN_STRIDE0 + dim, dim_mask, 0.0).to(tl.float32)",
            f"sin = tl.where(dim < {head_dim // 2}, -sin, sin)",
        ]
    lines += _emit_token_load(problem, "query", "head[:, None]", problem.has_rope)
    lines += [
        f"max_score = tl.full(({block_heads},), {torch.finfo(torch.float32).min!r}, tl.float32)",
        f"denominator = tl.zeros(({block_heads},), tl.float32)",
        f"output = tl.zeros({(block_heads, problem.padded_head_dim)}, tl.float32)",
    ]
    score_scale = problem.scale * math.log2(math.e)
    loop = [
        f"positions = start + tl.arange(0, {block_positions})",
        "is_attended = tl.load(MASK + positions, positions < CAPACITY, 0) != 0",
    ]
    if problem.writes_cache:
        # Split 0 takes the new token from registers and no block loads it, so none has to wait for the store.
        lines += [
            "position = tl.load(POSITION)",
            "position = tl.where(position < 0, position + CAPACITY, position)",
            *_emit_token_load(problem, "new_key", "kv_head", problem.has_rope),
            *_emit_token_load(problem, "new_value", "kv_head", False),
            "is_in_range = (position >= 0) & (position < CAPACITY)",
            'tl.device_assert(is_in_range, "position is out of range for the KV cache")',
            "if is_in_range & (split == 0):",
            "    tl.store(KEYS + position * KEYS_STRIDE2 + dim, new_key, dim_mask)",
            "    tl.store(VALUES + position * VALUES_STRIDE2 + dim, new_value, dim_mask)",
            "    if tl.load(MASK + position) != 0:",
            f"        max_score = tl.sum(query.to(tl.float32) * new_key.to(tl.float32), 1) * {score_scale!r}",
            "        denominator += 1.0",
            "        output += new_value.to(tl.float32)",
        ]
        loop.append("is_attended &= positions != position")
    for name in ("KEYS", "VALUES"):
        address = f"{name} + positions.to(tl.int64)[:, None] * {name}_STRIDE2 + dim"
        loop.append(f"{name.lower()} = tl.load({address}, is_attended[:, None] & dim_mask, 0.0)")
    loop += [
        f"scores = tl.dot(query, tl.trans(keys), input_precision='ieee') * {score_scale!r}",
        "scores = tl.where(is_attended[None, :], scores, float('-inf'))",
        "new_max_score = tl.maximum(max_score, tl.max(scores, 1))",
        "numerators, correction = tl.exp2(scores - new_max_score[:, None]), tl.exp2(max_score - new_max_score)",
        "output = tl.dot(numerators.to(values.dtype), values, output * correction[:, None], input_precision='ieee')",
        "denominator, max_score = denominator * correction + tl.sum(numerators, 1), new_max_score",
    ]
    lines += [
        f"for start in range(split * {block_positions}, CAPACITY, split_count * {block_positions}):",
        *(f"    {line}" for line in loop),
        f"partial = PARTIALS + ((batch * {problem.head_count} + head) * split_count + split) * {head_dim + 4}",
        f"tl.store(partial[:, None] + dim, output, (group_index < {group_size})[:, None] & dim_mask)",
        f"tl.store(partial + {head_dim}, max_score, group_index < {group_size})",
        f"tl.store(partial + {head_dim + 1}, denominator, group_index < {group_size})",
    ]
    return indent_lines(lines)


def _emit_combine_body(problem: AttentionProblem) -> str:
    head_dim = problem.head_dim
    lines = [
        *emit_dependency_wait(problem.gpu),
        "row = tl.program_id(0).to(tl.int64)",
        f"split, dim = tl.arange(0, {_MAX_SPLIT_COUNT}), tl.arange(0, {problem.padded_head_dim})",
        f"partial = PARTIALS + (row * SPLIT_COUNT + split) * {head_dim + 4}",
        f"output = tl.load(partial[:, None] + dim, (split < SPLIT_COUNT)[:, None] & (dim < {head_dim}), 0.0)",
        f"max_score = tl.load(partial + {head_dim}, split < SPLIT_COUNT, float('-inf'))",
        f"denominator = tl.load(partial + {head_dim + 1}, split < SPLIT_COUNT, 0.0)",
        "correction = tl.exp2(max_score - tl.max(max_score))",
        "denominator = tl.sum(denominator * correction)",
        "# A row that the mask hides entirely gives zeros, as in ATen.",
        "result = tl.sum(output * correction[:, None], 0) / tl.where(denominator == 0, 1.0, denominator)",
        f"tl.store(OUTPUT + row * {head_dim} + dim, result, dim < {head_dim})",
    ]
    return indent_lines(lines)
