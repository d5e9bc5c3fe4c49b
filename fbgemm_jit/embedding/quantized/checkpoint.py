"""Tells whether a checkpoint is of a set of quantized tables, and where it has their rows."""

import dataclasses
from typing import Any

import torch
from torch import Tensor

from fbgemm_jit.embedding import checkpoint
from fbgemm_jit.embedding.placed.checkpoint import HOST, saved_tables
from fbgemm_jit.embedding.quantized.plan import ServingPlan
from fbgemm_jit.embedding.quantized.table import FORMATS
from fbgemm_jit.errors import InputError

ROWS_KEYS = {"device": "weights", "host": HOST + "weights"}


def layout(plan: ServingPlan) -> dict[str, Tensor]:
    """The entries that tell what the bytes mean."""
    formats = [
        (FORMATS[table.format].number, -1 if table.kept_rows is None else table.kept_rows)
        for table in plan.tables
    ]
    entries = {
        "table_formats": formats,
        "fp8_exponent": (plan.fp8_exponent_bits, plan.fp8_exponent_bias),
        "row_alignment": plan.row_alignment,
    }
    return checkpoint.layout(plan) | {k: torch.tensor(v, device="cpu") for k, v in entries.items()}


def checked_plan(state_dict: dict[str, Any], prefix: str, plan: ServingPlan) -> ServingPlan:
    """Gives the plan that the checkpoint's bytes follow, if it is of these tables."""
    ours = layout(plan)
    checkpoint.check_layout(state_dict, prefix, plan)
    checkpoint.check_entries(state_dict, prefix, ours, assign=True)
    alignment: Any
    formats, fp8, alignment = (
        (ours[key] if state_dict[prefix + key].is_meta else state_dict[prefix + key]).tolist()
        for key in ("table_formats", "fp8_exponent", "row_alignment")
    )
    names = {entry.number: name for name, entry in FORMATS.items()}
    for i, (table, (number, kept)) in enumerate(zip(plan.tables, formats, strict=True)):
        saved = names.get(number), None if kept == -1 else kept
        if saved != (table.format, table.kept_rows):
            raise InputError(
                f"{plan.describe_table(i)} has format={table.format!r} and kept_rows="
                f"{table.kept_rows} here, but {saved[0]!r} and {saved[1]} in the checkpoint"
            )
    if fp8 != ours["fp8_exponent"].tolist() and any(t.format == "fp8" for t in plan.tables):
        raise InputError(
            f"the checkpoint's fp8 exponent has [bits, bias] = {fp8}, "
            f"not {ours['fp8_exponent'].tolist()}"
        )
    tables: Any = saved_tables(state_dict, prefix, plan)
    for i, (table, theirs) in enumerate(zip(plan.tables, tables, strict=True)):
        if table.path and not theirs.path:
            raise InputError(
                f"the checkpoint has rows for {plan.describe_table(i)}, but that is served "
                f"read-only from {table.path!r}"
            )
    plan = dataclasses.replace(plan, tables=tables).aligned_to(alignment)
    if plan.uses_host and prefix + ROWS_KEYS["host"] not in state_dict:
        raise InputError(f"the checkpoint lacks {prefix + ROWS_KEYS['host']}")
    remapping = state_dict[prefix + "remapping"]
    if isinstance(remapping, Tensor) and remapping.dim() != len(plan.remapping_shape):
        raise InputError(f"the checkpoint was not saved with remapping={plan.remapping!r}")
    expected = {
        "weights": torch.empty(plan.first_bytes[-1], dtype=torch.uint8, device="meta"),
        ROWS_KEYS["host"]: torch.empty(plan.host_bytes, dtype=torch.uint8, device="meta"),
        "remapping": torch.empty(plan.remapping_shape, dtype=plan.remapping_dtype, device="meta"),
    }
    checkpoint.check_entries(state_dict, prefix, expected, assign=True)
    return plan
