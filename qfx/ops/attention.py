"""The attention ops: `qfx::attend` for the C++ kernels, and two single-query ops for the Triton kernel."""

from functools import partial
from typing import Any

import torch

from ..kernels.triton.attention import AttentionInputs, AttentionProblem, get_attention_source, launch_attention
from ..kernels.triton.runtime import get_gpu, get_launch_context
from ..kernels.triton.verification import NoValidKernelError, Trial, select_candidate
from .library import define_op

CPU_FLASH_ATTENTION = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu.default


def _run_flash(query: Any, key: Any, value: Any, mask: Any, is_causal: bool, scale: float, order: list[int]) -> Any:
    output = CPU_FLASH_ATTENTION(query, key, value, is_causal=is_causal, attn_mask=mask, scale=scale)[0]
    return torch.empty_permuted(output.shape, order, dtype=output.dtype, device=output.device).copy_(output)


def _run_single_query(scale: float, *tensors: Any) -> torch.Tensor:
    inputs = AttentionInputs(*tensors)
    query, keys = inputs.query, inputs.keys
    batch_size, head_count, _, head_dim = query.shape
    broadcast_inputs = {
        name: tensor.expand(batch_size, 1, 1, size)
        for name, size in (("mask", keys.shape[2]), ("cos", head_dim), ("sin", head_dim))
        if (tensor := getattr(inputs, name)) is not None
    }
    inputs = inputs._replace(**broadcast_inputs)
    if not keys.numel() or any(tensor is not None and tensor.stride(-1) != 1 for tensor in inputs):
        return _compute_reference(scale, inputs)
    features = inputs.position is not None, inputs.cos is not None
    problem = AttentionProblem(
        head_count, keys.shape[1], head_dim, scale, query.dtype, get_gpu(query.device), *features
    )
    description = f"{query.dtype} decode attention with head_dim={head_dim}"
    create_trial = partial(_create_trial, problem, query.device)
    try:
        select_candidate(description, (get_attention_source(problem),), create_trial, query.device, query.dtype)
    except NoValidKernelError:
        return _compute_reference(scale, inputs)
    with get_launch_context(query.device):
        return launch_attention(problem, inputs)


def _compute_reference(scale: float, inputs: AttentionInputs) -> torch.Tensor:
    query, new_key = inputs.query, inputs.new_key
    if inputs.cos is not None:
        query, new_key = (_apply_rope(x, inputs.cos, inputs.sin) for x in (query, new_key))
    if inputs.position is not None:
        inputs.keys[:, :, inputs.position], inputs.values[:, :, inputs.position] = new_key, inputs.new_value
    bias = torch.zeros_like(inputs.mask, dtype=query.dtype).masked_fill_(~inputs.mask, -torch.inf)
    # Call ATen's math backend directly: the user's `sdpa_kernel` may exclude every backend that accepts these inputs.
    attend = torch.ops.aten._scaled_dot_product_attention_math
    output, _ = attend(query, inputs.keys, inputs.values, bias, scale=scale, enable_gqa=True)
    return output.clone(memory_format=torch.contiguous_format)


def _apply_rope(x: torch.Tensor, cos: torch.Tensor, sin: torch.Tensor) -> torch.Tensor:
    first, second = x.chunk(2, -1)
    return (x * cos + torch.cat((-second, first), -1) * sin).to(x.dtype)


def _create_trial(problem: AttentionProblem, device: torch.device) -> Trial:
    """Returns a check of the output and the cache write, for two randomly masked sequences that span several tiles."""
    generator, capacity, position = torch.Generator(device).manual_seed(0), 150, 140

    def create_normal(head_count: int, length: int = 1) -> torch.Tensor:
        shape = 2, head_count, length, problem.head_dim
        return torch.randn(shape, device=device, generator=generator).to(problem.dtype)

    mask = torch.rand(2, 1, 1, capacity, device=device, generator=generator) < 0.3
    mask[..., position] = True
    # Scale the query down so that the scores have at most unit variance for any `problem.scale`.
    query = create_normal(problem.head_count) / max(1.0, abs(problem.scale) * problem.head_dim**0.5)
    tensors = [query, *(create_normal(problem.kv_head_count, capacity) for _ in range(2)), mask]
    if problem.writes_cache:
        tensors += [*(create_normal(problem.kv_head_count) for _ in range(2)), torch.tensor([position], device=device)]
    if problem.has_rope:
        angles = create_normal(1)
        tensors += [angles.cos(), angles.sin()]

    def compute_output(attend: Any, dtype: torch.dtype) -> torch.Tensor:
        inputs = AttentionInputs(*(x.to(dtype, copy=True) if x.is_floating_point() else x for x in tensors))
        with get_launch_context(device):
            output = attend(inputs)
        return torch.cat([x.flatten() for x in (output, inputs.keys[:, :, position], inputs.values[:, :, position])])

    expected = compute_output(partial(_compute_reference, problem.scale), torch.float64)
    return Trial(expected, lambda _: compute_output(partial(launch_attention, problem), problem.dtype))


def _define_single_query_op(schema: str) -> Any:
    # The kernel takes strides, so Inductor does not have to copy slices of a merged linear's output.
    tags = torch.Tag.flexible_layout
    return define_op(schema, _run_single_query, lambda scale, query, *_: query.new_empty(query.shape), tags)


# ATen's CPU attention without the output for the backward pass. `order` is the memory order of the result's axes.
ATTEND = define_op(
    "attend(Tensor query, Tensor key, Tensor value, Tensor? mask, bool is_causal, float scale, int[] order) -> Tensor",
    _run_flash,
    None,
)
# SDPA for one query per sequence, with a boolean mask and grouped heads.
MASKED_ATTENTION = _define_single_query_op(
    "masked_attention(float scale, Tensor query, Tensor keys, Tensor values, Tensor mask) -> Tensor"
)
# Applies RoPE to `query` and `new_key` if `cos` is given, writes the cache at `position`, then runs masked_attention.
DECODE_ATTENTION = _define_single_query_op(
    "decode_attention(float scale, Tensor query, Tensor(a!) keys, Tensor(b!) values, Tensor mask,"
    " Tensor new_key, Tensor new_value, Tensor position, Tensor? cos, Tensor? sin) -> Tensor"
)
