"""The description of one quantized table, and the formats of its rows."""

import dataclasses
from typing import NamedTuple

import torch

from fbgemm_jit.embedding.table import MAX_ROWS, Table, integer_or_none
from fbgemm_jit.errors import InputError


class Format(NamedTuple):
    # FBGEMM's number for it, which checkpoints hold.
    number: int
    bits: int
    # The fp16 scale and bias that come before the codes.
    head_bytes: int
    # For plain floats, which torch can cast to.
    dtype: torch.dtype | None = None


FORMATS = {
    "fp32": Format(0, 32, 0, torch.float32),
    "fp16": Format(1, 16, 0, torch.float16),
    "fp8": Format(6, 8, 0),
    "int8": Format(2, 8, 4),
    "int4": Format(3, 4, 4),
    "int2": Format(4, 2, 4),
}


@dataclasses.dataclass(frozen=True)
class QuantizedTable(Table):
    """A table whose rows are in `format`: "fp32", "fp16", "fp8", "int8", "int4" or "int2".

    A pruned table still has `rows` ids, but stores only `kept_rows` rows. With a `path`, it is
    served read-only from a file that `save_table` or `quantize` has written.
    """

    format: str = dataclasses.field(default="int8", kw_only=True)
    kept_rows: int | None = dataclasses.field(default=None, kw_only=True)

    def __post_init__(self) -> None:
        super().__post_init__()
        owner = "a table" if self.name is None else f"table {self.name!r}"
        if not isinstance(self.format, str) or self.format not in FORMATS:
            raise InputError(
                f"the format of {owner} must be one of {', '.join(FORMATS)}, not {self.format!r}"
            )
        bits = FORMATS[self.format].bits
        if self.dim * bits % 8:
            raise InputError(
                f"{self.format} rows must fill whole bytes, so the dim of {owner} must be a "
                f"multiple of {8 // bits}, not {self.dim}"
            )
        if self.kept_rows is not None:
            kept = integer_or_none(self.kept_rows)
            if kept is None or not 0 <= kept <= MAX_ROWS:
                raise InputError(
                    f"kept_rows of {owner} must be None or an integer from 0 to {MAX_ROWS}, "
                    f"not {self.kept_rows!r}"
                )
            object.__setattr__(self, "kept_rows", kept)


def stored_rows(table: QuantizedTable) -> int:
    return table.rows if table.kept_rows is None else table.kept_rows


def row_bytes(table: QuantizedTable) -> int:
    """Without padding."""
    return FORMATS[table.format].head_bytes + table.dim * FORMATS[table.format].bits // 8
