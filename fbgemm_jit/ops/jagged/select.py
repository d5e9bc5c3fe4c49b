"""Chooses whole segments of a jagged tensor, and adds them back."""

from typing import Any

import torch
from torch import Tensor

from fbgemm_jit.ops import checks
from fbgemm_jit.ops.declare import operator
from fbgemm_jit.ops.jagged.picks import Picks
from fbgemm_jit.ops.launch import has_no_data, read_size
from fbgemm_jit.ops.schema import SymInt
from fbgemm_jit.ops.segments import add_back, select_quickly, select_segments

_WITH_ENDS = "Tensor values, Tensor indices, Tensor input_offsets, Tensor output_offsets"
_NAMES = {
    "indices": "indices",
    "lengths": "lengths",
    "hint": "num_dense_output_rows",
    "limit": "the length of values",
}
_SELECT_NAMES = {"offsets": "input_offsets", "ends": "output_offsets", "hint": _NAMES["hint"]}
_ADD_NAMES = {"offsets": "output_offsets", "ends": "input_offsets", "hint": "the length of values"}
_NARROW = torch.int16, torch.int8, torch.uint8, torch.bool


def _widened(lengths: Tensor) -> Tensor:
    return lengths.int() if lengths.dtype in _NARROW else lengths


def _gradient(
    grads: list[Tensor],
    lengths: Tensor,
    indices: Tensor,
    values_shape: torch.Size,
    result_shape: list[torch.Size],
) -> dict[str, Any]:
    grad, rows = grads[0], values_shape[0]
    numbers = torch.arange(rows, device=grad.device)
    # The same copy, by an operator whose hint may be symbolic.
    permute = torch.ops.fbgemm_jit.permute_1D_sparse_data
    _, sources, _ = permute(indices, _widened(lengths), numbers, None, result_shape[0][0])
    return {"values": add_back(grad, sources, rows)}


@operator("jagged_index_select", gradient=_gradient)
def index_select(
    values: Tensor, lengths: Tensor, indices: Tensor, num_dense_output_rows: int | None = None
) -> list[Tensor]:
    """Gives the values and the lengths of the segments that `indices` lists."""
    hint = num_dense_output_rows
    if selected := select_quickly(1, indices, lengths, values, None, hint):
        return [selected[1], selected[0]]
    device = values.device
    values = checks.rows("values", values, device)
    lengths = checks.vector("lengths", lengths, device, checks.INTEGERS + _NARROW)
    indices = checks.vector("indices", indices, device)
    selected = select_segments(_NAMES, indices, _widened(lengths), values, None, hint)
    return [selected[1], selected[0].to(lengths.dtype)]


def _checked_picks(
    names: dict[str, str],
    device: torch.device,
    indices: Tensor,
    source_ends: Tensor,
    target_ends: Tensor,
    source_rows: int,
    hint: int | None,
) -> Picks:
    indices = checks.vector("indices", indices, device)
    source = checks.vector(names["offsets"], source_ends, device)
    target = checks.vector(names["ends"], target_ends, device)
    checks.check_length(names["ends"], target, indices.shape[0], "an end for each of indices")
    picks = Picks(1, source.shape[0], indices, source, True, target, True, source_rows)
    picks.check(hint, names)
    return picks


@operator("jagged_index_select_2d_forward_v2")
@operator(f"jagged_index_select_2d_forward({_WITH_ENDS}, int num_dense_output_rows) -> Tensor")
def index_select_by_ends(
    values: Tensor,
    indices: Tensor,
    input_offsets: Tensor,
    output_offsets: Tensor,
    num_dense_output_rows: int | None = None,
) -> Tensor:
    """Gives the segments that `indices` lists, from offsets that lack their leading 0."""
    device, rows = values.device, num_dense_output_rows
    values = checks.rows("values", values, device)
    picks = _checked_picks(
        _SELECT_NAMES, device, indices, input_offsets, output_offsets, values.shape[0], rows
    )
    if rows is None:
        rows = read_size(picks.target) if has_no_data(values) or indices.numel() else 0
    return picks.copy(values, rows)


@operator("jagged_index_add_2d_forward")
def index_add(
    values: Tensor,
    indices: Tensor,
    input_offsets: Tensor,
    output_offsets: Tensor,
    num_dense_input_rows: int,
    num_output_rows: int,
) -> Tensor:
    """Adds segment j to segment `indices[j]` of zeros, from offsets that lack their leading 0."""
    device, rows = values.device, num_output_rows
    values = checks.rows("values", values, device)
    hint = values.shape[0]
    checks.require(rows >= 0, "num_output_rows is {}, but cannot be negative", rows)
    picks = _checked_picks(_ADD_NAMES, device, indices, output_offsets, input_offsets, rows, hint)
    return picks.add_back(values)


@operator("jagged_index_add_2d_forward_v2")
def index_add_v2(
    values: Tensor,
    indices: Tensor,
    input_offsets: Tensor,
    output_offsets: Tensor,
    num_output_rows: SymInt,
    num_dense_input_rows: SymInt,
) -> Tensor:
    """Adds segments as `jagged_index_add_2d_forward` does, with the last two arguments swapped."""
    sizes = num_dense_input_rows, num_output_rows
    return index_add(values, indices, input_offsets, output_offsets, *sizes)
