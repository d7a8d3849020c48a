"""Runs a model for calibration, with probes or int8 copies swapped in for its weights.

A probe is a `QuantizedTensor` without values, so the tensor's dispatch rules turn every form of linear on it into a
`qfx::` op. A dispatch mode reports the inputs of those ops, and computes their outputs from the real weight.
"""

import contextlib
import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import nn

from ...errors import QfxError
from ...formats import WeightSpec
from ...interop.accelerate import pause_offloading
from ...kernels import PackedWeightSpec
from ...ops.execution_log import get_storage_id
from ...tensor import QuantizedTensor
from ...tensor.matmul import LazyCopy
from ...torch_compat.dispatch import OpOverload, TorchDispatchMode, get_mutated_arguments, get_schema
from ...torch_compat.execution_state import bypass_torch_compile, push_thread_dispatch_mode
from ...torch_compat.modules import get_buffer_dict, get_parameter_dict
from ...torch_compat.pytree import tree_map
from ...torch_compat.rng import PrivateRng
from ..convert import OffloadedWeights, get_execution_device, load_weight_values
from ..execution import Batch, force_eager
from ..model_state import find_calibration_containers, find_mutable_state, preserve_tensors, snapshot_containers
from ..plan import WeightPlan

# Takes a weight's index, the rows of it that a matmul reads, the input, and whether a router selected its tokens.
type InputObserver = Callable[[int, range, torch.Tensor, bool], None]

# A smaller model samples its text in float in less time than an int8 kernel takes to build.
_MIN_ELEMENTS_FOR_INT8_COPIES = 1 << 24


