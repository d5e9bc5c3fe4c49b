"""Hints to CUDA about managed memory, under the names of its runtime."""

import enum

import torch
from torch import Tensor

from fbgemm_jit.ops import unified_memory

cudaMemoryAdvise = enum.Enum("cudaMemoryAdvise", unified_memory.ADVICE)  # type: ignore[misc]


def cudaMemAdvise(t: Tensor, advice: enum.Enum) -> None:
    """Gives CUDA advice about a tensor in managed memory."""
    torch.ops.fbgemm_jit.cuda_mem_advise(t, advice.value)


def cudaMemPrefetchAsync(t: Tensor, device_t: Tensor | None = None) -> None:
    """Starts to move a tensor's managed memory to a device."""
    torch.ops.fbgemm_jit.cuda_mem_prefetch_async(t, device_t)
