"""The passes over whole tables that some of FBGEMM's optimizers make before a lookup."""

from collections.abc import Sequence

import torch
from torch import Tensor

from fbgemm_jit.compat.configs.optimizers import StepMode
from fbgemm_jit.compat.training.placement import editing
from fbgemm_jit.compat.training.tables import split_states, split_tables
from fbgemm_jit.embedding.placed.cache import CacheTensors
from fbgemm_jit.embedding.plan import Plan, plan_from_text
from fbgemm_jit.embedding.table import row_chunks
from fbgemm_jit.embedding.values import decode_rows, encode_rows
from fbgemm_jit.ops.declare import define

EMA_SETTINGS = "step_ema", "step_start", "step_ema_coef"
ENSEMBLE_SETTINGS = *EMA_SETTINGS, "step_swap", "step_mode"


def average(
    kind: str, tensors: Sequence[Tensor], plan: Plan, step: int, settings: Sequence[float]
) -> None:
    """`tensors` are the rows and any averages, then the same in host memory, then the cache's."""
    period, start = map(int, settings[:2])
    is_ema = kind == "ema"
    if (step % period or step < start) if is_ema else (step % period and step % int(settings[3])):
        return
    count = 1 if is_ema else 2
    in_host = tensors[count : 2 * count] if plan.uses_host else (None, None)
    cached = CacheTensors(*tensors[2 * count :]) if plan.has_cache else None
    tables = split_tables(tensors[0], plan, in_host[0])
    with editing(plan, in_host[0], cached):
        if is_ema:
            _average_halves(tables, settings[2])
        else:
            _average_and_swap(tables, split_states(tensors[1], plan, in_host[1]), step, settings)


def _average_halves(tables: list[Tensor], share: float) -> None:
    """The second half of each row is a moving average of the first."""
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


def sweep(
    values: Tensor,
    steps: Tensor,
    host_steps: Tensor,
    max_counter: Tensor,
    tensors: Sequence[Tensor],
    plan: str,
    kind: str,
    settings: Sequence[float],
) -> Tensor:
    """Gives a copy of `values`, for the lookup to depend on: the writes to tables are undeclared.

    `host_steps` spares a GPU's host the wait for `steps`. A 0 there has it read again. The
    caller counts the step in both, once the lookup has succeeded.
    """
    if steps.is_cpu or not host_steps.item():
        host_steps.copy_(steps)
    step = int(host_steps) + 1
    if kind in ("ema", "ensemble"):
        average(kind, tensors, plan_from_text(plan), step, settings)
    elif kind == "counter" and step % int(settings[0]) == 0 and tensors[0].numel():
        max_counter.copy_(tensors[0].max() + 1)
    return values.clone()


# An operator, or torch.compile would trace its reads on the host, or put them off.
define(
    "embedding_sweep(Tensor values, Tensor steps, Tensor(a!) host_steps, Tensor(b!) max_counter, "
    "Tensor[] tensors, str plan, str kind, float[] settings) -> Tensor",
    sweep,
    lambda values, *_: torch.empty_like(values),
)
