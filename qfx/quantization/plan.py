"""Plans what happens to each weight, without changing the model. `qfx.quantize` and the backend share these plans."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Self

import torch
from torch import nn

from ..errors import warn
from ..formats import InnerTensors, WeightSpec
from ..kernels import PackedWeightSpec
from ..kernels.backends import WEIGHT_DTYPES
from ..tensor import QuantizedTensor
from ..tensor.state_dict import find_float_weights
from ..torch_compat.distributed import get_local_tensor
from .config import DEFAULT_FORMAT, FormatConfig, QuantizationConfig
from .discovery.roles import ParameterRef, find_weights
from .discovery.usage import WeightUsage
from .reasons import Reason

# Embeddings and heads get a scale and an offset per column, because their rows share a large common vector.
# With fewer rows, the column statistics are noisy and take a large share of the weight's size.
_MIN_COLUMN_AFFINE_ROWS = 256
_MIN_ELEMENTS_TO_WARN = 1 << 18
_EXPECTED_REASONS = (Reason.SKIPPED, Reason.ROUTER, Reason.ADAPTER, Reason.NOT_LINEAR)  # never a warning, at any size
_DATA_FREE_REASONS = (Reason.DATA_FREE, Reason.PARTLY_DATA_FREE)
_QUANTIZED_REASONS = (Reason.ALREADY_QUANTIZED, *_DATA_FREE_REASONS)
SKIP_REASONS_ATTRIBUTE = "_qfx_notes"  # stored in pickles


@dataclass(frozen=True)
class WeightPlan:
    """What happens to one parameter.

    It is quantized if `spec` is set, and deferred until a call shows its usage if `deferred_format` is set.
    Otherwise it keeps its values.
    """

    weight: torch.Tensor
    parameter_refs: list[ParameterRef]
    spec: WeightSpec | None = None
    axis_order: tuple[int, ...] = ()  # the permutation of `weight` that flattens to the [N, K] matrix of `spec`
    deferred_format: FormatConfig | None = None
    is_override: bool = False  # whether `overrides` requested the format
    reason: Reason | None = None
    message: str = ""  # `reason` with its details, for display and storage only
    calibrated_tensors: InnerTensors | None = None  # from GPTQ; if None, the weight gets the data-free fit
    packing: PackedWeightSpec | None = None  # set last, once `spec` is final, if the parameter is to be replaced
    # Set if `weight` is a provisional weight that was quantized while loading. Reads the float values again.
    load_float_weight: Callable[[], torch.Tensor] | None = None

    @property
    def name(self) -> str:
        return self.parameter_refs[0].name

    @property
    def is_embedding_or_head(self) -> bool:
        """Whether the weight is an embedding or an output head."""
        is_known_by_type = any(ref.usage and ref.usage.is_embedding_or_head for ref in self.parameter_refs)
        return is_known_by_type or bool(self.spec and self.spec.has_column_affine)

    @property
    def is_sub_byte(self) -> bool:
        return self.spec is not None and self.spec.format.bits < 8

    @property
    def is_format_selectable(self) -> bool:
        """Whether `bits=` may choose the format."""
        return self.spec is not None and not self.is_override

    def with_reason(self, reason: Reason | None, *details: object) -> Self:
        return replace(self, reason=reason, message=reason.value.format(*details) if reason else "")

    def with_stored_message(self, message: str) -> Self:
        return replace(self, reason=Reason.from_message(message), message=message)

    def with_usage(self, usage: WeightUsage | None) -> Self:
        """Resolves a deferred plan if `usage` is a matmul. After any other usage, later code may still run one."""
        if usage is None or self.deferred_format is None:
            return self
        if not usage.input_axes:
            return self.with_reason(usage.reason)
        shape = self.weight.shape
        output_axes = tuple(axis for axis in range(len(shape)) if axis not in usage.input_axes)
        n, k = (math.prod(shape[axis] for axis in axes) for axes in (output_axes, usage.input_axes))
        format = _choose_format(self.deferred_format, self.is_override, usage.is_embedding_or_head)
        spec = format.create_spec((n, k), usage.is_embedding_or_head and n >= _MIN_COLUMN_AFFINE_ROWS)
        axis_order = output_axes + usage.input_axes
        return replace(self, spec=spec, axis_order=axis_order, deferred_format=None).with_reason(None)


def create_plans(model: nn.Module, config: QuantizationConfig) -> list[WeightPlan]:
    """Returns one plan for each distinct parameter with two or more dimensions."""
    weights = find_weights(model)
    config.require_pattern_matches([ref.name for _, refs in weights for ref in refs])
    return [_create_plan(weight, refs, config) for weight, refs in weights]


def _create_plan(weight: nn.Parameter, refs: list[ParameterRef], config: QuantizationConfig) -> WeightPlan:
    plan, names = WeightPlan(weight, refs), [ref.name for ref in refs]
    skip_pattern, override = config.find_skip_pattern(names), config.find_override(names)
    format, is_override = override or config.default_format, override is not None
    # Among the usages of a tied weight, one that prevents quantization takes precedence, and then an embedding's.
    usages = [ref.usage for ref in refs if ref.usage]
    usage = max(
        usages, key=lambda usage: (bool(usage.reason), usage.is_embedding_or_head, usage.input_axes), default=None
    )

    if isinstance(local := get_local_tensor(weight), QuantizedTensor):
        if (stored := plan.with_stored_message(get_skip_reason(refs[0]))).reason in _DATA_FREE_REASONS:
            return stored  # it still describes these codes
        spec = local.packing.spec
        format = _choose_format(
            format, is_override, spec.has_column_affine or bool(usage and usage.is_embedding_or_head)
        )
        requested = format.create_spec(spec.shape, spec.has_column_affine)
        is_as_requested = not skip_pattern and replace(requested, leading_padding=spec.leading_padding) == spec
        return plan if is_as_requested else plan.with_reason(Reason.ALREADY_QUANTIZED, local.format)
    if skip_pattern:
        return plan.with_reason(Reason.SKIPPED, repr(skip_pattern))
    if not is_override:
        if reason := next((ref.skip_reason for ref in refs if ref.skip_reason), None):
            return plan.with_reason(reason)
        if (stored := plan.with_stored_message(get_skip_reason(refs[0]))).reason is Reason.SKIPPED:
            return stored  # `skip` persists across calls and checkpoints
    plan = replace(plan, is_override=is_override)
    if unsupported := _get_unsupported_reason(weight, usage):
        plan = plan.with_reason(*unsupported)
        return replace(plan, message=f"{plan.message}, whatever overrides says") if is_override else plan
    return replace(plan, deferred_format=format).with_reason(Reason.UNKNOWN_USAGE).with_usage(usage)


def keep_new_head_trainable(plan: WeightPlan) -> WeightPlan:
    """Leaves float a weight that `from_pretrained` initialized, unless `overrides` names it."""
    is_new = Reason.from_message(get_skip_reason(plan.parameter_refs[0])) is Reason.NOT_IN_CHECKPOINT
    if is_new and (plan.spec or plan.deferred_format) and not plan.is_override:
        return WeightPlan(plan.weight, plan.parameter_refs).with_reason(Reason.NOT_IN_CHECKPOINT)
    return plan


def _choose_format(requested: FormatConfig, is_override: bool, is_embedding_or_head: bool) -> FormatConfig:
    """Returns `requested`, except that embeddings and heads keep 8 bits unless `overrides` names them."""
    needs_8_bits = is_embedding_or_head and requested.is_sub_byte and not is_override
    return FormatConfig.create(DEFAULT_FORMAT) if needs_8_bits else requested


def _get_unsupported_reason(weight: nn.Parameter, usage: WeightUsage | None) -> tuple[Reason, object] | None:
    """Returns why `weight` cannot be quantized, with the detail for the message."""
    if usage and usage.reason:
        return usage.reason, None
    if get_local_tensor(weight) is not weight:
        return Reason.SHARDED, None
    if type(weight) is not nn.Parameter or weight.layout != torch.strided:
        return Reason.NOT_DENSE, type(weight).__name__
    if weight.dtype not in WEIGHT_DTYPES:
        return Reason.UNSUPPORTED_DTYPE, weight.dtype
    return None if weight.numel() else (Reason.EMPTY, None)


def resolve_plans(plans: Sequence[WeightPlan], usages: Mapping[int, WeightUsage]) -> list[WeightPlan]:
    """Applies `usages`, keyed by parameter id, to the deferred plans.

    An expert in a `ParameterList` or `ParameterDict` that received no token takes the usage of a same-shaped sibling.
    """

    def get_sibling_key(plan: WeightPlan) -> object:
        module = plan.parameter_refs[0].module
        is_container = isinstance(module, nn.ParameterList | nn.ParameterDict)
        return (id(module), plan.weight.shape) if is_container else id(plan.weight)

    observed = [(plan, usages.get(id(plan.weight))) for plan in plans]
    sibling_usages = {get_sibling_key(plan): usage for plan, usage in observed if usage and usage.input_axes}
    return [
        plan.with_usage(usage or sibling_usages.get(get_sibling_key(plan))) if plan.deferred_format else plan
        for plan, usage in observed
    ]


def is_quantized(weight: torch.Tensor) -> bool:
    return isinstance(get_local_tensor(weight), QuantizedTensor)


def get_skip_reason(ref: ParameterRef) -> str:
    """Returns the `WeightPlan.message` that was stored on the parameter's module, for later calls and `explain`."""
    message = vars(ref.module).get(SKIP_REASONS_ATTRIBUTE, {}).get(ref.attribute, "")
    was_quantized = not message or Reason.from_message(message) in _QUANTIZED_REASONS
    return Reason.WRITTEN.value if was_quantized and ref.attribute in find_float_weights(ref.module) else message


