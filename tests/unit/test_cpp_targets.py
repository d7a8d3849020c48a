"""Builds the GEMM libraries for every instruction set, with Inductor's flags for each CPU, on any host.

Each test compiles and assembles one translation unit: `-fsyntax-only` would miss inlining, target and operand errors.
"""

import itertools
import platform

import pytest
import torch

from qfx.formats import WeightSpec
from qfx.formats.description import ALL_FORMATS
from qfx.kernels import PackedWeightSpec
from qfx.kernels.backends import KERNEL_DTYPES
from qfx.kernels.cpp import instruction_sets
from qfx.kernels.cpp.attention import generate_attention_source
from qfx.kernels.cpp.gemm import generate_gemm_library
from tests.cpp_targets import TARGETS

SHAPE = 16, 256
# One CPU for each instruction set.
MAIN_TARGETS = ["x86_64", "haswell", "cascade_lake", "zen4", "graviton3"]


def generate_source(target, specs, activation_options):
    """Returns the libraries' sources. Their include guards remove duplicates."""
    packed_specs = (PackedWeightSpec(spec, "cpp", "auto", option) for spec in specs for option in activation_options)
    return "".join(generate_gemm_library(packed_spec, target.instruction_set).source for packed_spec in packed_specs)


def create_specs():
    """Returns a spec for each format. Together they have every scale type, and per-row scales."""
    scale_types = itertools.cycle(["int8", "float16", "float32", "bfloat16"])
    for format in ALL_FORMATS.values():
        if format.group_sizes[0] is None:
            yield WeightSpec.create(format.name, SHAPE, None)
        else:
            yield WeightSpec(
                format.name, SHAPE, (1, 32), next(scale_types) if format.can_double_quant else format.scale_type
            )


def test_every_instruction_set_has_a_main_target():
    expected = {value for value in vars(instruction_sets).values() if type(value) is instruction_sets.InstructionSet}
    assert {TARGETS[name].instruction_set for name in MAIN_TARGETS} == expected


@pytest.mark.parametrize("name", MAIN_TARGETS)
def test_every_format_and_activation_mode_builds(name, tmp_path):
    # Optimizing would take minutes. `always_inline` functions are still inlined, and their targets checked.
    source = generate_source(TARGETS[name], create_specs(), ["auto", "exact"])
    TARGETS[name].compile_object(source, tmp_path, ["-O0"])


@pytest.mark.parametrize("name", TARGETS)
def test_an_optimized_library_builds(name, tmp_path):
    spec = WeightSpec.create("int8" if name in ("zen4", "sapphire_rapids", "graviton4") else "int4", SHAPE, 32)
    TARGETS[name].compile_object(generate_source(TARGETS[name], [spec], ["auto"]), tmp_path)


@pytest.mark.skipif(platform.machine() != "x86_64", reason="torch's sleef.h is specific to the host's architecture")
def test_attention_builds_for_avx512(tmp_path):
    variants = [(dtype, "decode") for dtype in KERNEL_DTYPES] + [(torch.float32, "prefill"), (torch.float32, "causal")]
    source = ""
    for index, (dtype, kind) in enumerate(variants):
        header, function_name = generate_attention_source(dtype, dtype, (4, 2, 40, 24), kind)
        source += f"{header}auto* kernel{index} = &{function_name};\n"
    TARGETS["cascade_lake"].compile_object(source, tmp_path, ["-O0"])
