"""Finds a checkpoint's files, safetensors or pickled, and reads their tensors on demand."""

import contextlib
import json
import math
import mmap
import os
import pickle
import weakref
import zipfile
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import torch
from safetensors import SafetensorError, safe_open

from ..errors import QfxError
from .atomic import finish_interrupted_save

WEIGHTS_NAME = "model.safetensors"
INDEX_NAME = "model.safetensors.index.json"
_SEARCH_PATTERNS = (
    WEIGHTS_NAME, INDEX_NAME, "*.safetensors.index.json", "*.safetensors",
    "pytorch_model.bin", "pytorch_model.bin.index.json",
)  # fmt: skip
_MAX_HEADER_BYTES = 100_000_000  # safetensors' own limit
_MIN_MMAP_BYTES = 1 << 17
_MMAP_DTYPES = {"I32": torch.int32, "F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16}


class TensorHeader(NamedTuple):
    shape: tuple[int, ...]
    nbytes: int
    file_offset: int = 0
    dtype_name: str = ""


class CheckpointFiles(Mapping[str, torch.Tensor]):
    """The tensors of all shards, by key. `headers` describes them without reading any."""

    def __init__(self, paths: Iterable[Path]) -> None:
        self.paths = list(paths)
        self._files = {path: _open_file(path) for path in self.paths}
        self.headers = {key: header for file in self._files.values() for key, header in file.headers.items()}
        self._path_by_key: dict[str, Path] = {}
        for path, file in self._files.items():
            for key in file.headers:
                if self._path_by_key.setdefault(key, path) != path:
                    raise QfxError(f"{path}: {key} is also in {self._path_by_key[key].name}")

    def __getitem__(self, key: str) -> torch.Tensor:
        return self.read(key, allow_mmap=False)

    def __contains__(self, key: object) -> bool:
        return key in self.headers

    def __iter__(self) -> Iterator[str]:
        return iter(self.headers)

    def __len__(self) -> int:
        return len(self.headers)

    def read(self, key: str, allow_mmap: bool) -> torch.Tensor:
        """Returns a CPU tensor. With `allow_mmap`, it may share memory with the file, and must not be retained."""
        try:
            with torch.inference_mode(False), torch.device("cpu"):
                return self._files[self._path_by_key[key]].read(key, allow_mmap)
        except (SafetensorError, OSError, ValueError) as error:
            raise self.create_error(key, f"cannot be read: {error}") from None

    def get_metadata(self, field: str) -> dict[Path, str | None]:
        return {path: file.metadata.get(field) for path, file in self._files.items()}

    def create_error(self, key: str, problem: str) -> QfxError:
        """Returns an error that names the file with `key`, or the whole checkpoint if no file has it."""
        checkpoint_path = self.paths[0] if len(self.paths) == 1 else self.paths[0].parent
        return QfxError(f"{self._path_by_key.get(key, checkpoint_path)}: {key:.300} {problem}")


class _SafetensorsFile:
    """Copies or maps each tensor separately, since pages of a whole-file mapping stay resident once they are read."""

    def __init__(self, path: Path) -> None:
        self._file = path.open("rb")
        weakref.finalize(self, self._file.close)
        self._header_size = int.from_bytes(self._file.read(8), "little")
        try:
            self._reader = safe_open(path, "pt", backend="pread")
        except SafetensorError as error:
            raise QfxError(f"{path} is corrupt: {self._describe_corruption() or error!s:.500}") from None
        if not os.path.samestat(os.fstat(self._file.fileno()), path.stat()):
            raise QfxError(f"{path} was replaced while it was being opened; load it again")
        self.headers, self.metadata = self._read_headers(), self._reader.metadata() or {}

    def read(self, key: str, allow_mmap: bool) -> torch.Tensor:
        shape, nbytes, offset, dtype_name = self.headers[key]
        dtype = _MMAP_DTYPES.get(dtype_name)
        if not (allow_mmap and dtype and nbytes >= _MIN_MMAP_BYTES and offset % dtype.itemsize == 0):
            return self._reader.get_tensor(key)
        padding = offset % mmap.ALLOCATIONGRANULARITY
        pages = mmap.mmap(self._file.fileno(), padding + nbytes, access=mmap.ACCESS_COPY, offset=offset - padding)
        return torch.frombuffer(pages, dtype=dtype, offset=padding).view(shape)

    def _read_headers(self) -> dict[str, TensorHeader]:
        """Returns the headers in the order of their data."""
        entries: dict[str, Any] = json.loads(self._file.read(self._header_size))
        entries.pop("__metadata__", None)
        return {
            key: TensorHeader(tuple(entry["shape"]), stop - start, 8 + self._header_size + start, entry["dtype"])
            for key, entry in sorted(entries.items(), key=lambda item: item[1]["data_offsets"])
            for start, stop in [entry["data_offsets"]]
        }

    def _describe_corruption(self) -> str:
        """Names the first invalid tensor, which safetensors' own error does not. Returns "" if none is found."""
        file_size = os.fstat(self._file.fileno()).st_size
        if self._header_size > min(file_size - 8, _MAX_HEADER_BYTES):
            return f"its header claims {self._header_size} bytes, in a file of {file_size}"
        with contextlib.suppress(Exception):  # a corrupt header can raise anything
            for key, (shape, nbytes, offset, dtype_name) in self._read_headers().items():
                if offset + nbytes > file_size:
                    return f"{key} ends at byte {offset + nbytes}, in a file of {file_size}; is the file truncated?"
                bits = int("".join(filter(str.isdigit, dtype_name.partition("_")[0])) or 8)  # "BF16", "F8_E4M3", "BOOL"
                if len(shape) > 64 or math.prod(map(int, shape)) * bits != 8 * nbytes:
                    return f"{key} claims to be {dtype_name} {shape}, but has {nbytes} bytes"
        return ""


class _PickleFile:
    def __init__(self, path: Path) -> None:
        try:
            self._tensors = tensors = torch.load(path, "cpu", weights_only=True, mmap=zipfile.is_zipfile(path))
        except (RuntimeError, EOFError, pickle.UnpicklingError) as error:
            raise QfxError(f"{path} is corrupt, or holds objects other than tensors: {error!s:.200}") from None
        if not isinstance(tensors, dict) or set(map(type, tensors.values())) - {torch.Tensor, torch.nn.Parameter}:
            raise QfxError(f"{path} does not hold a state_dict of plain tensors; open it with torch.load")
        self.headers = {key: TensorHeader(tuple(tensor.shape), tensor.nbytes) for key, tensor in tensors.items()}
        self.metadata: dict[str, str] = {}

    def read(self, key: str, allow_mmap: bool) -> torch.Tensor:
        return self._tensors[key].detach() if allow_mmap else self._tensors[key].detach().clone()


def _open_file(path: Path) -> _SafetensorsFile | _PickleFile:
    try:
        return _PickleFile(path) if path.suffix in (".bin", ".pt", ".pth") else _SafetensorsFile(path)
    except OSError as error:
        raise QfxError(f"{path} cannot be opened: {error}") from None


def parse_path(argument_name: str, value: Any) -> Path:
    if not isinstance(value, str | os.PathLike) or not os.fspath(value):
        raise QfxError(f"{argument_name} must be a path, but is {value!r:.80}")
    return Path(value).expanduser()


def find_weight_files(path: Path) -> list[Path]:
    """Resolves `path`, which is a weight file, a shard index, or a directory that holds one checkpoint."""
    if not path.is_dir():
        if not path.exists():
            raise QfxError(f"{path} does not exist")
        return _read_shard_index(path) if path.suffix == ".json" else [path]
    finish_interrupted_save(path)
    for pattern in _SEARCH_PATTERNS:
        names = sorted(match.name for match in path.glob(pattern) if not match.name.startswith("."))
        if len(names) > 1:
            raise QfxError(f"{path} holds no {INDEX_NAME} for its files; pass one of {', '.join(names[:5])}")
        if names:
            return find_weight_files(path / names[0])
    raise QfxError(f"{path} holds neither {WEIGHTS_NAME} nor {INDEX_NAME}")


def _read_shard_index(path: Path) -> list[Path]:
    weight_map = read_json(path).get("weight_map")
    if not isinstance(weight_map, dict) or not weight_map:
        raise QfxError(f"{path} has no weight_map, which maps each tensor to its file")
    for key, name in weight_map.items():
        if not isinstance(name, str) or Path(name).name != name:
            raise QfxError(f"{path}: {key} must be in a file in the same directory, not in {name!r:.80}")
    key_by_shard = {path.parent / name: key for key, name in weight_map.items()}
    for shard, key in key_by_shard.items():
        if not shard.is_file():
            raise QfxError(f"{shard} is missing; {path.name} says that it holds {key}")
    return sorted(key_by_shard)


def read_json(path: Path) -> dict[str, Any]:
    try:
        fields = json.loads(path.read_bytes())
    except (OSError, ValueError, RecursionError) as error:
        raise QfxError(f"{path} cannot be read as JSON: {error}") from None
    if not isinstance(fields, dict):
        raise QfxError(f"{path} must hold a JSON object, but holds a {type(fields).__name__}")
    return fields
