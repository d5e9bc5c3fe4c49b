"""`KVEmbeddingInference`, FBGEMM's serving module for virtual tables."""

import inspect
from collections.abc import Sequence
from typing import Any, NoReturn

import torch
from torch import Tensor

from fbgemm_jit.compat.assertions import expect
from fbgemm_jit.compat.common.row_sizes import rounded_row_size_in_bytes, unpadded_row_size_in_bytes
from fbgemm_jit.compat.configs.enums import PoolingMode
from fbgemm_jit.compat.configs.row_types import sparse_type_int_to_dtype
from fbgemm_jit.compat.inference.module import IntNBitTableBatchedEmbeddingBagsCodegen as Ordinary
from fbgemm_jit.compat.key_value import virtual
from fbgemm_jit.embedding import QuantizedTable, QuantizedTableBatchedEmbedding

_ORDINARY = inspect.signature(Ordinary.__init__)
_CACHE_MODE = inspect.Parameter(
    "embedding_cache_mode", inspect.Parameter.POSITIONAL_OR_KEYWORD, default=False
)
_SIGNATURE = _ORDINARY.replace(parameters=[*_ORDINARY.parameters.values(), _CACHE_MODE])
# More than so many rows can only be meant as a range of ids.
_MOST_ORDINARY_ROWS = 2**32
# FBGEMM pads the rows of its map to a multiple of so many bytes.
_ROW_ALIGNMENT = 8


