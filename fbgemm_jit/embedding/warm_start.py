"""Starts a training module from the tables of a checkpoint, which it finds by name."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fbgemm_jit.embedding.keyed.access import KeyedAccess, refuse_while_waiting
from fbgemm_jit.embedding.keyed.search import tables_of
from fbgemm_jit.embedding.native import NativeModule
from fbgemm_jit.embedding.saved_tables import Matrices, ModuleCheckpoint, SavedTable
from fbgemm_jit.embedding.store import Plan, Store, decode_rows, encode_rows, row_chunks, tensor_of
from fbgemm_jit.embedding.store.keyed_rows import KeyedRows
from fbgemm_jit.embedding.store.layout import split_key
from fbgemm_jit.embedding.store.magnitudes import check_cast
from fbgemm_jit.embedding.table import find_table, integer_or_none
from fbgemm_jit.errors import InputError
from fbgemm_jit.runtime.memory import checked_address

# For some of a module's tables, the saved table to take, or None to take none.
Sources = Mapping[Any, int | str | None]


class WarmStart(NamedTuple):
    """What a warm start took."""

    # For each table, by its name or else its position, how many of its first rows were taken.
    rows: dict[int | str, int]
    # The optimizer's states that came with those rows, in the tables whose rule is the same.
    states: tuple[str, ...]
    # None if the module has kept its own.
    step: int | None
    # The positions of the tables in a module's checkpoint that no table took.
    unused: tuple[int, ...]


@torch.no_grad()
def warm_start(
    module: NativeModule, state_dict: Mapping[str, Any], prefix: str, sources: Sources | None
) -> WarmStart:
    """Copies a checkpoint's tables into a module. It checks everything before it writes."""
    if not isinstance(state_dict, Mapping) or not isinstance(sources, Mapping | None):
        raise InputError("state_dict and sources must be dicts")
    module._follow_loader()
    checked_address(module.weights, "the tables' weights")
    store, plan = module._store, module._store.plan
    entries = {
        str(key).removeprefix(prefix): value
        for key, value in state_dict.items()
        if str(key).startswith(prefix)
    }
    is_native = "table_shapes" in entries
    saved = ModuleCheckpoint(entries, module) if is_native else Matrices(entries, len(plan.tables))
    found = _match(plan, saved, sources or {})
    if not found:
        raise InputError(
            f"the checkpoint has none of these tables among its keys {[*entries]!r:.300}; "
            "give the module's path as `prefix`, or each table's name there in `sources`"
        )
    tables = {t: _checked(module, t, saved.table(source, t)) for t, source in found.items()}

    # All tables share the step, and some states count from it.
    own_step = tensor_of(module, "step")
    alike = [t for t, table in tables.items() if table.has_same_rule]
    saved_step = saved.step() if isinstance(saved, ModuleCheckpoint) and alike else None
    is_free = len(tables) == len(plan.tables) or int(own_step) in (0, saved_step)
    step = saved_step if is_free else None
    with_states = {
        t for t in alike if is_free or all(n.op != "step" for n in plan.group_of(t).rule.nodes)
    }
    if saved.is_lazy and with_states != tables.keys():
        raise InputError(
            "the checkpoint's rows lack a decay that only its own rule and step can work out; load "
            "it into a module like the one that saved it, and pass {name: its table_values(name)}"
        )
    _write(module, tables, with_states)
    if step is not None:
        own_step.fill_(step)
        for key, value in (pair for t in alike for pair in tables[t].shared_states.items()):
            getattr(module, key).copy_(value)
    if store.files:
        store.files.note_loaded([t for t in tables if tables[t].parts], int(own_step))
    labels = (t if table.name is None else table.name for t, table in enumerate(plan.tables))
    states = (slot.name for t in sorted(with_states) for slot in plan.group_of(t).rule.states)
    return WarmStart(
        {label: tables[t].rows if t in tables else 0 for t, label in enumerate(labels)},
        tuple(dict.fromkeys(states)),
        step,
        tuple(sorted(set(range(saved.count)) - set(found.values()))),
    )


