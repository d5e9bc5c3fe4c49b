"""TorchRec drops the cache's updates before each load, even one that lacks the tables."""

import functools
import sys
from collections.abc import Callable
from typing import Any

from fbgemm_jit.embedding.updates import wrap_method

_KERNELS = "torchrec.distributed.batched_embedding_kernel"


def keep_updates_through_loads() -> None:
    """Has TorchRec's loads keep the cache's updates, if TorchRec has been imported."""
    if _KERNELS in sys.modules:
        _wrap_torchrec()


@functools.cache
def _wrap_torchrec() -> None:
    for name in ("BatchedFusedEmbedding", "BatchedFusedEmbeddingBag"):
        wrap_method(getattr(sys.modules[_KERNELS], name), "purge", _purge)


def _purge(original: Callable[..., None], kernel: Any) -> None:
    module = kernel._emb_module
    # A loader that has already written into the tables has the newer rows.
    if hasattr(module, "_store") and module._store.cache.has_seen(module.weights_uvm):
        module.flush()
    original(kernel)
