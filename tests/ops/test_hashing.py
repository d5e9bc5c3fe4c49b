"""Known hashes, worked insertions, crowded tables, and the messages of the hash operators."""

import time

import pytest
import torch
from torch import tensor

import fbgemm_jit as fj
from tests.ops.calls import assert_alike, on, outcome
from tests.ops.cases import Draw
from tests.ops.cases.hashing import hash_call, hashed, slots_of

hash_ids = fj.ops.zero_collision_hash


def column(*values):
    return tensor(values, dtype=torch.int32)[:, None]


def starting_at(slot, size, count):
    return [id for id in range(100, 999) if hashed(id) % size == slot][:count]


def call(ids, held, **more):
    table = {"identities": column(*held), "max_probe": len(held), "circular_probe": True}
    return {"input": tensor(ids), **table, **more}


def aged(ids, held, ages, stamps, threshold, **more):
    eviction = {"input_metadata": tensor(stamps), "eviction_threshold": threshold}
    return call(ids, held, metadata=column(*ages), **eviction, **more)


def listed(arguments, device):
    """The slots, the evicted slots, and the tensors that are written."""
    arguments = on(device, arguments)
    tensors = (
        *hash_ids(**arguments),
        *map(arguments.get, ("identities", "metadata", "runtime_meta")),
    )
    return [t.flatten().tolist() for t in tensors if t is not None]


def test_murmur_hash3_gives_a_large_hash_in_twos_complement(device):
    def murmur(x, y, seed):
        return int(fj.ops.murmur_hash3(tensor([x], device=device), y, seed))

    assert murmur(5, 7, 9) == 9086407159710301617
    assert murmur(1, 0, 0) == hashed(1) - 2**64
    with pytest.raises(fj.InputError, match="input must have 1 element, but has 2"):
        fj.ops.murmur_hash3(tensor([1, 2]), 0, 0)


def test_competing_ids_take_slots_in_order_and_the_last_falls_back(device):
    a, b, c, d = starting_at(2, 4, 4)
    arguments = call([a, b, a, c, d], [-1, 7, -1, -1], runtime_meta=column(0, 5, 0, 0))
    assert listed(arguments, device) == [[2, 3, 2, 0, 2], [c, 7, a, b], [1, 5, 2, 1]]
    assert listed(arguments | {"disable_fallback": True}, device)[0] == [2, 3, 2, 0, -1]


@pytest.mark.parametrize(
    ("policy", "slots", "evicted"), [(0, [1, 2, 3], [1, 2]), (1, [3, 2, 1], [1, 2])]
)
def test_each_policy_of_eviction(device, policy, slots, evicted):
    ids = starting_at(0, 4, 3)
    arguments = aged(ids, [1, 2, 3, -1], [8, 5, 4, -1], [9, 9, 9], 6, eviction_policy=policy)
    *results, held, ages, uses = listed(arguments | {"runtime_meta": column(7, 7, 7, 0)}, device)
    assert results == [slots, evicted]
    assert ([held[slot] for slot in slots], ages, uses) == (ids, [8, 9, 9, 9], [7, 1, 1, 1])


def test_a_slot_that_a_call_gives_out_is_not_evicted_by_it(device):
    new, known, newer = starting_at(0, 2, 3)
    arguments = aged([new, known, newer], [known, 5], [1, 1], [3, 2, 8], 9, disable_fallback=True)
    assert listed(arguments, device) == [[1, 0, -1], [1], [known, new], [2, 3]]


def test_repeats_of_an_id_share_a_slot_whatever_their_stamps_and_draws(device):
    [id] = starting_at(0, 2, 1)
    opt_in = {"opt_in_prob": 50, "num_reserved_slots": 1, "opt_in_rands": tensor([70, 3, 3, 50])}
    arguments = aged([id, id, id, 4], [1, 2, -1], [5, 1, -1], [9, 3, 7, 6], 9, **opt_in)
    assert listed(arguments, device) == [[0, 0, 0, 2], [0], [id, 2, -1], [9, 1, 6]]


def test_exp_hours_counts_back_from_the_present_hour(device, monkeypatch):
    monkeypatch.setattr(time, "time", lambda: 1000.9 * 3600)
    [id] = starting_at(0, 2, 1)
    arguments = call([id], [1, 2], metadata=column(976, 975), exp_hours=24)
    assert listed(arguments, device) == [[1], [1], [1, id], [976, 1000]]


