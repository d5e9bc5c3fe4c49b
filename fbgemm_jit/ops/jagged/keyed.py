"""Chooses the same samples from every key of a keyed jagged tensor."""

from typing import Any

import torch
from torch import Tensor

from fbgemm_jit.ops import checks
from fbgemm_jit.ops.declare import operator
from fbgemm_jit.ops.jagged.picks import Picks
from fbgemm_jit.ops.launch import has_no_data, read_size
from fbgemm_jit.ops.schema import SymInt
from fbgemm_jit.ops.segments import add_back

_BACKWARD_NAMES = {
    "offsets": "output_offsets",
    "ends": "grad_offsets",
    "hint": "the length of grad",
}


def key_count(segments: int, batch_size: int) -> int:
    """Gives the number of keys that have `batch_size` segments each."""
    keys: int = segments // torch.sym_max(batch_size, 1)
    message = "batch_size is {}, which does not divide the {} segments into keys"
    checks.require(
        (batch_size >= 0) & (keys * batch_size == segments), message, batch_size, segments
    )
    return keys


def _select(
    values: Tensor,
    lengths: Tensor,
    offsets: Tensor,
    indices: Tensor,
    batch_size: int,
    weights: Tensor | None,
    hint: int | None,
    offsets_dtype: torch.dtype,
) -> tuple[list[Tensor], Picks]:
    """Gives the chosen values, lengths and any weights, and the picks that copied them."""
    device = values.device
    values = checks.rows("values", values, device)
    lengths = checks.vector("lengths", lengths, device)
    offsets = checks.vector("offsets", offsets, device)
    indices = checks.vector("indices", indices, device)
    checks.check_length("offsets", offsets, lengths.shape[0] + 1, "one more than lengths")
    if weights is not None:
        weights = checks.rows("weights", weights, device)
        checks.check_length("weights", weights, values.shape[0], "one for each of values")

    keys = key_count(lengths.shape[0], batch_size)
    new_offsets = offsets.new_empty(keys * indices.shape[0] + 1, dtype=offsets_dtype)
    picks = Picks(keys, batch_size, indices, offsets, False, new_offsets, False, values.shape[0])
    new_lengths = picks.plan(lengths, "selected_lengths_sum", hint)
    total = read_size(new_offsets) if hint is None else hint
    results = [picks.copy(values, total), new_lengths]
    if weights is not None:
        results.append(picks.copy(weights, total))
    return results, picks


def _gradient(
    grads: list[Tensor],
    lengths: Tensor,
    offsets: Tensor,
    indices: Tensor,
    batch_size: int,
    values_shape: torch.Size,
    result_shape: list[torch.Size],
) -> dict[str, Any]:
    rows = values_shape[0]
    numbers = torch.arange(rows, device=grads[0].device)
    sources, _ = torch.ops.fbgemm_jit.keyed_jagged_index_select_dim1(
        numbers, lengths, offsets, indices, batch_size, None, result_shape[0][0]
    )
    return {
        name: add_back(grad, sources, rows)
        for name, grad in zip(("values", "weights"), grads[::2], strict=False)
        if grad.is_floating_point()
    }


@operator("keyed_jagged_index_select_dim1", gradient=_gradient)
def keyed_select(
    values: Tensor,
    lengths: Tensor,
    offsets: Tensor,
    indices: Tensor,
    batch_size: SymInt,
    weights: Tensor | None = None,
    selected_lengths_sum: SymInt | None = None,
) -> list[Tensor]:
    """Gives the values, lengths and any weights of the samples in `indices`, for every key."""
    hint = selected_lengths_sum
    return _select(values, lengths, offsets, indices, batch_size, weights, hint, torch.int64)[0]


@operator("keyed_jagged_index_select_dim1_forward")
def keyed_select_forward(
    values: Tensor,
    lengths: Tensor,
    offsets: Tensor,
    indices: Tensor,
    batch_size: SymInt,
    weights: Tensor | None,
    selected_lengths_sum: SymInt | None,
) -> list[Tensor]:
    """Selects as `keyed_jagged_index_select_dim1` does, and adds two tensors for the backward."""
    results, picks = _select(
        values, lengths, offsets, indices, batch_size, weights, selected_lengths_sum, offsets.dtype
    )
    if has_no_data(values):
        saved = torch.empty(4, dtype=torch.int64, device="cpu")
    else:
        saved = torch.tensor([len(results[0]), len(values), batch_size, picks.keys], device="cpu")
    return [*results, picks.target[1:].clone(), saved]


def _fake_backward(grad: Tensor, *_: Tensor) -> Tensor:
    return grad.new_empty(read_size(grad), *grad.shape[1:])


@operator("keyed_jagged_index_select_dim1_backward", _fake_backward)
def keyed_select_backward(
    grad: Tensor,
    indices: Tensor,
    grad_offsets: Tensor,
    output_offsets: Tensor,
    saved_tensor: Tensor,
) -> Tensor:
    """Gives the gradient of the values of `keyed_jagged_index_select_dim1_forward`."""
    device = grad.device
    grad = checks.rows("grad", grad, device)
    indices = checks.vector("indices", indices, device)
    ends = checks.vector("grad_offsets", grad_offsets, device)
    offsets = checks.vector("output_offsets", output_offsets, device)
    saved = checks.vector("saved_tensor", saved_tensor, saved_tensor.device)
    checks.check_length("saved_tensor", saved, 4, "the forward's last result has so many")
    total, rows, batch_size, keys = sizes = saved.tolist()
    checks.require(min(sizes) >= 0, "saved_tensor is {}, but a size cannot be negative", sizes)
    reason = f"saved_tensor is {sizes}"
    checks.check_length("grad", grad, total, reason)
    checks.check_length("grad_offsets", ends, keys * len(indices), reason)
    checks.check_length("output_offsets", offsets, keys * batch_size + 1, reason)
    picks = Picks(keys, batch_size, indices, offsets, False, ends, True, rows)
    picks.check(total, _BACKWARD_NAMES)
    return picks.add_back(grad)
