"""Reorders jagged features. `permute` is a gather, which may repeat or leave out items."""

from typing import Any

import torch
from torch import Tensor

from fbgemm_jit.ops import checks
from fbgemm_jit.ops.declare import operator
from fbgemm_jit.ops.segments import add_back, select_segments

Permuted = tuple[Tensor, Tensor, Tensor | None]

_ARGUMENTS = (
    "(Tensor permute, Tensor lengths, Tensor values, Tensor? weights=None, "
    "SymInt? permuted_lengths_sum=None) -> (Tensor, Tensor, Tensor?)"
)
_NAMES = {"indices": "permute", "lengths": "lengths", "hint": "permuted_lengths_sum"}


def _permute(
    dims: int,
    permute: Tensor,
    lengths: Tensor,
    values: Tensor,
    weights: Tensor | None,
    hint: int | None,
    values_name: str = "values",
) -> Permuted:
    device = values.device
    permute = checks.vector("permute", permute, device)
    lengths = checks.dense("lengths", lengths, device, dims, checks.INTEGERS)
    values = checks.rows(values_name, values, device)
    if weights is not None:
        weights = checks.rows("weights", weights, device)
        checks.check_length("weights", weights, values.shape[0], f"one for each of {values_name}")
    names = {**_NAMES, "limit": f"the length of {values_name}"}
    return select_segments(names, permute, lengths, values, weights, hint)


def _gradient(
    grads: Permuted, permute: Tensor, lengths: Tensor, values_shape: torch.Size
) -> dict[str, Any]:
    _, values, weights = grads
    rows = values_shape[0]
    _, sources, _ = torch.ops.fbgemm_jit.permute_2D_sparse_data(
        permute,
        lengths if lengths.dim() == 2 else lengths[:, None],
        torch.arange(rows, device=values.device),
        None,
        values.shape[0],
    )
    return {
        name: add_back(grad, sources, rows)
        for name, grad in (("values", values), ("weights", weights))
        if grad is not None and grad.is_floating_point()
    }


@operator(f"permute_1D_sparse_data{_ARGUMENTS}", gradient=_gradient)
def permute_1d(
    permute: Tensor,
    lengths: Tensor,
    values: Tensor,
    weights: Tensor | None = None,
    permuted_lengths_sum: int | None = None,
) -> Permuted:
    """Gives the lengths, values and weights of the bags that `permute` lists."""
    return _permute(1, permute, lengths, values, weights, permuted_lengths_sum)


@operator(f"permute_2D_sparse_data{_ARGUMENTS}", gradient=_gradient)
def permute_2d(
    permute: Tensor,
    lengths: Tensor,
    values: Tensor,
    weights: Tensor | None = None,
    permuted_lengths_sum: int | None = None,
) -> Permuted:
    """Gives the lengths, values and weights of the features, or rows of `lengths`, in `permute`."""
    return _permute(2, permute, lengths, values, weights, permuted_lengths_sum)
