"""Configures Dynamo for one class of block in one model: which calls compile, and which sizes are symbolic."""

import contextlib
import contextvars
import functools
import inspect
import itertools
import types
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import fx, nn
from torch._C._dynamo.eval_frame import _debug_get_cache_entry_list
from torch._dynamo.types import ConvertFrameReturn

from ..errors import QfxError, warn_once
from ..interop.accelerate import has_offloading_hooks
from ..quantization.discovery.deferred import get_deferred_plans, quantize_deferred_weights
from ..quantization.discovery.usage import find_usages_in_graph
from ..quantization.reasons import Reason
from ..torch_compat.dispatch import FakeTensorMode
from ..torch_compat.dynamo import compile_lock, guard_global_aliases, intercept_frame_compiles, register_backend_once
from ..utils import pickle_by_stable_name
from .backend.entry_point import CompiledGraph, collect_stale_weakrefs, last_graphs, parse_options, register_backend
from .fast_path.replay import Replay
from .inductor import uses_cuda_graphs
from .kv_cache import BlockCacheView, is_tracing_whole_block

COMPILE_KEYWORDS = ("mode", "dynamic", "fullgraph", "options", "disable")

# Counts the blocks that matched no graph of their class. With more than a few, blocks are not sharing graphs at all.
MAX_RECOMPILED_BLOCKS = 4
# Dynamo's default of 8 is too low. It specializes size 1, so batch and sequence sizes take 4 graphs. Padded masks add
# 2, and grad modes multiply those. Calls beyond the limit run eagerly.
MAX_GRAPHS_PER_VARIANT = 32

_MAX_ARGUMENT_DEPTH = 4
_DYNAMO_CONFIG = {
    "skip_nnmodule_hook_guards": False,  # otherwise a hook that is added after compiling never runs
    "record_runtime_overhead": False,  # its profiler ranges add overhead to each call
}

_may_compile = contextvars.ContextVar("may_compile", default=True)
_has_run_discovery = contextvars.ContextVar("has_run_discovery", default=False)
_clone_ids = itertools.count()


# The next four are raised inside Dynamo to abort a block's call, before any of the call's side effects has run.
class _RetryCall(Exception):
    """Another thread compiled a graph while this one waited for the lock, so the call may now match it."""


class _RunDiscovery(Exception):
    """The new graph may reach deferred weights, through a branch that no earlier call of the block took."""


class _RunEagerly(Exception):
    """The call gets no graph."""


class _UsagesFound(Exception):
    """Its argument maps parameter ids to the `WeightUsage`s in the traced graph."""


