"""Has TorchRec's checkpoints hold its virtual tables, which its own load would skip.

A table's `state_dict` gains plain tensors for each bucket, under `TABLE.bucket_3_of_8.NAME`. One
rank has all of a bucket, so any number of ranks can take their own by name. TorchRec's entries
stay, but have no true global shape, and so are kept from `torch.distributed.checkpoint`.
"""

import functools
import importlib
import re
import sys
import threading
import weakref
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from fbgemm_jit.compat.key_value.virtual import VirtualTable
from fbgemm_jit.embedding.updates import wrap_method
from fbgemm_jit.errors import InputError

_COLLECTIONS = {
    "torchrec.distributed.embeddingbag": "ShardedEmbeddingBagCollection",
    "torchrec.distributed.embedding": "ShardedEmbeddingCollection",
}
_BUCKET_KEY = re.compile(r"(.*)\.bucket_\d+_of_\d+\.\w+")
_TORCHRECS = "weight", "weight_id", "metadata", "bucket"
_COUNTERS = "step_and_seed"

# For the counters of each `state_dict`: its module, its table's position and its buckets' names.
_origins: Any = WeakIdKeyDictionary()
# Has the `entries` that this thread's load is filling.
_planned = threading.local()


def attach_to_torchrec() -> None:
    """Wraps TorchRec's collections and planners, so that checkpoints have virtual tables.

    It never imports TorchRec, which is loaded already if it is making the tables.
    """
    for path in _COLLECTIONS.keys() & sys.modules.keys():
        _wrap_collection(path)
        _wrap_planners()


@functools.cache
def _wrap_collection(path: str) -> None:
    wrap_method(getattr(sys.modules[path], _COLLECTIONS[path]), "_initialize_torch_state", _set_up)


@functools.cache
def _wrap_planners() -> None:
    planning: Any = importlib.import_module("torch.distributed.checkpoint.default_planner")
    wrap_method(planning, "create_default_local_save_plan", _plan_save)
    wrap_method(planning, "create_default_local_load_plan", _plan_load)
    loading: Any = importlib.import_module("torch.distributed.checkpoint.state_dict_loader")
    wrap_method(loading, "_load_state_dict", _load_in_place)


def _kernels(collection: Any, are_virtual: bool = True) -> Iterator[Any]:
    """Finds TorchRec's wrappers of our modules: those with virtual tables, or else all."""
    for lookup in collection._lookups:
        for kernel in getattr(lookup, "_emb_modules", ()):
            tables = getattr(getattr(kernel, "_emb_module", None), "virtual_tables", None)
            if tables or (tables is not None and not are_virtual):
                yield kernel


def _tables(collection: Any, prefix: str) -> Iterator[tuple[str, Any, VirtualTable, list[str]]]:
    """Gives each virtual table's key, its module, itself, and the names of its buckets here."""
    prefix += "embedding_bags" if hasattr(collection, "embedding_bags") else "embeddings"
    for kernel in _kernels(collection):
        module = kernel._emb_module
        for table, config in zip(
            module.virtual_tables, kernel.config.embedding_tables, strict=True
        ):
            buckets = [f"bucket_{n}_of_{config.total_num_buckets}" for n in table.buckets]
            yield f"{prefix}.{config.name}", module, table, buckets


def _set_up(original: Callable[..., None], collection: Any, skip_registering: bool = False) -> None:
    """Wraps how a sharded collection prepares its `state_dict`, and adds the hooks below."""
    if hasattr(collection._env, "replica_pg") and any(_kernels(collection, are_virtual=False)):
        raise NotImplementedError(
            "DMPCollection would never average the replicas of key-value tables; use "
            "DistributedModelParallel, or the fused kernel"
        )
    for kernel in (kernels := list(_kernels(collection))):
        # TorchRec's copies of the states have no rows, and the buckets have the true ones. The step
        # stays, since torch can take a checkpoint with no tensor for one of an older format.
        state, step = kernel.fused_optimizer.state, kernel._emb_module.tables.step
        state.update({table: {"step": step} for table in state})
    if is_hooked := kernels and not skip_registering:
        collection._register_load_state_dict_pre_hook(_load, with_module=True)  # before TorchRec's
    original(collection, skip_registering)
    if is_hooked:
        collection.register_state_dict_pre_hook(_forget_copies)
        collection._register_state_dict_hook(_save)


def _forget_copies(collection: Any, *_: object) -> None:
    """Drops TorchRec's copies of the rows, which would outlast a load or an eviction."""
    for kernel in _kernels(collection):
        kernel._split_weights_res = None


def _save(collection: Any, destination: dict[str, Any], prefix: str, _: object) -> None:
    """Adds each virtual table's buckets and counters to a `state_dict`."""
    for key, module, table, buckets in _tables(collection, prefix):
        whole = {n: destination[f"{key}.{n}"].local_shards()[0].tensor.data for n in _TORCHRECS}
        sizes = whole.pop("bucket").flatten().tolist()
        for name, tensor in (whole | table.optimizer_state(whole["weight_id"][:, 0])).items():
            for bucket, part in zip(buckets, tensor.split(sizes), strict=True):
                destination[f"{key}.{bucket}.{name}"] = part
        counters = torch.stack([table.tables.step, table.tables.seed])
        destination[f"{key}.{_COUNTERS}"] = counters
        _origins[counters] = weakref.ref(module), table.position, buckets
    _forget_copies(collection)


