"""`qfx.warmup`: runs each variant of a call for which Dynamo compiles a separate graph.

Dynamo distinguishes size 1 from other sizes, a mask from no mask, and `no_grad` from `inference_mode`.
"""

import contextlib
import functools
import itertools
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch import nn

from ..errors import QfxError
from ..interop.language_models import create_warmup_calls, find_causal_model
from ..quantization.execution import Batch, force_eager
from ..quantization.model_state import preserve_inputs, preserve_state
from ..torch_compat.pytree import tree_leaves, tree_map_only
from ..torch_compat.rng import reseed_temporarily
from ..utils import show_progress
from .in_place import get_compiled_forwards, is_warming_up

type Call = Callable[[], Any]


def warm_up_model(model: nn.Module, examples: Any) -> None:
    required_calls, optional_calls = _create_calls(model, examples)
    token = is_warming_up.set(True)
    try:
        with preserve_state(model), reseed_temporarily():
            _run_calls(required_calls, optional_calls)
    finally:
        is_warming_up.reset(token)
    for forward in get_compiled_forwards(model):
        forward.is_warmed_up = True


def _run_calls(required_calls: list[Call], optional_calls: list[Call]) -> None:
    calls = required_calls + optional_calls
    with show_progress("Warming up", 2 * len(calls)) as advance:
        for grad_mode, call in itertools.product((torch.no_grad, torch.inference_mode), calls):
            ignored_errors = [QfxError] if call in optional_calls else []  # a model may reject another batch size
            with contextlib.suppress(*ignored_errors), torch.inference_mode(False), grad_mode():
                call()
            advance(1)
    with force_eager(), torch.no_grad():  # builds the eager kernels, for later calls that match no graph
        for call in required_calls:
            call()


def _create_calls(model: nn.Module, examples: Any) -> tuple[list[Call], list[Call]]:
    """Returns the calls that must succeed, and their variants with other batch sizes and masks."""
    if examples is None:
        examples = []
    elif isinstance(examples, torch.Tensor | Mapping | tuple) or callable(examples):
        examples = [examples]
    elif isinstance(examples, str | bytes) or not hasattr(examples, "__iter__"):
        raise QfxError(f"examples must be inputs of the model, or functions that call it, but is {examples!r}")
    required_calls: list[Call] = []
    optional_calls: list[Call] = []
    for index, example in enumerate(examples):
        if callable(example):
            required_calls.append(example)
        else:
            batch = Batch.create(f"example {index}", example)
            required_calls.append(functools.partial(_run_and_restore_inputs, model, batch))
            variants = itertools.product(_create_variants(batch), (False, True))
            optional_calls += [functools.partial(_run_on_copy, model, *variant) for variant in variants]
    if (language_model := find_causal_model(model)) is not None:
        required_calls += create_warmup_calls(language_model)
    if not required_calls:
        raise QfxError("examples is empty; only a transformers causal language model can warm up without any")
    return required_calls, optional_calls


def _create_variants(batch: Batch) -> Iterator[Batch]:
    """Yields `batch` with one row and with several, each with a full and a padded `attention_mask` if it has one."""
    inputs = batch.args, batch.kwargs
    size = next((len(leaf) for leaf in tree_leaves(inputs) if isinstance(leaf, torch.Tensor) and leaf.ndim), 0)

    def resize_tensor(row_count: int, tensor: torch.Tensor) -> torch.Tensor:
        return tensor[torch.arange(row_count) % size] if tensor.shape[:1] == (size,) else tensor

    for row_count in (1, max(size, 2)) if size else ():
        args, kwargs = tree_map_only(torch.Tensor, functools.partial(resize_tensor, row_count), inputs)
        mask = kwargs.get("attention_mask")
        if isinstance(mask, torch.Tensor) and mask.ndim == 2:
            full_mask, padded_mask = torch.ones_like(mask), torch.ones_like(mask)
            padded_mask[0, -1] = 0
            yield from (Batch(batch.name, args, kwargs | {"attention_mask": mask}) for mask in (full_mask, padded_mask))
        else:
            yield Batch(batch.name, args, kwargs)


def _run_and_restore_inputs(model: nn.Module, batch: Batch) -> None:
    with preserve_inputs(batch):
        batch.run(model)


def _run_on_copy(model: nn.Module, batch: Batch, as_inference_tensors: bool) -> None:
    with torch.inference_mode(as_inference_tensors):
        args, kwargs = tree_map_only(torch.Tensor, lambda tensor: tensor.detach().clone(), (batch.args, batch.kwargs))
    _run_and_restore_inputs(model, Batch(batch.name, args, kwargs))
