"""Reorders jagged features. `permute` is a gather, which may repeat or leave out items."""

import functools
import math
from typing import Any

import torch
from torch import Tensor

from fbgemm_jit.errors import InputError
from fbgemm_jit.ops import checks
from fbgemm_jit.ops.declare import operator
from fbgemm_jit.ops.launch import has_no_data
from fbgemm_jit.ops.schema import FirstWritten, SecondWritten, SymInt, ThirdWritten, Written
from fbgemm_jit.ops.segments import add_back, as_elements, select_quickly, select_segments

Permuted = tuple[Tensor, Tensor, Tensor | None]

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
    """Gives the lengths, values and weights of the bags, or rows of bags, in `permute`."""
    if values.ndim == 1 and (
        quick := select_quickly(dims, permute, lengths, values, weights, hint)
    ):
        return quick
    device = values.device
    permute = checks.flat("permute", permute, device)
    lengths = checks.dense("lengths", lengths, device, 2 if dims == 2 else None, checks.INTEGERS)
    lengths = lengths if dims == 2 else lengths.flatten()
    values = as_elements(values_name, checks.rows(values_name, values, device), "lengths", lengths)
    shorter = values_name
    if weights is not None:
        weights, count = checks.rows("weights", weights, device), values.shape[0]
        if checks.holds((weights.shape[0] < count) & (weights.numel() == count)):
            weights = weights.flatten()
        elif checks.holds(weights.shape[0] < count):
            values, shorter = values[: weights.shape[0]], "weights"
    names = {**_NAMES, "limit": f"the length of {shorter}"}
    return select_segments(names, permute, lengths, values, weights, hint)


def _gradient(
    grads: Permuted,
    permute: Tensor,
    lengths: Tensor,
    values_shape: torch.Size,
    weights_shape: torch.Size | None,
    result_shape: list[torch.Size],
) -> dict[str, Any]:
    _, values, weights = grads
    given = {"values": (values, values_shape)}
    if weights is not None and weights_shape is not None:
        given["weights"] = weights, weights_shape
    rows = {n: math.prod(shape) if g.dim() == 1 else shape[0] for n, (g, shape) in given.items()}
    numbers = torch.arange(functools.reduce(torch.sym_min, rows.values()), device=values.device)
    copy = torch.ops.fbgemm_jit.permute_2D_sparse_data
    _, sources, _ = copy(permute, lengths, numbers, None, result_shape[1][0])
    return {
        name: add_back(grad, sources, rows[name]).view(shape)
        for name, (grad, shape) in given.items()
        if grad.is_floating_point()
    }


def _flat_gradient(
    grads: Permuted,
    permute: Tensor,
    lengths: Tensor,
    values_shape: torch.Size,
    weights_shape: torch.Size | None,
    result_shape: list[torch.Size],
    stride: int = 1,
) -> dict[str, Any]:
    if stride == 0:
        permute, stride = permute.new_empty(0), 1
    shapes = values_shape, weights_shape, result_shape
    return _gradient(grads, permute, lengths.reshape(-1, stride), *shapes)


@operator("permute_1D_sparse_data", gradient=_flat_gradient)
def permute_1d(
    permute: Tensor,
    lengths: Tensor,
    values: Tensor,
    weights: Tensor | None = None,
    permuted_lengths_sum: SymInt | None = None,
) -> Permuted:
    """Gives the lengths, values and weights of the bags that `permute` lists."""
    return _permute(1, permute, lengths, values, weights, permuted_lengths_sum)


@operator("permute_2D_sparse_data", gradient=_gradient)
@operator("permute_sparse_data", gradient=_gradient)
def permute_2d(
    permute: Tensor,
    lengths: Tensor,
    values: Tensor,
    weights: Tensor | None = None,
    permuted_lengths_sum: SymInt | None = None,
) -> Permuted:
    """Gives the lengths, values and weights of the features, or rows of `lengths`, in `permute`."""
    return _permute(2, permute, lengths, values, weights, permuted_lengths_sum)


