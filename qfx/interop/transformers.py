"""Recognizes transformers' modules, and wraps its checkpoint key and buffer conventions."""

import copy
import sys
import types
from typing import Any

import torch
from torch import nn

from ..torch_compat.modules import get_buffer_dict
from ..torch_compat.rng import PrivateRng


def is_conv1d(module: nn.Module) -> bool:
    """Returns whether `module` is GPT-2's linear layer, whose weight is [K, N]."""
    pytorch_utils = sys.modules.get("transformers.pytorch_utils")
    return pytorch_utils is not None and isinstance(module, pytorch_utils.Conv1D)


def get_expert_input_axis(module: nn.Module) -> int | None:
    """Returns the K axis of the 3-D weights of a module that implements transformers' experts interface, or None."""
    if "_is_expert_parallel" not in module.__dict__ or "is_transposed" not in module.__dict__:
        return None
    return 1 if module.is_transposed else 2


def is_transformers_model(module: nn.Module) -> bool:
    modeling = sys.modules.get("transformers.modeling_utils")
    return modeling is not None and isinstance(module, modeling.PreTrainedModel)


def get_output_head(module: Any) -> nn.Module | None:
    return module.get_output_embeddings() if is_transformers_model(module) else None


def get_default_conversions(model: Any) -> list[Any]:
    """Returns the rules by which transformers renames and merges checkpoint tensors for `model`."""
    from transformers.conversion_mapping import get_model_conversion_mapping

    return get_model_conversion_mapping(model)


def convert_to_checkpoint_layout(model: Any, tensors: dict[str, torch.Tensor]) -> dict[str, torch.Tensor]:
    """Renames and splits `tensors` as `save_pretrained` would."""
    from transformers.core_model_loading import revert_weight_conversion

    return revert_weight_conversion(model, tensors)


def filter_ignored_keys(model: Any, missing: set[str], unexpected: set[str]) -> tuple[set[str], set[str]]:
    """Returns `missing` and `unexpected` without the keys that a transformers model declares as ignorable."""
    keys = types.SimpleNamespace(missing_keys=missing, unexpected_keys=unexpected)
    if is_transformers_model(model):
        model._adjust_missing_and_unexpected_keys(keys)
    return keys.missing_keys, keys.unexpected_keys


def compute_initial_buffer(model: nn.Module, name: str) -> torch.Tensor | None:
    """Returns the value that `from_pretrained` gives a non-persistent buffer, such as rotary frequencies, or None."""
    *path, attribute = name.split(".")
    modules: list[Any] = [model.get_submodule(".".join(path[:depth])) for depth in range(len(path) + 1)]
    if (pretrained_model := next(filter(is_transformers_model, reversed(modules)), None)) is None:
        return None
    # Initialize a copy with meta tensors, so that no other tensor is overwritten.
    tensors = (*modules[-1].parameters(), *modules[-1].buffers())
    memo = {id(tensor): torch.empty(tensor.shape, dtype=tensor.dtype, device="meta") for tensor in tensors}
    module_copy = copy.deepcopy(modules[-1], memo)
    results = []
    for fill_value in (0, 1):  # the two results are equal only if `_init_weights` wrote to the buffer
        buffers = get_buffer_dict(module_copy)
        buffers[attribute] = torch.full_like(buffers[attribute], fill_value, device="cpu")
        with PrivateRng().activate():
            pretrained_model._init_weights(module_copy)
        results.append(buffers[attribute])
    return results[0] if torch.equal(*results) else None


def remove_third_party_quantizer(model: nn.Module) -> None:
    """Detaches a bitsandbytes or torchao `hf_quantizer`, which would restrict saving and moving imported weights."""
    for module in model.modules():
        quantizer = vars(module).get("hf_quantizer")
        if quantizer is not None and quantizer.quantization_config.quant_method in ("bitsandbytes", "torchao"):
            quantizer.remove_quantization_config(module)
            for name in ("is_loaded_in_4bit", "is_loaded_in_8bit", "is_4bit_serializable", "is_8bit_serializable"):
                vars(module).pop(name, None)
