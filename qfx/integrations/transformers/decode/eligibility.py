"""Rejects each `generate()` call in which a replay could skip Python code that has an effect."""

from typing import Any

import torch
from torch import nn
from transformers import DynamicCache, GenerationMixin, cache_utils

from ....compiler.capture.executors import EXECUTOR_FACTORIES
from ....compiler.in_place import CompiledForward, DiscoveryForward
from ....compiler.kv_cache import has_original_update
from ....compiler.library_code import is_library_code
from ....errors import UnsupportedStepError
from ....quantization.execution import is_eager_forced
from ....tensor import QuantizedTensor
from ....torch_compat.dispatch import are_ops_intercepted
from ....torch_compat.hooks import (
    GLOBAL_FORWARD_HOOK_DICTS,
    get_forward_hook_dicts,
    has_compiled_call,
    has_function_mode,
)
from .buffers import SUPPORTED_LAYERS, get_decoder_cache, get_window
from .snapshot import get_namespaces

_EXTRA_OUTPUTS = ("output_attentions", "output_hidden_states", "output_router_logits")
_LAYER_TYPES = frozenset({"full_attention", "sliding_attention", "conv", "linear_attention", "dummy"})


def check_generate_call(model: Any, model_kwargs: dict[str, Any], generation_config: Any) -> None:
    """Raises `UnsupportedStepError` if the call cannot be replayed. Runs once per `generate()`, before the prefill."""
    _reject_if(generation_config.disable_compile, "disable_compile=True")
    _reject_if(generation_config.is_assistant, "the model is the assistant in assisted generation")
    _reject_if(not generation_config.use_cache, "use_cache=False")
    for name in _EXTRA_OUTPUTS:
        is_requested = getattr(generation_config, name, None) or getattr(model.config, name, None)
        _reject_if(is_requested or model_kwargs.get(name), f"{name}=True")
    _check_thread_state(model.device)
    _check_cache_methods(model_kwargs.get("cache"))
    check_model(model)
    config = model.config.get_text_config(decoder=True)
    _check_cache(model_kwargs.get("cache"), config)
    if EXECUTOR_FACTORIES[model.device.type](model.device).needs_direct_attention:
        _reject_if(config._attn_implementation == "eager", "eager attention would read the unused part of the cache")
        _reject_if(getattr(config, "kv_lora_rank", None), "latent attention would read the unused part of the cache")


def check_model(model: Any) -> None:
    """Rejects unsupported architectures, and hooks, patches or classes that are not library code."""
    name, config = type(model).__name__, model.config.get_text_config(decoder=True)
    _reject_if(not model._can_compile_fullgraph, f"transformers does not support a static cache for {name}")
    _reject_if(type(model)._sample is not GenerationMixin._sample, f"{name} has its own generation loop")
    attention = config._attn_implementation
    _reject_if(attention not in ("sdpa", "eager"), f"attn_implementation={attention!r}, not 'sdpa' or 'eager'")
    _reject_if(not getattr(config, "is_causal", True), "config.is_causal=False")
    _reject_if(any(GLOBAL_FORWARD_HOOK_DICTS), "a global forward hook is registered")
    modules = dict(model.named_modules())
    for path, module in modules.items():
        if reason := _get_unsupported_module_reason(module):
            raise UnsupportedStepError(f"{path or 'the model'} {reason}")
    forwards = [vars(module).get("forward") for module in modules.values()]
    compilers = {forward.compiler for forward in forwards if type(forward) is CompiledForward}
    _reject_if(not compilers, "the model was not compiled with quantize_compile")
    for compiler in compilers:
        _reject_if(compiler.keywords.get("disable"), "quantize_compile was given disable=True")
        _reject_if(compiler.uses_cuda_graphs, "Inductor's CUDA graphs are on")
    for owner_name, namespace in get_namespaces(set(map(type, modules.values()))).items():
        for function_name, function in namespace.items():
            if not is_library_code(function):
                raise UnsupportedStepError(f"{owner_name}.{function_name} is not code from torch, transformers or peft")


def check_weights(model: nn.Module, device: torch.device) -> None:
    """Rejects tensor subclasses, and tensors that are not on `device`. Runs before each capture."""
    for name, tensor in (*model.named_parameters(), *model.named_buffers()):
        is_plain = type(tensor) in (torch.Tensor, nn.Parameter, QuantizedTensor)
        _reject_if(not is_plain, f"{name} is a {type(tensor).__name__}")
        _reject_if(tensor.device != device, f"{name} is on {tensor.device}, and the inputs are on {device}")


