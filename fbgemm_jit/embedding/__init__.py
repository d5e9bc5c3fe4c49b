"""Embedding tables that are looked up in one call: to be trained, or quantized to be served."""

from fbgemm_jit.embedding.feature import Feature
from fbgemm_jit.embedding.fused import fuse
from fbgemm_jit.embedding.keyed_table import KeyedTable, hash_keys
from fbgemm_jit.embedding.module import TableBatchedEmbedding
from fbgemm_jit.embedding.plain import to_torch
from fbgemm_jit.embedding.quantized import QuantizedTable, QuantizedTableBatchedEmbedding, quantize
from fbgemm_jit.embedding.table import Table

__all__ = [
    "Feature",
    "KeyedTable",
    "QuantizedTable",
    "QuantizedTableBatchedEmbedding",
    "Table",
    "TableBatchedEmbedding",
    "fuse",
    "hash_keys",
    "quantize",
    "to_torch",
]
