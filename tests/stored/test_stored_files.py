"""Every kind of file that a release has written opens with the same values."""

import io
import pickle
import pickletools
import subprocess
import sys
import zipfile

import pytest
import torch

import qfx
from tests.helpers import ROOT
from tests.stored.models import BareWeightModel, create_mlp

DIRECTORIES = sorted((ROOT / "tests" / "data").glob("stored-v*"))


@pytest.fixture(params=DIRECTORIES, ids=lambda directory: directory.name)
def directory(request):
    return request.param


@pytest.fixture
def expected(directory):
    return torch.load(directory / "expected.pt")


def list_quantized_names(model):
    return [name for name, weight in model.named_parameters() if isinstance(weight, qfx.QuantizedTensor)]


def find_qfx_modules(file):
    """Returns the modules of qfx that the pickle inside a `torch.save` file names."""
    with zipfile.ZipFile(file) as archive:
        (name,) = [name for name in archive.namelist() if name.endswith("/data.pkl")]
        operations = pickletools.genops(archive.read(name))
    modules = {argument.split()[0] for opcode, argument, _ in operations if opcode.name == "GLOBAL"}
    return {module for module in modules if module.partition(".")[0] == "qfx"}


def load_checkpoint(directory):
    return qfx.load(create_mlp(), directory / "mlp")


def load_state_dict(directory):
    model = create_mlp()
    model.load_state_dict(torch.load(directory / "mlp_state_dict.pt", weights_only=True), assign=True)
    return model


def load_pickle(directory):
    return torch.load(directory / "mlp_compiled.pt", weights_only=False)


@pytest.mark.parametrize("load_model", [load_checkpoint, load_state_dict, load_pickle])
def test_mlp_has_the_stored_output(directory, expected, load_model):
    model = load_model(directory)
    assert list_quantized_names(model) == ["0.0.weight"]
    torch.testing.assert_close(model(expected["x"]), expected["mlp"])


@pytest.mark.parametrize("load_model", [load_checkpoint, load_pickle])
def test_skip_patterns_are_remembered(directory, load_model):
    assert list_quantized_names(qfx.quantize(load_model(directory))) == ["0.0.weight"]


def test_exported_program_has_the_stored_output(directory, expected):
    program = torch.export.load(directory / "mlp.pt2")
    torch.testing.assert_close(program.module()(expected["x"]), expected["mlp"])


def test_llama_pickle_and_checkpoint_have_the_stored_logits(directory, expected):
    unpickled = torch.load(directory / "llama_compiled.pt", weights_only=False)
    loaded = qfx.from_pretrained(directory / "llama", activations="exact")
    assert len(list_quantized_names(unpickled)) >= 14
    for model in (unpickled, loaded):
        torch.testing.assert_close(model(expected["ids"]).logits, expected["llama"])


def test_deferred_weights_are_quantized_by_the_first_call(directory):
    model = torch.load(directory / "deferred_compiled.pt", weights_only=False)
    expected = torch.load(directory / "deferred_expected.pt")
    assert list_quantized_names(model) == []
    torch.testing.assert_close(model(expected["x"]), expected["output"])
    assert len(list_quantized_names(model)) == 3


def test_pickles_open_in_a_process_that_has_not_imported_qfx():
    paths = [str(directory / name) for directory in DIRECTORIES for name in ("llama_compiled.pt", "mlp_compiled.pt")]
    code = "import sys, torch\nfor path in sys.argv[1:]: print(type(torch.load(path, weights_only=False)).__name__)"
    output = subprocess.check_output([sys.executable, "-c", code, *paths], cwd=ROOT, text=True)
    assert output.split() == ["LlamaForCausalLM", "Sequential"] * len(DIRECTORIES)


def test_new_pickles_name_one_module():
    llama = qfx.from_pretrained(DIRECTORIES[0] / "llama")
    file = io.BytesIO()
    torch.save([llama, qfx.quantize_compile(BareWeightModel()), qfx.TorchAoConfig()], file)
    assert find_qfx_modules(file) == {"qfx.pickling"}


@pytest.mark.parametrize(
    ("module_name", "name"),
    [
        ("qfx.pretrained.methods", "save_torch_weights"),
        ("qfx.pretrained.methods", "_merge_criteria_processor_list"),
        ("qfx.pretrained.methods", "_valid_auto_compile_criteria"),
        ("qfx.pretrained.methods", "_validate_generation_mode"),
        ("qfx.torchao_config", "TorchAoConfig"),
    ],
)
def test_version_1_names_that_no_fixture_holds_resolve(module_name, name):
    assert pickle.loads(f"c{module_name}\n{name}\n.".encode()).__name__ == name
