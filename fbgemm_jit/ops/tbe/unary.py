"""Tables of one column, with a copy of each for every task."""

import math
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from fbgemm_jit.ops import checks
from fbgemm_jit.ops.checks import REALS, require
from fbgemm_jit.ops.declare import operator
from fbgemm_jit.ops.launch import Integers, Operation, empty, run
from fbgemm_jit.ops.segments import checked_offsets

_BAD_INDEX = "indices[{0}] is {1}, but table {2} has {3} rows"
_SUM = Operation("map", "unary", "SumUnary", (_BAD_INDEX,))


def _gradient(
    grad: Tensor, weight_shape: torch.Size, table_offsets: Tensor, offsets: Tensor, indices: Tensor
) -> dict[str, Any]:
    (tasks, batch, _), rows = grad.shape, weight_shape[1]
    table_offsets, offsets, indices = table_offsets.flatten(), offsets.flatten(), indices.flatten()
    # A bag of zeros at each end takes the indices that are in no bag.
    positions = torch.arange(indices.shape[0], device=grad.device)
    bags = torch.searchsorted(offsets.contiguous(), positions, right=True)
    first_rows = pad(table_offsets[:-1, None].long().expand(-1, batch).flatten(), (1, 1))
    terms = pad(grad.transpose(1, 2).flatten(1), (1, 1))
    terms = terms.to(torch.promote_types(grad.dtype, torch.float32)).index_select(1, bags)
    # A GPU may not have reported a bad index yet.
    targets = (first_rows.index_select(0, bags) + indices).clamp(0, rows)
    sums = terms.new_zeros(tasks, rows + 1).index_add_(1, targets, terms)
    return {"weight": sums[:, :rows].to(grad.dtype).reshape(weight_shape)}


@operator("batched_unary_embeddings", gradient=_gradient)
def batched_unary_embeddings(
    weight: Tensor, table_offsets: Tensor, offsets: Tensor, indices: Tensor
) -> Tensor:
    """Sums each bag's rows in tables of one column, giving [tasks, batch, tables]."""
    device = weight.device
    weight = checks.dense("weight", weight, device, None, REALS)
    fits = (weight.dim() >= 2) & (math.prod(weight.shape[2:]) == 1)
    require(fits, "weight has shape {}, but needs [tasks, rows, 1]", list(weight.shape))
    first_rows = checks.flat("table_offsets", table_offsets, device)
    offsets = checks.flat("offsets", offsets, device)
    indices = checks.flat("indices", indices, device)
    (tasks, rows, *_), tables, bags = weight.shape, first_rows.numel() - 1, offsets.numel() - 1
    require(tables > 0, "table_offsets has {} entries, but needs at least 2", tables + 1)
    message = "offsets has {} entries, but needs one more than a multiple of the {} tables"
    require((bags >= 0) & (bags % tables == 0), message, bags + 1, tables)
    first_rows = checked_offsets("table_offsets", first_rows, rows)
    offsets = checked_offsets("offsets", offsets, indices.numel())
    result = empty(weight, (tasks, bags // tables, tables))
    sizes = tasks * bags, tasks, rows, tables, bags // tables, indices.numel()
    kind = REALS.index(weight.dtype)
    run(_SUM, result, *sizes, first_rows, offsets, Integers(indices), weight, result, kind)
    return result
