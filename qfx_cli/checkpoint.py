"""Loads the config, tokenizer and model of the checkpoint that a MODEL argument names."""

import contextlib
import copy
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
import transformers

from qfx.api import dequantize, from_pretrained
from qfx.checkpoints.atomic import finish_interrupted_save
from qfx.errors import QfxError, get_first_line
from qfx.integrations.transformers.pretrained import find_checkpoint_file, load_auto_config, split_quantization_config
from qfx.quantization.pipeline import resolve_device

from .terminal import show_step, show_timer

_MODEL_OPTIONS = (
    "format", "group_size", "double_quant", "bits", "skip", "overrides", "calibration",
    "dtype", "disable", "kernels", "activations",
)  # fmt: skip
# If none of these exists, transformers may return a tokenizer with an empty vocabulary.
_TOKENIZER_FILES = ("tokenizer_config.json", "tokenizer.json", "tokenizer.model", "vocab.json", "vocab.txt")


class Checkpoint:
    """A Hub name or directory, with the parsed arguments. Reads the config at once, so that a wrong name fails fast."""

    def __init__(self, name: str, arguments: dict[str, Any]) -> None:
        self.name, self._revision = name, arguments.get("revision")
        # Without an explicit trust_remote_code, transformers prompts on standard input.
        self._hub_options: dict[str, Any] = {"trust_remote_code": False}
        self._hub_options |= {key: arguments[key] for key in ("revision", "trust_remote_code") if key in arguments}
        self._model_options = {key: arguments[key] for key in _MODEL_OPTIONS if key in arguments}
        if "overrides" in arguments:
            self._model_options["overrides"] = dict(arguments["overrides"])
        self.device = resolve_device(arguments.get("device", "cuda" if torch.cuda.is_available() else "cpu"))
        with show_timer(f"Finding {name}"), self._translate_errors("config"):
            finish_interrupted_save(Path(name))
            self.config = load_auto_config(name, **self._hub_options)

    def find_file(self, filename: str) -> str | None:
        """Returns the local path of `filename`, or None if the checkpoint has no such file."""
        return find_checkpoint_file(self.name, filename, revision=self._revision)

    def is_quantized(self) -> bool:
        return split_quantization_config(self.name, self.config, revision=self._revision)[1] is not None

    def load_tokenizer(self) -> Any:
        """Returns the tokenizer, or None if the checkpoint has none."""
        with show_timer("Reading the tokenizer"), self._translate_errors("tokenizer"):
            if any(map(self.find_file, _TOKENIZER_FILES)):
                return transformers.AutoTokenizer.from_pretrained(self.name, config=self.config, **self._hub_options)
            return None

    def load_model(self) -> Any:
        with show_step(f"Loading {self.name}" if self.is_quantized() else f"Loading and quantizing {self.name}"):
            return from_pretrained(self.name, device=self.device, **self._model_options, **self._hub_options)

    def load_float_model(self, model: Any) -> Any:
        """Returns a float model with the class and dtype of `model`. A quantized checkpoint dequantizes a copy."""
        with show_step(f"Loading {self.name} in float"), self._translate_errors("weights"):
            if self.is_quantized():
                return dequantize(copy.deepcopy(model))
            options = {"config": self.config, "dtype": model.dtype, "revision": self._revision or "main"}
            options["generation_config"] = getattr(model, "generation_config", None)
            return type(model).from_pretrained(self.name, **options).to(self.device)

    @contextlib.contextmanager
    def _translate_errors(self, component: str) -> Iterator[None]:
        try:
            yield
        except (OSError, ValueError) as error:
            if "trust_remote_code" in str(error):
                raise QfxError(f"{self.name} contains custom code; pass --trust-remote-code to run it") from error
            reason = get_first_line(error) or type(error).__name__
            if component == "config" and isinstance(error, OSError) and not os.path.isdir(self.name):
                raise QfxError(f"{self.name} is not a directory, and the Hub lookup failed: {reason}") from error
            raise QfxError(f"cannot read the {component} of {self.name}: {reason}") from error
