"""`SSDTableBatchedEmbeddingBags`, FBGEMM's training module for key-value tables."""

import hashlib
import logging
import weakref
from typing import Any, ClassVar

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch._compile import _disable_dynamo

from fbgemm_jit import ops
from fbgemm_jit.compat.common.batches import as_vector, tables_of_features
from fbgemm_jit.compat.configs.enums import BoundsCheckMode, EmbeddingLocation, PoolingMode
from fbgemm_jit.compat.configs.key_value import BackendType, KVZCHParams
from fbgemm_jit.compat.configs.optimizer_types import OptimType
from fbgemm_jit.compat.configs.optimizers import WeightDecayMode
from fbgemm_jit.compat.configs.row_types import SparseType
from fbgemm_jit.compat.key_value import checkpoints, virtual
from fbgemm_jit.compat.key_value.eviction import Evictor
from fbgemm_jit.compat.key_value.rules import make_optimizer
from fbgemm_jit.compat.key_value.scratch import Scratch
from fbgemm_jit.compat.key_value.tensor import PartiallyMaterializedTensor
from fbgemm_jit.compat.key_value.virtual import VirtualTable
from fbgemm_jit.compat.training import variable_batches
from fbgemm_jit.compat.training.gradient_masks import limit_to_features
from fbgemm_jit.compat.training.rules import PREFIXES
from fbgemm_jit.compat.training.variable_batches import feature_totals, running_sums
from fbgemm_jit.embedding import KeyedTable, Table, TableBatchedEmbedding
from fbgemm_jit.errors import InputError

_Columns = list[Tensor] | None


