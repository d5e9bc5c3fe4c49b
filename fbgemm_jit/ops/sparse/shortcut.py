"""The usual call on the CPU, with as little Python as can be: that is most of a small one's time.

Nothing is refused here. Whatever is unusual or wrong goes the long way, which has the messages.
"""

import ctypes
from typing import Any

import torch
from torch import Tensor

from fbgemm_jit.jit import gpu, status, thread_team
from fbgemm_jit.jit.memory import plain_address
from fbgemm_jit.ops.launch import Operation, _cpu_kernel, _packer, empty

# The second word of `Integers`.
IS_WIDE = {torch.int32: False, torch.int64: True}
_SMALL_WORDS = 1024
_SmallScratch = ctypes.c_int64 * _SMALL_WORDS


def takes(tensor: Tensor) -> bool:
    return type(tensor) is Tensor and tensor.is_cpu and not gpu.runs_kernels_for(tensor)


def address_of(tensor: Tensor, dims: int) -> int:
    """Gives 0 unless a kernel on the CPU can take it as it is."""
    is_usual = type(tensor) is Tensor and tensor.is_cpu and tensor.ndim == dims
    return plain_address(tensor) if is_usual else 0


def scratch(like: Tensor, words: int) -> tuple[Any, int]:
    """Its owner, to be kept until the last call, and its address."""
    if words <= _SMALL_WORDS:
        array = _SmallScratch()
        return array, ctypes.addressof(array)
    tensor = empty(like, (words,), torch.int64)
    return tensor, tensor.data_ptr()


def succeeds(operation: Operation, *words: int) -> bool:
    words = thread_team() + words
    return not _cpu_kernel(operation)(_packer(len(words))(*words), status.Fault())
