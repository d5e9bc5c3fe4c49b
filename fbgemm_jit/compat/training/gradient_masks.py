"""The options that withhold part of a gradient: `feature_requires_grad`, and writeback."""

from collections.abc import Sequence

import torch
from torch import Tensor

from fbgemm_jit.compat.training.variable_batches import running_sums, upload
from fbgemm_jit.errors import InputError


def only_where(mask: Tensor, values: Tensor) -> Tensor:
    """Gives the same values, which get a gradient only under the mask."""
    return torch.where(mask, values, values.detach())


def features_of_ids(ids: int, offsets: Tensor, features: int, totals: list[int] | None) -> Tensor:
    """Gives each id's feature. That is one that exists, even if the offsets are wrong."""
    sizes = [(offsets.numel() - 1) // features] * features if totals is None else totals
    starts = offsets[upload(running_sums(sizes)[1:-1], offsets.device)]
    return torch.bucketize(torch.arange(ids, device=offsets.device), starts.long(), right=True)


def limit_to_features(
    per_sample_weights: Tensor,
    wanted: Tensor,
    offsets: Tensor,
    features: int,
    totals: list[int] | None,
) -> Tensor:
    """Gives the same weights, of which only those of the `wanted` features get a gradient."""
    if wanted.numel() < features:
        raise InputError(
            f"feature_requires_grad has shape {list(wanted.shape)}, for {features} features"
        )
    flags = wanted.to(offsets.device, non_blocking=True).flatten()
    owners = features_of_ids(per_sample_weights.numel(), offsets, features, totals)
    return only_where(flags[owners] != 0, per_sample_weights)


def first_uses(indices: Tensor, offsets: Tensor, features: int) -> tuple[Tensor, Tensor, Tensor]:
    """Sorts positions by feature and id, and marks each pair's first. Also gives their features."""
    owners = features_of_ids(indices.numel(), offsets, features, None)
    positions = torch.arange(indices.numel(), device=indices.device)
    ids, by_id = indices.long().sort(stable=True)
    # Ids before the first bag count as a feature of their own.
    groups, by_group = owners.where(positions >= offsets[0], -1)[by_id].sort(stable=True)
    ids = ids[by_group]
    differs = (ids[1:] != ids[:-1]) | (groups[1:] != groups[:-1])
    is_new = torch.cat([torch.ones_like(ids[:1], dtype=torch.bool), differs])
    return by_id[by_group], is_new, owners


def writeback_mask(
    indices: Tensor, offsets: Tensor, dims: Sequence[int], is_pooled: bool, first_feature_only: bool
) -> Tensor:
    """Gives a mask of the output that marks where a feature first uses each row.

    A bag goes by its first id.
    """
    ids, features = indices.numel(), len(dims)
    order, is_new, owners = first_uses(indices, offsets, features)
    is_first = torch.zeros_like(is_new).scatter(0, order, is_new)
    if first_feature_only:
        is_first = is_first & (owners == 0)
    if not is_pooled:
        return is_first[:, None]
    bags = torch.cat([is_first, is_first.new_zeros(1)])[offsets[:-1].clamp(0, ids)]
    by_feature = bags.view(features, bags.numel() // features).t()
    return by_feature.repeat_interleave(upload(dims, indices.device), 1, output_size=sum(dims))
