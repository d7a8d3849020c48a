"""Finds the model that owns a graph's parameter, and caches the parameter's plan.

A backend receives only a graph and its input tensors, but a plan depends on the model's names, ties and module types.
"""

import weakref
from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import nn

from ...errors import warn
from ...quantization import QuantizationConfig, WeightPlan, create_plans
from ...quantization.calibration.calibrator import report_skipped_calibration
from ...quantization.convert import create_packed_spec
from ...quantization.discovery.roles import ParameterRef
from ...quantization.discovery.usage import WeightUsage
from ...quantization.plan import get_skip_reason, is_quantized, warn_about_float_weights, warn_about_large_float_weights
from ...quantization.reasons import Reason
from ...torch_compat.call_stack import get_calling_modules
from ...torch_compat.modules import get_parameter_dict


@dataclass(frozen=True, slots=True)
class _CacheEntry:
    """Keeps neither the weight nor its module alive: `plan` has a meta weight and no `parameter_refs`."""

    plan: WeightPlan
    name: str
    module: "weakref.ref[nn.Module]"
    attribute: str
    device: torch.device
    shape: torch.Size

    def is_valid_for(self, weight: torch.Tensor) -> bool:
        module = self.module()
        is_bound = module is not None and get_parameter_dict(module).get(self.attribute) is weight
        return is_bound and weight.device == self.device and weight.shape == self.shape


class PlanCache:
    """The plans of all weights that the backend has seen under one set of options."""

    def __init__(self, config: QuantizationConfig, has_explicit_format: bool) -> None:
        self.config, self.has_explicit_format = config, has_explicit_format
        self._entries: dict[int, _CacheEntry] = {}  # by the weight's id

    def find_plan(self, weight: torch.Tensor, containers: Iterable[Any] = ()) -> WeightPlan | None:
        """Returns the plan of `weight` in the outermost module that owns it, or None if no module is found.

        `containers` are the objects through which the graph accesses `weight`, outermost first.
        """
        if entry := self._get_valid_entry(weight):
            return entry.plan
        # The call stack comes first, because Dynamo's sources start at the compiled frame: after a graph break, that is
        # a submodule's, and patterns such as "layers.2" need the root. A guard has no sources at all. A global forward
        # hook cannot replace the stack, because torch may import this backend while the root is already running.
        for owner in (*get_calling_modules(), *containers):
            if isinstance(owner, nn.Module) and any(weight is parameter for parameter in owner.parameters()):
                self._add_model(owner)
                entry = self._entries.get(id(weight))
                return entry.plan if entry else None
        return None

    def is_final(self, plan: WeightPlan, weight: Any) -> bool:
        """Returns whether `plan` is resolved and is what `find_plan(weight)` returns."""
        entry = self._entries.get(id(weight))
        return entry is not None and entry.plan is plan and plan.deferred_format is None and entry.is_valid_for(weight)

    def resolve_plan(self, weight: torch.Tensor, plan: WeightPlan, usage: WeightUsage | None) -> WeightPlan:
        """Applies `usage` to `plan`, if deferred. The first graph with a matmul on `weight` decides for all graphs.

        A float weight that any graph writes to is float in all of them, since a write cannot reach a packed copy.
        """
        if usage and usage.reason is Reason.MUTATED and plan.spec:
            plan = replace(plan, spec=None, axis_order=(), packing=None).with_reason(Reason.MUTATED)
            warn(f"a compiled graph writes to a weight, so qfx left {self.get_name(weight)} in float")
        elif usage and plan.deferred_format:
            earlier_reason, plan = plan.reason, plan.with_usage(usage)
            plan = replace(plan, packing=create_packed_spec(plan, self.config, weight.device))
            if plan.reason not in (None, earlier_reason):
                entry = self._entries[id(weight)]
                ref = ParameterRef(entry.name, entry.module(), entry.attribute)  # type: ignore[arg-type]
                warn_about_large_float_weights([replace(plan, parameter_refs=[ref])])
        else:
            return plan
        self._entries[id(weight)] = replace(self._entries[id(weight)], plan=plan)
        return plan

    def get_name(self, weight: torch.Tensor) -> str:
        entry = self._entries.get(id(weight))
        return entry.name if entry else "a weight"

    def get_skip_reasons(self, inputs: Iterable[Any]) -> dict[int, str]:
        """Returns the `WeightPlan.message` of each weight among `inputs`, by id."""
        return {id(value): entry.plan.message for value in inputs if (entry := self._get_valid_entry(value))}

    def _get_valid_entry(self, weight: Any) -> _CacheEntry | None:
        entry = self._entries.get(id(weight))
        return entry if entry and entry.is_valid_for(weight) else None

    def _add_model(self, model: nn.Module) -> None:
        plans = create_plans(model, self.config)
        if self.has_explicit_format or not any(is_quantized(plan.weight) for plan in plans):
            warn_about_float_weights(plans, can_defer=True)
            cause = "the backend cannot run the model to calibrate it"
            plans = report_skipped_calibration(model, plans, self.config, cause)
        else:
            plans = [_keep_float(plan) for plan in plans]
        entries = {key: entry for key, entry in self._entries.items() if entry.module() is not None}
        for plan in plans:
            weight, ref = plan.weight, plan.parameter_refs[0]
            # What an earlier graph showed about the weight's usage takes precedence.
            entry = self._get_valid_entry(weight)
            if nn.parameter.is_lazy(weight) or (
                entry and (plan.deferred_format or entry.plan.reason is Reason.MUTATED)
            ):
                continue
            packed_spec, meta_weight = create_packed_spec(plan, self.config), torch.empty(weight.shape, device="meta")
            plan = replace(plan, weight=meta_weight, parameter_refs=[], packing=packed_spec)
            module = weakref.ref(ref.module)
            entries[id(weight)] = _CacheEntry(plan, ref.name, module, ref.attribute, weight.device, weight.shape)
        self._entries = entries


def _keep_float(plan: WeightPlan) -> WeightPlan:
    """Leaves float what `qfx.quantize` left float, and adapters added since, unless it did not know their usage."""
    is_unknown = Reason.from_message(get_skip_reason(plan.parameter_refs[0])) is Reason.UNKNOWN_USAGE
    return replace(plan, spec=None, deferred_format=plan.deferred_format if is_unknown else None).with_reason(None)
