"""How ops describe their weights to kernels: `PackedWeightSpec`, and the rows of a weight that a matmul reads."""

import functools
import json
import sys
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Self

import torch

from ..formats import InnerTensors, WeightSpec
from ..formats.spec import MIN_FUSED_GROUP_SIZE
from .backends import KERNEL_DTYPES, choose_kernel_backend, get_unsupported_reason
from .cpp.layout import CppLayout
from .layout import CanonicalLayout
from .triton.layout import TritonLayout

_LAYOUTS = {"reference": CanonicalLayout(), "cpp": CppLayout(), "triton": TritonLayout()}
_MAX_TEMPLATES_PER_WEIGHT = 4


@dataclass(frozen=True)
class PackedWeightSpec:
    """A `WeightSpec` and the kernel backend in whose layout the inner tensors are. Ops receive it as its `key`."""

    spec: WeightSpec
    kernel_backend: str  # "cpp", "triton" or "reference"
    kernels: str = "auto"  # the user's `kernels=`, from which `kernel_backend` is chosen again on another device
    activations: str = "auto"

    @classmethod
    def create(cls, spec: WeightSpec, device: torch.device, kernels: str, activations: str) -> Self:
        """Returns the packed spec for `device`, with its default backend if `kernels` cannot run there."""
        backend = choose_kernel_backend("auto" if get_unsupported_reason(kernels, device) else kernels, device)
        return cls(spec, backend, kernels, activations)

    @cached_property
    def key(self) -> str:
        """The fields as JSON. Exported programs store this text, in which `kernel_backend` is named "family"."""
        fields = {"spec": self.spec.to_stored(), "family": self.kernel_backend}
        options = {"kernels": self.kernels, "activations": self.activations}
        return sys.intern(json.dumps(fields | options, separators=(",", ":")))

    @staticmethod
    @functools.cache
    def from_key(key: str) -> "PackedWeightSpec":
        fields = json.loads(key)
        return PackedWeightSpec(WeightSpec.from_stored(fields.pop("spec")), fields.pop("family"), **fields)

    @property
    def layout(self) -> CanonicalLayout:
        return _LAYOUTS[self.kernel_backend]

    @cached_property
    def kernel_spec(self) -> "PackedWeightSpec":
        """The packed spec that a kernel receives, after the op has applied the input transform."""
        return replace(self, spec=self.spec.strip_input_transform())

    @property
    def fusion_key(self) -> tuple[object, ...]:
        """Weights with equal K and equal `fusion_key` can be multiplied by one kernel."""
        return self.kernel_backend, self.spec.format_name, self.spec.block_shape, self.spec.scale_type, self.activations

    def to_device(self, device: torch.device) -> "PackedWeightSpec":
        return PackedWeightSpec.create(self.spec, device, self.kernels, self.activations)

    def map_tensors_by_name(self, tensors: Sequence[torch.Tensor]) -> InnerTensors:
        return dict(zip(self.spec.inner_tensor_names, tensors, strict=True))

    def create_empty_tensors(self, device: torch.device) -> InnerTensors:
        """Returns inner tensors without values. Except on meta they have no elements, so no kernel can read them."""
        tensors = {}
        for name in self.spec.inner_tensor_names:
            shape = self.spec.get_canonical_shape(name) if device.type == "meta" else (0,)
            tensors[name] = torch.empty(shape, dtype=self.spec.get_tensor_dtype(name), device=device)
        return tensors

    def has_kernel(self, dtype: torch.dtype) -> bool:
        """Returns whether a fused kernel exists for activations of `dtype`."""
        is_supported = dtype in KERNEL_DTYPES and self.spec.group_size >= MIN_FUSED_GROUP_SIZE
        return self.kernel_backend != "reference" and is_supported


@dataclass(frozen=True)
class GroupedGemmOffsets:
    """The groups of a grouped GEMM, such as the experts of a mixture-of-experts layer.

    Group g multiplies input rows `[group_offsets[g - 1], group_offsets[g])` by the `n` weight rows that start at
    `first_rows[g]`. Input rows after the last group give zeros. Both vectors are int64: tensors in an eager call, and
    Inductor buffers in a lowering.
    """

    group_offsets: Any
    first_rows: Any
    n: int

    def __len__(self) -> int:
        return self.n


# The weight rows that a matmul reads. Its `len` is the number of output features.
type RowSelection = range | GroupedGemmOffsets
# The inner tensors (or Inductor buffers), packed spec and rows of each weight of a matmul.
type WeightOperands = Sequence[tuple[Sequence[Any], PackedWeightSpec, RowSelection]]


def should_generate_template(rows: RowSelection, packed_spec: PackedWeightSpec) -> bool:
    """Returns False for a small range: each range needs its own template, so a loop over experts would build many."""
    return isinstance(rows, GroupedGemmOffsets) or len(rows) * _MAX_TEMPLATES_PER_WEIGHT >= packed_spec.spec.row_count


def can_use_template(rows: RowSelection, packed_spec: PackedWeightSpec, dtype: torch.dtype) -> bool:
    """Returns whether a matmul with these `rows` of the weight can be lowered to an Inductor template."""
    is_supported = packed_spec.has_kernel(dtype) and not packed_spec.spec.has_input_transform
    return is_supported and should_generate_template(rows, packed_spec)


def get_launch_arguments(rows: RowSelection) -> tuple[Any, ...]:
    """Returns `rows` as an eager kernel's arguments: the first row, or the group tensors and the group count."""
    if isinstance(rows, range):
        return (rows.start,)
    return rows.group_offsets, rows.first_rows, rows.group_offsets.numel()


def get_group_tensors(rows: RowSelection) -> list[Any]:
    return [] if isinstance(rows, range) else [rows.group_offsets, rows.first_rows]
