"""What most operators stand on: offsets from lengths, checks of contents, and copies of segments.

Tensors have to be contiguous and on one device, as `checks` gives them. A `name` is that of the
user's argument. On a GPU errors come later, so every result here is safe to use after bad input.
"""

import ctypes
import functools
import math
from collections.abc import Sequence

import torch
from torch import Tensor

from fbgemm_jit.errors import InputError
from fbgemm_jit.ops import shortcut
from fbgemm_jit.ops.checks import require
from fbgemm_jit.ops.launch import Field, Integers, Operation, empty, has_no_data, read_size, run
from fbgemm_jit.ops.shortcut import IS_WIDE
from fbgemm_jit.runtime.memory import plain_address

# For `SharedCheck` in csrc/ops/checks.h.
SHARED_MESSAGES = (
    "{lengths}[{0}] is {1}, but a length cannot be negative",
    "{lengths}[{0}] is {1}, which makes the sum overflow int{2}",
    "the sum of {lengths} is {0}, but {limit} is {1}",
    "{offsets}[{0}] is {1}, but must be from 0 to {2}",
    "{offsets}[{0}] is {1}, but the offset before it is {2}",
    "{indices}[{0}] is {1}, but must be at least 0 and below {2}",
    "{hint} is {0}, but the data make it {1}",
)
_OFFSETS_OF = Operation("steps", "checks", "OffsetsOf", SHARED_MESSAGES)
CHECK_OFFSETS = Operation("map", "checks", "CheckOffsets", SHARED_MESSAGES)
_CHECK_INDICES = Operation("map", "checks", "CheckIndices", SHARED_MESSAGES)
# Also for the first two of `RangeCheck` in csrc/ops/ranges.h.
CLOSED_MESSAGES = (
    *SHARED_MESSAGES,
    "{offsets}[0] is {0}, but must be 0",
    "{limit} is {0}, but {offsets} ends with {1}",
)
CHECK_CLOSED_OFFSETS = Operation("map", "ranges", "CheckClosedOffsets", CLOSED_MESSAGES)
_COPY_SEGMENTS = Operation("steps", "segments", "CopySegments")
SELECT_ROWS = Operation("steps", "segments", "SelectRows", SHARED_MESSAGES)
SELECT_SEGMENTS = Operation("steps", "segments", "SelectSegments", SHARED_MESSAGES)

_LARGEST = {torch.int32: 2**31 - 1, torch.int64: 2**63 - 1}
_NOTHING = (0,) * 6


def offsets_of(
    name: str,
    lengths: Tensor,
    limit: tuple[str, int] | None = None,
    *,
    exact: bool = False,
    dtype: torch.dtype = torch.int64,
) -> Tensor:
    """Gives 0, and then the running sums of all `lengths`.

    `limit` is the name and value of a size that the sum may not pass, or if `exact` has to equal.
    """
    count = lengths.numel()
    offsets = lengths.new_empty(count + 1, dtype=dtype)
    limit_name, most = limit or ("", _LARGEST[dtype])
    require(most >= 0, "{} is {}, but cannot be negative", limit_name, most)
    fields = count, Integers(lengths), Integers(offsets), most if exact else 0, most
    run(_OFFSETS_OF, offsets, *fields, lengths=name, limit=limit_name)
    return offsets


def as_elements(name: str, values: Tensor, lengths_name: str, lengths: Tensor) -> Tensor:
    """Flattens values whose lengths count elements, as FBGEMM does.

    Lengths that count rows would give nonsense, so where there are rows they must cover them all.
    """
    if values.dim() > 1:
        limit = f"the number of elements in {name} (jagged_index_select moves rows)", values.numel()
        offsets_of(lengths_name, lengths, limit, exact=True)
    return values.flatten()


def checked_offsets(name: str, offsets: Tensor, most: int = _LARGEST[torch.int64]) -> Tensor:
    """Checks offsets, and gives a copy in int64.

    They have to rise from no less than 0 to no more than `most`.
    """
    safe = torch.empty_like(offsets, dtype=torch.int64)
    run(CHECK_OFFSETS, safe, safe.numel(), Integers(offsets), most, safe, offsets=name)
    return safe


def closed_offsets(name: str, offsets: Tensor, total_name: str, total: int) -> Tensor:
    """Checks that `checks.offsets` rise from exactly 0 to exactly `total`. Gives a safe copy."""
    require(total >= 0, "{} is {}, but cannot be negative", total_name, total)
    safe = torch.empty_like(offsets, dtype=torch.int64)
    fields = offsets.shape[0], Integers(offsets), total, safe
    run(CHECK_CLOSED_OFFSETS, safe, *fields, offsets=name, limit=total_name)
    return safe


