"""Runs the kernels on CPU tensors in Triton's interpreter, for `kernels="triton"` with `TRITON_INTERPRET=1`."""