class SSDTableBatchedEmbeddingBags(nn.Module):
    """Tables in the host's memory or in files, with FBGEMM's arguments and what TorchRec calls.

    With `kv_zch_params` they are *virtual*: `rows` is only a range of ids, which get rows as they
    come. TorchRec passes only the options that it finds in the signature, so all are spelled out.
    """

    epoch: Tensor
    _instances: ClassVar["weakref.WeakSet[SSDTableBatchedEmbeddingBags]"] = weakref.WeakSet()

    def __init__(
        self,
        embedding_specs: list[tuple[int, int]],
        feature_table_map: list[int] | None,
        cache_sets: int,
        ssd_storage_directory: str,
        ssd_rocksdb_shards: int = 1,
        ssd_memtable_flush_period: int = -1,
        ssd_memtable_flush_offset: int = -1,
        ssd_l0_files_per_compact: int = 4,
        ssd_rate_limit_mbps: int = 0,
        ssd_size_ratio: int = 10,
        ssd_compaction_trigger: int = 8,
        ssd_rocksdb_write_buffer_size: int = 2 << 30,
        ssd_max_write_buffer_num: int = 4,
        ssd_cache_location: EmbeddingLocation = EmbeddingLocation.MANAGED,
        ssd_uniform_init_lower: float = -0.01,
        ssd_uniform_init_upper: float = 0.01,
        ssd_block_cache_size_per_tbe: int = 0,
        weights_precision: SparseType = SparseType.FP32,
        output_dtype: SparseType = SparseType.FP32,
        optimizer: OptimType = OptimType.EXACT_ROWWISE_ADAGRAD,
        stochastic_rounding: bool = True,
        gradient_clipping: bool = False,
        max_gradient: float = 1.0,
        max_norm: float = 0.0,
        learning_rate: float = 0.01,
        eps: float = 1e-8,
        momentum: float = 0.9,
        weight_decay: float = 0.0,
        weight_decay_mode: WeightDecayMode = WeightDecayMode.NONE,
        eta: float = 0.001,
        beta1: float = 0.9,
        beta2: float = 0.999,
        counter_based_regularization: object = None,
        cowclip_regularization: object = None,
        pooling_mode: PoolingMode = PoolingMode.SUM,
        bounds_check_mode: BoundsCheckMode = BoundsCheckMode.WARNING,
        ps_hosts: object = None,
        ps_max_key_per_request: int | None = None,
        ps_client_thread_num: int | None = None,
        ps_max_local_index_length: int | None = None,
        tbe_unique_id: int = -1,
        use_passed_in_path: int = True,
        gather_ssd_cache_stats: bool | None = False,
        stats_reporter_config: object = None,
        l2_cache_size: int = 0,
        prefetch_pipeline: bool = False,
        uvm_host_mapped: bool = False,
        enable_async_update: bool = True,
        bulk_init_chunk_size: int = 0,
        lazy_bulk_init_enabled: bool = False,
        backend_type: BackendType = BackendType.SSD,
        kv_zch_params: KVZCHParams | None = None,
        enable_raw_embedding_streaming: bool = False,
        res_params: object = None,
        flushing_block_size: int = 2_000_000_000,
        table_names: list[str] | None = None,
        use_rowwise_bias_correction: bool = False,
        optimizer_state_dtypes: dict[str, SparseType] = {},  # noqa: B006
        pg: dist.ProcessGroup | None = None,
        update: str = "backward",
    ) -> None:
        super().__init__()
        params = kv_zch_params or KVZCHParams()
        params.validate()
        refused = {
            f"{backend_type!r}": backend_type not in (BackendType.SSD, BackendType.DRAM),
            "ps_hosts": ps_hosts,
            "enable_raw_embedding_streaming": enable_raw_embedding_streaming,
            "embedding_cache_mode (enable_embedding_update)": params.embedding_cache_mode,
            "enrichment_policy": params.enrichment_policy,
            "load_ckpt_without_opt": params.load_ckpt_without_opt,
            "counter_based_regularization": counter_based_regularization,
            "cowclip_regularization": cowclip_regularization,
            "optimizer_state_dtypes": {*optimizer_state_dtypes.values()} - {SparseType.FP32},
            f"update={update!r}": update != "backward",
            # TorchRec's optimizer for it seeks a second state's name in its list of shards.
            f"{optimizer!r} in TorchRec's KEY_VALUE kernel": pg is not None
            and not kv_zch_params
            and len(optimizer.state_names()) > 1,
        }
        if names := [name for name, is_asked_for in refused.items() if is_asked_for]:
            raise NotImplementedError(f"key-value tables do not support {', '.join(names)}")
        specs, dtype = embedding_specs, weights_precision.as_dtype()
        rule = make_optimizer(
            *(optimizer, bool(kv_zch_params), weight_decay_mode, max_norm, (beta1, beta2)),
            use_rowwise_bias_correction,
            lr=learning_rate,
            eps=eps,
            weight_decay=weight_decay,
        )
        row_bytes = [dim * dtype.itemsize + optimizer.state_size_nbytes(dim) for _, dim in specs]
        self._evictor = Evictor(params.eviction_policy, row_bytes)
        self.embedding_specs, self.table_names, self.optimizer = specs, table_names, optimizer
        self.feature_table_map = tables_of_features(feature_table_map, len(specs))
        self.pooling_mode, self.bounds_check_mode_int = pooling_mode, int(bounds_check_mode)
        self.weights_precision, self.output_dtype = weights_precision, output_dtype.as_int()
        self.backend_type, self.kv_zch_params = backend_type, kv_zch_params
        self.tbe_unique_id, self.prefetch_pipeline, self.step = tbe_unique_id, prefetch_pipeline, 0
        # There is no cache, but TorchRec empties it before each load.
        self.lxu_cache_weights = self.lxu_cache_state = torch.empty(0, device="cpu")
        self.bounds_check_warning = torch.zeros(1, dtype=torch.int64, device="cpu")
        self.register_buffer("epoch", torch.tensor(virtual.clock(), device="cpu"))

        first_values = ssd_uniform_init_lower, ssd_uniform_init_upper
        scratch = Scratch(ssd_storage_directory, backend_type is BackendType.SSD)
        weakref.finalize(self, scratch.remove)
        self.tables = scratch.tables = TableBatchedEmbedding(
            [
                KeyedTable(dim, init_range=first_values, path=scratch.path(t))
                if kv_zch_params
                else Table(max(rows, 1), dim, path=scratch.path(t))
                for t, (rows, dim) in enumerate(specs)
            ],
            rule,
            update="backward",
            features=self.feature_table_map,
            pooling=PoolingMode(pooling_mode).name.lower(),  # type: ignore[arg-type]
            dtype=dtype,
            output_dtype=output_dtype.as_dtype(),
            stochastic_rounding=stochastic_rounding,
            max_gradient=max_gradient if gradient_clipping else None,
            seed=_seed(table_names),
            device="cpu",
        )
        # As in the split module, since TorchRec's pipelines make a lookup before the last's update.
        self.tables._store.use(self.tables._store.replan(takes_changed_rows=True))
        for rows in () if kv_zch_params else self.split_embedding_weights()[0]:
            rows.uniform_(*first_values)
        ids = [table.ids for table in self.virtual_tables] or [range(rows) for rows, _ in specs]
        self._first_ids = [ids[t].start for t in self.feature_table_map]
        sizes = [len(ids[t]) for t in self.feature_table_map]
        self.rows_per_table = torch.tensor(sizes, device="cpu")
        self._instances.add(self)
        checkpoints.attach_to_torchrec()

    @property
    def virtual_tables(self) -> list[VirtualTable]:
        """Gives a `VirtualTable` for each table, or nothing if the tables are ordinary ones."""
        params: Any = self.kv_zch_params
        return [
            VirtualTable(
                *(self.tables, t, dim, range(*params.bucket_offsets[t]), params.bucket_sizes[t]),
                self.epoch,
            )
            for t, (_, dim) in enumerate(self.embedding_specs if params else ())
        ]

    @_disable_dynamo
    def forward(
        self,
        indices: Tensor,
        offsets: Tensor,
        weights: Tensor | None = None,
        per_sample_weights: Tensor | None = None,
        feature_requires_grad: Tensor | None = None,
        batch_size_per_feature_per_rank: list[list[int]] | None = None,
        vbe_output: Tensor | None = None,
        vbe_output_offsets: Tensor | None = None,
    ) -> Tensor:
        """Looks up a batch whose ids count from this rank's first.

        `weights` is ignored, since only policies that are refused would read it.
        """
        sizes, device = batch_size_per_feature_per_rank, indices.device
        if vbe_output is not None or vbe_output_offsets is not None:
            variable_batches.check_allocated_vbe_output(
                self.output_dtype, sizes, vbe_output, vbe_output_offsets
            )
        keys, offsets, totals = self._batch(indices, offsets, sizes)
        samples = None if self.pooling_mode == PoolingMode.NONE else per_sample_weights
        samples = None if samples is None else as_vector(samples.to("cpu", torch.float32))
        if samples is not None and samples.requires_grad and feature_requires_grad is not None:
            wanted, features = feature_requires_grad.cpu(), len(self.feature_table_map)
            samples = limit_to_features(samples, wanted, offsets, features, totals)
        self.step += 1
        if self.kv_zch_params and self.training:
            now, numbers = virtual.clock(), self.tables.hyperparameters
            self._evictor.evict_if_due(self.virtual_tables, self.step, now)
            if numbers["now"] != (age := now - int(self.epoch)):
                numbers["now"] = age
        output: Tensor = self.tables(keys, offsets, samples, batch_sizes=totals)
        self._evictor.spare_until_backward(keys, output)
        if output.requires_grad and not len(keys):  # or this rank's Adam would fall a step behind
            output.register_hook(self._count_step)
        if sizes is None:
            return output.to(device)
        dims = [self.embedding_specs[t][1] for t in self.feature_table_map]
        if vbe_output is None or vbe_output_offsets is None:
            blocks = torch.tensor(sizes, device=device).t() * torch.tensor(dims, device=device)
            vbe_output_offsets = blocks.flatten().cumsum(0).view(blocks.shape) - blocks
            vbe_output = output.new_empty(len(output), device=device)
        return variable_batches.write_blocks(
            output.to(device), sizes, dims, vbe_output, vbe_output_offsets
        )

    def prefetch(
        self,
        indices: Tensor,
        offsets: Tensor,
        weights: Tensor | None = None,
        forward_stream: torch.cuda.Stream | None = None,
        batch_size_per_feature_per_rank: list[list[int]] | None = None,
    ) -> None:
        """Has the disk read a coming batch's rows."""
        if self.backend_type is BackendType.SSD:
            keys, offsets, totals = self._batch(indices, offsets, batch_size_per_feature_per_rank)
            self.tables.prefetch(keys, offsets, batch_sizes=totals)

    def split_embedding_weights(
        self, no_snapshot: bool = True, should_flush: bool = False
    ) -> tuple[list[PartiallyMaterializedTensor], _Columns, _Columns, _Columns]:
        """Gives the rows, and of virtual tables the ids, each bucket's number of them, metadata."""
        options = bool(self.kv_zch_params), not no_snapshot
        if not self.kv_zch_params:
            specs = enumerate(self.embedding_specs)
            views = [self.tables.table_weights(t)[:rows] for t, (rows, _) in specs]
            return [PartiallyMaterializedTensor.of(v, *options) for v in views], None, None, None
        rows, all_ids, counts, metadata = [], [], [], []
        for table in self.virtual_tables:
            ids = table.keys().sort().values
            buckets = ids // table.bucket_size - table.buckets.start
            rows.append(PartiallyMaterializedTensor.of(table.weights(ids), *options))
            all_ids.append(ids[:, None])
            counts.append(buckets.bincount(minlength=len(table.buckets))[:, None])
            metadata.append(table.metadata(ids))
        return rows, all_ids, counts, metadata

    def get_optimizer_state(
        self, sorted_id_tensor: _Columns, no_snapshot: bool = True, should_flush: bool = False
    ) -> list[dict[str, Tensor]]:
        """Gives views of ordinary tables' states, or copies of those of the given global ids."""
        if tables := self.virtual_tables:
            all_ids = sorted_id_tensor or [table.keys().sort().values for table in tables]
            pairs = zip(tables, all_ids, strict=True)
            return [table.optimizer_state(ids.flatten()) for table, ids in pairs]
        return [
            {PREFIXES[name]: view[:rows] for name, view in self.tables.table_state(t).items()}
            for t, (rows, _) in enumerate(self.embedding_specs)
        ]

    def split_optimizer_states(
        self,
        sorted_id_tensor: _Columns = None,
        no_snapshot: bool = True,
        should_flush: bool = False,
    ) -> list[list[Tensor]]:
        """Gives each table's states as a list."""
        return [[*states.values()] for states in self.get_optimizer_state(sorted_id_tensor)]

    def get_learning_rate(self) -> float:
        """Gives the learning rate."""
        return self.tables.hyperparameters["lr"]

    def set_learning_rate(self, lr: float) -> None:
        """Sets the learning rate."""
        if lr != self.get_learning_rate():
            self.tables.hyperparameters["lr"] = lr

    @classmethod
    def trigger_evict_in_all_tbes(cls) -> None:
        """Makes a round of eviction in each module of this process that has a policy."""
        for module in list(cls._instances):
            module._evictor.evict(module.virtual_tables, virtual.clock())

    @classmethod
    def tbe_has_ongoing_eviction(cls) -> bool:
        """Gives False, since a round of eviction ends before the call that started it does."""
        return False

    def flush(self, force: bool = False) -> None:
        """Has nothing to do: no cache holds newer rows, and the files last only for this run."""

    def create_rocksdb_hard_link_snapshot(self) -> None:
        """Has nothing to do, since `split_embedding_weights` copies a virtual table."""

    def _apply(self, fn: Any, recurse: bool = True) -> "SSDTableBatchedEmbeddingBags":
        """Ignores moves and casts: the tables stay on the host, in `weights_precision`."""
        return self

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self._instances.add(self)

    def _batch(
        self, indices: Tensor, offsets: Tensor, sizes: list[list[int]] | None
    ) -> tuple[Tensor, Tensor, list[int] | None]:
        """Gives a checked copy on the CPU, in global ids, and a variable batch's sizes."""
        totals = None if sizes is None else feature_totals(sizes, self.pooling_mode, offsets)
        keys, offsets = (t.to("cpu", torch.int64, copy=True) for t in (indices, offsets))
        features, mode = len(self._first_ids), self.bounds_check_mode_int
        bags = running_sums(totals or [(len(offsets) - 1) // features] * features)
        repairs = int(self.bounds_check_warning)
        # No bucket would have a stray id, so the check cannot be turned off.
        mode = int(BoundsCheckMode.FATAL) if mode == BoundsCheckMode.NONE else mode
        ops.bounds_check_indices(
            *(self.rows_per_table, keys, offsets, mode, self.bounds_check_warning),
            B_offsets=None if totals is None else keys.new_tensor(bags),
            max_B=-1 if totals is None else len(offsets),
        )
        if repairs := int(self.bounds_check_warning) - repairs:
            logging.getLogger("fbgemm_jit").warning(
                "%d ids or offsets of the tables %s were out of range, and have been replaced; "
                "bring raw ids into the range of num_embeddings",
                *(repairs, self.table_names),
            )
        if len(keys) and keys.min() < 0:  # which that check lets through
            raise InputError(f"an id of the tables {self.table_names} is -1")
        starts = offsets[bags].tolist()
        for first, start, end in zip(self._first_ids, starts, starts[1:], strict=False):
            if first:
                keys[start:end] += first
        return keys, offsets, totals

    def _count_step(self, grad: Tensor) -> None:
        self.tables.step.add_(1)


def _seed(table_names: list[str] | None) -> int | None:
    """Derives a seed from torch's own and the tables' names.

    It follows `torch.manual_seed`, but not the draws since, which differ with the sharding.
    """
    if table_names is None:
        return None
    text = repr((torch.initial_seed(), table_names)).encode()
    return int.from_bytes(hashlib.blake2b(text, digest_size=7).digest(), "little")
