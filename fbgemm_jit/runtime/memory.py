"""The memory behind a tensor: whether it is there, and how the OS pages it."""

import contextlib
import mmap
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from fbgemm_jit.errors import InputError
from fbgemm_jit.runtime.mapping import advise

HUGE_PAGE = 2 << 20
_ADVICE = getattr(mmap, "MADV_HUGEPAGE", None)  # Linux only
_MADV_COLLAPSE = 25  # since Linux 6.1

# Takes a shape, strides and a dtype. It is torch.compile's own, which skips the dispatcher.
empty_on_cpu: Callable[[Sequence[int], Sequence[int], torch.dtype], Tensor]
empty_on_cpu = torch._C._dynamo.guards._empty_strided_cpu  # type: ignore[attr-defined]


def checked_address(tensor: Tensor, name: str) -> int:
    """Gives a tensor's address, if its storage is there and large enough.

    Storage can be freed or shrunk under a tensor, and then even torch's own reads crash.
    """
    try:
        address, room = tensor.data_ptr(), tensor.untyped_storage().nbytes()
    except RuntimeError:
        raise InputError(f"{name} must be a dense tensor with storage of its own") from None
    span = tensor.numel()
    if span and not tensor.is_contiguous():
        span = 1 + sum((n - 1) * s for n, s in zip(tensor.shape, tensor.stride(), strict=True))
    if span and not (address and (tensor.storage_offset() + span) * tensor.itemsize <= room):
        if tensor.is_meta:
            raise InputError(f"{name} is on the meta device, where tensors have no contents")
        raise InputError(f"the storage of {name} has been freed, or is too small for its shape")
    return address


def huge_zeros(shape: Sequence[int], dtype: torch.dtype, device: torch.device) -> Tensor:
    """Allocates zeros in huge pages, also for float8, which older torch cannot fill."""
    tensor = prefer_huge_pages(torch.empty(shape, dtype=dtype, device=device))
    (tensor.view(torch.uint8) if tensor.itemsize == 1 else tensor).zero_()
    return tensor


def plain_address(tensor: Tensor) -> int:
    """Quickly gives a contiguous tensor's address, or 0 for any tensor that needs more care."""
    try:
        first = tensor.storage_offset()
        end = tensor.nbytes + (first and first * tensor.itemsize)
        if tensor.is_contiguous() and end <= tensor.untyped_storage().nbytes():
            return 0 if tensor.is_neg() else tensor.data_ptr()
    except RuntimeError:
        pass
    return 0


def write_count(tensor: Tensor) -> int:
    """Counts the writes that torch has made, which a kernel's are not among."""
    return 0 if tensor.is_inference() else tensor._version


def count_write(tensor: Tensor) -> None:
    """Adds a kernel's write to `write_count`."""
    if not tensor.is_inference():
        torch.autograd.graph.increment_version(tensor)


def prefer_huge_pages(tensor: Tensor, is_written: bool = False) -> Tensor:
    """Asks the system to put a large tensor in huge pages, and gives the tensor.

    Without them, random rows of a table each miss the TLB, and a new output faults often.

    Memory that `is_written` already has its pages merged, which takes as long as a copy. This is
    advice, so a refusal is no error.
    """
    if type(tensor) is not Tensor or tensor.layout is not torch.strided:
        return tensor
    if tensor.nbytes >= 2 * HUGE_PAGE and tensor.is_cpu and _ADVICE:
        start = -(-tensor.data_ptr() // HUGE_PAGE) * HUGE_PAGE
        length = (tensor.data_ptr() + tensor.nbytes - start) // HUGE_PAGE * HUGE_PAGE
        with contextlib.suppress(OSError):
            advise(_ADVICE, start, length)
            if is_written:
                advise(_MADV_COLLAPSE, start, length)
    return tensor
