"""Tells the user what the time went on."""

import contextlib
import sys
import threading
import time
from collections.abc import Iterator

# Any longer, and silence would look like a hang.
QUIET_SECONDS = 10.0


@contextlib.contextmanager
def announce(activity: str) -> Iterator[None]:
    reminder = threading.Timer(QUIET_SECONDS, _say, [f"still {activity}"])
    start, outcome = time.monotonic(), "failed after "
    try:
        reminder.start()
        yield
        outcome = ""
    finally:
        reminder.cancel()
        _say(f"{activity} ... {outcome}{time.monotonic() - start:.1f} s")


def _say(text: str) -> None:
    # A whole line in one write, since the ranks and threads of a job share their stderr.
    print(f"fbgemm_jit: {text}\n", end="", file=sys.stderr, flush=True)
