"""Reads the operands of quantized tables that are placed.

They are the rows in host memory, then the cache's tensors, then the rows of each file. Those that
are not used are left out.
"""

import contextlib
import weakref
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from fbgemm_jit.embedding.arguments import address_of
from fbgemm_jit.embedding.placed import cache
from fbgemm_jit.embedding.placed.homes import Bases, FileHome, host_address
from fbgemm_jit.embedding.quantized.plan import ServingPlan
from fbgemm_jit.errors import InputError

_CACHE_TENSORS = len(cache.CacheTensors._fields)
# For each cache, the write counts of its slots and its tags after the last turn.
_seen: "weakref.WeakKeyDictionary[torch.UntypedStorage, tuple[int, int]]" = (
    weakref.WeakKeyDictionary()
)


def checked_bases(plan: ServingPlan, weights: Tensor, operands: Sequence[Tensor]) -> Bases:
    """Without those of the cache."""
    first_file = plan.uses_host + plan.has_cache * _CACHE_TENSORS
    count, device = first_file + len(plan.file_bytes), weights.device
    if len(operands) != count:
        raise InputError(f"these tables take {count} placed tensors, not {len(operands)}")
    if plan.has_files and not weights.is_cpu:
        raise InputError(f"a table with a path needs the CPU, not {device}")
    if plan.has_cache and any(each.device != device for each in operands[1:first_file]):
        raise InputError(f"the cache is not on {device}, as the tables are")
    on_device, on_host = address_of(weights, "weights", torch.uint8, plan.first_bytes[-1]), 0
    if plan.uses_host:
        on_host = host_address(operands[0], "host rows", torch.uint8, plan.host_bytes, device)
    files = [
        FileHome((address_of(rows, "rows in a file", torch.uint8, size, device),) if size else ())
        for rows, size in zip(operands[first_file:], plan.file_bytes, strict=True)
    ]
    return Bases(((on_device, on_host),), files=tuple(files))


@contextlib.contextmanager
def turn(plan: ServingPlan, operands: Sequence[Tensor]) -> Iterator[cache.Cache]:
    """The cache is read-only, so it is emptied whenever it might differ from the tables."""
    home, tensors = operands[0], cache.CacheTensors(*operands[1 : 1 + _CACHE_TENSORS])
    key = tensors.entries.untyped_storage()
    with cache.turn(plan, home, tensors) as rows:
        # It may have been loaded or copied; and torch counts no writes to an inference tensor.
        if _seen.get(key) != tensors.writes or home.is_inference():
            with torch.inference_mode():
                rows.discard()
            _seen[key] = tensors.writes
        yield rows
