"""Bugs that users have reported against other quantizers. The two-process case is in `tests/distributed`."""

import copy

import pytest
import torch
from torch import nn

import qfx
from bench.common.architectures import ARCHITECTURES
from tests.helpers import (
    KERNEL_BACKENDS,
    assert_all_fused,
    assert_near,
    create_reference,
    get_statuses,
    get_test_device,
    get_tolerance,
)


class QuantizedDuringInit(nn.Module):
    """Like Moshi's transformer, it creates each layer on the meta device and quantizes it immediately."""

    def __init__(self, quantize):
        super().__init__()
        self.layers = nn.ModuleList()
        for _ in range(2):
            self.layers.append(quantize(nn.TransformerEncoderLayer(64, 4, 128, batch_first=True)))

    def forward(self, x):
        for layer in self.layers:
            x = layer(x)
        return x


@pytest.mark.parametrize("entry", [qfx.quantize, qfx.quantize_compile])
@pytest.mark.parametrize("saved", ["float", "quantized"])
def test_layers_quantized_on_meta_during_init(saved, entry):
    original, x = QuantizedDuringInit(lambda layer: layer).eval(), torch.randn(2, 5, 64)
    expected = qfx.quantize(copy.deepcopy(original))
    with torch.device("meta"):
        model = QuantizedDuringInit(entry).eval()
    with pytest.raises(qfx.QfxError, match=r"layers\.0\.self_attn\.in_proj_weight is empty"):
        model(x)
    model.load_state_dict((original if saved == "float" else expected).state_dict(), assign=True)
    assert_near(model(x), create_reference(expected)(x), get_tolerance())
    assert_all_fused(qfx.explain(model, x))


@pytest.mark.parametrize("entry", [qfx.quantize, qfx.quantize_compile])
def test_nllb_moe_in_float16_with_five_beams(entry):
    model, inputs = ARCHITECTURES["nllb_moe"].build()
    reference = create_reference(entry(model.half(), "int4", activations="exact"))
    assert {weight.dtype for weight in model.parameters()} == {torch.float16}
    options = {"num_beams": 5, "max_new_tokens": 3, "output_logits": True, "return_dict_in_generate": True}
    actual, expected = (module.generate(inputs["input_ids"], **options) for module in (model, reference))
    assert_near(actual.logits[0], expected.logits[0], 1e-2)
    assert_near(model(**inputs).logits, reference(**inputs).logits, 1e-2)
    for name, status in get_statuses(qfx.explain(model, **inputs)).items():
        assert status == "float" if "router" in name else status in ("fused", "unused")


@pytest.mark.parametrize("kernels", KERNEL_BACKENDS)
@pytest.mark.parametrize("bias", [False, True])
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize("format", ["int4", "int8"])
def test_every_batch_row_of_a_3d_input(format, dtype, bias, kernels):
    device = get_test_device(kernels)
    layer, x = nn.Linear(512, 64, bias, device, dtype), torch.randn(4, 3, 512).to(device, dtype)
    can_compile = kernels != "triton" or device != "cpu"  # the emitted Triton source has tests of its own
    for entry in (qfx.quantize, qfx.quantize_compile) if can_compile and bias else (qfx.quantize,):
        entry(layer, format, group_size=64, kernels=kernels)
        batched, expected = layer(x), create_reference(layer)(x)
        for row in range(4):
            assert_near(batched[row], layer(x[row : row + 1])[0], get_tolerance(dtype=dtype, rounds_activations=False))
            assert_near(batched[row], expected[row], get_tolerance(format, dtype))