@pytest.mark.parametrize("readonly", [False, True])
def test_an_id_that_looks_like_an_empty_slot_gets_none(device, readonly):
    arguments = call([-1, -(2**31)], [-1, -1], disable_fallback=True, readonly=readonly)
    assert listed(arguments, device) == [[-1, -1], [-1, -1]]


@pytest.mark.parametrize("seed", range(6))
def test_many_threads_give_what_one_would(device, backend, set_threads, seed):
    set_threads(4)
    count = 600 if backend == "stand-in" else 9000
    arguments = hash_call(Draw("crowded", seed), count, count // 3)
    assert_alike(outcome(hash_ids, arguments, device), outcome(slots_of, arguments))


@pytest.mark.parametrize("policy", [0, 1])
def test_no_two_ids_share_a_slot_when_all_slots_are_stale(device, backend, set_threads, policy):
    set_threads(4)
    draw, size = Draw("stale", 0), 200 if backend == "stand-in" else 20_000
    identities, metadata = fj.ops.create_zch_buffer(size, True, device, True)
    table = {"identities": identities, "max_probe": 16, "circular_probe": True}
    for hour in (10, 20, 30):
        ids, before = draw.ints(3 * size, 2 * size).to(device), identities.clone()
        stamps = draw.ints(hour, len(ids), least=hour - 9).to(device)
        eviction = {"metadata": metadata, "input_metadata": stamps, "eviction_policy": policy}
        slots, evicted = hash_ids(
            ids, **table, **eviction, eviction_threshold=99, disable_fallback=True
        )
        assert torch.equal(identities[slots[slots >= 0], 0], ids[slots >= 0])
        assert torch.equal(hash_ids(ids, **table, readonly=True, disable_fallback=True)[0], slots)
        assert torch.equal(evicted, ((before != identities) & (before != -1)).nonzero()[:, 0])
        assert len(identities.unique()) > 0.95 * size
        assert len(identities[identities != -1].unique()) == int((identities != -1).sum())


def test_the_ids_may_be_the_table_itself(device):
    identities = column(5, 6, 7, -1, -1, -1, -1).to(device)
    expected = outcome(slots_of, call([5, 6, 7, -1, -1, -1, -1], identities[:, 0].tolist()))[0]
    assert_alike(list(hash_ids(identities[:, 0], identities, 7, True)), expected)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"circular_probe": False}, "circular_probe is False"),
        ({"_modulo_identity_DPRECATED": True}, "_modulo_identity_DPRECATED is True"),
        ({"max_probe": -1}, "max_probe is -1"),
        ({"local_sizes": tensor([2, 0])}, "id 1 has local_sizes 0 and offsets 0"),
        ({"local_sizes": tensor([2, 2]), "offsets": tensor([1, 2])}, "offsets 2, .* the 3 of"),
        ({"offsets": tensor([0, 1]), "readonly": True}, "id 1 has local_sizes 3 and offsets 1"),
        ({"local_sizes": tensor([2])}, "local_sizes has 1 entries, but needs 2"),
        ({"opt_in_prob": 50, "num_reserved_slots": 3}, "more than the 3 reserved slots"),
        ({"opt_in_prob": 101}, "opt_in_prob is 101"),
        ({"opt_in_prob": 50}, "num_reserved_slots is -1"),
        ({"num_reserved_slots": 1}, "num_reserved_slots is 1"),
        ({"opt_in_rands": tensor([1, 2])}, "opt_in_rands needs an opt_in_prob"),
        ({"eviction_policy": 2}, "eviction_policy is 2"),
        ({"exp_hours": 1}, "metadata is None"),
        ({"eviction_threshold": 5}, "eviction_threshold is 5"),
        ({"runtime_meta": column(0, 0)}, "runtime_meta has 2 entries, but needs 3"),
        (aged([1, 2], [-1] * 3, [0] * 3, [1, 2**31], 1), r"input_metadata\[1\] is 2147483648"),
        (aged([1, 2], [-1] * 3, [0] * 3, [1, 2], 1, exp_hours=2), "exp_hours is 2"),
    ],
)
def test_an_error_names_its_cause(device, backend, changes, message):
    arguments = on(device, call([1, 2], [-1] * 3) | changes)
    with pytest.raises(fj.InputError, match=message):
        hash_ids(**arguments), fj.ops.synchronize(device)
    assert backend != "cpu" or (arguments["identities"] == -1).all()
