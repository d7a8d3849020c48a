"""The CPUs that the C++ kernels target, and the command line that Inductor uses on each, on any host."""

import os
import platform
import shlex
import shutil
import subprocess
from dataclasses import dataclass
from unittest import mock

import pytest
from torch._inductor import config, cpp_builder, cpu_vec_isa

from qfx.kernels.cpp import instruction_sets
from tests.helpers import ROOT

TOOLS_DIRECTORY = ROOT / ".venv-cross" / "bin"  # created by `make test`


def find_tool(*names):
    """Returns the path of the first of `names` that is on PATH or in `TOOLS_DIRECTORY`, or None."""
    paths = (shutil.which(name, path=directory) for directory in (None, TOOLS_DIRECTORY) for name in names)
    return next(filter(None, paths), None)


def find_cross_compiler(machine):
    return find_tool(f"{machine}-linux-gnu-g++", f"{machine}-conda-linux-gnu-g++")


@dataclass(frozen=True)
class Target:
    name: str
    machine: str
    instruction_set: instruction_sets.InstructionSet
    march: str  # replaces Inductor's `-march=native`
    vec_isa: cpu_vec_isa.VecISA  # the result of Inductor's `pick_vec_isa` on that CPU

    def get_compiler(self):
        """Returns the compiler for `machine`, or else skips the test, which in CI is a failure."""
        if platform.machine().replace("arm64", "aarch64") == self.machine:
            return cpp_builder.get_cpp_compiler()
        if compiler := find_cross_compiler(self.machine):
            return compiler
        report = pytest.fail if os.environ.get("CI") else pytest.skip
        report(f"needs {self.machine}-linux-gnu-g++; `make test` installs one for aarch64 if micromamba is on PATH")

    def compile_object(self, source, directory, extra_flags=()):
        """Compiles and assembles `source` with Inductor's flags, and returns the object file's path."""
        source_path = directory / "source.cpp"
        source_path.write_text(source)
        compiler = self.get_compiler()
        with (
            config.patch({"cpp.cxx": (compiler,)}),
            mock.patch.object(cpp_builder, "_get_cpu_arch_cflags", lambda compiler: [f"march={self.march}"]),
        ):
            options = cpp_builder.CppTorchDeviceOptions(vec_isa=self.vec_isa, device_type="cpu", compile_only=True)
            builder = cpp_builder.CppBuilder("source", str(source_path), options, str(directory))
        run_compiler(*shlex.split(builder.get_command_line()), *extra_flags)
        return builder.get_target_file_path()


def run_compiler(*command):
    process = subprocess.run(command, capture_output=True, text=True)
    assert process.returncode == 0, f"{shlex.join(map(str, command))}\n{process.stderr[:2000]}"


def _create_sve_isa(bit_width, has_sve2):
    vec_isa = cpu_vec_isa.VecSVE(bit_width)
    vec_isa._armv9a_supported = has_sve2  # otherwise read from the host
    return vec_isa


_AVX512, _NEON = cpu_vec_isa.VecAVX512VNNI(), cpu_vec_isa.VecNEON()
TARGETS = {
    target.name: target
    for target in (
        Target("x86_64", "x86_64", instruction_sets.PORTABLE, "x86-64", cpu_vec_isa.invalid_vec_isa),
        Target("haswell", "x86_64", instruction_sets.AVX2, "haswell", cpu_vec_isa.VecAVX2()),
        Target("cascade_lake", "x86_64", instruction_sets.AVX512_VNNI, "cascadelake", _AVX512),
        Target("sapphire_rapids", "x86_64", instruction_sets.AVX512_VNNI, "sapphirerapids", cpu_vec_isa.VecAMX()),
        Target("zen4", "x86_64", instruction_sets.AVX512_VNNI_ZEN, "znver3", _AVX512),  # GCC 12 has no znver4
        Target("graviton1", "aarch64", instruction_sets.PORTABLE, "armv8-a", _NEON),
        Target("graviton2", "aarch64", instruction_sets.NEON_DOT, "armv8.2-a+dotprod", _NEON),
        Target("graviton3", "aarch64", instruction_sets.NEON_DOT, "armv8.6-a+sve+bf16", _create_sve_isa(256, False)),
        Target("graviton4", "aarch64", instruction_sets.NEON_DOT, "armv8.6-a+sve2+bf16", _create_sve_isa(128, True)),
    )
}