def _reject_if(condition: object, reason: str) -> None:
    if condition:
        raise UnsupportedStepError(reason)


def _check_thread_state(device: torch.device) -> None:
    _reject_if(torch.is_grad_enabled(), "gradients are enabled")
    _reject_if(torch.is_autocast_enabled(device.type), "autocast is enabled")
    is_traced = are_ops_intercepted() or is_eager_forced.get() or torch.compiler.is_dynamo_compiling()
    _reject_if(has_function_mode() or is_traced, "a torch function mode, dispatch mode or tracer is active")


def _check_cache_methods(cache: Any) -> None:
    """Rejects a patched `update`, and a method that is patched on an instance. `check_model` covers the classes."""
    subcaches: tuple[Any, ...] = get_decoder_cache(cache), getattr(cache, "cross_attention_cache", None)
    for subcache in (subcache for subcache in subcaches if type(subcache) is DynamicCache):
        for owner in (subcache, *(layer for layer in subcache.layers if type(layer) in SUPPORTED_LAYERS)):
            names = [name for name, value in vars(owner).items() if callable(value) and not is_library_code(value)]
            if hasattr(owner, "update") and not has_original_update(owner):
                names.append("update")
            if names:
                raise UnsupportedStepError(f"{type(owner).__name__}.{names[0]} is not transformers' own")


def _check_cache(cache: Any, config: Any) -> None:
    decoder_cache = get_decoder_cache(cache)
    for subcache in (decoder_cache, getattr(cache, "cross_attention_cache", decoder_cache)):
        _reject_if(type(subcache) is not DynamicCache, f"the cache is a {type(subcache).__name__}, not a DynamicCache")
        _reject_if(subcache.offloading, "the cache is offloaded")
    layer_types, layer_arguments = cache_utils.get_layer_types_and_kwargs(config)
    if unsupported_types := sorted(set(layer_types) - _LAYER_TYPES):
        raise UnsupportedStepError(f"the model has {unsupported_types[0]} layers")
    for layer in decoder_cache.layers:
        _reject_if(type(layer) not in SUPPORTED_LAYERS, f"the cache has a {type(layer).__name__}")
        _reject_if(getattr(layer, "record_past", False), "the cache records past states")
    windows = [arguments.get("sliding_window") for arguments in layer_arguments]
    _reject_if(len(set(windows) - {None}) > 1, "the model has sliding windows of several sizes")
    cache_windows = [get_window(layer) for layer in decoder_cache.layers]
    has_windows = any(windows) or any(cache_windows)
    _reject_if(has_windows and windows != cache_windows, "the cache was not created with config=model.config")


def _get_unsupported_module_reason(module: nn.Module) -> str | None:
    attributes = vars(module)
    if module.training and not _ignores_training_mode(module):
        return "is in training mode"
    pre_hooks, hooks = get_forward_hook_dicts(module)
    if (pre_hooks or hooks) and not all(map(_is_side_effect_free_hook, (*pre_hooks.values(), *hooks.values()))):
        return "has a forward hook"
    if "_hf_hook" in attributes:
        return "is offloaded or dispatched by accelerate"
    if has_compiled_call(module):
        return "was compiled with Module.compile"
    if (rope_type := attributes.get("rope_type")) is not None:
        for name in rope_type.values() if isinstance(rope_type, dict) else [rope_type]:
            if "dynamic" in name or name == "longrope":
                return f"has rope_type={name!r}, whose frequencies depend on the length"
    for name, value in list(attributes.items()):
        if callable(value) and name not in ("generate", "_compiled_call") and _is_patch(name, value):
            return f"has a patched {name}"
    return None


def _ignores_training_mode(module: nn.Module) -> bool:
    """A module that is added after `model.eval()`, such as a LoRA layer, starts in training mode."""
    is_simple = type(module).__module__.startswith(("torch.nn.modules.", "peft.tuners.lora.layer"))
    return is_simple and not any(vars(module).get(name) for name in ("p", "dropout", "lower", "momentum"))


def _is_side_effect_free_hook(hook: Any) -> bool:
    """transformers' hooks act only if extra outputs are requested, and qfx's own only observe."""
    return hasattr(hook, "is_qfx_observer") or getattr(hook, "__module__", "") == "transformers.utils.output_capturing"


def _is_patch(name: str, value: Any) -> bool:
    if type(value) in (CompiledForward, DiscoveryForward):
        return value.replaced_method is not None
    return name == "forward" or not is_library_code(value)
