"""Weights whose quantization is deferred until a call shows their usage.

A deferred `WeightPlan` is serialized as plain values on its modules, so that it survives `deepcopy` and pickling.
"""

import threading
import weakref
from collections.abc import Iterable, Mapping
from dataclasses import astuple, replace
from typing import Any

from torch import nn

from ...interop.accelerate import is_offloaded
from ...tensor import QuantizedTensor
from ...tensor.in_place import repack_with_settings
from ...torch_compat.call_stack import get_calling_modules
from ...torch_compat.distributed import is_managed_by_fsdp
from ...torch_compat.modules import get_parameter_dict, get_submodule_dict
from ...torch_compat.optimizers import get_trained_parameter_ids
from ...utils import pickle_by_stable_name
from ..config import FormatConfig, QuantizationConfig
from ..convert import (
    convert_weights,
    keep_weights_quantized,
    rebind_aliases,
    replace_parameter,
    set_load_hook,
    update_load_hook,
    validate_plan,
)
from ..plan import WeightPlan, get_skip_reason, resolve_plans, set_skip_reason
from ..reasons import Reason
from .roles import ParameterRef
from .usage import WeightUsage

# The attribute that holds the records, and the keys of a record. Pickles store all four.
DEFERRED_ATTRIBUTE = "_qfx_waiting"
_REFS_KEY, _FORMAT_KEY, _CONFIG_KEY = "places", "wish", "settings"
_lock = threading.Lock()

# All modules of the models with deferred weights. A copy of a model is not listed.
_known_modules: weakref.WeakSet[nn.Module] = weakref.WeakSet()


def defer_weights(model: nn.Module, plans: Iterable[WeightPlan], config: QuantizationConfig) -> None:
    """Stores the deferred plans among `plans` on their modules, replacing all earlier ones in `model`."""
    clear_deferred_weights(model)
    deferred = [(plan, plan.deferred_format) for plan in plans if plan.deferred_format]
    with _lock:
        _known_modules.update(model.modules() if deferred else ())
    for plan, format in deferred:
        record = {
            _REFS_KEY: [(ref.name, ref.module, ref.attribute) for ref in plan.parameter_refs],
            _FORMAT_KEY: (astuple(format), plan.is_override),
            _CONFIG_KEY: {"kernels": config.kernels, "activations": config.activations},
        }
        for ref in plan.parameter_refs:
            vars(ref.module).setdefault(DEFERRED_ATTRIBUTE, {})[ref.attribute] = record
            set_load_hook(ref.module, load_deferred_weights, True)
            set_load_hook(ref.module, keep_weights_quantized, True)  # a hook cannot be added during a load


def clear_deferred_weights(model: nn.Module) -> None:
    for module in model.modules():
        if vars(module).pop(DEFERRED_ATTRIBUTE, None):
            set_load_hook(module, load_deferred_weights, False)
            update_load_hook(module)


def get_deferred_plans(modules: Iterable[nn.Module]) -> list[WeightPlan]:
    """Deserializes the plans on `modules`, for their current parameters, which loading may have replaced."""
    plans: dict[int, WeightPlan] = {}
    for module in modules:
        for attribute, record in vars(module).get(DEFERRED_ATTRIBUTE, {}).items():
            weight = get_parameter_dict(module).get(attribute)
            if type(weight) is not nn.Parameter or not weight.is_floating_point() or weight.ndim < 2:
                continue
            refs = [ParameterRef(*fields) for fields in record[_REFS_KEY]]
            if refs := [ref for ref in refs if get_parameter_dict(ref.module).get(ref.attribute) is weight]:
                format_fields, is_override = record[_FORMAT_KEY]
                plan = WeightPlan(weight, refs, deferred_format=FormatConfig(*format_fields), is_override=is_override)
                plans.setdefault(id(weight), plan.with_stored_message(get_skip_reason(refs[0])))
    return list(plans.values())


def get_deferred_config(plan: WeightPlan) -> QuantizationConfig:
    """Returns a config with the `kernels` and `activations` that were requested when `plan` was deferred."""
    ref = plan.parameter_refs[0]
    return QuantizationConfig.create(**vars(ref.module)[DEFERRED_ATTRIBUTE][ref.attribute][_CONFIG_KEY])


