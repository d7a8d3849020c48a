"""The pickled state of a weight: plain values, with the inner tensors in the canonical layout.

Every release must load every earlier version of the state. tests/data/weights-v1.pt holds version 1.
"""

from typing import Any

import torch

from ..errors import QfxError
from ..formats import InnerTensors, WeightSpec
from ..formats.reference import are_permutations
from ..kernels import ACTIVATION_OPTIONS, KERNEL_OPTIONS, PackedWeightSpec
from ..ops.library import check_loaded
from ..ops.views import get_storage_span
from .packed import PackedTensor

_STATE_VERSION = 1


def serialize_weight(weight: PackedTensor) -> dict[str, Any]:
    if not weight.is_meta:
        check_loaded(weight.label, weight.codes)
    return {
        "version": _STATE_VERSION,
        "label": weight.label,
        "spec": weight.packing.spec.to_stored(),
        "parts": weight.unpack_canonical(),
        "kernels": weight.packing.kernels,
        "activations": weight.packing.activations,
        "dtype": weight.dtype,
        "view": (tuple(weight.shape), weight.stride(), weight.storage_offset()),
        "is_parameter": isinstance(weight, torch.nn.Parameter),
    }


def deserialize_weight(cls: type[PackedTensor], state: dict[str, Any]) -> torch.Tensor:
    if state["version"] != _STATE_VERSION:
        raise QfxError(f"this weight was saved in format version {state['version']!r}; upgrade qfx to open it")
    label, spec = str(state["label"]), WeightSpec.from_stored(state["spec"])
    fields = (state[name] for name in ("parts", "view", "kernels", "activations", "dtype"))
    with torch.inference_mode(False), torch.no_grad():
        weight = create_validated_weight(cls, label, spec, *fields)
        return torch.nn.Parameter(weight, requires_grad=False) if state["is_parameter"] else weight


def create_validated_weight[T: PackedTensor](
    cls: type[T],
    label: str,
    spec: WeightSpec,
    canonical: InnerTensors,
    view: tuple[tuple[int, ...], tuple[int, ...], int],
    kernels: str,
    activations: str,
    dtype: torch.dtype = torch.float32,
) -> T:
    """Validates and packs a weight from a file. Kernels are generated from `spec`, and do not check bounds."""
    if not (
        spec.is_valid
        and {name: (tensor.shape, tensor.dtype) for name, tensor in canonical.items()}
        == {name: (spec.get_canonical_shape(name), spec.get_tensor_dtype(name)) for name in spec.inner_tensor_names}
        and (not spec.column_order_count or are_permutations(canonical["column_order"]))
        and _is_in_bounds(spec, *view)
        and kernels in KERNEL_OPTIONS
        and activations in ACTIVATION_OPTIONS
    ):
        raise QfxError(f"{label} is corrupt: its saved tensors do not match its saved spec")
    packed_spec = PackedWeightSpec.create(spec, canonical["codes"].device, kernels, activations)
    inner_tensors = packed_spec.layout.pack(spec, {name: tensor.contiguous() for name, tensor in canonical.items()})
    return cls.from_inner_tensors(inner_tensors, packed_spec, dtype, *view, label)


def _is_in_bounds(spec: WeightSpec, size: tuple[int, ...], stride: tuple[int, ...], offset: int) -> bool:
    last_offset = offset + get_storage_span(size, stride)
    return 0 in size or (min(offset, *stride, 0) >= 0 and last_offset < spec.row_count * spec.column_count)
