"""Tells a limit of the machine from a fault of the cache or of the compiler."""

import contextlib
import errno
import re
import shutil
from collections.abc import Iterator
from pathlib import Path

from fbgemm_jit.cache.trust import Untrusted
from fbgemm_jit.jit.toolchain import BuildFailure

CACHE_REMEDY = "set FBGEMM_JIT_CACHE_DIR to a folder that you can write to and run code from"
ROOM_REMEDY = f"free some room, as with `fbgemm-jit cache prune`, or {CACHE_REMEDY}"
PROCESS_REMEDY = "raise the limit on processes and threads (ulimit -u, or a container's on pids)"
# A build that fails with less room than this has run out of it.
LEAST_ROOM = 2 << 20

# By the words in which Python, the shell, ninja, a compiler or the library loader reports each.
_LIMITS = {
    "resource temporarily unavailable|cannot fork|can't start new thread": (
        "no more processes can start",
        PROCESS_REMEDY,
    ),
    "too many open files": ("no more files can be opened", "raise the limit (ulimit -n)"),
    "cannot allocate memory|out of memory|memory ?(exhausted|error)|killed signal": (
        "memory ran out",
        "free some, or raise the limit (ulimit -v, or a container's)",
    ),
    "file too large|file size limit": ("a file grew too large", "raise the limit (ulimit -f)"),
}


def is_shortage(error: BuildFailure | OSError) -> bool:
    """Whether a build has run into a limit of the machine."""
    return bool(re.search("|".join(_LIMITS), str(error), re.IGNORECASE))


def explain(error: BuildFailure | Untrusted | OSError) -> tuple[str, str]:
    """Gives a cause and its remedy."""
    if isinstance(error, Untrusted):
        return str(error), f"delete it, or {error.remedy}, or {CACHE_REMEDY}"
    for words, (cause, remedy) in _LIMITS.items():
        if re.search(words, str(error), re.IGNORECASE):
            return f"{cause}: {error}", f"{remedy}, or build the kernels ahead of time"
    if isinstance(error, BuildFailure):
        return error.cause, error.remedy
    if error.errno in (errno.ENOSPC, errno.EDQUOT):
        return f"the disk that holds the cache is full: {error}", ROOM_REMEDY
    return f"the cache cannot be used: {error}", CACHE_REMEDY


@contextlib.contextmanager
def building_in(folder: Path) -> Iterator[None]:
    """Explains a failure in a build's private folder, which is no fault of the cache."""
    try:
        yield
    except (BuildFailure, OSError) as error:
        # On a full disk a compiler may say anything, and its output may be lost.
        with contextlib.suppress(OSError):
            disk = shutil.disk_usage(folder.parent)
            if disk.total and disk.free < LEAST_ROOM:
                cause = f"the disk that holds {folder.parent} is full"
                raise BuildFailure(cause, "free some room, or set TMPDIR") from None
        if isinstance(error, BuildFailure):
            raise
        remedy = "check that ninja runs, and that TMPDIR is a folder that you can write to"
        raise BuildFailure(f"the build could not run: {error}", remedy) from None
