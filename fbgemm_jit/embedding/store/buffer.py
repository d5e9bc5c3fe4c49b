"""Holds the changes to trained files in this process, and writes them back together.

Linux keeps writing back a shared mapping with many changed pages, and the next store to each of
them faults. It leaves those of a private mapping alone, and shows the file in all the others.
"""

import math
import mmap
from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from fbgemm_jit.embedding.store.commits import Committer
from fbgemm_jit.embedding.store.file_batches import Spans
from fbgemm_jit.embedding.store.journaled_file import FileAddresses, Opening
from fbgemm_jit.embedding.store.layout import row_chunks
from fbgemm_jit.embedding.store.trained_file import TrainedFile

_PAGE = mmap.PAGESIZE
# A byte of the header that no file uses.
_SIGN_AT = 20
# Small batches are marked together, since the calls for each would be much of its step.
_MOST_UNMARKED_IDS = 1 << 16


class BufferedFile(TrainedFile):
    """A trained file whose changes are held in a private mapping until they are written back.

    Its `addresses` are in that mapping, where only marked blocks differ from the file.
    """

    def __init__(self, opening: Opening) -> None:
        super().__init__(opening)
        self._private = self.file.map_privately()
        self._rows = self._map_rows(self._private)
        self._is_ahead = False
        marks = mmap.mmap(-1, self._blocks, mmap.MAP_PRIVATE)  # torch.zeros would touch them all
        with torch.inference_mode(False):
            self._is_marked = torch.frombuffer(marks, dtype=torch.bool)
        self._marked: list[Tensor] = []
        self._marked_count = 0

    @property
    def addresses(self) -> FileAddresses:
        starts = tuple(map(Tensor.data_ptr, self._rows.values()))
        return self.addresses_in_file._replace(starts=starts, journal=0)

    def is_intact(self) -> bool:
        return super().is_intact() and not (self._is_ahead and not self._private.bytes[_SIGN_AT])

    def read_again(self) -> None:
        self._drop_pages()
        super().read_again()

    def note_held_update(self) -> None:
        """Leaves a sign that is held like the rows, and lost with them if the file is truncated."""
        if not self._is_ahead:
            self._private.bytes[_SIGN_AT] = 1
            self._is_ahead = True

    def unmarked(self, ids: Tensor) -> Tensor:
        """Gives the blocks of these ids that are not marked yet."""
        blocks = self._blocks_of(ids)
        are_marked = self._is_marked.index_select(0, blocks)
        return (
            blocks[:0]
            if are_marked.count_nonzero() == len(blocks)
            else blocks[~are_marked].unique()
        )

    def mark(self, blocks: Tensor) -> None:
        if len(blocks):
            self._marked.append(blocks)
            self._marked_count += len(blocks)
            self._is_marked[blocks] = True

    def most_held(self, more: int) -> int:
        """The bytes of the pages of the sign, the marked blocks, and this many more."""
        total = 1
        for size in self._row_bytes.values():
            block = size << self._shift
            pages = -(-(block + _PAGE - math.gcd(block, _PAGE)) // _PAGE)
            total += min((self._marked_count + more) * pages, -(-self.rows * size // _PAGE))
        return total * _PAGE

    def write_marked(self) -> None:
        """Saves the rows that differ in the journal, and then writes their blocks."""
        self.begin_changes()
        commit, blocks = self.progress.now.commit, self._changed_blocks()
        for chunk in row_chunks(len(blocks), 8 * sum(self._row_bytes.values()) << self._shift):
            ids = self._ids_in(blocks[chunk])
            old, new = (
                [_as_integers(rows).index_select(0, ids) for rows in side.values()]
                for side in (self._rows_in_file, self._rows)
            )
            differ = torch.stack([(a != b).any(1) for a, b in zip(old, new, strict=True)]).any(0)
            if len(changed := differ.nonzero()[:, 0]):
                parts = [part.index_select(0, changed).view(torch.uint8) for part in old]
                self.journal.append(commit, ids[changed], parts)
            for key, offset, size in self._spans(blocks[chunk]):
                start = self.file.start_of(key) + offset
                self.file.write(key, offset, self._private.bytes[start : start + size])

    def drop_marked(self) -> None:
        self.journal.trim()
        self._drop_pages()

    def _drop_pages(self) -> None:
        self._is_ahead = False
        self._private.advise(mmap.MADV_DONTNEED, 0, len(self._private.bytes))
        for blocks in self._marked:
            self._is_marked[blocks] = False
        self._marked, self._marked_count = [], 0

    def _changed_blocks(self) -> Tensor:
        """Gives the marked blocks that are filled.

        A refused update can have marked some that are not filled.
        """
        blocks = torch.cat([torch.arange(0, device="cpu"), *self._marked]).unique()
        return torch.masked_select(blocks, ~self._are_unfilled(blocks))

    def _write_new(self, section: str, offset: int, data: bytes | memoryview) -> None:
        """Writes first values to the file, and to the held pages at both ends.

        The first and the last page may be held for a neighbour, and so not show the file.
        """
        super()._write_new(section, offset, data)
        start = self.file.start_of(section) + offset
        head, tail = min(-start % _PAGE, len(data)), min((start + len(data)) % _PAGE, len(data))
        for first, end in ((0, head), (len(data) - tail, len(data))):
            # A store to a page that is not held would make it so.
            if self._private.bytes[start + first : start + end] != bytes(data[first:end]):
                self._private.bytes[start + first : start + end] = data[first:end]


class Buffer:
    """Decides which updates are held in memory, and when they are written back.

    The caller holds the files' lock, and calls `note_step` after each update that it admits.
    """

    def __init__(
        self, files: Mapping[int, BufferedFile], budget: int, committer: Committer
    ) -> None:
        self.files, self._budget, self._committer = files, budget, committer
        self._unmarked: list[tuple[Tensor, Spans]] = []
        self._most_for_an_id = max(file.most_held(1) - _PAGE for file in files.values())
        # The ids that are sure to fit, and may still be left unmarked.
        self._spare_ids = 0
        self._holds = False
        # That of the held rows, if the files lack it.
        self._step: int | None = None

    def admits(self, ids: Tensor, spans: Spans) -> bool:
        """Makes room for an update. If it cannot, the update has to go to the files."""
        if any(table.file.loans for table in self.files.values()):
            self._make_room()
            return False
        if len(ids) <= self._spare_ids:
            self._spare_ids -= len(ids)
            self._unmarked.append((ids.clone(), spans))
            return True
        self._catch_up()
        if self._holds and self._mark([(ids, spans)], self._budget):
            return True
        self._make_room()
        return self._mark([(ids, spans)], self._budget)

    def note_step(self, step: int) -> None:
        for table in self.files.values():
            table.note_held_update()
        self._step = step

    def write_back(self, drops: bool) -> None:
        """Writes what is held to the files that are intact. If that fails, all is still held."""
        if not self._holds:
            return
        self._catch_up()
        intact = [table for table in self.files.values() if table.is_intact()]
        if (step := self._step) is not None:
            for table in intact:
                table.write_marked()
            self._committer.commit(intact, step)
            self._step = None
        if drops:
            self._spare_ids = 0
            for table in intact:
                table.drop_marked()
            self._holds = False

    def _make_room(self) -> None:
        for table in self.files.values() if self._holds else ():
            table.check_is_intact()
        self.write_back(drops=True)

    def _catch_up(self) -> None:
        self._mark(self._unmarked, math.inf)
        self._unmarked.clear()

    def _mark(self, batches: Sequence[tuple[Tensor, Spans]], limit: float) -> bool:
        """Marks the blocks of these batches, unless more than `limit` bytes might then be held."""
        if not batches:
            return True
        pieces = {t: [torch.arange(0, device="cpu")] for t in self.files}
        for ids, spans in batches:
            for t, start, end in spans:
                pieces[t].append(ids[start:end])
        fresh = [(file, file.unmarked(torch.cat(pieces[t]))) for t, file in self.files.items()]
        most = sum(file.most_held(len(blocks)) for file, blocks in fresh)
        if most > limit:
            return False
        self._holds = True
        self._spare_ids = min((self._budget - most) // self._most_for_an_id, _MOST_UNMARKED_IDS)
        for file, blocks in fresh:
            file.mark(blocks)
        return True


def _as_integers(rows: Tensor) -> Tensor:
    """Views rows as integers, so that their bits can be compared."""
    return rows.view({1: torch.uint8, 2: torch.int16, 4: torch.int32}[rows.itemsize])
