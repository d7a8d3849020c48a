"""The C++ and Triton kernel generators, and the weight layout that each kernel backend reads."""

from .backends import ACTIVATION_OPTIONS, KERNEL_OPTIONS, choose_kernel_backend
from .packed_spec import PackedWeightSpec

__all__ = ["ACTIVATION_OPTIONS", "KERNEL_OPTIONS", "PackedWeightSpec", "choose_kernel_backend"]
