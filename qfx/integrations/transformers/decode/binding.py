"""Keeps the `DynamicCache` that `generate()` holds correct while its contents are in a step's buffers.

While it is bound to a step, the cache's class is a subclass that answers the generation loop's per-token queries in
constant time. Any other access to the cache or to one of its layers unbinds it first, which copies the contents back.
"""

import functools
from collections.abc import Callable
from typing import Any

from transformers import DynamicCache, cache_utils

from .step import CapturedStep

_BINDING_ATTRIBUTE = "_qfx_binding"


class CacheBinding:
    def __init__(self, cache: Any, step: CapturedStep, length: int, release: Callable[[CapturedStep], None]) -> None:
        """`step` has loaded the `length` tokens of `cache`, and is passed to `release` when the binding ends."""
        self.step, self.length, self._cache, self._release = step, length, cache, release
        self.is_active, self.has_pending_crop = True, False
        self._layers = cache.layers
        self._original_classes: list[tuple[Any, Any]] = [(owner, type(owner)) for owner in (cache, *self._layers)]
        for layer in self._layers:
            if isinstance(layer, cache_utils.DynamicLayer):
                layer.keys = layer.values = None
        for owner, cls in self._original_classes:
            vars(owner)[_BINDING_ATTRIBUTE] = self
            owner.__class__ = _BoundCache if owner is cache else _create_bound_class(cls)

    def unbind(self, keep_contents: bool = True) -> None:
        if not self.is_active:
            return
        self.is_active = False
        for owner, cls in self._original_classes:
            object.__setattr__(owner, "__class__", cls)
            del vars(owner)[_BINDING_ATTRIBUTE]
        if keep_contents:
            self.step.store_cache(self._layers, self.length)
        self._release(self.step)
        del self.step
        if keep_contents and self.has_pending_crop:
            self._cache.crop(0)

    def crop(self, tokens_to_remove: int) -> None:
        if tokens_to_remove == 0:
            self.has_pending_crop = True
        else:
            self.unbind()
            self._cache.crop(tokens_to_remove)


def _unbind_and_get(owner: Any, name: str) -> Any:
    object.__getattribute__(owner, _BINDING_ATTRIBUTE).unbind()
    return getattr(owner, name)


def _unbind_and_set(owner: Any, name: str, value: Any) -> None:
    object.__getattribute__(owner, _BINDING_ATTRIBUTE).unbind()
    setattr(owner, name, value)


@functools.cache
def _create_bound_class(layer_class: type) -> type:
    # transformers would register a subclass as the implementation of the `_layer_type` that it inherits.
    attributes = {"__getattribute__": _unbind_and_get, "__setattr__": _unbind_and_set, "_layer_type": None}
    return type(layer_class.__name__, (layer_class,), attributes)


class _BoundCache(DynamicCache):
    __setattr__ = _unbind_and_set

    def __getattribute__(self, name: str) -> Any:
        binding = object.__getattribute__(self, _BINDING_ATTRIBUTE)
        match name:
            case "__class__":
                return DynamicCache
            case "is_compileable":
                return False
            case "crop":
                return binding.crop
            case "get_seq_length":
                return functools.partial(_get_length, self, binding)
        return _unbind_and_get(self, name)

    def __len__(self) -> int:
        return len(object.__getattribute__(self, "layers"))


def _get_length(cache: DynamicCache, binding: CacheBinding, layer_idx: int = 0) -> int:
    return binding.length if binding.is_active and layer_idx == 0 else DynamicCache.get_seq_length(cache, layer_idx)
