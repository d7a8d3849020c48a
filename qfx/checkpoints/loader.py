"""`CheckpointLoader`, which reads one weight at a time for both `qfx.load` and transformers, and `qfx.load` itself."""

import contextlib
from collections.abc import Hashable
from pathlib import Path

import torch
from torch import nn

from ..errors import QfxError
from ..interop.accelerate import find_offloaded_weights
from ..interop.transformers import (
    compute_initial_buffer,
    filter_ignored_keys,
    get_default_conversions,
    is_transformers_model,
)
from ..kernels import choose_kernel_backend
from ..quantization import QuantizationConfig
from ..quantization.convert import update_load_hook
from ..quantization.discovery.deferred import clear_deferred_weights, get_deferred_config, get_deferred_plans
from ..quantization.plan import set_skip_reason
from ..tensor import QuantizedTensor
from ..tensor.in_place import quantize_like, repack_with_settings
from ..torch_compat.modules import get_buffer_dict
from .files import find_weight_files
from .key_mapping import KeyGroup, KeyMapping
from .reader import CheckpointReader, read_third_party_config
from .state_dict import Tensors, get_state_dict_entries


class CheckpointLoader:
    """Creates tensors with the dtype, device and kernel layout that the model needs. It does not modify the model."""

    def __init__(self, mapping: KeyMapping, config: QuantizationConfig, device: torch.device | None) -> None:
        self.mapping, self.config, self.device = mapping, config, device
        self.model, self.entries, self.reader = mapping.model, mapping.entries, mapping.reader
        deferred_plans = get_deferred_plans(self.model.modules())
        self._deferred_configs = {id(plan.weight): get_deferred_config(plan) for plan in deferred_plans}

    def load_group(self, group: KeyGroup, check_shapes: bool = True) -> Tensors:
        """Returns the group's tensors by target name. Tied names share one tensor if their sharing keys are equal."""
        loaded, shared = {}, {}
        with torch.inference_mode(False), torch.no_grad():
            for name, source in self.mapping.read_group(group, check_shapes).items():
                if (key := (id(source), self.get_sharing_key(name))) not in shared:
                    shared[key] = self.create_tensor(name, source)
                loaded[name] = shared[key]
        return loaded

    def get_sharing_key(self, name: str) -> Hashable:
        return self.entries[name].tensor.dtype, self.get_device(name)

    def get_device(self, name: str) -> torch.device:
        target = self.entries[name].tensor
        return self.device or (torch.device("cpu") if target.is_meta else target.device)

    def create_tensor(self, name: str, source: torch.Tensor) -> torch.Tensor:
        """Returns a copy of `source`, which may share memory with the files, to replace the model's tensor `name`."""
        target, device = self.entries[name].tensor, self.get_device(name)
        if not isinstance(source, QuantizedTensor):
            # If qfx stored any quantized weight, the checkpoint alone determines which weights are quantized.
            if not isinstance(target, QuantizedTensor) or self.reader.manifest.weights:
                return source.to(device, target.dtype, copy=True)
            source = quantize_like(target, source, device)
        choose_kernel_backend(self.config.kernels, device)  # raises if these kernels cannot run on `device`
        # The caller's setting has priority, then the model's current one, and then the stored one.
        current = getattr(target, "packing", None) or self._deferred_configs.get(id(target), self.config)
        kernels = _get_first_explicit(self.config.kernels, current.kernels)
        activations = _get_first_explicit(self.config.activations, current.activations, source.packing.activations)
        weight = repack_with_settings(source, kernels, activations, device, name, copy=True)
        return weight.create_alias(dtype=target.dtype)


def _get_first_explicit(*settings: str) -> str:
    return next((setting for setting in settings if setting != "auto"), "auto")


def is_same_tensor(first: torch.Tensor, second: torch.Tensor) -> bool:
    """Compares exactly, without dequantizing."""
    if first is second:
        return True
    if type(first) is not type(second) or first.device != second.device:
        return False
    if isinstance(first, QuantizedTensor) and isinstance(second, QuantizedTensor):
        has_same_layout = (first.packing, first.stride()) == (second.packing, second.stride())
        return has_same_layout and all(map(torch.equal, first.inner_tensors, second.inner_tensors))
    return torch.equal(first, second)


def load_model(model: nn.Module, path: Path, config: QuantizationConfig, device: torch.device | None) -> None:
    """Implements `qfx.load`, which uses only `kernels` and `activations` from `config`.

    Every tensor is read and validated before the first is assigned, so an error leaves `model` unchanged.
    """
    if find_offloaded_weights(model):
        raise QfxError("the model is offloaded; load it first, and then offload it")
    entries, paths = get_state_dict_entries(model), find_weight_files(path)
    _check_no_meta_attributes(model)
    reader = CheckpointReader(paths, lambda: read_third_party_config(paths[0].parent))
    mapping = KeyMapping(
        reader, model, entries, get_default_conversions(model) if is_transformers_model(model) else None
    )
    _add_unapplied_ties(mapping)
    _check_names(mapping)
    mapping.groups = [group for group in mapping.groups if not _is_resized_buffer(mapping, group)]
    mapping.check_header_shapes()
    loader = CheckpointLoader(mapping, config, device)
    with torch.inference_mode(False), torch.no_grad():
        buffers = _recompute_buffers(loader)
        mapping.groups = [group for group in mapping.groups if not buffers.keys() >= set(group.target_names)]
        _assign_tensors(mapping, buffers | _load_all_groups(loader))
        if device is not None:
            model.to(device)


