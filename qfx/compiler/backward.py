"""Builds backward graphs through the binary cache. AOTAutograd compiles them on first use, outside the backend."""

import copy
from collections.abc import Callable
from typing import Any

from functorch.compile import make_boxed_func  # type: ignore[import-untyped]
from torch import fx

from ..kernels.build import KernelUnavailableError, use_cpp_toolchain


def compile_with_backward_fallback(
    inner_compile: Callable[..., Any], module: fx.GraphModule, *args: Any, **kwargs: Any
) -> Any:
    """Wraps the `inner_compile` argument of `compile_fx`. A backward graph that cannot be built runs eagerly."""
    if not kwargs.get("is_backward"):
        return inner_compile(module, *args, **kwargs)
    original_graph = copy.deepcopy(module.graph)  # Inductor rewrites the graph in place
    try:
        with use_cpp_toolchain():
            return inner_compile(module, *args, **kwargs)
    except KernelUnavailableError as error:
        error.warn()
        return make_boxed_func(fx.GraphModule(module, original_graph))
