"""Lets a lookup that activation checkpointing repeats read the rows that it read at first.

Other lookups come between the two. They must not evict its keys, and may admit some that it lacked.
"""

import functools
import sys
from collections.abc import Iterable
from types import FrameType

from torch.autograd.function import BackwardCFunction

from fbgemm_jit.embedding.keyed.pin import Pin
from fbgemm_jit.embedding.keyed.retention import retains_graph
from fbgemm_jit.embedding.store import Inputs
from fbgemm_jit.errors import InputError


def keep_for_repeat(pin: Pin) -> None:
    """Keeps a pin until the backward of any autograd function whose forward is making the lookup.

    That is a reentrant checkpoint or a compiled graph, which may keep nothing of the lookup itself.
    """
    if node := _outermost_function():
        ids, offsets = pin.inputs[:2]  # whose memory a compiled graph may use again
        pin.inputs = pin.inputs._replace(indices=ids.clone(), offsets=offsets.clone())
        node.register_hook(functools.partial(_let_go, [pin]))


def first_of(inputs: Inputs, pins: Iterable[Pin]) -> Pin | None:
    """Finds the lookup that this one repeats, by its batch. It waits for a GPU."""
    found = [pin for pin in pins if pin.rows is not None and _is_same_batch(pin.inputs, inputs)]
    if any(not pin.rows.equal(found[0].rows) for pin in found[1:]):  # type: ignore[union-attr, arg-type]
        raise InputError(
            "a checkpoint repeats one of two lookups of the same batch, between which keys reached "
            "their min_count, so it cannot tell which rows to read; look the batch up once, or "
            "outside the checkpoint"
        )
    return found[0] if found else None


def _is_same_batch(one: Inputs, other: Inputs) -> bool:
    forms = [(each.plan, each.batch_sizes, each.indices.device) for each in (one, other)]
    pairs = zip(one[:2], other[:2], strict=True)
    return forms[0] == forms[1] and all(a.dtype == b.dtype and a.equal(b) for a, b in pairs)


def _outermost_function() -> BackwardCFunction | None:
    """Finds the outermost autograd function whose forward is running, other than a lookup's.

    It walks the stack, since torch has no way to ask for it.
    """
    found = None
    frame: FrameType | None = sys._getframe()
    while frame:
        code = frame.f_code
        is_forward = code.co_name == "forward" and code.co_varnames[:1] == ("ctx",)
        if is_forward and frame.f_globals.get("__name__") != "fbgemm_jit.embedding.operators":
            ctx = frame.f_locals.get("ctx")
            found = ctx if isinstance(ctx, BackwardCFunction) else found
        frame = frame.f_back
    return found


def _let_go(pins: list[Pin], *_: object) -> None:
    """Drops the pins that a backward's hook holds, unless that pass may run again."""
    if not retains_graph():
        pins.clear()
