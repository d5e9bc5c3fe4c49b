"""The calls of CUDA's driver, about memory and captures, that torch does not offer."""

import ctypes
import functools
from ctypes import POINTER, byref, c_char_p, c_int, c_size_t, c_uint, c_uint64, c_void_p
from typing import Any

from fbgemm_jit.errors import Error

# As in cuda.h, less the prefix CU_.
MEMHOSTREGISTER_PORTABLE = 1
MEMHOSTREGISTER_DEVICEMAP = 2
MEMHOSTALLOC_PORTABLE = 1
MEMHOSTALLOC_DEVICEMAP = 2
MEM_ATTACH_GLOBAL = 1
MEM_ADVISE_SET_PREFERRED_LOCATION = 3
MEM_ADVISE_SET_ACCESSED_BY = 5
DEVICE_CPU = -1
DEVICE_ATTRIBUTE_CONCURRENT_MANAGED_ACCESS = 89
DEVICE_ATTRIBUTE_CAN_USE_HOST_POINTER_FOR_REGISTERED_MEM = 91
DEVICE_ATTRIBUTE_VIRTUAL_MEMORY_MANAGEMENT_SUPPORTED = 102
MEM_ALLOCATION_TYPE_PINNED = 1
MEM_LOCATION_TYPE_DEVICE = 1
MEM_ACCESS_FLAGS_PROT_READWRITE = 3
MEM_ALLOC_GRANULARITY_MINIMUM = 0
STREAM_CAPTURE_MODE_RELAXED = 2


# As in cuda.h, less the prefix CUmem.
class Location(ctypes.Structure):
    _fields_ = ("type", c_int), ("id", c_int)


class AllocationProp(ctypes.Structure):
    _fields_ = (
        ("type", c_int),
        ("requestedHandleTypes", c_int),
        ("location", Location),
        ("win32HandleMetaData", c_void_p),
        ("allocFlags", c_uint64),
    )


class AccessDesc(ctypes.Structure):
    _fields_ = ("location", Location), ("flags", c_int)


# Exported symbols, whose arguments never change. Newer headers map some names to later versions.
PROTOTYPES: dict[str, tuple[Any, ...]] = {
    "cuInit": (c_uint,),
    "cuGetErrorName": (c_int, POINTER(c_char_p)),
    "cuDeviceGet": (POINTER(c_int), c_int),
    "cuDeviceGetAttribute": (POINTER(c_int), c_int, c_int),
    "cuDevicePrimaryCtxRetain": (POINTER(c_void_p), c_int),
    "cuCtxPushCurrent_v2": (c_void_p,),
    "cuCtxPopCurrent_v2": (POINTER(c_void_p),),
    "cuCtxSynchronize": (),
    "cuMemHostRegister_v2": (c_void_p, c_size_t, c_uint),
    "cuMemHostUnregister": (c_void_p,),
    "cuMemHostAlloc": (POINTER(c_void_p), c_size_t, c_uint),
    "cuMemFreeHost": (c_void_p,),
    "cuMemAllocManaged": (POINTER(c_uint64), c_size_t, c_uint),
    "cuMemFree_v2": (c_uint64,),
    "cuMemAdvise": (c_uint64, c_size_t, c_int, c_int),
    "cuMemPrefetchAsync": (c_uint64, c_size_t, c_int, c_void_p),
    "cuMemGetAllocationGranularity": (POINTER(c_size_t), POINTER(AllocationProp), c_int),
    "cuMemAddressReserve": (POINTER(c_uint64), c_size_t, c_size_t, c_uint64, c_uint64),
    "cuMemAddressFree": (c_uint64, c_size_t),
    "cuMemCreate": (POINTER(c_uint64), c_size_t, POINTER(AllocationProp), c_uint64),
    "cuMemRelease": (c_uint64,),
    "cuMemMap": (c_uint64, c_size_t, c_size_t, c_uint64, c_uint64),
    "cuMemUnmap": (c_uint64, c_size_t),
    "cuMemSetAccess": (c_uint64, c_size_t, POINTER(AccessDesc), c_size_t),
    "cuStreamGetCaptureInfo": (c_void_p, POINTER(c_int), POINTER(c_uint64)),
    "cuThreadExchangeStreamCaptureMode": (POINTER(c_int),),
}


class DriverError(Error, RuntimeError):
    """CUDA's driver is missing, or refused a call."""


class OutOfMemory(DriverError):
    """The driver lacks memory, or addresses."""


def call(ordinal: int, name: str, *arguments: object) -> None:
    """Calls the driver in torch's context for a GPU, whichever is current on this thread."""
    _call("cuCtxPushCurrent_v2", _context(ordinal))
    try:
        _call(name, *arguments)
    finally:
        _call("cuCtxPopCurrent_v2", byref(c_void_p()))


@functools.cache
def device(ordinal: int) -> int:
    """Gives the driver's handle of a GPU."""
    handle = c_int()
    _call("cuInit", 0)
    _call("cuDeviceGet", byref(handle), ordinal)
    return handle.value


def has(ordinal: int, attribute: int) -> bool:
    """Whether a GPU has one of the driver's attributes."""
    value = c_int()
    _call("cuDeviceGetAttribute", byref(value), attribute, device(ordinal))
    return bool(value.value)


def capture_of(ordinal: int, stream: int) -> int:
    """Numbers the capture that a stream is in. No other in this process has that number."""
    number = c_uint64()
    call(ordinal, "cuStreamGetCaptureInfo", stream, byref(c_int()), byref(number))
    return number.value


def ignore_captures(ordinal: int) -> None:
    """Lets this thread allocate and wait, which would spoil a capture on any other."""
    call(ordinal, "cuThreadExchangeStreamCaptureMode", byref(c_int(STREAM_CAPTURE_MODE_RELAXED)))


@functools.cache
def _context(ordinal: int) -> c_void_p:
    context = c_void_p()
    _call("cuDevicePrimaryCtxRetain", byref(context), device(ordinal))
    return context


def _call(name: str, *arguments: object) -> None:
    if status := _function(name)(*arguments):
        text = c_char_p()
        _function("cuGetErrorName")(status, byref(text))
        kind = OutOfMemory if text.value == b"CUDA_ERROR_OUT_OF_MEMORY" else DriverError
        raise kind(f"{name} failed with {text.value.decode() if text.value else status}")


@functools.cache
def _function(name: str) -> Any:
    try:
        return ctypes.CFUNCTYPE(c_int, *PROTOTYPES[name])((name, ctypes.CDLL("libcuda.so.1")))
    except OSError as error:
        raise DriverError(f"NVIDIA's driver for Linux could not be opened: {error}") from None
