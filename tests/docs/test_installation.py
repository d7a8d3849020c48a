"""Builds, installs and runs qfx outside the checkout, with this environment's dependencies."""

import os
import pathlib
import shutil
import subprocess
import sys
import sysconfig

import pytest

from tests.docs.pages import CHAT_MODEL, README, get_code_blocks, run_process
from tests.helpers import ROOT

WITHOUT_EXTRAS = """
import sys
sys.modules["transformers"] = sys.modules["triton"] = None  # importing them now fails
import runpy, torch
assert "qfx" not in sys.modules
for example in sys.argv[1:]:
    runpy.run_path(example)
import qfx
from qfx_cli.main import main
print(qfx.__file__)
sys.stderr = sys.stdout
assert main(["explain", "any/model"]) == 1
"""


def run_uv(*arguments):
    directories = [
        sysconfig.get_path("scripts"),
        pathlib.Path(sys.prefix).parent / ".venv-uv" / "bin",
        os.environ["PATH"],
    ]
    program = shutil.which("uv", path=os.pathsep.join(map(str, directories)))
    assert program, "install qfx's test extra, which has uv"
    return run_process(program, *arguments, "--python", sys.executable)


def install_package(requirement, target):
    run_uv("pip", "install", "--no-deps", "--link-mode=copy", "--target", target, requirement)
    return target


@pytest.fixture(scope="module")
def wheel_installation(tmp_path_factory):
    directory = tmp_path_factory.mktemp("wheel")
    run_uv("build", ROOT, "--out-dir", directory / "dist")  # builds the wheel from the sdist
    return install_package(next(directory.glob("dist/*.whl")), directory / "site")


@pytest.fixture(scope="module")
def git_installation(tmp_path_factory):
    """Installs from a new repository of the working tree, so that uncommitted changes are included."""
    directory = tmp_path_factory.mktemp("git")
    run_process("git", "init", "--bare", directory / "qfx.git")
    git = ["git", f"--git-dir={directory / 'qfx.git'}", f"--work-tree={ROOT}", "-c", "commit.gpgsign=false"]
    run_process(*git, "add", "--all", cwd=ROOT)
    run_process(*git, "-c", "user.name=test", "-c", "user.email=test@example.invalid", "commit", "-m", "Test", cwd=ROOT)
    return install_package(f"qfx @ git+{(directory / 'qfx.git').as_uri()}", directory / "site")


def read_files(package):
    files = (path for path in package.rglob("*") if path.is_file() and "__pycache__" not in path.parts)
    return {path.relative_to(package): path.read_bytes() for path in files}


@pytest.mark.parametrize("installation", ["wheel_installation", "git_installation"])
def test_installation_has_all_files_and_entry_points(installation, request, tmp_path):
    """Both installations have the same files, so the other tests need only one of them."""
    site = request.getfixturevalue(installation)
    for package in ("qfx", "qfx_cli"):
        assert read_files(site / package) == read_files(ROOT / package)
    assert {path.name.partition("-")[0] for path in site.iterdir()} - {".lock"} == {"bin", "qfx", "qfx_cli"}
    assert "[torch_dynamo_backends]\nqfx = qfx.backend:backend" in next(site.glob("*/entry_points.txt")).read_text()
    assert "generate" in run_process(site / "bin" / "qfx", "--help", path=site, cwd=tmp_path)


def test_readme_example_runs(wheel_installation, workspace):
    script = get_code_blocks(README, "python")[0] + "import qfx; print(qfx.__file__, chat.model.lm_head.weight.format)"
    assert run_process(sys.executable, "-c", script, path=wheel_installation).endswith(
        f"{wheel_installation}/qfx/__init__.py int8\n"
    )


def test_command_prints_only_its_own_output(git_installation, workspace):
    command = [git_installation / "bin" / "qfx", "quantize", CHAT_MODEL, "-o", "out"]
    lines = run_process(*command, path=git_installation, stderr=subprocess.STDOUT).splitlines()
    assert [line.split()[0] for line in lines] == ["Loading", "Writing", "Wrote"], lines
    assert (workspace / "out" / "model.safetensors").exists()


def test_backend_and_api_run_without_transformers_or_triton(git_installation, tmp_path):
    examples = [ROOT / "examples" / name for name in ("backend.py", "own_model.py")]
    output = run_process(sys.executable, "-c", WITHOUT_EXTRAS, *examples, path=git_installation, cwd=tmp_path)
    assert output.count("Error against float: 0.") == 2 and "float: 0.00%" not in output
    assert "fused" in output and str(git_installation) in output
    assert "qfx: error: qfx explain needs transformers" in output
