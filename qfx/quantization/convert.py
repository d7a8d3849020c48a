"""Replaces a model's parameters in place, and keeps them quantized across `load_state_dict`."""

import contextlib
import logging
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from typing import Any

import torch
from torch import nn

from ..algorithms import check_weight_values
from ..errors import QfxError
from ..interop.accelerate import OffloadedWeight, find_offloaded_weights
from ..interop.distributed import shard_like
from ..kernels import PackedWeightSpec, choose_kernel_backend
from ..tensor import QuantizedTensor
from ..tensor.state_dict import prepare_load, set_state_dict_hook
from ..torch_compat.distributed import get_local_tensor, is_managed_by_fsdp
from ..torch_compat.modules import get_load_pre_hooks, get_parameter_dict
from ..utils import pickle_by_stable_name, release_freed_memory, show_progress
from .config import QuantizationConfig
from .discovery.roles import ParameterRef
from .model_state import find_mutable_state
from .plan import WeightPlan, create_plans, set_skip_reason

_log = logging.getLogger(__name__)

type OffloadedWeights = dict[tuple[int, str], OffloadedWeight]  # keyed by module id and attribute


def create_packed_spec(
    plan: WeightPlan, config: QuantizationConfig, device: torch.device | None = None
) -> PackedWeightSpec | None:
    """Returns the packing of the weight's replacement, or None if it needs none. Raises if the kernels cannot run."""
    weight, spec, kernels, activations = plan.weight, plan.spec, config.kernels, config.activations
    if spec is None:  # a quantized weight keeps its codes, but takes new kernel options
        if not isinstance(weight, QuantizedTensor) or kernels == activations == "auto":
            return None
        spec = weight.packing.spec
        kernels = weight.packing.kernels if kernels == "auto" else kernels
        activations = weight.packing.activations if activations == "auto" else activations
    packed_spec = PackedWeightSpec(spec, choose_kernel_backend(kernels, device or weight.device), kernels, activations)
    has_stale_codes = plan.load_float_weight and (plan.calibrated_tensors or getattr(weight, "is_empty", False))
    return None if packed_spec == getattr(weight, "packing", None) and not has_stale_codes else packed_spec


def assign_packing(
    plan: WeightPlan, config: QuantizationConfig, offloaded: OffloadedWeights, device: torch.device | None = None
) -> WeightPlan:
    return replace(plan, packing=create_packed_spec(plan, config, get_execution_device(plan, offloaded, device)))


def validate_plan(
    plan: WeightPlan, config: QuantizationConfig, offloaded: OffloadedWeights, device: torch.device | None = None
) -> WeightPlan:
    """Returns `plan` with its packing, or raises the error that would otherwise interrupt `convert_weights`."""
    plan = assign_packing(plan, config, offloaded, device)
    if plan.spec and not plan.load_float_weight:
        check_weight_values(plan.name, load_weight_values(plan, offloaded))
    return plan


def convert_weights(plans: list[WeightPlan], offloaded: OffloadedWeights, device: torch.device | None = None) -> None:
    """Replaces each weight whose plan has a packing. Empties `plans`, to free each float weight before the next."""
    plans.reverse()
    sizes = [plan.weight.nbytes for plan in plans if plan.packing]
    with torch.inference_mode(False), show_progress("Quantizing", sum(sizes) if len(sizes) > 1 else 0) as advance:
        while plans:
            plan = plans.pop()
            if plan.packing:
                if plan.load_float_weight:  # returns the previous weight's float values to the OS
                    release_freed_memory()
                weight = quantize_or_repack_weight(
                    load_weight_values(plan, offloaded).detach().to(device), plan, plan.name
                )
                replace_parameter(plan.parameter_refs, weight, offloaded)
                _log.debug("quantized %s to %s", plan.name, plan.packing.spec.format_name)
                advance(plan.weight.nbytes)
                del weight  # an offloaded weight must leave the device before the next is loaded
            if plan.message:
                _log.debug("%s: %s", plan.name, plan.message)
            for ref in plan.parameter_refs:
                set_skip_reason(ref, plan.message)


@contextlib.contextmanager
def rebind_aliases(modules: Iterable[nn.Module], plans: Iterable[WeightPlan]) -> Iterator[None]:
    """Makes plain lists and dicts in `modules` that hold a weight of `plans` follow its replacement in the block."""
    refs = {id(plan.weight): plan.parameter_refs[0] for plan in plans if plan.packing}
    aliases: list[tuple[Any, Any, ParameterRef]] = [
        (items, key, refs[id(value)])
        for items in (find_mutable_state(modules)[0] if refs else ())
        if not isinstance(items, set)
        for key, value in (items.items() if isinstance(items, dict) else enumerate(items))
        if id(value) in refs
    ]
    try:
        yield
    finally:
        for items, key, ref in aliases:
            items[key] = get_parameter_dict(ref.module)[ref.attribute]


