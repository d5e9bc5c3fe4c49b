"""Everything about a set of quantized tables that stays the same from call to call."""

import dataclasses
import functools
import itertools
from typing import Literal

import torch
from torch import Tensor

from fbgemm_jit.embedding.layout import Layout, Part
from fbgemm_jit.embedding.plan import DTYPE_NAMES
from fbgemm_jit.embedding.quantized.table import FORMATS, QuantizedTable, row_bytes, stored_rows
from fbgemm_jit.embedding.table import store_of
from fbgemm_jit.errors import InputError
from fbgemm_jit.ops.codecs import Minifloat

Remapping = Literal["array", "hash"]

OUTPUT_NAMES: dict[object, str] = dict(
    [*DTYPE_NAMES.items(), (torch.uint8, "uint8"), ("stored", "stored")]
)
# These are FBGEMM's.
_TABLE_ALIGNMENT = 128
_SLOTS_PER_ROW, _SLOT_ALIGNMENT = 2, 32


@dataclasses.dataclass(frozen=True, eq=False)
class ServingPlan(Layout):
    tables: tuple[QuantizedTable, ...]
    output: str
    row_alignment: int
    remapping: Remapping
    fp8_exponent_bits: int
    fp8_exponent_bias: int
    # Replaces `first_bytes`, for rows that someone else has laid out.
    given_first_bytes: tuple[int, ...] | None = None
    # With those, the size of the rows in host memory.
    given_host_bytes: int = 0

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.output not in OUTPUT_NAMES.values():
            raise InputError(f"the output cannot be {self.output!r}")
        if self.output == "stored" and (self.pooling != "none" or len(self.formats) > 1):
            raise InputError(
                "output_dtype='stored' needs pooling='none', and one format for all features"
            )
        if self.remapping not in ("array", "hash"):
            raise InputError(f"remapping must be 'array' or 'hash', not {self.remapping!r}")
        for name in ("row_alignment", "fp8_exponent_bits", "fp8_exponent_bias"):
            if type(getattr(self, name)) is not int:
                raise InputError(f"{name} must be an integer, not {getattr(self, name)!r}")
        if self.given_first_bytes is not None:
            self._check_given_layout()
        elif self.row_alignment not in [2**i for i in range(8)]:
            raise InputError(
                f"row_alignment must be a power of two up to 128, not {self.row_alignment}"
            )
        _ = self.fp8  # which checks its parameters

    def _check_given_layout(self) -> None:
        if self.row_alignment < 1:
            raise InputError(f"row_alignment must be at least 1, not {self.row_alignment}")
        for i, (table, start) in enumerate(zip(self.tables, self.first_bytes[:-1], strict=True)):
            total = self.host_bytes if store_of(table) == "host" else self.first_bytes[-1]
            unit, stride = max(FORMATS[table.format].bits // 8, 1), self.row_strides[i]
            end = start + self._rows_held(table) * stride
            if start % unit or stride % unit or start < 0 or end > total:
                raise InputError(
                    f"{self.describe_table(i)} has rows of {stride} bytes that start at byte "
                    f"{start}, but each must start at a multiple of {unit}, and all must lie "
                    f"within the {total} bytes of the weights"
                )

    def to_text(self) -> str:
        text = super().to_text().replace(',"given_host_bytes":0}', "}")
        return text.replace(',"given_first_bytes":null}', "}")

    @functools.cached_property
    def fp8(self) -> Minifloat:
        """It saturates at its largest code."""
        bits, bias = self.fp8_exponent_bits, self.fp8_exponent_bias
        return Minifloat(bits, bias, Minifloat.limit(bits, bias))

    @functools.cached_property
    def formats(self) -> tuple[str, ...]:
        """Those that some feature reads."""
        return tuple(dict.fromkeys(self.tables[table].format for table in self.features))

    @functools.cached_property
    def row_strides(self) -> tuple[int, ...]:
        return tuple(_round_up(row_bytes(table), self.row_alignment) for table in self.tables)

    @functools.cached_property
    def first_bytes(self) -> tuple[int, ...]:
        """Of each table within its store, and then the total of the device's."""
        if self.given_first_bytes is not None:
            return self.given_first_bytes
        ends = {store: self._ends(store) for store in ("device", "host")}
        starts = (0 if t.path else ends[store_of(t)][i] for i, t in enumerate(self.tables))
        return (*starts, ends["device"][-1])

    @functools.cached_property
    def host_bytes(self) -> int:
        return self._ends("host")[-1] if self.given_first_bytes is None else self.given_host_bytes

    @functools.cached_property
    def file_bytes(self) -> tuple[int, ...]:
        """Of the rows in each file."""
        return tuple(part.rows * part.stride for part in self._parts if part.store == "file")

    def _ends(self, store: str) -> list[int]:
        sizes = (
            _round_up(self._rows_held(table) * stride, _TABLE_ALIGNMENT)
            * (store_of(table) == store)
            for table, stride in zip(self.tables, self.row_strides, strict=True)
        )
        return [0, *itertools.accumulate(sizes)]

    def _rows_held(self, table: QuantizedTable) -> int:
        # On a GPU a pruned id fetches row 0, so there has to be one. `homes` has a spare one.
        return max(stored_rows(table), 0 if self.is_placed else 1)

    @functools.cached_property
    def _parts(self) -> tuple[Part, ...]:
        places = zip(self.tables, self.first_bytes, self.row_strides, strict=False)
        return tuple(
            Part(store_of(t), first, stored_rows(t), stride) for t, first, stride in places
        )

    def row_parts(self, dtype: torch.dtype) -> tuple[Part, ...]:
        return self._parts

    @functools.cached_property
    def first_slots(self) -> tuple[int, ...]:
        """Where each table's part of the remapping starts, and then the total."""

        def slots(table: QuantizedTable) -> int:
            if table.kept_rows is None:
                return 0
            if self.remapping == "array":
                return table.rows
            return _round_up(_SLOTS_PER_ROW * max(table.kept_rows, 1), _SLOT_ALIGNMENT)

        return (0, *itertools.accumulate(map(slots, self.tables)))

    @functools.cached_property
    def remapping_shape(self) -> tuple[int, ...]:
        slots = self.first_slots[-1]
        return (slots, 2) if self.remapping == "hash" and slots else (slots,)

    @functools.cached_property
    def remapping_dtype(self) -> torch.dtype:
        most = max(max(table.rows, stored_rows(table)) for table in self.tables)
        return torch.int32 if most <= 2**31 else torch.int64

    def rows_in(self, weights: Tensor, table: int) -> Tensor:
        """A view of one table's stored rows, with their padding, in the tensor of its store."""
        _, first, rows, stride = self._parts[table]
        return weights.narrow(0, first, rows * stride).view(rows, stride)

    def map_in(self, remapping: Tensor, table: int) -> Tensor:
        return remapping[self.first_slots[table] : self.first_slots[table + 1]]

    def aligned_to(self, row_alignment: int) -> "ServingPlan":
        return plan_from_text(dataclasses.replace(self, row_alignment=row_alignment).to_text())


def _round_up(size: int, multiple: int) -> int:
    return -(-size // multiple) * multiple


_plans: dict[str, ServingPlan] = {}


def plan_from_text(text: str) -> ServingPlan:
    """Always the same object for the same text, even for racing threads: plans are used as keys."""
    return _plans.get(text) or _plans.setdefault(text, _parse(text))


def _parse(text: str) -> ServingPlan:
    fields = ServingPlan.fields_from(text)
    fields["tables"] = tuple(QuantizedTable(**table) for table in fields["tables"])
    if fields.get("given_first_bytes"):
        fields["given_first_bytes"] = tuple(fields["given_first_bytes"])
    return ServingPlan(**fields)
