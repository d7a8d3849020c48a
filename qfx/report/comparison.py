"""`compare`: attributes a quantized model's error to its weights, and suggests `overrides`.

The float model runs once, and each op that reads a weight runs again with the quantized values. That op gets the float
model's own inputs, so one layer's error does not propagate into the next.
"""

import contextlib
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import nn
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakIdKeyDictionary

from ..errors import QfxError
from ..ops.views import get_leading_indices, get_storage_span
from ..quantization.config import require_module
from ..quantization.discovery.roles import remove_compile_prefix
from ..quantization.model_state import preserve_inputs, preserve_state
from ..quantization.plan import is_quantized
from ..tensor import QuantizedTensor
from ..torch_compat.dispatch import TorchDispatchMode, get_schema, is_composite
from ..torch_compat.execution_state import bypass_torch_compile
from ..torch_compat.pytree import tree_leaves, tree_map_only
from ..torch_compat.rng import PrivateRng
from .explanation import check_run_argument, run_with_report
from .records import Layer, LayerError
from .views import Comparison

_MAX_OVERRIDES = 8
_COPY_OPS = (torch.ops.aten._to_copy.default, torch.ops.aten.clone.default)


def compare(
    float_model: nn.Module,
    model: nn.Module,
    /,
    *args: Any,
    run: Callable[[nn.Module], Any] | None = None,
    **kwargs: Any,
) -> Comparison:
    """Runs both models once, and returns each quantized layer's output error, largest first.

    Args:
        float_model: The model before quantization.
        model: The quantized model.
        *args, **kwargs: The inputs of both models.
        run: A function that takes a model and runs it, instead of inputs. Default: `None`.

    Example:
        >>> print(qfx.compare(float_model, model, input_ids))
        >>> qfx.compare(float_model, model, run=lambda encoder: encoder.encode(texts)).overrides
    """
    require_module(model)
    check_run_argument("compare", run, has_inputs=bool(args or kwargs))
    float_weights = _get_float_weights(float_model, model)
    rng = PrivateRng()

    def run_model(module: nn.Module, *scopes: contextlib.AbstractContextManager[Any]) -> torch.Tensor | None:
        """Returns a copy of the first float output, which may alias an input or a buffer that is then restored."""
        with preserve_inputs((args, kwargs)), preserve_state(module):
            with contextlib.ExitStack() as stack:
                for scope in scopes:
                    stack.enter_context(scope)
                output = _find_float_output(run(module) if run else module(*args, **kwargs))
            return None if output is None else output.clone()

    def run_quantized_model() -> torch.Tensor | None:
        rng.continue_from_defaults()  # so that both models get the same dropout masks
        return run_model(model)

    report, observed_weights, output = run_with_report(model, run_quantized_model)

    weights, recorder, layers = {weight.names[0]: weight.values for weight in observed_weights}, _ErrorRecorder(), []
    for layer in report.layers:
        weight, float_weight = weights[layer.name], float_weights[remove_compile_prefix(layer.name)]
        if weight.shape != float_weight.shape or weight.is_meta:
            raise QfxError(f"model's {layer.name} is sharded or on the meta device, so it cannot be compared")
        if is_quantized(weight) or not torch.equal(weight.to(float_weight), float_weight):
            recorder.add_substitute(layer.name, float_weight, weight)
        layers.append(_replace_weight_error(layer, weight, float_weight))
    with torch.no_grad(), bypass_torch_compile(float_model):
        torch.clear_autocast_cache()  # a cached cast would hide that an op reads the weight
        float_output = run_model(float_model, rng.activate(), _DisableFusedAttention(), recorder)

    errors = recorder.compute_errors()
    ranking = [LayerError(layer.name, layer.format, errors[layer.name]) for layer in layers if layer.name in errors]
    if not ranking:
        raise QfxError("the call read no weight in which model differs from float_model; is model quantized?")
    ranking.sort(key=lambda layer: -layer.error)
    output_error, overrides = _compute_output_error(float_output, output), _suggest_overrides(ranking, weights)
    return Comparison(ranking, output_error, overrides, replace(report, layers=layers))


