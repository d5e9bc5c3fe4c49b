"""Running sums, and sums of segments. A sum of integers that overflows is an error."""

import torch
from torch import Tensor

from fbgemm_jit.ops import checks, shortcut
from fbgemm_jit.ops.declare import operator
from fbgemm_jit.ops.launch import FALLBACKS, Integers, Operation, empty, has_no_data, run
from fbgemm_jit.ops.schema import SymInt
from fbgemm_jit.ops.segments import CHECK_OFFSETS, checked_offsets
from fbgemm_jit.runtime.memory import empty_on_cpu

_NUMBERS = checks.INTEGERS + checks.REALS
_MESSAGES = (
    "{terms}[{0}] is {1}, which makes the sum overflow int{2}",
    "the sum of values[{0}:{1}] overflows int{2}",
)
_TYPES = {torch.int32: "int32_t", torch.int64: "int64_t"}
_RUNNING_SUMS = {
    dtype: Operation("steps", "running_sums", f"RunningSums<{name}>", _MESSAGES)
    for dtype, name in _TYPES.items()
}
DIRECT_SUMS = {d: Operation("map", "running_sums", f"DirectSums<{n}>") for d, n in _TYPES.items()}
_CHECK_SUMS = Operation("map", "running_sums", "CheckSums", _MESSAGES)
_SEGMENT_SUMS = Operation("map", "running_sums", "SegmentSums", _MESSAGES)
# What serves a GPU, and any input that the direct sums leave alone.
GENERAL_SUMS = CHECK_OFFSETS, _RUNNING_SUMS[torch.int64], _SEGMENT_SUMS
FALLBACKS.update(dict.fromkeys(DIRECT_SUMS.values(), GENERAL_SUMS))


def _running_sums(name: str, terms: Tensor, count: int, zeros: int) -> Tensor:
    """Gives so many zeros, and then the sums of the first `count` terms."""
    sums = empty(terms, (zeros + count,))
    if operation := _RUNNING_SUMS.get(terms.dtype):
        run(operation, sums, count, terms, sums, zeros, terms=name)
    elif not has_no_data(sums):
        sums[:zeros].zero_()
        sums[zeros:] = terms.view(-1)[:count].cumsum(0, dtype=torch.float64)
    return sums


def _row_sums(name: str, terms: Tensor) -> Tensor:
    if terms.is_floating_point():
        sums = terms.cumsum(1, dtype=torch.float64).to(terms.dtype)
    else:
        sums = terms.cumsum(1, dtype=terms.dtype)
        run(_CHECK_SUMS, sums, sums.numel(), Integers(terms), Integers(sums), terms=name)
    return torch.constant_pad_nd(sums, (1, 0))


@operator("asynchronous_complete_cumsum")
def complete_cumsum(t_in: Tensor) -> Tensor:
    """Gives 0 and then the running sums of a vector, or of each row of a matrix."""
    operation = shortcut.takes(t_in) and _RUNNING_SUMS.get(t_in.dtype)
    if operation and (terms := shortcut.address_of(t_in, 1)):
        count = t_in.numel()
        sums = shortcut.new_vector(count + 1, t_in.dtype)
        if shortcut.succeeds(operation, count, terms, sums.data_ptr(), 1):
            return sums
    t_in = checks.dense("t_in", t_in, t_in.device, None, _NUMBERS)
    dims = t_in.dim()
    if dims == 1:
        return _running_sums("t_in", t_in, t_in.numel(), 1)
    checks.require(dims == 2, "t_in must be 1-D or 2-D, but has shape {}", list(t_in.shape))
    return _row_sums("t_in", t_in)


@operator("asynchronous_batched_complete_cumsum")
def batched_complete_cumsum(values: Tensor) -> Tensor:
    """Gives 0 and then the running sums of each row of a matrix."""
    return _row_sums("values", checks.dense("values", values, values.device, 2, _NUMBERS))


@operator("asynchronous_inclusive_cumsum")
def inclusive_cumsum(t_in: Tensor) -> Tensor:
    """Gives for each element the sum up to and including it, across all axes."""
    t_in = checks.dense("t_in", t_in, t_in.device, None, _NUMBERS)
    return _running_sums("t_in", t_in, t_in.numel(), 0).view(t_in.shape)


@operator("asynchronous_exclusive_cumsum")
def exclusive_cumsum(t_in: Tensor) -> Tensor:
    """Gives for each element the sum of those before it, across all axes."""
    t_in = checks.dense("t_in", t_in, t_in.device, None, _NUMBERS)
    if has_no_data(t_in) or not t_in.numel():
        return t_in.new_empty(t_in.shape)
    return _running_sums("t_in", t_in, t_in.numel() - 1, 1).view(t_in.shape)


def _sums_quickly(batch_size: int, offsets: Tensor, values: Tensor) -> Tensor | None:
    """Sums the segments of usual integers on the CPU, or gives None."""
    head, direct = shortcut.head(values, offsets), DIRECT_SUMS.get(values.dtype)
    if not (head and direct and head[1] > 0 and batch_size > 0):
        return None
    terms, count, *bounds = head
    sums, batches = empty_on_cpu((count,), (1,), values.dtype), values.numel() // batch_size
    return shortcut.attempt(direct, sums, count, batch_size, batches, *bounds, terms)


@operator("segment_sum_csr")
def segment_sum_csr(batch_size: SymInt, csr_seg: Tensor, values: Tensor) -> Tensor:
    """Sums `values` between neighbouring offsets, which `csr_seg` gives in whole batches."""
    if (sums := _sums_quickly(batch_size, csr_seg, values)) is not None:
        return sums
    values = checks.dense("values", values, values.device, None, _NUMBERS).flatten()
    csr_seg = checks.flat_offsets("csr_seg", csr_seg, values.device)
    checks.require(batch_size >= 0, "batch_size is {}, but cannot be negative", batch_size)
    count = csr_seg.shape[0] - 1
    if has_no_data(values) or not count:
        return values.new_empty(count)
    batches = len(values) // batch_size if batch_size else 2**63 - 1
    bounds = checked_offsets("csr_seg", csr_seg, batches).mul_(batch_size)
    if values.is_floating_point():
        # A GPU reports falling offsets only later, and torch must not meet them.
        bounds = bounds.cummax(0).values
        sums = torch.segment_reduce(values.double(), "sum", offsets=bounds, unsafe=True, initial=0)
        return sums.to(values.dtype)
    sums, running = values.new_empty(count), _running_sums("values", values.long(), len(values), 1)
    run(_SEGMENT_SUMS, sums, count, bounds, running, Integers(sums))
    return sums
