"""The features and batches that FBGEMM takes, and our kernels do not."""

import operator
from collections.abc import Callable, Iterable

import torch
from torch import Tensor

from fbgemm_jit.embedding.store import Inputs


def tables_of_features(feature_table_map: Iterable[int] | None, tables: int) -> list[int]:
    """Reads the argument, whose entries FBGEMM uses as Python's indices."""
    given = range(tables) if feature_table_map is None else map(operator.index, feature_table_map)
    return [table + tables if -tables <= table < 0 else table for table in given]


def as_vector(values: Tensor) -> Tensor:
    """Flattens a single column, which FBGEMM also takes as a vector."""
    is_column = values.dim() > 1 and all(size == 1 for size in values.shape[1:])
    return values.flatten() if is_column else values


def as_offsets(offsets: Tensor, indices: Tensor) -> Tensor:
    """Casts offsets to the dtype of `indices`, unless they are int32 or int64 already."""
    is_taken = offsets.dtype is torch.int64 or offsets.dtype is torch.int32
    return offsets if is_taken else offsets.to(indices.dtype)


def as_unchecked(
    indices: Tensor, offsets: Tensor, samples: Tensor | None
) -> tuple[Tensor, Tensor, Tensor | None]:
    """Gives what FBGEMM reads of a batch whose shapes no bounds check has refused."""
    if samples is not None and samples.dim() and samples.shape[0] > indices.numel():
        samples = samples[: indices.numel()]
    offsets = as_vector(offsets) if offsets.numel() else offsets.new_zeros(1)
    return as_vector(indices), offsets, samples


def look_up_without_strays(
    look_up: Callable[[Inputs], Tensor], inputs: Inputs, is_pooled: bool
) -> Tensor:
    """Looks up a batch, leaving out the ids before the first bag and after the last.

    Unpooled, they give zeros.

    It reads the offsets, so it is for the CPU only. The batch's shapes must have been checked.
    """
    indices, offsets, weights = inputs[:3]
    first, end, ids = int(offsets[0]), int(offsets[-1]), indices.numel()
    if (first, end) == (0, ids) or not 0 <= first <= end <= ids:
        return look_up(inputs)
    output = look_up(
        inputs._replace(
            indices=indices[first:end],
            offsets=offsets - first,
            per_sample_weights=None if weights is None else weights[first:end],
        )
    )
    return output if is_pooled else torch.constant_pad_nd(output, (0, 0, first, ids - end))
