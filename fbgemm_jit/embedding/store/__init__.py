"""Where a module's tensors live, and how they are moved, copied, pickled and loaded."""

from fbgemm_jit.embedding.store.batch_sizes import feature_sizes
from fbgemm_jit.embedding.store.cache import Cache, CacheTensors
from fbgemm_jit.embedding.store.formats import DTYPE_NAMES
from fbgemm_jit.embedding.store.inputs import NOT_PLACED, Inputs, make_inputs
from fbgemm_jit.embedding.store.layout import Layout, float_chunks, row_chunks
from fbgemm_jit.embedding.store.module import StoredModule
from fbgemm_jit.embedding.store.options import Names, Options
from fbgemm_jit.embedding.store.plan import Plan
from fbgemm_jit.embedding.store.remapping import PRUNED, build_hash_table
from fbgemm_jit.embedding.store.store import Store
from fbgemm_jit.embedding.store.table_plan import TablePlan
from fbgemm_jit.embedding.store.tensors import tensor_of
from fbgemm_jit.embedding.store.values import decode_rows, encode_rows

__all__ = [
    "DTYPE_NAMES",
    "NOT_PLACED",
    "PRUNED",
    "Cache",
    "CacheTensors",
    "Inputs",
    "Layout",
    "Names",
    "Options",
    "Plan",
    "Store",
    "StoredModule",
    "TablePlan",
    "build_hash_table",
    "decode_rows",
    "encode_rows",
    "feature_sizes",
    "float_chunks",
    "make_inputs",
    "row_chunks",
    "tensor_of",
]
