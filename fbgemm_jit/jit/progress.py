"""Tells the user what the time went on."""

import contextlib
import sys
import threading
import time
from collections.abc import Iterator

# Any longer, and silence would look like a hang.
QUIET_SECONDS = 10.0


@contextlib.contextmanager
def announce(activity: str, since: float | None = None) -> Iterator[None]:
    """Prints a line to stderr about the work within the block, with the time that it took.

    Work that has begun already gives its start, by `time.monotonic`, as `since`.
    """
    opening = f"fbgemm_jit: {activity} ... "
    reminder = threading.Timer(QUIET_SECONDS, _write, [f"fbgemm_jit: still {activity}\n"])
    start, outcome = since or time.monotonic(), "failed after "
    try:
        # A person sees the line begin at once. A log, which ranks share, gets it in one piece.
        if sys.stderr is not None and sys.stderr.isatty():
            _write(opening)
            opening = ""
        else:
            with contextlib.suppress(RuntimeError):  # at the limit on threads
                reminder.start()
        yield
        outcome = ""
    finally:
        reminder.cancel()
        _write(f"{opening}{outcome}{time.monotonic() - start:.1f} s\n")


def _write(text: str) -> None:
    print(text, end="", file=sys.stderr, flush=True)
