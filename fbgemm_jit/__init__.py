"""Table-batched embeddings with fused optimizers for PyTorch, compiled on first use."""

from fbgemm_jit import ops, optim
from fbgemm_jit.embedding import Table, TableBatchedEmbedding
from fbgemm_jit.errors import BuildError, Error, InputError, TraceError

__version__ = "0.1.0"
__all__ = [
    "BuildError",
    "Error",
    "InputError",
    "Table",
    "TableBatchedEmbedding",
    "TraceError",
    "ops",
    "optim",
]
