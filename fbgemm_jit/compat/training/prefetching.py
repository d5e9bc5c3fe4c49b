"""Loads the split module's batches into its cache, and keeps FBGEMM's counts of that."""

import math
from typing import Any

import torch
from torch import Tensor

from fbgemm_jit.compat.common import cache
from fbgemm_jit.compat.configs.caches import MultiPassPrefetchConfig, UVMCacheStatsIndex
from fbgemm_jit.compat.training import reports
from fbgemm_jit.embedding import launch
from fbgemm_jit.embedding.store import Inputs


def prefetch(
    module: Any, indices: Tensor, offsets: Tensor, totals: list[int] | None, is_for_lookup: bool
) -> None:
    """Loads a batch's rows, outside any compiled graph."""
    load = torch.compiler.disable(_load_rows) if torch.compiler.is_compiling() else _load_rows
    load(module, indices, offsets, totals, is_for_lookup)


def before_lookup(module: Any, indices: Tensor, offsets: Tensor, totals: list[int] | None) -> None:
    """Loads the batch if that has to be counted. Otherwise the lookup loads it itself."""
    # TorchRec takes a step off this list when it prefetches for a backward pass.
    if not (torch.compiler.is_compiling() or module.timesteps_prefetched):
        module._store.cache.prefetched = 0
    if _counts_batches(module):
        prefetch(module, indices, offsets, totals, is_for_lookup=True)


def get_prefetch_passes(
    multipass_prefetch_config: MultiPassPrefetchConfig | None,
    input_tensor: Tensor,
    output_tensor: Tensor,
) -> list[tuple[Tensor, Tensor, int]]:
    """Cuts both tensors into the parts of a prefetch in passes, and gives each part's start."""
    passes, smallest = multipass_prefetch_config or (1, 0)
    count = len(input_tensor)
    if not 1 < passes < count:
        return [(input_tensor, output_tensor, 0)]
    size = max(math.ceil(count / passes), smallest)
    return [
        (input_tensor[at : at + size], output_tensor[at : at + size], at)
        for at in range(0, count, size)
    ]


def _counts_batches(module: Any) -> bool:
    return any((module.gather_uvm_cache_stats, *module.record_cache_metrics, module.stats_reporter))


def _load_rows(
    module: Any, indices: Tensor, offsets: Tensor, totals: list[int] | None, is_for_lookup: bool
) -> None:
    """Loads a batch's rows into the cache, and adds to the counters that the module keeps."""
    store, weights = module._store, module._current_weights(is_eager=True)
    host, held, _ = store.placed(module)
    batch = Inputs(
        indices, offsets, None, totals, store.text, store.handle, weights, host=host, cache=held
    )
    with launch.turn(store, batch) as rows:
        if rows is None or (is_for_lookup and rows.prefetched):
            return
        if not _counts_batches(module):
            return rows.prefetch(batch)
        counts = cache.prefetch_and_count(rows, batch, module.table_wise_cache_miss)
        if module.record_cache_metrics.record_cache_miss_counter:
            missed = counts[UVMCacheStatsIndex.num_unique_misses]
            module.cache_miss_counter.add_(torch.stack([missed.sign(), missed]))
        if module.gather_uvm_cache_stats:
            module.uvm_cache_stats.add_(module.local_uvm_cache_stats.copy_(counts))
    reports.report_prefetch(module, indices)
