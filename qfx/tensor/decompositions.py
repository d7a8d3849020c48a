"""Decompositions that expose the linears inside other ATen ops. Signatures and mask semantics follow ATen's.

Eager code never reaches the fused attention and encoder ops with a quantized weight, but code traced by Dynamo does.
"""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ..torch_compat.subclass import suggest_memory_format
from .packed import PackedTensor

aten = torch.ops.aten

_KEY_PADDING_MASK_TYPE = 1  # such a mask is [batch, keys]; the other types broadcast as they are


def _decompose_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    embed_dim: int,
    head_count: int,
    qkv_weight: Tensor,
    qkv_bias: Tensor,
    output_weight: Tensor,
    output_bias: Tensor,
    mask: Tensor | None = None,
    need_weights: bool = True,
    average_attn_weights: bool = True,
    mask_type: int | None = None,
) -> Any:
    if query.is_nested:
        return NotImplemented
    projections = map(F.linear, (query, key, value), qkv_weight.chunk(3), qkv_bias.chunk(3))
    q, k, v = (x.unflatten(-1, (head_count, embed_dim // head_count)).transpose(1, 2) for x in projections)
    if mask is not None:
        mask = (mask[:, None, None] if mask_type == _KEY_PADDING_MASK_TYPE else mask) == 0
    if need_weights:
        scores = q @ k.mT * q.shape[-1] ** -0.5
        probabilities = (scores if mask is None else scores.masked_fill(~mask, -torch.inf)).softmax(-1)
        output, weights = probabilities @ v, probabilities.mean(1) if average_attn_weights else probabilities
    else:
        output, weights = F.scaled_dot_product_attention(q, k, v, mask), None
    return F.linear(output.transpose(1, 2).flatten(2), output_weight, output_bias), weights


def _decompose_encoder_layer(x: Tensor, embed_dim: int, head_count: int, *args: Any) -> Any:
    if x.is_nested:
        return NotImplemented
    # `args` follows the schema of `aten._transformer_encoder_layer_fwd`, in which the last two are optional.
    projections, (use_gelu, norm_first, eps), norm1, norm2 = args[:4], args[4:7], args[7:9], args[9:11]
    up_weight, up_bias, down_weight, down_bias, mask, mask_type, *_ = *args[11:], None, None

    def run_attention(x: Tensor) -> Tensor:
        options: dict[str, Any] = {"mask": mask, "need_weights": False, "mask_type": mask_type}
        return _decompose_attention(x, x, x, embed_dim, head_count, *projections, **options)[0]

    def run_feed_forward(x: Tensor) -> Tensor:
        hidden = F.linear(x, up_weight, up_bias)
        return F.linear(F.gelu(hidden) if use_gelu else hidden.relu(), down_weight, down_bias)

    for run_sublayer, (weight, bias) in ((run_attention, norm1), (run_feed_forward, norm2)):
        if norm_first:
            x = x + run_sublayer(F.layer_norm(x, (embed_dim,), weight, bias, eps))
        else:
            x = F.layer_norm(x + run_sublayer(x), (embed_dim,), weight, bias, eps)
    return x


def _decompose_mv(matrix: Tensor, vector: Tensor) -> Any:
    return torch.mm(matrix, vector[:, None])[:, 0] if vector.ndim == 1 else NotImplemented


def _decompose_addmv(bias: Tensor, matrix: Tensor, vector: Tensor, **scalars: Any) -> Any:
    if vector.ndim != 1:
        return NotImplemented
    return torch.addmm(bias[..., None], matrix, vector[:, None], **scalars)[:, 0]


def is_linear_convolution(
    kernel_size: Sequence[int], stride: Sequence[int], dilation: Sequence[int], transposed: bool, groups: int
) -> bool:
    """Returns whether the windows are dense and do not overlap, as in a 1x1 convolution or a patch embedding."""
    rank = len(kernel_size)
    axes = zip(kernel_size, _expand_to_rank(stride, rank), _expand_to_rank(dilation, rank), strict=True)
    return groups == 1 and not transposed and all(size == 1 or (step >= size and gap == 1) for size, step, gap in axes)


def _decompose_convolution(x: Tensor, weight: Tensor, bias: Tensor | None, *options: Any) -> Any:
    stride, padding, dilation, transposed, _, groups = options
    if not isinstance(weight, PackedTensor):
        return NotImplemented
    kernel_size, rank = [*map(int, weight.shape[2:])], weight.ndim - 2
    if not is_linear_convolution(kernel_size, stride, dilation, transposed, groups) or x.ndim != weight.ndim:
        return NotImplemented
    memory_format = suggest_memory_format(x)
    if any(padding):
        x = F.pad(x, [amount for amount in reversed(_expand_to_rank(padding, rank)) for _ in range(2)])
    for axis, (size, step) in enumerate(zip(kernel_size, _expand_to_rank(stride, rank), strict=True), start=2):
        x = x.unfold(axis, size, step)
    patches = x.movedim(1, rank + 1).flatten(rank + 1).contiguous()
    return F.linear(patches, weight.flatten(1), bias).movedim(-1, 1).contiguous(memory_format=memory_format)


def _expand_to_rank(values: Sequence[int], rank: int) -> list[int]:
    return list(values) * rank if len(values) == 1 else list(values)


DECOMPOSITIONS: dict[Any, Any] = {
    aten.mv.default: _decompose_mv,
    aten.addmv.default: _decompose_addmv,
    aten.convolution.default: _decompose_convolution,
    aten._native_multi_head_attention.default: _decompose_attention,
    aten._transformer_encoder_layer_fwd.default: _decompose_encoder_layer,
}
