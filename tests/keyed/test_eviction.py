"""Which keys get a row, and which lose it."""

import pytest
import torch
from torch.utils.checkpoint import checkpoint

import fbgemm_jit as fj
from tests.embedding.support import (
    assert_same_bits,
    raises,
    raises_by_the_end,
    raises_for_contents,
)
from tests.keyed.support import (
    DIM,
    first_values,
    held,
    ids,
    keyed,
    look_up,
    random_keys,
    see,
    step,
    values,
)

SGD = fj.optim.SGD(lr=1)


def test_a_key_reads_as_zeros_until_it_has_its_count(device):
    tables = keyed(device, min_count=3)
    step(tables, [1, 2, 2])
    assert not see(tables, [1]).any() and not held(tables)
    assert_same_bits(see(tables, [2, 3, 1, 3, 3, 4])[:3], first_values([2, 3, 1]))
    assert tables.table_keys(0).tolist() == [2, 3, 1]


@pytest.mark.only_on("cpu", "cuda")
def test_counts_stay_true_in_a_stream_that_is_far_longer_than_their_memory(device):
    tables = keyed(device, min_count=2, counter_bytes=1 << 16)
    for _ in range(200):
        twice = random_keys(5)
        see(tables, torch.cat([random_keys(1000), twice, twice]))
        assert values(tables, twice).any(1).all()
    assert tables.table_statistics(0)["size"] - 1000 < 0.01 * 200_000


def test_a_small_table_evicts_exactly_the_least_recently_used(device):
    tables = keyed(device, max_rows=4)
    see(tables, [1], [2], [3], [4], [1], [5], [3], [6, 7])
    assert held(tables) == {5, 3, 6, 7}
    assert tables.table_statistics(0) == {"size": 4, "admissions": 7, "evictions": 3}


def test_a_small_table_evicts_exactly_the_least_frequently_used(device):
    tables = keyed(device, max_rows=4, eviction="lfu")
    see(tables, [1, 2], [1, 2], [1], [3, 3, 3, 3], [4], [5], [6], [6], [6], [7, 8])
    assert held(tables) == {1, 6, 7, 8}


@pytest.mark.parametrize("eviction", ["lru", "lfu"])
def test_a_large_table_evicts_among_its_stalest(device, backend, eviction):
    size = 150 if backend == "stand-in" else 1000
    parts, tables = (
        random_keys(20 * size).split(size),
        keyed(device, max_rows=10 * size, eviction=eviction),
    )
    order = [parts[i] for i in (3, 1, 4, 0, 5, 9, 2, 6, 8, 7)]
    see(tables, torch.cat(parts[:10])[torch.randperm(10 * size)])
    # The later a part is in `order`, the more recently and the more often it is used.
    see(tables, *(torch.cat(order[i:]) for i in range(1, 10)))
    see(tables, *parts[10].chunk(10))
    kept = [values(tables, part).any(1).float().mean() for part in order]
    assert tables.table_statistics(0)["size"] == 10 * size
    assert min(kept[2:]) == 1 and kept[0] < 0.6


def test_idle_keys_go_and_their_rows_are_used_again(device):
    tables = keyed(device, max_idle_steps=2)
    step(tables, [1, 2], [2])
    assert held(tables) == {1, 2}
    step(tables, [3])
    assert held(tables) == {2, 3}
    step(tables, *random_keys(2000).split(50))
    saved = tables.state_dict()
    assert len(saved["keyed_0_keys"]) == 100 and len(saved["keyed_0_free_rows"]) <= 50


def test_a_frozen_table_does_not_age(device):
    specs = [fj.KeyedTable(DIM, max_idle_steps=1), fj.KeyedTable(DIM)]
    tables = fj.TableBatchedEmbedding(specs, SGD, pooling="none", device=device)
    for frozen, key in ((False, 1), (True, 2), (True, 3), (False, 1)):
        tables.freeze(0, frozen)
        tables(ids(tables, [key, key]), ids(tables, [0, 1, 2])).sum().backward()
        assert held(tables) == {1}


