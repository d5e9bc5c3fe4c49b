"""Everything about a set of trained tables that stays the same from call to call."""

import dataclasses
import functools
import math

import torch

from fbgemm_jit import jit
from fbgemm_jit.embedding.layout import KernelLayout, Placement
from fbgemm_jit.embedding.table import Shard, Table
from fbgemm_jit.embedding.variants import Lookup, SampleGradient, Update, Usage
from fbgemm_jit.errors import InputError
from fbgemm_jit.optim.emit import emit
from fbgemm_jit.optim.rule import Node, Rule, Scope, StateKind

DTYPE_NAMES = {torch.float32: "float32", torch.float16: "float16", torch.bfloat16: "bfloat16"}
# Only a fused optimizer can train these, and their output is float32 by default.
_SMALL_DTYPE_NAMES = {torch.uint8: "uint8", torch.float8_e4m3fn: "float8_e4m3fn"}
_ROW_DTYPE_NAMES = DTYPE_NAMES | _SMALL_DTYPE_NAMES
# A uint8 row's codes are followed by a scale and a bias in fp32.
SCALING_BYTES = 8

# With no optimizer, the "update" writes each row's gradient into a tensor of zeros.
_STORE_GRADIENT = Rule("", (), (Node("gradient", Scope.ELEMENT),), weight=0)


@dataclasses.dataclass(frozen=True, eq=False)
class Plan(KernelLayout):
    # None follows the weights.
    output_dtype: str | None
    # None gives the weights a gradient.
    rule: Rule | None
    sparse: bool
    stochastic_rounding: bool

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.output_dtype not in (None, *DTYPE_NAMES.values()):
            raise InputError(f"the output cannot be {self.output_dtype!r}")
        if self.sparse and self.rule is not None:
            raise InputError("sparse=True asks for a gradient, so it needs optimizer=None")

    @functools.cached_property
    def common_dim(self) -> int:
        return math.gcd(*(table.dim for table in self.tables))

    def first_weight(self, table: int, dtype: torch.dtype) -> int:
        """The position -1 gives the end of the last table."""
        if dtype is torch.uint8:
            return self.first_elements[table] + SCALING_BYTES * self.first_rows[table]
        return self.first_elements[table]

    def weights_shape(self, dtype: torch.dtype) -> tuple[int, int]:
        """The tables end to end, as the widest matrix in which each starts and ends on a row."""
        width = math.gcd(*(self.placement(t, dtype).row_stride for t in range(len(self.tables))))
        return self.first_weight(-1, dtype) // width, width

    @functools.cached_property
    def state_dtypes(self) -> list[torch.dtype]:
        slots, narrow = (self.rule.states, self.rule.narrow_states) if self.rule else ((), 0)
        return [torch.bfloat16 if narrow >> i & 1 else torch.float32 for i in range(len(slots))]

    def state_size(self, kind: StateKind) -> int:
        return {"element": self.first_elements[-1], "row": self.first_rows[-1], "shared": 1}[kind]

    def check_row_dtype(self, dtype: torch.dtype, role: str) -> None:
        if type(dtype) is not torch.dtype or dtype not in _ROW_DTYPE_NAMES:
            raise InputError(
                f"{role} must be torch.float32, float16 or bfloat16, or for 8-bit rows uint8 or "
                f"float8_e4m3fn, not {dtype!r}"
            )
        if self.rule is None and dtype in _SMALL_DTYPE_NAMES:
            raise InputError(f"rows of {dtype} can have no gradient; give them a fused optimizer")

    def output_for(self, dtype: torch.dtype) -> torch.dtype:
        if dtype not in DTYPE_NAMES:
            self.check_row_dtype(dtype, "the tables")
            dtype = torch.float32
        return getattr(torch, self.output_dtype) if self.output_dtype else dtype

    def placement(self, table: int, dtype: torch.dtype) -> Placement:
        rows, dim = self.tables[table].rows, self.tables[table].dim
        stride = dim + SCALING_BYTES if dtype is torch.uint8 else dim
        # A GPU reads row 0 in place of a bad id, and an empty table may lie at the very end.
        return Placement(rows, dim, self.first_weight(table, dtype) if rows else 0, stride)

    def widest_pack(self, usage: Usage) -> int:
        # The backward pass keeps several fp32 values for each column, so its packs stay at four.
        widest = 8 if usage.kind == "lookup" and usage.dtype != torch.float32 else 4
        return math.gcd(widest, self.common_dim)

    def variant(self, usage: Usage, width: int, pack: int) -> jit.Variant:
        rule = self.rule
        if usage.kind == "update":
            rule = rule or _STORE_GRADIENT
        elif not (usage.training and rule and rule.lookup_scale is not None):
            rule = None
        common = (
            rule.name if rule else "",
            emit(rule) if rule else "",
            _ROW_DTYPE_NAMES[usage.dtype],
            DTYPE_NAMES[self.output_for(usage.dtype)],
            self.pooling,
            width,
            pack,
        )
        if usage.kind == "lookup":
            return Lookup(*common, usage.ids_name, usage.weighted)
        if usage.kind == "sample_gradient":
            return SampleGradient(*common)
        if self.rule is None:
            return Update(*common, usage.weighted, False, "sparse" if self.sparse else "dense")
        rounds = self.stochastic_rounding and usage.dtype != torch.float32
        return Update(*common, usage.weighted, rounds, None)


_plans: dict[str, Plan] = {}


def plan_from_text(text: str) -> Plan:
    """Always the same object for the same text, even for racing threads: plans are used as keys."""
    return _plans.get(text) or _plans.setdefault(text, _parse(text))


def _parse(text: str) -> Plan:
    fields = Plan.fields_from(text)
    fields["tables"] = tuple(
        (Table if table["rows"] else Shard)(**table) for table in fields["tables"]
    )
    fields["rule"] = fields["rule"] and Rule.from_json(fields["rule"])
    return Plan(**fields)


def dtype_name(dtype: torch.dtype, role: str) -> str:
    if type(dtype) is not torch.dtype or dtype not in DTYPE_NAMES:
        raise InputError(f"{role} must be torch.float32, float16 or bfloat16, not {dtype!r}")
    return DTYPE_NAMES[dtype]
