"""FBGEMM's module whose backward pass updates its tables."""

import os
from typing import Any

import torch
from torch import Tensor, nn

from fbgemm_jit import optim
from fbgemm_jit.compat.assertions import expect
from fbgemm_jit.compat.common import cache
from fbgemm_jit.compat.common.batches import as_offsets, as_unchecked
from fbgemm_jit.compat.configs.caches import (
    DEFAULT_ASSOC,
    CacheAlgorithm,
    MultiPassPrefetchConfig,
    UVMCacheStatsIndex,
)
from fbgemm_jit.compat.configs.enums import (
    INT8_EMB_ROW_DIM_OFFSET,
    MAX_PREFETCH_DEPTH,
    BoundsCheckMode,
    ComputeDevice,
    EmbeddingLocation,
    PoolingMode,
    RecordCacheMetrics,
)
from fbgemm_jit.compat.configs.optimizer_types import OptimType
from fbgemm_jit.compat.configs.optimizers import (
    CounterBasedRegularizationDefinition,
    CowClipDefinition,
    DoesNotHavePrefix,
    EmainplaceModeDefinition,
    EnsembleModeDefinition,
    GlobalWeightDecayDefinition,
    UserEnabledConfigDefinition,
    WeightDecayMode,
)
from fbgemm_jit.compat.configs.row_types import SparseType
from fbgemm_jit.compat.configs.streaming import RESParams
from fbgemm_jit.compat.training import (
    bounds,
    buffers,
    checks,
    evictions,
    operands,
    prefetching,
    purging,
    reports,
    resuming,
    sweeps,
    updates,
    variable_batches,
)
from fbgemm_jit.compat.training.checks import Default
from fbgemm_jit.compat.training.gradient_masks import only_where, writeback_mask
from fbgemm_jit.compat.training.monitoring import (
    TBEInputInfo,
    TBEInputMultiplexerConfig,
    TBEStatsReporterConfig,
)
from fbgemm_jit.compat.training.optimizer import FusedOptimizer, make_args, narrow_dtypes
from fbgemm_jit.compat.training.scripting import in_python
from fbgemm_jit.compat.training.split_state import Spec
from fbgemm_jit.compat.training.steps import count
from fbgemm_jit.compat.training.tables import TrainedTables
from fbgemm_jit.compat.training.variable_batches import (
    VBEMetadata,
    check_allocated_vbe_output,
    generate_vbe_metadata,
)
from fbgemm_jit.embedding import operators
from fbgemm_jit.embedding.store import Inputs, Names, Options, Plan, Store, TablePlan, tensor_of
from fbgemm_jit.embedding.updates import Settings
from fbgemm_jit.errors import InputError
from fbgemm_jit.runtime.backends import CPU, backend_of
from fbgemm_jit.runtime.dispatch import may_skip_dispatcher

__all__ = [
    "SplitTableBatchedEmbeddingBagsCodegen",
    "check_allocated_vbe_output",
    "generate_vbe_metadata",
]

_WARNING, _IGNORE = BoundsCheckMode.WARNING.value, BoundsCheckMode.IGNORE.value
_UNCHECKED = BoundsCheckMode.NONE.value
_SETTABLE = "eps", "beta1", "beta2", "weight_decay", "lower_bound"


