"""Tests of `python -m bench.models`."""

import pathlib
import subprocess
import sys
from xml.etree import ElementTree

import transformers

from bench.common.model_ids import SMOLLM2_360M
from bench.models.targets import evaluate_targets

ROOT = pathlib.Path(__file__).parents[2]


def test_model_benchmark_prints_tables_and_writes_chart(tmp_path):
    sizes = {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 1, "num_attention_heads": 2}
    model_directory, chart_path = tmp_path / "tiny", tmp_path / "speed.svg"
    transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=512, **sizes)).save_pretrained(model_directory)
    command = [sys.executable, "-m", "bench.models", "--model", model_directory, "--chart", chart_path, "--rounds", "3"]
    command += ["--parts", "decode", "prefill", "--contenders", "fp32", "int8-eager"]
    result = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    assert result.stdout.count("| qfx int8, eager ") == 2
    assert "qfx int8, eager" in ElementTree.parse(chart_path).getroot().itertext()


def test_target_results_include_measured_value_and_limit():
    values = {("decode", "int4"): 70, ("decode", "Q4_0"): 100, ("decode", "int8"): 1, ("empty caches", "int8"): 39}
    assert evaluate_targets({(SMOLLM2_360M, *key): value for key, value in values.items()}) == [
        (True, f"{SMOLLM2_360M}, empty caches: int8 is 39.00 s; the target is at most 40 s"),
        (False, f"{SMOLLM2_360M}, decode: int4 is 0.70x Q4_0; the target is at least 0.8x"),
    ]
