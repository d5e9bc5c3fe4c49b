"""Maps a file into memory. Python's `mmap` would keep one more descriptor open for each mapping."""

import contextlib
import ctypes
import functools
import mmap
import os
import platform
import weakref
from ctypes import c_int, c_int64, c_size_t, c_void_p
from typing import Any

# Without MAP_NORESERVE, Linux refuses a private mapping that is larger than memory.
NO_RESERVE, _MS_SYNC = (0x4000, 4) if platform.system() == "Linux" else (0, 0x10)
_FIXED = 0x10
# Addresses cost nothing until they are used, so memory that grows seldom has to move.
_RESERVED_PER_BYTE = 32, 2, 1
# By default, Linux reads no more for one piece of advice.
READ_AT_ONCE = 128 << 10
_OTHER_ARGUMENTS = {"mmap": (c_int, c_int, c_int, c_int64), "munmap": ()}


class FileMapping:
    """Part of a file as writable `bytes`, which stay mapped while any view of them lives."""

    def __init__(self, descriptor: int, start: int, size: int, is_shared: bool) -> None:
        access = mmap.PROT_READ | mmap.PROT_WRITE
        flags = mmap.MAP_SHARED if is_shared else mmap.MAP_PRIVATE | NO_RESERVE
        self.address = _call("mmap", None, size, access, flags, descriptor, start)
        self.bytes = _owned(self.address, size)
        # Reading ahead would fill memory with rows that nobody asked for.
        self.advise(mmap.MADV_RANDOM, 0, size)

    def advise(self, advice: int, start: int, size: int) -> None:
        advise(advice, self.address + start, size)

    def flush(self) -> None:
        _call("msync", self.address, len(self.bytes), _MS_SYNC)


class PiecedMapping:
    """Parts of a file, end to end, as shared `bytes`. It has addresses for `room` of them."""

    def __init__(self, least_room: int) -> None:
        flags = mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | NO_RESERVE
        for room in rooms_for(least_room):
            with contextlib.suppress(OSError):
                self.address, self.room = _call("mmap", None, room, 0, flags, -1, 0), room
                break
        else:
            raise MemoryError(f"no addresses for {least_room} bytes of a table's file")
        self._whole = _owned(self.address, self.room)
        self.bytes = self._whole[:0]

    def append(self, descriptor: int, start: int, size: int) -> None:
        access, end = mmap.PROT_READ | mmap.PROT_WRITE, self.address + len(self.bytes)
        assert len(self.bytes) + size <= self.room
        _call("mmap", end, size, access, mmap.MAP_SHARED | _FIXED, descriptor, start)
        advise(mmap.MADV_RANDOM, end, size)
        self.bytes = self._whole[: len(self.bytes) + size]

    def read_in_order(self) -> None:
        """Lets the system read ahead in the parts that it has so far."""
        advise(mmap.MADV_NORMAL, self.address, len(self.bytes))

    def flush(self) -> None:
        _call("msync", self.address, len(self.bytes), _MS_SYNC)


def rooms_for(size: int) -> list[int]:
    """Gives the sizes to try in turn for memory that may grow, since addresses may be limited."""
    return [size * factor for factor in _RESERVED_PER_BYTE]


def _owned(address: int, size: int) -> memoryview:
    """Gives mapped memory as bytes, and unmaps it when the last view of them has gone."""
    pages = (ctypes.c_uint8 * size).from_address(address)
    weakref.finalize(pages, _call, "munmap", address, size).atexit = False
    return memoryview(pages).cast("B")


def advise(advice: int, address: int, size: int) -> None:
    """Calls `madvise` on every page that these bytes touch."""
    before = address % mmap.PAGESIZE
    _call("madvise", address - before, before + size, advice)


def read_ahead(address: int, size: int) -> None:
    """Has the system start reading these bytes of a mapped file, and does not wait for them."""
    for done in range(0, size, READ_AT_ONCE):
        advise(mmap.MADV_WILLNEED, address + done, min(size - done, READ_AT_ONCE))


def reads_from_disk() -> int:
    """Gives a number that rises whenever this process has a disk read something."""
    import resource  # which Windows lacks

    return resource.getrusage(resource.RUSAGE_SELF).ru_inblock


def _call(name: str, *arguments: int | None) -> int:
    result: int = _function(name)(*arguments)
    if result == -1:
        raise OSError(ctypes.get_errno(), f"{name}: {os.strerror(ctypes.get_errno())}")
    return result


@functools.cache
def _function(name: str) -> Any:
    result, others = c_int64 if name == "mmap" else c_int, _OTHER_ARGUMENTS.get(name, (c_int,))
    prototype = ctypes.CFUNCTYPE(result, c_void_p, c_size_t, *others, use_errno=True)
    return prototype((name, ctypes.CDLL(None)))
