"""Substitutes packed copies for a graph's weight inputs, so that the backend never changes the model."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import fx, nn

from ...errors import warn_once
from ...quantization.discovery.usage import WeightUsage, find_usages_in_graph
from ...quantization.plan import WeightPlan, is_quantized
from ...tensor import QuantizedTensor
from ...torch_compat.dispatch import detect_fake_mode
from ...torch_compat.graph_inputs import add_input_guard, is_last_allowed_compile, iterate_containers
from .packed_copies import get_packed_copy
from .plan_cache import PlanCache


class PackedInputSubstitution:
    """Built while Dynamo compiles a graph. It is falsy if the graph has no input to substitute."""

    def __init__(self, module: fx.GraphModule, inputs: Sequence[Any], cache: PlanCache) -> None:
        self.cache = cache
        self.plans: dict[int, WeightPlan] = {}  # by input index
        get_usages = functools.cache(lambda: find_usages_in_graph(module, inputs))
        for index, (node, weight) in enumerate(zip(module.graph.find_nodes(op="placeholder"), inputs, strict=True)):
            if not isinstance(weight, nn.Parameter) or weight.ndim < 2:
                continue
            plan, usage = cache.find_plan(weight, iterate_containers(node)), None
            if plan and (plan.deferred_format or plan.spec):
                usage = get_usages().get(index)
                plan = cache.resolve_plan(weight, plan, usage)
            if plan is None and not is_quantized(weight):
                warn_once("qfx left a weight in float, because the compiled function received it without its module")
            elif plan and plan.packing:
                self.plans[index] = plan
            add_input_guard(node, _create_plan_check(cache, plan, usage), "qfx has a different plan for this weight")

    def __bool__(self) -> bool:
        return bool(self.plans)

    def warn_at_recompile_limit(self) -> None:
        if is_last_allowed_compile():
            warn_once(
                "torch.compile is at its recompile limit, and will run new kinds of input eagerly, on the float "
                "weights. qfx.quantize_compile(model) has no such limit."
            )

    def substitute_inputs(self, inputs: Sequence[Any]) -> list[Any]:
        substituted, get_name, is_grad_enabled = list(inputs), self.cache.get_name, torch.is_grad_enabled()
        for index, plan in self.plans.items():
            weight = inputs[index]
            copy = get_packed_copy(weight, plan, get_name)
            needs_grad = is_grad_enabled and weight.requires_grad
            substituted[index] = _StraightThrough.apply(weight, [copy]) if needs_grad else copy
        return substituted

    def create_example_inputs(self, inputs: Sequence[Any]) -> list[Any]:
        """Returns the inputs to compile with. Dynamo has not seen the copies, so they are given static shapes here."""
        examples, fake_mode = self.substitute_inputs(inputs), detect_fake_mode(inputs)
        for index in self.plans:
            leaf = examples[index].detach().requires_grad_(examples[index].requires_grad)
            examples[index] = fake_mode.from_tensor(leaf, static_shapes=True)  # type: ignore[union-attr]
        return examples


class _StraightThrough(torch.autograd.Function):
    """Returns the packed copy, and passes its gradient unchanged to the float weight."""

    @staticmethod
    def forward(ctx: Any, weight: torch.Tensor, copy: list[QuantizedTensor]) -> torch.Tensor:
        return copy[0].create_alias()

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> tuple[torch.Tensor, None]:  # type: ignore[override]
        return gradient, None


def _create_plan_check(
    cache: PlanCache, compiled_plan: WeightPlan | None, usage: WeightUsage | None
) -> Callable[[Any], bool]:
    """Returns a guard that lets layers share a graph only if their plans are equivalent, e.g. neither is skipped."""

    def get_signature(plan: WeightPlan | None) -> Any:
        return plan and (plan.packing, plan.axis_order, plan.deferred_format)

    expected, shape = get_signature(compiled_plan), compiled_plan and compiled_plan.weight.shape

    def has_equivalent_plan(weight: Any) -> bool:
        if compiled_plan and cache.is_final(compiled_plan, weight):  # the fast path
            return True
        if not isinstance(weight, torch.Tensor):
            return False
        if (plan := cache.find_plan(weight)) and weight.shape == shape:
            plan = cache.resolve_plan(weight, plan, usage)
        return get_signature(plan) == expected

    return has_equivalent_plan
