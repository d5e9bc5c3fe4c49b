"""Tables in small formats, for serving."""

from fbgemm_jit.embedding.quantized.convert import quantize
from fbgemm_jit.embedding.quantized.module import QuantizedTableBatchedEmbedding
from fbgemm_jit.embedding.quantized.table import QuantizedTable

__all__ = ["QuantizedTable", "QuantizedTableBatchedEmbedding", "quantize"]
