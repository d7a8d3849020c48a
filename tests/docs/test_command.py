"""The `qfx` command."""

import io
import json
import os
import shutil
import subprocess
import sys

import pytest
import torch
import transformers

import qfx
from qfx import kernels
from qfx.formats import FORMATS
from qfx_cli import parser, terminal
from qfx_cli.main import main
from tests.docs.conftest import SIZES
from tests.docs.pages import CHAT_MODEL, ENCODER
from tests.helpers import ROOT, run_python
from tests.third_party import THIRD_PARTY_DIRECTORY

EAGER = ["--device", "cpu", "--no-compile"]


@pytest.fixture
def command(workspace, capsys):
    def run_command(*arguments, status=0):
        """Returns the standard output, or the one-line error message if `status` is nonzero."""
        capsys.readouterr()
        assert main(list(map(str, arguments))) == status, capsys.readouterr().err
        out, err = capsys.readouterr()
        if not status:
            return out
        *steps, error = err.splitlines()
        assert out == "" and error.startswith("qfx: error: ") and all(line.endswith(" ...") for line in steps)
        return error

    return run_command


@pytest.mark.parametrize(
    ("arguments", "status"), [("--help", 0), ("--version", 0), ("bench -h", 0), ("", 2), ("check --format int3", 2)]
)
def test_help_and_usage_errors_import_no_torch(arguments, status, tmp_path):
    (tmp_path / "qfx").write_text("import sys\nfrom qfx_cli.main import main\nsys.exit(main())")
    process = subprocess.run(
        [sys.executable, "-X", "importtime", tmp_path / "qfx", *arguments.split()],
        env=os.environ | {"PYTHONPATH": str(ROOT)},
        capture_output=True,
        text=True,
    )
    imported = [
        line.rpartition("|")[2].strip() for line in process.stderr.splitlines() if line.startswith("import time:")
    ]
    assert process.returncode == status and "argparse" in imported and "torch" not in imported
    assert len(process.stderr.splitlines()) - len(imported) == bool(status)


@pytest.mark.parametrize(("arguments", "status"), [("--help", 0), ("check --format int3", 2)])
def test_python_m_qfx_runs_the_command(arguments, status):
    command = [sys.executable, "-m", "qfx", *arguments.split()]
    process = subprocess.run(command, env=os.environ | {"PYTHONPATH": str(ROOT)}, capture_output=True, text=True)
    assert process.returncode == status and ("generate" in process.stdout) == (status == 0)
    assert len(process.stderr.splitlines()) == bool(status)


def test_import_registers_qfx_with_torch():
    script = """
        import qfx, torch
        from torch.compiler._cache import CacheArtifactFactory
        assert "qfx_binary" in CacheArtifactFactory._artifact_types
        print(len(torch.load("tests/data/weights-v1.pt")))
    """
    assert int(run_python(script).stdout) > 0


def test_parser_choices_match_the_library():
    assert set(parser.FORMATS) == set(FORMATS)
    assert (parser.KERNELS, parser.ACTIVATIONS) == (kernels.KERNEL_OPTIONS, kernels.ACTIVATION_OPTIONS)


def test_quantize_matches_the_python_api(command, workspace):
    options = ["-f", "int4", "--no-calibration", "--skip", "lm_head", "--override", "*.down_proj=int8"]
    assert "Wrote new/out" in command("quantize", CHAT_MODEL, "-o", "new/out", "--device", "cpu", *options)
    expected = qfx.from_pretrained(
        CHAT_MODEL, "int4", calibration=None, skip="lm_head", overrides={"*.down_proj": "int8"}
    )
    loaded = qfx.from_pretrained("new/out")
    assert {getattr(weight, "format", None) for weight in loaded.parameters()} == {"int4", "int8", None}
    torch.testing.assert_close(
        qfx.dequantize(loaded).state_dict(), qfx.dequantize(expected).state_dict(), atol=0, rtol=0
    )
    assert transformers.AutoTokenizer.from_pretrained("new/out").chat_template
    assert not list(workspace.glob("new/out/.*"))


OTHER_FILES = ["LICENSE", ".gitattributes", "sparse_linear.pt", "2_Dense/model.safetensors", "2_Dense/config.json"]
OMITTED_FILES = ["pytorch_model.bin", "model.fp16.safetensors", "onnx/model.onnx", ".git/HEAD", "checkpoint-5/state"]


