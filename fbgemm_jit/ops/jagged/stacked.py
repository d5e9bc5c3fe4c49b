"""Pads the jagged tensors of several keys, whose values lie one key after another."""

from typing import Any

import torch
from torch import Tensor

from fbgemm_jit.ops import checks
from fbgemm_jit.ops.checks import require
from fbgemm_jit.ops.declare import operator
from fbgemm_jit.ops.jagged.levels import level, padded, unpadded
from fbgemm_jit.ops.segments import concatenate, offsets_of


def _spans(offset_per_key: list[int], keys: int, rows: int) -> list[tuple[int, int]]:
    """Checks `offset_per_key`, and gives where each key's rows start and end."""
    message = "offset_per_key is {}, but needs one entry more than the {} keys"
    require(len(offset_per_key) > keys, message, offset_per_key, keys)
    offset_per_key = offset_per_key[: keys + 1]
    message = "offset_per_key is {}, but must rise from no less than 0 to no more than {}"
    for first, end in zip([0, *offset_per_key], [*offset_per_key, rows], strict=True):
        require(first <= end, message, offset_per_key, rows)
    return [(offset_per_key[key], offset_per_key[key + 1]) for key in range(keys)]


def _pad_keys(
    dims: int,
    values: Tensor,
    lengths: Tensor,
    offset_per_key: list[int],
    max_lengths: list[int],
    fill: int,
) -> tuple[list[Tensor], list[Tensor]]:
    """Gives each key's padded values, and each key's offsets."""
    device = values.device
    values = checks.dense("values", values, device, dims)
    lengths = checks.dense("lengths", lengths, device, 2, checks.INTEGERS)
    keys, message = len(lengths), "max_lengths_per_key has {} entries, but lengths has {} rows"
    require(len(max_lengths) >= keys, message, len(max_lengths), keys)
    results, all_offsets = [], []
    for key, (first, end) in enumerate(_spans(offset_per_key, keys, values.shape[0])):
        name, length = f"lengths[{key}]", max_lengths[key]
        require(length >= 0, "max_lengths_per_key[{}] is {}, but cannot be negative", key, length)
        limit = "that key's share by offset_per_key", end - first
        offsets = offsets_of(name, lengths[key], limit, dtype=lengths.dtype)
        levels = [level(f"the offsets of {name}", offsets, device)]
        results.append(
            padded("values", values.narrow(0, first, end - first), levels, [length], fill)
        )
        all_offsets.append(offsets)
    return results, all_offsets


def _joined(parts: list[Tensor], offset_per_key: list[int], rows: int) -> Tensor:
    """Concatenates the keys' rows, with zeros for the rows that belong to no key."""
    like = parts[0]
    before = like.new_zeros(offset_per_key[0], *like.shape[1:])
    after = like.new_zeros(rows - offset_per_key[len(parts)], *like.shape[1:])
    return concatenate([before, *parts, after])


def _gradient(
    grads: Any, lengths: Tensor, offset_per_key: list[int], values_shape: torch.Size
) -> dict[str, Any]:
    offsets = torch.constant_pad_nd(lengths.cumsum(1), (1, 0))
    unpad = torch.ops.fbgemm_jit.jagged_to_padded_dense_backward
    parts = [
        unpad(grad, [offsets[key]], offset_per_key[key + 1] - offset_per_key[key])
        for key, grad in enumerate(grads[0] if isinstance(grads, tuple) else grads)
    ]
    return {"values": _joined(parts, offset_per_key, values_shape[0])}


@operator("stacked_jagged_1d_to_dense", gradient=_gradient)
def stacked_1d_to_dense(
    values: Tensor,
    lengths: Tensor,
    offset_per_key: list[int],
    max_lengths_per_key: list[int],
    padding_value: int,
) -> list[Tensor]:
    """Gives for each key, or row of `lengths`, its segments of a vector, cut or padded."""
    return _pad_keys(1, values, lengths, offset_per_key, max_lengths_per_key, padding_value)[0]


@operator("stacked_jagged_2d_to_dense", gradient=_gradient)
def stacked_2d_to_dense(
    values: Tensor,
    lengths: Tensor,
    offset_per_key: list[int],
    max_lengths_per_key: list[int],
    padding_value: int = 0,
) -> list[Tensor]:
    """Gives for each key, or row of `lengths`, its segments of a matrix's rows, cut or padded."""
    return _pad_keys(2, values, lengths, offset_per_key, max_lengths_per_key, padding_value)[0]


@operator("stacked_jagged_2d_to_dense_forward", gradient=_gradient)
def stacked_2d_to_dense_forward(
    values: Tensor,
    lengths: Tensor,
    offset_per_key: list[int],
    max_lengths_per_key: list[int],
    padding_value: int = 0,
) -> tuple[list[Tensor], list[Tensor]]:
    """Gives the results of `stacked_jagged_2d_to_dense`, and each key's offsets."""
    return _pad_keys(2, values, lengths, offset_per_key, max_lengths_per_key, padding_value)


@operator("stacked_jagged_2d_to_dense_backward")
def stacked_2d_to_dense_backward(
    B: int,
    D: int,
    total_L: int,
    grad_padded_values_per_key: list[Tensor],
    offsets_tensor_per_key: list[Tensor],
    offset_per_key: list[int],
) -> Tensor:
    """Gives the gradient of the `total_L` rows that `stacked_jagged_2d_to_dense` padded."""
    grads, keys = grad_padded_values_per_key, len(offsets_tensor_per_key)
    message = "grad_padded_values_per_key has {} tensors and offsets_tensor_per_key {}, but {}"
    require(len(grads) == keys > 0, message, len(grads), keys, "both need one for each key")
    device, parts = grads[0].device, []
    for key, (first, end) in enumerate(_spans(offset_per_key, keys, total_L)):
        name = f"grad_padded_values_per_key[{key}]"
        grad = checks.dense(name, grads[key], device, 3, (grads[0].dtype,))
        fits = (grad.shape[0] == B) & (grad.shape[2] == D)
        require(fits, "{} has shape {}, but B is {} and D is {}", name, list(grad.shape), B, D)
        levels = [level(f"offsets_tensor_per_key[{key}]", offsets_tensor_per_key[key], device)]
        limit = "that key's share by offset_per_key", end - first
        parts.append(unpadded(name, grad, levels, limit))
    return _joined(parts, offset_per_key, total_L)
