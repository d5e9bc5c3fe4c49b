"""A GPU's memory that grows in place: the driver maps more pages after those that it has."""

import contextlib
import ctypes
import dataclasses
import sys
import weakref
from ctypes import byref, c_size_t, c_uint64
from typing import Any

import torch
from torch import Tensor

from fbgemm_jit.runtime import driver, host_memory
from fbgemm_jit.runtime.mapping import rooms_for


def ordinal_for(device: torch.device) -> int | None:
    """Gives the number of a GPU whose driver can grow memory in place, or else None."""
    if device.type != "cuda" or torch.version.hip is not None or sys.platform != "linux":
        return None
    ordinal = torch.cuda.current_device() if device.index is None else device.index
    attribute = driver.DEVICE_ATTRIBUTE_VIRTUAL_MEMORY_MANAGEMENT_SUPPORTED
    return ordinal if driver.has(ordinal, attribute) else None


@dataclasses.dataclass
class _Addresses(host_memory.Allocation):
    """A range of a GPU's addresses that is reserved, and the memory that is mapped there."""

    # The driver's handle and the size of each piece of memory that is mapped here, in order.
    pieces: list[tuple[int, int]] = dataclasses.field(default_factory=list)
    # Once they are mapped at other addresses too, those answer for the handles.
    owns_pieces: bool = False

    @property
    def mapped(self) -> int:
        return sum(size for _, size in self.pieces)

    def calls_to_free(self) -> list[tuple[Any, ...]]:
        calls, address = list[tuple[Any, ...]](), self.address
        for handle, size in self.pieces:
            calls += [("cuMemUnmap", address, size), *[("cuMemRelease", handle)] * self.owns_pieces]
            address += size
        return [*calls, (self.release, self.address, self.size)]


class _Lease:
    """Owns a range of addresses. Tensors keep it alive, and its end frees them."""

    def __init__(self, addresses: _Addresses) -> None:
        self.addresses = addresses
        weakref.finalize(self, host_memory.free_when_idle, addresses).atexit = False


class DevicePages:
    """A GPU's memory that grows in place.

    Nothing is ever copied: when its addresses run out, the same pages are mapped at new ones.
    """

    def __init__(self, device: torch.device, ordinal: int) -> None:
        self._device, self._ordinal, granule = device, ordinal, c_size_t()
        place = driver.Location(driver.MEM_LOCATION_TYPE_DEVICE, ordinal)
        self._kind = driver.AllocationProp(driver.MEM_ALLOCATION_TYPE_PINNED, 0, place)
        self._access = driver.AccessDesc(place, driver.MEM_ACCESS_FLAGS_PROT_READWRITE)
        least = driver.MEM_ALLOC_GRANULARITY_MINIMUM
        self._call("cuMemGetAllocationGranularity", byref(granule), byref(self._kind), least)
        self._granule = granule.value
        self._lease: _Lease | None = None

    def grow(self, size: int) -> Tensor:
        """Gives at least so many bytes. New ones have any contents. Older tensors stay good."""
        size += -size % self._granule
        host_memory.free_the_dead()
        for is_last_try in (False, True):
            try:
                lease = self._map_up_to(size)
                break
            except driver.OutOfMemory as error:
                if is_last_try:
                    raise torch.cuda.OutOfMemoryError(
                        f"{self._device} has no memory for {size:,} bytes of a table that has to "
                        f"grow, so no key was added; give it a max_rows ({error})"
                    ) from None
                torch.cuda.empty_cache()
        buffer = (ctypes.c_uint8 * lease.addresses.mapped).from_address(lease.addresses.address)
        vars(buffer)["lease"] = lease
        return host_memory.relabelled(torch.frombuffer(buffer, dtype=torch.uint8), self._device)

    def _map_up_to(self, size: int) -> _Lease:
        """Maps pages until there are `size` bytes. If it fails, the memory is as it was."""
        old = lease = self._lease
        if lease is None or size > lease.addresses.size:
            lease = self._reserve(size)
            for piece in old.addresses.pieces if old else ():
                self._append(lease.addresses, *piece)
        if (more := size - lease.addresses.mapped) > 0:
            handle = c_uint64()
            self._call("cuMemCreate", byref(handle), more, byref(self._kind), 0)
            try:
                self._append(lease.addresses, handle.value, more)
            except driver.DriverError:
                self._call("cuMemRelease", handle.value)
                raise
        if old:
            old.addresses.owns_pieces = False
        lease.addresses.owns_pieces, self._lease = True, lease
        return lease

    def _reserve(self, size: int) -> _Lease:
        *larger, least = rooms_for(size)
        for room in larger:
            with contextlib.suppress(driver.OutOfMemory):
                return self._reserve_exactly(room)
        return self._reserve_exactly(least)

    def _reserve_exactly(self, room: int) -> _Lease:
        address, ordinal = c_uint64(), self._ordinal
        self._call("cuMemAddressReserve", byref(address), room, self._granule, 0, 0)
        return _Lease(_Addresses(address.value, room, ordinal, "cuMemAddressFree", {ordinal}))

    def _append(self, addresses: _Addresses, handle: int, size: int) -> None:
        end = addresses.address + addresses.mapped
        self._call("cuMemMap", end, size, 0, handle, 0)
        try:
            self._call("cuMemSetAccess", end, size, byref(self._access), 1)
        except BaseException:
            self._call("cuMemUnmap", end, size)
            raise
        addresses.pieces.append((handle, size))

    def _call(self, name: str, *arguments: object) -> None:
        driver.call(self._ordinal, name, *arguments)
