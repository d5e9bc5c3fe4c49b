"""Where the cache is."""

import os
import tempfile
import warnings
from collections.abc import Iterator
from pathlib import Path

from fbgemm_jit import settings
from fbgemm_jit.cache import trust


def roots() -> Iterator[Path]:
    """Gives the folders that may hold kernels. The last is the one to build in."""
    chosen = settings.cache_dir()
    if chosen:
        yield chosen
        return
    import platformdirs  # here, to keep the package quick to import

    usual = Path(platformdirs.user_cache_dir("fbgemm_jit"))
    if usual.is_absolute() and _is_trusted(usual):  # it is relative if the user has no home
        yield usual
        if is_writable(usual):
            return
    spare = Path(tempfile.gettempdir()) / f"fbgemm_jit-{os.geteuid()}"
    spare.mkdir(0o700, exist_ok=True)
    if spare.lstat().st_uid != os.geteuid():
        raise PermissionError(f"{usual} takes no kernels, and {spare} belongs to another user")
    yield spare


def _is_trusted(usual: Path) -> bool:
    try:
        trust.check(usual)
    except trust.Untrusted as error:
        warnings.warn(
            f"fbgemm_jit keeps its kernels in the temporary folder, since {error}. "
            f"Delete that folder, or {error.remedy}.",
            stacklevel=1,
        )
        return False
    return True


def nearest_existing(path: Path) -> Path:
    return next(folder for folder in (path, *path.parents) if os.path.exists(folder))


def is_writable(folder: Path) -> bool:
    return os.access(nearest_existing(folder), os.W_OK | os.X_OK)
