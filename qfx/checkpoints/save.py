"""`qfx.save`, and the serialization that it shares with `save_pretrained` and the exporters."""

import copy
import functools
from collections.abc import Hashable, Mapping
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from safetensors.torch import save as serialize_tensors
from safetensors.torch import save_file
from torch import nn

from ..errors import QfxError
from ..interop import bitsandbytes
from ..interop.accelerate import find_offloaded_weights
from ..interop.transformers import is_transformers_model
from ..quantization.convert import get_offloaded_weight
from ..quantization.discovery.roles import remove_compile_prefix
from ..quantization.plan import WeightPlan, get_skip_reason, warn_about_large_float_weights
from ..quantization.reasons import Reason
from ..tensor import QuantizedTensor
from .atomic import get_variant
from .files import WEIGHTS_NAME
from .manifest import QUANT_METHOD, Manifest, create_quantization_config
from .reader import CheckpointReader
from .replacement import replace_checkpoint
from .state_dict import StateDictEntry, Tensors, get_state_dict_entries


def save_model(model: nn.Module, directory: Path) -> None:
    if has_adapters(model):  # transformers would load the layers under the adapters with random weights
        raise QfxError("the model has adapters; save it before adding them, and save them with save_pretrained")
    tensors, manifest = serialize_model(model)
    with replace_checkpoint(model, directory) as staging:
        if is_transformers_model(model):
            write_qfx_pretrained(model, staging, tensors, manifest, {})
        else:
            save_file(tensors, staging / WEIGHTS_NAME, manifest.to_metadata(tensors))
            _check_readable(staging)


def serialize_model(model: nn.Module, state_dict: Mapping[str, Any] | None = None) -> tuple[Tensors, Manifest]:
    """Returns the CPU tensors to store, by key, and their manifest. `state_dict` replaces the model's own."""
    check_no_third_party_codes(model)
    entries, offloaded_weights = get_state_dict_entries(model), find_offloaded_weights(model)
    if state_dict is not None:
        refs = {name: entry.refs for name, entry in entries.items()}
        entries = {name: entry for name, entry in entries.items() if not entry.is_persistent}
        for key, tensor in state_dict.items():
            name = remove_compile_prefix(key)
            entries[name] = StateDictEntry(tensor, refs.get(name, []))
    manifest, tensors, storage_addresses = Manifest(), {}, set()
    first_names: dict[Hashable, str] = {}
    for name, entry in entries.items():
        if entry.refs and (skip_reason := get_skip_reason(entry.refs[0])):
            manifest.notes[name] = skip_reason
        if not entry.is_persistent:
            if entry.tensor.is_meta or entry.tensor.layout != torch.strided:
                continue
            manifest.buffers.append(name)
        offloaded = entry.refs and entry.tensor.is_meta and get_offloaded_weight(entry.refs[0], offloaded_weights)
        tensor = detach_for_saving(name, offloaded.load() if offloaded else entry.tensor)
        first_name = first_names.setdefault(id(entry.tensor) if offloaded else _get_tie_key(tensor), name)
        if first_name != name:
            manifest.tied[name] = first_name
            continue
        for key, values in manifest.add_tensor(name, tensor).items():
            values = values.cpu().contiguous()
            if key != name and values.is_floating_point() and not values.isfinite().all():
                raise QfxError(f"{name} cannot be saved: its {key.rpartition('.')[2]} hold NaN or inf")
            # safetensors rejects tensors that share a storage.
            tensors[key] = values.clone() if values.untyped_storage().data_ptr() in storage_addresses else values
            storage_addresses.add(tensors[key].untyped_storage().data_ptr())
    plans = [
        WeightPlan(entries[name].tensor, entries[name].refs).with_reason(Reason.UNKNOWN_USAGE)  # type: ignore[arg-type]
        for name in manifest.plain
        if Reason.from_message(manifest.notes.get(name, "")) is Reason.UNKNOWN_USAGE
    ]
    warn_about_large_float_weights(plans)
    return tensors, manifest


def _get_tie_key(tensor: torch.Tensor) -> Hashable:
    """Returns a key that is equal for identical views of the same memory."""
    inner_tensors = tensor.inner_tensors if isinstance(tensor, QuantizedTensor) else [tensor]
    addresses = tuple(data.data_ptr() or object() for data in inner_tensors)  # empty tensors, at 0, are never tied
    return tensor.device, addresses, tensor.dtype, tensor.shape, tensor.stride(), tensor.storage_offset()


