"""The memory of one trained keyed table: its rows, their keys and ages, and the index of those."""

import struct
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fbgemm_jit.embedding.store import key_index
from fbgemm_jit.embedding.store.formats import ROW_DTYPE_NAMES
from fbgemm_jit.embedding.store.key_index import MAX_KEYS
from fbgemm_jit.embedding.store.layout import float_chunks
from fbgemm_jit.embedding.store.plan import Plan
from fbgemm_jit.embedding.store.table_plan import Keying
from fbgemm_jit.optim.rule import MAX_STATES
from fbgemm_jit.runtime.growing import GrowingMemory
from fbgemm_jit.runtime.structs import Struct

# These follow csrc/keyed/table.h and csrc/keyed/counts.h.
FREE, LIVE = range(2)
IDLE_BLOCK, LINE_BYTES = 256, 64
TABLE = Struct(
    "keyed::Table",
    "progress index limit capacity keys status ticks steps oldest free_rows counts count_lines "
    "weights row_bytes states state_bytes dim format lowest highest has_padding padding "
    "max_rows min_count max_idle_steps use_bits is_frozen",
    index=key_index.STRUCT,
    states=MAX_STATES,
    state_bytes=MAX_STATES,
)
_USE_BITS = 12
_FIRST_ROOM, _DOUBLES_UP_TO = 64, 1 << 16
# What a key may take beside its row and states, when the index has just grown.
_BYTES_PER_KEY, _BYTES_IN_FULL_INDEX = 31.5, 16


class Progress(NamedTuple):
    """The counters of a keyed table, which its kernels keep."""

    used: int
    free_count: int
    hand: int
    admissions: int
    evictions: int
    counted: int
    step: int
    tick: int
    loaned: int


PROGRESS = Struct("keyed::Progress", " ".join(Progress._fields))


