"""transformers' Llama-3.1-8B with random weights, and the `generate()` workloads that run on it."""

from dataclasses import dataclass

import torch

LAYER_COUNT = 32

_LLAMA_8B_SIZES = {
    "vocab_size": 128256,
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
}
# The interpreter's time grows with the number of weight rows.
_REHEARSAL_SIZES = {
    "vocab_size": 32,
    "hidden_size": 32,
    "intermediate_size": 32,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
}
_ROPE_PARAMETERS = {
    "rope_type": "llama3",
    "rope_theta": 500000.0,
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 8192,
}


@dataclass(frozen=True)
class Workload:
    batch_size: int
    prompt_length: int
    new_token_count: int  # 1 measures the prefill; more measure the decode steps


WORKLOADS = {
    "decode": Workload(1, 128, 256),
    "prefill": Workload(1, 2048, 1),
    "decode-batch8": Workload(8, 128, 128),
    "decode-long": Workload(1, 4000, 128),
}
REHEARSAL_WORKLOADS = {
    "decode": Workload(1, 4, 6),
    "prefill": Workload(1, 12, 1),
    "decode-batch8": Workload(2, 4, 6),
    "decode-long": Workload(1, 12, 6),
}


def build_llama(layer_count, device):
    """Returns a bfloat16 model, initialized on `device`. On a CPU it has the tiny sizes of `--rehearse`."""
    import transformers

    config = transformers.LlamaConfig(
        **(_REHEARSAL_SIZES if device == "cpu" else _LLAMA_8B_SIZES),
        num_hidden_layers=layer_count,
        max_position_embeddings=131072,
        rms_norm_eps=1e-5,
        rope_parameters=dict(_ROPE_PARAMETERS),
        tie_word_embeddings=False,
    )
    torch.manual_seed(0)
    with torch.device(device):
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    # generate() checks for the end token after each step, as with a trained model, and never finds this one.
    model.generation_config.eos_token_id, model.generation_config.pad_token_id = config.vocab_size, 0
    return model.eval().requires_grad_(False)
