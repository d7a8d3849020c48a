"""Compiles a model in place, by overriding `forward` on each repeated block, or on the whole model if it has none.

A wrapper around the model would be bypassed by `generate()`, `encode()` and `forward()`. Layers outside the blocks,
such as the embedding and the head, run eagerly on the same kernels.
"""

import collections
import contextlib
import contextvars
import functools
import inspect
import threading
import types
from typing import Any, Self

import torch
from torch import fx, nn

from ..errors import QfxError
from ..kernels.cpp.launch import recording_state
from ..quantization.discovery import first_call
from ..quantization.discovery.deferred import get_deferred_plans
from ..quantization.execution import is_eager_forced
from ..quantization.plan import is_quantized, warn_about_large_float_weights
from ..torch_compat.copying import rebind_overrides_on_copy, remove_copy_hooks_if_unused
from ..torch_compat.dynamo import TRACING_ERRORS
from ..torch_compat.hooks import GLOBAL_HOOK_DICTS, has_saved_tensors_hooks
from ..torch_compat.modules import get_submodule_dict, unwrap_compiled_module
from ..utils import pickle_by_stable_name
from .block_compiler import BlockCompiler
from .fast_path.block_loop import block_loop, disable_guard_sharing, enable_guard_sharing
from .fast_path.replay import GuardFailure, Replay
from .kv_cache import Arguments, CacheAdapter

is_warming_up = contextvars.ContextVar("is_warming_up", default=False)


def compile_in_place(model: nn.Module, keywords: dict[str, Any]) -> None:
    remove_compiled_forwards(model)
    model = unwrap_compiled_module(model)
    blocks = find_compile_targets(model)
    compilers = {cls: BlockCompiler(cls.__name__, keywords) for cls in dict.fromkeys(map(type, blocks))}
    for block in blocks:
        vars(block)["forward"] = CompiledForward(block, vars(block).get("forward"), compilers[type(block)])
    for module, method_name in _find_discovery_targets(model, blocks):
        vars(module)[method_name] = DiscoveryForward(module, vars(module).get(method_name), method_name)
    block_ids = set(map(id, blocks))
    for parent in model.modules():
        block_lists = [child for child in parent.children() if isinstance(child, nn.ModuleList)]
        if any(id(block) in block_ids for block_list in block_lists for block in block_list):
            enable_guard_sharing(parent)


def remove_compiled_forwards(model: nn.Module) -> None:
    for module in model.modules():
        for override in [value for value in vars(module).values() if isinstance(value, _MethodOverride)]:
            override.remove()
        disable_guard_sharing(module)
        remove_copy_hooks_if_unused(module)


def get_compiled_forwards(model: nn.Module) -> list["CompiledForward"]:
    forwards = (vars(module).get("forward") for module in model.modules())
    return [forward for forward in forwards if isinstance(forward, CompiledForward)]


