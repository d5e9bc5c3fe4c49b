"""FBGEMM passes over ids before the first bag or after the last, which our kernels refuse.

Finding them reads the offsets, so it is for the CPU only.
"""

import functools
from collections.abc import Callable
from typing import TypeVar

import torch
from torch import Tensor

from fbgemm_jit.embedding import operators
from fbgemm_jit.embedding.inputs import Inputs, output_shape
from fbgemm_jit.embedding.layout import Layout
from fbgemm_jit.embedding.plan import plan_from_text
from fbgemm_jit.embedding.quantized import launch

_Inputs = TypeVar("_Inputs", Inputs, launch.Inputs)


def look_up_trained_rows(anchor: Tensor | None, inputs: Inputs) -> Tensor:
    plan = plan_from_text(inputs.plan)
    output_shape(inputs, plan)
    return look_up_without_strays(functools.partial(operators.lookup, anchor), inputs, plan)


def look_up_without_strays(
    look_up: Callable[[_Inputs], Tensor], inputs: _Inputs, plan: Layout
) -> Tensor:
    """The batch's shapes must have been checked. Without pooling, a stray id gives zeros."""
    indices, offsets, factors = inputs.indices, inputs.offsets, inputs.per_sample_weights
    first, end, ids = int(offsets[0]), int(offsets[-1]), indices.numel()
    if (first, end) == (0, ids) or not 0 <= first <= end <= ids:
        return look_up(inputs)
    output = look_up(
        inputs._replace(
            indices=indices[first:end],
            offsets=offsets - first,
            per_sample_weights=None if factors is None else factors[first:end],
        )
    )
    if plan.pooling == "none":
        return torch.constant_pad_nd(output, (0, 0, first, ids - end))
    return output
