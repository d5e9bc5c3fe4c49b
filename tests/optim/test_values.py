"""Each operation on a `Value`, in a kernel, against the same Python on tensors."""

import dataclasses
import itertools
import math

import pytest
import torch

import fbgemm_jit as fj


def cbrt(a):
    return a.sign() * a.abs().double() ** (1 / 3) if torch.is_tensor(a) else a.cbrt()


ELEMENTWISE = [
    *("a + b", "a - b", "a * b", "a / b", "-a", "a - -b", "a - -2"),
    *("3 + a", "3 - a", "3 * a", "3 / a", "a / 3", "a * math.inf", "a + math.nan"),
    *("a ** b", "2 ** a", "a.pow(b)", "torch.pow(a, b)", "torch.pow(2, a)", "a % 2", "a % -1.5"),
    *(f"a ** {exponent}" for exponent in (0, 1, 2, 3, 0.5, -0.5, -1, -2, 1.5)),
    *(f"a {comparison} b" for comparison in ("<", "<=", ">", ">=", "==", "!=")),
    *("1 < a", "1 >= a", "(a > 0) & (b > 0)", "(a > 0) | (b > 0)", "~(a > b)"),
    *("True & (a > 0)", "False | (a > 0)", "(a > 0) & False", "(a > 0) * b", "abs(a)", "cbrt(a)"),
    *(
        spelling
        for name in ("abs", "sign", "floor", "sqrt", "rsqrt", "square", "exp", "log", "tanh")
        for spelling in (f"a.{name}()", f"torch.{name}(a)")
    ),
    *("a.maximum(b)", "a.minimum(b)", "torch.maximum(a, b)", "torch.minimum(a, b)"),
    *("a.clamp(-1, 2)", "a.clamp(max=b)", "a.clamp(2, -1)", "torch.clamp(a, min=0)"),
    *("torch.clamp(a, -b, b)", "torch.clamp(a, min=b)", "a.where(a > b, 7)"),
    *("torch.where(a > b, a, b)", "torch.where(a > b, 1.0, b)", "torch.where(a > b, 1.0, -2.0)"),
]
REDUCTIONS = [
    *(
        spelling
        for name in ("sum", "mean", "norm", "max", "min")
        for spelling in (f"a.{name}()", f"torch.{name}(a)")
    ),
    # The lanes past the end of a row must count for nothing, whatever a term makes of them.
    *("(a + 1).sum()", "(1 / a).mean()", "(-a.abs()).max()", "a.abs().min()", "(a < 1).sum()"),
    *("(a - a.mean()).norm()", "(b / (a - a.max()).exp().sum()).max()", "a.sum().mean()"),
]
NUMBERS = [-math.inf, -3.0, -0.75, 0.0, 0.5, 1.0, 2.0, 7.25, math.inf, math.nan]
PAIRS = torch.tensor(list(itertools.product(NUMBERS, repeat=2)))


def compute(expression, a, b):
    return eval(expression, {"a": a, "b": b, "torch": torch, "math": math, "cbrt": cbrt})


@dataclasses.dataclass
class Calculator(fj.optim.Optimizer):
    """Holds all the expressions in one kernel, and stores the one that `choice` picks."""

    scope: str
    choice: int = 0
    a: float = 0
    b: float = 0

    def update(self, weight, grad, state):
        a, b = self.a, self.b
        if self.scope != "step":
            declare = state.per_row if self.scope == "row" else state.per_element
            a, b = state["a"], state["b"] = declare("a"), declare("b")
        result = (state.per_element if self.scope == "element" else state.per_row)("result")
        for i, expression in enumerate(REDUCTIONS if self.scope == "fold" else ELEMENTWISE):
            result = torch.where(self.choice == i, compute(expression, a, b), result)
        state["result"] = result
        return weight


def calculator(scope, device, shapes):
    tables = [fj.Table(*shape) for shape in shapes]
    return fj.TableBatchedEmbedding(tables, Calculator(scope), device=device)


def run(tables, **hyperparameters):
    for name, value in hyperparameters.items():
        tables.hyperparameters[name] = value
    ids = torch.arange(tables.tables[0].rows, device=tables.weights.device)
    ids = ids.repeat(len(tables.tables))
    tables(ids, lengths=torch.ones_like(ids)).sum().backward()


def assert_same(actual, expected):
    torch.testing.assert_close(actual.cpu(), expected.float(), rtol=2e-6, atol=2e-6, equal_nan=True)


@pytest.mark.parametrize("scope", ["element", "row"])
@pytest.mark.parametrize("expression", ELEMENTWISE)
def test_operations_on_elements_and_rows(expression, scope, device):
    tables = calculator(scope, device, [(1, 100) if scope == "element" else (100, 1)])
    state, (a, b) = tables.table_state(0), PAIRS.T
    state["a"].copy_(a)
    state["b"].copy_(b)
    run(tables, choice=ELEMENTWISE.index(expression))
    assert_same(state["result"].flatten(), compute(expression, a, b))


@pytest.mark.parametrize("expression", ELEMENTWISE)
def test_operations_on_steps(expression, device):
    tables = calculator("step", device, [(1, 1)])
    pairs = PAIRS[~PAIRS.isnan().any(1)]  # a hyperparameter cannot be NaN
    results = []
    for a, b in pairs.tolist():
        run(tables, choice=ELEMENTWISE.index(expression), a=a, b=b)
        results.append(tables.table_state(0)["result"].clone())
    assert_same(torch.cat(results), compute(expression, *pairs.T.double()))


@pytest.mark.parametrize("expression", REDUCTIONS)
def test_reductions(expression, device):
    tables = calculator("fold", device, [(4, dim) for dim in (1, 3, 16, 37)])
    states = [tables.table_state(table) for table in range(4)]
    for state in states:
        state["a"].uniform_(0.1, 2)[1].neg_()
        state["a"][2, -1] = math.nan
        state["b"].normal_()
    run(tables, choice=REDUCTIONS.index(expression))
    for state in states:
        rows = zip(state["a"].cpu().double(), state["b"].cpu().double(), strict=True)
        assert_same(state["result"], torch.stack([compute(expression, *row) for row in rows]))
