"""`fbgemm_gpu.utils.writeback_util`: keeps a gradient only where a feature first uses each row."""

import torch
from torch import Tensor

from fbgemm_jit.compat.training.gradient_masks import first_uses


def writeback_apply_mask(grad: tuple[Tensor], keep_indices: Tensor) -> Tensor:
    """Zeroes the gradient's other rows. As in FBGEMM, an empty list keeps them all."""
    if not keep_indices.numel():
        return grad[0]
    return torch.zeros_like(grad[0]).index_put((keep_indices,), grad[0][keep_indices])


def compute_writeback_indices_nobag(
    indices: Tensor, offsets: Tensor, feature_table_map: list[int]
) -> Tensor:
    """Gives the positions of the ids that are a first use, in order of feature and then of id."""
    order, is_new, _ = first_uses(indices, offsets, len(feature_table_map))
    return order[is_new & (order >= offsets[0])]


def compute_writeback_indices(
    indices: Tensor, offsets: Tensor, feature_table_map: list[int]
) -> Tensor:
    """Gives the bags that start with such an id."""
    positions = compute_writeback_indices_nobag(indices, offsets, feature_table_map)
    bags = torch.bucketize(positions, offsets.long().contiguous(), right=True) - 1
    return bags[(offsets[bags] == positions) & (positions < offsets[-1])]


def compute_writeback_indices_first_feature_only(
    indices: Tensor, offsets: Tensor, feature_table_map: list[int]
) -> Tensor:
    """Gives the positions of the first feature's ids that are a first use."""
    positions = compute_writeback_indices_nobag(indices, offsets, feature_table_map)
    return positions[positions < offsets[(len(offsets) - 1) // len(feature_table_map)]]


def compute_writeback_indices_dispatch(
    indices: Tensor,
    offsets: Tensor,
    feature_table_map: list[int],
    writeback_first_feature_only: bool = False,
    nobag: bool = False,
) -> Tensor:
    """Calls whichever of the three functions for indices suits the mode."""
    compute = compute_writeback_indices_nobag if nobag else compute_writeback_indices
    if writeback_first_feature_only:
        compute = compute_writeback_indices_first_feature_only
    return compute(indices, offsets, feature_table_map)


def writeback_update_gradient(
    indices: Tensor,
    offsets: Tensor,
    grad: tuple[Tensor],
    feature_table_map: list[int],
    original_index: Tensor | None = None,
) -> Tensor:
    """Masks a pooled gradient, so that each row gets it from its first use."""
    return writeback_gradient(
        grad, indices, offsets, feature_table_map, False, False, original_index
    )[0]


def writeback_update_gradient_first_feature_only(
    indices: Tensor,
    offsets: Tensor,
    grad: tuple[Tensor],
    feature_table_map: list[int],
    first_indices: Tensor | None = None,
) -> Tensor:
    """Masks a pooled gradient, so that only the first feature's first uses get it."""
    return writeback_gradient(
        grad, indices, offsets, feature_table_map, True, False, first_indices
    )[0]


def writeback_update_gradient_nobag(
    indices: Tensor,
    offsets: Tensor,
    grad: tuple[Tensor],
    feature_table_map: list[int],
    first_indices: Tensor | None = None,
) -> Tensor:
    """Masks an unpooled gradient, so that each row gets it from its first use."""
    return writeback_gradient(
        grad, indices, offsets, feature_table_map, False, True, first_indices
    )[0]


def writeback_gradient(
    grad: tuple[Tensor],
    indices: Tensor,
    offsets: Tensor,
    feature_table_map: list[int],
    writeback_first_feature_only: bool = False,
    nobag: bool = False,
    precomputed_indices: Tensor | None = None,
) -> tuple[Tensor]:
    """Masks the gradient of a lookup's output, in the form that a backward pre-hook has it."""
    kept = precomputed_indices
    if kept is None:
        options = writeback_first_feature_only, nobag
        kept = compute_writeback_indices_dispatch(indices, offsets, feature_table_map, *options)
    return (writeback_apply_mask(grad, kept),)
