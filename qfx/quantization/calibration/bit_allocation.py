"""Implements `bits=`: measures each weight's sensitivity, and chooses formats that meet the budget at the least loss.

The measurement backpropagates a random gradient whose covariance is the output's Fisher information. The squared inner
product of a weight's gradient and its quantization error then averages twice the KL divergence that the error adds.
Rows have independent errors, so each row is a separate sample, and a few backward passes measure all weights.
"""

import functools
import itertools
import statistics
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import nn

from ...algorithms import quantize_matrix
from ...algorithms.bit_allocation import AllocationOption, allocate_shared_bits
from ...errors import QfxError, warn
from ...formats import InnerTensors, WeightSpec
from ...formats.spec import ceil_div
from ...interop.language_models import compute_token_weights, get_logits, split_batch
from ...interop.vllm import get_merge_key, get_shared_input_key
from ...kernels import PackedWeightSpec
from ...torch_compat.distributed import get_local_tensor
from ...torch_compat.pytree import tree_leaves
from ...utils import show_progress
from ..config import BitBudget, FormatConfig
from ..execution import Batch
from ..plan import WeightPlan, is_quantized
from .context import CalibrationContext, Probes

_MAX_BACKWARD_PASSES, _MAX_TOKENS_PER_PASS = 8, 512
_SAMPLE_ROW_COUNT = 32  # enough to compare the rounding errors of formats
_BUDGET_TOLERANCE = 0.01
_EXPORT_FORMATS = ("int4s", "int4z")
_VOCABULARY_SENSITIVITY = 1e6  # without data, embeddings and heads get 8 bits first, as they do with any 4-bit format


class BitAllocator:
    def __init__(self, budget: BitBudget, plans: Sequence[WeightPlan]) -> None:
        """Raises if `budget` cannot be met, before calibration spends any time."""
        self.bits, self.candidates = budget.bits, budget.candidates
        quantized = [get_local_tensor(plan.weight) for plan in plans if is_quantized(plan.weight) and not plan.spec]
        fixed = [plan.spec for plan in plans if plan.spec and not plan.is_format_selectable]
        budgeted = [plan.spec for plan in plans if plan.spec and plan.is_format_selectable]
        self.element_count = sum(weight.numel() for weight in quantized)
        self.element_count += sum(spec.row_count * spec.column_count for spec in fixed + budgeted)
        self.fixed_bytes = sum(weight.nbytes for weight in quantized) + sum(spec.nbytes for spec in fixed)
        min_bytes = sum(min(candidate.nbytes for candidate in self._create_specs(spec)) for spec in budgeted)
        if (min_bits := self._compute_average_bits(min_bytes)) > self.bits * (1 + _BUDGET_TOLERANCE):
            raise QfxError(f"bits={self.bits:g} is too few: the minimum for this model is {min_bits:.2f}")
        deferred = [plan for plan in plans if plan.deferred_format]
        if sum(plan.weight.numel() for plan in deferred) > _BUDGET_TOLERANCE * self.element_count:
            name = max(deferred, key=lambda plan: plan.weight.numel()).name
            warn(f"bits= leaves out weights whose usage only a call shows, such as {name}; pass example_inputs=")

    def assign_trial_format(self, plan: WeightPlan) -> WeightPlan:
        """Returns `plan` in the first candidate format, in which sensitivity is measured."""
        return replace(plan, spec=self._create_specs(plan.spec)[0]) if plan.spec and plan.is_format_selectable else plan

    def choose_formats(self, context: CalibrationContext, losses: Mapping[int, float] | None) -> list[WeightPlan]:
        """Returns `context.plans` in their final formats.

        `losses` are those of the trial formats. If it is None, the relative errors of all weights count equally.
        """
        plans = list(context.plans)
        specs = {
            i: self._create_specs(context.get_spec(i)) for i, plan in enumerate(plans) if plan.is_format_selectable
        }
        options = []
        for index in specs:
            matrix = context.load_matrix(index)
            rows = matrix[:: ceil_div(len(matrix), _SAMPLE_ROW_COUNT)]
            errors = [_compute_relative_error(format, rows) for format in self.candidates]
            prior = _VOCABULARY_SENSITIVITY if plans[index].is_embedding_or_head else 1
            sensitivity = prior if losses is None else losses[index] / errors[0]
            pairs = zip(specs[index], errors, strict=True)
            options.append([AllocationOption(spec.nbytes, sensitivity * error) for spec, error in pairs])
        # Linears that share an input get one format, so that qfx can fuse them and vLLM can merge them. So do all the
        # experts of a layer, unless that step is too coarse for the budget and the format is not meant for export.
        key_functions = [get_merge_key] + (
            [] if self.candidates[0].format in _EXPORT_FORMATS else [get_shared_input_key]
        )
        factors = (1, 1 + _BUDGET_TOLERANCE)  # with coarse size steps, slightly over the budget may be closer
        for get_key, factor in itertools.product(key_functions, factors):
            keys = [get_key(plans[index].name, specs[index][0].column_count) for index in specs]
            choices = allocate_shared_bits(
                options, keys, factor * self.bits * self.element_count / 8 - self.fixed_bytes
            )
            chosen_specs = {index: specs[index][choice] for index, choice in zip(specs, choices, strict=True)}
            average_bits = self._compute_average_bits(sum(spec.nbytes for spec in chosen_specs.values()))
            if average_bits >= self.bits * (1 - _BUDGET_TOLERANCE):
                break
        else:
            warn(f"qfx stores {average_bits:.2f} bits per weight, the closest its formats get to bits={self.bits:g}")
        return [replace(plan, spec=chosen_specs.get(index, plan.spec)) for index, plan in enumerate(plans)]

    def _create_specs(self, spec: WeightSpec) -> list[WeightSpec]:
        return [format.create_spec(spec.shape, spec.has_column_affine) for format in self.candidates]

    def _compute_average_bits(self, budgeted_bytes: int) -> float:
        return 8 * (self.fixed_bytes + budgeted_bytes) / self.element_count


