"""The split module's members that fill its cache and count what happens there."""

import math

import torch
from torch import Tensor

from fbgemm_jit.compat.assertions import expect
from fbgemm_jit.compat.common import cache_accounts
from fbgemm_jit.compat.configs.caches import (
    CacheAlgorithm,
    MultiPassPrefetchConfig,
    UVMCacheStatsIndex,
)
from fbgemm_jit.compat.configs.enums import MAX_PREFETCH_DEPTH, RecordCacheMetrics
from fbgemm_jit.compat.configs.row_types import SparseType
from fbgemm_jit.compat.training.reports import Reports
from fbgemm_jit.embedding.inputs import Inputs, checked_shape
from fbgemm_jit.embedding.placed import cache

_BOOKKEEPING = (
    *("cache_hash_size_cumsum", "total_cache_hash_size", "cache_index_table_map"),
    *("lxu_cache_state", "lxu_state"),
)


class CacheCounters(Reports):
    # Whether there is a cache, and something is counted or reported for each batch.
    _records = False
    prefetch_stream: torch.cuda.Stream | None
    cache_miss_counter: Tensor
    table_wise_cache_miss: Tensor
    uvm_cache_stats: Tensor
    local_uvm_cache_stats: Tensor

    def _make_cache(
        self,
        algorithm: CacheAlgorithm,
        precision: SparseType,
        metrics: RecordCacheMetrics | None,
        gathers_stats: bool | None,
        pipeline: bool,
        passes: MultiPassPrefetchConfig | None,
    ) -> None:
        metrics = metrics or RecordCacheMetrics(False, False)
        expect(not pipeline or algorithm is CacheAlgorithm.LRU, "prefetch_pipeline needs LRU")
        expect(
            not passes or (pipeline and min(passes) > 0 and not any(metrics)),
            "multipass_prefetch_config needs positive sizes, prefetch_pipeline and no metrics",
        )
        self.cache_algorithm, self.record_cache_metrics = algorithm, metrics
        self.gather_uvm_cache_stats, self.multipass_prefetch_config = gathers_stats, passes
        self.prefetch_pipeline = self.lock_cache_line = self.use_uniq_cache_locations_bwd = pipeline
        self.prefetch_stream = self.bwd_wait_prefetch_timer = self.prefetch_duration_timer = None
        self.max_D_cache, self.max_prefetch_depth = 0, MAX_PREFETCH_DEPTH
        self.timestep, self.last_reported_step = 1, 0
        self.uvm_cache_stats_size = len(UVMCacheStatsIndex)
        self.timesteps_prefetched: list[int] = []
        self.last_reported_uvm_stats: list[float] = []
        self.lxu_cache_locations_list: list[Tensor] = []
        self.prefetched_info_list: list[object] = []

        def add(
            name: str, *shape: int, dtype: torch.dtype = torch.int64, saved: object = 0
        ) -> None:
            zeros = torch.zeros(shape, dtype=dtype, device=self.current_device)
            self.register_buffer(name, zeros, persistent=bool(saved))

        features = len(self.feature_table_map) if metrics.record_tablewise_cache_miss else 0
        stats = self.uvm_cache_stats_size if gathers_stats else 1
        rows = torch.float16 if precision in (SparseType.FP16, SparseType.NFP8) else torch.float32
        add("table_wise_cache_miss", features, saved=True)
        add("uvm_cache_stats", stats, saved=gathers_stats)
        add("local_uvm_cache_stats", stats, dtype=torch.int32, saved=gathers_stats)
        add("lxu_cache_weights", 0, 0, dtype=rows, saved=True)
        for name in _BOOKKEEPING:
            add(name, 1, saved=self._plan.has_cache)
        add("cache_miss_counter", 2, saved=self._plan.has_cache)
        add("lxu_cache_locking_counter", 0, 0, dtype=torch.int32, saved=self._plan.has_cache)
        add("res_indices", 0)
        add("res_weights", 0, 0, dtype=rows)
        for name in ("res_identities", "res_runtime_meta"):
            add(name, 0, 1)
        for name in ("res_count", "res_copy_done"):
            add(name, 1, dtype=torch.int32)
        self.last_uvm_cache_print_state = torch.zeros_like(self.uvm_cache_stats)
        nowhere = torch.zeros(0, dtype=torch.int32, device=self.current_device)
        self.lxu_cache_locations = self.lxu_cache_locations_empty = nowhere
        if self._plan.has_cache:
            expect(isinstance(algorithm, CacheAlgorithm), f"{algorithm!r} is no CacheAlgorithm")
            expect(self._cache_size[1] > 0, "cache_load_factor must be above 0")
            self._records = bool(gathers_stats or any(metrics) or self.stats_reporter)
            self._number_cached_rows()
            self._allocate_cache()

    def _number_cached_rows(self) -> None:
        """Only checkpoints and FBGEMM's operators read these."""
        plan = self._plan
        starts, self.cache_index_table_map = cache_accounts.number_cached_rows(
            plan, self.weights_uvm
        )
        self._add_buffer("cache_hash_size_cumsum", starts)
        del self._buffers["total_cache_hash_size"]
        self.total_cache_hash_size = starts[-1]
        self.max_D_cache = max(table.dim for table in plan.tables if table.placement == "cached")

    def _load(self, batch: Inputs, is_for_lookup: bool) -> None:
        checked_shape(batch, self._plan)
        if not self._has_live_cache():
            return
        with self._turn() as rows:
            if is_for_lookup and rows.is_prefetched:
                return
            if self._records:
                self._load_and_count(rows, batch)
            else:
                rows.prefetch(batch)
        if self.stats_reporter is not None and self.stats_reporter.should_report(self.step):
            self._report_prefetch(batch.indices)

    def _load_and_count(self, rows: cache.Cache, batch: Inputs) -> None:
        assert self._cache is not None
        cache_accounts.add_misses_by_feature(
            self.table_wise_cache_miss, rows, self._cache.entries, batch
        )
        totals = cache_accounts.prefetch_and_count(rows, self._cache.counts, batch)
        if self.record_cache_metrics.record_cache_miss_counter:
            missed = totals["missed_distinct"]
            self.cache_miss_counter.add_(torch.stack([missed.sign(), missed]))
        if self.gather_uvm_cache_stats:
            self.local_uvm_cache_stats.copy_(
                cache_accounts.as_statistics(totals, len(batch.indices))
            )
            self.uvm_cache_stats.add_(self.local_uvm_cache_stats)

    def _report_prefetch(self, indices: Tensor) -> None:
        amounts = {"prefetch_input_size": indices.nbytes, "prefetch_input_count": indices.numel()}
        if self.gather_uvm_cache_stats and (steps := self.step - self.last_reported_step):
            now, row_bytes = (
                self.get_uvm_cache_stats().tolist(),
                self.max_D_cache * self.weights_uvm.itemsize,
            )
            before = self.last_reported_uvm_stats or [0] * len(now)
            for stat in UVMCacheStatsIndex:
                event = f"prefetch.cache_stats_by_data_size.{stat.name}"
                amounts[event] = int((now[stat] - before[stat]) * row_bytes / steps)
            self.last_reported_step, self.last_reported_uvm_stats = self.step, now
        self._report_amounts(amounts)

    def _follow_prefetch(self) -> None:
        """The counters may have been written on another stream."""
        if self._has_live_cache():
            with self._turn():
                pass

    def raw_embedding_stream(self) -> None:
        """The constructor refuses streaming."""

    def get_cache_miss_counter(self) -> Tensor:
        self._follow_prefetch()
        return self.cache_miss_counter

    def get_table_wise_cache_miss(self) -> Tensor:
        self._follow_prefetch()
        return self.table_wise_cache_miss

    def get_uvm_cache_stats(self, use_local_cache: bool = False) -> Tensor:
        expect(bool(self.gather_uvm_cache_stats), "statistics need gather_uvm_cache_stats=True")
        self._follow_prefetch()
        return self.local_uvm_cache_stats if use_local_cache else self.uvm_cache_stats

    def reset_uvm_cache_stats(self) -> None:
        for is_local in (False, True):
            self.get_uvm_cache_stats(is_local).zero_()

    def print_uvm_cache_stats(self, use_local_cache: bool = False) -> None:
        """Logs the last batch's counts, or those since the last time."""
        now = self.get_uvm_cache_stats(use_local_cache)
        counts = now.tolist()
        if not use_local_cache:
            before = self.last_uvm_cache_print_state
            counts = counts if before.is_meta else (now.cpu() - before.cpu()).tolist()
            self.last_uvm_cache_print_state = now.clone()
        self.log(", ".join(f"{stat.name} {counts[stat]}" for stat in UVMCacheStatsIndex))

    def should_log(self) -> bool:
        """At 100, 200 and so on, and then at 1000, 2000 and so on."""
        digits = str(self.step + 1)
        return len(digits) > 2 and not int(digits[1:])

    @staticmethod
    def get_prefetch_passes(
        multipass_prefetch_config: MultiPassPrefetchConfig | None,
        input_tensor: Tensor,
        output_tensor: Tensor,
    ) -> list[tuple[Tensor, Tensor, int]]:
        passes, smallest = multipass_prefetch_config or (1, 0)
        count = len(input_tensor)
        if not 1 < passes < count:
            return [(input_tensor, output_tensor, 0)]
        size = max(math.ceil(count / passes), smallest)
        return [
            (input_tensor[at : at + size], output_tensor[at : at + size], at)
            for at in range(0, count, size)
        ]
