"""Keeps a weight packed, with its exact codes, while DDP, DTensor and FSDP2 split, send and gather it.

A `DTensor` wraps the quantized shard. A quantization group that a shard boundary splits keeps its scale on both ranks,
and the spec's `leading_padding` counts the columns of that group that precede the shard.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F

from ..errors import QfxError
from ..formats import COLUMN_ALIGNMENT, SECOND_LEVEL_SCALES, InnerTensors, WeightSpec
from ..formats.importing import get_run_values
from ..formats.reference import pack_words, unpack_words
from ..formats.spec import round_up
from ..ops.execution_log import record_copy
from ..ops.library import check_loaded
from ..torch_compat.call_stack import get_ddp_broadcast_arguments, is_in_distribute_tensor, is_in_fsdp_sharding
from ..torch_compat.distributed import get_local_tensor
from ..torch_compat.subclass import preserve_version_counters
from .in_place import copy_inner_tensors
from .packed import PackedTensor

aten = torch.ops.aten


def slice_weight[T: PackedTensor](view: T, size: Sequence[int]) -> T:
    """Returns a weight that stores only the values in `view`, extended to `size` with unspecified values."""
    source_spec, stride, offset = view.packing.spec, view.stride(), int(view.storage_offset())
    n, k = source_spec.shape
    axis_order = sorted(range(view.ndim), key=lambda axis: (stride[axis], size[axis] > 1), reverse=True)
    row_axes = [axis for axis in axis_order[:-1] if stride[axis] >= k]
    column_count = 1
    for axis in reversed(axis_order[len(row_axes) :]):
        if size[axis] > 1 and stride[axis] != column_count:
            raise QfxError(f"{view.label} is quantized, and cannot be split inside its patches or heads")
        column_count *= size[axis]
    if source_spec.column_order_count and column_count != k:
        raise QfxError(f"{view.label} is stored in activation order, and cannot be split along its inputs")
    rows = torch.tensor(offset // k, device="cpu")
    for axis in row_axes:
        rows = rows[..., None] + torch.arange(size[axis], device="cpu") * (stride[axis] // k)
    rows = rows.flatten().clamp(max=n - 1)
    first_column = source_spec.leading_padding + offset % k
    order_indices = get_run_values(rows // source_spec.rows_per_column_order)
    order_count = len(order_indices) if source_spec.column_order_count else 0
    spec = replace(source_spec, shape=(len(rows), column_count), column_order_count=order_count)
    if source_spec.has_row_scales:
        spec = replace(spec, block_shape=(1, round_up(column_count, COLUMN_ALIGNMENT)))
    else:
        spec = replace(spec, leading_padding=first_column % source_spec.group_size)
    packed_spec = replace(view.packing, spec=spec)
    with torch.inference_mode(False), torch.no_grad():
        if view.is_empty:
            inner_tensors = packed_spec.create_empty_tensors(view.device)
        else:
            rows = F.pad(rows, (0, spec.padded_row_count - spec.row_count)).to(view.device)
            canonical = packed_spec.layout.unpack(source_spec, view.named_tensors, rows)
            if source_spec.column_order_count:
                canonical["column_order"] = canonical["column_order"][order_indices]
            canonical = _slice_columns(canonical, source_spec, spec, first_column - spec.leading_padding)
            inner_tensors = packed_spec.layout.pack(spec, canonical)
    stride = torch.empty_permuted(size, axis_order, device="meta").stride()
    return view.from_inner_tensors(inner_tensors, packed_spec, view.dtype, size, stride, label=view.label)


def _slice_columns(canonical: InnerTensors, old: WeightSpec, new: WeightSpec, start: int) -> InnerTensors:
    """Returns the columns of the spec `new`. `start` indexes the stored columns of `old`, including its padding."""

    def slice_padded(tensor: torch.Tensor, start: int, length: int) -> torch.Tensor:
        columns = tensor[..., start : start + length]
        return F.pad(columns, (0, length - columns.shape[-1]))

    if (start, new.padded_column_count, new.column_count) == (0, old.padded_column_count, old.column_count):
        return {name: tensor.clone() for name, tensor in canonical.items()}
    codes = unpack_words(old.format, canonical["codes"]).flatten(-2)
    sliced = {"codes": pack_words(old.format, slice_padded(codes, start, new.padded_column_count))}
    if SECOND_LEVEL_SCALES in canonical:
        sliced[SECOND_LEVEL_SCALES] = canonical[SECOND_LEVEL_SCALES].clone()
    for name in new.group_tensor_names:
        sliced[name] = slice_padded(canonical[name], start // old.group_size, new.groups_per_row)
    for name in new.inner_tensor_names[len(new.kernel_tensor_names) :]:
        sliced[name] = slice_padded(
            canonical[name], start + new.leading_padding - old.leading_padding, new.column_count
        )
    return sliced


def try_distributed_op(op: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """Runs a collective, or an op with which torch.distributed builds a shard. Returns `NotImplemented` otherwise."""
    if not (dist.is_available() and dist.is_initialized()):
        return NotImplemented
    if op.name() in _COLLECTIVES and all(isinstance(tensor, PackedTensor) for tensor in args[0]):
        return _COLLECTIVES[op.name()](op, *args, **kwargs)
    if not args or not isinstance(weight := args[0], PackedTensor) or weight.is_traced:
        return NotImplemented
    if op in (aten.clone.default, aten.empty_like.default) and is_in_distribute_tensor():
        return slice_weight(weight, weight.shape)
    if op is aten.constant_pad_nd.default and is_in_distribute_tensor():
        size = list(weight.shape)
        for axis_from_end, amount in enumerate(args[1][1::2], start=1):
            size[-axis_from_end] += amount
        return slice_weight(weight, size)
    if op is aten.new_zeros.default and is_in_fsdp_sharding():
        if tuple(args[1][1:]) != weight.shape[1:]:
            raise QfxError(f"{weight.label} is quantized, so FSDP can shard it along its first axis only")
        return slice_weight(weight, args[1])
    if op is aten.copy_.default and is_in_fsdp_sharding():  # `weight` is the unpadded part of the `new_zeros` result
        padded_length = weight.packing.spec.row_count * weight.packing.spec.column_count // weight.stride(0)
        copy_inner_tensors(weight, slice_weight(args[1], (padded_length, *weight.shape[1:])))
        return weight
    if op is aten.copy_.default and (broadcast_arguments := get_ddp_broadcast_arguments()):
        # Requantizing rank 0's float values would change the codes. Every rank gets here in the same order.
        for tensor in weight.inner_tensors:
            dist.broadcast(tensor, **broadcast_arguments)
        return weight
    return NotImplemented


def _broadcast_weight(op: Any, weights: list[PackedTensor], *args: Any, **kwargs: Any) -> Any:
    (weight,) = weights
    check_loaded(weight.label, weight.codes)
    for tensor in weight.inner_tensors:
        _, boxed_work = op([tensor], *args, **kwargs)
        if work := dist.distributed_c10d.Work.unbox(boxed_work):
            work.wait()
    return weights, boxed_work


def _scatter_weight(op: Any, outputs: list[PackedTensor], inputs: Any, group: Any, root: int, *args: Any) -> Any:
    """Sends the shards as objects, because shards of equal shape may differ in spec and byte size."""
    (output,) = outputs
    received: list[Any] = [None]
    shards = [slice_weight(shard, shard.shape).cpu() for shard in inputs[0]] if inputs else None
    dist.scatter_object_list(received, shards, group=dist.ProcessGroup.unbox(group), group_src=root)  # type: ignore[attr-defined]
    output.set_inner_tensors(received[0].to(output.device))
    # Scatter a dummy tensor to get the `Work` handle that the caller expects.
    dummy = output.codes.new_zeros(1)
    return outputs, op([dummy], [[dummy.clone() for _ in shards]] if shards else [], group, root, *args)[1]


_COLLECTIVES: dict[str, Any] = {"c10d::broadcast_": _broadcast_weight, "c10d::scatter_": _scatter_weight}


def prepare_all_gather(shard: PackedTensor, mesh: Any) -> tuple[list[torch.Tensor], None]:
    """Returns the canonical inner tensors and the row count, which FSDP concatenates across ranks along axis 0."""
    check_loaded(shard.label, shard.codes)
    spec = shard.packing.spec
    tensors = [
        tensor[: spec.row_count] if name in spec.kernel_tensor_names else tensor[None]
        for name, tensor in shard.unpack_canonical().items()
    ]
    return [*tensors, torch.full((1,), shard.numel() // spec.column_count, device=shard.device)], None


def finish_all_gather(
    shard: PackedTensor, gathered: Sequence[torch.Tensor], metadata: None, dtype: torch.dtype, *, out: Any = None
) -> Any:
    """Returns the unsharded weight and the tensors that FSDP may free, or refills `out` after the first call."""
    *tensors, row_counts = gathered
    out = get_local_tensor(out)
    n, k = int(row_counts.sum()) if out is None else out.packing.spec.row_count, shard.packing.spec.column_count
    spec = replace(shard.packing.spec, shape=(n, k))
    packed_spec = replace(shard.packing.to_device(row_counts.device), spec=spec)
    canonical = packed_spec.map_tensors_by_name(tensors)
    with torch.inference_mode(False), torch.no_grad():
        for name, tensor in canonical.items():
            if name in spec.kernel_tensor_names:
                canonical[name] = F.pad(tensor[:n], (0, 0, 0, spec.padded_row_count - n))
            elif (tensor == tensor[0]).all():  # every rank must hold the same per-column tensors
                canonical[name] = tensor[0].clone()
            else:
                raise QfxError(f"{shard.label} was loaded from float values after sharding; load it before")
        inner_tensors = packed_spec.layout.pack(spec, canonical)
        if out is None:  # FSDP frees a storage by resizing it, which requires memory from torch's allocator
            inner_tensors = {name: tensor.clone() for name, tensor in inner_tensors.items()}
        weight = shard.from_inner_tensors(inner_tensors, packed_spec, dtype, (n, k), (k, 1), label=shard.label)
        record_copy(shard.codes, (weight if out is None else out).codes)
        if out is None:
            return weight, weight.inner_tensors
        # Autograd may have saved these tensors, and they get the same values as they had then.
        with preserve_version_counters(tuple(out.inner_tensors)):
            copy_inner_tensors(out, weight)
    return None
