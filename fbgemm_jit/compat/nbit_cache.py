"""What the n-bit module shows of its cache of rows. No table is cached, so all counts stay 0."""

import logging
import uuid

import torch
from torch import Tensor

from fbgemm_jit.compat.assertions import expect
from fbgemm_jit.compat.cache_configs import CacheAlgorithm, UVMCacheStatsIndex
from fbgemm_jit.compat.enums import MAX_PREFETCH_DEPTH, RecordCacheMetrics
from fbgemm_jit.compat.nbit_pruning import NBitPruning


class Counter:
    """Has the methods of FBGEMM's `AtomicCounter`."""

    def __init__(self) -> None:
        self.count = 0

    def get(self) -> int:
        return self.count

    def set(self, count: int) -> None:
        self.count = count

    def reset(self) -> None:
        self.count = 0

    def increment(self) -> int:
        self.count += 1
        return self.count - 1

    def decrement(self) -> int:
        self.count -= 1
        return self.count + 1


class NBitCache(NBitPruning):
    table_wise_cache_miss: Tensor
    lxu_cache_weights: Tensor

    def _start_without_cache(
        self, algorithm: CacheAlgorithm, ways: int, metrics: RecordCacheMetrics, has_stats: bool
    ) -> None:
        expect(ways in (1, 32, 64), f"cache_assoc must be 1, 32 or 64, not {ways}")
        self.uuid = str(uuid.uuid4())
        self.cache_algorithm, self.cache_assoc = algorithm, ways
        self.record_cache_metrics, self.gather_uvm_cache_stats = metrics, has_stats
        self.max_D_cache = self.total_cache_hash_size = 0
        self.max_prefetch_depth = MAX_PREFETCH_DEPTH
        self.uvm_cache_stats_size = stats = len(UVMCacheStatsIndex)
        self.timestep_counter, self.timestep_prefetch_size = Counter(), Counter()
        self.lxu_cache_locations_list: list[Tensor] = []

        tables = len(self.feature_table_map) * metrics.record_tablewise_cache_miss
        self.register_buffer("table_wise_cache_miss", self._integers([0] * tables))
        self.register_buffer("lxu_cache_weights", self._new_bytes(0).view(0, 0))
        unsaved = {
            "cache_hash_size_cumsum": self._integers([0]),
            "cache_index_table_map": self._integers([0]),
            "lxu_cache_state": self._integers([0]),
            "lxu_state": self._integers([0]),
            "lxu_cache_miss_timestamp": self._integers([0]),
            "cache_miss_counter": self._integers([0] * 4),
            "uvm_cache_stats": self._integers([0] * stats),
            "local_uvm_cache_stats": self._integers([0] * stats).int(),
        }
        for name, tensor in unsaved.items():
            self.register_buffer(name, tensor, persistent=False)

    def log(self, msg: str) -> None:
        logging.getLogger("fbgemm_jit").info("tables %s: %s", self.uuid, msg)

    @torch.jit.export
    def prefetch(self, indices: Tensor, offsets: Tensor) -> None:
        if not torch.jit.is_scripting():  # type: ignore[attr-defined]
            self.timestep_counter.increment()
            self.timestep_prefetch_size.increment()

    def prefetch_32way(self, linear_cache_indices: Tensor) -> None:
        raise NotImplementedError("no table is cached, so there is no cache to fill")

    prefetch_1way = prefetch_32way

    def reset_cache_states(self) -> None:
        """There are none."""

    def update_cache_load_factor(self, cache_load_factor: float = 0.2) -> None:
        """There is no cache to resize."""

    @torch.jit.export
    def get_table_wise_cache_miss(self) -> Tensor:
        _require(self.record_cache_metrics[1], "record_tablewise_cache_miss")
        return self.table_wise_cache_miss

    def get_cache_miss_counter(self) -> Tensor:
        _require(self.record_cache_metrics[0], "record_cache_miss_counter")
        return self.get_buffer("cache_miss_counter")

    def reset_cache_miss_counter(self) -> None:
        self.get_cache_miss_counter().zero_()

    def print_cache_miss_counter(self) -> None:
        self.log(f"the cache's miss counters are {self.get_cache_miss_counter().tolist()}")

    def get_uvm_cache_stats(self) -> Tensor:
        _require(self.gather_uvm_cache_stats, "gather_uvm_cache_stats")
        return self.get_buffer("uvm_cache_stats")

    def reset_uvm_cache_stats(self) -> None:
        self.get_uvm_cache_stats().zero_()
        self.get_buffer("local_uvm_cache_stats").zero_()

    def print_uvm_cache_stats(self) -> None:
        self.log(f"the cache's statistics are {self.get_uvm_cache_stats().tolist()}")


def _require(is_on: bool, option: str) -> None:
    expect(is_on, f"the module keeps these counts only with {option}=True")
