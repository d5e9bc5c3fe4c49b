"""Works out which rule trains each table of a module, and refuses those that do not fit."""

import dataclasses
from collections.abc import Sequence
from typing import Any

from fbgemm_jit.embedding import limits
from fbgemm_jit.embedding.store import Plan, TablePlan
from fbgemm_jit.errors import InputError
from fbgemm_jit.optim import Optimizer
from fbgemm_jit.optim.rule import Node, Rule, Scope
from fbgemm_jit.optim.trace import trace

# The plan's rule if only tables have optimizers. It trains none, but the rows are still fused.
ONLY_OWN = Rule("only its tables' own optimizers", (), (Node("weight", Scope.ELEMENT),), weight=0)


@dataclasses.dataclass(frozen=True)
class LeftOut(Optimizer):
    """Stands for a user's optimizer in a pickled table, which has to open without its class."""

    name: str
    has_built_in_checks: bool
    derived_numbers: tuple[str, ...]


def for_pickle(table: Any, plan: TablePlan) -> Any:
    """Gives a table's description without a user's optimizer, whose class a pickle may lack."""
    optimizer = table.optimizer
    if not plan.rule or type(optimizer).__module__.startswith("fbgemm_jit."):
        return table
    derived = limits.derived_numbers(optimizer, plan.rule.hyperparameters)
    left_out = LeftOut(plan.rule.name, limits.has_built_in_checks(optimizer), derived)
    return dataclasses.replace(table, optimizer=left_out)


def trace_all(
    optimizer: Optimizer | None, tables: Sequence[Any], plans: Sequence[TablePlan]
) -> tuple[dict[str, Any], dict[str, float]]:
    """Gives the plan's `rule` and `tables`, and the values of its `numbers`."""
    rule, numbers = (None, {}) if optimizer is None else trace(optimizer)
    traced = []
    for t, (table, plan) in enumerate(zip(tables, plans, strict=True)):
        if isinstance(table.optimizer, LeftOut):
            raise InputError(
                f"table {t} is from a copied or pickled module, which keeps only the rule of "
                f"{table.optimizer.name}; give it that optimizer again"
            )
        own, values = (None, {}) if table.optimizer is None else trace(table.optimizer)
        if "max_gradient" in numbers or "max_gradient" in values:
            raise InputError("max_gradient is the module's hyperparameter; rename the optimizer's")
        numbers |= {f"{t}_{name}": value for name, value in values.items()}
        rule = rule or (own and ONLY_OWN)
        traced.append(plan._replace(rule=own, frozen=table.frozen))
    return {"rule": rule, "tables": tuple(traced)}, numbers


def with_frozen(plan: Plan, table: int, frozen: bool) -> Plan:
    tables = list(plan.tables)
    tables[table] = tables[table]._replace(frozen=frozen)
    return dataclasses.replace(plan, tables=tuple(tables))


def check(plan: Plan, follows_schedule: bool) -> None:
    """Refuses frozen tables, rules and schedules that do not go together."""
    if plan.frozen and plan.rule is None:
        raise InputError(
            f"{plan.describe_table(min(plan.frozen))} cannot be frozen without a fused optimizer, "
            "since all rows are then one parameter, which weight decay would move; give it a "
            "module of its own, and call requires_grad_(False) on that"
        )
    for t in plan.rule_groups[0].tables if plan.rule == ONLY_OWN else ():
        if t not in plan.frozen:
            raise InputError(
                f"{plan.describe_table(t)} has no fused optimizer, but other tables have; give one "
                "to it or to the module, or make it frozen"
            )
    rules = [group.rule for group in plan.rule_groups if group.rule != ONLY_OWN]
    if follows_schedule and not (rules and all("lr" in rule.hyperparameters for rule in rules)):
        raise InputError("follow_schedule=True needs a fused optimizer that has an lr")
    for rule in (rule for rule in rules if rule.lookup_scale is not None):
        if follows_schedule:
            raise InputError(
                f"the lookups of {rule.name} could not follow another optimizer's schedule as its "
                "updates would; give a scheduler as_optimizer() in place of follow_schedule=True"
            )
        if plan.frozen or plan.rule_groups[1:]:
            raise InputError(
                f"{rule.name} decays every row that its module looks up, so it must be the "
                "module's optimizer, with no table that is frozen or has its own; use two modules"
            )
