"""Checks FBGEMM's tensors of a cache and its tables, and packs them for cache_tables.h."""

import contextlib
import itertools
from collections.abc import Iterator

import torch
from torch import Tensor

from fbgemm_jit.errors import InputError
from fbgemm_jit.ops import checks
from fbgemm_jit.ops.cache.policy import WAYS
from fbgemm_jit.ops.checks import INTEGERS, check_length, check_operand, leading, require, vector
from fbgemm_jit.ops.launch import Field, Integers, has_no_data
from fbgemm_jit.runtime import host_memory
from fbgemm_jit.runtime.memory import count_write

# `Store::Format`. A cache for training has one of the first three.
FORMATS = (torch.float32, torch.float16, torch.bfloat16, torch.float8_e4m3fn, torch.uint8)
FLOATS, BYTES = FORMATS[:3], FORMATS[4:]
# Calls, requests, distinct rows, those missed, those left out, and requests left unserved.
STATS = 6
# For `CacheCheck`.
MESSAGES = (
    "entry {0} of {rows} is {1}, but must be at least 0 and below {2}, or {3} for no row",
    "cache_index_table_map[{0}] is {1}, but there are {2} features",
    "D_offsets[{0}] is {1} and the next is {2}, which is no width for {kind}",
    "cached row {0} is outside the {4} elements of the weights: it belongs to feature {1}, whose "
    "first cached row is {2} and whose offset is {3}",
    "lxu_cache_weights has rows of {0} elements, but those of feature {1} have {2}",
)


def check_tags(tags: Tensor, device: torch.device, most_ways: int = WAYS) -> None:
    check_operand("lxu_cache_state", tags, 2, (torch.int64,), device)
    sets, ways = tags.shape
    fits = (sets > 0) & (ways > 0) & (ways <= most_ways) & (sets * ways < 2**31)
    message = "lxu_cache_state has {} sets of {} slots, but needs sets of 1 to {}, and {}"
    require(fits, message, sets, ways, most_ways, "from 1 to 2^31 - 1 slots in all")


def check_cache(
    tags: Tensor, slots: Tensor, dtypes: tuple[torch.dtype, ...], device: torch.device
) -> None:
    check_tags(tags, device)
    checks.check_tensor("lxu_cache_weights", slots, 2, dtypes, device)
    check_length("lxu_cache_weights", slots, tags.numel(), "a row for each of lxu_cache_state")


def wanted_stats(is_wanted: bool, stats: Tensor | None, device: torch.device) -> Tensor | None:
    """Gives the checked tensor for the cache's statistics, or None if they are not wanted."""
    if not is_wanted:
        return None
    if stats is None:
        raise InputError("gather_cache_stats needs uvm_cache_stats")
    check_operand("uvm_cache_stats", stats, 1, INTEGERS, device)
    return leading("uvm_cache_stats", stats, STATS, "one for each statistic")


def check_table(
    name: str, tensor: Tensor, dtypes: tuple[torch.dtype, ...], device: torch.device
) -> None:
    """Checks the tensor of some tables.

    It may be in the host's memory, if the device can use it where it lies.
    """
    if tensor.device != device and not has_no_data(tensor) and tensor.is_contiguous():
        device = tensor.device if host_memory.is_reachable(tensor, device) else device
    elif tensor.is_cpu and has_no_data(tensor):
        device = tensor.device
    checks.check_tensor(name, tensor, 1, dtypes, device)


def store(tensor: Tensor) -> tuple[Field, ...]:
    """Gives the fields by which a kernel finds a tensor of rows."""
    return tensor, tensor.numel(), tensor.itemsize, FORMATS.index(tensor.dtype)


@contextlib.contextmanager
def written(tensors: dict[str, Tensor | None]) -> Iterator[list[Tensor]]:
    """Yields tensors that a kernel may write to, as `checks.writable` does.

    A missing one becomes empty, with a null address.
    """
    with contextlib.ExitStack() as stack:
        plain = {
            name: torch.empty(0, dtype=torch.float32, device="cpu")
            if tensor is None
            else stack.enter_context(checks.writable(name, tensor, tensor.device))
            for name, tensor in tensors.items()
        }
        spans = sorted((t.data_ptr(), t.nbytes, name) for name, t in plain.items() if t.numel())
        for (start, size, name), (next_start, _, other) in itertools.pairwise(spans):
            require(start + size <= next_start, "{} and {} share memory", name, other)
        yield list(plain.values())
        for tensor in plain.values():  # a module that owns them must start its cache over
            count_write(tensor)


def describe(
    device: torch.device,
    total_rows: int,
    features: Tensor,
    first_rows: Tensor,
    starts: Tensor,
    dim_offsets: Tensor,
    types: Tensor | None = None,
    row_alignment: int = 1,
) -> tuple[Field, ...]:
    """Checks these tensors, and gives the fields of `CachedTables` from `total_rows` on."""
    features = vector("cache_index_table_map", features, device)
    require(total_rows >= 0, "total_cache_hash_size is {}, but cannot be negative", total_rows)
    features = leading("cache_index_table_map", features, total_rows, "one for each cached row")
    starts = vector("weights_offsets", starts, device)
    first_rows = vector("cache_hash_size_cumsum", first_rows, device)
    dim_offsets = vector("D_offsets", dim_offsets, device)
    count = starts.numel()
    reason = "one more than weights_offsets"
    first_rows = leading("cache_hash_size_cumsum", first_rows, count + 1, reason)
    dim_offsets = leading("D_offsets", dim_offsets, count + 1, reason)
    if types is not None:
        types = vector("weights_tys", types, device, BYTES + INTEGERS).long()
        types = leading("weights_tys", types, count, "as many as weights_offsets")
    fits = (row_alignment > 0) & (row_alignment < 2**31)
    require(fits, "row_alignment must be from 1 to 2^31 - 1, but is {}", row_alignment)
    arrays = map(Integers, (features, first_rows, starts, dim_offsets, types))
    return total_rows, count, *arrays, row_alignment
