"""A lock that only saves work. Some file systems refuse it, and some hide it from other nodes."""

import contextlib
import errno
import os
import tempfile
import time
from pathlib import Path

from fbgemm_jit.cache import trust

# What a call may meet when another process removes or remakes its folder just then.
VANISHED = errno.ENOENT, errno.ESTALE, errno.EEXIST

_open_files: set[int] = set()


def acquire(path: Path, timeout: float) -> contextlib.ExitStack:
    """Takes a lock that the OS drops when its holder dies, or raises `TimeoutError`.

    Where no lock is to be had, it returns at once and holds nothing.
    """
    deadline, losses = time.monotonic() + timeout, 0
    while True:
        try:
            return _try(path)
        except BlockingIOError:
            if time.monotonic() >= deadline:
                raise TimeoutError from None
            time.sleep(0.05)
        except OSError as error:
            losses += 1
            if error.errno not in VANISHED or losses > 100:  # some folders can never be made
                raise


def _try(path: Path) -> contextlib.ExitStack:
    trust.make_folder(path.parent)
    with contextlib.ExitStack() as held:
        try:
            file = os.open(path, os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, 0o600)
        except PermissionError:  # the file is another user's, or what follows will fail too
            return held
        _open_files.add(file)
        held.callback(_close, file)
        trust.share(path)
        if not _lock(file):
            # A refusal can look like another's hold, but nobody holds a file that has no name.
            with tempfile.TemporaryFile(dir=path.parent) as probe:
                if _lock(probe.fileno()):
                    raise BlockingIOError
            _remove(path)
            return held
        # A holder removes the file, so that pruning leaves nothing. The last one just may have.
        if not os.path.samestat(os.fstat(file), path.stat()):
            raise FileNotFoundError(errno.ENOENT, "the lock was replaced", str(path))
        held.callback(_remove, path)
        return held.pop_all()


def _lock(file: int) -> bool:
    """Tries once to lock an open file. `FileLock` would remake a pruned folder by the umask."""
    import filelock  # here, to keep the package quick to import

    try:
        return filelock.lock_descriptor(file, blocking=False)
    except OSError:
        return False


def _remove(path: Path) -> None:
    with contextlib.suppress(OSError):
        path.unlink()


def _close(file: int) -> None:
    if file in _open_files:
        _open_files.remove(file)
        os.close(file)


def _close_all() -> None:
    for file in tuple(_open_files):
        _close(file)


if hasattr(os, "register_at_fork"):  # or a child would hold its parent's lock as long as it lives
    os.register_at_fork(after_in_child=_close_all)
