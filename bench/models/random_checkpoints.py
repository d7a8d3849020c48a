"""Writes checkpoints with random weights, so that a model shape can be timed without a download."""

import pathlib
import tempfile

import torch
import transformers


def save_llama(sizes, output_directory):
    _save_random_model(transformers.LlamaConfig(tie_word_embeddings=True, **sizes), output_directory)


def save_deeper_model(checkpoint, depth_multiplier, output_directory):
    config = transformers.AutoConfig.from_pretrained(checkpoint)
    config.num_hidden_layers *= depth_multiplier
    if getattr(config, "layer_types", None):
        config.layer_types *= depth_multiplier
    _save_random_model(config, output_directory)


def _save_random_model(config, output_directory):
    torch.manual_seed(0)
    with tempfile.TemporaryDirectory(dir=output_directory.parent) as temporary_directory:
        temporary_path = pathlib.Path(temporary_directory, output_directory.name)
        transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).save_pretrained(temporary_path)
        temporary_path.replace(output_directory)
