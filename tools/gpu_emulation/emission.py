"""Makes Inductor generate its source for a GPU, from fake CUDA tensors."""

import contextlib
import types
from collections.abc import Callable, Iterator, Sequence
from typing import Any
from unittest import mock

import torch
import triton
from torch._dispatch.python import enable_python_dispatcher
from torch._dynamo.device_interface import CudaInterface
from torch._inductor.graph import GraphLowering
from torch._subclasses import FakeTensorMode
from torch.fx.experimental.proxy_tensor import make_fx
from torch.fx.experimental.symbolic_shapes import DimDynamic, ShapeEnv, StatelessSymbolicContext

from qfx.compiler.inductor import compile_graph
from qfx.kernels.triton import autotune, w8a8
from qfx.kernels.triton.interpreter.shims import H100Driver
from qfx.kernels.triton.runtime import GPUS
from qfx.ops.library import defer_matmuls_to_pass

# Constant folding would run ops on the device.
_INDUCTOR_OPTIONS = {"force_disable_caches": True, "compile_threads": 1, "joint_graph_constant_folding": False}


class _SourceReady(BaseException):
    """Exits Inductor before it loads the source. Inductor would wrap a subclass of `Exception`."""


def emit_graph_source(
    function: Callable[..., Sequence[torch.Tensor]],
    weights: Sequence[torch.Tensor],
    inputs: Sequence[torch.Tensor],
    target: str,
    candidate_index: int = 0,
) -> str:
    """Returns the wrapper and kernels for `function(*weights, *inputs)` on `GPUS[target]`.

    All sizes of `inputs` are symbolic, except the last size of a float tensor. Each matmul gets its candidate at
    `candidate_index`, unverified: 0 is the preferred one, and -1 the last.
    """
    mode = FakeTensorMode(shape_env=ShapeEnv())
    with _mock_gpu(target), _force_candidate(candidate_index), torch.no_grad():
        fakes = [_create_fake_tensor(mode, tensor, 0) for tensor in weights]
        fakes += [_create_fake_tensor(mode, tensor, tensor.ndim - tensor.is_floating_point()) for tensor in inputs]
        with mode, enable_python_dispatcher(), defer_matmuls_to_pass():
            graph = make_fx(function)(*fakes)
        try:
            compile_graph(graph, fakes, _INDUCTOR_OPTIONS)
        except _SourceReady as ready:
            return ready.args[0]
    raise AssertionError("Inductor returned without generating code")


@contextlib.contextmanager
def _force_candidate(index: int) -> Iterator[None]:
    def select(description: str, candidates: Sequence[Any], *arguments: Any, **keywords: Any) -> Any:
        return candidates[index]

    with mock.patch.object(autotune, "select_candidate", select), mock.patch.object(w8a8, "select_candidate", select):
        yield


def _create_fake_tensor(mode: FakeTensorMode, tensor: torch.Tensor, symbolic_axis_count: int) -> torch.Tensor:
    sizes = [DimDynamic.DUCK if axis < symbolic_axis_count else DimDynamic.STATIC for axis in range(tensor.ndim)]
    context: Any = StatelessSymbolicContext(dynamic_sizes=sizes)
    fake = mode.from_tensor(torch.empty_like(tensor, device="meta"), symbolic_context=context)
    fake.fake_device = torch.device("cuda", 0)
    return fake


@contextlib.contextmanager
def _mock_gpu(target: str) -> Iterator[None]:
    # Only qfx's templates follow `target`. In a CUDA build of torch, Inductor's own kernels always target NVIDIA.
    gpu = GPUS[target]
    major, minor = divmod(gpu.capability or 90, 10)
    properties = types.SimpleNamespace(
        name=gpu.name,
        gcnArchName=target,
        major=major,
        minor=minor,
        multi_processor_count=gpu.sm_count,
        shared_memory_per_block_optin=gpu.shared_bytes,
        warp_size=32,
        regs_per_multiprocessor=64 << 10,
        max_threads_per_block=1024,
        max_threads_per_multi_processor=2048,
        L2_cache_size=50 << 20,
        total_memory=80 << 30,
    )

    def raise_source(lowering: GraphLowering) -> None:
        raise _SourceReady(lowering.codegen()[0].value)

    with (
        mock.patch.object(GraphLowering, "compile_to_module", raise_source),
        mock.patch.object(triton.runtime.driver, "_active", H100Driver()),
        mock.patch.object(CudaInterface, "get_device_properties", mock.Mock(return_value=properties)),
        mock.patch.object(CudaInterface, "is_bf16_supported", mock.Mock(return_value=True)),
        mock.patch("torch.cuda.get_device_properties", return_value=properties),
        mock.patch("torch._inductor.scheduler.has_triton", return_value=True),
    ):
        yield
