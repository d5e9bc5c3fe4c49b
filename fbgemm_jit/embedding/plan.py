"""Everything about a set of trained tables that stays the same from call to call."""

import dataclasses
import functools
import math
from collections.abc import Sequence

import torch
from torch import Tensor

from fbgemm_jit import jit
from fbgemm_jit.embedding.layout import KernelLayout, Part, Placement
from fbgemm_jit.embedding.table import Shard, Store, Table, store_of
from fbgemm_jit.embedding.variants import Lookup, SampleGradient, Update, Usage
from fbgemm_jit.errors import InputError
from fbgemm_jit.optim.emit import emit
from fbgemm_jit.optim.rule import Node, Rule, Scope, StateKind

DTYPE_NAMES = {torch.float32: "float32", torch.float16: "float16", torch.bfloat16: "bfloat16"}
# Only a fused optimizer can train these, and their output is float32 by default.
_SMALL_DTYPE_NAMES = {torch.uint8: "uint8", torch.float8_e4m3fn: "float8_e4m3fn"}
ROW_DTYPE_NAMES = DTYPE_NAMES | _SMALL_DTYPE_NAMES
# A uint8 row's codes are followed by a scale and a bias in fp32.
SCALING_BYTES = 8

# With no optimizer, the "update" writes each row's gradient into a tensor of zeros.
STORE_GRADIENT = Rule("", (), (Node("gradient", Scope.ELEMENT),), weight=0)


@dataclasses.dataclass(frozen=True, eq=False)
class Plan(KernelLayout):
    # None follows the weights.
    output_dtype: str | None
    # None gives the weights a gradient.
    rule: Rule | None
    sparse: bool
    stochastic_rounding: bool
    # Whether the per-element states of the device's tables are in host memory as well.
    states_in_host: bool = False

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.output_dtype not in (None, *DTYPE_NAMES.values()):
            raise InputError(f"the output cannot be {self.output_dtype!r}")
        if self.sparse and self.rule is not None:
            raise InputError("sparse=True asks for a gradient, so it needs optimizer=None")
        if self.is_placed and self.rule is None:
            raise InputError(
                "a table with a placement or a path needs a fused optimizer, since its gradient "
                "would be as large as itself; to keep it as it is, use requires_grad_(False)"
            )

    @functools.cached_property
    def uses_host(self) -> bool:
        return self.states_in_host or any(store_of(table) == "host" for table in self.tables)

    @functools.cached_property
    def common_dim(self) -> int:
        return math.gcd(*(table.dim for table in self.tables))

    @functools.cached_property
    def _laid_out(self) -> dict[str, tuple[list[Part], dict[Store, int]]]:
        """Each store has its tables end to end. Gives their parts, and each store's size."""
        result: dict[str, tuple[list[Part], dict[Store, int]]] = {}
        for kind in ("rows", "scaled rows", "element", "row", "shared"):
            parts, ends = result.setdefault(kind, ([], {"device": 0, "host": 0, "file": 0}))
            for table in self.tables:
                store = store_of(table)
                if store != "file" and kind in ("row", "shared"):  # these are small
                    store = "device"
                elif store != "file" and kind == "element" and self.states_in_host:
                    store = "host"
                strides = {"row": 1, "shared": 0, "scaled rows": table.dim + SCALING_BYTES}
                parts.append(Part(store, ends[store], table.rows, strides.get(kind, table.dim)))
                ends[store] += table.rows * parts[-1].stride
        return result

    def row_parts(self, dtype: torch.dtype) -> Sequence[Part]:
        return self._laid_out["scaled rows" if dtype is torch.uint8 else "rows"][0]

    def state_parts(self) -> list[tuple[Sequence[Part], torch.dtype]]:
        pairs = zip(self.rule.states if self.rule else (), self.state_dtypes, strict=True)
        return [(self._laid_out[slot.kind][0], dtype) for slot, dtype in pairs]

    def parts_by_key(self, dtype: torch.dtype) -> dict[str, Sequence[Part]]:
        """Of the rows and of each state that tables have a part of, by its key in a checkpoint."""
        slots = [s for s in self.rule.states if s.kind != "shared"] if self.rule else []
        states = {f"state_{slot.name}": self._laid_out[slot.kind][0] for slot in slots}
        return {"weights": self.row_parts(dtype), **states}

    def weights_size(self, dtype: torch.dtype, store: Store = "device") -> int:
        return self._laid_out["scaled rows" if dtype is torch.uint8 else "rows"][1][store]

    def weights_shape(self, dtype: torch.dtype, store: Store = "device") -> tuple[int, int]:
        """The tables end to end, as the widest matrix in which each starts and ends on a row."""
        width = math.gcd(*(part.stride for part in self.row_parts(dtype)))
        return self.weights_size(dtype, store) // width, width

    def stored_tensors(self, dtype: torch.dtype, store: Store) -> dict[str, Tensor]:
        """Meta tensors for the rows and states that a module keeps in this store."""
        tensors = {
            "weights": torch.empty(self.weights_shape(dtype, store), dtype=dtype, device="meta")
        }
        for slot in self.rule.states if self.rule else ():
            if store == "device" or slot.kind == "element":
                size = self.state_size(slot.kind, store)
                tensors[f"state_{slot.name}"] = torch.empty(
                    size, dtype=torch.float32, device="meta"
                )
        return tensors

    @functools.cached_property
    def state_dtypes(self) -> list[torch.dtype]:
        slots, narrow = (self.rule.states, self.rule.narrow_states) if self.rule else ((), 0)
        return [torch.bfloat16 if narrow >> i & 1 else torch.float32 for i in range(len(slots))]

    def state_size(self, kind: StateKind, store: Store = "device") -> int:
        return 1 if kind == "shared" else self._laid_out[kind][1][store]

    def check_row_dtype(self, dtype: torch.dtype, role: str) -> None:
        if type(dtype) is not torch.dtype or dtype not in ROW_DTYPE_NAMES:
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
        _, first, rows, stride = self.row_parts(dtype)[table]
        # A GPU reads row 0 in place of a bad id, and an empty table may lie at the very end.
        return Placement(rows, self.tables[table].dim, first if rows else 0, stride)

    def widest_pack(self, usage: Usage) -> int:
        # The backward pass keeps several fp32 values for each column, so its packs stay at four.
        widest = 8 if usage.kind == "lookup" and usage.dtype != torch.float32 else 4
        return math.gcd(widest, self.common_dim)

    def variant(self, usage: Usage, width: int, pack: int) -> jit.Variant:
        rule = self.rule
        if usage.kind == "update":
            rule = rule or STORE_GRADIENT
        elif not (usage.training and rule and rule.lookup_scale is not None):
            rule = None
        common = (
            rule.name if rule else "",
            emit(rule) if rule else "",
            ROW_DTYPE_NAMES[usage.dtype],
            DTYPE_NAMES[self.output_for(usage.dtype)],
            self.pooling,
            width,
            pack,
        )
        if usage.kind == "lookup":
            return Lookup(*common, usage.ids_name, usage.weighted, placed=self.is_placed)
        if usage.kind == "sample_gradient":
            return SampleGradient(*common, placed=self.is_placed)
        if self.rule is None:
            return Update(*common, usage.weighted, False, "sparse" if self.sparse else "dense")
        rounds = self.stochastic_rounding and usage.dtype != torch.float32
        return Update(*common, usage.weighted, rounds, None, placed=self.is_placed)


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
