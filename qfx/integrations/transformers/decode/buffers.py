"""A preallocated copy of a `DynamicCache`, whose length is a device tensor, so that one graph serves every position."""

import copy
from collections.abc import Hashable, Iterator
from typing import Any

import torch
from transformers import cache_utils

from ....errors import UnsupportedStepError
from ....torch_compat.cuda import zero_tensors
from ....torch_compat.dynamo import check_sizes

_MIN_CAPACITY = 256
_MAX_POWER_OF_TWO_CAPACITY = 4096
_ATTENTION_LAYERS = (cache_utils.DynamicLayer, cache_utils.DynamicSlidingWindowLayer)
SUPPORTED_LAYERS = (*_ATTENTION_LAYERS, cache_utils.LinearAttentionLayer, cache_utils.DummyLayer)


def choose_capacity(token_count: int) -> int:
    """Rounds up to a power of two, and above 4096 to a quarter of one, which leaves at most 20% unused."""
    power_of_two = max(_MIN_CAPACITY, 1 << (token_count - 1).bit_length())
    granularity = power_of_two if power_of_two <= _MAX_POWER_OF_TWO_CAPACITY else power_of_two // 8
    return -(-token_count // granularity) * granularity


def get_decoder_cache(cache: Any) -> Any:
    return cache.self_attention_cache if type(cache) is cache_utils.EncoderDecoderCache else cache


def get_window(layer: Any) -> int | None:
    return getattr(layer, "sliding_window", None)


def get_cache_length(cache: Any) -> int:
    layers = get_decoder_cache(cache).layers
    lengths = {layer.get_seq_length() for layer in layers if _has_keys(layer)}
    if len(lengths) != 1:
        raise UnsupportedStepError(f"the cache's attention layers have the lengths {sorted(lengths)}, not one length")
    return int(lengths.pop())


def get_cache_signature(cache: Any) -> tuple[Any, ...]:
    """Returns a key that is equal for two caches if the same buffers can hold both, given enough capacity."""

    def describe_layer(layer: Any) -> Hashable:
        if not _has_keys(layer):
            return type(layer), *((tensor.shape, tensor.dtype) for tensor in _get_tensors(layer))
        return get_window(layer), *((kv.shape[:2], kv.shape[3:], kv.dtype) for kv in _get_tensors(layer))

    cross_shapes = tuple((tensor.shape, tensor.dtype) for tensor in _get_cross_attention_tensors(cache))
    return type(cache), tuple(map(describe_layer, get_decoder_cache(cache).layers)), cross_shapes


class SlotTable:
    """The write index and attention mask that all layers with one window share. Token `t` is in slot `t % size`."""

    def __init__(self, window: int | None, capacity: int, position: torch.Tensor, mask_template: torch.Tensor) -> None:
        self.is_ring = window is not None and window < capacity
        self.size = min(window or capacity, capacity)
        self.position = position
        self.index = torch.zeros_like(position) if self.is_ring else position
        self.mask = mask_template.new_zeros(len(mask_template), 1, 1, self.size)

    def load_mask(self, padding_mask: torch.Tensor) -> None:
        """Initializes the mask from the boolean `padding_mask`, [batch, length]."""
        is_visible = torch.zeros_like(self.mask, dtype=torch.bool)
        self.write_tokens(is_visible.transpose(2, 3), padding_mask[:, None, :, None], padding_mask.shape[1])
        self.mask.copy_(self._convert_mask(is_visible))

    def begin_step(self, is_visible: torch.Tensor) -> None:
        if self.is_ring:
            torch.remainder(self.position, self.size, out=self.index)
        self.mask.index_copy_(3, self.index, self._convert_mask(is_visible))

    def write_tokens(self, buffer: torch.Tensor, tokens: torch.Tensor, length: int) -> None:
        """Writes `tokens`, the last of `length` tokens, along dimension 2."""
        segments = self._get_segments(buffer, min(tokens.shape[2], self.size), length)
        end = tokens.shape[2]
        for segment in reversed(segments):
            segment.copy_(tokens[:, :, end - segment.shape[2] : end])
            end -= segment.shape[2]

    def read_tokens(self, buffer: torch.Tensor, token_count: int, length: int) -> torch.Tensor:
        """Returns a copy of the last `token_count` of `length` tokens."""
        return torch.cat(self._get_segments(buffer, token_count, length), 2)

    def _get_segments(self, buffer: torch.Tensor, token_count: int, length: int) -> list[torch.Tensor]:
        start = (length - token_count) % self.size
        wrapped_count = start + token_count - self.size
        first = buffer[:, :, start : start + token_count]
        return [first, buffer[:, :, :wrapped_count]] if wrapped_count > 0 else [first]

    def _convert_mask(self, is_visible: torch.Tensor) -> torch.Tensor:
        if self.mask.dtype == torch.bool:
            return is_visible
        return (~is_visible).to(self.mask.dtype) * torch.finfo(self.mask.dtype).min


class BufferLayer(cache_utils.CacheLayerMixin):
    """One attention layer's keys and values, [batch, kv_heads, slots.size, head_dim] each."""

    is_compileable = True
    is_qfx_buffer = True  # see `compiler.kv_cache`
    keys: torch.Tensor
    values: torch.Tensor

    def __init__(self, source: Any, slots: SlotTable) -> None:
        self.slots, self.is_sliding, self.is_initialized = slots, source.is_sliding, True
        self.keys, self.values = (
            tensor.new_empty(*tensor.shape[:2], slots.size, tensor.shape[3]) for tensor in _get_tensors(source)
        )

    def update(self, key_states: torch.Tensor, value_states: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
        check_sizes(self.keys.shape[2] == self.values.shape[2])  # one symbol for the capacity
        # The FX pass for decode attention matches exactly these two calls.
        self.keys.index_copy_(2, self.slots.index, key_states)
        self.values.index_copy_(2, self.slots.index, value_states)
        return self.keys, self.values

    def lazy_initialization(self, key_states: torch.Tensor, value_states: torch.Tensor) -> None:
        pass

    def get_mask_sizes(self, query_length: int) -> tuple[int, int]:
        raise UnsupportedStepError("the model builds its own attention mask, and ignores the 4-D mask that it is given")

    def get_seq_length(self) -> Any:
        return self.slots.position[0]

    def get_max_length(self) -> int:
        return self.slots.size


class CacheBuffers:
    """`cache` is what the model is given in place of `source`. Its tensors never change address."""

    def __init__(self, source: Any, capacity: int, mask_template: torch.Tensor) -> None:
        """`mask_template` is [batch, 1, 1, 1], with the dtype and device of the attention masks."""
        self.position = mask_template.new_zeros(1, dtype=torch.int64)
        source_layers = get_decoder_cache(source).layers
        windows = {get_window(layer): None for layer in source_layers if type(layer) in _ATTENTION_LAYERS}
        self.slot_tables = {window: SlotTable(window, capacity, self.position, mask_template) for window in windows}
        self.layers: list[Any] = [
            BufferLayer(layer, self.slot_tables[get_window(layer)]) if _has_keys(layer) else copy.deepcopy(layer)
            for layer in source_layers
        ]
        self.cache: Any = object.__new__(cache_utils.StaticCache)
        cache_utils.Cache.__init__(self.cache, layers=self.layers)
        if source is not get_decoder_cache(source):
            self.cache = cache_utils.EncoderDecoderCache(self.cache, copy.deepcopy(source.cross_attention_cache))

    def get_tensors(self) -> list[torch.Tensor]:
        own_tensors = [tensor for layer in self.layers for tensor in _get_tensors(layer)]
        return [*own_tensors, *_get_cross_attention_tensors(self.cache)]

    def load(self, source: Any, padding_mask: torch.Tensor) -> None:
        """Copies `source`, whose tokens have the boolean `padding_mask`, [batch, length]."""
        length = padding_mask.shape[1]
        self.position.fill_(length)
        for slots in self.slot_tables.values():
            slots.load_mask(padding_mask)
        # A masked slot is multiplied by zero, which would not remove a NaN that an earlier request left there.
        zero_tensors(self.get_tensors())
        for layer, source_layer in zip(self.layers, get_decoder_cache(source).layers, strict=True):
            for buffer, tensor in zip(_get_tensors(layer), _get_tensors(source_layer), strict=True):
                if type(layer) is BufferLayer:
                    layer.slots.write_tokens(buffer, tensor, length)
                else:
                    buffer.copy_(tensor)
        for buffer, tensor in zip(*map(_get_cross_attention_tensors, (self.cache, source)), strict=True):
            buffer.copy_(tensor)

    def store(self, target_layers: list[Any], length: int) -> None:
        """Copies the first `length` tokens into `target_layers`, the layers of the cache that was loaded."""
        for layer, target in zip(self.layers, target_layers, strict=True):
            if type(layer) is not BufferLayer:
                for buffer, tensor in zip(_get_tensors(layer), _get_tensors(target), strict=True):
                    tensor.copy_(buffer)
                continue
            token_count = length
            if target.is_sliding:
                # With `record_past`, the layer keeps one more token, so that `crop(-1)` can undo the last step.
                token_count = min(length, target.sliding_window - (not target.record_past))
                target.cumulative_length = length
            target.keys, target.values = (
                layer.slots.read_tokens(buffer, token_count, length) for buffer in _get_tensors(layer)
            )

    def get_kv_buffers(self) -> list[torch.Tensor]:
        return [tensor for layer in self.layers if type(layer) is BufferLayer for tensor in _get_tensors(layer)]

    def get_key_slots(self, token_index: int) -> list[torch.Tensor]:
        """Returns, for each attention layer, the view of its keys to which that token is written."""
        layers = [layer for layer in self.layers if type(layer) is BufferLayer]
        return [layer.keys[:, :, token_index % layer.slots.size] for layer in layers]

    def get_attention_mask(self, has_layer_types: bool) -> Any:
        """Returns the masks as transformers' `create_masks_for_generate` does: a dict by layer type, or one tensor."""
        masks = {
            "full_attention" if window is None else "sliding_attention": slots.mask
            for window, slots in self.slot_tables.items()
        }
        if has_layer_types:
            return {"conv": None, "linear_attention": None, **masks}
        return next(iter(masks.values()), None)


def _has_keys(layer: Any) -> bool:
    return type(layer) in _ATTENTION_LAYERS and layer.is_initialized


def _get_tensors(layer: Any) -> Iterator[torch.Tensor]:
    if type(layer) is cache_utils.LinearAttentionLayer:
        tensors = [layer.cumulative_length_linear, *layer.conv_states.values(), *layer.recurrent_states.values()]
    else:
        tensors = [layer.keys, layer.values]
    return (tensor for tensor in tensors if tensor is not None)


def _get_cross_attention_tensors(cache: Any) -> list[torch.Tensor]:
    layers = cache.cross_attention_cache.layers if type(cache) is cache_utils.EncoderDecoderCache else []
    return [tensor for layer in layers for tensor in _get_tensors(layer)]
