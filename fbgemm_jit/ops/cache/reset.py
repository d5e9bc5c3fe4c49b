"""Zeroes chosen rows and their momentum, wherever they are."""

from torch import Tensor

from fbgemm_jit.ops.cache.tables import FLOATS, FORMATS, check_cache, check_table, store, written
from fbgemm_jit.ops.checks import check_length, dense, leading, require, vector
from fbgemm_jit.ops.declare import operator
from fbgemm_jit.ops.launch import Field, Integers, Operation, has_no_data, run
from fbgemm_jit.ops.schema import Written
from fbgemm_jit.ops.segments import checked_indices, checked_offsets
from fbgemm_jit.runtime.backends import backend_of

_MESSAGES = (
    "D_offsets[{0}] is {1} and the next is {2}, which is no width for a row",
    "pruned_indices[{0}] is {1}, but the weights of feature {2} have no such row",
    "pruned_indices[{0}] is {1}, but the momentum of feature {2} has no such row",
    "lxu_cache_weights has rows of {0} elements, but those of feature {1} have {2}",
)
_RESET = Operation("map", "reset_rows", "ResetRows", _MESSAGES)
# The GPU threads that share a list of ids.
_LANES = 1024


@operator("reset_weight_momentum")
def reset_weight_momentum(
    dev_weights: Written,
    uvm_weights: Written,
    lxu_cache_weights: Written,
    weights_placements: Tensor,
    weights_offsets: Tensor,
    momentum1_dev: Written,
    momentum1_uvm: Written,
    momentum1_placements: Tensor,
    momentum1_offsets: Tensor,
    D_offsets: Tensor,
    pruned_indices: Tensor,
    pruned_indices_offsets: Tensor,
    logical_table_ids: Tensor,
    buffer_ids: Tensor,
    cache_hash_size_cumsum: Tensor,
    lxu_cache_state: Tensor,
    total_cache_hash_size: int,
) -> None:
    """Zeroes chosen rows, in the cache if they are there, and their rowwise momentum."""
    device, count = pruned_indices.device, weights_offsets.numel()

    def per_feature(name: str, tensor: Tensor, extra: int = 0) -> Integers:
        reason = f"{extra} more than weights_offsets"
        return Integers(leading(name, vector(name, tensor, device), count + extra, reason))

    changed: dict[str, Tensor | None] = {}
    for name, tensor, dtypes in (
        ("dev_weights", dev_weights, FORMATS),
        ("uvm_weights", uvm_weights, FORMATS),
        ("momentum1_dev", momentum1_dev, FLOATS),
        ("momentum1_uvm", momentum1_uvm, FLOATS),
    ):
        check_table(name, tensor, dtypes, device)
        changed[name] = tensor
    weights = (
        per_feature("weights_placements", weights_placements),
        per_feature("weights_offsets", weights_offsets),
    )
    momentum = (
        per_feature("momentum1_placements", momentum1_placements),
        per_feature("momentum1_offsets", momentum1_offsets),
    )
    dim_offsets = per_feature("D_offsets", D_offsets, 1)
    total = total_cache_hash_size
    require(total >= 0, "total_cache_hash_size is {}, but cannot be negative", total)
    sets: tuple[Field, ...] = None, 0, 0
    slot_width, first_rows = 0, Integers(None)
    changed["lxu_cache_weights"] = lxu_cache_weights if total else None
    if total:
        check_cache(lxu_cache_state, lxu_cache_weights, FLOATS, device)
        sets = dense("lxu_cache_state", lxu_cache_state, device), *lxu_cache_state.shape
        slot_width = lxu_cache_weights.shape[1]
        first_rows = per_feature("cache_hash_size_cumsum", cache_hash_size_cumsum, 1)

    ids = vector("pruned_indices", pruned_indices, device)
    offsets = vector("pruned_indices_offsets", pruned_indices_offsets, device)
    features = vector("logical_table_ids", logical_table_ids, device)
    lists = vector("buffer_ids", buffer_ids, device)
    check_length("buffer_ids", lists, features.numel(), "as many as logical_table_ids")
    if has_no_data(ids):
        return
    chosen = (
        checked_indices("logical_table_ids", features, count),
        checked_indices("buffer_ids", lists, len(offsets) - 1),
        checked_offsets("pruned_indices_offsets", offsets, len(ids)),
    )
    lanes = backend_of(ids).lanes(_LANES)
    with written(changed) as (dev, uvm, sums_dev, sums_uvm, slots):
        fields: tuple[Field, ...] = (
            *(len(lists) * lanes, lanes, *store(dev), *store(uvm), *weights),
            *(*store(sums_dev), *store(sums_uvm), *momentum, dim_offsets, Integers(ids), count),
            *(*chosen, *sets, *store(slots), slot_width, first_rows),
        )
        for writes in (False, True):
            run(_RESET, ids, writes, *fields)
