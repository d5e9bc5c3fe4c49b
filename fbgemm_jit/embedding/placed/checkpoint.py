"""Lets a checkpoint of trained tables load, wherever it had them and wherever they are now."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from fbgemm_jit.embedding.checkpoint import check_entries
from fbgemm_jit.embedding.layout import Layout
from fbgemm_jit.embedding.placed.files import Files
from fbgemm_jit.embedding.plan import STORE_GRADIENT, Plan
from fbgemm_jit.embedding.table import Store, Table, store_of
from fbgemm_jit.errors import InputError

HOST, STORES_KEY, STEPS_KEY = "host_", "table_stores", "file_steps"
_STORES = "device", "host", "file"


def is_about_placement(key: str) -> bool:
    return key.startswith(HOST) or key in (STORES_KEY, STEPS_KEY)


def stores(plan: Layout) -> Tensor:
    return torch.tensor([_STORES.index(store_of(table)) for table in plan.tables], device="cpu")


def saved_tables(state_dict: Mapping[str, Any], prefix: str, plan: Layout) -> tuple[Table, ...]:
    """The tables, placed as the checkpoint had them."""
    ours = stores(plan)
    check_entries(state_dict, prefix, {STORES_KEY: ours}, assign=True)
    numbers = state_dict.get(prefix + STORES_KEY, torch.zeros_like(ours)).tolist()
    if not set(numbers) <= {0, 1, 2}:
        raise InputError(f"the checkpoint's {prefix + STORES_KEY} is damaged: {numbers}")
    tables = []
    for t, (table, number) in enumerate(zip(plan.tables, numbers, strict=True)):
        store: Any = _STORES[number]
        if store == "file" and table.path is None:
            raise InputError(
                f"the checkpoint has no rows of {plan.describe_table(t)}, which were in a file; "
                "give the table that file's path"
            )
        moved = table if store == "file" else dataclasses.replace(table, placement=store, path=None)
        tables.append(moved)
    return tuple(tables)


def check_files(
    state_dict: Mapping[str, Any], prefix: str, plan: Layout, files: Files | None
) -> None:
    """The checkpoint's tables have been checked. Those in files must be as it left them."""
    saved = state_dict.get(prefix + STEPS_KEY)
    if files:
        files.recount()
    if files and saved is not None:
        tables = saved_tables(state_dict, prefix, plan)
        positions = [t for t, table in enumerate(tables) if table.path is not None]
        check_entries(state_dict, prefix, {STEPS_KEY: torch.tensor(positions, device="cpu")}, True)
        check_file_steps(saved.tolist(), files, positions)


def check_file_steps(saved: list[int], files: Files, positions: list[int] | None = None) -> None:
    """A file that has moved on would silently mix two points in training."""
    for position, step in zip(positions or files.tables, saved, strict=True):
        file = files.tables[position].file
        if file.step != step:
            raise InputError(
                f"this was saved with a file at step {step}, but {file.path!r} is at step "
                f"{file.step}; close() it and open the copy that was made then, or, to go on with "
                f"the file as it is, delete {STEPS_KEY!r} from the state_dict"
            )


def without_rows(
    state_dict: Mapping[str, Any], prefix: str, current: Mapping[str, Tensor]
) -> dict[str, Any]:
    """What is left for torch to load. It copies the `current` tensors onto themselves."""
    rest = {k: v for k, v in state_dict.items() if not is_about_placement(k.removeprefix(prefix))}
    return rest | {prefix + key: tensor for key, tensor in current.items()}


def saved_rows(
    state_dict: Mapping[str, Any], prefix: str, plan: Plan, dtype: torch.dtype
) -> list[tuple[str, int, Tensor]]:
    """Checks the rows and states in the checkpoint, and gives them by key and table."""
    tables = saved_tables(state_dict, prefix, plan)
    # A module with no optimizer can load these rows too.
    saved = dataclasses.replace(plan, tables=tables, rule=plan.rule or STORE_GRADIENT, sparse=False)
    keys: dict[Store, str] = {"device": prefix, "host": prefix + HOST}
    pieces = []
    for store, start in keys.items():
        check_entries(state_dict, start, saved.stored_tensors(dtype, store), assign=False)
    for key, parts in saved.parts_by_key(dtype).items():
        if all(start + key not in state_dict for start in keys.values()):
            continue
        for t, part in enumerate(parts):
            if part.store == "file":
                continue
            if keys[part.store] + key not in state_dict:
                raise InputError(f"the checkpoint lacks {keys[part.store] + key}")
            pieces.append((key, t, part.of(state_dict[keys[part.store] + key].contiguous())))
    return pieces
