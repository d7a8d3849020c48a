"""The contenders of the `generate` part."""

import functools
from collections.abc import Callable
from dataclasses import dataclass

import qfx

from .llama import WORKLOADS
from .peers import quantize_with_torchao

_DISTINCT_LAYER_COUNT = 2


@dataclass(frozen=True)
class ModelContender:
    convert: Callable  # changes a bfloat16 model in place
    workloads: tuple[str, ...]
    is_qfx: bool = False
    activations: str | None = None
    requires_gpu: bool = False
    max_new_tokens: int | None = None
    is_default: bool = True

    def is_available(self, device):
        return device != "cpu" or not self.requires_gpu


def _share_layer_weights(model):
    """Makes the layers alternate between two sets of weights, so that all contenders fit in 80 GB together.

    A layer's bfloat16 weights take 436 MB, many times the L2 cache, so every step still reads them from memory.
    """
    layers = model.model.layers
    for index, layer in enumerate(layers):
        source = layers[index % _DISTINCT_LAYER_COUNT]
        for parameter, shared in zip(layer.parameters(), source.parameters(), strict=True):
            parameter.data = shared.data


def _enable_static_cache(model):
    """Makes `generate()` compile the decode step in "reduce-overhead" mode, and reuse one static cache.

    With a new cache for each call, Inductor would record its CUDA graph again. With a cache passed as an argument,
    `generate()` would launch one more kernel per layer and token to crop it.
    """
    from transformers import CompileConfig

    config = CompileConfig(dynamic=False, mode="reduce-overhead")
    config._compile_all_devices = True
    model.generation_config.cache_implementation, model.generation_config.compile_config = "static", config
    create_cache, cache = model._prepare_static_cache, None

    def get_cache(*arguments, **keywords):
        nonlocal cache
        if cache is None:
            cache = create_cache(*arguments, **keywords)
        cache.reset()
        return cache

    model._prepare_static_cache = get_cache


def _compile_bfloat16_decode(model):
    _share_layer_weights(model)
    _enable_static_cache(model)


def _compile_bfloat16_prefill(model):
    """`generate()` never compiles a prefill. Without a KV cache, one compiled graph serves every layer."""
    _share_layer_weights(model)
    model.generation_config.use_cache = False
    for layer in model.model.layers:
        layer.compile(dynamic=False)


def _compile_torchao_decode(model):
    _enable_static_cache(quantize_with_torchao(model))


def _quantize_with_qfx(model, **keywords):
    rehearsal_keywords = {"kernels": "triton"} if model.device.type == "cpu" else {}
    qfx.quantize_compile(model, calibration=None, **keywords, **rehearsal_keywords)


def _create_qfx_contender(workloads, **keywords):
    convert = functools.partial(_quantize_with_qfx, **keywords)
    return ModelContender(convert, tuple(workloads), is_qfx=True, activations=keywords.get("activations"))


MODEL_CONTENDERS = {
    "bfloat16-compiled": ModelContender(_compile_bfloat16_decode, ("decode",)),
    "torchao-int4": ModelContender(_compile_torchao_decode, ("decode",), requires_gpu=True),
    "bfloat16-compiled-layers": ModelContender(_compile_bfloat16_prefill, ("prefill",)),
    # Python's overhead sets this contender's rate, so more tokens would only take longer.
    "bfloat16": ModelContender(_share_layer_weights, tuple(WORKLOADS), max_new_tokens=32),
    "qfx-int4-g128": _create_qfx_contender(WORKLOADS, format="int4", group_size=128),
    "qfx-int4": _create_qfx_contender(WORKLOADS, format="int4"),
    "qfx-int8": _create_qfx_contender(WORKLOADS, format="int8"),
    "qfx-int8-a8": _create_qfx_contender(["prefill"], format="int8", activations="int8"),
    "qfx-fp8-a8": _create_qfx_contender(["prefill"], format="fp8", activations="fp8"),
}
