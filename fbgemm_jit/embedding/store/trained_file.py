"""A trained table in a file. A block of rows gets its first values when one of them is needed."""

import errno
import math
import os
from collections.abc import Iterator

import torch
from torch import Tensor

from fbgemm_jit.embedding.store.journaled_file import (
    FileAddresses,
    JournaledFile,
    Opening,
    byte_spans,
)
from fbgemm_jit.embedding.store.layout import row_chunks, split_key
from fbgemm_jit.embedding.store.values import write_first_rows
from fbgemm_jit.runtime.mapping import FileMapping, reads_from_disk
from fbgemm_jit.runtime.memory import HUGE_PAGE

# A row that is touched costs a page of memory and of disk in any case.
_BLOCK_BYTES = 4096
_WRITES_PER_CHECK = 32
# With this much free, updates do not pay for claiming their pages.
AMPLE_ROOM = 8 << 30


class TrainedFile(JournaledFile):
    """The file of a trained table that has a fixed number of rows."""

    def __init__(self, opening: Opening) -> None:
        layout, position = opening.layout, opening.position
        self.rows, self._dim = layout.rows[position], layout.plan.tables[position].dim
        self._strides = strides = {
            split_key(key)[1]: (parts[position].stride, layout.forms["device"][key].dtype)
            for key, parts in layout.parts.items()
            if parts[position].region == "file"
        }
        self._row_bytes = {key: stride * kind.itemsize for key, (stride, kind) in strides.items()}
        self._shift = max(_BLOCK_BYTES // self._row_bytes["weights"], 1).bit_length() - 1
        self._blocks = -(-self.rows >> self._shift)
        sizes = {key: self.rows * size for key, size in self._row_bytes.items()}
        sizes = {"filled": -(-self._blocks // 8), **sizes}
        fields = {"content": "trained", "rows": self.rows, "block_rows": 1 << self._shift}
        super().__init__(opening, fields, sizes, [*self._row_bytes.values()])
        self._filled = self.file.section("filled", sizes["filled"])
        # Kernels use `_rows`, which a subclass may keep elsewhere.
        self._rows = self._rows_in_file = self._map_rows()
        self._count_missing()
        # The rows that updates have named since `watch_updates`, if nothing else has changed any.
        self.touched: Tensor | None = None
        self._may_have_been_read = True
        self._forget_reads()

    def read_again(self) -> None:
        """Catches up with a copy that was written over the file."""
        self.touched = None
        self.file.read_description()
        self.file.expect(**self._description)
        self.progress.read()
        self._count_missing()

    @property
    def addresses_in_file(self) -> FileAddresses:
        starts = tuple(map(Tensor.data_ptr, self._rows_in_file.values()))
        filled = self._filled.data_ptr() if self._missing else 0
        return FileAddresses(
            starts, self.journal.row_bytes, filled, self._shift, self.journal.address
        )

    def view(self, key: str) -> Tensor:
        """Fills the table in, and gives a whole section, which the user may keep and write to."""
        self.begin_changes()
        self.was_lent, self.touched = True, None
        if self._missing:
            self._check_room(self._missing)
            for chunk in row_chunks(self._blocks, 8):
                self._fill_blocks(torch.arange(chunk.start, chunk.stop, device="cpu"))
        rows = self._rows[key]
        if self.may_lack_room(len(rows)):
            self.file.claim(key, 0, rows.nbytes)
        # With a storage of its own, since sending a tensor to a process moves its storage.
        with torch.inference_mode(False):
            return self.file.lend(key, rows.nbytes).view(rows.dtype).view(rows.shape)

    def gather(self, key: str, ids: Tensor) -> Tensor:
        """Copies the rows of valid int64 ids. It writes nothing, and touches no unfilled row."""
        source = self._rows[key].view(torch.uint8)
        are_unfilled = self._are_unfilled(ids >> self._shift)
        if are_unfilled.any():
            rows, found = (
                source.new_empty(len(ids), source.shape[1]),
                (~are_unfilled).nonzero()[:, 0],
            )
            as_words(rows).index_copy_(0, found, as_words(source).index_select(0, ids[found]))
            self._put_first_values(key, ids, are_unfilled, rows)
        else:
            rows = source.index_select(0, ids)
        return rows.view(self._rows[key].dtype)

    def read(self, key: str, span: slice) -> Tensor:
        """Copies neighbouring rows, and keeps none of their pages in this process."""
        (first, end, _), size = span.indices(self.rows), self._row_bytes[key]
        rows = torch.empty(end - first, size, dtype=torch.uint8, device="cpu")
        for chunk in row_chunks(len(rows), size):
            ids = torch.arange(first + chunk.start, first + chunk.stop, device="cpu")
            # Before the rows, since another process may be filling them in.
            are_unfilled = self._are_unfilled(ids >> self._shift)
            data = self.file.read(key, (first + chunk.start) * size, len(ids) * size)
            rows[chunk] = torch.frombuffer(data, dtype=torch.uint8).view(len(ids), size)
            self._put_first_values(key, ids, are_unfilled, rows[chunk])
        return rows.view(self._rows[key].dtype)

    def watch_updates(self) -> None:
        """Starts `touched` anew, unless a view of the rows is still alive."""
        is_lent = bool(self.file.loans)
        self.touched = None if is_lent else torch.zeros(self.rows, dtype=torch.bool, device="cpu")

    def fill(self, ids: Tensor) -> None:
        """Gives these rows their first values, unless they have them."""
        if self._missing:
            self._fill_blocks(self._blocks_of(ids))

    def prefetch(self, ids: Tensor) -> None:
        ids = self._valid(ids).unique()
        self._read_ahead(ids[~self._are_unfilled(ids >> self._shift)])

    def may_lack_room(self, ids: int) -> bool:
        """Whether an update of so many ids might fill the disk.

        Even filled rows can need room: after a copy, a write may take a huge page's worth.
        """
        most = sum(
            min(ids * (size + HUGE_PAGE), self.rows * size + HUGE_PAGE)
            for size in self._row_bytes.values()
        )
        return self.free_bytes() < min(most, AMPLE_ROOM)

    def claim(self, ids: Tensor) -> None:
        """Reserves these rows' room, so that a full disk cannot stop an update halfway."""
        blocks = self._blocks_of(ids).unique()
        self._fill_blocks(blocks)
        for span in self._spans(blocks):
            self.file.claim(*span)
        self.journal.claim()

    def flush(self, is_idle: bool) -> None:
        super().flush(is_idle)
        self._may_have_been_read = True  # by the copy that makes a checkpoint

    def _trained_bytes(self) -> list[Tensor]:
        return [rows.view(torch.uint8) for rows in self._rows_in_file.values()]

    def _prepare_to_undo(self, ids: Tensor) -> None:
        if self.may_lack_room(len(ids)):
            self.claim(ids)

    def _count_missing(self) -> None:
        self._missing = self._blocks - sum(
            int((self._filled >> bit & 1).count_nonzero()) for bit in range(8)
        )

    def _put_first_values(self, key: str, ids: Tensor, are_unfilled: Tensor, rows: Tensor) -> None:
        """Gives the unfilled ones among `rows`, which are bytes, the values that they stand for."""
        places = are_unfilled.nonzero()[:, 0]
        for chunk in row_chunks(len(places), 32 * self._dim):
            own = places[chunk]
            first, end = int(own[0]), int(own[-1]) + 1
            is_run = end - first == len(own)  # which needs no copy
            fresh = rows[first:end] if is_run else rows.new_empty(len(own), rows.shape[1])
            if key == "weights":
                self._write_first_rows(ids[own], fresh.view(self._rows[key].dtype))
            else:
                fresh.zero_()
            if not is_run:
                as_words(rows).index_copy_(0, own, as_words(fresh))

    def _write_first_rows(self, ids: Tensor, rows: Tensor) -> None:
        origin = self.file.description["seed"], self.file.description["position"]
        write_first_rows(*origin, self.rows, ids, rows, self.file.description.get("zero_row"))

    def _map_rows(self, mapping: FileMapping | None = None) -> dict[str, Tensor]:
        rows = self.rows
        return {
            key: self.file.section(key, rows * self._row_bytes[key], mapping)
            .view(kind)
            .view(rows, stride)
            for key, (stride, kind) in self._strides.items()
        }

    def _forget_reads(self) -> None:
        """Drops the pages that reading has cached, before the first write to an unfilled block."""
        if self._may_have_been_read and self._missing:
            self.file.forget_unused_pages()
        self._may_have_been_read = False

    def _are_unfilled(self, blocks: Tensor) -> Tensor:
        return self._filled[blocks >> 3] >> (blocks & 7) & 1 == 0

    def _valid(self, ids: Tensor) -> Tensor:
        """Gives the ids that are within the table, as int64."""
        ids = ids.long()
        least, most = map(int, ids.aminmax()) if len(ids) else (0, 0)
        return ids[(ids >= 0) & (ids < self.rows)] if least < 0 or most >= self.rows else ids

    def _blocks_of(self, ids: Tensor) -> Tensor:
        return self._valid(ids) >> self._shift

    def _ids_in(self, blocks: Tensor) -> Tensor:
        ids = (blocks[:, None] << self._shift) + torch.arange(1 << self._shift, device="cpu")
        return ids[ids < self.rows]

    def _fill_blocks(self, blocks: Tensor) -> None:
        """Writes the first values of those blocks that lack them, and marks them as filled."""
        with self._lock:
            blocks = blocks[self._are_unfilled(blocks)].unique()
            if len(blocks):
                self.check_is_writer()
                self._check_room(len(blocks))
                self.begin_changes()
                self._forget_reads()
            for chunk in row_chunks(len(blocks), 4 * self._dim << self._shift):
                part = blocks[chunk]
                self._write_blocks(part)
                if self.free_bytes() < len(self._filled) + 2 * HUGE_PAGE:
                    self.file.claim("filled", 0, len(self._filled))
                # Last, so that a kill leaves no block marked without its values.
                self._filled.index_add_(0, part >> 3, (1 << (part & 7)).to(torch.uint8))
                self._missing -= len(part)

    def _write_blocks(self, blocks: Tensor) -> None:
        ids = self._ids_in(blocks)
        values = bytearray(len(ids) * self._row_bytes["weights"])
        rows = torch.frombuffer(values, dtype=self._rows["weights"].dtype).view(len(ids), -1)
        self._write_first_rows(ids, rows)
        rest, reads_before = memoryview(values), float(reads_from_disk())
        for i, (key, offset, size) in enumerate(self._spans(blocks), 1):
            # A write to part of a page waits for the rest, if that is on the disk.
            if not i % _WRITES_PER_CHECK and reads_from_disk() > reads_before:
                self._read_ahead(ids)
                reads_before = math.inf
            if key == "weights":
                self._write_new(key, offset, rest[:size])
                rest = rest[size:]
            else:  # States start as the zeros that are there. Writing them claims their room.
                self._write_new(key, offset, bytes(size))

    def _write_new(self, section: str, offset: int, data: bytes | memoryview) -> None:
        """Writes the first values of some rows. A subclass may have more places to put them."""
        self.file.write(section, offset, data)

    def _spans(self, blocks: Tensor, joins: bool = False) -> Iterator[tuple[str, int, int]]:
        """Gives the section, offset and size of the `byte_spans` of sorted, distinct blocks."""
        for key, size in self._row_bytes.items():
            for span in byte_spans(blocks, size << self._shift, joins, self.rows * size):
                yield key, *span

    def _check_room(self, blocks: int) -> None:
        needed = min(blocks << self._shift, self.rows) * sum(self._row_bytes.values())
        if needed > (free := self.free_bytes()):
            cause = (
                f"{os.strerror(errno.ENOSPC)}: new rows need {needed} bytes, and {free} are free"
            )
            raise OSError(errno.ENOSPC, cause, self.file.path)


def as_words(rows: Tensor) -> Tensor:
    """Views contiguous rows as the widest integers that fit, since torch moves one at a time."""
    rows = rows.view(torch.uint8)
    kinds = torch.int64, torch.int32, torch.int16, torch.uint8
    return rows.view(next(kind for kind in kinds if not rows.shape[1] % kind.itemsize))
