"""Tiny models with random weights, and a comparison of their generated logits with the reference model's."""

import torch
import transformers

import qfx
from tests.helpers import TRITON_DEVICE, assert_near, create_reference

SIZES = {"vocab_size": 128, "hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 2}
SIZES |= {"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 16, "initializer_range": 0.1}
TOKEN_IDS = {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": None}
TOLERANCE = 1e-3
NEW_TOKEN_COUNT = 6


def create_float_model(model_type="llama", **changes):
    config = transformers.AutoConfig.for_model(model_type, **SIZES | TOKEN_IDS | changes)
    return transformers.AutoModelForCausalLM.from_config(config).eval()


def quantize_model(model, **settings):
    # The reference kernels need no C++ build.
    return qfx.quantize_compile(
        model.to(TRITON_DEVICE), **{"kernels": "reference" if TRITON_DEVICE == "cpu" else "auto"} | settings
    )


def create_model(model_type="llama", **changes):
    return quantize_model(create_float_model(model_type, **changes))


def create_prompt(batch_size=1, length=5, padding_length=0):
    """The first row has `padding_length` padding tokens on its left."""
    input_ids = torch.randint(3, SIZES["vocab_size"], (batch_size, length), device=TRITON_DEVICE)
    input_ids[0, :padding_length] = 0
    return {"input_ids": input_ids, "attention_mask": (input_ids != 0).long()}


def generate_with_logits(model, inputs, **settings):
    defaults = {"max_new_tokens": NEW_TOKEN_COUNT, "output_logits": True, "return_dict_in_generate": True}
    return model.generate(**inputs, **defaults | settings)


def generate_same_tokens(reference, inputs, output, **settings):
    """Forces the tokens of `output`, since a near tie could make the two models diverge."""

    def force_token(input_ids, scores):
        return torch.zeros_like(scores).scatter_(1, output.sequences[:, input_ids.shape[1], None], 1)

    return generate_with_logits(
        reference, inputs, max_new_tokens=len(output.logits), logits_processor=[force_token], **settings
    )


def assert_same_logits(output, expected):
    for logits, expected_logits in zip(output.logits, expected.logits, strict=True):
        assert_near(logits, expected_logits, TOLERANCE)


def assert_matches_reference(model, inputs, reference=None, **settings):
    """Returns the outputs of the model and of the dequantized reference model."""
    reference = reference or create_reference(model)
    output = generate_with_logits(model, inputs, **settings)
    expected = generate_same_tokens(reference, inputs, output)
    assert_same_logits(output, expected)
    return output, expected


def assert_same_cache(cache, expected):
    assert type(cache) is type(expected)
    if isinstance(cache, transformers.EncoderDecoderCache):
        assert_same_cache(cache.self_attention_cache, expected.self_attention_cache)
        assert_same_cache(cache.cross_attention_cache, expected.cross_attention_cache)
        return
    for layer, expected_layer in zip(cache.layers, expected.layers, strict=True):
        assert type(layer) is type(expected_layer)
        assert layer.get_seq_length() == expected_layer.get_seq_length()
        for name in ("keys", "values", "conv_states", "recurrent_states"):
            actual_state, expected_state = getattr(layer, name, None), getattr(expected_layer, name, None)
            torch.testing.assert_close(actual_state, expected_state, rtol=0.02, atol=0.02)


def explain_decode_steps(model, inputs, **settings):
    return qfx.explain(model, run=lambda: model.generate(**inputs, max_new_tokens=3, **settings)).decode_steps
