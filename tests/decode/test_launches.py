"""The replayed step on the Triton kernels, which run in the interpreter if there is no GPU."""

import torch

import qfx
from tests.decode.models import create_float_model, create_prompt, generate_same_tokens, generate_with_logits
from tests.helpers import TRITON_DEVICE, assert_near, create_reference, needs_triton
from tools.gpu_emulation.launches import parse_launches


@needs_triton
def test_a_llama_block_is_six_launches_at_every_length(counts):
    model = qfx.quantize_compile(create_float_model().to(TRITON_DEVICE, torch.bfloat16), kernels="triton")
    reference = create_reference(model).float()
    for length in (3, 40):
        inputs = create_prompt(length=length)
        output = generate_with_logits(model, inputs, max_new_tokens=3)
        expected = generate_same_tokens(reference, inputs, output)
        assert_near(torch.stack(output.logits), torch.stack(expected.logits), 0.03)
    assert (counts.captures, counts.replays) == (1, 4)  # so every length had the same launches on the same buffers

    _, decode_graph = qfx.explain(model, run=lambda: model.generate(**create_prompt(), max_new_tokens=2)).graphs
    names = ["template" if name.startswith("triton_tem_") else name for name in parse_launches(decode_graph.code)]
    # decode_attention is two launches, and writes the new token into the cache in place.
    assert names == ["template", "torch.ops.qfx.decode_attention.default", "template", "template", "template"]
