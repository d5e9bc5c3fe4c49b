"""Turns dense tensors of ids into the indices and offsets that the modules take."""

from collections.abc import Callable
from typing import TypeVar

import torch
from torch import Tensor, nn

Deviceable = TypeVar("Deviceable", bound=Tensor | nn.Module)


def get_device() -> torch.device:
    """Gives the current GPU, or the CPU if there is none."""
    if torch.cuda.is_available():
        return torch.device("cuda", torch.cuda.current_device())
    return torch.device("cpu")


def to_device(t: Deviceable, use_cpu: bool) -> Deviceable:
    """Moves a tensor to the CPU if asked, and otherwise to `get_device()`."""
    return t.to("cpu" if use_cpu else get_device())  # type: ignore[return-value]


def get_table_batched_offsets_from_dense(
    merged_indices: Tensor, L: int | None = None, total_B: int | None = None, use_cpu: bool = False
) -> tuple[Tensor, Tensor]:
    """Turns a dense tensor of ids into indices and offsets.

    The ids are [tables, batch, L], or have any shape if both sizes are given.
    """
    if L is None and total_B is None:
        tables, batch, L = merged_indices.shape
        total_B = tables * batch
    if L is None or total_B is None:
        raise TypeError("give both L and total_B, or neither")
    offsets = torch.arange(total_B + 1) * L
    return to_device(merged_indices.contiguous().view(-1), use_cpu), to_device(offsets, use_cpu)


def get_offsets_from_dense(indices: Tensor) -> tuple[Tensor, Tensor]:
    """Turns [bags, length] ids into the indices and offsets that `nn.EmbeddingBag` takes.

    The offsets lack the end of the last bag.
    """
    bags, length = indices.shape
    return indices.contiguous().view(-1), torch.arange(bags) * length


def b_indices(
    b: Callable[..., Tensor],
    x: Tensor,
    per_sample_weights: Tensor | None = None,
    use_cpu: bool = False,
    do_pooling: bool = True,
) -> Tensor:
    """Calls an `nn.EmbeddingBag`, or else an `nn.Embedding`, on a matrix of ids."""
    indices, offsets = (to_device(each, use_cpu) for each in get_offsets_from_dense(x))
    return b(indices, offsets, per_sample_weights=per_sample_weights) if do_pooling else b(indices)