@pytest.mark.parametrize("is_in_hub_cache", [False, True])
def test_quantize_keeps_the_other_files(is_in_hub_cache, command, workspace, monkeypatch):
    repository, commit = workspace / "cache" / "models--test--encoder", "a" * 40
    source = repository / "snapshots" / commit
    transformers.AutoModel.from_pretrained(ENCODER).save_pretrained(source, max_shard_size="100KB")
    transformers.AutoTokenizer.from_pretrained(ENCODER).save_pretrained(source)
    for name in (*OTHER_FILES, *OMITTED_FILES):
        (source / name).parent.mkdir(exist_ok=True)
        (source / name).write_text(name)
    (source / "LICENSE").rename(repository / "blob")
    (source / "LICENSE").symlink_to("../../blob")
    (source / "2_Dense" / "cycle").symlink_to("..")
    (source / "sparse_linear.pt").chmod(0o600)
    (repository / "refs").mkdir()
    (repository / "refs" / "main").write_text(commit)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(workspace / "cache"))
    command("quantize", "test/encoder" if is_in_hub_cache else source, "-o", output := workspace / "out")
    copied = [*OTHER_FILES, "tokenizer.json", "tokenizer_config.json", "chat_template.jinja"]
    names = {path.relative_to(output).as_posix() for path in output.rglob("*") if not path.is_dir()}
    assert names == {*copied, "config.json", "model.safetensors"} and not (output / "LICENSE").is_symlink()
    assert all((output / name).read_bytes() == (source / name).read_bytes() for name in copied)
    assert (output / "sparse_linear.pt").stat().st_mode & 0o777 == 0o600
    assert qfx.from_pretrained(output, disable=True).pooler.dense.weight.format == "int8"


def test_quantize_keeps_sentence_embeddings(command):
    sentence_transformers = pytest.importorskip("sentence_transformers")
    from sentence_transformers.sentence_transformer import modules

    layers = [modules.Transformer(ENCODER), modules.Pooling(64, "cls"), modules.Dense(64, 16), modules.Normalize()]
    (original := sentence_transformers.SentenceTransformer(modules=layers)).save("source", create_model_card=False)
    command("quantize", "source", "-o", "source/quantized")
    quantized = sentence_transformers.SentenceTransformer("source/quantized")
    assert original.encode("A query") @ quantized.encode("A query") == pytest.approx(1, abs=1e-3)


def test_quantize_rejects_a_nonempty_directory(command, workspace):
    shutil.copytree(CHAT_MODEL, "source")
    before = {path: path.read_bytes() for path in workspace.glob("source/*")}
    assert "source is not empty" in command("quantize", "source", "-o", "source", status=2)
    assert "config.json is not a directory" in command("quantize", "source", "-o", "source/config.json/out", status=2)
    assert {path: path.read_bytes() for path in workspace.glob("source/*")} == before


@pytest.mark.parametrize(("exception", "status"), [(OSError("No space left on device"), 1), (KeyboardInterrupt(), 130)])
def test_interrupted_quantize_leaves_no_partial_checkpoint(exception, status, command, workspace, monkeypatch):
    def raise_exception(*arguments, **keywords):
        raise exception

    monkeypatch.setattr(transformers.PreTrainedTokenizerBase, "save_pretrained", raise_exception)
    assert str(exception) in command("quantize", CHAT_MODEL, "-o", "out", status=status)
    assert not list(workspace.glob("out/*"))


def test_generate_prints_only_the_generated_text(command, monkeypatch):
    prompt = "[bold]{x}[/bold] <b>é</b>"
    tokenizer, model = (
        transformers.AutoTokenizer.from_pretrained(CHAT_MODEL),
        qfx.from_pretrained(CHAT_MODEL, disable=True),
    )

    def generate_answer(text):
        ids = tokenizer(text, return_tensors="pt")["input_ids"]
        return (
            tokenizer.decode(model.generate(ids, max_new_tokens=9)[0, ids.shape[1] :], skip_special_tokens=True) + "\n"
        )

    assert command("generate", CHAT_MODEL, prompt, "-n", 9, *EAGER) == generate_answer(f"<s>{prompt}Answer:")
    monkeypatch.setattr(sys, "stdin", io.StringIO(prompt))
    assert command("generate", CHAT_MODEL, "-", "-n", 9, "--raw", *EAGER) == generate_answer(prompt)
    sampled = [
        command("generate", CHAT_MODEL, "a", "-n", 30, "--temperature", 1, "--seed", s, *EAGER) for s in (1, 1, 2)
    ]
    assert sampled[0] == sampled[1] != sampled[2]


def test_explain_accepts_a_third_party_checkpoint_without_a_tokenizer(command, workspace):
    report = json.loads(command("explain", THIRD_PARTY_DIRECTORY / "awq", "--json", "--html", "page.html", *EAGER))
    assert {(layer["format"], layer["status"]) for layer in report["layers"]} >= {("int4z", "fused")}
    assert "q_proj" in (workspace / "page.html").read_text(encoding="utf-8")


def test_bench_measures_against_the_original(command):
    command("quantize", CHAT_MODEL, "-o", "small", "-f", "int4", "--no-calibration")

    def run_bench(*arguments):
        return json.loads(command("bench", *arguments, "--json", "--rounds", 1, "--tokens", 20, *EAGER))["results"]

    with_baseline, without_baseline = run_bench("small", "--against", CHAT_MODEL), run_bench("small")
    original, small = with_baseline["float32"], with_baseline["qfx int4+int8"]
    assert original["kl"] == 0 and original["same_top_token"] == 1 and small["prompt_tokens_per_s"] > 0
    assert small["bytes"] < original["bytes"] / 3
    assert small["kl"] > 10 * without_baseline["qfx int4+int8"]["kl"] and "float32, dequantized" in without_baseline
    assert "small is quantized" in command("bench", CHAT_MODEL, "--against", "small", status=1)


