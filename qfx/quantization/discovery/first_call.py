"""Discovers weights in code that does not compile to one graph, by tracing its first eager call.

Each weight is quantized just before its first matmul, so that call already returns the quantized result. A weight
that another op has read by then stays float.
"""

import contextlib
import contextvars
from collections.abc import Iterator
from typing import Any

import torch
from torch import nn
from torch.overrides import TorchFunctionMode

from ...torch_compat.execution_state import suspend_dispatch_mode, suspend_function_mode
from ...torch_compat.modules import get_parameter_dict
from ...torch_compat.pytree import tree_leaves, tree_map_only
from ..plan import warn_about_large_float_weights
from ..reasons import Reason
from .deferred import get_deferred_plans, quantize_deferred_weights
from .roles import ParameterRef
from .usage import UsageTracer, WeightUsage

_MATMUL_FUNCTION_NAMES = {
    *("linear", "matmul", "__matmul__", "__rmatmul__", "mm", "bmm", "mv", "einsum", "tensordot", "inner", "embedding"),
    *("conv1d", "conv2d", "conv3d", "addmm", "baddbmm", "addmv", "_grouped_mm", "grouped_mm_fallback"),
}


class _QuantizingTracer(UsageTracer):
    """Quantizes deferred weights as it records usages. Its keys are refs, which do not keep float weights alive."""

    def __init__(self) -> None:
        super().__init__()
        self.finished_modules: list[nn.Module] = []

    def record_usage(self, key: ParameterRef, usage: WeightUsage) -> None:
        earlier = self.usages.get(key)
        super().record_usage(key, usage)
        if self.usages[key] != earlier and key not in self.replacements:
            parameters, usage = get_parameter_dict(key.module), self.usages[key]
            if usage.input_axes and earlier:  # quantizing now would mix float and quantized values in this call
                usage = WeightUsage(reason=Reason.READ_WHILE_DEFERRED)
            quantize_deferred_weights([key.module], {id(parameters[key.attribute]): usage})
            if self.usages[key].input_axes:
                self.replacements[key] = parameters[key.attribute]


class _DryRunMode(TorchFunctionMode):
    """Runs a weight's first matmul an extra time without gradients, so that autograd saves the quantized weight.

    The tracer alone is too late: a dispatch mode sees an op after autograd has saved its float operands.
    """

    def __init__(self, tracer: _QuantizingTracer) -> None:
        super().__init__()
        self.tracer = tracer

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, tracer = kwargs or {}, self.tracer
        if getattr(func, "__name__", "").removesuffix(".default") in _MATMUL_FUNCTION_NAMES and "out" not in kwargs:
            if set(map(tracer.get_key, tree_leaves((args, kwargs)))) - {None, *tracer.replacements}:
                with torch.no_grad():
                    func(*args, **kwargs)
            args, kwargs = tree_map_only(torch.Tensor, tracer.get_replacement, (args, kwargs))
        return func(*args, **kwargs)


active_tracer: contextvars.ContextVar[_QuantizingTracer | None] = contextvars.ContextVar("active_tracer", default=None)


@contextlib.contextmanager
def trace_first_call(module: nn.Module) -> Iterator[None]:
    """Quantizes each deferred weight in `module` that reaches a matmul in this context. Can be nested."""
    outer_tracer = active_tracer.get()
    tracer = outer_tracer or _QuantizingTracer()
    _track_deferred_weights(tracer, module)
    with contextlib.ExitStack() as stack:
        stack.callback(active_tracer.reset, active_tracer.set(tracer))
        if not outer_tracer:
            stack.enter_context(tracer)
            if torch.is_grad_enabled():
                stack.enter_context(_DryRunMode(tracer))
        yield
    tracer.finished_modules.append(module)
    if not outer_tracer:
        warn_about_large_float_weights(get_deferred_plans(tracer.finished_modules))


def _track_deferred_weights(tracer: UsageTracer, module: nn.Module) -> None:
    for plan in get_deferred_plans(module.modules()):
        if not tracer.is_tracked(plan.weight):
            tracer.track_parameter(plan.weight, plan.parameter_refs[0])


def contains_traced_weight(arguments: Any) -> bool:
    tracer = active_tracer.get()
    return tracer is not None and any(map(tracer.is_tracked, tree_leaves(arguments)))


@contextlib.contextmanager
def pause_tracing() -> Iterator[None]:
    """Suspends the tracer around compiled code, whose weights are discovered from its graph."""
    with contextlib.ExitStack() as stack:
        stack.enter_context(suspend_dispatch_mode(active_tracer.get()))
        stack.enter_context(suspend_function_mode(_DryRunMode))
        stack.callback(active_tracer.reset, active_tracer.set(None))
        yield
