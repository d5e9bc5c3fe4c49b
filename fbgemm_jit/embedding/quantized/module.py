"""`QuantizedTableBatchedEmbedding`, the serving module."""

import dataclasses
import os
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Literal

import torch
from torch import Tensor

from fbgemm_jit.embedding import version1
from fbgemm_jit.embedding.checkpoint import FP8_KEY, checked_alignment, takes_fp8_exponent
from fbgemm_jit.embedding.checks import check_ids, checked_vector
from fbgemm_jit.embedding.feature import Features
from fbgemm_jit.embedding.native import NativeModule
from fbgemm_jit.embedding.quantized import deltas, keyed, rows, writes
from fbgemm_jit.embedding.quantized.table import QuantizedTable
from fbgemm_jit.embedding.store import DTYPE_NAMES, Plan, float_chunks, row_chunks, served_file
from fbgemm_jit.embedding.store.loading import check_entries
from fbgemm_jit.embedding.store.magnitudes import Magnitudes
from fbgemm_jit.embedding.store.options import CachePolicy, HostMemory
from fbgemm_jit.embedding.store.plan import Pooling, Remapping
from fbgemm_jit.embedding.store.remapping import build_map
from fbgemm_jit.embedding.store.tensors import is_plain, made_usable
from fbgemm_jit.embedding.table import absolute_path, plan_fields, store_options
from fbgemm_jit.errors import InputError
from fbgemm_jit.runtime.backends import backend_of
from fbgemm_jit.runtime.memory import checked_address

_OUTPUTS: dict[object, str] = dict(
    [*DTYPE_NAMES.items(), (torch.uint8, "uint8"), ("stored", "stored")]
)
# FBGEMM's.
_TABLE_ALIGNMENT = 128


