"""How far a trained file has come. Its header has two slots for that, and a byte picks one."""

import functools
import struct
import subprocess
import sys
import uuid
import zlib
from pathlib import Path
from typing import NamedTuple

from fbgemm_jit.embedding.store.table_file import PROGRESS_AT, TableFile
from fbgemm_jit.errors import InputError

FLUSHED = bytes(16)
_FIELDS, _CHECKSUM = struct.Struct("<7q16s"), struct.Struct("<I")
_SLOT_BYTES = _FIELDS.size + _CHECKSUM.size
_FIRST, _SECOND = PROGRESS_AT + 128, PROGRESS_AT + 256
# No flipped bit turns one into the other.
_CHOICES = {_FIRST: b"\x0f", _SECOND: b"\xf0"}
_VERSION_1_STEP, _VERSION_1_STEP_AT = struct.Struct("<q"), 24


class Progress(NamedTuple):
    """The fields of a slot in a file's header. docs/large-tables.md explains them."""

    step: int = 0
    # For checkpoints: a number for the file's present rows, and one that it keeps through all
    # changes. Both are 0 until the first.
    mark: int = 0
    origin: int = 0
    # A number that the files of a module get together, and how many they are.
    commit: int = 0
    members: int = 1
    # The same in all commits of a run, and of the runs that go on from it.
    family: int = 0
    # Counts the writes, which tells the newer slot.
    revision: int = 0
    # The boot of the system that may hold changes which the disk lacks.
    boot: bytes = FLUSHED


class ProgressSlots:
    """Reads and writes the two slots in which a file's header records its progress.

    A change takes two calls, so that several files can get ready before any of them changes.
    """

    def __init__(self, file: TableFile) -> None:
        self._file = file
        self.read()

    def read(self) -> None:
        file = self._file
        # What a process had prepared when it ended.
        self.prepared: Progress | None = None
        if file.version == 1:
            at, data = _VERSION_1_STEP_AT, file.read_header(_VERSION_1_STEP_AT, 8)
            found: Progress | None = Progress(*_VERSION_1_STEP.unpack(data))
            slots = (_unpack(file.read_header(each, _SLOT_BYTES)) for each in _CHOICES)
            if any(slot and slot.commit for slot in slots):  # then its version is what is wrong
                found = None
        else:
            choice = file.read_header(PROGRESS_AT, 1)
            at = _FIRST if choice == _CHOICES[_FIRST] else _SECOND
            data = file.read_header(at, _SLOT_BYTES)
            found = _unpack(data) if choice == _CHOICES[at] else None
            other = _unpack(file.read_header(_other(at), _SLOT_BYTES))
            if found and other and other.revision > found.revision:
                self.prepared = other
        if found is None or found.step < 0:
            raise InputError(f"the header of {file.path!r} is damaged")
        self._written = self._next = found, at, data

    @property
    def now(self) -> Progress:
        return self._written[0]

    def are_as_written(self) -> bool:
        """Whether the header has what we last wrote, and so no file was copied over this one."""
        _, at, data = self._written
        return self._file.header[at : at + len(data)] == data

    def prepare(self, fields: tuple[int, ...], has_room: bool = False) -> None:
        """Writes the fields from `step` to `family` into the slot that is not in force."""
        now = self._written[0]
        self._prepare(Progress._make((*fields, now.revision + 1, now.boot)), has_room)

    def publish(self, has_room: bool = False) -> None:
        """Puts the prepared slot in force, by writing one byte."""
        self._file.write_header(PROGRESS_AT, _CHOICES[self._next[1]], has_room)
        self._written = self._next

    def is_marked_changed(self) -> bool:
        """Whether the header says that this boot of the system may hold changes to the file."""
        return self._written[0].boot == this_boot() and self._file.version > 1

    def may_have_lost_pages(self) -> bool:
        """Whether another boot of the system, or another machine, left changes unflushed."""
        return self.now.boot not in (FLUSHED, this_boot())

    def mark_changed(self) -> None:
        """Has the disk say that the file is in use, before any row of it changes."""
        if not self.is_marked_changed():
            self._set_boot(this_boot())
            self._file.upgrade()

    def mark_flushed(self) -> None:
        if self.now.boot != FLUSHED:
            self._set_boot(FLUSHED)

    def _set_boot(self, boot: bytes) -> None:
        self._prepare(self.now._replace(revision=self.now.revision + 1, boot=boot), False)
        self.publish()
        self._file.sync()

    def _prepare(self, progress: Progress, has_room: bool) -> None:
        at, data = _other(self._written[1]), _pack(progress)
        self._file.write_header(at, data, has_room)
        self._next = progress, at, data


def first_slots() -> bytes:
    """Gives the bytes that a new file has at `PROGRESS_AT`."""
    return _CHOICES[_FIRST].ljust(_FIRST - PROGRESS_AT, b"\0") + _pack(Progress())


@functools.cache
def this_boot() -> bytes:
    """Gives the id that the system has until it restarts."""
    if sys.platform == "linux":
        text = Path("/proc/sys/kernel/random/boot_id").read_text()
    else:
        text = subprocess.check_output(
            ["/usr/sbin/sysctl", "-n", "kern.bootsessionuuid"], text=True
        )
    return uuid.UUID(text.strip()).bytes


def _other(at: int) -> int:
    """Gives the place of the slot that is not at `at`."""
    return _SECOND if at == _FIRST else _FIRST


def _pack(progress: Progress) -> bytes:
    data = _FIELDS.pack(*progress)
    return data + _CHECKSUM.pack(zlib.crc32(data))


def _unpack(data: bytes) -> Progress | None:
    """Reads a slot, or gives None if its checksum is wrong."""
    progress = Progress(*_FIELDS.unpack_from(data))
    return progress if _pack(progress) == data else None
