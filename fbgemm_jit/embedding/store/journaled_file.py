"""What the files of ordinary and of keyed tables share: one writer, a step, and a journal."""

import abc
import contextlib
import math
import mmap
import os
import sys
import threading
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fbgemm_jit.embedding.store.formats import ROW_DTYPE_NAMES
from fbgemm_jit.embedding.store.journal import Journal
from fbgemm_jit.embedding.store.layout import Layout, row_chunks
from fbgemm_jit.embedding.store.progress import ProgressSlots, first_slots
from fbgemm_jit.embedding.store.table_file import TableFile, creating
from fbgemm_jit.errors import InputError
from fbgemm_jit.runtime.mapping import read_ahead


class FileAddresses(NamedTuple):
    """Where a kernel finds a table that is in a file."""

    # Of the rows, and of each state. A trained keyed table gives its own.
    starts: tuple[int, ...]
    # The size of a row of each, if they may be on the disk.
    row_bytes: tuple[int, ...] = ()
    # Of the bits that tell which blocks have values, unless all have.
    filled: int = 0
    block_shift: int = 0
    # Of the `JOURNAL`, if an update at these addresses changes the file.
    journal: int = 0


class Opening(NamedTuple):
    """What it takes to open one trained table's file."""

    layout: Layout
    position: int
    lock: threading.RLock
    # With a seed, a file that is missing is made.
    seed: int | None
    # Learns how to leave no trace, if the module cannot be made.
    undo: contextlib.ExitStack


