"""Joins the inputs of several features' lookups into those of one, in int32.

As in FBGEMM, it is left to the lookup to check that the bags fit the indices.
"""

import array
import itertools
from collections.abc import Sequence

import torch
from torch import Tensor

from fbgemm_jit.errors import InputError
from fbgemm_jit.ops import checks, shortcut
from fbgemm_jit.ops.declare import operator
from fbgemm_jit.ops.launch import Field, Operation, empty, has_no_data, read_size, run
from fbgemm_jit.ops.pooled.blocks import upload
from fbgemm_jit.runtime.backends import backend_of

Combined = tuple[Tensor, Tensor, Tensor]

# For `CombineCheck` in csrc/ops/combine.h.
_MESSAGES = (
    "indices_list[{0}][{1}] is {2}, which does not fit int32",
    "lengths_list[{0}][{1}] is {2}, which does not fit int32",
    "offsets_list[{0}][{1}] is {2}, but must be from 0 to {3}",
    "offsets_list[{0}][{1}] is {2}, which does not fit int32 after {3} earlier indices",
    "offsets_list[{0}] has {1} bags, but batch_size is {2}",
    "offsets_list[{0}] is empty, but include_last_offsets[{0}] says that it has a closing entry",
)
_COMBINE_LENGTHS = Operation("steps", "combine", "CombineLengths", _MESSAGES)
_COMBINE_OFFSETS = Operation("steps", "combine", "CombineOffsets", _MESSAGES)


class _Joined:
    """The three lists, checked. Bags are offsets or lengths, as `name` says."""

    def __init__(
        self, indices: list[Tensor], name: str, bags: list[Tensor], weights: list[Tensor]
    ) -> None:
        if not indices:
            raise InputError("indices_list is empty, but needs at least one tensor")
        self.count = len(indices)
        for other, size in ((name, len(bags)), ("per_sample_weights", len(weights))):
            message = "{} has {} tensors, but indices_list has {}"
            checks.require(size == self.count, message, other, size, self.count)
        self.device = indices[0].device
        # The C++ `Integers` of each tensor, and any copies to which those point.
        self._words: list[int] = []
        self._copies: list[Tensor] = []
        self.index_counts = self._add("indices_list", indices)
        self.bag_counts = self._add(name, bags)
        self.indices = empty(indices[0], (sum(self.index_counts),), torch.int32)
        self.weights = self._join_weights(weights)

    def _add(self, name: str, tensors: list[Tensor]) -> list[int]:
        """Checks and notes tensors for the kernel to read, and gives their lengths."""
        if self.device.type == "cpu" and (found := shortcut.integers_of(tensors)):
            self._words += found[0]
            return found[1]
        vectors = [checks.vector(f"{name}[{f}]", t, self.device) for f, t in enumerate(tensors)]
        self._copies += vectors
        for vector in vectors:
            self._words += 0 if has_no_data(vector) else vector.data_ptr(), vector.itemsize == 8
        return [vector.numel() for vector in vectors]

    def _join_weights(self, weights: list[Tensor]) -> Tensor:
        absent = [(tensor.numel() == 0) is True for tensor in weights]
        if all(absent):
            return self.indices.new_empty(0, dtype=torch.float32)
        parts = []
        for f, (tensor, size) in enumerate(zip(weights, self.index_counts, strict=True)):
            if absent[f]:
                parts.append(self.indices.new_ones(size, dtype=torch.float32))
            else:
                name = f"per_sample_weights[{f}]"
                parts.append(checks.vector(name, tensor, self.device, checks.REALS).float())
                checks.check_length(name, tensor, size, f"one for each of indices_list[{f}]")
        return torch.cat(parts)

    def fields(self, new_bag_counts: Sequence[int]) -> tuple[Tensor, tuple[Field, ...]]:
        """Gives the first fields of either kernel, and a tensor into which they point.

        That tensor has to outlive the call.
        """
        words: list[int] = []
        for counts in (self.index_counts, self.bag_counts, new_bag_counts):
            words += itertools.accumulate(counts, initial=0)
        words += self._words
        if backend_of(self.indices).is_gpu:
            table = upload(self.indices, words)
        else:
            table = torch.frombuffer(array.array("q", words), dtype=torch.int64)
        start, count = table.data_ptr(), self.count
        firsts = 0, count + 1, 2 * count + 2, 3 * count + 3, 5 * count + 3
        return table, (self.indices.numel(), self.indices, count, *[start + 8 * i for i in firsts])


