"""Owns the files of a trained module."""

import contextlib
import multiprocessing.util
import os
import sys
import threading
import weakref
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence

import torch
from torch import Tensor

from fbgemm_jit.embedding.store import commits, file_batches
from fbgemm_jit.embedding.store.buffer import Buffer, BufferedFile
from fbgemm_jit.embedding.store.file_batches import Spans
from fbgemm_jit.embedding.store.inputs import Inputs
from fbgemm_jit.embedding.store.journaled_file import FileAddresses, JournaledFile
from fbgemm_jit.embedding.store.keyed_file import KeyedFile
from fbgemm_jit.embedding.store.layout import Layout, split_key
from fbgemm_jit.embedding.store.plan import Plan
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
        plan = layout.plan
        for rule in (plan.group_of(t).rule for t, table in enumerate(plan.tables) if table.path):
            if any(slot.kind == "shared" for slot in rule.states):
                raise InputError(
                    f"{rule.name} reads a state of every row for its `largest`, so it cannot "
                    "train a table in a file"
                )
        if buffer_bytes and any(table.keys and table.path for table in plan.tables):
            raise InputError(
                "file_buffer_bytes cannot hold the changes to a keyed table's file; leave it out, "
                "or give that table a module of its own"
            )
        self.dtype, self._lock, self._writer = layout.dtype, lock, os.getpid()
        self._updating, self._closes_afterwards = threading.Lock(), False
        # Counts the turns at keyed tables that are under way, whose holder is told of a `close`.
        self._turns = 0
        self.when_closed: Callable[[], Callable[[], None] | None] = lambda: None
        # The step's tensor, its value before an update, and where to record a new one.
        self._due: tuple[Tensor, int, Callable[[int], None]] | None = None
        # By their text. A call's has other features than the store's if it joins several lookups.
        self._plans: dict[str, Plan] = {}
        # Elsewhere a private mapping need not show what is written to its file.
        kind = BufferedFile if buffer_bytes and sys.platform == "linux" else TrainedFile
        paths = {t: table.path for t, table in enumerate(plan.tables) if table.path}
        absent = {t: p for t, p in paths.items() if seed is not None and not os.path.lexists(p)}
        self._undo = contextlib.ExitStack()

        def open_file(t: int, seed: int | None) -> JournaledFile:
            return (KeyedFile if plan.tables[t].keys else kind)(layout, t, lock, seed, self._undo)

        with self.undone_on_failure():
            opened = {t: open_file(t, None) for t in paths if t not in absent}
            if not accepts_torn:
                commits.check_none_is_lost(opened.values(), [*absent.values()])
            opened |= {t: open_file(t, seed) for t in absent}
            self._tables = {t: opened[t] for t in paths}
            self.keyed = {t: f for t, f in self._tables.items() if isinstance(f, KeyedFile)}
            self.ordinary = {t: f for t, f in self._tables.items() if isinstance(f, TrainedFile)}
            commits.recover(self._tables.values(), accepts_torn)
            for file in self.keyed.values():
                file.resume(accepts_torn)
        tables = self._tables.values()
        self.committer = commits.Committer(tables)
        self._list_addresses()
        buffered = {t: file for t, file in self._tables.items() if isinstance(file, BufferedFile)}
        self._buffer = Buffer(buffered, buffer_bytes, self.committer) if buffered else None
        self._one_on_each_disk = {os.fstat(t.file.descriptor).st_dev: t for t in tables}
        _open_files.add(self)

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
    def identities(self) -> dict[int, list[int]]:
        """What tells each file, as it is now, from those of other tables and other runs."""
        return {
            t: [table.file.identity, table.progress.now.origin, table.progress.now.mark]
            for t, table in self.tables.items()
        }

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
        ours = self.identities
        for i, t in enumerate(ours if positions is None else positions):
            path, step = self._tables[t].file.path, self._tables[t].progress.now.step
            saved = identities[i] if identities else ours[t]
            # A file that was never changed has only its description to be known by.
            field = 1 if saved[1] else 0
            is_own = saved[field] == ours[t][field]
            if is_own and steps and steps[i] != step:
                raise InputError(
                    f"this was saved with a file at step {steps[i]}, but {path!r} is at step "
                    f"{step}; close() it and open the copy that was made then, or, to go on "
                    "with the file as it is, delete 'file_steps' from the state_dict"
                )
            if not is_own or (steps and saved[2] not in (0, ours[t][2])):
                raise InputError(
                    f"this was saved with another file than {path!r}, which is new, or of another "
                    "table or run; close() it and open the right one, or, to go on with this one, "
                    "delete 'file_identities' from the state_dict"
                )

    def note_loaded(self, positions: Iterable[int], step: int) -> None:
        """Gives a step to the files of those tables that have got their rows from a checkpoint."""
        with self._lock:
            tables, committer = self.tables, self.committer
            committer.seed += 1  # since they may have been at this step before
            for file in (tables[t] for t in positions if t in tables):
                committer.amend(file, committer.fresh_marks(file, step))

    def view(self, table: int, key: str) -> Tensor:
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
        indices, copies = file_batches.copy_rows(inputs, self._plan_of(inputs), self.ordinary, keys)
        return indices, [copies.get(t, []) for t in self._tables]

    def prefetch(self, inputs: Inputs) -> None:
        for table, start, end in self._spans(inputs):
            self._tables[table].prefetch(inputs.indices[start:end])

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
        marks = {t: file.touched for t, file in self.ordinary.items() if file.touched is not None}
        for t, start, end in (
            file_batches.find_spans(inputs, self._plan_of(inputs), marks) if marks else ()
        ):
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
        tables = self._tables.keys() - without if without else self._tables
        return file_batches.find_spans(inputs, self._plan_of(inputs), tables)

    def _plan_of(self, inputs: Inputs) -> Plan:
        if inputs.plan not in self._plans:
            self._plans[inputs.plan] = Plan.from_text(inputs.plan)
        return self._plans[inputs.plan]


def closed() -> InputError:
    """Makes the error for the use of files that are closed."""
    return InputError("the files of these tables are closed, or were opened by another process")


def _check_all_kept(tables: Iterable[JournaledFile]) -> None:
    for table in tables:
        table.file.check_is_not_replaced()
        table.check_is_intact()


def _call_on_all(method: Callable[[TrainedFiles], None]) -> None:
    with contextlib.ExitStack() as each:  # even if one fails
        for files in list(_open_files):
            each.callback(method, files)


def _catch_up_if_buffered(files: TrainedFiles) -> None:
    if files._buffer:
        files.catch_up()


def _flush_at_the_end(_: object = None) -> None:
    """Has a child of `multiprocessing` flush its files as it ends.

    Such a process starts with no finalizers, and may end with no `atexit`.
    """
    flush = TrainedFiles.flush_what_is_left
    multiprocessing.util.Finalize(None, _call_on_all, (flush,), exitpriority=0)


_open_files: "weakref.WeakSet[TrainedFiles]" = weakref.WeakSet()
if sys.platform != "win32":
    # A child would keep the held pages as they are, and read newer ones beside them.
    os.register_at_fork(before=lambda: _call_on_all(_catch_up_if_buffered))
    multiprocessing.util.register_after_fork(_open_files, _flush_at_the_end)
    _flush_at_the_end()
