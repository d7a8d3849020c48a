"""tests/decode/test_cuda_graphs.py covers the release of a failed capture's pool on a GPU."""

import torch

from qfx.torch_compat import cuda
from tests.helpers import needs_cuda_build


def test_tensors_of_several_dtypes_are_zeroed():
    tensors = [torch.full((2,), torch.nan), torch.ones(2, dtype=torch.int64)]
    cuda.zero_tensors(tensors)
    assert [tensor.tolist() for tensor in tensors] == [[0, 0], [0, 0]]


@needs_cuda_build
def test_the_pool_functions_exist():
    assert callable(torch._C._cuda_endAllocateToPool) and callable(torch._C._cuda_releasePool)
