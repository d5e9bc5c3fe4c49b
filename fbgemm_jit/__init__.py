"""Table-batched embeddings with fused optimizers for PyTorch, compiled on first use."""

import gc

# Or the many small objects made here set off a pass over all of torch's, which doubles the time.
_collects = gc.isenabled()
gc.disable()
try:
    from fbgemm_jit import ops, optim
    from fbgemm_jit.aot.builder import prebuild
    from fbgemm_jit.compat.install import install
    from fbgemm_jit.embedding import (
        Feature,
        KeyedTable,
        QuantizedTable,
        QuantizedTableBatchedEmbedding,
        Table,
        TableBatchedEmbedding,
        fuse,
        hash_keys,
        quantize,
        to_torch,
    )
    from fbgemm_jit.errors import BuildError, Error, InputError, TraceError
    from fbgemm_jit.export import export_library
finally:
    if _collects:
        gc.enable()

__version__ = "0.1.0"
__all__ = [
    "BuildError",
    "Error",
    "Feature",
    "InputError",
    "KeyedTable",
    "QuantizedTable",
    "QuantizedTableBatchedEmbedding",
    "Table",
    "TableBatchedEmbedding",
    "TraceError",
    "export_library",
    "fuse",
    "hash_keys",
    "install",
    "ops",
    "optim",
    "prebuild",
    "quantize",
    "to_torch",
]
