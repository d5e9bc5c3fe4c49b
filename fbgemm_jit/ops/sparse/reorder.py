"""Takes batched requests from the order (request, feature, ad) to (feature, request, ad)."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from fbgemm_jit.ops import checks, shortcut
from fbgemm_jit.ops.declare import operator
from fbgemm_jit.ops.launch import FALLBACKS, Integers, Operation, empty, has_no_data, run
from fbgemm_jit.ops.schema import SymInt
from fbgemm_jit.ops.segments import (
    CHECK_CLOSED_OFFSETS,
    CHECK_OFFSETS,
    as_elements,
    checked_offsets,
    closed_offsets,
    concatenate,
)
from fbgemm_jit.runtime.memory import empty_on_cpu

_MESSAGES = ("{offsets} gives bag {0} a length of {1}, but its source has {2}",)
_REORDER = Operation("steps", "reorder_ads", "ReorderAds", _MESSAGES)
_REORDER_DIRECTLY = Operation("map", "reorder_ads", "ReorderDirectly")
FALLBACKS[_REORDER_DIRECTLY] = _REORDER, CHECK_OFFSETS, CHECK_CLOSED_OFFSETS


class _Batch(NamedTuple):
    first_ads: Tensor
    broadcasts: bool
    # How many bags a feature has in the input and in the result.
    bags: int
    slots: int


def _batch(
    offsets: Tensor,
    device: torch.device,
    ads: int,
    broadcasts: bool = False,
    max_batch_size: int = 0,
    ads_name: str = "num_ads_in_batch",
) -> _Batch:
    """Checks how the ads are divided among the requests."""
    offsets = checks.flat_offsets("batch_offsets", offsets, device)
    # With no features, no tensor's size bounds these, and the kernel rounds them up.
    for name, count in ((ads_name, ads), ("max_batch_size", max_batch_size)):
        checks.require(count < 2**62, "{} is {}, but must be below 2**62", name, count)
    first_ads = closed_offsets("batch_offsets", offsets, ads_name, ads)
    fits = (max_batch_size <= 0) | (max_batch_size >= ads)
    checks.require(fits, "max_batch_size is {}, but {} is {}", max_batch_size, ads_name, ads)
    bags = offsets.shape[0] - 1 if broadcasts else ads
    return _Batch(first_ads, broadcasts, bags, torch.sym_max(ads, max_batch_size))


def _features(name: str, bags: int, each: int) -> int:
    features: int = bags // torch.sym_max(each, 1)
    message = "{} has {} bags, which is not a multiple of the {} that each feature has"
    checks.require(features * each == bags, message, name, bags, each)
    return features


def _move(
    batch: _Batch,
    features: int,
    values: Tensor,
    result: Tensor,
    offsets: tuple[Tensor, Tensor] | tuple[None, None] = (None, None),
    name: str = "",
) -> Tensor:
    """Copies the bags to their new order. Without offsets, every bag is one row."""
    first_ads, broadcasts, _, slots = batch
    sources = empty(first_ads, (features * slots,)) if broadcasts else None
    ads = features, first_ads.shape[0] - 1, slots, first_ads, broadcasts
    bounds = Integers(offsets[0]), 1, Integers(offsets[1]), 1
    row_bytes = math.prod(values.shape[1:]) * values.itemsize
    rows = values, values.shape[0], result, result.shape[0], row_bytes, 0
    run(_REORDER, result, *ads, *bounds, sources, *rows, offsets=name)
    return result


def _reorder_bags(
    batch: _Batch,
    name: str,
    offsets: Tensor,
    new_offsets: Tensor,
    values: Tensor,
    total: tuple[str, int] | None,
) -> Tensor:
    """Checks the old and the new offsets, and reorders the bags.

    `total` is the name and value of the result's length, if that is not the input's.
    """
    new_name, (rows, *row_shape) = f"reordered_{name}", values.shape
    offsets = checks.flat_offsets(name, offsets, values.device)
    new_offsets = checks.flat_offsets(new_name, new_offsets, values.device)
    features = _features(new_name, new_offsets.shape[0] - 1, batch.slots)
    # With no ads, nothing tells how many features there are.
    fits = (offsets.shape[0] == features * batch.bags + 1) | (batch.slots == 0)
    message = "{} has {} entries, but needs one more than {} features of {} bags"
    checks.require(fits, message, name, offsets.shape[0], features, batch.bags)
    sources = checked_offsets(name, offsets, rows)
    if total is None:
        targets = checked_offsets(new_name, new_offsets, rows)
    else:
        targets, rows = closed_offsets(new_name, new_offsets, *total), total[1]
    result = empty(values, (rows, *row_shape))
    return _move(batch, features, values, result, (sources, targets), new_name)


def _reorder_quickly(
    values: Tensor, batch_offsets: Tensor, ads: int, *offsets: Tensor
) -> Tensor | None:
    """Regroups a usual vector on the CPU, or gives None. It takes old and new offsets, or none."""
    if not ((head := shortcut.head(values, batch_offsets)) and values.ndim == 1 and ads > 0):
        return None
    size = bags = values.numel()
    source, requests, bounds = head[0], head[1], (0, 0, 0, 0)
    if offsets:
        old, new = offsets
        is_wide, bags = shortcut.IS_WIDE.get(old.dtype), old.numel() - 1
        if is_wide is None or new.dtype is not old.dtype or new.numel() != bags + 1:
            return None
        bounds = shortcut.address_of(old, 1), is_wide, shortcut.address_of(new, 1), is_wide
        if not (bounds[0] and bounds[2]):
            return None
    if bags % ads or bags < 1 or requests < 1:
        return None
    features, result = bags // ads, empty_on_cpu((size,), (1,), values.dtype)
    batch = features * requests, features, requests, ads, *head[2:]
    return shortcut.attempt(
        _REORDER_DIRECTLY, result, *batch, *bounds, size, values.itemsize, source
    )


@operator("reorder_batched_ad_lengths")
def reorder_lengths(
    cat_ad_lengths: Tensor,
    batch_offsets: Tensor,
    num_ads_in_batch: SymInt,
    broadcast_lengths: bool = False,
    max_batch_size: SymInt = 0,
) -> Tensor:
    """Regroups one number for each bag of several requests by feature, padding each if asked."""
    if shortcut.takes(cat_ad_lengths) and not broadcast_lengths and max_batch_size <= 0:
        result = _reorder_quickly(cat_ad_lengths, batch_offsets, num_ads_in_batch)
        if result is not None:
            return result
    device = cat_ad_lengths.device
    lengths = checks.dense("cat_ad_lengths", cat_ad_lengths, device).view(-1)
    batch = _batch(batch_offsets, device, num_ads_in_batch, broadcast_lengths, max_batch_size)
    features = _features("cat_ad_lengths", lengths.shape[0], batch.bags)
    size = features * batch.slots
    checks.require(size < 2**63, "{} features of {} ads overflow int64", features, batch.slots)
    if broadcast_lengths or max_batch_size > 0:
        return _move(batch, features, lengths, empty(lengths, (size,)))
    result = _move(batch, features, lengths, empty(lengths, lengths.shape))
    return result.view(cat_ad_lengths.shape)


@operator("reorder_batched_ad_indices")
def reorder_indices(
    cat_ad_offsets: Tensor,
    cat_ad_indices: Tensor,
    reordered_cat_ad_offsets: Tensor,
    batch_offsets: Tensor,
    num_ads_in_batch: SymInt,
    broadcast_indices: bool = False,
    num_indices_after_broadcast: SymInt = -1,
) -> Tensor:
    """Regroups several requests' bags by feature, copying a request's bag to each ad if asked."""
    if not broadcast_indices:
        both = cat_ad_offsets, reordered_cat_ad_offsets
        result = _reorder_quickly(cat_ad_indices, batch_offsets, num_ads_in_batch, *both)
        if result is not None:
            return result
    device, name = cat_ad_indices.device, "cat_ad_offsets"
    values = checks.rows("cat_ad_indices", cat_ad_indices, device)
    if values.dim() > 1:
        last = checks.flat_offsets(name, cat_ad_offsets, device)[-1:]
        values = as_elements("cat_ad_indices", values, f"the lengths of {name}", last)
    batch = _batch(batch_offsets, device, num_ads_in_batch, broadcast_indices)
    offsets = name, cat_ad_offsets, reordered_cat_ad_offsets
    if not broadcast_indices:
        return _reorder_bags(batch, *offsets, values, None).view(cat_ad_indices.shape)
    hint = "num_indices_after_broadcast", num_indices_after_broadcast
    return _reorder_bags(batch, *offsets, values, hint)


@operator("cat_reorder_batched_ad_indices")
def cat_reorder_indices(
    cat_ad_offsets: Tensor,
    cat_ad_indices: list[Tensor],
    reordered_cat_ad_offsets: Tensor,
    batch_offsets: Tensor,
    num_ads_in_batch: SymInt,
    broadcast_indices: bool,
    total_num_indices: SymInt,
    pinned_memory: bool = False,
    max_batch_size: SymInt = 0,
) -> Tensor:
    """Regroups ids as `reorder_batched_ad_indices` does, given one tensor for each request."""
    checks.require(len(cat_ad_indices) > 0, "cat_ad_indices has 0 tensors, but needs at least 1")
    device, dtype = cat_ad_offsets.device, cat_ad_indices[0].dtype
    dtypes = checks.INTEGERS if dtype in checks.INTEGERS else (dtype,)
    parts = [checks.flat("cat_ad_indices", part, device, dtypes) for part in cat_ad_indices]
    values = concatenate(parts)
    batch = _batch(batch_offsets, device, num_ads_in_batch, broadcast_indices, max_batch_size)
    reason = "one more than cat_ad_indices has tensors"
    checks.check_length("batch_offsets", batch.first_ads, len(cat_ad_indices) + 1, reason)
    offsets = "cat_ad_offsets", cat_ad_offsets, reordered_cat_ad_offsets
    result = _reorder_bags(batch, *offsets, values, ("total_num_indices", total_num_indices))
    pins = pinned_memory and result.is_cpu and not has_no_data(result) and torch.cuda.is_available()
    return result.pin_memory() if pins else result


@operator("reorder_batched_sequence_embeddings")
def reorder_sequence_embeddings(
    cat_sequence_embeddings_offsets: Tensor,
    cat_sequence_embeddings: Tensor,
    reordered_cat_sequence_embeddings_offsets: Tensor,
    batch_offsets: Tensor,
    num_items_in_batch: SymInt,
) -> Tensor:
    """Regroups the bags of embedding rows of several requests by feature."""
    device = cat_sequence_embeddings.device
    values = checks.rows("cat_sequence_embeddings", cat_sequence_embeddings, device)
    batch = _batch(batch_offsets, device, num_items_in_batch, ads_name="num_items_in_batch")
    offsets = cat_sequence_embeddings_offsets, reordered_cat_sequence_embeddings_offsets
    return _reorder_bags(batch, "cat_sequence_embeddings_offsets", *offsets, values, None)