class _MethodOverride:
    """An instance attribute that shadows one of a module's methods. Its subclasses are pickled with the model."""

    def __init__(self, module: nn.Module, replaced_method: Any, method_name: str = "forward") -> None:
        """`replaced_method` is the previous instance attribute `method_name`, or None."""
        self.module, self.replaced_method, self.method_name = module, replaced_method, method_name
        self._has_run, self._first_call_lock = False, threading.RLock()
        rebind_overrides_on_copy(module)

    @property
    def __wrapped__(self) -> Any:
        """For `inspect.signature`, from which `generate()` chooses the arguments to pass."""
        return self.replaced_method or getattr(type(self.module), self.method_name).__get__(self.module)

    @property
    def __code__(self) -> types.CodeType:
        """Dynamo reads this from the `forward` of an `fx.GraphModule`."""
        return getattr(type(self.module), self.method_name).__code__  # type: ignore[no-any-return]

    def remove(self) -> None:
        attributes = vars(self.module)
        if attributes.get(self.method_name) is self:
            del attributes[self.method_name]
            if self.replaced_method is not None:
                attributes[self.method_name] = self.replaced_method
            remove_copy_hooks_if_unused(self.module)

    def rebind_override(self, module: nn.Module) -> Self:
        """Returns the same override for `module`, a shallow copy of `self.module`."""
        replaced_method = self.replaced_method
        if isinstance(replaced_method, _MethodOverride) and replaced_method.module is self.module:
            replaced_method = replaced_method.rebind_override(module)
        override = object.__new__(type(self))
        vars(override).update(vars(self), module=module, replaced_method=replaced_method)
        vars(override).pop("_cache_adapter", None)
        return override

    def _reduce_with(self, argument: Any) -> tuple[Any, ...]:
        """Returns the result of `__reduce__`. `argument` is the constructor's last."""
        if isinstance(self.module, fx.GraphModule):
            # Its `__dict__` is an argument of its constructor, so nothing in it may refer back to the module.
            return type(None), ()
        return type(self), (self.module, self.replaced_method, argument)

    def _run_eagerly(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if self.replaced_method is not None:
            return self.replaced_method(*args, **kwargs)
        return getattr(type(self.module), self.method_name)(self.module, *args, **kwargs)

    def _run_with_discovery(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Runs eagerly, and quantizes each deferred weight when a matmul reaches it."""
        with first_call.trace_first_call(self.module):
            result = self._run_eagerly(args, kwargs)
        self._has_run = True
        return result


@pickle_by_stable_name
class DiscoveryForward(_MethodOverride):
    """Discovers the deferred weights of a module outside the blocks in its first call, and then removes itself."""

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if not _is_traced():
            with self._first_call_lock:
                if not self._has_run:
                    result = self._run_with_discovery(args, kwargs)
                    self.remove()
                    return result
        return self._run_eagerly(args, kwargs)

    def __reduce__(self) -> tuple[Any, ...]:
        return self._reduce_with(self.method_name)


@pickle_by_stable_name
class CompiledForward(_MethodOverride):
    """A block's `forward`. It replays the block's last graph if the guards allow, and otherwise enters Dynamo."""

    def __init__(self, module: nn.Module, replaced_method: Any, compiler: BlockCompiler) -> None:
        super().__init__(module, replaced_method)
        self.compiler = compiler
        self.is_warmed_up = False  # if True, only another `warmup` may compile
        self._replay: Replay | None = None
        self._was_checkpointed_eagerly = False

    @functools.cached_property
    def _cache_adapter(self) -> CacheAdapter:
        return CacheAdapter(self.module)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if _is_traced() or (self._was_checkpointed_eagerly and has_saved_tensors_hooks()):
            return self._run_eagerly(args, kwargs)
        checked_replays, block_loop.checked_replays = block_loop.checked_replays, None  # only a replay restores it
        # Dynamo has no guard on global hooks.
        adapted = None if any(GLOBAL_HOOK_DICTS) else self._cache_adapter.adapt_arguments(args, kwargs)
        if self._has_run and first_call.active_tracer.get() is None:
            return self._run_compiled(adapted, args, kwargs, checked_replays)
        with self._first_call_lock:
            if first_call.contains_traced_weight((args, kwargs)) or not self._discover_from_graph(adapted):
                # Under activation checkpointing, the recomputation must save the same tensors as this call.
                self._was_checkpointed_eagerly |= has_saved_tensors_hooks()
                return self._run_with_discovery(args, kwargs)
        with first_call.pause_tracing():
            return self._run_compiled(adapted, args, kwargs)

    def _discover_from_graph(self, adapted: Arguments | None) -> bool:
        """Quantizes the block's deferred weights from its graph. Returns False if that needs an eager call instead."""
        if not self._has_run and get_deferred_plans(self.module.modules()):
            with first_call.pause_tracing():
                if not (adapted and self.compiler.discover_weights(self.module, self.replaced_method, *adapted)):
                    return False
            warn_about_large_float_weights(get_deferred_plans(self.module.modules()))
        self._has_run = True
        return True

    def _run_compiled(
        self,
        adapted: Arguments | None,
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        checked_replays: set[object] | None = None,
    ) -> Any:
        """`adapted` is the result of `adapt_arguments(args, kwargs)`, or None to run eagerly."""
        if adapted is None:
            return self._run_eagerly(args, kwargs)
        arguments, replay = (self.module, self.replaced_method, *adapted), self._replay
        if recording_state.recorder is not None:
            # A `CpuGraph` can record a compiled block only if it is a single graph that is called directly.
            if replay is not None and replay.compiled_callable.is_direct:
                with recording_state.recorder.record_only_kernels(), contextlib.suppress(GuardFailure):
                    return replay.run(arguments, checked_replays)
            return self._run_eagerly(args, kwargs)
        if replay is not None:
            try:
                return replay.run(arguments, checked_replays)
            except GuardFailure:
                pass
        may_compile = not self.is_warmed_up or is_warming_up.get()
        try:
            graph, result = self.compiler(arguments, may_compile)
        except TRACING_ERRORS:
            if self._cache_adapter.disable_preallocation_if_unused(*adapted):  # the block may need contiguous keys
                return self._run_compiled(self._cache_adapter.adapt_arguments(args, kwargs), args, kwargs)
            # A tracing error has shapes but no layer name. For a bad input, an eager call raises one that has both.
            try:
                self._run_eagerly(args, kwargs)
            except QfxError as error:
                raise error from None
            raise
        self._replay = self.compiler.replays.get(graph)
        if graph and may_compile:
            self._cache_adapter.disable_preallocation_if_unused(*adapted)
        return result

    def __reduce__(self) -> tuple[Any, ...]:
        return self._reduce_with(self.compiler)


def _is_traced() -> bool:
    """Returns whether an outer tracer, torch's or qfx's own, must see the module's ops."""
    return torch.compiler.is_dynamo_compiling() or torch.compiler.is_exporting() or is_eager_forced.get()


def find_compile_targets(model: nn.Module) -> list[nn.Module]:
    blocks = {id(block): block for block in _find_repeated_blocks(model)}
    return list(blocks.values()) or _find_outermost_callables(model)


def _find_repeated_blocks(module: nn.Module) -> list[nn.Module]:
    class_counts = collections.Counter(map(type, get_submodule_dict(module).values()))
    blocks = []
    for child in module.children():
        # A ModuleList of one block is a model of depth 1. In other containers, a class must occur more than once.
        is_repeated = isinstance(module, nn.ModuleList) or (
            isinstance(module, nn.Sequential | nn.ModuleDict) and class_counts[type(child)] > 1
        )
        blocks += [child] if is_repeated and _is_block(child) else _find_repeated_blocks(child)
    return blocks


def _is_block(module: nn.Module) -> bool:
    """A single linear layer is not a block: compiled alone, it would have nothing to fuse with."""
    has_quantized_child = any(is_quantized(weight) for child in module.children() for weight in child.parameters())
    has_several_weights = sum(map(is_quantized, module.parameters(recurse=False))) > 1
    return _has_forward(module) and bool(
        has_quantized_child or has_several_weights or get_deferred_plans(module.modules())
    )


def _find_outermost_callables(module: nn.Module) -> list[nn.Module]:
    if _has_forward(module):
        return [module]
    return [target for child in module.children() for target in _find_outermost_callables(child)]


def _has_forward(module: nn.Module) -> bool:
    return type(module).forward is not nn.Module.forward


def _find_discovery_targets(model: nn.Module, blocks: list[nn.Module]) -> list[tuple[nn.Module, str]]:
    """Returns the (module, method name) pairs outside `blocks` whose call may reach a deferred weight."""
    block_ids, targets = set(map(id, blocks)), {}

    def visit_module(module: nn.Module) -> bool:
        if id(module) not in block_ids or module is model:
            targets.update({(id(module), name): (module, name) for name in _find_methods_using_weights(module)})
        if id(module) in block_ids:
            return False
        has_deferred_weight = any([bool(get_deferred_plans([module])), *map(visit_module, module.children())])
        if has_deferred_weight and _has_forward(module):
            targets[id(module), "forward"] = module, "forward"
        return has_deferred_weight

    visit_module(model)
    return list(targets.values())


def _find_methods_using_weights(module: nn.Module) -> list[str]:
    """Returns the methods that name a deferred weight of `module`, such as an `encode` that ends in a projection."""
    weight_names = {ref.attribute for plan in get_deferred_plans([module]) for ref in plan.parameter_refs}
    names = set(dir(type(module))) - set(dir(nn.Module)) if weight_names else ()
    members = {name: inspect.getattr_static(type(module), name) for name in names if not name.startswith("__")}
    functions = {name: inspect.unwrap(member) for name, member in members.items() if inspect.isfunction(member)}
    return [
        name
        for name, function in functions.items()
        if inspect.isfunction(function) and weight_names.intersection(function.__code__.co_names)
    ]
