"""Traces ops to find which parameters reach a matmul, and which of their axes it reduces.

`UsageTracer` runs in three places: on `example_inputs` before anything is quantized (`execution.discover_usages`), on
Dynamo's graph with fake tensors (`find_usages_in_graph`), and on the first real call of other code (first_call.py).
"""

import contextlib
import math
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch
from torch import fx, nn
from torch.utils.weak import WeakIdKeyDictionary

from ...ops.matmul import MATMUL_OPS
from ...ops.views import LHS_INDEX, RESHAPES, RHS_INDEX, get_leading_indices
from ...tensor import QuantizedTensor
from ...tensor.decompositions import is_linear_convolution
from ...tensor.matmul import GROUPED_MATMUL_NAMES
from ...torch_compat.dispatch import (
    HigherOrderOperator,
    OpOverload,
    TorchDispatchMode,
    get_mutated_arguments,
    is_composite,
    maybe_get_fake_mode,
)
from ...torch_compat.pytree import tree_leaves, tree_map_only
from ..reasons import Reason

aten = torch.ops.aten

# Among several usages of one weight, the last in this order decides. None is a matmul.
_PRECEDENCE = (Reason.NOT_LINEAR, Reason.PARTIAL_ROWS, Reason.COMPUTED, None, Reason.MUTATED)


@dataclass(frozen=True)
class WeightUsage:
    """How a model uses a weight: in a matmul that reduces `input_axes`, or else in the way that `reason` gives."""

    input_axes: tuple[int, ...] = ()  # outermost first
    is_embedding_or_head: bool = False  # whether it is an embedding or an output head
    reason: Reason | None = None


class _Axis(NamedTuple):
    """Axis `axis_index` of a parameter, with its stride and size in a tensor derived from that parameter."""

    stride: int
    size: int
    axis_index: int


@dataclass(frozen=True)
class ViewChain:
    """How a tensor derives from a parameter, through views, casts and copies."""

    key: Hashable  # identifies the parameter in `UsageTracer.usages`; None if its usage is not recorded
    axes: tuple[_Axis, ...]
    replay: Callable[[torch.Tensor], torch.Tensor]  # applies the same ops to a replacement of the parameter
    is_copy: bool = False

    def get_axes_in_dim(self, tensor: torch.Tensor, dim: int) -> list[_Axis]:
        """Returns the axes that make up `dim` of `tensor`, outermost first, or [] if `dim` covers only part of one."""
        stride, size = _get_size_hint(tensor.stride(dim)), _get_size_hint(tensor.size(dim))
        axes = [axis for axis in self.axes if stride <= axis.stride and axis.stride * axis.size <= stride * size]
        return sorted(axes, reverse=True) if math.prod(axis.size for axis in axes) == size else []


