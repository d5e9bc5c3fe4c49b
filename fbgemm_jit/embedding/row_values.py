"""Reads a trained table's rows as its lookups do: decoded, and with any decay that they owe."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from fbgemm_jit.embedding.store import decode_rows, row_chunks
from fbgemm_jit.optim import evaluate


def read_all(module: Any, table: int) -> Tensor:
    """Gives a new tensor, and needs little memory besides."""
    rows = module._store.read(module, "weights", table, slice(None))
    is_view = rows.dtype is torch.float32 and not module.tables[table].path
    values: Tensor = rows.clone() if is_view else decode_rows(rows)
    for part, scale in with_scales(module, table, values):
        part.mul_(scale)
    return values


def read(module: Any, table: int, rows: Tensor | slice) -> Tensor:
    """Gives the rows of valid ids, or of a slice, in float32. The result may be a view."""
    values = decode_rows(module._store.read(module, "weights", table, rows))
    scale = scale_of(module, table, rows)
    return values if scale is None else values * scale.to(values.device)


def within_max_norm(values: Tensor, table: Any) -> Tensor:
    """Scales rows as their first lookup will."""
    return values if table.max_norm is None else values.renorm(table.norm_type, 0, table.max_norm)


def is_scaled(module: Any) -> bool:
    """Whether rows owe a decay, and so change while nothing writes to them."""
    rule = module._store.plan.rule
    return rule is not None and rule.lookup_scale is not None


def with_scales(module: Any, table: int, rows: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
    """Divides a matrix of a table's rows into parts, and gives each with its factors."""
    for chunk in row_chunks(len(rows), 8):
        if (scale := scale_of(module, table, chunk)) is not None:
            yield rows[chunk], scale.to(rows.device)


def scale_of(module: Any, table: int, rows: Tensor | slice) -> Tensor | None:
    """Gives a column of the factors that lookups put on these rows, if the rule has any."""
    store, rule = module._store, module._store.plan.rule
    if not is_scaled(module):
        return None
    numbers = [module.hyperparameters[name] for name in rule.hyperparameters]

    def read_state(name: str) -> Any:
        return store.read(module, f"state_{name}", table, rows)

    return evaluate.lookup_scale(rule, numbers, module.step + 1, read_state)
