"""Runs every architecture of `bench.zoo` eagerly, since compiling them is slow."""

import re

import pytest

import qfx
from bench import zoo
from bench.common.architectures import ARCHITECTURES

REQUIRED_PACKAGES = {"flux": "diffusers", "timm_resnet": "timm"}


@pytest.mark.parametrize("name", ARCHITECTURES)
def test_architecture_matches_reference_and_is_fused(name):
    pytest.importorskip(REQUIRED_PACKAGES.get(name, "transformers"))
    result = zoo.measure_architecture(name, is_eager=True)
    assert result.error <= zoo.MAX_ERROR["int8"]
    assert result.fused_fraction >= zoo.MIN_FUSED_FRACTION, result.unfused_reasons


@pytest.mark.parametrize("name", [name for name in ARCHITECTURES if ARCHITECTURES[name].kind == "moe"])
def test_routers_are_not_quantized(name):
    model, inputs = ARCHITECTURES[name].build()
    layers = qfx.explain(qfx.quantize(model, example_inputs=inputs), **inputs).layers
    routers = [layer for layer in layers if re.search(r"router.*weight|\.gate\.weight", layer.name)]
    assert routers and all(zoo.ROUTER_REASON in layer.reason for layer in routers)
