"""Lists the kernels that a model's tables may need, however they are called."""

import dataclasses
import itertools
from collections.abc import Iterator

import torch
from torch import nn

from fbgemm_jit.compat.inference.module import IntNBitTableBatchedEmbeddingBagsCodegen
from fbgemm_jit.compat.inference.plans import Plans
from fbgemm_jit.embedding.fused.modules import Fused
from fbgemm_jit.embedding.store import Layout, StoredModule
from fbgemm_jit.embedding.updates.kernels import derived_plan
from fbgemm_jit.embedding.variants import Kind, TableNeed, Usage
from fbgemm_jit.jit.needs import Need
from fbgemm_jit.ops.pruning import maps

_IDS = torch.int32, torch.int64


def needs_of(model: nn.Module) -> Iterator[Need]:
    """Lists the kernels that the tables of a model may need."""
    for module in model.modules():
        if isinstance(module, IntNBitTableBatchedEmbeddingBagsCodegen):
            # With its cache, which it may not have yet.
            plan = Plans(module._tables_text, module._options(True)).lenient
            yield from _needs(module._store.layout(torch.uint8, plan.text))
            if module.index_remappings_array.numel():
                yield maps.ARRAY_LOOKUP
            if module._hash_table()[0].numel():
                yield from (maps.HASHMAP_INSERT, maps.HASHMAP_LOOKUP)
        elif isinstance(module, Fused):
            store, dtype = module.tables._store, module.weight.dtype
            yield from _needs(layout := store.layout(dtype, module._plan))
            yield from _needs_at_a_step(layout)
            yield from _needs_at_a_step(store.layout(dtype))
        elif isinstance(module, StoredModule):
            layout, updater = (
                module._store.layout(module._store.weights(module).dtype),
                module._store.updater,
            )
            plans = layout.plan.joined, *layout.plan.parts
            joined, *parts = (module._store.layout(layout.dtype, plan.text) for plan in plans)
            for each in _by_rule(parts or [layout]):
                yield from _needs(each)
            # The gradients of a plan's parts meet as those that wait do.
            waits = updater and (updater.mode == "step" or parts)
            for each in _by_rule([joined] if waits else []):
                yield from _needs_at_a_step(each)


def _by_rule(layouts: list[Layout]) -> Iterator[Layout]:
    """Gives a layout for each rule in use, as if all tables had that rule.

    A table's own rule takes the same kernels as such a module.
    """
    for layout in layouts:
        tables = tuple(table._replace(rule=None) for table in layout.plan.tables)
        for rule in {group.rule for group in layout.plan.rule_groups if group.tables} or [None]:
            plan = dataclasses.replace(layout.plan, tables=tables, rule=rule)
            yield Layout(plan, layout.sizes, layout.dtype)


def _needs_at_a_step(layout: Layout) -> Iterator[Need]:
    """Lists the kernels that scale, measure and sum a gradient that waits for a step."""
    outputs = {layout.plan.kernel_output(layout.dtype), torch.float32}
    forms = [(torch.float32, True), *((output, False) for output in outputs)]
    for (output, is_summed), purpose in itertools.product(forms, ("", "scales", "sums", "norms")):
        plan = derived_plan(layout.plan, output, is_summed, **{purpose: True} if purpose else {})
        dtype = layout.dtype if plan.rule else torch.float32
        counts = layout.plan.scales_by_frequency and not is_summed
        for weighted in {False, plan.sums_bags or counts}:
            yield TableNeed(plan, Usage("update", dtype, torch.int64, weighted, True))


def _needs(layout: Layout) -> Iterator[Need]:
    """Lists the kernels of a layout's lookups and immediate updates, for any kind of call."""
    plan = layout.plan
    weightings = (False, True) if plan.sums_bags else (False,)
    for ids, weighted, training in itertools.product(_IDS, weightings, (False, True)):
        if plan.is_remapped:
            ids = layout.forms["device"]["remapping"].dtype
            yield TableNeed(plan, Usage("remap", ids, ids, weighted, training))
        if plan.trains_keys:
            yield TableNeed(plan, Usage("keys", layout.dtype, ids, weighted, training))
            ids = torch.int64
        if plan.has_max_norm:
            yield TableNeed(plan, Usage("renorm", layout.dtype, ids, weighted, training))
        if plan.scales_by_frequency:
            yield TableNeed(plan, Usage("frequencies", layout.dtype, ids, weighted, training))
            yield TableNeed(plan, Usage("update", layout.dtype, ids, True, training))
        kinds: tuple[Kind, ...] = "lookup", "update", "sample_gradient"
        for kind, format in itertools.product(
            kinds[: 1 if plan.is_quantized else 2 + weighted], plan.formats
        ):
            yield TableNeed(plan, Usage(kind, layout.dtype, ids, weighted, training, format))
