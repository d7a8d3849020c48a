"""Adapts a transformers KV cache to compiled blocks, so that they share one graph and append without a copy.

A block calls `cache.update(keys, values, self.layer_idx)`, and Dynamo would compile a graph for each index. So the
block gets a view of the cache that holds its own cache layer. If tracing shows that the index is a `layer_idx`
attribute, the view's `update` uses that layer and never reads the index.

On a CPU, `DynamicLayer`'s `torch.cat` takes longer than the weights do once the text is long. So the keys and values
are the front of a preallocated buffer, and the graph fills one more position of it. A buffer that any other code
can reach is copied first, so no tensor that the user holds shares memory with a later token.
"""

import contextvars
import functools
import sys
from typing import Any

import torch
from torch import nn

from ..torch_compat.dynamo import evaluate_while_tracing, is_accessed_in_trace, reinterpret_tensor
from ..torch_compat.modules import get_submodule_dict
from ..torch_compat.references import is_sole_owner

type Arguments = tuple[tuple[Any, ...], dict[str, Any]]

_CACHE_MODULE = "transformers.cache_utils"
# Subclasses are excluded, since they may keep other per-layer state.
_CACHE_CLASSES = ("DynamicCache", "StaticCache")
_LAYER_CLASSES = ("DynamicLayer", "DynamicSlidingWindowLayer", "StaticLayer", "StaticSlidingWindowLayer")
# A new buffer has `max(_MIN_FREE_POSITIONS, length // _GROWTH_DIVISOR)` unused positions.
_MIN_FREE_POSITIONS, _GROWTH_DIVISOR = 64, 8

# True while Dynamo traces a block's call from its start, as opposed to a frame after a graph break.
is_tracing_whole_block = contextvars.ContextVar("is_tracing_whole_block", default=False)


class BlockCacheView:
    """A mixin for a cache class. An instance shares the real cache's `__dict__`, and so behaves as that cache."""

    __slots__ = ()
    block_layer: Any
    # `block_layer`'s keys and values, plus one unfilled position.
    preallocated_kv: tuple[torch.Tensor, torch.Tensor] | None

    def update(self, keys: torch.Tensor, values: torch.Tensor, layer_idx: int, *args: Any, **kwargs: Any) -> Any:
        is_block_index, is_first_access = evaluate_while_tracing(_inspect_update, (False, False), self, layer_idx)
        if not is_block_index:
            return super().update(keys, values, layer_idx, *args, **kwargs)  # type: ignore[misc]
        layer = self.block_layer
        extended = self.preallocated_kv if is_first_access else None
        if extended is not None and _is_one_position(keys, extended[0]) and _is_one_position(values, extended[1]):
            layer.keys, layer.values = extended
            layer.keys[:, :, -1:], layer.values[:, :, -1:] = keys, values
            return layer.keys, layer.values
        # A first update stores the tensors as they are, and other strides would recompile for the next token.
        return layer.update(keys.contiguous(), values.contiguous(), *args, **kwargs)

    def get_kv_tensors(self) -> list[torch.Tensor]:
        """Returns the tensors of shape [batch, heads, length, head_dim]."""
        tensors = self.block_layer.keys, self.block_layer.values, *(self.preallocated_kv or ())
        return [tensor for tensor in tensors if tensor is not None and tensor.ndim == 4]


def _inspect_update(view: Any, index: Any) -> tuple[bool, bool]:
    """Returns whether `index` is a `layer_idx` attribute, and whether `view.preallocated_kv` is still valid.

    Both arguments are Dynamo's variables. `preallocated_kv` was created before the block's call, so a graph break or an
    earlier access to the layer may have invalidated it.
    """
    is_block_index = index.source is not None and index.source.name.endswith(".layer_idx")
    return is_block_index, is_tracing_whole_block.get() and not is_accessed_in_trace(view.realize().value.block_layer)


def _is_one_position(states: torch.Tensor, buffer: torch.Tensor) -> bool:
    expected_shape = (*buffer.shape[:2], 1, buffer.shape[3])
    return states.dtype == buffer.dtype and states.device == buffer.device and states.shape == expected_shape


