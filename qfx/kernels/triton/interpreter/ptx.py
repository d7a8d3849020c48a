"""Emulates the kernels' inline PTX on arrays of 32-bit words, as NVIDIA's PTX manual defines each instruction.

Element `i` of a vector is thread `i`. The warps of a block run in lockstep, and blocks run one after another.
"""

import functools
import re
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from triton._C.libtriton import interpreter

_PAIR_DTYPES = {"f16x2": torch.float16, "bf16x2": torch.bfloat16}
_NO_OPS = ("griddepcontrol", "bar", "cp")
_NAN_WORD = 0x7FFF7FFF  # NaN as float32 and as either pair type, to expose reads of uninitialized memory

_shared_words = np.zeros(0, np.uint32)


class _Instruction(NamedTuple):
    name: str
    modifiers: list[str]
    fields: list[str]  # registers and numbers, in order; an address is its register and its offset
    predicate_index: int | None


def execute_instruction(text: str, constraints: str, operands: Sequence[np.ndarray]) -> list[np.ndarray]:
    """Returns the outputs of `text`, which is one instruction, optionally predicated or after an allocation."""
    global _shared_words
    name, modifiers, fields, predicate_index = _parse_instruction(text)
    output_count = constraints.count("=")
    arrays = np.broadcast_arrays(*(array if array.itemsize == 8 else array.view(np.uint32) for array in operands))
    registers = [np.zeros(arrays[0].shape if arrays else 1, np.uint32)] * output_count + list(arrays)
    if allocation := re.search(r"\.shared .*\[(\d+)\]", text):
        _shared_words = np.full(int(allocation[1]) // 4, _NAN_WORD, np.uint32)
    if allocation or name in _NO_OPS:
        return registers[:1]
    if name == "mov" and fields[1] == "%tid.x":
        return [np.arange(registers[0].size, dtype=np.uint32)]
    sources = [
        registers[int(field[1:])] if field[0] == "$" else np.array([int(field, 0)], np.uint32)
        for field in fields[0 if name == "st" else output_count :]
    ]
    if name in _ARITHMETIC:
        return [_ARITHMETIC[name](modifiers, *np.broadcast_arrays(*sources))]
    if name == "mma":
        return _run_mma(_PAIR_DTYPES[f"{modifiers[-2]}x2"], sources)
    is_active = np.full(registers[0].shape, True) if predicate_index is None else registers[predicate_index] != 0
    address, values = sources[0].astype(np.int64) + sources[1], sources[2:]
    item_bytes = 2 if modifiers[-1] == "u16" else 4
    if (address[is_active] % (item_bytes * (len(values) or output_count))).any():
        raise ValueError(f"misaligned address in {text!r}")
    if name == "st":
        for index, words in enumerate(values):
            _shared_words[address[is_active] // 4 + index] = words[is_active]
        return registers[:1]
    if name == "ldmatrix":
        rows = (address // 4).reshape(-1, 4, 8, 1) + np.arange(4)
        return [_shared_words[rows[:, index]].flatten() for index in range(4)]
    if "shared" in modifiers:
        return [_shared_words[address // 4 + index] for index in range(output_count)]
    dtype = np.dtype(f"uint{8 * item_bytes}")
    loaded = (
        interpreter.load((address + 4 * index).astype(np.uint64), is_active, np.zeros(address.shape, dtype), dtype)
        for index in range(output_count)
    )
    # The first operands are tied to the outputs.
    return [np.where(is_active, words, default) for words, default in zip(loaded, arrays, strict=False)]


@functools.cache
def _parse_instruction(text: str) -> _Instruction:
    predicate = re.search(r"setp\.ne\.b32 p, \$(\d+), 0; @p ", text)
    opcode, _, fields = text.split(";")[-2].strip().removeprefix("@p ").partition(" ")
    name, *modifiers = opcode.split(".")
    return _Instruction(name, modifiers, re.findall(r"[$%\w.]+", fields), int(predicate[1]) if predicate else None)


def _run_mma(dtype: torch.dtype, sources: list[np.ndarray]) -> list[np.ndarray]:
    """Runs `mma.m16n8k16`. Of an 8 x 8 matrix, lane `4 * g + t` holds columns `2 * t` and `2 * t + 1` of row `g`."""
    a0, a1, a2, a3, b0, b1 = _to_tensor(np.stack(sources[:6])).view(dtype).float().view(6, -1, 8, 8).numpy()
    upper, lower = a0 @ b0.mT + a2 @ b1.mT, a1 @ b0.mT + a3 @ b1.mT
    results = (half[..., column::2].flatten() for half in (upper, lower) for column in range(2))
    return [new + old.view(np.float32) for new, old in zip(results, sources[6:], strict=True)]


def _run_lop3(modifiers: list[str], a: np.ndarray, b: np.ndarray, c: np.ndarray, truth_table: np.ndarray) -> np.ndarray:
    result = np.zeros(a.shape, np.uint32)
    for row in range(8):
        if truth_table.flat[0] >> row & 1:
            result |= (a if row & 4 else ~a) & (b if row & 2 else ~b) & (c if row & 1 else ~c)
    return result


def _run_prmt(modifiers: list[str], a: np.ndarray, b: np.ndarray, selectors: np.ndarray) -> np.ndarray:
    result = np.zeros(a.shape, np.uint32)
    for index in range(4):
        selector = selectors >> 4 * index
        byte = np.where(selector & 4, b, a) >> 8 * (selector & 3) & 255
        result |= np.where(selector & 8, (byte >> 7) * 255, byte) << 8 * index
    return result


def _run_fma(modifiers: list[str], *pairs: np.ndarray) -> np.ndarray:
    dtype = _PAIR_DTYPES[modifiers[1]]
    a, b, c = (_to_tensor(pair).view(dtype).double() for pair in pairs)
    return (a * b + c).to(dtype).view(torch.int32).numpy()


def _run_cvt(modifiers: list[str], high: np.ndarray, low: np.ndarray) -> np.ndarray:
    pairs = torch.stack([_to_tensor(low), _to_tensor(high)], -1).view(torch.float32)
    return pairs.to(_PAIR_DTYPES[modifiers[1]]).view(torch.int32).squeeze(-1).numpy()


def _to_tensor(words: np.ndarray) -> torch.Tensor:
    return torch.from_numpy(words.view(np.int32).copy(order="C"))


_ARITHMETIC: dict[str, Any] = {"lop3": _run_lop3, "prmt": _run_prmt, "fma": _run_fma, "cvt": _run_cvt}
