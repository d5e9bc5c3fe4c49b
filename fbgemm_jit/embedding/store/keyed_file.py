"""A trained keyed table in a file. Only its index is in memory, and is made anew at each opening.

Lookups change keys with no journal. Kernels keep a row's status free while it changes hands, so
whatever a kill leaves can be put in order from the statuses alone.
"""

import contextlib
import zlib
from collections.abc import Callable, Iterator

import torch
from torch import Tensor

from fbgemm_jit.embedding.store import key_index, segments
from fbgemm_jit.embedding.store.journaled_file import FileAddresses, JournaledFile, Opening
from fbgemm_jit.embedding.store.keyed_rows import FREE, LINE_BYTES, KeyedRows, Progress
from fbgemm_jit.embedding.store.layout import row_chunks, split_key
from fbgemm_jit.errors import InputError
from fbgemm_jit.runtime.mapping import READ_AT_ONCE, read_ahead

# The first words of the section "numbers", which `Progress` follows. They are the module's count of
# lookups; a number that rises before a row goes to another key; and of the last update, the file's
# step before it and the table's own step after it.
_TICK, _HANDOVERS, _STEP_BEFORE, _OWN_STEP_AFTER, _OWN_WORDS = *range(4), 8
_NUMBERS_BYTES = 8 * (_OWN_WORDS + len(Progress._fields))

# Gets the name of a column, or "counts" or "words", and the tensor to write that to.
Fill = Callable[[str, Tensor], object]


