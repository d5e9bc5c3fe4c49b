"""Where each table lies in a module's flat tensors, given its plan and the tables' sizes."""

import functools
import itertools
import math
import re
from collections.abc import Callable, Container, Iterator, Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from fbgemm_jit.embedding.store.plan import Plan, Sizes
from fbgemm_jit.embedding.store.table_plan import Region
from fbgemm_jit.optim.rule import StateKind

_CHUNK_BYTES = 8 << 20
# The size of a pruned table's hash table, which is FBGEMM's.
_SLOTS_PER_ROW, _SLOT_ALIGNMENT = 2, 32


class Part(NamedTuple):
    """One table's share of a flat tensor, counted in its elements."""

    region: Region
    first: int
    rows: int
    stride: int

    def of(self, tensor: Tensor) -> Tensor:
        """Gives this part of a flat tensor, as a matrix that shares its memory."""
        flat = tensor.detach().view(-1)
        return flat.narrow(0, self.first, self.rows * self.stride).view(self.rows, self.stride)


class Form(NamedTuple):
    """What a flat tensor must be."""

    shape: tuple[int, ...]
    dtype: torch.dtype
    size: int


class Layout:
    """Says where each table lies in a module's flat tensors.

    A *key* is "weights" for the rows, "state_NAME" for an optimizer's state, or "remapping".

    Each key has one tensor on the device and one in the host's memory, with its tables end to end.
    A state has no rows for the tables of other groups.
    """

    def __init__(self, plan: Plan, sizes: Sizes, dtype: torch.dtype) -> None:
        plan.check_row_dtype(dtype, "the tables' weights")
        self.plan, self.sizes, self.dtype = plan, sizes, dtype
        self.rows = [rows for rows, _ in sizes]
        self.total_rows = sum(self.rows)
        self.parts: dict[str, list[Part]] = {}
        self.forms: dict[Region, dict[str, Form]] = {"device": {}, "host": {}}
        self._add_rows()
        for group in plan.rule_groups:
            for i, (slot, key) in enumerate(zip(group.rule.states, group.state_keys, strict=True)):
                kind = torch.bfloat16 if group.rule.narrow_states >> i & 1 else torch.float32
                if slot.kind == "shared":
                    self.forms["device"][key] = Form((1,), kind, 1)
                else:
                    parts = self.state_parts(slot.kind, set(group.tables))
                    self._add(key, *parts, kind, slot.kind == "element")
        if plan.is_quantized:
            self._add_remapping()

    def state_parts(
        self, kind: StateKind, tables: Container[int] | None = None
    ) -> tuple[list[Part], dict[Region, int]]:
        """Lays out a state with a value for each "element", or for each "row", of some tables."""
        places = []
        for t, (table, rows) in enumerate(zip(self.plan.tables, self.rows, strict=True)):
            region = table.region
            if tables is not None and t not in tables:
                region, rows = "device", 0
            elif region in ("device", "host") and (kind == "row" or self.plan.states_in_host):
                region = "device" if kind == "row" else "host"  # those of a row are small
            places.append(Part(region, 0, rows, 1 if kind == "row" else table.dim))
        return _end_to_end(places)

    @functools.cached_property
    def first_cached_rows(self) -> list[int]:
        """The cached rows before each table, and then the total."""
        pairs = zip(self.plan.tables, self.parts["weights"], strict=True)
        return [0, *itertools.accumulate(p.rows * (t.placement == "cached") for t, p in pairs)]

    @functools.cached_property
    def widest_cached_row(self) -> int:
        """Gives the width of the widest cached row, in elements of the rows' tensor."""
        pairs = zip(self.plan.tables, self.parts["weights"], strict=True)
        return max((p.stride for t, p in pairs if t.placement == "cached" and p.rows), default=0)

    def copies(
        self, tensors: Mapping[tuple[Region, str], Tensor], target: Callable[[str, int], Tensor]
    ) -> list[tuple[Tensor, Tensor]]:
        """Pairs `target(key, table)` with that table's part of `tensors`, which have this layout.

        The targets may be placed and padded otherwise. Tables in files are left out.
        """
        pairs = []
        for key, parts in self.parts.items():
            for t, part in enumerate(parts):
                if (part.region, key) in tensors and not self.plan.tables[t].path:
                    new, old = target(key, t), part.of(tensors[part.region, key])
                    width = min(new.shape[1], old.shape[1])
                    # Between devices, torch copies padded rows by way of a whole unpadded tensor.
                    chunks = row_chunks(part.rows, width * old.itemsize)
                    pairs += [(new[chunk, :width], old[chunk, :width]) for chunk in chunks]
        return pairs

    def _add_rows(self) -> None:
        plan = self.plan
        places = [
            Part(table.region, 0, stored, plan.row_stride(table, self.dtype))
            for table, (_, stored) in zip(plan.tables, self.sizes, strict=True)
        ]
        # On a GPU a pruned id fetches row 0, so a table that keeps none still has room for one.
        least = [table.is_pruned and not plan.is_placed for table in plan.tables]
        parts, ends = _end_to_end(places, plan.table_alignment, least)
        # Trained rows are the widest matrix in which each table starts and ends on a row.
        width = None if plan.is_quantized else math.gcd(*(part.stride for part in parts))
        self._add("weights", parts, ends, self.dtype, True, width)

    def _add_remapping(self) -> None:
        places, is_hashed = [], self.plan.remapping == "hash"
        for table, (ids, kept) in zip(self.plan.tables, self.sizes, strict=True):
            slots = _round_up(_SLOTS_PER_ROW * max(kept, 1), _SLOT_ALIGNMENT) if is_hashed else ids
            places.append(Part("device", 0, slots * table.is_pruned, 2 if is_hashed else 1))
        parts, ends = _end_to_end(places)
        dtype = torch.int32 if max(map(max, self.sizes)) <= 2**31 else torch.int64
        self._add(
            "remapping", parts, ends, dtype, False, 2 if is_hashed and ends["device"] else None
        )

    def _add(
        self,
        key: str,
        parts: list[Part],
        ends: dict[Region, int],
        dtype: torch.dtype,
        may_be_in_host: bool,
        width: int | None = None,
    ) -> None:
        """Records a key's parts, and the form of its tensor in each region."""
        self.parts[key] = parts
        for region, forms in self.forms.items():
            if region == "device" or (may_be_in_host and self.plan.uses_host):
                size = ends[region]
                forms[key] = Form((size // width, width) if width else (size,), dtype, size)


def split_key(key: str) -> tuple[str, str]:
    """Gives the prefix of a key's group, and the key without it, as a table's file has it."""
    found = re.fullmatch(r"([a-z]+_)(\d+_)(.*)", key)
    return (found[2], found[1] + found[3]) if found else ("", key)


def _end_to_end(
    places: list[Part], alignment: int = 1, least_rows: Sequence[int] = ()
) -> tuple[list[Part], dict[Region, int]]:
    """Gives each part its start within its region, and each region its size."""
    ends: dict[Region, int] = {"device": 0, "host": 0}
    parts = []
    for (region, _, rows, stride), least in itertools.zip_longest(places, least_rows, fillvalue=0):  # type: ignore[misc]
        parts.append(Part(region, ends.get(region, 0), rows, stride))
        if region in ends:
            ends[region] += _round_up(max(rows, least) * stride, alignment)
    return parts, ends


def _round_up(size: int, multiple: int) -> int:
    return size + -size % multiple


def row_chunks(rows: int, row_bytes: int) -> Iterator[slice]:
    """Divides a table into parts that are small enough to copy."""
    step = max(_CHUNK_BYTES // row_bytes, 1)
    return (slice(start, min(start + step, rows)) for start in range(0, rows, step))


def float_chunks(rows: int, dim: int) -> Iterator[slice]:
    """Divides a table into parts that are small enough to hold as floats."""
    # A narrow row takes less room than its id and its range do.
    return row_chunks(rows, 4 * dim + 32)
