"""The description of one table."""

import dataclasses
import operator
from collections.abc import Iterator, Sequence
from typing import Any, ClassVar

from fbgemm_jit.errors import InputError

# The backward pass sorts rows as 32-bit numbers, and keeps one for ids that it skips.
MAX_ROWS = 2**32 - 1
MAX_DIM = 2**24
_CHUNK_BYTES = 8 << 20


@dataclasses.dataclass(frozen=True)
class Table:
    """A table of `rows` vectors, each `dim` wide. Its name is for accessors and error messages."""

    rows: int
    dim: int
    name: str | None = None

    _fewest_rows: ClassVar[int] = 1

    def __post_init__(self) -> None:
        if not isinstance(self.name, str | None):
            raise InputError(f"a table's name must be a string, not {self.name!r}")
        owner = "a table" if self.name is None else f"table {self.name!r}"
        for field, least, limit in (("rows", self._fewest_rows, MAX_ROWS), ("dim", 1, MAX_DIM)):
            value = integer_or_none(getattr(self, field))
            if value is None or not least <= value <= limit:
                raise InputError(
                    f"{field} of {owner} must be an integer from {least} to {limit}, "
                    f"not {getattr(self, field)!r}"
                )
            object.__setattr__(self, field, value)


class Shard(Table):
    """One rank's part of a table, which may have no rows."""

    _fewest_rows = 0


def find_table(tables: Sequence[Table], table: int | str) -> int:
    """The position of a table that is given by position or by name."""
    names = [candidate.name for candidate in tables]
    position = names.index(table) if isinstance(table, str) and table in names else None
    position = integer_or_none(table) if position is None else position
    if position is None or not 0 <= position < len(tables):
        named = "".join(f", {name!r}" for name in names if name is not None)
        raise InputError(f"there is no table {table!r}; there are 0 to {len(tables) - 1}{named}")
    return position


def row_chunks(rows: int, row_bytes: int) -> Iterator[slice]:
    """Parts of a table that are small enough to copy."""
    step = max(_CHUNK_BYTES // row_bytes, 1)
    return (slice(start, min(start + step, rows)) for start in range(0, rows, step))


def integer_or_none(value: Any) -> int | None:
    """Accepts NumPy's and torch's integers as well as Python's."""
    try:
        return None if isinstance(value, bool) else operator.index(value)
    except TypeError:
        return None
