"""A quantized table in a file, which is written whole and then only read."""

import os
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from fbgemm_jit.embedding.placed.table_file import TableFile, creating
from fbgemm_jit.embedding.quantized.plan import ServingPlan
from fbgemm_jit.embedding.quantized.remapping import build_map
from fbgemm_jit.embedding.quantized.table import row_bytes, stored_rows
from fbgemm_jit.errors import InputError

_CONTENT = "quantized"


class ServedFile:
    """Keeps the file that it opened, even if another takes its name."""

    def __init__(self, plan: ServingPlan, table: int) -> None:
        self._plan, self._table = plan, table
        self._sizes = _sizes(plan, table)
        path = str(plan.tables[table].path)
        try:
            self._file = TableFile(path, writes=False)
        except FileNotFoundError:
            raise InputError(
                f"{path!r}, the file of {plan.describe_table(table)}, does not exist; "
                "save_table() and quantize(paths=...) make such files"
            ) from None
        self._file.expect(**_description(plan, table))
        if self._file.description.get("row_bytes") != plan.row_strides[table]:
            self._file.expect(row_alignment=plan.row_alignment)
        self.rows = self.copy_of_rows()

    def copy_of_rows(self) -> Tensor:
        """Flat. It shares the file's pages, and reads none, until it is used."""
        return self._section("weights")

    def read_map(self) -> Tensor:
        """The table's part of the module's remapping."""
        rows = self._section("remapping").view(_map_dtype(self._plan, self._table))
        try:
            return build_map(self._plan, self._table, rows)
        except InputError as error:
            raise InputError(f"in {self._file.path!r}, {error}") from None

    def _section(self, name: str) -> Tensor:
        if not self._sizes[name]:
            return torch.empty(0, dtype=torch.uint8, device="cpu")
        return self._file.section(name, self._sizes[name])


def write(
    path: str,
    plan: ServingPlan,
    table: int,
    rows: Iterable[Tensor],
    remapping: Iterable[Tensor],
) -> None:
    """Takes the stored rows in parts, and so the stored row of each id of a pruned table."""
    spec, stride, dtype = plan.tables[table], plan.row_strides[table], _map_dtype(plan, table)
    description = _description(plan, table)
    description |= {"row_alignment": plan.row_alignment, "row_bytes": stride}
    path, size = checked_target(path), row_bytes(spec)
    with creating(path, description, _sizes(plan, table), replaces=True) as put:
        sections = {
            "weights": (torch.constant_pad_nd(part[:, :size], (0, stride - size)) for part in rows),
            "remapping": (part.to(dtype) for part in remapping),
        }
        for name, parts in sections.items():
            done = 0
            for part in parts:
                put(name, done, _as_bytes(part))
                done += part.nbytes
        checked_target(path)  # hours may have passed


def checked_target(path: str) -> str:
    """Gives the name behind any links, if it is free or that of a quantized table."""
    path = os.path.realpath(path)
    if os.path.lexists(path):
        try:
            if not os.path.isfile(path):
                raise InputError(f"{path!r} is not a file")
            TableFile(path, writes=False).expect(content=_CONTENT)
        except InputError as error:
            raise InputError(f"{error}; only a quantized table's file is replaced") from None
    return path


def _description(plan: ServingPlan, table: int) -> dict[str, Any]:
    spec = plan.tables[table]
    names = ("fp8_exponent_bits", "fp8_exponent_bias") if spec.format == "fp8" else ()
    return {
        "content": _CONTENT,
        **{name: getattr(spec, name) for name in ("rows", "dim", "format", "kept_rows")},
        **{name: getattr(plan, name) for name in names},
    }


def _sizes(plan: ServingPlan, table: int) -> dict[str, int]:
    spec = plan.tables[table]
    sizes = {"weights": stored_rows(spec) * plan.row_strides[table]}
    if spec.kept_rows is not None:
        sizes["remapping"] = spec.rows * _map_dtype(plan, table).itemsize
    return sizes


def _map_dtype(plan: ServingPlan, table: int) -> torch.dtype:
    return torch.int32 if stored_rows(plan.tables[table]) <= 2**31 else torch.int64


def _as_bytes(tensor: Tensor) -> memoryview:
    data = bytearray(tensor.nbytes)
    torch.frombuffer(data, dtype=tensor.dtype).view(tensor.shape).copy_(tensor)
    return memoryview(data)