def checked_indices(name: str, indices: Tensor, size: int) -> Tensor:
    """Checks indices into an axis of `size`, and gives an int64 copy that is safe for torch."""
    count = indices.numel()
    require((size > 0) | (count == 0), "{} has {} entries, but nothing to choose from", name, count)
    safe = torch.empty_like(indices, dtype=torch.int64)
    run(_CHECK_INDICES, safe, count, Integers(indices), size, safe, indices=name)
    return safe


def copy_segments(
    values: Tensor,
    source: Tensor | int,
    shape: Sequence[int],
    target: Tensor | int,
    count: int,
    *,
    skips: Tensor | None = None,
    fill: float = 0,
) -> Tensor:
    """Makes a tensor of `shape` from `count` segments of rows like those of `values`.

    `source` and `target` are each offsets, or the number of rows in every segment. A source of 0
    makes each segment all of `values`. Target segment i takes source segment i, less its first
    `skips[i]` rows. That is cut to fit, and all other rows are `fill`.

    Nothing is checked, but any input is safe.
    """
    result = empty(values, shape)
    if has_no_data(result):
        return result
    if isinstance(source, Tensor):
        bounds, source_count = (Integers(source), 1), source.numel() - 1
    else:
        bounds, source_count = (Integers(None), source), count
    to = (Integers(target), 1) if isinstance(target, Tensor) else (Integers(None), target)
    width = math.prod(values.shape[1:])
    rows = result.numel() // width if width else 0
    run(
        _COPY_SEGMENTS,
        result,
        *(count, *to, *bounds, source_count, Integers(None), Integers(skips)),
        *(values, values.shape[0], result, rows, width * values.itemsize),
        fill_pattern(fill, values.dtype),
    )
    return result


def select_rows(values: Tensor, indices: Tensor, count: int, indices_name: str = "") -> Tensor:
    """Gives the rows of `values` at the first `count` indices, which are checked if named."""
    result = empty(values, (count, *values.shape[1:]))
    if not has_no_data(result):
        rows = values, len(values), result, count, result.nbytes // max(count, 1), 0
        fields = count, Integers(indices), *rows, bool(indices_name)
        run(SELECT_ROWS, result, *fields, indices=indices_name)
    return result


def select_segments(
    names: dict[str, str],
    indices: Tensor,
    lengths: Tensor,
    values: Tensor,
    weights: Tensor | None,
    hint: int | None,
) -> tuple[Tensor, Tensor, Tensor | None]:
    """Gives `lengths[indices]`, and those segments of the rows of `values` and `weights`.

    `lengths` is a vector, or a matrix whose rows of segments move together. `hint` is the number of
    rows in the result, and spares a GPU's host the wait. `names` has the keys "indices", "lengths",
    "hint", and "limit" for the length of `values`.
    """
    count, (items, *rest), (rows, *row_shape) = indices.numel(), lengths.shape, values.shape
    group = rest[0] if rest else 1
    scratch = empty(lengths, (items * group + 2 * count + 2,), torch.int64)
    new_lengths = lengths.new_empty(count, *rest)
    plan = count, Integers(indices), items, group, Integers(lengths), new_lengths, rows
    if hint is None:
        run(SELECT_SEGMENTS, scratch, *plan, -1, scratch, 1, *_NOTHING, *_NOTHING, **names)
        total = read_size(scratch)
    else:
        total = checked_hint(names["hint"], hint, rows)
    new_values = empty(values, (total, *row_shape))
    new_weights = None if weights is None else empty(weights, (total, *weights.shape[1:]))
    if not has_no_data(scratch):
        transfers = *transfer(values, new_values), *transfer(weights, new_weights)
        run(SELECT_SEGMENTS, scratch, *plan, total, scratch, hint is not None, *transfers, **names)
    return new_lengths, new_values, new_weights


