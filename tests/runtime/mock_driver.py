"""CUDA's driver as Python callbacks of the declared prototypes, over ordinary pages."""

import ctypes
import functools
import mmap
import threading

import torch

from fbgemm_jit.runtime import driver, host_memory
from fbgemm_jit.runtime.backends import CUDA

OUT_OF_MEMORY = 2
STREAM = 0xABC0_0000_0000


class MockDriver:
    """GPU n has the handle 10 + n and the context 110 + n."""

    def __init__(self, monkeypatch):
        self.calls, self.contexts, self.pages = [], [], {}
        self.refused, self.is_capturing = set(), False
        # By stream, and by thread.
        self.captures, self.modes = {}, {}
        # It stands for a driver that has none of the attributes that are asked for.
        self.is_wsl = False
        monkeypatch.setattr(driver, "_function", functools.cache(self._function))
        for name in ("device", "_context"):
            monkeypatch.setattr(driver, name, functools.cache(getattr(driver, name).__wrapped__))
        monkeypatch.setattr(host_memory, "_live", {})
        monkeypatch.setattr(torch.cuda, "_lazy_init", lambda: None)
        monkeypatch.setattr(torch.cuda, "is_initialized", lambda: True)
        monkeypatch.setattr(torch.cuda, "current_device", lambda: 1)
        monkeypatch.setattr(CUDA, "is_capturing", lambda: self.is_capturing)
        monkeypatch.setattr(CUDA, "stream_and_ordinal", lambda device: (STREAM, device.index))
        monkeypatch.setattr(CUDA, "wait", lambda device: self.calls.append(("wait", device.index)))

    def take(self):
        """The calls since the last time: the name, the current GPU, and the plain arguments."""
        calls, self.calls = self.calls, []
        assert not self.contexts
        return calls

    def _function(self, name):
        prototype = ctypes.CFUNCTYPE(ctypes.c_int, *driver.PROTOTYPES[name])
        return prototype(functools.partial(self._answer, name))

    def _answer(self, name, *arguments):
        if name.startswith(("cuMem", "cuCtxSynchronize")):
            plain = (each for each in arguments if isinstance(each, int))
            self.calls.append((name, self.contexts[-1] - 110, *plain))
        if name in self.refused:
            return OUT_OF_MEMORY
        match name, arguments:
            case "cuGetErrorName", (_, text):
                text[0] = b"CUDA_ERROR_OUT_OF_MEMORY"
            case "cuDeviceGet", (handle, ordinal):
                handle[0] = 10 + ordinal
            case "cuDevicePrimaryCtxRetain", (context, handle):
                context[0] = 100 + handle
            case "cuCtxPushCurrent_v2", (context,):
                self.contexts.append(context)
            case "cuCtxPopCurrent_v2", _:
                self.contexts.pop()
            case "cuDeviceGetAttribute", (value, 89 | 91 | 102, 10 | 11):
                value[0] = not self.is_wsl
            case "cuMemAllocManaged" | "cuMemHostAlloc", (address, size, _):
                # Small allocations start anywhere in a page, and none is cleared.
                pages = mmap.mmap(-1, 512 + size)
                address[0] = torch.frombuffer(pages, dtype=torch.uint8).fill_(7)[512:].data_ptr()
                self.pages[address[0]] = pages
            case "cuStreamGetCaptureInfo", (stream, _, number):
                number[0] = self.captures[stream]
            case "cuThreadExchangeStreamCaptureMode", (mode,):
                self.modes[threading.get_ident()] = mode[0]
            case "cuMemFree_v2" | "cuMemFreeHost", (address,):
                del self.pages[address]
        return 0
