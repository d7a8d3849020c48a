"""Inductor lowerings from the `qfx::` ops to generated kernels. Importing this package registers them."""

# Inductor's C++ templates, which `attention` imports, have a circular import unless its lowerings are imported first.
from . import linear as linear

# isort: split
from . import attention as attention
