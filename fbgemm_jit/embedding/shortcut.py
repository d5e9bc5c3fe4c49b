"""The usual lookup and update on the CPU, in little Python: a small batch is quicker than that.

Each declines anything unusual or wrong, which the general path then serves or puts into words.
"""

from typing import Any

import torch
from torch import Tensor

from fbgemm_jit.embedding import faults
from fbgemm_jit.embedding.checks import MAX_IDS
from fbgemm_jit.embedding.launcher import Bases, Launcher
from fbgemm_jit.embedding.store import Inputs, Store
from fbgemm_jit.embedding.structs import CALLS
from fbgemm_jit.optim.rule import MAX_STATES
from fbgemm_jit.runtime.memory import HUGE_PAGE, empty_on_cpu, plain_address, prefer_huge_pages
from fbgemm_jit.runtime.status import Fault
from fbgemm_jit.runtime.threads import thread_team

_UP_TO_ROWS = (
    "batch.features batch.feature_count batch.total_rows batch.max_dim batch.skip_bad_ids "
    "batch.ids batch.id_count batch.offsets batch.bag_count batch.sample_weights batch.batch_size "
    "storage.weights "
)
_pack_lookup = CALLS["cpu"].packer(_UP_TO_ROWS + "storage.tables storage.seed matrix runtime")
_pack_update = CALLS["cpu"].packer(
    _UP_TO_ROWS + "storage.hyperparameters storage.step storage.seed storage.states matrix runtime"
)
_NO_STATES = (0,) * MAX_STATES
_IS_WIDE = {torch.int32: False, torch.int64: True}


def try_lookup(launcher: Launcher, store: Store, inputs: Inputs) -> Tensor | None:
    """Serves the usual lookup on the CPU, or gives None if the call needs the full path."""
    if not launcher.is_usual or launcher.scales_lookup[inputs.training]:
        return None
    words, height = _read_batch(launcher, inputs)
    if not words:
        return None
    plan, tables_at = launcher.plan, 0
    if plan.is_placed:
        bases = Bases(words[-1:], launcher.file_addresses(store, inputs))
        tables = launcher.table_addresses(bases)
        tables_at = tables.data_ptr()

    only_pass, width = launcher.passes[0], plan.output_width
    usage: Any = "lookup", inputs.indices.dtype, inputs.per_sample_weights is not None, False, 0
    kernel = only_pass.kernels.get(usage) or only_pass.kernel(*usage)
    output = empty_on_cpu((height, width), (width, 1), launcher.output_dtype)
    if height * width >= HUGE_PAGE // 2:
        prefer_huge_pages(output)
    exponent_at = plan.has_fp8 and launcher.fp8_exponent_address(inputs)
    packed = _pack_lookup(
        *only_pass.head, *words, tables_at, exponent_at, output.data_ptr(), width, *thread_team()
    )
    return None if kernel(packed, Fault()) else output


def try_update(
    launcher: Launcher, store: Store, inputs: Inputs, grad: Tensor, is_checked: bool = False
) -> bool:
    """Makes the usual update on the CPU, and tells whether it did.

    A gradient that `is_checked` already may have gaps between its rows.
    """
    grad_at = grad.data_ptr() if is_checked else plain_address(grad)
    if not (grad_at and launcher.has_usual_update) or store.plan.frozen:
        return False
    words, height = _read_batch(launcher, inputs)
    fits = grad.is_cpu and grad.dtype is launcher.output_dtype
    if not (words and fits and grad.shape == (height, launcher.plan.output_width)):
        return False
    rule = launcher.rule_inputs
    states = rule.state_addresses(inputs) if inputs.states or rule.states else ()
    scalars, _alive = rule.scalar_addresses(inputs)
    only_pass, is_weighted = launcher.passes[0], inputs.per_sample_weights is not None
    usage: Any = "update", inputs.indices.dtype, is_weighted, inputs.training, 0
    kernel = only_pass.kernels.get(usage) or only_pass.kernel(*usage)
    storage = *scalars, *states, *_NO_STATES[len(states) :]
    packed = _pack_update(
        *only_pass.head, *words, *storage, grad_at, grad.stride(0), *thread_team()
    )
    if status := kernel(packed, fault := Fault()):
        raise faults.describe(status, fault, launcher.layout)
    return True


def _read_batch(launcher: Launcher, inputs: Inputs) -> tuple[tuple[int, ...], int]:
    """Gives a call's words from its ids to its rows, and its output's height. Or gives no words."""
    indices, offsets, samples, batch_sizes, _, _, weights = inputs[:7]
    if not (batch_sizes is None and indices.is_cpu and offsets.is_cpu):
        return (), 0
    plan, ids, bags = launcher.plan, indices.numel(), offsets.numel() - 1
    wide_ids, wide_offsets = _IS_WIDE.get(indices.dtype), _IS_WIDE.get(offsets.dtype)
    batch_size, rest = divmod(bags, len(plan.features))
    if wide_ids is None or wide_offsets is None or rest or not indices.ndim == offsets.ndim == 1:
        return (), 0
    rows_at, size = plain_address(weights), launcher.weights.size
    ids_at, offsets_at = plain_address(indices), plain_address(offsets)
    has_rows = (rows_at or not size) and weights.numel() == size
    if not (has_rows and ids_at and offsets_at and 0 < ids < MAX_IDS - bags and bags >= 0):
        return (), 0
    samples_at = 0
    if samples is not None:
        fits = samples.is_cpu and samples.dtype is torch.float32 and samples.shape == (ids,)
        samples_at = fits and plan.sums_bags and plain_address(samples)
        if not samples_at:
            return (), 0
    words = ids_at, wide_ids, ids, offsets_at, wide_offsets, bags, samples_at, batch_size, rows_at
    return words, ids if plan.pooling == "none" else batch_size
