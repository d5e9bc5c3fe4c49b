"""The sizes of a variable batch.

`Inputs.batch_sizes` has one for each feature, or else equally many for each: one for each *rank*.
Bags come by feature and then by rank. The output goes by rank and then by feature, as in FBGEMM.
"""

import array
from collections.abc import Sequence

import torch
from torch import Tensor

from fbgemm_jit.errors import InputError
from fbgemm_jit.ops.pooled.blocks import upload
from fbgemm_jit.ops.sparse.permute import permute_1d


def feature_sizes(sizes: Sequence[int], features: int) -> Sequence[int]:
    """Gives each feature's number of bags, over all ranks."""
    ranks = len(sizes) // features
    if ranks == 1:
        return sizes
    return [sum(sizes[f * ranks : (f + 1) * ranks]) for f in range(features)]


def feature_blocks(
    values: Tensor, sizes: Sequence[int] | None, dims: Sequence[int]
) -> Sequence[Tensor]:
    """Gives each feature's `[bags, dim]` view of a pooled output, or of its gradient."""
    if sizes is None:
        return values.split_with_sizes(dims, 1)
    shapes = list(zip(sizes, dims, strict=True))
    blocks = values.split_with_sizes([size * dim for size, dim in shapes])
    return [block.view(shape) for block, shape in zip(blocks, shapes, strict=True)]


def list_starts(sizes: Sequence[int], dims: Sequence[int]) -> Tensor:
    """Makes the array of `FeatureStart` of csrc/common/embedding.h, on the host."""
    if len(sizes) == len(dims):
        words = [0, 0]
        for size, dim in zip(sizes, dims, strict=True):
            words += words[-2] + size, words[-1] + size * dim
        return _vector(words).view(-1, 2)
    try:
        bags = _vector(sizes)
    except OverflowError:
        raise InputError(f"a rank's batch size is {min(sizes)}") from None
    elements = bags.view(len(dims), -1) * _vector(dims)[:, None]
    ends = elements.T.flatten().cumsum(0).view(-1, len(dims)).T
    starts = bags.new_zeros(len(sizes) + 1, 2)
    starts[1:, 0] = bags.cumsum(0)
    starts[:-1, 1], starts[-1, 1] = (ends - elements).flatten(), ends[-1, -1]
    return starts


def order_by_feature(values: Tensor, sizes: Sequence[int], dims: Sequence[int]) -> Tensor:
    """Gives an output, or its gradient, as if each feature had one size."""
    lengths = upload(values, [*sizes, *dims])
    lengths = lengths[: len(sizes)].view(len(dims), -1) * lengths[len(sizes) :, None]
    order = torch.arange(len(sizes), device=values.device).view(-1, len(dims)).T.flatten()
    return permute_1d(order, lengths.T.flatten(), values, None, len(values))[1]


def _vector(numbers: Sequence[int]) -> Tensor:
    """Makes an int64 vector more quickly than `torch.tensor`.

    A negative number is an OverflowError.
    """
    return torch.frombuffer(array.array("Q", numbers), dtype=torch.int64)
