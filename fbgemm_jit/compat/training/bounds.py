"""FBGEMM's check of the split module's batches, which may repair them."""

import logging
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from fbgemm_jit.compat.configs.enums import BoundsCheckMode
from fbgemm_jit.compat.training.variable_batches import running_sums, upload
from fbgemm_jit.embedding import operators
from fbgemm_jit.embedding.store import Inputs, feature_sizes
from fbgemm_jit.errors import InputError

_WARNING = BoundsCheckMode.WARNING.value


def check(module: Any, indices: Tensor, offsets: Tensor, totals: Sequence[int] | None) -> None:
    """Refuses or repairs a batch's bad ids and offsets, as the module's mode says."""
    torch.ops.fbgemm_jit.bounds_check_indices(
        *(module.rows_per_table, indices, offsets, module.bounds_check_mode_int),
        module.bounds_check_warning,
        B_offsets=None if totals is None else upload(running_sums(totals), offsets.device),
        max_B=-1 if totals is None else offsets.numel(),
    )


def look_up_or_repair(
    module: Any, anchor: Tensor | None, inputs: Inputs, is_checked: bool
) -> Tensor:
    """Looks up a batch on the CPU. If kernels refuse it, it is checked, and looked up again."""
    warns = module.bounds_check_mode_int == _WARNING and not is_checked
    faults: Any = module._buffers["bounds_check_warning"]
    try:
        output = operators.lookup(module._store, anchor, inputs)
    except InputError as error:
        fault = str(error)
    else:
        if warns and faults.item():
            faults.zero_()
        return output
    if not is_checked:
        sizes = inputs.batch_sizes and feature_sizes(inputs.batch_sizes, len(module._feature_dims))
        check(module, inputs.indices, inputs.offsets, sizes)
    repaired: Tensor = module._look_up_without_strays(anchor, inputs)
    if warns and faults.item():
        logging.getLogger("fbgemm_jit").warning("the bounds check repaired a batch: %s", fault)
    return repaired
