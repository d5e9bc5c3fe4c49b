"""What a set of tables is, and how it is looked up and trained. Row counts are no part of it."""

import collections
import dataclasses
import functools
import json
import math
from typing import Any, Literal, NamedTuple

import torch

from fbgemm_jit.embedding.store.formats import DTYPE_NAMES, ROW_DTYPE_NAMES, SCALING_BYTES
from fbgemm_jit.embedding.store.table_plan import Keying, TablePlan
from fbgemm_jit.errors import InputError
from fbgemm_jit.ops.codecs import Minifloat
from fbgemm_jit.optim.rule import GRADIENT_SCALE, Rule, StateSlot

Pooling = Literal["sum", "mean", "max", "none"]
Remapping = Literal["array", "hash"]
# For each table, how many ids it has and how many rows it stores. Only pruning sets them apart.
Sizes = tuple[tuple[int, int], ...]

# Of the text, which pickled modules and exported programs hold.
_FORMAT = 2


class Group(NamedTuple):
    """Features with names that one lookup serves."""

    # Of that lookup's plan.
    text: str
    names: tuple[str, ...]
    # The columns that each has in the output.
    widths: tuple[int, ...]
    is_pooled: bool
    # Whether it reads only frozen tables, while another group has the backward pass.
    is_frozen: bool


class RuleGroup(NamedTuple):
    """The tables that share a rule, its states and its hyperparameters."""

    rule: Rule
    # Before the names of those in their keys: nothing for the plan's rule, or "2_" for table 2's.
    prefix: str
    tables: tuple[int, ...]

    @property
    def state_keys(self) -> list[str]:
        return [f"state_{self.prefix}{slot.name}" for slot in self.rule.states]

    @property
    def table_states(self) -> dict[str, StateSlot]:
        """The states of which each table has its own part, by key."""
        pairs = zip(self.state_keys, self.rule.states, strict=True)
        return {key: slot for key, slot in pairs if slot.kind != "shared"}

    @property
    def numbers(self) -> list[str]:
        """Names the group's hyperparameters as `Plan.numbers` has them."""
        return [n if n == GRADIENT_SCALE else self.prefix + n for n in self.rule.hyperparameters]


