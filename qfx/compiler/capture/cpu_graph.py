"""The CPU's counterpart of a CUDA graph: a list of C callables on fixed tensors, which one call into C runs.

There is one callable for each compiled block and each eager op. A compiled block that calls ATen, as with LoRA, stays
a Python call. Generated kernels bypass the dispatcher, so they are recorded only if launched through `call_kernel`.
"""

import collections
import contextlib
import functools
import itertools
import operator
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch.overrides import TorchFunctionMode, _pop_mode_temporarily

from ...errors import UnsupportedStepError
from ...kernels import PackedWeightSpec
from ...kernels.build import KernelUnavailableError
from ...kernels.cpp.launch import has_cpp_embedding_kernel, launch_cpp_embedding, recording_state
from ...ops.attention import CPU_FLASH_ATTENTION
from ...torch_compat.dispatch import TorchDispatchMode, disable_dispatch_modes, get_schema
from ...torch_compat.execution_state import push_thread_dispatch_mode
from ...torch_compat.pytree import tree_leaves, tree_map_only

aten, DispatchKey = torch.ops.aten, torch._C.DispatchKey
_MAX_INTERMEDIATE_BYTES = 256 << 20  # a graph keeps every intermediate result allocated
_ALLOCATIONS = (aten.empty, aten.empty_like, aten.empty_strided, aten.new_empty, aten.new_empty_strided)
_UNDISPATCHED_READS = (torch.Tensor.tolist, torch.Tensor.numpy, torch.Tensor.__array__)


class CpuGraph:
    def __init__(self, weights: Iterable[torch.UntypedStorage], kv_buffers: Iterable[torch.Tensor]) -> None:
        self._calls: list[Callable[[], Any]] = []
        self._weight_addresses = {storage.data_ptr() for storage in weights}
        self._kv_addresses = set(map(_get_address, kv_buffers))
        self._used_slot_counts: dict[int, torch.Tensor] = {}  # by the number of slots in a buffer
        self._intermediate_bytes = self.kernel_call_count = 0

    def record(self, function: Callable[[], Any]) -> Any:
        recording_state.recorder = self
        try:
            with _HostReadCheck(), push_thread_dispatch_mode(_OpRecorder(self)):
                return function()
        finally:
            recording_state.recorder = None

    def replay(self, token_count: int) -> None:
        """`token_count` is the number of tokens in the cache, including the new one."""
        for slot_count, used_count in self._used_slot_counts.items():
            used_count.fill_(min(token_count, slot_count))
        collections.deque(map(operator.call, self._calls), 0)  # the loop runs in C

    @contextlib.contextmanager
    def record_only_kernels(self) -> Iterator[None]:
        """Suspends the recording modes, under which a compiled graph's guards would fail."""
        with _pop_mode_temporarily(), disable_dispatch_modes():
            yield

    def add_kernel_call(self, kernel: Callable[..., Any], arguments: Sequence[Any], results: Any) -> None:
        self.kernel_call_count += 1
        with torch._C.DisableTorchFunction(), disable_dispatch_modes():
            self._add_call(kernel, arguments, {}, results)

    def add_op(self, op: Any, args: Sequence[Any], kwargs: dict[str, Any], results: Any) -> None:
        if op.overloadpacket in _ALLOCATIONS or torch.Tag.inplace_view in op.tags:
            return
        is_masked_attention = op is CPU_FLASH_ATTENTION and len(args) == 3 and "attn_mask" in kwargs
        if op is aten.lift_fresh.default:  # a new constant, which later ops may write to
            self._add_call(torch.Tensor.copy_, (results, results.clone()), {}, None)
        elif is_masked_attention and _get_address(args[1]) in self._kv_addresses:
            self._add_attention(args[0], args[1], args[2], results[0], **kwargs)
        elif get_schema(op).is_mutable or _find_new_tensors(results, (args, kwargs)):
            if op is not aten.index_copy_.default and not self._kv_addresses.isdisjoint(_get_addresses(args)):
                raise UnsupportedStepError(f"{op} would read the unused part of the cache")
            self._add_call(op._op, args, kwargs, results)

    def _add_call(self, function: Callable[..., Any], args: Any, kwargs: dict[str, Any], results: Any) -> None:
        new_tensors = _find_new_tensors(results, (args, kwargs))
        args, kwargs = tree_map_only(torch.Tensor, self._create_alias, (args, kwargs))
        call = functools.partial(function, *args, **kwargs)
        if not new_tensors:
            self._calls.append(call)
            return
        values: Iterator[Any] = map(operator.call, itertools.repeat(call))
        if not isinstance(results, torch.Tensor):
            values = map(operator.itemgetter(*new_tensors), values)
        self._add_copy(list(new_tensors.values()), values)

    def _add_copy(self, targets: list[torch.Tensor], values: Iterator[Any]) -> None:
        """Each replay copies the next of `values`, a tensor for one target and a tuple for more, into `targets`."""
        self._intermediate_bytes += sum(target.nbytes for target in targets)
        if self._intermediate_bytes > _MAX_INTERMEDIATE_BYTES:
            raise UnsupportedStepError(f"a step's intermediate results exceed {_MAX_INTERMEDIATE_BYTES >> 20} MB")
        aliases = list(map(self._create_alias, targets))
        copy = aliases[0].copy_ if len(aliases) == 1 else functools.partial(torch._foreach_copy_, aliases)
        self._calls.append(map(copy, values).__next__)

    def _add_attention(
        self, query: Any, keys: Any, values: Any, output: Any, attn_mask: Any, scale: Any = None
    ) -> None:
        """Attends to the used slots only."""
        used_count = self._used_slot_counts.setdefault(keys.shape[2], torch.tensor(0))

        def narrow_to_used(tensor: torch.Tensor, dim: int) -> Iterator[torch.Tensor]:
            return itertools.starmap(torch.narrow, itertools.repeat((self._create_alias(tensor), dim, 0, used_count)))

        attend = functools.partial(F.scaled_dot_product_attention, scale=scale, enable_gqa=True)
        operands = (
            itertools.repeat(self._create_alias(query)),
            narrow_to_used(keys, 2),
            narrow_to_used(values, 2),
            narrow_to_used(attn_mask, -1),
        )
        self._add_copy([output], map(attend, *operands))

    def _create_alias(self, tensor: torch.Tensor) -> torch.Tensor:
        """Returns an alias with a fixed size and stride. Like a CUDA graph, it does not own a weight's memory."""
        storage: Any = tensor.untyped_storage()
        if storage.data_ptr() in self._weight_addresses:
            storage = torch._C._construct_storage_from_data_pointer(storage.data_ptr(), tensor.device, len(storage))
        return tensor.new_empty(0).set_(storage, tensor.storage_offset(), tensor.shape, tensor.stride())


