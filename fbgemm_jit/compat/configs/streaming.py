"""The settings of embedding streaming, which no public build of FBGEMM has a server for."""

import dataclasses

from torch import Tensor


@dataclasses.dataclass
class RESParams:
    """The settings of raw embedding streaming.

    TorchRec fills these in even when streaming is off. Nothing here reads them.
    """

    res_server_port: int = 0
    res_store_shards: int = 1
    table_names: list[str] = dataclasses.field(default_factory=list)
    table_offsets: list[int] = dataclasses.field(default_factory=list)
    table_sizes: list[int] = dataclasses.field(default_factory=list)
    res_chunk_size: int = 500_000
    res_num_consumers: int = 8
    res_num_uvm_hit_copy_threads: int = 4
    res_num_hbm_copy_threads: int = 4
    res_enabled_tables: list[str] = dataclasses.field(default_factory=list)
    enable_hbm_streaming: bool = False
    res_hbm_drain_interval: int = 1
    res_use_copy_done_token: bool = False


@dataclasses.dataclass(eq=False)
class PrefetchedInfo:
    """What FBGEMM keeps of a prefetch for embedding streaming."""

    linear_unique_indices: Tensor
    linear_unique_cache_indices: Tensor
    linear_unique_indices_length: Tensor
    hash_zch_identities: Tensor | None
    hash_zch_runtime_meta: Tensor | None
    res_hbm_indices: Tensor | None = dataclasses.field(default=None, init=False)


def res_bitmap_compact(selected: Tensor) -> tuple[Tensor, Tensor]:
    """Gives a vector that starts with the positions of the true flags, and how many those are."""
    order = selected.logical_not().argsort(stable=True)
    return order.new_zeros(len(order) + 1).slice_scatter(order, end=len(order)), selected.sum()
