"""Reruns a block's last graph without entering Dynamo, whose frame evaluation can cost more than the kernels.

It runs the bytecode that Dynamo generated, under a pruned copy of Dynamo's guards:

- One identity check of a quantized weight's interned `signature` replaces about thirty guards on that weight.
- The guards on library classes and globals are checked once for each call of a transformers model: see `block_loop`.
"""

import itertools
import re
import types
from collections.abc import Callable
from typing import Any

import torch
from torch import nn
from torch._C._dynamo.eval_frame import _debug_get_cache_entry_list, get_eval_frame_callback
from torch._dynamo import utils as dynamo_utils

from ...kernels.cpp.launch import recording_state
from ...ops import execution_log
from ...tensor import QuantizedTensor
from ...torch_compat.dispatch import are_ops_intercepted, disable_subclass_functions
from ...torch_compat.dynamo import get_stance
from ..backend.entry_point import CompiledGraph
from .block_loop import block_loop, has_user_code

_LIBRARIES = ("torch", "transformers", "kernels", "qfx")
_LIBRARY_SOURCE = re.compile(rf"(dict\()?type\(|G\['__(builtins|import_({'|'.join(_LIBRARIES)})(_dot_|'))")
# Backward hooks cannot run without gradients, and `*_with_kwargs` only describes hooks that have their own guards.
_IRRELEVANT_SOURCE = re.compile(r"\._(backward_hooks|backward_pre_hooks|forward_(pre_)?hooks_with_kwargs)\b")
_STANCES_THAT_RUN_GRAPHS = ("default", "eager_on_recompile", "fail_on_recompile")
# Dynamo's bytecode reads sizes through functions that disable Dynamo, which takes longer than the rest of it.
_FAST_DYNAMO_UTILS = types.SimpleNamespace(
    **vars(dynamo_utils) | {"call_size": torch.Tensor.size, "call_stride": torch.Tensor.stride}
)


class GuardFailure(Exception):
    """The call cannot be replayed. Raised before the graph or any side effect has run."""


class Replay:
    """The bytecode and pruned guards of a `call_forward` frame that compiled to the single graph `graph`."""

    def __init__(self, frame: Any, block: nn.Module, guarded_code: Any, graph: CompiledGraph) -> None:
        self.compiled_callable = graph.compiled_callable
        self._frame_code, self._guard_manager = frame.f_code, guarded_code.guard_manager
        self._parameter_names = frame.f_code.co_varnames
        inner_tensor_names = {weight.source: weight.inner_tensor_names for weight in graph.weight_inputs}

        def is_required(manager: Any) -> bool:
            if (source := manager.get_source()) in inner_tensor_names:
                return _has_guards_beyond_signature(manager, inner_tensor_names[source])
            return not _IRRELEVANT_SOURCE.search(source)

        def is_block_specific(manager: Any) -> bool:
            return is_required(manager) and not _LIBRARY_SOURCE.match(manager.get_source())

        clone_guards = self._guard_manager.root.clone_manager
        self._check_all_guards = clone_guards(is_required).check
        # The guards cover the classes and hooks of the submodules, so this holds for each block that passes them.
        root = self._guard_manager.root
        self._can_share_guards = not (any(map(has_user_code, block.modules())) or _relates_block_to_library(root))
        if self._can_share_guards:
            self._check_block_guards = clone_guards(is_block_specific).check
        (name,) = _get_generated_names(guarded_code.code)
        new_globals = {name: _create_checked_call(graph), "__import_torch_dot__dynamo_dot_utils": _FAST_DYNAMO_UTILS}
        self._run_bytecode = types.FunctionType(guarded_code.code, frame.f_globals | new_globals)

    @staticmethod
    def is_supported(guarded_code: Any, graph: CompiledGraph) -> bool:
        is_one_graph = guarded_code is not None and len(_get_generated_names(guarded_code.code)) == 1
        return is_one_graph and graph.compiled_callable.supports_fast_path

    def run(self, arguments: tuple[Any, ...], checked_replays: set[object] | None) -> Any:
        """Returns `call_forward(*arguments)`, or raises `GuardFailure`.

        The caller has removed `checked_replays` from `block_loop`. It is restored if no user code has run.
        """
        is_logged = execution_log.active_logs and recording_state.recorder is None
        if is_logged or get_eval_frame_callback() is not None or are_ops_intercepted():
            raise GuardFailure
        frame_locals = dict(zip(self._parameter_names, arguments))  # noqa: B905
        if checked_replays and self in checked_replays:
            is_valid = self._check_block_guards(frame_locals)
        else:
            is_valid = self._is_active_in_dynamo() and self._check_all_guards(frame_locals)
        if not is_valid:
            raise GuardFailure
        result = self._run_bytecode(*arguments)
        if checked_replays is not None and self._can_share_guards:
            checked_replays.add(self)
            block_loop.checked_replays = checked_replays
        return result

    def _is_active_in_dynamo(self) -> bool:
        """Returns whether Dynamo would still consider this graph, given its stance and any `torch.compiler.reset`."""
        stance, entries = get_stance(), _debug_get_cache_entry_list(self._frame_code)
        runs_graphs = stance.stance in _STANCES_THAT_RUN_GRAPHS and stance.backend is None
        return runs_graphs and any(entry.guard_manager is self._guard_manager for entry in entries)


