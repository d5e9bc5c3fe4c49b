"""FBGEMM's module whose backward pass updates its tables. Its bases hold the methods."""

import dataclasses
import os

import torch
from torch import Tensor, nn

from fbgemm_jit import optim
from fbgemm_jit.compat.assertions import expect
from fbgemm_jit.compat.configs.caches import CacheAlgorithm, MultiPassPrefetchConfig
from fbgemm_jit.compat.configs.enums import (
    INT8_EMB_ROW_DIM_OFFSET,
    BoundsCheckMode,
    PoolingMode,
    RecordCacheMetrics,
)
from fbgemm_jit.compat.configs.optimizer_types import OptimType
from fbgemm_jit.compat.configs.optimizers import (
    CounterBasedRegularizationDefinition,
    CowClipDefinition,
    EmainplaceModeDefinition,
    EnsembleModeDefinition,
    GlobalWeightDecayDefinition,
    UserEnabledConfigDefinition,
    WeightDecayMode,
)
from fbgemm_jit.compat.configs.row_types import SparseType
from fbgemm_jit.compat.training import sweeps
from fbgemm_jit.compat.training.checks import Default, check_optimizer, is_for_cpu, own_values
from fbgemm_jit.compat.training.lookup import SplitLookup
from fbgemm_jit.compat.training.monitoring import TBEInputMultiplexerConfig, TBEStatsReporterConfig
from fbgemm_jit.compat.training.rules import OptimizerArgs
from fbgemm_jit.compat.training.split_state import Spec
from fbgemm_jit.compat.training.variable_batches import (
    check_allocated_vbe_output,
    generate_vbe_metadata,
)
from fbgemm_jit.errors import InputError

__all__ = [
    "PrefetchedInfo",
    "RESParams",
    "SplitTableBatchedEmbeddingBagsCodegen",
    "check_allocated_vbe_output",
    "generate_vbe_metadata",
]


@dataclasses.dataclass
class RESParams:
    """The settings of embedding streaming, which TorchRec fills in even when that is off."""

    res_server_port: int = 0
    res_store_shards: int = 1
    table_names: list[str] = dataclasses.field(default_factory=list)
    table_offsets: list[int] = dataclasses.field(default_factory=list)
    table_sizes: list[int] = dataclasses.field(default_factory=list)


@dataclasses.dataclass(eq=False)
class PrefetchedInfo:
    linear_unique_indices: Tensor
    linear_unique_cache_indices: Tensor
    linear_unique_indices_length: Tensor
    hash_zch_identities: Tensor | None
    hash_zch_runtime_meta: Tensor | None


