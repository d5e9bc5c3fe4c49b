"""One library in the cache: its key, its lock, and how it is published and verified."""

import contextlib
import hashlib
import json
import secrets
import shutil
from collections.abc import Iterator, Mapping
from pathlib import Path

LIBRARY_NAME = "kernel.so"
MANIFEST_NAME = "manifest.json"


class Entry:
    """The place of the library that `inputs` describe, whether or not it has been built."""

    def __init__(self, parent: Path, kind: str, inputs: Mapping[str, object]) -> None:
        self.inputs = inputs
        key = _digest(json.dumps(inputs, sort_keys=True).encode())[:24]
        self.folder = parent / f"{kind}-{key}"
        self.library = self.folder / LIBRARY_NAME
        # Beside the folder, since a failed build has a log and no folder.
        self.log = self.folder.with_suffix(".log")

    def is_intact(self) -> bool:
        """Reads and never writes. Opening a truncated library would kill the process."""
        try:
            manifest = json.loads((self.folder / MANIFEST_NAME).read_bytes())
            return bool(manifest["sha256"] == _digest(self.library.read_bytes()))
        except (OSError, ValueError, KeyError, TypeError):
            return False

    def lock(self, timeout: float) -> contextlib.AbstractContextManager[object]:
        """Takes a lock that the OS drops when its holder dies, or raises `TimeoutError`."""
        import filelock  # slow to import, and a cache hit does without it

        self.folder.parent.mkdir(parents=True, exist_ok=True)
        return filelock.FileLock(self.folder.with_suffix(".lock")).acquire(timeout)

    @contextlib.contextmanager
    def publishing(self) -> Iterator[Path]:
        """Yields a fresh folder that becomes the entry if the block succeeds. Needs the lock."""
        # A compiler can outlive a killed builder, so its folder is never used again.
        for abandoned in self.folder.parent.glob(f"{self.folder.name}.build-*"):
            shutil.rmtree(abandoned, ignore_errors=True)
        private = self.folder.with_suffix(f".build-{secrets.token_hex(6)}")
        private.mkdir()
        try:
            yield private
            sha256 = _digest((private / LIBRARY_NAME).read_bytes())
            manifest = json.dumps({"sha256": sha256, "inputs": self.inputs}, indent=1)
            (private / MANIFEST_NAME).write_text(manifest, encoding="utf-8")
            shutil.rmtree(self.folder, ignore_errors=True)  # a damaged predecessor
            private.rename(self.folder)
        finally:
            shutil.rmtree(private, ignore_errors=True)


def _digest(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()
