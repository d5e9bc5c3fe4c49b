"""`to_torch`, which gives a copy of a model that needs none of this package's kernels."""

import copy
from typing import Any

import torch
from torch import nn

from fbgemm_jit.embedding.fused.modules import Fused
from fbgemm_jit.embedding.native import NativeModule
from fbgemm_jit.embedding.plain.tables import TorchTables
from fbgemm_jit.embedding.quantized import hooks
from fbgemm_jit.embedding.quantized.bag import QuantizedEmbedding, QuantizedEmbeddingBag
from fbgemm_jit.embedding.store import StoredModule
from fbgemm_jit.embedding.table import LOOKUP_OPTIONS
from fbgemm_jit.embedding.torch_modules import choose_modules
from fbgemm_jit.errors import InputError


def to_torch(model: nn.Module) -> Any:
    """Gives a copy of `model` whose embeddings are plain torch modules, which take the same calls.

    `model` may itself be a fused, table-batched or quantized module, and stays as it is. The copy
    has the rows as lookups read them, and none of a fused optimizer's states.
    """
    # What the memo holds, deepcopy takes for already copied.
    memo: dict[int, Any] = {}
    replaced, inner = list[tuple[nn.Module, nn.Module]](), set()
    for path, module in choose_modules(model, None, (nn.Module,)).items():
        owner = f"module {path!r}" if path else "the module"
        if isinstance(module, Fused):
            memo[id(module.tables)] = None
        elif isinstance(module, QuantizedEmbedding | QuantizedEmbeddingBag):
            replaced.append((module, _from_quantized(module)))
            inner.add(module.tables)
        elif isinstance(module, StoredModule) and module not in inner:
            replaced.append((module, _from_tables(module, owner)))
    memo |= {id(module): plain.train(module.training) for module, plain in replaced}
    for module, plain in replaced:
        hooks.carry_over(module, plain, memo)
    result = copy.deepcopy(model, memo)
    for module in result.modules():
        if isinstance(module, Fused):
            module._become_plain()
    return result


def _from_quantized(module: QuantizedEmbedding | QuantizedEmbeddingBag) -> nn.Module:
    """Makes the module of torch's that a quantized one stands for, with its decoded rows."""
    if isinstance(module, QuantizedEmbedding):
        return nn.Embedding.from_pretrained(module.weight, padding_idx=module.padding_idx)  # type: ignore[no-any-return]
    options = {
        name: getattr(module, name) for name in ("mode", "padding_idx", "include_last_offset")
    }
    return nn.EmbeddingBag.from_pretrained(module.weight, **options)


def _from_tables(module: Any, owner: str) -> TorchTables:
    """Makes the `TorchTables` that stand for a native module, or refuses what torch lacks."""
    if type(module).forward is not NativeModule.forward:
        raise InputError(f"{owner} is a {type(module).__name__}, whose own forward would be lost")
    module._follow_loader()
    plan, stored = module._store.plan, module.weights.dtype
    poolings = plan.poolings or [plan.pooling] * len(plan.features)
    if plan.output in ("uint8", "stored"):
        raise InputError(f"torch has no lookup with the output_dtype {plan.output!r} of {owner}")
    if plan.has_keys:
        raise InputError(
            f"torch has no table that is keyed by raw ids, as one of {owner} is; take its "
            "table_keys and table_values"
        )
    if plan.skip_bad_ids and "max" in poolings:
        raise InputError(f"torch has no maximum that skips bad ids, as that of {owner} does")
    output, is_trained = (
        plan.kernel_output(stored),
        any(p.requires_grad for p in module.parameters()),
    )
    dtype, tables = stored if stored is output else torch.float32, []
    for position, table in enumerate(module.tables):
        rows = module.table_values(position).to(module.weights.device, dtype)
        options = {name: getattr(table, name) for name in LOOKUP_OPTIONS}
        freeze = not is_trained or position in plan.frozen
        tables.append((table.name, nn.Embedding.from_pretrained(rows, freeze, **options)))
    features = [*zip(plan.features, poolings, strict=True)]
    cast = None if dtype is output else output
    return TorchTables(tables, features, plan.feature_names, cast, plan.skip_bad_ids)
