"""In-training pruning. FBGEMM has it only on CUDA, so these numbers were worked out by hand."""

import re

import pytest
import torch
from torch import tensor

import fbgemm_jit as fj
from tests.ops.calls import assert_alike, on, outcome
from tests.ops.cases import CASES
from tests.ops.pruning_support import assert_never_waits

TABLES = {"buffer_offsets": tensor([0, 5, 9]), "emb_sizes": tensor([3, 2])}
ADDRESSES = tensor([0, 1, 2, 0, 0, 0, 1, 0, 0])
INIT = {"address_lookups": torch.full((9,), 7), **TABLES}
PRUNE = INIT | {
    "iter": 3,
    "pruning_interval": 3,
    "address_lookups": ADDRESSES,
    "row_utils": tensor([0.0, 1, 8, 1, 9, 0, 5, 1, 1]),
}
REMAP = {
    "iter": 0,
    "buffer_idx": tensor([1, 0]),
    "feature_lengths": tensor([2, 3]),
    "feature_offsets": tensor([0, 3]),
    "values": tensor([1, 3, 77, 2, 4, 2]),
    "address_lookup": ADDRESSES,
    "row_util": torch.zeros(9),
    "buffer_offsets": TABLES["buffer_offsets"],
}
CALLS = {
    "init_address_lookup": INIT,
    "prune_embedding_tables": PRUNE,
    "remap_indices_update_utils": REMAP,
}


def test_the_first_ids_get_the_rows(device):
    assert_alike(outcome(fj.ops.init_address_lookup, INIT, device)[1][0], ADDRESSES)


def test_a_used_id_takes_the_row_of_an_idle_one(device):
    call = on(device, PRUNE)
    rows, ends, count = fj.ops.prune_embedding_tables(**call)
    assert (rows.tolist(), ends.tolist(), count) == ([1], [0, 1, 1], 1)
    assert call["address_lookups"].tolist() == [0, 0, 2, 0, 1, 0, 1, 0, 0]
    assert_alike(call["row_utils"], PRUNE["row_utils"])
    rows, _, count = fj.ops.prune_embedding_tables(**call | {"iter": 4})
    assert (rows.tolist(), count) == ([0], 0)
    assert_alike(call["row_utils"], PRUNE["row_utils"] * 0.98)


def test_ids_become_rows_in_place_and_other_features_stay(device):
    call = on(device, REMAP)
    assert fj.ops.remap_indices_update_utils(**call) is call["values"]
    assert call["values"].tolist() == [1, 0, 77, 2, 0, 2]
    assert call["row_util"].tolist() == [0, 0, 2, 0, 1, 0, 1, 0, 1]


def test_many_ids_on_several_threads(device, set_threads):
    set_threads(2)
    lengths = tensor([1024, 0, 30_001, 5, 0])
    call = REMAP | {
        "buffer_idx": tensor([1, 0, 0, 1, 1]),
        "feature_lengths": lengths,
        "feature_offsets": lengths.cumsum(0) - lengths + torch.arange(5),
        "values": torch.randint(4, (int(lengths.sum()) + 5,)),
        "full_values_list": None,
        "update_util": True,
    }
    expected = outcome(CASES["remap_indices_update_utils"].reference, call)
    assert_alike(outcome(fj.ops.remap_indices_update_utils, call, device), expected)


def test_a_large_utility_still_grows(device):
    call = on(device, REMAP | {"row_util": torch.full((9,), 2.0**24)})
    fj.ops.remap_indices_update_utils(**call)
    assert call["row_util"][2] == 2**24 + 2


@pytest.mark.only_on("cuda", "stand-in")
def test_a_remap_does_not_wait_if_the_features_are_on_the_host(device, backend):
    names = "values", "address_lookup", "row_util", "buffer_offsets"
    call = REMAP | {name: REMAP[name].to(device, copy=True) for name in names}
    assert_never_waits(backend, lambda: fj.ops.remap_indices_update_utils(**call))


@pytest.mark.parametrize(
    ("name", "changes", "message"),
    [
        ("init_address_lookup", {"buffer_offsets": tensor([0, 5, 10])}, "buffer_offsets[2] is 10"),
        ("init_address_lookup", {"emb_sizes": tensor([3, -1])}, "emb_sizes[1] is -1"),
        ("prune_embedding_tables", {"emb_sizes": tensor([3])}, "emb_sizes has 1 entries"),
        ("prune_embedding_tables", {"row_utils": torch.ones(8)}, "row_utils has 8 entries"),
        *(
            ("remap_indices_update_utils", changes, message)
            for changes, message in [
                (
                    {"values": tensor([1, 4, 0, 2, 4, 2])},
                    "the id 4 in feature 0, but table 1 has 4",
                ),
                ({"full_values_list": [tensor([1]), tensor([-1])]}, "list has the id -1"),
                ({"full_values_list": [tensor([1])]}, "full_values_list has 1 tensors"),
                ({"buffer_idx": tensor([2, 0])}, "buffer_idx[0] is 2, but there are 2 tables"),
                ({"feature_offsets": tensor([0, 1])}, "feature 1 has 3 ids from position 1"),
                ({"feature_lengths": tensor([2, 4])}, "feature 1 has 4 ids from position 3"),
                ({"buffer_offsets": tensor([0, 5, 10])}, "buffer_offsets[2] is 10"),
                (
                    {"values": REMAP["values"].int(), "address_lookup": ADDRESSES + 2**31},
                    "which int32 values cannot hold",
                ),
            ]
        ),
    ],
)
def test_bad_input_is_named_and_on_the_cpu_changes_nothing(name, changes, message, device, backend):
    given = CALLS[name] | changes
    call = on(device, given)
    with pytest.raises(fj.InputError, match=re.escape(message)):
        getattr(fj.ops, name)(**call)
        fj.ops.synchronize(device)
    if backend == "cpu":
        assert_alike(call, given)
