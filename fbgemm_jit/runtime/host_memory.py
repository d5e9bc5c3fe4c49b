"""Memory of the host's that a GPU's kernels read and write in place."""

import collections
import contextlib
import ctypes
import dataclasses
import math
import mmap
import os
import sys
import warnings
import weakref
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils import dlpack

from fbgemm_jit.errors import InputError
from fbgemm_jit.runtime import driver
from fbgemm_jit.runtime.backends import CUDA
from fbgemm_jit.runtime.mapping import advise
from fbgemm_jit.runtime.memory import huge_zeros, prefer_huge_pages

_CPU = torch.device("cpu")
_DLPACK_TYPES = {"cpu": 1, "cuda": 2}


@dataclasses.dataclass
class Allocation:
    """A block of the host's memory that GPUs can address, and how to free it."""

    address: int
    size: int
    ordinal: int
    # The driver's call that frees it.
    release: str
    # The GPUs whose kernels may have been given the address.
    users: set[int]
    # If they are ours, and only registered with the driver.
    pages: mmap.mmap | None = None
    # Whether it is mapped memory in place of managed.
    is_substitute: bool = False
    process: int = dataclasses.field(default_factory=os.getpid)

    @property
    def is_managed(self) -> bool:
        return self.release == "cuMemFree_v2"

    def calls_to_free(self) -> list[tuple[Any, ...]]:
        return [(self.release, self.address)]


_live: dict[int, Allocation] = {}
_dead: collections.deque[Allocation] = collections.deque()


def zeros(
    shape: Sequence[int],
    dtype: torch.dtype,
    device: torch.device,
    managed: bool = False,
    advised: bool = True,
) -> Tensor:
    """Allocates a CPU tensor that kernels on `device` can address, or for "meta" a meta tensor.

    For a GPU it is pinned and mapped, or else `managed` by CUDA, which keeps it on the host if it
    is `advised`. A forked child must not touch it. The host sees a kernel's writes after a wait.

    Where the host may not touch managed memory while any kernel runs, as on WSL2, it is mapped.
    """
    if any(length < 0 for length in shape):
        raise InputError(f"sizes cannot be negative, but are {list(shape)}")
    with torch.inference_mode(False):
        if device.type in ("cpu", "meta"):
            return huge_zeros(shape, dtype, device)
        # An empty tensor has an address too, by which it is known.
        size = max(math.prod(shape), 1) * dtype.itemsize
        if size > sys.maxsize:
            raise InputError(f"a tensor of shape {list(shape)} is too large to address")
        ordinal = _ordinal(device)
        free_the_dead()
        kind = "pinned host"
        try:
            if managed and driver.has(ordinal, driver.DEVICE_ATTRIBUTE_CONCURRENT_MANAGED_ACCESS):
                kind = "managed"
                flat = _managed(size, ordinal, advised)
            else:
                flat = _mapped(size, ordinal)
                _live[flat.data_ptr()].is_substitute = managed
        except (OSError, driver.DriverError) as error:
            raise driver.DriverError(
                f"could not allocate {size:,} bytes of {kind} memory for {device}: {error}"
            ) from None
        return flat.view(dtype)[: math.prod(shape)].view(tuple(shape)).detach()


def is_reachable(tensor: Tensor, device: torch.device) -> bool:
    """Whether kernels on `device` can use this tensor's address."""
    if tensor.device == device:
        return True
    if device.type != "cuda":
        return False
    if tensor.is_cpu and (allocation := allocation_of(tensor)):
        allocation.users.add(_ordinal(device))
        return True
    return tensor.is_cuda and tensor.device.index == _ordinal(device)


def allocation_of(tensor: Tensor) -> Allocation | None:
    """Finds the allocation behind a tensor, through any view and on either device."""
    if type(tensor).__torch_dispatch__ is not Tensor.__torch_dispatch__:  # Fake, or a wrapper.
        return None
    try:
        return _live.get(tensor.untyped_storage().data_ptr())
    except RuntimeError:  # It has no storage.
        return None


def as_device(tensor: Tensor, device: torch.device) -> Tensor:
    """Views the same memory as a tensor on `device`, which keeps it alive and has no gradient."""
    if device.type == "cuda":
        device = torch.device("cuda", _ordinal(device))
    if tensor.device == device or (tensor.is_cpu and device.type == "cpu"):
        return tensor
    allocation = allocation_of(tensor)
    if allocation is None or device.type not in _DLPACK_TYPES:
        raise InputError(
            f"a tensor on {tensor.device} can be seen from {device} only if it is in mapped or "
            "managed memory, which a CPU shares with its GPUs"
        )
    if device.type == "cuda":
        allocation.users.add(device.index)
    with torch.inference_mode(False):
        count = tensor.untyped_storage().nbytes() // tensor.itemsize
        whole = tensor.detach().as_strided((count,), (1,), 0).view(torch.uint8)
        flat = relabelled(whole, device).view(tensor.dtype)
        return flat.as_strided(tensor.shape, tensor.stride(), tensor.storage_offset()).detach()


def as_cpu(tensor: Tensor) -> Tensor:
    """Undoes `as_device`, and does not wait for the GPU."""
    return tensor if tensor.is_meta else as_device(tensor, _CPU)


def keep_from_children(allocation: Allocation) -> None:
    """Leaves an allocation out of any process that is forked from this one.

    Otherwise a fork copies every pinned page, or parts this process from the GPU's pages.
    """
    advise(mmap.MADV_DONTFORK, allocation.address, allocation.size)


