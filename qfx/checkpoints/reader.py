"""Presents any checkpoint, whether float, qfx's or third-party, as one tensor for each name."""

import contextlib
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

import torch

from ..errors import QfxError
from ..formats.importing import CanonicalWeight
from ..kernels import PackedWeightSpec
from ..tensor import QuantizedTensor
from .files import CheckpointFiles, read_json
from .importers import find_weights
from .importers.base import ThirdPartyWeight, is_activation_key
from .manifest import Manifest, StoredWeight, is_qfx_config
from .state_dict import StateDictEntry

QUANTIZE_CONFIG_NAMES = ("quantize_config.json", "quant_config.json")  # written by AutoGPTQ and AutoAWQ


class CheckpointReader:
    """A *key* identifies a tensor in the files, and a *name* a tensor of the float model.

    A quantized weight has one name and several keys. `get_third_party_config` is called only if there is no manifest.
    """

    def __init__(self, paths: Iterable[Path], get_third_party_config: Callable[[], Any]) -> None:
        self.files = files = CheckpointFiles(paths)
        manifest = Manifest.from_files(files)
        self.has_manifest, self.manifest = manifest is not None, manifest or Manifest()
        self.quantized_weights: dict[str, Any] = {  # StoredWeight or ThirdPartyWeight
            name: StoredWeight(files, name, entry) for name, entry in self.manifest.weights.items()
        }
        config = None if manifest else get_third_party_config()
        self._has_third_party_config = config is not None
        if manifest is None:
            with self._add_file_to_errors():
                self.quantized_weights = find_weights(files, config)
        quantized_keys = {key for weight in self.quantized_weights.values() for key in weight.keys}
        self.names = [*self.quantized_weights, *(key for key in files if key not in quantized_keys)]
        for name in self.quantized_weights:
            if name in files and name not in quantized_keys:
                raise files.create_error(name, "is stored twice, in float and quantized")

    def get_keys(self, name: str) -> list[str]:
        return self.quantized_weights[name].keys if name in self.quantized_weights else [name]

    def get_shape(self, name: str) -> tuple[int, ...] | None:
        """Returns None for a third-party weight, whose shape is validated when it is read."""
        if name not in self.quantized_weights:
            return self.files.headers[name].shape
        return self.quantized_weights[name].shape if self.has_manifest else None

    def is_ignorable(self, name: str) -> bool:
        """Detects a tensor that a model need not have: an activation scale, or an all-zero bias, as AutoGPTQ writes."""
        if name in self.quantized_weights:
            return False
        if self._has_third_party_config and is_activation_key(name):
            return True
        weight_name = f"{name.removesuffix('bias')}weight"
        has_weight = weight_name in self.quantized_weights or weight_name in self.files
        return name.endswith(".bias") and has_weight and not self.files[name].float().any()

    def read(self, name: str, target: StateDictEntry) -> torch.Tensor:
        """Returns a CPU tensor that may share memory with the files. A quantized one is in the canonical layout."""
        if name not in self.quantized_weights:
            return self.files.read(name, allow_mmap=True)
        weight, shape = self.quantized_weights[name], tuple(target.tensor.shape)
        if not isinstance(weight, ThirdPartyWeight):
            if not self.manifest.is_verified:
                weight.check_view(target)
            return weight.read()
        is_square_k_by_n = target.input_axes == (len(shape) - 2,) and shape[-1] == shape[-2]
        if weight.may_be_transposed and is_square_k_by_n:
            problem = f"could be stored as [N, K] or as [K, N], since the model's {shape} weight is [K, N] and square"
            raise self.create_error(name, problem)
        return wrap_matrix(self.import_matrix(name, target.matrix_shape), target)

    def import_matrix(self, name: str, shape: tuple[int, int]) -> CanonicalWeight:
        with self._add_file_to_errors(), torch.device("cpu"):
            return self.quantized_weights[name].read(shape)

    def create_error(self, name: str, problem: str) -> QfxError:
        return self.files.create_error(name if name in self.files else self.get_keys(name)[0], problem)

    @contextlib.contextmanager
    def _add_file_to_errors(self) -> Iterator[None]:
        try:
            yield
        except QfxError as error:
            key, _, problem = str(error).partition(" ")  # an importer's error about a tensor starts with its key
            raise self.files.create_error(key, problem) from None


def wrap_matrix(matrix: CanonicalWeight, target: StateDictEntry) -> QuantizedTensor:
    """Returns the [N, K] `matrix` as a tensor of `target`'s shape, whose input axes span K."""
    (spec, inner_tensors), shape, stride = matrix, target.tensor.shape, target.get_matrix_stride(target.input_axes)
    packed_spec = PackedWeightSpec(spec, "reference")
    return QuantizedTensor.from_inner_tensors(inner_tensors, packed_spec, torch.float32, shape, stride)


def read_third_party_config(directory: Path) -> Any:
    """Returns the quantization config that another library wrote in `directory`, or None."""
    if (directory / "config.json").is_file():
        model_config = read_json(directory / "config.json")
        for section in (model_config, model_config.get("text_config")):
            if isinstance(section, dict) and (config := section.get("quantization_config")) is not None:
                return None if is_qfx_config(config) else config
    return next((read_json(directory / name) for name in QUANTIZE_CONFIG_NAMES if (directory / name).is_file()), None)
