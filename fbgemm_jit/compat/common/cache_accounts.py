"""Sizes, numbers and counts a native cache as FBGEMM's modules do. Nothing waits for a GPU."""

import itertools

import torch
from torch import Tensor

from fbgemm_jit.embedding.inputs import AnyInputs
from fbgemm_jit.embedding.layout import Layout
from fbgemm_jit.embedding.placed import cache
from fbgemm_jit.errors import InputError
from fbgemm_jit.ops.cache.policy import COUNTS
from fbgemm_jit.ops.pooled.blocks import upload


def count_sets(plan: Layout, like: Tensor, load_factor: float, reserved: float, ways: int) -> int:
    """`like` has the dtype and the device of the rows."""
    total_rows, slot_bytes, _, _ = cache.geometry(plan, like.dtype)
    sets = min(max(-(-int(total_rows * load_factor) // ways), 1), cache.MAX_SLOTS // ways)
    if not like.is_cuda:
        return sets
    free = torch.cuda.mem_get_info(like.device)[0] + torch.cuda.memory_reserved(like.device)
    free -= torch.cuda.memory_allocated(like.device)
    # The bookkeeping takes up to 20 bytes for each row, and 24 for each slot.
    fitting = (free - int(reserved) - 20 * total_rows) // (ways * (slot_bytes + 24))
    if fitting < 1:
        raise InputError(
            f"no cache fits on {like.device}: {free:,} bytes are free, and "
            f"cache_reserved_memory is {int(reserved):,}"
        )
    return min(sets, fitting)


def number_cached_rows(plan: Layout, like: Tensor) -> tuple[list[int], Tensor]:
    """The first two fields of `CacheState`, without its list of every row."""
    firsts = plan.first_cached_rows(like.dtype)
    owners, starts = like.new_empty(firsts[-1], dtype=torch.int32), []
    for feature, table in enumerate(plan.features):
        owners[firsts[table] : firsts[table + 1]] = feature
        starts.append(firsts[table] if plan.tables[table].placement == "cached" else -1)
    return [*starts, firsts[-1]], owners


def prefetch_and_count(rows: cache.Cache, counts: Tensor, batch: AnyInputs) -> dict[str, Tensor]:
    """Gives this batch's own counts. Ids of tables that are not cached are never misses."""
    counts = counts.data.zero_()
    rows.prefetch(batch)
    return dict(zip(COUNTS, counts.sum(0), strict=True))


def as_statistics(totals: dict[str, Tensor], ids: int) -> Tensor:
    """In the order of `UVMCacheStatsIndex`."""
    names = "distinct", "missed_distinct", "unserved_distinct", "unserved_requests"
    call = [totals["distinct"].new_full((), count) for count in (1, ids)]
    return torch.stack([*call, *(totals[name] for name in names)])


def add_misses_by_feature(
    misses: Tensor, rows: cache.Cache, entries: Tensor, batch: AnyInputs
) -> None:
    """Counts the distinct rows of each feature that the cache does not hold yet."""
    count, total = len(misses), len(entries)
    if not (count and total and batch.indices.numel()):
        return
    numbers, sizes = rows.number_rows(batch), batch.batch_sizes
    first_bags = itertools.accumulate(sizes or [(len(batch.offsets) - 1) // count] * count)
    starts = batch.offsets[upload(numbers, [*first_bags])[:-1]].long()
    features = torch.bucketize(torch.arange(len(numbers), device=misses.device), starts, right=True)
    is_miss = (numbers >= 0) & (entries[numbers.clamp(min=0)] == 0)
    keys = (features * total + numbers).masked_fill_(~is_miss, -1).sort().values
    is_first = keys.diff(prepend=keys.new_full((1,), -1)) > 0
    misses.index_add_(0, keys.clamp(min=0) // total, is_first.long())
