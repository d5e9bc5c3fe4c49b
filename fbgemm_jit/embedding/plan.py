"""Everything about a set of tables that stays the same from call to call."""

import dataclasses
import functools
import itertools
import json
import math
from typing import Literal

import torch

from fbgemm_jit.embedding.table import Table
from fbgemm_jit.errors import InputError
from fbgemm_jit.optim.rule import Rule, StateKind

Pooling = Literal["sum", "mean", "none"]
DTYPE_NAMES = {torch.float32: "float32", torch.float16: "float16", torch.bfloat16: "bfloat16"}

# Plans are stored, as text, in pickled modules and exported programs.
_FORMAT = 1


@dataclasses.dataclass(frozen=True, eq=False)
class Plan:
    """Operators take a plan as text, so that they hold no handle to a live object."""

    tables: tuple[Table, ...]
    # The table of each feature.
    features: tuple[int, ...]
    pooling: Pooling
    # None follows the weights.
    output_dtype: str | None
    # None gives the weights a gradient.
    rule: Rule | None
    sparse: bool
    stochastic_rounding: bool
    skip_bad_ids: bool

    def __post_init__(self) -> None:
        if not self.features:
            raise InputError("there must be at least one feature")
        if self.pooling not in ("sum", "mean", "none"):
            raise InputError(f"pooling must be 'sum', 'mean' or 'none', not {self.pooling!r}")
        if self.output_dtype not in (None, *DTYPE_NAMES.values()):
            raise InputError(f"the output cannot be {self.output_dtype!r}")
        if self.pooling == "none" and len(set(self.feature_dims)) > 1:
            raise InputError(
                f"without pooling the output is one [ids, dim] matrix, so every feature needs the "
                f"same dim, but they have {sorted(set(self.feature_dims))}; use a module for each"
            )
        if self.sparse and self.rule is not None:
            raise InputError("sparse=True asks for a gradient, so it needs optimizer=None")
        names = [table.name for table in self.tables if table.name is not None]
        if len(set(names)) < len(names):
            raise InputError(f"two tables are named {max(names, key=names.count)!r}")

    def to_text(self) -> str:
        return json.dumps({"format": _FORMAT, **dataclasses.asdict(self)}, separators=(",", ":"))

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
    def weights_shape(self) -> tuple[int, int]:
        """The tables end to end, as the widest matrix in which each starts and ends on a row."""
        width = math.gcd(*(table.dim for table in self.tables))
        return self.first_elements[-1] // width, width

    def state_size(self, kind: StateKind) -> int:
        return {"element": self.first_elements[-1], "row": self.first_rows[-1], "shared": 1}[kind]

    def describe_table(self, table: int) -> str:
        name = self.tables[table].name
        return f"table {table}" if name is None else f"table {name!r}"

    def describe_feature(self, feature: int) -> str:
        return f"feature {feature} ({self.describe_table(self.features[feature])})"


_plans: dict[str, Plan] = {}


def plan_from_text(text: str) -> Plan:
    """Always the same object for the same text, even for racing threads: plans are used as keys."""
    return _plans.get(text) or _plans.setdefault(text, _parse(text))


def _parse(text: str) -> Plan:
    fields = json.loads(text)
    if fields.pop("format") != _FORMAT:
        raise InputError("these tables were saved by a newer fbgemm_jit; upgrade it")
    fields["tables"] = tuple(Table(**table) for table in fields["tables"])
    fields["features"] = tuple(fields["features"])
    fields["rule"] = fields["rule"] and Rule.from_json(fields["rule"])
    return Plan(**fields)


def dtype_name(dtype: torch.dtype, role: str) -> str:
    if type(dtype) is not torch.dtype or dtype not in DTYPE_NAMES:
        raise InputError(f"{role} must be torch.float32, float16 or bfloat16, not {dtype!r}")
    return DTYPE_NAMES[dtype]
