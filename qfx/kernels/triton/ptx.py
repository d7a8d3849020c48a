"""Triton statements for the PTX instructions that Triton's language does not expose.

Operands are Triton expressions. Global addresses are int64, and shared-memory addresses int32.
"""

from collections.abc import Sequence

import torch

from .runtime import Gpu

PTX_TYPES = {torch.float16: "f16", torch.bfloat16: "bf16"}


def emit_asm(text: str, outputs: str, operands: Sequence[tuple[str, str]] = (), is_pure: bool = False) -> str:
    """Returns an inline assembly expression.

    Args:
        text: PTX, in which `$0` onwards are the outputs and then the operands.
        outputs: one constraint letter per output: "r" for int32, "f" for float32. Triton requires at least one.
        operands: (constraint, expression) pairs.
        is_pure: whether the compiler may reorder, merge or remove the instruction.
    """
    constraints = ",".join([*(f"={letter}" for letter in outputs), *(constraint for constraint, _ in operands)])
    dtypes = ", ".join("tl.float32" if letter == "f" else "tl.int32" for letter in outputs)
    expressions = ", ".join(expression for _, expression in operands)
    return f'tl.inline_asm_elementwise("{text}", "{constraints}", [{expressions}], ({dtypes}), {is_pure}, 1)'


def emit_dependency_wait(gpu: Gpu) -> list[str]:
    """Lets the next kernel start, then waits for the previous one. No global load or store may precede it."""
    actions = ("launch_dependents", "wait") if gpu.has_dependent_launch else ()
    return [emit_asm(f"griddepcontrol.{action};", "r") for action in actions]


WARP_BARRIER = emit_asm("bar.warp.sync -1;", "r")


def emit_shared_allocation(byte_count: int) -> str:
    """Returns the address of a static shared-memory buffer, which is separate from Triton's own."""
    return emit_asm(f"{{ .shared .align 16 .b8 qfx_shared[{byte_count}]; mov.u32 $0, qfx_shared; }}", "r")


def emit_l2_prefetch(address: str, byte_count: int, predicate: str) -> str:
    """Prefetches into L2, from sm_90. L2 is coherent, so another kernel may still be writing to `address`."""
    text = _add_predicate(f"cp.async.bulk.prefetch.L2.global [$1], {byte_count}", 2)
    return emit_asm(text, "r", [("l", address), ("r", predicate)])


def emit_global_load(
    registers: Sequence[str], opcode: str, address: str, offset: int, predicate: str, defaults: Sequence[str]
) -> str:
    """Loads `registers`. Where the int32 `predicate` is 0, it reads nothing and they get `defaults`."""
    count = len(registers)
    text = _add_predicate(f"{opcode} {_format_vector(0, count)}, [${2 * count}+{offset}]", 2 * count + 1)
    operands = [*((str(index), default) for index, default in enumerate(defaults)), ("l", address), ("r", predicate)]
    return f"{', '.join(registers)} = {emit_asm(text, 'r' * count, operands)}"


def emit_shared_store(registers: Sequence[str], constraint: str, address: str, offset: int, predicate: str) -> str:
    count = len(registers)
    text = _add_predicate(f"st.shared{_get_vector_suffix(count)}.b32 [$1+{offset}], {_format_vector(3, count)}", 2)
    return emit_asm(text, "r", [("r", address), ("r", predicate), *((constraint, name) for name in registers)])


def emit_shared_float_load(registers: Sequence[str], address: str, offset: int) -> str:
    count = len(registers)
    text = f"ld.shared{_get_vector_suffix(count)}.b32 {_format_vector(0, count)}, [${count}+{offset}];"
    return f"{', '.join(registers)} = {emit_asm(text, 'f' * count, [('r', address)])}"


def emit_matrix_load(registers: Sequence[str], address: str, offset: int) -> str:
    """Loads four 8 x 8 matrices of 16-bit values. Lane `i` supplies the address of row `i % 8` of matrix `i // 8`."""
    text = f"ldmatrix.sync.aligned.m8n8.x4.shared.b16 {_format_vector(0, 4)}, [$4+{offset}];"
    return f"{', '.join(registers)} = {emit_asm(text, 'rrrr', [('r', address)])}"


def emit_mma(accumulators: Sequence[str], a: Sequence[str], b: Sequence[str], dtype: torch.dtype) -> str:
    """Adds the matmul of the 16 x 16 fragment `a` and the 16 x 8 fragment `b` to `accumulators`."""
    vectors = ", ".join(_format_vector(*span) for span in ((0, 4), (4, 4), (8, 2), (10, 4)))
    text = f"mma.sync.aligned.m16n8k16.row.col.f32.{PTX_TYPES[dtype]}.{PTX_TYPES[dtype]}.f32 {vectors};"
    operands = [*(("r", name) for name in (*a, *b)), *(("f", name) for name in accumulators)]
    return f"{', '.join(accumulators)} = {emit_asm(text, 'ffff', operands)}"


def _add_predicate(instruction: str, operand_index: int) -> str:
    return f"{{ .reg .pred p; setp.ne.b32 p, ${operand_index}, 0; @p {instruction}; }}"


def _get_vector_suffix(count: int) -> str:
    return f".v{count}" if count > 1 else ""


def _format_vector(first_index: int, count: int) -> str:
    return "{" + ",".join(f"${index}" for index in range(first_index, first_index + count)) + "}"