def _match(plan: Plan, saved: Matrices | ModuleCheckpoint, sources: Sources) -> dict[int, Any]:
    """Gives the saved table of each table that has one."""
    given = {find_table(plan.positions, len(plan.tables), t): s for t, s in sources.items()}
    found: dict[int, int | str | None] = {}
    for t, table in enumerate(plan.tables):
        if t not in given:
            found[t] = saved.counterpart(t, table.name)
        elif (source := given[t]) is not None:
            name = source if isinstance(source, str) else integer_or_none(source)
            found[t] = None if name is None else saved.find(name)
            if found[t] is None:
                raise InputError(
                    f"the checkpoint has no table {source!r} for {plan.describe_table(t)}"
                )
    return {t: source for t, source in found.items() if source is not None}


def _checked(module: NativeModule, position: int, saved: SavedTable) -> SavedTable:
    """Checks that a saved table fits one of the module's, and gives it ready to be written."""
    own, owner = module.tables[position], module._store.plan.describe_table(position)
    if module._store.plan.tables[position].keys:
        if not saved.parts:  # it stays in its file
            return saved._replace(rows=KeyedAccess(module, position).statistics()["size"])
        refuse_while_waiting(module._store, "warm_start")
        if KeyedAccess(module, position).statistics()["size"]:
            raise InputError(
                f"{owner} has keys of its own already; map it to None in `sources`, or evict them"
            )
        # The ids of an ordinary table become keys.
        keys = torch.arange(saved.rows, device="cpu") if saved.keys is None else saved.keys
        return saved._replace(keys=keys)
    if saved.keys is not None:
        raise InputError(
            f"{owner} is keyed in the checkpoint, but not here; map it to None in `sources`"
        )
    if saved.dim != own.dim or saved.rows > own.rows:
        raise InputError(
            f"{owner} is {own.rows} x {own.dim}, which cannot hold the checkpoint's {saved.rows} x "
            f"{saved.dim}; map it to None in `sources`, or pass the rows that you want as a matrix"
        )
    if saved.parts:
        check_cast(saved.parts["weights"], module.weights.dtype, owner)
    # The checkpoint may be this module's own, whose tensors are about to be overwritten.
    names = module._store.names
    ours = {
        _storage(getattr(module, name)) for name in (*names.device.values(), *names.host.values())
    }
    parts = {k: part.clone() if _storage(part) in ours else part for k, part in saved.parts.items()}
    return saved._replace(parts=parts)


def _write(module: NativeModule, tables: dict[int, SavedTable], with_states: set[int]) -> None:
    """Copies checked tables into the module, and zeroes the states that do not come with them."""
    store = module._store
    parts = store.layout(module.weights.dtype).parts
    keyed = {
        t: _keyed(store, t, tables[t], t in with_states)
        for t in tables
        if tables[t].keys is not None
    }
    # All room on the disk is claimed before the first row changes.
    views = {
        (t, key): store.view(module, key, t)
        for t in tables
        if tables[t].parts and t not in keyed
        for key in parts
        if parts[key][t].rows
    }
    if keyed:
        tables_of(store).replace(keyed)
    for (t, key), view in views.items():
        if key != "weights" and t not in with_states:
            view[: tables[t].rows].zero_()  # which belonged to the rows that are replaced
            continue
        part = tables[t].parts[key]
        for chunk in row_chunks(len(part), 4 * part.shape[1]):
            if key == "weights" and part.dtype != view.dtype:
                encode_rows(decode_rows(part[chunk]), view[chunk])
            else:
                view[chunk].copy_(part[chunk])


def _keyed(store: Store, position: int, saved: SavedTable, with_states: bool) -> KeyedRows:
    """Builds a keyed table from a saved one's keys and rows, and perhaps its states."""
    parts = {split_key(k)[1]: v for k, v in saved.parts.items() if with_states or k == "weights"}
    owner = f"{store.plan.describe_table(position)} in the checkpoint"
    return tables_of(store).loaded(position, parts | {"keys": saved.keys}, owner, is_whole=False)


def _storage(tensor: Tensor) -> int:
    """Gives the address of a tensor's storage."""
    return tensor.untyped_storage().data_ptr()
