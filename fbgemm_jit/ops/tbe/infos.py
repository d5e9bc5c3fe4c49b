"""Which feature and sample each bag or lookup belongs to.

An info word holds a feature t and a sample b as the 32 bits of `t << info_B_num_bits | b`.
"""

import torch
from torch import Tensor

from fbgemm_jit.errors import InputError
from fbgemm_jit.ops import checks
from fbgemm_jit.ops.checks import INTEGERS, check_length, require
from fbgemm_jit.ops.declare import operator
from fbgemm_jit.ops.launch import Integers, Operation, empty, has_no_data, run
from fbgemm_jit.ops.schema import SymInt
from fbgemm_jit.ops.segments import SHARED_MESSAGES

_MESSAGES = (
    *SHARED_MESSAGES,
    "{offsets}[{0}] is {1}, but must be {2}",
    "feature {0} and sample {1} do not fit 32 bits when info_B_num_bits is {2}",
    "B_offsets_rank_per_feature[{0}, {1}] is {2}, but must be from {3} to {4}",
    "the place of feature {0} on rank {1} overflows int64: {starts} gives {2}, "
    "and {columns} gives the columns from {3} to {4}",
    "vbe_b_t_map[{0}] names feature {1}, but there are {2}",
    "indices[{0}] is {1} and hash_size_cumsum[{2}] is {3}, but they must be at least -1 and 0, "
    "with a sum of at most {4} to fit total_hash_size_bits and the dtype of indices",
    "total_unique_indices is {0}, but the data make it {1}",
)
_DESCRIBE_BATCHES = Operation("steps", "infos", "DescribeBatches", _MESSAGES)
_KEY_LOOKUPS = Operation("map", "infos", "CheckAndKeyLookups", _MESSAGES)
_FIND_RUNS = Operation("steps", "infos", "FindRuns", _MESSAGES)

# `KeyLookups::Tag`.
_INFO_WORD, _POSITION, _POSITION_IN_FEATURE = range(3)


def _check_bits(name: str, bits: int, most: int) -> None:
    require(0 <= bits <= most, "{} is {}, but must be from 0 to {}", name, bits, most)


@operator("get_infos_metadata", composite=True)
def get_infos_metadata(unused: Tensor, B: int, T: int) -> tuple[int, int]:
    """Gives how many of 32 bits are left for a sample beside its feature, and their mask."""
    require(0 < T < 2**31, "T is {}, but must be from 1 to 2147483647", T)
    bits = 32 - T.bit_length()
    mask = (1 << bits) - 1
    require(0 < B <= mask, "B is {}, but with {} features must be from 1 to {}", B, T, mask)
    return bits, mask


