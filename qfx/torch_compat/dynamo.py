"""Dynamo's state during a compile, and the patches that intercept its frame compiles and complete its guards."""

import contextlib
import functools
import re
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

import torch
from torch import fx
from torch._C._dynamo import guards
from torch._dynamo import eval_frame, exc, utils
from torch._dynamo.comptime import comptime
from torch._dynamo.convert_frame import _clear_fake_mode_weakrefs
from torch._dynamo.convert_frame import compile_lock as compile_lock
from torch._dynamo.guards import GuardBuilder
from torch._dynamo.source import is_from_global_source, is_from_local_source
from torch._dynamo.symbolic_convert import InstructionTranslator
from torch._dynamo.variables import ConstantVariable, builder
from torch._guards import CompileContext, TracingContext

TRACING_ERRORS = (exc.TorchRuntimeError, exc.Unsupported)

check_sizes = torch._check  # an assertion that the symbolic shape solver learns from
empty_strided_cpu: Any = guards._empty_strided_cpu  # type: ignore[attr-defined]
# Like `as_strided`, but the result is not a view to autograd or Dynamo.
reinterpret_tensor: Any = guards._reinterpret_tensor  # type: ignore[attr-defined]


def register_backend_once(backend: Callable[..., Any], name: str, tags: tuple[str, ...] = ()) -> None:
    if name not in torch._dynamo.list_backends(exclude_tags=()):
        torch._dynamo.register_backend(backend, name=name, tags=tags)


def get_stance() -> Any:
    """Returns the `stance` and `backend` that `torch.compiler.set_stance` selected."""
    return eval_frame._stance


def is_torch_compiled(function: Any) -> bool:
    attributes = getattr(function, "__dict__", {})
    return "_torchdynamo_orig_callable" in attributes and not attributes.get("_torchdynamo_disable")


def get_input_source(placeholder: fx.Node) -> Any:
    """Returns the `Source` by which guards reach a graph input, or None."""
    return getattr(placeholder, "_dynamo_source", None)


def intercept_frame_compiles(context: Any, interceptor: Callable[..., Any]) -> None:
    """Patches a `torch._dynamo.optimize` context to call `interceptor(compile_frame, frame, *args)` on a cache miss."""
    if not hasattr(context, "callback"):  # compilation is disabled
        return
    compile_frame = context.callback

    def callback(*args: Any) -> Any:
        return interceptor(compile_frame, *args)

    callback._torchdynamo_orig_backend = compile_frame._torchdynamo_orig_backend  # type: ignore[attr-defined]
    context.callback = callback


@contextlib.contextmanager
def clear_weakrefs_on_restart() -> Iterator[None]:
    """Drops a restarted compile's weak references to its inputs, which torch 2.11 leaves reachable from globals."""
    try:
        yield
    except exc.RestartAnalysis:
        _clear_fake_mode_weakrefs(TracingContext.get().fake_mode)
        raise


@contextlib.contextmanager
def guard_global_aliases() -> Iterator[None]:
    """Adds the guard that Dynamo omits if it reaches one object both from an argument and from a global.

    Without it, a graph keeps using the old object after the global is replaced. The caller must hold `compile_lock`.
    """
    make_dupe_guard = builder.make_dupe_guard

    def make_alias_guard(source: Any, first_source: Any) -> Any:
        guard, sources = make_dupe_guard(source, first_source), (source, first_source)
        if first_source and any(map(is_from_local_source, sources)) and any(map(is_from_global_source, sources)):
            return guard or functools.partial(GuardBuilder.DUPLICATE_INPUT, source_b=first_source)
        return guard

    with mock.patch.object(builder, "make_dupe_guard", make_alias_guard):
        yield


def get_preceding_graph_break() -> Any:
    """Returns the `GraphCompileReason` of the graph break after which the frame being compiled resumes, or None."""
    codes = TracingContext.get_traced_code()
    if not codes or not (match := re.search(r"resume_in_.*_at_(\d+)$", codes[0].co_name)):
        return None
    location = codes[0].co_filename, int(match[1])
    reasons = reversed(utils.graph_break_reasons)
    return next((reason for reason in reasons if location in [frame[:2] for frame in reason.user_stack]), None)


def get_recompile_reason() -> str:
    """Returns the guard failure that caused the current compile, or "" if it is the frame's first compile."""
    compile_id = CompileContext.current_compile_id()
    if not (compile_id and compile_id.frame_compile_id):
        return ""
    failures = str(utils.get_metrics_context()._metrics.get("recompile_reason") or "")
    return re.sub(r"^\d+/\d+: |\s+#.*", "", failures.strip().partition("\n")[0]) or "unknown"


def evaluate_while_tracing(query: Callable[..., Any], default: Any, *values: Any) -> Any:
    """Returns `query(*variables)` as a constant under Dynamo, and `default` in eager code.

    `variables` are Dynamo's `VariableTracker`s of `values`. Passing them installs no guard on their values.
    """
    comptime(_replace_default)
    return default


def _replace_default(context: Any) -> None:
    translator = context._i_will_not_complain_if_bc_breaks_InstructionTranslator()
    variables, parameters = translator.symbolic_locals, translator.f_code.co_varnames
    query, _, values = (variables[name] for name in parameters)
    variables[parameters[1]] = ConstantVariable.create(query.realize().get_function()(*values.items))


def is_accessed_in_trace(value: Any) -> bool:
    """Returns whether the code that Dynamo has traced so far in this frame read or changed the object `value`."""
    return value in InstructionTranslator.current_tx().output.side_effects
