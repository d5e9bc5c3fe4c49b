"""Tells whether a table's values suit the range of the format that is to hold them."""

import dataclasses
import math

import torch
from torch import Tensor

from fbgemm_jit.embedding.store.layout import row_chunks
from fbgemm_jit.embedding.store.values import decode_rows
from fbgemm_jit.errors import InputError

# More than float32 has exponents.
_BINS = 512


def _bins() -> Tensor:
    return torch.zeros(_BINS, dtype=torch.float64, device="cpu")


@dataclasses.dataclass
class Magnitudes:
    """Sums up the *peaks* of a table's rows, each row's largest magnitude, but for zero rows."""

    least: float = math.inf
    largest: float = 0
    # By the binary exponent of the peaks: their count, and their squares without that exponent.
    _counts: Tensor = dataclasses.field(default_factory=_bins)
    _squares: Tensor = dataclasses.field(default_factory=_bins)

    def add(self, peaks: Tensor) -> None:
        """Counts more rows by their peaks, except those that are zero, NaN or infinite."""
        peaks = peaks[(peaks > 0) & (peaks < math.inf)].to("cpu", torch.float64)
        if len(peaks):
            self.least = min(self.least, float(peaks.min()))
            self.largest = max(self.largest, float(peaks.max()))
            fractions, exponents = torch.frexp(peaks)
            bins = (exponents + _BINS // 2).clamp(0, _BINS - 1)
            self._counts += torch.bincount(bins, minlength=_BINS)
            self._squares += torch.bincount(bins, fractions.square(), _BINS)

    @property
    def typical(self) -> float:
        """The root mean square, so that rows near zero hardly count against a table.

        The largest hundredth of the rows is left out, or one of them could stand for all.
        """
        if not (rows := int(self._counts.sum())):
            return math.inf
        kept = self._counts.cumsum(0).clamp(max=rows - rows // 100)
        shares = kept.diff(prepend=kept.new_zeros(1)) / self._counts.clamp(min=1)
        scales = torch.arange(-_BINS // 2, _BINS // 2, device="cpu").double().mul(2).exp2()
        return math.sqrt((self._squares * shares * scales).sum() / kept[-1])

    def check(self, least: float, owner: str, format: str, remedy: str) -> None:
        """Refuses rows whose typical peak is below `least`."""
        if self.typical < least:
            raise InputError(
                f"the values of {owner} are too small for {format}: its rows typically reach "
                f"{self.typical:.2g}, and would have to reach {least:.2g}; {remedy}"
            )


def peaks_of(values: Tensor) -> Tensor:
    """Gives each row's largest magnitude."""
    # torch has few operations on 8-bit floats.
    values = values.float() if values.itemsize == 1 else values
    return torch.maximum(-values.amin(1), values.amax(1))


def least_peak(dtype: torch.dtype) -> float:
    """Gives the least peak that suits a dtype.

    A row that peaks lower is left with fewer than 7 bits, or fewer than the dtype has.
    """
    info = torch.finfo(dtype)
    return info.smallest_normal * min(128 * info.eps, 1)


def check_cast(rows: Tensor, dtype: torch.dtype, owner: str) -> None:
    """Refuses floats or trained uint8 rows that a cast would flush to zero or make infinite."""
    if rows.is_meta or dtype not in (torch.float16, torch.float8_e4m3fn) or rows.dtype == dtype:
        return
    seen, largest = Magnitudes(), torch.finfo(dtype).max
    for chunk in row_chunks(len(rows), 4 * rows.shape[1]):
        seen.add(peaks_of(decode_rows(rows[chunk])))
    if seen.largest > largest:
        raise InputError(
            f"the values of {owner} reach {seen.largest:g}, but {dtype} ends at {largest:g}; "
            "use a wider dtype"
        )
    # Rows that were drawn in float8 peak just under its least normal number.
    seen.check(least_peak(dtype) / 2, owner, str(dtype), "use bfloat16, float32 or uint8 rows")
