"""Checks the source's imports against docs/architecture.md. Function-level and dynamic imports count too."""

import ast
import graphlib
import importlib.util
import re

import pytest
import torch

from tests.helpers import ROOT

# Library -> the packages that may import it at module level, and those that may only inside a function.
LIBRARY_IMPORTERS = {
    "transformers": ({"checkpoints", "integrations"}, {"interop"}),
    "triton": (set(), {"kernels"}),
    "torchao": ({"integrations"}, {"algorithms"}),
    "bench": (set(), set()),
    "tests": (set(), set()),
    "tools": (set(), set()),
}
# This package is imported only when TRITON_INTERPRET is set.
INTERPRETER_PACKAGE = "qfx.kernels.triton.interpreter."
FORBIDDEN_IMPORTS = {"formats": ("torch.fx", "torch.nn.Module", "torch._inductor"), "kernels": ("torch.nn", "torch.fx")}

PRIVATE_NAME_USERS = (
    "qfx.torch_compat.",
    "qfx.lowering.",
    "qfx.compiler.block_compiler",
    "qfx.compiler.inductor",
    "qfx.compiler.provenance",
    "qfx.compiler.fast_path.replay",
    "qfx.compiler.capture.cpu_graph",
)
PRIVATE_ATTRIBUTES = {
    *("_parameters", "_buffers", "_modules", "_non_persistent_buffers_set", "_compiled_call_impl", "_orig_mod"),
    *(name for name in vars(torch.nn.Module()) if name.endswith("_hooks")),
    *("_version", "_cdata", "_schema", "_local_tensor"),
}


def read_package_order():
    section = (ROOT / "docs" / "architecture.md").read_text(encoding="utf-8").split("## Packages")[1].split("\n## ")[0]
    cells = re.findall(r"(?m)^\| (`.*?) \|", section)
    return {name: index for index, cell in enumerate(cells) for name in re.findall(r"`(\w+)(?:\.py)?`", cell)}


def read_sources(package="qfx"):
    paths = sorted((ROOT / package).rglob("*.py"))
    return {".".join(path.relative_to(ROOT).with_suffix("").parts): path.read_text(encoding="utf-8") for path in paths}


def iterate_imports(module, source):
    """Yields each imported name in full, and whether a function imports it."""
    tree, package = ast.parse(source), module.rpartition(".")[0]
    functions = [node for node in ast.walk(tree) if isinstance(node, ast.FunctionDef)]
    local_nodes = {node for function in functions for node in ast.walk(function)}
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from ((alias.name, node in local_nodes) for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            origin = importlib.util.resolve_name("." * node.level + (node.module or ""), package)
            yield from ((f"{origin}.{alias.name}", node in local_nodes) for alias in node.names)
        elif isinstance(node, ast.Call) and ast.unparse(node.func).endswith("import_module"):
            names = [argument.value for argument in node.args[:1] if isinstance(argument, ast.Constant)]
            yield from ((importlib.util.resolve_name(name, package), node in local_nodes) for name in names)


def find_order_violations(module, source, order):
    package, violations = module.split(".")[1], []
    for name, is_local in iterate_imports(module, source):
        library, imported_package, *_ = *name.split("."), None
        if library == "qfx":
            # A name that is not in the table comes from `qfx` itself, which imports everything.
            is_violation = imported_package != package and order.get(imported_package, len(order)) >= order[package]
        elif library in LIBRARY_IMPORTERS:
            anywhere, in_functions = LIBRARY_IMPORTERS[library]
            is_lazy = is_local or module.startswith(INTERPRETER_PACKAGE)
            is_violation = not (package in anywhere or (is_lazy and package in in_functions))
        else:
            is_violation = name.startswith(FORBIDDEN_IMPORTS.get(package, ()))
        if is_violation:
            violations.append(f"{module} imports {name}")
    return violations


def find_import_cycle(sources):
    def resolve_module(name):
        candidates = (name, f"{name}.__init__", (parent := name.rpartition(".")[0]), f"{parent}.__init__")
        return next((candidate for candidate in candidates if candidate in sources), None)

    graph = {
        module: {resolve_module(name) for name, _ in iterate_imports(module, source)} - {None, module}
        for module, source in sources.items()
    }
    try:
        graphlib.TopologicalSorter(graph).prepare()
    except graphlib.CycleError as error:
        return error.args[1]
    return None


def find_private_torch_names(module, source):
    names = [name for name, _ in iterate_imports(module, source)]
    attributes = [node for node in ast.walk(ast.parse(source)) if isinstance(node, ast.Attribute)]
    names += [ast.unparse(node) for node in attributes]
    # An operator's name is part of its schema, with or without an underscore.
    private_names = [name for name in names if re.match(r"torch(?!\.ops\.)(\.\w+)*\._[A-Za-z]", name)]
    external_attributes = [node for node in attributes if ast.unparse(node.value) != "self"]
    return private_names + [ast.unparse(node) for node in external_attributes if node.attr in PRIVATE_ATTRIBUTES]


def test_the_table_lists_every_package():
    assert {module.split(".")[1] for module in read_sources()} == set(read_package_order())


def test_packages_import_only_from_earlier_packages():
    order, sources = read_package_order(), read_sources()
    assert [text for module in sources for text in find_order_violations(module, sources[module], order)] == []


def test_modules_form_no_import_cycle():
    sources = read_sources() | read_sources("qfx_cli")
    assert find_import_cycle(sources) is None


def test_private_torch_names_are_confined():
    sources = {module: text for module, text in read_sources().items() if not module.startswith(PRIVATE_NAME_USERS)}
    assert {module: names for module in sources if (names := find_private_torch_names(module, sources[module]))} == {}


@pytest.mark.parametrize(
    "source",
    [
        "from ..ops import linear",
        "from .. import quantization",
        "from .. import quantize",
        "import qfx",
        "import qfx.passes.weights",
        "def run():\n    from ..api import quantize",
        "def run():\n    importlib.import_module('..lowering', __package__)",
        "def run():\n    import transformers",
        "import triton",
        "from torch import nn",
    ],
)
def test_each_kind_of_order_violation_is_found(source):
    assert len(find_order_violations("qfx.kernels.new", source, read_package_order())) == 1


@pytest.mark.parametrize("statement", ["from . import a", "from .a import name", "importlib.import_module('qfx.a')"])
def test_a_cycle_through_a_function_is_found(statement):
    assert set(find_import_cycle({"qfx.a": "from .b import run", "qfx.b": f"def run(): {statement}"})) == {
        "qfx.a",
        "qfx.b",
    }


@pytest.mark.parametrize(
    "source", ["import torch._dynamo", "from torch.utils import _pytree", "torch._C.Tag", "module._parameters"]
)
def test_each_kind_of_private_name_is_found(source):
    assert find_private_torch_names("qfx.new", source)
