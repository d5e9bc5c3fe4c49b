"""The file of one table: a header, and sections that are mapped. docs/large-tables.md has it."""

import contextlib
import errno
import gc
import hashlib
import io
import json
import mmap
import os
import secrets
import struct
import sys
import weakref
import zlib
from collections.abc import Callable, Container, Iterable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor

from fbgemm_jit.errors import InputError
from fbgemm_jit.runtime.mapping import FileMapping, PiecedMapping

VERSION = 2
_MAGIC = b"FJTABLE\n"
# Magic, version, and the description's length and CRC-32.
_HEAD = struct.Struct("<8sIII12x")
# The largest page of any platform.
_ALIGNMENT = 1 << 16
# The header's last sector, which a disk writes whole.
PROGRESS_AT = _ALIGNMENT - 512
_MADV_POPULATE_WRITE = 23  # since Linux 5.14

Write = Callable[[str, int, bytes | memoryview], None]


def padded(size: int) -> int:
    """Rounds a size up to the alignment of sections."""
    return -(-size // _ALIGNMENT) * _ALIGNMENT


@contextlib.contextmanager
def creating(
    path: str,
    description: Mapping[str, Any],
    sizes: Mapping[str, int],
    progress: bytes = b"",
    replaces: bool = False,
) -> Iterator[Write]:
    """Makes a table's file, which appears whole or not at all.

    It yields `write(section, offset, data)`.

    What is not written is zeros, and takes no room. Unless it `replaces` a file that is there, it
    raises `FileExistsError`. The description is read at the end.
    """
    _check_platform(path)
    sections, end = {}, _ALIGNMENT
    for name, size in sizes.items():
        sections[name] = end, size
        end += padded(size)
    draft = os.path.join(os.path.dirname(path), f".fbgemm_jit-{secrets.token_hex(8)}")
    with _naming(path), open(draft, "xb", buffering=0) as file:
        try:
            file.truncate(end)
            yield lambda name, at, data: _write(file.fileno(), sections[name][0] + at, data)
            text = json.dumps({**description, "sections": sections}).encode()
            if _HEAD.size + len(text) > PROGRESS_AT:
                raise InputError(f"the description of {path!r} is too long for its header")
            _write(
                file.fileno(), 0, _HEAD.pack(_MAGIC, VERSION, len(text), zlib.crc32(text)) + text
            )
            _write(file.fileno(), PROGRESS_AT, progress)
            os.fsync(file.fileno())
            (os.replace if replaces else os.link)(draft, path)
        finally:
            with contextlib.suppress(FileNotFoundError):
                os.unlink(draft)


class TableFile:
    """A table's open file: its header, and its mapped sections.

    A writer has the file to itself, until it closes it or the last tensor of it is gone.
    """

    version: int
    description: dict[str, Any]
    # Where the last section's padding ends.
    _end: int
    # What lies between there and the journal, in a file that grows.
    segment_bytes = 0

    def __init__(self, path: str, writes: bool) -> None:
        _check_platform(path)
        self.path, self._writes = path, writes
        self.loans: weakref.WeakValueDictionary[int, memoryview] = weakref.WeakValueDictionary()
        # Not to wait for the other end of a pipe.
        self.descriptor = os.open(path, (os.O_RDWR if writes else os.O_RDONLY) | os.O_NONBLOCK)
        close = weakref.finalize(self, os.close, self.descriptor)
        close.atexit = False  # since the process may still flush the file as it ends
        try:
            with _naming(path):
                self.read_description()
                if writes:
                    self._mapping = FileMapping(self.descriptor, 0, self._end, is_shared=True)
                    self.header = self._mapping.bytes[:_ALIGNMENT]
                    self.unlock = weakref.finalize(self._mapping.bytes.obj, _unlock, _lock(path))
                    self.unlock.atexit = False
        except BaseException:
            close()
            raise

    def expect(self, **fields: object) -> None:
        """Refuses a file whose description differs in any of these fields."""
        for name, value in fields.items():
            found = self.description.get(name)
            if found != value:
                raise InputError(f"the table in {self.path!r} has {name}={found!r}, not {value!r}")

    def expect_name(self, name: str | None, others: Container[str]) -> None:
        """Refuses the file of another of the module's tables. A table may be renamed."""
        if (found := self.description.get("name")) != name and found in others:
            raise InputError(
                f"{self.path!r} is the file of table {found!r}; are the tables' paths swapped?"
            )

    def section(self, name: str, size: int, mapping: FileMapping | None = None) -> Tensor:
        """Gives a section as bytes. A reader gets its own copy: torch has no read-only tensors."""
        offset, found = self.description["sections"].get(name, (0, None))
        if found != size:
            raise InputError(f"{self.path!r} is damaged: its {name} has {found} bytes, not {size}")
        if mapping is None:
            mapping = self._mapping if self._writes else self.map_privately()
        with torch.inference_mode(False):
            return torch.frombuffer(mapping.bytes, dtype=torch.uint8, count=size, offset=offset)

    def words_of(self, name: str) -> memoryview:
        """Gives a writer's section as int64, which is quicker to use one by one than a tensor."""
        offset, size = self.description["sections"][name]
        return self._mapping.bytes[offset : offset + size].cast("q")

    def lend(self, name: str, size: int) -> Tensor:
        """Gives a section that is among `loans` for as long as any tensor uses its memory."""
        loan = self._mapping.bytes[self.start_of(name) :][:size]
        self.loans[id(loan)] = loan
        with torch.inference_mode(False):
            return torch.frombuffer(loan, dtype=torch.uint8)

    def map_privately(self) -> FileMapping:
        """Gives a copy of the file, which shares each page that it leaves as it is."""
        with _naming(self.path):
            return FileMapping(self.descriptor, 0, self._end, is_shared=False)

    def map_journal(self, size: int) -> FileMapping:
        """Reserves room for the journal, and maps it.

        It writes no zeros, which would count as changed pages.
        """
        start = self.start_of("journal")
        with _naming(self.path):
            if sys.platform == "linux":
                os.posix_fallocate(self.descriptor, start, size)
            else:
                os.ftruncate(self.descriptor, start + size)
            mapping = FileMapping(self.descriptor, start, size, is_shared=True)
        mapping.advise(mmap.MADV_NORMAL, 0, size)  # which gives it neighbouring pages of memory
        return mapping

    def journal_bytes(self) -> int:
        """Counts what follows the last section. That is negative if the file was truncated."""
        return os.fstat(self.descriptor).st_size - self._end - self.segment_bytes

    def cut_journal(self, size: int) -> None:
        if self.journal_bytes() > size:
            with _naming(self.path):
                os.ftruncate(self.descriptor, self.start_of("journal") + size)

    def add_zeros(self, size: int) -> None:
        """Takes the disk's room for so many bytes in the place of the journal, or for none."""
        start = self.start_of("journal")
        try:
            with _naming(self.path):
                if sys.platform != "linux":
                    for offset in range(start, start + size, _ALIGNMENT):
                        _write(self.descriptor, offset, bytes(_ALIGNMENT))
                elif size:
                    os.posix_fallocate(self.descriptor, start, size)
        except OSError:
            self.cut_journal(0)
            raise

    def claim_whole(self) -> None:
        """Takes the disk's room for all holes before the journal, or raises."""
        if sys.platform == "linux":
            with _naming(self.path):
                os.posix_fallocate(self.descriptor, 0, self.start_of("journal"))

    def start_of(self, section: str) -> int:
        if section == "journal":
            return self._end + self.segment_bytes
        return int(self.description["sections"][section][0])

    def read(self, section: str, offset: int, size: int) -> bytearray:
        """Reads without the mapping, which would keep the pages in this process."""
        with _naming(self.path):
            return bytearray(os.pread(self.descriptor, size, self.start_of(section) + offset))

    def write(self, section: str, offset: int, data: bytes | memoryview) -> None:
        """Writes without the mapping, through which a full disk would kill the process."""
        try:
            _write(self.descriptor, self.start_of(section) + offset, data)
        except OSError as error:
            raise OSError(error.errno, error.strerror, self.path) from None

    def claim(self, section: str, offset: int, size: int) -> None:
        """Makes these bytes writable through the mapping, or raises if the disk has no room."""
        self.claim_in(self._mapping, self.start_of(section) + offset, size)

    def claim_in(self, mapping: FileMapping, start: int, size: int) -> None:
        """Does what `claim` does, for bytes of any mapping of the file."""
        try:
            if sys.platform == "linux":
                mapping.advise(_MADV_POPULATE_WRITE, start, size)
        except OSError as error:
            if error.errno != errno.EINVAL:  # which an older system answers
                number = errno.ENOSPC if error.errno == errno.EFAULT else error.errno or 0
                raise OSError(number, os.strerror(number), self.path) from None

    def forget_unused_pages(self) -> None:
        """Has Linux drop the file's cached pages that are not in use.

        It caches what is read in order as huge pages, and one write takes the disk's room for one.
        """
        if sys.platform == "linux":
            os.posix_fadvise(self.descriptor, 0, 0, os.POSIX_FADV_DONTNEED)

    def is_deleted(self) -> bool:
        return not os.fstat(self.descriptor).st_nlink

    def check_is_not_replaced(self) -> None:
        """Raises if the open file was deleted, or another has its path. It may have moved."""
        if self.is_deleted():
            raise InputError(
                f"{self.path!r} was deleted or replaced while open, so its rows cannot be kept"
            )
        with contextlib.suppress(FileNotFoundError):
            if not os.path.samestat(os.stat(self.path), os.fstat(self.descriptor)):
                raise InputError(
                    f"{self.path!r} was replaced while open; the rows are in the file that was "
                    "moved away from there"
                )

    def read_header(self, offset: int, size: int) -> bytes:
        with _naming(self.path):
            return os.pread(self.descriptor, size, offset)

    def write_header(self, offset: int, data: bytes, has_room: bool = False) -> None:
        """Writes bytes of the header, through the mapping only if the disk `has_room`."""
        # A store is quicker than a call, but on a full disk it could be a signal.
        if has_room:
            self.header[offset : offset + len(data)] = data
        else:
            with _naming(self.path):
                _write(self.descriptor, offset, data)

    def upgrade(self) -> None:
        """Gives a file the present version, once its header has what that needs."""
        if self.version < VERSION:
            self.write_header(len(_MAGIC), VERSION.to_bytes(4, "little"))
            self.sync()
            self.version = VERSION

    def sync(self) -> None:
        with _naming(self.path):
            os.fsync(self.descriptor)

    def flush(self) -> None:
        self.flush_mappings([self._mapping])
        self.sync()

    def flush_mappings(self, mappings: Iterable[FileMapping | PiecedMapping]) -> None:
        with _naming(self.path):
            for mapping in mappings:
                mapping.flush()

    def read_description(self) -> None:
        size = os.fstat(self.descriptor).st_size
        start = os.pread(self.descriptor, _ALIGNMENT, 0) if size else b""
        if not start.startswith(_MAGIC):
            raise InputError(f"{self.path!r} is {'not a table file' if size else 'empty'}")
        _, version, length, checksum = _HEAD.unpack_from(start.ljust(_HEAD.size, b"\0"))
        if version > VERSION:
            raise InputError(
                f"{self.path!r} has version {version} of the format, and this fbgemm_jit reads "
                f"only up to {VERSION}; upgrade it"
            )
        text, end = start[_HEAD.size :][:length], _ALIGNMENT
        if size >= end:
            if not (version and text) or zlib.crc32(text) != checksum:
                raise InputError(f"the header of {self.path!r} is damaged")
            description = json.loads(text)
            end = max(offset + count for offset, count in description["sections"].values())
            end = padded(end)
        if size < end:
            raise InputError(f"{self.path!r} is truncated: only {size} of its bytes are there")
        self.version, self.description, self._end = version, description, end
        # The same for every copy of the file, and for any that was made alike.
        self.identity = int.from_bytes(hashlib.sha256(text).digest()[:7], "little")


def _check_platform(path: str) -> None:
    if sys.platform == "win32":
        raise InputError(f"fbgemm_jit cannot keep a table in {path!r} on Windows; use WSL")


def _lock(path: str) -> io.FileIO:
    """Locks the file on a descriptor of its own, which a forked worker can then give up."""
    import fcntl  # which Windows lacks

    holder = io.FileIO(path, "r+")
    _lock_holders.add(holder)
    for is_last_try in (False, True):
        with contextlib.suppress(BlockingIOError):
            fcntl.flock(holder, fcntl.LOCK_EX | fcntl.LOCK_NB)
            return holder
        if not is_last_try:
            gc.collect()  # the writer may be a module that is out of reach
    holder.close()
    raise InputError(
        f"{path!r} already has a writer, in this process or another; close() that module"
    )


def _unlock(holder: io.FileIO) -> None:
    import fcntl

    if not holder.closed:
        with holder:
            fcntl.flock(holder, fcntl.LOCK_UN)


def _leave_locks_to_the_parent() -> None:
    for holder in _lock_holders:
        holder.close()


_lock_holders: "weakref.WeakSet[io.FileIO]" = weakref.WeakSet()
if sys.platform != "win32":
    os.register_at_fork(after_in_child=_leave_locks_to_the_parent)


def _write(descriptor: int, offset: int, data: bytes | memoryview) -> None:
    while data:
        written = os.pwrite(descriptor, data, offset)
        data, offset = data[written:], offset + written


@contextlib.contextmanager
def _naming(path: str) -> Iterator[None]:
    """Puts the file's path into any `OSError` of the block."""
    try:
        yield
    except OSError as error:
        raise OSError(error.errno, error.strerror, path) from None
