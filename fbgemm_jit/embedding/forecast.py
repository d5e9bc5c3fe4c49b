"""Foresees the kernels of a training step at its lookup, so that they can be built together."""

import dataclasses
from collections.abc import Iterator

import torch
from torch import Tensor

from fbgemm_jit.embedding.store import Inputs, Plan, Store
from fbgemm_jit.embedding.variants import Kind, TableNeed, Usage
from fbgemm_jit.jit import Variant
from fbgemm_jit.jit.target import Target
from fbgemm_jit.runtime.backends import backend_of


def kernels_of_step(
    store: Store, anchor: Tensor | None, inputs: Inputs
) -> Iterator[tuple[Variant, Target]]:
    """Lists the kernels of a checked lookup that autograd records, and of its backward pass."""
    weights, samples = inputs.weights, inputs.per_sample_weights
    plan = store.layout(weights.dtype, inputs.plan).plan
    target = backend_of(weights).target(weights.device)
    ids = torch.int64 if plan.trains_keys else inputs.indices.dtype

    def kernel(kind: Kind, plan: Plan, weighted: bool) -> tuple[Variant, Target]:
        need = TableNeed(plan, Usage(kind, weights.dtype, ids, weighted, inputs.training))
        return need.variant_for(target.backend), target

    is_weighted = samples is not None
    yield kernel("lookup", plan, is_weighted)  # another, such as that for keys, may come before it
    if store.is_evaluating or (plan.rule and not inputs.training):
        return
    if (weights if anchor is None else anchor).requires_grad:
        for each in _plans_of_update(store.plan.joined if plan.part_of else plan, store):
            yield kernel("update", each, is_weighted or plan.scales_by_frequency)
    if samples is not None and samples.requires_grad:
        yield kernel("sample_gradient", plan, is_weighted)


def _plans_of_update(plan: Plan, store: Store) -> list[Plan]:
    """Gives a plan for each rule that has tables to train, or the plan itself if it has none."""
    trained = (g for g in plan.rule_groups if not store.plan.frozen.issuperset(g.tables))
    return [dataclasses.replace(plan, rule=g.rule) for g in trained] if plan.rule else [plan]
