"""Reorders the blocks of columns of one matrix.

The two `inv_*` arguments follow from the others, and so are never read.
"""

import array
import math
from typing import Any

import torch
from torch import Tensor

from fbgemm_jit.ops import checks, shortcut
from fbgemm_jit.ops.declare import operator
from fbgemm_jit.ops.launch import Field, Integers, Operation, read_size, run
from fbgemm_jit.ops.pooled.blocks import (
    ADDABLE,
    COPY_POOLED,
    KINDS,
    copy_blocks,
    matrix,
    pack_matrix,
)
from fbgemm_jit.ops.schema import SymInt
from fbgemm_jit.ops.segments import SHARED_MESSAGES
from fbgemm_jit.runtime.memory import HUGE_PAGE, prefer_huge_pages

_POOLED_WIDTH = Operation("steps", "column_blocks", "PooledWidth", SHARED_MESSAGES)
_NAMES = {"indices": "permute_list", "offsets": "offset_dim_list"}


def _table(offsets: Tensor, permute: Tensor, device: torch.device) -> tuple[int, Field, Field, int]:
    """Checks a permutation of blocks of columns, and gives a kernel's fields for it."""
    offsets = checks.flat_offsets("offset_dim_list", offsets, device)
    permute = checks.flat("permute_list", permute, device)
    return permute.numel(), Integers(permute), Integers(offsets), offsets.numel() - 1


def _gradient(
    grad: Tensor,
    pooled_embs_shape: torch.Size,
    offset_dim_list: Tensor,
    permute_list: Tensor,
    reverse: bool = False,
) -> dict[str, Any]:
    if _has_no_columns(pooled_embs_shape):
        return {"pooled_embs": grad.new_zeros(pooled_embs_shape)}
    copy = torch.ops.fbgemm_jit._copy_pooled_blocks
    width = pooled_embs_shape[1]
    return {"pooled_embs": copy(grad, offset_dim_list, permute_list, width, not reverse)}


@operator("_copy_pooled_blocks", gradient=_gradient)
def _copy(
    pooled_embs: Tensor, offset_dim_list: Tensor, permute_list: Tensor, width: SymInt, reverse: bool
) -> Tensor:
    """Copies blocks of columns into a matrix of `width`, or in `reverse` adds them back."""
    device = pooled_embs.device
    if pooled_embs.dim() > 2:  # each column is then a block of further axes
        pooled = checks.dense("pooled_embs", pooled_embs, device)
        rows, _, *further = pooled.shape
        size = math.prod(further)
        offsets = checks.flat_offsets("offset_dim_list", offset_dim_list, device).long() * size
        copy = _copy(pooled.flatten(1), offsets, permute_list, width * size, reverse)
        return copy.view(rows, width, *further)
    pooled = matrix("pooled_embs", pooled_embs, device, ADDABLE if reverse else None)
    count, *table = _table(offset_dim_list, permute_list, device)
    table.append(width if reverse else pooled.shape[1])
    return copy_blocks(COPY_POOLED, [pooled], [width], reverse, count, *table, **_NAMES)[0]


def _has_no_columns(shape: torch.Size) -> bool:
    """Whether a shape is that of a placeholder with no columns.

    A rank that holds no embeddings may pass one, with everyone's blocks.
    """
    return len(shape) in (1, 2) and (shape[-1] == 0) is True


def _permute_plain(pooled: Tensor, offsets: Tensor, permute: Tensor) -> Tensor | None:
    """Serves the usual call on the CPU, in half the Python, or gives None for any other."""
    head, order = shortcut.head(pooled, offsets), shortcut.address_of(permute, 1)
    kind, is_wide = KINDS.get(pooled.dtype), permute.dtype is torch.int64
    if not (head and order and is_wide and pooled.ndim == 2) or kind is None:
        return None
    (source, blocks, bounds, wide_bounds), (rows, width) = head, pooled.shape
    result = torch.empty_like(pooled)
    if result.nbytes > HUGE_PAGE:
        prefer_huge_pages(result)
    target = pack_matrix(width, width, 0, result.data_ptr())
    matrices = array.array("q", pack_matrix(width, width, 0, source) + target)
    table = permute.numel(), order, True, bounds, wide_bounds, blocks, width
    copy = False, kind, pooled.itemsize, rows, width, 1, 1, 0, matrices.buffer_info()[0]
    return result if shortcut.succeeds(COPY_POOLED, *table, *copy) else None


def permute(
    pooled_embs: Tensor,
    offset_dim_list: Tensor,
    permute_list: Tensor,
    inv_offset_dim_list: Tensor,
    inv_permute_list: Tensor,
) -> Tensor:
    """Puts a matrix's blocks of columns in the order of `permute_list`."""
    result = _permute_plain(pooled_embs, offset_dim_list, permute_list)
    if result is not None:
        return result
    shape = pooled_embs.shape
    if _has_no_columns(shape):
        return pooled_embs.new_empty(shape)
    if _spans_on_cpu(pooled_embs, offset_dim_list):
        # There FBGEMM's also takes a list with repeats, though its shape function does not.
        return duplicate(
            pooled_embs, offset_dim_list, permute_list, inv_offset_dim_list, inv_permute_list
        )
    return _copy(
        pooled_embs, offset_dim_list, permute_list, shape[1] if len(shape) > 1 else 0, False
    )


def _spans_on_cpu(pooled: Tensor, offsets: Tensor) -> bool:
    """Whether the shortcut takes this tensor, and the offsets cover all its columns."""
    if not (shortcut.takes(pooled) and pooled.ndim >= 2):
        return False
    bounds = checks.flat_offsets("offset_dim_list", offsets, pooled.device)
    return (int(bounds[0]), int(bounds[-1])) == (0, pooled.shape[1])


def duplicate(
    pooled_embs: Tensor,
    offset_dim_list: Tensor,
    permute_list: Tensor,
    inv_offset_dim_list: Tensor,
    inv_permute_list: Tensor,
) -> Tensor:
    """Joins the blocks of columns in `permute_list`, which may repeat some and leave out others."""
    if _has_no_columns(pooled_embs.shape):
        return pooled_embs.new_empty(pooled_embs.shape)
    pooled = pooled_embs
    if pooled.dim() <= 2:
        pooled = matrix("pooled_embs", pooled, pooled.device)
    width = pooled.new_empty(1, dtype=torch.int64)
    table = _table(offset_dim_list, permute_list, pooled.device)
    run(_POOLED_WIDTH, width, *table, pooled.shape[1], width, **_NAMES)
    return _copy(pooled, offset_dim_list, permute_list, read_size(width), False)


for _suffix in ("", "_split", "_auto_grad", "_auto_grad_split"):
    operator(f"permute_pooled_embs{_suffix}", gradient=_gradient)(permute)
    operator(f"permute_duplicate_pooled_embs{_suffix}", gradient=_gradient)(duplicate)
