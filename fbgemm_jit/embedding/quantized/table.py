"""The description of one quantized table."""

import dataclasses

from fbgemm_jit.embedding.store.formats import FORMATS
from fbgemm_jit.embedding.store.served_keys import MAX_KEYS
from fbgemm_jit.embedding.store.table_plan import REMAPPED_PADDING, Keying, TablePlan
from fbgemm_jit.embedding.table import MAX_ROWS, Table, checked_integer, integer_or_none
from fbgemm_jit.errors import InputError


@dataclasses.dataclass(frozen=True)
class QuantizedTable(Table):
    """A table whose rows are in `format`: "fp32", "fp16", "fp8", "int8", "int4" or "int2".

    A pruned table still has `rows` ids, but stores only `kept_rows` rows. With a `path`, it is
    served read-only from a file that `save_table` or `quantize` has written.

    With `rows=None` it is keyed: any int64 is an id, and it grows as `update_rows` adds keys.
    """

    rows: int | None  # type: ignore[assignment]
    format: str = dataclasses.field(default="int8", kw_only=True)
    kept_rows: int | None = dataclasses.field(default=None, kw_only=True)

    def __post_init__(self) -> None:
        owner = "a table" if self.name is None else f"table {self.name!r}"
        if self.rows is None:
            self._check_keyed(owner)
        else:
            super().__post_init__()
        if not isinstance(self.format, str) or self.format not in FORMATS:
            raise InputError(
                f"the format of {owner} must be one of {', '.join(FORMATS)}, not {self.format!r}"
            )
        if self.optimizer is not None:
            raise InputError(f"{owner} is quantized, so it cannot have an optimizer")
        if self.max_norm is not None or self.scale_grad_by_freq:
            raise InputError(
                f"max_norm and scale_grad_by_freq are for training, but {owner} is quantized; "
                "quantize() applies a trained table's max_norm to its rows"
            )
        bits = FORMATS[self.format].bits
        if self.dim * bits % 8:
            raise InputError(
                f"{self.format} rows must fill whole bytes, so the dim of {owner} must be a "
                f"multiple of {8 // bits}, not {self.dim}"
            )
        kept = checked_integer(self.kept_rows, f"kept_rows of {owner}", 0, MAX_ROWS, True)
        object.__setattr__(self, "kept_rows", kept)

    def _check_keyed(self, owner: str) -> None:
        if self.kept_rows is not None or self.placement != "device":
            raise InputError(f"{owner} is keyed, so it can have neither kept_rows nor a placement")
        fixed = dataclasses.replace(self, rows=1, padding_idx=None)
        padding = integer_or_none(self.padding_idx)
        if self.padding_idx is not None and (padding is None or not -(2**63) <= padding < 2**64):
            raise InputError(
                f"padding_idx of {owner} must be None or a key of 64 bits, not {self.padding_idx!r}"
            )
        signed = None if padding is None else (padding + 2**63) % 2**64 - 2**63
        vars(self).update(vars(fixed), rows=None, padding_idx=signed)

    def _to_plan(self) -> tuple[TablePlan, tuple[int, int]]:
        plan = (
            super()._to_plan()[0]._replace(format=self.format, is_pruned=self.kept_rows is not None)
        )
        if self.rows is None:
            padding = None if self.padding_idx is None else REMAPPED_PADDING
            return plan._replace(padding_idx=padding, keys=Keying(self.padding_idx)), (MAX_KEYS, 0)
        return plan, (self.rows, self.rows if self.kept_rows is None else self.kept_rows)

    @staticmethod
    def _from_plan(plan: TablePlan, sizes: tuple[int, int]) -> "QuantizedTable":
        common = dataclasses.asdict(Table._from_plan(plan, sizes))
        kept = sizes[1] if plan.is_pruned else None
        return QuantizedTable(**common, format=plan.format, kept_rows=kept)