class JournaledFile(abc.ABC):
    """The base of trained tables' files, whose unfinished updates can be undone."""

    # How many the file has room for.
    rows: int

    def __init__(
        self,
        opening: Opening,
        fields: Mapping[str, Any],
        sections: Mapping[str, int],
        row_bytes: Sequence[int],
    ) -> None:
        """Opens a table's file, or makes one with sections of these sizes.

        `fields` are what this kind of file adds to the description. `row_bytes` has the size of a
        row, and of each of its states.
        """
        layout, position, self._lock, seed, undo = opening
        plan, table = layout.plan, layout.plan.tables[position]
        assert table.path is not None
        rule, self._writer = plan.group_of(position).rule, os.getpid()
        # In the order of the first release, since a file's identity is that of its text.
        first = {name: fields[name] for name in ("content", "rows")}
        self._description = first | {
            "dim": table.dim,
            "dtype": ROW_DTYPE_NAMES[layout.dtype],
            "optimizer": rule.name,
            "states": {slot.name: slot.kind for slot in rule.states},
            **fields,
        }
        with contextlib.ExitStack() as if_new:
            if seed is not None and not os.path.lexists(table.path):
                with contextlib.suppress(FileExistsError):  # another process was first
                    origin = {"seed": seed, "position": position, "name": table.name}
                    if table.padding_idx is not None and not table.keys:
                        origin["zero_row"] = table.padding_idx
                    _create(table.path, self._description | origin, sections)
                    if_new.callback(os.unlink, table.path)
            try:
                self.file = TableFile(table.path, writes=True)
            except InputError:  # another process has opened it first, and keeps it
                if_new.pop_all()
                raise
            undo.callback(self.file.unlock)
            undo.push(if_new.pop_all())
        self.file.expect(**self._description)
        self.file.expect_name(table.name, plan.positions)
        self.progress, self.journal = ProgressSlots(self.file), Journal(self.file, row_bytes)
        # Whether anything but an update may have written to its rows.
        self.was_lent = False

    @property
    @abc.abstractmethod
    def addresses_in_file(self) -> FileAddresses:
        """Where an update finds the rows, if it is to change the file."""

    @abc.abstractmethod
    def prefetch(self, ids: Tensor) -> None:
        """Asks the disk for all these rows at once. A kernel would wait for one page at a time."""

    @abc.abstractmethod
    def _trained_bytes(self) -> list[Tensor]:
        """Gives the file's rows, and each of their states, as matrices of bytes."""

    @abc.abstractmethod
    def _prepare_to_undo(self, ids: Tensor) -> None:
        """Makes sure that these rows can be written."""

    @property
    def addresses(self) -> FileAddresses:
        """Where kernels find the rows."""
        return self.addresses_in_file

    @property
    def identity(self) -> list[int]:
        """What tells the file, as it is now, from those of other tables and other runs."""
        return [self.file.identity, self.progress.now.origin, self.progress.now.mark]

    def check_saved(self, step: int | None, identity: Sequence[int]) -> None:
        """Refuses a checkpoint that was saved with another file, or with this at another `step`."""
        path, own, own_step = self.file.path, self.identity, self.progress.now.step
        saved = identity or own
        # A file that was never changed has only its description to be known by.
        field = 1 if saved[1] else 0
        is_own = saved[field] == own[field]
        if is_own and step not in (None, own_step):
            raise InputError(
                f"this was saved with a file at step {step}, but {path!r} is at step {own_step}; "
                "close() it and open the copy that was made then, or, to go on with the file as it "
                "is, delete 'file_steps' from the state_dict"
            )
        if not is_own or (step is not None and saved[2] not in (0, own[2])):
            raise InputError(
                f"this was saved with another file than {path!r}, which is new, or of another "
                "table or run; close() it and open the right one, or, to go on with this one, "
                "delete 'file_identities' from the state_dict"
            )

    def is_intact(self) -> bool:
        """Whether no other program has truncated the file, or written a copy over it."""
        return self.file.journal_bytes() >= 0 and self.progress.are_as_written()

    def check_is_intact(self) -> None:
        if not self.is_intact():
            raise InputError(
                f"{self.file.path!r} was truncated or overwritten while open, so its rows are "
                "lost; close() a module before you put a copy in the place of its file"
            )

    def begin_update(self) -> None:
        """Marks the file as changed and starts the journal, before a kernel changes any row."""
        progress = self.progress
        if not (progress.are_as_written() and progress.is_marked_changed()):
            self.begin_changes()
        self.journal.begin(progress.now.commit)

    def make_room_to_undo(self, ids: int) -> None:
        if not self.journal.has_room(rows := min(ids, self.rows)):
            self.begin_changes()
            self.journal.make_room(min(rows + rows // 4, self.rows))

    def save_rows(self, ids: Tensor) -> None:
        """Copies these rows to the journal, so that a kill undoes what is then written to them."""
        columns = self._trained_bytes()
        for chunk in row_chunks(len(ids), sum(self.journal.row_bytes)):
            parts = [column.index_select(0, ids[chunk]) for column in columns]
            self.journal.append(self.progress.now.commit, ids[chunk], parts)

    def undo_update(self) -> None:
        """Puts back the rows that have changed since the last commit."""
        for ids, parts in self.journal.saved_rows(self.progress.now.commit):
            if len(ids) and ids[-1] >= self.rows:
                raise InputError(f"the journal of {self.file.path!r} is damaged")
            if len(ids):
                self._prepare_to_undo(ids)
                for column, part in zip(self._trained_bytes(), parts, strict=True):
                    column.index_copy_(0, ids, part)

    def flush(self, is_idle: bool) -> None:
        """Waits until the disk has the file.

        Unless it `is_idle`, an update is under way, which still needs the journal.
        """
        if is_idle:
            self.journal.clear()
        self.file.flush()
        if is_idle:
            self.progress.mark_flushed()

    def is_writer(self) -> bool:
        return os.getpid() == self._writer

    def check_is_writer(self, remedy: str = "") -> None:
        if not self.is_writer():
            raise InputError(
                f"{self.file.path!r} already has a writer: the process that forked this one{remedy}"
            )

    def begin_changes(self) -> None:
        """Checks the file and marks it as changed, unless this process is not its writer."""
        if self.is_writer():
            self.check_is_intact()
            self.progress.mark_changed()

    def free_bytes(self) -> float:
        disk = os.fstatvfs(self.file.descriptor)
        return disk.f_bavail * disk.f_frsize if disk.f_blocks else math.inf

    def _read_ahead(self, rows: Tensor) -> None:
        """Has the disk start reading these rows, which are sorted, and their states."""
        for column in self._trained_bytes():
            for offset, size in byte_spans(rows, column.shape[1], joins=True):
                read_ahead(column.data_ptr() + offset, size)


def byte_spans(
    rows: Tensor, row_bytes: int, joins: bool, end: int = sys.maxsize
) -> Iterator[tuple[int, int]]:
    """Gives the offset and size of each run of neighbours among sorted, distinct rows.

    If it `joins`, a run also spans gaps of less than a page, which touches no further page.
    """
    is_apart = (rows.diff() - 1) * row_bytes >= (mmap.PAGESIZE if joins else 1)
    firsts = torch.cat([rows[:1], rows[1:][is_apart]]) * row_bytes
    ends = (torch.cat([rows[:-1][is_apart], rows[-1:]]) + 1) * row_bytes
    for first, stop in zip(firsts.tolist(), ends.tolist(), strict=True):
        yield first, min(stop, end) - first


def _create(path: str, description: Mapping[str, Any], sections: Mapping[str, int]) -> None:
    with creating(path, description, sections, first_slots()) as write:
        for chunk in row_chunks(sections.get("filled", 0), 1):  # whose bits must not lack room
            write("filled", chunk.start, bytes(chunk.stop - chunk.start))
