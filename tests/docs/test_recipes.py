"""Applies the recipes in docs/extending.md to a copy of the source, and runs them."""

import shutil
import sys

from tests.docs.pages import RECIPES, get_code_blocks, run_process
from tests.helpers import ROOT

PREAMBLE = """
from qfx_cli.parser import parse_arguments
parse_arguments(["check", "--format", "pow4"])
"""
CHECK = """
expected = x @ model.weight.dequantize().T
assert (model(x) - expected).norm() < 0.02 * expected.norm()
print(model.weight.format)
"""


def apply_diff(diff, root):
    header, *lines = diff.splitlines(keepends=True)
    file = root / header.removeprefix("--- ").strip()
    old, new = ("".join(line[1:] for line in lines if line[0] != mark) for mark in "+-")
    text = file.read_text(encoding="utf-8") if file.exists() else ""
    assert text.count(old) == 1, f"{file.name} no longer has {old}"
    file.write_text(text.replace(old, new), encoding="utf-8")


def test_format_and_rule_recipes(tmp_path):
    for package in ("qfx", "qfx_cli"):
        shutil.copytree(ROOT / package, tmp_path / package)
    for diff in get_code_blocks(RECIPES, "diff"):
        apply_diff(diff, tmp_path)
    script = PREAMBLE + "".join(block + CHECK for block in get_code_blocks(RECIPES, "python"))
    assert run_process(sys.executable, "-c", script, path=tmp_path, cwd=tmp_path).split() == ["pow4", "int8"]
