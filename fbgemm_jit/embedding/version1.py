"""Opens the pickled modules and the exported programs of the first release."""

import dataclasses
from typing import Any

import torch
from torch import Tensor

from fbgemm_jit.embedding.hyperparameters import PREFIX
from fbgemm_jit.embedding.limits import as_stored
from fbgemm_jit.embedding.store import CacheTensors, Options, Plan
from fbgemm_jit.embedding.store.plan import read_text
from fbgemm_jit.ops.declare import own_library

_CACHE_TENSORS = len(CacheTensors._fields)


def upgrade(module: Any, table_type: Any) -> None:
    """Gives a native module its store, in place of the attributes that held those things."""
    old, buffers = module.__dict__, module._buffers
    plan, sizes = read_text(old.pop("_plan_text"))
    assert sizes is not None
    if plan.rule:
        from fbgemm_jit.optim.counter import as_today  # the built-ins load at first use

        plan = dataclasses.replace(plan, rule=as_today(plan.rule))
    options, in_host = old.pop("_host", None) or ({}, {})
    others = {"file_buffer_bytes": 0, "aligns_by_device": False}
    options = options | {name: old.pop(f"_{name}", default) for name, default in others.items()}
    if "_weights_dtype" in old:
        buffers["weights"] = buffers["weights"].view(old.pop("_weights_dtype"))
    dtype, device = module.weights.dtype, module.weights.device
    module._tables = tuple(map(table_type._from_plan, plan.tables, sizes))
    module._store = store = module._make_store(plan, sizes, Options(**options), dtype)
    for key, tensor in in_host.items():
        buffers[store.names.host[key]] = tensor.view(dtype) if key == "weights" else tensor
    for name, value in old.pop("_hyperparameter_values", {}).items():
        store.constants.values[PREFIX + name] = number = as_stored(value)
        buffers[PREFIX + name] = torch.tensor(number, dtype=torch.float64, device=device)
    if not plan.is_quantized:
        del buffers["_hyperparameter_tensor"], old["_sparse"]
        module._non_persistent_buffers_set.remove("_hyperparameter_tensor")
        module._number_keys = list(store.constants.values)
        store.constants.values["seed"] = old["_initial_seed"]
    del old["_needs_no_bags"]
    store.open_files(module)
    if store.files:
        with store.files.undone_on_failure():
            store.files.check_saved(None, old["_files"], None)
    old.pop("_files", None)


def _placed(plan: Plan, tensors: list[Tensor], in_host: int) -> tuple[list[Tensor], ...]:
    """Splits release 0.1's one list into the host's tensors, the cache's, and those of files."""
    in_host *= plan.uses_host
    end = in_host + _CACHE_TENSORS * plan.has_cache
    return tensors[:in_host], tensors[in_host:end], tensors[end:]


def _lookup(anchor: Tensor | None, weights: Tensor, states: list[Tensor], *rest: Any) -> Any:
    """Serves release 0.1's operator `embedding_lookup` by today's."""
    (numbers, step, seed), batch, (text, training) = rest[:3], rest[3:7], rest[7:]
    plan = Plan.from_text(text)
    slots = plan.rule.states if plan.rule else ()
    placed = _placed(plan, states[len(slots) :], 1 + sum(s.kind == "element" for s in slots))
    # The text has the sizes, so any lasting tensor can be the handle.
    tables = text, seed, weights, training, states[: len(slots)], [numbers], step, seed
    return torch.ops.fbgemm_jit.embedding_forward(anchor, *batch, *tables, None, *placed)


def _quantized_lookup(weights: Tensor, remapping: Tensor, *rest: Any) -> Any:
    """Serves release 0.1's operator `quantized_embedding_lookup` by today's."""
    batch, text, tensors = rest[:4], rest[4], rest[5] if rest[5:] else None
    placed = _placed(Plan.from_text(text), tensors or [], 1)
    tables: Any = text, weights, weights, False, [], [], None, None, remapping
    return torch.ops.fbgemm_jit.quantized_embedding_forward(*batch, *tables, *placed)


_BATCH = (
    "Tensor indices, Tensor offsets, Tensor? per_sample_weights, SymInt[]? batch_sizes, str plan"
)
for _function, _schema in {
    _lookup: "embedding_lookup(Tensor? anchor, Tensor weights, Tensor[] states, "
    f"Tensor hyperparameters, Tensor step, Tensor seed, {_BATCH}, bool training) "
    "-> (Tensor, Tensor)",
    _quantized_lookup: f"quantized_embedding_lookup(Tensor weights, Tensor remapping, {_BATCH}, "
    "Tensor[]? placed=None) -> Tensor",
}.items():
    own_library.impl(own_library.define(_schema), _function, "CompositeImplicitAutograd")
