"""Cuts rows of candidate ids down to bags, as FBGEMM's generators of test batches do."""

import math

import torch
from torch import Tensor

from fbgemm_jit.errors import InputError
from fbgemm_jit.ops import checks
from fbgemm_jit.ops.checks import require
from fbgemm_jit.ops.declare import operator
from fbgemm_jit.ops.launch import read_size
from fbgemm_jit.ops.segments import checked_offsets


def _shape(input: Tensor, k_offsets: Tensor, size: int) -> tuple[int, ...]:
    if k_offsets.numel() != 2:
        return (size,)
    return input.shape[0] if input.dim() > 1 else 1, math.prod(input.shape[1:-1]), size


def _fake(input: Tensor, k_offsets: Tensor, requires_unique: bool) -> Tensor:
    return input.new_empty(_shape(input, k_offsets, read_size(k_offsets)))


@operator("bottom_k_per_row", fake=_fake)
def bottom_k_per_row(input: Tensor, k_offsets: Tensor, requires_unique: bool) -> Tensor:
    """Gives the first k values of each row, or else its first k distinct values in rising order."""
    device = input.device
    input = checks.dense("input", input, device, None, checks.INTEGERS)
    require(input.dim() > 0, "input must have at least 1 dimension, but has 0")
    rows, width = math.prod(input.shape[:-1]), input.shape[-1]
    offsets = checks.vector("k_offsets", k_offsets, device)
    is_fixed = offsets.numel() == 2
    if not is_fixed:
        checks.check_length("k_offsets", offsets, rows + 1, "one more than the rows, or else 2")
    offsets = checked_offsets("k_offsets", offsets)
    last, first = read_size(offsets), int(offsets[0])
    require(is_fixed or first == 0, "k_offsets[0] is {}, but must be 0", first)

    values, ks = input.view(rows, width), offsets.diff().expand(rows)[:, None]
    if requires_unique:
        values, places = values.sort(dim=1, stable=True)
        is_new = torch.ones_like(values, dtype=torch.bool)
        is_new[:, 1:] = values[:, 1:] != values[:, :-1]
        distinct_so_far = torch.empty_like(is_new).scatter_(1, places, is_new).cumsum(1)
        kept = is_new & (distinct_so_far.gather(1, places) <= ks)
    else:
        kept = torch.arange(width, device=device) < ks
    found = kept.sum(1, keepdim=True)
    for row, _ in (found < ks).nonzero()[:1].tolist():
        raise InputError(
            f"k_offsets asks for {int(ks[row])} values from row {row} of input, "
            f"but it has {int(found[row])}{' distinct ones' if requires_unique else ''}"
        )
    return values[kept].view(_shape(input, offsets, last - first))
