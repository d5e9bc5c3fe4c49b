"""What one table of a plan is: its width, place, format, rule and keys."""

from typing import Literal, NamedTuple

from fbgemm_jit.embedding.store.formats import FORMATS
from fbgemm_jit.optim.rule import Rule

Placement = Literal["device", "host", "cached"]
# The memory that holds a table. A cached table is in the host's. A keyed one that is trained has
# memory of its own on the device, or in its file.
Region = Literal["device", "host", "file", "keyed"]
# What a keyed table's padding key becomes among its rows, as a pruned table's padding does.
REMAPPED_PADDING = -2


class Keying(NamedTuple):
    """What a keyed table adds to its plan. These are `KeyedTable`'s; serving has only the first."""

    padding_idx: int | None = None
    max_rows: int | None = None
    min_count: int = 1
    max_idle_steps: int | None = None
    eviction: str = "lru"
    init_range: tuple[float, float] = (0.0, 0.0)
    counter_bytes: int = 0


class TablePlan(NamedTuple):
    """One table's part of a plan: all that describes it but its row count."""

    dim: int
    name: str | None = None
    placement: Placement = "device"
    path: str | None = None
    # Empty for a trained table, whose rows have the dtype of their tensor.
    format: str = ""
    is_pruned: bool = False
    # Updates obey the store's plan in this, and not that of their lookup.
    frozen: bool = False
    # In place of the plan's.
    rule: Rule | None = None
    # These are `Table`'s, and say how lookups treat it. The index counts from the first row.
    padding_idx: int | None = None
    max_norm: float | None = None
    norm_type: float = 2.0
    scale_grad_by_freq: bool = False
    # If its ids are keys. Its `padding_idx` is then None or `REMAPPED_PADDING`.
    keys: Keying | None = None

    @property
    def region(self) -> Region:
        """Where the table's rows are kept: "device", "host", "file" or "keyed"."""
        if self.keys and not self.format:
            return "keyed"
        if self.path:
            return "file"
        return "device" if self.placement == "device" else "host"

    @property
    def row_bytes(self) -> int:
        """The size of a quantized row, without padding."""
        return FORMATS[self.format].head_bytes + self.dim * FORMATS[self.format].bits // 8
