"""The SSD classes that TorchRec does not use. Programs may import them, but not build them."""

import enum
from typing import Any

from torch import Tensor, nn

ASSOC = 32
IS_ROCM = False

_WRITES = "duration allocate_duration cache_copy_duration lookup_cache_duration"
_LOCK = "acquire_lock_duration missing_load"
# The names of the statistics, in order, as prefixes and their endings.
_DRAM_STATISTICS = (
    ("dram_read", "duration sharding_duration cache_hit_copy_duration fill_row_storage_duration"),
    ("dram_read", f"lookup_cache_duration {_LOCK}"),
    ("dram_write", "sharing_duration"),
    ("dram_fwd_l1_eviction_write", f"{_WRITES} {_LOCK}"),
    ("dram_bwd_l1_cnflct_miss_write", f"{_WRITES} {_LOCK}"),
    ("dram_kv", "allocated_bytes actual_used_chunk_bytes num_rows read_counts"),
    ("dram_metadata_write", "sharding_total_duration total_duration allocate_avg_duration"),
    ("dram_metadata_write", "lookup_cache_avg_duration acquire_lock_avg_duration"),
    ("dram_metadata_write", "cache_miss_avg_count"),
    ("dram_read_metadata", "total_duration sharding_total_duration cache_hit_copy_avg_duration"),
    ("dram_read_metadata", "lookup_cache_total_avg_duration acquire_lock_avg_duration load_size"),
    ("dram_read", "hit_count miss_count"),
    ("enrichment", "query_count empty_count"),
)


def _statistics(title: str, *groups: tuple[str, str]) -> Any:
    names = [f"{prefix}_{ending}" for prefix, endings in groups for ending in endings.split()]
    members = {name.removeprefix("dram_").upper(): name for name in names}
    return enum.Enum(title, members, module=__name__, type=str)


DramKvPerfStat = _statistics("DramKvPerfStat", *_DRAM_STATISTICS)
DramSsdPerfStat = _statistics(
    "DramSsdPerfStat", ("ssd", "num_lookups num_hits num_writes num_ids total_rows_written")
)


def tensor_pad4(value: Tensor) -> Tensor:
    """Rounds each value up to a multiple of 4."""
    return value + -value % 4


class _Unsupported:
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        raise NotImplementedError(
            f"{type(self).__name__} is not supported. To serve SSD or key-value tables, use "
            "KVEmbeddingInference, or fbgemm_jit.QuantizedTable with a path"
        )


class SSDIntNBitTableBatchedEmbeddingBags(_Unsupported, nn.Module):
    """FBGEMM's serving module for tables on an SSD. Making one raises an error."""


class TurboSSDInferenceModule(_Unsupported, nn.Module):
    """FBGEMM's wrapper that serves tables from an SSD. Making one raises an error."""

    @classmethod
    def from_embedding_specs(cls, *args: Any, **kwargs: Any) -> "TurboSSDInferenceModule":
        """Raises the same error as the constructor."""
        return cls()


class IterData(_Unsupported):
    """What FBGEMM's SSD module keeps of one iteration. Making one raises an error."""


class KVZCHCachedData(_Unsupported):
    """What FBGEMM's SSD module keeps while it loads a checkpoint. Making one raises an error."""
