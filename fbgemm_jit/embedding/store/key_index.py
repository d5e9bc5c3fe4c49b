"""The map from a keyed table's keys to its rows, which csrc/common/key_index.h defines.

An index is a contiguous int64 tensor of `[buckets, WORDS]`, and starts as zeros.
"""

import torch
from torch import Tensor

from fbgemm_jit.ops import launch
from fbgemm_jit.runtime.structs import Struct

STRUCT = Struct("KeyIndex", "buckets bucket_count")
WORDS = 8
# Four of a bucket's five slots.
KEYS_PER_BUCKET = 4
# A slot has 32 bits for its row, and keeps one number to say that it is empty.
MAX_KEYS = 2**32 - 2

USE = launch.Operation("map", "key_index", "UseKeyIndex", ("the index of a keyed table is full",))
_FIND, _INSERT, _ERASE, _COPY = range(4)


def buckets_for(keys: int) -> int:
    return max(-(-keys // KEYS_PER_BUCKET), 1)


def find(index: Tensor, keys: Tensor) -> Tensor:
    """Gives each key's row, or -1."""
    return _use(_FIND, index, keys, keys.new_empty(len(keys), dtype=torch.int64))


def insert(index: Tensor, keys: Tensor, rows: Tensor | None = None) -> None:
    """Adds keys that are distinct and absent, by default at rows 0, 1, ..., and none at row -1."""
    _use(_INSERT, index, keys, None if rows is None else rows.long().contiguous())


def erase(index: Tensor, keys: Tensor) -> Tensor:
    """Removes keys that are distinct, and gives the row that each had, or -1."""
    return _use(_ERASE, index, keys, keys.new_empty(len(keys), dtype=torch.int64))


def copy(index: Tensor, other: Tensor) -> None:
    """Adds all the keys of another index, of which it has none."""
    _use(_COPY, index, other, None)


def _use(action: int, index: Tensor, keys: Tensor, rows: Tensor | None) -> Tensor:
    """Runs the index's kernel with one action, and gives the rows, or with none the keys."""
    keys = keys.long().resolve_neg().contiguous()
    launch.run(USE, index, len(keys), action, index, len(index), keys, rows)
    return keys if rows is None else rows
