"""Formats, markers, assertions and small models that many tests share."""

import copy
import importlib.util
import os
import pathlib
import subprocess
import sys
import textwrap

import pytest
import torch
from torch import nn

import qfx
from qfx.formats.description import ALL_FORMATS

ROOT = pathlib.Path(__file__).parents[1]
DTYPES = [torch.float32, torch.bfloat16, torch.float16]
# (format, group_size)
FORMATS = [
    ("int8", None), ("int8", 32), ("int8", 128), ("int4", 32), ("int4", 64), ("int4", 128), ("nf4", 64), ("nf4", 32),
    ("fp4", 128), ("mxfp4", 32), ("fp8", None), ("fp8", 32), ("int4z", 64), ("int4s", 64),
]  # fmt: skip
# (format, group_size, double_quant)
STORAGE_CONFIGS = [(*pair, False) for pair in FORMATS] + [("int4", 64, True), ("nf4", 64, True), ("fp4", 32, True)]
FORMAT_NAMES = ["int8", "int4", "nf4", "fp4", "mxfp4", "fp8"]
TRITON_DEVICE = "cuda" if torch.cuda.is_available() else "cpu"  # where the Triton kernels run

needs_triton = pytest.mark.skipif(importlib.util.find_spec("triton") is None, reason="needs Triton")
needs_cuda_build = pytest.mark.skipif(torch.version.cuda is None, reason="needs a CUDA build of torch")
needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
needs_fp8 = pytest.mark.skipif(
    TRITON_DEVICE == "cuda" and torch.cuda.get_device_capability() < (8, 9),
    reason="needs fp8 tensor cores or the interpreter",
)
KERNEL_BACKENDS = ["cpp", "reference", pytest.param("triton", marks=needs_triton)]


def get_test_device(kernels):
    return TRITON_DEVICE if kernels == "triton" else "cpu"


def get_tolerance(format="int8", dtype=torch.float32, rounds_activations=True):
    """Returns the documented bound on relative L2 error, from activation quantization and rounding to `dtype`."""
    rounding = {8: 2e-4, 4: 1e-2}[ALL_FORMATS[format].bits] if rounds_activations else 0
    return rounding + {torch.float32: 1e-5, torch.float16: 1e-3, torch.bfloat16: 8e-3}[dtype]


def assert_near(actual, expected, bound):
    """Asserts that the relative L2 error is at most `bound`."""
    assert actual.shape == expected.shape
    assert actual.dtype == expected.dtype
    actual, expected = actual.double().cpu(), expected.double().cpu()
    assert (actual - expected).norm() <= bound * expected.norm()


def create_reference(model):
    """Returns a float copy of `model` with its weights dequantized."""
    assert any(isinstance(weight, qfx.QuantizedTensor) for weight in model.parameters())
    return qfx.dequantize(copy.deepcopy(model))


def compile_with(entry_point, model, format="int8", **options):
    """Returns `model` compiled through `entry_point`: "backend" for `torch.compile`, or else `quantize_compile`."""
    if entry_point == "backend":
        return torch.compile(model, backend="qfx", options={"format": format, **options})
    return qfx.quantize_compile(model, format, **options)


def get_statuses(report):
    return {layer.name: layer.status for layer in report.layers}


def assert_all_fused(report):
    assert set(get_statuses(report).values()) == {"fused"}, report


def snapshot_parameters(model):
    return [(name, weight, type(weight), weight.clone()) for name, weight in model.named_parameters()]


def assert_unchanged(model, snapshot):
    assert [name for name, _ in model.named_parameters()] == [name for name, *_ in snapshot]
    for current, (_, weight, weight_type, values) in zip(model.parameters(), snapshot, strict=True):
        assert current is weight and type(current) is weight_type
        torch.testing.assert_close(current, values, rtol=0, atol=0, equal_nan=True)
    assert not any("forward" in module.__dict__ for module in model.modules())


def run_python(script, *arguments, **environment):
    """Runs `script` in a new process without Triton's interpreter, asserts success, and returns the process."""
    inherited = {name: text for name, text in os.environ.items() if name != "TRITON_INTERPRET"}
    command = [sys.executable, "-c", textwrap.dedent(script), *map(str, arguments)]
    process = subprocess.run(command, env=inherited | environment, cwd=ROOT, capture_output=True, text=True)
    assert process.returncode == 0, process.stderr
    return process


class LinearWrapper(nn.Module):
    """One `nn.Linear`, with `function(linear, *inputs)` as the forward."""

    def __init__(self, function, k=64, n=64, bias=True):
        super().__init__()
        self.function, self.linear = function, nn.Linear(k, n, bias=bias)

    def forward(self, *inputs):
        return self.function(self.linear, *inputs)


class ParameterWrapper(nn.Module):
    """One parameter outside any standard module, with `function(weight, *inputs)` as the forward."""

    def __init__(self, function, *shape):
        super().__init__()
        self.function, self.weight = function, nn.Parameter(torch.randn(shape) / 8)

    def forward(self, *inputs):
        return self.function(self.weight, *inputs)


class Block(nn.Module):
    def __init__(self, width=64):
        super().__init__()
        self.up, self.down = nn.Linear(width, 2 * width), nn.Linear(2 * width, width)

    def forward(self, x):
        return x + self.down(self.up(x).relu())


class TinyLanguageModel(nn.Module):
    def __init__(self, depth=2, tied=True):
        super().__init__()
        self.embed = nn.Embedding(300, 64)
        self.layers = nn.ModuleList(Block() for _ in range(depth))
        self.lm_head = nn.Linear(64, 300, bias=False)
        if tied:
            self.lm_head.weight = self.embed.weight

    def forward(self, ids):
        x = self.embed(ids)
        for layer in self.layers:
            x = layer(x)
        return self.lm_head(x)
