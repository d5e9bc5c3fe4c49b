"""Runs a call of trained tables, some of which are placed.

Their tensors follow the optimizer's in `Inputs.states`: the rows and the per-element states in
host memory, then the cache's, then the handle of the files. Those that are not used are left out.
"""

import contextlib
from collections.abc import Callable

import torch
from torch import Tensor

from fbgemm_jit.embedding import arguments, shortcut
from fbgemm_jit.embedding.arguments import Call
from fbgemm_jit.embedding.faults import UnfilledRows
from fbgemm_jit.embedding.inputs import Inputs, checked_shape
from fbgemm_jit.embedding.placed import cache
from fbgemm_jit.embedding.placed.files import Files
from fbgemm_jit.embedding.placed.homes import Bases, homes, host_address
from fbgemm_jit.embedding.placed.trained_file import TrainedFile
from fbgemm_jit.embedding.plan import Plan, plan_from_text
from fbgemm_jit.errors import InputError
from fbgemm_jit.jit.memory import write_count


class _Operands:
    def __init__(self, inputs: Inputs, plan: Plan) -> None:
        assert plan.rule is not None
        weights, slots, device = inputs.weights, plan.rule.states, inputs.weights.device
        in_host = plan.uses_host * (1 + sum(slot.kind == "element" for slot in slots))
        in_cache = plan.has_cache * len(cache.CacheTensors._fields)
        count = len(slots) + in_host + in_cache + plan.has_files
        if len(inputs.states) != count:
            raise InputError(f"these tables take {count} states, not {len(inputs.states)}")
        self.inputs = inputs._replace(states=inputs.states[: len(slots)])
        rest = iter(inputs.states[len(slots) :])

        def take(name: str, dtype: torch.dtype, size: int) -> int:
            return host_address(next(rest), name, dtype, size, device) if plan.uses_host else 0

        size = plan.weights_size(weights.dtype, "host")
        starts = [
            (arguments.weights_address(weights, plan), take("host rows", weights.dtype, size))
        ]
        for slot, state, dtype in zip(slots, inputs.states, plan.state_dtypes, strict=False):
            size = plan.state_size(slot.kind)
            on_device, on_host = arguments.address_of(state, slot.name, dtype, size, device), 0
            if slot.kind == "element":
                on_host = take(f"host {slot.name}", dtype, plan.state_size("element", "host"))
            starts.append((on_device, on_host))
        self.starts = tuple(starts)
        self.turn: contextlib.AbstractContextManager[cache.Cache | None] = contextlib.nullcontext()
        if plan.has_cache:
            tensors = cache.CacheTensors(*(next(rest) for _ in range(in_cache)))
            if tensors.tags.device != device:
                raise InputError(f"the cache is on {tensors.tags.device}, not on {device}")
            self.turn = cache.turn(plan, inputs.states[len(slots)], tensors)
        self.files = Files.of(next(rest), plan, weights) if plan.has_files else None


def run(call: Call, run_kernel: Callable[[Call], None]) -> None:
    inputs, plan = call.inputs, call.plan
    assert isinstance(inputs, Inputs) and isinstance(plan, Plan)
    operands = _Operands(inputs, plan)
    files = operands.files
    written = files.tables.values() if files and call.kind == "update" else ()
    if files and written:
        files.before_update(inputs)
    before = int(inputs.step.item()) if written else 0
    with operands.turn as rows:
        bases = Bases(operands.starts, files=files.homes if files else ())
        if rows:
            bases = bases._replace(cache=rows.addresses)
            if call.kind == "lookup":
                rows.prepare_lookup(inputs)
        array = homes(plan, inputs.weights, bases)
        storage = arguments.with_homes(call.storage, array)
        call = call._replace(inputs=operands.inputs, storage=storage)
        try:
            run_kernel(call)
        except UnfilledRows:
            assert files is not None
            files.prepare(inputs, TrainedFile.fill)
            run_kernel(call)
        finally:  # Ctrl-C during an update is raised just after it
            if written and (step := int(inputs.step.item())) != before:
                for table in written:
                    table.file.step = step


def try_lookup(inputs: Inputs, plan: Plan, dtype: torch.dtype) -> Tensor | None:
    """The shortcut, for a lookup that needs no state."""
    weights = inputs.weights
    if plan.uses_host or not inputs.states:
        return None
    array = Files.of(inputs.states[-1], plan, weights).lookup_homes(weights)
    size = plan.weights_size(weights.dtype)
    return shortcut.try_lookup(plan, weights, size, *inputs[5:8], dtype, array.data_ptr())


def rows_write_count(inputs: Inputs) -> int:
    """Of all rows but those in files, whose views torch does not know to be related."""
    plan, count = plan_from_text(inputs.plan), write_count(inputs.weights)
    if plan.uses_host and plan.rule:
        return count + write_count(inputs.states[len(plan.rule.states)])
    return count


def prefetch(inputs: Inputs) -> None:
    plan = plan_from_text(inputs.plan)
    checked_shape(inputs, plan)
    if plan.has_cache and not inputs.weights.is_meta:
        with _Operands(inputs, plan).turn as rows:
            assert rows is not None
            rows.prefetch(inputs)
    if plan.has_files:
        Files.of(inputs.states[-1], plan, inputs.weights).prepare(inputs, TrainedFile.prefetch)
