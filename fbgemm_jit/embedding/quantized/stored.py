"""The tensors of a set of quantized tables: how they are made, read, moved, saved and loaded."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from fbgemm_jit.embedding import checkpoint
from fbgemm_jit.embedding.quantized import launch, rows
from fbgemm_jit.embedding.quantized.plan import ServingPlan, plan_from_text
from fbgemm_jit.embedding.quantized.remapping import PRUNED
from fbgemm_jit.embedding.quantized.table import FORMATS, QuantizedTable, row_bytes
from fbgemm_jit.embedding.table import find_table, row_chunks
from fbgemm_jit.errors import InputError
from fbgemm_jit.jit import gpu
from fbgemm_jit.jit.memory import checked_address, prefer_huge_pages


def default_alignment(probe: Tensor) -> int:
    """FBGEMM's, for the device of this tensor."""
    return 16 if gpu.runs_kernels_for(probe) else 1


class StoredQuantizedTables(nn.Module):
    """Holds one flat tensor for the rows of all tables, and one for their remappings."""

    weights: Tensor
    remapping: Tensor

    def __init__(self, plan: ServingPlan, aligns_by_device: bool, device: torch.device) -> None:
        """Rows start as zeros, and a pruned table's ids all as pruned."""
        super().__init__()
        self._plan_text = plan.to_text()
        self._aligns_by_device = aligns_by_device
        self.register_buffer("weights", _new_weights(plan, device))
        remapping = self.weights.new_empty(plan.remapping_shape, dtype=plan.remapping_dtype)
        self.register_buffer("remapping", prefer_huge_pages(remapping).fill_(PRUNED))

    @property
    def _plan(self) -> ServingPlan:
        return plan_from_text(self._plan_text)

    @property
    def tables(self) -> tuple[QuantizedTable, ...]:
        return self._plan.tables

    def table_weights(self, table: int | str) -> Tensor:
        """A table's stored rows with their padding, as a uint8 view that may be written to."""
        return self._plan.rows_in(self.weights, find_table(self.tables, table))

    def table_values(self, table: int | str) -> Tensor:
        """A table's stored rows, decoded into a new float32 tensor."""
        return rows.decode(self._plan, find_table(self.tables, table), self.table_weights(table))

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Any:
        """Behind `.to` and the like. Rows take the alignment of their new device."""
        probe, plan, was_meta = fn(self.weights.new_empty(0)), self._plan, self.weights.is_meta
        if (probe.dtype, fn(self.remapping.new_empty(0)).dtype) != (
            torch.uint8,
            self.remapping.dtype,
        ):
            raise InputError(f"quantized tables cannot be cast to {probe.dtype}")
        # Everything that can fail comes before the first change.
        remapping, weights = fn(self.remapping), self.weights
        if self._aligns_by_device and default_alignment(probe) != plan.row_alignment:
            plan = plan.aligned_to(default_alignment(probe))
            weights = _new_weights(plan, probe.device)
            if not was_meta:
                _copy_rows(self._plan, self.weights, plan, weights)
        self.weights = prefer_huge_pages(fn(weights))
        self.remapping, self._plan_text = remapping, plan.to_text()
        if was_meta:  # `to_empty` leaves whatever the memory held
            self.weights.zero_()
            self.remapping.fill_(PRUNED)
        return self

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        prefer_huge_pages(self.weights)

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        destination.update({prefix + key: value for key, value in _layout(self._plan).items()})

    def _load_from_state_dict(
        self,
        state_dict: dict[str, Any],
        prefix: str,
        local_metadata: dict[str, Any],
        strict: bool,
        missing_keys: list[str],
        unexpected_keys: list[str],
        error_msgs: list[str],
    ) -> None:
        for hook in self._load_state_dict_pre_hooks.values():
            hook(
                state_dict,
                prefix,
                local_metadata,
                strict,
                missing_keys,
                unexpected_keys,
                error_msgs,
            )
        keys = [prefix + key for key in ("weights", "remapping", *_layout(self._plan))]
        unexpected_keys.extend(k for k in state_dict if k.startswith(prefix) and k not in keys)
        missing = [key for key in keys if key not in state_dict]
        if missing == keys:
            missing_keys.extend(missing)
            return
        if missing:
            raise InputError(f"the checkpoint lacks {missing}, so it is not of quantized tables")
        saved_plan = _checked_plan(state_dict, prefix, self._plan)
        weights, remapping = state_dict[prefix + "weights"], state_dict[prefix + "remapping"]
        if local_metadata.get("assign_to_params_buffers", False):
            self.weights, self.remapping = weights, remapping
            self._plan_text = saved_plan.to_text()
        elif not self.weights.is_meta:
            # Or the rows could change, and the remapping then fail to follow.
            for key in keys[:2]:
                checked_address(state_dict[key], f"the checkpoint's {key}")
            with launch.writing(self._plan_text, self.weights), torch.inference_mode():
                _copy_rows(saved_plan, weights, self._plan, self.weights)
                self.remapping.copy_(remapping)


def _new_weights(plan: ServingPlan, device: torch.device) -> Tensor:
    weights = torch.empty(plan.first_bytes[-1], dtype=torch.uint8, device=device)
    return prefer_huge_pages(weights).zero_()


def _copy_rows(source_plan: ServingPlan, source: Tensor, plan: ServingPlan, target: Tensor) -> None:
    """Between plans that differ at most in alignment."""
    if source_plan.row_strides == plan.row_strides:
        target.copy_(source)
        return
    for i, table in enumerate(plan.tables):
        size = row_bytes(table)
        old, new = source_plan.rows_in(source, i)[:, :size], plan.rows_in(target, i)[:, :size]
        # Between devices, torch copies padded rows by way of a whole unpadded tensor.
        for chunk in row_chunks(len(old), size):
            new[chunk] = old[chunk]


def _layout(plan: ServingPlan) -> dict[str, Tensor]:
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


def _checked_plan(state_dict: dict[str, Any], prefix: str, plan: ServingPlan) -> ServingPlan:
    """Gives the plan that the checkpoint's bytes follow, if it is of these tables."""
    ours = _layout(plan)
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
    plan = plan.aligned_to(alignment)
    remapping = state_dict[prefix + "remapping"]
    if isinstance(remapping, Tensor) and remapping.dim() != len(plan.remapping_shape):
        raise InputError(f"the checkpoint was not saved with remapping={plan.remapping!r}")
    expected = {
        "weights": torch.empty(plan.first_bytes[-1], dtype=torch.uint8, device="meta"),
        "remapping": torch.empty(plan.remapping_shape, dtype=plan.remapping_dtype, device="meta"),
    }
    checkpoint.check_entries(state_dict, prefix, expected, assign=True)
    return plan