class CalibrationContext:
    """A model and the plans of the weights to quantize. Calibration identifies a weight by its index in `plans`."""

    def __init__(
        self, model: nn.Module, plans: Sequence[WeightPlan], offloaded: OffloadedWeights, device: torch.device | None
    ) -> None:
        self.model, self.plans, self.offloaded, self.device = model, plans, offloaded, device
        self.int8_copies: dict[int, QuantizedTensor] = {}
        self.rng = PrivateRng()
        device_types = filter(torch.is_autocast_enabled, ("cpu", "cuda", "mps", "xpu"))
        self._autocast_dtypes = {device_type: torch.get_autocast_dtype(device_type) for device_type in device_types}

    def get_device(self, index: int) -> torch.device:
        return get_execution_device(self.plans[index], self.offloaded, self.device)

    def get_spec(self, index: int) -> WeightSpec:
        spec = self.plans[index].spec
        assert spec is not None
        return spec

    def get_expert_count(self, index: int) -> int:
        """Returns 1 for a weight that is not a stack of matrices."""
        shape = [self.plans[index].weight.shape[axis] for axis in self.plans[index].axis_order]
        return shape[0] if len(shape) == 3 and shape[-1] == self.get_spec(index).column_count > 1 else 1

    def flatten_to_matrix(self, index: int, tensor: torch.Tensor) -> torch.Tensor:
        """Returns `tensor`, which has the weight's shape, as [N, K]."""
        return tensor.permute(self.plans[index].axis_order).reshape(self.get_spec(index).shape)

    def load_matrix(self, index: int) -> torch.Tensor:
        """Returns the weight's float values as [N, K], on its execution device."""
        values = load_weight_values(self.plans[index], self.offloaded).detach()
        return self.flatten_to_matrix(index, values.to(self.get_device(index)))

    def create_int8_copies(self, kernels: str, will_sample: bool) -> None:
        """Fills `int8_copies` if the float model may not fit on the target device, or would sample more slowly."""
        weights = [plan.weight for plan in self.plans]
        is_moving = self.device is not None and any(weight.device != self.device for weight in weights)
        is_large = sum(weight.numel() for weight in weights) >= _MIN_ELEMENTS_FOR_INT8_COPIES
        is_faster = will_sample and is_large and all(weight.is_cpu for weight in weights)
        is_provisional = any(plan.load_float_weight for plan in self.plans)  # and so already packed
        if is_provisional or not (is_moving or is_faster):
            return
        for index, plan in enumerate(self.plans):
            spec, device = self.get_spec(index), self.get_device(index)
            spec = WeightSpec.create("int8", spec.shape, None, spec.has_column_affine)
            packed_spec = PackedWeightSpec.create(spec, device, kernels if kernels == "reference" else "auto", "auto")
            if is_moving or packed_spec.has_kernel(plan.weight.dtype):
                values = plan.weight.detach().to(device)
                self.int8_copies[index] = QuantizedTensor.from_float(values, packed_spec, plan.axis_order, plan.name)

    def free_provisional_weights(self) -> None:
        """Frees their codes, to make room for the calibrated ones. Afterwards the model runs only on probes."""
        for weight in (plan.weight for plan in self.plans if plan.load_float_weight):
            if isinstance(weight, QuantizedTensor):
                weight.set_inner_tensors(weight.create_alias(weight.packing.create_empty_tensors(weight.device)))

    def move_batch(self, batch: Batch) -> Batch:
        """Returns a copy of `batch`, which the model may mutate. It is on the model's device, if there is only one."""
        devices = {self.device} if self.device else {parameter.device for parameter in self.model.parameters()}
        device = devices.pop() if len(devices) == 1 and not self.offloaded else None
        copy_tensor = functools.cache(lambda tensor: tensor.to(device or tensor.device, copy=True))  # keeps `q is k`

        def move_value(value: Any) -> Any:
            if isinstance(value, Mapping):  # such as a tokenizer's output
                return tree_map(move_value, dict(value))
            return copy_tensor(value) if isinstance(value, torch.Tensor) else value

        return replace(batch, args=tree_map(move_value, batch.args), kwargs=tree_map(move_value, batch.kwargs))

    @contextlib.contextmanager
    def enable_autocast(self) -> Iterator[None]:
        """Applies the autocast state of `quantize`'s caller. The model runs under it, in any thread; GPTQ does not."""
        with contextlib.ExitStack() as stack:
            for device_type, dtype in self._autocast_dtypes.items():
                stack.enter_context(torch.autocast(device_type, dtype, cache_enabled=False))
            yield

    @contextlib.contextmanager
    def swap_parameters(self, replacements: Mapping[int, torch.Tensor]) -> Iterator[None]:
        """Swaps in `replacements`, by weight index, and makes the model run eagerly in eval mode. Undoes all on exit.

        Without replacements, accelerate keeps loading and evicting offloaded weights.
        """
        with contextlib.ExitStack() as undo:
            if replacements:
                undo.enter_context(pause_offloading(self.model))
                self._swap_tensors(replacements, undo)
            undo.enter_context(bypass_torch_compile(self.model))
            undo.callback(snapshot_containers(find_calibration_containers(self.model)))
            for module in self.model.modules():
                vars(module)["training"] = False
            with preserve_tensors(find_mutable_state(self.model.modules())[1]), force_eager():
                yield

    def _swap_tensors(self, replacements: Mapping[int, torch.Tensor], undo: contextlib.ExitStack) -> None:
        """Also puts every other parameter and buffer on its execution device."""

        @functools.cache  # keeps tied tensors tied
        def move_tensor(tensor: torch.Tensor) -> torch.Tensor:
            return tensor if self.device in (None, tensor.device) else tensor.detach().to(self.device)

        indices = {(id(ref.module), ref.attribute): i for i in replacements for ref in self.plans[i].parameter_refs}
        for module in self.model.modules():
            for table in (get_parameter_dict(module), get_buffer_dict(module)):
                for name, original in [(name, tensor) for name, tensor in table.items() if tensor is not None]:
                    if (id(module), name) in indices:
                        table[name] = replacements[indices[id(module), name]]
                    else:
                        entry = self.offloaded.get((id(module), name))
                        table[name] = entry.load().to(entry.device) if entry else move_tensor(original)
                    if table[name] is not original:
                        undo.callback(table.__setitem__, name, original)


@dataclass(frozen=True)
class _ProbeSpec(PackedWeightSpec):
    """Encodes the weight's index in `key`, which every `qfx::` op receives, after any view, cast or move."""

    index: int = 0

    @functools.cached_property
    def key(self) -> str:
        """A valid key, since indexing a weight parses it. The `kernels` field holds the index."""
        return PackedWeightSpec(self.spec, self.kernel_backend, f"probe {self.index}").key

    def to_device(self, device: torch.device) -> PackedWeightSpec:
        return self

    def has_kernel(self, dtype: torch.dtype) -> bool:
        return True


