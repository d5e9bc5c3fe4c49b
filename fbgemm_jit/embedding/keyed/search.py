"""Runs the kernel that turns a batch's keys into rows, and grows the tables when it needs room."""

import enum

import torch
from torch import Tensor

from fbgemm_jit.embedding import faults
from fbgemm_jit.embedding.keyed.gpu_room import make_room
from fbgemm_jit.embedding.passes import Call, CudaPass, Pass
from fbgemm_jit.embedding.store import Inputs, Store
from fbgemm_jit.embedding.store.keyed import KeyedTables
from fbgemm_jit.embedding.store.tensors import address_of
from fbgemm_jit.embedding.structs import CONTROL, KEYS_REQUEST, STORAGE, TALLY
from fbgemm_jit.errors import InputError
from fbgemm_jit.ops.launch import SCAN_WORDS
from fbgemm_jit.runtime.backends import backend_of
from fbgemm_jit.runtime.memory import prefer_huge_pages

# These follow csrc/keyed/work.h.
_SAMPLES, _LISTS = 1024, 9
_pack_request, _SEED_AT = KEYS_REQUEST.packer(), STORAGE.position("seed")


class Absent(enum.IntEnum):
    """What happens to a key that has no row."""

    STAYS = 0
    IS_REFUSED = 1
    IS_ADMITTED = 2
    IS_FORCED = 3
    IS_PREVIEWED = 4
    IS_LOANED = 5


class Stamp(enum.IntEnum):
    """What a row keeps of this use."""

    NOTHING = 0
    TIME = 1
    TIME_AND_COUNT = 2


def tables_of(store: Store) -> KeyedTables:
    """Gives a store's keyed tables. That of an exported program has none, which is an error."""
    if store.keyed is None:
        raise InputError(
            "keyed tables stay in their module, and are no part of a program that is exported "
            "from it; export the module that quantize() makes of it"
        )
    return store.keyed


def find_rows(
    store: Store,
    inputs: Inputs,
    absent: Absent = Absent.STAYS,
    stamp: Stamp = Stamp.NOTHING,
    *,
    held_ticks: int = 0,
    skipped: Tensor | None = None,
    gives_keys: bool = False,
) -> Tensor:
    """Gives each id's row, or a negative number. The caller has a turn, and has checked shapes.

    No row that was used within `held_ticks` is evicted. Ids are left out where `skipped` is
    negative. If it `gives_keys`, it takes rows and does the reverse.
    """
    keyed, ids, like = tables_of(store), inputs.indices.numel(), inputs.weights
    rows = prefer_huge_pages(like.new_empty(ids, dtype=torch.int64))
    run, adds = _pass_for(store, inputs), absent >= Absent.IS_ADMITTED
    for_loans, tables, reports = absent >= Absent.IS_PREVIEWED, len(store.sizes), 0
    if adds and backend_of(like).is_gpu:
        reports = make_room(keyed, inputs, run.layout.plan, for_loans).data_ptr()
    if adds or stamp:
        keyed.begin_changes()
    storage = [0] * STORAGE.words
    storage[_SEED_AT] = address_of(inputs.seed, "seed", ((), torch.int64, 1), like.device)
    lists = keyed.scratch(_LISTS * ids) if adds else rows
    # Where the tallies, the first ranks, the samples and the sums of a scan start.
    ranks_at = CONTROL.words + tables * TALLY.words
    samples_at = ranks_at + len(run.layout.plan.features)
    starts = 0, CONTROL.words, ranks_at, samples_at, samples_at + _SAMPLES
    while True:
        words = like.new_zeros(starts[-1] + SCAN_WORDS if adds else starts[1], dtype=torch.int64)
        on_device, on_host = keyed.describe(store.plan.frozen)
        first = words.data_ptr()
        request = _pack_request(
            *(on_device.data_ptr(), on_host.data_ptr(), tables, absent, stamp, keyed.tick),
            *(held_ticks, keyed.has_loans and for_loans, gives_keys),
            *(0 if skipped is None else skipped.data_ptr(), reports, keyed.ids_sent),
            *[first + 8 * start for start in starts],
            lists.data_ptr(),
        )
        packed = torch.frombuffer(bytearray(request), dtype=torch.int64)
        try:
            run.run(Call("keys", inputs, storage, rows, packed))
            return rows
        except faults.MustGrow:
            wanted = words[starts[1] : ranks_at].view(tables, -1)[:, TALLY.position("wanted")]
        keyed.reserve({t: count for t, count in enumerate(wanted.tolist()) if count}, for_loans)


def _pass_for(store: Store, inputs: Inputs) -> Pass:
    """Gives the pass that turns this plan's keys into rows, and keeps it for later calls."""
    like, passes = inputs.weights, tables_of(store).passes
    if (key := (inputs.plan, like.device)) not in passes:
        layout, backend = store.layout(like.dtype, inputs.plan), backend_of(like)
        passes[key] = (
            CudaPass(layout, "", store.mailbox(like.device), like.device, takes_keys=True)
            if backend.is_gpu
            else Pass(layout, "", backend, like.device, takes_keys=True)
        )
    return passes[key]  # type: ignore[no-any-return]
