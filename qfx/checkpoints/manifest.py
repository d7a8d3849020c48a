"""qfx's checkpoint format, as docs/checkpoints.md specifies it: tensors, and a JSON manifest in each file's header."""

import collections
import hashlib
import itertools
import json
import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Self

import torch

from ..errors import QfxError
from ..formats import FORMATS, InnerTensors, WeightSpec
from ..formats.importing import E8M0_NAN, has_e4m3_nan
from ..kernels import PackedWeightSpec
from ..tensor import QuantizedTensor
from ..tensor.serialization import create_validated_weight
from .files import CheckpointFiles
from .state_dict import StateDictEntry

FORMAT_VERSION = 1
QUANT_METHOD = "qfx"  # in config.json's quantization_config
_MANIFEST_KEY, _CHECKSUM_KEY, _DIGEST_KEY = "qfx", "qfx_sha256", "qfx_save"  # in each file's metadata
_DIGEST_SAMPLE_SIZE = 256  # elements of each tensor
# The container type and the element type of each manifest field.
_FIELD_TYPES = {
    "weights": (dict, dict), "plain": (list, str), "tied": (dict, str), "buffers": (list, str), "notes": (dict, str),
}  # fmt: skip
_MALFORMED_ENTRY_ERRORS = (LookupError, TypeError, ValueError, ArithmeticError, AttributeError, RuntimeError)


