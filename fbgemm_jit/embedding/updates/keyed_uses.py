"""Lets ranks exchange the gradients of keyed tables, and then add the same keys in the same order.

Until then a rank has only lent rows to its new keys, and other ranks know nothing of those.
"""

from collections.abc import Sequence

import torch

from fbgemm_jit.embedding.keyed import in_use
from fbgemm_jit.embedding.keyed.search import Absent, Stamp, find_rows, tables_of
from fbgemm_jit.embedding.store import Inputs, Store
from fbgemm_jit.embedding.updates import kernels
from fbgemm_jit.embedding.updates.pending import Pending
from fbgemm_jit.embedding.updates.uses import Use


def with_keys(store: Store, use: Use) -> Use:
    """Gives the use with its keys as its ids, followed by its rows, of which some are skipped."""
    with tables_of(store).turn():
        keys = find_rows(store, _inputs(store, use), gives_keys=True)
    return use._replace(indices=torch.cat([keys, use.indices.long()]))


def with_rows(pending: Pending, uses: Sequence[Use]) -> list[Use]:
    """Adds the keys of uses that `with_keys` has made, as one lookup of them all would."""
    store, keyed = pending.store, tables_of(pending.store)
    halves = [use.indices.view(2, -1) for use in uses]
    batches = [_inputs(store, u._replace(indices=h[0])) for u, h in zip(uses, halves, strict=True)]

    def find_all(absent: Absent, stamp: Stamp) -> list[torch.Tensor]:
        return [
            find_rows(store, batch, absent, stamp, held_ticks=held, skipped=both[1])
            for batch, both in zip(batches, halves, strict=True)
        ]

    with keyed.turn():
        held, keyed.has_loans = in_use.begin_adding(store, pending), False
        keyed.hand_over(pending)  # of the rows that were on loan
        if keyed.has_limit:  # or one rank's new keys could take the rows of the next one's
            find_all(Absent.STAYS, Stamp.TIME_AND_COUNT)
        rows = find_all(Absent.IS_ADMITTED, Stamp.TIME_AND_COUNT)
        if keyed.has_counts:  # a later rank may have brought a key up to its count
            rows = find_all(Absent.STAYS, Stamp.NOTHING)
        keyed.waiting_since = keyed.waiting_since or keyed.tick
    return [use._replace(indices=found) for use, found in zip(uses, rows, strict=True)]


def settle_loans(pending: Pending) -> None:
    """Adds the keys of a gradient that is applied with no exchange, as after `no_sync`."""
    if tables_of(pending.store).has_loans and (local := pending.take_local()):
        pending.add(with_rows(pending, [with_keys(pending.store, local)]))


def _inputs(store: Store, use: Use) -> Inputs:
    inputs: Inputs = store.updater.module()._inputs_for_update(use.indices, use.offsets)
    return inputs._replace(batch_sizes=use.batch_sizes, plan=kernels.plan_for(store, use).text)
