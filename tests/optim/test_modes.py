"""Every combination of FBGEMM's modes. Traced rules are evaluated in torch, to spare the builds."""

import itertools

import pytest
import torch

from fbgemm_jit.optim.trace import trace
from tests.optim import cases

DECAYS = [None, "l2", "decoupled"]
CASES = [
    *itertools.starmap(cases.rowwise, itertools.product(DECAYS, [None, 2.0], [False, True])),
    *itertools.starmap(cases.cowclip, itertools.product(DECAYS, cases.HALFLIVES)),
    *itertools.starmap(
        cases.counter,
        itertools.product([*DECAYS, "adagradw"], cases.LR_MODES, [False, True], cases.HALFLIVES),
    ),
]


def evaluate(optimizer, w, g, states, step):
    """Gives the new rows, and the new per-row states."""
    rule, hyperparameters = trace(optimizer)
    values = []
    for node in rule.nodes:
        inputs = [values[i] for i in node.inputs]
        if node.op == "hyperparameter":
            value = hyperparameters[rule.hyperparameters[node.number]]
        elif node.op == "state":
            value = states[rule.states[node.number].name]
        elif node.op == "sum":
            value = inputs[0].sum(1, keepdim=True)
        elif node.op == "where":
            value = torch.where(inputs[0] != 0, *inputs[1:])
        elif inputs:
            value = getattr(torch, node.op)(*inputs)
        else:
            leaves = {"weight": w, "gradient": g, "dim": w.shape[1], "step": step}
            value = node.number if node.op == "constant" else leaves[node.op]
        values.append(torch.as_tensor(value, dtype=torch.float64))
    new = {s.name: values[s.value].expand(len(w), 1) for s in rule.states if s.kind == "row"}
    return values[rule.weight], new


@pytest.mark.parametrize("case", CASES, ids=repr)
def test_the_traced_rule_is_the_reference(case):
    w, g = torch.randn(2, 200, 5, dtype=torch.float64)
    states = {name: torch.randint(12, (200, 1)).double() for name in case.states}
    actual = evaluate(case.optimizer, w, g, {**states, "largest_row_counter": 8}, step=12)
    extra = {"max_counter": 9} if case.max_counter_every else {}
    rows = case.rule(w, g, states, 12, **extra)
    torch.testing.assert_close(actual, (rows, states), rtol=1e-12, atol=1e-12)
