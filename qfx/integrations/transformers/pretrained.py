"""The loading step of `qfx.from_pretrained`: resolves the config and the model class, and calls transformers."""

import copy
import inspect
import json
import tempfile
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
import transformers
from huggingface_hub.errors import StrictDataclassError
from transformers.utils import cached_file

from ...checkpoints.atomic import finish_interrupted_save
from ...checkpoints.files import INDEX_NAME, WEIGHTS_NAME, find_weight_files, read_json
from ...checkpoints.manifest import is_qfx_config
from ...checkpoints.reader import QUANTIZE_CONFIG_NAMES
from ...errors import QfxError
from . import quantizer  # noqa: F401  (registers itself)
from .config import LoadOptions, QfxConfig

_QFX_ARGUMENTS = tuple(inspect.signature(QfxConfig).parameters)
_HUB_ARGUMENTS = ("cache_dir", "force_download", "local_files_only", "proxies", "revision", "subfolder", "token")
_RUNTIME_ARGUMENTS = {"kernels", "activations"}  # any other qfx argument requests quantization
_UNSUPPORTED_ARGUMENTS = ("quantization_config", "state_dict", "gguf_file", "output_loading_info")
_NON_CONFIG_ARGUMENTS = {*_QFX_ARGUMENTS, *_UNSUPPORTED_ARGUMENTS, "dtype", "torch_dtype", "num_labels"}


def load_pretrained(name: str, device: torch.device | None, kwargs: dict[str, Any]) -> Any:
    """Returns the uncompiled model. `kwargs` are those of `QfxConfig` and of transformers' `from_pretrained`."""
    # None means "not given", except for `calibration` and for an attribute of the model's config.
    cleared_names = [key for key, value in kwargs.items() if value is None and key not in _NON_CONFIG_ARGUMENTS]
    kwargs = {key: value for key, value in kwargs.items() if value is not None or key == "calibration"}
    for key in _UNSUPPORTED_ARGUMENTS:
        if key in kwargs:
            raise QfxError(f"qfx.from_pretrained does not take {key}; transformers' own from_pretrained does")
    if device is not None and kwargs.get("device_map") is not None:
        raise QfxError("pass either device or device_map, not both")
    qfx_kwargs = {key: kwargs.pop(key) for key in _QFX_ARGUMENTS if key in kwargs}
    QfxConfig(**qfx_kwargs)  # validates them before anything is downloaded
    hub_kwargs = {key: kwargs.pop(key) for key in _HUB_ARGUMENTS if kwargs.get(key) is not None}
    if (directory := Path(name, hub_kwargs.get("subfolder", ""))).is_dir():
        finish_interrupted_save(directory)
    try:
        config = kwargs.pop("config", None)
        if not isinstance(config, transformers.PreTrainedConfig):
            config, kwargs = _load_model_config(config or name, hub_kwargs, kwargs)
            for key in cleared_names:
                if hasattr(config, key):
                    setattr(config, key, None)
        config, stored_config = split_quantization_config(name, config, **hub_kwargs)
        qfx_config = _create_qfx_config(stored_config, qfx_kwargs, device)
        qfx_config.load_options = replace(
            qfx_config.load_options, shard_paths=_resolve_shards(directory, config, kwargs)
        )
        if kwargs.get("generation_config") is None:
            _read_generation_fields(name, qfx_config, hub_kwargs, kwargs)
        model_class = _get_model_class(name, config, kwargs.get("trust_remote_code"))
        return model_class.from_pretrained(name, config=config, quantization_config=qfx_config, **hub_kwargs, **kwargs)
    except (OSError, ValueError, StrictDataclassError) as error:
        raise QfxError(f"cannot load {name}: {error}") from error
    except KeyError as error:  # such as an unknown activation function
        raise QfxError(f"cannot load {name}: transformers does not know {error}; check config.json") from error
    except TypeError as error:  # transformers passes unused arguments to the model's constructor
        if unknown := [key for key in kwargs if f"keyword argument {key!r}" in str(error)]:
            raise QfxError(f"unknown argument {unknown[0]!r}; qfx's own are {', '.join(_QFX_ARGUMENTS)}") from error
        raise


def _resolve_shards(directory: Path, config: Any, kwargs: dict[str, Any]) -> tuple[str, ...]:
    """Returns the shards of a local index, and points `config` at the first so that transformers skips the index.

    transformers rejects a byte order mark, and its errors do not name the file.
    """
    is_default = not (kwargs.get("variant") or hasattr(config, "transformers_weights"))
    is_sharded = (directory / INDEX_NAME).is_file() and not (directory / WEIGHTS_NAME).is_file()
    if not (is_default and is_sharded) or kwargs.get("use_safetensors") is False:
        return ()
    paths = find_weight_files(directory / INDEX_NAME)
    config.transformers_weights = paths[0].name
    return tuple(map(str, paths))