def _has_guards_beyond_signature(manager: Any, inner_tensor_names: tuple[str, ...]) -> bool:
    """Returns whether a weight's guard manager checks that it is tied to another, or an attribute that a user set."""
    covered = [f"{manager.get_source()}.{name}" for name in (*inner_tensor_names, "__tensor_flatten__()[0]")]
    is_tied = bool(_get_aliasing_guards(manager))
    return is_tied or any(child.get_source() not in covered for child in manager.get_child_managers())


def _relates_block_to_library(root: Any) -> bool:
    """Returns whether a guard compares a block's attribute with a library's. Pruning either operand disables it."""
    guard_texts: dict[bool, set[str]] = {False: set(), True: set()}
    pending = [(manager, False) for manager in root.get_child_managers()]
    while pending:
        manager, is_library = pending.pop()
        source = manager.get_source()
        is_library |= bool(_LIBRARY_SOURCE.match(source)) or source.endswith(".__class__")
        guard_texts[is_library].update(str(guard.verbose_code_parts()) for guard in _get_aliasing_guards(manager))
        pairs = manager.get_key_value_managers().values() if hasattr(manager, "get_key_value_managers") else ()
        children = (*manager.get_child_managers(), *itertools.chain.from_iterable(pairs))
        pending += [(child, is_library) for child in children if child is not None]
    return not guard_texts[False].isdisjoint(guard_texts[True])


def _get_aliasing_guards(manager: Any) -> list[Any]:
    return [guard for guard in manager.get_leaf_guards() if type(guard).__name__ == "OBJECT_ALIASING"]


def _get_generated_names(code: types.CodeType) -> list[str]:
    return [name for name in code.co_names if name.startswith(("__compiled_fn", "__resume_at"))]


def _create_checked_call(graph: CompiledGraph) -> Callable[..., Any]:
    """Returns a function that runs `graph` after the checks that replace its weights' guards."""
    expected = [(weight.input_index, weight.signature, weight.requires_grad) for weight in graph.weight_inputs]
    compiled_callable = graph.compiled_callable

    def check_weights_and_call(*inputs: Any) -> Any:
        with disable_subclass_functions():
            for index, signature, requires_grad in expected:
                weight = inputs[index]
                has_signature = type(weight) is QuantizedTensor and weight.signature is signature
                if not has_signature or weight.requires_grad != requires_grad:
                    raise GuardFailure
        return compiled_callable.call(*inputs)

    return check_weights_and_call
