"""The steps of `qfx.quantize`: plan, discover, validate, calibrate, convert. Only the last one replaces weights."""

from dataclasses import replace
from typing import Any

import torch
from torch import nn

from ..errors import QfxError
from ..interop.accelerate import find_offloaded_weights
from .calibration.calibrator import Calibrator
from .config import QuantizationConfig, resolve_device
from .convert import assign_packing, convert_weights, get_offloaded_weight, rebind_aliases, validate_plan
from .discovery.deferred import defer_weights
from .execution import Batch, discover_usages
from .plan import WeightPlan, create_plans, keep_new_head_trainable, warn_about_float_weights
from .reasons import Reason
from .third_party import import_third_party_weights


def quantize_weights(
    model: nn.Module, config: QuantizationConfig, example_inputs: Any, device: Any, can_defer: bool
) -> None:
    """Quantizes `model` in place. If `can_defer`, weights of unknown usage are left to the first compiled call."""
    target = None if device is None else _resolve_target_device(model, device)
    with import_third_party_weights(model, config):
        plans = create_plans(model, config)
        if can_defer:  # `quantize_compile` is also how a loaded model is compiled before it is trained
            plans = list(map(keep_new_head_trainable, plans))
        apply_plan(model, plans, config, example_inputs, target, can_defer)


def apply_plan(
    model: nn.Module,
    plans: list[WeightPlan],
    config: QuantizationConfig,
    example_inputs: Any,
    device: torch.device | None,
    can_defer: bool,
) -> None:
    """Runs every step after planning. Updates and finally empties `plans`, which keeps the float weights alive."""
    offloaded = find_offloaded_weights(model)
    plans[:] = [
        replace(plan, deferred_format=None).with_reason(Reason.OFFLOADED)
        if plan.deferred_format and get_offloaded_weight(plan.parameter_refs[0], offloaded)
        else plan
        for plan in plans
    ]
    calibrator = Calibrator(model, config, offloaded, device)
    if example_inputs is not None:
        plans[:] = discover_usages(model, plans, Batch.create("example_inputs", example_inputs))
    else:
        plans[:] = calibrator.discover_usages(plans)
    plans[:] = [validate_plan(plan, config, offloaded, device) for plan in plans]
    plans[:] = [assign_packing(plan, config, offloaded, device) for plan in calibrator.calibrate(plans)]
    warn_about_float_weights(plans, can_defer)
    defer_weights(model, plans if can_defer else [], config)
    with rebind_aliases(model.modules(), plans):
        convert_weights(plans, offloaded, device)
    if device is not None:
        model.to(device)


def _resolve_target_device(model: nn.Module, device: Any) -> torch.device:
    target = resolve_device(device)
    for name, tensor in (*model.named_parameters(), *model.named_buffers()):
        if tensor.is_meta and target.type != "meta":
            raise QfxError(f"{name} is on the meta device and cannot move to device={device!r}; load it first")
    return target
