"""Positions within segments, and permutations made from permutations."""

import math

import torch
from torch import Tensor

from fbgemm_jit.ops import checks, shortcut
from fbgemm_jit.ops.declare import operator
from fbgemm_jit.ops.launch import FALLBACKS, Integers, Operation, empty, read_size, run
from fbgemm_jit.ops.schema import FirstWritten, SymInt, Written
from fbgemm_jit.ops.segments import CLOSED_MESSAGES, checked_offsets, closed_offsets, offsets_of
from fbgemm_jit.runtime.backends import backend_of
from fbgemm_jit.runtime.memory import empty_on_cpu

_MESSAGES = (
    *CLOSED_MESSAGES,
    "permute[{0}] and permute[{1}] are both {2}, but a permutation has no repeats",
    "output_offset gives segment {0} a length of {1}, but its source, segment {2}, has only {3}",
)
_COUNT_UP = Operation("map", "ranges", "CountUp")
_FIND_FIRSTS = Operation("map", "ranges", "FindFirsts", _MESSAGES)
_INVERT = Operation("steps", "ranges", "Invert", _MESSAGES)
_INVERT_DIRECTLY = {
    torch.int32: Operation("map", "ranges", "InvertDirectly<int32_t>"),
    torch.int64: Operation("map", "ranges", "InvertDirectly<int64_t>"),
}
FALLBACKS.update(dict.fromkeys(_INVERT_DIRECTLY.values(), (_INVERT,)))


def _count_up(like: Tensor, size: int, starts: Tensor, firsts: Tensor | None = None) -> Tensor:
    """Makes a vector that counts up anew from each of `starts`, from 0 or from `firsts`."""
    result = empty(like, (size,))
    # Each chunk starts with a search.
    chunk = 4 if backend_of(result).is_gpu else 1024
    chunks = (size + chunk - 1) // chunk
    run(_COUNT_UP, result, chunks, chunk, size, starts.shape[0], starts, firsts, Integers(result))
    return result


@operator("offsets_range")
def offsets_range(offsets: Tensor, range_size: SymInt) -> Tensor:
    """Gives each of `range_size` positions its distance from the last offset at or before it."""
    offsets = checks.vector("offsets", offsets, offsets.device)
    most = torch.iinfo(offsets.dtype).max
    fits = (range_size >= 0) & (range_size <= most)
    checks.require(fits, "range_size is {}, but must be from 0 to {}", range_size, most)
    return _count_up(offsets, range_size, checked_offsets("offsets", offsets, range_size))


@operator("lengths_range")
def lengths_range(t_in: Tensor, shape: list[SymInt] | None = None) -> Tensor:
    """Counts from 0 up to each length in turn, in one vector with as many elements as `shape`."""
    t_in = checks.dense("t_in", t_in, t_in.device, None, checks.INTEGERS)
    if shape is None:
        offsets = offsets_of("t_in", t_in)
        return _count_up(t_in, read_size(offsets), offsets)
    for size in shape:
        checks.require(size >= 0, "shape is {}, but a size cannot be negative", shape)
    size = math.prod(shape)
    offsets = offsets_of("t_in", t_in, ("the product of shape", size), exact=True)
    return _count_up(t_in, size, offsets)


@operator("lengths_range_out", composite=True)
def lengths_range_out(
    output: Written, t_in: Tensor, shape: list[SymInt] | None = None
) -> FirstWritten:
    """Writes the result of `lengths_range` to `output`, which is resized to fit."""
    checks.check_operand("output", output, None, checks.INTEGERS, t_in.device)
    same = output.device == t_in.device
    checks.require(same, "output is on {}, but must be on {}", output.device, t_in.device)
    result = torch.ops.fbgemm_jit.lengths_range(t_in, shape)
    if output.shape != result.shape:
        output.resize_(result.shape)
    return output.copy_(result)


def _invert_quickly(permute: Tensor) -> Tensor | None:
    """Inverts a usual permutation on the CPU that is too short to need threads, or gives None."""
    direct = shortcut.takes(permute) and _INVERT_DIRECTLY.get(permute.dtype)
    if not (direct and (indices := shortcut.address_of(permute, 1))):
        return None
    if not 0 < (size := permute.numel()) < 2**20:
        return None
    inverse = empty_on_cpu((size,), (1,), permute.dtype)
    return shortcut.attempt(direct, inverse, 1, size, indices)


@operator("invert_permute")
def invert_permute(permute: Tensor) -> Tensor:
    """Gives the permutation that undoes `permute`."""
    if (inverse := _invert_quickly(permute)) is not None:
        return inverse
    permute = checks.dense("permute", permute, permute.device, None, checks.INTEGERS)
    inverse = torch.zeros_like(permute)
    fields = permute.numel(), Integers(permute), Integers(inverse), 0
    run(_INVERT, inverse, *fields, indices="permute")
    return inverse


@operator("expand_into_jagged_permute")
def expand_into_jagged_permute(
    permute: Tensor, input_offset: Tensor, output_offset: Tensor, output_size: SymInt
) -> Tensor:
    """Turns a permutation of segments into the permutation of their elements."""
    device = checks.device_of(permute, input_offset)
    permute = checks.flat("permute", permute, device)
    input_offset = checks.flat_offsets("input_offset", input_offset, device)
    output_offset = checks.flat("output_offset", output_offset, device)
    count, segments = permute.shape[0], input_offset.shape[0] - 1
    checks.check_length("output_offset", output_offset, count + 1, "one more than permute")
    sources = checked_offsets("input_offset", input_offset)
    targets = closed_offsets("output_offset", output_offset, "output_size", output_size)
    firsts = targets.new_empty(count)
    fields = count, Integers(permute), segments, sources, targets, firsts
    run(_FIND_FIRSTS, firsts, *fields, indices="permute")
    return _count_up(input_offset, output_size, targets[:-1], firsts)
