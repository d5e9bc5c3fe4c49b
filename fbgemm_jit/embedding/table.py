"""The description of one table, and the other arguments that both native modules take."""

import dataclasses
import math
import numbers
import operator
import os
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from fbgemm_jit.embedding.feature import Feature, Features, read_features
from fbgemm_jit.embedding.store import Options, TablePlan
from fbgemm_jit.embedding.store.cache import MAX_SLOTS
from fbgemm_jit.embedding.store.table_plan import Placement
from fbgemm_jit.errors import InputError
from fbgemm_jit.optim import Optimizer

# The backward pass sorts rows as 32-bit numbers, and keeps one for ids that it skips.
MAX_ROWS = 2**32 - 1
MAX_DIM = 2**24
# What `Table`, `TablePlan` and torch's embedding modules have under the same names.
LOOKUP_OPTIONS = "padding_idx", "max_norm", "norm_type", "scale_grad_by_freq"


@dataclasses.dataclass(frozen=True)
class Table:
    """A table of `rows` vectors, each `dim` wide. Its name is for accessors and error messages.

    Its `placement` is the memory of the module's "device", that of the "host", or the latter with
    the hot rows "cached" on the device. With a `path` it lives in that file instead, on the CPU.
    Its `optimizer` takes the place of the module's. No update changes it while it is `frozen`.

    The other arguments are those of `nn.Embedding`. The id `padding_idx` counts in no bag, and
    lookups give its row, which starts as zeros, no gradient. A lookup first scales its rows down
    in place to `max_norm`, by the norm of order `norm_type`. `scale_grad_by_freq` divides each
    id's gradient by how often its feature has that id in the call.
    """

    rows: int
    dim: int
    name: str | None = None
    placement: Placement = dataclasses.field(default="device", kw_only=True)
    path: str | os.PathLike[str] | None = dataclasses.field(default=None, kw_only=True)
    optimizer: Optimizer | None = dataclasses.field(default=None, kw_only=True)
    frozen: bool = dataclasses.field(default=False, kw_only=True)
    padding_idx: int | None = dataclasses.field(default=None, kw_only=True)
    max_norm: float | None = dataclasses.field(default=None, kw_only=True)
    norm_type: float = dataclasses.field(default=2.0, kw_only=True)
    scale_grad_by_freq: bool = dataclasses.field(default=False, kw_only=True)

    def __post_init__(self) -> None:
        if not isinstance(self.name, str | None):
            raise InputError(f"a table's name must be a string, not {self.name!r}")
        owner = "a table" if self.name is None else f"table {self.name!r}"
        for field, limit in (("rows", MAX_ROWS), ("dim", MAX_DIM)):
            value = checked_integer(getattr(self, field), f"{field} of {owner}", 1, limit)
            object.__setattr__(self, field, value)
        if self.placement not in ("device", "host", "cached"):
            raise InputError(
                f"the placement of {owner} must be 'device', 'host' or 'cached', "
                f"not {self.placement!r}"
            )
        if not isinstance(self.frozen, bool):
            raise InputError(f"frozen of {owner} must be True or False, not {self.frozen!r}")
        if self.path is not None:
            if self.placement != "device":
                raise InputError(f"{owner} cannot have both a path and a placement")
            object.__setattr__(self, "path", absolute_path(self.path, f"the path of {owner}"))
        options = lookup_options(self, self.rows, owner)
        for name, option in options.items():
            object.__setattr__(self, name, option)

    def _to_plan(self) -> tuple[TablePlan, tuple[int, int]]:
        """Gives what the store takes of a table: its plan, and its sizes."""
        path = None if self.path is None else os.fspath(self.path)
        options = {name: getattr(self, name) for name in LOOKUP_OPTIONS}
        plan = TablePlan(self.dim, self.name, self.placement, path, **options)
        return plan, (self.rows, self.rows)

    def _describe(self, note: str) -> str:
        """Describes the table for its module's `repr`."""
        changed = (name for name in LOOKUP_OPTIONS if getattr(self, name) != getattr(Table, name))
        return (
            f"{self.rows or 'keyed'} x {self.dim}{note}"
            + (f" in {self.path!r}" if self.path else "")
            + "".join(f" {name}={getattr(self, name)}" for name in changed)
            + (f" ({self.placement})" if self.placement != "device" else "")
        )

    @staticmethod
    def _from_plan(plan: TablePlan, sizes: tuple[int, int]) -> "Table":
        options = {name: getattr(plan, name) for name in ("placement", "path", *LOOKUP_OPTIONS)}
        return Table(sizes[0], plan.dim, plan.name, **options)


