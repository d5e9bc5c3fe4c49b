"""Where CUDA kernels leave the first fault that they meet. The host can look without waiting."""

import ctypes
from typing import Any

import torch

from fbgemm_jit.runtime.backends import CUDA
from fbgemm_jit.runtime.status import Fault


class Mailbox:
    """A record in the host's memory to which CUDA kernels post their first fault.

    It is the other side of `Stream` and `Report` in csrc/cuda/launcher.h.

    A queued kernel may hold its addresses, so make it through `Backend.allocate_lasting`.
    """

    def __init__(self, device: torch.device) -> None:
        self._device = device
        # For the owner: what the number of each sender stands for.
        self.senders: list[Any] = []
        self._report = CUDA.host_visible_zeros(1 + len(Fault()))
        self._words = (ctypes.c_int64 * len(self._report)).from_address(self._report.data_ptr())
        self._is_taken = torch.tensor(0, dtype=torch.int32, device=device)
        self._addresses = self._is_taken.data_ptr(), self._report.data_ptr()

    def stream_words(self, sender: int = 0) -> tuple[int, ...]:
        """Gives the words of `STREAM`. `sender` is the status of a report that has none."""
        return *CUDA.stream_and_ordinal(self._device), *self._addresses, sender

    def is_due(self) -> bool:
        """Whether there is a report, and the host may wait in order to take it."""
        return self._words[0] != 0 and not CUDA.is_capturing()

    def take(self) -> list[int]:
        """Waits for the device, and takes its report: the status, or 0, and then the fault."""
        CUDA.wait(self._device)
        report = list(self._words)
        if report[0]:
            self._words[0] = 0
            self._is_taken.zero_()
            CUDA.wait(self._device)
        return report
