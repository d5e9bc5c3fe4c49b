"""Shares out each bag's ids among the ranks that hold their rows, keeping their order."""

import math
from typing import Any

import torch
from torch import Tensor

from fbgemm_jit.ops import checks, shortcut
from fbgemm_jit.ops.checks import require
from fbgemm_jit.ops.declare import operator
from fbgemm_jit.ops.launch import Integers, Operation, empty, has_no_data, run
from fbgemm_jit.ops.schema import SymInt
from fbgemm_jit.ops.segments import SHARED_MESSAGES, offsets_of
from fbgemm_jit.runtime.backends import backend_of

# Lengths, ids, weights, positions in the bag, places in the result, and ranks.
Bucketized = tuple[Tensor, Tensor, Tensor | None, Tensor | None, Tensor | None, Tensor | None]

_MESSAGES = (
    *SHARED_MESSAGES,
    "block_sizes[{0}] is {1}, but cannot be negative",
    "total_num_blocks[{0}] is {1}, but must be at least 1",
    "total_num_blocks[{0}] is {1}, but must be a multiple of my_size, which is {2}",
    "block_sizes[{0}] is {1}, and {2} such blocks overflow 64 bits",
    "block_bucketize_pos[{0}][0] is {1}, but must be 0",
    "block_bucketize_pos[{0}][{1}] is {2}, but the boundary before it is {3}",
    "bucketized_lengths[{0}] is {1}, but bucket_mapping sends more ids there",
)
_UNSIGNED = {torch.int32: "uint32_t", torch.int64: "uint64_t"}
_BUCKETIZE = {
    (ids, lengths): Operation("steps", "bucketize", f"Bucketize<{id_type}, {type_}>", _MESSAGES)
    for ids, id_type in _UNSIGNED.items()
    for lengths, type_ in _UNSIGNED.items()
}
_FIND_PLACES = Operation("map", "bucketize", "FindPlaces", _MESSAGES)
# The size of `BucketRule` in csrc/ops/bucket_rule.h.
_RULE_WORDS = 9
# In bags. It is odd, so that a tile's cursors seldom lie a power of two apart and crowd the cache.
_CPU_TILE = 251

_FIRST = (
    "Tensor lengths, Tensor indices, bool bucketize_pos, bool sequence, Tensor block_sizes, "
    "SymInt my_size"
)
_BATCHES = (
    "Tensor? batch_size_per_feature=None, SymInt max_B=-1, Tensor[]? block_bucketize_pos=None"
)
_LAST = (
    "bool keep_orig_idx=False, Tensor? total_num_blocks=None, "
    "Tensor? keep_orig_idx_per_feature=None"
)


def _per_feature(
    name: str,
    tensor: Tensor,
    features: int,
    device: torch.device,
    dtypes: tuple[torch.dtype, ...] = checks.INTEGERS,
) -> Tensor:
    """Checks a tensor that needs an entry for each feature, and gives so many."""
    tensor = checks.flat(name, tensor, device, dtypes)
    return checks.leading(name, tensor, features, "one for each of block_sizes")


def _boundaries(tensors: list[Tensor], block_sizes: Tensor, ranks: int) -> Tensor:
    """Joins the features' boundaries between ranks, with one more of them than there are ranks."""
    name, parts, features = "block_bucketize_pos", [], block_sizes.numel()
    message = "{} has {} tensors, but needs {}: one for each of block_sizes"
    require(len(tensors) >= features, message, name, len(tensors), features)
    for t, tensor in enumerate(tensors[:features]):
        tensor, size = checks.flat(name, tensor, block_sizes.device), tensor.numel()
        message = "{}[{}] has {} entries, but needs from 2 to {}: one more than its ranks"
        require((size >= 2) & (size <= ranks + 1), message, name, t, size, ranks + 1)
        parts.append(tensor)
        if checks.holds(size <= ranks):
            # As in FBGEMM, the next rank takes all larger ids, unless the ids have no bound.
            end = tensor[-1:].long().where(block_sizes[t] == 0, 2**63 - 1)
            parts.append(end.expand(ranks + 1 - size))
    return torch.cat(parts).long()


