"""Caches packed copies of the weights that the backend may not replace, and rebuilds a copy when its source changes.

A tensor's version counter misses writes through `.data`, so the source's storage is marked copy-on-write instead: any
write by torch clears that flag. A write from outside torch does not, so on a CPU the values are compared too.
"""

import ctypes
import threading
import weakref
from collections.abc import Callable
from typing import Any

import numpy
import torch

from ...algorithms import check_weight_values
from ...ops.views import get_storage_span
from ...quantization.convert import quantize_or_repack_weight
from ...quantization.plan import WeightPlan
from ...tensor import QuantizedTensor
from ...torch_compat.copy_on_write import get_data_address, get_storage_address, is_copy_on_write, mark_copy_on_write

_SAMPLE_COUNT = 61  # elements compared on every call
_INTEGER_DTYPES = {2: torch.int16, 4: torch.int32, 8: torch.int64}  # by element size
_NO_COPIES: dict[Any, Any] = {}

# Keyed by storage, because the flag belongs to the storage and several weights may share one.
_copies: dict[int, dict[Any, "_PackedCopy"]] = {}
_lock = threading.Lock()


class _PackedCopy:
    """Does not keep the source alive, so it reads `sample` only after checking that the address is unchanged."""

    __slots__ = ("address", "checksums", "expected_sample", "sample", "weight")

    def __init__(self, weight: QuantizedTensor, source: torch.Tensor) -> None:
        self.weight, self.address = weight, get_data_address(source)
        self.sample = _create_sample_view(source) if source.is_cpu and source.numel() else numpy.empty(0)
        self.expected_sample = self.sample.tobytes()
        # NumPy or another process may write to such memory, so every element is checked.
        is_exposed = source.is_cpu and (source.is_shared() or not source.untyped_storage().resizable())
        self.checksums = _compute_checksums(source) if is_exposed else None

    def is_current(self, source: torch.Tensor) -> bool:
        is_unchanged = get_data_address(source) == self.address and self.sample.tobytes() == self.expected_sample
        return is_unchanged and (self.checksums is None or torch.equal(self.checksums, _compute_checksums(source)))


def get_packed_copy(weight: torch.Tensor, plan: WeightPlan, get_name: Callable[[torch.Tensor], str]) -> QuantizedTensor:
    assert plan.packing is not None
    source = weight.codes if type(weight) is QuantizedTensor else weight
    key = (plan.packing.key, weight.dtype, source.storage_offset(), source.stride())
    # This read needs no lock, because stale copies are cleared before the flag is set again.
    copy = _copies.get(get_storage_address(source), _NO_COPIES).get(key) if is_copy_on_write(source) else None
    if copy is not None and copy.is_current(source):
        return copy.weight
    with _lock:
        if not is_copy_on_write(source) and not (source.is_cpu and source.is_shared()):
            _copies.get(get_storage_address(source), {}).clear()
            mark_copy_on_write(source)
        if (address := get_storage_address(source)) not in _copies:
            weakref.finalize(source.untyped_storage(), _copies.pop, address)
        copies = _copies.setdefault(address, {})
        if key not in copies or not copies[key].is_current(source):
            if source is weight:
                check_weight_values(get_name(weight), weight)
            copies[key] = _PackedCopy(quantize_or_repack_weight(weight, plan, get_name(weight)), source)
        return copies[key].weight


def _create_sample_view(tensor: torch.Tensor) -> numpy.ndarray:
    """Returns a view of evenly spaced elements. `tensor.numpy()` would clear the copy-on-write flag."""
    span, element_size = get_storage_span(tensor.shape, tensor.stride()), tensor.element_size()
    address = get_data_address(tensor) + int(tensor.storage_offset()) * element_size
    memory: Any = (ctypes.c_char * ((span + 1) * element_size)).from_address(address)
    return numpy.frombuffer(memory, f"u{element_size}")[:: max(span // (_SAMPLE_COUNT - 1), 1)]


def _compute_checksums(tensor: torch.Tensor) -> torch.Tensor:
    bits = tensor.detach().view(_INTEGER_DTYPES[tensor.element_size()])
    return bits.sum(-1, dtype=bits.dtype)
