"""Runs the update kernel over a use: to sum it by row, to find its norm, or to apply it."""

import dataclasses
import itertools
import math
from typing import Any

import torch
from torch import Tensor

from fbgemm_jit.embedding import launch
from fbgemm_jit.embedding.store import DTYPE_NAMES, Inputs, Plan, Store, TablePlan
from fbgemm_jit.embedding.updates.uses import Use, plan_of
from fbgemm_jit.ops.pooled.blocks import upload
from fbgemm_jit.runtime.backends import backend_of
from fbgemm_jit.runtime.memory import prefer_huge_pages


def sum_by_row(store: Store, use: Use) -> Use:
    """Gives a use that names each row once. On a GPU it is padded with ids of -1, and zeros."""
    grad, layout = use.grad, store.layout(torch.float32)
    sums, extents = launch.row_sums(store, grad, _inputs_without_rows(store, use), use.later)
    elements = (rows * t.dim for rows, t in zip(layout.rows, store.plan.tables, strict=True))
    starts = [0, *itertools.accumulate(elements)]
    features = list(dict.fromkeys(plan_of(store, use).features))
    firsts = extents[:, 0].masked_fill(extents[:, 1] == 0, starts[-1])
    if backend_of(grad).is_gpu:  # whose host would have to wait for the number of rows
        order = firsts.argsort()
    else:  # whose slots are in order within each table
        order = extents[:, 1].nonzero()[:, 0]
        order = order if features == sorted(features) else order[firsts[order].argsort()]
    firsts, dims, table_starts = firsts.take(order), extents[:, 1].take(order), upload(grad, starts)
    kept = prefer_huge_pages(sums.new_empty(len(order), sums.shape[1]))
    sums = torch.index_select(sums, 0, order, out=kept)
    if sums.shape[1] < store.plan.max_dim:
        sums = torch.constant_pad_nd(sums, (0, store.plan.max_dim - sums.shape[1]))
    if backend_of(grad).is_gpu or store.plan.common_dim != store.plan.max_dim:
        sums.masked_fill_(torch.arange(sums.shape[1], device=grad.device) >= dims[:, None], 0)
    within = firsts - table_starts.take(torch.searchsorted(table_starts, firsts, right=True) - 1)
    ids = (within // dims.clamp(min=1)).masked_fill_(dims == 0, -1)
    bounds = [starts[table] for table in sorted(set(store.plan.features))]
    offsets = torch.searchsorted(firsts, upload(grad, [*bounds, starts[-1] + 1]))
    return Use(ids, offsets, None, None, sums, is_summed=True, is_exchanged=use.is_exchanged)


def norm(store: Store, use: Use, factor: Tensor | None) -> Tensor:
    """Gives the L2 norm of the rows' summed gradients times `factor`, and writes none of them."""
    inputs = _inputs_without_rows(store, use, norms=True)
    if factor is not None:  # before the squares, which a large loss scale would overflow
        inputs.hyperparameters[0][1:].copy_(factor)
    squares = launch.row_squares(store, use.grad, inputs, use.later)
    return squares.sum(dtype=torch.float64).sqrt_().float()


def apply(
    store: Store, tables: Inputs, use: Use, factor: Tensor | None, skip: Tensor | None
) -> None:
    """Updates the rows by the use's gradient times `factor`, unless `skip` is not zero."""
    if skip is not None and not backend_of(use.grad).is_gpu:
        if skip.item():
            return
        skip = None
    if skip is not None:  # the host does not wait to know, so the kernel gets no valid id instead
        skip = skip.to(use.grad.device, non_blocking=True).ne(0).view(())
        use = use._replace(indices=use.indices.masked_fill(skip, -1))
    if factor is not None:
        numbers = [each.view(-1) for each in (*tables.hyperparameters, factor.double())]
        tables = tables._replace(hyperparameters=[torch.cat(numbers)])
    text = plan_for(store, use, scales=factor is not None, skips=skip is not None).text
    inputs = Inputs(
        use.indices, use.offsets, use.per_sample_weights, use.batch_sizes, text, *tables[5:]
    )
    launch.update(store, use.grad, inputs, later=use.later)
    if skip is not None and tables.step is not None and len(use.indices):
        tables.step.data.sub_(skip.long())


def renorm(store: Store, tables: Inputs, use: Use) -> None:
    """Applies `max_norm` to the use's rows, as its lookup has done on the rank that made it.

    `tables` has the use's ids and offsets.
    """
    text = plan_for(store, use).text
    launch.renorm(store, tables._replace(batch_sizes=use.batch_sizes, plan=text))


def plan_for(store: Store, use: Use, **purpose: bool) -> Plan:
    """Gives the plan by which a kernel takes this use, and keeps it for later calls."""
    key = use.plan or store.text, use.grad.dtype, use.is_summed, len(use.later), *purpose.items()
    if key not in store.prepared:
        plan = derived_plan(plan_of(store, use), use.grad.dtype, use.is_summed, **purpose)
        times = 1 + len(use.later)
        store.prepared[key] = dataclasses.replace(
            plan, features=plan.features * times, poolings=plan.poolings * times
        )
    return store.prepared[key]  # type: ignore[no-any-return]


def derived_plan(
    plan: Plan,
    dtype: torch.dtype,
    is_summed: bool,
    *,
    scales: bool = False,
    skips: bool = False,
    sums: bool = False,
    norms: bool = False,
) -> Plan:
    """Gives the plan that takes a use's gradient of this dtype, for one of the purposes above."""
    assert plan.rule is not None
    changes: dict[str, Any] = {}
    tables = plan.tables
    if scales:
        tables = tuple(t._replace(rule=t.rule and t.rule.with_gradient_scale()) for t in tables)
        changes["rule"] = plan.rule.with_gradient_scale()
    if is_summed:
        tables = tuple(table._replace(padding_idx=None) for table in tables)
        changes |= {"features": tuple(sorted(set(plan.features))), "pooling": "none"}
        changes |= {"feature_names": (), "poolings": (), "part_of": ()}
    if sums or norms:
        tables = tuple(TablePlan(t.dim, t.name, padding_idx=t.padding_idx) for t in tables)
        changes |= {"rule": None, "sparse": True, "states_in_host": False, "gives_squares": norms}
    skips |= plan.skip_bad_ids or plan.has_keys or is_summed
    changes |= {"tables": tables, "output": DTYPE_NAMES[dtype]}
    return dataclasses.replace(plan, **changes, skip_bad_ids=skips, pads=is_summed)


def _inputs_without_rows(store: Store, use: Use, norms: bool = False) -> Inputs:
    """Gives the inputs with which a kernel sums a use by row, or finds the sums' `norms`."""
    text, like = plan_for(store, use, sums=not norms, norms=norms).text, use.grad
    no_rows, zero = like.new_empty(0, dtype=torch.float32), like.new_zeros((), dtype=torch.int64)
    # No bound, and for the norm a factor.
    numbers = like.new_full((1 + norms,), math.inf, dtype=torch.float64)
    numbers[1:].fill_(1)
    batch = use.indices, use.offsets, use.per_sample_weights, use.batch_sizes
    return Inputs(*batch, text, store.handle, no_rows, True, (), [numbers], zero, zero)
