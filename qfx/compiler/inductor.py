"""Runs Inductor on one graph, with qfx's passes and config patches scoped to that compile."""

import functools
import hashlib
import importlib.resources
import logging
import pathlib
import time
from collections.abc import Sequence
from typing import Any

import torch
from torch import fx
from torch._inductor import config, list_mode_options
from torch._inductor.compile_fx import compile_fx, compile_fx_inner
from torch._inductor.custom_graph_pass import CustomGraphPass

from .. import lowering as lowering  # registers the lowerings of the `qfx::` ops
from .. import passes
from ..errors import QfxError
from ..kernels.cpp.instruction_sets import get_host_instruction_set
from ..kernels.triton import verification
from ..ops.library import defer_matmuls_to_pass
from ..ops.matmul import MATMUL_OPS
from ..tensor import QuantizedTensor
from ..torch_compat.inductor import collect_compiled_graphs, disable_decompositions, observe_output_code
from .backward import compile_with_backward_fallback
from .fast_path.direct import CompiledCallable
from .provenance import describe_nodes, record_kernels
from .records import DynamoTrace, GraphRecord

_logger = logging.getLogger(__name__)


def get_inductor_patches(mode: str | None, options: dict[str, Any]) -> dict[str, Any]:
    """Validates the user's `mode` and Inductor `options`, and returns them as one dict of config patches."""
    modes = list_mode_options()
    if mode is not None and mode not in modes:
        raise QfxError(f"unknown mode {mode!r}; choose from {', '.join(modes)}")
    patches = {name.replace("-", "_"): value for name, value in options.items()}
    if unknown := sorted(name for name in patches if name not in config._config):  # type: ignore[attr-defined]
        raise QfxError(f"unknown option {unknown[0]!r}: it is neither a qfx setting nor an Inductor one")
    return {**(modes[mode] if mode else {}), **patches}


def uses_cuda_graphs(patches: dict[str, Any]) -> bool:
    return patches.get("triton.cudagraphs", config.triton.cudagraphs)


def compile_graph(
    module: fx.GraphModule, inputs: Sequence[Any], patches: dict[str, Any]
) -> tuple[CompiledCallable, GraphRecord]:
    record, start_time = GraphRecord(trace=DynamoTrace.from_graph(module)), time.perf_counter()
    user_passes = patches.get("joint_custom_pre_pass", config.joint_custom_pre_pass) or []
    patches = {
        **patches,
        # Runs before Inductor pads or rewrites any matmul, and before it partitions forward and backward.
        "joint_custom_pre_pass": _QfxPass(record, user_passes),
        "freezing": False,  # it would constant-fold each weight back to float
    }
    weights = [weight for weight in inputs if isinstance(weight, QuantizedTensor)]
    triton_devices = {weight.device for weight in weights if weight.packing.kernel_backend == "triton"}
    if torch.device("cpu") in triton_devices:
        patches["cpu_backend"] = "triton"
    passes.replace_masked_sdpa(module, triton_devices)

    def record_code(code: str) -> None:
        record.code = record.code or code

    with (
        disable_decompositions(MATMUL_OPS, patches),  # they turn a thin matmul into a multiply and a sum
        defer_matmuls_to_pass(),
        observe_output_code(record_code),
        record_kernels(record),
        collect_compiled_graphs() as graphs,
    ):
        inner_compile = functools.partial(compile_with_backward_fallback, compile_fx_inner)
        compiled: Any = compile_fx(module, inputs, inner_compile, config_patches=patches)
    verification.invalidate_unverified_graphs()
    record.sync_with_cache(_get_source_hash())
    seconds = time.perf_counter() - start_time
    _logger.info("compiled a graph with %d quantized weights in %.1f s", len(weights), seconds)
    if record.trace.recompile_reason:
        _logger.info("that was a recompile: %s", record.trace.recompile_reason)
    # Inductor's CUDA graphs count Dynamo's calls to know when outputs may be overwritten, so they get no fast path.
    return CompiledCallable(compiled, [] if uses_cuda_graphs(patches) else graphs), record


class _QfxPass(CustomGraphPass):
    """Runs qfx's passes on the joint ATen graph, and then the user's own `joint_custom_pre_pass`."""

    def __init__(self, record: GraphRecord, user_passes: Any) -> None:
        self.record = record
        self.user_passes = list(user_passes) if isinstance(user_passes, list | tuple) else [user_passes]

    def __call__(self, graph: fx.Graph) -> None:
        self.record.before += _format_graph(graph)
        self.record.nodes_before += describe_nodes(graph, self.record.trace)
        passes.fuse_quantized_ops(graph)
        self.record.after += _format_graph(graph)
        self.record.nodes_after += describe_nodes(graph, self.record.trace)
        passes.prepare_for_lowering(graph)
        for user_pass in self.user_passes:
            user_pass(graph)

    def uuid(self) -> Any:
        """Returns this pass's part of Inductor's cache key, or None if a user's pass cannot be cached."""
        user_keys = [item.uuid() if isinstance(item, CustomGraphPass) else None for item in self.user_passes]
        if None in user_keys:
            return None
        kernel_key = get_host_instruction_set().name, verification.get_graph_cache_version()
        return repr((_get_source_hash(), kernel_key, torch.backends.cuda.matmul.fp32_precision, user_keys))

    def __reduce__(self) -> tuple[Any, ...]:
        # Inductor's caches pickle and copy the config, and the record must not become part of a key.
        return _QfxPass, (GraphRecord(), self.user_passes)


def _format_graph(graph: fx.Graph) -> str:
    return graph.python_code("self", verbose=True).src.strip() + "\n"


@functools.cache
def _get_source_hash() -> str:
    """Returns a hash of all of qfx's source, so that an edited or upgraded qfx never loads a stale kernel."""
    digest = hashlib.sha256()
    for path in sorted(pathlib.Path(str(importlib.resources.files("qfx"))).rglob("*.py")):
        digest.update(path.read_bytes())
    return digest.hexdigest()
