"""Checks that a save replaces only qfx's own checkpoint, or an earlier checkpoint of the model that is saved."""

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open
from torch import nn

from ..errors import QfxError
from ..interop.transformers import is_transformers_model
from .atomic import find_replaced_weights, get_variant, write_atomically
from .files import CheckpointFiles, read_json
from .manifest import is_qfx_config
from .state_dict import get_state_dict_entries

EXPORT_METADATA = {"format": "pt", "qfx_export": "1"}  # identifies an export, which has no manifest
_QFX_METADATA_KEYS = {"qfx", "qfx_export"}
_CONFIG_NAME = "config.json"
_OTHER_WEIGHT_NAMES = ("pytorch_model.bin", "pytorch_model.bin.index.json")
_ARCHITECTURE_FIELDS = ("model_type", "hidden_size", "num_hidden_layers")


@contextlib.contextmanager
def replace_checkpoint(model: nn.Module, directory: Path) -> Iterator[Path]:
    """Like `write_atomically`, but raises instead of committing if that would destroy another model's files."""
    with write_atomically(directory) as staging:
        yield staging
        new_names = os.listdir(staging)
        paths = find_replaced_weights(directory, new_names)
        if _CONFIG_NAME in new_names and (directory / _CONFIG_NAME).is_file():
            _check_config(model, directory, is_variant="" not in map(get_variant, new_names))
        for path in paths:
            if path.suffix == ".safetensors" and _is_other_models_file(model, path):
                raise _create_error(path, "holds the weights of another model")


def _check_config(model: Any, directory: Path, is_variant: bool) -> None:
    """Raises if the config.json that the save overwrites is no model's, or describes weights that the save keeps."""
    if (config := _read_config(directory)) is None:
        return
    if "model_type" not in config:
        raise _create_error(directory / _CONFIG_NAME, "is not a transformers model's config")
    kept_paths = [directory / name for name in _OTHER_WEIGHT_NAMES if (directory / name).exists()]
    kept_paths += find_replaced_weights(directory, ["model.safetensors"]) if is_variant else []
    quantization_config = config.get("quantization_config")
    is_third_party = quantization_config is not None and not is_qfx_config(quantization_config)
    if kept_paths and (is_third_party or not _has_same_architecture(model, config)):
        raise _create_error(directory / _CONFIG_NAME, f"is needed to load {kept_paths[0].name}")


def _is_other_models_file(model: nn.Module, path: Path) -> bool:
    try:
        with safe_open(path, "pt") as file:
            if _QFX_METADATA_KEYS.intersection(file.metadata() or ()):
                return False
        headers = CheckpointFiles([path]).headers
    except (SafetensorError, FileNotFoundError):  # a corrupt file or a dangling link holds no weights
        return False
    if is_transformers_model(model) and (
        config := _read_config(path.parent)
    ):  # transformers may have renamed its tensors
        return not _has_same_architecture(model, config)
    shapes = {name: tuple(entry.tensor.shape) for name, entry in get_state_dict_entries(model).items()}
    # Another library stores a quantized weight as several tensors, under the name of its module.
    linear_names = {name.removesuffix(".weight") for name in shapes}
    for key, header in headers.items():
        if key not in shapes:
            if linear_names.isdisjoint(key.rsplit(".", depth)[0] for depth in (1, 2, 3)):
                return True
        elif header.shape != shapes[key] and header.dtype_name != "U8":  # bitsandbytes flattens its codes
            return True
    return False


def _read_config(directory: Path) -> dict[str, Any] | None:
    try:
        return read_json(directory / _CONFIG_NAME)
    except QfxError:
        return None


def _has_same_architecture(model: Any, stored_config: dict[str, Any]) -> bool:
    """Compares the fields that fine-tuning, a new head and a resized vocabulary do not change."""
    sections = [(model.config, stored_config)]
    if isinstance(text_config := stored_config.get("text_config"), dict):
        sections.append((model.config.get_text_config(), text_config))
    for config, stored_fields in sections:
        for name in _ARCHITECTURE_FIELDS:
            stored_name = name if name in stored_fields else config.attribute_map.get(name, name)
            if stored_name in stored_fields and getattr(config, name, None) not in (None, stored_fields[stored_name]):
                return False
    return True


def _create_error(path: Path, problem: str) -> QfxError:
    return QfxError(f"saving would replace {path}, which {problem}; save to another directory, or remove it first")
