"""Puts a module's keyed tables into its checkpoint, and takes them out of one.

The module has an empty buffer under each entry's key, since loaders look for an attribute there.
"""

from collections.abc import Callable, MutableMapping
from typing import Any

import torch
from torch import Tensor, nn

from fbgemm_jit.embedding.keyed.access import refuse_while_waiting
from fbgemm_jit.embedding.store import Store
from fbgemm_jit.embedding.store.keyed import entry_keys


def add_placeholders(store: Store, module: nn.Module) -> None:
    for t in (t for t, table in enumerate(store.plan.tables) if table.keys):
        for key in entry_keys(store.plan, t).values():
            module.register_buffer(key, store.weights(module).new_empty(0, dtype=torch.int64))


def save(store: Store, destination: MutableMapping[str, Any], prefix: str) -> None:
    if keyed := store.keyed:
        for t in keyed.in_memory:
            keys = entry_keys(store.plan, t)
            destination.update({prefix + keys[name]: v for name, v in keyed.save(t).items()})


def read(
    store: Store, module: nn.Module, entries: MutableMapping[str, Any], prefix: str
) -> Callable[[], None]:
    """Checks the tables' entries, and leaves placeholders there. The result puts the tables in."""
    keyed, tables = store.keyed, {}
    for t in keyed.positions if keyed else ():
        keys = entry_keys(store.plan, t)
        saved = {name: entries[key] for name, key in keys.items() if key in entries}
        is_real = any(not (isinstance(v, Tensor) and v.is_meta) for v in saved.values())
        # The checkpoint of a table in a file has only the placeholders.
        is_empty = all(isinstance(v, Tensor) and not v.numel() for v in saved.values())
        if keyed and is_real and not (is_empty and store.plan.tables[t].path):
            refuse_while_waiting(store, "load_state_dict")
            owner = f"{store.plan.describe_table(t)} in the checkpoint's {prefix}keyed_{t}_*"
            tables[t] = keyed.loaded(t, saved, owner)
        entries.update({keys[name]: module._buffers[keys[name]] for name in saved})
    return lambda: keyed.replace(tables) if keyed and tables else None


def take_assigned(store: Store, module: nn.Module) -> None:
    """Loads the tables whose entries some loader has put in the place of the placeholders."""
    for t in store.keyed.positions if store.keyed else ():
        keys = entry_keys(store.plan, t)
        if any(getattr(module, key).numel() for key in keys.values()):
            read(store, module, {key: getattr(module, key) for key in keys.values()}, "")()
    add_placeholders(store, module)