def set_skip_reason(ref: ParameterRef, message: str) -> None:
    """Stores `message` on the parameter's module. An empty `message` removes the stored one."""
    messages = {**vars(ref.module).pop(SKIP_REASONS_ATTRIBUTE, {}), ref.attribute: message}
    if messages := {attribute: text for attribute, text in messages.items() if text}:
        vars(ref.module)[SKIP_REASONS_ATTRIBUTE] = messages


def warn_about_float_weights(plans: Sequence[WeightPlan], can_defer: bool) -> None:
    """Warns about weights that stay float although the user did not skip them."""
    float_plans = [
        plan
        for plan in plans
        if not (plan.spec or is_quantized(plan.weight) or plan.reason is Reason.SKIPPED)
        and not (plan.deferred_format and can_defer)
    ]
    if not plans:
        warn("qfx found no weight to quantize in this model")
    elif len(float_plans) == len(plans):
        _warn_left_in_float(float_plans)
    else:
        warn_about_large_float_weights(float_plans)


def warn_about_large_float_weights(plans: Sequence[WeightPlan]) -> None:
    """Warns about those of the float weights in `plans` that are large, lazy, or named in `overrides`."""

    def is_unexpected(plan: WeightPlan) -> bool:
        if nn.parameter.is_lazy(plan.weight) or plan.is_override or plan.reason is Reason.READ_WHILE_DEFERRED:
            return True
        return plan.weight.numel() >= _MIN_ELEMENTS_TO_WARN and plan.reason not in _EXPECTED_REASONS

    _warn_left_in_float([plan for plan in plans if is_unexpected(plan)])


def _warn_left_in_float(plans: Sequence[WeightPlan]) -> None:
    if plans:
        others = f", and {len(plans) - 1} more" if len(plans) > 1 else ""
        warn(f"qfx left {plans[0].name} in float ({plans[0].message}){others}. qfx.explain lists them all.")
