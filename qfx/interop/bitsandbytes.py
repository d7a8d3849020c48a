"""Converts bitsandbytes' weight layouts and layers to qfx's."""

import sys
from typing import Any

import torch
from torch import nn

from ..formats.importing import (
    CanonicalWeight,
    assemble_flat_blocks,
    assemble_weight,
    find_codebook_format,
    pack_nibbles,
)
from ..torch_compat.modules import get_load_pre_hooks

_INTERLEAVED_ROWS = 32  # in the layout of bitsandbytes' AVX-512 kernel
_LAYER_ATTRIBUTES = ("state", "index", "quant_state", "quant_storage", "compute_dtype", "compute_type_is_set", "dtype")


def dequantize_scales(
    codes: torch.Tensor, codebook: torch.Tensor, scales: torch.Tensor, block_size: int, offset: float
) -> torch.Tensor:
    """Returns the float32 scales that double quantization stored as 8-bit `codes`."""
    block_indices = torch.arange(len(codes), device=codes.device) // block_size
    return codebook.float()[codes.long()] * scales.float()[block_indices] + offset


def repack_int8(codes: torch.Tensor, row_absmax: torch.Tensor) -> CanonicalWeight:
    row_count, column_count = codes.shape
    scales = row_absmax.float()[:, None] / 127
    return assemble_weight("int8", (row_count, column_count), codes, scales, (1, column_count))


def is_layer(module: nn.Module) -> bool:
    """Excludes subclasses from other packages, because their `forward` may depend on bitsandbytes' weight class."""
    layers = sys.modules.get("bitsandbytes.nn")
    if layers is None or not type(module).__module__.startswith("bitsandbytes."):
        return False
    return isinstance(module, layers.Linear4bit | layers.Linear8bitLt | layers.Embedding4bit | layers.Embedding8bit)


def import_weight(layer: Any) -> CanonicalWeight | None:
    """Returns the layer's weight in the canonical layout, or None if it is float or has an unknown codebook."""
    weight = layer.weight
    if (quant_state := getattr(weight, "quant_state", None) or getattr(layer, "quant_state", None)) is not None:
        return _import_4bit_weight(weight.data, quant_state)
    if (row_absmax := getattr(weight, "SCB", None)) is None:  # the first forward pass moves it to `layer.state`
        row_absmax = getattr(getattr(layer, "state", None), "SCB", None)
    return repack_int8(weight.data, row_absmax) if weight.dtype == torch.int8 and row_absmax is not None else None


def _import_4bit_weight(packed: torch.Tensor, quant_state: Any) -> CanonicalWeight | None:
    if (format_name := find_codebook_format(quant_state.code)) is None:
        return None
    (row_count, column_count), scales, block_size = quant_state.shape, quant_state.absmax, quant_state.blocksize
    shape = row_count, column_count
    if getattr(quant_state, "packing_format_for_cpu", False):  # the first forward pass on a CPU may repack the weight
        tiles = packed.view(row_count // _INTERLEAVED_ROWS, column_count // 2, _INTERLEAVED_ROWS)
        codes = torch.cat([tiles & 15, tiles >> 4], -1).unflatten(-1, (_INTERLEAVED_ROWS, 2)).transpose(1, 2)
        return assemble_weight(format_name, shape, pack_nibbles(codes.reshape(shape)), scales.T, (1, block_size))
    if quant_state.nested:
        nested = quant_state.state2
        scales = dequantize_scales(scales, nested.code, nested.absmax, nested.blocksize, float(quant_state.offset))
    return assemble_flat_blocks(format_name, shape, packed, scales, block_size)


def get_original_dtype(layer: Any) -> torch.dtype | None:
    quant_state = getattr(layer.weight, "quant_state", None)
    return getattr(quant_state, "original_dtype", getattr(quant_state, "dtype", None))


def is_replaced_conv1d(layer: nn.Module) -> bool:
    """Returns whether `layer` replaced a GPT-2 `Conv1D`, whose weight transformers then transposed."""
    return getattr(layer, "source_cls", type).__name__ == "Conv1D"


def restore_original_class(layer: Any) -> None:
    if is_replaced_conv1d(layer):
        layer.nx, layer.nf = layer.in_features, layer.out_features
        set_class(layer, layer.source_cls)
    else:
        set_class(layer, nn.Linear if isinstance(layer, nn.Linear) else nn.Embedding)


def set_class(layer: nn.Module, new_class: type[nn.Module]) -> None:
    """Sets the class of `layer`, and rebinds the `forward` that an accelerate hook has saved."""
    if getattr(vars(layer).get("_old_forward"), "__func__", None) is type(layer).forward:
        vars(layer)["_old_forward"] = new_class.forward.__get__(layer)
    layer.__class__ = new_class


def remove_quantization_state(layer: nn.Module) -> None:
    """Deletes bitsandbytes' attributes and hooks from a converted layer. `state` keeps the old codes alive."""
    for name in _LAYER_ATTRIBUTES:
        vars(layer).pop(name, None)
    hooks = get_load_pre_hooks(layer)
    for key, hook in list(hooks.items()):
        if getattr(hook, "hook", hook).__module__.startswith("bitsandbytes."):
            del hooks[key]