class CacheAdapter:
    """Replaces the cache in one block's arguments with a `BlockCacheView`."""

    def __init__(self, block: nn.Module) -> None:
        self._block, self._is_preallocation_enabled = block, True
        paths = [path for path, module in block.named_modules() if "layer_idx" in vars(module)]
        self._indexed_module_paths: list[list[str]] = [path.split(".") if path else [] for path in paths]

    def adapt_arguments(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Arguments | None:
        """Returns the arguments with a view in place of the cache, or None if the call should run eagerly."""
        arguments: tuple[Any, ...] = (*kwargs.items(), *enumerate(args))
        for key, cache in arguments:  # noqa: B007
            if (view_class := _get_view_class(cache.__class__)) is not False:
                break
        else:
            return args, kwargs
        layer = view_class and self._get_block_layer(cache)
        hidden_states = args[0] if args else kwargs.get("hidden_states")
        is_one_token = type(hidden_states) is torch.Tensor and hidden_states.ndim == 3 and hidden_states.shape[1] == 1
        if layer is None or _is_start_of_one_token_prompt(layer, is_one_token):
            return None
        view = object.__new__(view_class)
        view.__dict__, view.block_layer, view.preallocated_kv = cache.__dict__, layer, None
        if _is_extendable(layer):
            if is_one_token and self._is_preallocation_enabled and not torch.is_grad_enabled():
                view.preallocated_kv = extend_kv_buffer(layer, "keys"), extend_kv_buffer(layer, "values")
            else:  # a graph for each of the two layouts would double the number of graphs
                layer.keys, layer.values = layer.keys.contiguous(), layer.values.contiguous()
        if type(key) is str:
            return args, {**kwargs, key: view}
        return (*args[:key], view, *args[key + 1 :]), kwargs

    def disable_preallocation_if_unused(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
        """Returns whether a call with these adapted arguments left `preallocated_kv` unused. If so, disables it.

        An unused buffer would cost a copy of the cache for each token.
        """
        views = [value for value in (*args, *kwargs.values()) if isinstance(value, BlockCacheView)]
        was_unused = any(
            view.preallocated_kv and view.block_layer.keys is not view.preallocated_kv[0] for view in views
        )
        self._is_preallocation_enabled &= not was_unused
        return was_unused

    def _get_block_layer(self, cache: Any) -> Any:
        """Returns the block's layer of `cache`, or None if a view cannot safely bypass `cache.update`."""
        indices = set()  # read on every call, since pruning a model renumbers its layers
        for path in self._indexed_module_paths:
            module: Any = self._block
            for name in path:
                module = None if module is None else get_submodule_dict(module).get(name)
            indices.add(getattr(module, "layer_idx", None))
        index = indices.pop() if len(indices) == 1 else None
        if type(index) is not int or cache.offloading:
            return None
        while len(cache.layers) <= index and cache.layer_class_to_replicate is not None:
            cache.layers.append(cache.layer_class_to_replicate())
        layer: Any = cache.layers[index] if index < len(cache.layers) else None
        if hasattr(layer, "is_qfx_buffer"):
            return layer
        is_supported = _get_transformers_class_name(layer.__class__) in _LAYER_CLASSES
        return layer if is_supported and has_original_update(cache) and has_original_update(layer) else None


def has_original_update(cache_or_layer: Any) -> bool:
    """Returns whether `update` is transformers' own. A view or a replayed step would bypass a patched one."""
    function = getattr(cache_or_layer.update, "__func__", None)
    return getattr(function, "__globals__", {}).get("__name__") == _CACHE_MODULE


def extend_kv_buffer(layer: Any, name: str) -> torch.Tensor:
    """Returns `layer.<name>`, of shape [batch, heads, length, head_dim], with one more position for the caller to fill.

    The result shares its memory only if the tensor is an earlier result, and only `layer` can reach that memory.
    """
    is_exclusive = is_sole_owner(layer, name)
    cached = getattr(layer, name)
    batch, heads, length, head_dim = cached.shape
    stride, address, is_inference = cached.stride(), cached.data_ptr(), torch.is_inference_mode_enabled()
    is_buffer = vars(cached).get("_qfx_extendable") == (address, batch, heads, length, stride, is_inference)
    # One position always stays free: a full buffer is contiguous, and would need a graph of its own.
    if not (is_exclusive and is_buffer) or (length + 2) * head_dim > stride[1]:
        buffer = cached.new_zeros(batch, heads, length + max(_MIN_FREE_POSITIONS, length // _GROWTH_DIVISOR), head_dim)
        buffer[:, :, :length] = cached
        cached, stride, address = buffer, buffer.stride(), buffer.data_ptr()
    # With a real view, Dynamo would also guard on the buffer's size.
    extended = reinterpret_tensor(cached, (batch, heads, length + 1, head_dim), stride, 0)
    vars(extended)["_qfx_extendable"] = address, batch, heads, length + 1, stride, is_inference
    return extended


def _is_extendable(layer: Any) -> bool:
    if type(layer).__name__ != "DynamicLayer" or not layer.is_initialized:
        return False
    keys, values = layer.keys, layer.values
    are_tensors = type(keys) is type(values) is torch.Tensor
    return are_tensors and keys.is_cpu and values.is_cpu and keys.ndim == values.ndim == 4


def _is_start_of_one_token_prompt(layer: Any, is_one_token: bool) -> bool:
    """Dynamo specializes size 1, so a one-token prompt and the step after it would each need a graph for one call."""
    if layer.is_compileable:
        return False
    if layer.is_initialized and layer.keys.ndim == 4:
        return layer.keys.shape[2] == 1
    return is_one_token


@functools.lru_cache(256)
def _get_transformers_class_name(cls: type) -> str:
    return cls.__name__ if cls.__module__ == _CACHE_MODULE else ""


@functools.lru_cache(256)
def _get_view_class(cls: type) -> Any:
    """Returns False if `cls` is not a cache class, and None if it is an unsupported one."""
    cache_utils = sys.modules.get(_CACHE_MODULE)
    if cache_utils is None or cache_utils.Cache not in cls.__mro__:
        return False
    return _create_view_class(cls) if _get_transformers_class_name(cls) in _CACHE_CLASSES else None


@functools.cache  # never evicts, since graphs guard on the class's identity
def _create_view_class(cls: type) -> type:
    return type(f"{cls.__name__}View", (BlockCacheView, cls), {"__slots__": ("block_layer", "preallocated_kv")})
