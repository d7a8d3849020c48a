"""What the Triton kernels and their interpreter assume of torch's private names."""

import inspect

import pytest
import torch

from qfx.torch_compat.triton import delay_cuda_stream, get_inductor_maximum
from tests.gpu.common import enable_triton_backend
from tests.helpers import needs_cuda_build

pytest.importorskip("triton")
needs_interpreter = pytest.mark.skipif(torch.cuda.is_available(), reason="Triton's interpreter is off on a GPU")


def test_delay_passes_a_cycle_count_to_torch(monkeypatch):
    cycle_counts = []
    monkeypatch.setattr(torch._C, "_cuda_sleep", cycle_counts.append, raising=bool(torch.version.cuda))
    delay_cuda_stream(7)
    assert cycle_counts == [7]


def test_inductor_max_reductions_combine_with_maximum():
    from torch._inductor.runtime import triton_helpers

    assert get_inductor_maximum() is triton_helpers.maximum
    assert "tl.reduce(a, dim, maximum)" in inspect.getsource(triton_helpers.max2.fn)


@needs_cuda_build
@needs_interpreter
def test_interpreted_kernels_launch_with_the_patched_block_sizes(monkeypatch):
    from torch._inductor.runtime.triton_heuristics import CachingAutotuner

    from tools.gpu_emulation.program import GpuProgram

    class CenterRows(torch.nn.Module):
        def forward(self, x, y):
            return x - x.amax(-1, keepdim=True), y + 1

    enable_triton_backend()
    compute_grid, block_sizes = CachingAutotuner._interpret_args_grid, set()

    def record_block_size(kernel, arguments, config):
        result = compute_grid(kernel, arguments, config)
        block_sizes.add(config.kwargs["XBLOCK"])
        return result

    monkeypatch.setattr(CachingAutotuner, "_interpret_args_grid", record_block_size)
    inputs = torch.randn(300, 64), torch.randn(5, 7)
    torch.testing.assert_close(GpuProgram(CenterRows(), *inputs)(*inputs), list(CenterRows()(*inputs)))
    assert block_sizes == {128, 4096}
