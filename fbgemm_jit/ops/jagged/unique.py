"""Removes the repeats from jagged features' indices, so that each row is looked up once."""

import torch
from torch import Tensor

from fbgemm_jit.ops import checks
from fbgemm_jit.ops.declare import operator
from fbgemm_jit.ops.jagged.keyed import key_count
from fbgemm_jit.ops.launch import Integers, Operation, empty, read_size, run
from fbgemm_jit.ops.segments import (
    SHARED_MESSAGES,
    checked_indices,
    checked_offsets,
    closed_offsets,
    copy_segments,
    offsets_of,
)

_BAG_HASH_SIZES = Operation("map", "unique_indices", "BagHashSizes", SHARED_MESSAGES)
_KEY_INDICES = Operation("map", "unique_indices", "KeyIndices", SHARED_MESSAGES)
_LIST_UNIQUE = Operation("steps", "unique_indices", "ListUnique")


@operator("jagged_hash_size_cumsum")
def hash_sizes(offsets: Tensor, indices: Tensor, batch_size: int) -> tuple[Tensor, Tensor]:
    """Gives the first two arguments of `jagged_unique_indices`, with a table to each feature."""
    device = indices.device
    indices = checks.vector("indices", indices, device)
    count, dtype = indices.shape[0], indices.dtype
    offsets = checked_offsets("offsets", checks.offsets("offsets", offsets, device), count)
    bags = offsets.shape[0] - 1
    features = key_count(bags, batch_size)
    sizes = offsets.new_empty(features, torch.sym_max(batch_size, 1))
    run(_BAG_HASH_SIZES, sizes, bags, offsets, Integers(indices), count, sizes, indices="indices")
    bases = offsets_of("the hash size of indices' feature", sizes.amax(1), dtype=dtype)
    return bases, torch.arange(features + 1, dtype=dtype, device=device)


@operator("jagged_unique_indices")
def unique_indices(
    hash_size_cumsum: Tensor, hash_size_offsets: Tensor, offsets: Tensor, indices: Tensor
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Gives lengths, offsets and values of each table's distinct indices, and where each went."""
    device, dtype = indices.device, offsets.dtype
    indices = checks.vector("indices", indices, device)
    bases = checks.offsets("hash_size_cumsum", hash_size_cumsum, device)
    bases = checked_offsets("hash_size_cumsum", bases)
    count, features = indices.shape[0], bases.shape[0] - 1
    groups = checks.offsets("hash_size_offsets", hash_size_offsets, device)
    checks.check_length("hash_size_offsets", groups, features + 1, "as many as hash_size_cumsum")
    offsets = checks.offsets("offsets", offsets, device)
    bags = offsets.shape[0] - 1
    batch_size = bags // torch.sym_max(features, 1)
    message = "offsets has {} bags, which the {} features of hash_size_cumsum cannot share equally"
    checks.require(features * batch_size == bags, message, bags, features)
    groups = closed_offsets("hash_size_offsets", groups, "the number of features", features)
    offsets = closed_offsets("offsets", offsets, "the length of indices", count)

    inputs = features, batch_size, bases, groups, offsets, Integers(indices), count
    keys = empty(offsets, (count,))
    run(_KEY_INDICES, keys, *inputs, count, keys, indices="indices")
    keys, order = keys.sort()
    ranks, reverse = empty(keys, (count + 1,)), empty(keys, (count,))
    found, group_starts = empty(indices, (count,)), torch.empty_like(groups)
    lengths, new_offsets = keys.new_empty(bags, dtype=dtype), keys.new_empty(bags + 1, dtype=dtype)
    results = Integers(found), reverse, group_starts, Integers(lengths), Integers(new_offsets)
    run(_LIST_UNIQUE, keys, *inputs, keys, order, ranks, *results)
    total = read_size(ranks)
    return lengths, new_offsets, copy_segments(found, 0, (total,), total, 1), reverse


@operator("jagged_acc_weights_and_counts")
def acc_weights_and_counts(
    weights: Tensor, reverse_indices: Tensor, num_unique_indices: int
) -> Tensor:
    """Gives, in float32, the sum and the number of the weights that go to each distinct index."""
    device, size = weights.device, num_unique_indices
    weights = checks.vector("weights", weights, device, checks.REALS)
    places = checks.vector("reverse_indices", reverse_indices, device)
    places = checks.leading("reverse_indices", places, weights.shape[0], "one for each of weights")
    checks.require(size >= 0, "num_unique_indices is {}, but cannot be negative", size)
    places = checked_indices("reverse_indices", places, size)
    # In float32 a count would stop at 2**24.
    terms = weights.detach().double()
    sums = [terms.new_zeros(size).index_add_(0, places, t) for t in (terms, torch.ones_like(terms))]
    return torch.stack(sums, 1).float()
