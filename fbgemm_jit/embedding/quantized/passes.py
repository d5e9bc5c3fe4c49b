"""Divides a quantized lookup among kernels: one that remaps ids, then one for each format."""

import dataclasses
import math

import torch

from fbgemm_jit import jit
from fbgemm_jit.embedding.layout import KernelLayout, Placement
from fbgemm_jit.embedding.plan import DTYPE_NAMES
from fbgemm_jit.embedding.quantized.plan import ServingPlan
from fbgemm_jit.embedding.quantized.table import FORMATS, row_bytes, stored_rows
from fbgemm_jit.embedding.table import Table
from fbgemm_jit.embedding.variants import Lookup, Remap, Usage

# Rows that are copied as they are stored go through the kernel as plain numbers.
_BYTES = "Codes<8>"


@dataclasses.dataclass(frozen=True, eq=False)
class _Pass(KernelLayout):
    plan: ServingPlan

    @property
    def whole(self) -> ServingPlan:
        return self.plan


@dataclasses.dataclass(frozen=True, eq=False)
class RemapPass(_Pass):
    def placement(self, table: int, dtype: torch.dtype) -> Placement:
        spec, (first, end) = self.tables[table], self.plan.first_slots[table : table + 2]
        return Placement(spec.rows, spec.dim, first * len(self.plan.remapping_shape), end - first)

    def widest_pack(self, usage: Usage) -> int:
        return 1

    def variant(self, usage: Usage, width: int, pack: int) -> jit.Variant:
        entries = "int64" if self.plan.remapping_dtype == torch.int64 else "int32"
        return Remap(entries, self.plan.remapping == "hash")


@dataclasses.dataclass(frozen=True, eq=False)
class FormatPass(_Pass):
    format: str

    @property
    def _bits(self) -> int:
        return 8 if self.plan.output == "stored" else FORMATS[self.format].bits

    def placement(self, table: int, dtype: torch.dtype) -> Placement:
        plan, unit = self.plan, max(self._bits // 8, 1)
        return Placement(
            stored_rows(plan.tables[table]),
            self.tables[table].dim if plan.tables[table].format == self.format else 0,
            plan.first_bytes[table] // unit,
            plan.row_strides[table] // unit,
        )

    def widest_pack(self, usage: Usage) -> int:
        # A row's codes follow its four bytes of scaling, so no access is wider than that.
        is_scaled = FORMATS[self.format].head_bytes and self.plan.output != "stored"
        own = [t for t in self.features if self.plan.tables[t].format == self.format]
        pack = math.gcd(4 if self._bits == 32 else 8, *(self.tables[t].dim for t in own))
        strides, starts = self.plan.row_strides, self.plan.first_bytes
        alignment = math.gcd(*(math.gcd(strides[t], starts[t]) for t in own))
        while alignment % min(pack * self._bits // 8, 4 if is_scaled else 16):
            pack //= 2
        return pack

    def variant(self, usage: Usage, width: int, pack: int) -> jit.Variant:
        plan = self.plan
        _, bits, head_bytes, dtype = FORMATS[self.format]
        fp8 = f"float8<{plan.fp8_exponent_bits:d}, {plan.fp8_exponent_bias:d}>"
        weights = DTYPE_NAMES[dtype] if dtype else f"nbit<{bits}>" if head_bytes else fp8
        output = "float32" if plan.output == "uint8" else plan.output
        if output == "stored":
            weights = output = _BYTES
        options = self.pooling, width, pack, usage.ids_name, usage.weighted
        mixed = bool(pack and plan.formats[1:])
        return Lookup("", "", weights, output, *options, mixed=mixed, placed=plan.is_placed)


def divide(plan: ServingPlan) -> tuple[RemapPass | None, list[FormatPass]]:
    is_pruned = any(plan.tables[table].kept_rows is not None for table in plan.features)
    remap = RemapPass(plan.tables, plan.features, plan.pooling, plan.skip_bad_ids, plan)
    tables: tuple[Table, ...] = plan.tables
    if plan.output == "stored":
        tables = tuple(Table(t.rows, row_bytes(t), t.name) for t in plan.tables)
    # The remapping has checked the ids, and turned the pruned ones into -1.
    common = tables, plan.features, plan.pooling, plan.skip_bad_ids or is_pruned, plan
    return remap if is_pruned else None, [FormatPass(*common, name) for name in plan.formats]
