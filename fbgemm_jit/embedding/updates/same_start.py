"""Gives all ranks of a DistributedDataParallel the first one's tables, keys and files."""

import zlib
from typing import Any

import torch
from torch import nn

from fbgemm_jit.embedding.store import tensor_of
from fbgemm_jit.embedding.updates.ranks import broadcast, gather
from fbgemm_jit.errors import InputError


def start_alike(updater: Any, group: Any) -> None:
    """Gives all ranks the first one's tables, as DDP does with parameters."""
    if group.size() == 1:
        return
    module, store, device = updater.module(), updater.store, updater.anchor.device
    store.flush_cache(module, empties=True)
    buffers = (name for name, buffer in module._buffers.items() if buffer is not None)
    names = {*buffers, *store.names.host.values(), *store.names.device.values()}
    tensors = [tensor_of(module, name) for name in sorted(names - {*store.names.cache})]
    forms = (
        [table.keys or size for table, size in zip(store.plan.tables, store.sizes, strict=True)],
        sorted(store.plan.frozen),
        [(table.region, bool(table.path)) for table in store.plan.tables],
        [(tensor.shape, tensor.dtype) for tensor in tensors],
    )
    found = gather(torch.tensor([zlib.crc32(repr(forms).encode())], device=device), group)
    if (found != found[0]).any():
        raise InputError(
            "the ranks' fused tables differ in size, dtype, placement, optimizer or freezing"
        )
    if store.files:
        _start_files_alike(store, module, group)
    for tensor in tensors:
        broadcast(tensor, device, group)
    if store.keyed:
        _start_keys_alike(store.keyed, device, group)
    store.constants.read_all(module)


def _start_keys_alike(keyed: Any, device: torch.device, group: Any) -> None:
    for t in keyed.in_memory:
        entries = keyed.save(t)
        lengths = torch.tensor([len(tensor) for tensor in entries.values()], device="cpu")
        broadcast(lengths, device, group)
        for (name, own), length in zip(list(entries.items()), lengths.tolist(), strict=True):
            entries[name] = own if len(own) == length else own.new_empty(length, *own.shape[1:])
            broadcast(entries[name], device, group)
        keyed.replace({t: keyed.loaded(t, entries, f"table {t} of the first rank")})


def _start_files_alike(store: Any, module: nn.Module, group: Any) -> None:
    """Gives all ranks the first one's table files.

    Files are large, so one is sent only if some rank may have written to it by hand.
    """
    files, cpu = store.files, torch.device("cpu")
    own = [
        [file.was_lent, files.committer.seed, *now[:3], 0 if now.origin else file.file.identity]
        for file in files.tables.values()
        for now in [file.progress.now]
    ]
    found = gather(torch.tensor(own, device=cpu).flatten(), group).view(group.size(), len(own), -1)
    are_sent = found[:, :, 0].any(0)
    if (found != found[0])[:, ~are_sent, 2:].any():
        raise InputError(
            "the ranks' table files differ in their seed, steps or run; make them with one `seed`, "
            "or give each rank a copy of the same files"
        )
    files.committer.seed, parts = int(found[0, 0, 1]), store.layout(files.dtype).parts
    if files.keyed:
        _start_keyed_files_alike(store, are_sent.tolist(), group)
    for (t, file), is_sent, first in zip(files.tables.items(), are_sent, found[0], strict=True):
        if is_sent:
            for key in (key for key in parts if parts[key][t].region == "file"):
                broadcast(store.view(module, key, t), cpu, group)
            step, mark, _ = marks = first[2:5].tolist()
            files.committer.amend(file, marks if mark else files.committer.fresh_marks(file, step))


def _start_keyed_files_alike(store: Any, were_written: list[bool], group: Any) -> None:
    """Gives all ranks the first one's keyed files.

    Lookups leave no mark on a file, so its keys, ages and counts are compared too.
    """
    keyed, files, cpu = store.keyed, store.files, torch.device("cpu")
    keyed.tick = int(gather(torch.tensor([keyed.tick], device=cpu), group)[0])
    for (t, file), was_written in zip(files.tables.items(), were_written, strict=True):
        if t in files.keyed:
            own = torch.tensor([file.table.progress.used, file.checksum()], device=cpu)
            found = gather(own, group)
            if was_written or (found != found[0]).any():
                used, is_first = int(found[0, 0]), group.rank() == 0
                keyed.overwrite_file(t, used, lambda _, to: broadcast(to, cpu, group), is_first)
