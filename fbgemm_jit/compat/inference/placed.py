"""The part of an n-bit module's call that is about its managed tables and their cache."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from fbgemm_jit.compat.common import cache_accounts
from fbgemm_jit.embedding.inputs import checked_shape
from fbgemm_jit.embedding.placed.cache import CacheTensors
from fbgemm_jit.embedding.quantized import launch, placed
from fbgemm_jit.embedding.quantized.plan import ServingPlan


class Counters(NamedTuple):
    """They follow a cache's tensors in a call. One that is not kept is empty."""

    misses: Tensor
    by_feature: Tensor
    statistics: Tensor


def split(operands: Sequence[Tensor] | None) -> tuple[Sequence[Tensor] | None, Counters | None]:
    """Gives the operands of the native lookup, and the counters if there is a cache."""
    if operands is None or len(operands) == 1:
        return operands, None
    uvm, *rest, misses, by_feature, statistics = operands
    tensors = CacheTensors(*rest)
    if tensors.priorities.dim() == 1:  # FBGEMM's LFU has one more count, for all other tables
        tensors = tensors._replace(priorities=tensors.priorities[:-1])
    return [uvm, *tensors], Counters(misses, by_feature, statistics)


def load(inputs: launch.Inputs, plan: ServingPlan, counters: Counters, is_for_lookup: bool) -> None:
    """The ids are stored rows."""
    is_counted, operands = any(counter.numel() for counter in counters), inputs.placed or ()
    if is_for_lookup and not is_counted:
        return  # the lookup loads them itself
    checked_shape(inputs, plan)
    placed.checked_bases(plan, inputs.weights, operands)
    tensors, ids = CacheTensors(*operands[1:]), inputs.indices.numel()
    with placed.turn(plan, operands) as rows, torch.inference_mode():
        if not is_counted:
            rows.prefetch(inputs)
        elif not (is_for_lookup and rows.is_prefetched):
            cache_accounts.add_misses_by_feature(counters.by_feature, rows, tensors.entries, inputs)
            totals = cache_accounts.prefetch_and_count(rows, tensors.counts, inputs)
            statistics = cache_accounts.as_statistics(totals, ids)
            if counters.statistics.numel():
                counters.statistics.add_(statistics)
            if counters.misses.numel():
                _, requested, distinct, missed, _, _ = statistics
                counters.misses.add_(torch.stack([missed.sign(), missed, distinct, requested]))