def _tile(ids: Tensor, bags: int) -> int:
    """Gives the number of bags in one piece of work.

    A GPU's warp takes as many bags as have about 128 ids, and no more than it has lanes.
    """
    if not backend_of(ids).is_gpu or has_no_data(ids):
        return _CPU_TILE
    return min(max(128 * bags // max(ids.numel(), 1), 1), 32)


def _scratch_words(features: int, bags: int, ranks: int, tile: int) -> int:
    return _RULE_WORDS * features + bags + 1 + ranks * ((bags + tile - 1) // tile)


def _bucketize_quickly(
    lengths: Tensor,
    indices: Tensor,
    with_positions: bool,
    with_places: bool,
    block_sizes: Tensor,
    ranks: int,
) -> tuple[Tensor | None, ...] | None:
    counts, ids = shortcut.address_of(lengths, 1), shortcut.address_of(indices, 1)
    sizes, wide_sizes = shortcut.address_of(block_sizes, 1), shortcut.IS_WIDE.get(block_sizes.dtype)
    operation = _BUCKETIZE.get((indices.dtype, lengths.dtype))
    if not (counts and ids and sizes and operation) or wide_sizes is None:
        return None
    bags, count, features = lengths.numel(), indices.numel(), block_sizes.numel()
    if not (features and 0 < ranks * bags < 2**59 and count < 2**31) or bags % features:
        return None
    new_lengths = shortcut.new_vector(ranks * bags, lengths.dtype)
    new_ids = shortcut.new_vector(count, indices.dtype)
    positions = shortcut.new_vector(count, indices.dtype) if with_positions else None
    places = shortcut.new_vector(count, indices.dtype) if with_places else None
    _owner, scratch = shortcut.scratch(_scratch_words(features, bags, ranks, _CPU_TILE))
    succeeds = shortcut.succeeds(
        operation,
        *(features, ranks, sizes, wide_sizes, 0, 0, 0, 0, bags, count, _CPU_TILE),
        *(counts, new_lengths.data_ptr(), scratch, ids, new_ids.data_ptr(), 0, 0),
        0 if positions is None else positions.data_ptr(),
        *(0 if places is None else places.data_ptr(), 0, 0, 0, 0),
    )
    return (new_lengths, new_ids, None, positions, places) if succeeds else None


def _bucketize(
    lengths: Tensor,
    indices: Tensor,
    with_positions: bool,
    with_places: bool,
    block_sizes: Tensor | None,
    ranks: int,
    weights: Tensor | None = None,
    batch_sizes: Tensor | None = None,
    unused_max_B: int = -1,
    boundary_list: list[Tensor] | None = None,
    keeps_ids: bool = False,
    total_blocks: Tensor | None = None,
    feature_keeps_ids: Tensor | None = None,
    with_ranks: bool = False,
) -> Bucketized:
    """Checks the arguments of any of the bucketizing operators, and runs their kernel."""
    device = indices.device
    lengths = checks.dense("lengths", lengths, device, None, checks.INTEGERS)
    indices = checks.dense("indices", indices, device, None, checks.INTEGERS)
    bags, count, features = lengths.numel(), indices.numel(), 1
    if block_sizes is not None:
        # TorchRec's pools may give one feature's as a scalar.
        block_sizes = checks.dense("block_sizes", block_sizes, device, None, checks.INTEGERS)
        features = block_sizes.numel()
    fits = (ranks > 0) & (ranks * bags < 2**59)
    require(fits, "my_size is {}, but must be at least 1, and its bags must fit in memory", ranks)
    require((bags > 0) | (count == 0), "indices has {} entries, but lengths has none", count)
    if indices.dtype is torch.int32 and (with_positions or with_places):
        require(count < 2**31, "indices has {} entries, whose places overflow int32", count)

    first_bags = boundaries = new_weights = None
    if batch_sizes is not None:
        name = "batch_size_per_feature"
        batch_sizes = _per_feature(name, batch_sizes, features, device)
        require((features > 0) | (bags == 0), "{} is empty, but there are {} bags", name, bags)
        first_bags = offsets_of(name, batch_sizes, ("the number of lengths", bags), exact=True)
    elif type(features) is int:
        message = "lengths has {} entries, which the {} features of block_sizes cannot share evenly"
        require((bags % features if features else bags) == 0, message, bags, features)
    if boundary_list and block_sizes is not None and checks.holds(features > 0):
        boundaries = _boundaries(boundary_list, block_sizes.flatten(), ranks)
    if total_blocks is not None:
        total_blocks = _per_feature("total_num_blocks", total_blocks, features, device)
    if feature_keeps_ids is not None:
        name = "keep_orig_idx_per_feature"
        feature_keeps_ids = _per_feature(name, feature_keeps_ids, features, device, (torch.bool,))
    weight_bytes = 0
    if weights is not None:
        weights = checks.dense("weights", weights, device)
        new_weights, weight_bytes = empty(weights, weights.shape), weights.itemsize
        if not checks.holds(weights.numel() == count):
            weights = checks.rows("weights", weights, device)
            checks.check_length("weights", weights, count, "one for each of indices")
            weight_bytes *= math.prod(weights.shape[1:])

    new_lengths, new_ids = empty(lengths, (ranks * bags,)), empty(indices, indices.shape)
    positions = empty(indices, indices.shape) if with_positions else None
    places = empty(indices, (count,)) if with_places else None
    id_ranks = empty(indices, (count,)) if with_places and with_ranks else None
    tile = _tile(indices, bags)
    words = _scratch_words(features, bags, ranks, tile)
    run(
        _BUCKETIZE[indices.dtype, lengths.dtype],
        new_ids,
        *(features, ranks, Integers(block_sizes), Integers(total_blocks), boundaries),
        *(first_bags, bags, count, tile),
        *(lengths, new_lengths, empty(lengths, (words,), torch.int64)),
        *(indices, new_ids, int(keeps_ids), feature_keeps_ids, positions, places, id_ranks),
        *(weights, new_weights, weight_bytes),
        lengths="lengths",
        limit="the length of indices",
    )
    return new_lengths, new_ids, new_weights, positions, places, id_ranks


@operator("bucketize_sparse_features")
def bucketize(
    lengths: Tensor,
    indices: Tensor,
    bucketize_pos: bool,
    my_size: SymInt,
    weights: Tensor | None = None,
) -> tuple[Tensor, Tensor, Tensor | None, Tensor | None]:
    """Sends each id to the rank `id % my_size`, where it becomes `id // my_size`."""
    return _bucketize(lengths, indices, bucketize_pos, False, None, my_size, weights)[:4]


@operator(
    f"block_bucketize_sparse_features({_FIRST}, Tensor? weights=None, {_BATCHES}, {_LAST}) "
    "-> (Tensor, Tensor, Tensor?, Tensor?, Tensor?)"
)
def block_bucketize(*arguments: Any) -> tuple[Tensor | None, ...]:
    """Sends each id to the rank that holds its block of rows, and renumbers it for that rank."""
    is_usual = len(arguments) == 6 and shortcut.takes(arguments[1])
    return (is_usual and _bucketize_quickly(*arguments)) or _bucketize(*arguments)[:5]


@operator(
    f"block_bucketize_sparse_features_inference({_FIRST}, Tensor? weights=None, {_BATCHES}, "
    f"bool return_bucket_mapping=False, {_LAST}) "
    "-> (Tensor, Tensor, Tensor?, Tensor?, Tensor?, Tensor?)"
)
def block_bucketize_inference(*arguments: Any) -> Bucketized:
    """Sends each id to its rank as `block_bucketize_sparse_features` does.

    With `sequence` it can also give each id's rank.
    """
    return _bucketize(*arguments[:10], *arguments[11:], with_ranks=any(arguments[10:11]))  # type: ignore[misc]


@operator(
    f"block_bucketize_sparse_features_2d_weights({_FIRST}, Tensor weights, SymInt weights_dim=1, "
    f"{_BATCHES}, {_LAST}) -> (Tensor, Tensor, Tensor, Tensor?, Tensor?)"
)
def block_bucketize_2d_weights(*arguments: Any) -> tuple[Tensor | None, ...]:
    """Sends each id to its rank as `block_bucketize_sparse_features` does.

    Each id has a row of `weights_dim` weights.
    """
    weights, weights_dim, *_ = *arguments[6:], 1
    weights, count = checks.dense("weights", weights, weights.device), arguments[1].numel()
    if weights.dim() == 2 and not checks.holds(weights.shape[1] != weights_dim):
        weights = checks.leading("weights", weights, count, "one for each of indices")
    else:
        fits = (weights_dim >= 0) & (weights.numel() == count * weights_dim)
        message = "weights_dim is {}, but weights has shape {} and there are {} indices"
        require(fits, message, weights_dim, list(weights.shape), count)
        weights = weights.view(count, weights_dim)
    arguments = *arguments[:6], weights, *arguments[8:]
    return _bucketize(*arguments)[:5]


@operator("populate_bucketized_permute")
def populate_bucketized_permute(
    lengths: Tensor, bucketized_lengths: Tensor, bucket_mapping: Tensor
) -> Tensor:
    """Gives the place to which bucketizing moved each id, from the ids' ranks."""
    device, name = bucket_mapping.device, "bucketized_lengths"
    lengths = checks.dense("lengths", lengths, device, None, checks.INTEGERS)
    new_lengths = checks.dense(name, bucketized_lengths, device, None, checks.INTEGERS)
    mapping = checks.dense("bucket_mapping", bucket_mapping, device, None, checks.INTEGERS)
    bags, buckets, count = lengths.numel(), new_lengths.numel(), mapping.numel()
    ranks = buckets // torch.sym_max(bags, 1)
    message = "{} has {} entries, but needs {} for each rank, as many as lengths"
    require((ranks * bags == buckets) & (buckets >= bags), message, name, buckets, bags)
    require((bags > 0) | (count == 0), "bucket_mapping has {} entries, but lengths has none", count)
    limit = "the length of bucket_mapping", count
    offsets = offsets_of("lengths", lengths, limit, exact=True)
    new_offsets = offsets_of(name, new_lengths, limit, exact=True)
    places = empty(mapping, mapping.shape)
    fields = bags, count, offsets, bags, ranks, _tile(mapping, bags)
    tensors = Integers(mapping), Integers(places), new_offsets, new_offsets.clone()
    run(_FIND_PLACES, places, *fields, *tensors, indices="bucket_mapping")
    return places
