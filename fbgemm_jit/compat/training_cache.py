"""The split module's members that serve a cache, as they are when no table is cached."""

import math

import torch
from torch import Tensor

from fbgemm_jit.compat.assertions import expect
from fbgemm_jit.compat.cache_configs import (
    CacheAlgorithm,
    MultiPassPrefetchConfig,
    UVMCacheStatsIndex,
)
from fbgemm_jit.compat.enums import MAX_PREFETCH_DEPTH, RecordCacheMetrics
from fbgemm_jit.compat.row_types import SparseType
from fbgemm_jit.compat.trained_tables import TrainedTables

_UNUSED = (
    *("cache_hash_size_cumsum", "total_cache_hash_size", "cache_index_table_map"),
    *("lxu_cache_state", "lxu_state"),
)


class EmptyCache(TrainedTables):
    step: int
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
        for name in _UNUSED:
            add(name, 1)
        add("cache_miss_counter", 2)
        add("lxu_cache_locking_counter", 0, 0, dtype=torch.int32)
        add("res_indices", 0)
        add("res_weights", 0, 0, dtype=rows)
        for name in ("res_identities", "res_runtime_meta"):
            add(name, 0, 1)
        for name in ("res_count", "res_copy_done"):
            add(name, 1, dtype=torch.int32)
        self.last_uvm_cache_print_state = torch.zeros_like(self.uvm_cache_stats)
        nowhere = torch.zeros(0, dtype=torch.int32, device=self.current_device)
        self.lxu_cache_locations = self.lxu_cache_locations_empty = nowhere

    def flush(self) -> None:
        """The tables are always current."""

    def reset_cache_states(self) -> None:
        """There is no cache to empty."""

    def raw_embedding_stream(self) -> None:
        """The constructor refuses streaming."""

    def get_cache_miss_counter(self) -> Tensor:
        return self.cache_miss_counter

    def get_table_wise_cache_miss(self) -> Tensor:
        return self.table_wise_cache_miss

    def get_uvm_cache_stats(self, use_local_cache: bool = False) -> Tensor:
        expect(bool(self.gather_uvm_cache_stats), "statistics need gather_uvm_cache_stats=True")
        return self.local_uvm_cache_stats if use_local_cache else self.uvm_cache_stats

    def reset_uvm_cache_stats(self) -> None:
        for is_local in (False, True):
            self.get_uvm_cache_stats(is_local).zero_()

    def print_uvm_cache_stats(self, use_local_cache: bool = False) -> None:
        counts = self.get_uvm_cache_stats(use_local_cache).tolist()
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