@pytest.mark.parametrize("way", ["max_rows", "max_idle_steps", "by name"])
def test_a_row_that_is_used_again_starts_afresh(device, way):
    tables = keyed(device, **{way: 1} if way != "by name" else {})
    step(tables, [1], [1])
    if way == "by name":
        assert tables.evict(0, ids(tables, [1, 1, 9])) == 1
    step(tables, [2])
    assert_same_bits(see(tables, [1]), first_values([1]))
    place = tables.table_keys(0) == 1
    assert not tables.table_state(0)["sum"][place].any()


def test_a_batch_with_too_many_keys_changes_nothing(device):
    tables = keyed(device, max_rows=4, min_count=2)
    step(tables, [1, 1, 2, 2], [3, 3])
    with raises_for_contents(tables, "5 distinct keys", "'user'", "max_rows=4"):
        look_up(tables, [1, 4, 4, 5, 5, 6, 7])
    step(tables, [9, 8, 7, 1] * 5)
    assert held(tables) == {9, 8, 7, 1}


@pytest.mark.parametrize("wrap", ["plain", "offloaded", "checkpoint"])
def test_a_row_stays_with_its_key_until_the_backward(device, wrap):
    tables = keyed(device, SGD, max_rows=3, max_idle_steps=1)
    if wrap == "checkpoint":
        output = checkpoint(lambda: look_up(tables, [1]).sin(), use_reentrant=False)
    else:
        with torch.autograd.graph.save_on_cpu() if wrap == "offloaded" else torch.enable_grad():
            output = look_up(tables, [1]).sin()
    step(tables, [2, 3], [4, 5], [6, 7])
    see(tables, [8, 9])
    others = values(tables, [8, 9])
    output.sum().backward()
    first = first_values([1])
    torch.testing.assert_close(values(tables, [1]), first - first.cos())
    assert_same_bits(values(tables, [8, 9]), others)
    step(tables, [4, 5, 6])
    assert held(tables) == {4, 5, 6}


def test_a_row_stays_with_its_key_until_the_step(device):
    tables = keyed(device, SGD, max_rows=3)
    optimizer = torch.optim.SGD(tables.parameters(), 1)
    look_up(tables, [1, 2]).sum().backward()
    see(tables, [3])
    with raises_by_the_end(tables, "'user'", "lacks 1 rows", "max_rows=3"):
        see(tables, [4, 3])
    with raises("waiting", "evict"):
        tables.evict(0, ids(tables, [1]))
    optimizer.step()
    torch.testing.assert_close(values(tables, [1, 2]), first_values([1, 2]) - 1)
    see(tables, [4, 5, 6])
    assert held(tables) == {4, 5, 6}


def test_a_lookup_that_is_dropped_holds_no_row(device):
    tables = keyed(device, max_rows=2)
    for key in range(0, 20, 2):
        look_up(tables, [key, key + 1])
    assert held(tables) == {18, 19}


def test_the_gradient_of_a_key_that_the_user_has_evicted_goes_to_no_other(device):
    tables = keyed(device, SGD)
    output = look_up(tables, [1, 2])
    tables.evict(0, ids(tables, [1]))
    see(tables, [3])
    output.sum().backward()
    torch.testing.assert_close(
        values(tables, [3, 2]), first_values([3, 2]) - torch.tensor([[0], [1]])
    )


@pytest.mark.parametrize("how", ["clone", "take"])
def test_a_gradient_that_was_set_aside_is_refused_once_rows_may_have_moved(device, how):
    tables = keyed(device, SGD, max_rows=1)
    optimizer = torch.optim.SGD(tables.parameters(), 1)
    step(tables, [1])
    saved = tables.anchor.grad.clone() if how == "clone" else tables.anchor.grad
    tables.anchor.grad = None
    see(tables, [2])
    tables.anchor.grad = saved
    with raises("set aside"):
        optimizer.step()
    assert_same_bits(values(tables, [2]), first_values([2]))
