"""Splits a pooled output into its features' columns, and joins their gradients again."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from fbgemm_jit.runtime.dispatch import may_skip_dispatcher
from fbgemm_jit.runtime.memory import prefer_huge_pages


def split_columns(matrix: Tensor, widths: Sequence[int]) -> Sequence[Tensor]:
    """Gives views of a matrix's blocks of columns, whose gradients are joined cheaply."""
    if len(widths) == 1:
        return [matrix]
    if matrix.requires_grad and may_skip_dispatcher(matrix):
        return _Split.apply(matrix, widths)  # type: ignore[no-any-return]
    return matrix.split_with_sizes(widths, 1)


class _Split(torch.autograd.Function):
    """Splits columns like torch, but its backward copies nothing if `cat` or `stack` undid it."""

    @staticmethod
    def forward(ctx: Any, matrix: Tensor, widths: Sequence[int]) -> Any:
        return matrix.split_with_sizes(widths, 1)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> Any:
        if torch.is_grad_enabled() or not may_skip_dispatcher(*grads):
            return torch.cat(grads, 1), None
        # The derivative of sgn, for one, has no memory behind it.
        if not all(grad.layout is torch.strided and grad.data_ptr() for grad in grads):
            return torch.cat([grad.to_dense() for grad in grads], 1), None
        first, shape = grads[0], (len(grads[0]), sum(grad.shape[1] for grad in grads))
        if _are_side_by_side(grads):
            return first.as_strided(shape, (first.stride(0), 1)), None
        return torch.cat(grads, 1, out=prefer_huge_pages(first.new_empty(shape))), None


def _are_side_by_side(grads: Sequence[Tensor]) -> bool:
    first = grads[0]
    address, strides, storage = first.data_ptr(), (first.stride(0), 1), first.untyped_storage()
    for grad in grads:
        if grad.data_ptr() != address or grad.stride() != strides or grad.is_neg():
            return False
        address += grad.shape[1] * grad.itemsize
    # Separate allocations may be neighbours too.
    return bool(grads[-1].untyped_storage()._cdata == storage._cdata)
