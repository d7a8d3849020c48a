"""`explain`, and the reports that `QFX_DEBUG` writes. Both record a real run, so they show what actually executed."""

import dataclasses
import itertools
import logging
import os
import pathlib
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from ..errors import QfxError, warn_once
from ..integrations.transformers.decode.diagnostics import record_decode_paths
from ..ops.execution_log import ExecutionLog, first_call_wrappers, record_execution
from ..quantization.config import require_module
from ..quantization.model_state import preserve_inputs, preserve_state
from ..torch_compat.call_stack import get_calling_modules
from ..torch_compat.distributed import get_local_tensor
from ..torch_compat.modules import unwrap_compiled_module
from ..torch_compat.rng import reseed_temporarily
from .builder import ObservedWeight, WeightCollector, build_report
from .views import Report

_logger = logging.getLogger(__name__)
_debug_report_counter = itertools.count(1)


def explain(model: nn.Module, /, *args: Any, run: Callable[[], Any] | None = None, **kwargs: Any) -> Report:
    """Runs a model once without gradients, and returns a report of each weight's status and kernels.

    The model's state, the inputs and the RNG state are restored afterwards.

    Args:
        model: The model to report on.
        *args, **kwargs: The inputs of `model`.
        run: A function without arguments that runs the model, instead of inputs. Default: `None`.

    Example:
        >>> print(qfx.explain(model, input_ids))
        >>> report = qfx.explain(model, run=lambda: model.generate(input_ids))
        >>> report.to_html("report.html")
    """
    require_module(model)
    check_run_argument("explain", run, has_inputs=bool(args or kwargs))
    with preserve_inputs((args, kwargs)), preserve_state(model):
        return run_with_report(model, run or (lambda: model(*args, **kwargs)))[0]


def check_run_argument(function_name: str, run: Any, has_inputs: bool) -> None:
    if (run is not None) == has_inputs:
        raise QfxError(f"{function_name} needs either the model's inputs or run=, and not both")
    if run is not None and not callable(run):
        raise QfxError(f"run must be a function, not {type(run).__name__}")


def run_with_report(model: nn.Module, run: Callable[[], Any]) -> tuple[Report, list[ObservedWeight], Any]:
    """Calls `run`. Returns its report, the weight behind each of the report's layers, and its result."""
    with reseed_temporarily(), record_execution() as log, record_decode_paths() as decode_paths, torch.no_grad():
        result = run()
    weights = WeightCollector(log).collect_from_model(model)
    vectors = [tensor for tensor in model.parameters() if not nn.parameter.is_lazy(tensor) and tensor.ndim < 2]
    report = build_report(_get_title(model), weights, log, sum(get_local_tensor(vector).nbytes for vector in vectors))
    return dataclasses.replace(report, decode_steps=tuple(decode_paths)), weights, result


def _get_title(model: nn.Module) -> str:
    model = unwrap_compiled_module(model)
    name_or_path = getattr(model, "name_or_path", "")
    return (isinstance(name_or_path, str) and pathlib.PurePath(name_or_path).name) or type(model).__name__


def register_debug_reports() -> None:
    """Makes each compiled graph's first call write a report, whenever `QFX_DEBUG` names a directory."""
    first_call_wrappers.append(_run_with_debug_report)


def _run_with_debug_report(call: Callable[[], Any]) -> Any:
    if not (directory := os.environ.get("QFX_DEBUG")):
        return call()
    with record_execution() as log:
        result = call()
    path = pathlib.Path(directory, f"graph-{os.getpid()}-{next(_debug_report_counter):03}.html")
    try:
        report = _build_debug_report(log)
        path.parent.mkdir(parents=True, exist_ok=True)
        report.to_html(path)
        for suffix, text in {".txt": f"{report}\n", ".json": report.to_json(), ".py": report.graphs[0].code}.items():
            path.with_suffix(suffix).write_text(text, encoding="utf-8")
    except Exception as error:  # a failed report must not stop the user's script
        warn_once(f"QFX_DEBUG={directory} cannot be written to ({getattr(error, 'strerror', error)}), so it is ignored")
    else:
        _logger.info("wrote %s", path)
    return result


def _build_debug_report(log: ExecutionLog) -> Report:
    """Builds a report on one graph. Weight names come from the outermost running module that owns one of its inputs."""
    collector = WeightCollector(log)
    parameter_ids = {parameter_id for inputs in log.graph_inputs.values() for parameter_id in inputs}
    for model in get_calling_modules():
        if parameter_ids.intersection(map(id, model.parameters())):
            weights = [weight for weight in collector.collect_from_model(model) if weight.graph_inputs]
            return build_report(_get_title(model), weights, log)
    return build_report("A compiled function", collector.collect_from_graphs(), log)
