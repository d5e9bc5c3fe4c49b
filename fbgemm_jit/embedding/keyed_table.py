"""The description of a table that is keyed by raw ids, and the keys of strings."""

import dataclasses
import hashlib
import math
import numbers
import os
from collections.abc import Iterable
from typing import Any, Literal

import torch
from torch import Tensor

from fbgemm_jit.embedding.store import TablePlan
from fbgemm_jit.embedding.store.key_index import MAX_KEYS
from fbgemm_jit.embedding.store.keyed_rows import LINE_BYTES
from fbgemm_jit.embedding.store.table_plan import REMAPPED_PADDING, Keying
from fbgemm_jit.embedding.table import MAX_DIM, Table, absolute_path, checked_integer
from fbgemm_jit.errors import InputError
from fbgemm_jit.optim import Optimizer

# The least and the most of each, and whether it may be None.
_RANGES = {
    "dim": (1, MAX_DIM, False),
    "max_rows": (1, MAX_KEYS, True),
    "min_count": (1, 255, False),
    "max_idle_steps": (1, 2**31 - 1, True),
    "padding_idx": (-(2**63), 2**64 - 1, True),
    "counter_bytes": (LINE_BYTES, 2**37, False),
}


@dataclasses.dataclass(frozen=True)
class KeyedTable:
    """A table of vectors, each `dim` wide, whose ids are any 64-bit keys. It grows as they come.

    Args:
        name: for accessors and error messages.
        max_rows: the most keys that it holds. A new key then takes the row of an old one.
        min_count: how often training has to see a key before it gets a row.
        max_idle_steps: a key is evicted once so many updates in a row have not used it.
        padding_idx: a key that counts in no bag, reads as zeros, and never gets a row.
        eviction: whether `max_rows` evicts the least recently used, "lru", or frequently, "lfu".
        init_range: the bounds within which a key's first values are drawn uniformly.
        counter_bytes: the memory in which keys are counted for `min_count`.
        path: the file in which it lives, on the CPU. It is made if it is missing.
        optimizer: takes the place of the module's.
        frozen: whether training leaves its keys and rows as they are.
    """

    dim: int
    name: str | None = None
    max_rows: int | None = None
    min_count: int = 1
    max_idle_steps: int | None = None
    padding_idx: int | None = None
    _: dataclasses.KW_ONLY
    eviction: Literal["lru", "lfu"] = "lru"
    init_range: tuple[float, float] = (-0.05, 0.05)
    counter_bytes: int = 16 << 20
    path: str | os.PathLike[str] | None = None
    optimizer: Optimizer | None = None
    frozen: bool = False

    def __post_init__(self) -> None:
        Table(1, 1, self.name, frozen=self.frozen)  # which checks those
        owner = "a keyed table" if self.name is None else f"table {self.name!r}"
        for field, bounds in _RANGES.items():
            value = checked_integer(getattr(self, field), f"{field} of {owner}", *bounds)
            object.__setattr__(self, field, value)
        if self.padding_idx is not None:
            object.__setattr__(self, "padding_idx", (self.padding_idx + 2**63) % 2**64 - 2**63)
        if self.eviction not in ("lru", "lfu"):
            raise InputError(f"eviction of {owner} must be 'lru' or 'lfu', not {self.eviction!r}")
        object.__setattr__(self, "init_range", _checked_range(self.init_range, owner))
        if self.path is not None:
            object.__setattr__(self, "path", absolute_path(self.path, f"the path of {owner}"))

    def _to_plan(self) -> tuple[TablePlan, tuple[int, int]]:
        """Gives what the store takes of a table: its plan, and its sizes."""
        keys = Keying._make(getattr(self, name) for name in Keying._fields)
        keys = keys._replace(counter_bytes=self.counter_bytes // LINE_BYTES * LINE_BYTES)
        padding = None if self.padding_idx is None else REMAPPED_PADDING
        path = None if self.path is None else os.fspath(self.path)
        return TablePlan(self.dim, self.name, path=path, padding_idx=padding, keys=keys), (0, 0)

    def _describe(self, note: str) -> str:
        """Describes the table for its module's `repr`."""
        changed = (n for n in Keying._fields if getattr(self, n) != getattr(KeyedTable, n))
        note += f" in {self.path!r}" if self.path else ""
        return f"keyed x {self.dim}{note}" + "".join(f" {n}={getattr(self, n)!r}" for n in changed)


def hash_keys(strings: Iterable[str | bytes]) -> Tensor:
    """Gives an int64 key for each string, the same in every process, release and language.

    It is the 8-byte BLAKE2b digest of the string's UTF-8, read as a little-endian integer.
    """
    if isinstance(strings, str | bytes) or not isinstance(strings, Iterable):
        raise InputError(f"hash_keys takes a list of strings, not a {type(strings).__name__}")
    return torch.tensor([*map(_hash, strings)], dtype=torch.int64, device="cpu")


def _hash(text: object) -> int:
    if not isinstance(text, str | bytes):
        raise InputError(f"hash_keys takes strings or bytes, not {text!r:.100}")
    data = text.encode("utf-8", "surrogatepass") if isinstance(text, str) else text
    return int.from_bytes(hashlib.blake2b(data, digest_size=8).digest(), "little", signed=True)


def _checked_range(given: Any, owner: str) -> tuple[float, float]:
    is_pair = isinstance(given, tuple | list) and len(given) == 2
    if is_pair and all(isinstance(bound, numbers.Real) for bound in given):
        lowest, highest = map(float, given)
        if lowest <= highest and math.isfinite(torch.tensor(highest - lowest, device="cpu")):
            return lowest, highest
    raise InputError(f"init_range of {owner} must be two finite numbers in order, not {given!r}")
