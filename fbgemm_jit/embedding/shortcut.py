"""The usual lookup on the CPU, in half the Python: a small batch takes less time than its checks.

It declines anything unusual or wrong, which the general path then serves or puts into words.
"""

from typing import Any

import torch
from torch import Tensor

from fbgemm_jit.embedding.checks import MAX_IDS
from fbgemm_jit.embedding.launcher import Bases, Launcher
from fbgemm_jit.embedding.store import Inputs, Store
from fbgemm_jit.embedding.structs import CALLS
from fbgemm_jit.runtime.memory import HUGE_PAGE, plain_address, prefer_huge_pages
from fbgemm_jit.runtime.status import Fault
from fbgemm_jit.runtime.threads import thread_team

_pack_call = CALLS["cpu"].packer(
    "batch.features batch.feature_count batch.total_rows batch.max_dim batch.skip_bad_ids "
    "batch.ids batch.id_count batch.offsets batch.bag_count batch.sample_weights batch.batch_size "
    "storage.weights storage.tables storage.seed matrix runtime"
)
_IS_WIDE = {torch.int32: False, torch.int64: True}


def try_lookup(launcher: Launcher, store: Store, inputs: Inputs) -> Tensor | None:
    """Serves the usual lookup on the CPU, or gives None if the call needs the full path."""
    indices, offsets, per_sample_weights, batch_sizes, _, _, weights, training = inputs[:8]
    if not (launcher.is_usual and batch_sizes is None and indices.is_cpu and offsets.is_cpu):
        return None
    plan, ids, bags = launcher.plan, indices.numel(), offsets.numel() - 1
    wide_ids, wide_offsets = _IS_WIDE.get(ids_dtype := indices.dtype), _IS_WIDE.get(offsets.dtype)
    batch_size, rest = divmod(bags, len(plan.features))
    if wide_ids is None or wide_offsets is None or rest or not indices.ndim == offsets.ndim == 1:
        return None
    rows_at, size = plain_address(weights), launcher.weights.size
    ids_at, offsets_at = plain_address(indices), plain_address(offsets)
    has_rows = (rows_at or not size) and weights.numel() == size
    is_scaled = launcher.scales_lookup[training]
    if not (has_rows and ids_at and offsets_at and ids + bags < MAX_IDS) or is_scaled:
        return None
    samples_at, is_pooled = 0, plan.pooling != "none"
    if (samples := per_sample_weights) is not None:
        fits = samples.is_cpu and samples.dtype is torch.float32 and samples.shape == (ids,)
        samples_at = fits and plan.sums_bags and plain_address(samples)
        if not samples_at:
            return None
    tables_at = 0
    if plan.is_placed:
        tables = launcher.table_addresses(Bases((rows_at,), launcher.file_addresses(store, inputs)))
        tables_at = tables.data_ptr()

    only_pass = launcher.passes[0]
    usage: Any = "lookup", ids_dtype, samples is not None, False, 0
    kernel = only_pass.kernels.get(usage) or only_pass.kernel(*usage)
    height, width = batch_size if is_pooled else ids, plan.output_width
    output = launcher.output_like.new_empty(height, width)
    if height * width >= HUGE_PAGE // 2:
        prefer_huge_pages(output)
    exponent_at = plan.has_fp8 and launcher.fp8_exponent_address(inputs)
    packed = _pack_call(
        *only_pass.head,
        *(ids_at, wide_ids, ids, offsets_at, wide_offsets, bags, samples_at, batch_size),
        *(rows_at, tables_at, exponent_at, output.data_ptr(), width),
        *thread_team(),
    )
    return None if kernel(packed, Fault()) else output
