"""Builds and keeps the n-bit module's hash table, from original ids to stored rows."""

import itertools
from typing import Any

import torch
from torch import Tensor

from fbgemm_jit.compat.configs.enums import round_up
from fbgemm_jit.embedding.store import PRUNED, build_hash_table
from fbgemm_jit.errors import InputError

_SLOT_ALIGNMENT = 32


def hash_table_of(
    maps: list[Tensor], stored_rows: list[int], load_factor: float, dtype: torch.dtype
) -> tuple[Tensor, Tensor]:
    """Gives the pairs of all tables end to end, and where each table's start."""
    if not 0 < load_factor <= 1:
        raise InputError(
            f"pruning_hash_load_factor must be above 0 and at most 1, not {load_factor}"
        )
    parts = [torch.empty(0, 2, dtype=dtype, device="cpu")]
    for stored, rows in zip(stored_rows, maps, strict=False):
        if rows is None:
            parts.append(parts[0])
            continue
        # Several ids may share a row, so there can be more of them than rows.
        kept = max(stored, int((rows != PRUNED).sum()), 1)
        slots = round_up(int(kept / load_factor), _SLOT_ALIGNMENT)
        parts.append(build_hash_table(rows.cpu(), slots, dtype))
    return torch.cat(parts), torch.tensor([*itertools.accumulate(map(len, parts))])


def keep_hash_table(module: Any, pairs: Tensor, offsets: Tensor) -> None:
    """Gives the module a hash table: on the CPU in an attribute, and elsewhere in its buffers."""
    drop_hash_table(module)
    pairs, offsets = pairs.to(module.current_device), offsets.to(module.current_device)
    if module.host_size:
        module.index_remapping_hash_table_cpu = pairs, offsets
    else:
        module.index_remapping_hash_table = pairs
        module.index_remapping_hash_table_offsets = offsets


def drop_hash_table(module: Any) -> None:
    module.index_remapping_hash_table_cpu = None
    module.index_remapping_hash_table = module._integers([]).to(module.indices_dtype)
    module.index_remapping_hash_table_offsets = module._integers([])
