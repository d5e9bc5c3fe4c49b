"""Keeps a row with its key from a lookup until its update.

Until its backward, a lookup has a *pin*, which lives as long as autograd keeps that lookup. Then
its rows are in the gradient that waits. Eviction passes over the rows of both.
"""

import dataclasses
import weakref
from typing import Any

import torch
from torch import Tensor

from fbgemm_jit.embedding.keyed import repeats
from fbgemm_jit.embedding.keyed.pin import Pin
from fbgemm_jit.embedding.keyed.retention import retains_graph
from fbgemm_jit.embedding.keyed.search import Absent, Stamp, find_rows, tables_of
from fbgemm_jit.embedding.store import Inputs, Store
from fbgemm_jit.embedding.store.keyed_rows import IDLE_BLOCK, TABLE
from fbgemm_jit.ops import launch

EVICT_IDLE = launch.Operation("steps", "idle_keys", "EvictIdle")


# A compiled graph has no place for a pin, so it goes with a tensor that the graph saves.
_pins_in_graphs: "weakref.WeakKeyDictionary[torch.UntypedStorage, Pin]" = (
    weakref.WeakKeyDictionary()
)


def attach(pin: Pin | None, saved: Tensor) -> None:
    """Keeps a pin alive for as long as the storage of a tensor that the graph has saved."""
    if pin:
        _pins_in_graphs[saved.untyped_storage()] = pin


def attached_to(saved: Tensor | None) -> Pin | None:
    """Gives the pin that `attach` has tied to a saved tensor, or None."""
    return None if saved is None else _pins_in_graphs.get(saved.untyped_storage())


def is_shared(store: Store) -> bool:
    """Whether other ranks have these tables too, so that only an exchange may change their keys."""
    return bool(store.updater.ranks) and store.updater.mode != "backward"


def rows_for_lookup(store: Store, inputs: Inputs) -> tuple[Tensor, Pin | None]:
    """Gives the rows, and the pin for a backward to keep. A training lookup adds keys."""
    keyed, updater = tables_of(store), store.updater
    # A checkpoint repeats its lookups within the backward pass.
    is_repeated = torch._C._current_graph_task_id() >= 0
    trains = inputs.training and updater.shown.requires_grad
    if is_shared(store):
        waiting = updater.waiting
        has_own = is_repeated or bool(waiting and not all(u.is_exchanged for u in waiting.uses))
        keyed.has_loans &= has_own
        return find_rows(store, inputs, Absent.IS_PREVIEWED if trains else Absent.STAYS), None
    if trains and not is_repeated:
        held = begin_adding(store, updater.waiting)
        rows = find_rows(store, inputs, Absent.IS_ADMITTED, Stamp.TIME_AND_COUNT, held_ticks=held)
        pin = Pin(inputs, rows, keyed.tick, keyed.upheavals)
        if keyed.has_limit or keyed.has_idle_limit or keyed.has_counts:
            repeats.keep_for_repeat(pin)
    elif trains and keyed.has_counts and (first := repeats.first_of(inputs, _current_pins(store))):
        # A copy, since the first has to outlast this one if its graph is retained.
        return rows_as_read(store, inputs, first), dataclasses.replace(first)
    else:
        rows, pin = find_rows(store, inputs), Pin(inputs, None, None, keyed.upheavals)
    if trains or updater.mode == "step":
        keyed.pins.add(pin)
    return rows, pin


def rows_as_read(store: Store, inputs: Inputs, pin: Pin | None) -> Tensor:
    """Gives the rows that a lookup has read."""
    if pin and pin.rows is not None and pin.upheavals == tables_of(store).upheavals:
        return pin.rows
    is_previewed = inputs.training and is_shared(store)
    return find_rows(store, inputs, Absent.IS_PREVIEWED if is_previewed else Absent.STAYS)


def rows_for_update(store: Store, inputs: Inputs, pin: Pin | None) -> Tensor:
    """Gives the rows that a lookup's gradient is for, and holds them until its update."""
    keyed = tables_of(store)
    absent = Absent.STAYS if inputs.training else Absent.IS_REFUSED
    if is_shared(store):
        rows = find_rows(store, inputs, Absent.IS_LOANED if inputs.training else absent)
        keyed.has_loans |= inputs.training
        return rows
    if pin and pin.rows is not None and pin.tick is not None and pin.upheavals == keyed.upheavals:
        rows, tick = pin.rows, pin.tick
    else:
        tick = keyed.tick = keyed.tick + 1
        rows = find_rows(store, inputs, absent, Stamp.TIME)
    keyed.waiting_since = tick if keyed.waiting_since is None else min(keyed.waiting_since, tick)
    if pin and not retains_graph():
        keyed.pins.discard(pin)
    return rows


def begin_adding(store: Store, waiting: Any) -> int:
    """Starts a tick in which keys may be added. Gives how many earlier ones have rows in use.

    `waiting` is the module's `Pending`, if it has one.
    """
    keyed = tables_of(store)
    if not (waiting and waiting.uses):
        keyed.waiting_since = None
    oldest = keyed.waiting_since or keyed.tick + 1
    if keyed.has_limit:
        keyed.hand_over(waiting)
        # Each tick is one lookup's, so those that follow each other with no gap need no new stamps.
        for pin in _pins(store):
            if pin.tick is not None and pin.tick >= oldest - 1:
                oldest = min(oldest, pin.tick)
            else:
                _stamp(store, pin)
    keyed.tick += 1
    return keyed.tick - oldest


def end_step(store: Store) -> None:
    """Evicts the keys that have been idle for too long, after an update."""
    keyed = tables_of(store)
    keyed.waiting_since = None
    if not keyed.has_idle_limit:
        return
    for pin in _pins(store):
        _stamp(store, pin)
    keyed.hand_over(None)
    keyed.begin_changes()
    described = keyed.describe(store.plan.frozen)[0]
    for t, table in keyed.tables.items():
        if table.options.max_idle_steps and t not in store.plan.frozen:
            address = described.data_ptr() + 8 * TABLE.words * t
            launch.run(EVICT_IDLE, described, -(-table.capacity // IDLE_BLOCK), address)
    for pin in _pins(store):  # whose update may be that of the step that now begins
        _stamp(store, pin)


def _pins(store: Store) -> list[Pin]:
    """Lists the pins that eviction must respect, the latest first.

    Those of one rank must not decide what all ranks evict.
    """
    pins = () if is_shared(store) else tables_of(store).pins
    return sorted(pins, key=lambda pin: (pin.tick or 0, pin.number), reverse=True)


def _current_pins(store: Store) -> list[Pin]:
    """Lists the pins whose rows still belong to their keys."""
    return [pin for pin in _pins(store) if pin.upheavals == tables_of(store).upheavals]


def _stamp(store: Store, pin: Pin) -> None:
    """Marks a pin's rows as just used, so that eviction passes over them."""
    keyed = tables_of(store)
    if pin.inputs.weights.device == keyed.device:
        keyed.tick += 1
        find_rows(store, pin.inputs, stamp=Stamp.TIME)
        pin.tick = keyed.tick
