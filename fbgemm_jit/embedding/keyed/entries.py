"""Puts a module's keyed tables into its checkpoint, and takes them out of one.

The module has an empty buffer under each entry's key, since loaders look for an attribute there.
"""

from collections.abc import Callable, Mapping, MutableMapping
from typing import Any

import torch
from torch import Tensor, nn

from fbgemm_jit.embedding.keyed.access import refuse_while_waiting
from fbgemm_jit.embedding.store import Store
from fbgemm_jit.embedding.store.keyed_saving import entry_keys
from fbgemm_jit.errors import InputError


def add_placeholders(store: Store, module: nn.Module) -> None:
    """Gives the module an empty buffer under each key of its keyed tables' entries."""
    for t in (t for t, table in enumerate(store.plan.tables) if table.keys):
        for key in entry_keys(store.plan, t).values():
            module.register_buffer(key, store.weights(module).new_empty(0, dtype=torch.int64))


def save(store: Store, destination: MutableMapping[str, Any], prefix: str) -> None:
    """Adds copies of the keyed tables that are in memory to a checkpoint."""
    if keyed := store.keyed:
        device = "meta" if keyed.device.type == "meta" else "cpu"
        for t in keyed.in_memory:
            # A write to these copies, as by an average in place, would be lost. This refuses it.
            with torch.inference_mode():
                keys, saved = entry_keys(store.plan, t), keyed.save(t).items()
            destination.update({prefix + keys[name]: value.to(device) for name, value in saved})


def read(
    store: Store,
    module: nn.Module,
    entries: MutableMapping[str, Any],
    prefix: str,
    may_be_shard: bool = False,
) -> Callable[[], None]:
    """Checks the tables' entries, and leaves placeholders there. The result puts the tables in.

    What a shard has of a table is kept until the rest has come.
    """
    if not (keyed := store.keyed):
        return lambda: None
    tables, pieces = {}, {}
    stays_on_meta = keyed.device.type == "meta" and "weights" not in entries
    for t in keyed.positions:
        keys = entry_keys(store.plan, t)
        given = {name: entries[key] for name, key in keys.items() if key in entries}
        entries.update({keys[name]: module._buffers[keys[name]] for name in given})
        if may_be_shard:  # whose gaps set_model_state_dict fills with the module's own buffers
            given = {name: v for name, v in given.items() if v is not module._buffers[keys[name]]}
        saved = keyed.pieces.get(t, {}) | given
        if all(isinstance(value, Tensor) and value.is_meta for value in saved.values()):
            continue
        if may_be_shard and (len(saved) < len(keys) or stays_on_meta):
            pieces[t] = saved
        elif not _names_a_file(store, t, saved):
            refuse_while_waiting(store, "load_state_dict")
            owner = f"{store.plan.describe_table(t)} in the checkpoint's {prefix}keyed_{t}_*"
            tables[t] = keyed.loaded(t, saved, owner)

    def finish() -> None:
        keyed.pieces = pieces
        if tables:
            keyed.replace(tables)

    return finish


def take_assigned(store: Store, module: nn.Module) -> None:
    """Loads the tables whose entries some loader has put in the place of the placeholders."""
    if not (keyed := store.keyed):
        return
    for t, saved in keyed.pieces.items():
        lacking = [key for name, key in entry_keys(store.plan, t).items() if name not in saved]
        if not _names_a_file(store, t, saved):
            raise InputError(
                f"{store.plan.describe_table(t)} was loaded without {lacking or ['weights']}; load "
                "the whole checkpoint, or in a new module take its rows with warm_start()"
            )
    keyed.pieces = {}
    for t in keyed.positions:
        keys = entry_keys(store.plan, t)
        if any(getattr(module, key).numel() for key in keys.values()):
            read(store, module, {key: getattr(module, key) for key in keys.values()}, "")()
    add_placeholders(store, module)


def _names_a_file(store: Store, table: int, saved: Mapping[str, Any]) -> bool:
    """Whether the entries are those of a table in a file, which are only the placeholders."""
    is_empty = all(isinstance(value, Tensor) and not value.numel() for value in saved.values())
    return is_empty and bool(store.plan.tables[table].path)
