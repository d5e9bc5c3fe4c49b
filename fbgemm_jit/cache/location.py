"""Where the cache is, and who may write to it. It holds code that gets run."""

import os
import stat
import tempfile
from collections.abc import Iterator
from pathlib import Path

from fbgemm_jit import settings


def roots() -> Iterator[Path]:
    """Each may hold a kernel. The last is the one to build in."""
    chosen = settings.cache_dir()
    if chosen:
        yield chosen
        return
    import platformdirs  # here, to keep the package quick to import

    usual = Path(platformdirs.user_cache_dir("fbgemm_jit"))
    if usual.is_absolute():  # or the user has no home
        yield usual
        if is_writable(usual):
            return
    spare = Path(tempfile.gettempdir()) / f"fbgemm_jit-{os.geteuid()}"
    spare.mkdir(0o700, exist_ok=True)
    if spare.lstat().st_uid != os.geteuid():
        raise PermissionError(f"{usual} is read-only, and {spare} belongs to another user")
    yield spare


def nearest_existing(path: Path) -> Path:
    return next(folder for folder in (path, *path.parents) if os.path.exists(folder))


def is_writable(folder: Path) -> bool:
    return os.access(nearest_existing(folder), os.W_OK | os.X_OK)


def make_folder(folder: Path) -> None:
    """Whatever the umask, only its owner can write to it or to the parents that it needs."""
    if not folder.is_dir():
        make_folder(folder.parent)
        folder.mkdir(0o755, exist_ok=True)


def check_is_private(*paths: Path) -> None:
    for path in paths:
        try:
            mode = path.stat().st_mode
        except OSError:
            continue
        if mode & stat.S_IWOTH:
            raise OpenToAll(f"any user can write to {path}, and so have you run their code")


class OpenToAll(PermissionError):
    pass
