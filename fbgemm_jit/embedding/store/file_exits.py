"""Tells open table files when their process forks or ends."""

import contextlib
import multiprocessing.util
import os
import sys
import weakref
from typing import Protocol


class Files(Protocol):
    """What a module's files do at those moments."""

    def before_fork(self) -> None: ...

    def flush_what_is_left(self) -> None: ...


_watched: "weakref.WeakSet[Files]" = weakref.WeakSet()


def watch(files: Files) -> None:
    """Has these files told, for as long as they live."""
    _watched.add(files)


def _call_on_all(method: str) -> None:
    with contextlib.ExitStack() as each:  # even if one fails
        for files in list(_watched):
            each.callback(getattr(files, method))


def _flush_at_the_end(_: object = None) -> None:
    """Has this process flush its files as it ends.

    A child of `multiprocessing` starts with no finalizers, and may end with no `atexit`.
    """
    multiprocessing.util.Finalize(None, _call_on_all, ("flush_what_is_left",), exitpriority=0)


if sys.platform != "win32":
    os.register_at_fork(before=lambda: _call_on_all("before_fork"))
    multiprocessing.util.register_after_fork(_watched, _flush_at_the_end)
    _flush_at_the_end()
