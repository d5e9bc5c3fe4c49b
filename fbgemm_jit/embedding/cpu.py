"""Runs a call on the CPU, and raises its faults at once."""

import functools
import struct
from typing import Any

from fbgemm_jit import jit
from fbgemm_jit.embedding import arguments, faults
from fbgemm_jit.embedding.arguments import Call
from fbgemm_jit.embedding.layout import KernelLayout
from fbgemm_jit.embedding.variants import Usage
from fbgemm_jit.jit.status import Fault

# Tables that all have one of these widths get a kernel for it. Any others share one that takes
# the width at run time, so that the number of builds stays small.
_FIXED_WIDTHS = (8, 16, 32, 64, 128, 256)

_pack_team = struct.Struct("3q").pack


def run(call: Call) -> None:
    kind, inputs, plan = call[:3]
    weighted = inputs.per_sample_weights is not None
    kernel, features = find_kernel(
        plan, kind, inputs.weights.dtype, inputs.indices.dtype, weighted, inputs.training
    )
    starts = arguments.feature_starts(inputs, plan)
    packed, _alive = arguments.pack_call(call, starts)
    fault = Fault()
    status = kernel(features.packed + packed + _pack_team(*jit.thread_team()), fault)
    if status:
        raise faults.describe(status, fault, plan)


@functools.cache
def find_kernel(plan: KernelLayout, *fields: Any) -> tuple[jit.Kernel, arguments.Features]:
    """Takes the fields of a `Usage`, which would be slow to make at each call."""
    usage = Usage(*fields)
    features = arguments.list_features(plan, usage.dtype, "cpu")
    dim, *other_dims = set(features.own_dims)
    width = dim if dim in _FIXED_WIDTHS and not other_dims else 0
    return jit.load(plan.variant(usage, width, 0)), features