@dataclass(frozen=True)
class Manifest:
    """The names in `_FIELD_TYPES` are stored in the files."""

    weights: dict[str, dict[str, Any]] = field(default_factory=dict)  # an entry for each quantized weight
    plain: list[str] = field(default_factory=list)  # the other stored tensors
    tied: dict[str, str] = field(default_factory=dict)  # maps an alias to the name under which it is stored
    buffers: list[str] = field(default_factory=list)  # non-persistent buffers
    notes: dict[str, str] = field(default_factory=dict)  # skip reasons
    is_verified: bool = False  # whether a stored checksum shows that the manifest is as qfx wrote it

    def add_tensor(self, name: str, tensor: torch.Tensor) -> dict[str, torch.Tensor]:
        """Records `tensor`, and returns the plain tensors to store for it, by key."""
        if not isinstance(tensor, QuantizedTensor):
            self.plain.append(name)
            return {name: tensor}
        self.weights[name] = {
            "spec": tensor.packing.spec.to_stored(),
            "shape": tuple(tensor.shape),
            "stride": tensor.stride(),
            "offset": tensor.storage_offset(),
            "activations": tensor.packing.activations,
        }
        # No quantized weight is 1-D, so a loader that does not know qfx fails with a shape mismatch on this marker.
        stored = {name: torch.tensor(list(b"qfx"), dtype=torch.uint8, device="cpu")}
        return stored | {_get_key(name, inner_name): values for inner_name, values in tensor.unpack_canonical().items()}

    def to_metadata(self, tensors: Mapping[str, torch.Tensor]) -> dict[str, str]:
        """Returns the safetensors metadata. Its digest of `tensors` distinguishes shards of different saves."""
        digest = hashlib.sha256()
        for tensor in tensors.values():
            sample = tensor.flatten()[:: max(tensor.numel() // _DIGEST_SAMPLE_SIZE, 1)]
            digest.update(sample.clone(memory_format=torch.contiguous_format).view(torch.uint8).numpy().tobytes())
        fields = {name: getattr(self, name) for name in _FIELD_TYPES}
        text = json.dumps({"version": FORMAT_VERSION, **fields}, separators=(",", ":"))
        return {"format": "pt", _MANIFEST_KEY: text, _CHECKSUM_KEY: _hash_text(text), _DIGEST_KEY: digest.hexdigest()}

    @classmethod
    def from_files(cls, files: CheckpointFiles) -> Self | None:
        """Returns the validated manifest, or None if qfx did not write `files`."""
        texts = files.get_metadata(_MANIFEST_KEY)
        _check_same_save(_MANIFEST_KEY, texts)
        _check_same_save(_DIGEST_KEY, {path: text for path, text in files.get_metadata(_DIGEST_KEY).items() if text})
        if (text := texts[path := files.paths[0]]) is None:
            if key := next((key for key in files if key.endswith(_get_key("", "codes"))), None):
                raise files.create_error(key, f"is quantized, but the file has lost its {_MANIFEST_KEY!r} metadata")
            return None
        try:
            fields = json.loads(text)
            check_format_version(fields.pop("version", None), path)
        except (ValueError, RecursionError, TypeError, AttributeError):
            raise QfxError(f"{path} is corrupt: its {_MANIFEST_KEY!r} metadata is not a JSON object") from None
        for name in sorted(fields.keys() | _FIELD_TYPES.keys()):
            if name not in _FIELD_TYPES or not _has_types(fields.get(name), *_FIELD_TYPES[name]):
                raise QfxError(f"{path} is corrupt: {name!r:.80} in its manifest is missing or malformed")
        if (checksum := files.get_metadata(_CHECKSUM_KEY)[path]) not in (None, _hash_text(text)):
            raise QfxError(f"{path} is corrupt: its manifest does not match its {_CHECKSUM_KEY!r} metadata")
        manifest = cls(**fields, is_verified=checksum is not None)
        stored_names = dict.fromkeys((*manifest.weights, *manifest.plain))
        for name in stored_names:
            if name not in files:
                raise files.create_error(name, "is missing")
        for alias, name in manifest.tied.items():
            if name not in stored_names or alias in files:
                raise files.create_error(alias, f"cannot be tied to {name:.200}, as the manifest says")
        return manifest


class StoredWeight:
    """A quantized weight in a qfx checkpoint. The constructor validates its manifest entry and its tensors' shapes."""

    def __init__(self, files: CheckpointFiles, name: str, entry: Mapping[str, Any]) -> None:
        self.files, self.name, self.entry = files, name, entry
        try:
            self.spec = spec = WeightSpec.from_stored(entry["spec"])
            if not spec.is_valid:
                raise ValueError("its spec is not valid")
            self.shape, self.stride, self.offset = tuple(entry["shape"]), tuple(entry["stride"]), entry["offset"]
            if any(type(value) is not int or value < 0 for value in (*self.shape, *self.stride, self.offset)):
                raise ValueError("its shape, stride and offset must be non-negative integers")
        except _MALFORMED_ENTRY_ERRORS as error:
            raise self._create_entry_error(error) from None
        self.keys = [name]
        for inner_name in spec.inner_tensor_names:
            self.keys.append(key := _get_key(name, inner_name))
            if key not in files:
                raise files.create_error(key, "is missing")
            if (shape := files.headers[key].shape) != (expected := spec.get_canonical_shape(inner_name)):
                raise files.create_error(key, f"has shape {shape}, but its spec requires {expected}")
        self._create_weight(PackedWeightSpec(spec, "reference").create_empty_tensors(torch.device("meta")))

    def check_view(self, target: StateDictEntry) -> None:
        """Rejects strides that repeat or scramble the matrix's elements. Any in-bounds strides would load."""
        axes = sorted((stride, size) for stride, size in zip(self.stride, self.shape, strict=True) if size > 1)
        spans = itertools.accumulate((stride * (size - 1) for stride, size in axes), initial=0)
        is_valid = all(stride > span for (stride, _), span in zip(axes, spans, strict=False))
        if self.shape == target.tensor.shape and math.prod(self.shape) == math.prod(self.spec.shape):
            # The whole matrix: some axes span K, and the others are in order. The module's type may show which.
            all_axes = range(len(self.shape))
            subsets = (subset for count in all_axes for subset in itertools.permutations(all_axes, count + 1))
            known = [ref.usage.input_axes for ref in target.refs if ref.usage and ref.usage.input_axes]
            is_valid &= any(
                all(
                    size == 1 or actual == expected
                    for size, actual, expected in zip(self.shape, self.stride, stride, strict=True)
                )
                for stride in map(target.get_matrix_stride, self._filter_axes(known) or self._filter_axes(subsets))
            )
        if not is_valid:
            problem = f"has stride {self.stride}, which does not map its {self.spec.shape} matrix to shape {self.shape}"
            raise self.files.create_error(self.name, problem)

    def _filter_axes(self, candidates: Iterable[tuple[int, ...]]) -> list[tuple[int, ...]]:
        """Returns the `candidates` whose axes span the matrix's K columns."""
        return [axes for axes in candidates if math.prod(self.shape[axis] for axis in axes) == self.spec.column_count]

    def read(self) -> QuantizedTensor:
        """Returns the weight in the canonical layout. Its inner tensors may share memory with the files."""
        inner_tensors = {}
        for inner_name in self.spec.inner_tensor_names:
            key = _get_key(self.name, inner_name)
            inner_tensors[inner_name] = values = self.files.read(key, allow_mmap=True)
            if values.dtype != (expected := self.spec.get_tensor_dtype(inner_name)):
                raise self.files.create_error(key, f"is {values.dtype}, but its spec requires {expected}")
            if values.is_floating_point() and not torch.stack(values.aminmax()).isfinite().all():
                raise self.files.create_error(key, "holds NaN or inf")
            is_nan_scale = inner_name == "scales" and self.spec.scale_type == "e8m0" and values.amax() == E8M0_NAN
            if is_nan_scale or (inner_name == "codes" and self.spec.format_name == "fp8" and has_e4m3_nan(values)):
                raise self.files.create_error(key, "holds NaN")
        return self._create_weight(inner_tensors)

    def _create_weight(self, inner_tensors: InnerTensors) -> QuantizedTensor:
        view = self.shape, self.stride, self.offset
        try:
            return create_validated_weight(
                QuantizedTensor, self.name, self.spec, inner_tensors, view, "reference", self.entry["activations"]
            )
        except _MALFORMED_ENTRY_ERRORS as error:
            raise self._create_entry_error(error) from None

    def _create_entry_error(self, error: Exception) -> QfxError:
        detail = "" if isinstance(error, QfxError) else f" ({type(error).__name__}: {error!s:.200})"
        return self.files.create_error(self.name, f"has a manifest entry that is corrupt, or from a later qfx{detail}")


def check_format_version(version: Any, source: object) -> None:
    if type(version) is not int or not 1 <= version <= FORMAT_VERSION:
        advice = "; upgrade qfx to open it" if type(version) is int and version > FORMAT_VERSION else ""
        raise QfxError(f"{source} has format version {version!r:.40}, but qfx reads version {FORMAT_VERSION}{advice}")


def create_quantization_config(format_names: Iterable[str]) -> dict[str, Any]:
    """Returns config.json's `quantization_config`. It names only the most common format; the manifest has the rest."""
    names = [name for name, _ in collections.Counter(format_names).most_common(1) if name in FORMATS]
    return {"quant_method": QUANT_METHOD, "version": FORMAT_VERSION} | ({"format": names[0]} if names else {})


def is_qfx_config(quantization_config: Any) -> bool:
    return isinstance(quantization_config, dict) and quantization_config.get("quant_method") == QUANT_METHOD


def _hash_text(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()


def _get_key(weight_name: str, inner_name: str) -> str:
    return f"{weight_name}.qfx.{inner_name}"


def _check_same_save(metadata_key: str, texts: Mapping[Path, str | None]) -> None:
    for first, second in itertools.pairwise(texts):
        if texts[first] != texts[second]:
            raise QfxError(f"{second} and {first.name} are not from the same save: their {metadata_key!r} differs")


def _has_types(value: Any, container_type: Any, element_type: type) -> bool:
    elements = value.values() if isinstance(value, dict) else value
    return isinstance(value, container_type) and all(isinstance(element, element_type) for element in elements)