def _load(collection: Any, state_dict: dict[str, Any], prefix: str, *others: Any) -> None:
    """Takes the virtual tables out of a checkpoint, and loads them once all are checked."""
    loads, missing_keys = [], others[2]
    for key, _, table, buckets in _tables(collection, prefix):
        names = [name for name in state_dict if key in (_table_of(name), name.rpartition(".")[0])]
        if names:
            loads.append(_read(state_dict, key, table, buckets))
        else:  # which only `strict=False` allows, as for any other table
            missing_keys.append(f"{key}.{_COUNTERS}")
        for name in names:
            del state_dict[name]
        state_dict[f"{key}.weight"] = None  # TorchRec insists on the key, only to delete it
    for load in loads:
        load()


def _read(
    entries: Mapping[str, Any], key: str, table: VirtualTable, buckets: list[str]
) -> Callable[[], None]:
    """Checks a table's entries. The result replaces all that the table has by them."""
    saved: dict[str, dict[str, Tensor]] = {f"{key}.{bucket}": {} for bucket in buckets}
    for name, tensor in entries.items():
        bucket, _, field = name.rpartition(".")
        saved.get(bucket, {})[field] = tensor
    counters: Any = entries.get(f"{key}.{_COUNTERS}")
    for bucket, fields in saved.items():
        if not fields or counters is None:
            raise InputError(
                f"the checkpoint lacks {f'{key}.{_COUNTERS}' if fields else bucket}. A virtual "
                "table loads from all of this rank's entries, with the same total_num_buckets; to "
                "change the number of ranks, save and load through torch.distributed.checkpoint"
            )
        table.check(fields, bucket)

    def load() -> None:
        old = table.keys()
        for fields in saved.values():
            table.write(fields)
        new = torch.cat([fields["weight_id"][:, 0].cpu() for fields in saved.values()])
        table.tables.evict(table.position, old[~torch.isin(old, new)])
        table.tables.step.copy_(counters[0])
        table.tables.seed = counters[1].to("cpu", copy=True)

    return load


def _table_of(key: str) -> str | None:
    """Gives the table's key, if this is an entry of one of its buckets."""
    found = _BUCKET_KEY.fullmatch(key)
    return found and found[1]


def _without_torchrecs(state_dict: Mapping[str, Any]) -> dict[str, Any]:
    tables = {_table_of(key) for key in state_dict} - {None}
    hidden = {f"{table}.{name}" for table in tables for name in _TORCHRECS}
    return {key: value for key, value in state_dict.items() if key not in hidden}


def _with_origin(entries: Mapping[str, Any]) -> Iterator[tuple[str, VirtualTable, list[str]]]:
    """Gives the key, the table and the buckets of each that `_save` has put into these entries."""
    for key, counters in entries.items():
        if isinstance(counters, Tensor) and counters in _origins:
            reference, t, buckets = _origins[counters]
            if module := reference():
                yield key.removesuffix(f".{_COUNTERS}"), module.virtual_tables[t], buckets


def _plan_save(original: Callable[..., Any], state_dict: Any, *args: Any, **options: Any) -> Any:
    """Leaves TorchRec's own entries out of a save, and refuses buckets that are out of date."""
    # Training may go on beside a save in the background.
    if threading.current_thread() is threading.main_thread():
        for key, table, _ in _with_origin(state_dict):
            if state_dict[f"{key}.{_COUNTERS}"][0] != table.tables.step:
                raise InputError(
                    f"{key} has trained since this state_dict copied its rows; call state_dict() "
                    "anew for each checkpoint"
                )
    return original(_without_torchrecs(state_dict), *args, **options)


def _plan_load(
    original: Callable[..., Any], state_dict: Any, metadata: Any, *args: Any, **options: Any
) -> Any:
    """Gives each bucket the room for its saved rows."""
    entries, saved = _without_torchrecs(state_dict), metadata.state_dict_metadata
    found = {key: value for key, value in entries.items() if key in saved}
    for key in filter(_table_of, found):
        found[key].set_(found[key].new_zeros(saved[key].size[0], *found[key].shape[1:]))
    _planned.entries = found
    return original(entries, metadata, *args, **options)


def _load_in_place(original: Callable[..., None], *args: Any, **options: Any) -> None:
    """Wraps `torch.distributed.checkpoint`'s load, to put the buckets into their tables.

    Ordinary tables load in place, so a program need not go on to `load_state_dict`.
    """
    try:
        original(*args, **options)
    finally:
        entries = vars(_planned).pop("entries", {})
    for load in [_read(entries, *origin) for origin in _with_origin(entries)]:
        load()
