"""Overwrites rows of quantized tables where they lie."""

import torch
from torch import Tensor

from fbgemm_jit.errors import InputError
from fbgemm_jit.ops.checks import INTEGERS, apart_from, check_tensor, leading, vector, writable
from fbgemm_jit.ops.declare import operator
from fbgemm_jit.ops.launch import Field, Integers, Operation, run
from fbgemm_jit.ops.schema import Written
from fbgemm_jit.runtime.backends import backend_of
from fbgemm_jit.runtime.memory import count_write

# FBGEMM's placements for a table in `dev_weights`, on a GPU and on the CPU.
_DEVICE, _HOST = 0, 3
# The GPU threads that share a row.
_LANES = 8
_BYTES = (torch.uint8,)

_MESSAGES = (
    "weights_placements[{0}] is {1}, which is not a placement",
    "weights_tys[{0}] is {1}, which is not a type of quantized row",
    "D_offsets[{0}] is {1} and the next is {2}, which is no width for a row of {3}-bit values "
    "in whole bytes",
    "weights_offsets[{0}] is {1}, which is negative",
    "update_table_indices[{0}] is {1}, but there are {2} tables",
    "update_row_indices[{0}] is {1}, but the weights have room for {3} rows of table {2}",
    "update_offsets[{0}] is {1}, but its row has {2} bytes and update_weights has {3}",
    "lxu_cache_locations[{0}] is {1}, but lxu_cache_weights has {2} rows",
    "lxu_cache_weights has rows of {0} bytes, but those of table {1} have {2}",
)
PLAN_UPDATES = Operation("map", "row_update", "PlanUpdates", _MESSAGES)
COPY_ROWS = Operation("map", "row_update", "CopyRows")


@operator("emb_inplace_update")
def emb_inplace_update(
    dev_weights: Written,
    uvm_weights: Written,
    weights_placements: Tensor,
    weights_offsets: Tensor,
    weights_tys: Tensor,
    D_offsets: Tensor,
    update_weights: Tensor,
    update_table_indices: Tensor,
    update_row_indices: Tensor,
    update_offsets: Tensor,
    row_alignment: int = 1,
    lxu_cache_weights: Written | None = None,
    lxu_cache_locations: Tensor | None = None,
) -> None:
    """Overwrites rows of quantized tables, and their cached copies, with the bytes given."""
    device = update_row_indices.device
    cache = dev_weights.new_empty(0, 0) if lxu_cache_weights is None else lxu_cache_weights
    check_tensor("dev_weights", dev_weights, 1, _BYTES, device)
    check_tensor("uvm_weights", uvm_weights, 1, _BYTES, device)
    if cache.numel():
        check_tensor("lxu_cache_weights", cache, 2, _BYTES, device)
    if not 0 < row_alignment < 2**31:
        raise InputError(f"row_alignment must be from 1 to 2^31 - 1, but is {row_alignment}")

    offsets = vector("weights_offsets", weights_offsets, device)
    placements = vector("weights_placements", weights_placements, device)
    types = vector("weights_tys", weights_tys, device, _BYTES + INTEGERS).long()
    dim_offsets = vector("D_offsets", D_offsets, device)
    table_count = offsets.numel()
    placements = leading("weights_placements", placements, table_count, "one for each table")
    types = leading("weights_tys", types, table_count, "one for each table")
    dim_offsets = leading("D_offsets", dim_offsets, table_count + 1, "one more than the tables")

    rows = vector("update_row_indices", update_row_indices, device)
    tables = vector("update_table_indices", update_table_indices, device)
    starts = vector("update_offsets", update_offsets, device)
    source = vector("update_weights", update_weights, device, _BYTES)
    count = rows.numel()
    tables = leading("update_table_indices", tables, count, "one for each row index")
    starts = leading("update_offsets", starts, count, "one for each row index")
    slots = rows.new_empty(0) if lxu_cache_locations is None else lxu_cache_locations
    copies = 2 if cache.numel() or slots.numel() else 1
    if copies == 2:
        slots = vector("lxu_cache_locations", slots, device)
        slots = leading("lxu_cache_locations", slots, count, "one for each row index")
    if not count:
        return

    backend = backend_of(rows)
    own_placement = _DEVICE if backend.is_gpu else _HOST
    source, tables, starts = (
        apart_from([dev_weights, uvm_weights, cache], read) for read in (source, tables, starts)
    )
    failed = rows.new_zeros(1, dtype=torch.int64)
    described, destinations = failed.new_empty(table_count, 4), failed.new_empty(copies * count)

    def plan(addresses: Tensor) -> tuple[Field, ...]:
        return failed, described, addresses, copies, Integers(tables), Integers(starts)

    with (
        writable("dev_weights", dev_weights, device) as dev,
        writable("uvm_weights", uvm_weights, device) as uvm,
        writable("lxu_cache_weights", cache, device) as cache,
    ):
        describe_tables: tuple[Field, ...] = (
            *(table_count, *plan(destinations), offsets.argsort()),
            *map(Integers, (placements, offsets, types, dim_offsets)),
            *(row_alignment, own_placement, dev, dev.numel(), uvm, uvm.numel()),
        )
        slot_count, slot_bytes = cache.shape if cache.numel() else (0, 0)
        place_updates: tuple[Field, ...] = (
            *(count, *plan(destinations), table_count, source.numel()),
            *(Integers(rows), Integers(slots), cache, slot_count, slot_bytes),
        )
        run(PLAN_UPDATES, rows, *describe_tables, *place_updates)
        lanes, order = backend.lanes(_LANES), None
        if backend.is_gpu:
            destinations, order = destinations.sort(stable=True)
        run(COPY_ROWS, rows, copies * count * lanes, *plan(destinations), source, lanes, order)
    if copies == 1:  # a module that caches these rows must load them again
        count_write(uvm_weights)
