"""A third-party quantized weight, and validated access to the tensors that store it."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, TypeGuard

import torch

from ...errors import QfxError
from ...formats.description import FLOAT_SCALE_DTYPES
from ...formats.importing import CanonicalWeight

type Checkpoint = Mapping[str, torch.Tensor]
type Config = Mapping[str, Any]
type Shape = tuple[int, int]
type ThirdPartyWeights = dict[str, ThirdPartyWeight]

FLOAT_DTYPES = tuple(FLOAT_SCALE_DTYPES.values())
# qfx keeps activations and the KV cache in float, so it never reads these tensors.
_ACTIVATION_SUFFIXES = (
    "input_scale", "input_scale_ub", "input_zero_point", "input_global_scale",
    "output_scale", "output_zero_point", "activation_scale",
)  # fmt: skip
_ATTENTION_SUFFIXES = ("q_scale", "k_scale", "v_scale", "kv_scale", "q_zero_point", "k_zero_point", "v_zero_point")


@dataclass(frozen=True)
class PrefixedTensors:
    """The tensors whose keys start with `prefix`, addressed by suffix. Every error message starts with a full key."""

    checkpoint: Checkpoint
    prefix: str

    def __contains__(self, suffix: str) -> bool:
        return self.prefix + suffix in self.checkpoint

    def get_keys(self, required: Iterable[str], optional: Iterable[str] = ()) -> list[str]:
        return [*map(self.require_key, required), *(self.prefix + suffix for suffix in optional if suffix in self)]

    def require_key(self, suffix: str) -> str:
        if suffix not in self:
            raise self.create_error(suffix, "is missing from the checkpoint")
        return self.prefix + suffix

    def read(self, suffix: str, dtypes: Iterable[torch.dtype] | None = None, *shapes: tuple[int, ...]) -> torch.Tensor:
        """Returns a tensor, which must have one of `dtypes` and one of `shapes` if those are given."""
        tensor = self.checkpoint[self.require_key(suffix)].detach()
        if dtypes is not None and tensor.dtype not in dtypes:
            raise self.create_error(suffix, f"is {tensor.dtype}, but should be {' or '.join(map(str, dtypes))}")
        self.check_shape(suffix, tensor, *shapes)
        return tensor

    def read_scales(self, suffix: str, *shapes: tuple[int, ...]) -> torch.Tensor:
        scales = self.read(suffix, FLOAT_DTYPES, *shapes)
        if not scales.isfinite().all():
            raise self.create_error(suffix, "holds NaN or inf")
        return scales

    def check_shape(self, suffix: str, tensor: torch.Tensor, *shapes: tuple[int, ...]) -> None:
        if shapes and tensor.shape not in shapes:
            raise self.create_shape_error(suffix, tensor.shape, " or ".join(map(str, dict.fromkeys(shapes))))

    def create_shape_error(self, suffix: str, shape: Iterable[int], expected: object) -> QfxError:
        return self.create_error(suffix, f"has shape {tuple(shape)}, but the model needs {expected}")

    def create_error(self, suffix: str, problem: str) -> QfxError:
        return QfxError(f"{self.prefix}{suffix} {problem}")


@dataclass(frozen=True)
class ThirdPartyWeight:
    tensors: PrefixedTensors
    keys: list[str]  # every checkpoint key that belongs to this weight
    reader: Callable[[PrefixedTensors, Shape], CanonicalWeight]
    # Whether the library may store the parameter's axes in the model's order, which can be [K, N].
    may_be_transposed: bool = False

    def read(self, shape: Shape) -> CanonicalWeight:
        """Returns the weight as an [N, K] matrix of `shape`. A stack of E experts has E x N rows."""
        with torch.inference_mode(False), torch.no_grad():
            return self.reader(self.tensors, (shape[0], shape[1]))


def find_by_suffix(checkpoint: Checkpoint, *suffixes: str) -> Iterator[PrefixedTensors]:
    """Yields each prefix with any of `suffixes`. A suffix that starts with a letter must be a whole name component."""
    prefixes = (
        key.removesuffix(suffix)
        for key in checkpoint
        for suffix in suffixes
        if f".{key}".endswith(f".{suffix}" if suffix[0].isalpha() else suffix)
    )
    return (PrefixedTensors(checkpoint, prefix) for prefix in dict.fromkeys(prefixes))


def find_activation_keys(checkpoint: Checkpoint, module_prefix: str) -> list[str]:
    """Returns the keys of a linear's activation scales. Attention's KV cache scales belong to its projections."""
    parent, _, name = module_prefix.removesuffix(".").rpartition(".")
    keys = [module_prefix + suffix for suffix in _ACTIVATION_SUFFIXES]
    if name in ("q_proj", "k_proj", "v_proj"):
        keys += [f"{parent}.{name[0]}_scale", f"{parent}.{name[0]}_zero_point", f"{parent}.{name}.{name[0]}_scale"]
    return [key for key in keys if key in checkpoint]


def is_activation_key(key: str) -> bool:
    """Detects an activation or KV cache scale, which a layer may have even if its weight is not quantized."""
    return key.rpartition(".")[2] in (*_ACTIVATION_SUFFIXES, *_ATTENTION_SUFFIXES)


def is_valid_tiling(size: int, block_size: int) -> bool:
    """Allows a partial last block only for a power of two. Other sizes could be wrong and give the same block count."""
    return block_size >= size or size % block_size == 0 or block_size.bit_count() == 1


def create_unsupported_error(variant: str, supported: str) -> QfxError:
    return QfxError(f"{variant} is not supported; qfx reads {supported}")


def is_valid_size(value: object) -> TypeGuard[int]:
    return type(value) is int and 0 < value < 2**31
