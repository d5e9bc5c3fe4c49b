"""The description of one table."""

import dataclasses
import operator
import os
from collections.abc import Iterator, Sequence
from typing import Any, ClassVar, Literal

from fbgemm_jit.errors import InputError

# The backward pass sorts rows as 32-bit numbers, and keeps one for ids that it skips.
MAX_ROWS = 2**32 - 1
MAX_DIM = 2**24
_CHUNK_BYTES = 8 << 20

Store = Literal["device", "host", "file"]


@dataclasses.dataclass(frozen=True)
class Table:
    """A table of `rows` vectors, each `dim` wide. Its name is for accessors and error messages.

    Its `placement` is the memory of the module's "device", that of the "host", or the latter with
    the hot rows "cached" on the device. With a `path` it lives in that file instead, on the CPU.
    """

    rows: int
    dim: int
    name: str | None = None
    placement: Literal["device", "host", "cached"] = dataclasses.field(
        default="device", kw_only=True
    )
    path: str | os.PathLike[str] | None = dataclasses.field(default=None, kw_only=True)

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
        if self.placement not in ("device", "host", "cached"):
            raise InputError(
                f"the placement of {owner} must be 'device', 'host' or 'cached', "
                f"not {self.placement!r}"
            )
        if self.path is not None:
            if self.placement != "device":
                raise InputError(f"{owner} cannot have both a path and a placement")
            object.__setattr__(self, "path", absolute_path(self.path, f"the path of {owner}"))


class Shard(Table):
    """One rank's part of a table, which may have no rows."""

    _fewest_rows = 0


def store_of(table: Table) -> Store:
    if table.path is not None:
        return "file"
    return "device" if table.placement == "device" else "host"


def absolute_path(path: Any, role: str) -> str:
    text = os.fsdecode(path) if isinstance(path, str | bytes | os.PathLike) else ""
    if not text or "\0" in text:
        raise InputError(f"{role} must be the name of a file, not {path!r}")
    return os.path.join(os.getcwd(), os.path.expanduser(text))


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