class SplitTableBatchedEmbeddingBagsCodegen(TrainedTables):
    """Embedding tables with a fused optimizer, under FBGEMM's arguments.

    `optimizer` may also be a `fbgemm_jit.optim.Optimizer`. Such an optimizer has its own numbers.
    One that is given here as well, such as `learning_rate` or `eps`, replaces its field of that
    name.

    With `update="step"`, the rows change at the step of a torch optimizer that holds the module's
    parameter, or of TorchRec's fused optimizer, from all the gradient since `zero_grad()`.
    """

    # The buffers that its methods read. buffers.py has all.
    iter: Tensor
    max_counter: Tensor
    rows_per_table: Tensor
    bounds_check_warning: Tensor
    cache_miss_counter: Tensor
    table_wise_cache_miss: Tensor
    uvm_cache_stats: Tensor
    local_uvm_cache_stats: Tensor
    weights_physical_placements: list[EmbeddingLocation]
    max_D_cache: int
    _apply_split = buffers.apply_split
    __jit_unused_properties__ = ("iter_cpu",)
    # None if the backward pass updates the rows, as it does in older pickles.
    _step_settings: Settings | None = None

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
        ar_alpha: float = Default(0.0),
        ema_beta: float = Default(0.99),
        min_shrinkage: float = Default(0.1),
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
        update: str = "backward",
    ) -> None:
        use_cpu = checks.is_for_cpu(embedding_specs)
        if device is None:
            device = "cpu" if use_cpu else torch.cuda.current_device()
        super().__init__(
            [spec[:2] for spec in embedding_specs],
            *(feature_table_map, pooling_mode, weights_precision, output_dtype),
            torch.device(device),
        )
        self.embedding_specs, self.use_cpu = embedding_specs, use_cpu
        self.use_mtia = embedding_specs[0][3] == ComputeDevice.MTIA
        self.optimizer, self.weight_decay_mode = optimizer, weight_decay_mode
        self.stochastic_rounding, self.is_experimental = stochastic_rounding, use_experimental_tbe
        self.uvm_host_mapped, self.is_qr_tbe = uvm_host_mapped, is_qr_tbe
        self.enable_raw_embedding_streaming = enable_raw_embedding_streaming
        if enable_raw_embedding_streaming:
            self.res_params = res_params or RESParams()
        self._describe_tables(embedding_table_index_type, embedding_table_offset_type)
        mode = BoundsCheckMode(int(os.getenv("FBGEMM_TBE_BOUNDS_CHECK_MODE", bounds_check_mode)))
        self.bounds_check_version = 2 if mode.name.startswith("V2_") else 1
        self.bounds_check_mode_int = BoundsCheckMode[mode.name.removeprefix("V2_")].value
        self.add_buffer("bounds_check_warning", [0])

        extra = extra_optimizer_config or UserEnabledConfigDefinition()
        self.use_rowwise_bias_correction = extra.use_rowwise_bias_correction
        self.use_writeback_bwd_prehook = extra.use_writeback_bwd_prehook
        self._writeback_first_feature_only = extra.writeback_first_feature_only
        checks.check_optimizer(
            *(optimizer, weight_decay_mode, extra),
            *(counter_based_regularization, cowclip_regularization, global_weight_decay),
        )
        self._step_settings = updates.settings_for(
            update, optimizer, self.use_writeback_bwd_prehook
        )
        numbers = {"lr": learning_rate, "max_norm": max_norm, "eps": eps, "eta": eta}
        numbers |= {"momentum": momentum, "weight_decay": weight_decay}
        numbers |= {"beta1": beta1, "beta2": beta2, "ar_alpha": ar_alpha}
        numbers |= {"ema_beta": ema_beta, "min_shrinkage": min_shrinkage}
        self._own_values: dict[str, float] = {}
        if isinstance(optimizer, optim.Optimizer):
            self._own_values = checks.own_values(optimizer, numbers)
            learning_rate = self._own_values.pop("lr", learning_rate)
        rate = float(learning_rate)
        self.learning_rate_tensor = torch.tensor(rate, dtype=torch.float32, device="cpu")
        decay = global_weight_decay or GlobalWeightDecayDefinition()
        self.gwd_start_iter, self.gwd_lower_bound = decay.start_iter, decay.lower_bound
        self.optimizer_args = make_args(
            optimizer,
            weight_decay_mode,
            counter_based_regularization,
            cowclip_regularization,
            stochastic_rounding=stochastic_rounding,
            gradient_clipping=gradient_clipping,
            max_gradient=max_gradient,
            total_hash_size=self.total_hash_size,
            use_rowwise_bias_correction=self.use_rowwise_bias_correction,
            **{name: n if n is None else float(n) for name, n in numbers.items() if name != "lr"},
        )

        self._state_dtypes = narrow_dtypes(optimizer, optimizer_state_dtypes)
        self._states_in_host = uvm_non_rowwise_momentum
        size = cache_sets, cache_load_factor, cache_reserved_memory
        self._make_store(cache.store_options(enforce_hbm, uvm_host_mapped, cache_algorithm, *size))
        tables = embedding_specs, weights_precision, preallocated_host_buffers or {}
        buffers.add_tables(self, self._optimizer, *tables)
        counter = counter_based_regularization or CounterBasedRegularizationDefinition()
        self._sweep = sweeps.choose(optimizer, ensemble_mode, emainplace_mode, self.dims)
        if self._optimizer.has_max_counter and counter.max_counter_update_freq > 0:
            self._sweep = sweeps.Sweep("counter", [counter.max_counter_update_freq])

        checks.check_replaced_methods(self, _OWN_METHODS)

        self.step = self.last_reported_step = self.detailed_mem_breakdown_report_count = 0
        self.last_reported_uvm_stats: list[float] = []
        self.max_detailed_mem_breakdown_reports = 10
        self.table_names = table_names
        self.logging_table_name = self.get_table_name_for_logging(table_names)
        self.stats_reporter = (
            stats_reporter_config.create_reporter() if stats_reporter_config else None
        )
        self.tbe_input_multiplexer = None
        if tbe_input_multiplexer_config is not None:
            shown = self._shapes, self.feature_table_map, table_names, embedding_shard_info
            self.tbe_input_multiplexer = tbe_input_multiplexer_config.create_tbe_input_multiplexer(
                tbe_info=reports.describe_tables(self.uuid, *shown)
            )

        metrics = record_cache_metrics or RecordCacheMetrics(False, False)
        passes = multipass_prefetch_config
        expect(
            not prefetch_pipeline or cache_algorithm is CacheAlgorithm.LRU,
            "prefetch_pipeline needs LRU",
        )
        expect(
            not passes or (prefetch_pipeline and min(passes) > 0 and not any(metrics)),
            "multipass_prefetch_config needs positive sizes, prefetch_pipeline and no metrics",
        )
        self.cache_algorithm, self.record_cache_metrics = cache_algorithm, metrics
        self.gather_uvm_cache_stats, self.multipass_prefetch_config = gather_uvm_cache_stats, passes
        self.prefetch_pipeline = self.lock_cache_line = prefetch_pipeline
        self.use_uniq_cache_locations_bwd = prefetch_pipeline
        self.prefetch_stream: torch.cuda.Stream | None = None
        self.bwd_wait_prefetch_timer = self.prefetch_duration_timer = None
        self.timestep, self.max_prefetch_depth = 1, MAX_PREFETCH_DEPTH
        self.timesteps_prefetched: list[int] = []
        self.lxu_cache_locations_list: list[Tensor] = []
        self.prefetched_info_list: list[object] = []
        self.uvm_cache_stats_size, self.cache_assoc = len(UVMCacheStatsIndex), DEFAULT_ASSOC
        if self._store.plan.has_cache:
            cache.check_arguments(cache_algorithm, cache_load_factor)
        layout = self._store.layout(weights_precision.as_dtype())
        buffers.add_cache(
            self, layout, cache_precision or weights_precision, metrics, gather_uvm_cache_stats
        )
        self.last_uvm_cache_print_state = torch.zeros_like(self.uvm_cache_stats)
        self._adopt()

    def forward(
        self,
        indices: Tensor,
        offsets: Tensor,
        per_sample_weights: Tensor | None = None,
        feature_requires_grad: Tensor | None = None,
        batch_size_per_feature_per_rank: list[list[int]] | None = None,
        total_unique_indices: int | None = None,
        hash_zch_identities: Tensor | None = None,
        hash_zch_runtime_meta: Tensor | None = None,
        vbe_output: Tensor | None = None,
        vbe_output_offsets: Tensor | None = None,
    ) -> Tensor:
        """Looks up a batch, whose bags are ordered by feature and then by sample."""
        wanted, sizes = feature_requires_grad, batch_size_per_feature_per_rank
        return self._look_up(
            indices, offsets, per_sample_weights, wanted, sizes, vbe_output, vbe_output_offsets
        )

    @in_python
    def _look_up(
        self,
        indices: Tensor,
        offsets: Tensor,
        samples: Tensor | None,
        feature_requires_grad: Tensor | None,
        sizes: list[list[int]] | None,
        vbe_output: Tensor | None,
        vbe_output_offsets: Tensor | None,
    ) -> Tensor:
        if type(self).prepare_inputs is not _OWN_METHODS["prepare_inputs"]:
            options = True, False, vbe_output, vbe_output_offsets
            indices, offsets, samples, _ = self.prepare_inputs(
                indices, offsets, samples, sizes, *options
            )
        is_eager, totals = may_skip_dispatcher(indices), None
        indices = indices.int() if self.embedding_table_index_type is torch.int32 else indices
        offsets = as_offsets(offsets, indices)
        if is_eager and self.bounds_check_mode_int == _UNCHECKED:
            indices, offsets, samples = as_unchecked(indices, offsets, samples)
        if sizes is not None:
            expect(not self.use_writeback_bwd_prehook, "writeback cannot take a variable batch")
            totals = variable_batches.feature_totals(sizes, self.pooling_mode, offsets)
        if vbe_output is not None or vbe_output_offsets is not None:
            check_allocated_vbe_output(self.output_dtype, sizes, vbe_output, vbe_output_offsets)

        # The lookup checks every id. On the CPU it refuses at once, so repairs can wait for that.
        repairs = self.bounds_check_mode_int in (_WARNING, _IGNORE)
        refuses_at_once = is_eager and backend_of(indices) is CPU
        may_wait = refuses_at_once and feature_requires_grad is None and not self._sweep
        is_checked = not may_wait and (repairs or bool(self._sweep))
        if is_checked:
            if torch.compiler.is_compiling():
                # A declared write would make autograd refuse any earlier lookup of this batch.
                indices, offsets = indices.clone(), offsets.clone()
            bounds.check(self, indices, offsets, totals)
        if samples is not None:
            samples = self._sample_weights(samples, feature_requires_grad, offsets, totals)

        by_rank = None
        if sizes is not None and vbe_output is None:
            by_rank = variable_batches.rank_sizes(sizes, len(self._feature_dims))
        anchor, inputs = operands.for_lookup(
            self, indices, offsets, samples, totals, by_rank, is_eager
        )
        if refuses_at_once:
            output = bounds.look_up_or_repair(self, anchor, inputs, is_checked)
        else:
            output = operators.lookup(self._store, anchor, inputs)

        if self._optimizer.counts_steps and self._step_settings is None:
            count(tensor_of(self, "iter"), is_eager)
            if self._sweep:
                count(self._sweep.host_steps, is_eager)
        if is_eager or not torch.compiler.is_compiling():
            self._note_call(indices, offsets, sizes, output)
        if self.use_writeback_bwd_prehook and output.requires_grad:
            output = only_where(self._writeback_mask(indices, offsets), output)
        if sizes is None or vbe_output is None or vbe_output_offsets is None:
            return output
        return variable_batches.write_blocks(
            output, sizes, self._feature_dims, vbe_output, vbe_output_offsets
        )

    @in_python
    def prepare_inputs(
        self,
        indices: Tensor,
        offsets: Tensor,
        per_sample_weights: Tensor | None = None,
        batch_size_per_feature_per_rank: list[list[int]] | None = None,
        force_cast_input_types: bool = True,
        prefetch_pipeline: bool = False,
        vbe_output: Tensor | None = None,
        vbe_output_offsets: Tensor | None = None,
    ) -> tuple[Tensor, Tensor, Tensor | None, VBEMetadata]:
        """Casts a batch and checks its bounds. `forward` needs neither to be done first."""
        sizes, totals, samples = batch_size_per_feature_per_rank, None, per_sample_weights
        destination = vbe_output, vbe_output_offsets
        if sizes is not None:
            totals = variable_batches.feature_totals(sizes, self.pooling_mode, offsets)
        if vbe_output is not None or vbe_output_offsets is not None:
            check_allocated_vbe_output(self.output_dtype, sizes, *destination)
        if force_cast_input_types or indices.dtype != offsets.dtype:
            indices = indices.int() if self.embedding_table_index_type is torch.int32 else indices
            offsets = offsets.to(indices.dtype)
            samples = None if samples is None else samples.float()
        bounds.check(self, indices, offsets, totals)
        dims = torch.tensor(self._feature_dims, device="cpu")
        metadata = generate_vbe_metadata(
            offsets, sizes, self.pooling_mode, dims, self.current_device, *destination
        )
        return indices, offsets, samples, metadata

    def prefetch(
        self,
        indices: Tensor,
        offsets: Tensor,
        forward_stream: torch.cuda.Stream | None = None,
        batch_size_per_feature_per_rank: list[list[int]] | None = None,
    ) -> None:
        """Checks the bounds and fills the cache. Calls take turns, so any stream may follow."""
        sizes, totals = batch_size_per_feature_per_rank, None
        indices, offsets, _, _ = self.prepare_inputs(indices, offsets, None, sizes, False)
        if self._store.cache_tensors:
            if sizes is not None:
                totals = variable_batches.feature_totals(sizes, self.pooling_mode, offsets)
            prefetching.prefetch(self, indices, offsets, totals, is_for_lookup=False)
        if not torch.compiler.is_compiling():
            self.timestep += 1
            self.timesteps_prefetched.append(self.timestep)
            if forward_stream is not None and self.prefetch_stream is None:
                self.prefetch_stream = torch.cuda.current_stream(forward_stream.device)

    def writeback_hook(self, module: object, grad: tuple[Tensor]) -> tuple[Tensor]:
        """Gives what writeback makes of the last batch's gradient. `forward` needs no hook."""
        return (grad[0].where(self._writeback_mask(*self.__dict__["_last_batch"]), 0),)

    @property
    def iter_cpu(self) -> Tensor:
        """The step count, on the CPU."""
        return self.iter.cpu()

    @in_python
    def get_learning_rate(self) -> float:
        """Gives the learning rate."""
        return self.learning_rate_tensor.item()

    @in_python
    def set_learning_rate(self, lr: float) -> None:
        """Sets the rate, which counts from the next forward pass, or in step mode the next step."""
        self._expect_optimizer("set the learning rate")
        self.learning_rate_tensor.fill_(lr)

    @in_python
    def set_optimizer_step(self, step: int) -> None:
        """Sets the step count."""
        self._expect_optimizer("set the step")
        self.iter.fill_(int(step))
        if self._sweep:
            self._sweep.host_steps.fill_(int(step))

    @in_python
    def update_hyper_parameters(self, params_dict: dict[str, float]) -> None:
        """Changes some of the optimizer's numbers, by name."""
        self._expect_optimizer("set hyperparameters")
        is_own = self._optimizer.is_own
        known = self._own_values if is_own else _SETTABLE
        for name in params_dict:
            if name != "lr" and name not in known:
                raise NotImplementedError(f"{name!r} cannot be set; there are {['lr', *known]}")
        changes: dict[str, Any] = {name: float(value) for name, value in params_dict.items()}
        if "lr" in changes:
            self.set_learning_rate(changes.pop("lr"))
        if changes and is_own:
            self._own_values = self._own_values | changes
            self._store.use(self._make_plan())
        elif changes:
            self.__dict__["gwd_lower_bound"] = changes.pop("lower_bound", self.gwd_lower_bound)
            self.optimizer_args = self.optimizer_args._replace(**changes)

    @in_python
    def split_optimizer_states(self) -> list[list[Tensor]]:
        """Gives views of each table's states. With no state, the list is empty."""
        self._expect_optimizer("show states")
        return self._optimizer.views(self, self._store.layout(self._store.weights(self).dtype))

    @in_python
    def get_optimizer_state(self) -> list[dict[str, Tensor]]:
        """Gives the same views by name, and the states that all tables share."""
        tables, optimizer = self.split_optimizer_states(), self._optimizer
        shared = {
            s.name: getattr(self, s.attribute) for s in optimizer.states if s.kind == "shared"
        }
        if optimizer.shows_step:
            shared["iter"] = self.iter
        return [dict(zip(optimizer.shown_names, views, strict=True)) | shared for views in tables]

    @in_python
    def get_optimizer_buffer(self, state: str) -> Tensor:
        """Gives one of the module's buffers by its name."""
        self._expect_optimizer("show a buffer")
        if state == "weights_uvm":
            self._store.flush_cache(self, empties=True)
        buffer = self._buffers.get(state)
        if buffer is None:
            raise InputError(f"the module has no buffer {state!r}")
        return buffer

    def get_states(self, prefix: str) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor]:
        """Gives the flat tensors of the rows or of a state, with their placements and offsets."""
        if not hasattr(self, f"{prefix}_physical_offsets"):
            raise DoesNotHavePrefix(f"the module stores no {prefix!r}")
        if prefix == "weights":
            self._store.flush_cache(self, empties=True)
        dev, host, uvm = (getattr(self, f"{prefix}_{suffix}") for suffix in ("dev", "host", "uvm"))
        places = torch.tensor(getattr(self, f"{prefix}_physical_placements"), dtype=torch.int32)
        return dev, host, uvm, places, torch.tensor(getattr(self, f"{prefix}_physical_offsets"))

    def get_all_states(self) -> list[tuple[Tensor, Tensor, Tensor, Tensor, Tensor]]:
        """Gives `get_states` of the rows, and then of each state."""
        prefixes = (state.prefix for state in self._optimizer.split_states)
        return [self.get_states(prefix) for prefix in ("weights", *prefixes)]

    @in_python
    def ema_inplace(self, emainplace_mode: dict[str, float]) -> None:
        """Updates the moving average of EMAINPLACE_ROWWISE_ADAGRAD, if that is due."""
        settings = [emainplace_mode[name] for name in sweeps.EMA_SETTINGS]
        sweeps.average("ema", settings, int(self.iter), *sweeps.tables_of(self))

    @in_python
    def ensemble_and_swap(self, ensemble_mode: dict[str, float]) -> None:
        """Averages and swaps the rows of ENSEMBLE_ROWWISE_ADAGRAD, if that is due."""
        settings = [ensemble_mode[name] for name in sweeps.ENSEMBLE_SETTINGS]
        sweeps.average("ensemble", settings, int(self.iter), *sweeps.tables_of(self))

    def reset_embedding_weight_momentum(
        self,
        pruned_indices: Tensor,
        pruned_indices_offsets: Tensor,
        logical_table_ids: Tensor,
        buffer_ids: Tensor,
    ) -> None:
        """Zeroes some rows and their sums, under EXACT_ROWWISE_ADAGRAD only.

        `logical_table_ids` names features. `buffer_ids` gives each its run of `pruned_indices`.
        """
        self._expect_optimizer("reset rows")
        # This empties the cache, since TorchRec goes on to write these rows through its views.
        tables = self.split_embedding_weights()
        if self.optimizer is not OptimType.EXACT_ROWWISE_ADAGRAD:
            return
        states, ends = self.split_optimizer_states(), pruned_indices_offsets.tolist()
        with self._store.turn(self):  # so that no other stream prefetches meanwhile
            for feature, run in zip(logical_table_ids.tolist(), buffer_ids.tolist(), strict=True):
                table = self.feature_table_map[feature]
                rows = pruned_indices[ends[run] : ends[run + 1]].to(self.current_device).long()
                tables[table].view(torch.uint8).index_fill_(0, rows, 0)
                states[table][0].index_fill_(0, rows, 0)

    @in_python
    def flush(self) -> None:
        """Writes the changed rows to their tables, and leaves them in the cache."""
        self._store.flush_cache(self)

    @in_python
    def reset_cache_states(self) -> None:
        """Empties the cache. As in FBGEMM, changes since the last `flush` may be lost."""
        with self._store.turn(self, discards=True) as held:
            self.timestep = 1 if held else self.timestep

    @in_python
    def raw_embedding_stream(self) -> None:
        """Does nothing, since only Meta's own build of FBGEMM has a server to stream to."""

    @in_python
    def get_cache_miss_counter(self) -> Tensor:
        """Gives the cache's counters of misses."""
        with self._store.turn(self):  # the counters may have been written on another stream
            return self.cache_miss_counter

    @in_python
    def get_table_wise_cache_miss(self) -> Tensor:
        """Gives the cache's misses by table."""
        with self._store.turn(self):
            return self.table_wise_cache_miss

    def get_uvm_cache_stats(self, use_local_cache: bool = False) -> Tensor:
        """Gives the cache's statistics, in the order of `UVMCacheStatsIndex`."""
        expect(bool(self.gather_uvm_cache_stats), "statistics need gather_uvm_cache_stats=True")
        with self._store.turn(self):
            return self.local_uvm_cache_stats if use_local_cache else self.uvm_cache_stats

    def reset_uvm_cache_stats(self) -> None:
        """Zeroes the cache's statistics."""
        for is_local in (False, True):
            self.get_uvm_cache_stats(is_local).zero_()

    @in_python
    def print_uvm_cache_stats(self, use_local_cache: bool = False) -> None:
        """Logs the last batch's counts, or those since the last time."""
        now = self.get_uvm_cache_stats(use_local_cache)
        counts = now.tolist()
        if not use_local_cache:
            before = self.last_uvm_cache_print_state
            counts = counts if before.is_meta else (now.cpu() - before.cpu()).tolist()
            self.last_uvm_cache_print_state = now.clone()
        self.log(", ".join(f"{stat.name} {counts[stat]}" for stat in UVMCacheStatsIndex))

    @in_python
    def should_log(self) -> bool:
        """Whether the coming step is one to log: 100, 200 and so on, then 1000, 2000 and so on."""
        digits = str(self.step + 1)
        return len(digits) > 2 and not int(digits[1:])

    get_prefetch_passes = staticmethod(prefetching.get_prefetch_passes)

    @staticmethod
    def get_table_name_for_logging(table_names: list[str] | None) -> str:
        """Gives one name for all these tables."""
        names = ["<Unknown>"] if table_names is None else sorted(set(table_names))
        return names[0] if len(names) == 1 else f"<{len(names)} tables>: {names}"

    def _inputs_for_update(self, indices: Tensor, offsets: Tensor) -> Inputs:
        return operands.for_update(self, indices, offsets)

    def _max_gradient(self) -> float:
        return self._optimizer.numbers[0]

    def _note_call(
        self, indices: Tensor, offsets: Tensor, sizes: list[list[int]] | None, output: Tensor
    ) -> None:
        """Counts a forward call, and reports it to any reporter or multiplexer."""
        # Not through attributes: nn.Module's __setattr__ is slow.
        members = self.__dict__
        members["step"] += 1
        if self.timesteps_prefetched:
            self.timesteps_prefetched.pop(0)
        else:
            members["timestep"] += 1
        if self.use_writeback_bwd_prehook:
            members["_last_batch"] = indices, offsets
        if self.stats_reporter is not None or self.tbe_input_multiplexer is not None:
            reports.report_lookup(self, TBEInputInfo(indices, offsets, sizes), output)

    def _writeback_mask(self, indices: Tensor, offsets: Tensor) -> Tensor:
        options = self.pooling_mode != PoolingMode.NONE, self._writeback_first_feature_only
        return writeback_mask(indices, offsets, self._feature_dims, *options)

    def _expect_optimizer(self, action: str) -> None:
        if self.optimizer is OptimType.NONE:
            raise NotImplementedError(f"cannot {action}: with OptimType.NONE there is no optimizer")

    def _describe_tables(self, index_type: torch.dtype, offset_type: torch.dtype) -> None:
        """Checks the tables' shapes, and sets FBGEMM's attributes that follow from them."""
        for name, dtype in (("index", index_type), ("offset", offset_type)):
            if dtype not in (torch.int32, torch.int64):
                raise InputError(f"embedding_table_{name}_type is {dtype}, not int32 or int64")
        self.embedding_table_index_type, self.embedding_table_offset_type = index_type, offset_type
        self.dims = tuple(dim for _, dim in self._shapes)
        self.mixed_D, self.is_nobag = len(set(self.dims)) > 1, self.pooling_mode == PoolingMode.NONE
        expect(
            not (self.mixed_D and (self.is_nobag or self.optimizer is OptimType.NONE)),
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
        self.add_buffer("rows_per_table", [self._shapes[table][0] for table in features])

    def _make_plan(self, **fields: Any) -> Plan:
        decay = self.gwd_start_iter, self.gwd_lower_bound
        place = "host" if self.use_cpu else "dev"
        self._optimizer = optimizer = FusedOptimizer(
            self.optimizer, self.optimizer_args, decay, self._own_values, self._state_dtypes, place
        )
        self._scalars.set_numbers(optimizer.numbers)
        is_fused = optimizer.rule is not None
        return super()._make_plan(
            tables=tuple(
                TablePlan(int(spec[1]), placement=checks.placement_of(spec, is_fused))
                for spec in self.embedding_specs
            ),
            rule=optimizer.rule,
            sparse=not is_fused,
            takes_changed_rows=is_fused,
            stochastic_rounding=is_fused and bool(self.optimizer_args.stochastic_rounding),
            states_in_host=self._states_in_host
            and any(s.kind == "element" for s in optimizer.states),
        )

    def _make_store(self, options: Options) -> None:
        plan, states = self._make_plan(), self._optimizer.states
        device = {"weights": "weights_host" if self.use_cpu else "weights_dev"}
        device |= {f"state_{state.name}": state.attribute for state in states}
        host = {"weights": "weights_uvm"}
        host |= {f"state_{s.name}": f"{s.prefix}_uvm" for s in states if s.kind == "element"}
        rows = tuple(f"weights_{suffix}" for suffix in ("dev", "host", "uvm"))
        shown = cache.BUFFERS * plan.has_cache
        names = Names(device, host if plan.uses_host else {}, "D_offsets", rows, shown)
        self._store = Store(plan, tuple((rows, rows) for rows, _ in self._shapes), names, options)

    def _adopt(self) -> None:
        super()._adopt()
        if self._step_settings and self._store.updater is None:
            self._store.updater = updates.SplitUpdater(self, self._step_settings)
        if self._store.plan.has_cache:
            purging.keep_updates_through_loads()
        if self._optimizer.hides_counts:
            resuming.attach_to_torchrec()
        if len(self.feature_table_map) > len(self.dims):
            evictions.attach_to_torchrec()
        if self._sweep:  # `iter` may have been loaded
            self._sweep.host_steps = torch.zeros(1, dtype=torch.int64, device="cpu")
        if (held := self._store.cache_tensors) and self.prefetch_pipeline:
            self.lxu_cache_locking_counter = torch.zeros_like(held.tags, dtype=torch.int32)

    def _read_checkpoint(self, entries: dict[str, Any], prefix: str, assign: bool) -> None:
        if self._store.is_placed:
            places = [self.weights_physical_placements[t] for t in self.feature_table_map]
            layout = self._store.layout(self._store.weights(self).dtype)
            checks.check_saved_places(entries, prefix, places, cache.first_rows(layout))
            if (key := "lxu_cache_locking_counter") in entries:  # whose size is the cache's
                entries[key] = self._buffers[key]

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"prefetch_stream": None}

    def _upgrade(self) -> None:
        old = self._take_state_of_version_1()
        self._sweep = sweeps.Sweep(old["_sweep"], old["_sweep_settings"]) if old["_sweep"] else None
        self._own_values = vars(self).get("_own_values", {})
        self._states_in_host = hasattr(self, "_states_in_host")
        flags = old["_enforce_hbm"], self.uvm_host_mapped
        self._make_store(cache.store_options(*flags, self.cache_algorithm, *old["_cache_size"]))


# Tells which of them a program has replaced.
_OWN_METHODS = dict(vars(SplitTableBatchedEmbeddingBagsCodegen))
