"""Runs a contender in the environment of the newest FBGEMM wheel, which needs a torch of its own.

`make bench` installs that environment. Without it, the benchmarks leave this peer out.
"""

import functools
import logging
import os
import pickle
import subprocess
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from benchmarks.timing import Burst, burst_of

_ROOT = Path(__file__).parents[1]
_ENVIRONMENT = _ROOT / ".venv-cuda"


def is_installed() -> bool:
    return (_ENVIRONMENT / "newest" / "fbgemm_gpu").exists()


class Remote:
    """Stands for `make(*arguments)` in the other process, which holds one contender at a time."""

    def __init__(self, make: Callable[..., object], *arguments: object) -> None:
        _ask("make", make, *arguments)

    def __getattr__(self, method: str) -> Callable[..., Any]:
        def call(*arguments: object) -> Any:
            if method not in ("forwards", "steps"):
                return _ask("call", method, *arguments)
            # Calls are timed where they run, so the pipe costs them nothing.
            _ask("keep", method, *arguments)
            return functools.partial(_ask, "burst", method)

        return call


def _ask(*request: object) -> Any:
    worker = _worker()
    assert worker.stdin and worker.stdout
    pickle.dump((torch.get_num_threads(), torch.is_grad_enabled(), *request), worker.stdin)
    worker.stdin.flush()
    return pickle.load(worker.stdout)


@functools.cache
def _worker() -> subprocess.Popen[bytes]:
    settings = {
        "PYTHONPATH": os.pathsep.join(map(str, (_ENVIRONMENT / "newest", _ROOT))),
        # By default its quantized lookup has one thread, and one more only for each 16 tables.
        "FBGEMM_TBE_MAX_NUM_THREADS": str(os.cpu_count()),
        "FBGEMM_TBE_MIN_TABLES_PER_THREAD": "1",
    }
    command = [str(_ENVIRONMENT / "bin" / "python"), "-m", __name__]
    pipe = subprocess.PIPE
    return subprocess.Popen(command, stdin=pipe, stdout=pipe, env=os.environ | settings)


def _serve() -> None:
    logging.disable(logging.WARNING)
    replies = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # whatever the wheel prints stays out of the replies
    contender: object = None
    bursts: dict[str, Burst] = {}
    while sys.stdin.buffer.peek(1):  # type: ignore[union-attr]
        threads, grad_enabled, action, subject, *arguments = pickle.load(sys.stdin.buffer)
        torch.set_num_threads(threads)
        torch.set_grad_enabled(grad_enabled)
        reply = None
        if action == "make":
            contender, bursts = None, {}
            contender = subject(*arguments)
        elif action == "keep":
            bursts[subject] = burst_of(getattr(contender, subject)(*arguments))
        elif action == "burst":
            reply = bursts[subject](*arguments)
        else:
            reply = getattr(contender, subject)(*arguments)
        pickle.dump(reply, replies)
        replies.flush()


if __name__ == "__main__":
    _serve()
