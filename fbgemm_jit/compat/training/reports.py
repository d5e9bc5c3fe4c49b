"""Tells the stats reporter and the input multiplexer of FBGEMM's split module about its calls."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from fbgemm_jit.compat.common import cache
from fbgemm_jit.compat.configs.caches import UVMCacheStatsIndex
from fbgemm_jit.compat.training.monitoring import TBEInfo, TBEInputInfo

_REPORTED = (
    ["weights_dev", "weights_host", "weights_uvm"],
    [f"momentum{number}_{place}" for number in (1, 2) for place in ("dev", "host", "uvm")],
    ["lxu_cache_weights"],
    ["cache_index_table_map", "lxu_cache_locking_counter", "entries", *cache.BUFFERS[1:]],
)


def describe_tables(
    uuid: str,
    shapes: Sequence[tuple[int, int]],
    features: list[int],
    names: list[str] | None,
    shards: list[tuple[int, int, int, int]] | None,
) -> TBEInfo:
    """Describes a module's tables for its input multiplexer."""
    rows, dims = map(list, zip(*shapes, strict=True))
    whole = shards or [(*shape, 0, 0) for shape in shapes]
    names = names or [f"table-{table}" for table in range(len(rows))]
    return TBEInfo(names, rows, uuid, features, dims, *map(list, zip(*whole, strict=True)))


def report_lookup(module: Any, batch: TBEInputInfo, output: Tensor) -> None:
    """Shows a batch to the multiplexer, and reports its sizes, if this step is due."""
    multiplexer = module.tbe_input_multiplexer
    if multiplexer is not None and multiplexer.should_run(module.step):
        multiplexer.run(tbe_input_info=batch)
    if _is_due(module):
        amounts = _sizes("fwd_input", batch.indices) | _memory_use(module)
        _send(module, amounts | _sizes("fwd_output", output))


def report_prefetch(module: Any, indices: Tensor) -> None:
    """Reports a prefetch's sizes and the cache's statistics, if this step is due."""
    if not _is_due(module):
        return
    amounts = _sizes("prefetch_input", indices)
    if module.gather_uvm_cache_stats and (steps := module.step - module.last_reported_step):
        now = module.get_uvm_cache_stats().tolist()
        row_bytes = module.max_D_cache * module.weights_uvm.itemsize
        before = module.last_reported_uvm_stats or [0] * len(now)
        for stat in UVMCacheStatsIndex:
            event = f"prefetch.cache_stats_by_data_size.{stat.name}"
            amounts[event] = int((now[stat] - before[stat]) * row_bytes / steps)
        module.last_reported_step, module.last_reported_uvm_stats = module.step, now
    _send(module, amounts)


def _is_due(module: Any) -> bool:
    return module.stats_reporter is not None and module.stats_reporter.should_report(module.step)


def _sizes(name: str, tensor: Tensor) -> dict[str, int]:
    return {f"{name}_size": tensor.nbytes, f"{name}_count": tensor.numel()}


def _send(module: Any, amounts: dict[str, int]) -> None:
    for event, amount in amounts.items():
        module.stats_reporter.report_data_amount(
            iteration_step=module.step,
            event_name=f"tbe.{event}",
            data_bytes=amount,
            embedding_id=module.logging_table_name,
            tbe_id=module.uuid,
        )


def _memory_use(module: Any) -> dict[str, int]:
    """Adds up the sizes of a module's tensors. The host's memory is reported as "uvm"."""
    store, limit = module._store, module.max_detailed_mem_breakdown_reports
    sizes = {name: t.nbytes for name, t in (*module.named_parameters(), *module.named_buffers())}
    if store.cache_tensors:
        sizes["entries"] = store.cache_tensors.entries.nbytes
    in_host = () if store.options.enforce_hbm else store.names.host.values()
    in_host = sizes if module.use_cpu else in_host
    is_detailed = module.detailed_mem_breakdown_report_count < limit
    module.detailed_mem_breakdown_report_count += is_detailed
    places = {
        place: {name: size for name, size in sizes.items() if (name in in_host) == (place == "uvm")}
        for place in ("hbm", "uvm")
    }
    amounts = {f"total_{place}_usage": sum(held.values()) for place, held in places.items()}
    for place, held in places.items() if is_detailed else ():
        rows, states, slots, bookkeeping = (
            sum(held.get(name, 0) for name in names) for names in _REPORTED
        )
        static = rows + states + slots + bookkeeping
        parts = {
            "embeddings": rows,
            "optimizer_states": states,
            "cache": slots + bookkeeping,
            "cache_weights": slots,
            "cache_aux": bookkeeping,
            "total_static_sparse": static,
            "ephemeral": sum(held.values()) - static,
        }
        amounts |= {f"{place}.{part}": amount for part, amount in parts.items()}
    return amounts