def quantize_deferred_weights(modules: Iterable[nn.Module], usages: Mapping[int, WeightUsage]) -> None:
    """Quantizes the deferred weights of `modules` whose entry in `usages`, keyed by parameter id, is a matmul."""
    with _lock:
        plans = resolve_plans(get_deferred_plans(modules), usages)
        callers: dict[int, nn.Module] = {}
        if any(plan.spec for plan in plans):
            callers = {id(module): module for module in get_calling_modules()}
            related, trained_ids = _find_related_modules(callers.values()), get_trained_parameter_ids()
            plans = [_add_late_ties(plan, related) if plan.spec else plan for plan in plans]
            plans = [_exclude_if_referenced(plan, related, trained_ids) if plan.spec else plan for plan in plans]
        plans = [validate_plan(plan, get_deferred_config(plan), {}) for plan in plans]
        with rebind_aliases([*callers.values(), *(ref.module for plan in plans for ref in plan.parameter_refs)], plans):
            convert_weights(plans, {})


def _find_related_modules(callers: Iterable[nn.Module]) -> list[nn.Module]:
    """Returns the modules that may have been tied to a deferred weight, or may offload it, since it was deferred.

    Neither a parameter nor a module refers to its owners. `callers`, the running modules, are the only way to find a
    copy of a model, or a wrapper around it.
    """
    modules: dict[int, nn.Module] = {}
    pending = [*_known_modules, *callers]
    while pending:
        module = pending.pop()
        if module is not None and id(module) not in modules:
            modules[id(module)] = module
            pending += get_submodule_dict(module).values()
    return list(modules.values())


def _add_late_ties(plan: WeightPlan, modules: Iterable[nn.Module]) -> WeightPlan:
    """Returns `plan` with a ref for each attribute of `modules` that now holds its weight."""
    refs = {(id(ref.module), ref.attribute): ref for ref in plan.parameter_refs}
    for module in modules:
        for attribute, weight in get_parameter_dict(module).items():
            if weight is plan.weight:
                refs.setdefault((id(module), attribute), ParameterRef(attribute, module, attribute))
    return replace(plan, parameter_refs=list(refs.values()))


def _exclude_if_referenced(plan: WeightPlan, related: list[nn.Module], trained_ids: set[int]) -> WeightPlan:
    """Keeps the weight float if FSDP, accelerate, DDP or an optimizer would miss its replacement, or if it is skipped.

    `skip` applies to a tied weight if it matches any of its names.
    """
    for message in map(get_skip_reason, plan.parameter_refs):
        if Reason.from_message(message) is Reason.SKIPPED:
            return WeightPlan(plan.weight, plan.parameter_refs).with_stored_message(message)
    if any(is_managed_by_fsdp(ref.module) for ref in plan.parameter_refs):
        reason = Reason.SHARDED_WHILE_DEFERRED
    elif any(is_offloaded(ref.module, related) for ref in plan.parameter_refs):
        reason = Reason.OFFLOADED_WHILE_DEFERRED
    elif plan.weight.requires_grad and id(plan.weight) in trained_ids:
        reason = Reason.HELD_BY_OPTIMIZER
    else:
        return plan
    return WeightPlan(plan.weight, plan.parameter_refs).with_reason(reason)


@pickle_by_stable_name
def load_deferred_weights(module: nn.Module, state_dict: dict[str, Any], prefix: str, metadata: Any, *_: Any) -> None:
    """Replaces deferred weights with the quantized ones in `state_dict`."""
    for plan in get_deferred_plans([module]):
        config = get_deferred_config(plan)
        for attribute in (ref.attribute for ref in plan.parameter_refs if ref.module is module):
            source = state_dict.get(prefix + attribute)
            if isinstance(source, QuantizedTensor) and source.shape == plan.weight.shape:
                like = source if metadata.get("assign_to_params_buffers") else plan.weight
                weight = repack_with_settings(source, config.kernels, config.activations, like.device, plan.name, True)
                refs = _add_late_ties(plan, _find_related_modules([module, *get_calling_modules()])).parameter_refs
                replace_parameter(refs, weight.create_alias(dtype=like.dtype), {})
                for ref in refs:
                    set_skip_reason(ref, "")
                state_dict[prefix + attribute] = get_parameter_dict(module)[attribute]
