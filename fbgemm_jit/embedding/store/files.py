"""Updates, flushes and closes the files of a trained module together."""

import contextlib
import os
import threading
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence

import torch
from torch import Tensor

from fbgemm_jit.embedding.store import commits, file_batches, file_exits
from fbgemm_jit.embedding.store.buffer import Buffer, BufferedFile
from fbgemm_jit.embedding.store.file_batches import Spans
from fbgemm_jit.embedding.store.file_opening import open_files
from fbgemm_jit.embedding.store.inputs import Inputs
from fbgemm_jit.embedding.store.journaled_file import FileAddresses, JournaledFile
from fbgemm_jit.embedding.store.keyed_file import KeyedFile
from fbgemm_jit.embedding.store.layout import Layout, split_key
from fbgemm_jit.embedding.store.progress import FLUSHED
from fbgemm_jit.embedding.store.trained_file import AMPLE_ROOM, TrainedFile
from fbgemm_jit.errors import InputError


class TrainedFiles:
    """All the files of a trained module.

    A signal's handler may call any method but `update`, between any two lines of another.
    """

    def __init__(
        self,
        layout: Layout,
        lock: threading.RLock,
        seed: int | None,
        buffer_bytes: int,
        accepts_torn: bool,
    ) -> None:
        """Opens the files. With a seed, it makes those that are missing."""
        self.dtype, self._lock, self._writer = layout.dtype, lock, os.getpid()
        self._updating, self._closes_afterwards = threading.Lock(), False
        # Counts the turns at keyed tables that are under way, whose holder is told of a `close`.
        self._turns = 0
        self.when_closed: Callable[[], Callable[[], None] | None] = lambda: None
        # The step's tensor, its value before an update, and where to record a new one.
        self._due: tuple[Tensor, int, Callable[[int], None]] | None = None
        self._undo = contextlib.ExitStack()
        with self.undone_on_failure():
            self._tables = open_files(
                layout, lock, self._undo, seed, buffer_bytes > 0, accepts_torn
            )
        self.keyed = {t: f for t, f in self._tables.items() if isinstance(f, KeyedFile)}
        self.ordinary = {t: f for t, f in self._tables.items() if isinstance(f, TrainedFile)}
        tables = self._tables.values()
        self.committer = commits.Committer(tables)
        self._list_addresses()
        buffered = {t: file for t, file in self._tables.items() if isinstance(file, BufferedFile)}
        self._buffer = Buffer(buffered, buffer_bytes, self.committer) if buffered else None
        self._one_on_each_disk = {os.fstat(t.file.descriptor).st_dev: t for t in tables}
        file_exits.watch(self)

    @contextlib.contextmanager
    def undone_on_failure(self) -> Iterator[None]:
        """Unlocks the files, and deletes the new ones, if the rest of a module's making fails."""
        try:
            yield
        except BaseException:
            self._forget()
            self._undo.close()
            raise

    @contextlib.contextmanager
    def turn_at_keys(self) -> Iterator[None]:
        """Gives the keyed tables to one thread. Meanwhile no file counts as flushed, or closes."""
        with self._lock:
            self._turns += 1
            try:
                if not self._tables:
                    raise closed()
                is_writer = self._is_writer()
                if is_writer and self._turns == 1:
                    self._settle()  # or the journal could still name a row that changes hands
                    self._check_indexes()
                yield
                if not is_writer:  # whose writer may have gone on meanwhile
                    self._check_indexes()
            finally:
                self._turns -= 1
                if self._closes_afterwards and not self._is_busy():
                    self.close()

    @property
    def tables(self) -> dict[int, JournaledFile]:
        """Gives the open files, with every update in them, so that they may be used in any way."""
        if not self._tables:
            raise closed()
        self.catch_up()
        return self._tables

    @property
    def steps(self) -> list[int]:
        return [table.progress.now.step for table in self.tables.values()]

    @property
    def identities(self) -> list[list[int]]:
        return [table.identity for table in self.tables.values()]

    @property
    def seed(self) -> int:
        """The seed of the file which has been trained the longest."""
        oldest = max(self.tables.values(), key=lambda table: table.progress.now.step)
        return int(oldest.file.description["seed"])

    def check_saved(
        self,
        positions: Iterable[int] | None,
        steps: Sequence[int] | None,
        identities: Sequence[Sequence[int]] | None,
    ) -> None:
        """Refuses a checkpoint of other files. With no `steps`, they may have moved on since."""
        tables = self.tables
        for i, t in enumerate(tables if positions is None else positions):
            tables[t].check_saved(steps[i] if steps else None, identities[i] if identities else ())

    def note_loaded(self, positions: Iterable[int], step: int) -> None:
        """Gives a step to the files of those tables that have got their rows from a checkpoint."""
        with self._lock:
            tables, committer = self.tables, self.committer
            committer.seed += 1  # since they may have been at this step before
            for file in (tables[t] for t in positions if t in tables):
                committer.amend(file, committer.fresh_marks(file, step))

    def view(self, table: int, key: str) -> Tensor:
        """Gives a file's rows or state as a matrix that may be written to."""
        with self._lock:
            now, file = self.tables[table].progress.now, self.ordinary[table]
            if self._is_writer() and not now.mark:  # it is about to differ from a new one
                self.committer.amend(file, self.committer.fresh_marks(file, now.step))
            return file.view(split_key(key)[1])

    def read(self, table: int, key: str, rows: Tensor | slice) -> Tensor:
        """Copies the rows of valid ids, or a slice, and writes nothing for them."""
        key = split_key(key)[1]
        if not self._tables:
            raise closed()
        if isinstance(rows, slice):
            self.catch_up()
            return self.ordinary[table].read(key, rows)
        return self.ordinary[table].gather(key, rows.to("cpu", torch.int64))

    def copy_rows(self, inputs: Inputs, keys: Sequence[str]) -> tuple[Tensor, list[list[Tensor]]]:
        """Copies a batch's rows from the files, and gives the ids of the copies with them.

        A keyed table needs no copies, since its rows all have their values.
        """
        indices, copies = file_batches.copy_rows(inputs, self.ordinary, keys)
        return indices, [copies.get(t, []) for t in self._tables]

    def prefetch(self, inputs: Inputs) -> None:
        for t, parts in file_batches.by_table(inputs.indices, self._spans(inputs)).items():
            self._tables[t].prefetch(torch.cat(parts))

    def make_ready(self, inputs: Inputs, frozen: Collection[int]) -> None:
        """Gives an update's rows their first values, and their journals room for them."""
        is_held = self._buffer and self._due and self._due[2] == self._buffer.note_step
        for t, parts in file_batches.by_table(inputs.indices, self._spans(inputs, frozen)).items():
            if t in self.ordinary:
                self.ordinary[t].fill(torch.cat(parts))
            if not is_held:
                self._tables[t].make_room_to_undo(sum(map(len, parts)))
        self._list_addresses()

    def update(
        self,
        inputs: Inputs,
        run: Callable[[tuple[FileAddresses, ...]], None],
        frozen: Collection[int],
    ) -> None:
        """Has `run` update the tables at the addresses that it is given, and counts the step."""
        assert inputs.step is not None
        has_room = True
        for table in self._one_on_each_disk.values():
            table.check_is_writer()
            has_room &= table.free_bytes() >= AMPLE_ROOM
        tables, committer, buffer = self._tables.values(), self.committer, self._buffer
        with self._lock:
            self._settle()
            self._note_touched(inputs)
            try:
                with self._updating:
                    if not has_room:
                        self._claim(inputs, frozen)
                    record: Callable[[int], None]
                    if buffer and buffer.admits(inputs.indices, self._spans(inputs, frozen)):
                        places, record = self.addresses, buffer.note_step
                    else:
                        places = self._addresses_in_files
                        record = lambda step: committer.commit(tables, step, has_room)  # noqa: E731
                        for table in tables:
                            table.begin_update()
                        for t, file in self.keyed.items():
                            file.note_update(t in frozen)
                    self._due = inputs.step, int(inputs.step.item()), record
                    run(places)
            finally:  # Ctrl-C during an update is raised just after it
                self._settle()
                if self._closes_afterwards:
                    self.close()

    def catch_up(self) -> None:
        """Puts every update so far into the files."""
        if self._is_writer():
            # A fork or the garbage collector can come while torch traces some model.
            with self._lock, torch._C._DisableTorchDispatch():
                self._settle()
                if self._buffer:
                    # An update that a signal's handler has interrupted still needs its marks.
                    self._buffer.write_back(drops=not self._updating.locked())

    def before_fork(self) -> None:
        """Empties the buffer, whose pages a child would keep, and read newer ones beside them."""
        if self._buffer:
            self.catch_up()

    def read_again(self) -> None:
        """Catches up with copies that were written over the open files."""
        with self._lock:
            tables = self.tables.values()
            if self._is_writer() and not self._is_busy():
                for file in self.keyed.values():  # whose index is of the keys that it had
                    file.check_is_intact()
                if not all(table.is_intact() for table in tables):
                    self.committer.seed += 1  # since their steps may come again
                    self.committer.are_joined = False
                for table in self.ordinary.values():
                    table.read_again()
                commits.recover(tables, accepts_torn=False)
                self._list_addresses()

    def flush(self) -> None:
        with self._lock:
            tables = self.tables.values()
            if self._is_writer():
                self._flush(table for table in tables if table.is_intact())
                _check_all_kept(tables)
                for table in tables:
                    if table.file.loans:  # a write through a view that is kept would go unseen
                        table.progress.mark_changed()

    def close(self) -> None:
        with self._lock:
            tables = self.tables.values() if self._tables else ()
            for table in tables:
                table.check_is_writer()
            self._flush(table for table in tables if table.is_intact())
            self._closes_afterwards = self._is_busy()
            try:
                _check_all_kept(tables)
            finally:
                if not self._closes_afterwards:
                    self._forget()
                    for table in tables:
                        table.file.unlock()

    def flush_what_is_left(self) -> None:
        """Flushes the files as a module or its process ends, so that a restart finds no changes."""
        if self._tables and self._is_writer():
            with self._lock:
                kept = (t for t in self.tables.values() if not t.file.is_deleted())
                self._flush(t for t in kept if t.progress.now.boot != FLUSHED and t.is_intact())

    def _flush(self, tables: Iterable[JournaledFile]) -> None:
        for table in tables:
            table.flush(is_idle=not self._is_busy())

    def _forget(self) -> None:
        """Drops the files and their addresses, so that any further use is refused."""
        self._tables, self._one_on_each_disk, self._buffer = {}, {}, None
        self.keyed, self.ordinary = {}, {}
        if drop_keyed_tables := self.when_closed():
            drop_keyed_tables()
        self.committer = commits.Committer(())
        self._list_addresses()

    def _is_writer(self) -> bool:
        return os.getpid() == self._writer

    def _is_busy(self) -> bool:
        """Whether the caller is a signal's handler that has interrupted a change."""
        return self._updating.locked() or bool(self._turns)

    def _check_indexes(self) -> None:
        for file in self.keyed.values():
            file.check_index()

    def _settle(self) -> None:
        """Records the last update's step. If this is interrupted, its next call makes up for it."""
        self.committer.finish()
        if due := self._due:
            counter, before, record = due
            if (step := int(counter.item())) != before:
                record(step)
            if step != before or not self._updating.locked():
                self._due = None

    def _note_touched(self, inputs: Inputs) -> None:
        """Marks a batch's rows in the files whose updates are watched for deltas."""
        marks = {t: file.touched for t, file in self.ordinary.items() if file.touched is not None}
        for t, start, end in file_batches.find_spans(inputs, marks) if marks else ():
            marks[t][inputs.indices[start:end].long().clamp(0, len(marks[t]) - 1)] = True

    def _claim(self, inputs: Inputs, frozen: Collection[int]) -> None:
        """Reserves the disk's room for a batch's rows, if it may run out.

        A keyed table has claimed its rows' room as it grew.
        """
        if any(file.may_lack_room(len(inputs.indices)) for file in self.ordinary.values()):
            for t, start, end in self._spans(inputs, {*frozen, *self.keyed}):
                self.ordinary[t].claim(inputs.indices[start:end])
            self._list_addresses()

    def _list_addresses(self) -> None:
        # For kernels. They are empty once the files are closed.
        self.addresses = tuple(table.addresses for table in self._tables.values())
        self._addresses_in_files = tuple(t.addresses_in_file for t in self._tables.values())

    def _spans(self, inputs: Inputs, without: Collection[int] = ()) -> Spans:
        """Gives where a batch has the ids of each table in a file, but for those `without`."""
        tables = self._tables.keys() - without if without else self._tables
        return file_batches.find_spans(inputs, tables)


def closed() -> InputError:
    """Makes the error for the use of files that are closed."""
    return InputError("the files of these tables are closed, or were opened by another process")


def _check_all_kept(tables: Iterable[JournaledFile]) -> None:
    """Raises if any of these files was deleted, replaced or overwritten while open."""
    for table in tables:
        table.file.check_is_not_replaced()
        table.check_is_intact()
