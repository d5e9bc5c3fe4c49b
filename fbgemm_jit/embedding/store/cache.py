"""Keeps the hot rows of tables that are in the host's memory on the device.

Kernels look each row up in `entries` as they use it, and calls take turns. So a result never
depends on what was prefetched, or when.
"""

import contextlib
import itertools
import math
import threading
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from fbgemm_jit.embedding.store.batch_sizes import feature_sizes
from fbgemm_jit.embedding.store.inputs import Inputs
from fbgemm_jit.embedding.store.layout import Layout
from fbgemm_jit.embedding.store.options import ALIGNMENT, Options
from fbgemm_jit.embedding.store.tensors import address_of, contiguous, host_address
from fbgemm_jit.embedding.store.values import decode_rows, encode_rows
from fbgemm_jit.errors import InputError
from fbgemm_jit.ops.cache.policy import COUNTS, KEYS, NO_ROW, WAYS, policy_fields
from fbgemm_jit.ops.launch import Field, Integers, Operation, run
from fbgemm_jit.ops.pooled.blocks import UPLOAD, upload
from fbgemm_jit.runtime.backends import Mark, backend_of
from fbgemm_jit.runtime.memory import huge_zeros, write_count

# An entry has 31 bits for its slot.
MAX_SLOTS = 2**30
_NUMBER, _FILL, _FLUSH = (
    Operation("map", "cached_rows", name)
    for name in ("NumberCachedRows", "FillCache", "FlushCache")
)
OPERATIONS = UPLOAD, _NUMBER, KEYS, _FILL, _FLUSH
# The most that a cache may hold: nothing, copies of rows, or rows that are newer than their table.
_NOTHING, _COPIES, _CHANGES = range(3)


