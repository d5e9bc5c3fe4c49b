"""The n-bit module's cache of rows: the native one, with FBGEMM's names for its tensors."""

import contextlib
import logging
import uuid
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from fbgemm_jit.compat.assertions import expect
from fbgemm_jit.compat.common import cache_accounts
from fbgemm_jit.compat.configs.caches import CacheAlgorithm, UVMCacheStatsIndex
from fbgemm_jit.compat.configs.enums import (
    MAX_PREFETCH_DEPTH,
    EmbeddingLocation,
    PoolingMode,
    RecordCacheMetrics,
)
from fbgemm_jit.compat.inference import placed as nbit_placed
from fbgemm_jit.compat.inference.plans import find_plans
from fbgemm_jit.compat.inference.pruning import NBitPruning
from fbgemm_jit.embedding.arguments import contiguous
from fbgemm_jit.embedding.inputs import check_integers
from fbgemm_jit.embedding.placed import cache
from fbgemm_jit.embedding.quantized import placed
from fbgemm_jit.embedding.quantized.plan import ServingPlan

_BOOKKEEPING = (
    *("cache_hash_size_cumsum", "cache_index_table_map"),
    *("lxu_cache_state", "lxu_state", "lxu_cache_miss_timestamp"),
)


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
    cache_miss_counter: Tensor
    uvm_cache_stats: Tensor
    lxu_cache_weights: Tensor
    lxu_cache_state: Tensor
    lxu_state: Tensor
    pooling_mode: PoolingMode
    output_dtype: int
    fp8_exponent_bits: int
    fp8_exponent_bias: int
    cache_sets: int
    cache_reserved_memory: float

    def _start_without_cache(
        self, algorithm: CacheAlgorithm, ways: int, metrics: RecordCacheMetrics, has_stats: bool
    ) -> None:
        expect(ways in (1, 32, 64), f"cache_assoc must be 1, 32 or 64, not {ways}")
        self.uuid = str(uuid.uuid4())
        self.cache_algorithm, self.cache_assoc = algorithm, ways
        self.record_cache_metrics, self.gather_uvm_cache_stats = metrics, has_stats
        self.max_prefetch_depth = MAX_PREFETCH_DEPTH
        self.uvm_cache_stats_size = stats = len(UVMCacheStatsIndex)
        self.timestep_counter, self.timestep_prefetch_size = Counter(), Counter()
        self.lxu_cache_locations_list: list[Tensor] = []

        tables = len(self.feature_table_map) * metrics.record_tablewise_cache_miss
        self.register_buffer("table_wise_cache_miss", self._integers([0] * tables))
        for name, dtype in (
            ("uvm_cache_stats", torch.int64),
            ("local_uvm_cache_stats", torch.int32),
        ):
            self.register_buffer(name, self._integers([0] * stats).to(dtype), persistent=False)

    def update_cache_load_factor(self, cache_load_factor: float = 0.2) -> None:
        """Makes a new, empty cache. `cache_sets`, if it was given, fixes its size."""
        is_needed = not self.use_cpu and any(
            spec[1] and spec[4] == EmbeddingLocation.MANAGED_CACHING
            for spec in self.embedding_specs
        )
        if is_needed:
            expect(cache_load_factor > 0, "cache_load_factor must be above 0")
            expect(self.cache_assoc != 64, "cache_assoc=64 is for AMD's GPUs; use 1 or 32")
            if not isinstance(self.cache_algorithm, CacheAlgorithm):
                raise ValueError(f"{self.cache_algorithm!r} is no CacheAlgorithm")
        # The old cache goes first, to leave its room to the new one.
        self._forget_cache()
        self.cache_load_factor = cache_load_factor
        self.max_D_cache = self.total_cache_hash_size = 0
        self.register_buffer("lxu_cache_weights", self._new_bytes(0).view(0, 0))
        for name in _BOOKKEEPING:
            self.register_buffer(name, self._integers([0]), persistent=False)
        self.register_buffer("cache_miss_counter", self._integers([0] * 4), persistent=is_needed)
        if is_needed:
            self._allocate_cache(self.cache_sets)

    @torch.inference_mode(False)
    def _allocate_cache(self, sets: int) -> None:
        plan, like, ways = self._cached_plan(), self._new_bytes(0), self.cache_assoc
        if sets <= 0:
            size = self.cache_load_factor, self.cache_reserved_memory
            sets = cache_accounts.count_sets(plan, like, *size, ways)
        starts, owners = cache_accounts.number_cached_rows(plan, like)
        is_lru = self.cache_algorithm is CacheAlgorithm.LRU
        new = cache.new_tensors(
            plan, like.dtype, like.device, sets, "lru" if is_lru else "lfu", ways
        )
        buffers = {
            "lxu_cache_weights": new.slots,
            "cache_hash_size_cumsum": self._integers(starts),
            "cache_index_table_map": owners,
            "lxu_cache_state": new.tags,
            "lxu_state": new.priorities if is_lru else new.time.new_zeros(starts[-1] + 1),
        }
        if ways == 1:
            buffers["lxu_cache_miss_timestamp"] = torch.zeros_like(new.tags)
        for name, tensor in buffers.items():
            self.register_buffer(name, tensor)
        self._has_cache, self._cache_extras = True, [new.entries, new.time, new.counts]
        self.max_D_cache, self.total_cache_hash_size = new.slots.shape[1], starts[-1]

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        if self._has_cache:  # which may be inference tensors, or be shared with other rows
            self._buffers = dict(self._buffers)
            self._allocate_cache(len(self.lxu_cache_state))

    def _load_from_state_dict(
        self, state_dict: Mapping[str, Any], prefix: str, *args: Any, **kwargs: Any
    ) -> None:
        """A saved cache may have any size, and holds only copies. The module keeps its own."""
        names = ("lxu_cache_weights", *_BOOKKEEPING) if self._has_cache else ()
        own = {prefix + name: self._buffers[name] for name in names}
        state_dict = {key: own.get(key, value) for key, value in state_dict.items()}
        super()._load_from_state_dict(state_dict, prefix, *args, **kwargs)

    def _cached_plan(self) -> ServingPlan:
        return find_plans(self._tables_text, *self._options(True)).plan

    def _options(self, has_cache: bool) -> list[int]:
        """The arguments of `find_plans`, after the first."""
        options = [
            self._location,
            int(self.pooling_mode),
            self.output_dtype,
            self.row_alignment,
            self._cacheline_alignment,
            self.scale_bias_size_in_bytes,
            self.fp8_exponent_bits,
            self.fp8_exponent_bias,
        ]
        if self.uvm_size > 0:
            for place in self.weights_physical_placements:
                options.append(place if has_cache else min(place, EmbeddingLocation.MANAGED.value))
        return options

    def _placed_operands(self) -> list[Tensor] | None:
        """As `nbit_placed.split` takes them."""
        if self.uvm_size == 0:
            return None
        if not self._has_cache:
            return [self.weights_uvm]
        entries, time, counts = self._cache_extras
        return [
            self.weights_uvm,
            self.lxu_cache_weights,
            entries,
            self.lxu_cache_state,
            self.lxu_state,
            time,
            counts,
            self.cache_miss_counter if self.record_cache_metrics[0] else time[:0],
            self.table_wise_cache_miss,
            self.uvm_cache_stats if self.gather_uvm_cache_stats else time[:0],
        ]

    def _turn(self) -> contextlib.AbstractContextManager[cache.Cache]:
        plan, operands = self._cached_plan(), nbit_placed.split(self._placed_operands())[0] or ()
        placed.checked_bases(plan, self._weights(), operands)
        return placed.turn(plan, operands)

    def log(self, msg: str) -> None:
        logging.getLogger("fbgemm_jit").info("tables %s: %s", self.uuid, msg)

    def prefetch_32way(self, linear_cache_indices: Tensor) -> None:
        """Loads rows by their numbers among all cached rows, and adds to no counter."""
        expect(self._has_cache, "no table is cached, so there is no cache to fill")
        check_integers(linear_cache_indices, "linear_cache_indices", self.lxu_cache_state.device)
        if linear_cache_indices.numel() and not linear_cache_indices.is_meta:
            with self._turn() as rows:
                rows.load_rows(contiguous(linear_cache_indices, "linear_cache_indices")[0])

    prefetch_1way = prefetch_32way

    def reset_cache_states(self) -> None:
        if self._has_cache and self.weight_initialized and not self.weights_uvm.is_meta:
            with self._turn() as rows:
                rows.discard()
            self.timestep_counter.reset()

    @torch.jit.export
    def get_table_wise_cache_miss(self) -> Tensor:
        _require(self.record_cache_metrics[1], "record_tablewise_cache_miss")
        return self.table_wise_cache_miss

    def get_cache_miss_counter(self) -> Tensor:
        _require(self.record_cache_metrics[0], "record_cache_miss_counter")
        return self.cache_miss_counter

    def reset_cache_miss_counter(self) -> None:
        self.get_cache_miss_counter().zero_()

    def print_cache_miss_counter(self) -> None:
        self.log(f"the cache's miss counters are {self.get_cache_miss_counter().tolist()}")

    def get_uvm_cache_stats(self) -> Tensor:
        _require(self.gather_uvm_cache_stats, "gather_uvm_cache_stats")
        return self.uvm_cache_stats

    def reset_uvm_cache_stats(self) -> None:
        self.get_uvm_cache_stats().zero_()
        self.get_buffer("local_uvm_cache_stats").zero_()

    def print_uvm_cache_stats(self) -> None:
        self.log(f"the cache's statistics are {self.get_uvm_cache_stats().tolist()}")


def _require(is_on: bool, option: str) -> None:
    expect(is_on, f"the module keeps these counts only with {option}=True")
