"""Embedding tables that are looked up, and trained, in one call."""

from fbgemm_jit.embedding.module import TableBatchedEmbedding
from fbgemm_jit.embedding.table import Table

__all__ = ["Table", "TableBatchedEmbedding"]
