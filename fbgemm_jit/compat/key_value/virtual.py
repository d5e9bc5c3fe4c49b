"""Reads and writes one rank's part of a virtual table, which is a keyed table of global ids."""

import time
from collections.abc import Iterator, Mapping
from typing import NamedTuple

import torch
from torch import Tensor

from fbgemm_jit.compat.training.rules import PREFIXES
from fbgemm_jit.embedding import TableBatchedEmbedding
from fbgemm_jit.embedding.keyed.access import KeyedAccess
from fbgemm_jit.embedding.store import row_chunks
from fbgemm_jit.errors import InputError


def clock() -> int:
    """Gives the time by which rows age, in seconds."""
    return int(time.time())


class VirtualTable(NamedTuple):
    """One rank's part of a virtual table: a range of buckets of global ids."""

    tables: TableBatchedEmbedding
    position: int
    dim: int
    # The numbers of this rank's buckets, each of which is a range of so many ids.
    buckets: range
    bucket_size: int
    # The `clock` from which the state "last_use" counts.
    epoch: Tensor

    @property
    def ids(self) -> range:
        """Gives the range of ids that this rank may have."""
        return range(self.buckets.start * self.bucket_size, self.buckets.stop * self.bucket_size)

    def keys(self) -> Tensor:
        return self.tables.table_keys(self.position)

    def state(self, name: str, ids: Tensor) -> Tensor:
        """Copies a per-row or per-element state of some ids."""
        return KeyedAccess(self.tables, self.position).state(f"state_{name}", ids).squeeze(1)

    def write_state(self, name: str, ids: Tensor, values: Tensor) -> None:
        KeyedAccess(self.tables, self.position).write_state(f"state_{name}", ids, values)

    def weights(self, ids: Tensor) -> Tensor:
        """Copies the rows of some ids, in the tables' dtype."""
        rows = self.tables.weights.new_empty(len(ids), self.dim)
        for chunk in row_chunks(len(ids), 4 * self.dim):
            rows[chunk] = self.tables.table_values(self.position, ids[chunk])
        return rows

    def optimizer_state(self, ids: Tensor) -> dict[str, Tensor]:
        """Gives copies, under FBGEMM's names."""
        return {shown: self.state(name, ids) for name, shown in self._state_names()}

    def metadata(self, ids: Tensor) -> Tensor:
        """Gives a column, with each id's count of uses above the 32 bits of its last one's time."""
        times = self.state("last_use", ids).long() + self.epoch
        return (self.state("uses", ids).long() << 32 | times)[:, None]

    def check(self, saved: Mapping[str, object], owner: str) -> None:
        """Refuses a bucket that `write` could not take."""
        none, ids = torch.empty(0, 1, dtype=torch.int64, device="cpu"), saved.get("weight_id")
        like = {"weight_id": none, "metadata": none, "weight": self.weights(none[:, 0])}
        for name, own in (like | self.optimizer_state(none[:, 0])).items():
            found = saved.get(name)
            if not (isinstance(found, Tensor) and isinstance(ids, Tensor)):
                raise InputError(f"the checkpoint lacks {owner}.{name}")
            shape, is_cast = [*ids.shape[:1], *own.shape[1:]], name == "weight"
            if list(found.shape) != shape or not (is_cast or found.dtype == own.dtype):
                raise InputError(
                    f"{owner}.{name} is {found.dtype} of shape {list(found.shape)} in the "
                    f"checkpoint, but this table and its optimizer need {own.dtype} of {shape}"
                )
        assert isinstance(ids, Tensor)
        if len(ids) and not (int(ids.min()) in self.ids and int(ids.max()) in self.ids):
            raise InputError(f"{owner} has ids outside {self.ids}; has num_embeddings changed?")

    def write(self, saved: Mapping[str, Tensor]) -> None:
        """Writes a bucket's saved entries into the table."""
        ids, metadata = saved["weight_id"][:, 0], saved["metadata"][:, 0].cpu()
        self.tables.update_rows(self.position, ids, saved["weight"])
        for name, shown in self._state_names():
            self.write_state(name, ids, saved[shown])
        self.write_state("uses", ids, metadata >> 32)
        self.write_state("last_use", ids, metadata % 2**32 - self.epoch)

    def _state_names(self) -> Iterator[tuple[str, str]]:
        rule = self.tables._store.plan.rule
        assert rule is not None
        return ((slot.name, PREFIXES[slot.name]) for slot in rule.states if slot.name in PREFIXES)