@pytest.mark.parametrize("kind", ["text", "image", "encoder-decoder"])
def test_bench_accepts_non_causal_models(kind, command):
    if kind == "image":
        transformers.ViTModel(transformers.ViTConfig(**SIZES, image_size=8, patch_size=4)).save_pretrained(kind)
    elif kind == "encoder-decoder":
        config = transformers.T5Config(vocab_size=272, d_model=64, d_kv=32, d_ff=64, num_layers=1, num_heads=2)
        transformers.T5ForConditionalGeneration(config).save_pretrained(kind)
    *_, heading, _, row = command("bench", ENCODER if kind == "text" else kind, "--tokens", 8, *EAGER).splitlines()
    assert heading.endswith("relative error") and 0 < float(row.split()[-1].rstrip("%")) < 5


@pytest.mark.parametrize(
    ("arguments", "status", "expected"),
    [
        (["explain", "./nowhere"], 2, "./nowhere"),
        (["explain", "."], 2, "config.json"),
        (["explain", "no-such/model"], 1, "no-such/model"),
        (["explain", CHAT_MODEL, "--html", "nowhere/page.html"], 2, "nowhere"),
        (["explain", CHAT_MODEL, "--skip", "lm_haed"], 1, "lm_haed"),
        (["explain", CHAT_MODEL, "--override", "lm_head"], 2, "--override"),
        (["explain", CHAT_MODEL, "--device", "abacus"], 1, "abacus"),
        (["explain", CHAT_MODEL, "--bits", "nan"], 2, "--bits"),
        (["explain", CHAT_MODEL, "--double-quant"], 1, "double_quant"),
        (["generate", CHAT_MODEL, " "], 2, "PROMPT"),
        (["generate", CHAT_MODEL, "a" * 600], 1, "PROMPT"),
        (["generate", CHAT_MODEL, "a", "-n", "0"], 2, "--max-new-tokens"),
        (["generate", ENCODER, "a"], 1, "BertModel"),
        (["generate", THIRD_PARTY_DIRECTORY / "awq", "a"], 1, "no tokenizer"),
        (["bench", CHAT_MODEL, "--text", "absent.txt"], 2, "absent.txt"),
        (["bench", CHAT_MODEL, "--against", ENCODER], 1, "--against"),
        (["check", "--device", "abacus"], 2, "--device"),
    ],
)
def test_invalid_input_gives_a_one_line_error_that_names_it(arguments, status, expected, command):
    assert expected in command(*arguments, status=status)


@pytest.mark.parametrize("file", ["config.json", "model.safetensors", "tokenizer.json"])
def test_corrupt_checkpoint_is_named_in_the_error(file, command, workspace):
    shutil.copytree(CHAT_MODEL, "corrupt")
    (workspace / "corrupt" / file).write_text("{")
    assert "corrupt" in command("quantize", "corrupt", "-o", "out", status=1)
    assert not (workspace / "out").exists()


def test_custom_code_requires_trust_remote_code(command, workspace):
    (workspace / "custom").mkdir()
    config = {"model_type": "custom", "auto_map": {"AutoConfig": "custom.CustomConfig"}}
    (workspace / "custom" / "config.json").write_text(json.dumps(config))
    assert "--trust-remote-code" in command("explain", "custom", status=1)


def test_unexpected_exception_is_one_line_without_debug(command, monkeypatch):
    monkeypatch.setattr("qfx_cli.checkpoint.Checkpoint.load_model", lambda self: 1 / 0)
    assert "ZeroDivisionError" in command("explain", CHAT_MODEL, status=1)
    with pytest.raises(ZeroDivisionError):
        main(["explain", CHAT_MODEL, "--debug"])


def test_timer_is_shown_on_a_terminal_and_then_cleared(monkeypatch):
    stderr = io.StringIO()
    stderr.isatty = lambda: True
    monkeypatch.setattr(sys, "stderr", stderr)
    with terminal.show_step("Loading {x}"):
        assert "Loading {x} ... 00:00" in stderr.getvalue()
    assert stderr.getvalue().endswith(" \r") and "\n" not in stderr.getvalue()


def test_unexpanded_tilde_in_output_is_expanded(command, workspace, monkeypatch):
    monkeypatch.setenv("HOME", str(workspace))
    command("quantize", CHAT_MODEL, "--output=~/out")
    assert (workspace / "out" / "model.safetensors").exists() and not (workspace / "~").exists()


def test_messages_escape_control_characters(capsys):
    terminal.print_message("error", "layer\x1b[2J is missing")
    assert capsys.readouterr().err == "qfx: error: layer\\x1b[2J is missing\n"