class KVEmbeddingInference(Ordinary):
    """The quantized module, which after `initialize_kv_embedding_cache` serves keyed tables.

    Those start empty, and their unknown ids read as zeros. A module with a table too large for
    ordinary rows has none, and is keyed from the start.
    """

    kv_embedding_cache_initialized = False
    _ranges: Sequence[int] = ()

    def __init__(self, *args: Any, **options: Any) -> None:
        given = _SIGNATURE.bind(self, *args, **options).arguments
        given.pop(_CACHE_MODE.name, None)  # under which FBGEMM too reads unknown ids as zeros
        specs = given["embedding_specs"]
        is_range = any(spec[1] > _MOST_ORDINARY_ROWS for spec in specs)
        if is_range:
            rows = given.pop("weight_lists", None) or ()
            expect(
                all(codes.is_meta for codes, _ in rows), "such large tables take no weight_lists"
            )
            given["embedding_specs"] = [(name, 1, *rest) for name, _, *rest in specs]
        Ordinary.__init__(**given)
        self.table_sharding_offset = [0] * len(specs)
        self._ranges = [spec[1] for spec in specs] if is_range else []
        if is_range:
            self.initialize_weights()
            self.initialize_kv_embedding_cache()

    __init__.__signature__ = _SIGNATURE  # type: ignore[attr-defined]

    def initialize_kv_embedding_cache(self) -> None:
        """Puts empty keyed tables in the place of the ordinary ones, once."""
        if self.kv_embedding_cache_initialized:
            return
        expect(not self.original_rows_per_table.numel(), "keyed tables cannot be pruned")
        specs, fp8 = self.embedding_specs, dict[str, Any]()
        if self.fp8_exponent_bits > 0:
            fp8 = {name: getattr(self, name) for name in ("fp8_exponent_bits", "fp8_exponent_bias")}
        self.keyed = QuantizedTableBatchedEmbedding(
            [QuantizedTable(None, spec[2], format=spec[3].value) for spec in specs],
            features=self.feature_table_map,
            pooling=PoolingMode(self.pooling_mode).name.lower(),  # type: ignore[arg-type]
            output_dtype=sparse_type_int_to_dtype(self.output_dtype),
            device=self.current_device,
            **fp8,
        )
        # When each key was last written, in two halves, since a float32 cannot hold the seconds.
        self.written = QuantizedTableBatchedEmbedding(
            [QuantizedTable(None, 2, format="fp32")] * len(specs), device=self.current_device
        )
        self.kv_embedding_cache_initialized = True

    def _forward_impl(
        self, indices: Tensor, offsets: Tensor, per_sample_weights: Tensor | None = None
    ) -> Tensor:
        if not self.kv_embedding_cache_initialized:
            return super()._forward_impl(indices, offsets, per_sample_weights)
        device = self.keyed.weights.device
        samples = None if self.pooling_mode == PoolingMode.NONE else per_sample_weights
        samples = None if samples is None else samples.to(device, torch.float32)
        output: Tensor = self.keyed(indices.to(device), offsets.to(device), samples)
        return output

    def split_embedding_weights_with_scale_bias(
        self, split_scale_bias_mode: int = 1
    ) -> list[tuple[Tensor, Tensor | None, Tensor | None]]:
        """Gives the ordinary rows. TorchRec shards by their shape, so a range repeats one row."""
        tables: list[Any] = super().split_embedding_weights_with_scale_bias(split_scale_bias_mode)
        for t, rows in enumerate(self._ranges):
            tables[t] = tuple(None if part is None else part.expand(rows, -1) for part in tables[t])
        return tables

    def init_tbe_config(self, table_sharding_offset: list[int]) -> None:
        """Sets the global id at which each table starts here.

        Updates name global ids, and lookups local ones.
        """
        self.table_sharding_offset = table_sharding_offset

    def embedding_inplace_update(
        self,
        update_table_indices: list[int],
        update_row_indices: list[list[int]],
        update_weights: list[Tensor],
    ) -> None:
        """Adds or overwrites quantized rows in several tables."""
        updates = zip(update_table_indices, update_row_indices, update_weights, strict=True)
        for table, ids, rows in updates:
            self.embedding_inplace_update_per_table(table, self._integers(ids), rows)

    def embedding_inplace_update_per_table(
        self,
        table_id: int,
        update_row_indices: Tensor,
        update_weights: Tensor,
        inplace_update_ts_sec: int | None = None,
    ) -> None:
        """Adds or overwrites quantized rows, which may be padded to a multiple of 8 bytes."""
        self._expect_keyed()
        expect(0 <= table_id < len(self.embedding_specs), f"there is no table {table_id}")
        keys = update_row_indices.flatten().long() - self.table_sharding_offset[table_id]
        if not len(keys):
            return
        dim, kind = self.embedding_specs[table_id][2:4]
        rows = update_weights
        if rows.shape[1:] == (rounded_row_size_in_bytes(dim, kind, _ROW_ALIGNMENT),):
            rows = rows[:, : unpadded_row_size_in_bytes(dim, kind)]
        expect(rows.dtype is torch.uint8, f"update_weights must be bytes, not {rows.dtype}")
        self.keyed.update_rows(table_id, keys, rows)
        now = virtual.clock() if inplace_update_ts_sec is None else inplace_update_ts_sec
        halves = torch.tensor(divmod(now, 2**16), dtype=torch.float32, device="cpu")
        self.written.update_rows(table_id, keys, halves.expand(len(keys), 2))

    def embedding_inplace_update_internal(
        self, update_table_indices: list[int], update_row_indices: list[int], update_weights: Tensor
    ) -> None:
        """Overwrites rows of ordinary tables. It is refused once they are keyed."""
        self._expect_ordinary("embedding_inplace_update_internal")
        super().embedding_inplace_update_internal(
            update_table_indices, update_row_indices, update_weights
        )

    def assign_embedding_weights(self, q_weight_list: list[tuple[Tensor, Tensor | None]]) -> None:
        """Fills ordinary tables. It is refused once they are keyed."""
        self._expect_ordinary("assign_embedding_weights")
        super().assign_embedding_weights(q_weight_list)

    def fill_random_weights(self) -> None:
        """Makes the tables keyed, with a row of random codes for each ordinary one."""
        expect(not self._ranges, "these tables are too large to be filled")
        self.initialize_kv_embedding_cache()
        super().fill_random_weights()
        for table, (rows, _) in enumerate(self.split_embedding_weights(False)):
            size = unpadded_row_size_in_bytes(*self.embedding_specs[table][2:4])
            ids = torch.arange(len(rows)) + self.table_sharding_offset[table]
            self.embedding_inplace_update_per_table(table, ids, rows[:, :size])

    def embedding_trigger_evict(self, inplace_update_ts_sec: int) -> None:
        """Evicts the rows that were last written before that time."""
        self._expect_keyed()
        for table in range(len(self.embedding_specs)):
            keys = self.written.table_keys(table)
            high, low = self.written.table_values(table, keys).long().unbind(1)
            old = keys[high * 2**16 + low < inplace_update_ts_sec]
            self.keyed.evict(table, old)
            self.written.evict(table, old)

    def embedding_wait_evict_completion(self) -> None:
        """Has nothing to wait for: an eviction ends before its call does."""

    def log_inplace_update_stats(self) -> None:
        """Logs the number of rows in each keyed table."""
        self._expect_keyed()
        sizes = [len(self.keyed.table_keys(t)) for t in range(len(self.embedding_specs))]
        self.log(f"the keyed tables have {sizes} rows")

    def __prepare_scriptable__(self) -> NoReturn:
        raise NotImplementedError("KVEmbeddingInference cannot be scripted; run it in Python")

    def _expect_ordinary(self, method: str) -> None:
        expect(
            not self.kv_embedding_cache_initialized,
            f"{method} cannot write to keyed tables; use embedding_inplace_update_per_table",
        )

    def _expect_keyed(self) -> None:
        expect(
            self.kv_embedding_cache_initialized,
            "call initialize_kv_embedding_cache() first, which puts empty keyed tables in the "
            "place of the ordinary ones",
        )
