"""Compiles the Triton linear for nine GPUs, in every format, dtype and regime, and checks the machine code.

It needs no GPU, and exits non-zero if a kernel violates a limit.
"""

import argparse
import itertools
import re
import sys
from typing import NamedTuple

import torch
from torch import nn

import qfx
from qfx.check import VARIANTS
from qfx.kernels.triton.config import REGIME_ROW_COUNTS
from qfx.kernels.triton.runtime import GPUS
from tools.gpu_emulation.machine_code import compile_sources
from tools.gpu_emulation.program import emit_model_source

FEATURE_COUNT = 4096  # both N and K
MAX_SMALL_M = 16
# Limits on main loop instructions per weight, on sm_90 with a 16-bit dtype and M <= MAX_SMALL_M.
MAX_INSTRUCTIONS = {"int4 g128": 3.2, "int4": 4.0, "int4 double": 4.0, "int8": 5, "int8 g32": 5, "fp8": 5}
MAX_CODEBOOK_INSTRUCTIONS = 8

_INSTRUCTION_PATTERN = re.compile(r"/\*([0-9a-f]{4,})\*/\s+(?:@\S+\s+)?([A-Z][\w.]*)([^;]*);")


class Instruction(NamedTuple):
    address: int
    opcode: str
    operands: str


def find_main_loop(sass):
    """Returns the instructions of the longest loop, from a backward branch's target to that branch."""
    instructions = [Instruction(int(address, 16), *fields) for address, *fields in _INSTRUCTION_PATTERN.findall(sass)]
    loops = []
    for branch in instructions:
        if branch.opcode.startswith("BRA") and (targets := re.findall(r"0x\w+", branch.operands)):
            start, end = int(targets[-1], 16), branch.address
            loops.append([instruction for instruction in instructions if start <= instruction.address <= end])
    return max(loops, key=len, default=[])


def count_instructions_per_weight(binary, m):
    """Returns the main loop's instruction count, divided by the weights that one thread decodes in it.

    A warp's share of a `wgmma`, like an `mma`, is 16 x 16 weights, or 8 per thread. The GEMV kernel repeats each
    `mma` for every 8 rows of x.
    """
    loop, repeat_count = find_main_loop(binary.assembly), 2 if is_gemv(binary) and m > 1 else 1
    mma_count = sum(instruction.opcode.startswith(("HGMMA", "HMMA")) for instruction in loop)
    return repeat_count * len(loop) / (8 * mma_count)


def is_gemv(binary):
    return "mma.sync" in binary.gpu_ir


def has_vectorized_loads(binary, target):
    """Returns whether each thread loads 128 bits of codes at a time. The codes are the only 2-D int32 load."""
    if is_gemv(binary):
        return bool(re.search(r"LDG\.E\.NA\.128", binary.assembly))
    load_pattern = r"(?:tt\.load|buffer_load|global_to_local).*tensor<\d+x\d+x(?:!tt\.ptr<i32>|i32), (#\w+)>"
    layout_names = re.findall(load_pattern, binary.gpu_ir)
    layouts = [re.findall(rf"^{name} = .*", binary.gpu_ir, re.M)[0] for name in layout_names]
    has_vector_layouts = bool(layouts) and all("sizePerThread = [1, 4]" in layout for layout in layouts)
    opcode_pattern = r"LDG(STS)?\.E[\w.]*\.128" if GPUS[target].capability else "load_(dwordx4|b128)"
    return has_vector_layouts and bool(re.search(opcode_pattern, binary.assembly))


def has_weights_in_registers(binary):
    """Returns whether every `wgmma` reads its left operand from registers, with no store to shared memory."""
    loop = find_main_loop(binary.assembly)
    left_operands = [operands.split(",")[1].strip() for _, opcode, operands in loop if opcode.startswith("HGMMA")]
    has_shared_store = any(instruction.opcode.startswith("STS") for instruction in loop)
    return bool(left_operands) and all(operand.startswith("R") for operand in left_operands) and not has_shared_store


