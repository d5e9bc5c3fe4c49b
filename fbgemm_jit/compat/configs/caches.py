"""The settings and the numbering of FBGEMM's cache of rows."""

import enum
import itertools
from typing import NamedTuple

from fbgemm_jit.compat.configs.enums import EmbeddingLocation

DEFAULT_ASSOC = 32


class CacheAlgorithm(enum.Enum):
    """Which row a cache evicts: the least recently or the least frequently used."""

    LRU = 0
    LFU = 1


class MultiPassPrefetchConfig(NamedTuple):
    """How FBGEMM divides a prefetch into passes. It has no effect here."""

    num_passes: int = 12
    min_splitable_pass_size: int = 6 << 20


class UVMCacheStatsIndex(enum.IntEnum):
    """The position of each count in `uvm_cache_stats`."""

    num_calls = 0
    num_requested_indices = 1
    num_unique_indices = 2
    num_unique_misses = 3
    num_conflict_unique_misses = 4
    num_conflict_misses = 5


class CacheState(NamedTuple):
    """How the rows of cached tables are numbered."""

    # Each feature's first cached row, or -1, and then the total.
    cache_hash_size_cumsum: list[int]
    # For each cached row, the last feature of its table.
    cache_index_table_map: list[int]
    total_cache_hash_size: int

    @classmethod
    def construct(
        cls,
        row_list: list[int],
        location_list: list[EmbeddingLocation],
        feature_table_map: list[int],
    ) -> "CacheState":
        """Numbers the rows of the tables that are cached."""
        is_cached = [place == EmbeddingLocation.MANAGED_CACHING for place in location_list]
        sizes = [rows * cached for rows, cached in zip(row_list, is_cached, strict=True)]
        *starts, total = itertools.accumulate(sizes, initial=0)
        last_feature = {table: feature for feature, table in enumerate(feature_table_map)}
        owners = ([last_feature.get(table, -1)] * size for table, size in enumerate(sizes))
        firsts = [starts[table] if is_cached[table] else -1 for table in feature_table_map]
        return cls([*firsts, total], list(itertools.chain.from_iterable(owners)), total)


construct_cache_state = CacheState.construct
