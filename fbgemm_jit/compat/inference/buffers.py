"""Gives the n-bit module the buffers that FBGEMM has for a cache."""

from typing import Any

import torch

from fbgemm_jit.compat.assertions import expect
from fbgemm_jit.compat.common import cache
from fbgemm_jit.compat.configs.caches import CacheAlgorithm
from fbgemm_jit.compat.configs.enums import EmbeddingLocation
from fbgemm_jit.embedding.store import CacheTensors

# What FBGEMM has about a cache besides the cache itself.
BOOKKEEPING = "cache_hash_size_cumsum", "cache_index_table_map", "lxu_cache_miss_timestamp"


def add_cache(module: Any, cache_load_factor: float) -> None:
    """Decides whether the module has a cache, and gives it the buffers of an empty one."""
    is_needed = not module.use_cpu and any(
        spec[1] and spec[4] == EmbeddingLocation.MANAGED_CACHING for spec in module.embedding_specs
    )
    if is_needed:
        expect(module.cache_assoc != 64, "cache_assoc=64 is for AMD's GPUs; use 1 or 32")
        if not isinstance(module.cache_algorithm, CacheAlgorithm):
            raise ValueError(f"{module.cache_algorithm!r} is no CacheAlgorithm")
        expect(cache_load_factor > 0, "cache_load_factor must be above 0")
    module.cache_load_factor, module._has_cache = cache_load_factor, is_needed
    module.max_D_cache = module.total_cache_hash_size = 0
    module.register_buffer("lxu_cache_weights", module._new_bytes(0).view(0, 0))
    for name in (*BOOKKEEPING[:2], *cache.BUFFERS[1:], BOOKKEEPING[2]):
        is_saved = is_needed and (name != BOOKKEEPING[2] or module.cache_assoc == 1)
        module.register_buffer(name, module._integers([0]), persistent=is_saved)
    module.register_buffer("cache_miss_counter", module._integers([0] * 4), persistent=is_needed)


def number_cache(module: Any, held: CacheTensors) -> None:
    """Shows how a new cache numbers its rows, which FBGEMM's operators need to know."""
    layout, device = module._store.layout(torch.uint8), held.tags.device
    module.max_D_cache, module.total_cache_hash_size = held.slots.shape[1], len(held.entries)
    module.cache_hash_size_cumsum = torch.tensor(cache.first_rows(layout), device=device)
    module.cache_index_table_map = cache.owners_of_rows(layout, device)
    if module.cache_assoc == 1:
        module.lxu_cache_miss_timestamp = torch.zeros_like(held.tags)