def get_gemv_loop_ir(binary):
    """Returns the GEMV kernel's IR from its first `ldmatrix` to its last `mma.sync`."""
    return binary.gpu_ir[binary.gpu_ir.index("ldmatrix") : binary.gpu_ir.rindex("mma.sync")]


def check_limits(binary, target, variant, dtype, m):
    """Returns the instructions per weight, or None where they have no limit, and the list of violations."""
    has_passed = {
        "register spills": binary.spilled_bytes == 0,
        "loads under 128 bits": has_vectorized_loads(binary, target),
        "too much shared memory": binary.shared_bytes <= GPUS[target].shared_bytes,
    }
    instruction_count, has_matmul = None, "dot" in binary.gpu_ir or is_gemv(binary)
    if is_gemv(binary):  # the inline PTX assumes a fixed layout, and a conversion would move values between threads
        has_passed["a layout conversion in the loop"] = "convert_layout" not in get_gemv_loop_ir(binary)
    if target == "sm_90" and dtype != torch.float32 and has_matmul:
        has_passed["weights pass through shared memory"] = is_gemv(binary) or has_weights_in_registers(binary)
        if m <= MAX_SMALL_M:
            instruction_count = count_instructions_per_weight(binary, m)
            limit = MAX_INSTRUCTIONS.get(variant, MAX_CODEBOOK_INSTRUCTIONS)
            has_passed["too many instructions"] = instruction_count <= limit
    return instruction_count, [violation for violation in has_passed if not has_passed[violation]]


def compile_variants(target, variants, dtype, m, candidate_index=0):
    """Returns one binary per variant. The weights are on the meta device, so quantizing them computes nothing."""
    linears = [
        qfx.quantize(nn.Linear(FEATURE_COUNT, FEATURE_COUNT, dtype=dtype, device="meta"), **VARIANTS[variant])
        for variant in variants
    ]
    x = torch.empty(m, FEATURE_COUNT, dtype=dtype, device="meta")
    sources = [emit_model_source(target, linear, x, candidate_index=candidate_index) for linear in linears]
    return [binary for (binary,) in compile_sources(sources, target)]


def main():
    dtype_names = ["float16", "bfloat16", "float32"]
    parser = argparse.ArgumentParser(prog="python -m bench.machine_code", description=__doc__)
    parser.add_argument("--targets", nargs="+", choices=GPUS, default=list(GPUS))
    parser.add_argument("--formats", nargs="+", choices=VARIANTS, default=list(VARIANTS))
    parser.add_argument("--dtypes", nargs="+", choices=dtype_names, default=dtype_names)
    parser.add_argument("--rows", nargs="+", type=int, default=REGIME_ROW_COUNTS, metavar="M")
    options, failure_count = parser.parse_args(), 0
    columns = f"{'M':>5}{'kernel':>8}{'registers':>11}{'shared KB':>11}{'per weight':>12}"
    print(f"{'target':<8}{'format':<13}{'dtype':<10}{columns}")
    for target, dtype_name, m in itertools.product(options.targets, options.dtypes, options.rows):
        dtype = getattr(torch, dtype_name)
        binaries = compile_variants(target, options.formats, dtype, m)
        if m <= MAX_SMALL_M and GPUS[target].capability and dtype != torch.float32:  # there are two candidate kernels
            binaries += compile_variants(target, options.formats, dtype, m, candidate_index=-1)
        for variant, binary in zip(itertools.cycle(options.formats), binaries):
            instruction_count, violations = check_limits(binary, target, variant, dtype, m)
            failure_count += bool(violations)
            label = f"{target:<8}{variant:<13}{dtype_name:<10}{m:5}{'gemv' if is_gemv(binary) else 'dot':>8}"
            count_cell = f"{instruction_count:.2f}" if instruction_count else ""
            cells = f"{binary.register_count:11}{binary.shared_bytes >> 10:11}{count_cell:>12}"
            print(f"{label}{cells}  {', '.join(violations)}", flush=True)
    sys.exit(f"{failure_count} kernels violate a limit" if failure_count else None)


if __name__ == "__main__":
    main()
