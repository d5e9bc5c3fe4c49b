"""Where CUDA kernels leave the first fault that they meet. The host can look without waiting."""

import concurrent.futures
import ctypes
import struct
import threading
from collections.abc import Callable, Hashable
from typing import TypeVar

import torch

from fbgemm_jit.jit import gpu
from fbgemm_jit.jit.status import Fault

T = TypeVar("T")

_pack_stream = struct.Struct("5Q").pack


class Mailbox:
    """The other side of `Stream` and `Report` in csrc/cuda/launcher.h."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._report = gpu.host_visible_zeros(1 + len(Fault()))
        self._words = (ctypes.c_int64 * len(self._report)).from_address(self._report.data_ptr())
        self._is_taken = torch.tensor(0, dtype=torch.int32, device=device)
        self._addresses = self._is_taken.data_ptr(), self._report.data_ptr()

    def pack_stream(self, sender: int = 0) -> bytes:
        return _pack_stream(*gpu.stream_and_ordinal(self._device), *self._addresses, sender)

    def is_due(self) -> bool:
        """Whether there is a report, and the host may wait in order to take it."""
        return self._words[0] != 0 and not gpu.is_capturing()

    def take(self) -> list[int]:
        """Waits for the device. Gives the status, which is 0 if all is well, then the fault."""
        gpu.wait(self._device)
        report = list(self._words)
        if report[0]:
            self._words[0] = 0
            self._is_taken.zero_()
            gpu.wait(self._device)
        return report


# Never freed or replaced, since a queued kernel or a CUDA graph may hold their addresses.
_mailboxes: dict[tuple[Hashable, torch.device], Mailbox] = {}
_lock = threading.Lock()


def mailbox_of(owner: Hashable, device: torch.device) -> Mailbox:
    with _lock:
        if (owner, device) not in _mailboxes:
            _mailboxes[owner, device] = allocate_lasting(lambda: Mailbox(device), device)
        return _mailboxes[owner, device]


def allocate_lasting(allocate: Callable[[], T], device: torch.device) -> T:
    """Escapes the caller's modes, and the pool of mode="reduce-overhead", which refuses memory
    that outlives a call. Both belong to one thread."""

    def on_device() -> T:
        with gpu.made_current(device):
            return allocate()

    with concurrent.futures.ThreadPoolExecutor(1) as other:
        return other.submit(on_device).result()
