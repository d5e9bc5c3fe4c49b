"""The structs of csrc/common/embedding.h and csrc/cuda/runtime.h. Each build checks them."""

from fbgemm_jit.optim.rule import MAX_STATES
from fbgemm_jit.runtime.structs import INTEGERS, STREAM, TEAM, Struct

FEATURE = Struct(
    "Feature",
    "table rows dim first_weight row_stride first_element first_row column own_column leads next "
    "sums padding counts_uses max_norm norm_type",
)
TABLE_ADDRESSES = Struct(
    "TableAddresses",
    "weights states rows next_of_rule entries slots slot_bytes filled block_shift journal "
    "file_row_bytes",
    states=MAX_STATES,
    file_row_bytes=1 + MAX_STATES,
)
BATCH = Struct(
    "Batch",
    "features feature_count total_rows max_dim skip_bad_ids "
    "ids id_count offsets bag_count sample_weights batch_size starts ranks",
    ids=INTEGERS,
    offsets=INTEGERS,
)
STORAGE = Struct("Storage", "weights tables hyperparameters step seed states", states=MAX_STATES)
SCRATCH = Struct(
    "cuda::Scratch",
    "is_sorted keys order listed sorted partial_sums control unpadded",
    keys=INTEGERS,
)
CUDA_RUNTIME = Struct(
    "cuda::Runtime",
    "stream total_dim host_starts unsent_starts scratch",
    stream=STREAM,
    scratch=SCRATCH,
)
# These three are csrc/keyed/work.h's.
KEYS_REQUEST = Struct(
    "keyed::Request",
    "tables tables_on_host table_count absent stamp now held_ticks keeps_loans gives_keys skipped "
    "reports ids_sent control tallies first_ranks samples scan_sums lists",
)
CONTROL = Struct(
    "keyed::Control", "status feature amount has_crowded_table listed flagged new_rows"
)
TALLY = Struct(
    "keyed::Tally",
    "lead is_crowded distinct wanted first_target recycled appended evicted found next_hand "
    "threshold halves_counts",
)
# By back end.
CALLS = {
    backend: Struct(
        f"{backend}::Call",
        "batch storage matrix result lookup_step runtime",
        batch=BATCH,
        storage=STORAGE,
        matrix=Struct("Matrix", "data stride"),
        runtime=runtime,
    )
    for backend, runtime in (("cpu", TEAM), ("cuda", CUDA_RUNTIME))
}
