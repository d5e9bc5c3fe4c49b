"""Lays a gradient out for an all-to-all: each rank's block of columns after the one before."""

import itertools
import math

from torch import Tensor

from fbgemm_jit.ops import checks
from fbgemm_jit.ops.declare import operator
from fbgemm_jit.ops.launch import Integers, Operation, empty, has_no_data, run
from fbgemm_jit.ops.pooled.blocks import check_sizes, upload
from fbgemm_jit.ops.segments import offsets_of

_RECAT = Operation(
    "steps",
    "recat",
    "Recat",
    ("cumsum_dim_sum_per_rank[{0}] is {1}, but the blocks before it have {2} columns",),
)


def _recat(grad: Tensor, offsets: Tensor, unit: int, first_columns: Tensor | None) -> Tensor:
    """Copies each rank's block of columns after the one before.

    `offsets` count in `unit`s of columns. The larger those are, the more a GPU moves at once.
    """
    result = empty(grad, (grad.numel(),))
    if not has_no_data(result) and result.numel():
        rows, columns, ranks = grad.shape[0], grad.shape[1] // unit, len(offsets) - 1
        units = rows * columns
        transfer = grad, units, result, units, grad.nbytes // units, 0
        checked = 0 if first_columns is None else ranks, Integers(first_columns)
        run(_RECAT, result, rows * ranks, rows, columns, offsets, *transfer, *checked)
    return result


def _recat_listed(grad_output: Tensor, dims: int, name: str, widths: list[int]) -> Tensor:
    grad = checks.dense("grad_output", grad_output, grad_output.device, dims)
    check_sizes(name, widths)
    total, size = sum(widths), grad.shape[1]
    message = "the sum of {} is {}, but axis 1 of grad_output is {}"
    checks.require(total == size, message, name, total, size)
    unit = math.gcd(*widths) or 1
    offsets = [*itertools.accumulate((width // unit for width in widths), initial=0)]
    return _recat(grad, upload(grad, offsets), unit, None)


@operator("recat_embedding_grad_output")
def recat(grad_output: Tensor, num_features_per_rank: list[int]) -> Tensor:
    """Cuts a [batch, features, width] tensor into each rank's features, and joins them flat."""
    return _recat_listed(grad_output, 3, "num_features_per_rank", num_features_per_rank)


@operator("recat_embedding_grad_output_mixed_D")
def recat_mixed(grad_output: Tensor, dim_sum_per_rank: list[int]) -> Tensor:
    """Cuts a matrix into each rank's block of columns, and joins the blocks flat."""
    return _recat_listed(grad_output, 2, "dim_sum_per_rank", dim_sum_per_rank)


@operator("recat_embedding_grad_output_mixed_D_batch")
def recat_mixed_batch(
    grad_output: Tensor, dim_sum_per_rank: Tensor, cumsum_dim_sum_per_rank: Tensor
) -> Tensor:
    """Cuts a matrix into blocks whose widths and first columns are tensors, and joins them flat."""
    device, name = grad_output.device, "cumsum_dim_sum_per_rank"
    grad = checks.dense("grad_output", grad_output, device, 2)
    widths = checks.vector("dim_sum_per_rank", dim_sum_per_rank, device)
    starts = checks.vector(name, cumsum_dim_sum_per_rank, device)
    checks.check_length(name, starts, widths.shape[0], "one for each of dim_sum_per_rank")
    limit = "axis 1 of grad_output", grad.shape[1]
    return _recat(grad, offsets_of("dim_sum_per_rank", widths, limit, exact=True), 1, starts)
