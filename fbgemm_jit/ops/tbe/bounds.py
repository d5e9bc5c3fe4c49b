"""The check that FBGEMM's modules make before each lookup."""

import contextlib
from typing import Any

from torch import Tensor

from fbgemm_jit.errors import InputError
from fbgemm_jit.ops import checks, shortcut
from fbgemm_jit.ops.checks import INTEGERS, check_tensor, require
from fbgemm_jit.ops.declare import operator
from fbgemm_jit.ops.launch import Field, Integers, Operation, has_no_data, run
from fbgemm_jit.ops.schema import SymInt, Written
from fbgemm_jit.ops.segments import SHARED_MESSAGES

# FBGEMM's modes. The last three are its second CUDA version of the first three, in reverse.
_FATAL, _WARNING, _IGNORE, _NONE = range(4)
_MODES = (_FATAL, _WARNING, _IGNORE, _NONE, _IGNORE, _WARNING, _FATAL)

_MESSAGES = (
    *(message.replace("{offsets}", "B_offsets") for message in SHARED_MESSAGES),
    "rows_per_table[{0}] is {1}, but cannot be negative",
    "the last of offsets is {0}, but indices has {1} entries",
    "offsets[{0}] is {1} and the next is {2}, but they must rise within 0 to {3}",
    "indices[{0}] is {1}, but rows_per_table[{2}] is {3}",
)
CHECK_BOUNDS = Operation("steps", "bounds", "CheckBounds", _MESSAGES)


@operator("bounds_check_indices")
def bounds_check_indices(
    rows_per_table: Tensor,
    indices: Written,
    offsets: Written,
    bounds_check_mode: int,
    warning: Written,
    weights: Written | None = None,
    B_offsets: Tensor | None = None,
    max_B: SymInt = -1,
    b_t_map: Tensor | None = None,
    info_B_num_bits: int = -1,
    info_B_mask: int = -1,
    bounds_check_version: int = 1,
    prefetch_pipeline: bool = False,
) -> None:
    """Raises on offsets or indices out of range, or else repairs them in place and counts them."""
    if not 0 <= bounds_check_mode < len(_MODES):
        raise InputError(f"bounds_check_mode is {bounds_check_mode}, but must be from 0 to 6")
    mode = _MODES[bounds_check_mode]
    if mode == _NONE or has_no_data(offsets):
        return
    if B_offsets is None and _went_quickly(
        rows_per_table, indices, offsets, mode, warning, weights
    ):
        return
    device = checks.device_of(offsets, rows_per_table, indices)
    if device.type == "meta":
        return
    rows = checks.dense("rows_per_table", rows_per_table, device, 1, INTEGERS)
    is_plain = check_tensor("offsets", offsets, 1, INTEGERS, device)
    is_plain &= check_tensor("indices", indices, 1, INTEGERS, device)
    features, ids, bags = rows.numel(), indices.numel(), offsets.numel() - 1
    batch = bags // features if features else 0
    if bags < 0 or (B_offsets is None and bags != features * batch):
        raise InputError(
            f"offsets has {bags + 1} entries, but needs one more than a multiple of the "
            f"{features} of rows_per_table"
        )
    if B_offsets is not None:
        B_offsets = checks.vector("B_offsets", B_offsets, device)
        checks.check_length("B_offsets", B_offsets, features + 1, "one more than rows_per_table")
    if weights is not None and weights.numel():
        require(weights.dim() > 0, "weights must have at least 1 dimension, but has 0")
        checks.check_length("weights", weights, ids, "one for each of indices")
    counter = warning if mode == _WARNING else None
    if counter is not None:
        is_plain &= check_tensor("warning", counter, None, INTEGERS, device)
        if not counter.numel():
            raise InputError("warning is empty, but has to hold the count of faults")

    fields = features, bags, batch, ids, Integers(rows), Integers(B_offsets), mode == _FATAL
    if is_plain:
        run(CHECK_BOUNDS, offsets, *fields, Integers(indices), Integers(offsets), Integers(counter))
    else:
        _check_copies(fields, mode, indices=indices, offsets=offsets, warning=counter)


def _went_quickly(
    rows: Tensor, indices: Tensor, offsets: Tensor, mode: int, warning: Tensor, weights: Any
) -> bool:
    """Tries the check by the CPU's shortcut, and tells whether that passed.

    What is unusual or wrong goes the long way.
    """
    words: list[int] = []
    for tensor in (rows, indices, offsets, warning):
        start, is_wide = shortcut.address_of(tensor, 1), shortcut.IS_WIDE.get(tensor.dtype)
        if not start or is_wide is None:
            return False
        words += start, is_wide
    features, ids, bags = rows.numel(), indices.numel(), offsets.numel() - 1
    if not features or bags < 0 or bags % features or not warning.numel():
        return False
    if not shortcut.takes(offsets) or (weights is not None and weights.shape != (ids,)):
        return False
    if mode != _WARNING:
        words[6] = 0
    words[2:2] = 0, 0, mode == _FATAL
    return shortcut.succeeds(CHECK_BOUNDS, features, bags, bags // features, ids, *words)


def _check_copies(fields: tuple[Field, ...], mode: int, **tensors: Any) -> None:
    """Checks strided tensors by way of plain copies, and writes any repairs back."""
    device, plain = tensors["offsets"].device, dict.fromkeys(tensors)
    with contextlib.ExitStack() as stack:
        for name, tensor in tensors.items():
            if tensor is not None and mode == _FATAL:
                plain[name] = checks.dense(name, tensor, device)
            elif tensor is not None:
                plain[name] = stack.enter_context(checks.writable(name, tensor, device))
        run(CHECK_BOUNDS, tensors["offsets"], *fields, *map(Integers, plain.values()))
