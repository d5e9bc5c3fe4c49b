"""Finds tables by name in a checkpoint of any training module, or of torch's embeddings."""

from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fbgemm_jit.embedding import checkpoint, limits, meaning
from fbgemm_jit.embedding.hyperparameters import PREFIX, Hyperparameters
from fbgemm_jit.embedding.native import NativeModule
from fbgemm_jit.embedding.store import Layout, Plan, TablePlan
from fbgemm_jit.embedding.store.layout import Part, split_key
from fbgemm_jit.embedding.store.plan import RuleGroup
from fbgemm_jit.embedding.variants import STORE_GRADIENT
from fbgemm_jit.errors import InputError
from fbgemm_jit.runtime.memory import checked_address

# Of a saved group: whether its rule is the wanted one; by the module's keys, the parts and their
# tensor in each region; and its shared states.
_Tensors = tuple[bool, dict[str, tuple[list[Part], dict[Any, Tensor]]], dict[str, Tensor]]


class SavedTable(NamedTuple):
    """One table as a checkpoint has it."""

    rows: int
    dim: int
    # A matrix for "weights" and for each state. A table that stays in its file has none.
    parts: dict[str, Tensor]
    # Whether it was trained by the rule of the table that takes it. If so, it has that one's keys.
    has_same_rule: bool = False
    shared_states: Mapping[str, Tensor] = {}
    # Of its rows, if it is keyed.
    keys: Tensor | None = None


class Matrices:
    """A checkpoint of `nn.Embedding` or `nn.EmbeddingBag` modules, or a dict of plain rows."""

    count, is_lazy = 0, False

    def __init__(self, entries: dict[str, Any], tables: int) -> None:
        self._entries, self._is_for_one = entries, tables == 1

    def find(self, name: int | str) -> str | None:
        return next((key for key in (f"{name}.weight", str(name)) if key in self._entries), None)

    def counterpart(self, position: int, name: str | None) -> str | None:
        key = self.find(position if name is None else name)
        return self.find("weight") if key is None and self._is_for_one else key

    def table(self, key: str, _: int) -> SavedTable:
        rows = _tensor(self._entries, key)
        if rows.ndim != 2 or not rows.is_floating_point():
            raise InputError(f"the checkpoint's {key} must be a matrix of floats, [rows, dim]")
        return SavedTable(len(rows), rows.shape[1], {"weights": rows})


class ModuleCheckpoint:
    """A checkpoint of a training module.

    `find` gives the saved table of a name or position, `counterpart` the one that a module's table
    takes by default, and `table` its tensors. `Matrices` has the same three.
    """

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

    def table(self, source: int, target: int) -> SavedTable:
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
            return SavedTable(*shape, {}, has_same_rule)
        if not shape[0]:
            start = f"keyed_{source}_"
            parts = {key: _tensor(self._entries, start + split_key(key)[1]) for key in tensors}
            keys = _tensor(self._entries, start + "keys")
            return SavedTable(keys.numel(), shape[1], parts, has_same_rule, shared, keys)
        parts = {
            key: each[source].of(flat[each[source].region]) for key, (each, flat) in tensors.items()
        }
        return SavedTable(*shape, parts, has_same_rule, shared)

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
        """Whether a saved table was trained by the rule of `group`, and its states are usable."""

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
        """Refuses a table whose file is not the one that the checkpoint was saved with."""
        in_files = [t for t, table in enumerate(self._tables) if table.path]
        count, place = len(in_files), in_files.index(source)
        steps, identities = (
            [self._integers(key, shape)[place]] if key in self._entries else None
            for key, shape in ((checkpoint.STEPS_KEY, (count,)), (checkpoint.FILES_KEY, (count, 3)))
        )
        assert self._store.files is not None
        self._store.files.check_saved([target], steps, identities)

    def _integers(self, key: str, shape: tuple[int, ...]) -> Any:
        """Gives an int64 entry of this shape as plain numbers, or refuses it."""
        tensor = _tensor(self._entries, key)
        if tensor.shape != shape or tensor.dtype is not torch.int64:
            raise InputError(f"the checkpoint's {key} must be torch.int64 of shape {list(shape)}")
        return tensor.tolist()

    def _flat(self, layout: Layout, region: Any, key: str) -> Tensor:
        """Gives a key's flat tensor in one region, after checking it against the layout."""
        name, form = checkpoint.HOST * (region == "host") + key, layout.forms[region][key]
        tensor = _tensor(self._entries, name)
        if tensor.shape != form.shape or (key == "weights" and tensor.dtype != form.dtype):
            raise InputError(
                f"the checkpoint's {name} is {tensor.dtype} of shape {list(tensor.shape)}, but its "
                f"tables need {form.dtype} of shape {list(form.shape)}"
            )
        return tensor.contiguous()


def _tensor(entries: dict[str, Any], key: str) -> Tensor:
    """Gives an entry that must be a tensor with contents."""
    tensor = entries.get(key)
    if not isinstance(tensor, Tensor):
        raise InputError(f"the checkpoint has no tensor {key}")
    checked_address(tensor, f"the checkpoint's {key}")
    return tensor.detach().resolve_neg()
