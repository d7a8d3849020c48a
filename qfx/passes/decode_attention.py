"""Moves masked single-query attention to the Triton kernel, and fuses the preceding RoPE and cache write into it."""

import operator
from collections.abc import Collection
from typing import Any

import torch
import torch.nn.functional as F
from torch import fx
from torch.fx.experimental.symbolic_shapes import guard_or_false, sym_eq

from ..kernels.backends import KERNEL_DTYPES
from ..ops.attention import DECODE_ATTENTION, MASKED_ATTENTION
from ..ops.views import RESHAPES, is_known_equal
from ..torch_compat.dispatch import FakeTensor, auto_functionalized, get_schema
from .attention import has_supported_heads, skip_head_repeats
from .rewriting import copy_metadata, get_fake_value, get_operand_pairs, insert_call, is_call

aten = torch.ops.aten

_SDPA_ARGUMENTS = ("query", "key", "value", "attn_mask", "dropout_p", "is_causal")
_LAYOUT_OPS = (operator.getitem, aten.permute.default, *RESHAPES)


def replace_masked_sdpa(module: fx.GraphModule, devices: Collection[torch.device]) -> None:
    """Replaces SDPA on `devices` in Dynamo's graph, before AOTAutograd decomposes it for one of torch's backends."""
    for node in module.graph.find_nodes(op="call_function", target=F.scaled_dot_product_attention):
        arguments = dict(zip(_SDPA_ARGUMENTS, node.args, strict=False), **node.kwargs)
        operands: list[Any] = [arguments.get(name) for name in _SDPA_ARGUMENTS[:4]]
        tensors: list[Any] = [getattr(operand, "meta", {}).get("example_value") for operand in (*operands, node)]
        scale: Any = arguments.get("scale")
        if arguments.get("dropout_p") or arguments.get("is_causal") or isinstance(scale, fx.Node):
            continue
        are_plain = all(type(x) is FakeTensor and x.ndim == 4 and not x.requires_grad for x in tensors)
        if are_plain and tensors[0].device in devices and _has_kernel(*tensors):
            scale = int(tensors[0].shape[3]) ** -0.5 if scale is None else float(scale)
            node.target, node.args, node.kwargs = MASKED_ATTENTION, (scale, *operands), {}
            module.recompile()


def _has_kernel(query: Any, keys: Any, values: Any, mask: Any, output: Any) -> bool:
    return (
        query.dtype == keys.dtype == values.dtype == output.dtype
        and query.dtype in KERNEL_DTYPES
        and mask.dtype == torch.bool
        and is_known_equal((query.shape[2], *mask.shape[1:3]), (1, 1, 1))
        and has_supported_heads(query, keys, values)
        and guard_or_false(sym_eq(keys.shape, values.shape))
        and guard_or_false(sym_eq(query.shape, output.shape))
    )


def fuse_decode_attention(node: Any) -> None:
    """Replaces `qfx::masked_attention` by `qfx::decode_attention`, if it reads a cache that the graph just wrote."""
    if node.target is not MASKED_ATTENTION:
        return
    scale, query, keys, values, mask = node.args
    keys, values = skip_head_repeats(keys, values)
    node.args = scale, query, keys, values, mask
    node.graph.eliminate_dead_code()
    position = _match_cache_write(keys, node)
    if position is None or keys is values or _match_cache_write(values, node) is not position:
        return
    new_key, cos, sin = keys.args[2], None, None
    query_rope, key_rope = _match_rope(query), _match_rope(new_key)
    if query_rope and key_rope and query_rope[1:] == key_rope[1:]:
        (query, cos, sin), new_key = query_rope, key_rope[0]
    operands = scale, query, keys.args[0], values.args[0], mask, new_key, values.args[2], position, cos, sin
    kwargs = dict(zip((argument.name for argument in get_schema(DECODE_ATTENTION).arguments), operands, strict=True))
    # Inductor converts the functional form back to the in-place op, because the graph copies its results to the cache.
    results = node, keys, values
    fused = insert_call(node, auto_functionalized, (DECODE_ATTENTION,), tuple(map(get_fake_value, results)), **kwargs)
    for index, result in enumerate(results):
        with node.graph.inserting_before(node):
            output = node.graph.call_function(operator.getitem, (fused, index))
        copy_metadata(output, result)
        output.meta["val"] = get_fake_value(result)
        result.replace_all_uses_with(output)
    node.graph.erase_node(node)


def _match_cache_write(cache: Any, attention: fx.Node) -> fx.Node | None:
    """Returns `position`, if `cache` is a graph input with one token stored at `[:, :, position]`."""
    if cache.target is not aten.index_put.default or cache.args[0].op != "placeholder" or any(cache.args[3:]):
        return None
    indices = cache.args[1]
    if len(indices) != 3 or indices[0] is not None or indices[1] is not None or cache.kwargs:
        return None
    buffer, position, token = map(get_fake_value, (cache.args[0], indices[2], cache.args[2]))
    batch_size, head_count, _, head_dim = buffer.shape
    is_match = (
        (position.dtype, position.device) == (torch.int64, buffer.device)
        and is_known_equal((position.shape, token.shape), ((1,), (batch_size, head_count, 1, head_dim)))
        and all(user >= attention for user in cache.users)  # the write moves into the attention op
    )
    return indices[2] if is_match else None


def _match_rope(node: Any) -> tuple[fx.Node, fx.Node, fx.Node] | None:
    """Returns x, cos and sin, if `node` is `x * cos + cat((-x[..., half:], x[..., :half]), -1) * sin`."""
    for first_term, second_term in get_operand_pairs(node, aten.add.Tensor):
        for x, cos in get_operand_pairs(first_term, aten.mul.Tensor):
            for rotated, sin in get_operand_pairs(second_term, aten.mul.Tensor):
                if _is_half_rotation(rotated, x) and _is_rope_table(cos, x) and _is_rope_table(sin, x):
                    source, output = get_fake_value(x), get_fake_value(node)
                    is_same_batch = is_known_equal(source.shape[0], output.shape[0])
                    return (x, cos, sin) if is_same_batch and source.dtype == output.dtype else None
    return None


def _is_half_rotation(node: Any, x: Any) -> bool:
    if not is_call(node, aten.cat.default) or node.args[1:] not in ((-1,), (3,)):
        return False
    if len(node.args[0]) != 2 or node.args[0][0].target is not aten.neg.default or get_fake_value(node).ndim != 4:
        return False
    second_half, first_half, head_dim = node.args[0][0].args[0], node.args[0][1], get_fake_value(node).shape[3]
    return type(head_dim) is int and all(
        half.target is aten.slice.Tensor
        and half.args[:3] in ((x, 3, start), (x, -1, start))
        and half.args[4:] in ((), (1,))
        and (get_fake_value(half).shape[3] * 2, get_fake_value(x).shape[3]) == (head_dim, head_dim)
        for half, start in ((first_half, 0), (second_half, head_dim // 2))
    )


def _is_rope_table(node: Any, x: fx.Node) -> bool:
    table = get_fake_value(node)
    return torch.is_tensor(table) and is_known_equal(table.shape[1:], (1, 1, get_fake_value(x).shape[3]))


def is_read_only_by_attention(node: fx.Node) -> bool:
    """Returns whether only `qfx::decode_attention` reads the results of `node`, which can then have any strides."""
    return all(
        user.target is DECODE_ATTENTION or (user.target in _LAYOUT_OPS and is_read_only_by_attention(user))
        for user in node.users
    )
