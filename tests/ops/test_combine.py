"""Input combine, beyond what tests/ops/cases covers."""

import pytest
import torch

import fbgemm_jit as fj
from tests.ops.calls import assert_alike, outcome
from tests.ops.cases import CASES, offsets_of

t = torch.tensor
NONE = torch.empty(0)
SHARED = {"indices_list": [t([1, 2]), t([3, 4, 5])], "per_sample_weights": [NONE, NONE]}
LENGTHS = SHARED | {"lengths_list": [t([2]), t([1, 2])]}
OFFSETS = SHARED | {
    "offsets_list": [t([0, 2]), t([0, 1, 3])],
    "include_last_offsets": t([True, True]),
}


def test_a_feature_that_uses_none_of_its_indices_gives_them_all_to_the_tail(device):
    call = OFFSETS | {
        "offsets_list": [t([0, 0]), t([0, 1, 2])],
        "per_sample_weights": [t([6.0, 7]), t([8.0, 9, 10])],
    }
    results, _ = outcome(fj.ops.tbe_input_combine, call, device)
    assert [r.tolist() for r in results] == [[3, 4, 1, 2, 5], [0, 0, 1, 2], [8, 9, 1, 1, 1]]


@pytest.mark.parametrize("name", [name for name in CASES if "tbe_input_combine" in name])
def test_many_features_on_several_threads(name, device, set_threads):
    set_threads(2)
    lengths = [torch.randint(3, (200 - f,)) for f in range(130)]
    sizes = [int(part.sum()) + f % 3 for f, part in enumerate(lengths)]
    call = {
        "indices_list": [torch.randint(2**31, (size,)) for size in sizes],
        "per_sample_weights": [torch.randn(size * (size % 2)) for size in sizes],
    }
    if name.endswith("length"):
        call["lengths_list"] = lengths
    else:
        call["offsets_list"] = [*map(offsets_of, lengths)]
        call["include_last_offsets"] = torch.ones(130, dtype=torch.bool)
    if name.startswith("padding"):
        call["batch_size"] = 200
    assert_alike(outcome(getattr(fj.ops, name), call, device), outcome(CASES[name].reference, call))


@pytest.mark.parametrize(
    ("valid", "argument", "second", "message"),
    [
        (LENGTHS, "indices_list", t([3, 2**31, 5]), "indices_list[1][1] is 2147483648"),
        (OFFSETS, "indices_list", t([3, 4, -(2**32)]), "indices_list[1][2] is -4294967296"),
        (LENGTHS, "lengths_list", t([1, 2**32]), "lengths_list[1][1] is 4294967296"),
        (LENGTHS, "per_sample_weights", t([1.0]), "per_sample_weights[1] has 1 entries"),
        (OFFSETS, "offsets_list", t([0, 1, 4]), "offsets_list[1][2] is 4, but must be from 0 to 3"),
        (OFFSETS, "offsets_list", t([0, 2**31 - 2, 3]), "is 2147483646, which does not fit int32"),
        (OFFSETS, "offsets_list", NONE.long(), "offsets_list[1] is empty"),
    ],
)
def test_bad_input_is_named(valid, argument, second, message, device):
    operator = (
        fj.ops.tbe_input_combine if valid is OFFSETS else fj.ops.tbe_input_combine_with_length
    )
    with pytest.raises(fj.InputError) as raised:
        outcome(operator, valid | {argument: [valid[argument][0], second]}, device)
    assert message in str(raised.value)


@pytest.mark.parametrize(("suffix", "valid"), [("", OFFSETS), ("_with_length", LENGTHS)])
def test_more_bags_than_the_batch_holds_are_refused(suffix, valid, device):
    operator = getattr(fj.ops, f"padding_fused_tbe_input_combine{suffix}")
    with pytest.raises(fj.InputError, match=r"_list\[1\] has 2 bags, but batch_size is 1"):
        outcome(operator, valid | {"batch_size": 1}, device)


def test_views_are_read_as_they_show_and_short_storage_is_refused(device):
    ids = t([0, 3, 4, 5], device=device)
    lengths, weights = [t([3], device=device)], [NONE.to(device)]
    for view in (ids[1:], (-ids[1:])._neg_view(), ids.repeat_interleave(2)[2::2], ids.int()[1:]):
        found = fj.ops.tbe_input_combine_with_length([view], lengths, weights)
        assert found[0].tolist() == [3, 4, 5]
    view = ids[1:]
    ids.untyped_storage().resize_(ids.nbytes - 1)
    with pytest.raises(fj.InputError, match=r"the storage of indices_list\[0\] has been freed"):
        fj.ops.tbe_input_combine_with_length([view], lengths, weights)
