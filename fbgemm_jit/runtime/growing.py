"""Memory that grows without ever being held twice."""

import contextlib
import mmap

import torch
from torch import Tensor

from fbgemm_jit.runtime import device_pages
from fbgemm_jit.runtime.mapping import NO_RESERVE, rooms_for
from fbgemm_jit.runtime.memory import HUGE_PAGE, prefer_huge_pages

_MOVED_AT_ONCE = 4 * HUGE_PAGE
# A GPU's driver deals in pages of 2 MiB, so anything smaller than this is torch's, and is copied.
_LEAST_IN_DEVICE_PAGES = 8 << 20


class GrowingMemory:
    """Memory that can grow, whose `bytes` start as zeros.

    A tensor from before it grew must not be used again.
    """

    def __init__(self, device: torch.device) -> None:
        self._whole = self.bytes = torch.empty(0, dtype=torch.uint8, device=device)
        self._pages: mmap.mmap | None = None
        self._device_pages: device_pages.DevicePages | None = None

    def grow(self, size: int, kept: int) -> None:
        """Makes `bytes` at least so long. What follows the first `kept` may turn into zeros."""
        if size > len(self._whole):
            is_large, kept = size >= _LEAST_IN_DEVICE_PAGES, min(kept, len(self.bytes))
            ordinal = device_pages.ordinal_for(self.bytes.device) if is_large else None
            if ordinal is None:
                self._move(size, kept)
            else:
                self._map_more(size, kept, ordinal)
        self.bytes = self._whole[: max(size, len(self.bytes))]

    def _map_more(self, size: int, kept: int, ordinal: int) -> None:
        """Grows a GPU's memory by mapping more pages, so that only the first growth copies."""
        old, pages = self._whole, self._device_pages
        if pages:
            whole, kept = pages.grow(size), len(old)
        else:
            pages = device_pages.DevicePages(old.device, ordinal)
            whole = pages.grow(size)
            whole[:kept] = old[:kept]
        whole[kept:].zero_()
        self._device_pages, self._whole, self.bytes = pages, whole, whole[:size]

    def _move(self, size: int, kept: int) -> None:
        """Copies the first `kept` bytes to new memory that has room for `size`."""
        old, old_pages, done = self._whole, self._pages, 0
        if not old.is_cpu:
            self._whole = torch.constant_pad_nd(old[:kept], (0, size - kept))
            return
        pages, whole = _reserve(size)

        def finish() -> None:
            nonlocal done
            while done < kept:
                first = done
                done += len(
                    whole[first:kept][:_MOVED_AT_ONCE].copy_(old[first:kept][:_MOVED_AT_ONCE])
                )
                if old_pages and done < kept:
                    old_pages.madvise(mmap.MADV_DONTNEED, first, _MOVED_AT_ONCE)
            self._pages, self._whole, self.bytes = pages, whole, whole[:size]

        try:
            finish()
        finally:  # after Ctrl-C too, since part of the old memory is gone
            finish()


def _reserve(size: int) -> tuple[mmap.mmap, Tensor]:
    """Maps untouched pages for `size` bytes, and for more if the system allows."""
    flags = mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | NO_RESERVE
    for room in rooms_for(size):
        with contextlib.suppress(OSError):
            pages = mmap.mmap(-1, room, flags)
            whole = torch.frombuffer(pages, dtype=torch.uint8)
            prefer_huge_pages(whole[HUGE_PAGE:])  # so that a small table takes little
            return pages, whole
    raise MemoryError(f"no memory for {size} bytes of a table that has to grow; no key was added")
