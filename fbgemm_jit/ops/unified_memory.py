"""Tensors in the host's memory that torch takes for a GPU's own. A CPU gets ordinary ones."""

import torch
from torch import Tensor

from fbgemm_jit.errors import InputError
from fbgemm_jit.ops.declare import no_result, operator
from fbgemm_jit.runtime import driver, host_memory
from fbgemm_jit.runtime.backends import CUDA

# CUDA's cudaMemoryAdvise, in order from 1.
ADVICE = tuple(
    f"cudaMemAdvise{verb}{subject}"
    for subject in ("ReadMostly", "PreferredLocation", "AccessedBy")
    for verb in ("Set", "Unset")
)


def _fake_new(self: Tensor, sizes: list[int], is_host_mapped: bool = False) -> Tensor:
    return self.new_empty(sizes)


def _fake_alias(t: Tensor, prototype: Tensor | None = None) -> Tensor:
    device = t.device if t.is_meta else "cpu" if prototype is None else prototype.device
    return t.new_empty_strided(t.shape, t.stride(), device=device)


def _fake_clone(t: Tensor) -> Tensor:
    return t.new_empty(t.shape, device="meta" if t.is_meta else "cpu")


def _new(like: Tensor, sizes: list[int], managed: bool, advised: bool = True) -> Tensor:
    on_host = host_memory.zeros(sizes, like.dtype, like.device, managed, advised)
    return host_memory.as_device(on_host, like.device)


@operator("new_managed_tensor", _fake_new)
def new_managed_tensor(self: Tensor, sizes: list[int]) -> Tensor:
    """Zeros with the dtype and device of `self`, in managed memory that stays on the host."""
    return _new(self, sizes, managed=True)


@operator("new_vanilla_managed_tensor", _fake_new)
def new_vanilla_managed_tensor(self: Tensor, sizes: list[int]) -> Tensor:
    """Zeros with the dtype and device of `self`, in managed memory that moves to its user."""
    return _new(self, sizes, managed=True, advised=False)


@operator("new_host_mapped_tensor", _fake_new)
def new_host_mapped_tensor(self: Tensor, sizes: list[int]) -> Tensor:
    """Zeros with the dtype and device of `self`, in pinned and mapped host memory."""
    return _new(self, sizes, managed=False)


@operator("new_unified_tensor", _fake_new)
def new_unified_tensor(self: Tensor, sizes: list[int], is_host_mapped: bool) -> Tensor:
    """Allocates zeros as `new_host_mapped_tensor` or `new_managed_tensor` does."""
    return _new(self, sizes, managed=not is_host_mapped)


@operator("uvm_storage", composite=True)
def uvm_storage(t: Tensor) -> bool:
    """Whether a tensor, on either device, is in managed or mapped memory."""
    return host_memory.allocation_of(t) is not None


@operator("is_uvm_tensor", composite=True)
def is_uvm_tensor(t: Tensor) -> bool:
    """Whether a tensor is a GPU's view of managed or mapped memory."""
    return t.is_cuda and uvm_storage(t)


@operator("uvm_to_cpu", _fake_alias)
def uvm_to_cpu(t: Tensor) -> Tensor:
    """Gives a CPU tensor that shares a UVM tensor's memory, without waiting for the GPU."""
    _check_uvm("t", t)
    return host_memory.as_cpu(t)


@operator("uvm_to_cpu_clone", _fake_clone)
def uvm_to_cpu_clone(t: Tensor) -> Tensor:
    """Copies a UVM tensor to ordinary memory, once its GPU has finished."""
    on_host = uvm_to_cpu(t)
    CUDA.wait(t.device)
    return on_host.clone(memory_format=torch.contiguous_format)


@operator("uvm_to_device", _fake_alias)
def uvm_to_device(self: Tensor, prototype: Tensor) -> Tensor:
    """Gives a tensor on the device of `prototype` that shares a UVM tensor's memory."""
    _check_uvm("self", self)
    return host_memory.as_device(host_memory.as_cpu(self), prototype.device)


@operator("cuda_mem_advise", no_result)
def cuda_mem_advise(t: Tensor, advice: int) -> None:
    """Gives CUDA one `cudaMemoryAdvise` about a tensor in managed memory, for its own device."""
    if not 1 <= advice <= len(ADVICE):
        raise InputError(f"advice must be from 1 to {len(ADVICE)}, but is {advice}")
    allocation = _managed_allocation(t)
    if t.numel() and allocation.is_managed:
        driver.call(allocation.ordinal, "cuMemAdvise", *_extent(t), advice, _place(t))


@operator("cuda_mem_prefetch_async", no_result)
def cuda_mem_prefetch_async(t: Tensor, device_t: Tensor | None) -> None:
    """Starts to move managed memory to the device of `t`, on the stream of `device_t` or `t`."""
    allocation = _managed_allocation(t)
    device = (t if device_t is None else device_t).device
    if device.type != "cuda":
        raise InputError(f"device_t must be on the GPU whose stream moves t, but {device} is none")
    if t.numel() and allocation.is_managed:
        stream, ordinal = CUDA.stream_and_ordinal(device)
        allocation.users.add(ordinal)
        driver.call(ordinal, "cuMemPrefetchAsync", *_extent(t), _place(t), stream)


@operator("uvm_mem_advice_dont_fork", no_result)
def uvm_mem_advice_dont_fork(t: Tensor) -> None:
    """Keeps all of a tensor's managed or mapped storage out of forked children."""
    host_memory.keep_from_children(_allocation(t))


def _check_uvm(name: str, tensor: Tensor) -> None:
    if not is_uvm_tensor(tensor):
        what = "a CPU's view of one" if uvm_storage(tensor) else f"ordinary, on {tensor.device}"
        raise InputError(f"{name} must be a GPU tensor in managed or mapped memory, but is {what}")


def _allocation(t: Tensor) -> host_memory.Allocation:
    if allocation := host_memory.allocation_of(t):
        return allocation
    raise InputError(f"t must be in unified memory, but is an ordinary tensor on {t.device}")


def _managed_allocation(t: Tensor) -> host_memory.Allocation:
    allocation = _allocation(t)
    if not (allocation.is_managed or allocation.is_substitute):
        raise InputError("t must be in managed memory, but is in mapped memory, which never moves")
    return allocation


def _extent(t: Tensor) -> tuple[int, int]:
    """Gives the address and the size of the memory that a tensor spans."""
    span = 1 + sum((size - 1) * step for size, step in zip(t.shape, t.stride(), strict=True))
    return t.data_ptr(), span * t.itemsize


def _place(t: Tensor) -> int:
    """Gives the driver's number for a tensor's device."""
    return driver.DEVICE_CPU if t.is_cpu else driver.device(t.device.index)