def _check_batch_size(batch_size: int, features: int) -> None:
    message = "batch_size is {}, but must be from 0 to {}"
    most = (2**63 - 2) // features
    checks.require(0 <= batch_size <= most, message, batch_size, most)


def _combine_lengths(joined: _Joined, bag_counts: Sequence[int]) -> Combined:
    count = sum(bag_counts)
    lengths = empty(joined.indices, (count,))
    if not has_no_data(lengths):
        _table, indices = joined.fields(bag_counts)
        run(_COMBINE_LENGTHS, lengths, *indices, count, lengths)
    return joined.indices, lengths, joined.weights


def _flags(joined: _Joined, flags: Tensor) -> Tensor:
    """Checks `include_last_offsets`, and leaves it on its device, which is usually the CPU."""
    name = "include_last_offsets"
    flags = checks.vector(name, flags, flags.device, (torch.bool,))
    checks.check_length(name, flags, joined.count, "one for each of indices_list")
    return flags


def _combine_offsets(
    joined: _Joined, flags: Tensor, bag_counts: Sequence[int], trims: bool = False
) -> Combined:
    count, indices, weights = sum(bag_counts), joined.indices, joined.weights
    size = indices.shape[0]
    checks.require(size < 2**31, "indices_list has {} entries, too many for int32 offsets", size)
    offsets = empty(indices, (count + 1,))
    if has_no_data(offsets):
        return indices, offsets, weights
    flags = flags.to(joined.device, non_blocking=flags.is_cpu)
    trimmed: tuple[Field, ...] = (0,) * 6
    if trims and (rows := weights.numel()):
        weights, ones = empty(weights, (rows,)), 0x3F800000_3F800000
        trimmed = joined.weights, rows, weights, rows, 4, ones
    used = offsets.new_empty(joined.count + 1, dtype=torch.int64)
    _table, given = joined.fields(bag_counts)
    run(_COMBINE_OFFSETS, offsets, *given, flags, trims, used, count, offsets, *trimmed)
    return indices, offsets, weights


@operator("tbe_input_combine_with_length")
def combine_lengths(
    indices_list: list[Tensor], lengths_list: list[Tensor], per_sample_weights: list[Tensor]
) -> Combined:
    """Joins features' indices, lengths and weights, with weights of 1 for those that have none."""
    joined = _Joined(indices_list, "lengths_list", lengths_list, per_sample_weights)
    return _combine_lengths(joined, joined.bag_counts)


@operator("padding_fused_tbe_input_combine_with_length")
def combine_padded_lengths(
    indices_list: list[Tensor],
    lengths_list: list[Tensor],
    per_sample_weights: list[Tensor],
    batch_size: int,
) -> Combined:
    """Joins features' indices, lengths and weights, padding each to `batch_size` bags."""
    joined = _Joined(indices_list, "lengths_list", lengths_list, per_sample_weights)
    _check_batch_size(batch_size, joined.count)
    for f, count in enumerate(joined.bag_counts):
        message = "lengths_list[{}] has {} bags, but batch_size is {}"
        checks.require(count <= batch_size, message, f, count, batch_size)
    return _combine_lengths(joined, [batch_size] * joined.count)


@operator("tbe_input_combine")
def combine_offsets(
    indices_list: list[Tensor],
    offsets_list: list[Tensor],
    per_sample_weights: list[Tensor],
    include_last_offsets: Tensor,
) -> Combined:
    """Joins features' indices, offsets and weights, with weights of 1 for those that have none."""
    joined = _Joined(indices_list, "offsets_list", offsets_list, per_sample_weights)
    flags = _flags(joined, include_last_offsets)
    if has_no_data(flags):
        offsets = joined.indices.new_empty(read_size(flags))
        return joined.indices, offsets, joined.weights
    closed = flags.tolist()
    # As in FBGEMM, a feature with no bags is given one.
    counts = [max(size - end, 1) for size, end in zip(joined.bag_counts, closed, strict=True)]
    return _combine_offsets(joined, flags, counts, trims=all(closed))


@operator("padding_fused_tbe_input_combine")
def combine_padded_offsets(
    indices_list: list[Tensor],
    offsets_list: list[Tensor],
    per_sample_weights: list[Tensor],
    include_last_offsets: Tensor,
    batch_size: int,
) -> Combined:
    """Joins features' indices, offsets and weights, padding each to `batch_size` bags."""
    joined = _Joined(indices_list, "offsets_list", offsets_list, per_sample_weights)
    _check_batch_size(batch_size, joined.count)
    return _combine_offsets(
        joined, _flags(joined, include_last_offsets), [batch_size] * joined.count
    )
