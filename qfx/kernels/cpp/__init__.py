"""Generated C++ kernels for CPUs. Start at `gemm.py`."""
