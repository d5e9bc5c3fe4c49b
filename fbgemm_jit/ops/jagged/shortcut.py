"""A short way through Python for the usual call on the CPU, where it takes most of a small one.

It refuses nothing. Whatever is unusual or wrong goes the long way, which has the messages.
"""

import torch
from torch import Tensor

from fbgemm_jit.jit import gpu, status, thread_team
from fbgemm_jit.jit.memory import HUGE_PAGE, plain_address, prefer_huge_pages
from fbgemm_jit.ops.launch import Operation, _cpu_kernel, _packer

_IS_WIDE = {torch.int32: False, torch.int64: True}


def address(tensor: Tensor) -> int:
    """0 unless a kernel can take it as it is."""
    return plain_address(tensor) if type(tensor) is Tensor and tensor.is_cpu else 0


def head(source: Tensor, offsets: Tensor) -> tuple[int, int, int, int] | None:
    """The fields that each struct starts with: the source, the number of segments, the offsets."""
    start, bounds, is_wide = address(source), address(offsets), _IS_WIDE.get(offsets.dtype)
    if start and bounds and is_wide is not None and offsets.ndim == 1:
        return (
            None if gpu.runs_kernels_for(source) else (start, offsets.numel() - 1, bounds, is_wide)
        )
    return None


def attempt(operation: Operation, result: Tensor, *words: int) -> Tensor | None:
    """The struct has `words`, and then the result."""
    if result.nbytes > HUGE_PAGE:
        prefer_huge_pages(result)
    request = _packer(len(words) + 4)(*thread_team(), *words, result.data_ptr())
    return None if _cpu_kernel(operation)(request, status.Fault()) else result
