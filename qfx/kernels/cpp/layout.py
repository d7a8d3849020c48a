"""The C++ kernels' weight layout, and the huge-page allocator for it."""

import contextlib
import mmap
import threading
import weakref

import torch

from ...formats import ROW_ALIGNMENT, WeightSpec
from ...torch_compat.dispatch import count_dispatch_modes
from ..layout import CanonicalLayout

_TILE_BITS = ROW_ALIGNMENT.bit_length() - 1
_HUGE_PAGE_BYTES, _CACHE_LINE_BYTES = 2 << 20, 64
_SHARED_ARENA_BYTES = 64 << 20  # pages that are never written use no physical memory


class CppLayout(CanonicalLayout):
    """Interleaves each *tile* of 16 rows: [N / 16, entries per row, 16].

    A vector then holds one word from each of several rows, so a dot product needs no horizontal sum, and a tile is one
    sequential read.
    """

    def pack_tensor(self, spec: WeightSpec, name: str, canonical: torch.Tensor) -> torch.Tensor:
        return copy_to_huge_pages(canonical.unflatten(0, (-1, ROW_ALIGNMENT)).transpose(1, 2))

    def clone_tensor(self, tensor: torch.Tensor) -> torch.Tensor:
        return copy_to_huge_pages(tensor)

    def gather_rows(self, name: str, tensor: torch.Tensor, rows: torch.Tensor) -> torch.Tensor:
        return tensor.transpose(1, 2)[rows >> _TILE_BITS, rows & (ROW_ALIGNMENT - 1)]


def copy_to_huge_pages(tensor: torch.Tensor) -> torch.Tensor:
    """Returns a contiguous copy, in transparent huge pages on Linux. With 4 KB pages, each one costs a TLB miss."""
    is_real = type(tensor) is torch.Tensor and tensor.is_cpu and not count_dispatch_modes()
    if is_real and tensor.numel() and hasattr(mmap, "MADV_HUGEPAGE"):
        with contextlib.suppress(OSError):  # `madvise` fails if the kernel has no transparent huge pages
            copy = torch.frombuffer(_allocate_huge_pages(tensor.nbytes), dtype=tensor.dtype)
            return copy.view(tensor.shape).detach().copy_(tensor)
    return tensor.clone(memory_format=torch.contiguous_format)


class _Arena(mmap.mmap):
    """A bump allocator. Each allocation is a separate tensor storage, and releases its pages when it is freed."""

    next_offset: int

    @classmethod
    def create(cls, size: int) -> "_Arena":
        arena = cls(-1, size + _HUGE_PAGE_BYTES, flags=mmap.MAP_PRIVATE)
        arena.next_offset = -torch.frombuffer(arena, dtype=torch.uint8).data_ptr() % _HUGE_PAGE_BYTES
        arena.madvise(mmap.MADV_HUGEPAGE, arena.next_offset, size)
        return arena

    def allocate(self, size: int) -> memoryview:
        start, self.next_offset = self.next_offset, self.next_offset + size + -size % _CACHE_LINE_BYTES
        allocation = memoryview(self)[start : start + size]
        weakref.finalize(allocation, self._release_pages, start, start + size).atexit = False
        return allocation

    def _release_pages(self, start: int, end: int) -> None:
        start, end = start + -start % mmap.PAGESIZE, end - end % mmap.PAGESIZE
        if start < end:
            with contextlib.suppress(OSError):  # locked pages stay resident until the arena is unmapped
                self.madvise(mmap.MADV_DONTNEED, start, end - start)


_arena_lock = threading.Lock()
_shared_arena: "weakref.ref[_Arena] | None" = None


def _allocate_huge_pages(size: int) -> memoryview:
    """Returns `size` bytes. Most weights are smaller than a huge page, so small allocations share an arena."""
    global _shared_arena
    if size > _SHARED_ARENA_BYTES // 4:
        return _Arena.create(size).allocate(size)
    with _arena_lock:
        arena = _shared_arena() if _shared_arena else None
        if arena is None or arena.next_offset + size > len(arena):
            arena = _Arena.create(_SHARED_ARENA_BYTES)
            _shared_arena = weakref.ref(arena)
        return arena.allocate(size)