def detach_for_saving(name: str, tensor: torch.Tensor) -> torch.Tensor:
    if tensor.is_meta or getattr(tensor, "is_empty", False):
        raise QfxError(f"{name} is empty, and has no values to save; load it first")
    tensor = tensor.detach()
    if type(tensor) not in (torch.Tensor, QuantizedTensor) or tensor.layout != torch.strided or tensor.is_quantized:
        raise QfxError(f"{name} cannot be saved: it is a {tensor.type()}, not a plain dense tensor")
    if isinstance(tensor, QuantizedTensor):
        return tensor
    if not _is_storable_dtype(tensor.dtype):
        raise QfxError(f"{name} cannot be saved: safetensors does not support {tensor.dtype}")
    return tensor.resolve_conj().resolve_neg()  # safetensors writes the memory, and ignores these flags


@functools.cache
def _is_storable_dtype(dtype: torch.dtype) -> bool:
    try:
        serialize_tensors({"probe": torch.empty(2, dtype=dtype, device="cpu")})
    except (KeyError, ValueError, SafetensorError):
        return False
    return True


def _check_readable(directory: Path) -> None:
    """Validates the manifest and the headers that were written to `directory`, as a load would."""
    paths = [path for path in sorted(directory.glob("*.safetensors")) if get_variant(path.name) is not None]
    try:
        if paths:  # a subclass's `save_pretrained` may write elsewhere
            CheckpointReader(paths, lambda: None)
    except QfxError as error:
        raise QfxError(f"the model was not saved, since qfx could not load it again: {error}") from error


def has_adapters(model: nn.Module) -> bool:
    """Detects PEFT adapters that transformers' `add_adapter` or `load_adapter` injected."""
    return getattr(model, "_hf_peft_config_loaded", False)


def check_no_third_party_codes(model: nn.Module) -> None:
    """Rejects another library's codes, which would be saved as plain weights without the config that decodes them."""
    if (name := find_third_party_module(model)) is not None:
        raise QfxError(
            f"{name or 'the model'} is still quantized by another library, so qfx cannot save it; "
            "load the checkpoint with qfx.from_pretrained, or call qfx.quantize without skipping it"
        )


def find_third_party_module(model: nn.Module) -> str | None:
    """Returns the name of the first module that another library has quantized, or None."""
    for name, module in model.named_modules():
        quantizer = vars(module).get("hf_quantizer")
        has_fp8 = any(weight.is_floating_point() and weight.itemsize == 1 for weight in module.parameters(False))
        has_other_quantizer = quantizer is not None and quantizer.quantization_config.quant_method != QUANT_METHOD
        if has_other_quantizer or bitsandbytes.is_layer(module) or (has_fp8 and is_transformers_model(model)):
            return name
    return None


def write_qfx_pretrained(
    model: Any, directory: Path, tensors: Tensors, manifest: Manifest, options: dict[str, Any]
) -> None:
    format_names = [entry["spec"]["format_name"] for entry in manifest.weights.values()]
    quantization_config = create_quantization_config(format_names) if format_names else None
    write_pretrained(model, directory, tensors, manifest.to_metadata(tensors), quantization_config, options)
    _check_readable(directory)


def write_pretrained(
    model: Any, directory: Path, tensors: Tensors, metadata: Any, quantization_config: Any, options: dict[str, Any]
) -> None:
    """Writes `tensors` through `save_pretrained(**options)`, which shards them and adds the index and the configs."""
    from transformers.quantizers import HfQuantizer

    class TensorProvider(HfQuantizer):
        """Only a quantizer can pass metadata to `save_pretrained`."""

        is_trainable = False

        def __init__(self, *payload: Any) -> None:
            self.payload = payload  # not a closure, which would keep the tensors alive until the class is collected

        def is_serializable(self) -> bool:
            return True

        def get_state_dict_and_metadata(self, model: Any) -> Any:
            return self.payload

    model_copy = copy.copy(model)  # shallow, and only to leave the attributes of `model` unchanged
    model_copy.config = copy.deepcopy(model.config)
    model_copy.config.quantization_config = quantization_config
    if quantization_config is None:
        del model_copy.config.quantization_config
    vars(model_copy).pop("hf_device_map", None)  # `tensors` already has the offloaded weights
    vars(model_copy).update(
        hf_quantizer=TensorProvider(tensors, metadata),
        should_save_on_this_rank=lambda is_main_process: True,
        _keys_to_ignore_on_save=None,
        _hf_peft_config_loaded=False,
    )
    type(model).save_pretrained(model_copy, directory, **options | {"save_original_format": False})
