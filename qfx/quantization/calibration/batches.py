"""Calibration batches: the user's, validated, or text that a causal language model samples from itself."""

import contextlib
from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch import nn

from ...errors import QfxError
from ...interop.language_models import generate_tokens, get_token_limits, normalize_arguments
from ...torch_compat.pytree import tree_leaves
from ...torch_compat.rng import PrivateRng
from ...utils import show_progress
from ..execution import Batch
from ..model_state import preserve_state
from .context import CalibrationContext, Probes

_BATCH_TYPES = "a tensor, a tuple of arguments or a dict of keywords"

# Many short samples are fast to generate in parallel. Concatenating them also covers later positions.
_MAX_SAMPLE_LENGTH, _SAMPLES_PER_SEQUENCE = 128, 4
_MIN_SAMPLE_COUNT, _SAMPLING_BATCH_SIZE = 32, 64
_SEQUENCES_PER_RANDOM_SEQUENCE = 8
# A Hessian needs a few tokens per input channel of the widest layer. The count is independent of depth, so
# calibration time is linear in depth.
_TOKENS_PER_INPUT_CHANNEL = 8 / 3
_MAX_CPU_TOKENS, _MAX_ACCELERATOR_TOKENS = 1 << 13, 1 << 15


def read_batches(model: nn.Module, calibration: Any) -> list[Batch]:
    """Consumes and validates the `calibration` argument. A single tensor or dict is one batch."""
    if _is_argument_tuple(calibration):
        raise QfxError("calibration is a tuple of dissimilar tensors; to pass it as one batch, put it in a list")
    iterable = [calibration] if isinstance(calibration, torch.Tensor | Mapping) else calibration
    if not isinstance(iterable, Iterable) and not hasattr(iterable, "__getitem__"):
        raise QfxError(f"calibration must be 'auto', None or an iterable of batches, but is {calibration!r}")
    try:
        with preserve_state(model), PrivateRng().activate():  # the iterable may call the model, or shuffle
            items = list(iterable)
    except Exception as error:
        raise QfxError(f"reading calibration failed: {type(error).__name__}: {error}") from error
    if not items:
        raise QfxError(f"calibration is empty; pass at least one batch, as {_BATCH_TYPES}")
    return [_validate_batch(_create_batch(model, f"calibration batch {i}", item)) for i, item in enumerate(items)]


def create_dummy_batch(language_model: nn.Module) -> Batch:
    return _create_batch(language_model, "a few tokens", torch.arange(4, 12)[None])


def _create_batch(model: nn.Module, name: str, inputs: Any) -> Batch:
    batch = Batch.create(name, inputs)
    return Batch(name, *normalize_arguments(model, batch.args, batch.kwargs))


def _is_argument_tuple(value: Any) -> bool:
    """Distinguishes a tuple such as (input_ids, attention_mask) from the similar batches that `split` returns."""
    if not isinstance(value, tuple) or not all(isinstance(item, torch.Tensor) and not item.is_meta for item in value):
        return False
    return len({(tensor.dtype, tensor.ndim, bool(((tensor == 0) | (tensor == 1)).all())) for tensor in value}) > 1


def _validate_batch(batch: Batch) -> Batch:
    leaves = tree_leaves([dict(arg) if isinstance(arg, Mapping) else arg for arg in (*batch.args, batch.kwargs)])
    tensors = [leaf for leaf in leaves if isinstance(leaf, torch.Tensor)]
    if all(isinstance(leaf, str | bytes | int | float | None) for leaf in leaves):
        advice = "; tokenize text first" if any(isinstance(leaf, str) for leaf in leaves) else ""
        raise QfxError(f"{batch.name} holds no tensor, but must be {_BATCH_TYPES}{advice}")
    if tensors and all(tensor.is_meta or not tensor.numel() for tensor in tensors):
        raise QfxError(f"{batch.name} is empty: its tensors hold no values")
    return batch


def sample_batches(context: CalibrationContext, language_model: nn.Module, sample_multiplier: int) -> list[Batch]:
    """Generates calibration text. Each sample starts with a random token, which varies topics and languages."""
    probes = Probes(context)  # a run on probes raises if the model mutates its weights
    with context.swap_parameters(probes.weights), context.enable_autocast(), probes.intercept_ops():
        context.move_batch(create_dummy_batch(language_model)).run(language_model)
    vocabulary_size, max_sequence_length = get_token_limits(language_model)
    sample_count, sample_length = _choose_sample_shape(context, max_sequence_length)
    generator, batches = torch.Generator().manual_seed(0), []
    prompts = torch.randint(vocabulary_size, (sample_multiplier, sample_count, 1), generator=generator, device="cpu")
    progress = show_progress("Sampling text", prompts.numel() * (sample_length - 1))
    # A dispatch mode slows generation, so only a model that drew random numbers in the call above gets one.
    rng = context.rng.activate() if context.rng.has_drawn else contextlib.nullcontext()
    with context.swap_parameters(context.int8_copies), context.enable_autocast(), rng, progress as advance:

        def choose_tokens(logits: torch.Tensor) -> torch.Tensor:
            advance(len(logits))
            return _sample_tokens(logits, generator)

        for ids in (chunk for group in prompts for chunk in group.split(_SAMPLING_BATCH_SIZE)):
            samples = generate_tokens(language_model, ids.to(context.get_device(0)), sample_length, choose_tokens)
            sequences = samples.reshape(-1, _SAMPLES_PER_SEQUENCE * sample_length)
            # Random sequences cover text that the model would not generate. Their ids follow Zipf's law, because
            # tokenizers give frequent tokens low ids.
            shape = (len(sequences) // _SEQUENCES_PER_RANDOM_SEQUENCE, sequences.shape[1])
            exponents = torch.rand(shape, generator=generator, dtype=torch.float32, device="cpu")
            sequences = torch.cat([sequences, ((vocabulary_size**exponents).long() - 1).to(sequences.device)])
            inputs = {"input_ids": sequences, "attention_mask": torch.ones_like(sequences)}
            batches.append(_create_batch(language_model, "its own text", inputs))
    return batches


def _choose_sample_shape(context: CalibrationContext, max_sequence_length: int) -> tuple[int, int]:
    """Returns the number of samples and their length. Assumes that a token reaches two experts of a stack."""
    indices = range(len(context.plans))
    channel_count = max(context.get_spec(i).column_count * max(1, context.get_expert_count(i) // 2) for i in indices)
    max_tokens = _MAX_CPU_TOKENS if context.get_device(0).type == "cpu" else _MAX_ACCELERATOR_TOKENS
    token_count = min(round(_TOKENS_PER_INPUT_CHANNEL * channel_count), max_tokens)
    max_length = min(_MAX_SAMPLE_LENGTH, max_sequence_length // _SAMPLES_PER_SEQUENCE)
    length = max(2, min(max_length, token_count // _MIN_SAMPLE_COUNT))
    return _SAMPLES_PER_SEQUENCE * max(1, token_count // length // _SAMPLES_PER_SEQUENCE), length


def _sample_tokens(logits: torch.Tensor, generator: torch.Generator) -> torch.Tensor:
    """Samples reproducibly on any device: the RNG is on the CPU, and an integer cumsum is order-independent."""
    cdf = logits.softmax(-1).mul_(2.0**40).long().cumsum_(-1)
    uniform = torch.rand(len(logits), 1, generator=generator, dtype=torch.float32, device="cpu").to(logits.device)
    return torch.searchsorted(cdf, (uniform * cdf[:, -1:]).long(), right=True).clamp_(max=logits.shape[1] - 1)
