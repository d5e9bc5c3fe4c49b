"""Gives FBGEMM's split module the buffers that TorchRec and its checkpoints expect."""

import functools
from typing import Any

import torch
from torch import Tensor, nn

from fbgemm_jit.compat.assertions import expect
from fbgemm_jit.compat.common import cache
from fbgemm_jit.compat.configs.caches import UVMCacheStatsIndex
from fbgemm_jit.compat.configs.enums import EmbeddingLocation, RecordCacheMetrics, SplitState
from fbgemm_jit.compat.configs.row_types import SparseType
from fbgemm_jit.compat.training.optimizer import FusedOptimizer
from fbgemm_jit.compat.training.rules import PREFIXES
from fbgemm_jit.compat.training.split_state import Spec, apply_split_helper, construct_split_state
from fbgemm_jit.embedding.store import Layout


def apply_split(
    module: Any,
    split: SplitState,
    prefix: str,
    dtype: torch.dtype,
    enforce_hbm: bool = False,
    make_dev_param: bool = False,
    dev_reshape: tuple[int, ...] | None = None,
    uvm_host_mapped: bool = False,
    preallocated_host_buffer: Tensor | None = None,
) -> None:
    """Calls `apply_split_helper` as FBGEMM does, since programs replace either of the two."""
    options: dict[str, Any] = {"uvm_host_mapped": uvm_host_mapped}
    # A replacement that was written for an older FBGEMM does not know the other two.
    if module.use_mtia and not module.is_qr_tbe:
        options["make_persistent"] = True
    if preallocated_host_buffer is not None:
        options["preallocated_host_buffer"] = preallocated_host_buffer
    arguments: tuple[Any, ...] = (
        *(module.register_buffer, functools.partial(setattr, module)),
        *(module.current_device, module.use_cpu, module.feature_table_map, split, prefix, dtype),
        *(enforce_hbm, make_dev_param, dev_reshape, []),
    )
    apply_split_helper(*arguments, **options)


def add_tables(
    module: Any,
    optimizer: FusedOptimizer,
    specs: list[Spec],
    precision: SparseType,
    preallocated: dict[str, Tensor],
) -> None:
    """Adds the rows and the optimizer's states, and stand-ins for the states that it lacks."""
    store, prefixes = module._store, ["weights", *(s.prefix for s in optimizer.split_states)]
    expect(
        preallocated.keys() <= set(prefixes), f"preallocated_host_buffers may name only {prefixes}"
    )

    def add(prefix: str, dtype: torch.dtype, rowwise: bool, **options: Any) -> None:
        module._apply_split(
            construct_split_state(specs, rowwise, prefix == "weights", **options),
            prefix=prefix,
            dtype=dtype,
            enforce_hbm=store.options.enforce_hbm,
            uvm_host_mapped=store.options.host_memory == "mapped",
            preallocated_host_buffer=preallocated.get(prefix),
        )

    add("weights", precision.as_dtype(), False, precision=precision)
    if optimizer.rule is None:
        rows = store.weights(module).detach().view(-1, module.max_D)
        setattr(module, store.names.device["weights"], nn.Parameter(rows))
    for _, scope, prefix, _, dtype in optimizer.states:
        if scope == "shared":
            module.add_buffer(prefix, [0], dtype)
        else:
            is_moved = store.plan.states_in_host and scope == "element"
            place = EmbeddingLocation.MANAGED if is_moved else None
            add(prefix, dtype, scope == "row", placement=place)
    for prefix in sorted(set(PREFIXES.values()) - set(prefixes)):
        for suffix in ("dev", "host", "uvm", "placements", "offsets"):
            module.add_buffer(f"{prefix}_{suffix}", [0], persistent=False)
    module.add_buffer("max_counter", [1], torch.float32, persistent=optimizer.has_counter)
    module.add_buffer("iter", [0], persistent=optimizer.saves_step)


def add_cache(
    module: Any, layout: Layout, precision: SparseType, metrics: RecordCacheMetrics, gathers: object
) -> None:
    """Adds what FBGEMM has for a cache. The store fills in the cache itself, if there is one."""
    plan, device = layout.plan, module.current_device

    def add(name: str, *shape: int, dtype: torch.dtype = torch.int64, saved: object = 0) -> None:
        module.register_buffer(name, torch.zeros(shape, dtype=dtype, device=device), bool(saved))

    stats = len(UVMCacheStatsIndex) if gathers else 1
    rows = torch.float16 if precision in (SparseType.FP16, SparseType.NFP8) else torch.float32
    add("table_wise_cache_miss", len(plan.features) * metrics.record_tablewise_cache_miss, saved=1)
    add("uvm_cache_stats", stats, saved=gathers)
    add("local_uvm_cache_stats", stats, dtype=torch.int32, saved=gathers)
    add("lxu_cache_weights", 0, 0, dtype=rows, saved=True)
    numbering = "cache_hash_size_cumsum", "total_cache_hash_size", "cache_index_table_map"
    for name in (*numbering, *cache.BUFFERS[1:]):
        add(name, 1, saved=plan.has_cache)
    add("cache_miss_counter", 2, saved=plan.has_cache)
    add("lxu_cache_locking_counter", 0, 0, dtype=torch.int32, saved=plan.has_cache)
    add("res_indices", 0)
    add("res_weights", 0, 0, dtype=rows)
    for name in ("res_identities", "res_runtime_meta"):
        add(name, 0, 1)
    for name in ("res_count", "res_copy_done"):
        add(name, 1, dtype=torch.int32)
    nowhere = torch.zeros(0, dtype=torch.int32, device=device)
    module.lxu_cache_locations = module.lxu_cache_locations_empty = nowhere
    module.max_D_cache = max((t.dim for t in plan.tables if t.placement == "cached"), default=0)
    if plan.has_cache:
        module.add_buffer("cache_hash_size_cumsum", cache.first_rows(layout))
        module.cache_index_table_map = cache.owners_of_rows(layout, device)
        del module.total_cache_hash_size
        module.total_cache_hash_size = layout.first_cached_rows[-1]
