"""Adds to TorchRec's optimizer checkpoints the counts that they lack, such as Adam's step.

The counts go beside "state", and not into it. TorchRec passes over other keys, but refuses a
table with more or fewer states, so checkpoints still go to and from FBGEMM. And as they belong to
no shard, they also load under another sharding.
"""

import importlib
import logging
from collections.abc import Callable, Mapping
from typing import Any

import torch.distributed as dist
from torch import Tensor

from fbgemm_jit.compat.sharded import fused_optimizers
from fbgemm_jit.embedding.updates import once_imported, wrap_method

KEY = "fused_counts"


@once_imported("torchrec.optim.keyed")
def attach_to_torchrec(keyed: Any) -> None:
    """Wraps how TorchRec's optimizers save and load."""
    wrap_method(keyed.KeyedOptimizer, "state_dict", _save)
    wrap_method(keyed.KeyedOptimizer, "load_state_dict", _load)
    planning: Any = importlib.import_module("torch.distributed.checkpoint.default_planner")
    wrap_method(planning, "create_default_local_load_plan", _plan_load)


def _counting_modules(optimizer: Any) -> dict[Any, list[str]]:
    """Gives the modules whose counts TorchRec would lose, each with the keys of its tables."""
    owners = {
        id(table): part._emb_module
        for part in fused_optimizers(optimizer)
        if getattr(getattr(part._emb_module, "_optimizer", None), "hides_counts", False)
        for table in part.params.values()
    }
    found: dict[Any, list[str]] = {}
    for key, table in optimizer.params.items() if owners else ():
        if id(table) in owners:
            found.setdefault(owners[id(table)], []).append(key)
    return found


def _counts(module: Any) -> dict[str, Tensor]:
    """Gives a module's counters by name.

    Like TorchRec's states they are no copies, so a loader may write into them.
    """
    counts = {"iter": module.iter}
    if module._optimizer.has_max_counter:  # which is the largest in this rank's shards
        rank = dist.get_rank() if dist.is_initialized() else 0
        counts[f"max_counter_{rank}"] = module.max_counter
    return counts


def _save(original: Callable[..., dict[str, Any]], optimizer: Any) -> dict[str, Any]:
    modules = _counting_modules(optimizer)
    counts = {key: _counts(module) for module, keys in modules.items() for key in keys}
    return original(optimizer) | ({KEY: counts} if counts else {})


def _load(original: Callable[..., None], optimizer: Any, state_dict: Mapping[str, Any]) -> None:
    """Wraps an optimizer's load, to restore the counts or to warn that they are missing."""
    original(optimizer, state_dict)
    for module, keys in _counting_modules(optimizer).items():
        if module.iter.is_meta:
            continue
        saved = [state_dict.get(KEY, {}).get(key, {}) for key in keys]
        for name, count in _counts(module).items():
            # A table that is new since the checkpoint has counted less than the others.
            if values := [each[name].item() for each in saved if name in each]:
                count.fill_(max(values))
        module.set_optimizer_step(int(module.iter))
        if not any(saved) and any(states[0].any() for states in module.split_optimizer_states()):
            _warn(keys)


def _warn(keys: list[str]) -> None:
    logging.getLogger("fbgemm_jit").warning(
        "the checkpoint has optimizer states, but no step for %s, which FBGEMM does not save; "
        "call set_optimizer_step(n) on the optimizer before you train",
        ", ".join(keys),
    )


def _plan_load(
    original: Callable[..., Any], state_dict: dict[str, Any], metadata: Any, *args: Any, **kw: Any
) -> Any:
    """Keeps `torch.distributed.checkpoint` from refusing a checkpoint that has no counts."""
    saved = metadata.state_dict_metadata
    wanted = {k: v for k, v in state_dict.items() if k in saved or KEY not in k.split(".")}
    if lacking := [key for key in state_dict if key not in wanted and key.endswith(".iter")]:
        _warn(lacking)
    return original(wanted, metadata, *args, **kw)