def _get_float_weights(float_model: nn.Module, model: nn.Module) -> dict[str, torch.Tensor]:
    """Returns the parameters of `float_model` by name, after checking that it is a float version of `model`."""
    if not isinstance(float_model, nn.Module):
        raise QfxError(f"float_model must be an nn.Module, not {type(float_model).__name__}")
    float_weights: dict[str, torch.Tensor] = {}
    for name, weight in float_model.named_parameters(remove_duplicate=False):
        if is_quantized(weight):
            raise QfxError(f"float_model's {name} is quantized; pass an unquantized copy as the first argument")
        if weight.is_meta:
            raise QfxError(f"float_model's {name} is on the meta device, and has no values to compare")
        float_weights[remove_compile_prefix(name)] = weight
    for name, weight in model.named_parameters():
        float_weight = float_weights.get(remove_compile_prefix(name))
        if weight.ndim >= 2 and (float_weight is None or float_weight.shape != weight.shape):
            raise QfxError(f"float_model is another model: it has no {name} of shape {tuple(weight.shape)}")
    return float_weights


def _replace_weight_error(layer: Layer, weight: torch.Tensor, float_weight: torch.Tensor) -> Layer:
    """Measures `layer.error` again, because the recorded one may be missing or relative to other float values."""
    if not isinstance(weight, QuantizedTensor):
        return layer
    squared_norms = _compute_squared_norms(float_weight.detach(), weight.detach().dequantize())
    return replace(layer, error=_compute_relative_error(*squared_norms))


def _suggest_overrides(layers: Sequence[LayerError], weights: dict[str, torch.Tensor]) -> dict[str, Any]:
    """Returns more precise formats for the worst layers, until they cover half of the reducible squared error."""
    candidates = [(layer, override) for layer in layers if (override := _get_more_precise_format(weights[layer.name]))]
    total_error, covered_error, overrides = sum(layer.error**2 for layer, _ in candidates), 0.0, {}
    for layer, override in candidates[:_MAX_OVERRIDES]:
        if covered_error < total_error / 2 or math.isinf(layer.error):
            overrides[remove_compile_prefix(layer.name)] = override
            covered_error += layer.error**2
    return overrides


def _get_more_precise_format(weight: torch.Tensor) -> str | dict[str, Any] | None:
    if not isinstance(weight, QuantizedTensor):
        return None
    if weight.format != "int8":
        return "int8"
    return {"format": "int8", "group_size": 32} if weight.packing.spec.group_size > 32 else None


@dataclass(frozen=True, eq=False)
class _Substitute:
    """Replacement values for a float tensor. It stores that tensor's layout, and does not keep the tensor alive."""

    name: str
    shape: torch.Size
    stride: tuple[int, ...]
    storage_offset: int
    values: torch.Tensor

    def contains_view(self, view: torch.Tensor) -> bool:
        return 0 <= int(view.storage_offset()) - self.storage_offset <= get_storage_span(self.shape, self.stride)

    def materialize_like(self, tensor: torch.Tensor) -> torch.Tensor:
        """Returns the values in the float tensor's layout, with the dtype and device of `tensor`."""
        values = self.values.dequantize() if isinstance(self.values, QuantizedTensor) else self.values
        return tensor.new_empty_strided(self.shape, self.stride).copy_(values)