class KeyedRows:
    """The memory of one trained keyed table.

    A *column* is an array with an entry for each row: "weights", a state, "keys" and so on.

    Kernels add and evict keys. Reading `progress` waits for a GPU.
    """

    def __init__(self, plan: Plan, position: int, dtype: torch.dtype, device: torch.device) -> None:
        table, group = plan.tables[position], plan.group_of(position)
        assert table.keys is not None
        self.options: Keying = table.keys
        self.dim, self.dtype, self.device = table.dim, dtype, device
        self.max_rows = self.options.max_rows or MAX_KEYS
        self.use_bits = _USE_BITS * (self.options.eviction == "lfu")
        widths = {"element": table.dim, "row": 1}
        self.states = {key: widths[slot.kind] for key, slot in group.table_states.items()}
        stamps = ["ticks"] * bool(self.options.max_rows) + ["steps"] * bool(
            self.options.max_idle_steps
        )
        # The dtype and the width of each column.
        self.forms = {
            "weights": (dtype, plan.row_stride(table, dtype)),
            **{key: (torch.float32, width) for key, width in self.states.items()},
            "keys": (torch.int64, 1),
            "status": (torch.uint8, 1),
            **dict.fromkeys((*stamps, "free_rows"), (torch.int32, 1)),
        }
        self._growth = max((_BYTES_PER_KEY - 9 - 4 * len(stamps)) / _BYTES_IN_FULL_INDEX, 1.15)
        # The rows that the columns have room for, and the keys that the index has.
        self.capacity = self._room = 0
        self._allocate()

    @torch.inference_mode(False)
    def _allocate(self) -> None:
        self._memory = {name: GrowingMemory(self.device) for name in (*self.forms, "oldest")}
        self.words = torch.zeros(PROGRESS.words, dtype=torch.int64, device=self.device)
        counts = GrowingMemory(self.device)
        counts.grow(self.options.counter_bytes * (self.options.min_count > 1), 0)
        self.counts = counts.bytes.view(-1, LINE_BYTES)
        self.reserve(keys=1)

    def take_over(self, columns: Mapping[str, Any], words: Tensor, counts: Tensor) -> None:
        """Has a new table go on from what a file holds. Its columns are like `GrowingMemory`."""
        self._memory |= columns
        self.words, self.counts = words, counts
        self.capacity = self._room = 0
        self.reserve(keys=max(self.progress.used, 1))
        for rows in self.live_rows():
            key_index.insert(self.index, self.vector("keys")[rows], rows)

    @property
    def progress(self) -> Progress:
        return Progress._make(self.words.tolist())

    @progress.setter
    def progress(self, progress: Progress) -> None:
        self.words.copy_(torch.tensor(progress, device="cpu"))

    @property
    def limit(self) -> int:
        """How many rows it can use before it has to grow. A table that is grown evicts instead."""
        return 2**62 if self._room >= self._full_room else min(self._room, self.max_rows)

    @property
    def bytes_per_row(self) -> int:
        return sum(map(self._row_bytes, self.forms))

    @property
    def _full_room(self) -> int:
        """Gives the room of a full table.

        That is more than `max_rows`, since an index whose keys come and go needs some slack.
        """
        return max(int(self.max_rows * self._growth), _FIRST_ROOM)

    def column(self, name: str) -> Tensor:
        """Gives a matrix, which is good until the table grows."""
        dtype, width = self.forms[name]
        data = self._memory[name].bytes[: self.capacity * self._row_bytes(name)]
        return data.view(dtype).view(self.capacity, width)

    def vector(self, name: str) -> Tensor:
        """Gives a column that has one number for each row, as a vector."""
        return self.column(name).view(-1)

    def read(self, name: str, rows: Tensor) -> Tensor:
        """Copies some rows of a column."""
        return _indexable(self.column(name)).index_select(0, rows).view(self.forms[name][0])

    def write(self, name: str, rows: Tensor, values: Tensor) -> None:
        """Overwrites some rows of a column."""
        values = values.to(self.device, self.forms[name][0]).reshape(len(rows), -1)
        _indexable(self.column(name)).index_copy_(0, rows, _indexable(values))

    def live_rows(self) -> Iterator[Tensor]:
        """Gives the numbers of the rows that have keys, in order.

        They come in chunks whose rows are small enough to copy.
        """
        for chunk in float_chunks(self.progress.used, self.dim):
            if len(rows := self.vector("status")[chunk].nonzero()[:, 0]):
                yield rows + chunk.start

    @torch.inference_mode(False)
    def reserve(self, keys: int = 0, rows: int = 0) -> None:
        """Grows until it can use so many rows for keys, and has so many in its columns."""
        room = self._room
        if keys > self.limit:
            room = max(int(room * (2 if room < _DOUBLES_UP_TO else self._growth)), _FIRST_ROOM)
            room = min(
                self._full_room if keys > self.max_rows else max(room, keys), self._full_room
            )
        if rows > self.capacity:
            rows = max(rows, int(self.capacity * self._growth))
        self._grow_columns(max(self.capacity, min(room, self.max_rows), rows))
        if room > self._room:
            self.index, self._room = self._new_index(room), room

    def remove(self, keys: Tensor) -> int:
        """Evicts those of these keys that it has, and counts them."""
        rows = key_index.find(self.index, keys)
        rows, now = rows[rows >= 0].unique(), self.progress
        self.vector("status")[rows] = FREE
        key_index.erase(self.index, self.vector("keys")[rows])
        for key in self.states:  # as `release` of csrc/keyed/table.h does
            self.column(key)[rows] = 0
        self.vector("free_rows")[now.free_count :][: len(rows)] = rows.flip(0).int()
        self.progress = now._replace(
            free_count=now.free_count + len(rows), evictions=now.evictions + len(rows)
        )
        return len(rows)

    def describe(self, is_frozen: bool) -> list[int]:
        """Gives the words of `TABLE`."""
        options, at = self.options, {n: m.bytes.data_ptr() for n, m in self._memory.items()}
        lowest, highest = struct.unpack("2q", struct.pack("2d", *options.init_range))
        return TABLE.to_words(
            **{name: address for name, address in at.items() if name not in self.states},
            progress=self.words.data_ptr(),
            index=[self.index.data_ptr(), len(self.index)],
            limit=self.limit,
            capacity=self.capacity,
            counts=self.counts.data_ptr() if len(self.counts) else 0,
            count_lines=len(self.counts),
            row_bytes=self._row_bytes("weights"),
            states=[at[key] for key in self.states],
            state_bytes=[self._row_bytes(key) for key in self.states],
            dim=self.dim,
            format=list(ROW_DTYPE_NAMES).index(self.dtype),
            lowest=lowest,
            highest=highest,
            has_padding=options.padding_idx is not None,
            padding=options.padding_idx or 0,
            max_rows=self.max_rows,
            min_count=options.min_count,
            max_idle_steps=options.max_idle_steps or 0,
            use_bits=self.use_bits,
            is_frozen=is_frozen,
        )

    def address(self, name: str) -> int:
        """Gives a column's address, or 0 for a state that all rows share."""
        return self._memory[name].bytes.data_ptr() if name in self._memory else 0

    def _row_bytes(self, name: str) -> int:
        return self.forms[name][0].itemsize * self.forms[name][1]

    def _grow_columns(self, capacity: int) -> None:
        if capacity > self.capacity:
            now = self.progress
            for name in self.forms:
                kept = now.free_count if name == "free_rows" else now.used + now.loaned
                size = self._row_bytes(name)
                self._memory[name].grow(capacity * size, kept * size)
            self._memory["oldest"].grow(4 * -(-capacity // IDLE_BLOCK), 4 * capacity)
            self.capacity = capacity

    def _new_index(self, room: int) -> Tensor:
        memory = GrowingMemory(self.device)  # whose zeros need no writing
        memory.grow(key_index.buckets_for(room) * LINE_BYTES, 0)
        index = memory.bytes.view(torch.int64).view(-1, key_index.WORDS)
        if self._room:
            key_index.copy(index, self.index)
        return index


def _indexable(rows: Tensor) -> Tensor:
    """Views 8-bit rows as bytes, since torch cannot index 8-bit floats everywhere."""
    return rows.view(torch.uint8) if rows.itemsize == 1 else rows
