"""Copies chosen segments when the caller has the offsets. See csrc/ops/picks.h."""

from typing import NamedTuple

import torch
from torch import Tensor

from fbgemm_jit.ops.checks import require
from fbgemm_jit.ops.launch import Field, Integers, Operation, empty, has_no_data, run
from fbgemm_jit.ops.segments import SHARED_MESSAGES, add_back, checked_hint, transfer

_MESSAGES = (
    *SHARED_MESSAGES,
    "{ends}[{0}] is {1}, but the chosen segment has only {2} rows to follow {3}",
    "lengths[{0}] is {1}, but offsets allow it from 0 to {2}",
    "the chosen lengths add up to {0}, which overflows the int32 of offsets",
)
_CHECK = Operation("steps", "picks", "CheckPicks", _MESSAGES)
_PLAN = Operation("steps", "picks", "PlanPicks", _MESSAGES)
_COPY = Operation("steps", "picks", "CopyPicks")


class Picks(NamedTuple):
    """Target segment (key, k) is source segment (key, indices[k]). Ends lack the offsets' 0."""

    keys: int
    batch_size: int
    indices: Tensor
    source: Tensor
    source_is_ends: bool
    target: Tensor
    target_is_ends: bool
    source_rows: int

    def check(self, hint: int | None, names: dict[str, str]) -> None:
        """Checks a `target` that holds the ends of segments.

        `names` has the keys "offsets", "ends" and "hint".
        """
        hint = checked_hint(names["hint"], hint, self.source_rows)
        run(_CHECK, self.target, *self._packed(), hint, indices="indices", **names)

    def plan(self, lengths: Tensor, hint_name: str, hint: int | None) -> Tensor:
        """Fills in a `target` of offsets, and gives its lengths."""
        new_lengths = lengths.new_empty(self.keys * self.indices.shape[0])
        hint = checked_hint(hint_name, hint, self.source_rows)
        fields = *self._packed(), Integers(lengths), Integers(new_lengths), hint
        run(_PLAN, self.target, *fields, indices="indices", offsets="offsets", hint=hint_name)
        return new_lengths

    def copy(self, values: Tensor, rows: int) -> Tensor:
        """Gives the chosen segments of `values`, which have so many rows in all."""
        result = empty(values, (rows, *values.shape[1:]))
        if not has_no_data(result):
            run(_COPY, result, *self._packed(), *transfer(values, result))
        return result

    def add_back(self, grad: Tensor) -> Tensor:
        """Gives the gradient of the source's rows, from that of the copy."""
        sources = self.copy(numbers(self.source_rows, grad.device), grad.shape[0])
        return add_back(grad, sources, self.source_rows)

    def _packed(self) -> tuple[Field, ...]:
        count = self.indices.shape[0]
        return (
            *(self.keys * count, self.keys, self.batch_size, count, Integers(self.indices)),
            *(Integers(self.source), self.source_is_ends),
            *(Integers(self.target), self.target_is_ends, self.source_rows),
        )


def numbers(count: int, device: torch.device, dtype: torch.dtype = torch.int64) -> Tensor:
    """Gives `arange(count)`, with a clear error for a count that no memory holds."""
    require(count < 2**62, "a result of {} rows is more than any memory holds", count)
    return torch.arange(count, dtype=dtype, device=device)
