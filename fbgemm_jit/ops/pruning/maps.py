"""Maps the original ids of pruned tables to the rows that are left."""

import torch
from torch import Tensor

from fbgemm_jit.errors import InputError
from fbgemm_jit.ops import checks
from fbgemm_jit.ops.checks import INTEGERS, apart_from, check_tensor, flat, vector, writable
from fbgemm_jit.ops.declare import operator
from fbgemm_jit.ops.launch import Field, Integers, Operation, run
from fbgemm_jit.ops.schema import Written
from fbgemm_jit.runtime.backends import backend_of

# How many ids a CPU thread takes at a time. A GPU thread takes one.
_CPU_SPAN = 1024
_CPU = torch.device("cpu")


def _operation(name: str, ids: str, maps: str) -> Operation:
    this_id = f"{ids}[{{0}}] is {{1}}"
    messages = (
        "offsets[{0}] is {1}, but offsets must rise from 0 to the number of indices, {2}",
        f"{maps}_offsets[{{0}}] is {{1}}, but they must be in order, and between 0 and the "
        f"length of {maps}, {{2}}",
        f"{this_id}, but the only negative index is -1",
        f"{this_id}, but {maps} has {{3}} entries for table {{2}}",
        f"{this_id}, which {maps} maps to {{4}}: too large for int32 {ids}",
        "update_table_indices[{0}] is {1}, but there are {2} tables",
        f"{this_id}, which is negative or too large for the dtype of {maps}",
        f"dense_indices[{{0}}] is {{4}}, which is below -1 or too large for the dtype of {maps}",
        f"{this_id}, but all {{3}} slots that {maps} has for table {{2}} are full",
    )
    return Operation("map", "pruning", name, messages)


ARRAY_LOOKUP = _operation("ArrayLookup", "indices", "index_remappings")
ARRAY_LOOKUP_BY_TABLE = _operation("ArrayLookupByTable", "update_row_indices", "index_remappings")
HASHMAP_LOOKUP = _operation("HashmapLookup", "indices", "hash_table")
HASHMAP_INSERT = _operation("HashmapInsert", "indices", "hash_table")


@operator("pruned_array_lookup")
def pruned_array_lookup(
    indices: Tensor, offsets: Tensor, index_remappings: Tensor, index_remappings_offsets: Tensor
) -> Tensor:
    """Gives each index's stored row from its table's array, or -1 if the row is pruned."""
    entries = flat("index_remappings", index_remappings, indices.device)
    map_offsets = checks.flat_offsets(
        "index_remappings_offsets", index_remappings_offsets, indices.device
    )
    return _look_up_bags(ARRAY_LOOKUP, indices, offsets, entries, map_offsets)


@operator("pruned_array_lookup_from_row_idx")
def pruned_array_lookup_from_row_idx(
    update_row_indices: Tensor,
    update_table_indices: Tensor,
    index_remappings: Tensor,
    index_remappings_offsets: Tensor,
) -> Tensor:
    """Gives each index's stored row as `pruned_array_lookup` does.

    It takes a table number for each index in place of offsets.
    """
    device = update_row_indices.device
    ids = vector("update_row_indices", update_row_indices, device)
    tables = vector("update_table_indices", update_table_indices, device)
    tables = checks.leading("update_table_indices", tables, ids.numel(), "one for each row index")
    entries = vector("index_remappings", index_remappings, device)
    map_offsets = checks.offsets("index_remappings_offsets", index_remappings_offsets, device)
    return _look_up(ARRAY_LOOKUP_BY_TABLE, ids, entries, map_offsets, tables)


@operator("pruned_hashmap_lookup")
def pruned_hashmap_lookup(
    indices: Tensor, offsets: Tensor, hash_table: Tensor, hash_table_offsets: Tensor
) -> Tensor:
    """Gives each index's stored row from its table's hash table, or -1 if it is not there."""
    _check_hash_table(hash_table, indices.device)
    map_offsets = checks.offsets("hash_table_offsets", hash_table_offsets, indices.device)
    return _look_up_bags(HASHMAP_LOOKUP, indices, offsets, hash_table.contiguous(), map_offsets)


