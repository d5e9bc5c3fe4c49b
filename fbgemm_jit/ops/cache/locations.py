"""Finds the slots that hold rows, and keeps lists of such locations."""

import torch
from torch import Tensor

from fbgemm_jit.errors import InputError
from fbgemm_jit.ops import checks
from fbgemm_jit.ops.cache.tables import STATS, check_tags, wanted_stats
from fbgemm_jit.ops.checks import INTEGERS, check_length, check_operand, require, vector
from fbgemm_jit.ops.declare import operator
from fbgemm_jit.ops.launch import Integers, Operation, run
from fbgemm_jit.ops.schema import SecondWritten, Written
from fbgemm_jit.ops.segments import checked_indices

_FIND = Operation("map", "cache_slots", "FindSlots")


def _checked_count(count: Tensor, like: Tensor) -> Tensor:
    name = "num_uniq_cache_indices"
    count = checks.dense(name, count, like.device, None, INTEGERS)
    require(count.numel() == 1, "{} has {} entries, but needs 1", name, count.numel())
    return checked_indices(name, count.view(1), like.numel() + 1)


def _first(count: Tensor, new: Tensor, old: Tensor) -> Tensor:
    """Gives the first `count` entries of `new`, and the rest of `old`."""
    return torch.where(torch.arange(old.numel(), device=old.device) < count.view(1), new, old)


@operator("_cache_locations")
def _cache_locations(rows: Tensor, tags: Tensor, invalid_row: int, count: Tensor | None) -> Tensor:
    rows = vector("linear_cache_indices", rows, rows.device)
    check_tags(tags, rows.device)
    count = None if count is None else _checked_count(count, rows)
    tags = checks.dense("lxu_cache_state", tags, rows.device)
    slots = torch.empty_like(rows, dtype=torch.int32)
    run(_FIND, slots, rows.numel(), Integers(rows), invalid_row, count, tags, *tags.shape, slots)
    return slots


@operator("lxu_cache_lookup", composite=True)
def lxu_cache_lookup(
    linear_cache_indices: Tensor,
    lxu_cache_state: Tensor,
    invalid_index: int = -1,
    gather_cache_stats: bool = False,
    uvm_cache_stats: Written | None = None,
    num_uniq_cache_indices: Tensor | None = None,
    lxu_cache_locations_output: Written | None = None,
) -> SecondWritten:
    """Gives the slot of the cache that holds each row, or -1."""
    rows, count, output = linear_cache_indices, num_uniq_cache_indices, lxu_cache_locations_output
    stats = wanted_stats(gather_cache_stats, uvm_cache_stats, rows.device)
    if stats is not None and count is not None:
        raise InputError("gather_cache_stats counts repeats, so excludes num_uniq_cache_indices")
    if output is not None:
        check_operand("lxu_cache_locations_output", output, 1, (torch.int32,), rows.device)
        check_length("lxu_cache_locations_output", output, rows.numel(), "one for each index")
    slots: Tensor = torch.ops.fbgemm_jit._cache_locations(
        rows, lxu_cache_state, invalid_index, count
    )
    if stats is not None:
        stats[STATS - 1].add_(((slots < 0) & (rows.long() != invalid_index)).sum())
    if output is None:
        return slots
    return output.copy_(slots if count is None else _first(count, slots, output))


@operator("direct_mapped_lxu_cache_lookup", composite=True)
def direct_mapped_lxu_cache_lookup(
    linear_cache_indices: Tensor,
    lxu_cache_state: Tensor,
    invalid_index: int = -1,
    gather_cache_stats: bool = False,
    uvm_cache_stats: Written | None = None,
) -> Tensor:
    """Gives the slot that holds each row, or -1, in a cache whose sets have one slot."""
    check_tags(lxu_cache_state, linear_cache_indices.device, most_ways=1)
    return lxu_cache_lookup(
        linear_cache_indices, lxu_cache_state, invalid_index, gather_cache_stats, uvm_cache_stats
    )


@operator("lxu_cache_slot", composite=True)
def lxu_cache_slot(h_in: int, C: int) -> int:
    """Gives the set, out of `C`, in which a row is cached."""
    require(C > 0, "C is {}, but a cache has at least 1 set", C)
    # `set_of` in csrc/ops/cache_policy.h, which is not worth a build for one number.
    x = int(h_in) % 2**64
    for factor in (0xFF51AFD7ED558CCD, 0xC4CEB9FE1A85EC53):
        x = (x ^ x >> 33) * factor % 2**64
    return (x ^ x >> 33) % int(C)


@operator("lxu_cache_locations_update")
def lxu_cache_locations_update(
    lxu_cache_locations: Written,
    lxu_cache_locations_new: Tensor,
    num_uniq_cache_indices: Tensor | None = None,
) -> None:
    """Fills in the locations that are -1, or with a count replaces that many from the start."""
    old, device = lxu_cache_locations, lxu_cache_locations.device
    checks.check_tensor("lxu_cache_locations", old, 1, (torch.int32,), device)
    new = vector("lxu_cache_locations_new", lxu_cache_locations_new, device, (torch.int32,))
    check_length("lxu_cache_locations_new", new, old.numel(), "as many as lxu_cache_locations")
    if num_uniq_cache_indices is None:
        old.copy_(torch.where((old == -1) & (new >= 0), new, old))
    else:
        old.copy_(_first(_checked_count(num_uniq_cache_indices, old), new, old))


@operator("lxu_cache_locking_counter_decrement")
def lxu_cache_locking_counter_decrement(
    lxu_cache_locking_counter: Written, lxu_cache_locations: Tensor
) -> None:
    """Takes one lock off each slot that is listed, however often it is."""
    locks, device = lxu_cache_locking_counter, lxu_cache_locking_counter.device
    checks.check_tensor("lxu_cache_locking_counter", locks, 2, (torch.int32,), device)
    slots, size = vector("lxu_cache_locations", lxu_cache_locations, device), locks.numel()
    safe = checked_indices("lxu_cache_locations", slots.clamp(min=0), size)
    listed = locks.new_zeros(size + 1).scatter_(0, torch.where(safe == slots, safe, size), 1)
    locks.sub_(listed[:size].view(locks.shape))
