"""`IntNBitTableBatchedEmbeddingBagsCodegen`, FBGEMM's serving module."""

import logging
import uuid
from typing import Any

import torch
from torch import Tensor

from fbgemm_jit.compat.assertions import expect
from fbgemm_jit.compat.common import cache
from fbgemm_jit.compat.common.batches import tables_of_features
from fbgemm_jit.compat.common.row_sizes import (
    has_scale_and_bias,
    nbit_construct_split_state,
    random_quant_scaled_tensor,
    rounded_row_size_in_bytes,
    unpadded_row_size_in_bytes,
)
from fbgemm_jit.compat.configs.caches import CacheAlgorithm, UVMCacheStatsIndex
from fbgemm_jit.compat.configs.enums import (
    DEFAULT_SCALE_BIAS_SIZE_IN_BYTES,
    MAX_PREFETCH_DEPTH,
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
from fbgemm_jit.compat.inference import buffers, lookup, pruning, updates
from fbgemm_jit.compat.inference.cache import Counter
from fbgemm_jit.compat.inference.checks import Spec, check_tables, checked_device
from fbgemm_jit.compat.inference.lookup import inputs_to_device
from fbgemm_jit.compat.inference.plans import describe_tables, read_tables
from fbgemm_jit.embedding.store import Names, Store, StoredModule
from fbgemm_jit.ops.checks import vector
from fbgemm_jit.runtime.dispatch import may_skip_dispatcher
from fbgemm_jit.runtime.memory import prefer_huge_pages

__all__ = ["IntNBitTableBatchedEmbeddingBagsCodegen", "inputs_to_device"]

# The fields of `lookup.Call`, which TorchScript cannot compile.
_Arguments = tuple[
    Tensor, Tensor, Tensor, Tensor | None, Tensor, Tensor, Tensor, Tensor, Tensor, Tensor, Tensor,
    str, list[int], int, list[Tensor] | None, Tensor,
]  # fmt: skip


class IntNBitTableBatchedEmbeddingBagsCodegen(StoredModule):
    """Quantized tables with FBGEMM's arguments, tensors and methods, and the native lookup.

    A table's spec is its name, stored rows, width, format and location. TorchScript compiles the
    methods that are exported, and all that they call, so those reach the store only in Python.
    """

    embedding_specs: list[Spec]
    record_cache_metrics: RecordCacheMetrics
    table_wise_cache_miss: Tensor
    cache_miss_counter: Tensor
    uvm_cache_stats: Tensor
    lxu_cache_weights: Tensor
    lxu_cache_state: Tensor
    lxu_state: Tensor
    original_rows_per_table: Tensor
    index_remappings_array: Tensor
    index_remappings_array_offsets: Tensor
    index_remapping_hash_table: Tensor
    index_remapping_hash_table_offsets: Tensor
    __jit_ignored_attributes__ = ("_store",)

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
        features = tables_of_features(feature_table_map, len(specs))
        check_tables(specs, features, pooling_mode)
        use_cpu, device = checked_device(specs, device)
        expect(cache_assoc in (1, 32, 64), f"cache_assoc must be 1, 32 or 64, not {cache_assoc}")
        super().__init__()
        self.uuid = str(uuid.uuid4())
        self.embedding_specs, self.feature_table_map, self.current_device = specs, features, device
        self.row_alignment = (1 if use_cpu else 16) if row_alignment is None else row_alignment
        self.scale_bias_size_in_bytes = scale_bias_size_in_bytes
        self.reverse_qparam = reverse_qparam
        self.weight_initialized = self._has_cache = False
        self.weights_dev, self.weights_host, self.weights_uvm = map(self._new_bytes, (0, 0, 0))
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
        self.indices_dtype = indices_dtype
        for name in ("index_remappings_array", "index_remapping_hash_table"):
            self.register_buffer(f"{name}_offsets", self._integers([]))
            self.register_buffer(name, self._integers([]).to(indices_dtype))
        self.register_buffer("original_rows_per_table", self._integers([]))
        # A hash table and its offsets. On the CPU, FBGEMM keeps them out of the `state_dict`.
        self.index_remapping_hash_table_cpu: tuple[Tensor, Tensor] | None = None

        self.cache_algorithm, self.cache_assoc = cache_algorithm, cache_assoc
        self.record_cache_metrics = record_cache_metrics or RecordCacheMetrics(False, False)
        self.gather_uvm_cache_stats = bool(gather_uvm_cache_stats)
        self.cache_load_factor, self.max_prefetch_depth = cache_load_factor, MAX_PREFETCH_DEPTH
        self.uvm_cache_stats_size = len(UVMCacheStatsIndex)
        self.timestep_counter, self.timestep_prefetch_size = Counter(), Counter()
        self.lxu_cache_locations_list: list[Tensor] = []
        counted = len(features) * self.record_cache_metrics.record_tablewise_cache_miss
        self.register_buffer("table_wise_cache_miss", self._integers([0] * counted))
        stats = self._integers([0] * self.uvm_cache_stats_size)
        self.register_buffer("uvm_cache_stats", stats, persistent=False)
        self.register_buffer("local_uvm_cache_stats", stats.int(), persistent=False)
        self.initialize_physical_weights_placements_and_offsets(cacheline_alignment)
        self.initialize_logical_weights_placements_and_offsets()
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
        """Looks up a batch, whose bags are ordered by feature and then by sample."""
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
            if may_skip_dispatcher(*call[:4]):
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

    @torch.jit.export
    def get_feature_num_per_table(self) -> list[int]:
        """Gives each table's number of feature names."""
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
        """Moves the tables to a device, where rows take its alignment.

        On a GPU, `cache_load_factor` picks the location.
        """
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
            pruning.keep_hash_table(self, pairs, pair_offsets)
        self.recompute_module_buffers()
        self.update_cache_load_factor(cache_load_factor)
        for name, buffer in self.named_buffers(recurse=False):
            setattr(self, name, tensor_to_device(buffer, device))

    def initialize_physical_weights_placements_and_offsets(
        self, cacheline_alignment: bool = True
    ) -> None:
        """Lays the tables out, by their specs."""
        for spec in self.embedding_specs:
            check_location(spec[4].value)
        self.dev_size, self.host_size, self.uvm_size, places, starts = nbit_construct_split_state(
            self.embedding_specs,
            True,
            self.row_alignment,
            self.scale_bias_size_in_bytes,
            cacheline_alignment,
        )
        self.weights_physical_placements = [place.value for place in places]
        self.weights_physical_offsets = starts
        self._location, self._cacheline_alignment = places[0].value, int(cacheline_alignment)
        self._is_managed = self.uvm_size > 0
        if not torch.jit.is_scripting():  # type: ignore[attr-defined]
            self._tables_text = describe_tables(self.embedding_specs, self.feature_table_map)
            self._make_store()

    def initialize_logical_weights_placements_and_offsets(self) -> None:
        """Gives each feature the placement and the offset of its table."""
        self.weights_offsets = self._by_feature(self.weights_physical_offsets)
        self.weights_placements = self._by_feature(self.weights_physical_placements).int()

    def reset_embedding_spec_location(
        self, device: torch.device, target_location: EmbeddingLocation
    ) -> None:
        """Changes the device, and the location in each table's spec."""
        check_location(target_location.value)
        self.embedding_specs = [
            (name, rows, dim, kind, target_location)
            for name, rows, dim, kind, _ in self.embedding_specs
        ]
        self.row_alignment = 1 if target_location == EmbeddingLocation.HOST else 16
        self.current_device = device
        self._has_cache = False

    @torch.jit.export
    def reset_weights_placements_and_offsets(self, device: torch.device, location: int) -> None:
        """Lays the tables out for another device, with no cache, and moves no rows."""
        check_location(location)
        places = [
            EmbeddingLocation.DEVICE,
            EmbeddingLocation.MANAGED,
            EmbeddingLocation.MANAGED_CACHING,
            EmbeddingLocation.HOST,
        ]
        self.reset_embedding_spec_location(device, places[location])
        self.initialize_physical_weights_placements_and_offsets()
        self.initialize_logical_weights_placements_and_offsets()

    @torch.jit.export
    def initialize_weights(self) -> None:
        """Allocates the rows, as zeros, unless that has been done."""
        if not self.weight_initialized:
            if self.uvm_size > 0 and self.use_cpu and self.current_device.type == "cpu":
                raise AssertionError("MANAGED and MANAGED_CACHING tables need a GPU")
            self.weights_dev = self._new_bytes(self.dev_size)
            self.weights_uvm = self._new_uvm(self.uvm_size)
            self.weights_host = self._new_bytes(self.host_size)
            self.weight_initialized = True
            if not torch.jit.is_scripting():  # type: ignore[attr-defined]
                self._adopt()

    def fill_random_weights(self) -> None:
        """Draws the codes, and leaves each row's scale and bias as they are."""
        self.initialize_weights()
        for codes, _ in self.split_embedding_weights():
            random_quant_scaled_tensor(codes.shape, codes.device, codes)

    def assign_embedding_weights(self, q_weight_list: list[tuple[Tensor, Tensor | None]]) -> None:
        """Copies each table's codes, and its scales and biases."""
        targets = self.split_embedding_weights()
        if [pair[1] is None for pair in q_weight_list] != [pair[1] is None for pair in targets]:
            raise AssertionError(
                f"each of the {len(targets)} tables needs a pair of its codes and its scales and "
                "biases, which are None for floating-point rows and for no others"
            )
        with self._store.version.writing(self._weights()):
            for target, source in zip(targets, q_weight_list, strict=True):
                target[0].copy_(source[0])
                if target[1] is not None and source[1] is not None:
                    target[1].copy_(source[1])

    @torch.jit.export
    def split_embedding_weights_with_scale_bias(
        self, split_scale_bias_mode: int = 1
    ) -> list[tuple[Tensor, Tensor | None, Tensor | None]]:
        """Gives views, by mode: 0, padded rows; 1, codes and the rest; 2, codes, scale, bias."""
        views: list[tuple[Tensor, Tensor | None, Tensor | None]] = []
        extra = self.scale_bias_size_in_bytes
        if not torch.jit.is_scripting():  # type: ignore[attr-defined]
            self._store.flush_cache(self, empties=True)
        for table, (_, _, dim, kind, _) in enumerate(self.embedding_specs):
            rows, size = self._padded_rows(table), unpadded_row_size_in_bytes(dim, kind, extra)
            if split_scale_bias_mode not in (1, 2):
                views.append((rows, None, None))
            elif not has_scale_and_bias(kind):
                views.append((rows[:, :size], None, None))
            else:
                codes = rows.narrow(1, 0 if self.reverse_qparam else extra, size - extra)
                scaling = rows.narrow(1, size - extra if self.reverse_qparam else 0, extra)
                if split_scale_bias_mode == 1:
                    views.append((codes, scaling, None))
                else:
                    scale, bias = torch.ops.fbgemm_jit.view_as_float16(scaling).chunk(2, 1)
                    views.append((codes, scale, bias))
        return views

    @torch.jit.export
    def split_embedding_weights(
        self, split_scale_shifts: bool = True
    ) -> list[tuple[Tensor, Tensor | None]]:
        """Gives views of each table's rows, and if asked, of their scaling apart."""
        views = self.split_embedding_weights_with_scale_bias(int(split_scale_shifts))
        return [(codes, scaling) for codes, scaling, _ in views]

    @torch.jit.export
    def embedding_inplace_update(
        self,
        update_table_indices: list[int],
        update_row_indices: list[list[int]],
        update_weights: list[Tensor],
    ) -> None:
        """Overwrites stored rows, whatever ids the pruning gives them."""
        if not torch.jit.is_scripting():  # type: ignore[attr-defined]
            with self._store.version.writing(self._weights()):
                return self._scatter(update_table_indices, update_row_indices, update_weights)
        return self._scatter(update_table_indices, update_row_indices, update_weights)

    @torch.jit.export
    def set_index_remappings_array(self, index_remapping: list[Tensor]) -> None:
        """Sets each table's array that maps an id to its stored row, or to -1.

        A table that is not pruned has None.
        """
        self.original_rows_per_table = self._count_ids(index_remapping)
        maps, ends = [self._integers([]).to(self.indices_dtype)], [0]
        for rows in index_remapping:
            size = 0
            if rows is not None:
                maps.append(rows.to(self.current_device, self.indices_dtype))
                size = rows.numel()
            ends.append(ends[-1] + size)
        self.index_remappings_array = torch.cat(maps)
        self.index_remappings_array_offsets = self._integers(ends)
        if not torch.jit.is_scripting():  # type: ignore[attr-defined]
            pruning.drop_hash_table(self)

    def set_index_remappings(
        self,
        index_remapping: list[Tensor],
        pruning_hash_load_factor: float = 0.5,
        use_array_for_index_remapping: bool = True,
    ) -> None:
        """Sets the maps from ids to stored rows, as arrays or as hash tables."""
        if use_array_for_index_remapping:
            self.set_index_remappings_array(index_remapping)
            return
        ids = self._count_ids(index_remapping)
        stored, load_factor = [spec[1] for spec in self.embedding_specs], pruning_hash_load_factor
        pruning.keep_hash_table(
            self, *pruning.hash_table_of(index_remapping, stored, load_factor, self.indices_dtype)
        )
        self.original_rows_per_table = ids
        self.index_remappings_array = self.index_remappings_array.new_empty(0)
        self.index_remappings_array_offsets = self._integers([])

    def embedding_inplace_update_internal(
        self,
        update_table_indices: list[int],
        update_row_indices: list[int],
        update_weights: Tensor,
    ) -> None:
        """Overwrites rows, given their original ids and their padded bytes end to end.

        Pruned ids are ignored.
        """
        updates.write_by_id(self, update_table_indices, update_row_indices, update_weights)

    def update_cache_load_factor(self, cache_load_factor: float = 0.2) -> None:
        """Makes a new, empty cache. `cache_sets`, if it was given, fixes its size."""
        buffers.add_cache(self, cache_load_factor)
        self._make_store()

    def log(self, msg: str) -> None:
        """Logs a message about these tables, at the level INFO."""
        logging.getLogger("fbgemm_jit").info("tables %s: %s", self.uuid, msg)

    def prefetch_32way(self, linear_cache_indices: Tensor) -> None:
        """Loads rows by their numbers among all cached rows, and adds to no counter."""
        expect(self._has_cache, "no table is cached, so there is no cache to fill")
        numbers = vector("linear_cache_indices", linear_cache_indices, self.lxu_cache_state.device)
        with self._store.turn(self) as rows:
            if rows and numbers.numel():
                rows.load_rows(numbers)

    prefetch_1way = prefetch_32way

    def reset_cache_states(self) -> None:
        """Empties the cache."""
        with self._store.turn(self, discards=True) as rows:
            if rows:
                self.timestep_counter.reset()

    @torch.jit.export
    def get_table_wise_cache_miss(self) -> Tensor:
        """Gives the cache's misses by table."""
        _require(self.record_cache_metrics[1], "record_tablewise_cache_miss")
        return self.table_wise_cache_miss

    def get_cache_miss_counter(self) -> Tensor:
        """Gives the cache's counters of misses."""
        _require(self.record_cache_metrics[0], "record_cache_miss_counter")
        return self.cache_miss_counter

    def reset_cache_miss_counter(self) -> None:
        """Zeroes the cache's counters of misses."""
        self.get_cache_miss_counter().zero_()

    def print_cache_miss_counter(self) -> None:
        """Logs the cache's counters of misses."""
        self.log(f"the cache's miss counters are {self.get_cache_miss_counter().tolist()}")

    def get_uvm_cache_stats(self) -> Tensor:
        """Gives the cache's statistics, in the order of `UVMCacheStatsIndex`."""
        _require(self.gather_uvm_cache_stats, "gather_uvm_cache_stats")
        return self.uvm_cache_stats

    def reset_uvm_cache_stats(self) -> None:
        """Zeroes the cache's statistics."""
        self.get_uvm_cache_stats().zero_()
        self.get_buffer("local_uvm_cache_stats").zero_()

    def print_uvm_cache_stats(self) -> None:
        """Logs the cache's statistics."""
        self.log(f"the cache's statistics are {self.get_uvm_cache_stats().tolist()}")

    def _arguments(self, indices: Tensor, offsets: Tensor, samples: Tensor | None) -> _Arguments:
        """Gives the fields of `lookup.Call` for a batch."""
        hash_table, hash_offsets = self._hash_table()
        return (
            self._weights(),
            indices,
            offsets,
            samples,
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
            self._handle,
        )

    def _make_store(self) -> None:
        plan, _ = read_tables(self._tables_text, self._options(self._has_cache))
        size = self.cache_sets, self.cache_load_factor, self.cache_reserved_memory, self.cache_assoc
        options = cache.store_options(
            self.enforce_hbm, self.uvm_host_mapped, self.cache_algorithm, *size
        )
        rows = "weights_host" if self._location == EmbeddingLocation.HOST else "weights_dev"
        shown = cache.BUFFERS * plan.has_cache
        names = Names({"weights": rows}, {"weights": "weights_uvm"}, "D_offsets", cache=shown)
        sizes = tuple((int(spec[1]), int(spec[1])) for spec in self.embedding_specs)
        # The old cache goes first, to leave its room to the new one.
        self._store, self._cache_extras = Store(plan, sizes, names, options), list[Tensor]()
        self._adopt()

    def _adopt(self) -> None:
        """Shows the store's tensors to TorchScript, and the cache's numbering to operators."""
        store = self._store
        store.adopt(self)
        self._handle, held = store.handle, store.cache_tensors
        if held is None:
            self._cache_extras = [store.handle] * 3  # TorchScript cannot type an empty list
        elif not self._cache_extras or self._cache_extras[0] is not held.entries:
            self._cache_extras = [held.entries, held.time, held.counts]
            buffers.number_cache(self, held)

    def _read_checkpoint(self, entries: dict[str, Any], prefix: str, assign: bool) -> None:
        if self._has_cache:  # a saved cache may have any size
            entries.update(
                {name: self._buffers[name] for name in buffers.BOOKKEEPING if name in entries}
            )

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"_handle": None, "_cache_extras": []}

    def _upgrade(self) -> None:
        self.initialize_physical_weights_placements_and_offsets(bool(self._cacheline_alignment))

    def _scatter(self, tables: list[int], rows: list[list[int]], values: list[Tensor]) -> None:
        for i, table in enumerate(tables):
            if len(rows[i]) > 0:
                places = torch.tensor(rows[i], device=self.current_device)[:, None]
                self._padded_rows(table).scatter_(0, places.expand_as(values[i]), values[i])

    def _options(self, has_cache: bool) -> list[int]:
        """Lists the settings that `plans` reads."""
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
        if self._is_managed:
            for place in self.weights_physical_placements:
                options.append(place if has_cache else min(place, EmbeddingLocation.MANAGED.value))
        return options

    def _placed_operands(self) -> list[Tensor] | None:
        """Gives the tensors for the field `placed` of `lookup.Call`."""
        if not self._is_managed:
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

    def _count_ids(self, index_remapping: list[Tensor]) -> Tensor:
        """Gives each feature's number of ids before pruning."""
        counts = [spec[1] for spec in self.embedding_specs]
        if len(index_remapping) not in (0, len(counts)):
            raise ValueError(
                f"index_remapping has {len(index_remapping)} entries for {len(counts)} tables"
            )
        for table, rows in enumerate(index_remapping):
            if rows is not None:
                counts[table] = rows.numel()
        return self._by_feature(counts)

    def _hash_table(self) -> tuple[Tensor, Tensor]:
        private = self.index_remapping_hash_table_cpu
        if private is not None:
            return private
        return self.index_remapping_hash_table, self.index_remapping_hash_table_offsets

    def _weights(self) -> Tensor:
        if not self.weight_initialized:
            raise AssertionError(
                "the tables have no rows yet; pass weight_lists, or call initialize_weights()"
            )
        is_on_host = self._location == EmbeddingLocation.HOST.value
        return self.weights_host if is_on_host else self.weights_dev

    def _row_stride(self, table: int) -> int:
        _, _, dim, kind, _ = self.embedding_specs[table]
        return rounded_row_size_in_bytes(
            dim, kind, self.row_alignment, self.scale_bias_size_in_bytes
        )

    def _padded_rows(self, table: int) -> Tensor:
        rows, stride = self.embedding_specs[table][1], self._row_stride(table)
        start = self.weights_physical_offsets[table]
        weights, place = self._weights(), self.weights_physical_placements[table]
        if place in (EmbeddingLocation.MANAGED.value, EmbeddingLocation.MANAGED_CACHING.value):
            weights = self.weights_uvm
        return weights.detach().narrow(0, start, rows * stride).view(rows, stride)

    def _new_uvm(self, size: int) -> Tensor:
        uvm: Tensor = self._new_bytes(size if self.enforce_hbm else 0)
        if size > uvm.numel():
            uvm = torch.ops.fbgemm_jit.new_unified_tensor(uvm, [size], self.uvm_host_mapped)
        return uvm

    def _new_bytes(self, size: int) -> Tensor:
        weights = torch.empty(size, dtype=torch.uint8, device=self.current_device)
        if not torch.jit.is_scripting():  # type: ignore[attr-defined]
            prefer_huge_pages(weights)
        return weights.zero_()

    def _integers(self, values: list[int]) -> Tensor:
        return torch.tensor(values, dtype=torch.int64, device=self.current_device)

    def _by_feature(self, by_table: list[int]) -> Tensor:
        return self._integers([by_table[table] for table in self.feature_table_map])

    def _describe_features(self) -> None:
        dims = self._by_feature([spec[2] for spec in self.embedding_specs])
        self.D_offsets = torch.constant_pad_nd(dims.cumsum(0), [1, 0]).int()
        self.rows_per_table = self._by_feature([spec[1] for spec in self.embedding_specs])
        self.bounds_check_warning = self._integers([0])
        self.weights_tys = self._by_feature(self._type_numbers).to(torch.uint8)


def _require(is_on: bool, option: str) -> None:
    expect(is_on, f"the module keeps these counts only with {option}=True")
