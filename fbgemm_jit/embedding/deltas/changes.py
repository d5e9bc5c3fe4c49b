"""Finds the rows of a trained table that have changed, by their fingerprints.

Marks that updates set would be quicker to read, but a write through `.data`, NumPy, a collective or
another process leaves no mark. So only a file, which the store alone writes to, is spared the scan.
"""

import zlib
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fbgemm_jit.embedding import row_values
from fbgemm_jit.embedding.store import row_chunks
from fbgemm_jit.embedding.store.remapping import first_outside
from fbgemm_jit.ops import launch

FINGERPRINT = launch.Operation("map", "fingerprints", "FingerprintRows")


class Seen(NamedTuple):
    """What a table held when it was last looked at. Its tensors are int64 vectors on the CPU."""

    # One for each row. That of a keyed table's row covers its key, and is 0 if it has none.
    fingerprints: Tensor
    # For a keyed table, each row's key.
    keys: Tensor
    # The ids or keys that had changed by then, and that no delta has had, in ascending order.
    owed: Tensor


def first_look(module: Any, table: int) -> Seen:
    nothing = torch.empty(0, dtype=torch.int64, device="cpu")
    fingerprints = _fingerprints(module, table)
    _watch(module, table)
    return Seen(fingerprints, nothing, nothing)


def look(module: Any, table: int, seen: dict[int, Seen]) -> None:
    """Brings a table's entry up to date. If it is interrupted, no change is forgotten."""
    before, file = seen[table], _watched_file(module, table)
    if file is None or file.touched is None:
        now = before._replace(fingerprints=_fingerprints(module, table))
        seen[table] = owing(now, differences(before, now))
    else:
        ids = file.touched.nonzero()[:, 0]
        found = _fingerprints(module, table, ids)
        seen[table] = owing(before, ids[found != before.fingerprints[ids]])
        before.fingerprints[ids] = found
    _watch(module, table)


def differences(one: Seen, other: Seen) -> Tensor:
    """Gives the ids whose rows differ."""
    return (one.fingerprints != other.fingerprints).nonzero()[:, 0]


def fits(module: Any, table: int, seen: Seen) -> bool:
    """Whether an entry from a checkpoint can be of this table."""
    rows = module.tables[table].rows
    return len(seen.fingerprints) == rows and first_outside(seen.owed, 0, rows) is None


def owing(seen: Seen, *ids: Tensor) -> Seen:
    return seen._replace(owed=torch.cat([seen.owed, *ids]).unique())


def _fingerprints(module: Any, table: int, ids: Tensor | None = None) -> Tensor:
    store, spec = module._store, module._table_as_read(table)
    salt = zlib.crc32(repr((spec.max_norm, spec.norm_type)).encode())
    found = torch.empty(spec.rows if ids is None else len(ids), dtype=torch.int64, device="cpu")
    is_view = not (spec.path or row_values.is_scaled(module))
    for chunk in row_chunks(len(found), 8 if is_view else 4 * spec.dim + 32):
        chosen = chunk if ids is None else ids[chunk]
        if row_values.is_scaled(module):
            rows = row_values.read(module, table, chosen)
        else:
            rows = store.read(module, "weights", table, chosen)
        rows = rows.resolve_neg().contiguous()
        part = rows.new_empty(len(rows), dtype=torch.int64)
        launch.run(FINGERPRINT, part, len(part), rows, rows[0].nbytes, salt, None, part)
        found[chunk] = part
    return found


def _watched_file(module: Any, table: int) -> Any:
    """Gives a table's file, if only its updates can change what lookups read."""
    if not module.tables[table].path or row_values.is_scaled(module):
        return None
    file = module._store.files.tables[table]
    return file if file.is_writer() else None


def _watch(module: Any, table: int) -> None:
    if file := _watched_file(module, table):
        file.watch_updates()
