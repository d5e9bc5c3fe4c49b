"""Prepares a batch for `CachePolicy` of csrc/ops/cache_policy.h, which every cache here uses."""

import torch
from torch import Tensor

from fbgemm_jit.ops import checks
from fbgemm_jit.ops.launch import Field, Integers, Operation, run

WAYS = 32
NO_ROW = -1
# The fields of `CacheCounts`.
COUNTS = (
    *("requests", "distinct", "missed_requests", "missed_distinct"),
    *("unserved_requests", "unserved_distinct"),
)

KEYS = Operation("map", "cache_policy", "CacheKeys")


def policy_fields(
    rows: Tensor,
    total_rows: int,
    tags: Tensor,
    priorities: Tensor,
    time: Tensor | None,
    counts: Tensor | None,
    locks: Tensor | None = None,
) -> tuple[tuple[Field, ...], Tensor]:
    """Gives the struct's fields, and the moves that it will list. Nothing is changed yet.

    The caller has checked the tensors, and `total_rows` is at least 1.
    """
    sets, ways = tags.shape
    largest_key = (sets + 1) * total_rows
    checks.require(largest_key < 2**63, "{} sets are too many for {} rows", sets, total_rows)
    keys = torch.empty_like(rows, dtype=torch.int32 if largest_key < 2**31 else torch.int64)
    run(KEYS, keys, len(rows), Integers(rows), total_rows, sets, Integers(keys))
    moves = tags.new_full((len(rows), 3), NO_ROW)
    batch = len(rows), Integers(keys.sort().values), total_rows, sets, ways
    return (*batch, tags, priorities, time, locks, counts, moves), moves
