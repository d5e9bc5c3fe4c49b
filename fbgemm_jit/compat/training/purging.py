"""Keeps the cache's updates, which TorchRec drops even before a load that lacks the tables."""

from collections.abc import Callable
from typing import Any

from fbgemm_jit.embedding.updates import once_imported, wrap_method


@once_imported("torchrec.distributed.batched_embedding_kernel")
def keep_updates_through_loads(kernels: Any) -> None:
    """Has TorchRec's loads keep the cache's updates."""
    for kernel in (kernels.BatchedFusedEmbedding, kernels.BatchedFusedEmbeddingBag):
        wrap_method(kernel, "purge", _purge)


def _purge(original: Callable[..., None], kernel: Any) -> None:
    module = kernel._emb_module
    # A loader that has already written into the tables has the newer rows.
    if hasattr(module, "_store") and module._store.cache.has_seen(module.weights_uvm):
        module.flush()
    original(kernel)
