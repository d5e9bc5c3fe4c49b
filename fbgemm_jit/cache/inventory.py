"""What a cache holds. Anything that is not named and laid out as ours is never listed."""

import contextlib
import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from fbgemm_jit.cache.entry import KEY_DIGITS, Entry
from fbgemm_jit.errors import printable

_TARGET = re.compile(r"torch-(?P<torch>\d.*)-[^-]+-[^-]+-(?P<architecture>[^-]+)")
_PART = re.compile(rf"([a-z0-9_]+-[0-9a-f]{{{KEY_DIGITS}}})(\.log|\.lock|\.build-[0-9a-f]{{12}})?")


class Item(NamedTuple):
    """A cached kernel, as `cache list` shows it."""

    entry: Entry
    torch: str
    architecture: str
    # None if the build failed, or is still running.
    label: str | None
    size: int
    # A hit writes nothing, so this is the file system's record of the library's last read.
    used: float


def items(root: Path) -> Iterator[Item]:
    """Lists the kernels under a cache's root."""
    for folder in _children(root):
        if target := _TARGET.fullmatch(folder.name):
            parts: dict[str, list[Path]] = {}
            for path in _children(folder):
                if found := _PART.fullmatch(path.name):
                    parts.setdefault(found[1], []).append(path)
            for name, paths in parts.items():
                yield _describe(Entry(folder / name), paths, *target.groups())


def remove(item: Item) -> bool:
    """Removes a kernel unless it is being built, and tells whether it was removed."""
    try:
        with item.entry.lock(0):
            item.entry.remove()
    except TimeoutError:
        return False
    with contextlib.suppress(OSError):  # unless it is empty
        item.entry.folder.parent.rmdir()
    return True


def _children(folder: Path) -> list[Path]:
    """Lists a folder, without links, which could lead out of the cache."""
    try:
        return sorted(path for path in folder.iterdir() if not path.is_symlink())
    except (FileNotFoundError, NotADirectoryError):
        return []


def _describe(entry: Entry, parts: list[Path], torch: str, architecture: str) -> Item:
    """Makes the `Item` of an entry, from its folder, log, lock and drafts."""
    files = [Path(top, name) for part in parts for top, _, names in os.walk(part) for name in names]
    size, used = 0, 0.0
    for path in (*parts, *files):
        with contextlib.suppress(FileNotFoundError):
            status = path.lstat()
            size += 0 if path.is_dir() else status.st_size
            used = max(used, status.st_mtime, status.st_atime * (path == entry.library))
    manifest = entry.manifest()
    label = printable(str(manifest.get("label", entry.folder.name))) if manifest else None
    return Item(entry, torch, architecture, label, size, used)
