"""Has TorchRec's managed collisions reset the rows that they evict, and no others.

They give `reset_embedding_weight_momentum` a table's number, where it takes a feature's. The two
differ once an earlier table has several features.
"""

from collections.abc import Callable
from typing import Any

from fbgemm_jit.embedding.updates import once_imported, wrap_method


@once_imported("torchrec.distributed.mc_embedding_modules")
def attach_to_torchrec(collections: Any) -> None:
    """Wraps TorchRec's eviction."""
    wrap_method(collections.BaseShardedManagedCollisionEmbeddingCollection, "_evict", _evict)


def _evict(original: Callable[..., None], collection: Any, evictions: dict[str, Any]) -> None:
    """Wraps an eviction, and gives it the first feature of each table in place of its number."""
    # Only for this call, since TorchRec's other uses of these numbers do mean tables.
    by_table = collection._table_to_tbe_and_index
    collection._table_to_tbe_and_index = by_table | {
        table.name: (module, by_table[table.name][1].new_tensor([features.index(number)]))
        for lookup in collection._embedding_module._lookups
        for kernel in lookup._emb_modules
        for module, features in [(kernel._emb_module, kernel._feature_table_map)]
        for number, table in enumerate(kernel._config.embedding_tables)
        if evictions.get(table.name) is not None
    }
    try:
        original(collection, evictions)
    finally:
        collection._table_to_tbe_and_index = by_table
