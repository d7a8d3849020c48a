"""Runs a quantized model's GPU code on CPU tensors, with or without a GPU."""

import copy
import re
from dataclasses import replace
from typing import Any

import torch
from torch import nn
from torch.utils._pytree import tree_leaves

from qfx.api import quantize_compile
from qfx.kernels.build import load_python_module
from qfx.kernels.triton.interpreter.shims import install_shims
from qfx.report import explain
from qfx.tensor import QuantizedTensor

from .emission import emit_graph_source

# Only allocation, streams and device selection change. Kernels, grids and buffer reuse run as emitted.
_CPU_SUBSTITUTIONS = {
    r"guards\._empty_strided_cuda": "guards._empty_strided_cpu",
    r"from torch\._C import _cuda_getCurrentRawStream as get_raw_stream": "get_raw_stream = lambda device: 0",
    r"with torch\.cuda\._DeviceGuard\(0\):": "if True:",
    r"torch\.cuda\.set_device\(0\)|triton_helpers\.set_driver_to_gpu\(\)": "pass",
}


class GpuProgram:
    """Compiles `model`, quantized and on the CPU, for inputs like `examples` with any leading sizes.

    Without a GPU, it runs the source for `GPUS[target]` in Triton's interpreter.

    >>> program = GpuProgram(qfx.quantize(model), x)
    >>> (y,) = program(x)
    >>> print(program.source)
    """

    def __init__(self, model: nn.Module, *examples: torch.Tensor, target: str = "sm_90") -> None:
        self._gpu_model = None
        if torch.cuda.is_available():
            self._gpu_model = quantize_compile(copy.deepcopy(model).cuda())
            graphs = explain(self._gpu_model, *(example.cuda() for example in examples)).graphs
            self.source = "\n".join(graph.code for graph in graphs)
        else:
            flat_model = _FlatModel(model)
            self._weights = flat_model.tensors
            self.source = emit_graph_source(flat_model.call, flat_model.tensors, examples, target)

    @torch.no_grad()
    def __call__(self, *inputs: torch.Tensor) -> list[torch.Tensor]:
        if self._gpu_model is not None:
            return [output.cpu() for output in tree_leaves(self._gpu_model(*(tensor.cuda() for tensor in inputs)))]
        install_shims()
        source = self.source
        for pattern, replacement in _CPU_SUBSTITUTIONS.items():
            source = re.sub(pattern, replacement, source)
        return list(load_python_module(source).call([*self._weights, *inputs]))


def emit_model_source(target: str, model: nn.Module, *examples: torch.Tensor, candidate_index: int = 0) -> str:
    """Returns Inductor's source for `GPUS[target]`, whichever GPU this machine has."""
    flat_model = _FlatModel(model)
    return emit_graph_source(flat_model.call, flat_model.tensors, examples, target, candidate_index)


class _FlatModel:
    """A model as a function of plain tensors, with its weights in the Triton layout."""

    def __init__(self, model: nn.Module) -> None:
        self._model = model
        self._state: dict[str, torch.Tensor] = {}
        self.tensors: list[torch.Tensor] = []
        for name, tensor in (*model.named_parameters(), *model.named_buffers()):
            if isinstance(tensor, QuantizedTensor):
                tensor = tensor.repack(replace(tensor.packing, kernel_backend="triton"), tensor.device)
            self._state[name] = tensor
            self.tensors += tensor.inner_tensors if isinstance(tensor, QuantizedTensor) else [tensor.detach()]

    def call(self, *tensors: torch.Tensor) -> list[Any]:
        remaining = iter(tensors)
        state: dict[str, torch.Tensor] = {}
        for name, tensor in self._state.items():
            if isinstance(tensor, QuantizedTensor):
                state[name] = tensor.create_alias(
                    {key: next(remaining) for key in tensor.packing.spec.inner_tensor_names}
                )
            else:
                state[name] = next(remaining)
        return tree_leaves(torch.func.functional_call(self._model, state, tuple(remaining)))
