"""The data of a quantized weight: its inner tensors, and a strided view of the [N, K] matrix that they encode."""

import functools
import weakref
from collections.abc import Sequence
from typing import Any, Self

import torch

from ..algorithms import quantize_matrix
from ..formats import InnerTensors
from ..kernels import PackedWeightSpec
from ..ops.dequantize import dispatch_dequantize, run_dequantize
from ..ops.library import UNNAMED_WEIGHT, check_loaded
from ..ops.views import get_storage_span, shares_storage
from ..torch_compat.dispatch import count_dispatch_modes
from ..torch_compat.subclass import PARAMETER_FLAG, make_wrapper_subclass, skip_dynamo_frames

_ERROR_SAMPLE_SIZE, _MIN_ERROR_SAMPLE_ROWS = 1 << 16, 32

_intern = functools.lru_cache(1 << 16)(lambda value: value)

_OWN_ATTRIBUTES = ("packing", "label", "signature", "_flatten_context", "_view_base", "_copied_from")
# Every live view and copy, by id. No parameter is listed, because `Module.to` raises if one has a weak reference.
_derived_tensors: weakref.WeakValueDictionary[int, "PackedTensor"] = weakref.WeakValueDictionary()


@skip_dynamo_frames
class PackedTensor(torch.Tensor):
    """The base class that op implementations are written against. Every instance is a `QuantizedTensor`.

    Each name in `packing.spec.inner_tensor_names` is an attribute. Views share the inner tensors.
    """

    packing: PackedWeightSpec
    codes: torch.Tensor
    label: str  # names the weight in messages; graphs do not guard on it
    signature: object  # interned, so that an identity check shows whether one graph can serve two weights
    _flatten_context: tuple[Any, ...]  # precomputed, because every compiled call reads it twice

    @classmethod
    def from_inner_tensors(
        cls,
        inner_tensors: InnerTensors,
        packed_spec: PackedWeightSpec,
        dtype: torch.dtype,
        size: Sequence[int],
        stride: Sequence[int],
        offset: int = 0,
        label: str = UNNAMED_WEIGHT,
    ) -> Self:
        codes = inner_tensors["codes"]
        if type(codes) is not torch.Tensor:
            # Kernels are generated for one weight shape, and int() specializes a symbolic size.
            size, stride, offset = [*map(int, size)], [*map(int, stride)], int(offset)
            for inner_tensor in inner_tensors.values():
                tuple(map(int, inner_tensor.shape))
        weight = make_wrapper_subclass(cls, size, stride, offset, dtype=dtype, device=codes.device)
        weight.__dict__.update(inner_tensors, packing=packed_spec, label=label)
        weight._update_signature(dtype, size, stride, offset)
        return weight

    @classmethod
    def from_float(
        cls,
        weight: torch.Tensor,
        packed_spec: PackedWeightSpec,
        axis_order: Sequence[int],
        label: str,
        canonical: InnerTensors | None = None,
    ) -> Self:
        """Quantizes `weight`, which must pass `check_weight_values`.

        `weight.permute(axis_order)` must flatten to the [N, K] matrix. `canonical` holds the inner tensors in the
        canonical layout, if calibration has already computed them.
        """
        spec = packed_spec.spec
        # Inference tensors could not be saved for a backward pass.
        with torch.inference_mode(False), torch.no_grad():
            if weight.is_meta:
                inner_tensors = packed_spec.create_empty_tensors(weight.device)
            else:
                matrix = weight.permute(*axis_order).reshape(spec.shape)
                canonical = canonical or quantize_matrix(spec, matrix)
                inner_tensors = packed_spec.layout.pack(spec, _move_tensors(canonical, weight.device))
                set_quantization_error(inner_tensors["codes"], _measure_error(matrix, packed_spec, inner_tensors))
            stride = torch.empty_permuted(weight.shape, list(axis_order), device="meta").stride()
            return cls.from_inner_tensors(inner_tensors, packed_spec, weight.dtype, weight.shape, stride, label=label)

    @property
    def format(self) -> str:
        """The name of the format, such as "int4"."""
        return self.packing.spec.format_name

    @property
    def nbytes(self) -> int:  # type: ignore[override]
        """The stored size of the codes, scales and offsets."""
        return sum(tensor.nbytes for tensor in self.inner_tensors)

    @property
    def inner_tensors(self) -> list[torch.Tensor]:
        return [self.__dict__[name] for name in self.packing.spec.inner_tensor_names]

    @property
    def named_tensors(self) -> InnerTensors:
        return {name: self.__dict__[name] for name in self.packing.spec.inner_tensor_names}

    @property
    def is_traced(self) -> bool:
        return type(self.codes) is not torch.Tensor

    @property
    def is_empty(self) -> bool:
        """Whether the weight has no values yet, on the meta device or after `to_empty`."""
        return self.codes.is_meta or not self.codes.numel()

    def dequantize(self) -> torch.Tensor:
        """Returns the values as a new contiguous float tensor."""
        return self.dequantize_strided().contiguous()

    def dequantize_strided(self) -> torch.Tensor:
        """Returns the values as a new float tensor with this tensor's strides."""
        offset, (n, k) = int(self.storage_offset()), self.packing.spec.shape
        if not self.is_meta:
            check_loaded(self.label, self.codes)
        # A tracer or a dispatch mode sees only calls that go through the dispatcher.
        if self.is_traced or count_dispatch_modes() or self.is_meta or self.numel() >= n * k:
            matrix = dispatch_dequantize(self.inner_tensors, self.packing, self.dtype)
            return matrix.as_strided(self.shape, self.stride(), offset)
        # Decode only the rows in the view, such as one expert's.
        last_offset = offset + get_storage_span(self.shape, self.stride())
        rows = range(offset // k, last_offset // k + 1) if self.numel() else range(0)
        matrix = run_dequantize(self.inner_tensors, self.packing.key, self.dtype, rows)
        return matrix.as_strided(self.shape, self.stride(), offset % k)

    def create_meta_view(self) -> torch.Tensor:
        """Returns the same view of a plain [N, K] meta tensor."""
        matrix = torch.empty(self.packing.spec.shape, dtype=self.dtype, device="meta")
        return matrix.as_strided(self.shape, self.stride(), self.storage_offset())

    def create_alias(
        self,
        inner_tensors: InnerTensors | None = None,
        packed_spec: PackedWeightSpec | None = None,
        dtype: torch.dtype | None = None,
    ) -> Self:
        """Returns a tensor that shares everything with this one, except for the arguments that are not None."""
        contents = inner_tensors or self.named_tensors, packed_spec or self.packing, dtype or self.dtype
        return self.from_inner_tensors(*contents, self.shape, self.stride(), int(self.storage_offset()), self.label)

    def create_view(self, size: Sequence[int], stride: Sequence[int], offset: int) -> Self:
        """Returns a view, through which a write reaches this tensor."""
        view = self.from_inner_tensors(self.named_tensors, self.packing, self.dtype, size, stride, offset, self.label)
        if not self.is_traced:
            view.__dict__["_view_base"], _derived_tensors[id(view)] = self.get_view_base(), view
        return view

    def get_view_base(self) -> "PackedTensor":
        """Returns the tensor that this one is a view of, or itself if there is none or that one has other data now."""
        base = self.__dict__.get("_view_base")
        return base if base is not None and base.__dict__.get("codes") is self.codes else self

    def find_views(self) -> list["PackedTensor"]:
        views = (view for view in _get_derived_tensors() if view.__dict__.get("_view_base") is self)
        return [view for view in views if view.codes is self.codes]

    def register_copy(self, copy: "PackedTensor") -> None:
        """Lists `copy` in `find_copies` of this tensor's base, without keeping either alive."""
        base = self.get_view_base()
        copy.__dict__["_copied_from"] = base.__dict__.get("_copied_from", (id(base), base.label))
        _derived_tensors[id(copy)] = copy

    def find_copies(self) -> list["PackedTensor"]:
        """Returns the live results of `clone` and `to` on this tensor, its views and its copies."""
        key = id(self), self.label
        return [copy for copy in _get_derived_tensors() if copy.__dict__.get("_copied_from") == key]

    def unlink_view_base(self) -> None:
        if self.__dict__.pop("_view_base", None) is not None:
            _derived_tensors.pop(id(self), None)

    def __setattr__(self, name: str, value: Any) -> None:
        if name == PARAMETER_FLAG:  # `nn.Parameter(weight)` marks `weight.detach()`, which is then a weight of its own
            self.unlink_view_base()
        super().__setattr__(name, value)

    def get_user_attributes(self) -> dict[str, Any]:
        """Returns the instance attributes that code outside qfx has set."""
        own_names = (*_OWN_ATTRIBUTES, *self.packing.spec.inner_tensor_names)
        return {name: value for name, value in self.__dict__.items() if name not in own_names}

    def get_packing_for(self, device: torch.device) -> PackedWeightSpec:
        return self.packing if device == self.device else self.packing.to_device(device)

    def unpack_canonical(self) -> InnerTensors:
        return self.packing.layout.unpack(self.packing.spec, self.named_tensors)

    def repack(self, packed_spec: PackedWeightSpec, device: torch.device, copy: bool = True) -> Self:
        """Returns the same codes on `device`, in the layout of `packed_spec`. With `copy=False`, it may alias them."""
        is_same_layout = packed_spec.kernel_backend == self.packing.kernel_backend
        with torch.inference_mode(False), torch.no_grad():
            if device.type == "meta" or (self.is_empty and device == self.device):
                return self.create_alias(packed_spec.create_empty_tensors(device), packed_spec)
            check_loaded(self.label, self.codes)
            needs_unpacking = not is_same_layout and self.packing.kernel_backend != "reference"
            inner_tensors = _move_tensors(self.unpack_canonical() if needs_unpacking else self.named_tensors, device)
            if not is_same_layout:
                inner_tensors = packed_spec.layout.pack(packed_spec.spec, inner_tensors)
            for name, tensor in inner_tensors.items():
                if copy and shares_storage(tensor, self.__dict__[name]):
                    inner_tensors[name] = packed_spec.layout.clone_tensor(tensor)
        set_quantization_error(inner_tensors["codes"], get_quantization_error(self.codes))
        return self.create_alias(inner_tensors, packed_spec)

    def set_inner_tensors(self, source: "PackedTensor") -> None:
        """Shares the inner tensors and packed spec of `source`. Existing views of this tensor keep the old ones."""
        inner_tensors, packed_spec = source.named_tensors, source.packing
        for name in self.packing.spec.inner_tensor_names:
            del self.__dict__[name]
        self.__dict__.update(inner_tensors, packing=packed_spec)
        self._update_signature(self.dtype, self.shape, self.stride(), int(self.storage_offset()))

    def _update_signature(self, dtype: torch.dtype, size: Sequence[int], stride: Sequence[int], offset: int) -> None:
        attributes = self.__dict__  # faster than `__setattr__`
        attributes["_flatten_context"] = context = self.packing.key, dtype, offset
        if not self.is_traced:
            attributes["signature"] = _intern((context, *size, *stride, self.codes.device, self.is_empty))


def _get_derived_tensors() -> list[PackedTensor]:
    tensors = [reference() for reference in _derived_tensors.valuerefs()]
    return [tensor for tensor in tensors if tensor is not None]


def _move_tensors(inner_tensors: InnerTensors, device: torch.device) -> InnerTensors:
    return {name: tensor.to(device) for name, tensor in inner_tensors.items()}


def _measure_error(matrix: torch.Tensor, packed_spec: PackedWeightSpec, inner_tensors: InnerTensors) -> float:
    spec = packed_spec.spec
    sample_row_count = max(_MIN_ERROR_SAMPLE_ROWS, _ERROR_SAMPLE_SIZE // spec.column_count)
    step = spec.row_count // sample_row_count | 1  # odd, so that it does not pick the same row of every attention head
    rows = torch.arange(0, spec.row_count, step, device=matrix.device)
    expected = matrix.detach()[::step].float()
    difference = packed_spec.layout.decode_rows(spec, inner_tensors, rows, matrix.dtype).float() - expected
    scale = expected.abs().amax().clamp(min=torch.finfo(torch.float32).tiny)  # keeps the squares from overflowing
    return float((difference / scale).norm() / (expected / scale).norm().clamp(min=1))


def get_quantization_error(codes: torch.Tensor) -> float | None:
    """Returns the relative L2 error from the original float weight, sampled when quantizing. Files do not store it."""
    return getattr(codes, "_qfx_quantization_error", None)


def set_quantization_error(codes: torch.Tensor, error: float | None) -> None:
    codes.__dict__["_qfx_quantization_error"] = error  # on the codes, because every view of the weight shares them
