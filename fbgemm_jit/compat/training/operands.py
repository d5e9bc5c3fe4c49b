"""Gathers what kernels read of the split module: its rows, states and numbers."""

import math
from typing import Any

import torch
from torch import Tensor

from fbgemm_jit.compat.training import prefetching, sweeps
from fbgemm_jit.embedding import launch
from fbgemm_jit.embedding.store import NOT_PLACED, Inputs, make_inputs, tensor_of


def for_lookup(
    module: Any,
    indices: Tensor,
    offsets: Tensor,
    samples: Tensor | None,
    totals: list[int] | None,
    by_rank: list[int] | None,
    is_eager: bool,
) -> tuple[Tensor | None, Inputs]:
    """Gives the anchor and the inputs of a lookup, after any sweep that is due."""
    weights, trains = module._current_weights(is_eager), torch.is_grad_enabled()
    store, optimizer, scalars = module._store, module._optimizer, module._scalars
    batch = indices, offsets, samples, by_rank or totals, store.text, store.handle
    # FBGEMM's backward pass updates the tables in evaluation mode too.
    needs_rule = trains
    if optimizer.scales_lookup:
        # Evaluation pools the rows as they are stored. Only global decay can still update them.
        needs_rule = module.training or (trains and bool(optimizer.start_slot))
    anchor: Any = None
    states, values, placed = [], scalars.fixed, NOT_PLACED
    if not store.plan.sparse and (trains or needs_rule or module._sweep or not is_eager):
        anchor = module._parameters["placeholder_autograd_tensor"]
        if weights.requires_grad:
            anchor = anchor if anchor.requires_grad else scalars.spare_anchor
            weights = weights.detach()
        states = [tensor_of(module, name) for name in optimizer.kernel_states]
        states = states if is_eager else [state.detach() for state in states]
        steps = tensor_of(module, "iter") if optimizer.reads_step else None
        values = scalars.capture(module.learning_rate_tensor, steps, is_eager)
        if module._sweep and module._step_settings is None:
            if is_eager:  # or a batch that is refused would have its sweep twice
                launch.check(store, Inputs(*batch, weights))
            values = sweeps.run(module, values)
        if optimizer.start_slot and not module.training:
            values[optimizer.start_slot].fill_(math.inf)
        if optimizer.has_max_counter:
            states.append(module.max_counter - 1)
    if store.is_placed:
        if store.cache_tensors:
            prefetching.before_lookup(module, indices, offsets, totals)
        placed = store.placed(module)
    rule = needs_rule, states, [values], scalars.updates, scalars.seed
    fields = (*batch, weights, *rule, None, *placed)
    return anchor, make_inputs(fields) if is_eager else Inputs(*fields)


def for_update(module: Any, indices: Tensor, offsets: Tensor) -> Inputs:
    """Gives the inputs of a late update, with the learning rate and `iter` as they are now."""
    weights = module._current_weights(is_eager=True).detach()
    store, optimizer, scalars = module._store, module._optimizer, module._scalars
    states = [tensor_of(module, name) for name in optimizer.kernel_states]
    if optimizer.has_max_counter:
        states.append(module.max_counter - 1)
    steps = tensor_of(module, "iter") if optimizer.reads_step else None
    values = scalars.capture(module.learning_rate_tensor, steps, is_eager=True)
    batch = indices, offsets, None, None, store.text, store.handle
    rule = True, states, [values], scalars.updates, scalars.seed
    placed = store.placed(module) if store.is_placed else NOT_PLACED
    return Inputs(*batch, weights, *rule, None, *placed)