class KeyedFile(JournaledFile):
    """The file of a trained keyed table.

    Its `table` can be used once `resume` has been called. Changes need the module's lock.
    """

    def __init__(self, opening: Opening) -> None:
        self._layout, self._position = opening.layout, opening.position
        self.table = table = self._new_table()
        # By the table's names for its columns: the file's, and the size of a row.
        self._columns = {
            key: (split_key(key)[1], dtype.itemsize * width)
            for key, (dtype, width) in table.forms.items()
        }
        self._trained, options = ["weights", *table.states], table.options
        row_bytes, counter_bytes = dict(self._columns.values()), table.counts.numel()
        fields = {
            "content": "keyed",
            "rows": segments.FIRST_ROWS,
            "has_max_rows": bool(options.max_rows),
            "has_max_idle_steps": bool(options.max_idle_steps),
            "has_min_count": bool(counter_bytes),
            "eviction": options.eviction if options.max_rows else None,
            "counter_bytes": counter_bytes,
            "numbers": [*Progress._fields],
        }
        sizes = {"numbers": _NUMBERS_BYTES, "counts": counter_bytes}
        sizes |= segments.first_sections(row_bytes)
        super().__init__(opening, fields, sizes, [self._columns[key][1] for key in self._trained])
        has_lost_pages = self.progress.may_have_lost_pages()
        self._segments = segments.Segments(self.file, row_bytes, self.journal.clear, has_lost_pages)
        with torch.inference_mode(False):
            numbers = self.file.section("numbers", _NUMBERS_BYTES)
            self._words = numbers.view(torch.int64)[_OWN_WORDS:]
            counts = self.file.section("counts", counter_bytes) if counter_bytes else table.counts
            self._counts = counts.view(-1, LINE_BYTES)
        self._numbers = self.file.words_of("numbers")
        self._first_handovers = self._handovers = self._numbers[_HANDOVERS]
        self._has_room = False
        # Before the journal is cut off, which would take any segments that were not listed.
        now = Progress._make(self._words.tolist())
        if min(now) < 0 or now.free_count > self.rows or now.used > self.rows:
            if not has_lost_pages:
                raise InputError(f"{self.file.path!r} is damaged: its count of keys cannot be")
        elif now.used > table.max_rows:
            raise InputError(
                f"the table in {self.file.path!r} has used {now.used} rows, but max_rows is "
                f"{table.max_rows} here"
            )

    @property
    def rows(self) -> int:  # type: ignore[override]
        return self._segments.rows

    @property
    def tick(self) -> int:
        return self._numbers[_TICK]

    @property
    def addresses_in_file(self) -> FileAddresses:
        return FileAddresses((), self.journal.row_bytes, journal=self.journal.address)

    def resume(self, accepts_torn: bool) -> None:
        """Puts in order what a kill has left, and makes the index. Any update must be undone."""
        self._mend()
        self._make_index()
        if len(twins := self._rows_not_indexed()):
            if not accepts_torn:
                raise InputError(
                    f"{self.file.path!r} is damaged: it has a key twice; put back a copy, or "
                    "pass accept_torn_files=True to go on with what is there"
                )
            self.begin_changes()
            self._column("status")[twins] = FREE
            self.resume(accepts_torn=False)
        padding = self.table.options.padding_idx
        if padding is not None and self._find(self._words.new_tensor([padding])) >= 0:
            raise InputError(f"{self.file.path!r} has a row for the key {padding}, the padding")

    def begin_changes(self) -> None:
        if self.is_writer() and not self._has_room:
            self.check_is_intact()
            self.file.claim_whole()  # a new file has holes, and a copy may
            self._has_room = True
        super().begin_changes()

    def begin_key_changes(self, tick: int, handovers: int) -> None:
        """Readies the file for a change of keys, ages or counts, and records these counters."""
        self.check_is_writer("; call eval() here, so that lookups add no keys")
        if not (self._has_room and self.progress.is_marked_changed()):
            self.begin_changes()
        self._numbers[_TICK] = tick
        self._numbers[_HANDOVERS] = self._handovers = self._first_handovers + handovers

    def check_index(self) -> None:
        """Refuses to go on if another process has given the rows to other keys."""
        if self.is_writer():
            if not self.progress.are_as_written():
                self.check_is_intact()
        elif self._numbers[_HANDOVERS] != self._handovers:
            raise InputError(
                f"this process knows the keys that {self.file.path!r} had when it was forked, and "
                "its writer may have evicted some since; fork again, or serve a quantized table"
            )

    def note_update(self, is_frozen: bool) -> None:
        """Lets `resume` tell if an update was finished, but not the idle eviction after it."""
        if self.table.options.max_idle_steps:
            self._numbers[_STEP_BEFORE] = self.progress.now.step
            self._numbers[_OWN_STEP_AFTER] = 0 if is_frozen else self.table.progress.step + 1

    @contextlib.contextmanager
    def rewriting(self, rows: Tensor) -> Iterator[None]:
        """Has a kill undo what is written to these rows meanwhile."""
        try:
            self.save_rows(rows)
            yield
        finally:
            self.journal.trim()

    def reserve(self, rows: int) -> None:
        """Grows the file until it has room for so many rows."""
        self.begin_changes()
        self._segments.reserve(rows)

    def overwrite(self, used: int, fill: Fill, is_source: bool) -> None:
        """Replaces all the contents by those of a table that has used so many rows.

        `table` is then a new one.

        Meanwhile it has no keys, so that a kill leaves none with another's row. If it `is_source`,
        `fill` only reads it.
        """
        self.reserve(used)
        self.was_lent, self._numbers[_OWN_STEP_AFTER] = True, 0
        try:
            self._column("status")[used if is_source else 0 :] = FREE
            fill("counts", self._counts)
            fill("words", self._words)
            for key in sorted(self._columns, key="status".__eq__):
                fill(key, self._column(key)[:used])
        finally:  # after Ctrl-C too, since the index would name the rows of other keys
            self.resume(accepts_torn=False)

    def checksum(self) -> int:
        """Gives a CRC-32 of all but the rows and their states, which the file's marks stand for."""
        used = self.table.progress.used
        found = zlib.crc32(repr((self.tick, self.table.progress._replace(loaned=0))).encode())
        for key, (name, size) in self._columns.items():
            if key not in self._trained:
                found = zlib.crc32(self._segments.mappings[name].bytes[: used * size], found)
        return zlib.crc32(self.file.words_of("counts"), found)

    def prefetch(self, ids: Tensor) -> None:
        with self._lock:
            rows = self._find(ids)
            self._read_ahead(rows[rows >= 0].unique())

    def note_reading(self, key: str, rows: Tensor | slice) -> None:
        """Has the disk read ahead, if these are most of the rows in some range."""
        name, size = self._columns[key]
        if isinstance(rows, slice):
            first, end, _ = rows.indices(self.table.capacity)
        elif len(rows) * size > READ_AT_ONCE:
            first, last = map(int, rows.aminmax())
            end = last + 1 if last - first < 4 * len(rows) else first
        else:
            return
        read_ahead(self._segments.mappings[name].address + first * size, (end - first) * size)

    def flush(self, is_idle: bool) -> None:
        self.file.flush_mappings(self._segments.mappings.values())
        super().flush(is_idle)

    def _trained_bytes(self) -> list[Tensor]:
        return [self._column(key).view(torch.uint8) for key in self._trained]

    def _prepare_to_undo(self, ids: Tensor) -> None:
        self.begin_changes()

    def _new_table(self) -> KeyedRows:
        layout = self._layout
        return KeyedRows(layout.plan, self._position, layout.dtype, torch.device("cpu"))

    def _column(self, key: str) -> Tensor:
        dtype, width = self.table.forms[key]
        return self._segments.bytes_of(self._columns[key][0]).view(dtype).view(-1, width)

    def _find(self, keys: Tensor) -> Tensor:
        return key_index.find(self.table.index, keys)

    def _mend(self) -> None:
        """Has the count of rows and the stack of free ones follow the statuses."""
        for key in self._columns.keys() - self._trained:  # which are about to be read in order
            self._segments.mappings[self._columns[key][0]].read_in_order()
        status, stack = (self._column(key).view(-1) for key in ("status", "free_rows"))
        found = Progress._make(self._words.tolist())
        now = Progress._make(max(number, 0) for number in found)
        used = min(now.used, self.rows)
        later = status[used:].nonzero()[:, 0]
        used += int(later[-1]) + 1 if len(later) else 0
        status, numbers = status[:used], self._numbers
        was_updated = numbers[_STEP_BEFORE] != self.progress.now.step
        if was_updated and numbers[_OWN_STEP_AFTER] == now.step + 1:
            self.begin_changes()
            for chunk in row_chunks(used, 8):
                idle = (now.step - self._column("steps")[chunk, 0].long()) % 2**32
                status[chunk].masked_fill_(idle >= (self.table.options.max_idle_steps or 0), FREE)
            now = now._replace(step=now.step + 1)
        listed = stack[: now.free_count].long() % 2**32
        is_unlisted, kept = status == FREE, _first_of_each(listed[listed < used])
        kept = kept[is_unlisted[kept]]
        is_unlisted[kept] = False
        freed = is_unlisted.nonzero()[:, 0]
        free = torch.cat([kept, freed])
        now = now._replace(
            used=used,
            free_count=len(free),
            hand=now.hand if now.hand < used else 0,
            admissions=now.admissions + max(used - now.used, 0) + len(listed) - len(kept),
            evictions=now.evictions + len(freed),
        )
        if now != found:
            self.begin_changes()
            stack[: len(free)] = free.int()
            self._words.copy_(self._words.new_tensor(now))

    def _make_index(self) -> None:
        table, columns = self._new_table(), self._columns.items()
        memory = {key: segments.Column(self._segments, *column) for key, column in columns}
        table.take_over(memory, self._words, self._counts)
        self.table = table

    def _rows_not_indexed(self) -> Tensor:
        """Gives the rows whose key the index finds at another row, as if it were there twice."""
        keys = self.table.vector("keys")
        twins = (rows[self._find(keys[rows]) != rows] for rows in self.table.live_rows())
        return torch.cat([keys[:0], *twins])


def _first_of_each(values: Tensor) -> Tensor:
    """Drops all but the first occurrence of each value, and keeps their order."""
    ordered, places = values.sort(stable=True)
    return values[places[ordered.diff(prepend=ordered[:1] - 1) != 0].sort().values]
