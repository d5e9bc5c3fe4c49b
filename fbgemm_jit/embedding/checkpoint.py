"""Tells whether a checkpoint fits a set of tables, before anything is copied from it."""

import json
import zlib
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from fbgemm_jit.embedding.hyperparameters import checked_value
from fbgemm_jit.embedding.layout import Layout
from fbgemm_jit.embedding.plan import dtype_name
from fbgemm_jit.errors import InputError


def layout(plan: Layout) -> dict[str, Tensor]:
    """The entries that are saved only to be checked. A table with no name has the hash 0."""
    shapes = [(table.rows, table.dim) for table in plan.tables]
    names = [
        0 if table.name is None else 1 + zlib.crc32(json.dumps(table.name).encode())
        for table in plan.tables
    ]
    return {
        "table_shapes": torch.tensor(shapes, device="cpu"),
        "table_names": torch.tensor(names, device="cpu"),
    }


def check_layout(state_dict: Mapping[str, Any], prefix: str, plan: Layout) -> None:
    """Flat tensors of the right size can still hold other tables, or these in another order."""

    def saved_or(key: str, ours: Tensor) -> list[Any]:
        saved = state_dict.get(prefix + key)
        is_readable = isinstance(saved, Tensor) and saved.dim() and not saved.is_meta
        return (state_dict[prefix + key] if is_readable else ours).tolist()

    ours = layout(plan)
    shapes, names = (tensor.tolist() for tensor in ours.values())
    saved_shapes, saved_names = (saved_or(key, tensor) for key, tensor in ours.items())
    if saved_shapes != shapes:
        raise InputError(f"the checkpoint's tables have [rows, dim] = {saved_shapes}, not {shapes}")
    if saved_names == names:
        return
    for position, name in enumerate(names):
        if name and name in saved_names and saved_names.index(name) != position:
            raise InputError(
                f"{plan.describe_table(position)} is at position {position} here, but at "
                f"{saved_names.index(name)} in the checkpoint; keep the tables in order"
            )


def check_entries(
    state_dict: Mapping[str, Any], prefix: str, current: Mapping[str, Tensor], assign: bool
) -> None:
    """`current` is the module's own state, with no prefix."""
    for key, ours in current.items():
        if prefix + key not in state_dict:
            continue
        saved, owner = state_dict[prefix + key], f"the checkpoint's {prefix + key}"
        if not isinstance(saved, Tensor):
            raise InputError(f"{owner} must be a tensor, not {type(saved).__name__}")
        if saved.shape != ours.shape:
            raise InputError(
                f"{owner} has shape {list(saved.shape)}, not {list(ours.shape)}: it is for "
                "other tables or another optimizer, or only one of the two has uint8 rows"
            )
        if key.startswith("hyperparameter_") and not saved.is_meta:
            checked_value(key.removeprefix("hyperparameter_"), saved.item())
        elif saved.dtype == ours.dtype:
            continue
        elif (
            assign and key in ("weights", "anchor") and torch.uint8 not in (saved.dtype, ours.dtype)
        ):
            if saved.dtype != torch.float8_e4m3fn or "anchor" not in current:
                dtype_name(saved.dtype, owner)
        elif assign or (key == "weights" and torch.uint8 in (saved.dtype, ours.dtype)):
            raise InputError(
                f"{owner} must be {ours.dtype}{' to be assigned' * assign}, not {saved.dtype}"
            )
