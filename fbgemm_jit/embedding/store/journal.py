"""The journal at the end of a trained file: each changed row as it was at the file's last step."""

import ctypes
import mmap
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from fbgemm_jit.embedding.store.layout import row_chunks
from fbgemm_jit.embedding.store.table_file import TableFile
from fbgemm_jit.runtime.mapping import FileMapping
from fbgemm_jit.runtime.structs import Struct

JOURNAL = Struct("Journal", "records record_bytes capacity tag used")
_TAG = JOURNAL.position("tag")
# A record has a row and its states, and ends with a uint32 id and an int64 tag.
_ID, _TAG_BYTES = slice(-12, -8), 8


class Journal:
    """Saves rows before they change, so that an unfinished update can be undone.

    A record counts if it has the tag of the file's last commit, which makes older ones void.
    """

    def __init__(self, file: TableFile, row_bytes: Sequence[int]) -> None:
        self._file, self.row_bytes = file, tuple(row_bytes)
        self._size = -(-(sum(row_bytes) - _ID.start) // _TAG_BYTES) * _TAG_BYTES
        # What csrc/cpu/journal.h takes. Its address never changes.
        self._words = (ctypes.c_int64 * JOURNAL.words)()
        self.address = ctypes.addressof(self._words)
        self._use(None)

    def begin(self, commit: int) -> None:
        """Has kernels tag their records with this commit."""
        self._words[_TAG] = _tag_of(commit)

    def has_room(self, rows: int) -> bool:
        return rows * self._size <= self._mapped_bytes

    def make_room(self, rows: int) -> None:
        """Lets a kernel save so many rows, or raises if the disk has no room for them."""
        self._use(self._file.map_journal(-(-rows * self._size // mmap.PAGESIZE) * mmap.PAGESIZE))

    def claim(self) -> None:
        """Takes the disk's room for the mapped records, or raises."""
        if self._mapping:
            self._file.claim_in(self._mapping, 0, self._mapped_bytes)

    def append(self, commit: int, ids: Tensor, parts: Sequence[Tensor]) -> None:
        """Saves rows, whose `parts` are the bytes of their weights and of each state."""
        data = bytearray(len(ids) * self._size)
        records = torch.frombuffer(data, dtype=torch.uint8).view(len(ids), -1)
        for target, part in zip(self._parts_of(records), parts, strict=True):
            target.copy_(part)
        records[:, _ID].view(torch.int32)[:, 0] = ids.int()
        records.view(torch.int64)[:, -1] = _tag_of(commit)
        end = -(-self._file.journal_bytes() // self._size) * self._size
        self._file.write("journal", end, memoryview(data))

    def saved_rows(self, commit: int) -> Iterator[tuple[Tensor, list[Tensor]]]:
        """Gives ids and their parts, in chunks. If a row was saved twice, the older is last."""
        for chunk in reversed([*row_chunks(self._file.journal_bytes() // self._size, self._size)]):
            count = chunk.stop - chunk.start
            data = self._file.read("journal", chunk.start * self._size, count * self._size)
            records = torch.frombuffer(data, dtype=torch.uint8).view(count, -1)
            records = records[records.view(torch.int64)[:, -1] == _tag_of(commit)]
            ids, order = (records[:, _ID].view(torch.int32)[:, 0].long() % 2**32).sort(stable=True)
            ids, repeats = ids.unique_consecutive(return_counts=True)
            yield ids, self._parts_of(records[order[repeats.cumsum(0) - repeats]])

    def trim(self) -> None:
        """Gives back the room of what was appended."""
        self._file.cut_journal(self._mapped_bytes)

    def clear(self) -> None:
        self._use(None)
        self.trim()

    def _parts_of(self, records: Tensor) -> list[Tensor]:
        """Gives views of the records' weights, and of each state."""
        return [*records[:, : sum(self.row_bytes)].split(list(self.row_bytes), 1)]

    def _use(self, mapping: FileMapping | None) -> None:
        """Has kernels save their records in this mapping, or with None in none."""
        size = len(mapping.bytes) if mapping else 0
        # In this order, an interruption leaves kernels nothing but mapped memory.
        self._words[JOURNAL.position("capacity")] = self._mapped_bytes = 0
        self._mapping = mapping
        words = JOURNAL.to_words(
            records=mapping.address if mapping else 0,
            record_bytes=self._size,
            capacity=size // self._size,
            tag=self._words[_TAG],
        )
        self._words[:] = [*words]
        self._mapped_bytes = size


def _tag_of(commit: int) -> int:
    return commit + 1  # room that was never used has zeros