@operator("generate_vbe_metadata")
def generate_vbe_metadata(
    B_offsets: Tensor,
    B_offsets_rank_per_feature: Tensor,
    output_offsets_feature_rank: Tensor,
    D_offsets: Tensor,
    D: int,
    nobag: bool,
    max_B_feature_rank: SymInt,
    info_B_num_bits: int,
    total_B: SymInt,
    vbe_output_offsets: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """Gives each bag of a variable batch its place in the output, and its feature and sample."""
    device = B_offsets.device
    first_bags = checks.vector("B_offsets", B_offsets, device)
    name = "B_offsets_rank_per_feature"
    rank_offsets = checks.dense(name, B_offsets_rank_per_feature, device, 2, INTEGERS)
    features, ranks = rank_offsets.shape[0], rank_offsets.shape[1] - 1
    require((features > 0) & (ranks > 0), "{} has {} features and {} ranks", name, features, ranks)
    check_length("B_offsets", first_bags, features + 1, "one more than the features")
    require(total_B >= 0, "total_B is {}, but cannot be negative", total_B)
    _check_bits("info_B_num_bits", info_B_num_bits, 32)
    if vbe_output_offsets is None:
        name = "output_offsets_feature_rank"
        starts = checks.vector(name, output_offsets_feature_rank, device)
        check_length(name, starts, ranks * features + 1, "one more than ranks times features")
    else:
        name = "vbe_output_offsets"
        starts = checks.dense(name, vbe_output_offsets, device, 2, INTEGERS)
        checks.check_shape(name, starts, (ranks, features), "a row of features for each rank")
    columns = None if nobag else checks.vector("D_offsets", D_offsets, device)
    if columns is not None:
        check_length("D_offsets", columns, features + 1, "one more than the features")

    row_offsets = empty(first_bags, (total_B,), torch.int64)
    infos = empty(first_bags, (total_B,), torch.int32)
    run(
        _DESCRIBE_BATCHES,
        infos,
        *(features, ranks, total_B),
        *map(Integers, (first_bags, rank_offsets, starts, columns)),
        *(D, info_B_num_bits, row_offsets, infos),
        offsets="B_offsets",
        starts=name,
        columns="D" if nobag else "D_offsets",
    )
    return row_offsets, infos


@operator("transpose_embedding_input")
def transpose_embedding_input(
    hash_size_cumsum: Tensor,
    total_hash_size_bits: int,
    indices: Tensor,
    offsets: Tensor,
    nobag: bool = False,
    vbe_b_t_map: Tensor | None = None,
    info_B_num_bits: int = 26,
    info_B_mask: int = 0,
    total_unique_indices: int = -1,
    is_index_select: bool = False,
    total_L_offsets: Tensor | None = None,
    fixed_L_per_warp: int = 0,
    num_warps_per_feature: int = 0,
) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor, Tensor, Tensor]:
    """Sorts a batch's lookups by row, and gives where each came from and the runs of equal rows."""
    device, name = indices.device, "offsets"
    indices = checks.vector("indices", indices, device)
    first_rows = checks.vector("hash_size_cumsum", hash_size_cumsum, device)
    count, features = indices.numel(), first_rows.numel() - 1
    require(features > 0, "hash_size_cumsum has {} entries, but needs at least 2", features + 1)
    require(count < 2**31, "indices has {} entries, which int32 cannot count", count)
    _check_bits("total_hash_size_bits", total_hash_size_bits, 64)
    _check_bits("info_B_num_bits", info_B_num_bits, 32)
    room = count if total_unique_indices == -1 else total_unique_indices
    require(room >= 0, "total_unique_indices is {}, but must be at least -1", room)
    tag = _POSITION if nobag else _INFO_WORD
    if is_index_select:
        if total_L_offsets is None:
            raise InputError("is_index_select needs total_L_offsets")
        name, offsets, tag = "total_L_offsets", total_L_offsets, _POSITION_IN_FEATURE
        vbe_b_t_map = None
    offsets = checks.vector(name, offsets, device)
    if is_index_select:
        check_length(name, offsets, features + 1, "as many as hash_size_cumsum")
    bags = offsets.numel() - 1
    fits = (bags >= 0) & ((bags > 0) | (count == 0))
    if vbe_b_t_map is None:
        fits &= bags % features == 0
    else:
        vbe_b_t_map = checks.vector("vbe_b_t_map", vbe_b_t_map, device)
        check_length("vbe_b_t_map", vbe_b_t_map, bags, "one for each bag")
        mask = (1 << info_B_num_bits) - 1
        require(info_B_mask == mask, "info_B_mask is {}, but must be {}", info_B_mask, mask)
    message = "{} has {} entries, which do not fit {} features and {} indices"
    require(fits, message, name, bags + 1, features, count)

    keys, sort_keys = empty(indices, (count,)), empty(indices, (count,), torch.int64)
    tags = empty(indices, (count,), torch.int32 if tag == _INFO_WORD else torch.int64)
    if not has_no_data(keys):
        last_key = min((1 << total_hash_size_bits) - 1, torch.iinfo(keys.dtype).max)
        run(
            _KEY_LOOKUPS,
            keys,
            *(bags + 1, Integers(offsets), count, None),
            *(count, features, bags, bags // features),
            *map(Integers, (first_rows, indices, offsets, vbe_b_t_map)),
            *(info_B_num_bits, last_key, tag, Integers(keys), Integers(tags), sort_keys),
            offsets=name,
        )
    order = sort_keys.argsort(stable=True)
    ordered, distinct = keys.index_select(0, order), keys.new_zeros(room)
    starts = keys.new_full((room + 1,), count, dtype=torch.int32)
    total = starts.new_empty(1)
    run(_FIND_RUNS, total, count, Integers(ordered), Integers(distinct), room, starts, total)
    counts = starts[1:] - starts[:-1]
    return keys, ordered, tags.index_select(0, order), distinct, counts, total, starts