@operator("permute_sparse_features")
def permute_sparse_features(
    permute: Tensor, lengths: Tensor, indices: Tensor, weights: Tensor | None = None
) -> Permuted:
    """Reorders features as `permute_2D_sparse_data` does, without a size hint or a gradient."""
    return _permute(2, permute, lengths, indices, weights, None, "indices")


@operator("permute_2D_sparse_data_input1D", gradient=_flat_gradient)
def permute_2d_input_1d(
    permute: Tensor,
    lengths: Tensor,
    values: Tensor,
    stride: SymInt,
    weights: Tensor | None = None,
    permuted_lengths_sum: SymInt | None = None,
) -> Permuted:
    """Reorders features as `permute_2D_sparse_data` does, given flat lengths.

    Each feature has `stride` of them.
    """
    lengths = checks.flat("lengths", lengths, values.device)
    bags = lengths.shape[0]
    features = bags // torch.sym_max(stride, 1)
    fits = (stride >= 0) & (features * stride == bags)
    checks.require(fits, "stride is {}, but must divide the {} entries of lengths", stride, bags)
    if has_no_data(lengths):
        lengths = lengths.new_empty(features, stride)
    else:
        lengths = lengths.view(features, stride)
        # With no bags, nothing tells how many features there are to choose from.
        permute = permute if stride else permute.new_empty(0)
    lengths, values, weights = _permute(2, permute, lengths, values, weights, permuted_lengths_sum)
    return lengths.flatten(), values, weights


@operator("permute_sequence_embeddings")
def permute_sequence_embeddings(
    permute: Tensor, lengths: Tensor, embeddings: Tensor
) -> tuple[Tensor, Tensor]:
    """Reorders features' flattened embeddings as `permute_2D_sparse_data` does.

    The lengths count their numbers.
    """
    return _permute(2, permute, lengths, embeddings, None, None, "embeddings")[:2]


def _fill_from_start(name: str, out: Tensor | None, result: Tensor) -> Tensor:
    """Copies a result to the start of `out` and gives that, or with None gives the result."""
    if out is None:
        return result
    dtypes = checks.INTEGERS if result.dtype is torch.int32 else (result.dtype,)
    checks.check_operand(name, out, None, dtypes, result.device)
    size, room = result.numel(), out.numel()
    checks.require(size <= room, "{} has {} elements, but needs {}", name, room, size)
    if has_no_data(result):
        torch._check(size <= room)
    with checks.writable(name, out, result.device) as plain:
        plain.view(-1).narrow(0, 0, size).copy_(result.flatten())
    return out


@operator("permute_2D_sparse_preallocated_out", composite=True)
def permute_2d_preallocated_out(
    permute: Tensor,
    lengths: Tensor,
    values: Tensor,
    weights: Tensor | None = None,
    permuted_lengths_sum: SymInt | None = None,
    permuted_lengths_out: Written | None = None,
    permuted_indices_out: Written | None = None,
    permuted_weights_out: Written | None = None,
) -> tuple[FirstWritten, SecondWritten, ThirdWritten | None]:
    """Reorders features as `permute_2D_sparse_data` does, into any tensors that it is given.

    It fills those from their start.
    """
    if permuted_lengths_sum is None and permuted_indices_out is not None and has_no_data(values):
        raise InputError("permuted_lengths_sum is None, but tracing permuted_indices_out needs it")
    lengths, values, weights = torch.ops.fbgemm_jit.permute_2D_sparse_data(
        permute, lengths, values, weights, permuted_lengths_sum
    )
    lengths = _fill_from_start("permuted_lengths_out", permuted_lengths_out, lengths)
    values = _fill_from_start("permuted_indices_out", permuted_indices_out, values)
    if weights is not None:
        weights = _fill_from_start("permuted_weights_out", permuted_weights_out, weights)
    return lengths, values, weights