@operator("pruned_hashmap_insert")
def pruned_hashmap_insert(
    indices: Tensor,
    dense_indices: Tensor,
    offsets: Tensor,
    hash_table: Written,
    hash_table_offsets: Tensor,
) -> None:
    """Stores each index with its dense index, unless that is -1, in tables that start as all -1."""
    device = indices.device
    ids = flat("indices", indices, device)
    rows = flat("dense_indices", dense_indices, device)
    rows = checks.leading("dense_indices", rows, ids.numel(), "one for each index")
    offsets = checks.flat_offsets("offsets", offsets, device)
    _check_hash_table(hash_table, device)
    map_offsets = checks.offsets("hash_table_offsets", hash_table_offsets, device)
    bags_per_table = _bags_per_table(ids, offsets, map_offsets)
    # The work is serial, so it goes to the CPU.
    host = device if indices.is_meta else _CPU
    ids, rows, offsets, map_offsets = (
        apart_from([hash_table], tensor.to(host)) for tensor in (ids, rows, offsets, map_offsets)
    )
    with writable("hash_table", hash_table, host) as pairs:
        ranges = *_ranges(map_offsets, pairs), *_ranges(offsets, ids)
        check = map_offsets.numel() + offsets.numel(), *ranges
        changes = ids.new_empty((ids.numel(), 8 + 2 * pairs.itemsize), dtype=torch.uint8)
        arrays = map(Integers, (pairs, ids, rows))
        run(HASHMAP_INSERT, changes, 1, bags_per_table, *check, *arrays, changes)


def _look_up_bags(
    operation: Operation, indices: Tensor, offsets: Tensor, entries: Tensor, map_offsets: Tensor
) -> Tensor:
    ids = checks.dense("indices", indices, indices.device, None, INTEGERS)
    offsets = checks.flat_offsets("offsets", offsets, ids.device)
    bags_per_table = _bags_per_table(ids, offsets, map_offsets)
    return _look_up(operation, ids, entries, map_offsets, offsets, bags_per_table)


def _look_up(
    operation: Operation,
    ids: Tensor,
    entries: Tensor,
    map_offsets: Tensor,
    owners: Tensor,
    bags_per_table: int | None = None,
) -> Tensor:
    """Runs a kernel that maps ids to stored rows.

    `owners` has the offsets of the bags, or with no bags each id's table.
    """
    count, rows, maps = ids.numel(), torch.empty_like(ids), _ranges(map_offsets, entries)
    offset_count = map_offsets.numel() + (0 if bags_per_table is None else owners.numel())
    check = offset_count, *maps, *_ranges(owners, ids.flatten())
    span = 1 if backend_of(ids).is_gpu else _CPU_SPAN
    items = (count + span - 1) // span, span, count
    arrays = map(Integers, (entries, ids, rows, owners))
    run(operation, rows, *check, *items, *maps, *arrays, bags_per_table)
    return rows


def _ranges(offsets: Tensor, things: Tensor) -> tuple[Field, ...]:
    return Integers(offsets), offsets.numel() - 1, things.shape[0]


def _bags_per_table(ids: Tensor, offsets: Tensor, map_offsets: Tensor) -> int:
    bags, tables = offsets.numel() - 1, map_offsets.numel() - 1
    if bags % tables if tables else bags + ids.numel():
        raise InputError(
            f"offsets has {bags} bags of {ids.numel()} indices, which cannot be shared evenly "
            f"among {tables} tables"
        )
    return bags // tables if tables else 0


def _check_hash_table(hash_table: Tensor, device: torch.device) -> None:
    check_tensor("hash_table", hash_table, 2, INTEGERS, device)
    if hash_table.shape[1] != 2 and hash_table.shape[0]:
        raise InputError(f"hash_table must have 2 columns, but has shape {list(hash_table.shape)}")
