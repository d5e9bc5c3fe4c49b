"""What differs between the CPU and a GPU when a kernel is launched."""

import concurrent.futures
import contextlib
import math
import weakref
from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeVar

import torch
from torch import Tensor

from fbgemm_jit.errors import InputError
from fbgemm_jit.jit.target import Target, cuda_target, host_target
from fbgemm_jit.runtime import driver

T = TypeVar("T")


class Mark(NamedTuple):
    """A point in a GPU's stream."""

    stream: torch.cuda.Stream
    event: torch.cuda.Event
    # The number of the capture that it is in, if any.
    capture: int | None


class Backend:
    """A kind of device that kernels run on. This base is the CPU, where nothing is queued."""

    is_gpu = False
    # Quantized rows start at multiples of this many bytes.
    row_alignment = 1

    def lanes(self, count: int) -> int:
        """Gives how many threads share one item, of which a GPU would use `count`."""
        return 1

    def target(self, device: torch.device) -> Target:
        return host_target()

    def wait(self, device: torch.device) -> None:
        """Returns when all that is queued on the device has run."""

    def is_capturing(self) -> bool:
        """Whether calls are being recorded in a CUDA graph. The host must not wait then."""
        return False

    def made_current(self, device: torch.device) -> contextlib.AbstractContextManager[object]:
        """Selects the device, and restores the caller's choice afterwards."""
        return contextlib.nullcontext()

    def mark(self, device: torch.device) -> Mark | None:
        """Notes the point that the current stream has reached, for `follow`."""
        return None

    def follow(self, mark: Mark | None, tensors: Sequence[Tensor]) -> None:
        """Has the current stream wait for a mark, and keeps `tensors` alive for it."""

    def free_bytes(self, device: torch.device) -> float:
        """Gives how much more torch could allocate on the device. The host has no set limit."""
        return math.inf

    def allocate_lasting(self, owner: object, allocate: Callable[[], T], device: torch.device) -> T:
        """Gives `allocate()`, and keeps it while `owner` lives or a queued kernel can use it.

        A result that refers to its owner keeps both for ever.
        """
        result = allocate()
        weakref.finalize(owner, self._retire, result, device).atexit = False
        return result

    def _retire(self, allocated: object, device: torch.device) -> None:
        """Takes the last reference to what a dead owner had."""


class Cuda(Backend):
    """Everything that launching a kernel asks of `torch.cuda`.

    Tests run its kernels on CPU tensors, so `device` may be the CPU.
    """

    is_gpu = True
    row_alignment = 16

    def __init__(self) -> None:
        self._retired: dict[torch.device, list[object]] = {}

    def lanes(self, count: int) -> int:
        return count

    def target(self, device: torch.device) -> Target:
        return cuda_target(*torch.cuda.get_device_capability(device))

    def wait(self, device: torch.device) -> None:
        torch.cuda.synchronize(device)

    def is_capturing(self) -> bool:
        return torch.cuda.is_current_stream_capturing()

    def made_current(self, device: torch.device) -> contextlib.AbstractContextManager[object]:
        return torch.cuda.device(device) if device.type == "cuda" else contextlib.nullcontext()

    def mark(self, device: torch.device) -> Mark | None:
        if device.type != "cuda":
            return None
        with self.made_current(device):
            stream = torch.cuda.current_stream(device)
            return Mark(stream, stream.record_event(), self._capture_of(stream))

    def follow(self, mark: Mark | None, tensors: Sequence[Tensor]) -> None:
        if mark is None or (stream := torch.cuda.current_stream(tensors[0].device)) == mark.stream:
            return
        for tensor in tensors:
            tensor.record_stream(stream)
        # CUDA refuses a wait across the border of a capture, which torch starts on an idle device.
        with self.made_current(stream.device):
            if mark.capture == self._capture_of(stream):
                stream.wait_event(mark.event)

    def _capture_of(self, current: torch.cuda.Stream) -> int | None:
        if not self.is_capturing():
            return None
        return driver.capture_of(current.device.index, current.cuda_stream)

    def free_bytes(self, device: torch.device) -> float:
        if device.type != "cuda":
            return math.inf
        cached = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
        return torch.cuda.mem_get_info(device)[0] + cached

    def stream_and_ordinal(self, device: torch.device) -> tuple[int, int]:
        return torch.cuda.current_stream(device).cuda_stream, device.index

    def host_visible_zeros(self, count: int) -> Tensor:
        """Allocates words that both the host and any GPU can address."""
        return torch.zeros(count, dtype=torch.int64, device="cpu", pin_memory=True)

    def allocate_lasting(self, owner: object, allocate: Callable[[], T], device: torch.device) -> T:
        def on_device() -> T:
            with self.made_current(device):
                if is_capturing:
                    driver.ignore_captures(torch.cuda.current_device())
                return allocate()

        with self.made_current(device):
            is_capturing = device.type == "cuda" and self.is_capturing()
        self._free_retired(device)
        # Another thread escapes the caller's modes, and the pool of mode="reduce-overhead", which
        # refuses memory that outlives a call.
        with concurrent.futures.ThreadPoolExecutor(1) as other:
            return super().allocate_lasting(owner, other.submit(on_device).result, device)

    def _retire(self, allocated: object, device: torch.device) -> None:
        # The collector may call this at any time, even in a capture, so it cannot wait.
        self._retired.setdefault(device, []).append(allocated)

    def _free_retired(self, device: torch.device) -> None:
        retired = self._retired.get(device, [])
        with self.made_current(device):
            if not retired or self.is_capturing():
                return
        # Those that die during the wait may have kernels queued after it, so they stay.
        taken = []
        with contextlib.suppress(IndexError):
            while True:
                taken.append(retired.pop())
        self.wait(device)


CPU, CUDA = Backend(), Cuda()
# Tests replace it with CUDA.
_of_cpu_tensors: Backend = CPU


def backend_of(tensor: Tensor) -> Backend:
    """Gives the back end whose kernels and layouts serve a tensor. A meta one has the CPU's."""
    if tensor.is_cpu:
        return _of_cpu_tensors
    if tensor.is_cuda and torch.version.hip is None:
        return CUDA
    if tensor.is_meta:
        return CPU
    raise InputError(
        f"a tensor is on {tensor.device}, but kernels run only on a CPU or an NVIDIA GPU"
    )
