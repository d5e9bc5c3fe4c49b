"""Applies a trainer's delta to a serving module."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from fbgemm_jit.embedding.deltas import chain
from fbgemm_jit.embedding.quantized import keyed, writes
from fbgemm_jit.embedding.store import DTYPE_NAMES, Plan
from fbgemm_jit.embedding.store.magnitudes import Magnitudes
from fbgemm_jit.errors import InputError
from fbgemm_jit.runtime.memory import checked_address


def apply(module: Any, delta: Mapping[str, Tensor]) -> None:
    """Applies a delta. It checks and encodes all of it while lookups go on, and then writes."""
    module._follow_loader()
    checked_address(module.weights, "the tables' weights")
    chain.check_follows(delta, module.delta_position)
    plan = module._plan_of_rows()
    chain.check_names(delta, plan)
    prepared = [_prepare(module, plan, t, delta) for t in range(len(plan.tables))]
    with module._store.version.without_writes():
        chain.check_follows(delta, module.delta_position)  # another thread may have been quicker
        writes.commit(module, plan, [each for each in prepared if each], delta["position"])


def _prepare(
    module: Any, plan: Plan, table: int, delta: Mapping[str, Tensor]
) -> writes.Write | None:
    """Checks and encodes a delta's changes to one table, or gives None if it has none."""
    spec, device, name = plan.tables[table], module.weights.device, f"rows_{table}"
    ids, values = module._checked_ids(table, _ascending(delta, f"ids_{table}")), delta[name]
    shape = len(ids), spec.dim
    if not isinstance(values, Tensor) or values.dtype not in DTYPE_NAMES or values.shape != shape:
        raise InputError(f"the delta's {name} must be floating point, of shape {list(shape)}")
    checked_address(values, f"the delta's {name}")
    ids, seen = ids.to(device), Magnitudes()
    write, gone = writes.prepare(module, plan, table, ids, values.detach(), seen), ids[:0]
    if spec.keys:
        gone = _ascending(delta, f"evicted_{table}").to(device)
        if len(gone) and torch.isin(gone, ids, assume_unique=True).any():
            raise InputError(f"the delta both writes and evicts a key of table {table}")
        write = write._replace(evicted=gone)
    if not len(write.targets) + len(gone):
        return None
    if spec.path:
        raise InputError(
            f"the delta changes {plan.describe_table(table)}, which is served read-only from "
            f"{spec.path!r}; to follow a trainer, quantize that table with no path"
        )
    writes.check_magnitudes(module, plan, table, seen, without=(ids, gone))
    return write


def _ascending(delta: Mapping[str, Tensor], name: str) -> Tensor:
    """Gives a delta's ids or keys, which must be in ascending order."""
    if not keyed.is_ascending(ids := chain.integers(delta, name)):
        raise InputError(f"the delta's {name} is not in ascending order, so it is damaged")
    return ids
