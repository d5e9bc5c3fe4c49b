"""Changes the rows of a serving module, so that a lookup sees all of the changes or none."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fbgemm_jit.embedding.quantized import keyed, rows
from fbgemm_jit.embedding.store import PRUNED, Plan, float_chunks
from fbgemm_jit.embedding.store.magnitudes import Magnitudes, peaks_of
from fbgemm_jit.embedding.store.remapping import find_rows, last_of_each
from fbgemm_jit.errors import InputError

# The buffer that says which of a trainer's deltas the rows are up to. Zeros follow no trainer.
POSITION = "delta_position"


class Write(NamedTuple):
    """What changes in one table. It is on the device that has the rows."""

    table: int
    # Distinct stored rows, or for a keyed table distinct keys, and their bytes.
    targets: Tensor
    rows: Tensor
    # Distinct keys that go. None of them is a target.
    evicted: Tensor | None = None


def stored_rows(module: Any, table: int) -> Tensor:
    """Gives a table's matrix, with any padding and any rows that no key has."""
    if module._store.plan.tables[table].keys:
        return keyed.of(module, table).rows
    # The cache sees by itself if torch writes to this view.
    return module._store.view(module, "weights", table, writes=False)  # type: ignore[no-any-return]


def rows_of(module: Any, table: int, ids: Tensor) -> Tensor:
    """Gives the stored row of each valid id or key, or -1."""
    if module._store.plan.tables[table].keys:
        return keyed.of(module, table).find(ids)
    return find_rows(module._store.layout(torch.uint8), table, module.remapping, ids)


def prepare(
    module: Any, plan: Plan, table: int, ids: Tensor, values: Tensor, seen: Magnitudes
) -> Write:
    """Encodes the floats or the bytes of valid int64 ids, and adds the floats to `seen`."""
    targets = ids if plan.tables[table].keys else rows_of(module, table, ids)
    if len(targets) and not (keyed.is_ascending(targets) and targets[0] != PRUNED):
        distinct, chosen = last_of_each(targets)
        chosen = chosen if plan.tables[table].keys else chosen[distinct != PRUNED]
        ids, targets, values = ids[chosen], targets[chosen], values[chosen.to(values.device)]
    size, device = plan.tables[table].row_bytes, stored_rows(module, table).device
    # A copy even of bytes, which may be rows of this table.
    encoded = torch.empty(len(ids), size, dtype=torch.uint8, device=device)
    for chunk in float_chunks(len(ids), plan.tables[table].dim):
        part = values[chunk].to(ids.device)
        is_encoded = not part.is_floating_point()
        encoded[chunk] = part if is_encoded else rows.encode(plan, table, part, ids[chunk], seen)
    return Write(table, targets.to(device), encoded)


def check_magnitudes(
    module: Any, plan: Plan, table: int, seen: Magnitudes, without: Sequence[Tensor] = ()
) -> None:
    """Refuses new rows that would leave a table's values too small for its format.

    Rows that are too small by themselves are fine in a table of larger ones.

    The stored rows of the ids `without` do not count among those.
    """
    least = rows.least_peak(plan, table)
    if seen.typical >= least:
        return
    stored = stored_rows(module, table)
    counts = torch.ones(len(stored) + 1, dtype=torch.bool, device=stored.device)
    if plan.tables[table].keys:
        counts.zero_()[keyed.of(module, table).entries()[1]] = True
    for ids in without:
        counts[rows_of(module, table, ids).to(stored.device)] = False
    for chunk in float_chunks(len(stored), plan.tables[table].dim):
        seen.add(peaks_of(rows.decode(plan, table, stored[chunk]))[counts[chunk]])
        if seen.typical >= least:
            return
    rows.check_magnitudes(plan, table, seen)


def commit(
    module: Any, plan: Plan, writes: Sequence[Write], position: Tensor | None = None
) -> None:
    """Makes writes that were encoded by `plan`. Unless they are a delta's, no delta may follow."""
    version = module._store.version
    with version.without_writes():
        if plan.fp8 != module._plan_of_rows().fp8:
            raise InputError("a checkpoint with another fp8 bias was loaded during the update")
        # Lookups go on while tables grow, and a lack of memory changes nothing.
        roomy = {}
        for table, keys, _, evicted in (each for each in writes if plan.tables[each.table].keys):
            held = keyed.of(module, table)
            going = 0 if evicted is None else int((held.find(evicted) >= 0).sum())
            roomy[table] = held.with_room(int((held.find(keys) < 0).sum()) - going)
        with version.writing(module.weights), torch.inference_mode():
            if position is None:
                module._buffers[POSITION].zero_()
            for table, targets, values, evicted in writes:
                if table not in roomy:
                    stored_rows(module, table)[:, : values.shape[1]].index_copy_(0, targets, values)
                    continue
                if roomy[table].rows is not stored_rows(module, table):
                    keyed.replace(module, table, roomy[table])
                if evicted is not None:
                    roomy[table].erase(evicted)
                roomy[table].write(targets, values)
            if position is not None:  # last, so that a delta that is interrupted can be repeated
                module._buffers[POSITION].copy_(position)
