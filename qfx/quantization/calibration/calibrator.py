"""Implements `calibration=` and `bits=`. The results go into the weights' plans; the model keeps its values."""

import contextlib
import threading
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import nn

from ...algorithms import quantize_matrix
from ...errors import QfxError, get_first_line, warn, warn_once
from ...formats import WeightSpec
from ...interop.distributed import run_with_rank_zero_result
from ...interop.language_models import find_causal_model
from ...torch_compat.dispatch import disable_autocast
from ...torch_compat.distributed import get_local_tensor, is_managed_by_fsdp
from ..config import AUTO, QuantizationConfig
from ..convert import OffloadedWeights, load_weight_values
from ..execution import Batch, discover_usages
from ..plan import WeightPlan
from ..reasons import Reason
from .batches import create_dummy_batch, read_batches, sample_batches
from .bit_allocation import BitAllocator, measure_losses
from .context import CalibrationContext
from .hessians import run_gptq_on_batches

# A batch may set torch's process-wide flags, which concurrent runs would not restore correctly.
_lock = threading.RLock()


class Calibrator:
    """Runs discovery and GPTQ. It outlives the float weights, so it must not store the plans that reference them."""

    def __init__(
        self, model: nn.Module, config: QuantizationConfig, offloaded: OffloadedWeights, device: torch.device | None
    ) -> None:
        """Reads and validates the user's batches."""
        self.model, self.config, self.offloaded, self.device = model, config, offloaded, device
        entries = [(module, *entry) for module in model.modules() for entry in module.named_parameters(recurse=False)]
        is_sharded = any(
            get_local_tensor(weight) is not weight or is_managed_by_fsdp(module) for module, _, weight in entries
        )
        is_meta = any(weight.is_meta and (id(module), name) not in offloaded for module, name, weight in entries)
        self.unavailable_cause = None  # why the model cannot run
        if is_sharded:
            self.unavailable_cause = "part of the model was sharded, and one rank cannot run it alone"
        elif is_meta or (device and device.type == "meta"):
            self.unavailable_cause = "the model was on the meta device, where it cannot be calibrated"
            if config.budget and not config.has_batches:
                raise QfxError("bits= needs the values of the weights, but the model is on the meta device")
        if self.unavailable_cause and config.has_batches:
            raise QfxError(f"calibration batches cannot be used, because {self.unavailable_cause}")
        self.batches = read_batches(model, config.calibration) if config.has_batches else []
        can_sample = not self.batches and config.calibration == AUTO and not self.unavailable_cause
        # The module that is called on the batches, or None if there will be no batches.
        self.entry_module = model if self.batches else find_causal_model(model) if can_sample else None

    def discover_usages(self, plans: list[WeightPlan]) -> list[WeightPlan]:
        """Resolves deferred plans with one call now, so that their weights are calibrated too."""
        formats = [plan.deferred_format for plan in plans if plan.deferred_format]
        module, context = self.entry_module, CalibrationContext(self.model, [], self.offloaded, None)
        if formats and self.batches:
            return discover_usages(self.model, plans, context.move_batch(self.batches[0]))
        if module is not None and any(format.is_sub_byte for format in formats):
            with contextlib.suppress(QfxError):  # sampling will fail in the same way, and warn
                return discover_usages(module, plans, context.move_batch(create_dummy_batch(module)))
        return plans

    def calibrate(self, plans: list[WeightPlan]) -> list[WeightPlan]:
        """Returns `plans` with their final formats, and with `calibrated_tensors` where GPTQ ran."""
        if not (selected := [plan for plan in plans if plan.spec]):
            if self.batches or self.config.budget:
                warn("calibration and bits have no effect, since no weight is left to quantize")
            return plans
        allocator = BitAllocator(self.config.budget, plans) if self.config.budget else None
        selected = list(map(allocator.assign_trial_format, selected)) if allocator else selected
        context = CalibrationContext(self.model, selected, self.offloaded, self.device)
        with torch.inference_mode(False), torch.no_grad(), disable_autocast():
            if self.entry_module is not None and self._select_for_gptq(selected):
                results = iter(self._calibrate_across_ranks(context, allocator))
            else:
                results = iter(self._plan_without_data(context, allocator))
        return [next(results) if plan.spec else plan for plan in plans]

    def _select_for_gptq(self, plans: Sequence[WeightPlan]) -> list[int]:
        """Returns the indices of the weights to calibrate.

        8-bit weights have too little error to justify sampling text. An 8-bit head is excluded even with the user's
        batches, because GPTQ would add as much error to the tied embedding as it removes from the head.
        """
        return [
            i for i, plan in enumerate(plans) if plan.is_sub_byte or (self.batches and not plan.is_embedding_or_head)
        ]

    def _plan_without_data(self, context: CalibrationContext, allocator: BitAllocator | None) -> list[WeightPlan]:
        if allocator and self.config.calibration == AUTO and any(plan.is_format_selectable for plan in context.plans):
            warn("bits= has no inputs to measure this model on, and uses only its weights; pass calibration=")
        plans = allocator.choose_formats(context, None) if allocator else list(context.plans)
        cause = self.unavailable_cause
        return report_skipped_calibration(self.model, plans, self.config, cause) if cause else plans

    def _calibrate_across_ranks(self, context: CalibrationContext, allocator: BitAllocator | None) -> list[WeightPlan]:
        """Calibrates locally, and returns rank 0's result if that rank is calibrating the same weights."""
        plans = context.plans

        def describe_job() -> Iterator[Any]:
            yield self.config.budget, bool(self.batches)
            for plan in plans:
                yield from (plan.name, plan.spec, plan.axis_order, load_weight_values(plan, self.offloaded))

        def run_job() -> list[tuple[Any, ...]]:
            with _lock:
                results = self._calibrate_or_fall_back(context, allocator)
            return [(plan.spec and plan.spec.to_stored(), plan.calibrated_tensors, plan.message) for plan in results]

        serialized = run_with_rank_zero_result(describe_job, run_job, lambda results: [spec for spec, *_ in results])
        return [
            replace(plan, spec=WeightSpec.from_stored(spec), calibrated_tensors=tensors).with_stored_message(message)
            for plan, (spec, tensors, message) in zip(plans, serialized, strict=True)
        ]

    def _calibrate_or_fall_back(self, context: CalibrationContext, allocator: BitAllocator | None) -> list[WeightPlan]:
        """Falls back to the data-free fit if calibration on sampled text fails. The user's batches must succeed."""
        plans = context.plans
        try:
            return self._calibrate_on_batches(context, allocator)
        except Exception as error:
            if self.batches:
                raise
            cause = f"calibrating on its own text failed ({_summarize_error(error)})"
        finally:
            context.plans, context.int8_copies = plans, {}
        warn(f"qfx is using its less accurate data-free fit, because {cause}. Pass batches as calibration=, or None.")
        return _mark_data_free(allocator.choose_formats(context, None) if allocator else plans, cause)

    def _calibrate_on_batches(self, context: CalibrationContext, allocator: BitAllocator | None) -> list[WeightPlan]:
        module = self.entry_module
        assert module is not None
        context.create_int8_copies(self.config.kernels, will_sample=not self.batches)
        batches = self.batches or sample_batches(context, module, sample_multiplier=2 if allocator else 1)
        context.free_provisional_weights()

        def run_gptq(batches: list[Batch]) -> list[WeightPlan]:
            indices = self._select_for_gptq(context.plans)
            return run_gptq_on_batches(context, module, batches, indices) if indices else list(context.plans)

        losses = None
        if allocator:
            # The trial is measured on held-out batches, since GPTQ overfits most in the widest layers.
            half = -(-len(batches) // 2)
            losses = _measure_trial(context, module, batches[half:] or batches, run_gptq(batches[:half]))
            context.plans = allocator.choose_formats(context, losses)
        plans = run_gptq(batches)
        is_any_calibrated = any(plan.calibrated_tensors is not None for plan in plans)
        if losses is None and not is_any_calibrated and any(plan.reason for plan in plans):
            raise QfxError("no calibration input reached any of the weights to be quantized")
        return plans


def _measure_trial(
    context: CalibrationContext, module: nn.Module, batches: list[Batch], trial_plans: list[WeightPlan]
) -> dict[int, float] | None:
    trial_tensors = {
        index: plan.calibrated_tensors or quantize_matrix(context.get_spec(index), context.load_matrix(index))
        for index, plan in enumerate(trial_plans)
        if plan.is_format_selectable
    }
    try:
        return measure_losses(context, module, batches, trial_tensors) if trial_tensors else None
    except RuntimeError as error:
        warn(f"bits= could not measure this model, and uses only its weights: {_summarize_error(error)}")
        return None


def report_skipped_calibration(
    model: nn.Module, plans: list[WeightPlan], config: QuantizationConfig, cause: str
) -> list[WeightPlan]:
    """Warns and records `cause` in `plans`, if `calibration="auto"` would otherwise have calibrated `model`."""
    if config.calibration != AUTO or not any(plan.is_sub_byte for plan in plans) or find_causal_model(model) is None:
        return plans
    warn_once(
        f"qfx is using its less accurate data-free fit, because {cause}. "
        "Call qfx.quantize on the whole, loaded model, or pass calibration=None to accept this."
    )
    return _mark_data_free(plans, cause)


def _mark_data_free(plans: Sequence[WeightPlan], cause: str) -> list[WeightPlan]:
    return [plan.with_reason(Reason.DATA_FREE, cause) if plan.is_sub_byte else plan for plan in plans]


def _summarize_error(error: Exception) -> str:
    message = get_first_line(error)[:200]
    return message if isinstance(error, QfxError) else f"{type(error).__name__}: {message}"
