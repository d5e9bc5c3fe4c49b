"""Starts a training module from the tables of a checkpoint, which it finds by name."""

from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fbgemm_jit.embedding import checkpoint, limits, meaning
from fbgemm_jit.embedding.hyperparameters import PREFIX, Hyperparameters
from fbgemm_jit.embedding.keyed.access import KeyedAccess, refuse_while_waiting
from fbgemm_jit.embedding.keyed.search import tables_of
from fbgemm_jit.embedding.native import NativeModule
from fbgemm_jit.embedding.store import (
    Layout,
    Plan,
    Store,
    TablePlan,
    decode_rows,
    encode_rows,
    row_chunks,
    tensor_of,
)
from fbgemm_jit.embedding.store.keyed_rows import KeyedRows
from fbgemm_jit.embedding.store.layout import Part, split_key
from fbgemm_jit.embedding.store.magnitudes import check_cast
from fbgemm_jit.embedding.store.plan import RuleGroup
from fbgemm_jit.embedding.table import find_table, integer_or_none
from fbgemm_jit.embedding.variants import STORE_GRADIENT
from fbgemm_jit.errors import InputError
from fbgemm_jit.runtime.memory import checked_address

# For some of a module's tables, the saved table to take, or None to take none.
Sources = Mapping[Any, int | str | None]
# Of a saved group: whether its rule is the wanted one; by the module's keys, the parts and their
# tensor in each region; and its shared states.
_Tensors = tuple[bool, dict[str, tuple[list[Part], dict[Any, Tensor]]], dict[str, Tensor]]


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


class _Table(NamedTuple):
    rows: int
    dim: int
    # A matrix for "weights" and for each state. A table that stays in its file has none.
    parts: dict[str, Tensor]
    # Whether it was trained by the rule of the table that takes it. If so, it has that one's keys.
    has_same_rule: bool = False
    shared_states: Mapping[str, Tensor] = {}
    # Of its rows, if it is keyed.
    keys: Tensor | None = None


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
    saved = (
        _ModuleCheckpoint(entries, module) if is_native else _Matrices(entries, len(plan.tables))
    )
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
    saved_step = saved.step() if isinstance(saved, _ModuleCheckpoint) and alike else None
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


class _Matrices:
    """A checkpoint of `nn.Embedding` or `nn.EmbeddingBag` modules, or a dict of plain rows."""

    count, is_lazy = 0, False

    def __init__(self, entries: dict[str, Any], tables: int) -> None:
        self._entries, self._is_for_one = entries, tables == 1

    def find(self, name: int | str) -> str | None:
        return next((key for key in (f"{name}.weight", str(name)) if key in self._entries), None)

    def counterpart(self, position: int, name: str | None) -> str | None:
        key = self.find(position if name is None else name)
        return self.find("weight") if key is None and self._is_for_one else key

    def table(self, key: str, _: int) -> _Table:
        rows = _tensor(self._entries, key)
        if rows.ndim != 2 or not rows.is_floating_point():
            raise InputError(f"the checkpoint's {key} must be a matrix of floats, [rows, dim]")
        return _Table(len(rows), rows.shape[1], {"weights": rows})