def select_quickly(
    dims: int,
    indices: Tensor,
    lengths: Tensor,
    values: Tensor,
    weights: Tensor | None,
    hint: int | None,
) -> tuple[Tensor, Tensor, Tensor | None] | None:
    """Does `select_segments` in less Python, or gives None. `lengths` must have `dims` axes."""
    if not (shortcut.takes(values) and 0 < (value_dims := values.ndim) <= 2):
        return None
    order, counts = shortcut.address_of(indices, 1), shortcut.address_of(lengths, dims)
    wide_order, wide_counts = IS_WIDE.get(indices.dtype), IS_WIDE.get(lengths.dtype)
    source = plain_address(values)
    if not (order and counts and source) or wide_order is None or wide_counts is None:
        return None
    count, bags, rows = indices.numel(), lengths.numel(), values.shape[0]
    if not rows:
        return None
    if weights is not None and not (shortcut.address_of(weights, 1) and weights.numel() == rows):
        return None
    if dims == 1:
        items, group, new_lengths = bags, 1, lengths.new_empty(count)
    else:
        items, group = lengths.shape
        new_lengths = lengths.new_empty(count, group)
    words = bags + 2 * count + 2
    _owner, scratch = shortcut.scratch(words)
    plan = count, order, wide_order, items, group, counts, wide_counts, new_lengths.data_ptr(), rows
    total = hint
    if total is None and shortcut.succeeds(SELECT_SEGMENTS, *plan, -1, scratch, 1, *_NOTHING * 2):
        total = ctypes.c_int64.from_address(scratch + 8 * words - 8).value
    if total is None or not 0 <= total <= rows * count:
        return None
    width = values.numel() // rows
    new_values = empty(values, (total,) if value_dims == 1 else (total, width))
    first = source, rows, new_values.data_ptr(), total, width * values.itemsize, 0
    new_weights, second = None, _NOTHING
    if weights is not None:
        new_weights = empty(weights, (total,))
        second = weights.data_ptr(), rows, new_weights.data_ptr(), total, weights.itemsize, 0
    rest = total, scratch, hint is not None, *first, *second
    is_done = shortcut.succeeds(SELECT_SEGMENTS, *plan, *rest)
    return (new_lengths, new_values, new_weights) if is_done else None


def add_back(grad: Tensor, sources: Tensor, rows: int) -> Tensor:
    """Gives the gradient of a copy of rows. `sources` is the same copy made of `arange(rows)`."""
    terms = grad.to(torch.promote_types(grad.dtype, torch.float32))
    return terms.new_zeros(rows, *grad.shape[1:]).index_add_(0, sources, terms).to(grad.dtype)


def concatenate(tensors: list[Tensor], axis: int = 0) -> Tensor:
    """Runs `torch.cat` outside autocast, under which the CPU refuses the other 16-bit float."""
    with torch._C._DisableAutocast():
        return torch.cat(tensors, axis)


def checked_hint(name: str, hint: int | None, source_rows: int) -> int:
    """Checks a size hint, and gives it, or -1 for none.

    A gradient would have no row to add to, if rows could come of nothing.
    """
    if hint is None:
        return -1
    require(hint >= 0, "{} is {}, but cannot be negative", name, hint)
    message = "{} is {}, but there are no rows to choose"
    require((hint == 0) | (source_rows > 0), message, name, hint)
    return hint


def transfer(source: Tensor | None, target: Tensor | None) -> tuple[Field, ...]:
    """Gives the fields of a C++ `Transfer` that fills with 0."""
    if source is None or target is None or not target.numel():
        return _NOTHING
    rows = target.shape[0]
    return source, source.shape[0], target, rows, target.nbytes // rows, 0


def fill_pattern(fill: float, dtype: torch.dtype) -> int:
    """Gives eight bytes that repeat `fill` in this dtype."""
    return 0 if fill == 0 and math.copysign(1, fill) > 0 else _pattern(fill, dtype)


@functools.lru_cache(maxsize=64, typed=True)
def _pattern(fill: float, dtype: torch.dtype) -> int:
    """Gives a 64-bit word that is filled with copies of a padding value, or refuses the value."""
    if dtype.is_complex:
        raise InputError(f"the padding value is {fill}, but for {dtype} must be 0")
    if not dtype.is_floating_point and dtype is not torch.bool:
        limits = torch.iinfo(dtype)
        # A schema's float has rounded the largest int64 up.
        fill = limits.max if fill == float(limits.max) else fill
        if not limits.min - 1 < fill < limits.max + 1:
            raise InputError(f"the padding value is {fill}, which {dtype} cannot hold")
        fill = int(fill)
    exact = torch.int64 if isinstance(fill, int) else torch.float64
    value = torch.tensor([fill] * (8 // dtype.itemsize), dtype=exact, device="cpu").to(dtype)
    return ctypes.c_int64.from_address(value.data_ptr()).value
