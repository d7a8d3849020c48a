"""What all ops share: registration, the compiler's state and argument checks."""

import contextlib
import contextvars
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch

from ..errors import QfxError
from ..kernels import PackedWeightSpec
from ..torch_compat.call_stack import get_calling_modules
from ..torch_compat.subclass import is_exporting, is_inductor_imported

type Tensors = Sequence[torch.Tensor]

UNNAMED_WEIGHT = "a quantized weight"

# Under any other compiler, the ops stay opaque and call the eager kernels.
is_compiling_with_qfx = contextvars.ContextVar("is_compiling_with_qfx", default=False)
# Called before AOTInductor lowers a linear. `import qfx` adds one that imports the lowerings, and with them Inductor.
aot_inductor_hooks: list[Callable[[], object]] = []

_library = torch.library.Library("qfx", "DEF")


def define_op(schema: str, implementation: Callable | None, fake: Callable | None, tags: Any = ()) -> Any:
    """Defines a `qfx::` op for every device, and returns its default overload."""
    name = _library.define(schema, tags=tags)
    if implementation:
        _library.impl(name, implementation, "CompositeExplicitAutograd")
    if fake:
        torch.library.register_fake(f"qfx::{name}", fake, lib=_library)
    return getattr(torch.ops.qfx, name).default


@contextlib.contextmanager
def defer_matmuls_to_pass() -> Iterator[None]:
    """Makes a traced weight dequantize before each op, so that the FX passes choose what to fuse."""
    token = is_compiling_with_qfx.set(True)
    try:
        yield
    finally:
        is_compiling_with_qfx.reset(token)


def run_aot_inductor_hooks() -> None:
    """Called by fake implementations, the only qfx code that runs when AOTInductor compiles a loaded program."""
    if is_exporting() and is_inductor_imported():
        for hook in aot_inductor_hooks:
            hook()


def check_input(label: str, x: torch.Tensor, codes: torch.Tensor, packed_spec: PackedWeightSpec) -> None:
    """Raises unless a kernel can multiply `x` by the weight."""
    if x.ndim == 0 or x.shape[-1] != packed_spec.spec.column_count:
        column_count = packed_spec.spec.column_count
        raise QfxError(f"{label} takes inputs of width {column_count}, but got one of shape {tuple(x.shape)}")
    if x.device != codes.device or not codes.numel():
        check_loaded(label, codes)
        raise QfxError(f"{label} is on {codes.device}, but its input is on {x.device}")


def check_loaded(label: str, codes: torch.Tensor) -> None:
    """Raises if the weight has no values, on the meta device or after `to_empty`."""
    if not codes.is_meta and codes.numel():
        return
    # The label of a separately quantized layer lacks the layer's path in the model.
    parameters = (entry for module in get_calling_modules() for entry in module.named_parameters())
    label = next((name for name, weight in parameters if getattr(weight, "codes", None) is codes), label)
    if codes.is_meta:
        raise QfxError(f"{label} is empty, on the meta device; load it with assign=True, or after to_empty")
    raise QfxError(f"{label} is empty: nothing has been loaded into it since to_empty")
