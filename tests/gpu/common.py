import contextlib

import torch

from qfx.kernels import choose_kernel_backend
from tests.helpers import TRITON_DEVICE, get_tolerance

DEVICE = torch.device(TRITON_DEVICE)


def get_triton_tolerance(dtype=torch.float32):
    """The weight-only Triton kernels do not round activations."""
    return get_tolerance(dtype=dtype, rounds_activations=False)


def enable_triton_backend():
    """Without a GPU, this installs the interpreter's shims, as `qfx.quantize` would."""
    choose_kernel_backend("triton", DEVICE)


@contextlib.contextmanager
def enable_tf32():
    matmul = torch.backends.cuda.matmul
    previous, matmul.fp32_precision = matmul.fp32_precision, "tf32"
    try:
        yield
    finally:
        matmul.fp32_precision = previous
