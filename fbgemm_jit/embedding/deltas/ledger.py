"""What a training module remembers of the modules that serve it, and the deltas that it gives."""

import contextlib
import itertools
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from fbgemm_jit.embedding import row_values
from fbgemm_jit.embedding.deltas import changes
from fbgemm_jit.embedding.deltas.chain import new_mark, vector
from fbgemm_jit.embedding.deltas.changes import Seen
from fbgemm_jit.embedding.store import float_chunks, key_index
from fbgemm_jit.embedding.store.tensors import is_plain
from fbgemm_jit.errors import InputError
from fbgemm_jit.runtime.memory import checked_address

# In a training module's checkpoint, and in its pickled state.
LEDGER_KEY = "delta_ledger"


class Ledger:
    """Keeps track of what a training module's next delta has to hold.

    It is empty until the module is asked for deltas. chain.py explains positions and marks.
    """

    def __init__(self) -> None:
        self.position: list[int] = []
        # The marks that served modules may have. The next delta fits all of them.
        self.marks: list[int] = []
        self.tables: dict[int, Seen] = {}

    @contextlib.contextmanager
    def joining(self, module: Any) -> Iterator[Tensor]:
        """Gives the position of a served module that is to be made from the present rows."""
        is_first = not self.position
        try:
            with _looking(module):
                position = self._start(module) if is_first else self._join(module)
            yield vector(position)
        except BaseException:
            if is_first:
                self.position, self.marks, self.tables = [], [], {}
            raise

    def take(self, module: Any) -> dict[str, Tensor]:
        """Gives the next delta, and notes that it is no longer owed."""
        if not self.position:
            raise InputError(
                "no served module follows these tables; make one with quantize(..., deltas=True)"
            )
        with _looking(module):
            trainer, number, _ = self.position
            position = [trainer, number + 1, new_mark()]
            delta = {"position": vector(position), "follows": vector(self.marks)}
            self._look(module)
            for t, seen in self.tables.items():
                delta |= _entries(module, t, seen.owed)
            paid = {t: seen._replace(owed=vector([])) for t, seen in self.tables.items()}
            self.position, self.marks, self.tables = position, position[2:], paid
            return delta

    def entry(self) -> Tensor | None:
        """Copies the ledger for a checkpoint. It is right for any rows that it is loaded with.

        It is one vector, which no loader can take in part: the lengths of its parts, then those.
        """
        if not self.position:
            return None
        parts = [vector(self.position), vector(self.marks), *itertools.chain(*self.tables.values())]
        return torch.cat([vector([len(part) for part in parts]), *parts])

    @torch.inference_mode(False)
    def load(self, module: Any, entry: Any) -> None:
        """Takes on the served modules of a checkpoint's entry, and keeps its own.

        Anything but a ledger of these tables is passed over, so those modules will refuse deltas.
        """
        if not (is_plain(entry) and (entry.dtype, entry.ndim) == (torch.int64, 1)):
            return
        width = len(Seen._fields)
        count = 2 + width * len(module.tables)
        lengths = entry[:count].tolist()
        if lengths[:1] != [3] or min(lengths) < 0 or count + sum(lengths) != len(entry):
            return
        parts = [part.to("cpu", copy=True) for part in entry[count:].split(lengths)]
        position, marks = parts[0].tolist(), parts[1].tolist()
        tables = dict(enumerate(Seen(*parts[at : at + width]) for at in range(2, count, width)))
        if not all(changes.fits(module, *each) for each in tables.items()):
            return
        for t, own in self.tables.items():
            tables[t] = changes.owing(own, tables[t].owed, changes.differences(own, tables[t]))
        marks = [*dict.fromkeys(self.marks + marks)]
        self.position, self.marks, self.tables = self.position or position, marks, tables

    def _start(self, module: Any) -> list[int]:
        """Reads the tables for the first served module, and gives its position."""
        self._look(module)
        self.marks = [new_mark()]
        self.position = [new_mark(), 0, *self.marks]
        return self.position

    def _join(self, module: Any) -> list[int]:
        """Gives the position of a served module that starts between two deltas.

        What has changed so far stays owed, since it may change back before the next delta.
        """
        self._look(module)
        if not any(len(seen.owed) for seen in self.tables.values()):
            return self.position
        self.marks.append(new_mark())
        return [*self.position[:2], self.marks[-1]]

    def _look(self, module: Any) -> None:
        """Brings the entries of all tables up to date with their rows."""
        for t in range(len(module.tables)):
            changes.look(module, t, self.tables)


@contextlib.contextmanager
def _looking(module: Any) -> Iterator[None]:
    """Keeps the tables still while their rows are read."""
    module._position(0)  # which catches up with tensors that have been replaced
    checked_address(module.weights, "the tables' weights")
    store = module._store
    turn = store.keyed.turn() if store.keyed else store.version.lock
    with turn, torch.inference_mode(False), torch.no_grad():
        yield


def _entries(module: Any, table: int, owed: Tensor) -> dict[str, Tensor]:
    """Gives a delta's entries for one table: the ids that are owed, their rows, and evictions."""
    if not module._store.plan.tables[table].keys:
        return {f"ids_{table}": owed.clone(), f"rows_{table}": _read(module, table, owed)}
    index = module._store.keyed.tables[table].index
    rows = key_index.find(index, owed.to(index.device))
    are_held = (rows >= 0).cpu()
    return {
        f"ids_{table}": owed[are_held],
        f"rows_{table}": _read(module, table, rows[rows >= 0]),
        f"evicted_{table}": owed[~are_held],
    }


def _read(module: Any, table: int, ids: Tensor) -> Tensor:
    """Gives what `quantize` would read, in 16 bits if that loses nothing."""
    spec, stored = module._table_as_read(table), module.weights.dtype
    is_exact = stored.itemsize == 2 and spec.max_norm is None and not row_values.is_scaled(module)
    dtype = stored if is_exact else torch.float32
    rows = torch.empty(len(ids), spec.dim, dtype=dtype, device="cpu")
    for chunk in float_chunks(len(ids), spec.dim):
        rows[chunk] = row_values.within_max_norm(row_values.read(module, table, ids[chunk]), spec)
    return rows
