"""The sources and guards of a Dynamo graph's inputs. These functions work only while Dynamo is calling a backend."""

from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import fx
from torch._dynamo.guards import install_guard
from torch._dynamo.symbolic_convert import InstructionTranslator
from torch._guards import ChainedSource, CompileContext

from .dynamo import get_input_source


def iterate_containers(placeholder: fx.Node) -> Iterator[Any]:
    """Yields the objects on the access path from the compiled frame to an input, outermost first."""
    source, bases = get_input_source(placeholder), []
    while isinstance(source, ChainedSource):
        bases.append(source.base)
        source = source.base
    for base in reversed(bases):
        output = InstructionTranslator.current_tx().output
        yield base.get_value({"G": output.global_scope, "L": output.local_scope}, {}, {})


def add_input_guard(placeholder: fx.Node, predicate: Callable[[Any], bool], description: str) -> None:
    """Makes the graph valid only for calls where `predicate` accepts this input. `description` appears in logs."""

    def add_lambda_guard(builder: Any, guard: Any) -> None:
        builder.get_guard_manager(guard).add_lambda_guard(predicate, [f"False  # {description}"], guard.user_stack)

    if (source := get_input_source(placeholder)) is not None:
        install_guard(source.make_guard(add_lambda_guard))


def is_last_allowed_compile() -> bool:
    """Returns whether the current frame reaches `recompile_limit` with this graph."""
    compile_id = CompileContext.current_compile_id()
    return compile_id is not None and (compile_id.frame_compile_id or 0) + 1 == torch._dynamo.config.recompile_limit
