"""Small language models with random weights, so that nothing is downloaded."""

import torch
import transformers

from tests.helpers import assert_near, get_tolerance

SMALL_CONFIG = {"vocab_size": 300, "hidden_size": 64, "num_hidden_layers": 3, "num_attention_heads": 4}
GREEDY_OPTIONS = {"max_new_tokens": 4, "min_new_tokens": 4, "do_sample": False, "pad_token_id": 0}


def create_llama():
    config = transformers.LlamaConfig(**SMALL_CONFIG, intermediate_size=96, num_key_value_heads=2)
    return transformers.LlamaForCausalLM(config).eval()


def create_gpt2():
    return transformers.GPT2LMHeadModel(transformers.GPT2Config(**SMALL_CONFIG, bos_token_id=1, eos_token_id=2)).eval()


def assert_generates_as_reference(model, reference, ids, **options):
    """Compares teacher-forced logits, because a near tie can make the two models generate different tokens."""
    mask = options.get("attention_mask", torch.ones_like(ids))
    output = model.generate(ids, **GREEDY_OPTIONS, **options, output_logits=True, return_dict_in_generate=True)
    mask = torch.cat([mask, torch.ones(len(ids), 4, dtype=torch.long)], 1)
    positions = (mask.cumsum(1) - 1).clamp(min=0)
    expected = reference(output.sequences, attention_mask=mask, position_ids=positions).logits[:, -5:-1]
    assert_near(torch.stack(output.logits, 1), expected, get_tolerance())
