"""Runs a call on the CPU, and raises its faults at once."""

import functools
import struct

import torch
from torch import Tensor

from fbgemm_jit import jit
from fbgemm_jit.embedding import arguments, faults
from fbgemm_jit.embedding.arguments import Call
from fbgemm_jit.embedding.plan import Plan
from fbgemm_jit.embedding.variants import Pass, choose_variant

# Tables that all have one of these widths get a kernel for it. Any others share one that takes
# the width at run time, so that the number of builds stays small.
_FIXED_WIDTHS = (8, 16, 32, 64, 128, 256)

_pack_team = struct.Struct("3q").pack


def run(call: Call) -> None:
    inputs, plan = call.inputs, call.plan
    weighted = inputs.per_sample_weights is not None
    kernel = find_kernel(
        plan, call.kind, inputs.weights.dtype, inputs.indices.dtype, weighted, inputs.training
    )
    starts = arguments.feature_starts(inputs, plan)
    packed, _alive = arguments.pack_call(call, starts)
    fault = faults.Fault()
    status = kernel(packed + _pack_team(*jit.thread_team()), fault)
    if status:
        raise faults.describe(status, fault, plan)


def raise_pending_fault(plan: Plan, weights: Tensor) -> None:
    """Nothing is ever pending."""


@functools.cache
def find_kernel(
    plan: Plan, kind: Pass, dtype: torch.dtype, ids: torch.dtype, weighted: bool, training: bool
) -> jit.Kernel:
    dim, *other_dims = set(plan.feature_dims)
    width = dim if dim in _FIXED_WIDTHS and not other_dims else 0
    return jit.load(choose_variant(plan, kind, dtype, ids, weighted, training, width=width))
