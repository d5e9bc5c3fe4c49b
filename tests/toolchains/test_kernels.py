"""Each rule and each operator once: the ordinary tests' many variants take too long to build."""

import pytest

import fbgemm_jit as fj
from tests.ops.calls import assert_alike, outcome
from tests.ops.cases import CASES, Draw
from tests.optim import test_builtins

RULES = {type(case.optimizer).__name__: case for case in test_builtins.CASES}


@pytest.mark.parametrize("name", RULES)
def test_rule(name, device):
    test_builtins.test_training_follows_the_reference(RULES[name], device)


@pytest.mark.parametrize("name", CASES)
def test_operator(name):
    case = CASES[name]
    # These seeds share their dtypes.
    for seed in range(1, 48, 6):
        arguments = case.make(Draw(name, seed))
        expected = outcome(case.reference, arguments)
        assert_alike(outcome(getattr(fj.ops, name), arguments), expected, case.exact)
