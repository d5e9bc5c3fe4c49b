"""What the files of ordinary and of keyed tables share: one writer, a step, and a journal."""

import abc
import contextlib
import math
import os
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from torch import Tensor

from fbgemm_jit.embedding.store.formats import ROW_DTYPE_NAMES
from fbgemm_jit.embedding.store.journal import Journal
from fbgemm_jit.embedding.store.layout import Layout
from fbgemm_jit.embedding.store.progress import ProgressSlots
from fbgemm_jit.embedding.store.table_file import TableFile
from fbgemm_jit.errors import InputError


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


class JournaledFile(abc.ABC):
    """The base of trained tables' files, whose unfinished updates can be undone."""

    # How many the file has room for.
    rows: int
    journal: Journal

    def __init__(
        self,
        layout: Layout,
        position: int,
        fields: Mapping[str, Any],
        seed: int | None,
        create: Callable[[str, dict[str, Any]], None],
        undo: contextlib.ExitStack,
    ) -> None:
        """Opens a table's file.

        With a seed, `create` makes a file that is missing. `undo` learns how to leave no trace.

        `fields` are what this kind of file adds to the description.
        """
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
                    create(table.path, self._description | origin)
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
        self.progress = ProgressSlots(self.file)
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
    def _put_back(self, ids: Tensor, parts: list[Tensor]) -> None:
        """Writes the bytes of some rows, and of each of their states."""

    @property
    def addresses(self) -> FileAddresses:
        """Where kernels find the rows."""
        return self.addresses_in_file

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

    def undo_update(self) -> None:
        """Puts back the rows that have changed since the last commit."""
        for ids, parts in self.journal.saved_rows(self.progress.now.commit):
            if len(ids) and ids[-1] >= self.rows:
                raise InputError(f"the journal of {self.file.path!r} is damaged")
            self._put_back(ids, parts)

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

    def check_is_writer(self) -> None:
        if not self.is_writer():
            raise InputError(
                f"{self.file.path!r} already has a writer: the process that forked this one"
            )

    def begin_changes(self) -> None:
        if self.is_writer():
            self.check_is_intact()
            self.progress.mark_changed()

    def free_bytes(self) -> float:
        disk = os.fstatvfs(self.file.descriptor)
        return disk.f_bavail * disk.f_frsize if disk.f_blocks else math.inf