@dataclasses.dataclass(frozen=True, eq=False)
class Plan:
    """Decides which kernels a module needs. Operators take it as `text`, so a graph holds that."""

    tables: tuple[TablePlan, ...]
    # The table of each feature.
    features: tuple[int, ...]
    pooling: Pooling = "sum"
    skip_bad_ids: bool = False
    # The name of a dtype, or "stored" for quantized rows as they are. None follows the rows.
    output: str | None = None

    feature_names: tuple[str, ...] = ()
    # Each feature's own, if they differ or if no one lookup serves all. It then has `parts`.
    poolings: tuple[Pooling, ...] = ()
    # For such a part, the positions of its features in the whole plan.
    part_of: tuple[int, ...] = ()

    # For trained tables. With no rule, their rows get a gradient.
    rule: Rule | None = None
    sparse: bool = False
    stochastic_rounding: bool = False
    # Whether the per-element states of the device's tables are in host memory as well.
    states_in_host: bool = False
    # Whether the gradient of per-sample weights takes rows that have changed since their lookup.
    takes_changed_rows: bool = False
    # For a gradient that waits for its update: whether each row's squared norm takes the place of
    # its sparse gradient, and whether unpooled rows of any width are padded to the widest.
    gives_squares: bool = False
    pads: bool = False

    # For quantized tables. Rows and tables start at multiples of so many bytes.
    row_alignment: int = 1
    table_alignment: int = 1
    remapping: Remapping = "array"
    fp8_exponent_bits: int = 4
    fp8_exponent_bias: int = 7

    def __post_init__(self) -> None:
        if not self.features:
            raise InputError("there must be at least one feature")
        if own := self.poolings:
            is_mixed = bool(self._partition()) or own.count(own[0]) < len(own)
            # The kernels for means can give sums too.
            common = "mean" if "mean" in own else "sum" if is_mixed else own[0]
            object.__setattr__(self, "pooling", common)
            object.__setattr__(self, "poolings", own if is_mixed else ())
        if self.pooling not in ("sum", "mean", "max", "none"):
            raise InputError(
                f"pooling must be 'sum', 'mean', 'max' or 'none', not {self.pooling!r}"
            )
        for t, table in enumerate(self.tables):
            if table.path and table.max_norm is not None:
                raise InputError(
                    f"max_norm has lookups rewrite the rows of {self.describe_table(t)}, but only "
                    "an update may write to a file; leave out max_norm, or the path"
                )
        outputs = None, *DTYPE_NAMES.values(), *("uint8", "stored") * self.is_quantized
        if self.output not in outputs:
            raise InputError(f"the output cannot be {self.output!r}")
        is_one_lookup = not self.parts  # which checks them
        is_unfit = self.pooling != "none" or len(self.formats) > 1
        if self.output == "stored" and is_one_lookup and is_unfit:
            raise InputError(
                "output_dtype='stored' needs pooling='none', and one format for all features"
            )
        dims = sorted({self.tables[table].dim for table in self.features})
        if self.pooling == "none" and len(dims) > 1 and not self.pads:
            raise InputError(
                f"without pooling the output is one [ids, dim] matrix, so every feature needs the "
                f"same dim, but they have {dims}; give the features names, in a dict"
            )
        for name, count in collections.Counter(table.name for table in self.tables).items():
            if name is not None and count > 1:
                raise InputError(f"two tables are named {name!r}")
        if self.sparse and self.rule is not None:
            raise InputError("sparse=True asks for a gradient, so it needs optimizer=None")
        if self.trains_keys and self.rule is None:
            raise InputError(
                "a KeyedTable needs a fused optimizer, since no parameter of torch's can grow; to "
                "keep it as it is, use requires_grad_(False)"
            )
        if self.is_placed and self.rule is None and not self.is_quantized:
            raise InputError(
                "a table with a placement or a path needs a fused optimizer, since its gradient "
                "would be as large as itself; to keep it as it is, use requires_grad_(False)"
            )
        if self.remapping not in ("array", "hash"):
            raise InputError(f"remapping must be 'array' or 'hash', not {self.remapping!r}")
        for name in ("row_alignment", "fp8_exponent_bits", "fp8_exponent_bias"):
            if type(getattr(self, name)) is not int:
                raise InputError(f"{name} must be an integer, not {getattr(self, name)!r}")
        if self.row_alignment < 1:
            raise InputError(f"row_alignment must be at least 1, not {self.row_alignment}")
        _ = self.fp8  # which checks its parameters

    @functools.cached_property
    def text(self) -> str:
        """The plan as JSON, the form in which operators take it."""
        return json.dumps({"format": _FORMAT, **dataclasses.asdict(self)}, separators=(",", ":"))

    @staticmethod
    def from_text(text: str) -> "Plan":
        """Reads a plan from its `text`."""
        return read_text(text)[0]

    @functools.cached_property
    def parts(self) -> tuple["Plan", ...]:
        """A plan for each lookup, if the features need several, and otherwise nothing."""
        return tuple(
            dataclasses.replace(
                self,
                features=tuple(self.features[f] for f in chosen),
                feature_names=tuple(self.feature_names[f] for f in chosen),
                poolings=tuple(self.poolings[f] for f in chosen),
                part_of=tuple(chosen),
            )
            for chosen in self._partition()
        )

    @functools.cached_property
    def joined(self) -> "Plan":
        """The plan that updates all parts at once.

        An id that has its own gradient is a bag by itself.
        """
        if not self.parts:
            return self
        order = [f for part in self.parts for f in part.part_of]
        return dataclasses.replace(
            self,
            features=tuple(self.features[f] for f in order),
            feature_names=tuple(self.feature_names[f] for f in order),
            poolings=tuple("mean" if self.poolings[f] == "mean" else "sum" for f in order),
        )

    @functools.cached_property
    def groups(self) -> tuple[Group, ...]:
        """The features of each lookup in a call by name."""
        extra = SCALING_BYTES * (self.output == "uint8")
        trains = not self.frozen.issuperset(self.features)
        return tuple(
            Group(plan.text, plan.feature_names, widths, plan.pooling != "none", is_frozen)
            for plan in (self.parts or (self,) * bool(self.feature_names))
            for widths in [tuple(dim + extra for dim in plan.feature_dims)]
            for is_frozen in [trains and self.frozen.issuperset(plan.features)]
        )

    def _partition(self) -> list[list[int]]:
        """Gives the features of each lookup, or nothing if there is only one."""
        alike: dict[object, list[int]] = {}
        has_only_maxima = all(pooling == "max" for pooling in self.poolings)
        for f, (t, pooling) in enumerate(zip(self.features, self.poolings, strict=False)):
            key: object = f  # a maximum's ids come by themselves, so that the host can count them
            if pooling in ("sum", "mean") or has_only_maxima:
                key = None
            elif pooling == "none":
                key = self.tables[t].dim, self.output == "stored" and self.tables[t].format
            alike.setdefault(key, []).append(f)
        return list(alike.values()) if len(alike) > 1 else []

    @functools.cached_property
    def is_quantized(self) -> bool:
        return bool(self.tables[0].format)

    @functools.cached_property
    def formats(self) -> tuple[str, ...]:
        """The formats that some feature reads. Each has a kernel of its own."""
        return tuple(dict.fromkeys(self.tables[table].format for table in self.features))

    @functools.cached_property
    def rule_groups(self) -> tuple[RuleGroup, ...]:
        """The group of the plan's rule, which may have no tables, and one for each table's own."""
        if self.rule is None:
            return ()
        others = tuple(t for t, table in enumerate(self.tables) if not table.rule)
        own = (
            RuleGroup(table.rule, f"{t}_", (t,))
            for t, table in enumerate(self.tables)
            if table.rule
        )
        return RuleGroup(self.rule, "", others), *own

    def group_of(self, table: int) -> RuleGroup:
        """Gives the rule group that a table is in."""
        rule = self.tables[table].rule
        return RuleGroup(rule, f"{table}_", (table,)) if rule else self.rule_groups[0]

    @functools.cached_property
    def numbers(self) -> list[str]:
        """Names the hyperparameters that a call has after `max_gradient`."""
        names = dict.fromkeys(name for group in self.rule_groups for name in group.numbers)
        return sorted(names, key=GRADIENT_SCALE.__eq__)

    @functools.cached_property
    def rates(self) -> list[int]:
        """Where the learning rates are among a call's hyperparameters."""
        names = {f"{group.prefix}lr" for group in self.rule_groups}
        return [i for i, name in enumerate(self.numbers, 1) if name in names]

    @functools.cached_property
    def frozen(self) -> frozenset[int]:
        """The positions of the tables that are frozen."""
        return frozenset(t for t, table in enumerate(self.tables) if table.frozen)

    @functools.cached_property
    def has_fp8(self) -> bool:
        return any(table.format == "fp8" for table in self.tables)

    @functools.cached_property
    def serves_keys(self) -> bool:
        """Whether some quantized table is keyed."""
        return self.is_quantized and self.has_keys

    @functools.cached_property
    def trains_keys(self) -> bool:
        """Whether some trained table is keyed."""
        return self.has_keys and not self.is_quantized

    @functools.cached_property
    def is_remapped(self) -> bool:
        """Whether a pass turns ids into stored rows before quantized tables are looked up."""
        return self.serves_keys or any(self.tables[table].is_pruned for table in self.features)

    @functools.cached_property
    def has_keys(self) -> bool:
        return any(table.keys for table in self.tables)

    @functools.cached_property
    def has_padding(self) -> bool:
        return any(self.tables[table].padding_idx is not None for table in self.features)

    @functools.cached_property
    def has_max_norm(self) -> bool:
        return any(self.tables[table].max_norm is not None for table in self.features)

    @functools.cached_property
    def scales_by_frequency(self) -> bool:
        return any(self.tables[table].scale_grad_by_freq for table in self.features)

    @functools.cached_property
    def sums_bags(self) -> bool:
        """Whether bags are pooled by a sum or a mean.

        If not, ids have no weights, and an update takes a gradient with a row for each id.
        """
        return self.pooling in ("sum", "mean")

    @functools.cached_property
    def uses_host(self) -> bool:
        return self.states_in_host or any(table.region == "host" for table in self.tables)

    @functools.cached_property
    def has_cache(self) -> bool:
        return any(table.placement == "cached" for table in self.tables)

    @functools.cached_property
    def has_files(self) -> bool:
        return any(table.path for table in self.tables)

    @functools.cached_property
    def is_placed(self) -> bool:
        """Whether some table or state is outside the module's flat tensors on the device."""
        return self.uses_host or self.has_files or self.has_keys

    @functools.cached_property
    def feature_dims(self) -> tuple[int, ...]:
        """The columns that a kernel writes for each feature."""
        tables = (self.tables[table] for table in self.features)
        return tuple(t.row_bytes if self.output == "stored" else t.dim for t in tables)

    @functools.cached_property
    def max_dim(self) -> int:
        return max(self.feature_dims)

    @functools.cached_property
    def common_dim(self) -> int:
        """The greatest width that divides every table's."""
        return math.gcd(*(table.dim for table in self.tables))

    @functools.cached_property
    def output_width(self) -> int:
        return self.max_dim if self.pooling == "none" else sum(self.feature_dims)

    @functools.cached_property
    def positions(self) -> dict[str, int]:
        """The position of each table that has a name."""
        return {table.name: t for t, table in enumerate(self.tables) if table.name is not None}

    @functools.cached_property
    def fp8(self) -> Minifloat:
        """The codec of "fp8" rows, which saturates at its largest code."""
        bits, bias = self.fp8_exponent_bits, self.fp8_exponent_bias
        return Minifloat(bits, bias, Minifloat.limit(bits, bias))

    def row_stride(self, table: TablePlan, dtype: torch.dtype) -> int:
        """Gives the distance between a table's rows, in elements of their tensor."""
        if table.format:
            return table.row_bytes + -table.row_bytes % self.row_alignment
        return table.dim + SCALING_BYTES * (dtype is torch.uint8)

    def dims_in(self, format: str) -> list[int]:
        """Gives `feature_dims` for the kernel of one format, with 0 for other formats' features."""
        pairs = zip(self.features, self.feature_dims, strict=True)
        return [dim if self.tables[table].format == format else 0 for table, dim in pairs]

    def check_row_dtype(self, dtype: torch.dtype, role: str) -> None:
        """Refuses a dtype that these tables' rows cannot have."""
        if self.is_quantized and dtype is not torch.uint8:
            raise InputError(f"{role} must be torch.uint8, not {dtype}")
        if type(dtype) is not torch.dtype or dtype not in ROW_DTYPE_NAMES:
            raise InputError(
                f"{role} must be torch.float32, float16 or bfloat16, or for 8-bit rows uint8 or "
                f"float8_e4m3fn, not {dtype!r}"
            )
        if not (self.rule or self.is_quantized or dtype in DTYPE_NAMES):
            raise InputError(f"rows of {dtype} can have no gradient; give them a fused optimizer")

    def kernel_output(self, dtype: torch.dtype) -> torch.dtype:
        """Gives the dtype that a kernel writes for such rows. 8-bit output is encoded later."""
        self.check_row_dtype(dtype, "the tables' weights")
        name = self.output or DTYPE_NAMES.get(dtype, "float32")
        found: torch.dtype = getattr(torch, {"stored": "uint8", "uint8": "float32"}.get(name, name))
        return found

    def describe_table(self, table: int) -> str:
        """Names a table for an error message."""
        name = self.tables[table].name
        return f"table {table}" if name is None else f"table {name!r}"

    def describe_feature(self, feature: int) -> str:
        """Names a feature and its table for an error message."""
        names = self.feature_names
        name = repr(names[feature]) if len(names) == len(self.features) else feature
        return f"feature {name} ({self.describe_table(self.features[feature])})"