class Probes:
    """One probe for each weight of a `CalibrationContext`."""

    def __init__(self, context: CalibrationContext) -> None:
        self.context = context
        self.weights = {index: self._create_probe(index) for index in range(len(context.plans))}
        self.index_by_key = {probe.packing.key: index for index, probe in self.weights.items()}
        self._cached_matrix: tuple[int, torch.Tensor] | None = None
        parameters = context.model.named_parameters()
        self._names = {_get_memory_id(tensor): name for name, tensor in parameters if not nn.parameter.is_lazy(tensor)}

    def _create_probe(self, index: int) -> QuantizedTensor:
        plan, spec = self.context.plans[index], replace(self.context.get_spec(index), has_column_affine=False)
        packed_spec, device = _ProbeSpec(spec, "reference", index=index), self.context.get_device(index)
        probe = QuantizedTensor.from_float(plan.weight.detach().to("meta"), packed_spec, plan.axis_order, plan.name)
        return probe.create_alias({name: torch.zeros(1, device=device) for name in spec.inner_tensor_names})

    @contextlib.contextmanager
    def intercept_ops(self, observer: InputObserver = lambda *_: None) -> Iterator[None]:
        """Computes the ops on probes in this thread, and passes each matmul's input to `observer`."""
        with self.context.rng.activate(), push_thread_dispatch_mode(_ProbeMode(self, observer)):
            yield

    def reject_parameter_write(self, target: Any) -> None:
        """Raises if `target` is a parameter: the write would persist, but a flag that records it would be reset."""
        if isinstance(target, torch.Tensor):
            name = target.label if isinstance(target, QuantizedTensor) else self._names.get(_get_memory_id(target))
            if name:
                raise QfxError(f"it writes to its own {name}; if it does so only once, call it in eval mode first")

    def get_matrix(self, index: int) -> torch.Tensor:
        """Returns the real weight as [N, K]. Caches the last one, since each of its experts is a separate matmul."""
        if self._cached_matrix is None or self._cached_matrix[0] != index:
            (n, k), copy = self.context.get_spec(index).shape, self.context.int8_copies.get(index)
            matrix = self.context.load_matrix(index) if copy is None else copy.create_view((n, k), (k, 1), 0)
            self._cached_matrix = index, matrix
        return self._cached_matrix[1]


def _get_memory_id(tensor: torch.Tensor) -> int:
    return get_storage_id(tensor) if tensor.layout == torch.strided else id(tensor)


class _ProbeMode(TorchDispatchMode):
    supports_higher_order_operators = True

    def __init__(self, probes: Probes, observer: InputObserver) -> None:
        super().__init__()
        self.probes, self.observer = probes, observer

    def __torch_dispatch__(self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        is_idempotent = func is torch.ops.aten.embedding_renorm_.default  # `max_norm` repeats its write on every call
        if isinstance(func, OpOverload) and get_schema(func).is_mutable and not is_idempotent:
            for target in get_mutated_arguments(func, args, kwargs):
                self.probes.reject_parameter_write(target)
        if QuantizedTensor in types or LazyCopy in types:
            return NotImplemented  # the subclass dispatches, and its `qfx::` ops come back to this mode
        if func in _PROBE_OPS:
            key_position, run_op = _PROBE_OPS[func]
            key = args[key_position] if isinstance(args[key_position], str) else args[key_position][0]
            if key in self.probes.index_by_key:
                return run_op(self, self.probes.index_by_key[key], *args)
        return func(*args, **kwargs)

    def _run_matmul(self, index: int, rows: range, x: torch.Tensor, is_routed: bool) -> torch.Tensor:
        self.observer(index, rows, x, is_routed)
        return F.linear(x, self.probes.get_matrix(index)[rows.start : rows.stop].to(x.device, x.dtype))

    def run_linear(self, index: int, x: torch.Tensor, tensors: Any, keys: Any, rows: list[int]) -> list[torch.Tensor]:
        return [self._run_matmul(index, range(*rows), x, is_routed=False)]

    def run_grouped_linear(
        self, index: int, x: torch.Tensor, tensors: Any, key: str, group_offsets: Any, first_rows: Any, n: int
    ) -> torch.Tensor:
        output, stops = x.new_zeros(len(x), n), group_offsets.tolist()
        for start, stop, row in zip([0, *stops], stops, first_rows.tolist(), strict=False):
            if stop > start:
                output[start:stop] = self._run_matmul(index, range(row, row + n), x[start:stop], is_routed=True)
        return output

    def run_embedding(self, index: int, ids: torch.Tensor, tensors: Any, key: str, dtype: torch.dtype) -> torch.Tensor:
        matrix = self.probes.get_matrix(index)
        return F.embedding(ids.to(matrix.device), matrix).to(tensors[0].device, dtype)

    def run_dequantize(self, index: int, tensors: Any, key: str, dtype: torch.dtype) -> torch.Tensor:
        matrix = self.probes.get_matrix(index)
        matrix = matrix.dequantize() if isinstance(matrix, QuantizedTensor) else matrix
        return matrix.to(tensors[0].device, dtype, copy=True, memory_format=torch.contiguous_format)


# For each op, the position of its `PackedWeightSpec.key` argument, and its implementation on a probe.
_PROBE_OPS: dict[Any, tuple[int, Callable[..., Any]]] = {
    torch.ops.qfx.linear.default: (2, _ProbeMode.run_linear),
    torch.ops.qfx.grouped_linear.default: (2, _ProbeMode.run_grouped_linear),
    torch.ops.qfx.embedding.default: (2, _ProbeMode.run_embedding),
    torch.ops.qfx.dequantize.default: (1, _ProbeMode.run_dequantize),
}
