"""Patches Triton's interpreter so that it runs qfx's and Inductor's kernels, with correct bfloat16 and float8.

The patches apply to the whole process, so they are installed only if the user set `TRITON_INTERPRET=1`.
"""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
import triton
import triton.language as tl
from triton.backends.compiler import GPUTarget
from triton.language.extra import libdevice
from triton.runtime import interpreter
from triton.runtime.interpreter import InterpretedFunction, InterpreterBuilder, ReduceOps, TensorHandle

from ....errors import QfxError
from ....torch_compat.triton import get_inductor_maximum, patch_interpreter_block_sizes
from .ptx import execute_instruction

# libdevice has only declarations, which return None in the interpreter.
_LIBDEVICE = {
    name: getattr(torch, name)
    for name in (
        "ceil", "cos", "erf", "exp", "exp2", "expm1", "floor", "isinf", "isnan",
        "log", "log1p", "log2", "pow", "rsqrt", "sin", "sqrt", "tanh", "trunc",
    )
} | {"nearbyint": torch.round}  # fmt: skip
# XBLOCK for pointwise and reduction kernels. Inductor's first config has small blocks, and interpreting each is slow.
_BLOCK_SIZES = {("x",): 4096, ("x", "r0_"): 128}


class H100Driver:
    """A stub driver: Inductor queries the target even when it launches nothing."""

    def get_current_target(self) -> GPUTarget:
        return GPUTarget("cuda", 90, 32)


@functools.cache
def install_shims() -> None:
    if not isinstance(tl.zeros, InterpretedFunction):
        raise QfxError("TRITON_INTERPRET=1 must be set before Triton is imported")
    if not torch.cuda.is_available():
        triton.runtime.driver.set_active(H100Driver())
    for name, function in _LIBDEVICE.items():
        setattr(libdevice, name, functools.partial(_call_torch_function, function))
    tl.inline_asm_elementwise = _run_inline_assembly
    _compute_bfloat16_in_float32()
    _round_float8_to_nearest_even()
    _allow_tensors_as_loop_bounds()
    _vectorize_max_reductions()
    patch_interpreter_block_sizes(_BLOCK_SIZES)


def _call_torch_function(function: Callable[..., torch.Tensor], *arguments: Any) -> Any:
    operands = [tl.core.to_tensor(argument) for argument in arguments]
    result = function(*(torch.tensor(operand.handle.data) for operand in operands))
    shape = max((operand.shape for operand in operands), key=len)
    dtype = tl.int1 if result.dtype == torch.bool else operands[0].dtype
    return tl.tensor(TensorHandle(result.numpy(), dtype), tl.block_type(dtype, shape) if shape else dtype)


def _run_inline_assembly(text: str, constraints: str, operands: list[Any], dtype: Any, is_pure: bool, pack: int) -> Any:
    outputs = execute_instruction(text, constraints, [operand.handle.data for operand in operands])
    is_scalar = not any(operand.shape for operand in operands)
    tensors = tuple(
        tl.tensor(
            TensorHandle(words.view(np.float32 if output_dtype == tl.float32 else np.int32), output_dtype),
            output_dtype if is_scalar else tl.block_type(output_dtype, list(words.shape)),
        )
        for words, output_dtype in zip(outputs, dtype if len(outputs) > 1 else [dtype], strict=True)
    )
    return tensors if len(tensors) > 1 else tensors[0]


def _is_bfloat16(handle: Any) -> bool:
    return isinstance(handle, TensorHandle) and handle.dtype.scalar == tl.bfloat16


def _widen_bfloat16(handle: Any) -> Any:
    if not _is_bfloat16(handle):
        return handle
    return TensorHandle(torch.tensor(handle.data).view(torch.bfloat16).float().numpy(), tl.float32)


def _round_to_bfloat16(values: Any) -> TensorHandle:
    return TensorHandle(torch.tensor(values).bfloat16().view(torch.uint16).numpy(), tl.bfloat16)


def _compute_bfloat16_in_float32() -> None:
    # The interpreter holds bfloat16 as uint16, and would add and multiply the bit patterns.

    def wrap_operation(operation: Callable[..., Any], keeps_dtype: bool) -> Callable[..., Any]:
        def run_in_float32(builder: Any, *operands: Any) -> Any:
            result = operation(builder, *map(_widen_bfloat16, operands))
            needs_rounding = keeps_dtype and _is_bfloat16(operands[0]) and result.data.dtype != bool
            return _round_to_bfloat16(result.data) if needs_rounding else result

        return run_in_float32

    def cast_through_float32(builder: Any, source: Any, target: Any) -> Any:
        source = _widen_bfloat16(source)
        return _round_to_bfloat16(source.data) if target.scalar == tl.bfloat16 else cast(builder, source, target)

    cast, InterpreterBuilder.cast_impl = InterpreterBuilder.cast_impl, cast_through_float32
    InterpreterBuilder.binary_op = wrap_operation(InterpreterBuilder.binary_op, keeps_dtype=True)
    InterpreterBuilder.create_fma = wrap_operation(InterpreterBuilder.create_fma, keeps_dtype=True)
    InterpreterBuilder.create_dot = wrap_operation(InterpreterBuilder.create_dot, keeps_dtype=False)
    InterpreterBuilder.get_bf16 = lambda _, value: _round_to_bfloat16([value])


def _round_float8_to_nearest_even() -> None:
    # The interpreter rounds ties up, truncates subnormals and drops the carry into an odd exponent.
    convert = InterpreterBuilder.create_fp_to_fp

    def create_fp_to_fp(builder: Any, source: Any, target: Any, rounding_mode: Any) -> Any:
        if (source.dtype.scalar, target.scalar) != (tl.float32, tl.float8e4nv):
            return convert(builder, source, target, rounding_mode)
        limit = torch.finfo(torch.float8_e4m3fn).max
        codes = torch.tensor(source.data).clamp(-limit, limit).to(torch.float8_e4m3fn)
        return TensorHandle(codes.view(torch.uint8).numpy(), target.scalar)

    InterpreterBuilder.create_fp_to_fp = create_fp_to_fp


def _allow_tensors_as_loop_bounds() -> None:
    # Triton 3.6 calls int() on a one-element array, which is an error from NumPy 2.4.
    patch_tensor = interpreter._patch_lang_tensor

    def patch_tensor_and_index(tensor: Any, scope: Any) -> None:
        patch_tensor(tensor, scope)
        scope.set_attr(tensor, "__index__", lambda self: int(np.asarray(self.handle.data).item()))

    interpreter._patch_lang_tensor = patch_tensor_and_index


def _vectorize_max_reductions() -> None:
    # The interpreter would call Inductor's `maximum` once for each element.
    reduce, maximum = ReduceOps.apply_impl, get_inductor_maximum()

    def apply_impl(reduction: Any, inputs: Any) -> Any:
        if reduction.combine_fn is maximum:
            return reduction.min_max(inputs[0], val_reduce_op=np.max)
        return reduce(reduction, inputs)

    ReduceOps.apply_impl = apply_impl
