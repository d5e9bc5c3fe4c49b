"""The usual call on the CPU, with as little Python as can be: that is most of a small one's time.

Nothing is refused here. Whatever is unusual or wrong goes the long way, which has the messages.
"""

import ctypes
from typing import Any

import torch
from torch import Tensor

from fbgemm_jit.ops.launch import Operation, cpu_kernel
from fbgemm_jit.runtime import status
from fbgemm_jit.runtime.backends import CPU, backend_of
from fbgemm_jit.runtime.memory import HUGE_PAGE, empty_on_cpu, plain_address, prefer_huge_pages
from fbgemm_jit.runtime.threads import thread_team

# The second word of `Integers`.
IS_WIDE = {torch.int32: False, torch.int64: True}
_SMALL_WORDS = 1024
_SmallScratch = ctypes.c_int64 * _SMALL_WORDS


def takes(tensor: Tensor) -> bool:
    """Whether a tensor is a plain one on the CPU, as the shortcut needs."""
    return type(tensor) is Tensor and tensor.is_cpu and backend_of(tensor) is CPU


def address_of(tensor: Tensor, dims: int) -> int:
    """Gives a tensor's address, or 0 unless a kernel on the CPU can take it as it is."""
    is_usual = type(tensor) is Tensor and tensor.is_cpu and tensor.ndim == dims
    return plain_address(tensor) if is_usual else 0


def integers_of(vectors: list[Tensor]) -> tuple[list[int], list[int]] | None:
    """Gives the words of each vector's `Integers` and its length, or None if any is unusual.

    It is `address_of` for a long list, and asks torch fewer questions. It serves only operators
    that are not composite, whose lazy negations torch has resolved.
    """
    words: list[int] = []
    lengths = []
    try:
        for vector in vectors:
            if not (type(vector) is Tensor and vector.is_cpu and vector.stride() == (1,)):
                return None
            is_wide, length = IS_WIDE[vector.dtype], vector.numel()
            end = (vector.storage_offset() + length) * (8 if is_wide else 4)
            if end > vector.untyped_storage().nbytes():
                return None
            words += vector.data_ptr(), is_wide
            lengths.append(length)
    except (KeyError, RuntimeError):
        return None
    return words, lengths


def head(source: Tensor, offsets: Tensor) -> tuple[int, int, int, int] | None:
    """Gives a struct's usual first fields: a source, the number of segments, their offsets."""
    bounds, is_wide = address_of(offsets, 1), IS_WIDE.get(offsets.dtype)
    if bounds and is_wide is not None and takes(source) and (start := plain_address(source)):
        return start, offsets.numel() - 1, bounds, is_wide
    return None


def new_vector(size: int, dtype: torch.dtype) -> Tensor:
    """Allocates a vector, in a third of the time that `launch.empty` takes."""
    vector = empty_on_cpu((size,), (1,), dtype)
    return prefer_huge_pages(vector) if size * dtype.itemsize > HUGE_PAGE else vector


def scratch(words: int) -> tuple[Any, int]:
    """Allocates scratch memory, and gives its owner and its address.

    Keep the owner until the last call.
    """
    if words <= _SMALL_WORDS:
        array = _SmallScratch()
        return array, ctypes.addressof(array)
    tensor = new_vector(words, torch.int64)
    return tensor, tensor.data_ptr()


def succeeds(operation: Operation, *words: int) -> bool:
    """Runs a kernel on the CPU, and tells whether it found no fault."""
    kernel, pack = cpu_kernel(operation)
    return not kernel(pack(*thread_team() + words), status.Fault())


def attempt(operation: Operation, result: Tensor, *words: int) -> Tensor | None:
    """Fills and gives `result`, or None. The struct has `words`, and then the result's address."""
    if result.nbytes > HUGE_PAGE:
        prefer_huge_pages(result)
    kernel, pack = cpu_kernel(operation)
    request = pack(*thread_team() + words, result.data_ptr())
    return None if kernel(request, status.Fault()) else result
