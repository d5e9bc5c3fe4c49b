"""Who may write to the cache. It holds code that gets run."""

import contextlib
import os
import secrets
import stat
import sys
from pathlib import Path

from fbgemm_jit import settings


class Untrusted(Exception):
    """Someone else could put code in the cache."""

    def __init__(self, writer: str, path: Path, remedy: str) -> None:
        super().__init__(f"{writer} can write to {path}, and so have you run their code")
        self.remedy = remedy


def check(*paths: Path) -> None:
    """Raises `Untrusted` for the first existing path that a stranger can write to."""
    for path in paths:
        try:
            status = path.stat()
        except OSError:
            continue
        if status.st_mode & stat.S_IWOTH:
            raise Untrusted("any user", path, "if you trust it, run chmod -R o-w on the cache")
        if (error := _objection(path, status)) and not _is_mounted_read_only(path):
            raise error


def make_folder(folder: Path, depth: int = 1) -> None:
    """Makes a folder `depth` levels below the cache's root.

    No umask lets a stranger write to it.
    """
    if folder.is_dir():
        return
    make_folder(folder.parent, depth - 1)
    if depth < 0 or settings.cache_group() is None:
        folder.mkdir(0o755, exist_ok=True)
        return
    # Under another name, so that no member finds it before it is the group's.
    new = folder.with_name(f".{secrets.token_hex(6)}")
    new.mkdir(0o755)
    share(new)
    try:
        new.rename(folder)
    except OSError:
        new.rmdir()
        if not folder.is_dir():
            raise


def share(path: Path) -> None:
    """Gives something of ours to the group that shares the cache, if we are in such a group."""
    if (group := settings.cache_group()) is not None:
        with contextlib.suppress(PermissionError):
            os.chown(path, -1, group)
            path.chmod(path.stat().st_mode | (0o2070 if path.is_dir() else 0o060))


def _objection(path: Path, status: os.stat_result) -> Untrusted | None:
    """Gives the error for a path whose owner or group is not trusted, or else None."""
    if status.st_gid == settings.cache_group():
        return None
    # Whoever can change this package can already have its users run anything.
    package = os.stat(__file__)
    sharing = f"set FBGEMM_JIT_CACHE_GROUP={status.st_gid} to share it with all of its group"
    if status.st_uid not in (0, os.geteuid(), package.st_uid):
        remedy = f"if you trust it, chown -R the cache to yourself or to root, or {sharing}"
        return Untrusted(f"another user (uid {status.st_uid})", path, remedy)
    shares_the_package = package.st_mode & stat.S_IWGRP and package.st_gid == status.st_gid
    if status.st_mode & stat.S_IWGRP and (
        _has_access_list(path) or not (shares_the_package or _has_private_group(status))
    ):
        remedy = f"if you trust it, run chmod -R g-w on the cache, or {sharing}"
        return Untrusted(f"a group (gid {status.st_gid})", path, remedy)
    return None


def _is_mounted_read_only(path: Path) -> bool:
    """Whether the path is on a read-only mount.

    Such files are trusted: the mount is a deployment's own doing, and they often keep another
    machine's owner.
    """
    with contextlib.suppress(OSError):
        return bool(os.statvfs(path).f_flag & os.ST_RDONLY)
    return False


def _has_private_group(status: os.stat_result) -> bool:
    """Whether the file's group has only its owner in it.

    Many systems give each user a group of the same name, and with it a umask of 002.
    """
    import grp  # here, since Windows has neither
    import pwd

    try:
        group = grp.getgrgid(status.st_gid)
    except KeyError:  # as in a container that runs under bare numbers
        return status.st_gid == status.st_uid
    try:
        owner = pwd.getpwuid(status.st_uid).pw_name
    except KeyError:
        return False
    return {group.gr_name, *group.gr_mem} == {owner}


def _has_access_list(path: Path) -> bool:
    """Whether the path has a POSIX ACL.

    With one, the group's bits stand for every user and group that it names.
    """
    with contextlib.suppress(OSError):
        return sys.platform == "linux" and "system.posix_acl_access" in os.listxattr(path)
    return False
