"""Reads, writes and evicts the rows of a trained module's keyed table, by their keys."""

import dataclasses
from typing import Any

import torch
from torch import Tensor

from fbgemm_jit.embedding import faults, row_values
from fbgemm_jit.embedding.checks import as_signed, checked_vector
from fbgemm_jit.embedding.keyed import in_use
from fbgemm_jit.embedding.keyed.search import Absent, Stamp, find_rows, tables_of
from fbgemm_jit.embedding.store import Store, encode_rows, files, key_index, row_chunks
from fbgemm_jit.embedding.store.keyed_rows import KeyedRows
from fbgemm_jit.embedding.store.magnitudes import peaks_of
from fbgemm_jit.embedding.store.remapping import last_of_each
from fbgemm_jit.errors import InputError
from fbgemm_jit.optim import evaluate
from fbgemm_jit.runtime.backends import backend_of
from fbgemm_jit.runtime.memory import checked_address, count_write


class KeyedAccess:
    """Reads or changes a keyed table for one call of the module's methods.

    That call holds a turn at the tables. It waits for a GPU.
    """

    def __init__(self, module: Any, position: int) -> None:
        self._module, self._position = module, position
        self._store: Store = module._store
        self._owner = self._store.plan.describe_table(position)
        if not self._store.plan.tables[position].keys:
            raise InputError(f"{self._owner} has no keys, since it is not a KeyedTable")
        checked_address(module.step, "the module")
        self._keyed = tables_of(self._store)

    @property
    def _table(self) -> KeyedRows:
        if self._position not in self._keyed.tables:
            raise files.closed()
        return self._keyed.tables[self._position]

    def keys(self) -> Tensor:
        """Gives the keys that have a row, in the order of their rows."""
        with self._keyed.turn():
            return self._table.vector("keys")[self._rows(None)]

    def values(self, keys: Tensor | None) -> Tensor:
        """Gives the rows of some keys, or of all, in float32. An absent key has zeros."""
        with self._keyed.turn():
            rows = self._rows(keys)
            values = rows.new_empty(len(rows), self._table.dim, dtype=torch.float32)
            for chunk in row_chunks(len(rows), 4 * self._table.dim):
                values[chunk] = row_values.read(self._module, self._position, rows[chunk].relu())
            return values.masked_fill_(rows[:, None] < 0, 0)

    def state(self, key: str, keys: Tensor | None = None) -> Tensor:
        """Copies a state of all keys, or of some that the table has."""
        with self._keyed.turn():
            return self._table.read(key, self._present_rows(keys))

    def write_state(self, key: str, keys: Tensor, values: Tensor) -> None:
        """Overwrites a state of some distinct keys that the table has."""
        with self._keyed.turn():
            if len(rows := self._present_rows(keys)):
                with self._keyed.rewriting(self._position, rows):
                    self._table.write(key, rows, values.detach())

    def statistics(self) -> dict[str, int]:
        with self._keyed.turn():
            now = self._table.progress
        size = now.used - now.free_count
        return {"size": size, "admissions": now.admissions, "evictions": now.evictions}

    def evict(self, keys: Tensor) -> int:
        """Removes keys, and gives how many of them the table had."""
        keys = self._checked(keys)
        refuse_while_waiting(self._store, "evict")
        with self._keyed.editing(), self._keyed.rewriting(self._position, keys[:0]):
            return self._table.remove(keys)

    @torch.no_grad()
    def write(self, keys: Tensor, values: Tensor) -> None:
        """Overwrites the rows of some keys, and adds those that are absent."""
        store, keys = self._store, self._checked(keys)
        self._check_values(keys, values)
        if in_use.is_shared(store):
            refuse_while_waiting(store, "update_rows")
        with self._keyed.turn():
            rows, chosen = last_of_each(self._add(keys))
            table = self._table
            with self._keyed.rewriting(self._position, rows):
                for chunk in row_chunks(len(rows), 4 * table.dim):
                    stored = table.read("weights", rows[chunk])
                    part = values[chosen[chunk].to(values.device)].to(table.device)
                    encode_rows(self._as_stored(rows[chunk], part.float()), stored)
                    table.write("weights", rows[chunk], stored)
        count_write(self._module.weights)

    def _add(self, keys: Tensor) -> Tensor:
        """Gives each key's row, after adding those that are absent, whatever their count."""
        store, like = self._store, self._module.weights
        key = "one table", store.text, self._position
        if key not in store.prepared:
            unnamed: dict[str, Any] = {"feature_names": (), "poolings": (), "pooling": "none"}
            plan = dataclasses.replace(store.plan, features=(self._position,), **unnamed)
            store.prepared[key] = plan.text
        inputs = self._module._inputs_for_update(keys, keys.new_tensor([0, len(keys)]))
        inputs = inputs._replace(plan=store.prepared[key])
        held = in_use.begin_adding(store, store.updater.waiting)
        rows = find_rows(store, inputs, Absent.IS_FORCED, Stamp.TIME_AND_COUNT, held_ticks=held)
        if backend_of(like).is_gpu:
            faults.raise_pending(store.mailbox(like.device))
        return rows

    def _as_stored(self, rows: Tensor, values: Tensor) -> Tensor:
        """Gives what rows must hold for lookups to read these values, under a rule with decay."""
        rule = self._store.plan.rule
        if rule is None or rule.lookup_scale is None:
            return values
        for name in evaluate.steps_of_lookup_scale(rule):
            now = evaluate.write_step(int(self._module.step)).to(rows.device)
            self._table.vector(f"state_{name}")[rows] = now
        scale = row_values.scale_of(self._module, self._position, rows)
        return values if scale is None else values / scale.where(scale != 0, 1)

    def _rows(self, keys: Tensor | None) -> Tensor:
        """Gives each key's row or -1, or with None the rows of all keys."""
        if keys is not None:
            return key_index.find(self._table.index, self._checked(keys))
        return self._table.vector("status")[: self._table.progress.used].nonzero()[:, 0]

    def _present_rows(self, keys: Tensor | None) -> Tensor:
        """Gives `_rows`, and refuses a key that has none."""
        rows = self._rows(keys)
        if keys is not None and len(absent := (rows < 0).nonzero()):
            raise InputError(f"{self._owner} has no row for the key {int(keys[int(absent[0])])}")
        return rows

    def _checked(self, keys: Tensor) -> Tensor:
        """Checks keys, and gives them as int64 on the table's device."""
        return checked_vector(as_signed(keys), "keys").to(self._table.device, torch.int64)

    def _check_values(self, keys: Tensor, values: Tensor) -> None:
        table, shape = self._table, [len(keys), self._table.dim]
        if not (isinstance(values, Tensor) and values.is_floating_point()):
            raise InputError(f"values must be a floating-point tensor, not {values!r:.100}")
        if list(values.shape) != shape:
            raise InputError(
                f"values has shape {list(values.shape)}, but {len(keys)} rows of {self._owner} "
                f"have shape {shape}"
            )
        checked_address(values, "values")
        if table.options.padding_idx is not None and (keys == table.options.padding_idx).any():
            raise InputError(
                f"the key {table.options.padding_idx} is the padding of {self._owner}, which has "
                "no row"
            )
        largest = torch.finfo(table.dtype if table.dtype.is_floating_point else torch.float32).max
        if len(bad := (~(peaks_of(values).double() <= largest)).nonzero()):
            raise InputError(
                f"the values of the key {int(keys[int(bad[0])])} must be finite and within "
                f"±{largest:g}, which the rows of {self._owner} can hold"
            )


def refuse_while_waiting(store: Store, action: str) -> None:
    """Refuses an action that could take rows from a gradient which waits for its step."""
    waiting = store.updater and store.updater.waiting
    if waiting and waiting.uses:
        raise InputError(
            f"a gradient is waiting for the rows of keyed tables; call {action} after the step, or "
            "after zero_grad()"
        )
