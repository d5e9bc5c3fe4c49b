"""The operators that csrc/host serves, and the kernels that each may run."""

from fbgemm_jit.ops import segments
from fbgemm_jit.ops.jagged import levels, picks
from fbgemm_jit.ops.launch import Operation
from fbgemm_jit.ops.sparse import ranges, sums

_RUNNING_SUMS = (*sums._RUNNING_SUMS.values(),)
_PERMUTES = segments._OFFSETS_OF, segments.SELECT_SEGMENTS

# Each has a C++ function of its name.
KERNELS: dict[str, tuple[Operation, ...]] = {
    "asynchronous_complete_cumsum": (*_RUNNING_SUMS, sums._CHECK_SUMS),
    "segment_sum_csr": (*sums.DIRECT_SUMS.values(), *sums.GENERAL_SUMS),
    "offsets_range": (segments.CHECK_OFFSETS, ranges._COUNT_UP),
    "permute_1D_sparse_data": _PERMUTES,
    "permute_2D_sparse_data": _PERMUTES,
    "permute_2D_sparse_data_input1D": _PERMUTES,
    "keyed_jagged_index_select_dim1": (picks._PLAN, picks._COPY),
    "jagged_to_padded_dense": (levels._COPY_LEVEL,),
    "all_to_one_device": (),
    "merge_pooled_embeddings": (),
    # Theirs depend on the tables.
    "quantized_embedding_forward": (),
    "nbit_module_lookup": (),
}
# Those that another's function serves.
ALIASES = {"jagged_to_padded_dense_forward": "jagged_to_padded_dense"}
