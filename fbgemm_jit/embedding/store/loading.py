"""How a checkpoint is loaded into a store: every entry is checked before any tensor changes."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from fbgemm_jit.embedding.store.formats import dtype_name
from fbgemm_jit.embedding.store.store import Store
from fbgemm_jit.embedding.store.tensors import is_plain, made_usable, tensor_of
from fbgemm_jit.errors import InputError
from fbgemm_jit.runtime.memory import checked_address

# A module's entries in a checkpoint, without their prefix.
Entries = dict[str, Any]


def check_entries(
    store: Store,
    entries: Entries,
    prefix: str,
    ours: Mapping[str, Tensor],
    assign: bool,
    is_on_meta: bool = False,
) -> None:
    """Refuses entries that cannot be copied into these tensors, or take their place."""
    rows = store.names.device["weights"], store.names.host.get("weights")
    for key in (key for key in ours if key in entries):
        saved, own, owner = entries[key], ours[key], f"the checkpoint's {prefix + key}"
        if not isinstance(saved, Tensor):
            raise InputError(f"{owner} must be a tensor, not {type(saved).__name__}")
        if saved.shape != own.shape:
            raise InputError(
                f"{owner} has shape {list(saved.shape)}, not {list(own.shape)}: it is for "
                "other tables or another optimizer, or only one of the two has uint8 rows"
            )
        if is_plain(saved) or (saved.is_meta and not (assign or is_on_meta)):
            checked_address(saved, owner)
        has_bytes = key in rows and torch.uint8 in (saved.dtype, own.dtype)
        if saved.dtype == own.dtype or not (assign or has_bytes or key == "remapping"):
            continue
        if has_bytes or key not in (*rows, *store.names.like_rows):
            raise InputError(f"{owner} must be {own.dtype}, not {saved.dtype}")
        store.plan.check_row_dtype(saved.dtype, owner)
        if key == "anchor":
            dtype_name(saved.dtype, owner)


def as_entry(tensor: Tensor, assign: bool) -> Tensor:
    """Gives a checked entry as torch has to get it."""
    if not assign:  # torch's `copy_` between float32 and float16 ignores a lazy negation
        return tensor.resolve_neg()
    # A parameter would turn a buffer into one.
    with torch.inference_mode(False):
        return made_usable(tensor.detach(), tensor.device)


def take_cache(store: Store, module: nn.Module, entries: Entries, prefix: str) -> dict[str, Tensor]:
    """Takes the tensors of FBGEMM's cache out of a checkpoint, and leaves the module's own there.

    A saved cache may have any size. It is given back if it may be newer than the tables.
    """
    saved = {name: entries[name] for name in store.names.cache if name in entries}
    entries.update({name: tensor_of(module, name) for name in saved})
    if store.plan.is_quantized or not saved or store.names.host["weights"] not in entries:
        return {}
    slots_name, tags_name, _ = store.names.cache
    slots, tags = saved.get(slots_name), saved.get(tags_name)
    if tags is None or not is_plain(tags) or not (tags >= 0).any():
        return {}
    layout = store.layout(store.weights(module).dtype)
    shape = [tags.numel(), layout.widest_cached_row]
    if slots is None or not is_plain(slots) or list(slots.shape) != shape:
        raise InputError(
            f"the checkpoint has rows in its cache, so its {prefix + slots_name} must be a tensor "
            f"of shape {shape}"
        )
    if tags.max() >= layout.first_cached_rows[-1]:
        raise InputError(
            f"the checkpoint's {prefix + tags_name} names rows that are not cached here"
        )
    return {slots_name: slots.resolve_neg(), tags_name: tags.resolve_neg()}
