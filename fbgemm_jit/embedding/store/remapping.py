"""Builds and reads the map from a pruned table's ids to its stored rows."""

import torch
from torch import Tensor

from fbgemm_jit import ops
from fbgemm_jit.embedding.store.layout import Layout
from fbgemm_jit.errors import InputError

PRUNED = -1


def build_map(layout: Layout, table: int, rows: Tensor) -> Tensor:
    """Makes a table's part of the remapping, from the stored row of each id."""
    plan, (ids, stored) = layout.plan, layout.sizes[table]
    owner = plan.describe_table(table)
    if not plan.tables[table].is_pruned:
        raise InputError(f"{owner} is not pruned; give its QuantizedTable `kept_rows`")
    if len(rows) != ids:
        raise InputError(f"the remapping has {len(rows)} entries, but {owner} has {ids} ids")
    bad = first_outside(rows, PRUNED, stored)
    if bad is not None:
        raise InputError(
            f"remapping[{bad}] is {int(rows[bad])}, but {owner} keeps {stored} rows, and "
            "a pruned id has -1"
        )
    if plan.remapping == "array":
        return rows[:, None]
    kept, slots = int((rows != PRUNED).count_nonzero()), layout.parts["remapping"][table].rows
    if kept > slots:
        raise InputError(
            f"the remapping keeps {kept} ids, but the hash table of {owner} has room for "
            f"{slots}; use remapping='array'"
        )
    return build_hash_table(rows, slots, layout.forms["device"]["remapping"].dtype)


def build_hash_table(rows: Tensor, slots: int, dtype: torch.dtype) -> Tensor:
    """Makes a hash table of so many slots, from the stored row of each id."""
    ids = (rows != PRUNED).nonzero()[:, 0]
    pairs = rows.new_full((slots, 2), PRUNED, dtype=dtype)
    ops.pruned_hashmap_insert(ids, rows[ids], _span(ids), pairs, _span(pairs))
    return pairs


def find_rows(layout: Layout, table: int, remapping: Tensor, ids: Tensor) -> Tensor:
    """Gives the stored row of each id, or -1. The ids must be in range."""
    if not layout.plan.tables[table].is_pruned:
        return ids
    entries = layout.parts["remapping"][table].of(remapping)
    if layout.plan.remapping == "array":
        return entries[ids, 0].long()
    rows: Tensor = ops.pruned_hashmap_lookup(ids, _span(ids), entries, _span(entries))
    return rows


def first_outside(values: Tensor, start: int, end: int) -> int | None:
    """Gives the position of the first value that is not from `start` to below `end`, or None."""
    if not len(values) or (int(values.min()) >= start and int(values.max()) < end):
        return None
    return int(((values < start) | (values.long() >= end)).nonzero()[0])


def last_of_each(rows: Tensor) -> tuple[Tensor, Tensor]:
    """Gives the distinct rows, and the position of each one's last occurrence."""
    ordered, positions = rows.sort(stable=True)
    is_last = ordered.diff(append=ordered[-1:] + 1) != 0
    return ordered[is_last], positions[is_last]


def _span(tensor: Tensor) -> Tensor:
    """Gives the offsets that make a whole tensor one segment."""
    return torch.tensor([0, len(tensor)], device=tensor.device)
