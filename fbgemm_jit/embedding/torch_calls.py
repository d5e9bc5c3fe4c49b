"""Reads the calls of `nn.Embedding` and `nn.EmbeddingBag` as flat ids and offsets."""

from collections.abc import Callable

import torch
from torch import Tensor

from fbgemm_jit.embedding.checks import check_integers
from fbgemm_jit.embedding.named_ids import nested_like
from fbgemm_jit.errors import InputError


def look_up_each(look_up: Callable[[Tensor, Tensor], Tensor], input: Tensor) -> Tensor:
    """Gives a row for each id, in the shape of the ids. `look_up` takes one bag of them all."""
    _check_tensor(input, "input")
    if input.is_nested:
        _check_jagged(input)
        return nested_like(input, look_up_each(look_up, input.values()))
    if input.dim() == 1:
        return look_up(input, _even_offsets(input, 1, input.numel()))
    rows = look_up(input.reshape(-1), _even_offsets(input, 1, input.numel()))
    return rows.view(*input.shape, rows.shape[1])


def read_bags(
    input: Tensor, offsets: Tensor | None, weights: Tensor | None, include_last_offset: bool
) -> tuple[Tensor, Tensor, Tensor | None]:
    """Gives the ids, the offsets with the last one, and the per-sample weights.

    TorchScript compiles this, but for the parts that it is told to leave out.
    """
    _check_tensor(input, "input")
    if weights is not None:
        _check_tensor(weights, "per_sample_weights")
        if weights.shape != input.shape:
            raise InputError(
                f"per_sample_weights has shape {list(weights.shape)}, but input has shape "
                f"{list(input.shape)}"
            )
    if input.dim() != (2 if offsets is None else 1):
        raise InputError("input must be a matrix, or a vector that comes with offsets")
    if offsets is not None:
        if not include_last_offset:
            if not torch.jit.is_scripting():  # type: ignore[attr-defined]
                check_integers(offsets, "offsets", input.device)
            offsets = torch.constant_pad_nd(offsets, (0, 1), input.numel())
        return input, offsets, weights
    if input.is_nested:
        return _read_nested_bags(input, weights)
    weights = None if weights is None else weights.reshape(-1)
    return input.reshape(-1), _even_offsets(input, input.shape[0], input.shape[1]), weights


@torch.jit.unused
def _read_nested_bags(
    input: Tensor, weights: Tensor | None
) -> tuple[Tensor, Tensor, Tensor | None]:
    _check_jagged(input)
    input = input.contiguous()  # which closes any gaps between its bags
    weights = None if weights is None else weights.contiguous().values()
    return input.values(), input.offsets(), weights  # type: ignore[attr-defined]


def _even_offsets(like: Tensor, bags: int, length: int) -> Tensor:
    """Gives the offsets of bags that all have the same length."""
    if not torch.jit.is_scripting():  # type: ignore[attr-defined]
        is_known = not torch.compiler.is_compiling() and type(length) is int
        if is_known and length:
            return torch.arange(0, bags * length + 1, length, device=like.device)
    return torch.arange(bags + 1, device=like.device) * length


def _check_tensor(value: Tensor, name: str) -> None:
    if not isinstance(value, Tensor):
        raise InputError(f"{name} must be a tensor, not {type(value).__name__}")


def _check_jagged(input: Tensor) -> None:
    if input.layout is not torch.jagged:
        raise InputError("a nested input needs layout=torch.jagged")
