"""Owns the keyed tables of a trained module, and knows which of their rows are in use."""

import contextlib
import functools
import threading
import weakref
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor

from fbgemm_jit.embedding.store import keyed_saving
from fbgemm_jit.embedding.store.files import TrainedFiles
from fbgemm_jit.embedding.store.keyed_file import Fill
from fbgemm_jit.embedding.store.keyed_rows import TABLE, KeyedRows
from fbgemm_jit.embedding.store.plan import Plan
from fbgemm_jit.runtime.backends import CUDA, Mark, backend_of
from fbgemm_jit.runtime.memory import prefer_huge_pages


class KeyedTables:
    """All the keyed tables of a trained module.

    Their tensors are not the module's, so no compiled graph knows of their sizes.

    `changed` gets each table's capacity whenever those, or the addresses, may have changed.
    """

    def __init__(
        self,
        plan: Plan,
        like: Tensor,
        lock: threading.RLock,
        changed: Callable[[dict[int, int]], None],
        files: TrainedFiles | None,
    ) -> None:
        self._plan, self._lock, self._changed = plan, lock, changed
        self.positions = [t for t, table in enumerate(plan.tables) if table.keys]
        self.in_memory = [t for t in self.positions if not plan.tables[t].path]
        self._files = files if files and files.keyed else None
        options = [table.keys for table in plan.tables if table.keys]
        self.has_limit = any(each.max_rows for each in options)
        self.has_idle_limit = any(each.max_idle_steps for each in options)
        self.has_counts = any(each.min_count > 1 for each in options)
        # Counts the lookups that may add keys. A row's age is in these ticks.
        self.tick = 0
        # The lookups whose backward may still come, and the tick of the oldest waiting gradient.
        self.pins: weakref.WeakSet[Any] = weakref.WeakSet()
        self.waiting_since: int | None = None
        # These count the times that rows may have gone to other keys, and that pinned ones may.
        self.handovers = self.upheavals = 0
        # Whether some gradient names rows that are only on loan to their keys.
        self.has_loans = False
        # On a GPU: the ids that the host has sent, and what kernels have since told it.
        self.ids_sent, self._reports = 0, list[Tensor]()
        # The entries that a checkpoint's shards have brought so far, for tables that await more.
        self.pieces: dict[int, dict[str, Any]] = {}
        # The passes that find rows. They do not depend on capacities, so they outlast any growth.
        self.passes: dict[object, Any] = {}
        self._described: dict[frozenset[int], tuple[Tensor, Tensor]] = {}
        self._mark: Mark | None = None
        self._scratch: Tensor | None = None
        self.dtype, self.device = like.dtype, like.device
        # Empty on the meta device.
        self.tables: dict[int, KeyedRows] = {}
        if self._files:
            self.tables = {t: file.table for t, file in self._files.keyed.items()}
            self.tick = max(file.tick for file in self._files.keyed.values())
            self._files.when_closed = weakref.WeakMethod(self._drop_files)
        with self.resizing():
            self.tables |= {t: self.new_table(t) for t in self.in_memory if not like.is_meta}

    def new_table(self, position: int, device: torch.device | None = None) -> KeyedRows:
        return KeyedRows(self._plan, position, self.dtype, device or self.device)

    def turn(self) -> contextlib.AbstractContextManager[object]:
        """Gives the tables to one thread, after all that others have queued on any stream."""
        if self._files:
            return self._files.turn_at_keys()
        return self._turn_on_gpu() if self.device.type == "cuda" else self._lock

    def begin_changes(self) -> None:
        """Readies the files for a change of keys, ages or counts. Call it within a turn."""
        for file in self._files.keyed.values() if self._files else ():
            file.begin_key_changes(self.tick, self.handovers)

    def rewriting(self, position: int, rows: Tensor) -> contextlib.AbstractContextManager[None]:
        """Guards the user's own change of a table's keys and of these rows against a kill.

        Call it within a turn.
        """
        if not (self._files and position in self._files.keyed):
            return contextlib.nullcontext()
        self.begin_changes()
        file = self._files.keyed[position]
        self._files.committer.note_edit(file)
        file.was_lent = True
        return file.rewriting(rows)

    def clear(self) -> None:
        is_real = self.device.type != "meta"
        self.replace({t: self.new_table(t) for t in self.positions if is_real})

    def replace(self, tables: Mapping[int, KeyedRows]) -> None:
        """Puts new tables in the place of the old. Those that belong in files are copied there."""
        with self.editing():
            for t, table in tables.items():
                if self._plan.tables[t].path:
                    self.overwrite_file(t, table.progress.used, functools.partial(_copy, table))
                else:
                    self.tables[t] = table

    def overwrite_file(self, position: int, used: int, fill: Fill, is_source: bool = False) -> None:
        """Gives a table in a file all of another, which has used so many rows."""
        assert self._files is not None
        with self.editing():
            self.begin_changes()
            file = self._files.keyed[position]
            try:
                file.overwrite(used, fill, is_source)
            finally:
                self.tables[position] = file.table

    def hand_over(self, waiting: Any) -> None:
        """Notes that rows may now go to other keys, except those of the `Pending` that waits."""
        if waiting and waiting.handovers == self.handovers:
            waiting.handovers += 1
        self.handovers += 1

    def follow(self, like: Tensor) -> None:
        """Brings the tables to the dtype and the device of the module's other rows."""
        wanted = like.dtype, like.device
        if wanted != (self.dtype, self.device):
            self.dtype, self.device = wanted
            self._mark = None
        for t in self.in_memory:
            old = self.tables.get(t)
            if like.is_meta:
                self.tables.pop(t, None)
            elif old is None:
                self.replace({t: self.new_table(t)})
            elif (old.dtype, old.device) != wanted:
                self._convert(t, old)

    def reserve(self, wanted: Mapping[int, int], for_loans: bool) -> None:
        """Grows some tables, until they can use so many rows."""
        with self.resizing():
            for t, count in wanted.items():
                self.tables[t].reserve(**{"rows" if for_loans else "keys": count})

    @contextlib.contextmanager
    def editing(self) -> Iterator[None]:
        """Marks a change that may take any row from its key, whether or not it is in use."""
        with self.turn(), self.resizing():
            self.handovers += 1
            self.upheavals += 1
            yield

    @contextlib.contextmanager
    def resizing(self) -> Iterator[None]:
        """Marks a change that the host makes, once a GPU has done with the tables."""
        for table in [*self.tables.values()][:1]:
            backend_of(table.words).wait(table.device)
        try:
            yield
        finally:
            self._described.clear()
            self._changed({t: table.capacity for t, table in self.tables.items()})
            for report in self._reports:
                for t, table in self.tables.items():
                    report[t] = table.progress.used + table.progress.loaned - self.ids_sent

    def scratch(self, words: int) -> Tensor:
        """Gives a turn some int32 words. They are kept, since new ones would fault in each time."""
        held = self._scratch
        if held is None or held.device != self.device or not words <= len(held) <= 8 * words + 4096:
            held = torch.empty(2 * words, dtype=torch.int32, device=self.device)
            self._scratch = held = prefer_huge_pages(held)
        return held

    def reports(self) -> Tensor:
        """Gives the words in which a GPU reports each table's rows in use.

        Each count is less `ids_sent` at the time of the report.
        """
        if not self._reports:
            with self.resizing():
                zeros = lambda: CUDA.host_visible_zeros(len(self._plan.tables))  # noqa: E731
                self._reports.append(CUDA.allocate_lasting(self, zeros, self.device))
        return self._reports[0]

    def describe(self, frozen: frozenset[int]) -> tuple[Tensor, Tensor]:
        """Gives the array of `TABLE`, on the device and on the host."""
        if frozen not in self._described:
            words = [
                self.tables[t].describe(t in frozen) if t in self.tables else TABLE.to_words()
                for t in range(len(self._plan.tables))
            ]
            on_host = torch.tensor(words, dtype=torch.int64, device="cpu")
            self._described[frozen] = on_host.to(self.device), on_host
        return self._described[frozen]

    def save(self, position: int) -> dict[str, Tensor]:
        """Copies a table's entries for a checkpoint."""
        with self.turn():
            # A table on the meta device has no keys.
            table = self.tables.get(position) or self.new_table(position, torch.device("cpu"))
            return keyed_saving.save(table, self.tick)

    def loaded(
        self, position: int, entries: Mapping[str, object], owner: str, is_whole: bool = True
    ) -> KeyedRows:
        """Gives a new table, for `replace`, that has what a checkpoint's entries have."""
        device = torch.device("cpu") if self.device.type == "meta" else self.device
        table = self.new_table(position, device)
        with torch.inference_mode(False), torch.no_grad():
            keyed_saving.load(table, entries, self.tick, owner, is_whole)
        if self._files and position in self._files.keyed:
            with self.turn():  # so that a full disk is found before anything changes
                self.begin_changes()
                self._files.keyed[position].reserve(table.progress.used)
        return table

    def _drop_files(self) -> None:
        self.tables = {t: self.tables[t] for t in self.in_memory}

    def _convert(self, position: int, old: KeyedRows) -> None:
        """Remakes a table in the present dtype and on the present device.

        Each key keeps its row, so a gradient that waits stays good.
        """
        owner, counts = self._plan.describe_table(position), (self.handovers, self.upheavals)
        self.replace({position: self.loaded(position, keyed_saving.save(old, self.tick), owner)})
        if not self.has_loans:
            self.handovers, self.upheavals = counts

    @contextlib.contextmanager
    def _turn_on_gpu(self) -> Iterator[None]:
        with self._lock:
            CUDA.follow(self._mark, [torch.empty(0, device=self.device)])
            try:
                yield
            finally:
                self._mark = CUDA.mark(self.device)


def _copy(source: KeyedRows, name: str, target: Tensor) -> None:
    """Copies one of a table's columns, its counts or its words into `target`."""
    target.copy_(source.column(name)[: len(target)] if name in source.forms else vars(source)[name])
