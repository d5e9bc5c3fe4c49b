"""The settings of SSD and key-value tables. They are plain values, which any plan may hold."""

import enum
from typing import NamedTuple

from fbgemm_jit.compat.assertions import expect
from fbgemm_jit.compat.configs.enums import _Named

# The fields that each trigger mode needs.
_TRIGGERS = {
    0: (),
    1: ("eviction_step_intervals",),
    2: ("eviction_mem_threshold_gb",),
    3: (),
    4: ("training_id_eviction_trigger_count",),
    5: ("eviction_free_mem_threshold_gb", "eviction_free_mem_check_interval_batch"),
}
# The fields that each strategy needs. Its lists have an entry for each table.
_STRATEGIES = {
    0: ("ttls_in_mins",),
    1: ("counter_thresholds", "counter_decay_rates"),
    2: ("counter_thresholds", "counter_decay_rates", "ttls_in_mins"),
    3: ("l2_weight_thresholds",),
    4: ("ttls_in_mins",),
    5: (
        "feature_score_counter_decay_rates",
        "training_id_eviction_trigger_count",
        "training_id_keep_count",
        "enable_eviction_for_feature_score_eviction_policy",
        "threshold_calculation_bucket_stride",
        "threshold_calculation_bucket_num",
    ),
}


class BackendType(_Named):
    """Where a key-value table keeps its rows."""

    SSD = 0
    DRAM = 1
    PS = 2
    DRAM_SSD = 3


class EnrichmentType(enum.IntEnum):
    """A service from which FBGEMM fetches missing rows. Enrichment is refused here."""

    IGR_LASER_EMBEDDING = 0
    IGR_LASER_SID = 1
    ONEFLOW_OPENTAB_SID = 2
    ONEFLOW_FEATURE_STORE_SID = 3
    IN_MEMORY_TEST_ONLY = 4


class EnrichmentResponseFormat(enum.IntEnum):
    """The format of such a service's answers."""

    JSON = 0
    THRIFT_FLOAT = 1
    THRIFT_INT64 = 2


class EnrichmentPolicy(NamedTuple):
    """The settings of enrichment, which is refused here."""

    enrichment_type: EnrichmentType = EnrichmentType.IGR_LASER_EMBEDDING
    provider_name: str = ""
    client_id: str = ""
    enrichment_dim: int = 0
    response_format: EnrichmentResponseFormat = EnrichmentResponseFormat.JSON
    opentab_tier_name: str = ""
    opentab_payload_ids: str = ""
    opentab_payload_types: str = ""
    opentab_column_group_ids: str = ""
    opentab_vec_payload_indexes: str = ""
    opentab_timeout_ms: int = 5000
    opentab_batch_size: int = 100
    fs_tier: str = ""
    fs_caller_id: str = ""
    fs_timeout_ms: int = 5000
    fs_batch_size: int = 500
    fs_feature_group_id: int = 0
    fs_feature_group_name: str = ""
    fs_feature_name: str = ""
    laser_batch_size: int = 0


class EvictionPolicy(NamedTuple):
    """When virtual tables evict ids, and which."""

    eviction_trigger_mode: int = 0
    eviction_strategy: int = 0
    eviction_step_intervals: int | None = None
    eviction_mem_threshold_gb: int | None = None
    counter_thresholds: list[int] | None = None
    ttls_in_mins: list[int] | None = None
    counter_decay_rates: list[float] | None = None
    feature_score_counter_decay_rates: list[float] | None = None
    training_id_eviction_trigger_count: list[int] | None = None
    training_id_keep_count: list[int] | None = None
    l2_weight_thresholds: list[float] | None = None
    threshold_calculation_bucket_stride: float | None = 0.2
    threshold_calculation_bucket_num: int | None = 1_000_000
    interval_for_insufficient_eviction_s: int = 600
    interval_for_sufficient_eviction_s: int = 60
    interval_for_feature_statistics_decay_s: int = 86_400
    meta_header_lens: list[int] | None = None
    eviction_free_mem_threshold_gb: int | None = None
    eviction_free_mem_check_interval_batch: int | None = None
    enable_eviction_for_feature_score_eviction_policy: list[bool] | None = None
    enable_ssd_writeback: bool = False

    def validate(self) -> None:
        """Refuses settings that are missing or do not go together."""
        mode, strategy = self.eviction_trigger_mode, self.eviction_strategy
        expect(mode in _TRIGGERS, f"there is no eviction_trigger_mode {mode}")
        if not mode:
            return
        expect(strategy in _STRATEGIES, f"there is no eviction_strategy {strategy}")
        for name in _TRIGGERS[mode] + _STRATEGIES[strategy]:
            expect(getattr(self, name) is not None, f"this mode and strategy need {name}")
        interval = self.eviction_step_intervals or 0
        expect(mode != 1 or interval > 0, f"eviction_step_intervals is {interval}, not positive")
        needed = {name: getattr(self, name) for name in _STRATEGIES[strategy]}
        counts = {name: len(each) for name, each in needed.items() if hasattr(each, "__len__")}
        expect(len({*counts.values()}) == 1, f"these lists differ in length: {counts}")


class KVZCHParams(NamedTuple):
    """The buckets and the eviction policy of a module's virtual tables."""

    bucket_offsets: list[tuple[int, int]] | None = None
    bucket_sizes: list[int] | None = None
    enable_optimizer_offloading: bool = False
    backend_return_whole_row: bool = False
    eviction_policy: EvictionPolicy = EvictionPolicy()
    embedding_cache_mode: bool = False
    load_ckpt_without_opt: bool = False
    optimizer_type_for_st: str | None = None
    optimizer_state_dtypes_for_st: frozenset[tuple[str, int]] | None = None
    enrichment_policy: EnrichmentPolicy | None = None
    feature_score_collection_enabled: bool = False

    def validate(self) -> None:
        """Refuses settings that are missing or do not go together."""
        expect(
            len(self.bucket_offsets or ()) == len(self.bucket_sizes or ()),
            "bucket_offsets and bucket_sizes differ in length",
        )
        expect(
            self.enable_optimizer_offloading or not self.backend_return_whole_row,
            "backend_return_whole_row needs enable_optimizer_offloading",
        )
        self.eviction_policy.validate()


class KVZCHTBEConfig(NamedTuple):
    """The settings of virtual tables that TorchRec takes as a fused parameter."""

    kvzch_eviction_trigger_mode: int = 2
    eviction_free_mem_threshold_gb: int = 200
    eviction_free_mem_check_interval_batch: int = 1000
    threshold_calculation_bucket_stride: float = 0.2
    threshold_calculation_bucket_num: int | None = 1_000_000
    load_ckpt_without_opt: bool = False
    optimizer_type_for_st: str | None = None
    optimizer_state_dtypes_for_st: frozenset[tuple[str, int]] | None = None
    enrichment_policy: EnrichmentPolicy | None = None
