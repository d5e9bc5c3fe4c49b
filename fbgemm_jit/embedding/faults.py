"""Turns what a kernel reports into an error. csrc/common/embedding.h has the other side."""

from collections.abc import Iterable

from fbgemm_jit.embedding.store import Layout, Plan
from fbgemm_jit.embedding.store.key_index import MAX_KEYS
from fbgemm_jit.errors import InputError
from fbgemm_jit.runtime.mailbox import Mailbox
from fbgemm_jit.runtime.status import (
    BAD_ID,
    DEVICE_ERROR,
    FILE_NOT_READY,
    OUT_OF_MEMORY,
    STALE_ROWS,
    device_error,
)


class FileNotReady(Exception):
    """A file lacks rows of a batch, or room in its journal for them. Nothing was changed."""


class MustGrow(Exception):
    """A keyed table lacks room for a batch's keys. Nothing was changed."""


# As `Refusal` of csrc/keyed/work.h has them.
_MUST_GROW, _TOO_MANY_KEYS, _ROWS_IN_USE, _KEPT_OUT = range(16, 20)


def describe(status: int, fault: Iterable[int], layout: Layout) -> Exception:
    """Makes the exception for a kernel's status and fault."""
    feature, position, value, previous, ids, bag = fault
    if status == DEVICE_ERROR:
        return device_error(feature)
    if status == OUT_OF_MEMORY:
        return MemoryError("no memory to work on this batch's ids; no row was changed")
    if status == STALE_ROWS:
        return stale_rows()
    if status == FILE_NOT_READY:
        return FileNotReady()
    if status >= _MUST_GROW:
        return _refusal_of_keys(status, value, layout.plan, layout.plan.features[feature])
    owner = layout.plan.describe_feature(feature)
    # A call by name has no one tensor that `position` would be in.
    is_named = bool(layout.plan.feature_names)
    if status == BAD_ID:
        rows = layout.rows[layout.plan.features[feature]]
        found = "an id" if is_named else f"indices[{position}]"
        return InputError(f"{found} is {value}, but {owner} has rows 0 to {rows - 1}")
    if is_named:
        return InputError(
            f"the bags of {owner} do not fit its ids; lengths must add up to their number and not "
            "be negative, and offsets must start at 0, never fall, and end with that number"
        )
    found = f"offsets[{position}] is {value}"
    if position == 0 and value != 0:
        return InputError(f"{found}, but the first bag, of {owner}, must start at 0")
    if position == 0:
        return InputError(f"there are {ids} indices, but no bags")
    # The caller may have passed lengths, and never seen these offsets.
    found += f", after {previous}: bag {bag} of {owner} has the length {value - previous}"
    if value < previous:
        return InputError(found)
    if value > ids:
        return InputError(f"{found}, and ends past the {ids} indices")
    return InputError(
        f"{found}, and is the last, but there are {ids} indices; offsets must end with "
        "len(indices), as with nn.EmbeddingBag's include_last_offset=True"
    )


def _refusal_of_keys(status: int, count: int, plan: Plan, table: int) -> Exception:
    """Makes the exception for a status with which a keyed table's kernel has refused a batch."""
    owner, options = plan.describe_table(table), plan.tables[table].keys
    most = options and options.max_rows
    if status == _TOO_MANY_KEYS and most:
        return InputError(
            f"the batch has {count} distinct keys for {owner}, which holds only max_rows={most}"
        )
    if status == _TOO_MANY_KEYS:
        return InputError(f"{owner} is full, with {MAX_KEYS} keys; give it max_rows")
    if status == _ROWS_IN_USE:
        return InputError(
            f"{owner} lacks {count} rows for new keys, since the rest of its max_rows={most} are "
            "in use by lookups that wait for their update; raise max_rows, step more often, or "
            "look up under no_grad() what will have no backward"
        )
    if status == _KEPT_OUT:
        return InputError(
            f"this gradient reaches keys that {owner} lacks, since it was looked up in eval(), "
            "which adds none; call train() first, or freeze the table"
        )
    return MustGrow()


def sender_for(mailbox: Mailbox, layout: Layout) -> int:
    """Gives the number by which a fault in the mailbox names this layout.

    A module's calls may have several plans, and each counts its own features.
    """
    mailbox.senders.append(layout)
    return mailbox.senders.index(layout)


def raise_pending(mailbox: Mailbox) -> None:
    """Waits for the GPU, and raises the first fault that it has met since the last time."""
    status, *fault = mailbox.take()
    if status:
        sender, status = divmod(status, 256)
        cause = describe(status, fault, mailbox.senders[sender])
        raise InputError(f"{cause}. The GPU found this in an earlier call, which updated no row.")


def stale_rows() -> InputError:
    """Makes the error for a gradient whose rows have changed since its lookup."""
    return InputError(
        "the gradient of per_sample_weights needs the rows that its lookup saw, but the tables "
        "have changed since, as they do when a module is called twice before one backward; "
        "put both batches in one call, or detach per_sample_weights"
    )
