"""Decides which tensors `from_pretrained` may leave unloaded, in the model and in the checkpoint.

transformers only logs both kinds, and initializes the model's randomly.
"""

import re
from collections.abc import Mapping
from typing import Any

from torch import nn

from ...checkpoints.key_mapping import KeyMapping, describe_remaining
from ...interop.transformers import filter_ignored_keys, is_transformers_model

# The names that transformers gives to task heads, and to the poolers and draft layers that only a head reads.
_HEAD_NAME = re.compile(r"pooler|cls|classifier|score|qa_outputs|mtp|final_logits_bias|\w*_(head|predictions)")
# Published checkpoints may lack these or have them needlessly: they are constants, or are used only in training.
_OPTIONAL_ATTRIBUTES = {"position_ids", "inv_freq", "num_batches_tracked", "masked_spec_embed", "mask_token"}
# Attention masks and other state that earlier versions of a model stored.
_OBSOLETE_ATTRIBUTES = {"masked_bias", "causal_mask", "attn_mask", "relative_position_index", "_extra_state"}


def check_unloaded_names(mapping: KeyMapping, missing_names: set[str], stored_config: Mapping[str, Any]) -> None:
    """Raises unless each missing or unexpected tensor is harmless. `stored_config` is the checkpoint's config.json."""
    model, reader = mapping.model, mapping.reader
    architectures = stored_config.get("architectures") or ()
    is_same_class = any(cls.__name__ in architectures for cls in type(model).__mro__)
    loaded_modules = {name.rpartition(".")[0] for name in mapping.get_groups_by_target()}
    missing = {
        name
        for name in missing_names
        if name.rpartition(".")[2] not in _OPTIONAL_ATTRIBUTES
        and (is_same_class or not _is_in_head(model, name) or name.rpartition(".")[0] in loaded_modules)
    }
    renamed = mapping.unexpected_names
    _, undeclared = filter_ignored_keys(model, set(), {*renamed, *renamed.values()})
    may_have_extra_layers = _may_have_extra_layers(model.config, stored_config)
    unexpected = {
        name
        for name, target in renamed.items()
        if {name, target} <= undeclared and not _is_unused(model, target, is_same_class, may_have_extra_layers)
    }
    mapping.check_names(missing, unexpected if missing else set())
    if unexpected:
        problem = f"is not in {type(model).__name__}{describe_remaining(unexpected)}"
        advice = "if the model does not need it, load with transformers alone, and then call qfx.quantize"
        raise reader.create_error(min(unexpected), f"{problem}; {advice}")


def _is_in_head(model: Any, name: str) -> bool:
    components = name.split(".")
    if any(map(_HEAD_NAME.fullmatch, components[:2])):
        return True
    if model.base_model is not model:
        return components[0] != model.base_model_prefix
    # A task class without a base model, such as `WhisperForAudioClassification`, holds its backbones directly.
    backbone_names = [child_name for child_name, child in model.named_children() if is_transformers_model(child)]
    is_task_class = re.search("(For|With)[A-Z]", type(model).__name__) is not None
    return is_task_class and bool(backbone_names) and components[0] not in backbone_names


def _is_unused(model: Any, name: str, is_same_class: bool, may_have_extra_layers: bool) -> bool:
    """Returns whether the checkpoint's tensor `name`, which `model` lacks, cannot affect the model's outputs."""
    candidates = [(model, name), (model.base_model, name.removeprefix(f"{model.base_model_prefix}."))]
    modules, remainder = min((_resolve_path(*candidate) for candidate in candidates), key=lambda pair: len(pair[1]))
    owner, attribute = modules[-1], remainder[-1]
    if attribute in _OPTIONAL_ATTRIBUTES | _OBSOLETE_ATTRIBUTES or remainder[0] in dict(owner.named_buffers("", False)):
        return True
    if isinstance(owner, nn.ModuleList):
        return may_have_extra_layers
    if isinstance(getattr(owner, "weight", None), nn.Parameter):  # such as a linear's scale, bias or adapter
        return False
    if remainder == ["bias"]:  # the causal mask of GPT-2 and its descendants
        return True
    if any(isinstance(module, nn.ModuleList) for module in modules):
        return False
    return not is_same_class or any(map(_HEAD_NAME.fullmatch, name.split(".")[:2]))


def _resolve_path(root: nn.Module, name: str) -> tuple[list[nn.Module], list[str]]:
    """Returns the modules along `name` that exist, starting with `root`, and the components that follow them."""
    modules, remainder = [root], name.split(".")
    while len(remainder) > 1 and isinstance(child := getattr(modules[-1], remainder[0], None), nn.Module):
        modules.append(child)
        del remainder[0]
    return modules, remainder


def _may_have_extra_layers(config: Any, stored_config: Mapping[str, Any]) -> bool:
    """Detects multi-token prediction layers, which transformers does not build, and a layer count set by the caller."""
    for name, stored in stored_config.items():
        value = getattr(config, name, stored)
        if isinstance(stored, Mapping) and _may_have_extra_layers(value, stored):
            return True
        if "layer" in name and type(stored) is int and (value != stored or (stored > 0 and "nextn" in name)):
            return True
    return False
