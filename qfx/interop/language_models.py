"""Recognizes transformers language models, prepares their calibration batches, and runs their `generate()`."""

import functools
import inspect
import sys
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import nn

from ..torch_compat.copying import copy_without_rebinding
from .transformers import get_output_head, is_transformers_model

type Keywords = dict[str, Any]

# The first token is an attention sink for every later position, so its weight is this fraction of the sequence length.
_FIRST_TOKEN_FRACTION = 1 / 16
_WARMUP_PROMPT_LENGTH = 37  # long enough that Inductor parallelizes the prefill's loops


def is_causal_language_model(module: Any) -> bool:
    """Returns whether `module` can generate from token ids alone."""
    if not (is_transformers_model(module) and module.can_generate()) or module.config.is_encoder_decoder:
        return False
    return module.main_input_name == "input_ids" and get_output_head(module) is not None


def find_causal_model(model: nn.Module) -> nn.Module | None:
    """Returns `model`, or the causal language model that it wraps, or None.

    The search stops at a transformers model, because a decoder inside one needs that model's other inputs.
    """
    if is_transformers_model(model):
        return model if is_causal_language_model(model) else None
    return next((causal for child in model.children() if (causal := find_causal_model(child)) is not None), None)


def get_token_limits(model: Any) -> tuple[int, int]:
    """Returns the vocabulary size and the maximum sequence length."""
    config = model.config.get_text_config()
    max_length = getattr(config, "max_position_embeddings", None) or getattr(config, "max_seq_len", None) or 0
    return config.vocab_size, max_length if max_length > 0 else sys.maxsize


def normalize_arguments(model: nn.Module, args: tuple[Any, ...], kwargs: Keywords) -> tuple[tuple[Any, ...], Keywords]:
    """Passes a single positional `input_ids` by keyword, and disables the KV cache, whose size grows with depth."""
    base_model = getattr(model, "get_base_model", lambda: model)()  # unwraps a PEFT model
    if not is_transformers_model(base_model):
        return args, kwargs
    if len(args) == 1 and base_model.main_input_name == "input_ids" and "input_ids" not in kwargs:
        kwargs, args = {"input_ids": args[0], **kwargs}, args[1:]
    return args, {"use_cache": False, **kwargs} if _has_parameter(base_model, "use_cache") and len(args) < 2 else kwargs


def limit_logits(model: nn.Module, kwargs: Keywords) -> Keywords:
    """Returns `kwargs` with `logits_to_keep=1`, if `model` accepts it and no loss needs the other logits."""
    if is_causal_language_model(model) and _has_parameter(model, "logits_to_keep") and "labels" not in kwargs:
        return {"logits_to_keep": 1, **kwargs}
    return kwargs


def _has_parameter(model: nn.Module, name: str) -> bool:
    return name in inspect.signature(type(model).forward).parameters


def compute_token_weights(args: tuple[Any, ...], kwargs: Keywords) -> torch.Tensor | None:
    """Returns the [B * T] weights of the tokens' errors, with 0 for padding, or None if there are no `input_ids`."""
    inputs = args[0] if len(args) == 1 and isinstance(args[0], Mapping) else kwargs
    ids, mask = inputs.get("input_ids"), inputs.get("attention_mask")
    if not isinstance(ids, torch.Tensor) or ids.ndim != 2:
        return None
    is_token = mask != 0 if isinstance(mask, torch.Tensor) and mask.shape == ids.shape else torch.ones_like(ids).bool()
    first_token_weights = (is_token.sum(1, keepdim=True) * _FIRST_TOKEN_FRACTION).clamp(min=1)
    return torch.where(is_token & (is_token.cumsum(1) == 1), first_token_weights, is_token).flatten()


def split_batch(args: tuple[Any, ...], kwargs: Keywords, max_tokens: int) -> list[Keywords]:
    """Splits a batch of only [B, T] tensors into batches of at most `max_tokens`, truncating longer sequences."""
    tensors = {name: value for name, value in kwargs.items() if isinstance(value, torch.Tensor)}
    ids, mask = tensors.get("input_ids"), tensors.get("attention_mask")
    if args or ids is None or ids.ndim != 2 or any(tensor.shape != ids.shape for tensor in tensors.values()):
        return [kwargs]
    batch_size, batches = max(1, max_tokens // ids.shape[1]), []
    for first_row in range(0, len(ids), batch_size):
        rows = slice(first_row, first_row + batch_size)
        start = 0 if mask is None else int(mask[rows].any(0).int().argmax())  # skips left padding
        batches.append(kwargs | {name: tensor[rows, start : start + max_tokens] for name, tensor in tensors.items()})
    return batches


def get_logits(output: Any) -> torch.Tensor | None:
    logits = output.get("logits") if isinstance(output, Mapping) else None
    return logits if isinstance(logits, torch.Tensor) and logits.shape[-1] > 1 else None


def generate_tokens(model: Any, ids: torch.Tensor, length: int, sample: Callable[[torch.Tensor], torch.Tensor]) -> Any:
    """Extends `ids` [B, T] to `length` tokens. `sample` maps logits [B, vocabulary] to the next ids [B, 1]."""
    from transformers import LogitsProcessorList

    def force_sampled_token(ids: torch.Tensor, logits: torch.Tensor) -> torch.Tensor:
        return torch.zeros_like(logits).scatter_(1, sample(logits), 1)

    processors, model = LogitsProcessorList([force_sampled_token]), _copy_with_greedy_config(model, max_length=length)
    return model.generate(ids, attention_mask=torch.ones_like(ids), logits_processor=processors, synced_gpus=False)


def create_warmup_calls(model: Any) -> list[Callable[[], None]]:
    """Returns calls that together run a prefill, a decode step, and a prefill that extends an existing cache."""
    vocabulary_size, max_length = get_token_limits(model)
    length = min(_WARMUP_PROMPT_LENGTH, max_length // 2)

    def run_conversation(batch_size: int, is_padded: bool) -> None:
        ids = torch.arange(batch_size * length, device=model.device).view(batch_size, length) % vocabulary_size
        mask = torch.ones_like(ids)
        mask[0, 0] = not is_padded
        greedy_model = _copy_with_greedy_config(model, max_new_tokens=3, return_dict_in_generate=True)
        # The model's own generation config may select beam search or another cache class.
        options: Keywords = {"synced_gpus": False}
        model.generate(ids, attention_mask=mask, max_new_tokens=3, eos_token_id=None, stop_strings=None, **options)
        for disable_compile in (True, False):  # the fallback path and the replayed decode step have different graphs
            output = greedy_model.generate(ids, attention_mask=mask, disable_compile=disable_compile, **options)
            ids = torch.cat((output.sequences, ids[:, -1:], ids[:, -1:]), 1)
            mask = torch.cat((mask, mask.new_ones(batch_size, ids.shape[1] - mask.shape[1])), 1)
            if hasattr(output.cache, "get_seq_length"):  # `generate()` rejects a plain list, such as RWKV's state
                options["cache"] = output.cache

    return [functools.partial(run_conversation, size, is_padded) for size in (1, 2) for is_padded in (False, True)]


def _copy_with_greedy_config(model: Any, **options: Any) -> Any:
    """Returns a shallow copy without the model's beam search, penalties, stop conditions and use of the RNG."""
    from transformers import GenerationConfig

    model_copy = copy_without_rebinding(model)  # the decode steps that it captures must belong to `model`
    model_copy.generation_config = GenerationConfig(use_cache=True, **options)
    return model_copy