class _ModuleCheckpoint:
    """A checkpoint of a training module."""

    def __init__(self, entries: dict[str, Any], module: NativeModule) -> None:
        if "table_formats" in entries:
            raise InputError("the checkpoint is of quantized tables; pass their table_values")
        self._entries, self._module, self._store = entries, module, module._store
        shapes = _tensor(entries, "table_shapes")
        if (
            shapes.shape[1:] != (2,)
            or shapes.dtype is not torch.int64
            or (shapes < shapes.new_tensor([0, 1])).any()
        ):
            raise InputError("the checkpoint's table_shapes is damaged")
        self.count, self._own_count = len(shapes), len(module.tables)
        self._names = self._integers("table_names", (self.count,))
        self._positions = {name: t for t, name in enumerate(self._names) if name}
        stores = [0] * self.count
        if checkpoint.REGIONS_KEY in entries:
            stores = self._integers(checkpoint.REGIONS_KEY, (self.count,))

        self._own_rules = [0] * self.count
        if meaning.RULES_KEY in entries:
            self._own_rules = [r for r, _ in self._integers(meaning.RULES_KEY, (self.count, 2))]
        self._recorded = recorded = checkpoint.saved_meaning(entries, "")
        self.is_lazy = bool(recorded.is_lazy) if recorded else PREFIX + "start_step" in entries
        self._sizes = tuple((rows, rows) for rows in shapes[:, 0].tolist())
        self._tables = tuple(
            TablePlan(dim, path="?") if region == "file" else TablePlan(dim, placement=region)
            for dim, region in zip(
                shapes[:, 1].tolist(), checkpoint.regions(stores, ""), strict=True
            )
        )
        self._read: dict[object, _Tensors] = {}

    def find(self, name: int | str) -> int | None:
        if isinstance(name, str):
            return self._positions.get(meaning.code(name))
        return name if 0 <= name < self.count else None

    def counterpart(self, position: int, name: str | None) -> int | None:
        if name is not None:
            return self.find(name)
        if self.count != self._own_count or self._names[position]:
            raise InputError(
                f"table {position} has no name, and the checkpoint's tables are not the same list; "
                "give its saved position or name in `sources`, or None"
            )
        return position

    def table(self, source: int, target: int) -> _Table:
        plan, is_own = self._store.plan, bool(self._own_rules[source])
        group = plan.group_of(target) if plan.rule else None
        key = source if is_own else None, group and group.prefix
        if key not in self._read:
            self._read[key] = self._read_group(source, is_own, group)
        has_same_rule, tensors, shared = self._read[key]
        shape = self._sizes[source][0], self._tables[source].dim
        if self._tables[source].path:
            if not plan.tables[target].path:
                raise checkpoint.rows_are_in_a_file(plan, target)
            self._check_file(source, target)
            return _Table(*shape, {}, has_same_rule)
        if not shape[0]:
            start = f"keyed_{source}_"
            parts = {key: _tensor(self._entries, start + split_key(key)[1]) for key in tensors}
            keys = _tensor(self._entries, start + "keys")
            return _Table(keys.numel(), shape[1], parts, has_same_rule, shared, keys)
        parts = {
            key: each[source].of(flat[each[source].region]) for key, (each, flat) in tensors.items()
        }
        return _Table(*shape, parts, has_same_rule, shared)

    def _read_group(self, source: int, is_own: bool, group: RuleGroup | None) -> _Tensors:
        """Reads the rows, and the states of the source's group if its rule is that of `group`."""
        prefix = f"{source}_" if is_own else ""
        has_same_rule = group is not None and self._has_rule(source, prefix, group)
        rule = group.rule if group and has_same_rule else STORE_GRADIENT
        tables = tuple(
            table._replace(rule=(rule if t == source else STORE_GRADIENT) if own else None)
            for t, (table, own) in enumerate(zip(self._tables, self._own_rules, strict=True))
        )
        plan = Plan(tables, (0,), rule=STORE_GRADIENT if is_own else rule)
        layout = Layout(plan, self._sizes, _tensor(self._entries, "weights").dtype)
        keys = {"weights": "weights"}
        if group and has_same_rule:
            keys.update(zip(group.state_keys, plan.group_of(source).state_keys, strict=True))
        tensors, shared = {}, {}
        for ours, key in keys.items():
            if key in layout.parts:
                regions = {part.region for part in layout.parts[key]} - {"file"}
                tensors[ours] = layout.parts[key], {r: self._flat(layout, r, key) for r in regions}
            else:
                shared[ours] = self._flat(layout, "device", key)
        return has_same_rule, tensors, shared

    def _has_rule(self, source: int, prefix: str, group: RuleGroup) -> bool:
        def keys(among: Iterable[str], prefix: str, *starts: str) -> dict[str, str]:
            split = ((split_key(key), key) for key in among if key.startswith(starts))
            return {plain: key for (its_prefix, plain), key in split if its_prefix == prefix}

        entries, module, recorded = self._entries, self._module, self._recorded
        # The first release's checkpoints show their rule only in their keys.
        starts = ("state_",) if recorded else ("state_", PREFIX)
        if (
            keys(entries, prefix, *starts).keys()
            != keys(module._buffers, group.prefix, *starts).keys()
        ):
            return False
        if recorded and (self._own_rules[source] or recorded.rule) != meaning.code(group.rule.name):
            return False
        own = Hyperparameters(module, group.tables[0] if group.prefix else None)
        numbers = {n: _tensor(entries, k) for n in own if (k := PREFIX + prefix + n) in entries}
        states = {key: _tensor(entries, key) for key in keys(entries, prefix, "state_").values()}
        limits.check_not_averaged(group.rule, states)
        # A cast to 16 bits spoils the states, so they are left.
        return not limits.halved_to(numbers, own, states.values())

    def step(self) -> int:
        if (step := self._integers("step", ())) < 0:
            raise InputError(f"the checkpoint's step must not be negative, but is {step}")
        return int(step)

    def _check_file(self, source: int, target: int) -> None:
        in_files = [t for t, table in enumerate(self._tables) if table.path]
        count, place = len(in_files), in_files.index(source)
        steps, identities = (
            [self._integers(key, shape)[place]] if key in self._entries else None
            for key, shape in ((checkpoint.STEPS_KEY, (count,)), (checkpoint.FILES_KEY, (count, 3)))
        )
        assert self._store.files is not None
        self._store.files.check_saved([target], steps, identities)

    def _integers(self, key: str, shape: tuple[int, ...]) -> Any:
        tensor = _tensor(self._entries, key)
        if tensor.shape != shape or tensor.dtype is not torch.int64:
            raise InputError(f"the checkpoint's {key} must be torch.int64 of shape {list(shape)}")
        return tensor.tolist()

    def _flat(self, layout: Layout, region: Any, key: str) -> Tensor:
        name, form = checkpoint.HOST * (region == "host") + key, layout.forms[region][key]
        tensor = _tensor(self._entries, name)
        if tensor.shape != form.shape or (key == "weights" and tensor.dtype != form.dtype):
            raise InputError(
                f"the checkpoint's {name} is {tensor.dtype} of shape {list(tensor.shape)}, but its "
                f"tables need {form.dtype} of shape {list(form.shape)}"
            )
        return tensor.contiguous()


def _match(plan: Plan, saved: _Matrices | _ModuleCheckpoint, sources: Sources) -> dict[int, Any]:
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


def _checked(module: NativeModule, position: int, saved: _Table) -> _Table:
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


def _write(module: NativeModule, tables: dict[int, _Table], with_states: set[int]) -> None:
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


def _keyed(store: Store, position: int, saved: _Table, with_states: bool) -> KeyedRows:
    parts = {split_key(k)[1]: v for k, v in saved.parts.items() if with_states or k == "weights"}
    owner = f"{store.plan.describe_table(position)} in the checkpoint"
    return tables_of(store).loaded(position, parts | {"keys": saved.keys}, owner, is_whole=False)


def _tensor(entries: dict[str, Any], key: str) -> Tensor:
    tensor = entries.get(key)
    if not isinstance(tensor, Tensor):
        raise InputError(f"the checkpoint has no tensor {key}")
    checked_address(tensor, f"the checkpoint's {key}")
    return tensor.detach().resolve_neg()


def _storage(tensor: Tensor) -> int:
    return tensor.untyped_storage().data_ptr()