def _read_generation_fields(name: str, config: QfxConfig, hub_kwargs: dict[str, Any], kwargs: dict[str, Any]) -> None:
    """Parses the generation settings for the quantizer to apply. transformers ignores a file that it cannot parse."""

    def find_file(file_name: str) -> str | None:
        return find_checkpoint_file(name, file_name, **hub_kwargs)

    own_path = find_file("generation_config.json")
    if path := own_path or find_file("config.json"):
        fields = read_json(Path(path))
        config.load_options = replace(
            config.load_options, generation_fields=fields, has_generation_config_file=bool(own_path)
        )
        # Given a placeholder, transformers reads neither file, but it does not load a custom `generate` either.
        if not (kwargs.get("trust_remote_code") and find_file("custom_generate/generate.py")):
            kwargs["generation_config"] = transformers.GenerationConfig()


def _create_qfx_config(stored_config: Any, qfx_kwargs: dict[str, Any], device: torch.device | None) -> QfxConfig:
    defaults, third_party_config = {}, stored_config
    if is_qfx_config(stored_config):
        parsed = QfxConfig.from_dict(stored_config)
        defaults, third_party_config = {key: getattr(parsed, key) for key in _RUNTIME_ARGUMENTS}, None
    config = QfxConfig(**defaults | qfx_kwargs)
    keep_float = qfx_kwargs.keys() <= _RUNTIME_ARGUMENTS
    config.load_options = LoadOptions(device, third_party_config, is_qfx_call=True, keep_float_weights=keep_float)
    return config


def _load_model_config(name: str, hub_kwargs: dict[str, Any], kwargs: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
    """Returns the config, with the fields that `kwargs` name overridden, and the remaining `kwargs`."""
    reserved = {key: kwargs.pop(key) for key in ("dtype", "trust_remote_code") if key in kwargs}
    trust_remote_code = bool(reserved.get("trust_remote_code"))
    config, unused = load_auto_config(
        name, return_unused_kwargs=True, trust_remote_code=trust_remote_code, **hub_kwargs, **kwargs
    )
    return config, reserved | {key: value for key, value in unused.items() if key in kwargs}


def load_auto_config(name: str, **kwargs: Any) -> Any:
    """Calls `AutoConfig.from_pretrained`. It gets a local config.json as qfx parses it, without a byte order mark."""
    with tempfile.TemporaryDirectory() as temporary_directory:
        if (directory := Path(name, kwargs.get("subfolder", ""))).is_dir():
            fields, path = read_json(directory / "config.json"), Path(temporary_directory, "config.json")
            if "configuration_files" not in fields:  # which redirects transformers to another file
                path.write_text(json.dumps(fields))
                kwargs["_configuration_file"] = str(path)
        try:
            return transformers.AutoConfig.from_pretrained(name, **kwargs)
        except StrictDataclassError as error:
            raise QfxError(f"the config.json of {name} is not valid: {error}") from error


def split_quantization_config(name: str, config: Any, **hub_kwargs: Any) -> tuple[Any, Any]:
    """Returns a copy of `config` for which transformers calls no other quantizer, and the removed config or None."""
    config = copy.deepcopy(config)
    sections = (config, config.get_text_config(decoder=True))
    removed: list[Any] = [vars(section).pop("quantization_config", None) for section in sections]
    if (stored := removed[1] if removed[0] is None else removed[0]) is not None:
        return config, stored.to_dict() if hasattr(stored, "to_dict") else stored
    path = next(filter(None, (find_checkpoint_file(name, file, **hub_kwargs) for file in QUANTIZE_CONFIG_NAMES)), None)
    return config, read_json(Path(path)) if path else None


def find_checkpoint_file(name: str, file_name: str, **hub_kwargs: Any) -> str | None:
    """Returns the local path of a file of the checkpoint `name`, downloaded if necessary, or None if it has none."""
    no_raise = {"_raise_exceptions_for_missing_entries": False, "_raise_exceptions_for_connection_errors": False}
    return cached_file(name, file_name, **hub_kwargs, **no_raise)


def _get_model_class(name: str, config: Any, trust_remote_code: Any) -> Any:
    architecture = next(iter(config.architectures or ()), None)
    for auto_class, class_path in getattr(config, "auto_map", {}).items() if trust_remote_code else ():
        is_match = isinstance(class_path, str) and class_path.rpartition(".")[2] == architecture
        if is_match and hasattr(transformers, auto_class):
            return getattr(transformers, auto_class)
    if architecture is None:
        return transformers.AutoModel
    model_class = getattr(transformers, str(architecture), None)
    if not (isinstance(model_class, type) and issubclass(model_class, transformers.PreTrainedModel)):
        raise QfxError(
            f"the config of {name} names {architecture}, which is not a transformers model; "
            "pass trust_remote_code=True if the checkpoint includes its code, or build the model and call qfx.load"
        )
    return model_class
