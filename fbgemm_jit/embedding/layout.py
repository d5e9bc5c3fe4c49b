"""What a kernel needs to know of a set of tables, whether they are trained or served."""

import abc
import dataclasses
import functools
import itertools
import json
from collections.abc import Iterable, Sequence
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor

from fbgemm_jit import jit
from fbgemm_jit.embedding.table import Store, Table, find_table, store_of
from fbgemm_jit.embedding.variants import Usage
from fbgemm_jit.errors import InputError

Pooling = Literal["sum", "mean", "none"]

# Layouts are stored, as text, in pickled modules and exported programs.
_FORMAT = 1
# Left out of the text, which ordinary tables then share with any release.
_UNSAID = ("placement", "device"), ("path", None), ("states_in_host", False)


class Part(NamedTuple):
    """Where one table has its rows, or one of its states, in elements of its store's tensor."""

    store: Store
    first: int
    rows: int
    stride: int

    def of(self, tensor: Tensor) -> Tensor:
        flat = tensor.detach().view(-1)
        return flat.narrow(0, self.first, self.rows * self.stride).view(self.rows, self.stride)


@dataclasses.dataclass(frozen=True, eq=False)
class Layout:
    """Operators take a layout as text, so that they hold no handle to a live object."""

    tables: tuple[Table, ...]
    # The table of each feature.
    features: tuple[int, ...]
    pooling: Pooling
    skip_bad_ids: bool

    def __post_init__(self) -> None:
        if not self.features:
            raise InputError("there must be at least one feature")
        if self.pooling not in ("sum", "mean", "none"):
            raise InputError(f"pooling must be 'sum', 'mean' or 'none', not {self.pooling!r}")
        if self.pooling == "none" and len(set(self.feature_dims)) > 1:
            raise InputError(
                f"without pooling the output is one [ids, dim] matrix, so every feature needs the "
                f"same dim, but they have {sorted(set(self.feature_dims))}; use a module for each"
            )
        names = [table.name for table in self.tables if table.name is not None]
        if len(set(names)) < len(names):
            raise InputError(f"two tables are named {max(names, key=names.count)!r}")

    def to_text(self) -> str:
        fields = dataclasses.asdict(
            self, dict_factory=lambda pairs: dict(pair for pair in pairs if pair not in _UNSAID)
        )
        return json.dumps({"format": _FORMAT, **fields}, separators=(",", ":"))

    @staticmethod
    def fields_from(text: str) -> dict[str, Any]:
        fields: dict[str, Any] = json.loads(text)
        if fields.pop("format") != _FORMAT:
            raise InputError("these tables were saved by a newer fbgemm_jit; upgrade it")
        return fields | {"features": tuple(fields["features"])}

    @functools.cached_property
    def feature_dims(self) -> tuple[int, ...]:
        return tuple(self.tables[table].dim for table in self.features)

    @functools.cached_property
    def first_rows(self) -> tuple[int, ...]:
        """The rows before each table, and then the total."""
        return (0, *itertools.accumulate(table.rows for table in self.tables))

    @functools.cached_property
    def first_elements(self) -> tuple[int, ...]:
        return (0, *itertools.accumulate(table.rows * table.dim for table in self.tables))

    @functools.cached_property
    def max_dim(self) -> int:
        return max(self.feature_dims)

    @functools.cached_property
    def output_width(self) -> int:
        return self.max_dim if self.pooling == "none" else sum(self.feature_dims)

    @functools.cached_property
    def uses_host(self) -> bool:
        return any(store_of(table) == "host" for table in self.tables)

    @functools.cached_property
    def has_cache(self) -> bool:
        return any(table.placement == "cached" for table in self.tables)

    @functools.cached_property
    def has_files(self) -> bool:
        return any(store_of(table) == "file" for table in self.tables)

    @functools.cached_property
    def is_placed(self) -> bool:
        return self.uses_host or self.has_files

    def row_parts(self, dtype: torch.dtype) -> Sequence[Part]:
        raise NotImplementedError

    def state_parts(self) -> list[tuple[Sequence[Part], torch.dtype]]:
        return []

    def first_cached_rows(self, dtype: torch.dtype) -> list[int]:
        """The cached rows before each table, and then the total."""
        pairs = zip(self.tables, self.row_parts(dtype), strict=True)
        return [0, *itertools.accumulate(p.rows * (t.placement == "cached") for t, p in pairs)]

    def describe_table(self, table: int) -> str:
        name = self.tables[table].name
        return f"table {table}" if name is None else f"table {name!r}"

    def describe_feature(self, feature: int) -> str:
        return f"feature {feature} ({self.describe_table(self.features[feature])})"


def layout_fields(
    tables: Sequence[Table],
    kind: type[Table],
    features: Sequence[int | str] | None,
    pooling: Pooling,
    bad_ids: str,
) -> dict[str, Any]:
    """From the arguments that every module's constructor has."""
    if not (isinstance(tables, Sequence) and tables and all(type(t) is kind for t in tables)):
        raise InputError(
            f"tables must be a list of one or more {kind.__name__}, not {tables!r:.200}"
        )
    if bad_ids not in ("raise", "skip"):
        raise InputError(f"bad_ids must be 'raise' or 'skip', not {bad_ids!r}")
    chosen = range(len(tables)) if features is None else features
    if isinstance(chosen, str) or not isinstance(chosen, Iterable):
        raise InputError(f"features must be a list of positions or names, not {features!r}")
    return {
        "tables": tuple(tables),
        "features": tuple(find_table(tables, table) for table in chosen),
        "pooling": pooling,
        "skip_bad_ids": bad_ids == "skip",
    }


def summarize(layout: Layout, notes: Sequence[str], **options: object) -> str:
    """For a module's repr, with a note for each table. An option that is false is left out."""
    shapes = [
        f"{table.name + ': ' if table.name else ''}{table.rows} x {table.dim}{note}"
        + {"device": "", "host": f" ({table.placement})", "file": f" in {table.path!r}"}[
            store_of(table)
        ]
        for table, note in zip(layout.tables, notes, strict=True)
    ]
    if len(shapes) > 8:
        shapes[6:] = [f"and {len(shapes) - 6} more"]
    shown = {
        "pooling": repr(layout.pooling),
        "optimizer": options.pop("optimizer", None),
        "features": layout.features != tuple(range(len(layout.tables))) and list(layout.features),
        **options,
        "bad_ids": layout.skip_bad_ids and "'skip'",
    }
    words = (f"{name}={value}" for name, value in shown.items() if value)
    return ", ".join([f"[{', '.join(shapes)}]", *words])


class Placement(NamedTuple):
    """The fields of `Feature` that tell where a table's rows lie."""

    rows: int
    dim: int
    first_weight: int
    row_stride: int


class KernelLayout(Layout, abc.ABC):
    """Tables that one kernel serves."""

    @property
    def whole(self) -> Layout:
        """The module's layout, under which a GPU keeps this kernel's faults."""
        return self

    @abc.abstractmethod
    def placement(self, table: int, dtype: torch.dtype) -> Placement:
        """A dim of 0 leaves the table to another kernel."""

    @abc.abstractmethod
    def widest_pack(self, usage: Usage) -> int:
        """The columns that a CUDA thread may move at once, if the tensors are aligned."""

    @abc.abstractmethod
    def variant(self, usage: Usage, width: int, pack: int) -> jit.Variant: ...
