"""The description of a feature that has a name."""

import dataclasses
import functools
from collections.abc import Mapping, Sequence
from typing import Any

from fbgemm_jit.embedding.store import Plan
from fbgemm_jit.embedding.store.plan import Pooling
from fbgemm_jit.errors import InputError


@dataclasses.dataclass(frozen=True)
class Feature:
    """An input of a model, which reads `table` with its own `pooling` or else the module's.

    `table` is a name or a position.
    """

    table: int | str
    pooling: Pooling | None = None


Features = Sequence[int | str] | Mapping[str, int | str | Feature]


def read_features(features: Mapping[Any, Any], pooling: Any) -> tuple[list[Any], dict[str, Any]]:
    """Gives each feature's table as it was given, and the fields of a `Plan` that name them."""
    for name in features:
        if not isinstance(name, str):
            raise InputError(f"a feature's name must be a string, not {name!r}")
    given = [each if isinstance(each, Feature) else Feature(each) for each in features.values()]
    poolings = tuple(pooling if each.pooling is None else each.pooling for each in given)
    fields = {"feature_names": tuple(features), "poolings": poolings}
    return [each.table for each in given], fields


def features_of(plan: Plan) -> Features:
    """Gives the argument `features` that makes the same features, beside the plan's `pooling`."""
    if not plan.feature_names:
        return list(plan.features)
    if not plan.poolings:
        return dict(zip(plan.feature_names, plan.features, strict=True))
    return dict(zip(plan.feature_names, map(Feature, plan.features, plan.poolings), strict=True))


def direct_plan(text: str, table: int) -> str:
    """Gives the plan of a lookup that reads a table's rows as a matrix product would."""
    return _direct_plan(text, table)


# What `assume_constant_result` does, without importing the compiler.
direct_plan._dynamo_marked_constant = True  # type: ignore[attr-defined]


@functools.lru_cache(64)
def _direct_plan(text: str, table: int) -> str:
    plan = Plan.from_text(text)
    if table not in plan.features:
        raise InputError(f"no feature reads {plan.describe_table(table)}, so it cannot be trained")
    as_stored = {"padding_idx": None, "max_norm": None, "scale_grad_by_freq": False}
    tables = tuple(each._replace(**as_stored) for each in plan.tables)  # type: ignore[arg-type]
    unnamed: dict[str, Any] = {"feature_names": (), "poolings": (), "part_of": ()}
    return dataclasses.replace(
        plan, tables=tables, features=(table,), pooling="none", output="float32", **unnamed
    ).text
