"""Runs a model before it is quantized, and undoes the side effects of the call."""

import contextlib
import contextvars
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any, Self

import torch
from torch import nn

from ..errors import QfxError
from ..torch_compat.rng import PrivateRng
from .discovery.usage import UsageTracer
from .model_state import preserve_inputs, preserve_state
from .plan import WeightPlan, resolve_plans

# While set, blocks that qfx has compiled run eagerly, so that dispatch modes see every op.
is_eager_forced = contextvars.ContextVar("is_eager_forced", default=False)


@dataclass(frozen=True)
class Batch:
    """The arguments of one model call. `name` identifies them in error messages."""

    name: str
    args: tuple[Any, ...]
    kwargs: dict[str, Any]

    @classmethod
    def create(cls, name: str, inputs: Any) -> Self:
        if isinstance(inputs, Mapping):
            return cls(name, (), dict(inputs))
        return cls(name, tuple(inputs) if isinstance(inputs, tuple | list) else (inputs,), {})

    def run(self, model: nn.Module) -> Any:
        try:
            return model(*self.args, **self.kwargs)
        except Exception as error:
            raise QfxError(f"the model failed on {self.name}: {type(error).__name__}: {error}") from error


def discover_usages(model: nn.Module, plans: list[WeightPlan], batch: Batch) -> list[WeightPlan]:
    """Runs `model` on `batch`, and returns `plans` with the deferred ones resolved by the usages in that call."""
    tracer = UsageTracer()
    for plan in plans:
        if plan.deferred_format:
            tracer.track_parameter(plan.weight, id(plan.weight))
    with preserve_state(model), preserve_inputs(batch), PrivateRng().activate(), force_eager(), torch.no_grad(), tracer:
        batch.run(model)
    return resolve_plans(plans, tracer.usages)


@contextlib.contextmanager
def force_eager() -> Iterator[None]:
    token = is_eager_forced.set(True)
    try:
        yield
    finally:
        is_eager_forced.reset(token)
