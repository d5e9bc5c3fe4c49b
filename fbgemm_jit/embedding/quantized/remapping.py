"""Builds and reads the map from a pruned table's ids to its stored rows."""

import torch
from torch import Tensor

from fbgemm_jit import ops
from fbgemm_jit.embedding.quantized.plan import ServingPlan
from fbgemm_jit.errors import InputError

PRUNED = -1


def build_map(plan: ServingPlan, table: int, rows: Tensor) -> Tensor:
    """A table's part of the remapping, from the stored row of each id."""
    spec, owner = plan.tables[table], plan.describe_table(table)
    if spec.kept_rows is None:
        raise InputError(f"{owner} is not pruned; give its QuantizedTable `kept_rows`")
    if len(rows) != spec.rows:
        raise InputError(f"the remapping has {len(rows)} entries, but {owner} has {spec.rows} ids")
    bad = first_outside(rows, PRUNED, spec.kept_rows)
    if bad is not None:
        raise InputError(
            f"remapping[{bad}] is {int(rows[bad])}, but {owner} keeps {spec.kept_rows} rows, and "
            "a pruned id has -1"
        )
    if plan.remapping == "array":
        return rows
    kept = int((rows != PRUNED).count_nonzero())
    slots = plan.first_slots[table + 1] - plan.first_slots[table]
    if kept > slots:
        raise InputError(
            f"the remapping keeps {kept} ids, but the hash table of {owner} has room for "
            f"{slots}; use remapping='array'"
        )
    return build_hash_table(rows, slots, plan.remapping_dtype)


def build_hash_table(rows: Tensor, slots: int, dtype: torch.dtype) -> Tensor:
    ids = (rows != PRUNED).nonzero()[:, 0]
    pairs = rows.new_full((slots, 2), PRUNED, dtype=dtype)
    ops.pruned_hashmap_insert(ids, rows[ids], _span(ids), pairs, _span(pairs))
    return pairs


def find_rows(plan: ServingPlan, table: int, remapping: Tensor, ids: Tensor) -> Tensor:
    """The ids are in range."""
    if plan.tables[table].kept_rows is None:
        return ids
    entries = plan.map_in(remapping, table)
    if plan.remapping == "array":
        return entries[ids].long()
    rows: Tensor = ops.pruned_hashmap_lookup(ids, _span(ids), entries, _span(entries))
    return rows


def first_outside(values: Tensor, start: int, end: int) -> int | None:
    if not len(values) or (int(values.min()) >= start and int(values.max()) < end):
        return None
    return int(((values < start) | (values.long() >= end)).nonzero()[0])


def _span(tensor: Tensor) -> Tensor:
    return torch.tensor([0, len(tensor)], device=tensor.device)