def lookup_options(source: Any, rows: int, owner: str) -> dict[str, Any]:
    """Checks the `LOOKUP_OPTIONS` of a table or of a module of torch's, and gives them as plain."""
    padding, limit, order, counts = (getattr(source, name) for name in LOOKUP_OPTIONS)
    if padding is not None:
        padding = checked_integer(padding, f"padding_idx of {owner}", -rows, rows - 1, True) % rows
    if limit is not None and not _as_number(limit) >= 0:
        raise InputError(f"max_norm of {owner} must be None or at least 0, not {limit!r}")
    if not _as_number(order) > 0:
        raise InputError(f"norm_type of {owner} must be a positive number, not {order!r}")
    if counts not in (False, True):
        raise InputError(f"scale_grad_by_freq of {owner} must be True or False, not {counts!r}")
    limit = None if limit is None or limit == math.inf else float(limit)
    return dict(zip(LOOKUP_OPTIONS, (padding, limit, float(order), bool(counts)), strict=True))


def _as_number(value: Any) -> float:
    """Gives a real number as a float, and anything else as NaN, which fails any comparison."""
    return float(value) if isinstance(value, numbers.Real) else math.nan


def plan_fields(
    tables: Sequence[Any],
    kinds: tuple[type, ...],
    features: Features | None,
    pooling: str,
    bad_ids: str,
) -> dict[str, Any]:
    """Checks these arguments of a module, and gives the fields of its `Plan`."""
    if not (isinstance(tables, Sequence) and tables and all(type(t) in kinds for t in tables)):
        names = " or ".join(kind.__name__ for kind in kinds)
        raise InputError(f"tables must be a list of one or more {names}, not {tables!r:.200}")
    if bad_ids not in ("raise", "skip"):
        raise InputError(f"bad_ids must be 'raise' or 'skip', not {bad_ids!r}")
    chosen: Any = range(len(tables)) if features is None else features
    chosen, named = read_features(chosen, pooling) if isinstance(chosen, Mapping) else (chosen, {})
    if isinstance(chosen, str) or not isinstance(chosen, Iterable):
        raise InputError(
            f"features must be a list of positions or names of tables, or a dict, not {features!r}"
        )
    chosen = list(chosen)
    if any(isinstance(each, Feature) for each in chosen):
        raise InputError("a Feature needs a name, so features must be a dict")
    positions = {table.name: t for t, table in enumerate(tables) if table.name is not None}
    return {
        "tables": tuple(table._to_plan()[0] for table in tables),
        "features": tuple(find_table(positions, len(tables), table) for table in chosen),
        "pooling": pooling,
        "skip_bad_ids": bad_ids == "skip",
        **named,
    }


def store_options(cache_rows: Any, cache_policy: Any, host_memory: Any, **others: Any) -> Options:
    """Checks these arguments of a module, and gives the options of its store."""
    rows = checked_integer(cache_rows, "cache_rows", 1, MAX_SLOTS, may_be_none=True)
    if cache_policy not in ("lru", "lfu"):
        raise InputError(f"cache_policy must be 'lru' or 'lfu', not {cache_policy!r}")
    if host_memory not in ("mapped", "managed"):
        raise InputError(f"host_memory must be 'mapped' or 'managed', not {host_memory!r}")
    return Options(rows, cache_policy, host_memory, **others)


def absolute_path(path: Any, role: str) -> str:
    """Checks a file's name, and makes it independent of the working directory."""
    text = os.fsdecode(path) if isinstance(path, str | bytes | os.PathLike) else ""
    if not text or "\0" in text:
        raise InputError(f"{role} must be the name of a file, not {path!r}")
    return os.path.join(os.getcwd(), os.path.expanduser(text))


def find_table(positions: Mapping[str, int], count: int, table: int | str) -> int:
    """Gives the position of one of `count` tables, which is given by position or by name."""
    position = positions.get(table) if isinstance(table, str) else integer_or_none(table)
    if position is None or not 0 <= position < count:
        named = "".join(f", {name!r}" for name in positions)
        raise InputError(f"there is no table {table!r}; there are 0 to {count - 1}{named}")
    return position


def checked_integer(given: Any, role: str, least: int, most: int, may_be_none: bool = False) -> Any:
    """Gives an argument as a plain integer, or refuses it if it is outside its range."""
    value = integer_or_none(given)
    if not (may_be_none and given is None) and (value is None or not least <= value <= most):
        raise InputError(
            f"{role} must be {'None or ' * may_be_none}an integer from {least} to {most}, "
            f"not {given!r}"
        )
    return value


def integer_or_none(value: Any) -> int | None:
    """Gives an integer of Python's, NumPy's or torch's as an `int`, and anything else as None."""
    try:
        return None if isinstance(value, bool) else operator.index(value)
    except TypeError:
        return None
