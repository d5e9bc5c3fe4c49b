"""Lets lookups run beside writes to their tables, in any thread or process, with no lock."""

import contextlib
import ctypes
import os
import secrets
import tempfile
import threading
import weakref
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from fbgemm_jit.runtime.backends import backend_of


class _MovingCount:
    """Acts as a `ctypes.c_int64`, at whatever address its tensor now has."""

    def __init__(self, words: Tensor) -> None:
        self._words = words

    @property
    def value(self) -> int:
        return ctypes.c_int64.from_address(self._words.data_ptr()).value

    @value.setter
    def value(self, value: int) -> None:
        ctypes.c_int64.from_address(self._words.data_ptr()).value = value


class Version:
    """Counts the starts and the ends of writes. A lookup that overlaps one runs again.

    `lock` keeps writers apart, and also serves the module's cache and files.
    """

    def __init__(self) -> None:
        # The count, which is odd during a write, and a name for the lock among processes.
        # Processes that share their tables share these too.
        self._words = torch.tensor([0, secrets.randbits(63)], device="cpu")
        self.count: Any = ctypes.c_int64.from_address(self._words.data_ptr())
        self.lock, self._depth, self._is_writing = threading.RLock(), 0, False
        _versions[id(self)] = self

    def lend(self, words: Tensor | None = None) -> Tensor:
        """Gives the counter's words, which torch may then move to shared memory.

        Given `words` that are shared already, it uses those from now on.
        """
        self._words = self._words if words is None else words
        self.count = _MovingCount(self._words)
        return self._words

    @contextlib.contextmanager
    def without_writes(self) -> Iterator[None]:
        """Keeps other writers out during a block, while lookups go on."""
        with self.lock, contextlib.ExitStack() as held:
            if not self._depth and self._words.is_shared():
                import filelock  # here, to keep the package quick to import

                path = os.path.join(tempfile.gettempdir(), f"fbgemm_jit-{int(self._words[1])}.lock")
                held.enter_context(filelock.FileLock(path).acquire(poll_interval=0.0002))
            self._depth += 1
            try:
                yield
            finally:
                self._depth -= 1

    @contextlib.contextmanager
    def writing(self, weights: Tensor) -> Iterator[None]:
        """Marks a write. No lookup returns what it read meanwhile, on whichever stream it runs."""
        with self.without_writes():
            backend, is_inner = backend_of(weights), self._is_writing
            self.count.value |= 1
            try:
                self._is_writing = True
                backend.wait(weights.device)
                yield
                backend.wait(weights.device)
            finally:
                self._is_writing = is_inner
                self.count.value += 2 if is_inner else 1


def _lock_all() -> None:
    """Has a fork wait for other threads, or the child would get half a write and a held lock."""
    _forking.locks = locks = contextlib.ExitStack()
    for reference in _versions.valuerefs():
        if version := reference():
            locks.enter_context(version.lock)


def _unlock_all() -> None:
    _forking.locks.close()


_versions: "weakref.WeakValueDictionary[int, Version]" = weakref.WeakValueDictionary()
_forking = threading.local()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_lock_all, after_in_parent=_unlock_all, after_in_child=_unlock_all)
