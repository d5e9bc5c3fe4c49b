"""The choices that a module makes for its store. None of them changes a result."""

import dataclasses
from collections.abc import Sequence
from typing import Literal, NamedTuple

import torch
from torch import Tensor

from fbgemm_jit.ops.cache.policy import WAYS
from fbgemm_jit.runtime import host_memory
from fbgemm_jit.runtime.memory import huge_zeros

CachePolicy = Literal["lru", "lfu"]
HostMemory = Literal["mapped", "managed"]
# Of tensors in the host's memory, and of quantized rows on a GPU.
ALIGNMENT = 16


class Names(NamedTuple):
    """The attributes under which a module shows the store's tensors."""

    # By key, as in `Layout`.
    device: dict[str, str]
    host: dict[str, str]
    # A buffer that every checkpoint has. Once it is replaced, some loader has been at work.
    watched: str
    # Tensors that a cast converts along with the rows.
    like_rows: tuple[str, ...] = ()
    # The cache's slots, tags and priorities, if the module shows them as FBGEMM's do.
    cache: tuple[str, ...] = ()


@dataclasses.dataclass(frozen=True)
class Options:
    """A store's settings for its cache, the host's memory and its files."""

    # None gives the cache `cache_share` of the cached rows, within the GPU's free memory.
    cache_rows: int | None = None
    cache_policy: CachePolicy = "lru"
    host_memory: HostMemory = "mapped"
    cache_ways: int = WAYS
    cache_share: float = 0.2
    # What a cache leaves free on a GPU. None leaves half.
    reserved_bytes: float | None = None
    # Whether torch takes the tensors in the host's memory for the GPU's own, as with FBGEMM.
    host_looks_like_device: bool = False
    # Whether those are in the GPU's memory after all.
    enforce_hbm: bool = False
    file_buffer_bytes: int = 0
    # Whether quantized rows take the alignment of each device that they move to.
    aligns_by_device: bool = False
    # Whether fp8 rows, as they are made, loaded or opened, bring the bias of their exponent.
    takes_fp8_bias: bool = False

    @torch.inference_mode(False)
    def host_zeros(self, shape: Sequence[int], dtype: torch.dtype, device: torch.device) -> Tensor:
        """Allocates a tensor in the host's memory, which kernels on `device` can address."""
        if self.enforce_hbm or (self.host_looks_like_device and 0 in shape):
            return huge_zeros(shape, dtype, device)
        zeros = host_memory.zeros(shape, dtype, device, self.host_memory == "managed")
        return host_memory.as_device(zeros, device) if self.host_looks_like_device else zeros

    def is_host_tensor(self, tensor: Tensor, device: torch.device) -> bool:
        """Whether `host_zeros` could have made it, and no other process can write to it."""
        is_for_gpu = device.type == "cuda"
        label = torch.device("cpu") if is_for_gpu and not self.host_looks_like_device else device
        is_pinned = host_memory.allocation_of(tensor) is not None
        return tensor.device == label and (
            tensor.is_meta
            or not tensor.numel()
            or (
                is_pinned == (is_for_gpu and not self.enforce_hbm)
                and not tensor.data_ptr() % ALIGNMENT
                and not (tensor.is_cpu and tensor.is_shared())
            )
        )
