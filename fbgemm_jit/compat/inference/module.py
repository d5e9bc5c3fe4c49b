"""`IntNBitTableBatchedEmbeddingBagsCodegen`, FBGEMM's serving module."""

import torch
from torch import Tensor

from fbgemm_jit.compat.assertions import expect
from fbgemm_jit.compat.configs.caches import CacheAlgorithm
from fbgemm_jit.compat.configs.enums import (
    DEFAULT_SCALE_BIAS_SIZE_IN_BYTES,
    BoundsCheckMode,
    EmbeddingLocation,
    PoolingMode,
    RecordCacheMetrics,
    check_location,
    get_bounds_check_version_for_platform,
    get_new_embedding_location,
    tensor_to_device,
)
from fbgemm_jit.compat.configs.row_types import SparseType
from fbgemm_jit.compat.inference import lookup
from fbgemm_jit.compat.inference.cache import NBitCache
from fbgemm_jit.compat.inference.lookup import inputs_to_device
from fbgemm_jit.compat.inference.tables import Spec
from fbgemm_jit.embedding.operators import may_skip_dispatcher

__all__ = ["IntNBitTableBatchedEmbeddingBagsCodegen", "inputs_to_device"]

# The fields of `lookup.Call`, which TorchScript cannot compile.
_Arguments = tuple[
    Tensor, Tensor, Tensor, Tensor | None, Tensor, Tensor, Tensor, Tensor, Tensor, Tensor, Tensor,
    str, list[int], int, list[Tensor] | None,
]  # fmt: skip


