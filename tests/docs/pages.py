"""The documentation's pages and their code blocks."""

import os
import re
import subprocess

from tests.helpers import ROOT

CHAT_MODEL, ENCODER = "HuggingFaceTB/SmolLM2-135M-Instruct", "sentence-transformers/all-MiniLM-L6-v2"
README, RECIPES = ROOT / "README.md", ROOT / "docs" / "extending.md"
PAGES = [README, *sorted((ROOT / "docs").glob("*.md"))]


def get_code_blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(encoding="utf-8"), re.DOTALL | re.MULTILINE)


def run_process(*command, path=None, cwd=None, stderr=subprocess.PIPE):
    """Runs `command` with `path` as PYTHONPATH, asserts that it succeeds, and returns its standard output."""
    environment = {name: text for name, text in os.environ.items() if name != "TRITON_INTERPRET"}
    environment |= {"PYTHONPATH": str(path)} if path else {}
    process = subprocess.run(
        list(map(str, command)), env=environment, cwd=cwd, stdout=subprocess.PIPE, stderr=stderr, text=True
    )
    assert process.returncode == 0, process.stdout + (process.stderr or "")
    return process.stdout