def quantize_or_repack_weight(values: torch.Tensor, plan: WeightPlan, name: str) -> QuantizedTensor:
    """Quantizes float `values` to `plan.packing`, or repacks them if they are already quantized."""
    assert plan.packing is not None
    if isinstance(values, QuantizedTensor):
        return values.repack(plan.packing, values.device)
    return QuantizedTensor.from_float(values, plan.packing, plan.axis_order, name, plan.calibrated_tensors)


def dequantize_weights(model: nn.Module) -> None:
    """Replaces each quantized weight with a trainable float parameter, and removes the stored skip reasons."""
    offloaded, config = find_offloaded_weights(model), QuantizationConfig.create()
    pending = [(plan, get_local_tensor(load_weight_values(plan, offloaded))) for plan in create_plans(model, config)]
    pending.reverse()
    for plan, local in pending:
        if isinstance(local, QuantizedTensor):
            if any(is_managed_by_fsdp(ref.module) for ref in plan.parameter_refs):
                raise QfxError(f"{plan.name} is managed by FSDP, which cannot have its weights replaced")
            if local.is_empty and not local.is_meta:
                raise QfxError(f"{plan.name} is empty, and has no values to dequantize")
    with torch.inference_mode(False):
        while pending:
            plan, local = pending.pop()
            if isinstance(local, QuantizedTensor):
                replace_parameter(plan.parameter_refs, shard_like(plan.weight, local.detach().dequantize()), offloaded)
            for ref in plan.parameter_refs:
                set_skip_reason(ref, "")
                update_load_hook(ref.module)


def get_offloaded_weight(ref: ParameterRef, offloaded: OffloadedWeights) -> OffloadedWeight | None:
    return offloaded.get((id(ref.module), ref.attribute))


def get_execution_device(plan: WeightPlan, offloaded: OffloadedWeights, device: torch.device | None) -> torch.device:
    """Returns the device that will run the weight's matmuls. `device` is the argument of `qfx.quantize`."""
    entry = get_offloaded_weight(plan.parameter_refs[0], offloaded)
    return entry.device if entry else device or plan.weight.device


def load_weight_values(plan: WeightPlan, offloaded: OffloadedWeights) -> torch.Tensor:
    """Returns the weight's values, from the checkpoint if it is provisional or from accelerate if it is offloaded."""
    if plan.load_float_weight:
        return plan.load_float_weight().to(get_execution_device(plan, offloaded, None))
    entry = get_offloaded_weight(plan.parameter_refs[0], offloaded)
    return entry.load() if entry else plan.weight


def replace_parameter(refs: Iterable[ParameterRef], weight: torch.Tensor, offloaded: OffloadedWeights) -> None:
    """Binds all `refs` to one new parameter. An offloaded one stays on the meta device, with its values offloaded."""
    requires_grad = not isinstance(weight, QuantizedTensor)
    parameter = nn.Parameter(weight, requires_grad)
    for ref in refs:
        get_parameter_dict(ref.module)[ref.attribute] = parameter
        if entry := get_offloaded_weight(ref, offloaded):
            if isinstance(weight, QuantizedTensor):
                entry.store(
                    weight.create_alias(entry.offload_tensors(weight.packing.map_tensors_by_name(weight.inner_tensors)))
                )
            else:
                entry.store(entry.offload_tensors({"values": weight})["values"])
            get_parameter_dict(ref.module)[ref.attribute] = nn.Parameter(weight.to("meta"), requires_grad)
        update_load_hook(ref.module)


@pickle_by_stable_name
def keep_weights_quantized(module: nn.Module, state_dict: dict[str, Any], prefix: str, metadata: Any, *_: Any) -> None:
    """Stops `load_state_dict` from replacing, untying or dequantizing quantized weights."""
    prepare_load(module, state_dict, prefix, metadata)


def update_load_hook(module: nn.Module) -> None:
    """Registers the state dict hooks if `module` holds a quantized weight, and otherwise removes them."""
    is_needed = any(isinstance(weight, QuantizedTensor) for weight in get_parameter_dict(module).values())
    set_load_hook(module, keep_weights_quantized, is_needed)
    set_state_dict_hook(module, is_needed)


def set_load_hook(module: nn.Module, function: Callable[..., None], is_enabled: bool) -> None:
    hooks = get_load_pre_hooks(module)
    keys = [key for key, wrapper in hooks.items() if getattr(wrapper, "hook", None) is function]
    if not is_enabled:
        for key in keys:
            del hooks[key]
    elif not keys:
        module.register_load_state_dict_pre_hook(function)
