"""Reads the list that FBGEMM_JIT_RECORD writes. It chooses among our kernels, and adds no code."""

import json
import re
import typing
from pathlib import Path
from typing import Any

import torch

from fbgemm_jit.embedding.store import Plan
from fbgemm_jit.embedding.variants import Kind, TableNeed, Usage
from fbgemm_jit.errors import InputError
from fbgemm_jit.jit.needs import FORMAT, Need
from fbgemm_jit.jit.source import Source
from fbgemm_jit.ops.launch import Operation

_NAME = re.compile(r"[A-Za-z_]\w*", re.ASCII)
_TYPE = re.compile(r"[\w<>:, -]+", re.ASCII)
# Of the first release's operations, those that have another form today.
_REPLACED = {
    "steps calibration Calibrate": "map calibration Calibrate",
    "steps infos CheckAndKeyLookups": "map infos CheckAndKeyLookups",
    "steps unary LookUpUnary": "map unary SumUnary",
    "steps unique_indices KeyIndices": "map unique_indices KeyIndices",
}
# And those whose calls may need more today, mostly a kernel for usual input.
_ADDED = {
    "map running_sums SegmentSums": (
        "map running_sums DirectSums<int32_t>",
        "map running_sums DirectSums<int64_t>",
    ),
    "column_blocks column_blocks CopyBlocks<ops::PooledTable>": (
        "steps column_blocks PooledWidth",
    ),
    "steps ranges Invert": (
        "map ranges InvertDirectly<int32_t>",
        "map ranges InvertDirectly<int64_t>",
    ),
    "steps reorder_ads ReorderAds": ("map reorder_ads ReorderDirectly",),
    "steps segments CopySegments": (
        "steps group_select SelectFromGroup",
        "steps segments SelectRows",
        "steps slices PlanMasked",
    ),
    "steps unique_indices KeyIndices": ("map ranges CheckClosedOffsets",),
}


def read(path: Path) -> list[Need]:
    """Reads the needs in a recorded list."""
    try:
        lines = path.read_text("utf-8-sig").split("\n")
    except (OSError, UnicodeError) as error:
        raise InputError(f"{path} cannot be read as UTF-8 text: {error}") from None
    needs = []
    for number, line in enumerate(lines, 1):
        try:
            needs += _parse(json.loads(line)) if line.strip() else []
        except (ValueError, LookupError, TypeError, AttributeError, OSError) as error:
            cause = error if isinstance(error, InputError) else repr(error)
            raise InputError(
                f"line {number} of {path} is not as FBGEMM_JIT_RECORD writes it: {cause}"
            ) from None
    if not needs:
        raise InputError(f"{path} lists no kernels")
    return needs


def _parse(record: dict[str, Any]) -> list[Need]:
    """Gives what the call that wrote a line needs today."""
    if record["format"] not in (1, FORMAT):
        raise InputError("a newer fbgemm_jit wrote it")
    if "operation" not in record:
        need = _table_need(record)
        need.variant_for("cpu")
        return [need]
    if record["format"] == FORMAT:
        return [_operation(*record["operation"])]
    old = " ".join(record["operation"])
    names = _REPLACED.get(old, old), *_ADDED.get(old, ())
    return [_operation(*name.split(" ", 2)) for name in names]


def _operation(primitive: str, header: str, struct: str) -> Need:
    if not (_NAME.fullmatch(primitive) and _NAME.fullmatch(header) and _TYPE.fullmatch(struct)):
        raise InputError("its operation is not the name of a type")
    operation = Operation(primitive, header, struct)
    known = _NAME.findall(" ".join(Source(operation, "cpu").headers.values()))
    if unknown := set(_NAME.findall(struct)) - {*known, "true", "false"}:
        raise InputError(f"this release has no {', '.join(sorted(unknown))}; record the list again")
    return operation


def _table_need(record: dict[str, Any]) -> Need:
    fields, text = record["usage"], json.dumps(record["tables"])
    dtypes = getattr(torch, fields["dtype"]), getattr(torch, fields["ids"])
    flags = bool(fields["weighted"]), bool(fields["training"])
    usage = Usage(fields["kind"], *dtypes, *flags, record["row_format"] or "")
    if usage.kind not in typing.get_args(Kind):
        raise InputError(f"its kind is {usage.kind!r}")
    if record["pack"] not in (0, 1, 2, 4, 8):
        raise InputError(f"its pack is {record['pack']!r}")
    return TableNeed(Plan.from_text(text), usage, int(record["pack"]))
