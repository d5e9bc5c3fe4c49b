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
from fbgemm_jit.embedding.store.keyed_rows import FREE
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
    """Reads all of a table."""
    store, nothing = module._store, torch.empty(0, dtype=torch.int64, device="cpu")
    if not store.plan.tables[table].keys:
        return Seen(_fingerprints(module, table, store.sizes[table][0]), nothing, nothing)
    held = store.keyed.tables[table]
    used = held.progress.used
    keys, are_free = held.vector("keys")[:used], held.vector("status")[:used].cpu() == FREE
    fingerprints = _fingerprints(module, table, used, keys=keys).masked_fill_(are_free, 0)
    return Seen(fingerprints, keys.to("cpu", copy=True), nothing)


def look(module: Any, table: int, seen: dict[int, Seen]) -> None:
    """Makes a table's entry, or brings it up to date. An interruption forgets no change."""
    before, file = seen.get(table), _watched_file(module, table)
    if before is None:
        seen[table] = first_look(module, table)
    elif file is None or file.touched is None:
        now = first_look(module, table)
        seen[table] = owing(now, before.owed, differences(before, now))
    else:
        ids = file.touched.nonzero()[:, 0]
        found = _fingerprints(module, table, len(ids), ids)
        seen[table] = owing(before, ids[found != before.fingerprints[ids]])
        before.fingerprints[ids] = found
    if file:
        file.watch_updates()


def differences(one: Seen, other: Seen) -> Tensor:
    """Gives the ids whose rows differ, and the keys that only one has, perhaps twice."""
    length = max(len(one.fingerprints), len(other.fingerprints))
    both = [_padded(each.fingerprints, length) for each in (one, other)]
    rows = (both[0] != both[1]).nonzero()[:, 0]
    if not (len(one.keys) or len(other.keys)):
        return rows
    # A load gives keys other rows, which is no change.
    first, second = (rows[each[rows] != 0] for each in both)
    ours, theirs = both[0][first], both[1][second]
    lost, gained = ~torch.isin(ours, theirs), ~torch.isin(theirs, ours)
    return torch.cat([one.keys[first[lost]], other.keys[second[gained]]])


def fits(module: Any, table: int, seen: Seen) -> bool:
    """Whether an entry from a checkpoint can be of this table."""
    if module._store.plan.tables[table].keys:
        return len(seen.fingerprints) == len(seen.keys)
    rows = module._store.sizes[table][0]
    has_all_rows = len(seen.fingerprints) == rows and not len(seen.keys)
    return has_all_rows and first_outside(seen.owed, 0, rows) is None


def owing(seen: Seen, *ids: Tensor) -> Seen:
    """Adds ids to those that the next delta owes."""
    return seen._replace(owed=torch.cat([seen.owed, *ids]).unique())


def _padded(vector: Tensor, length: int) -> Tensor:
    missing = length - len(vector)
    return torch.constant_pad_nd(vector, (0, missing)) if missing else vector


def _fingerprints(
    module: Any, table: int, count: int, ids: Tensor | None = None, keys: Tensor | None = None
) -> Tensor:
    """Hashes each of a table's first `count` rows, or the rows of `ids`."""
    spec, is_scaled = module._table_as_read(table), row_values.is_scaled(module)
    salt = zlib.crc32(repr((spec.max_norm, spec.norm_type)).encode())
    found = torch.empty(count, dtype=torch.int64, device="cpu")
    # Other tables give views.
    for chunk in row_chunks(count, 4 * spec.dim + 32 if spec.path or is_scaled else 8):
        chosen = chunk if ids is None else ids[chunk]
        if is_scaled:
            rows = row_values.read(module, table, chosen)
        else:
            rows = module._store.read(module, "weights", table, chosen)
        rows = rows.resolve_neg().contiguous()
        part, own = (
            rows.new_empty(len(rows), dtype=torch.int64),
            None if keys is None else keys[chunk],
        )
        launch.run(FINGERPRINT, part, len(part), rows, rows[0].nbytes, salt, own, part)
        found[chunk] = part
    return found


def _watched_file(module: Any, table: int) -> Any:
    """Gives a table's file, if only its updates can change what lookups read."""
    spec = module._store.plan.tables[table]
    if spec.keys or not spec.path or row_values.is_scaled(module):
        return None
    file = module._store.files.tables[table]
    return file if file.is_writer() else None
