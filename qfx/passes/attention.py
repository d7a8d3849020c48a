"""Replaces ATen's CPU attention by `qfx::attend`, in graphs that use the C++ kernels."""

import operator
import sys
from typing import Any

import torch
from torch import fx
from torch.fx.experimental.symbolic_shapes import sym_eq

from ..kernels import PackedWeightSpec
from ..kernels.backends import KERNEL_DTYPES
from ..ops.attention import ATTEND, CPU_FLASH_ATTENTION
from ..ops.views import is_known_equal
from ..torch_compat.dispatch import get_schema
from ..torch_compat.pytree import tree_leaves
from .rewriting import apply_rules, get_fake_value, insert_call

aten = torch.ops.aten

_MAX_HEAD_DIM, _MAX_HEADS_PER_KV_HEAD = 256, 64  # these bound the kernel's stack arrays


def replace_attention(graph: fx.Graph) -> None:
    qfx_nodes = (node for node in graph.nodes if getattr(node.target, "namespace", None) == "qfx")
    spec_keys = (leaf for node in qfx_nodes for leaf in tree_leaves(node.args) if isinstance(leaf, str))
    if any(PackedWeightSpec.from_key(key).kernel_backend == "cpp" for key in spec_keys):
        apply_rules(graph, (_replace_flash_attention,))


def _replace_flash_attention(node: Any) -> None:
    if node.target is not CPU_FLASH_ATTENTION:
        return
    if any(user.target is not operator.getitem or user.args[1] for user in node.users):
        return  # a backward pass reads the second output, the logsumexp
    names = (argument.name for argument in get_schema(CPU_FLASH_ATTENTION).arguments)
    arguments = dict(zip(names, node.args, strict=False), **node.kwargs)
    operands = arguments["query"], *skip_head_repeats(arguments["key"], arguments["value"])
    (query, keys, values), is_causal = map(get_fake_value, operands), bool(arguments.get("is_causal"))
    if arguments.get("dropout_p") or not _has_kernel(query, keys, values, is_causal):
        return
    scale = query.shape[3] ** -0.5 if arguments.get("scale") is None else arguments["scale"]
    output = get_fake_value(node)[0]
    strides: list[Any] = [step.node.hint if isinstance(step, torch.SymInt) else step for step in output.stride()]
    if None not in strides and strides[3] == 1 and not isinstance(scale, fx.Node):
        axis_order = [*sorted(range(3), key=lambda axis: -strides[axis]), 3]
        args = *operands, arguments.get("attn_mask"), is_causal, scale, axis_order
        attention = insert_call(node, ATTEND, args, output)
        for user in list(node.users):
            user.replace_all_uses_with(attention)


def has_supported_heads(query: torch.Tensor, keys: torch.Tensor, values: torch.Tensor) -> bool:
    """Returns whether head counts and sizes are static and within the kernels' limits, with no broadcast batch."""
    head_count, kv_head_count, *head_dims = query.shape[1], keys.shape[1], query.shape[3], values.shape[3]
    return (
        all(type(size) is int and size > 0 for size in (head_count, kv_head_count, *head_dims))
        and bool(sym_eq((keys.shape[0], *values.shape[:3]), (query.shape[0], *keys.shape[:3])))  # adds a guard
        and max(head_dims) <= _MAX_HEAD_DIM
        and head_count % kv_head_count == 0
        and head_count // kv_head_count <= _MAX_HEADS_PER_KV_HEAD
    )


def _has_kernel(query: torch.Tensor, keys: torch.Tensor, values: torch.Tensor, is_causal: bool) -> bool:
    if not has_supported_heads(query, keys, values):
        return False
    if is_known_equal(query.shape[2], 1):
        return query.dtype in KERNEL_DTYPES and not is_causal
    # For other dtypes and CPUs, ATen may use matrix instructions, and the multi-query kernel does not.
    return query.dtype == torch.float32 and torch.backends.cpu.get_cpu_capability() in ("AVX2", "AVX512")


def skip_head_repeats(keys: fx.Node, values: fx.Node) -> tuple[fx.Node, fx.Node]:
    """Returns the inputs of `repeat_kv` if it repeated both equally, since the kernels support grouped heads."""
    sources = _skip_head_repeat(keys), _skip_head_repeat(values)
    return sources if is_known_equal(*(get_fake_value(source).shape[1] for source in sources)) else (keys, values)


def _skip_head_repeat(repeated: fx.Node) -> fx.Node:
    """Returns x if `repeated` is `x[:, :, None].expand(...).clone().view(...)`, and otherwise `repeated`."""
    node: Any = repeated
    for targets in ((aten.view.default, aten._unsafe_view.default), (aten.clone.default,), (aten.expand.default,)):
        if node.target not in targets:
            return repeated
        expanded, node = get_fake_value(node), node.args[0]
    node = _skip_full_slices(node)
    if node.target is not aten.unsqueeze.default or node.args[1] != 2 or get_fake_value(node).ndim != 5:
        return repeated
    batch_size, head_count, *head_shape = get_fake_value(node.args[0]).shape
    repeat_count = expanded.shape[2]
    expected = (batch_size, head_count, repeat_count, *head_shape), (batch_size, head_count * repeat_count, *head_shape)
    is_repeat = is_known_equal((expanded.shape, get_fake_value(repeated).shape), expected)
    return _skip_full_slices(node.args[0]) if is_repeat else repeated


def _skip_full_slices(node: Any) -> Any:
    """Skips `x[:]`, which stays in the graph if the axis has a symbolic size."""
    while node.target is aten.slice.Tensor and node.args[2:] == (0, sys.maxsize):
        node = node.args[0]
    return node