class IntNBitTableBatchedEmbeddingBagsCodegen(NBitCache):
    """Quantized tables with FBGEMM's arguments, tensors and methods, and the native lookup.

    A table's spec is its name, stored rows, width, format and location.
    """

    embedding_specs: list[Spec]
    record_cache_metrics: RecordCacheMetrics

    def __init__(
        self,
        embedding_specs: list[Spec],
        feature_table_map: list[int] | None = None,
        index_remapping: list[Tensor] | None = None,
        pooling_mode: PoolingMode = PoolingMode.SUM,
        device: str | int | torch.device | None = None,
        bounds_check_mode: BoundsCheckMode = BoundsCheckMode.WARNING,
        weight_lists: list[tuple[Tensor, Tensor | None]] | None = None,
        pruning_hash_load_factor: float = 0.5,
        use_array_for_index_remapping: bool = True,
        output_dtype: SparseType = SparseType.FP16,
        cache_algorithm: CacheAlgorithm = CacheAlgorithm.LRU,
        cache_load_factor: float = 0.2,
        cache_sets: int = 0,
        cache_reserved_memory: float = 0.0,
        enforce_hbm: bool = False,
        record_cache_metrics: RecordCacheMetrics | None = None,
        gather_uvm_cache_stats: bool | None = False,
        row_alignment: int | None = None,
        fp8_exponent_bits: int | None = None,
        fp8_exponent_bias: int | None = None,
        cache_assoc: int = 32,
        scale_bias_size_in_bytes: int = DEFAULT_SCALE_BIAS_SIZE_IN_BYTES,
        cacheline_alignment: bool = True,
        uvm_host_mapped: bool = False,
        reverse_qparam: bool = False,
        feature_names_per_table: list[list[str]] | None = None,
        indices_dtype: torch.dtype = torch.int32,
    ) -> None:
        specs = embedding_specs
        features = [*range(len(specs))] if feature_table_map is None else feature_table_map
        _check_tables(specs, features, pooling_mode)
        use_cpu, device = _checked_device(specs, device)
        super().__init__(
            specs,
            features,
            device,
            (1 if use_cpu else 16) if row_alignment is None else row_alignment,
            scale_bias_size_in_bytes,
            cacheline_alignment,
            reverse_qparam,
        )
        self.use_cpu = use_cpu
        self.pooling_mode = pooling_mode
        self.output_dtype = output_dtype.as_int()
        self.bounds_check_mode_int = int(bounds_check_mode)
        self.bounds_check_version = get_bounds_check_version_for_platform()
        self.feature_names = [spec[0] for spec in specs]
        self.feature_names_per_table = feature_names_per_table
        self.cache_sets, self.cache_reserved_memory = cache_sets, cache_reserved_memory
        self.enforce_hbm, self.uvm_host_mapped = enforce_hbm, uvm_host_mapped

        self.total_D = sum(specs[table][2] for table in features)
        for name in ("int2", "int4", "int8", "fp8", "fp16", "fp32"):
            widest = max((spec[2] for spec in specs if spec[3].value == name), default=0)
            setattr(self, f"max_{name.replace('fp', 'float')}_D", widest)
        self.fp8_exponent_bits = self.fp8_exponent_bias = -1
        if any(spec[3] is SparseType.FP8 for spec in specs):
            usual = SparseType.FP8.default_config().get
            bits, bias = fp8_exponent_bits, fp8_exponent_bias
            self.fp8_exponent_bits = usual("exponent_bits") if bits is None else bits
            self.fp8_exponent_bias = usual("exponent_bias") if bias is None else bias

        for name in ("D_offsets", "rows_per_table", "bounds_check_warning", "weights_tys"):
            self.register_buffer(name, None)
        self._type_numbers = [spec[3].as_int() for spec in specs]
        self._describe_features()
        self._start_unpruned(indices_dtype)
        metrics = record_cache_metrics or RecordCacheMetrics(False, False)
        self._start_without_cache(
            cache_algorithm, cache_assoc, metrics, bool(gather_uvm_cache_stats)
        )
        self.update_cache_load_factor(cache_load_factor)
        if weight_lists:
            self.initialize_weights()
            self.assign_embedding_weights(weight_lists)
        if index_remapping:
            self.set_index_remappings(
                index_remapping, pruning_hash_load_factor, use_array_for_index_remapping
            )

    def forward(
        self, indices: Tensor, offsets: Tensor, per_sample_weights: Tensor | None = None
    ) -> Tensor:
        return self._forward_impl(indices, offsets, per_sample_weights)

    def _forward_impl(
        self, indices: Tensor, offsets: Tensor, per_sample_weights: Tensor | None = None
    ) -> Tensor:
        if not torch.jit.is_scripting():  # type: ignore[attr-defined]
            usual = lookup.try_usual_lookup(self, indices, offsets, per_sample_weights)
            if usual is not None:
                return usual
        arguments = self._arguments(indices, offsets, per_sample_weights)
        if not torch.jit.is_scripting():  # type: ignore[attr-defined]
            call = lookup.Call(*arguments)
            if may_skip_dispatcher(indices, call):
                return lookup.lookup(call)
        output: Tensor = torch.ops.fbgemm_jit.nbit_module_lookup(*arguments)
        return output

    @torch.jit.export
    def prefetch(self, indices: Tensor, offsets: Tensor) -> None:
        """Loads the rows of a coming batch, which is given as to `forward`, into the cache."""
        if not torch.jit.is_scripting():  # type: ignore[attr-defined]
            self.timestep_counter.increment()
            self.timestep_prefetch_size.increment()
        if self._has_cache:
            torch.ops.fbgemm_jit.nbit_module_prefetch(*self._arguments(indices, offsets, None))

    def _arguments(self, indices: Tensor, offsets: Tensor, factors: Tensor | None) -> _Arguments:
        hash_table, hash_offsets = self._hash_table()
        return (
            self._weights(),
            indices,
            offsets,
            factors,
            self.bounds_check_warning,
            self.rows_per_table,
            self.original_rows_per_table,
            self.index_remappings_array,
            self.index_remappings_array_offsets,
            hash_table,
            hash_offsets,
            self._tables_text,
            self._options(self._has_cache),
            self.bounds_check_mode_int,
            self._placed_operands(),
        )

    @torch.jit.export
    def get_feature_num_per_table(self) -> list[int]:
        counts: list[int] = []
        if self.feature_names_per_table is not None:
            counts = [len(names) for names in self.feature_names_per_table]
        return counts

    @torch.jit.export
    def recompute_module_buffers(self) -> None:
        """Brings the buffers to the device that `reset_weights_placements_and_offsets` named."""
        device = self.current_device
        if device.type == "meta" or device == self.weights_tys.device:
            return
        self._describe_features()
        self.index_remappings_array = tensor_to_device(self.index_remappings_array, device)
        self.index_remappings_array_offsets = tensor_to_device(
            self.index_remappings_array_offsets, device
        )
        self.index_remapping_hash_table = tensor_to_device(self.index_remapping_hash_table, device)
        self.index_remapping_hash_table_offsets = tensor_to_device(
            self.index_remapping_hash_table_offsets, device
        )
        self.original_rows_per_table = tensor_to_device(self.original_rows_per_table, device)
        self.table_wise_cache_miss = tensor_to_device(self.table_wise_cache_miss, device)
        self.lxu_cache_weights = tensor_to_device(self.lxu_cache_weights, device)
        if self.weights_uvm.device.type != device.type or self.weights_uvm.numel() == 0:
            self.weights_uvm = self._new_bytes(0)

    def move_to_device_with_cache(self, device: torch.device, cache_load_factor: float) -> None:
        """Rows take the alignment of their new device. On a GPU the factor picks the location."""
        if (device, cache_load_factor) == (self.current_device, self.cache_load_factor):
            return
        location = get_new_embedding_location(device, cache_load_factor)
        rows = None if self.current_device.type == "meta" else self.split_embedding_weights()
        pairs, pair_offsets = (tensor_to_device(part, device) for part in self._hash_table())
        self.reset_weights_placements_and_offsets(device, location.value)
        self.use_cpu, self.weight_initialized = location == EmbeddingLocation.HOST, False
        self.initialize_weights()
        if rows:
            self.assign_embedding_weights(rows)
        if len(pairs):
            self._keep_hash_table(pairs, pair_offsets)
        self.recompute_module_buffers()
        self.update_cache_load_factor(cache_load_factor)
        for name, buffer in self.named_buffers(recurse=False):
            setattr(self, name, tensor_to_device(buffer, device))

    def _describe_features(self) -> None:
        dims = self._by_feature([spec[2] for spec in self.embedding_specs])
        self.D_offsets = torch.constant_pad_nd(dims.cumsum(0), [1, 0]).int()
        self.rows_per_table = self._by_feature([spec[1] for spec in self.embedding_specs])
        self.bounds_check_warning = self._integers([0])
        self.weights_tys = self._by_feature(self._type_numbers).to(torch.uint8)


