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
from fbgemm_jit.embedding.store.trained_file import TrainedFile, as_words

_PAGE = mmap.PAGESIZE
# A byte of the header that no file uses.
_SIGN_AT = 20
# Small batches are marked together, since the calls for each would be much of its step.
_MOST_UNMARKED_IDS = 1 << 16
# How far the disk reads ahead of a write-back.
_CHUNKS_AHEAD = 4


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
        """Notes blocks that an update may change, and that must be written back."""
        if len(blocks):
            self._marked.append(blocks)
            self._marked_count += len(blocks)
            self._is_marked[blocks] = True

    def most_held(self, more: int) -> int:
        """Bounds the bytes held: the pages of the sign, the marked blocks and `more` blocks."""
        total = 1
        for size in self._row_bytes.values():
            block = size << self._shift
            pages = -(-(block + _PAGE - math.gcd(block, _PAGE)) // _PAGE)
            total += min((self._marked_count + more) * pages, -(-self.rows * size // _PAGE))
        return total * _PAGE

    def write_marked(self) -> None:
        """Saves the rows that differ in the journal, and then writes their blocks."""
        self.begin_changes()
        blocks, block_bytes = self._changed_blocks(), sum(self.journal.row_bytes) << self._shift
        chunks = [blocks[chunk] for chunk in row_chunks(len(blocks), block_bytes)]
        # The file's own pages have not been used since, so Linux may well have dropped them.
        for ahead in chunks[:_CHUNKS_AHEAD]:
            self._read_ahead(self._ids_in(ahead))
        for i, chunk in enumerate(chunks):
            for ahead in chunks[i + _CHUNKS_AHEAD : i + _CHUNKS_AHEAD + 1]:
                self._read_ahead(self._ids_in(ahead))
            self.save_rows(self._differing(self._ids_in(chunk)))
            for key, offset, size in self._spans(chunk, joins=True):
                start = self.file.start_of(key) + offset
                self.file.write(key, offset, self._private.bytes[start : start + size])

    def drop_marked(self) -> None:
        """Gives back the journal's room and the held pages, once they have been written back."""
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

    def _differing(self, ids: Tensor) -> Tensor:
        """Gives the ids whose rows or states have other bits here than in the file."""
        differ = torch.zeros_like(ids, dtype=torch.bool)
        for held, old in zip(self._rows.values(), self._trained_bytes(), strict=True):
            ours, theirs = (as_words(rows).index_select(0, ids) for rows in (held, old))
            differ |= ours.bitwise_xor_(theirs).count_nonzero(1).bool()
        return ids[differ]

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
        """Writes back and drops all that is held."""
        for table in self.files.values() if self._holds else ():
            table.check_is_intact()
        self.write_back(drops=True)

    def _catch_up(self) -> None:
        """Marks the blocks of the small batches that were admitted unmarked."""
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
