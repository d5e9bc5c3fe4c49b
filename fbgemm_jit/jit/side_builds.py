"""Builds the kernels that will be needed next, on other threads, while one is being built.

No such thread outlives that build's call, so a fork or an exit meets nothing new.
"""

import contextlib
import contextvars
import os
import threading
import time
from collections.abc import Callable, Iterable, Iterator

from fbgemm_jit import settings
from fbgemm_jit.jit.build import cancellation
from fbgemm_jit.jit.progress import announce
from fbgemm_jit.jit.target import Target
from fbgemm_jit.jit.variant import Variant

Forecast = Callable[[], Iterable[tuple[Variant, Target]]]

_forecast = contextvars.ContextVar[Forecast]("forecast", default=tuple)


@contextlib.contextmanager
def expecting(forecast: Forecast) -> Iterator[None]:
    """Has any build within the block build these kernels too. Only a build asks what they are."""
    token = _forecast.set(forecast)
    try:
        yield
    finally:
        _forecast.reset(token)


def expected() -> list[tuple[Variant, Target]]:
    """Gives the kernels that are worth building beside the one that is needed now."""
    cores = usable_cores()
    if cores == 1 or not settings.builds_beside():
        return []
    return [*dict.fromkeys(_forecast.get()())][: cores + 1]


def usable_cores() -> int:
    if hasattr(os, "sched_getaffinity"):  # which macOS lacks
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1


class SideBuild:
    """Runs `build` on a thread. A failure is left for the call that needs the kernel to meet."""

    def __init__(self, label: str, build: Callable[[], object]) -> None:
        self._label, self._build, self._start_time = label, build, time.monotonic()
        # Not `Thread.join`, which before Python 3.13 cannot be called again after Ctrl-C.
        self._cancelled, self._ended = threading.Event(), threading.Event()
        self._error: Exception | None = None
        self._thread = threading.Thread(target=self._run, name="fbgemm_jit build")

    def start(self) -> None:
        with contextlib.suppress(RuntimeError):  # at the limit on threads, or during the exit
            self._thread.start()

    def finish(self) -> None:
        """Waits for the build, and prints its line."""
        if self._thread.ident is None:
            return
        with contextlib.suppress(Exception), announce(f"building {self._label}", self._start_time):
            self._ended.wait()
            if self._error:
                raise self._error

    def stop(self) -> None:
        """Ends the build if it is still running, and waits until its compiler has gone."""
        self._cancelled.set()
        if self._thread.ident is not None:
            self._ended.wait()
            self._thread.join()

    def _run(self) -> None:
        cancellation.set(self._cancelled)
        try:
            self._build()
        except Exception as error:
            self._error = error
        finally:
            self._ended.set()
