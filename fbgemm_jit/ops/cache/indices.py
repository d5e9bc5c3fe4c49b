"""Numbers a batch's ids through all cached tables, and removes the repeats."""

import torch
from torch import Tensor

from fbgemm_jit.ops import checks
from fbgemm_jit.ops.checks import check_length, require, vector
from fbgemm_jit.ops.declare import operator
from fbgemm_jit.ops.launch import Integers, Operation, run
from fbgemm_jit.ops.segments import checked_indices, checked_offsets

_TOO_LARGE = "{ids}[{0}] is {1}, and cache_hash_size_cumsum makes it {2}: no row number in int{3}"
_LINEARIZE = Operation("map", "cache_slots", "LinearizeIds", (_TOO_LARGE,))


def _first_rows(cumsum: Tensor, device: torch.device) -> tuple[Integers, int]:
    """Checks `cache_hash_size_cumsum`, and gives it for a kernel with the count of features."""
    cumsum = vector("cache_hash_size_cumsum", cumsum, device)
    size = cumsum.numel()
    require(size > 1, "cache_hash_size_cumsum has {} entries, but needs at least 2", size)
    return Integers(cumsum), size - 1


@operator("linearize_cache_indices")
def linearize_cache_indices(
    cache_hash_size_cumsum: Tensor,
    indices: Tensor,
    offsets: Tensor,
    B_offsets: Tensor | None = None,
    max_B: int = -1,
    indices_base_offset: int = 0,
) -> Tensor:
    """Numbers ids among all cached rows, and gives pruned or uncached ones the total."""
    device, base = indices.device, indices_base_offset
    first_rows, features = _first_rows(cache_hash_size_cumsum, device)
    ids, offsets = vector("indices", indices, device), checks.offsets("offsets", offsets, device)
    require(base >= 0, "indices_base_offset is {}, but cannot be negative", base)
    size = offsets.numel()
    if B_offsets is None:
        message = "offsets has {} entries, but needs one more than a multiple of the {} features"
        require((size - 1) % features == 0, message, size, features)
        first_bags = torch.arange(features, device=device) * ((size - 1) // features)
    else:
        first_bags = vector("B_offsets", B_offsets, device)
        check_length("B_offsets", first_bags, features + 1, "as many as cache_hash_size_cumsum")
        first_bags = checked_offsets("B_offsets", first_bags, size - 1)
    starts = checked_offsets("offsets", offsets).index_select(0, first_bags)
    rows = torch.empty_like(ids, dtype=torch.int64)
    fields = Integers(ids), first_rows, features, None, starts, base, Integers(rows)
    run(_LINEARIZE, rows, ids.numel(), *fields, ids="indices")
    return rows


@operator("linearize_cache_indices_from_row_idx")
def linearize_cache_indices_from_row_idx(
    cache_hash_size_cumsum: Tensor, update_table_indices: Tensor, update_row_indices: Tensor
) -> Tensor:
    """Numbers pairs of a table and a row as `linearize_cache_indices` does."""
    device = update_row_indices.device
    first_rows, features = _first_rows(cache_hash_size_cumsum, device)
    ids = vector("update_row_indices", update_row_indices, device)
    tables = vector("update_table_indices", update_table_indices, device)
    tables = checks.leading("update_table_indices", tables, ids.numel(), "one for each row index")
    tables, rows = checked_indices("update_table_indices", tables, features), torch.empty_like(ids)
    fields = Integers(ids), first_rows, features, tables, None, 0, Integers(rows)
    run(_LINEARIZE, rows, ids.numel(), *fields, ids="update_row_indices")
    return rows


@operator("get_unique_indices_with_inverse")
def get_unique_indices_with_inverse(
    linear_indices: Tensor,
    max_indices: int,
    compute_count: bool,
    compute_inverse_indices: bool = False,
) -> tuple[Tensor, Tensor, Tensor | None, Tensor | None]:
    """Gives what `get_unique_indices` does, and the order that sorts the indices stably."""
    values = vector("linear_indices", linear_indices, linear_indices.device)
    size = values.numel()
    require(size < 2**31, "linear_indices has {} entries, which int32 cannot count", size)
    values, order = values.sort(stable=True)
    is_new = torch.ones_like(values, dtype=torch.bool)
    torch.ne(values[1:], values[:-1], out=is_new[1:])
    ranks, counts = is_new.cumsum(0) - 1, None
    if compute_count:
        ones = torch.ones_like(values, dtype=torch.int32)
        counts = torch.zeros_like(ones).scatter_add_(0, ranks, ones)
    unique = torch.zeros_like(values).scatter_(0, ranks, values)
    length = is_new.sum(0, keepdim=True, dtype=torch.int32)
    return unique, length, counts, order.int() if compute_inverse_indices else None


@operator("get_unique_indices")
def get_unique_indices(
    linear_indices: Tensor, max_indices: int, compute_count: bool
) -> tuple[Tensor, Tensor, Tensor | None]:
    """Gives the distinct values in rising order and then zeros, their number, and their counts."""
    return get_unique_indices_with_inverse(linear_indices, max_indices, compute_count)[:3]
