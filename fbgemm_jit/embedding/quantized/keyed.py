"""Shows a serving module's keyed tables as its buffers, and as entries of its checkpoints."""

import re
from typing import Any

import torch
from torch import Tensor

from fbgemm_jit.embedding.checks import as_signed, checked_vector
from fbgemm_jit.embedding.store import Plan, key_index, tensor_of
from fbgemm_jit.embedding.store.served_keys import KeyedRows, buffer_name
from fbgemm_jit.embedding.store.tensors import is_plain
from fbgemm_jit.errors import InputError
from fbgemm_jit.runtime.memory import checked_address


def checked_keys(keys: Tensor, name: str = "keys") -> Tensor:
    return checked_vector(as_signed(keys), name)


def of(module: Any, table: int) -> KeyedRows:
    """Gives the tensors that a keyed table now has."""
    if file := module._store.served_files.get(table):
        return KeyedRows(file.rows, file.buckets, file.buckets.new_empty(0))
    return KeyedRows(*(tensor_of(module, buffer_name(field, table)) for field in KeyedRows._fields))


def replace(module: Any, table: int, new: KeyedRows) -> None:
    """Gives a table other tensors, during a write."""
    module._store.successors.note(zip(of(module, table), new, strict=True))
    _show(module, table, new)


def adopt(module: Any) -> None:
    """Makes the tensors that are missing, and has the rows follow a new alignment."""
    device = module.weights.device
    for t in _in_memory(module._store.plan):
        if buffer_name("rows", t) not in module._buffers:
            _show(module, t, KeyedRows.empty(0, _stride(module, t), device))
        held = of(module, t)
        if padding := _stride(module, t) - held.rows.shape[1]:
            with torch.inference_mode(False):
                rows = torch.constant_pad_nd(held.rows, (0, padding)).contiguous()
            held = held._replace(rows=rows)
        _show(module, t, held)


def is_entry(key: object) -> bool:
    """Whether a checkpoint's key is that of a keyed table's keys or rows."""
    return bool(re.fullmatch(r"(keys|rows)_\d+", str(key)))


def entries(module: Any) -> dict[str, Tensor]:
    """Copies each table's keys, in order, and their rows without padding."""
    plan, saved = module._store.plan, dict[str, Tensor]()
    for t in _in_memory(plan):
        held, size = of(module, t), plan.tables[t].row_bytes
        keys, rows = (held.free[:0], held.free[:0]) if held.rows.is_meta else held.entries()
        saved |= {f"keys_{t}": keys, f"rows_{t}": held.rows[:, :size].index_select(0, rows)}
    return saved


def read_entries(
    module: Any, saved: dict[str, Any], prefix: str, device: torch.device
) -> dict[int, KeyedRows]:
    """Takes the keyed tables out of a checkpoint, and builds their tensors."""
    plan, tables = module._store.plan, {}
    for t in _in_memory(plan):
        names = f"keys_{t}", f"rows_{t}"
        if missing := [prefix + name for name in names if name not in saved]:
            raise InputError(f"the checkpoint lacks {missing}, of {plan.describe_table(t)}")
        keys, rows = (saved.pop(name) for name in names)
        if device.type == "meta":
            continue
        keys = checked_keys(keys, f"the checkpoint's {prefix + names[0]}").to(device, torch.int64)
        shape = len(keys), plan.tables[t].row_bytes
        if not is_plain(rows) or (rows.dtype, rows.shape) != (torch.uint8, shape):
            raise InputError(
                f"the checkpoint's {prefix + names[1]} must be torch.uint8 of shape {list(shape)}"
            )
        checked_address(rows, f"the checkpoint's {prefix + names[1]}")
        if not (is_ascending(keys) or is_ascending(keys.sort().values)):
            raise InputError(f"the checkpoint's {prefix + names[0]} has a key twice")
        tables[t] = with_keys(module, t, keys)
        tables[t].rows[: shape[0], : shape[1]] = rows
    return tables


def with_keys(module: Any, table: int, keys: Tensor) -> KeyedRows:
    """Makes a table's tensors, in which these distinct keys have the first rows, all zeros."""
    new = KeyedRows.empty(len(keys), _stride(module, table), keys.device)
    key_index.insert(new.buckets, keys)
    new.free[0] = len(keys)
    return new


def is_ascending(keys: Tensor) -> bool:
    return bool((keys[1:] > keys[:-1]).all())


def _in_memory(plan: Plan) -> list[int]:
    """Lists the keyed tables that are not in files."""
    return [t for t, table in enumerate(plan.tables) if table.keys and not table.path]


def _stride(module: Any, table: int) -> int:
    plan: Plan = module._store.plan
    return plan.row_stride(plan.tables[table], torch.uint8)


def _show(module: Any, table: int, tensors: KeyedRows) -> None:
    """Makes a table's tensors the module's buffers, which no checkpoint has."""
    named = {buffer_name(field, table): each for field, each in tensors._asdict().items()}
    for each in tensors:
        # As `maybe_mark_dynamic` does, which is slow to import. Growing then recompiles nothing.
        vars(each).update(_dynamo_weak_dynamic_indices={0}, _has_dynamo_dim_marking=True)
    module._non_persistent_buffers_set.update(named)
    module._buffers.update(named)
