"""Reads the rows and the options of any module that `quantize` takes."""

import dataclasses
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from fbgemm_jit.embedding import row_values
from fbgemm_jit.embedding.feature import features_of
from fbgemm_jit.embedding.fused.modules import FusedEmbedding, FusedEmbeddingBag
from fbgemm_jit.embedding.keyed_table import KeyedTable
from fbgemm_jit.embedding.module import TableBatchedEmbedding
from fbgemm_jit.embedding.quantized import hooks
from fbgemm_jit.embedding.store import DTYPE_NAMES, float_chunks
from fbgemm_jit.embedding.torch_modules import pooling_of, table_of
from fbgemm_jit.errors import InputError

KINDS = TableBatchedEmbedding, nn.Embedding, nn.EmbeddingBag
_FUSED_KINDS = FusedEmbedding, FusedEmbeddingBag


@dataclasses.dataclass
class Source:
    """A trained module, as `quantize` sees it."""

    path: str
    module: nn.Module
    tables: tuple[Any, ...]
    options: dict[str, Any]
    # Gives some rows of a table as floats, or those of some keys.
    read: Callable[[int, Any], Tensor]
    # The module that can give their deltas.
    trainer: TableBatchedEmbedding | None

    def keys(self, position: int) -> Tensor | None:
        """Gives a keyed table's keys, or None for any other table."""
        is_keyed = isinstance(self.tables[position], KeyedTable)
        return self.trainer.table_keys(position) if self.trainer and is_keyed else None


def read_source(path: str, module: nn.Module) -> Source:
    """Describes a module of one of `KINDS`, or refuses it if it cannot be quantized."""
    owner = f"module {path!r}" if path else "the module"
    if type(module).forward not in [kind.forward for kind in (*KINDS, *_FUSED_KINDS)]:
        raise InputError(
            f"{owner} is a {type(module).__name__}, whose own forward would be lost; choose the "
            "others with `modules`"
        )
    if "_is_fsdp_managed_module" in vars(module):
        raise InputError(
            f"FSDP manages {owner}; load its full state_dict into a model that is not sharded, "
            "and quantize that"
        )
    if isinstance(module, TableBatchedEmbedding):
        source = _read_tables(path, module)
    else:
        source = _read_torchs(path, module)
    if source.options["device"].type == "meta":
        raise InputError(f"{owner} is on the meta device, so it has no rows to quantize")
    return source


def _read_tables(path: str, module: TableBatchedEmbedding) -> Source:
    """Makes the `Source` of a table-batched module."""
    module._follow_loader()
    store, plan = module._store, module._store.plan
    options = {
        "features": features_of(plan),
        "pooling": plan.pooling,
        "output_dtype": plan.kernel_output(module.weights.dtype),
        "bad_ids": "skip" if plan.skip_bad_ids else "raise",
        "device": module.weights.device,
    }
    for name in ("cache_rows", "cache_policy", "host_memory"):
        options[name] = getattr(store.options, name)

    def read(table: int, rows: Any) -> Tensor:
        if plan.tables[table].keys:
            return module.table_values(table, rows)
        return row_values.within_max_norm(row_values.read(module, table, rows), plan.tables[table])

    return Source(path, module, module.tables, options, read, module)


def _read_torchs(path: str, bag: nn.Module) -> Source:
    """Makes the `Source` of an `nn.Embedding` or `nn.EmbeddingBag`, fused or not."""
    weight = hooks.current_weight(bag)
    table = table_of(bag, weight)
    is_fused = isinstance(bag, _FUSED_KINDS) and bag._is_fused_now()
    trainer: Any = bag.tables if is_fused else None

    def read(_: int, rows: slice) -> Tensor:
        # A delta scales its rows in float32.
        values = weight[rows].float() if is_fused and table.max_norm is not None else weight[rows]
        return row_values.within_max_norm(values, table)

    options = {
        "pooling": pooling_of(bag),
        "output_dtype": weight.dtype if weight.dtype in DTYPE_NAMES else torch.float32,
        "device": weight.device,
    }
    return Source(path, bag, (table,), options, read, trainer)


def kept_rows(
    source: Source, position: int, mask: Tensor | None
) -> Iterator[tuple[Tensor, Tensor]]:
    """Gives the ids and the values of the rows that a mask keeps, a chunk at a time."""
    table = source.tables[position]
    if (keys := source.keys(position)) is not None:
        parts = (keys[chunk] for chunk in float_chunks(len(keys), table.dim))
        yield from ((part, source.read(position, part)) for part in parts)
        return
    for chunk in float_chunks(table.rows, table.dim):
        ids = torch.arange(chunk.start, chunk.stop, device="cpu")
        if mask is None:
            yield ids, source.read(position, chunk)
        elif (kept := mask[chunk].cpu()).any():
            yield ids[kept], source.read(position, chunk)[kept]