class QuantizedTableBatchedEmbedding(NativeModule):
    """Embedding tables in small formats, looked up in one call. They have no gradient.

    A pruned id or an unknown key adds nothing. Rows start as zeros, all ids of a pruned table as
    pruned, and a keyed table with no keys.
    `fbgemm_jit.quantize` makes one of these from trained tables.

    Args:
        tables: the tables, each a `QuantizedTable`.
        features: the table of each feature, by position or name. By default, each table in turn.
            A dict gives the features names, for calls by name, and may hold `Feature`s.
        pooling: "sum", "mean" or "max" over each bag, or "none" for a row per id.
        output_dtype: float32, float16 or bfloat16; uint8, for 8-bit codes that are followed by a
            scale and a bias; or "stored", for each id's row as the table holds it.
        remapping: how pruned tables find their rows: an "array" over all ids, or a "hash" table
            of the kept ones.
        row_alignment: rows are padded to a multiple of so many bytes. By default 1 on the CPU and
            16 on a GPU, and moving the module changes it.
        fp8_exponent_bits: of the "fp8" tables.
        fp8_exponent_bias: of the "fp8" tables. By default, that of their files or of the
            checkpoint that is loaded, and until then 7. `quantize` chooses it from the rows.
        bad_ids: "raise" on an id outside its table, or "skip" it as if it were pruned.
        cache_rows: the size of the one cache of all "cached" tables. By default, a fifth of them.
        cache_policy: evicts the least recently used row, "lru", or the least frequently, "lfu".
        host_memory: whether a GPU's host tables are pinned and "mapped", or "managed" by CUDA.
    """

    remapping: Tensor
    fp8_exponent: Tensor
    delta_position: Tensor

    def __init__(
        self,
        tables: Sequence[QuantizedTable],
        *,
        features: Features | None = None,
        pooling: Pooling = "sum",
        output_dtype: torch.dtype | Literal["stored"] = torch.float32,
        remapping: Remapping = "array",
        row_alignment: int | None = None,
        fp8_exponent_bits: int = 4,
        fp8_exponent_bias: int | None = None,
        bad_ids: Literal["raise", "skip"] = "raise",
        device: torch.device | str | None = None,
        cache_rows: int | None = None,
        cache_policy: CachePolicy = "lru",
        host_memory: HostMemory = "mapped",
    ) -> None:
        super().__init__()
        if not isinstance(output_dtype, torch.dtype | str) or output_dtype not in _OUTPUTS:
            raise InputError(
                "output_dtype must be torch.float32, float16, bfloat16 or uint8, or 'stored', "
                f"not {output_dtype!r}"
            )
        usual = backend_of(torch.empty(0, device=device)).row_alignment
        plan = Plan(
            **plan_fields(tables, (QuantizedTable,), features, pooling, bad_ids),
            output=_OUTPUTS[output_dtype],
            row_alignment=usual if row_alignment is None else checked_alignment(row_alignment),
            table_alignment=_TABLE_ALIGNMENT,
            remapping=remapping,
            fp8_exponent_bits=fp8_exponent_bits,
            fp8_exponent_bias=7 if fp8_exponent_bias is None else fp8_exponent_bias,
        )
        options = store_options(
            cache_rows,
            cache_policy,
            host_memory,
            aligns_by_device=row_alignment is None,
            takes_fp8_bias=fp8_exponent_bias is None and plan.has_fp8,
        )
        self._allocate(tables, plan, options, torch.uint8, device)
        self._store.open_files(self)
        self._adopt()

    def table_values(
        self, table: int | str, ids: Tensor | None = None, *, differentiable: bool = False
    ) -> Tensor:
        """Gives the row of each id, or of `ids`, in a new float32 tensor.

        A pruned id and an unknown key have zeros. A keyed table's ids are its `table_keys`. The
        values have no gradient: `differentiable` only lets a trained model's code run unchanged.
        """
        if differentiable and isinstance(ids, Tensor):
            return self.table_values(table, ids.flatten()).view(
                *ids.shape, self._tables[self._position(table)].dim
            )
        store, position = self._store, self._position(table)
        if ids is not None:
            ids = self._checked_ids(position, ids)
        with store.version.without_writes():
            plan, stored = self._plan_of_rows(), writes.stored_rows(self, position)
            spec, device = plan.tables[position], self.weights.device
            ids = self.table_keys(position) if ids is None and spec.keys else ids
            if ids is None and not spec.is_pruned:
                return rows.decode(plan, position, stored)
            ids = torch.arange(store.sizes[position][0], device=device) if ids is None else ids
            values = stored.new_zeros(len(ids), spec.dim, dtype=torch.float32)
            for chunk in float_chunks(0 if values.is_meta else len(ids), spec.dim):
                part = ids[chunk].to(device, torch.int64)
                found = writes.rows_of(self, position, part).to(stored.device)
                # A lookup also takes a damaged entry for a pruned id.
                is_kept = (found >= 0) & (found < len(stored))
                values[chunk][is_kept] = rows.decode(plan, position, stored[found[is_kept]])
            return values

    def table_keys(self, table: int | str) -> Tensor:
        """Gives the keys of a keyed table, in ascending order."""
        position = self._keyed_table(table)
        with self._store.version.without_writes():
            return keyed.of(self, position).entries()[0]

    def update_rows(self, table: int | str, ids: Tensor, values: Tensor) -> None:
        """Overwrites the rows of `ids`. A lookup on another thread sees all of them, or none.

        `values` are floats, `[len(ids), dim]`, or uint8 rows in the table's format, on any device.
        Of an id that is repeated the last row counts. Pruned ids are passed over, and a keyed
        table adds the keys that it lacks.
        """
        position, seen = self._writable_table(table), Magnitudes()
        ids, values = self._checked_update(position, ids, values)
        plan = self._plan_of_rows()
        write = writes.prepare(self, plan, position, ids, values, seen)
        writes.check_magnitudes(self, plan, position, seen)
        writes.commit(self, plan, [write])

    def evict(self, table: int | str, keys: Tensor) -> int:
        """Removes keys from a keyed table, and returns how many of them it had."""
        position, plan = self._writable_table(self._keyed_table(table)), self._store.plan
        keys = keyed.checked_keys(keys).to(self.weights.device, torch.int64).unique()
        no_rows = keys.new_empty(0, plan.tables[position].row_bytes, dtype=torch.uint8)
        with self._store.version.without_writes():
            if len(keys := keys[writes.rows_of(self, position, keys) >= 0]):
                write = writes.Write(position, keys[:0], no_rows, keys)
                writes.commit(self, self._plan_of_rows(), [write])
        return len(keys)

    def apply_delta(self, delta: Mapping[str, Tensor]) -> None:
        """Applies the trainer's next `take_delta()`.

        Another thread's lookup sees all, or none.

        The rows are then those that `quantize` would give. A delta that is out of turn, damaged or
        from another model is refused, and changes nothing.
        """
        deltas.apply(self, delta)

    def set_remapping(self, table: int | str, remapping: Tensor) -> None:
        """Gives a pruned table the stored row of each of its ids, or -1 for one that is pruned."""
        position, layout = self._writable_table(table), self._store.layout(torch.uint8)
        entries = build_map(layout, position, checked_vector(remapping, "remapping"))
        with self._store.version.writing(self.weights), torch.inference_mode():
            self.delta_position.zero_()
            self._store.view(self, "remapping", position).copy_(entries)

    def save_table(self, table: int | str, path: str | os.PathLike[str]) -> None:
        """Writes a file for `QuantizedTable(path=...)`, which appears whole or not at all.

        It may replace only a quantized table's file. Modules that have that open keep its rows.
        """
        checked_address(self.weights, "the tables' weights")
        store, position, device = self._store, self._position(table), self.weights.device
        chunks = row_chunks(store.sizes[position][0], 32)
        ids = (torch.arange(chunk.start, chunk.stop, device=device) for chunk in chunks)
        maps = (writes.rows_of(self, position, part) for part in ids)
        with store.version.without_writes():
            plan, stored, keys = self._plan_of_rows(), writes.stored_rows(self, position), None
            parts = (stored[chunk] for chunk in row_chunks(*stored.shape))
            if plan.tables[position].keys:
                keys, found = keyed.of(self, position).entries()
                parts = (stored[found[chunk]] for chunk in row_chunks(len(keys), stored.shape[1]))
            if store.options.aligns_by_device and self.weights.is_cuda:
                plan = dataclasses.replace(plan, row_alignment=1)  # files are served on the CPU
            saved = store.layout(torch.uint8, plan.text)
            served_file.write(absolute_path(path, "path"), saved, position, parts, maps, keys)

    def extra_repr(self) -> str:
        """Describes the tables, and the options that are not the defaults."""
        plan = self._plan_of_rows()
        notes = [
            f" {t.format}" + ("" if t.kept_rows is None else f" ({t.kept_rows} kept)")
            for t in self._tables
        ]
        fp8 = plan.fp8_exponent_bits, plan.fp8_exponent_bias
        return self._summary(
            notes,
            output_dtype={"float32": None, "stored": "'stored'"}.get(
                str(plan.output), f"torch.{plan.output}"
            ),
            remapping=plan.remapping == "hash" and "'hash'",
            row_alignment=not self._store.options.aligns_by_device and plan.row_alignment,
            fp8_exponent_bits=fp8 != (4, 7) and str(fp8[0]),
            fp8_exponent_bias=fp8 != (4, 7) and str(fp8[1]),
        )

    def _own_inputs(self, buffers: dict[str, Tensor], is_eager: bool) -> tuple[Any, ...]:
        exponent = buffers[FP8_KEY] if self._store.plan.has_fp8 else None
        return False, (), (), None, exponent, buffers["remapping"]

    def _adopt(self) -> None:
        """Takes on replaced tensors, but keeps that of the fp8 bias, which processes may share."""
        store, held = self._store, self._buffers.get(FP8_KEY)
        if writes.POSITION not in self._buffers:
            with torch.inference_mode(False):
                position = self.weights.new_zeros(3, dtype=torch.int64)
            self.register_buffer(writes.POSITION, position, persistent=False)
        super()._adopt()
        keyed.adopt(self)
        store.prepared[writes.POSITION] = self.delta_position
        if held is None or not (store.plan.has_fp8 and is_plain(held) and held.shape == (2,)):
            return
        if held.dtype is torch.int64 and takes_fp8_exponent(store, held.tolist()):
            self._buffers[FP8_KEY] = made_usable(held, self.weights.device)

    def __setstate__(self, state: dict[str, Any]) -> None:
        saved = state["_buffers"].get(FP8_KEY)
        super().__setstate__(state)
        has_own_rows = any(t.format == "fp8" and not t.path for t in self._tables)
        if has_own_rows and is_plain(saved) and saved.tolist() != self.fp8_exponent.tolist():
            raise InputError(
                f"these tables were saved with the fp8 exponent {saved.tolist()}, but their files "
                f"now have {self.fp8_exponent.tolist()}"
            )

    def _plan_of_rows(self) -> Plan:
        """Gives the plan with the fp8 bias that the rows have. The store's only chooses kernels."""
        store = self._store
        if not (store.plan.has_fp8 and is_plain(self.fp8_exponent)):
            return store.plan
        key = store.text, int(self.fp8_exponent[1])
        if key not in store.prepared:
            store.prepared[key] = store.replan(fp8_exponent_bias=key[1])
        return store.prepared[key]  # type: ignore[no-any-return]

    def _check_keys(self, state_dict: Mapping[str, Any], *others: object) -> None:
        """Checks a checkpoint's keys, except those of keyed tables.

        Their entries are no buffers, and are checked as they are read.
        """
        has_keys = self._store.plan.has_keys
        rest = {k: v for k, v in state_dict.items() if not (has_keys and keyed.is_entry(k))}
        super()._check_keys(rest, *others)

    def _read_checkpoint(
        self, entries: dict[str, Any], prefix: str, assign: bool
    ) -> Callable[[], None]:
        saved = entries.get("weights")
        finish_tables = super()._read_checkpoint(entries, prefix, assign)
        if saved is None:
            return finish_tables
        position = entries.pop(writes.POSITION, None)
        if position is not None:
            own = {writes.POSITION: self.delta_position}
            check_entries(self._store, {writes.POSITION: position}, prefix, own, assign=True)
        device = (saved if assign and self.weights.is_meta else self.weights).device
        built = keyed.read_entries(self, entries, prefix, device)

        def finish() -> None:
            self.delta_position.zero_()
            finish_tables()
            for table, tensors in built.items():
                keyed.replace(self, table, tensors)
            if is_plain(position) and self.delta_position.is_meta:
                self.delta_position = position.clone()
            elif is_plain(position):
                self.delta_position.copy_(position)

        return finish

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        with self._store.version.without_writes():
            super()._save_to_state_dict(destination, prefix, keep_vars)
            own = keyed.entries(self)
            # A copy: if it is older than the rows, which are views, a delta is only applied again.
            if is_plain(self.delta_position) and self.delta_position.any():
                own[writes.POSITION] = self.delta_position.clone()
        destination.update({prefix + key: value for key, value in own.items()})

    def _check_assigned(self) -> None:
        super()._check_assigned()
        # Transformers leaves any bytes in a buffer that the module's state_dict did not list.
        earlier = self._store.prepared.get(writes.POSITION, self.delta_position)
        if not (is_plain(earlier) and earlier.any()):
            with torch.inference_mode():
                self.delta_position.zero_()

    def _upgrade(self) -> None:
        version1.upgrade(self, QuantizedTable)

    def _keyed_table(self, table: int | str) -> int:
        """Gives a table's position, and refuses a table that is not keyed."""
        checked_address(self.weights, "the tables' weights")
        position, plan = self._position(table), self._store.plan
        if not plan.tables[position].keys:
            raise InputError(f"{plan.describe_table(position)} is not keyed")
        return position

    def _writable_table(self, table: int | str) -> int:
        """Gives a table's position, and refuses a table that is served from a file."""
        checked_address(self.weights, "the tables' weights")
        position, plan = self._position(table), self._store.plan
        if path := plan.tables[position].path:
            raise InputError(
                f"{plan.describe_table(position)} is served read-only from {path!r}; "
                "write a new file, and open that"
            )
        return position

    def _checked_ids(self, table: int, ids: Tensor) -> Tensor:
        if self._store.plan.tables[table].keys:
            return keyed.checked_keys(ids)
        check_ids(ids, self._store.layout(torch.uint8), table)
        return ids

    def _checked_update(self, table: int, ids: Tensor, values: Tensor) -> tuple[Tensor, Tensor]:
        """Checks the arguments of `update_rows`, and gives the ids on the tables' device."""
        plan, ids = self._store.plan, self._checked_ids(table, ids)
        spec, owner = plan.tables[table], plan.describe_table(table)
        padding = spec.keys and spec.keys.padding_idx
        if padding is not None and (ids.long() == padding).any():
            raise InputError(f"the key {padding} is the padding of {owner}, which has no row")
        if not isinstance(values, Tensor):
            raise InputError(f"values must be a tensor, not {type(values).__name__}")
        if not (values.is_floating_point() or values.dtype is torch.uint8):
            raise InputError(f"values must be floating point or torch.uint8, not {values.dtype}")
        width = spec.dim if values.is_floating_point() else spec.row_bytes
        if values.shape != (len(ids), width):
            raise InputError(
                f"values has shape {list(values.shape)}, but {len(ids)} rows of {owner} in "
                f"{values.dtype} have shape {[len(ids), width]}"
            )
        checked_address(values, "values")
        values = values.detach()
        # torch has few operations on 8-bit floats.
        is_float8 = values.is_floating_point() and values.itemsize == 1
        return ids.to(self.weights.device, torch.int64), values.float() if is_float8 else values
