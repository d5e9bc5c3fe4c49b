"""Drops the rows of a table that matter least."""

import torch
from torch import Tensor

from fbgemm_jit.errors import InputError
from fbgemm_jit.ops.checks import INTEGERS, check_length, check_tensor, flat
from fbgemm_jit.ops.declare import operator
from fbgemm_jit.ops.launch import has_no_data, read_size
from fbgemm_jit.ops.schema import SymInt


@operator("embedding_bag_rowwise_prune")
def embedding_bag_rowwise_prune(
    weight: Tensor,
    indicator: Tensor,
    threshold: float,
    compressed_indices_dtype: torch.dtype,
    abs: bool = True,
    min_num_rows: SymInt = 0,
    min_save_ratio: float | None = 1.0,
) -> tuple[Tensor, Tensor]:
    """Gives the rows whose indicator is above the threshold, and each row's new number or -1."""
    dtype, row_count = compressed_indices_dtype, indicator.numel()
    check_tensor("weight", weight, 2, (weight.dtype,), indicator.device)
    indicator = flat("indicator", indicator, indicator.device, (torch.float32,))
    check_length("indicator", indicator, weight.shape[0], "one for each row of weight")
    if not threshold >= 0:
        raise InputError(f"threshold must be at least 0, but is {threshold}")
    if dtype not in INTEGERS:
        raise InputError(f"compressed_indices_dtype must be int32 or int64, but is {dtype}")
    if not _is_worth_pruning(weight, min_num_rows, min_save_ratio):
        return weight.clone(memory_format=torch.contiguous_format), weight.new_zeros(1, dtype=dtype)
    if has_no_data(weight):
        rows = weight.new_empty(read_size(weight), weight.shape[1])
        return rows, weight.new_empty(weight.shape[0], dtype=dtype)
    # In float32 the threshold would be rounded.
    keep = (indicator.abs() if abs else indicator).double() > threshold
    if min_num_rows > 0:
        # A row stays if even all the rows after it would not make up the number.
        rows_after = torch.arange(row_count - 1, -1, -1, device=keep.device)
        keep |= keep.cumsum(0) + rows_after < min_num_rows
    kept = keep.nonzero().squeeze(1)
    if kept.numel() - 1 > torch.iinfo(dtype).max:
        raise InputError(f"compressed_indices_dtype is {dtype}, too narrow for {len(kept)} rows")
    numbers = keep.cumsum(0, dtype=dtype).mul_(keep).sub_(1)
    return weight.index_select(0, kept), numbers


def _is_worth_pruning(weight: Tensor, min_num_rows: int, min_save_ratio: float | None) -> bool:
    """Whether pruning saves enough room.

    It follows FBGEMM's rule, which counts the fewest rows that could stay and not those that do.
    """
    rows, dim = weight.shape
    return min_save_ratio is None or rows + min_num_rows * dim < min_save_ratio * (rows * dim)