def _check_tables(specs: list[Spec], features: list[int], pooling: PoolingMode) -> None:
    if not specs or set(features) != set(range(len(specs))):
        raise AssertionError(
            f"there must be a table, and feature_table_map must name each of the {len(specs)} "
            f"tables and no other, but is {features!s:.200}"
        )
    if pooling == PoolingMode.NONE and len({spec[2] for spec in specs}) > 1:
        raise AssertionError("with PoolingMode.NONE, all tables need the same width")
    for table, (_, _, dim, kind, location) in enumerate(specs):
        check_location(location)
        expect(
            dim * kind.bit_rate() % 8 == 0,
            f"table {table}: {dim} {kind} values do not fill whole bytes",
        )


def _checked_device(
    specs: list[Spec], given: str | int | torch.device | None
) -> tuple[bool, torch.device]:
    """Also tells whether the tables are for the CPU, which a meta device leaves open."""
    on_host = {spec[4] == EmbeddingLocation.HOST for spec in specs}
    if given is None:
        given = "cpu" if True in on_host else torch.cuda.current_device()
    device = torch.device(given)
    use_cpu = True in on_host if device.type == "meta" else device.type == "cpu"
    expect(
        on_host == {use_cpu},
        f"tables are all at EmbeddingLocation.HOST on the CPU, and none is on a GPU, "
        f"but the device is {device} and they are at {sorted({s[4].name for s in specs})}",
    )
    return use_cpu, device
