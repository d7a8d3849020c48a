"""Finds and copies a model's files other than its weights, such as its license and sentence-transformers modules."""

import fnmatch
import os
import shutil
import stat
from collections.abc import Iterator
from pathlib import Path

import huggingface_hub

from qfx.checkpoints.files import INDEX_NAME, read_json
from qfx.checkpoints.reader import QUANTIZE_CONFIG_NAMES
from qfx.errors import QfxError, get_first_line

from .checkpoint import Checkpoint

# Patterns of paths relative to the model's directory, in which `*` also matches `/`.
_EXCLUDED_PATTERNS = (
    # The weights that the new checkpoint replaces, and the configs that describe their quantization.
    "model.safetensors*", "model.*.safetensors", "model-*-of-*.safetensors", "pytorch_model*.bin",
    "pytorch_model.bin.index*.json", *QUANTIZE_CONFIG_NAMES, "hf_quant_config.json",
    # The same weights for other runtimes.
    "tf_model*.h5*", "flax_model*.msgpack*", "rust_model.ot", "consolidated*.safetensors*", "consolidated*.pth",
    "original/*.pth", "original/*.safetensors*", "model*.onnx*", "*.gguf", "onnx/*", "openvino/*", "coreml/*",
    # The state of tools.
    "checkpoint-[0-9]*/*", ".git", ".git/*", ".cache/*", ".qfx-*",
)  # fmt: skip


def find_other_files(checkpoint: Checkpoint, revision: str | None) -> dict[str, Path]:
    """Returns the local path of each file to copy, by its relative path. A Hub model's files are downloaded."""
    patterns = list(_EXCLUDED_PATTERNS)
    if weights_name := getattr(checkpoint.config, "transformers_weights", None):
        patterns.append(weights_name)
    if index_path := checkpoint.find_file(INDEX_NAME):
        weight_map = read_json(Path(index_path)).get("weight_map")
        patterns += set(map(str, weight_map.values())) if isinstance(weight_map, dict) else ()
    directory = checkpoint.name
    if not os.path.isdir(directory):
        try:
            directory = huggingface_hub.snapshot_download(checkpoint.name, revision=revision, ignore_patterns=patterns)
        except OSError as error:
            raise QfxError(f"cannot download the files of {checkpoint.name}: {get_first_line(error)}") from error
    return dict(_iterate_files(Path(directory), "", patterns, ()))


def _iterate_files(
    directory: Path, prefix: str, patterns: list[str], ancestors: tuple[Path, ...]
) -> Iterator[tuple[str, Path]]:
    """Follows symbolic links, of which the Hub's cache consists, except those that lead back to an ancestor."""
    ancestors = (*ancestors, directory.resolve())
    for path in sorted(directory.iterdir()):
        name = prefix + path.name + ("/" if path.is_dir() else "")
        if any(fnmatch.fnmatchcase(name, pattern) for pattern in patterns):
            continue
        if path.is_file():
            yield name, path
        elif path.is_dir() and not any(ancestor.is_relative_to(path.resolve()) for ancestor in ancestors):
            yield from _iterate_files(path, name, patterns, ancestors)


def copy_files(paths: dict[str, Path], output_directory: Path) -> None:
    """A copy has its source's permissions, except that its owner can write to it."""
    for name, path in paths.items():
        destination = output_directory / name
        destination.parent.mkdir(parents=True, exist_ok=True)
        destination.touch(0o600)  # private until it has the source's permissions
        shutil.copyfile(path, destination)
        destination.chmod(path.stat().st_mode & 0o755 | stat.S_IWUSR)
