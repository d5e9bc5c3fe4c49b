"""The entry of a checkpoint that says what its numbers mean: the rule, pooling and so on."""

import json
import zlib
from typing import NamedTuple

import torch
from torch import Tensor

from fbgemm_jit import optim
from fbgemm_jit.embedding.store import Plan
from fbgemm_jit.embedding.store.tensors import is_plain

KEY = "table_meaning"
# Only if some table has its own rule.
RULES_KEY = "table_rules"
# Checkpoints hold the positions, so new ones go last.
_POOLINGS = "sum", "mean", "none", "max"
_POOLING_UNIT, _NAME_UNIT = 2**28, 2**32


def code(data: object) -> int:
    """Stands for a name or other plain data in a tensor. Only None gives 0."""
    return 0 if data is None else 1 + zlib.crc32(json.dumps(data).encode())


def own_rules(plan: Plan) -> list[list[int]]:
    """Gives for each table the codes of its own rule and of that one's options, or zeros."""
    return [[code(t.rule and t.rule.name), code(t.rule and t.rule.options)] for t in plan.tables]


class Meaning(NamedTuple):
    """The codes for a checkpoint's rule, pooling, padding and features."""

    # The codes of the rule's name and of its options. A module from an old pickle lacks the latter.
    rule: int
    options: int
    # Whether the stored rows lack a decay that only the rule can work out.
    is_lazy: int
    pooling: int
    # The code of each table's padding_idx.
    padding: int
    # Each one's table; above that its own pooling, if it has one; and then its name's code.
    features: list[int]

    @staticmethod
    def of(plan: Plan) -> "Meaning":
        """Gives the meaning of the checkpoints of a module with this plan."""
        rule = plan.rule
        return Meaning(
            code(rule and rule.name),
            code(rule and rule.options),
            int(rule is not None and rule.lookup_scale is not None),
            _POOLINGS.index(plan.pooling),
            code(_paddings(plan)) if plan.has_padding else 0,
            [_feature_code(plan, f) for f in range(len(plan.features))],
        )

    @staticmethod
    def read(entry: object) -> "Meaning | None":
        """Parses a checkpoint's entry, or gives None if it is missing or damaged."""
        if not (isinstance(entry, Tensor) and is_plain(entry) and entry.dtype is torch.int64):
            return None
        if entry.layout is not torch.strided or entry.ndim != 1 or len(entry) < 7:
            return None
        checksum, *numbers = entry.tolist()
        return Meaning._make([*numbers[:5], numbers[5:]]) if checksum == code(numbers) else None

    def as_entry(self) -> list[int]:
        """Gives the numbers that a checkpoint holds, after their checksum."""
        # Transformers leaves any bytes in a buffer that an older checkpoint lacks.
        numbers = [*self[:5], *self.features]
        return [code(numbers), *numbers]

    def conflict(self, plan: Plan) -> str | None:
        """Says how a module with this plan would misread the checkpoint, if it would."""
        ours = Meaning.of(plan)
        # Without a rule on one side there is no state or rate to misread.
        if self.rule != ours.rule and (self.is_lazy or (self.rule and ours.rule)):
            names = {code(name): name for name in optim.__all__}
            saved, own = names.get(self.rule, "another rule"), plan.rule and plan.rule.name
            return f"was trained by {saved}, but this module has {own or 'no fused optimizer'}"
        if plan.rule and self.options and ours.options not in (0, self.options):
            return f"was trained by {plan.rule.name} with other options than this module's"
        if (tables := [each % _POOLING_UNIT for each in self.features]) != list(plan.features):
            return (
                f"has features that read the tables {tables!s:.200}, but this module's read "
                f"{list(plan.features)!s:.200}"
            )
        # As with tables, a feature may get another name, but not the place of another.
        places = {each // _NAME_UNIT: f for f, each in enumerate(self.features)}
        for f, name in enumerate(each // _NAME_UNIT for each in ours.features):
            if name and name in places and self.features[f] // _NAME_UNIT != name:
                owner = plan.describe_feature(f)
                return f"has {owner} at position {places[name]}, but this module has it at {f}"
            if (pooling := self._pooling_of(f)) != ours._pooling_of(f):
                owner = f" for {plan.describe_feature(f)}" if name else ""
                return (
                    f"was saved with pooling={pooling!r}{owner}, but this module has "
                    f"{ours._pooling_of(f)!r}"
                )
        if self.padding != ours.padding:
            indices = _paddings(plan)
            return f"was saved with another padding_idx than this module's {indices!s:.200}"
        return None

    def _pooling_of(self, feature: int) -> str:
        own = self.features[feature] % _NAME_UNIT // _POOLING_UNIT
        return dict(enumerate(_POOLINGS)).get(own - 1 if own else self.pooling, "unknown")


def _paddings(plan: Plan) -> list[int | None]:
    return [(table.keys or table).padding_idx for table in plan.tables]


def _feature_code(plan: Plan, feature: int) -> int:
    """Packs a feature's table, pooling and name into one number.

    Names add nothing to the entry's length, which some loaders hold to the module's own.
    """
    pooling = 1 + _POOLINGS.index(plan.poolings[feature]) if plan.poolings else 0
    name = 1 + code(plan.feature_names[feature]) % 2**30 if plan.feature_names else 0
    return plan.features[feature] + pooling * _POOLING_UNIT + name * _NAME_UNIT
