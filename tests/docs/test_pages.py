"""Runs the code in the docs, and checks their links and reference tables."""

import argparse
import ast
import inspect
import pathlib
import re
import runpy
import shlex
from unittest import mock

import pytest
import torch
import torch._inductor
import transformers
from torch import nn

import qfx
from qfx.formats import FORMATS
from qfx_cli import parser
from qfx_cli.main import main
from tests.docs.pages import CHAT_MODEL, ENCODER, PAGES, README, RECIPES, get_code_blocks
from tests.helpers import ROOT, TRITON_DEVICE

TEXTS = ["The parcel has not arrived.", "Where is it?"]
# A pattern that each example's output must match.
EXAMPLES = {
    "backend.py": r"Error against float: 0\.\d\d%",
    "chat.py": r"\S",
    "encoder.py": r"embedding: (0\.99|1\.00)",
    "own_model.py": r"(?s)Error against float: 0\.\d\d%.*fused.*Loaded: int8",
}


class Model(nn.Sequential):
    def __init__(self):
        super().__init__(nn.Linear(64, 64), nn.GELU(), nn.Linear(64, 64))


def create_sentence_model():
    return pytest.importorskip("sentence_transformers").SentenceTransformer(ENCODER, device="cpu")


def create_namespace(code):
    """Returns the variables that a code block assumes. Expensive ones are created only if `code` names them."""
    names = {node.id for node in ast.walk(ast.parse(code)) if isinstance(node, ast.Name)}
    tokenizer = transformers.AutoTokenizer.from_pretrained(CHAT_MODEL)
    inputs = tokenizer(TEXTS[0], return_tensors="pt")
    model = Model if names & {"x", "Model"} else lambda: transformers.AutoModelForCausalLM.from_pretrained(CHAT_MODEL)
    is_quantized_already = re.match(r"(\w+ = )?qfx\.(explain|compare|save)\(", code)
    factories = {
        "model": (lambda: qfx.quantize_compile(model())) if is_quantized_already else model,
        "float_model": model,
        "language_model": model,
        "encoder": create_sentence_model
        if "encoder.preprocess" in code
        else lambda: transformers.AutoModel.from_pretrained(ENCODER),
        "sentence_model": create_sentence_model,
        "state": lambda: Model().state_dict(),
        "torchao": lambda: __import__("torchao.quantization"),
    }
    values = {"qfx": qfx, "torch": torch, "pathlib": pathlib, "transformers": transformers, "Model": Model}
    values |= {"AutoModelForCausalLM": transformers.AutoModelForCausalLM, "name": CHAT_MODEL, "tokenizer": tokenizer}
    values |= {"texts": TEXTS, "inputs": inputs, "batches": [inputs], "input_ids": inputs["input_ids"]}
    return values | {"x": torch.randn(3, 64)} | {name: create() for name, create in factories.items() if name in names}


def parametrize_pages(language, pattern=""):
    pages = [
        page
        for page in PAGES
        if page != RECIPES and any(re.search(pattern, b) for b in get_code_blocks(page, language))
    ]
    return pytest.mark.parametrize("page", pages, ids=lambda page: page.name)


@parametrize_pages("python")
def test_python_blocks_run(page, workspace, monkeypatch, caplog):
    """Only blocks that read `.graphs` are compiled. The README's block is compiled in test_installation.py."""
    package = mock.create_autospec(torch._inductor.aoti_compile_and_package)  # test_export.py runs the real one
    monkeypatch.setattr(torch._inductor, "aoti_compile_and_package", package)
    caplog.set_level("NOTSET", logger="qfx")  # restored after the test
    namespace = {}
    for code in get_code_blocks(page, "python"):
        namespace |= create_namespace(code)
        with torch.compiler.set_stance("default" if ".graphs" in code else "force_eager"):
            exec(compile(code.replace('"cuda"', repr(TRITON_DEVICE)), f"{page.name}:\n{code}", "exec"), namespace)


@parametrize_pages("sh", r"(?m)^qfx ")
def test_commands_run(page, workspace, capsys):
    for line in re.findall(r"(?m)^qfx (.*)", "".join(get_code_blocks(page, "sh"))):
        arguments = shlex.split(line, comments=True)
        if arguments[0] == "check":  # it takes minutes, and tests/gpu runs it
            assert parser.parse_arguments(arguments).command == "check"
            continue
        arguments += ["--tokens", "20", "--rounds", "1"] if arguments[0] == "bench" else []
        with torch.compiler.set_stance("force_eager"):
            assert main(arguments) == 0, capsys.readouterr().err
        assert capsys.readouterr().out


@pytest.mark.parametrize("example", sorted((ROOT / "examples").glob("*.py")), ids=lambda path: path.name)
def test_examples_run(example, workspace, capsys):
    from qfx.backend import register_backend

    register_backend()
    with torch.compiler.set_stance("default" if "nn.Linear" in example.read_text() else "force_eager"):
        runpy.run_path(str(example), run_name="__main__")
    assert re.search(EXAMPLES[example.name], capsys.readouterr().out)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_resolve(page):
    prose = re.sub(r"(?s)```.*?```|`.*?`", "", page.read_text(encoding="utf-8"))
    broken = []
    for file, heading in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose):
        target = page.parent / file if file else page
        if not target.exists() or (heading and heading not in get_anchors(target)):
            broken.append(f"{file}#{heading}".rstrip("#"))
    assert broken == []


def get_anchors(page):
    headings = re.findall(r"(?m)^#+ (.*)", page.read_text(encoding="utf-8"))
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def find_missing_terms(page, terms):
    text = (ROOT / page).read_text(encoding="utf-8")
    return [term for term in terms if term not in text]


def test_reference_pages_are_complete(monkeypatch):
    keywords = list(inspect.signature(qfx.quantize).parameters)[1:]
    assert not find_missing_terms("docs/api.md", [f"qfx.{name}" for name in qfx.__all__] + [f"`{k}`" for k in keywords])
    assert not find_missing_terms("docs/formats.md", [f"| `{name}` |" for name in FORMATS])
    assert not find_missing_terms(README, [f"(docs/{page.name})" for page in PAGES[1:]])

    monkeypatch.setattr(argparse.ArgumentParser, "parse_args", lambda self, argv: self)
    commands = parser.parse_arguments([])._actions[-1].choices.values()
    options = {option for command in commands for option in command._option_string_actions} - {"-h", "--help"}
    assert "--bits" in options and not find_missing_terms("docs/command.md", options)
