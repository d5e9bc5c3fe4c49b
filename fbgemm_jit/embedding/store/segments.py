"""Lets the columns of a file grow together, by segments at its end that are mapped end to end."""

import os
import struct
from collections.abc import Callable, Mapping

import torch
from torch import Tensor

from fbgemm_jit.embedding.store.table_file import TableFile, padded
from fbgemm_jit.errors import InputError
from fbgemm_jit.runtime.mapping import PiecedMapping

# The columns' own sections have so many rows.
FIRST_ROWS = 64
# The section "growth" lists the rows that the file had after each segment, and their complement.
_ENTRY = struct.Struct("<2q")
# Each segment adds at least an eighth, so 160 of them pass the most rows that a table can have.
_GROWTH_BYTES, _LEAST_GROWTH = 256 * _ENTRY.size, 8


def first_sections(row_bytes: Mapping[str, int]) -> dict[str, int]:
    """Gives the size of each section that a new file has for its columns and their growth."""
    return {"growth": _GROWTH_BYTES} | {name: FIRST_ROWS * size for name, size in row_bytes.items()}


class Segments:
    """The parts that a keyed table's file has gained as it grew.

    A segment has a piece of each column: what it needs beyond the pieces before, padded.
    """

    def __init__(
        self,
        file: TableFile,
        row_bytes: Mapping[str, int],
        drop_journal: Callable[[], None],
        has_lost_pages: bool,
    ) -> None:
        """Maps the file's segments.

        If it `has_lost_pages`, segments that are not all there are left out.
        """
        self._file, self._row_bytes, self._drop_journal = file, row_bytes, drop_journal
        for name, size in first_sections(row_bytes).items():
            file.section(name, size)  # which checks it
        self._sizes, self.mappings = [FIRST_ROWS], dict[str, PiecedMapping]()
        for rows, complement in _ENTRY.iter_unpack(file.read("growth", 0, _GROWTH_BYTES)):
            if not (rows or complement):
                break
            if complement != ~rows or rows <= self.rows:
                raise InputError(f"{file.path!r} is damaged: it has lost track of its size")
            if self._bytes_added(rows) > file.journal_bytes():
                if has_lost_pages:
                    break
                size = os.fstat(file.descriptor).st_size
                raise InputError(f"{file.path!r} is truncated: only {size} of its bytes are there")
            self._sizes.append(rows)
        file.segment_bytes = self._bytes_added(self.rows)
        self._map()

    @property
    def rows(self) -> int:
        return self._sizes[-1]

    def bytes_of(self, name: str) -> Tensor:
        """Gives a whole column. The tensor stays good, but does not grow."""
        with torch.inference_mode(False):
            data = self.mappings[name].bytes[: self.rows * self._row_bytes[name]]
            return torch.frombuffer(data, dtype=torch.uint8)

    def reserve(self, rows: int) -> None:
        """Takes the disk's room for so many rows, or raises. No update may be under way."""
        file = self._file
        if rows > self.rows:
            rows = max(rows, self.rows + self.rows // _LEAST_GROWTH)
            # Until it is listed, the segment counts as a journal that has no records.
            self._drop_journal()
            file.add_zeros(self._bytes_added(rows) - file.segment_bytes)
            entries = _ENTRY.pack(rows, ~rows) + bytes(_ENTRY.size)
            try:
                file.write("growth", (len(self._sizes) - 1) * _ENTRY.size, entries)
            finally:  # after Ctrl-C too
                self._follow_list(rows)
        self._map()

    def _follow_list(self, rows: int) -> None:
        """Takes on a new segment if the file's list has it, which an interruption may prevent."""
        entry = self._file.read("growth", (len(self._sizes) - 1) * _ENTRY.size, _ENTRY.size)
        if _ENTRY.unpack(entry)[0] == rows:
            self._file.segment_bytes, self._sizes = self._bytes_added(rows), [*self._sizes, rows]

    def _bytes_added(self, rows: int) -> int:
        """Gives the size of all segments, if the file has so many rows."""
        sizes = self._row_bytes.values()
        return sum(padded(rows * size) - padded(FIRST_ROWS * size) for size in sizes)

    def _map(self) -> None:
        """Extends each column's mapping over the segments that it lacks."""
        file, wanted = self._file, {n: padded(self.rows * b) for n, b in self._row_bytes.items()}
        if all(n in self.mappings and len(self.mappings[n].bytes) == wanted[n] for n in wanted):
            return
        for name, size in wanted.items():
            if name not in self.mappings or size > self.mappings[name].room:
                self.mappings[name] = PiecedMapping(size)
        ends, offset = dict.fromkeys(wanted, 0), file.start_of("journal") - file.segment_bytes
        for rows in self._sizes:
            for name, row_bytes in self._row_bytes.items():
                mapping, end = self.mappings[name], padded(rows * row_bytes)
                size, is_first = end - ends[name], not ends[name]
                if end > len(mapping.bytes):
                    start = file.start_of(name) if is_first else offset
                    mapping.append(file.descriptor, start, size)
                ends[name], offset = end, offset + (0 if is_first else size)


class Column:
    """A column in a file, which takes the place of a `GrowingMemory`."""

    def __init__(self, segments: Segments, name: str, row_bytes: int) -> None:
        self._segments, self._name, self._row_bytes = segments, name, row_bytes
        self.bytes = segments.bytes_of(name)

    def grow(self, size: int, kept: int) -> None:
        self._segments.reserve(-(-size // self._row_bytes))
        self.bytes = self._segments.bytes_of(self._name)
