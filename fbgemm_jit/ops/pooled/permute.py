"""Reorders the blocks of columns of one matrix.

The two `inv_*` arguments follow from the others, and so are never read.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from fbgemm_jit.ops import checks
from fbgemm_jit.ops.declare import declared, operator
from fbgemm_jit.ops.launch import Field, Integers, Operation, read_size, run
from fbgemm_jit.ops.pooled.blocks import ADDABLE, COPY_POOLED, copy_blocks, matrix
from fbgemm_jit.ops.segments import SHARED_MESSAGES

_POOLED_WIDTH = Operation("steps", "column_blocks", "PooledWidth", SHARED_MESSAGES)
_NAMES = {"indices": "permute_list", "offsets": "offset_dim_list"}
_ARGUMENTS = (
    "(Tensor pooled_embs, Tensor offset_dim_list, Tensor permute_list, "
    "Tensor inv_offset_dim_list, Tensor inv_permute_list) -> Tensor"
)


def _table(offsets: Tensor, permute: Tensor, device: torch.device) -> tuple[int, Field, Field, int]:
    offsets = checks.vector("offset_dim_list", offsets, device)
    permute = checks.vector("permute_list", permute, device)
    blocks = offsets.shape[0] - 1
    checks.require(blocks >= 0, "offset_dim_list is empty, but needs at least 1 entry")
    return permute.shape[0], Integers(permute), Integers(offsets), blocks


def _gradient(
    grad: Tensor,
    pooled_embs_shape: torch.Size,
    offset_dim_list: Tensor,
    permute_list: Tensor,
    reverse: bool,
) -> dict[str, Any]:
    copy = torch.ops.fbgemm_jit._copy_pooled_blocks
    width = pooled_embs_shape[1]
    return {"pooled_embs": copy(grad, offset_dim_list, permute_list, width, not reverse)}


def _forward_gradient(
    grad: Tensor, pooled_embs_shape: torch.Size, offset_dim_list: Tensor, permute_list: Tensor
) -> dict[str, Any]:
    if _has_no_columns(pooled_embs_shape):
        return {"pooled_embs": grad.new_zeros(pooled_embs_shape)}
    return _gradient(grad, pooled_embs_shape, offset_dim_list, permute_list, reverse=False)


@operator(
    "_copy_pooled_blocks(Tensor pooled_embs, Tensor offset_dim_list, Tensor permute_list, "
    "SymInt width, bool reverse) -> Tensor",
    gradient=_gradient,
)
def _copy(
    pooled_embs: Tensor, offset_dim_list: Tensor, permute_list: Tensor, width: int, reverse: bool
) -> Tensor:
    device = pooled_embs.device
    pooled = matrix("pooled_embs", pooled_embs, device, ADDABLE if reverse else None)
    table = *_table(offset_dim_list, permute_list, device), width if reverse else pooled.shape[1]
    return copy_blocks(COPY_POOLED, [pooled], [width], reverse, *table, **_NAMES)[0]


# It serves only the gradients.
declared.pop("_copy_pooled_blocks", None)


def _has_no_columns(shape: torch.Size) -> bool:
    """A rank that holds no embeddings may pass such a placeholder, with everyone's blocks."""
    return len(shape) in (1, 2) and (shape[-1] == 0) is True


def _permute(pooled: Tensor, offsets: Tensor, permute: Tensor) -> Tensor:
    shape = pooled.shape
    if _has_no_columns(shape):
        return pooled.new_empty(shape)
    return _copy(pooled, offsets, permute, shape[-1] if shape else 0, False)


def _duplicate(pooled: Tensor, offsets: Tensor, permute: Tensor) -> Tensor:
    if _has_no_columns(pooled.shape):
        return pooled.new_empty(pooled.shape)
    device = pooled.device
    pooled = matrix("pooled_embs", pooled, device)
    width = pooled.new_empty(1, dtype=torch.int64)
    table = _table(offsets, permute, device)
    run(_POOLED_WIDTH, width, *table, pooled.shape[1], width, **_NAMES)
    return _copy(pooled, offsets, permute, read_size(width), False)


def _declare(name: str, move: Callable[[Tensor, Tensor, Tensor], Tensor], sentence: str) -> None:
    def function(
        pooled_embs: Tensor,
        offset_dim_list: Tensor,
        permute_list: Tensor,
        inv_offset_dim_list: Tensor,
        inv_permute_list: Tensor,
    ) -> Tensor:
        return move(pooled_embs, offset_dim_list, permute_list)

    function.__doc__ = sentence
    for suffix in ("", "_split", "_auto_grad", "_auto_grad_split"):
        operator(f"{name}{suffix}{_ARGUMENTS}", gradient=_forward_gradient)(function)


_declare(
    "permute_pooled_embs",
    _permute,
    "Puts a matrix's blocks of columns in the order of `permute_list`.",
)
_declare(
    "permute_duplicate_pooled_embs",
    _duplicate,
    "Joins the blocks of columns in `permute_list`, which may repeat some and leave out others.",
)