class _OpRecorder(TorchDispatchMode):
    def __init__(self, graph: CpuGraph) -> None:
        super().__init__()
        self._graph = graph

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if any(cls is not torch.Tensor for cls in types):
            return NotImplemented  # a quantized weight's own dispatch decomposes the op
        if _depends_on_values(op, args):
            raise UnsupportedStepError(f"a step reads a tensor's values on the host, with {op}")
        if op is torch.ops.qfx.dequantize.default:
            raise UnsupportedStepError("a step dequantizes a weight")
        if op is torch.ops.qfx.embedding.default:
            indices, inner_tensors, spec_key, dtype = args[:4]
            packed_spec = PackedWeightSpec.from_key(spec_key)
            if indices.dtype == torch.int64 and has_cpp_embedding_kernel(packed_spec, dtype):
                try:
                    with push_thread_dispatch_mode(self):
                        return launch_cpp_embedding(indices, inner_tensors, packed_spec, dtype)
                except KernelUnavailableError as error:
                    error.warn()
                    raise UnsupportedStepError("the embedding's C++ kernel cannot be built") from None
        is_cpp_matmul = _is_cpp_matmul(op, args)
        key = DispatchKey.CompositeExplicitAutograd if is_cpp_matmul else DispatchKey.CompositeImplicitAutograd
        if torch._C._dispatch_has_kernel_for_dispatch_key(op.name(), key):
            kernel_call_count = self._graph.kernel_call_count
            with push_thread_dispatch_mode(self):
                results = op._op_dk(key, *args, **kwargs)
            # `_HostReadCheck` is inactive inside an op, and this op's fallback calls `tolist`.
            if op is torch.ops.qfx.grouped_linear.default and self._graph.kernel_call_count == kernel_call_count:
                raise UnsupportedStepError("experts without a C++ kernel read their offsets on the host")
            return results
        results = op(*args, **kwargs)
        self._graph.add_op(op, args, kwargs, results)
        return results


class _HostReadCheck(TorchFunctionMode):
    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function in _UNDISPATCHED_READS:
            raise UnsupportedStepError(f"a step reads a tensor's values on the host, with {function.__name__}")
        return function(*args, **kwargs or {})


def _is_cpp_matmul(op: Any, args: Sequence[Any]) -> bool:
    """A C++ matmul is recorded as its kernel calls. qfx's other ops are recorded whole, and replay their Python."""
    if op not in (torch.ops.qfx.linear.default, torch.ops.qfx.grouped_linear.default):
        return False
    return all(PackedWeightSpec.from_key(key).kernel_backend == "cpp" for key in tree_leaves(args[2]))


def _depends_on_values(op: Any, args: Sequence[Any]) -> bool:
    if op is aten.index.Tensor:
        return any(index is not None and index.dtype in (torch.bool, torch.uint8) for index in args[1])
    return torch.Tag.data_dependent_output in op.tags or torch.Tag.dynamic_output_shape in op.tags


def _get_address(tensor: torch.Tensor) -> int:
    return tensor.untyped_storage().data_ptr()


def _get_addresses(values: Any) -> set[int]:
    return {_get_address(leaf) for leaf in tree_leaves(values) if isinstance(leaf, torch.Tensor)}


def _find_new_tensors(results: Any, inputs: Any) -> dict[int, torch.Tensor]:
    """Returns the results that are not views of `inputs`, by their index."""
    addresses = _get_addresses(inputs)
    sequence = results if isinstance(results, list | tuple) else [results]
    tensors = {index: result for index, result in enumerate(sequence) if isinstance(result, torch.Tensor)}
    return {index: tensor for index, tensor in tensors.items() if _get_address(tensor) not in addresses}
