"""Converts a transformers Llama checkpoint to quantized GGUF files for llama.cpp."""

import contextlib
import ctypes
import pathlib
import sys
import tempfile

import gguf
import llama_cpp
import torch
import transformers

from .llama_cpp_runner import InferenceContext, LlamaCppRunner
from .runner import create_token_ids

MAX_RELATIVE_ERROR = 0.02  # of the float16 file's logits, against the float32 model's


def convert_checkpoint(checkpoint, paths_by_type):
    """Writes one file per GGUF type in `paths_by_type`, with llama.cpp's own quantizer."""
    model = transformers.AutoModelForCausalLM.from_pretrained(checkpoint).requires_grad_(False)
    if model.config.model_type != "llama":
        raise ValueError(f"GGUF conversion requires model_type='llama', got {model.config.model_type!r}")
    with tempfile.TemporaryDirectory(dir=next(iter(paths_by_type.values())).parent) as temporary_directory:
        float16_path = pathlib.Path(temporary_directory, "float16.gguf")
        quantized_path = pathlib.Path(temporary_directory, "quantized.gguf")
        _write_float16_file(model, float16_path)
        _verify_logits(model, float16_path)
        for gguf_type, path in paths_by_type.items():
            parameters = llama_cpp.llama_model_quantize_default_params()
            parameters.ftype = getattr(llama_cpp, f"LLAMA_FTYPE_MOSTLY_{gguf_type}")
            if llama_cpp.llama_model_quantize(bytes(float16_path), bytes(quantized_path), ctypes.byref(parameters)):
                raise RuntimeError(f"llama_model_quantize failed for {gguf_type}")
            quantized_path.replace(path)


def _write_float16_file(model, path):
    config = model.config
    with contextlib.closing(gguf.GGUFWriter(path, "llama")) as writer:
        writer.add_vocab_size(config.vocab_size)
        writer.add_context_length(config.max_position_embeddings)
        writer.add_block_count(config.num_hidden_layers)
        writer.add_embedding_length(config.hidden_size)
        writer.add_feed_forward_length(config.intermediate_size)
        writer.add_head_count(config.num_attention_heads)
        writer.add_head_count_kv(config.num_key_value_heads)
        writer.add_key_length(config.head_dim)
        writer.add_value_length(config.head_dim)
        writer.add_rope_dimension_count(config.head_dim)
        writer.add_rope_freq_base(config.rope_parameters["rope_theta"])
        writer.add_layer_norm_rms_eps(config.rms_norm_eps)
        writer.add_tokenizer_model("none")
        name_map = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config.num_hidden_layers)
        for name, weight in model.named_parameters():  # omits a tied head, as llama.cpp expects
            if "q_proj" in name or "k_proj" in name:
                # transformers' RoPE pairs row i of a head with row i + head_dim / 2. llama.cpp's pairs adjacent rows.
                weight = weight.unflatten(0, (-1, 2, config.head_dim // 2)).transpose(1, 2).flatten(0, 2)
            tensor = weight.half() if weight.ndim == 2 else weight.float()
            writer.add_tensor(name_map.get_name(name, try_suffixes=(".weight", ".bias")), tensor.numpy())
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_tensors_to_file()


def _verify_logits(model, path):
    """Compares llama.cpp's logits with `model`'s, over several sequences and steps to cover the batching code too."""
    runner, token_ids, new_token_count = LlamaCppRunner(path, torch.get_num_threads()), create_token_ids(3, 16), 4
    runner.load_model()
    arguments = runner.model, runner.thread_count, *token_ids.shape, new_token_count
    with contextlib.closing(InferenceContext(*arguments, use_flash_attention=True)) as context:
        new_tokens, logits = map(torch.tensor, context.generate_tokens(token_ids, new_token_count))
    llama_cpp.llama_model_free(runner.model)
    expected = model.float()(torch.hstack([torch.tensor(token_ids), new_tokens[:, :-1]])).logits[:, -1]
    error = float((logits - expected).norm() / expected.norm())
    if not error < MAX_RELATIVE_ERROR:
        raise RuntimeError(f"llama.cpp's logits differ from the float model's by {error:.1%}")
    print(f"llama.cpp's logits are within {error:.2%} of the float model's.", file=sys.stderr)
