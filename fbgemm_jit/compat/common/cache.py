"""Shows a store's cache and its counts as FBGEMM's modules do. Nothing waits for a GPU."""

import itertools

import torch
from torch import Tensor

from fbgemm_jit.compat.assertions import expect
from fbgemm_jit.compat.configs.caches import CacheAlgorithm
from fbgemm_jit.embedding.store import Cache, Inputs, Layout, Options
from fbgemm_jit.ops.cache.policy import WAYS
from fbgemm_jit.ops.pooled.blocks import upload

# The buffers that are the cache's slots, tags and priorities.
BUFFERS = "lxu_cache_weights", "lxu_cache_state", "lxu_state"


def store_options(
    enforce_hbm: bool,
    is_mapped: bool,
    algorithm: CacheAlgorithm = CacheAlgorithm.LRU,
    sets: int = 0,
    load_factor: float = 0.2,
    reserved: float = 0.0,
    ways: int = WAYS,
) -> Options:
    """Turns FBGEMM's arguments for a cache and for the host's memory into a store's options."""
    return Options(
        cache_rows=sets * ways if sets > 0 else None,
        cache_policy="lru" if algorithm is CacheAlgorithm.LRU else "lfu",
        host_memory="mapped" if is_mapped else "managed",
        cache_ways=ways,
        cache_share=load_factor,
        reserved_bytes=reserved,
        host_looks_like_device=True,
        enforce_hbm=enforce_hbm,
    )


def check_arguments(algorithm: CacheAlgorithm, load_factor: float) -> None:
    expect(load_factor > 0, "cache_load_factor must be above 0")
    expect(isinstance(algorithm, CacheAlgorithm), f"{algorithm!r} is no CacheAlgorithm")


def first_rows(layout: Layout) -> list[int]:
    """Gives `cache_hash_size_cumsum`: where each feature's rows start among all cached rows."""
    firsts, plan = layout.first_cached_rows, layout.plan
    starts = (firsts[t] if plan.tables[t].placement == "cached" else -1 for t in plan.features)
    return [*starts, firsts[-1]]


def owners_of_rows(layout: Layout, device: torch.device) -> Tensor:
    """Gives `cache_index_table_map`, the feature of each cached row. Only operators read it."""
    firsts = layout.first_cached_rows
    owners = torch.empty(firsts[-1], dtype=torch.int32, device=device)
    for feature, table in enumerate(layout.plan.features):
        owners[firsts[table] : firsts[table + 1]] = feature
    return owners


def prefetch_and_count(cache: Cache, batch: Inputs, misses_by_feature: Tensor) -> Tensor:
    """Gives this batch's counts, in the order of `UVMCacheStatsIndex`.

    Ids of tables that are not cached are never misses.
    """
    if len(misses_by_feature) and len(cache.tensors.entries) and batch.indices.numel():
        _add_misses(misses_by_feature, cache, batch)
    counts = cache.tensors.counts.data.zero_()
    cache.prefetch(batch)
    _, distinct, _, missed, unserved, unserved_distinct = counts.sum(0)
    call = [distinct.new_full((), count) for count in (1, batch.indices.numel())]
    return torch.stack([*call, distinct, missed, unserved_distinct, unserved])


def _add_misses(misses: Tensor, cache: Cache, batch: Inputs) -> None:
    """Counts the distinct rows of each feature that the cache does not hold yet."""
    entries, count = cache.tensors.entries, len(misses)
    numbers, sizes, total = cache.number_rows(batch), batch.batch_sizes, len(entries)
    first_bags = itertools.accumulate(sizes or [(len(batch.offsets) - 1) // count] * count)
    starts = batch.offsets[upload(numbers, [*first_bags])[:-1]].long()
    features = torch.bucketize(torch.arange(len(numbers), device=misses.device), starts, right=True)
    is_miss = (numbers >= 0) & (entries[numbers.clamp(min=0)] == 0)
    keys = (features * total + numbers).masked_fill_(~is_miss, -1).sort().values
    is_first = keys.diff(prepend=keys.new_full((1,), -1)) > 0
    misses.index_add_(0, keys.clamp(min=0) // total, is_first.long())
