"""The `torch.compile` backend. `quantize_compile` compiles with it too, with `format=None`."""

import functools
import gc
import threading
import weakref
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import torch
from torch import fx

from ...errors import InPlaceWriteError, QfxError, warn
from ...kernels.backends import can_compile
from ...kernels.build import KernelUnavailableError, use_cpp_toolchain
from ...ops import execution_log
from ...quantization import QuantizationConfig
from ...quantization.config import CONFIG_ARGUMENT_NAMES
from ...tensor import QuantizedTensor
from ...torch_compat.dynamo import clear_weakrefs_on_restart, get_input_source, register_backend_once
from ..fast_path.direct import CompiledCallable
from ..inductor import compile_graph, get_inductor_patches
from ..records import GraphRecord
from .plan_cache import PlanCache
from .substitution import PackedInputSubstitution

_get_plan_cache = functools.cache(PlanCache)


def backend(
    module: fx.GraphModule,
    inputs: Sequence[Any],
    *,
    mode: str | None = None,
    options: dict[str, Any] | None = None,
    name: str | None = None,
) -> Callable[..., Any]:
    """Compiles a graph with fused kernels. A float model keeps its weights, and the graph runs on packed copies.

    Args:
        module: the graph that Dynamo traced.
        inputs: its example inputs.
        mode: a `torch.compile` mode. Default: None, for Inductor's defaults.
        options: keyword arguments of `qfx.quantize`, `mode`, and Inductor's options. Default: None, for
            `qfx.quantize`'s defaults. `{"format": None}` alone quantizes nothing.
        name: the `name` given to `torch.compile`, which is ignored. Default: None.

    Example:
        >>> fast = torch.compile(model, backend="qfx", options={"format": "int4"})
    """
    plan_cache, patches = parse_options(mode, options or {})
    substitution = PackedInputSubstitution(module, inputs, plan_cache) if plan_cache else None
    try:
        example_inputs = substitution.create_example_inputs(inputs) if substitution else inputs
        compiled = _compile_or_fall_back(module, example_inputs, patches)
    except InPlaceWriteError:
        if not substitution:
            raise
        warn("a compiled graph writes to a weight, so qfx runs that graph on the model's own weights")
        substitution, compiled = None, _compile_or_fall_back(module, inputs, patches)
    if substitution:
        substitution.warn_at_recompile_limit()
    last_graphs.compiled = CompiledGraph(module, inputs, *compiled, substitution, plan_cache)
    return last_graphs.compiled.run


def register_backend() -> None:
    """Registers `backend` by name, for a source tree that is not installed and so has no entry point."""
    register_backend_once(backend, "qfx")


def parse_options(mode: str | None, options: dict[str, Any]) -> tuple[PlanCache | None, dict[str, Any]]:
    """Returns the plans for qfx's options, or None if those are only `format=None`, and Inductor's config patches."""
    qfx_options = {name: value for name, value in options.items() if name in CONFIG_ARGUMENT_NAMES}
    inductor_options = {name: value for name, value in options.items() if name not in (*qfx_options, "mode")}
    patches = get_inductor_patches(mode or options.get("mode"), inductor_options)
    if qfx_options == {"format": None}:
        return None, patches
    if qfx_options.get("format", "") is None:
        del qfx_options["format"]
    config = QuantizationConfig.create(**qfx_options)
    if config.has_batches or config.budget:
        raise QfxError(
            "calibration= and bits= run the whole model, but the backend gets only a graph; call qfx.quantize first"
        )
    return _get_plan_cache(config, "format" in qfx_options), patches


def _compile_or_fall_back(
    module: fx.GraphModule, inputs: Sequence[Any], patches: dict[str, Any]
) -> tuple[CompiledCallable, GraphRecord]:
    """Compiles with Inductor. If a device has no compiler, the result runs the FX graph eagerly."""
    if all(can_compile(value.device) for value in inputs if isinstance(value, torch.Tensor)):
        try:
            with clear_weakrefs_on_restart(), use_cpp_toolchain():
                return compile_graph(module, inputs, patches)
        except KernelUnavailableError as error:
            error.warn()
    return CompiledCallable(module.forward), GraphRecord(module.code, module.code)


class WeightInput(NamedTuple):
    """A quantized weight among a graph's inputs."""

    input_index: int
    source: str  # the expression by which Dynamo's guards reach it
    inner_tensor_names: tuple[str, ...]
    signature: object
    requires_grad: bool


class CompiledGraph:
    """`run` is the function that Dynamo calls in place of the graph."""

    def __init__(
        self,
        module: fx.GraphModule,
        inputs: Sequence[Any],
        compiled_callable: CompiledCallable,
        record: GraphRecord,
        substitution: PackedInputSubstitution | None,
        plan_cache: PlanCache | None,
    ) -> None:
        self.compiled_callable, self._record = compiled_callable, record
        self._substitution, self._plan_cache, self._has_run = substitution, plan_cache, False
        sources = map(get_input_source, module.graph.find_nodes(op="placeholder"))
        self.weight_inputs = [
            WeightInput(index, source.name, value.packing.spec.inner_tensor_names, value.signature, value.requires_grad)
            for index, (source, value) in enumerate(zip(sources, inputs, strict=True))
            if type(value) is QuantizedTensor and source is not None
        ]

    def run(self, *inputs: Any) -> Any:
        if not self._has_run:
            self._has_run = True
            collect_stale_weakrefs(inputs)
            call = functools.partial(self.run, *inputs)
            for wrapper in execution_log.first_call_wrappers:
                call = functools.partial(wrapper, call)
            return call()
        packed_inputs = self._substitution.substitute_inputs(inputs) if self._substitution else inputs
        if execution_log.active_logs:
            skip_reasons = self._plan_cache.get_skip_reasons(inputs) if self._plan_cache else {}
            execution_log.record_graph_call(self._record, inputs, packed_inputs, skip_reasons)
        last_graphs.executed = self
        return self.compiled_callable.call(*packed_inputs)


class _LastGraphs(threading.local):
    """Dynamo tells its caller neither which graph it compiled nor which one it executed."""

    compiled: CompiledGraph | None = None
    executed: CompiledGraph | None = None


last_graphs = _LastGraphs()


def collect_stale_weakrefs(values: Iterable[Any]) -> None:
    """Collects the garbage of a compile if it refers weakly to a quantized weight among `values`.

    `model.to()` uses `torch.utils.swap_tensors` for such a weight, which raises while any weak reference exists.
    """
    if any(isinstance(value, QuantizedTensor) and weakref.getweakrefcount(value) for value in values):
        gc.collect()
