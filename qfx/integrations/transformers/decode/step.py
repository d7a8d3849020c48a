"""A captured decode step, its inputs, and the pool in which a model's steps stay between `generate()` calls."""

import functools
import threading
import weakref
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

import torch
from torch import nn
from transformers.utils import ModelOutput

from ....compiler.capture.executors import Executor, StepMemory
from ....errors import UnsupportedStepError
from ....torch_compat.pytree import tree_all, tree_flatten, tree_map_only, tree_unflatten
from .buffers import CacheBuffers
from .snapshot import ModelSnapshot

MAX_IDLE_STEPS = 8
_MAX_FAILURES = 64
_CONSTANT_TYPES = (type(None), bool, int, float, str)
_UNWRITTEN_KEY = 384.0  # a sentinel that is exact in every floating-point dtype

# Stored outside the models, so that copies and pickles do not include them.
_pools: "weakref.WeakKeyDictionary[nn.Module, StepPool]" = weakref.WeakKeyDictionary()
_pool_lock = threading.RLock()


class StepInputs:
    """The keyword arguments of one decode step, split into tensors and constants."""

    def __init__(self, arguments: dict[str, Any], is_encoder_decoder: bool) -> None:
        prefix = "decoder_" if is_encoder_decoder else ""
        self.mask_name = f"{prefix}attention_mask"
        other_arguments = dict(arguments)
        other_arguments.pop("tokenizer", None)  # for `stop_strings`; `generate()` passes it on to the model too
        self.cache = other_arguments.pop("cache", None)
        self.padding_mask = other_arguments.pop(self.mask_name, None)
        self.token_ids: Any = other_arguments.get(f"{prefix}input_ids")
        if type(self.token_ids) is not torch.Tensor or self.token_ids.shape[1:] != (1,):
            raise UnsupportedStepError(f"a step's {prefix}input_ids do not have the shape [batch, 1]")
        self._leaves, self._structure = tree_flatten(other_arguments)
        self.tensors = [leaf for leaf in self._leaves if type(leaf) is torch.Tensor]
        self.signature: Hashable = (self._structure, *map(self._describe_leaf, self._leaves))

    def _describe_leaf(self, leaf: Any) -> tuple[Any, ...]:
        if type(leaf) is torch.Tensor and leaf.device == self.token_ids.device:
            return leaf.shape, leaf.dtype
        if type(leaf) in _CONSTANT_TYPES:
            return type(leaf), leaf
        description = f"tensor on {leaf.device}" if type(leaf) is torch.Tensor else type(leaf).__name__
        raise UnsupportedStepError(f"a step's inputs include a {description}")

    def check_padding_mask(self, cache_length: int) -> None:
        expected_shape = (len(self.token_ids), cache_length + 1)
        if self.padding_mask is not None and getattr(self.padding_mask, "shape", None) != expected_shape:
            raise UnsupportedStepError(f"{self.mask_name} does not have the shape [batch, cache length + 1]")

    def get_cached_padding_mask(self, cache_length: int) -> torch.Tensor:
        """Returns a boolean mask, [batch, cache_length]."""
        if self.padding_mask is None:
            return self.token_ids.new_ones(len(self.token_ids), cache_length, dtype=torch.bool)
        return self.padding_mask[:, :cache_length].bool()

    def replace_tensors(self, tensors: list[torch.Tensor]) -> dict[str, Any]:
        """Returns the arguments other than the cache and the mask, with `tensors` in place of `self.tensors`."""
        replacements = iter(tensors)
        leaves = [next(replacements) if type(leaf) is torch.Tensor else leaf for leaf in self._leaves]
        return dict(tree_unflatten(leaves, self._structure))


def expand_encoder_mask(padding_mask: torch.Tensor, model: Any) -> torch.Tensor | None:
    """Returns the cross-attention mask. Given the 2-D mask, the model would read it on the host in each step."""
    if padding_mask.all():
        return None
    is_sdpa = model.config.get_text_config(decoder=True)._attn_implementation == "sdpa"
    return padding_mask[:, None, None].bool() if is_sdpa and padding_mask.ndim == 2 else padding_mask


class StepKey(NamedTuple):
    executor: Executor
    capacity: int
    input_signature: Hashable
    cache_signature: Hashable
    is_inference_mode: bool


