"""Overrides of transformers' and sentence-transformers' methods for a quantized model, under those methods' names.

They are set on instances, so classes and other models are unaffected. Pickled models refer to them by name.
Imports of the compiler and of `decode` are deferred, to keep `import qfx` fast.
"""

import copy
import functools
import inspect
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

from torch import nn

from ...checkpoints.files import parse_path
from ...checkpoints.manifest import QUANT_METHOD
from ...checkpoints.replacement import replace_checkpoint
from ...checkpoints.save import find_third_party_module, has_adapters, serialize_model, write_qfx_pretrained
from ...errors import QfxError
from ...interop.transformers import is_transformers_model
from ...quantization import dequantize_weights
from ...quantization.discovery.deferred import clear_deferred_weights
from ...quantization.plan import is_quantized
from ...torch_compat.copying import rebind_overrides_on_copy, remove_copy_hooks_if_unused
from ...utils import pickle_by_stable_name


def override_library_methods(model: nn.Module) -> None:
    for module in model.modules():
        for function in _get_overrides(module):
            vars(module).setdefault(function.__name__, functools.partial(function, module))
            rebind_overrides_on_copy(module)


def restore_float_model(model: nn.Module) -> None:
    """Dequantizes the weights, and removes the compiled forwards and the method overrides."""
    from ...compiler.in_place import remove_compiled_forwards

    dequantize_weights(model)
    clear_deferred_weights(model)
    remove_compiled_forwards(model)
    has_third_party_codes = find_third_party_module(model) is not None
    for module in model.modules():
        for function in _get_overrides(module):
            if getattr(vars(module).get(function.__name__), "func", None) is function:
                del vars(module)[function.__name__]
        remove_copy_hooks_if_unused(module)
        if is_transformers_model(module):
            from .decode.step import discard_pool

            discard_pool(module)
            if not has_third_party_codes:
                _remove_quantization_config(module)


def _remove_quantization_config(model: Any) -> None:
    """Prevents a float checkpoint from being saved with a config that says it is quantized."""
    if vars(model).get("quantization_method") == QUANT_METHOD:
        model.hf_quantizer.remove_quantization_config(model)
    if "hf_quantizer" not in vars(model):  # such as a model built from a checkpoint's config for `qfx.load`
        vars(model.config).pop("quantization_config", None)


def _get_overrides(module: nn.Module) -> list[Callable[..., Any]]:
    if is_transformers_model(module):
        functions: list[Callable[..., Any]] = [save_pretrained, get_compiled_call]
        functions += [_validate_generation_mode, _merge_criteria_processor_list, _valid_auto_compile_criteria]
        return [function for function in functions if hasattr(type(module), function.__name__)]
    return [save_torch_weights] if hasattr(type(module), "save_torch_weights") else []


@pickle_by_stable_name
def save_pretrained(model: Any, /, *args: Any, **kwargs: Any) -> None:
    """Saves atomically in qfx's format. The arguments are those of transformers' `save_pretrained`."""
    from transformers import PreTrainedModel

    # transformers saves only the adapters of a model that has them.
    if has_adapters(model) or not any(map(is_quantized, model.parameters())):
        return type(model).save_pretrained(model, *args, **kwargs)
    _, *parameter_names = inspect.signature(PreTrainedModel.save_pretrained).parameters
    options = dict(zip(parameter_names, args, strict=False), **kwargs)
    directory = parse_path("save_directory", options.pop("save_directory", None))
    if options.get("distributed_checkpoint"):
        raise QfxError("a quantized model cannot be saved with distributed_checkpoint=True, which qfx cannot load")
    if model.should_save_on_this_rank(options.pop("is_main_process", True)):
        tensors, manifest = serialize_model(model, options.pop("state_dict", None))
        with replace_checkpoint(model, directory) as staging:
            write_qfx_pretrained(model, staging, tensors, manifest, options | {"push_to_hub": False})
        if options.get("push_to_hub"):  # after the commit, so that a failed upload does not discard the save
            with tempfile.TemporaryDirectory() as upload:
                write_qfx_pretrained(model, Path(upload), tensors, manifest, {"repo_id": directory.name} | options)


@pickle_by_stable_name
def _validate_generation_mode(
    model: Any, generation_mode: Any, generation_config: Any, generation_mode_kwargs: dict[str, Any]
) -> None:
    """Starts a decode request. `generate()` calls this first, in every generation mode."""
    type(model)._validate_generation_mode(model, generation_mode, generation_config, generation_mode_kwargs)
    if _has_executor(model):
        from .decode.session import add_callbacks, begin_request

        begin_request(generation_mode)
        add_callbacks([generation_mode_kwargs.get("streamer")])


@pickle_by_stable_name
def _merge_criteria_processor_list(model: Any, default_list: Any, custom_list: Any) -> Any:
    """Records callbacks. `generate()` calls this with its logits processors, and again with its stopping criteria."""
    merged = type(model)._merge_criteria_processor_list(model, default_list, custom_list)
    if _has_executor(model):
        from .decode.session import add_callbacks

        add_callbacks(merged)
    return merged


@pickle_by_stable_name
def _valid_auto_compile_criteria(model: Any, model_kwargs: dict[str, Any], generation_config: Any) -> bool:
    """Returns whether `generate()` uses `get_compiled_call`: for a static cache, or for the replayed decode step."""
    if type(model)._valid_auto_compile_criteria(model, model_kwargs, generation_config):
        return True
    if not _has_executor(model):
        return False
    from .decode.session import prepare_session

    return prepare_session(model, model_kwargs, generation_config)


def _has_executor(model: Any) -> bool:
    from ...compiler.capture.executors import EXECUTOR_FACTORIES

    return model.device.type in EXECUTOR_FACTORIES


@pickle_by_stable_name
def get_compiled_call(model: Any, compile_config: Any) -> Any:
    """Returns the callable for decode steps. With a static cache, qfx's backend replaces plain Inductor."""
    from ...compiler.backend.entry_point import register_backend
    from .decode.session import take_session

    if (session := take_session()) is not None:
        return session
    config = compile_config or model._default_compile_config()
    if config.backend == "inductor":
        register_backend()
        config = copy.copy(config)
        config.options = {"format": None, "mode": config.mode, **(config.options or {})}
        config.backend, config.mode = "qfx", None
    return type(model).get_compiled_call(model, config)


@pickle_by_stable_name
def save_torch_weights(module: Any, /, *args: Any, **kwargs: Any) -> None:
    """Saves a sentence-transformers module such as `Dense` dequantized, since that library loads it without qfx."""
    float_module = copy.deepcopy(module)
    dequantize_weights(float_module)
    type(module).save_torch_weights(float_module, *args, **kwargs)