def call_forward(block: nn.Module, replaced_method: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """The frame that Dynamo compiles. `replaced_method` is the `forward` that was set on the instance, or None."""
    return type(block).forward(block, *args, **kwargs) if replaced_method is None else replaced_method(*args, **kwargs)


def check_compile_keywords(keywords: dict[str, Any]) -> None:
    if unknown := [name for name in keywords if name not in COMPILE_KEYWORDS]:
        raise QfxError(f"unknown argument {unknown[0]!r}; the compile arguments are {', '.join(COMPILE_KEYWORDS)}")
    plan_cache, _ = parse_options(keywords.get("mode"), _get_backend_options(keywords))
    if plan_cache:
        raise QfxError("pass qfx's settings to quantize_compile as arguments, not inside options=")


def _get_backend_options(keywords: dict[str, Any]) -> dict[str, Any]:
    return {"format": None, **(keywords.get("options") or {})}


@pickle_by_stable_name
class BlockCompiler:
    """Compiles and runs `call_forward`. Blocks that share an instance share its graphs. Pickled with a model."""

    def __init__(self, name: str, keywords: dict[str, Any]) -> None:
        """`name` is that of the block class, and `keywords` are `COMPILE_KEYWORDS` with their values."""
        self.name, self.keywords = name, keywords
        self.replays: dict[CompiledGraph | None, Replay] = {}
        self._compile_count = 0
        self._recompiled_blocks: weakref.WeakSet[nn.Module] = weakref.WeakSet()
        register_backend()
        # In a CUDA build without a GPU, torch 2.11 crashes if the first thread that entered this mode has exited.
        with FakeTensorMode():
            pass
        dynamic = keywords.get("dynamic")
        context = torch._dynamo.optimize(
            torch._TorchCompileWrapper("qfx", keywords.get("mode"), _get_backend_options(keywords), dynamic),
            nopython=keywords.get("fullgraph", False),
            dynamic=dynamic,
            disable=keywords.get("disable", False),
        )
        intercept_frame_compiles(context, self._compile_frame)
        function = _clone_function(call_forward, name)
        self._code, self._compiled_function = function.__code__, context(function)

    @property
    def uses_cuda_graphs(self) -> bool:
        _, patches = parse_options(self.keywords.get("mode"), _get_backend_options(self.keywords))
        return uses_cuda_graphs(patches)

    @functools.cached_property
    def _usage_tracer(self) -> Callable[..., Any] | None:
        """Traces a call without running it. Its guards let similar blocks share a trace. None once a trace failed."""
        # Dynamo drops its weak references to the inputs only for a registered backend.
        register_backend_once(_create_usage_reporter, "qfx_usage_tracer", tags=("debug",))
        return torch._dynamo.optimize("qfx_usage_tracer", nopython=True)(
            _clone_function(_trace_forward, "usage_tracer")
        )

    def discover_weights(self, block: nn.Module, *arguments: Any) -> bool:
        """Quantizes the deferred weights that `call_forward(block, *arguments)` uses in a matmul.

        Returns False, and quantizes nothing, if the call cannot be traced as one graph.
        """
        usages = None
        with compile_lock:
            try:
                if self._usage_tracer:
                    self._usage_tracer(block, *arguments)
            except _UsagesFound as found:
                (usages,) = found.args
            except Exception:  # if the error is in the model, the real call that follows raises it again
                self._usage_tracer = None
            finally:
                collect_stale_weakrefs(block.parameters())
        if usages is not None:
            quantize_deferred_weights(list(block.modules()), usages)
        return usages is not None

    def __call__(self, arguments: tuple[Any, ...], may_compile: bool) -> tuple[CompiledGraph | None, Any]:
        """Runs `call_forward(*arguments)`. Returns the last graph that ran, or None, and the result."""
        with contextlib.ExitStack() as stack:
            stack.callback(_may_compile.reset, _may_compile.set(may_compile))
            while True:
                with compile_lock:  # another thread's trace sets process-wide flags under which a compiled call raises
                    pass
                try:
                    last_graphs.executed = None
                    result = self._compiled_function(*arguments)
                    return last_graphs.executed, result
                except _RetryCall:
                    pass
                except _RunDiscovery:
                    self.discover_weights(*arguments)
                    stack.callback(_has_run_discovery.reset, _has_run_discovery.set(True))
                except _RunEagerly:
                    break
            return None, call_forward(*arguments)

    def _compile_frame(self, compile_frame: Callable[..., Any], frame: Any, *args: Any) -> Any:
        """Handles a frame that matched no graph: `call_forward`, or any frame after a graph break inside it."""
        compile_count, run_dynamo = self._compile_count, functools.partial(compile_frame, frame, *args)
        with compile_lock:
            inputs = dict(frame.f_locals)
            if frame.f_code is not self._code:
                if not self._can_compile_graph(frame.f_code, len(self._recompiled_blocks)):
                    return ConvertFrameReturn(apply_to_code=False)  # only this call of the frame runs eagerly
                return self._compile_graph(run_dynamo, inputs, is_whole_block=False)[0]
            if compile_count != self._compile_count:
                raise _RetryCall
            block, _, block_args, _ = (inputs[name] for name in self._code.co_varnames)
            self._check_block(block)
            self._recompiled_blocks.add(block)
            if self.keywords.get("dynamic") is not False:  # parameter names identify masks
                inputs = dict(zip(inspect.signature(block.forward).parameters, block_args, strict=False)) | inputs
            result, graph = self._compile_graph(run_dynamo, inputs, is_whole_block=True)
            if graph and Replay.is_supported(result.guarded_code, graph):
                self.replays[graph] = Replay(frame, block, result.guarded_code, graph)
            return result

    def _compile_graph(
        self, run_dynamo: Callable[[], Any], inputs: dict[str, Any], is_whole_block: bool
    ) -> tuple[Any, CompiledGraph | None]:
        """Returns the result of `run_dynamo()`, and the graph that it compiled, if any."""
        config = {**_DYNAMO_CONFIG, "recompile_limit": _get_graph_limit(len(self._recompiled_blocks))}
        with contextlib.ExitStack() as stack:
            stack.callback(is_tracing_whole_block.reset, is_tracing_whole_block.set(is_whole_block))
            stack.enter_context(torch._dynamo.config.patch(config))
            stack.enter_context(guard_global_aliases())
            if self.keywords.get("dynamic") is not False:
                stack.enter_context(_mark_dynamic_dims(inputs))
            last_graphs.compiled = None
            result = run_dynamo()
        graph, last_graphs.compiled = last_graphs.compiled, None
        self._compile_count += 1
        return result, graph

    def _check_block(self, block: nn.Module) -> None:
        """Raises unless `block` may get a new graph now."""
        if has_offloading_hooks(block) or any(getattr(weight, "is_empty", False) for weight in block.parameters()):
            raise _RunEagerly
        reasons = [] if _has_run_discovery.get() else [plan.reason for plan in get_deferred_plans(block.modules())]
        if Reason.UNKNOWN_USAGE in reasons:
            raise _RunDiscovery
        if block not in self._recompiled_blocks and len(self._recompiled_blocks) >= MAX_RECOMPILED_BLOCKS:
            warn_once(f"the {self.name} blocks cannot share graphs, so some run eagerly, on the same kernels")
            raise _RunEagerly
        if not self._can_compile_graph(self._code, len({*self._recompiled_blocks, block})):
            raise _RunEagerly

    def _can_compile_graph(self, code: types.CodeType, block_count: int) -> bool:
        """Returns whether `code` may get another graph, and warns if not.

        At its own limit, Dynamo would only log a message, and would never compile `code` again.
        """
        graph_count, graph_limit = len(_debug_get_cache_entry_list(code)), _get_graph_limit(block_count)
        if _may_compile.get() and graph_count < graph_limit:
            return True
        cause = f"they reached the limit of {graph_limit} graphs" if _may_compile.get() else "warmup ran no such call"
        if graph_count or code is self._code:  # any other frame may be one that Dynamo would have skipped
            warn_once(f"the {self.name} blocks run some calls eagerly, on the same kernels, because {cause}")
        return False

    def __reduce__(self) -> tuple[Any, ...]:
        return BlockCompiler, (self.name, self.keywords)

    def __deepcopy__(self, memo: dict[int, Any]) -> "BlockCompiler":
        return self  # weights are graph inputs, so the graphs also serve a copy of the model


def _get_graph_limit(block_count: int) -> int:
    return max(torch._dynamo.config.recompile_limit, MAX_GRAPHS_PER_VARIANT * block_count)


def _clone_function(function: Callable[..., Any], name: str) -> types.FunctionType:
    """Returns a copy with its own code object. Dynamo caches and counts graphs per code object.

    `torch.compile(isolate_recompiles=True)` would do the same, but torch 2.11 lacks it.
    """
    return types.FunctionType(function.__code__.replace(co_name=f"{name}_{next(_clone_ids)}"), globals())


def _trace_forward(*arguments: Any) -> Any:
    if not torch.compiler.is_dynamo_compiling():
        raise RuntimeError("Dynamo is disabled")
    # `torch.ones` keeps the graph non-empty. For an empty graph, Dynamo would skip the backend and run the call.
    return torch.ones(()), call_forward(*arguments)


def _create_usage_reporter(module: fx.GraphModule, example_inputs: Sequence[Any]) -> Callable[..., Any]:
    """A backend whose compiled function raises `_UsagesFound`."""
    usages = find_usages_in_graph(module, example_inputs)

    def report_usages(*inputs: Any) -> None:
        raise _UsagesFound({id(inputs[index]): usage for index, usage in usages.items()})

    return report_usages


@contextlib.contextmanager
def _mark_dynamic_dims(inputs: dict[str, Any]) -> Iterator[None]:
    """Makes batch and sequence sizes symbolic in the first compile, instead of after a recompile for each.

    The tensors are the user's, so the marks are removed afterwards.
    """
    dynamic_dims = list(_find_dynamic_dims("", inputs, 0))
    original_attributes = [(tensor, set(vars(tensor))) for tensor, _ in dynamic_dims]
    try:
        for tensor, dims in dynamic_dims:
            if "_dynamo_weak_dynamic_indices" not in vars(tensor) and dims:
                torch._dynamo.maybe_mark_dynamic(tensor, dims)
        yield
    finally:
        for tensor, names in original_attributes:
            for name in [name for name in vars(tensor).keys() - names if "_dynamo_" in name]:
                del vars(tensor)[name]


def _find_dynamic_dims(name: str, value: Any, depth: int) -> Iterator[tuple[torch.Tensor, list[int]]]:
    """Yields each tensor in the argument `name`, with the dimensions that are likely to vary between calls."""
    if type(value) is torch.Tensor and not value.is_nested:
        if "mask" in name or not value.is_floating_point():
            yield value, list(range(value.ndim))
        elif value.ndim <= 3:
            yield value, list(range(value.ndim - 1))  # the last dimension holds features
        else:
            yield value, [0]  # an image's size stays static until another size occurs
    elif isinstance(value, BlockCacheView):
        yield from ((tensor, [0, 2]) for tensor in value.get_kv_tensors())
    elif depth < _MAX_ARGUMENT_DEPTH and isinstance(value, dict):
        for key, item in value.items():
            yield from _find_dynamic_dims(str(key), item, depth + 1)
    elif depth < _MAX_ARGUMENT_DEPTH and isinstance(value, tuple | list):
        for item in value:
            yield from _find_dynamic_dims(name, item, depth + 1)