class SplitTableBatchedEmbeddingBagsCodegen(SplitLookup):
    """Takes FBGEMM's arguments. `optimizer` may also be a `fbgemm_jit.optim.Optimizer`.

    Such an optimizer has its own numbers. One that is given here as well, such as `learning_rate`
    or `eps`, replaces its field of that name.
    """

    def __init__(
        self,
        embedding_specs: list[Spec],
        feature_table_map: list[int] | None = None,
        cache_algorithm: CacheAlgorithm = CacheAlgorithm.LRU,
        cache_load_factor: float = 0.2,
        cache_sets: int = 0,
        cache_reserved_memory: float = 0.0,
        cache_precision: SparseType | None = None,
        weights_precision: SparseType = SparseType.FP32,
        output_dtype: SparseType = SparseType.FP32,
        enforce_hbm: bool = False,
        optimizer: OptimType | optim.Optimizer = OptimType.EXACT_SGD,
        record_cache_metrics: RecordCacheMetrics | None = None,
        gather_uvm_cache_stats: bool | None = False,
        stochastic_rounding: bool = True,
        gradient_clipping: bool = False,
        max_gradient: float = 1.0,
        max_norm: float = Default(0.0),
        learning_rate: float = Default(0.01),
        eps: float = Default(1e-8),
        momentum: float = Default(0.9),
        weight_decay: float = Default(0.0),
        weight_decay_mode: WeightDecayMode = WeightDecayMode.NONE,
        eta: float = Default(0.001),
        beta1: float = Default(0.9),
        beta2: float = Default(0.999),
        ensemble_mode: EnsembleModeDefinition | None = None,
        emainplace_mode: EmainplaceModeDefinition | None = None,
        counter_based_regularization: CounterBasedRegularizationDefinition | None = None,
        cowclip_regularization: CowClipDefinition | None = None,
        pooling_mode: PoolingMode = PoolingMode.SUM,
        device: str | int | torch.device | None = None,
        bounds_check_mode: BoundsCheckMode = BoundsCheckMode.WARNING,
        uvm_non_rowwise_momentum: bool = False,
        use_experimental_tbe: bool = False,
        prefetch_pipeline: bool = False,
        stats_reporter_config: TBEStatsReporterConfig | None = None,
        table_names: list[str] | None = None,
        optimizer_state_dtypes: dict[str, SparseType] | None = None,
        multipass_prefetch_config: MultiPassPrefetchConfig | None = None,
        global_weight_decay: GlobalWeightDecayDefinition | None = None,
        uvm_host_mapped: bool = False,
        extra_optimizer_config: UserEnabledConfigDefinition | None = None,
        tbe_input_multiplexer_config: TBEInputMultiplexerConfig | None = None,
        embedding_table_index_type: torch.dtype = torch.int64,
        embedding_table_offset_type: torch.dtype = torch.int64,
        embedding_shard_info: list[tuple[int, int, int, int]] | None = None,
        enable_raw_embedding_streaming: bool = False,
        res_params: RESParams | None = None,
        is_qr_tbe: bool = False,
        preallocated_host_buffers: dict[str, Tensor] | None = None,
    ) -> None:
        if enable_raw_embedding_streaming:
            raise NotImplementedError("fbgemm_jit does not support raw embedding streaming")
        use_cpu = is_for_cpu(embedding_specs)
        if device is None:
            device = "cpu" if use_cpu else torch.cuda.current_device()
        super().__init__(
            [spec[:2] for spec in embedding_specs],
            *(feature_table_map, pooling_mode, weights_precision, output_dtype),
            torch.device(device),
        )
        self.embedding_specs, self.use_cpu, self.use_mtia = embedding_specs, use_cpu, False
        self.optimizer, self.weight_decay_mode = optimizer, weight_decay_mode
        self.stochastic_rounding, self.is_experimental = stochastic_rounding, use_experimental_tbe
        self.uvm_host_mapped, self.is_qr_tbe = uvm_host_mapped, is_qr_tbe
        self.enable_raw_embedding_streaming = False
        self._describe_tables(embedding_table_index_type, embedding_table_offset_type)
        self._set_bounds_mode(bounds_check_mode)

        extra = extra_optimizer_config or UserEnabledConfigDefinition()
        self.use_rowwise_bias_correction = extra.use_rowwise_bias_correction
        self.use_writeback_bwd_prehook = extra.use_writeback_bwd_prehook
        self._writeback_first_feature_only = extra.writeback_first_feature_only
        check_optimizer(
            *(optimizer, weight_decay_mode, extra),
            *(counter_based_regularization, cowclip_regularization, global_weight_decay),
        )
        numbers = {"lr": learning_rate, "max_norm": max_norm, "eps": eps, "eta": eta}
        numbers |= {"momentum": momentum, "weight_decay": weight_decay}
        numbers |= {"beta1": beta1, "beta2": beta2}
        if isinstance(optimizer, optim.Optimizer):
            self._own_values = own_values(optimizer, numbers)
            learning_rate = self._own_values.pop("lr", learning_rate)
        self.learning_rate_tensor = torch.tensor(
            float(learning_rate), dtype=torch.float32, device="cpu"
        )
        decay = global_weight_decay or GlobalWeightDecayDefinition()
        self.gwd_start_iter, self.gwd_lower_bound = decay.start_iter, decay.lower_bound
        counter = counter_based_regularization or CounterBasedRegularizationDefinition()
        cowclip = cowclip_regularization or CowClipDefinition()
        counting = counter_based_regularization or cowclip_regularization
        counting = counting if optimizer is OptimType.EXACT_ROWWISE_ADAGRAD else None
        self.optimizer_args = OptimizerArgs(
            stochastic_rounding=stochastic_rounding,
            gradient_clipping=gradient_clipping,
            max_gradient=max_gradient,
            weight_decay_mode=int(
                counting.counter_weight_decay_mode if counting else weight_decay_mode
            ),
            counter_halflife=counting.counter_halflife if counting else -1,
            adjustment_iter=counter.adjustment_iter,
            adjustment_ub=counter.adjustment_ub,
            learning_rate_mode=int(counter.learning_rate_mode),
            grad_sum_decay=int(counter.grad_sum_decay),
            tail_id_threshold=counter.tail_id_threshold.val,
            is_tail_id_thresh_ratio=int(counter.tail_id_threshold.is_ratio),
            total_hash_size=self.total_hash_size,
            weight_norm_coefficient=cowclip.weight_norm_coefficient,
            lower_bound=cowclip.lower_bound,
            regularization_mode=int(weight_decay_mode),
            use_rowwise_bias_correction=self.use_rowwise_bias_correction,
            **{name: float(value) for name, value in numbers.items() if name != "lr"},
        )

        self._enforce_hbm = enforce_hbm
        self._cache_size = cache_sets, cache_load_factor, cache_reserved_memory
        self._make_storage(
            optimizer_state_dtypes, preallocated_host_buffers or {}, uvm_non_rowwise_momentum
        )
        self._choose_sweep(ensemble_mode, emainplace_mode, counter.max_counter_update_freq)
        self._make_reports(
            table_names, stats_reporter_config, tbe_input_multiplexer_config, embedding_shard_info
        )
        self._make_cache(
            *(cache_algorithm, cache_precision or weights_precision, record_cache_metrics),
            *(gather_uvm_cache_stats, prefetch_pipeline, multipass_prefetch_config),
        )

    def _describe_tables(self, index_type: torch.dtype, offset_type: torch.dtype) -> None:
        for name, dtype in (("index", index_type), ("offset", offset_type)):
            if dtype not in (torch.int32, torch.int64):
                raise InputError(f"embedding_table_{name}_type is {dtype}, not int32 or int64")
        self.embedding_table_index_type, self.embedding_table_offset_type = index_type, offset_type
        self.dims = tuple(dim for _, dim in self._shapes)
        self.mixed_D, self.is_nobag = len(set(self.dims)) > 1, not self._is_pooled
        self._is_sparse = self.optimizer is OptimType.NONE
        expect(
            not (self.mixed_D and (self.is_nobag or self._is_sparse)),
            f"PoolingMode.NONE and OptimType.NONE need tables of one dim, not {set(self.dims)}",
        )
        features = self.feature_table_map
        expect(len(set(features)) == len(self.dims), f"a table has no feature in {features}")
        self.use_homogeneous_placements = len({spec[2] for spec in self.embedding_specs}) == 1
        self.int8_emb_row_dim_offset = INT8_EMB_ROW_DIM_OFFSET
        self.info_B_num_bits, self.info_B_mask = torch.ops.fbgemm_jit.get_infos_metadata(
            self.D_offsets, 1, len(features)
        )
        self.placeholder_autograd_tensor = nn.Parameter(
            torch.zeros(0, dtype=torch.float32, device=self.current_device)
        )
        self._add_buffer("rows_per_table", [self._shapes[table][0] for table in features])

    def _set_bounds_mode(self, given: BoundsCheckMode) -> None:
        name = BoundsCheckMode(int(os.environ.get("FBGEMM_TBE_BOUNDS_CHECK_MODE", given))).name
        self.bounds_check_version = 2 if name.startswith("V2_") else 1
        self.bounds_check_mode_int = BoundsCheckMode[name.removeprefix("V2_")].value
        self._add_buffer("bounds_check_warning", [0])

    def _choose_sweep(
        self,
        ensemble: EnsembleModeDefinition | None,
        ema: EmainplaceModeDefinition | None,
        counter_period: int,
    ) -> None:
        kind, settings = "", []
        if self.optimizer is OptimType.ENSEMBLE_ROWWISE_ADAGRAD:
            ensemble = ensemble or EnsembleModeDefinition()
            kind = "ensemble"
            settings = [getattr(ensemble, name) for name in sweeps.ENSEMBLE_SETTINGS]
        elif self.optimizer is OptimType.EMAINPLACE_ROWWISE_ADAGRAD:
            expect(not any(dim % 2 for dim in self.dims), "EMAINPLACE needs even dims to halve")
            ema = ema or EmainplaceModeDefinition()
            kind, settings = "ema", [getattr(ema, name) for name in sweeps.EMA_SETTINGS]
        elif self._has_max_counter and counter_period > 0:
            kind, settings = "counter", [counter_period]
        self._sweep, self._sweep_settings = kind, [float(value) for value in settings]
