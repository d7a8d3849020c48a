"""What a module that holds quantized weights does in `state_dict` and `load_state_dict`.

Loading quantizes float values, unlike any other write. A weight that became float after quantizing is listed in the
state dict's metadata, so that loading does not quantize it again.
"""

from typing import Any

import torch
from torch import nn

from ..interop.distributed import shard_like
from ..torch_compat.distributed import get_local_tensor
from ..torch_compat.subclass import get_state_dict_hooks
from ..utils import pickle_by_stable_name
from .in_place import quantize_like, repack_with_settings
from .quantized import QuantizedTensor
from .to_float import replace_with_float

_FLOAT_WEIGHTS_KEY = "qfx_float_weights"  # stored in `torch.save` files


def find_float_weights(module: nn.Module) -> list[str]:
    """Returns the attributes of the float weights in `module`, if qfx has quantized one of its weights."""
    if record_float_weights not in get_state_dict_hooks(module).values():
        return []
    weights = module.named_parameters(recurse=False, remove_duplicate=False)
    return [
        attribute
        for attribute, weight in weights
        if not isinstance(get_local_tensor(weight), QuantizedTensor) and weight.ndim >= 2
    ]


@pickle_by_stable_name
def record_float_weights(module: nn.Module, state_dict: dict[str, Any], prefix: str, metadata: Any) -> None:
    if attributes := find_float_weights(module):
        metadata[_FLOAT_WEIGHTS_KEY] = attributes


def set_state_dict_hook(module: nn.Module, is_enabled: bool) -> None:
    """Registers or removes `record_float_weights`."""
    hooks = get_state_dict_hooks(module)
    keys = [key for key, hook in hooks.items() if hook is record_float_weights]
    if not is_enabled:
        for key in keys:
            del hooks[key]
    elif not keys:
        module.register_state_dict_post_hook(record_float_weights)


def prepare_load(module: nn.Module, state_dict: dict[str, Any], prefix: str, metadata: Any) -> None:
    """Rewrites the entries for the quantized weights of `module`, so that torch's load keeps them quantized and tied.

    torch passes each module its own copy of `state_dict`.
    """
    for attribute, weight in module.named_parameters(recurse=False, remove_duplicate=False):
        source: Any = state_dict.get(key := prefix + attribute)
        if not isinstance(get_local_tensor(weight), QuantizedTensor) or not isinstance(source, torch.Tensor):
            continue
        is_assigned = metadata.get("assign_to_params_buffers", False)
        if source.shape != weight.shape or (weight.is_meta and not is_assigned):
            continue  # torch reports both cases
        if not isinstance(weight, QuantizedTensor):
            if type(source) is type(weight) and not is_assigned:
                state_dict[key] = _quantize_shard(weight, source)
        elif type(source) not in (torch.Tensor, nn.Parameter, QuantizedTensor):
            continue
        elif attribute in metadata.get(_FLOAT_WEIGHTS_KEY, ()) and not isinstance(source, QuantizedTensor):
            values = source.detach() if is_assigned else source.detach().to(weight.device, weight.dtype, copy=True)
            replace_with_float(weight, values)
            state_dict[key] = weight
        elif is_assigned:
            weight.data = _prepare_assigned_weight(weight, source)
            state_dict[key] = weight
        elif not (isinstance(source, QuantizedTensor) and source.stride() == weight.stride()):
            state_dict[key] = quantize_like(weight, source, weight.device)


def _prepare_assigned_weight(weight: QuantizedTensor, source: torch.Tensor) -> QuantizedTensor:
    if isinstance(source, QuantizedTensor):
        kernels, activations = weight.packing.kernels, weight.packing.activations
        return repack_with_settings(source, kernels, activations, source.device, weight.label, copy=False)
    dtype = source.dtype if source.is_floating_point() else weight.dtype
    return quantize_like(weight.create_alias(dtype=dtype), source, source.device)


def _quantize_shard(weight: Any, source: Any) -> torch.Tensor:
    """Returns the DTensor `source` with the placements and the format of the DTensor `weight`."""
    shard: Any = get_local_tensor(weight)
    values = get_local_tensor(source.detach().redistribute(placements=weight.placements))
    if isinstance(values, QuantizedTensor):
        return source
    return shard_like(weight, quantize_like(shard, values, shard.device))