def compute_quantization_error(spec: WeightSpec, matrix: torch.Tensor, inner_tensors: InnerTensors) -> torch.Tensor:
    """Returns the float32 values that `inner_tensors` decode to, minus `matrix`."""
    layout = PackedWeightSpec(spec, "reference").layout
    inner_tensors = {name: tensor.to(matrix.device) for name, tensor in inner_tensors.items()}
    return layout.decode_matrix(spec, inner_tensors, range(spec.row_count), torch.float32).sub_(matrix)


def _compute_relative_error(format: FormatConfig, rows: torch.Tensor) -> float:
    """Returns the squared error of the data-free fit of `rows`, relative to their squared norm."""
    tiny, spec = torch.finfo(torch.float32).tiny, format.create_spec(tuple(rows.shape), has_column_affine=False)
    rows = rows.float() / rows.abs().amax().float().clamp(min=tiny)
    error = compute_quantization_error(spec, rows, quantize_matrix(spec, rows))
    return max(tiny, float(error.square().sum() / rows.square().sum().clamp(min=tiny)))


def measure_losses(
    context: CalibrationContext, module: nn.Module, batches: Sequence[Batch], trial_tensors: Mapping[int, InnerTensors]
) -> dict[int, float]:
    """Returns the loss that each weight's `trial_tensors` add to the output of `module`, up to a common factor."""
    probes, generator = Probes(context), torch.Generator().manual_seed(0)
    samples: dict[int, list[float]] = {index: [] for index in trial_tensors}
    micro_batches = [
        replace(batch, kwargs=kwargs)
        for batch in batches
        for kwargs in split_batch(batch.args, batch.kwargs, _MAX_TOKENS_PER_PASS)
    ]
    micro_batches = micro_batches[:: max(1, len(micro_batches) // _MAX_BACKWARD_PASSES)][:_MAX_BACKWARD_PASSES]

    def record_sample(index: int, probe: torch.Tensor) -> None:
        assert probe.grad is not None
        gradient, probe.grad = probe.grad.to_dense(), None  # only one weight's gradient is alive at a time
        error = compute_quantization_error(context.get_spec(index), context.load_matrix(index), trial_tensors[index])
        row_products = error.mul_(context.flatten_to_matrix(index, gradient)).sum(1)
        samples[index].append(float(row_products.cpu().double().square().sum()))
        advance(gradient.numel())

    weights = [probes.weights[index].requires_grad_() for index in trial_tensors]
    for index, weight in zip(trial_tensors, weights, strict=True):
        weight.register_post_accumulate_grad_hook(functools.partial(record_sample, index))
    element_count = len(micro_batches) * sum(weight.numel() for weight in weights)
    with context.swap_parameters(probes.weights), show_progress("Measuring layers", element_count) as advance:
        for batch in map(context.move_batch, micro_batches):
            with torch.enable_grad(), probes.intercept_ops():
                with context.enable_autocast():
                    outputs, gradients = _sample_output_gradients(batch, batch.run(module), generator)
                torch.autograd.backward(outputs, gradients, inputs=weights)
    # The median discards rare sequences with huge gradients, for which the loss is far from quadratic.
    losses = {index: statistics.median_low(values) * len(values) for index, values in samples.items() if values}
    if not 0 < sum(losses.values()) < torch.inf:
        raise QfxError("its gradients are all zero, or not finite")
    # A weight that no input reached, such as a vision tower's on text, gets the median loss.
    return dict.fromkeys(trial_tensors, statistics.median_low(losses.values())) | losses


def _sample_output_gradients(
    batch: Batch, result: Any, generator: torch.Generator
) -> tuple[list[torch.Tensor], list[torch.Tensor]]:
    """Returns the outputs in `result` and random gradients: for the KL of logits, or else relative squared error."""
    logits = get_logits(result)
    leaves = [logits] if logits is not None else tree_leaves(dict(result) if isinstance(result, Mapping) else result)
    outputs = [leaf for leaf in leaves if isinstance(leaf, torch.Tensor) and leaf.requires_grad]
    if not outputs:
        raise QfxError("its output has no gradient")
    token_weights, gradients = compute_token_weights(batch.args, batch.kwargs), []
    for output in outputs:
        values = output.detach().float()
        noise = torch.randn(values.shape, generator=generator, dtype=torch.float32, device="cpu").to(values.device)
        if logits is None:
            noise /= values.square().mean().sqrt().clamp(min=torch.finfo(torch.float32).eps)
        else:  # covariance diag(p) - p p^T
            probabilities = values.softmax(-1)
            noise *= probabilities.sqrt()
            noise -= probabilities * noise.sum(-1, keepdim=True)
        if token_weights is not None and values.ndim == 3 and values[..., 0].numel() == len(token_weights):
            noise *= (token_weights > 0).view(*values.shape[:2], 1).to(noise.device)  # excludes padding
        gradients.append(noise.to(output.dtype))
    return outputs, gradients
