"""Generated model files, which are cached between runs in the user's cache directory."""

import hashlib
import os
import pathlib

from ..common.worker import Worker

RANDOM_LLAMA_1B = "random-llama-1b"  # Llama-3.2-1B's shape
RANDOM_LLAMA_SIZES = {
    RANDOM_LLAMA_1B: {
        "vocab_size": 128256,
        "hidden_size": 2048,
        "intermediate_size": 8192,
        "num_hidden_layers": 16,
        "num_attention_heads": 32,
        "num_key_value_heads": 8,
        "max_position_embeddings": 131072,
    },
}
GGUF_TYPES = ("Q4_0", "Q8_0")


def get_cache_directory():
    return pathlib.Path(os.environ.get("XDG_CACHE_HOME") or pathlib.Path.home() / ".cache", "qfx-bench")


def ensure_checkpoint(model_id):
    """Returns the argument for `from_pretrained`. Writes a random-weight model's checkpoint if it is not cached."""
    if model_id not in RANDOM_LLAMA_SIZES:
        return model_id
    directory = _get_cache_path(model_id, "")
    _create_if_missing(directory, "random_checkpoints:save_llama", RANDOM_LLAMA_SIZES[model_id], directory)
    return str(directory)


def ensure_deeper_checkpoint(model_id, depth_multiplier):
    """Returns the directory of a random-weight model with `depth_multiplier` times the layers of `model_id`."""
    directory = _get_cache_path(model_id, f"-{depth_multiplier}x-layers")
    arguments = ensure_checkpoint(model_id), depth_multiplier, directory
    _create_if_missing(directory, "random_checkpoints:save_deeper_model", *arguments)
    return str(directory)


def ensure_gguf_file(model_id, gguf_type):
    paths_by_type = {name: _get_cache_path(model_id, f"-{name}.gguf") for name in GGUF_TYPES}
    path = paths_by_type[gguf_type]
    _create_if_missing(path, "gguf_conversion:convert_checkpoint", ensure_checkpoint(model_id), paths_by_type)
    return path


def _get_cache_path(model_id, suffix):
    # The key includes modification times, because a local directory may be rewritten under the same name.
    modification_times = sorted(file.stat().st_mtime_ns for file in pathlib.Path(model_id).glob("*"))
    key = repr((model_id, RANDOM_LLAMA_SIZES.get(model_id), modification_times))
    digest = hashlib.sha256(key.encode()).hexdigest()[:8]
    return get_cache_directory() / f"{pathlib.Path(model_id).name}-{digest}{suffix}"


def _create_if_missing(path, function_name, *arguments):
    """Calls `function_name` ("module:name") in a subprocess, whose exit releases the memory that it used."""
    if not path.exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        Worker(f"{__package__}.{function_name}", *arguments).close()
