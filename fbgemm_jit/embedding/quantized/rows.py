"""Turns values into a quantized table's rows, and back."""

import torch
from torch import Tensor

from fbgemm_jit.embedding.store import DTYPE_NAMES, Plan, magnitudes
from fbgemm_jit.embedding.store.formats import FORMATS
from fbgemm_jit.embedding.store.magnitudes import Magnitudes
from fbgemm_jit.errors import InputError
from fbgemm_jit.ops import codecs

_FLOATS = {name: entry.dtype for name, entry in FORMATS.items() if entry.dtype}


def encode(plan: Plan, table: int, values: Tensor, ids: Tensor, seen: Magnitudes) -> Tensor:
    """Gives new rows with no padding, and adds them to `seen`. `ids` are for an error."""
    spec = plan.tables[table]
    # Kernels ignore a lazy negation, and so does torch's `copy_` between float32 and float16.
    values = values.resolve_neg()
    seen.add(_checked_peaks(plan, table, values, ids))
    if spec.format in _FLOATS:
        floats = values.new_empty(values.shape, dtype=_FLOATS[spec.format])
        return floats.copy_(values).view(torch.uint8)
    rows = values.new_empty(len(values), spec.row_bytes, dtype=torch.uint8)
    codec, codes, scaling = _parts(plan, table, rows)
    values = values if values.dtype in DTYPE_NAMES else values.float()
    codecs.encode_rows(codec, values.contiguous(), codes, scaling)
    return rows


def decode(plan: Plan, table: int, rows: Tensor) -> Tensor:
    """Gives the float32 values of a table's stored rows."""
    spec = plan.tables[table]
    if spec.format in _FLOATS:
        floats = rows[:, : spec.row_bytes].clone(memory_format=torch.contiguous_format)
        return floats.view(_FLOATS[spec.format]).float()
    values = rows.new_empty(len(rows), spec.dim, dtype=torch.float32)
    codecs.decode_rows(*_parts(plan, table, rows), values)
    return values


def least_peak(plan: Plan, table: int) -> float:
    """Gives the least peak that suits a table's format.

    A row whose largest magnitude is less loses more than some 4% to the format's lower end.
    """
    name = plan.tables[table].format
    if name == "fp8":  # eight steps between subnormals
        return 2.0 ** (plan.fp8_exponent_bits - plan.fp8_exponent_bias - 3)
    if name in _FLOATS:
        return magnitudes.least_peak(_FLOATS[name])
    # The scale of such a row is four of fp16's least steps.
    return (2 ** FORMATS[name].bits - 1) * 2.0**-23  # type: ignore[no-any-return]


def check_magnitudes(plan: Plan, table: int, seen: Magnitudes) -> None:
    """Refuses a table whose values are too small for its format."""
    name, remedy = plan.tables[table].format, "give it the format 'fp8' or 'fp32'"
    if name == "fp8":
        remedy = (
            f"raise fp8_exponent_bias from {plan.fp8_exponent_bias} or, if larger values need "
            "that, fp8_exponent_bits, or give it another format"
        )
    seen.check(least_peak(plan, table), plan.describe_table(table), name, remedy)


def _parts(
    plan: Plan, table: int, rows: Tensor
) -> tuple[codecs.NBit | codecs.Minifloat, Tensor, Tensor | None]:
    """Gives a table's codec, and views of its rows' codes and of their scaling, if any."""
    spec = plan.tables[table]
    _, bits, head, _ = FORMATS[spec.format]
    codes = rows[:, head : spec.row_bytes]
    return (codecs.NBit(bits), codes, rows[:, :head]) if head else (plan.fp8, codes, None)


def _checked_peaks(plan: Plan, table: int, values: Tensor, ids: Tensor) -> Tensor:
    """Refuses a row that is too large or not finite, and gives each row's largest magnitude."""
    name = plan.tables[table].format
    lowest, highest = values.amin(1), values.amax(1)
    peaks, lowest, highest = torch.maximum(-lowest, highest), lowest.float(), highest.float()
    if name == "fp8":
        fits = peaks.float() <= plan.fp8.largest
        limit = f"values within ±{plan.fp8.largest:g}, unless fp8_exponent_bias is lower"
    elif name in _FLOATS:
        fits = peaks.to(_FLOATS[name]).isfinite()
        limit = f"values within ±{torch.finfo(_FLOATS[name]).max:g}"
    else:
        # An infinite bias gives an infinite scale.
        fits = ((highest - lowest.half()) / (2 ** FORMATS[name].bits - 1)).half().isfinite()
        limit = "a row's least value, and the step between its codes, in fp16"
    if fits.all():
        return peaks
    position = int((~fits).nonzero()[0])
    row, where = values[position], f"row {int(ids[position])} of {plan.describe_table(table)}"
    if not row.isfinite().all():
        raise InputError(f"{where} holds {'NaN' if row.isnan().any() else 'infinity'}")
    raise InputError(
        f"{where} ranges from {float(row.min()):g} to {float(row.max()):g}, but {name} "
        f"stores {limit}"
    )