def _ordinal(device: torch.device) -> int:
    if device.type != "cuda" or torch.version.hip is not None:
        raise InputError(f"only an NVIDIA GPU can use the host's memory, and {device} is not one")
    index: int | None = device.index
    return torch.cuda.current_device() if index is None else index


def _mapped(size: int, ordinal: int) -> Tensor:
    """Allocates pinned memory that is mapped for a GPU.

    torch's own pinned memory is rounded up to a power of two, and never given back.
    """
    if driver.has(ordinal, driver.DEVICE_ATTRIBUTE_CAN_USE_HOST_POINTER_FOR_REGISTERED_MEM):
        return _registered(size, ordinal)
    # What the driver allocates has one address everywhere, also on WSL2.
    address, flags = ctypes.c_void_p(), driver.MEMHOSTALLOC_PORTABLE | driver.MEMHOSTALLOC_DEVICEMAP
    driver.call(ordinal, "cuMemHostAlloc", ctypes.byref(address), size, flags)
    allocation = Allocation(address.value or 0, size, ordinal, "cuMemFreeHost", {ordinal})
    flat = _owner(allocation)
    keep_from_children(allocation)
    return flat.zero_()


def _registered(size: int, ordinal: int) -> Tensor:
    """Allocates pages of our own, which can be huge ones, and registers them with the driver."""
    pages = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE)
    address = prefer_huge_pages(torch.frombuffer(pages, dtype=torch.uint8)).data_ptr()
    allocation = Allocation(address, size, ordinal, "cuMemHostUnregister", {ordinal}, pages)
    keep_from_children(allocation)
    flags = driver.MEMHOSTREGISTER_PORTABLE | driver.MEMHOSTREGISTER_DEVICEMAP
    driver.call(ordinal, "cuMemHostRegister_v2", address, size, flags)
    return _owner(allocation)


def _managed(size: int, ordinal: int, advised: bool) -> Tensor:
    """Allocates zeroed bytes that CUDA manages, and keeps on the host if they are `advised`."""
    address = ctypes.c_uint64()
    driver.call(ordinal, "cuMemAllocManaged", ctypes.byref(address), size, driver.MEM_ATTACH_GLOBAL)
    allocation = Allocation(address.value, size, ordinal, "cuMemFree_v2", {ordinal})
    flat = _owner(allocation)
    if advised:
        for advice, place in (
            (driver.MEM_ADVISE_SET_PREFERRED_LOCATION, driver.DEVICE_CPU),
            (driver.MEM_ADVISE_SET_ACCESSED_BY, driver.device(ordinal)),
        ):
            driver.call(ordinal, "cuMemAdvise", address.value, size, advice, place)
        keep_from_children(allocation)
    return flat.zero_()


def _owner(allocation: Allocation) -> Tensor:
    """Gives an allocation's bytes as a tensor, which frees them when its storage ends."""
    buffer = (ctypes.c_uint8 * allocation.size).from_address(allocation.address)
    _live[allocation.address] = allocation
    weakref.finalize(buffer, _retire, allocation).atexit = False
    return torch.frombuffer(buffer, dtype=torch.uint8)


def _retire(allocation: Allocation) -> None:
    """Frees an allocation whose last tensor has gone, once no GPU is using it."""
    # A child leaves it in _live: even unmapping it could hit what the child has put there since.
    if allocation.process == os.getpid():
        free_when_idle(_live.pop(allocation.address))


def free_when_idle(allocation: Allocation) -> None:
    """Frees it once no queued kernel can use it. A forked child leaves it to its parent."""
    if allocation.process == os.getpid():
        _dead.append(allocation)
        free_the_dead()


def free_the_dead() -> None:
    """Frees the allocations that no tensor uses any more.

    Waiting would spoil the capture of a CUDA graph, so then they are left for the next call.
    """
    with contextlib.suppress(IndexError):  # Another thread may take the last.
        while _dead[0].process == os.getpid() and not _is_capturing():
            allocation = _dead.popleft()
            try:
                for ordinal in tuple(allocation.users):
                    driver.call(ordinal, "cuCtxSynchronize")
                for call in allocation.calls_to_free():
                    driver.call(allocation.ordinal, *call)
            except driver.DriverError as error:
                # A GPU may still be using it, so it stays mapped.
                _live[allocation.address] = allocation
                warnings.warn(f"{allocation.size:,} bytes were not freed: {error}", stacklevel=1)


def _is_capturing() -> bool:
    return torch.cuda.is_initialized() and CUDA.is_capturing()


def relabelled(flat: Tensor, device: torch.device) -> Tensor:
    """Gives the same memory as a tensor on another device.

    DLPack is torch's one public way to wrap an address as a tensor on a device of our choice.
    """
    capsule = dlpack.to_dlpack(flat)  # type: ignore[attr-defined]
    prototype = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)
    record = prototype(("PyCapsule_GetPointer", ctypes.pythonapi))(capsule, b"dltensor")
    # A DLTensor starts with the address, then the device's type and ordinal.
    label = (ctypes.c_int32 * 2).from_address(record + ctypes.sizeof(ctypes.c_void_p))
    label[:] = [_DLPACK_TYPES[device.type], device.index or 0]
    return dlpack.from_dlpack(capsule)
