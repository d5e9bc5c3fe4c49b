"""Lists the kernels that a model's tables may need, however they are called."""

import itertools
from collections.abc import Iterator

import torch
from torch import nn

from fbgemm_jit.compat.inference.module import IntNBitTableBatchedEmbeddingBagsCodegen
from fbgemm_jit.compat.inference.plans import find_plans
from fbgemm_jit.compat.training.tables import TrainedTables
from fbgemm_jit.embedding import QuantizedTableBatchedEmbedding, TableBatchedEmbedding
from fbgemm_jit.embedding.layout import Layout
from fbgemm_jit.embedding.needs import TableNeed
from fbgemm_jit.embedding.plan import Plan
from fbgemm_jit.embedding.quantized import passes
from fbgemm_jit.embedding.quantized.plan import ServingPlan
from fbgemm_jit.embedding.variants import Usage
from fbgemm_jit.jit.needs import Need
from fbgemm_jit.ops.pruning import maps

_IDS = torch.int32, torch.int64


def needs_of(model: nn.Module) -> Iterator[Need]:
    for module in model.modules():
        if isinstance(module, TableBatchedEmbedding):
            yield from _trained(module._plan, module.weights.dtype)
        elif isinstance(module, QuantizedTableBatchedEmbedding):
            yield from _served(module._plan)
        elif isinstance(module, TrainedTables):
            yield from _trained(module._plan, module.weights_precision.as_dtype())
        elif isinstance(module, IntNBitTableBatchedEmbeddingBagsCodegen):
            # With its cache, which it does not have until its rows are made.
            yield from _served(find_plans(module._tables_text, *module._options(True)).plan)
            if module.index_remappings_array.numel():
                yield maps.ARRAY_LOOKUP
            if module._hash_table()[0].numel():
                yield from (maps.HASHMAP_INSERT, maps.HASHMAP_LOOKUP)


def _trained(plan: Plan, dtype: torch.dtype) -> Iterator[Need]:
    for ids, weighted, training in itertools.product(_IDS, _weightings(plan), (False, True)):
        for kind in ("lookup", "update", "sample_gradient")[: 2 + weighted]:
            yield TableNeed(plan, Usage(kind, dtype, ids, weighted, training))  # type: ignore[arg-type]


def _served(plan: ServingPlan) -> Iterator[Need]:
    remap, formats = passes.divide(plan)
    for ids, weighted in itertools.product(_IDS, _weightings(plan)):
        usage = Usage(
            "lookup", torch.uint8, plan.remapping_dtype if remap else ids, weighted, False
        )
        yield from (TableNeed(one_format, usage) for one_format in formats)
        if remap:
            yield TableNeed(remap, usage._replace(kind="remap"))


def _weightings(plan: Layout) -> tuple[bool, ...]:
    return (False,) if plan.pooling == "none" else (False, True)
