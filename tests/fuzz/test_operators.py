"""Each operator gives a result that depends only on its arguments, or else says what is wrong."""

import contextlib

import pytest
import torch

import fbgemm_jit as fj
from tests.fuzz.damage import damaged, other_fresh_memory
from tests.ops.calls import assert_alike, on, outcome, tensors_in
from tests.ops.cases import CASES, Draw

# Asking for more memory than there is, or than 64 bits can count, is torch's to refuse.
TOO_LARGE = ("can't allocate memory", "overflow")


def bytes_left_by(operator, arguments):
    """Of the results, even if a GPU reports a fault later."""
    torch.manual_seed(0)
    arguments, results = on("cpu", arguments), []
    try:
        results = tensors_in(operator(**arguments))
    except fj.InputError:
        pass
    except RuntimeError as error:
        if not any(words in str(error) for words in TOO_LARGE):
            raise
    with contextlib.suppress(fj.InputError):
        fj.ops.synchronize("cpu")
    return [result.reshape(-1).contiguous().view(torch.uint8) for result in results]


@pytest.mark.parametrize("case", CASES.values(), ids=CASES)
def test_valid_and_damaged_calls(case, backend, pytestconfig):
    operator, seeds = getattr(fj.ops, case.name), pytestconfig.getoption("--fuzz-seeds")
    for seed in range(1000, 1000 + seeds):
        draw = Draw(case.name, seed)
        valid = case.make(draw)
        spoilt = damaged(valid, draw)
        try:
            if seed % 4 == 0:
                assert_alike(outcome(operator, valid), outcome(case.reference, valid), case.exact)
            first = bytes_left_by(operator, spoilt)
            with other_fresh_memory():
                second = bytes_left_by(operator, spoilt)
            assert all(torch.equal(a, b) for a, b in zip(first, second, strict=True))
        except Exception as error:
            raise AssertionError(f"seed {seed}:\nvalid {valid}\ndamaged {spoilt}") from error