class CapturedStep:
    """One decode step, captured for fixed input shapes and a fixed cache capacity.

    It has no reference to the model, so that the model's pool does not keep the model alive.
    """

    def __init__(self, model: Any, key: StepKey, inputs: StepInputs, length: int, weights: list[Any]) -> None:
        self.key = key
        self._input_buffers = [tensor.clone(memory_format=torch.contiguous_format) for tensor in inputs.tensors]
        self._is_token_visible = inputs.token_ids.new_ones(len(inputs.token_ids), 1, 1, 1, dtype=torch.bool)
        config = model.config.get_text_config(decoder=True)
        mask_dtype = torch.bool if config._attn_implementation == "sdpa" else model.dtype
        self._buffers = CacheBuffers(inputs.cache, key.capacity, self._is_token_visible.to(mask_dtype))
        self._arguments = inputs.replace_tensors(self._input_buffers) | {"cache": self._buffers.cache}
        mask = self._buffers.get_attention_mask(getattr(config, "layer_types", None) is not None)
        if mask is not None:
            self._arguments[inputs.mask_name] = mask
        self.load_cache(inputs, length)
        self._capture(model, length, weights)
        self.byte_count = sum(tensor.nbytes for tensor in (*self._buffers.get_tensors(), *self._input_buffers))

    def _capture(self, model: Any, length: int, weights: list[Any]) -> None:
        cache_tensors, key_slots = self._buffers.get_tensors(), self._buffers.get_key_slots(length)
        for slot in key_slots:
            slot.fill_(_UNWRITTEN_KEY)
        memory = StepMemory(weights, self._buffers.get_kv_buffers())
        self._replay, self._outputs = self.key.executor.capture(functools.partial(self._run_model, model), memory)
        if any((slot == _UNWRITTEN_KEY).all() for slot in key_slots):
            raise UnsupportedStepError("a step does not append to every attention layer of the cache")
        if list(map(id, cache_tensors)) != list(map(id, self._buffers.get_tensors())):
            raise UnsupportedStepError("the model replaces its cache's tensors, instead of updating them in place")

    def load_cache(self, inputs: StepInputs, length: int) -> None:
        self._buffers.load(inputs.cache, inputs.get_cached_padding_mask(length))
        self._is_token_visible.fill_(True)

    def store_cache(self, target_layers: list[Any], length: int) -> None:
        with self.key.executor.activate(), torch.inference_mode(self.key.is_inference_mode), torch.no_grad():
            self._buffers.store(target_layers, length)

    def run(self, inputs: StepInputs, previous: StepInputs | None, length: int, model: Any = None) -> ModelOutput:
        """Replays the step, or with `model` runs it uncaptured. `previous` were the inputs of the last call."""
        for index, tensor in enumerate(inputs.tensors):
            if previous is None or tensor is not previous.tensors[index]:
                self._input_buffers[index].copy_(tensor)
        if inputs.padding_mask is not None:
            self._is_token_visible.copy_(inputs.padding_mask[:, None, None, -1:])
        if model is None:
            self._replay(length + 1)
        create_output, fields = self._outputs if model is None else self._run_model(model)
        return create_output(cache=inputs.cache, **tree_map_only(torch.Tensor, torch.clone, fields))

    def _run_model(self, model: Any) -> tuple[Callable[..., ModelOutput], dict[str, Any]]:
        for slots in self._buffers.slot_tables.values():
            slots.begin_step(self._is_token_visible)
        output = model(**self._arguments)
        self._buffers.position.add_(1)
        if not isinstance(output, ModelOutput) or output.get("cache") is not self._buffers.cache:
            raise UnsupportedStepError("the model does not return the cache that it is given")
        # `generate()` takes the encoder's outputs from its own arguments.
        fields = {name: field for name, field in output.items() if name != "cache" and not name.startswith("encoder_")}
        if names := [name for name, field in fields.items() if not tree_all(torch.is_tensor, field)]:
            raise UnsupportedStepError(f"the model's output has the field {names[0]}, which is not made of tensors")
        return type(output), fields


class StepPool:
    """Steps captured from one state of one model. A step is either idle here, or used by one `generate()` call."""

    def __init__(self, snapshot: ModelSnapshot) -> None:
        self.state = snapshot.state
        self.idle_steps: list[CapturedStep] = []  # least recently used first
        self.failures: dict[StepKey, str] = {}
        # `model.to()` frees the weights that the graphs read, and calls no hook.
        reference = weakref.ref(self)

        def clear_steps(_: Any) -> None:
            if (pool := reference()) is not None:
                pool.idle_steps = []

        self._storage_reference = weakref.ref(max(snapshot.storages, key=len), clear_steps)

    def acquire(self, key: StepKey) -> CapturedStep | None:
        with _pool_lock:
            steps = self.idle_steps
            step = next((step for step in reversed(steps) if step.key == key), None)
            self.idle_steps = [other for other in steps if other is not step]
            return step

    def release(self, step: CapturedStep) -> None:
        max_bytes = step.key.executor.max_idle_bytes
        if step.byte_count > max_bytes:
            return
        with _pool_lock:
            steps = [*self.idle_steps, step][-MAX_IDLE_STEPS:]
            while sum(step.byte_count for step in steps) > max_bytes:
                del steps[0]
            self.idle_steps = steps

    def record_failure(self, key: StepKey, reason: str) -> None:
        with _pool_lock:
            self.failures = dict([*self.failures.items(), (key, reason)][-_MAX_FAILURES:])

    def is_valid_for(self, snapshot: ModelSnapshot) -> bool:
        return self._storage_reference() is not None and self.state == snapshot.state


def get_pool(model: nn.Module, snapshot: ModelSnapshot) -> StepPool:
    """Replaces the model's pool if the model has changed since its steps were captured."""
    with _pool_lock:
        pool = _pools.get(model)
        if pool is None or not pool.is_valid_for(snapshot):
            pool = _pools[model] = StepPool(snapshot)
        return pool


def discard_pool(model: nn.Module) -> None:
    with _pool_lock:
        _pools.pop(model, None)