def _add_unapplied_ties(mapping: KeyMapping) -> None:
    """Adds the ties that a transformers model lacks if it was built under accelerate's `init_empty_weights`."""
    missing, groups = mapping.find_missing_names({}), mapping.get_groups_by_target()
    for target, source in getattr(mapping.model, "all_tied_weights_keys", {}).items():
        if target in missing and source in groups and not groups[source].conversion:
            groups[source].target_names.append(target)


def _check_names(mapping: KeyMapping) -> None:
    all_missing = mapping.find_missing_names({})
    missing, unexpected = filter_ignored_keys(mapping.model, set(all_missing), set(mapping.unexpected_names))
    missing |= {name for name in all_missing if mapping.entries[name].tensor.is_meta}
    mapping.check_names(missing, unexpected)


def _is_resized_buffer(mapping: KeyMapping, group: KeyGroup) -> bool:
    """Detects a non-persistent buffer of another size, such as a cache that has grown. The model keeps its own."""
    entry, shape = mapping.entries[group.target_names[0]], mapping.reader.get_shape(group.source_names[0])
    return not (entry.is_persistent or entry.tensor.is_meta or shape == entry.tensor.shape)


def _recompute_buffers(loader: CheckpointLoader) -> Tensors:
    """Computes a transformers model's non-persistent buffers, whose stored values may be from another config."""
    stored_ids, buffers = loader.mapping.get_tensor_ids(loader.mapping.get_groups_by_target()), {}
    for name, entry in loader.entries.items():
        is_stored = id(entry.tensor) in stored_ids
        if not entry.is_persistent and (is_stored or entry.tensor.is_meta):
            with contextlib.suppress(RuntimeError):  # for example, if the buffer has grown
                if (values := compute_initial_buffer(loader.model, name)) is not None:
                    buffers[name] = values.to(loader.get_device(name))
            if name not in buffers and not is_stored:
                problem = "is missing, and the model's is on the meta device; create that buffer on a real device"
                raise loader.reader.files.create_error(name, problem)
    return buffers


def _load_all_groups(loader: CheckpointLoader) -> Tensors:
    """Returns one tensor for each distinct tensor of the model, under the first name that loads it."""
    loaded: Tensors = {}
    first_names: dict[int, str] = {}
    for group in loader.mapping.groups:
        for name, tensor in loader.load_group(group).items():
            first_name = first_names.setdefault(id(loader.entries[name].tensor), name)
            if first_name == name:
                loaded[name] = tensor
            elif not is_same_tensor(tensor, loaded[first_name]):
                problem = f"differs from {first_name}, but the model ties the two"
                raise loader.reader.create_error(group.source_names[0], problem)
    return loaded


def _assign_tensors(mapping: KeyMapping, tensors: Tensors) -> None:
    model, entries, has_qfx_weights = mapping.model, mapping.entries, bool(mapping.reader.manifest.weights)
    # Extra state goes through the module's own code, which may raise. So it is assigned first, and rolled back.
    if extra_state := {name: tensor for name, tensor in tensors.items() if not entries[name].refs}:
        previous_state = {name: entries[name].tensor.clone() for name in extra_state}
        try:
            model.load_state_dict(extra_state, strict=False)
        except Exception as error:
            model.load_state_dict(previous_state, strict=False)
            problem = f"or other extra state was rejected by its module: {error}"
            raise mapping.reader.create_error(min(extra_state), problem) from error
    parameters: dict[int, nn.Parameter] = {}
    for name, tensor in tensors.items():
        target, refs, is_quantized = entries[name].tensor, entries[name].refs, isinstance(tensor, QuantizedTensor)
        if _can_copy_in_place(target, tensor):
            with torch.inference_mode(target.is_inference()), torch.no_grad():
                target.copy_(tensor)  # optimizers and views may refer to `target`
        elif isinstance(target, nn.Parameter):
            requires_grad = not is_quantized and (target.requires_grad or isinstance(target, QuantizedTensor))
            parameter = parameters.setdefault(id(tensor), nn.Parameter(tensor, requires_grad))
            for ref in refs:
                setattr(ref.module, ref.attribute, parameter)
                update_load_hook(ref.module)
        else:
            for ref in refs:
                get_buffer_dict(ref.module)[ref.attribute] = tensor
        for ref in refs if has_qfx_weights or is_quantized else ():
            set_skip_reason(ref, mapping.skip_reasons.get(name, ""))
    if has_qfx_weights:  # the checkpoint has determined which weights are quantized
        clear_deferred_weights(model)


def _can_copy_in_place(target: torch.Tensor, source: torch.Tensor) -> bool:
    is_plain = type(target) in (torch.Tensor, nn.Parameter) and type(source) is torch.Tensor
    return is_plain and target.device == source.device and target.layout == torch.strided and 0 not in target.stride()


def _check_no_meta_attributes(model: nn.Module) -> None:
    """Rejects a meta tensor that no checkpoint can fill. Some ops accept one, and return uninitialized memory."""
    for path, module in model.named_modules():
        if type(module).set_extra_state is not nn.Module.set_extra_state:  # it may assign any attribute
            continue
        for attribute, value in vars(module).items():
            # The hooks of `weight_norm`, `spectral_norm` and pruning recompute the attribute before each call.
            is_meta = isinstance(value, torch.Tensor) and value.is_meta and value.numel() > 0
            if is_meta and not any(hasattr(module, attribute + suffix) for suffix in ("_v", "_orig")):
                name = f"{path}.{attribute}".removeprefix(".")
                raise QfxError(
                    f"{name} is on the meta device, and is neither a parameter nor a buffer, so no checkpoint holds "
                    "it; create it on a real device before loading"
                )