class CacheTensors(NamedTuple):
    """The tensors of a cache.

    csrc/ops/cache_policy.h and csrc/common/cache_entry.h tell what they hold.
    """

    slots: Tensor
    entries: Tensor
    tags: Tensor
    # [sets, ways] for LRU. For LFU, one for each row, and as in FBGEMM one more.
    priorities: Tensor
    time: Tensor
    counts: Tensor

    @staticmethod
    def allocate(layout: Layout, options: Options, like: Tensor) -> "CacheTensors":
        """Makes an empty cache on the device of `like`."""
        total, ways = layout.first_cached_rows[-1], options.cache_ways
        slot_bytes = _slot_bytes(layout)
        wanted = options.cache_rows or min(int(total * options.cache_share), MAX_SLOTS)
        sets, backend = max(-(-wanted // ways), 1), backend_of(like)
        if sets * ways > MAX_SLOTS:
            raise InputError(f"a cache holds at most {MAX_SLOTS} rows, not {sets * ways}")
        if not options.cache_rows and (free := backend.free_bytes(like.device)) < math.inf:
            reserved = free / 2 if options.reserved_bytes is None else options.reserved_bytes
            # The bookkeeping takes up to 20 bytes for each row, and 24 for each slot.
            sets = min(sets, int(free - reserved - 20 * total) // (ways * (slot_bytes + 24)))
            if sets < 1:
                raise InputError(
                    f"no cache fits on {like.device}: {free:,} bytes are free, and "
                    f"{int(reserved):,} of them are to stay so; give the cache's size outright"
                )
        device, is_lru = like.device, options.cache_policy == "lru"
        tensors = CacheTensors(
            huge_zeros([sets * ways, slot_bytes], torch.uint8, device),
            huge_zeros([total], torch.int32, device),
            huge_zeros([sets, ways], torch.int64, device).fill_(NO_ROW),
            huge_zeros([sets, ways] if is_lru else [total + 1], torch.int64, device),
            huge_zeros([1], torch.int64, device),
            huge_zeros([sets, len(COUNTS)], torch.int64, device),
        )
        backend.wait(like.device)  # the first call may come on another stream
        return tensors

    @property
    def stamp(self) -> tuple[int, int, int]:
        """Gives a value that changes when anything but the cache writes to the slots or tags."""
        return self.entries.data_ptr(), write_count(self.slots), write_count(self.tags)


_NAMES = [f"cache's {name}" for name in CacheTensors._fields]


class Cache:
    """Runs one module's cache. Every method but `turn` is for the holder of a turn."""

    tensors: CacheTensors

    def __init__(self, lock: threading.RLock, empty: CacheTensors | None = None) -> None:
        self._lock = lock
        self._last_turn: Mark | None = None
        self._seen_cache = empty and empty.stamp
        self._seen_rows: tuple[int, int] | None = None
        self._holds = _NOTHING if empty else _CHANGES
        # The replay of a CUDA graph fills the cache, and takes no turn.
        self._is_in_graph = False
        self._arrays: dict[Layout, list[Tensor]] = {}
        # The batches that have been loaded ahead of their lookups.
        self.prefetched = 0

    @contextlib.contextmanager
    def turn(
        self, layout: Layout, rows: Tensor, tensors: CacheTensors, discards: bool = False
    ) -> Iterator["Cache"]:
        """Runs after all earlier turns, whatever their thread or stream.

        It first catches up with what others have written to `rows`, the tensor of the tables in
        the host's memory, or to the cache's tensors. With `discards` it forgets all rows instead.
        """
        device, backend = tensors.tags.device, backend_of(tensors.tags)
        with self._lock:
            _check(layout, rows, tensors)
            self._layout, self._rows, self.tensors = layout, rows, tensors
            backend.follow(self._last_turn, tensors)
            self._is_in_graph |= backend.is_capturing()
            try:
                seen_rows = rows.data_ptr(), write_count(rows)
                # torch counts no writes to an inference tensor.
                if discards or tensors.stamp != self._seen_cache or rows.is_inference():
                    if not (discards or layout.plan.is_quantized):
                        write_held_rows(layout, rows, tensors.tags, tensors.slots.view(rows.dtype))
                    self._discard()
                elif seen_rows != self._seen_rows:
                    self.write_back(empties=True)
                self._seen_rows = rows.data_ptr(), write_count(rows)
                self._seen_cache = tensors.stamp
                yield self
            finally:
                self._last_turn = backend.mark(device)

    def has_seen(self, rows: Tensor) -> bool:
        """Whether torch has counted no write to `rows` since the last turn. It needs no turn."""
        return self._seen_rows == (rows.data_ptr(), write_count(rows))

    def last_rows(self) -> Tensor | None:
        """Gives the tables of the last turn, if there was one. It needs no turn."""
        return self._seen_rows and self._rows

    def addresses(self) -> tuple[int, int, int]:
        """Gives a kernel the entries, the slots and the size of a slot. It may change rows."""
        self._holds = _COPIES if self._layout.plan.is_quantized else _CHANGES
        slots, entries = self.tensors[:2]
        return entries.data_ptr(), slots.data_ptr(), _slot_bytes(self._layout)

    def prefetch(self, batch: Inputs) -> None:
        """Loads a batch's rows ahead of its lookup."""
        self._load(batch)
        self.prefetched += 1

    def prepare_lookup(self, batch: Inputs) -> None:
        """Loads the batch, unless it is taken to be one that was prefetched."""
        if self.prefetched:
            self.prefetched -= 1
        else:
            self._load(batch)

    def number_rows(self, batch: Inputs) -> Tensor:
        """Gives each id's position in `entries`, or -1. The batch's shapes must be checked."""
        indices, _ = contiguous(batch.indices, "indices")
        offsets, _ = contiguous(batch.offsets, "offsets")
        features, first_bags = self._uploaded()[0], None
        if batch.batch_sizes is not None:
            sizes = feature_sizes(batch.batch_sizes, len(features))
            first_bags = upload(indices, [0, *itertools.accumulate(sizes)])
        rows = torch.empty_like(indices, dtype=torch.int64)
        bags = Integers(offsets), len(features), (len(offsets) - 1) // len(features), first_bags
        run(_NUMBER, rows, len(rows), Integers(indices), *bags, features, rows)
        return rows

    def load_rows(self, rows: Tensor) -> None:
        """Loads rows into the cache, given one or more positions in `entries`.

        Those outside it are passed over.
        """
        _, entries, tags, priorities, time, counts = self.tensors
        self._holds = max(self._holds, _COPIES)
        # Through .data, or a compiled backward that is still to run would refuse the tensor.
        now = time.data.add_(1) if priorities.dim() == 2 else None
        rows, _ = contiguous(rows, "the rows to load")
        deciding, moves = policy_fields(rows, len(entries), tags, priorities, now, counts)
        run(_FILL, moves, *deciding, len(moves), moves, entries, *self._mover(moves))

    def write_back(self, empties: bool) -> None:
        """Writes the changed rows to their tables. It costs nothing if there can be none."""
        left = _NOTHING if empties else _COPIES
        if self._holds > left or self._is_in_graph:
            _, entries, tags, *_ = self.tensors
            moves = tags.new_empty(tags.numel(), 3)
            listing = len(moves), tags, len(entries), empties, moves, entries
            run(_FLUSH, moves, *listing, *self._mover(moves))
            self._holds = left

    def statistics(self, reset: bool) -> dict[str, float]:
        totals = dict(zip(COUNTS, self.tensors.counts.sum(0).tolist(), strict=True))
        if reset:
            self.tensors.counts.data.zero_()
        hits = totals["requests"] - totals["missed_requests"]
        return {"hit_rate": hits / max(totals["requests"], 1), **totals}

    def _discard(self) -> None:
        """Empties the cache, and writes nothing back."""
        _, entries, tags, priorities, *_ = self.tensors
        with torch.inference_mode():
            entries.data.zero_()
            tags.data.fill_(NO_ROW)
            priorities.data.zero_()
        self.prefetched, self._holds = 0, _NOTHING

    def _load(self, batch: Inputs) -> None:
        """Loads the rows of a batch's ids into the cache."""
        if len(self.tensors.entries) and batch.indices.numel():
            self.load_rows(self.number_rows(batch))

    def _mover(self, moves: Tensor) -> tuple[Field, ...]:
        """Gives the kernel's fields of `MoveRows`, which copies rows between tables and slots."""
        slot_bytes, tables = _slot_bytes(self._layout), self._uploaded()[1]
        lanes = backend_of(moves).lanes(min(max(slot_bytes // ALIGNMENT, 2), 32))
        places = tables, len(tables), self._rows, self.tensors.slots, slot_bytes
        return len(moves) * lanes, lanes, moves, *places

    def _uploaded(self) -> list[Tensor]:
        """Gives the arrays of `NumberCachedRows::features` and `MoveRows::Table`, on the device."""
        layout, tags = self._layout, self.tensors.tags
        if layout not in self._arrays:
            firsts, size = layout.first_cached_rows, layout.dtype.itemsize
            features = [(firsts[t], firsts[t + 1] - firsts[t]) for t in layout.plan.features]
            tables = [
                (firsts[t], part.first * size, part.stride * size)
                for t, part in enumerate(layout.parts["weights"])
                if firsts[t] < firsts[t + 1]
            ]
            self._arrays[layout] = backend_of(tags).allocate_lasting(
                self, lambda: [tags.new_tensor(features), tags.new_tensor(tables)], tags.device
            )
        return self._arrays[layout]


def write_held_rows(layout: Layout, rows: Tensor, tags: Tensor, slots: Tensor) -> None:
    """Writes all that a cache's tags name to `rows`, whatever the cache's size and dtype.

    It serves a cache whose entries cannot be trusted, such as one that FBGEMM has saved.
    """
    backend_of(tags).wait(tags.device)  # a prefetch may be under way
    ids = tags.detach().cpu().flatten()
    spans = itertools.pairwise(layout.first_cached_rows)
    for table, part, (first, end) in zip(
        layout.plan.tables, layout.parts["weights"], spans, strict=True
    ):
        chosen = ((ids >= first) & (ids < end)).nonzero()[:, 0]
        if not len(chosen):
            continue
        # As bytes, since torch cannot index float8.
        held = slots.detach()[:, : layout.plan.row_stride(table, slots.dtype)].contiguous()
        held = held.view(torch.uint8)[chosen.to(held.device)].view(slots.dtype).to(rows.device)
        if held.dtype != rows.dtype:
            encode_rows(decode_rows(held), held := rows.new_empty(len(held), part.stride))
        targets = (ids[chosen] - first).to(rows.device)
        part.of(rows.data).view(torch.uint8)[targets] = held.view(torch.uint8)


def _slot_bytes(layout: Layout) -> int:
    size = layout.widest_cached_row * layout.dtype.itemsize
    return size + -size % ALIGNMENT


def _check(layout: Layout, rows: Tensor, tensors: CacheTensors) -> None:
    """Refuses rows or cache tensors that kernels could not use with this layout."""
    (sets, ways), total = tensors.tags.shape, layout.first_cached_rows[-1]
    if not (sets and 0 < ways <= WAYS):
        raise InputError(f"a cache cannot have {sets} sets of {ways} rows")
    slots, device, priorities = sets * ways, tensors.tags.device, tensors.priorities
    ranked = slots if priorities.dim() == 2 else max(total, priorities.numel())
    sizes = slots * _slot_bytes(layout), total, slots, ranked, 1, sets * len(COUNTS)
    dtypes = torch.uint8, torch.int32, *[torch.int64] * 4
    for name, tensor, dtype, size in zip(_NAMES, tensors, dtypes, sizes, strict=True):
        address_of(tensor, name, (None, dtype, size), device)
    host_address(rows, "weights", layout.forms["host"]["weights"], device)
