"""Everything that launching a kernel asks of `torch.cuda`."""

import contextlib
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from fbgemm_jit.errors import InputError
from fbgemm_jit.jit.target import Target, cuda_target


def runs_kernels_for(tensor: Tensor) -> bool:
    """Whether this tensor is for the CUDA kernels, and so has their layouts, or for the CPU's."""
    if tensor.is_cpu or tensor.is_meta:
        return False
    if tensor.is_cuda and torch.version.hip is None:
        return True
    raise InputError(
        f"a tensor is on {tensor.device}, but kernels run only on a CPU or an NVIDIA GPU"
    )


def target(device: torch.device) -> Target:
    return cuda_target(*torch.cuda.get_device_capability(device))


def made_current(device: torch.device) -> contextlib.AbstractContextManager[object]:
    """A kernel selects its device, so the caller's choice has to be restored afterwards."""
    return torch.cuda.device(device) if device.type == "cuda" else contextlib.nullcontext()


def stream_and_ordinal(device: torch.device) -> tuple[int, int]:
    return torch.cuda.current_stream(device).cuda_stream, device.index


def host_visible_zeros(count: int) -> Tensor:
    """Memory that both the host and any GPU can address."""
    return torch.zeros(count, dtype=torch.int64, device="cpu", pin_memory=True)


def is_capturing() -> bool:
    return torch.cuda.is_current_stream_capturing()


def wait(device: torch.device) -> None:
    torch.cuda.synchronize(device)


class Mark(NamedTuple):
    """A point in a stream."""

    stream: torch.cuda.Stream
    event: torch.cuda.Event
    is_captured: bool


def mark(device: torch.device) -> Mark | None:
    if device.type != "cuda":
        return None
    with made_current(device):
        stream = torch.cuda.current_stream(device)
        return Mark(stream, stream.record_event(), is_capturing())


def follow(earlier: Mark | None, tensors: Sequence[Tensor]) -> None:
    """Has the current stream wait for a mark, and keeps `tensors` alive for it."""
    if (
        earlier is None
        or (stream := torch.cuda.current_stream(tensors[0].device)) == earlier.stream
    ):
        return
    for tensor in tensors:
        tensor.record_stream(stream)
    # CUDA refuses a wait across the border of a capture, which torch starts on an idle device.
    with made_current(stream.device):
        if earlier.is_captured == is_capturing():
            stream.wait_event(earlier.event)
