"""One library in the cache: its key, and how it is published, verified and removed.

Nothing here counts on the lock. An entry comes and goes by a rename, and never changes in place.
"""

import contextlib
import errno
import hashlib
import json
import os
import secrets
import shutil
import tempfile
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from fbgemm_jit.cache import lock, trust

LIBRARY_NAME = "kernel.so"
MANIFEST_NAME = "manifest.json"
KEY_DIGITS = 24
# These say nothing of the file that was to be read.
_SHORTAGES = errno.EMFILE, errno.ENFILE, errno.ENOMEM


class Entry:
    """The place of a library, whether or not it has been built: `root/target/kind-key`."""

    def __init__(self, folder: Path, inputs: Mapping[str, object] | None = None) -> None:
        self.folder, self.inputs = folder, inputs
        self.library = folder / LIBRARY_NAME
        # Beside the folder, since a failed build has a log and no folder.
        self.log = folder.with_suffix(".log")

    @classmethod
    def keyed(cls, parent: Path, kind: str, inputs: Mapping[str, object]) -> "Entry":
        """Gives the entry under `parent` whose name has the hash of a kernel's inputs."""
        key = _digest(json.dumps(inputs, sort_keys=True).encode())[:KEY_DIGITS]
        return cls(parent / f"{kind}-{key}", inputs)

    def manifest(self) -> dict[str, Any]:
        """Reads the manifest, or gives an empty dict if it is missing or damaged."""
        with contextlib.suppress(ValueError):
            found = json.loads(_read(self.folder / MANIFEST_NAME))
            if isinstance(found, dict):
                return found
        return {}

    def check_trust(self) -> None:
        """Raises `Untrusted` if a stranger could write to the entry, or to the folders above it."""
        folder = self.folder
        trust.check(*folder.parents[1::-1], folder, folder / MANIFEST_NAME, self.library)

    def is_intact(self) -> bool:
        """Whether the library matches its checksum.

        Opening a truncated one would kill the process.
        """
        self.check_trust()
        code = _read(self.library)
        return bool(code) and self.manifest().get("sha256") == _digest(code)

    def lock(self, timeout: float) -> contextlib.ExitStack:
        """Takes the lock that keeps others from building or removing this entry."""
        return lock.acquire(self.folder.with_suffix(".lock"), timeout)

    def note(self, text: str) -> bool:
        """Adds to the log, and tells whether that was possible."""
        try:
            trust.make_folder(self.log.parent)
            with open(self.log, "a", encoding="utf-8", errors="replace", opener=_opener) as log:
                log.write(text)
            trust.share(self.log)
        except OSError:
            return False
        return True

    @contextlib.contextmanager
    def publishing(self, **notes: object) -> Iterator[Path]:
        """Yields a private folder, whose copy becomes the entry unless another was first."""
        # So that a cache that cannot take it does not cost a build.
        with contextlib.suppress(FileNotFoundError), self._draft():
            pass
        try:
            # Outside the cache, which may be deleted meanwhile.
            private = Path(tempfile.mkdtemp(prefix="fbgemm_jit-build-"))
        except OSError:  # as in a container that can write only to its volumes
            private = self._new_draft_name()
            private.mkdir(0o700)
        try:
            yield private
            sha256 = _digest((private / LIBRARY_NAME).read_bytes())
            manifest = json.dumps({"sha256": sha256, **notes, "inputs": self.inputs}, indent=1)
            files = filter(Path.is_file, private.rglob("*"))
            contents = {path.relative_to(private): path.read_bytes() for path in files}
        finally:
            shutil.rmtree(private, ignore_errors=True)
        for tries_left in reversed(range(20)):
            try:
                return self._publish({**contents, Path(MANIFEST_NAME): manifest.encode()})
            except OSError as error:
                if error.errno not in (*lock.VANISHED, errno.ENOTEMPTY) or not tries_left:
                    raise

    def remove(self) -> None:
        """Deletes the library, its drafts and its log.

        A process that has opened the library can go on using it.
        """
        drafts = self.folder.parent.glob(f"{self.folder.name}.build-{'[0-9a-f]' * 12}")
        for folder in (self.folder, *drafts):
            self._discard(folder)
        self.log.unlink(missing_ok=True)

    def _publish(self, contents: Mapping[Path, bytes]) -> None:
        """Writes a draft and renames it into place, unless an intact entry is there."""
        with self._draft() as draft:
            for name, data in contents.items():
                (draft / name).parent.mkdir(0o755, exist_ok=True)
                mode = 0o755 if name.name == LIBRARY_NAME else 0o644
                (draft / name).touch(mode)
                (draft / name).write_bytes(data)
            for path in (draft, *draft.rglob("*")):
                trust.share(path)
            # Another node may be running it, and would crash if it were replaced.
            was_there = self.folder.exists()
            if self.is_intact():
                return
            if was_there:
                self._discard(self.folder)
            draft.rename(self.folder)

    @contextlib.contextmanager
    def _draft(self) -> Iterator[Path]:
        """Yields a new folder beside the entry, and deletes it afterwards unless it was renamed."""
        trust.make_folder(self.folder.parent)
        draft = self._new_draft_name()
        draft.mkdir(0o755)
        try:
            yield draft
        finally:
            shutil.rmtree(draft, ignore_errors=True)

    def _discard(self, folder: Path) -> None:
        """Deletes a folder. It is renamed first, so that nobody opens or publishes half of it."""
        with contextlib.suppress(FileNotFoundError):
            shutil.rmtree(folder.rename(self._new_draft_name()), ignore_errors=True)

    def _new_draft_name(self) -> Path:
        return self.folder.with_suffix(f".build-{secrets.token_hex(6)}")


def _opener(path: str, flags: int) -> int:
    """Opens the log without following a link."""
    return os.open(path, flags | os.O_NOFOLLOW, 0o644)


def _read(path: Path) -> bytes:
    """Gives a file's bytes, or none if it cannot be read. A shortage of the machine is raised."""
    try:
        return path.read_bytes()
    except OSError as error:
        if error.errno in _SHORTAGES:
            raise
        return b""


def _digest(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()
