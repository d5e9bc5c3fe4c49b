"""Reorder the features of pooled embeddings: `permute[i]` is the one that comes i-th."""

import itertools

import torch
from torch import Tensor, nn


def _tables(dims: list[int], permute: list[int], device: torch.device | None) -> list[Tensor]:
    """Makes the four tensors that tell `permute_pooled_embs` what to do."""
    starts = [0, *itertools.accumulate(dims)]
    new_starts = [0, *itertools.accumulate(dims[feature] for feature in permute)]
    places = sorted(range(len(permute)), key=permute.__getitem__)
    tables = starts, permute, new_starts, places
    return [torch.tensor(table, dtype=torch.int64, device=device) for table in tables]


@torch.fx.wrap
def _permuted(
    pooled: Tensor, starts: Tensor, permute: Tensor, new_starts: Tensor, places: Tensor
) -> Tensor:
    """Runs the permutation. It is a leaf to fx, which cannot trace the comparison of devices."""
    device = pooled.device
    if starts.device != device:
        starts, permute = starts.to(device), permute.to(device)
        new_starts, places = new_starts.to(device), places.to(device)
    result: Tensor = torch.ops.fbgemm_jit.permute_pooled_embs_auto_grad(
        pooled, starts, permute, new_starts, places
    )
    return result


class PermutePooledEmbeddings:
    """Reorders the features of a pooled output.

    It is no module, so it adds nothing to a `state_dict`.
    """

    def __init__(
        self, embs_dims: list[int], permute: list[int], device: torch.device | None = None
    ) -> None:
        tables = _tables(embs_dims, permute, device)
        self._offset_dim_list, self._permute, self._inv_offset_dim_list, self._inv_permute = tables

    def __call__(self, pooled_embs: Tensor) -> Tensor:
        return _permuted(
            pooled_embs,
            self._offset_dim_list,
            self._permute,
            self._inv_offset_dim_list,
            self._inv_permute,
        )


class PermutePooledEmbeddingsSplit(nn.Module):
    """Reorders the features of a pooled output, as a module that keeps the order in buffers."""

    def __init__(
        self, embs_dims: list[int], permute: list[int], device: torch.device | None = None
    ) -> None:
        super().__init__()
        starts, order, new_starts, places = _tables(embs_dims, permute, device)
        self.register_buffer("_offset_dim_list", starts)
        self.register_buffer("_permute", order)
        self.register_buffer("_inv_permute", places)
        self.register_buffer("_inv_offset_dim_list", new_starts)

    forward = PermutePooledEmbeddings.__call__