class _ErrorRecorder(TorchDispatchMode):
    """Reruns each op that reads a registered tensor with its substitute, and accumulates the output error."""

    def __init__(self) -> None:
        super().__init__()
        self._substitutes = WeakIdKeyDictionary()  # by storage
        self._materialized: dict[_Substitute, torch.Tensor] = {}  # only the most recent
        self._squared_norms: dict[tuple[str, Any], tuple[float, float]] = {}  # by weight name and op

    def add_substitute(self, name: str, tensor: torch.Tensor, values: torch.Tensor) -> None:
        substitute = _Substitute(name, tensor.shape, tensor.stride(), int(tensor.storage_offset()), values.detach())
        self._substitutes.setdefault(tensor.untyped_storage(), []).append(substitute)

    def compute_errors(self) -> dict[str, float]:
        """Returns each weight's largest relative error over the ops that read it, such as a tied embedding and head."""
        errors: dict[str, float] = {}
        for (name, _), squared_norms in self._squared_norms.items():
            errors[name] = max(errors.get(name, 0), _compute_relative_error(*squared_norms))
        return errors

    def __torch_dispatch__(self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if is_composite(func):
            with self:
                return func.decompose(*args, **kwargs)
        result = func(*args, **kwargs)
        if not (func.is_view or get_schema(func).is_mutable):
            for operand in tree_leaves((args, kwargs)):
                if substitute := self._find_substitute(operand):
                    self._rerun_op(func, (args, kwargs), operand, substitute, result)
        return result

    def _find_substitute(self, operand: Any) -> _Substitute | None:
        if not isinstance(operand, torch.Tensor) or operand.layout != torch.strided or not operand.numel():
            return None
        candidates = self._substitutes.get(operand.untyped_storage(), ())
        return next((candidate for candidate in candidates if candidate.contains_view(operand)), None)

    def _rerun_op(self, func: Any, arguments: Any, operand: torch.Tensor, substitute: _Substitute, result: Any) -> None:
        if substitute not in self._materialized:  # a loop over experts reads the same stacked weight many times
            self._materialized = {substitute: substitute.materialize_like(operand)}
        offset = operand.storage_offset() - substitute.storage_offset
        view = self._materialized[substitute].as_strided(operand.shape, operand.stride(), offset)
        args, kwargs = tree_map_only(torch.Tensor, lambda tensor: view if tensor is operand else tensor, arguments)
        expected, actual = _find_float_output(result), _find_float_output(func(*args, **kwargs))
        if expected is None or actual is None or torch.Tag.nondeterministic_seeded in func.tags:
            return
        if func in _COPY_OPS or (operand.ndim > 2 and get_leading_indices(func, args[1:]) is not None):
            self.add_substitute(substitute.name, expected, actual)  # a cast or an expert gather: the matmul follows
        elif not func.__name__.startswith(("empty_", "new_empty")):
            error_sum, output_sum = self._squared_norms.get((substitute.name, func), (0, 0))
            error, output = _compute_squared_norms(expected, actual)
            self._squared_norms[substitute.name, func] = error_sum + error, output_sum + output


class _DisableFusedAttention(TorchFunctionMode):
    """Does nothing, but any active function mode disables `nn.MultiheadAttention`'s fast path, which hides linears."""

    def __torch_function__(self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        return func(*args, **(kwargs or {}))


def _find_float_output(output: Any) -> torch.Tensor | None:
    """Returns the first float tensor in `output`. A scalar, such as a loss, counts only if there is no other."""
    tensors = [leaf for leaf in tree_leaves(output) if isinstance(leaf, torch.Tensor) and leaf.is_floating_point()]
    return min(tensors, key=lambda tensor: tensor.ndim == 0, default=None)


def _compute_output_error(expected: torch.Tensor | None, actual: torch.Tensor | None) -> float | None:
    if expected is None or actual is None or expected.shape != actual.shape:
        return None
    return _compute_relative_error(*_compute_squared_norms(expected, actual))


def _compute_squared_norms(expected: torch.Tensor, actual: torch.Tensor) -> tuple[float, float]:
    """Returns the squared norms of `actual - expected` and `expected`, without masked entries such as -inf."""
    is_finite = expected.isfinite()
    expected, actual = expected.float().where(is_finite, 0), actual.to(expected.device).float().where(is_finite, 0)
    return float((actual - expected).norm()) ** 2, float(expected.norm()) ** 2


def _compute_relative_error(squared_error: float, squared_norm: float) -> float:
    """Returns infinity instead of NaN, so that it sorts as the largest error."""
    if not squared_error:
        return 0.0
    return math.sqrt(squared_error / squared_norm) if squared_norm and math.isfinite(squared_error) else math.inf
