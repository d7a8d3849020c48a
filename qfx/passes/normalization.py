"""Fuses a single-row RMSNorm into its linears as `qfx::normalized_linear`, which saves a GPU launch.

Every thread block of the kernel recomputes the norm, so a separate kernel is faster for more rows.
"""

import operator
from typing import Any

import torch
from torch import fx

from ..kernels.packed_spec import can_use_template
from ..kernels.triton.config import has_gemv
from ..kernels.triton.runtime import get_gpu
from ..ops.linear import GATED_LINEAR, LINEAR, NORMALIZED_LINEAR, unflatten_weights
from ..ops.views import is_known_equal
from .rewriting import get_fake_value, get_operand_pairs, insert_call, is_call

aten = torch.ops.aten

_CAST = torch.ops.prims.convert_element_type.default
_MAX_COLUMNS = 16384  # the kernel holds the whole row in registers


def fuse_rms_norm(node: fx.Node) -> None:
    """Fuses the norm whose result is `node`, if every user is a linear that can compute it."""
    linears: list[Any] = list(node.users)
    if not all(_can_fuse_into(linear, node) for linear in linears) or not (norm := _match_rms_norm(node)):
        return
    x, *norm_args = norm
    for linear in linears:
        is_gated, output = linear.target is GATED_LINEAR, get_fake_value(linear)
        args = x, *linear.args[1:], is_gated, *norm_args
        fused = insert_call(linear, NORMALIZED_LINEAR, args, [output] if is_gated else output)
        linear.replace_all_uses_with(insert_call(linear, operator.getitem, (fused, 0), output) if is_gated else fused)


def _can_fuse_into(linear: Any, normalized: fx.Node) -> bool:
    if linear.target not in (LINEAR, GATED_LINEAR) or linear.args[0] is not normalized:
        return False
    x, weights = get_fake_value(normalized), list(unflatten_weights(*linear.args[1:]))
    if len({packed_spec.fusion_key for _, packed_spec, _ in weights}) > 1:
        return False
    return all(is_known_equal(size, 1) for size in x.shape[:-1]) and all(
        packed_spec.kernel_backend == "triton"
        and packed_spec.spec.column_count <= _MAX_COLUMNS
        and can_use_template(rows, packed_spec, x.dtype)
        and has_gemv(packed_spec.spec, x.dtype, get_gpu(x.device))
        for _, packed_spec, rows in weights
    )


def _match_rms_norm(result: fx.Node) -> tuple[fx.Node, fx.Node, float, bool] | None:
    """Returns x, gamma, epsilon and has_unit_offset. Allows casts to float32 and back between the steps."""
    output = get_fake_value(result)

    def skip_casts(node: Any) -> Any:
        while is_call(node, _CAST) and get_fake_value(node).dtype in (torch.float32, output.dtype):
            node = node.args[0]
        return node

    def match_input(node: Any, shape: torch.Size) -> fx.Node | None:
        """Returns `node` before its upcast to float32, if that has `shape` and the output's dtype."""
        if is_call(node, _CAST) and get_fake_value(node).dtype == torch.float32:
            node = node.args[0]
        value = get_fake_value(node)
        return node if getattr(value, "dtype", None) == output.dtype and is_known_equal(value.shape, shape) else None

    for scaled, weight in get_operand_pairs(skip_casts(result), aten.mul.Tensor):
        offset_gammas = [gamma for gamma, offset in get_operand_pairs(weight, aten.add.Tensor) if offset == 1]
        gamma = match_input(offset_gammas[0] if offset_gammas else weight, output.shape[-1:])
        if gamma is None or get_fake_value(gamma).device != output.device:
            continue
        for source, factor in get_operand_pairs(skip_casts(scaled), aten.mul.Tensor):
            x, reciprocal_rms = match_input(source, output.shape), _match_reciprocal_rms(skip_casts(factor))
            if x and reciprocal_rms and match_input(reciprocal_rms[0], output.shape) is x:
                return x, gamma, reciprocal_rms[1], bool(offset_gammas)
    return None


def _match_reciprocal_rms(node: Any) -> tuple[fx.Node, float] | None:
    """Returns x and epsilon, if `node` is `rsqrt(mean(x ** 2, -1, keepdim=True) + epsilon)`."""
    if not is_call(node, aten.rsqrt.default):
        return None
    for mean, epsilon in get_operand_pairs(node.args[0], aten.add.Tensor, aten.add.Scalar):
        if is_call(mean, aten.mean.dim) and isinstance(epsilon, float) and not mean.kwargs:
            squares, *reduction = mean.args
            is_last_axis = any(reduction == [[axis], True] for axis in (-1, get_fake_value(mean).ndim - 1))
            if is_last_axis and squares.target is aten.pow.Tensor_Scalar and squares.args[1] == 2:
                return squares.args[0], epsilon
    return None