class UsageTracer(TorchDispatchMode):
    """Records in `usages` how each tracked parameter is used. Works on real and fake tensors."""

    supports_higher_order_operators = True

    def __init__(self) -> None:
        super().__init__()
        self.usages: dict[Any, WeightUsage] = {}
        self.replacements: dict[Any, torch.Tensor] = {}  # by key, tensors that ops receive instead of the parameters
        self._chains = WeakIdKeyDictionary()
        self._sources = WeakIdKeyDictionary()  # for a tensor that is computed from parameters, the set of their keys
        torch.clear_autocast_cache()  # a cached cast would hide its parameter

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True

    def track_parameter(self, parameter: torch.Tensor, key: Hashable) -> None:
        strides, sizes = map(_get_size_hint, parameter.stride()), map(_get_size_hint, parameter.shape)
        axes = map(_Axis, strides, sizes, range(parameter.ndim))
        self._chains[parameter] = ViewChain(key, tuple(axis for axis in axes if axis.size > 1), lambda weight: weight)

    def is_tracked(self, value: Any) -> bool:
        return isinstance(value, torch.Tensor) and value in self._chains

    def depends_on_parameter(self, value: Any) -> bool:
        return self.is_tracked(value) or (isinstance(value, torch.Tensor) and value in self._sources)

    def get_key(self, value: Any) -> Any:
        return self._chains[value].key if self.is_tracked(value) else None

    def get_replacement(self, tensor: torch.Tensor) -> torch.Tensor:
        """Returns the same view of the replacement of `tensor`'s parameter, or `tensor` if there is none."""
        key = self.get_key(tensor)
        return self._chains[tensor].replay(self.replacements[key]) if key in self.replacements else tensor

    def record_usage(self, key: Any, usage: WeightUsage) -> None:
        """Merges `usage` with the earlier ones. The first matmul sets the axes."""
        earlier = self.usages.get(key, usage)
        merged = max(earlier, usage, key=lambda candidate: _PRECEDENCE.index(candidate.reason))
        is_embedding_or_head = (earlier.is_embedding_or_head or usage.is_embedding_or_head) and merged.input_axes in (
            (),
            (1,),
        )
        self.usages[key] = replace(merged, is_embedding_or_head=is_embedding_or_head or merged.is_embedding_or_head)

    def __torch_dispatch__(self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        tensors = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, torch.Tensor)]
        for tensor in tensors:
            if isinstance(tensor, nn.Parameter) and not self.is_tracked(tensor):
                self.track_parameter(tensor, None)
        # A `prim` op only queries metadata, such as a fake tensor's device.
        is_relevant = any(map(self.depends_on_parameter, tensors))
        if not isinstance(func, OpOverload) or func.namespace == "prim" or not is_relevant:
            return func(*args, **kwargs)
        if is_composite(func):
            with self:
                return func.decompose(*args, **kwargs)
        if args and self.is_tracked(args[0]) and _preserves_values(func, args):
            return self._extend_chain(func, args, kwargs)
        self._record_op(func, args, kwargs, tensors)
        self._record_computed_operands(func, args)
        is_matmul = bool(_get_weight_operands(func, args))
        if self.replacements:
            args, kwargs = tree_map_only(torch.Tensor, self.get_replacement, (args, kwargs))
        result = func(*args, **kwargs)
        self._propagate_sources(tensors, result, is_matmul)
        return result

    def _get_source_keys(self, tensor: Any) -> set[Any]:
        if self.is_tracked(tensor):
            return {self.get_key(tensor)} - {None}
        return self._sources[tensor] if self.depends_on_parameter(tensor) else set()

    def _propagate_sources(self, tensors: list[torch.Tensor], result: Any, is_matmul: bool) -> None:
        """Marks outputs that come from parameters alone, or from an elementwise op on one, such as a pruning mask."""
        has_only_parameters = all(map(self.depends_on_parameter, tensors))
        for output in tree_leaves(result):
            if isinstance(output, torch.Tensor) and not output.is_nested and not self.is_tracked(output):
                sources = [tensor for tensor in tensors if self.depends_on_parameter(tensor)]
                if not has_only_parameters:
                    sources = [tensor for tensor in sources if not is_matmul and _has_same_shape(tensor, output)]
                if keys := set().union(*map(self._get_source_keys, sources)):
                    self._sources[output] = keys

    def _record_computed_operands(self, func: Any, args: Sequence[Any]) -> None:
        is_convolution = func is aten.convolution.default  # even one that qfx would not quantize
        for operand, _, other in [(args[1], (), args[0])] if is_convolution else _get_weight_operands(func, args):
            if not (self.is_tracked(operand) or self.is_tracked(other) or isinstance(other, QuantizedTensor)):
                for key in self._get_source_keys(operand):
                    self.record_usage(key, WeightUsage(reason=Reason.COMPUTED))

    def _extend_chain(self, func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        (source, *other_args), result = args, func(*args, **kwargs)
        chain = self._chains[source]
        for index, output in enumerate(tree_leaves(result)):

            def replay(weight: torch.Tensor, index: int = index) -> torch.Tensor:
                op = torch.reshape if func in RESHAPES else func  # `view` may fail on a quantized weight's strides
                return tree_leaves(op(chain.replay(weight), *other_args, **kwargs))[index]

            if func.is_view or func in RESHAPES:
                self._chains[output] = replace(chain, replay=replay)
                continue
            # A copy has new strides. Indexing also replaces the leading dimension, so dimensions count from the end.
            kept_dim_count = source.ndim - (get_leading_indices(func, other_args) is not None)
            axes = tuple(
                _Axis(stride // _get_size_hint(source.stride(dim)) * _get_size_hint(output.stride(dim)), size, axis)
                for dim in range(-1, -kept_dim_count - 1, -1)
                for stride, size, axis in chain.get_axes_in_dim(source, dim)
            )
            self._chains[output] = ViewChain(chain.key, axes, replay, is_copy=True)
        return result

    def _record_op(self, func: Any, args: Sequence[Any], kwargs: dict[str, Any], tensors: list[torch.Tensor]) -> None:
        for target in filter(self.is_tracked, get_mutated_arguments(func, args, kwargs)):
            if self._chains[target].is_copy:
                del self._chains[target]  # it no longer holds the parameter's values
            elif (key := self.get_key(target)) is not None:
                self.record_usage(key, WeightUsage(reason=Reason.MUTATED))
        for operand, reduced_dims, other in _get_weight_operands(func, args):
            # In a matmul of two weights, as in an adapter, neither is the activation.
            if (key := self.get_key(operand)) is None or self.is_tracked(other) or isinstance(other, QuantizedTensor):
                continue
            dims = [dim for dim in reduced_dims if _get_size_hint(operand.size(dim)) > 1]
            if dims and all(_get_size_hint(operand.stride(dim)) for dim in dims):
                axes_by_dim = [self._chains[operand].get_axes_in_dim(operand, dim) for dim in dims]
                input_axes = tuple(axis.axis_index for axes in axes_by_dim for axis in axes)
                usage = WeightUsage(input_axes, is_embedding_or_head=func is aten.embedding.default)
                self.record_usage(key, usage if all(axes_by_dim) else WeightUsage(reason=Reason.PARTIAL_ROWS))
        for tensor in tensors:
            if (key := self.get_key(tensor)) is not None and not _reads_only_metadata(func):
                # A matrix whose rows are indexed counts as an embedding, if a matmul also uses it as the output head.
                is_lookup = tensor is args[0] and tensor.ndim == 2 and get_leading_indices(func, args[1:]) is not None
                self.record_usage(key, WeightUsage(is_embedding_or_head=is_lookup, reason=Reason.NOT_LINEAR))


def _reads_only_metadata(func: Any) -> bool:
    name = func.overloadpacket.__name__
    return name.startswith(("new_", "sym_")) or name.endswith("_like")


def _preserves_values(func: Any, args: Sequence[Any]) -> bool:
    """Returns whether `func` only views, copies or casts `args[0]`, or selects experts from it."""
    if func in (aten.as_strided.default, aten.view.dtype):
        return False
    selects_experts = args[0].ndim >= 3 and get_leading_indices(func, args[1:]) is not None
    return func.is_view or func in (*RESHAPES, aten.clone.default, aten._to_copy.default) or selects_experts


def _get_weight_operands(func: Any, args: Sequence[Any]) -> list[tuple[Any, Sequence[int], Any]]:
    """Returns each argument that could be a weight, with its reduced dimensions and the other operand."""
    if func in MATMUL_OPS or func.name() in GROUPED_MATMUL_NAMES:
        left, right = (args[LHS_INDEX], args[RHS_INDEX]) if func in MATMUL_OPS else args[:2]
        sides = [(right, -2, -1, left), (left, -1, -2, right)]
        # A single row, such as a pooling query, would be larger packed than in float.
        return [(weight, [k_dim], x) for weight, k_dim, n_dim, x in sides if _get_size_hint(weight.size(n_dim)) > 1]
    if func in (aten.mv.default, aten.addmv.default):
        return [(args[LHS_INDEX], [-1], args[RHS_INDEX])]
    if func is aten.convolution.default:
        x, weight, _, stride, _, dilation, transposed, _, groups = args
        is_linear = is_linear_convolution(weight.shape[2:], stride, dilation, transposed, groups)
        return [(weight, range(1, weight.ndim), x)] if is_linear else []
    return [(args[0], [-1], None)] if func is aten.embedding.default else []


def _has_same_shape(first: torch.Tensor, second: torch.Tensor) -> bool:
    return list(map(_get_size_hint, first.shape)) == list(map(_get_size_hint, second.shape))


def _get_size_hint(size: Any) -> int:
    """Returns the value of `size` in this call without adding a guard. A data-dependent size counts as 2."""
    return size if isinstance(size, int) else 2 if size.node.hint is None else int(size.node.hint)


def find_usages_in_graph(module: fx.GraphModule, inputs: Sequence[Any]) -> dict[int, WeightUsage]:
    """Returns the usage of each parameter of a Dynamo graph, by its index in `inputs`."""
    tracer, examples = UsageTracer(), [_get_example_value(node) for node in module.graph.find_nodes(op="placeholder")]
    for index, (example, value) in enumerate(zip(examples, inputs, strict=True)):
        if isinstance(value, nn.Parameter):
            tracer.track_parameter(example, index if type(value) is nn.Parameter else None)
    # Dynamo calls a backend in a new fake mode, but the example values belong to the mode that it traced in.
    if not (fake_mode := next(filter(None, map(maybe_get_fake_mode, examples)), None)):
        return {}
    with torch.no_grad(), fake_mode, contextlib.ExitStack() as stack:
        if fake_mode.shape_env:
            stack.enter_context(fake_mode.shape_env.ignore_fresh_unbacked_symbols())
            stack.enter_context(fake_mode.shape_env.suppress_guards())
        _trace_graph(module, examples, tracer)
    return tracer.usages


def _trace_graph(module: fx.GraphModule, inputs: Sequence[Any], tracer: UsageTracer) -> None:
    """Runs only the nodes that read a tensor which depends on a parameter."""
    values = dict(zip(module.graph.find_nodes(op="placeholder"), inputs, strict=False))
    interpreter = fx.Interpreter(module)
    for node in module.graph.nodes:
        if node.op == "get_attr":
            values[node] = interpreter.fetch_attr(node.target)
        if not node.op.startswith("call_"):
            continue
        args, kwargs = fx.map_arg((node.args, node.kwargs), lambda arg: values.get(arg, _get_example_value(arg)))
        if not any(map(tracer.depends_on_parameter, tree_leaves((args, kwargs)))):
            continue
        if isinstance(node.target, HigherOrderOperator):
            if isinstance(args[0], fx.GraphModule) and not isinstance(args[1], fx.GraphModule):
                _trace_graph(args[0], args[1:], tracer)  # the body of an activation checkpoint
            continue
        # An op may fail outside its autocast region, but the tracer has recorded its operands by then.
        with contextlib.suppress(RuntimeError), tracer:
            result = getattr(interpreter, node.op)(node.target, args, kwargs)
            if any(map(tracer.depends_on_parameter, tree_leaves(result))):
                values[node] = result


def _get_example_value(node: fx.Node) -> Any:
    return node.meta.get("example_value", node.meta.get("val"))
