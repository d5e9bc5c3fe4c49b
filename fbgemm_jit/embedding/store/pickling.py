"""How a store is pickled and copied: as plain data, so that no class of it is part of a format."""

import dataclasses
from typing import Any

import torch
from torch import Tensor, nn

from fbgemm_jit.embedding.store.options import Names, Options
from fbgemm_jit.embedding.store.plan import Plan
from fbgemm_jit.embedding.store.store import Store
from fbgemm_jit.embedding.store.tensors import tensor_of
from fbgemm_jit.runtime import host_memory
from fbgemm_jit.runtime.backends import backend_of


def pack(store: Store, module: nn.Module, state: dict[str, Any]) -> dict[str, Any]:
    """Turns a copy of the module's `__dict__` into its pickled state. The cache is left out."""
    store.flush_cache(module)
    weights, float8 = store.weights(module), {}
    if store.plan.uses_host:
        backend_of(weights).wait(weights.device)
    state |= {"_buffers": module._buffers.copy(), "_parameters": module._parameters.copy()}
    state["_buffers"].update(dict.fromkeys(store.names.cache))
    for group in (state, state["_buffers"], state["_parameters"]):
        for name, tensor in group.items():
            if name in store.names.host.values() and host_memory.allocation_of(tensor):
                # As a GPU's tensor, it would be copied into the GPU's memory.
                group[name] = tensor = host_memory.as_cpu(tensor)
            if isinstance(tensor, Tensor) and tensor.dtype is torch.float8_e4m3fn:
                # Plain pickle cannot load such a tensor's storage.
                group[name], float8[name] = tensor.detach().view(torch.uint8), tensor.requires_grad
    state["_store"] = {
        "plan": store.text,
        "sizes": store.sizes,
        "names": store.names._asdict(),
        "options": dataclasses.asdict(store.options),
        "constants": store.constants.read_all(module),
        "version": store.version.lend(),
        "file_steps": store.files and store.files.steps,
        "file_identities": store.files and store.files.identities,
        "float8": float8,
        "keyed": {t: _packed(store.keyed.save(t)) for t in store.keyed.in_memory}
        if store.keyed
        else {},
    }
    return state


def unpack(saved: dict[str, Any], module: nn.Module) -> Store:
    """Makes the store of a module whose other state is back, and opens its files."""
    for name, requires_grad in saved["float8"].items():
        rows = tensor_of(module, name).view(torch.float8_e4m3fn)
        if name in module._parameters:
            module._parameters[name] = nn.Parameter(rows, requires_grad)
        else:
            setattr(module, name, rows)
    names, options = Names(**saved["names"]), Options(**saved["options"])
    store = Store(Plan.from_text(saved["plan"]), saved["sizes"], names, options)
    if saved["version"].is_shared():
        store.version.lend(saved["version"])
    store.constants.values = dict(saved["constants"])
    if store.plan.has_cache:
        store.share_cache(module)
    store.open_files(module)
    store.follow_with_keyed(weights := store.weights(module))
    for t, entries in saved["keyed"].items() if store.keyed else ():
        assert store.keyed is not None
        entries = entries | {"weights": entries["weights"].view(weights.dtype)}
        store.keyed.replace({t: store.keyed.loaded(t, entries, store.plan.describe_table(t))})
    if store.files:
        with store.files.undone_on_failure():
            store.files.check_saved(None, saved["file_steps"], saved["file_identities"])
    return store


def _packed(entries: dict[str, Tensor]) -> dict[str, Tensor]:
    """Gives a keyed table's entries with 8-bit rows as bytes, which plain pickle can load."""
    rows = entries["weights"]
    return entries | {"weights": rows.view(torch.uint8) if rows.itemsize == 1 else rows}
