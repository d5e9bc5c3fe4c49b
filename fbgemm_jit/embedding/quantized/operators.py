"""The quantized lookup as torch sees it."""

import torch
from torch import Tensor

from fbgemm_jit.embedding.operators import check_are_tensors, may_skip_dispatcher
from fbgemm_jit.embedding.quantized import launch
from fbgemm_jit.embedding.quantized.launch import Inputs
from fbgemm_jit.ops.declare import define

define(
    "quantized_embedding_lookup(Tensor weights, Tensor remapping, Tensor indices, Tensor offsets, "
    "Tensor? per_sample_weights, SymInt[]? batch_sizes, str plan, Tensor[]? placed=None) "
    "-> Tensor",
    lambda *args: launch.lookup(Inputs(*args)),
    lambda *args: launch.fake_lookup(Inputs(*args)),
)


def lookup(inputs: Inputs) -> Tensor:
    if may_skip_dispatcher(inputs.indices, inputs):
        return launch.lookup(inputs)
    check_are_tensors(inputs)
    weights, remapping, indices, offsets, factors, batch_sizes, plan, placed = inputs
    factors = None if factors is None else factors.detach()
    output: Tensor = torch.ops.fbgemm_jit.quantized_embedding_lookup(
        weights,
        remapping,
        indices,
        offsets,
        factors,
        batch_sizes,
        plan,
        *([placed] if placed else []),
    )
    return output
