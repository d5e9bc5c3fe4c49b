"""Guards rows that FSDP2 has divided among ranks. What it gathers for a call is only a copy."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from torch import nn

from fbgemm_jit.errors import InputError


def is_divided(tensor: object) -> bool:
    """Whether a tensor is a DTensor.

    It goes by name, since the class is slow to import, and has moved between releases of torch.
    """
    return type(tensor).__name__ == "DTensor"


def check_view(weights: object, writes: bool) -> None:
    """Refuses a view of sharded rows that would be written to, or would lack some."""
    if writes:
        raise InputError(
            "FSDP has sharded these tables, so a write to a view of one would be lost; write with "
            "warm_start({name: rows}) on all ranks, and read with table_values after unshard()"
        )
    if is_divided(weights):
        raise InputError(
            "FSDP has sharded these tables, so this rank lacks some of their rows; first call "
            "unshard() on all ranks, on the module that was given to fully_shard"
        )


@contextlib.contextmanager
def gathered(module: Any) -> Iterator[None]:
    """Lets all ranks write to whole tables, and then shares out those of the first."""
    store = module._store
    if not store.is_sharded:
        yield
        return
    shards = module._parameters["weights"]
    if not is_divided(shards):
        raise InputError(
            "FSDP holds a gathered copy of these tables, so a write would be lost; first call "
            "reshard() on all ranks, on the module that was given to fully_shard"
        )
    with torch.no_grad():
        whole = shards.full_tensor()
        module._parameters["weights"], store.is_sharded = nn.Parameter(whole), False
        try:
            yield
        finally:
            module._parameters["weights"], store.is_sharded = shards, True
        alike = type(shards).from_local(whole, shards.device_mesh, run_check=True)
        shards.copy_(alike.redistribute(placements=shards.placements))
