"""For each cache type, a replay gives the logits and the cache contents of the dequantized reference model."""

import pytest
import torch
import transformers

import qfx
from tests.decode.models import (
    NEW_TOKEN_COUNT,
    TOKEN_IDS,
    assert_matches_reference,
    assert_same_cache,
    create_model,
    create_prompt,
    generate_with_logits,
    quantize_model,
)
from tests.helpers import TRITON_DEVICE, create_reference

MIXED_LAYERS = {"sliding_window": 8, "layer_types": ["sliding_attention", "full_attention"]}
DECODERS = {
    "llama": ("llama", {}),
    "eager attention": ("llama", {"attn_implementation": "eager"}),
    "gpt2": ("gpt2", {}),
    "qwen3": ("qwen3", {}),
    "mistral": ("mistral", {"sliding_window": 8}),
    "mistral with a long window": ("mistral", {"sliding_window": 4096}),
    "gemma3": ("gemma3_text", MIXED_LAYERS),
    "qwen3_moe": ("qwen3_moe", {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 64}),
    "lfm2": ("lfm2", {"full_attn_idxs": [1]}),
    "qwen3_5": ("qwen3_5_text", {"layer_types": ["linear_attention", "full_attention"], "linear_num_value_heads": 16}),
}


def create_t5():
    sizes = {"vocab_size": 128, "d_model": 64, "d_kv": 16, "d_ff": 64, "num_layers": 2, "num_heads": 4}
    config = transformers.T5Config(**sizes, **TOKEN_IDS, decoder_start_token_id=1)
    return quantize_model(transformers.T5ForConditionalGeneration(config).eval())


def create_whisper():
    sizes = {"vocab_size": 128, "d_model": 64, "num_mel_bins": 8, "max_source_positions": 10, "init_std": 0.1}
    for name, size in {"layers": 2, "attention_heads": 4, "ffn_dim": 64}.items():
        sizes |= {f"encoder_{name}": size, f"decoder_{name}": size}
    config = transformers.WhisperConfig(**sizes, **TOKEN_IDS, decoder_start_token_id=1, begin_suppress_tokens=None)
    return quantize_model(transformers.WhisperForConditionalGeneration(config).eval())


@pytest.mark.parametrize("name", DECODERS)
def test_decoder_is_replayed(name, counts, eager_blocks):
    model_type, changes = DECODERS[name]
    model = create_model(model_type, **changes)
    reference = create_reference(model)
    # With a window of 8, the first prompt fills it while decoding, and the second exceeds it from the start.
    for inputs in (create_prompt(2, 5), create_prompt(2, 11, padding_length=7), create_prompt(2, 1)):
        output, expected = assert_matches_reference(model, inputs, reference)
        assert_same_cache(output.cache, expected.cache)
    assert counts.replays == 3 * (NEW_TOKEN_COUNT - 1)
    assert counts.captures <= 2  # a padded batch has position_ids for each row


def test_t5_is_replayed(counts, eager_blocks):
    model = create_t5()
    for inputs in (create_prompt(2, 5), create_prompt(2, 5, 3), create_prompt(2, 5, 1), create_prompt(2, 7)):
        output, expected = assert_matches_reference(model, inputs)
        assert_same_cache(output.cache, expected.cache)
    assert counts.replays == 4 * (NEW_TOKEN_COUNT - 1)


def test_whisper_is_replayed(counts, eager_blocks):
    model = create_whisper()
    for _ in range(2):
        assert_matches_reference(model, {"input_features": torch.randn(2, 8, 20, device=TRITON_DEVICE)})
    assert (counts.captures, counts.replays) == (1, 2 * (NEW_TOKEN_COUNT - 1))


def test_compiled_blocks_need_one_prefill_graph_and_one_decode_graph(counts):
    model = create_model(num_hidden_layers=3)
    assert_matches_reference(model, create_prompt())
    with torch.compiler.set_stance("fail_on_recompile"):
        assert_matches_reference(model, create_prompt(length=300))
    assert (counts.captures, counts.replays) == (2, 2 * (NEW_TOKEN_COUNT - 1))

    report = qfx.explain(model, run=lambda: generate_with_logits(model, create_prompt()))
    assert len(report.graphs) == 2
    assert report.decode_steps == ("replayed",)
    assert "decode step: replayed" in str(report)
    assert all(layer.status != "unused" for layer in report.layers)
