"""The n-bit module's maps from original ids to stored rows."""

import itertools

import torch
from torch import Tensor

from fbgemm_jit import ops
from fbgemm_jit.compat.assertions import expect
from fbgemm_jit.compat.configs.enums import round_up
from fbgemm_jit.compat.inference.tables import NBitTables
from fbgemm_jit.embedding.quantized.remapping import PRUNED, build_hash_table
from fbgemm_jit.errors import InputError

_SLOT_ALIGNMENT = 32


class NBitPruning(NBitTables):
    def _start_unpruned(self, indices_dtype: torch.dtype) -> None:
        self.indices_dtype = indices_dtype
        for name in ("index_remappings_array", "index_remapping_hash_table"):
            self.register_buffer(f"{name}_offsets", self._integers([]))
            self.register_buffer(name, self._integers([]).to(indices_dtype))
        self.register_buffer("original_rows_per_table", self._integers([]))
        # A hash table and its offsets. On the CPU, FBGEMM keeps them out of the `state_dict`.
        self.index_remapping_hash_table_cpu: tuple[Tensor, Tensor] | None = None

    @torch.jit.export
    def set_index_remappings_array(self, index_remapping: list[Tensor]) -> None:
        """Takes each table's stored row for each id, or -1; or None for a table not pruned."""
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
            self._drop_hash_table()

    def set_index_remappings(
        self,
        index_remapping: list[Tensor],
        pruning_hash_load_factor: float = 0.5,
        use_array_for_index_remapping: bool = True,
    ) -> None:
        if use_array_for_index_remapping:
            self.set_index_remappings_array(index_remapping)
            return
        ids = self._count_ids(index_remapping)
        self._keep_hash_table(*self._build_hash_table(index_remapping, pruning_hash_load_factor))
        self.original_rows_per_table = ids
        self.index_remappings_array = self.index_remappings_array.new_empty(0)
        self.index_remappings_array_offsets = self._integers([])

    def embedding_inplace_update_internal(
        self,
        update_table_indices: list[int],
        update_row_indices: list[int],
        update_weights: Tensor,
    ) -> None:
        """Takes original ids, and their padded rows end to end. Pruned ids are passed over."""
        expect(
            len(update_table_indices) == len(update_row_indices),
            "each row to update needs one table index and one row index",
        )
        expect(
            not self._hash_table()[0].numel(),
            "this update needs use_array_for_index_remapping=True",
        )
        tables, rows = self._integers(update_table_indices), self._integers(update_row_indices)
        specs = self.embedding_specs
        strides = self._integers([*map(self._row_stride, range(len(specs)))])[tables]
        starts = strides.cumsum(0) - strides
        if self.index_remappings_array.numel():
            rows = ops.pruned_array_lookup_from_row_idx(
                rows, tables, self.index_remappings_array, self.index_remappings_array_offsets
            )
            tables, rows, starts = (each[rows != PRUNED] for each in (tables, rows, starts))
        ops.emb_inplace_update(
            self._weights(),
            self.weights_uvm,
            self._integers(self.weights_physical_placements),
            self._integers(self.weights_physical_offsets),
            self._integers([spec[3].as_int() for spec in specs]),
            self._integers([0, *itertools.accumulate(spec[2] for spec in specs)]),
            update_weights,
            tables,
            rows,
            starts,
            self.row_alignment,
        )

    def _count_ids(self, index_remapping: list[Tensor]) -> Tensor:
        counts = [spec[1] for spec in self.embedding_specs]
        if len(index_remapping) not in (0, len(counts)):
            raise ValueError(
                f"index_remapping has {len(index_remapping)} entries for {len(counts)} tables"
            )
        for table, rows in enumerate(index_remapping):
            if rows is not None:
                counts[table] = rows.numel()
        return self._by_feature(counts)

    def _build_hash_table(self, maps: list[Tensor], load_factor: float) -> tuple[Tensor, Tensor]:
        if not 0 < load_factor <= 1:
            raise InputError(
                f"pruning_hash_load_factor must be above 0 and at most 1, not {load_factor}"
            )
        parts = [torch.empty(0, 2, dtype=self.indices_dtype, device="cpu")]
        for spec, rows in zip(self.embedding_specs, maps, strict=False):
            if rows is None:
                parts.append(parts[0])
                continue
            # Several ids may share a row, so there can be more of them than rows.
            kept = max(spec[1], int((rows != PRUNED).sum()), 1)
            slots = round_up(int(kept / load_factor), _SLOT_ALIGNMENT)
            parts.append(build_hash_table(rows.cpu(), slots, self.indices_dtype))
        return torch.cat(parts), torch.tensor([*itertools.accumulate(map(len, parts))])

    def _hash_table(self) -> tuple[Tensor, Tensor]:
        private = self.index_remapping_hash_table_cpu
        if private is not None:
            return private
        return self.index_remapping_hash_table, self.index_remapping_hash_table_offsets

    def _keep_hash_table(self, pairs: Tensor, offsets: Tensor) -> None:
        self._drop_hash_table()
        pairs, offsets = pairs.to(self.current_device), offsets.to(self.current_device)
        if self.host_size:
            self.index_remapping_hash_table_cpu = pairs, offsets
        else:
            self.index_remapping_hash_table = pairs
            self.index_remapping_hash_table_offsets = offsets

    def _drop_hash_table(self) -> None:
        self.index_remapping_hash_table_cpu = None
        self.index_remapping_hash_table = self._integers([]).to(self.indices_dtype)
        self.index_remapping_hash_table_offsets = self._integers([])
