"""Asks the OS for huge pages, without which random rows of a large table each miss the TLB."""

import ctypes
import mmap

from torch import Tensor

_HUGE_PAGE = 2 << 20


def prefer_huge_pages(tensor: Tensor) -> Tensor:
    """Works best before the memory is first written. It is advice, so a refusal is no error."""
    advice = getattr(mmap, "MADV_HUGEPAGE", None)
    if advice is not None and type(tensor) is Tensor and tensor.is_cpu:
        start = -(-tensor.data_ptr() // _HUGE_PAGE) * _HUGE_PAGE
        length = (tensor.data_ptr() + tensor.nbytes - start) // _HUGE_PAGE * _HUGE_PAGE
        if length > 0:
            ctypes.CDLL(None).madvise(ctypes.c_void_p(start), ctypes.c_size_t(length), advice)
    return tensor