@functools.lru_cache(16)
def read_text(text: str) -> tuple[Plan, Sizes | None]:
    """Gives the plan of a text, and the sizes too if it is of format 1, which had them."""
    fields: dict[str, Any] = json.loads(text)
    version, tables, sizes = fields.pop("format"), fields["tables"], None
    if version == 1:
        kept = [table.pop("kept_rows", None) for table in tables]
        rows = [table.pop("rows") for table in tables]
        sizes = tuple((n, n if k is None else k) for n, k in zip(rows, kept, strict=True))
        tables = [
            TablePlan(**t, is_pruned=k is not None) for t, k in zip(tables, kept, strict=True)
        ]
        fields.setdefault("output", fields.pop("output_dtype", None))
        fields = {name: value for name, value in fields.items() if not name.startswith("given_")}
        fields["table_alignment"] = 128 if tables[0].format else 1
    elif version != _FORMAT:
        raise InputError("these tables were saved by a newer fbgemm_jit; upgrade it")
    tables = (TablePlan(*table) for table in tables)
    fields["tables"] = tuple(
        t._replace(rule=t.rule and Rule.from_json(t.rule), keys=t.keys and _read_keying(t.keys))
        for t in tables
    )
    for name in fields.keys() & {"features", "feature_names", "poolings", "part_of"}:
        fields[name] = tuple(fields[name])
    fields["rule"] = fields.get("rule") and Rule.from_json(fields["rule"])
    return Plan(**fields), sizes


def _read_keying(fields: list[Any]) -> Keying:
    return Keying._make(tuple(each) if isinstance(each, list) else each for each in fields)
