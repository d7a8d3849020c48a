"""Calls Inductor's code without AOTAutograd's wrappers, once a real call has shown that they only forward values."""

import functools
import operator
import threading
from collections.abc import Callable, Sequence
from typing import Any

import torch

from ...kernels.cpp.launch import call_kernel
from ...tensor import QuantizedTensor
from ...torch_compat.dispatch import is_any_autocast_enabled
from ...torch_compat.inductor import CompiledFxGraph, collect_wrapper_calls, increment_version
from . import IS_ENABLED
from .native import compile_native_wrapper


class CompiledCallable:
    """`call` is equivalent to `compiled`. Its first call replaces it with the fastest valid implementation."""

    def __init__(self, compiled: Callable[..., Any], graphs: Sequence[CompiledFxGraph] = ()) -> None:
        """`graphs` are the Inductor graphs inside `compiled`."""
        self.call = self._compiled = compiled
        self.is_direct = False
        # AOTAutograd's wrappers disable gradients and autocast around the call, so both must already be off.
        is_inference = not torch.is_grad_enabled() and not is_any_autocast_enabled()
        self.supports_fast_path = IS_ENABLED and len(graphs) == 1 and is_inference
        if self.supports_fast_path:
            self._graph, self._first_call_lock, self.call = graphs[0], threading.Lock(), self._run_first_call

    def _run_first_call(self, *inputs: Any) -> Any:
        with self._first_call_lock:
            if self.call == self._run_first_call:
                return self._run_and_select_call(inputs)
        return self.call(*inputs)

    def _run_and_select_call(self, inputs: Sequence[Any]) -> Any:
        with collect_wrapper_calls(self._graph) as calls:
            outputs = self._compiled(*inputs)
        flat_inputs = _create_flattening_call(inputs, lambda *args: args)(*inputs)
        if len(calls) == 1 and all(map(_are_identical, calls[0], (flat_inputs, outputs))):
            wrapper: Any = self._graph.current_callable
            python_call = functools.partial(call_kernel, lambda *args: wrapper(list(args)))
            call = compile_native_wrapper(wrapper, flat_inputs) or python_call
            self.is_direct = True
            self.call = _create_flattening_call(inputs, call, sorted(self._graph.mutated_input_idxs))
        else:
            self.call = self._compiled
        return outputs


def _create_flattening_call(
    inputs: Sequence[Any], call: Callable[..., Any], mutated_indices: Sequence[int] = ()
) -> Callable[..., Any]:
    """Generates a function of arguments like `inputs`. It calls `call` with each weight's inner tensors in its place.

    It first increments the version counters of the flattened arguments at `mutated_indices`.
    """
    names, flat_names = [f"arg{index}" for index in range(len(inputs))], []
    for name, value in zip(names, inputs, strict=True):
        if isinstance(value, QuantizedTensor):
            flat_names += [f"{name}.{inner_name}" for inner_name in value.packing.spec.inner_tensor_names]
        else:
            flat_names.append(name)
    body = f"call({', '.join(flat_names)})"
    if mutated_indices:
        body = f"increment_version([{', '.join(flat_names[index] for index in mutated_indices)}]) or {body}"
    return eval(f"lambda {', '.join(names)}: {body}", {"call": call, "increment_version": increment_version})


def _are_identical(left: Any, right: Any) -> bool:
    are_sequences = isinstance(left, list | tuple) and isinstance(right, list | tuple)
    return are_sequences and len(left) == len(right) and all(map(operator.is_, left, right))
