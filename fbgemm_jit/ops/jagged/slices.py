"""Keeps some of the rows of every segment."""

from typing import Any

import torch
from torch import Tensor

from fbgemm_jit.ops import checks
from fbgemm_jit.ops.declare import operator
from fbgemm_jit.ops.launch import Integers, Operation, empty, has_no_data, read_size, run
from fbgemm_jit.ops.segments import (
    SHARED_MESSAGES,
    add_back,
    copy_segments,
    offsets_of,
    select_rows,
    transfer,
)

_MESSAGES = (
    *SHARED_MESSAGES,
    "start[{0}] is {1}, but must be from 0 to the segment's length of {2}",
    "src_start[{0}] is {1}, but cannot be negative",
    "tgt_start[{0}] is {1}, but cannot be negative",
)
_PLAN = Operation("steps", "slices", "PlanSlices", _MESSAGES)
_PLAN_MASKED = Operation("steps", "slices", "PlanMasked")
_COPY = Operation("steps", "slices", "CopySlices", _MESSAGES)


def _jagged(prefix: str, values: Tensor, lengths: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Checks values and lengths, and gives them fit for a kernel, with their offsets."""
    values = checks.rows(f"{prefix}values", values, values.device)
    lengths = checks.vector(f"{prefix}lengths", lengths, values.device)
    limit = f"the length of {prefix}values", values.shape[0]
    return values, lengths, offsets_of(f"{prefix}lengths", lengths, limit)


def _one_each(name: str, tensor: Tensor, lengths: Tensor) -> Tensor:
    """Checks a vector that needs an entry for each of `lengths`, and gives so many."""
    tensor = checks.vector(name, tensor, lengths.device)
    return checks.leading(name, tensor, lengths.shape[0], "one for each of x_lengths")


def _slice(
    values: Tensor, lengths: Tensor, offsets: Tensor, start: Tensor | None, name: str, most: int
) -> tuple[Tensor, Tensor]:
    checks.require(most >= 0, "{} is {}, but cannot be negative", name, most)
    count = lengths.shape[0]
    new_lengths, new_offsets = lengths.new_empty(count), torch.empty_like(offsets)
    run(_PLAN, offsets, count, offsets, Integers(start), most, Integers(new_lengths), new_offsets)
    shape = read_size(new_offsets), *values.shape[1:]
    return copy_segments(values, offsets, shape, new_offsets, count, skips=start), new_lengths


def _gradient(
    grads: tuple[Tensor, Tensor],
    x_lengths: Tensor,
    start: Tensor,
    slice_length: int,
    x_values_shape: torch.Size,
    result_shape: list[torch.Size],
) -> dict[str, Any]:
    grad, rows = grads[0], x_values_shape[0]
    start = checks.leading("start", start, x_lengths.shape[0], "one for each of x_lengths")
    tails = x_lengths.long() - start
    kept = tails.clamp(max=slice_length)
    # Each segment is three, of which the slice is the second.
    thirds = torch.stack([start.long(), kept, tails - kept], 1).flatten()
    chosen = 3 * torch.arange(start.shape[0], device=grad.device) + 1
    _, sources, _ = torch.ops.fbgemm_jit.permute_1D_sparse_data(
        chosen, thirds, torch.arange(rows, device=grad.device), None, result_shape[0][0]
    )
    return {"x_values": add_back(grad, sources, rows)}


@operator("jagged_slice", gradient=_gradient)
def jagged_slice(
    x_values: Tensor, x_lengths: Tensor, start: Tensor, slice_length: int
) -> tuple[Tensor, Tensor]:
    """Gives the values and lengths of up to `slice_length` rows from each segment's `start`."""
    values, lengths, offsets = _jagged("x_", x_values, x_lengths)
    start = _one_each("start", start, lengths)
    return _slice(values, lengths, offsets, start, "slice_length", slice_length)


@operator("jagged_slice_forward")
def jagged_slice_forward(
    x_values: Tensor,
    x_lengths: Tensor,
    src_start: Tensor,
    output_lengths: Tensor,
    tgt_start: Tensor,
    num_output_rows: int,
    slice_length: int,
    fill_zeros: bool,
) -> Tensor:
    """Copies up to `slice_length` rows of each segment from `src_start` to `tgt_start` in zeros."""
    values, lengths, offsets = _jagged("x_", x_values, x_lengths)
    checks.require(slice_length >= 0, "slice_length is {}, but cannot be negative", slice_length)
    src_start = _one_each("src_start", src_start, lengths)
    tgt_start = _one_each("tgt_start", tgt_start, lengths)
    output_lengths = _one_each("output_lengths", output_lengths, lengths)
    new_offsets = offsets_of("output_lengths", output_lengths, ("num_output_rows", num_output_rows))
    result = empty(values, (num_output_rows, *values.shape[1:]))
    if not has_no_data(result):
        tails = offsets, Integers(src_start), new_offsets, Integers(tgt_start)
        run(_COPY, result, len(lengths), *tails, slice_length, *transfer(values, result))
    return result


@operator("jagged_1d_to_truncated_values")
def truncated_values(values: Tensor, lengths: Tensor, max_truncated_length: int) -> Tensor:
    """Gives the first `max_truncated_length` values of each segment, end to end."""
    jagged = _jagged("", values, lengths)
    return _slice(*jagged, None, "max_truncated_length", max_truncated_length)[0]


@operator("masked_select_jagged_1d")
def masked_select(
    values: Tensor, lengths: Tensor, mask: Tensor, check_length: bool | None = False
) -> tuple[Tensor, Tensor]:
    """Gives the values where `mask` is true, and how many each segment keeps."""
    values, lengths, _ = _jagged("", values, lengths)
    mask = checks.vector("mask", mask, values.device, (torch.bool,))
    if check_length:
        checks.check_length("mask", mask, values.shape[0], "one for each of values")
    offsets = offsets_of("lengths", lengths, ("the length of mask", mask.shape[0]))
    count = mask.shape[0]
    kept_before, rows = empty(offsets, (count + 1,)), empty(offsets, (count,))
    run(_PLAN_MASKED, rows, count, mask, kept_before, rows)
    new_offsets = kept_before.index_select(0, offsets)
    kept = select_rows(values, rows, read_size(new_offsets))
    return kept, new_offsets.diff().to(lengths.dtype)
