"""The check that FBGEMM's modules make before each lookup."""

import contextlib

from torch import Tensor

from fbgemm_jit.errors import InputError
from fbgemm_jit.ops import checks
from fbgemm_jit.ops.checks import INTEGERS, check_tensor, require
from fbgemm_jit.ops.declare import operator
from fbgemm_jit.ops.launch import Integers, Operation, has_no_data, run
from fbgemm_jit.ops.segments import SHARED_MESSAGES

# FBGEMM's modes. The last three are its second CUDA version of the first three, in reverse.
_FATAL, _WARNING, _IGNORE, _NONE = range(4)
_MODES = (_FATAL, _WARNING, _IGNORE, _NONE, _IGNORE, _WARNING, _FATAL)

_MESSAGES = (
    *(message.replace("{offsets}", "B_offsets") for message in SHARED_MESSAGES),
    "rows_per_table[{0}] is {1}, but cannot be negative",
    "B_offsets gives feature {0} a batch of {1}, but max_B is {2}",
    "the last of offsets is {0}, but indices has {1} entries",
    "offsets[{0}] is {1} and the next is {2}, but they must rise within 0 to {3}",
    "indices[{0}] is {1}, but rows_per_table[{2}] is {3}",
)
_CHECK_BOUNDS = Operation("steps", "bounds", "CheckBounds", _MESSAGES)


@operator(
    "bounds_check_indices(Tensor rows_per_table, Tensor(a!) indices, Tensor(b!) offsets, "
    "int bounds_check_mode, Tensor(c!) warning, Tensor(d!)? weights=None, Tensor? B_offsets=None, "
    "SymInt max_B=-1, Tensor? b_t_map=None, int info_B_num_bits=-1, int info_B_mask=-1, "
    "int bounds_check_version=1, bool prefetch_pipeline=False) -> ()"
)
def bounds_check_indices(
    rows_per_table: Tensor,
    indices: Tensor,
    offsets: Tensor,
    bounds_check_mode: int,
    warning: Tensor,
    weights: Tensor | None = None,
    B_offsets: Tensor | None = None,
    max_B: int = -1,
    b_t_map: Tensor | None = None,
    info_B_num_bits: int = -1,
    info_B_mask: int = -1,
    bounds_check_version: int = 1,
    prefetch_pipeline: bool = False,
) -> None:
    """Raises on offsets or indices out of range, or else repairs them in place and counts them."""
    if not 0 <= bounds_check_mode < len(_MODES):
        raise InputError(f"bounds_check_mode is {bounds_check_mode}, but must be from 0 to 6")
    if bounds_check_version not in (1, 2):
        raise InputError(f"bounds_check_version is {bounds_check_version}, but must be 1 or 2")
    mode, device = _MODES[bounds_check_mode], offsets.device
    if mode == _NONE or has_no_data(offsets):
        return
    rows = checks.vector("rows_per_table", rows_per_table, device)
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
    if mode == _WARNING:
        is_plain &= check_tensor("warning", warning, None, INTEGERS, device)
        require(warning.numel() > 0, "warning is empty, but has to hold the count of faults")

    def check(indices: Tensor, offsets: Tensor, warning: Tensor | None = None) -> None:
        tensors = Integers(rows), Integers(indices), Integers(offsets), Integers(B_offsets)
        settings = max_B, Integers(warning), int(mode == _FATAL)
        run(_CHECK_BOUNDS, offsets, features, bags, batch, ids, *tensors, *settings)

    if is_plain:
        check(indices, offsets, warning if mode == _WARNING else None)
    elif mode == _FATAL:
        check(checks.vector("indices", indices, device), checks.vector("offsets", offsets, device))
    else:
        written = {"indices": indices, "offsets": offsets}
        written |= {"warning": warning} if mode == _WARNING else {}
        with contextlib.ExitStack() as stack:
            check(*(stack.enter_context(checks.writable(*w, device)) for w in written.items()))
