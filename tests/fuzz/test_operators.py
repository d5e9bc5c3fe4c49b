"""Each operator gives a result that depends only on its arguments, or else says what is wrong."""

import contextlib

import pytest
import torch

import fbgemm_jit as fj
from tests.fuzz.damage import damaged, other_fresh_memory
from tests.ops import quantize_support, test_pruning, test_pruning_update
from tests.ops.calls import assert_alike, on, outcome, tensors_in
from tests.ops.cases import CASES, Draw
from tests.stand_in import backend as stand_in

# Asking for more memory than there is, or than 64 bits can count, is torch's to refuse.
TOO_LARGE = ("can't allocate memory", "overflow")


def bytes_left_by(operator, arguments, seed):
    """Of the results, even if a GPU reports a fault later."""
    torch.manual_seed(seed)
    # Bad offsets may make segments overlap, and then the threads' order decides between them.
    stand_in.reseed(seed)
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


def check_damaged(operator, valid, draw):
    spoilt, seed = damaged(valid, draw), draw.getrandbits(32)
    try:
        first = bytes_left_by(operator, spoilt, seed)
        with other_fresh_memory():
            second = bytes_left_by(operator, spoilt, seed)
        assert all(torch.equal(a, b) for a, b in zip(first, second, strict=True))
    except Exception as error:
        raise AssertionError(f"valid {valid}\ndamaged {spoilt}") from error


@pytest.mark.parametrize("case", CASES.values(), ids=CASES)
def test_valid_and_damaged_calls(case, backend, seeds):
    operator = getattr(fj.ops, case.name)
    for seed in seeds:
        draw = Draw(case.name, seed)
        valid = case.make(draw)
        if seed % 4 == 0:
            assert_alike(outcome(operator, valid), outcome(case.reference, valid), case.exact)
        check_damaged(operator, valid, draw)


def other_call(name, draw, backend):
    """For the Quantize and pruning operators, whose results have tests of their own."""
    torch.manual_seed(draw.getrandbits(32))
    if name in quantize_support.NAMES:
        x = draw.floats(draw.size(), 8 * draw.size(5, least=1), dtype=torch.float32)
        names = (argument.name for argument in getattr(fj.ops, name).default._schema.arguments)
        return dict(zip(names, quantize_support.calls(x)[name], strict=False))
    if name == test_pruning_update.NAME:
        placement, alignment = test_pruning_update.own_placement(backend), draw.choice([1, 16])
        return test_pruning_update.make_case(placement, alignment, draw.int, 12)[0]
    if name == test_pruning.PRUNE:
        rows = draw.size(20)
        return {
            "weight": draw.floats(rows, draw.size()),
            "indicator": draw.floats(rows, dtype=torch.float32),
            "threshold": 0.5,
            "compressed_indices_dtype": draw.int,
            "min_num_rows": draw.size(rows),
            "min_save_ratio": 2.0,
        }
    assert name in (*test_pruning.LOOKUPS, test_pruning.INSERT), f"{name} needs a case"
    return test_pruning.Case(draw.int, bags=2).arguments(name)


# Those on unified memory, and lxu_cache_slot, run no kernel.
OTHERS = [
    name
    for name, function in fj.ops.declared.items()
    if name not in (*CASES, "lxu_cache_slot") and not function.__module__.endswith("unified_memory")
]


@pytest.mark.parametrize("name", OTHERS)
def test_the_other_operators(name, backend, seeds):
    for seed in seeds:
        draw = Draw(name, seed)
        valid = other_call(name, draw, backend)
        outcome(getattr(fj.ops, name), valid)
        check_damaged(getattr(fj.ops, name), valid, draw)
