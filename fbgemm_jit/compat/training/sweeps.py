"""The passes over whole tables that some of FBGEMM's optimizers make before a lookup."""

import contextlib
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from fbgemm_jit.compat.assertions import expect
from fbgemm_jit.compat.configs.optimizer_types import OptimType
from fbgemm_jit.compat.configs.optimizers import (
    EmainplaceModeDefinition,
    EnsembleModeDefinition,
    StepMode,
)
from fbgemm_jit.embedding.store import (
    CacheTensors,
    Store,
    decode_rows,
    encode_rows,
    row_chunks,
    tensor_of,
)
from fbgemm_jit.errors import InputError
from fbgemm_jit.ops.declare import define
from fbgemm_jit.runtime.backends import backend_of

EMA_SETTINGS = "step_ema", "step_start", "step_ema_coef"
ENSEMBLE_SETTINGS = *EMA_SETTINGS, "step_swap", "step_mode"
# For `host_steps`, which stays negative however many steps are added.
_IN_GRAPH = -(2**62)


class Sweep:
    """A pass that is due every so many steps: "ema", "ensemble" or "counter"."""

    def __init__(self, kind: str, settings: Sequence[float]) -> None:
        self.kind, self.settings = kind, [float(value) for value in settings]
        # Spares a GPU's host the wait for the step. A 0 has it read again.
        self.host_steps = torch.zeros(1, dtype=torch.int64, device="cpu")

    def count_on_device(self) -> None:
        """Has the device count the steps, since the host cannot know which of them are taken."""
        self.host_steps.fill_(_IN_GRAPH)


def choose(kind: object, ensemble: object, ema: object, dims: Sequence[int]) -> Sweep | None:
    """Gives the sweep of an optimizer that averages its rows, from the definition of its mode."""
    if kind is OptimType.ENSEMBLE_ROWWISE_ADAGRAD:
        mode = ensemble or EnsembleModeDefinition()
        return Sweep("ensemble", [getattr(mode, name) for name in ENSEMBLE_SETTINGS])
    if kind is OptimType.EMAINPLACE_ROWWISE_ADAGRAD:
        expect(not any(dim % 2 for dim in dims), "EMAINPLACE needs even dims to halve")
        mode = ema or EmainplaceModeDefinition()
        return Sweep("ema", [getattr(mode, name) for name in EMA_SETTINGS])
    return None


def run(module: Any, values: Tensor) -> Any:
    """Makes the module's sweep if it is due, and gives a copy of `values` that depends on it."""
    sweep = module._sweep
    kind = sweep.kind if module.training or sweep.kind == "counter" else ""
    return torch.ops.fbgemm_jit.embedding_sweep(
        *(values, module.iter, sweep.host_steps, module.max_counter, kind, sweep.settings),
        *tables_of(module),
    )


def tables_of(module: Any) -> tuple[Any, ...]:
    """Gives the last arguments of `average`.

    The state to sweep is an optimizer's last.
    """
    store, names = module._store, [state.attribute for state in module._optimizer.states[-1:]]
    on_device = [store.weights(module), *(tensor_of(module, name) for name in names)]
    in_host, held, _ = store.placed(module)
    return store.handle, store.text, [tensor.detach() for tensor in on_device], in_host, held


def average(
    kind: str,
    settings: Sequence[float],
    step: int,
    handle: Tensor,
    plan: str,
    on_device: Sequence[Tensor],
    in_host: Sequence[Tensor],
    cache: Sequence[Tensor],
) -> None:
    """Averages the rows if that is due. Each list has the rows, and then any averages."""
    period, start = map(int, settings[:2])
    is_ema = kind == "ema"
    if (step % period or step < start) if is_ema else (step % period and step % int(settings[3])):
        return
    store = Store.of(handle, plan)
    layout, tensors = store.layout(on_device[0].dtype, plan), {"device": on_device, "host": in_host}
    turn = store.cache.turn(layout, in_host[0], CacheTensors(*cache)) if cache else None
    with turn or contextlib.nullcontext() as held:
        if held:
            held.write_back(empties=True)
        tables = [part.of(tensors[part.region][0]) for part in layout.parts["weights"]]
        if is_ema:
            _average_halves(tables, settings[2])
        else:
            means = [part.of(tensors[part.region][1]) for part in layout.state_parts("element")[0]]
            _average_and_swap(tables, means, step, settings)


def _average_halves(tables: list[Tensor], share: float) -> None:
    """Moves the second half of each row, which is a moving average, toward the first."""
    for table in tables:
        for chunk in row_chunks(len(table), 4 * table.shape[1]):
            values = table[chunk] if table.itemsize > 1 else decode_rows(table[chunk])
            trained, mean = values.chunk(2, dim=1)
            mean.lerp_(trained, share)
            if table.itemsize == 1:
                encode_rows(values, table[chunk])


def _average_and_swap(
    tables: list[Tensor], means: list[Tensor], step: int, settings: Sequence[float]
) -> None:
    """Moves the averages toward the rows, and copies them over the rows, as each is due."""
    period, start, kept, swap_period, mode = settings
    averages_now, swaps_now = step % int(period) == 0, step % int(swap_period) == 0
    share = 1 - kept if step > int(start) else 1
    for table, mean in zip(tables, means, strict=True):
        for chunk in row_chunks(len(table), 4 * table.shape[1]):
            if averages_now:
                mean[chunk].lerp_(decode_rows(table[chunk]).to(mean.dtype), share)
            if swaps_now:
                encode_rows(mean[chunk], table[chunk])
        if averages_now and mode == StepMode.NONE:
            mean.zero_()


def _sweep(
    values: Tensor,
    steps: Tensor,
    host_steps: Tensor,
    max_counter: Tensor,
    kind: str,
    settings: Sequence[float],
    *tables: Any,
) -> Tensor:
    """Gives a copy of `values`, for the lookup to depend on: the writes to tables are undeclared.

    The caller counts the step in `steps` and `host_steps`, once the lookup has succeeded.
    """
    counters, averages = tables[2][-1], kind in ("ema", "ensemble")
    if backend_of(steps).is_capturing():
        if averages:
            raise InputError(
                "the replays of a CUDA graph would not average these tables' rows when that is "
                "due; train them outside the graph"
            )
        host_steps.fill_(_IN_GRAPH)
    if (known := host_steps.item()) < 0 and not averages:  # replays count on the device alone
        if kind == "counter" and counters.numel():
            is_due = (steps + 1) % int(settings[0]) == 0
            max_counter.copy_(torch.where(is_due, counters.max() + 1, max_counter))
        return values.clone()
    if known >= 0 and (steps.is_cpu or not known):
        host_steps.copy_(steps)
    step = int(steps if known < 0 else host_steps) + 1
    if averages:
        average(kind, settings, step, *tables)
    elif kind == "counter" and step % int(settings[0]) == 0 and counters.numel():
        max_counter.copy_(counters.max() + 1)
    return values.clone()


# An operator, or torch.compile would trace its reads on the host, or put them off.
define(
    "embedding_sweep(Tensor values, Tensor steps, Tensor(a!) host_steps, Tensor(b!) max_counter, "
    "str kind, float[] settings, Tensor handle, str plan, Tensor[] on_device, Tensor[] in_host, "
    "Tensor[] cache) -> Tensor",
    _sweep,
    lambda values, *_: torch.empty_like(values),
)
