"""Grows a GPU's keyed tables before a lookup, since its kernels cannot ask the host for room.

Without waiting, the host knows neither how many of a batch's keys are new nor which table they are
for. So it waits unless every table has spare rows for all the ids that it has sent.
"""

import collections

from torch import Tensor

from fbgemm_jit.embedding.store import Inputs, Plan
from fbgemm_jit.embedding.store.file_batches import find_spans
from fbgemm_jit.embedding.store.keyed import KeyedTables
from fbgemm_jit.errors import InputError
from fbgemm_jit.runtime.backends import backend_of

# A table grows to have spare rows for so many batches, by which the host may then be ahead.
_BATCHES_AHEAD = 4
# But a module's tables take no more than this for them, or memory would be tables times ids.
_SPARE_BYTES = 1 << 30


def make_room(keyed: KeyedTables, inputs: Inputs, plan: Plan, for_loans: bool) -> Tensor:
    """Grows the tables that may lack room for a batch. Returns where the GPU reports their use."""
    backend, ids = backend_of(inputs.weights), inputs.indices.numel()
    if backend.is_capturing():
        raise InputError(
            "a CUDA graph cannot hold a training lookup of keyed tables, which may have to grow; "
            "look them up outside the graph"
        )

    def short_of(more: dict[int, int]) -> dict[int, int]:
        used, tables = keyed.reports().tolist(), keyed.tables
        most = {t: used[t] + keyed.ids_sent + count for t, count in more.items()}
        room = {t: tables[t].capacity if for_loans else tables[t].limit for t in more}
        return {t: count for t, count in most.items() if count > room[t]}

    if short_of(dict.fromkeys(keyed.tables.keys() & plan.features, ids)):
        backend.wait(inputs.weights.device)
        own = collections.Counter[int]()
        for t, start, end in find_spans(inputs, keyed.tables):
            own[t] += min(max(end - start, 0), ids)  # the kernel has yet to check the offsets
        row_bytes = sum(table.bytes_per_row for table in keyed.tables.values())
        spare = min(_BATCHES_AHEAD * ids, _SPARE_BYTES // row_bytes)
        if wanted := short_of({t: count + spare for t, count in own.items()}):
            keyed.reserve(wanted, for_loans)
    keyed.ids_sent += ids
    return keyed.reports()
