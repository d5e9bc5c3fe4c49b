"""The CPU's two short cuts: one id in every bag, and an update with no sort."""

import pytest
import torch

import fbgemm_jit as fj
from tests.batches import Batch, random_batch
from tests.embedding.support import (
    SGD,
    assert_same_bits,
    check_step,
    make,
    raises_for_contents,
    snapshot,
)

# On every instruction set: less than a vector, part of a tile, and several tiles.
MIXED = [fj.Table(40, 1), fj.Table(30, 21, "item"), fj.Table(20, 131)]
FEATURES = [1, 0, 2, 1]


def one_hot(samples, weighted=False):
    ids = [torch.randint(MIXED[table].rows, (samples,)) for table in FEATURES]
    lengths = [torch.ones(samples, dtype=torch.int64) for _ in FEATURES]
    return Batch(ids, lengths, torch.randn(len(FEATURES) * samples) if weighted else None)


@pytest.mark.parametrize(("ids", "weighted"), [(torch.int64, True), (torch.int32, False)])
@pytest.mark.parametrize("samples", [1, 401])  # the second is enough for three threads
def test_one_id_in_every_bag(device, set_threads, samples, ids, weighted):
    set_threads(3)
    tables = make(device, tables=MIXED, features=FEATURES)
    check_step(tables, one_hot(samples, weighted), FEATURES, ids=ids)


@pytest.mark.parametrize(("empty", "double"), [(0, 1), (4, 5), (19, 0), (18, 19)])
def test_as_many_ids_as_bags_but_not_one_in_each(device, empty, double):
    lengths = torch.ones(20, dtype=torch.int64)
    lengths[empty], lengths[double] = 0, 2
    lengths = list(lengths.split(5))
    batch = Batch([torch.randint(20, (int(each.sum()),)) for each in lengths], lengths)
    check_step(make(device, tables=MIXED, features=FEATURES), batch, FEATURES)


def test_as_many_ids_as_bags_but_the_offsets_are_shifted(device):
    tables = make(device, tables=MIXED, features=FEATURES)
    with raises_for_contents(tables, "offsets[0] is 1"):
        tables(one_hot(2).indices.to(device), torch.arange(1, 10, device=device))


@pytest.mark.parametrize("bad", [30, -1, 2**62])
def test_a_bad_id_alone_in_its_bag(device, bad):
    batch = one_hot(5)
    skipping = make(device, tables=MIXED, features=FEATURES, bad_ids="skip")
    expected = batch.feed(skipping).detach()
    expected[2, -21:] = 0
    batch.ids[3][2] = bad
    assert_same_bits(batch.feed(skipping), expected)

    tables = make(device, tables=MIXED, features=FEATURES)
    with raises_for_contents(tables, f"indices[17] is {bad}", "feature 3", "'item'"):
        batch.feed(tables)


SMALL_CASES = {
    "plain": ({}, False),
    "weighted mean, clipped": ({"pooling": "mean", "max_gradient": 0.5}, True),
    "stochastic rounding": ({"optimizer": fj.optim.Adam(), "dtype": torch.bfloat16}, False),
}


@pytest.mark.only_on("cpu")
@pytest.mark.parametrize("case", SMALL_CASES)
def test_a_small_table_gets_the_bits_of_a_spacious_one(device, set_threads, case):
    """From two ids for each row, every row gets a sum. With spare rows, only those that recur."""
    set_threads(1)
    options, weighted = SMALL_CASES[case]
    # The last rows are never used, so their states must stay zero.
    batch = random_batch([MIXED[t].rows - 2 for t in FEATURES], [90, 70, 50, 30], weighted=weighted)
    for ids in batch.ids:
        ids[::7], ids[3::11] = -1, 10_000
    spacious = [fj.Table(1000, table.dim) for table in MIXED]
    small, large = (
        make(device, tables=specs, features=FEATURES, bad_ids="skip", **options)
        for specs in (MIXED, spacious)
    )
    for t, table in enumerate(MIXED):
        uses = sum(len(ids) for ids, used in zip(batch.ids, FEATURES, strict=True) if used == t)
        assert 2 * table.rows <= uses < 2 * spacious[t].rows
        large.table_weights(t)[: table.rows] = small.table_weights(t)

    for tables in (small, large, small, large):
        output = batch.feed(tables)
        output.backward(output.detach().cos())
    for t, table in enumerate(MIXED):
        assert_same_bits(small.table_weights(t), large.table_weights(t)[: table.rows])
        for name, state in small.table_state(t).items():
            assert state[:-2].any() and not state[-2:].any()
            assert_same_bits(state, large.table_state(t)[name][: table.rows])


def colliding(rows):
    """Rows that the hash table of csrc/cpu/repeats.h sends to the same few places."""
    every = torch.arange(rows)
    return every[(every * 0xC2B2AE35 % 2**32).argsort()[:500]]


# The rows of a table, and those that 20,000 ids are drawn from.
DRAWS = {
    "every row recurs": (50, torch.arange),
    "some rows recur": (60_000, torch.arange),
    "rows share bits of the filter": (600_000, torch.arange),
    "rows collide, so those that recur are sorted": (60_000, colliding),
}


@pytest.mark.only_on("cpu")
@pytest.mark.parametrize("draw", DRAWS)
@pytest.mark.parametrize("case", SMALL_CASES)
def test_one_thread_gets_the_bits_of_a_team_that_sorts(device, set_threads, case, draw):
    (options, weighted), (rows, choose) = SMALL_CASES[case], DRAWS[draw]
    used = choose(rows)
    batch = random_batch([len(used)] * 2, 5000, weighted=weighted)  # enough for three threads
    batch.ids = [used[ids] for ids in batch.ids]
    batch.ids[1][:3000:7], batch.ids[1][40] = rows, -1
    batch.ids[0][5000:], batch.ids[1][1::2] = 3, 3  # several pieces, across the features
    results = []
    for threads in (1, 3):
        set_threads(threads)
        specs = [fj.Table(rows, 37)]
        tables = make(device, tables=specs, features=[0, 0], bad_ids="skip", **options)
        output = batch.feed(tables)
        output.backward(output.detach())
        results.append(snapshot(tables))
    assert_same_bits(*results)


@pytest.mark.only_on("cpu")
def test_more_rows_recur_than_have_room_for_a_sum(device, set_threads):
    set_threads(1)
    ids = torch.randperm(40_000)[:2500].repeat(2)
    batch = Batch([ids], [torch.full((250,), 20)])
    tables = make(device, SGD, [fj.Table(40_000, 520)])
    before, grad = tables.weights[ids].clone(), torch.randint(-3, 4, (250, 520)).float()
    batch.feed(tables).backward(grad)
    summed = (grad[:125] + grad[125:]).repeat_interleave(20, 0).repeat(2, 1)
    assert_same_bits(tables.weights[ids], before - SGD.lr * summed)


@pytest.mark.only_on("cpu")
@pytest.mark.parametrize("features", [1, 2])  # the gradient of one is read where it lies
@pytest.mark.parametrize("case", SMALL_CASES)
def test_wide_rows_that_recur_are_sorted_and_the_rest_are_not(device, set_threads, case, features):
    """Over 700 rows recur a few times each: more than a mebibyte of sums, or one to four bags."""
    options, weighted = SMALL_CASES[case]
    batch = random_batch([24_000] * features, 2500 // features, 8, weighted=weighted)
    batch.ids[0][::50], batch.ids[-1][40] = 24_000, -1
    uses = torch.cat(batch.ids).unique(return_counts=True)[1]
    assert 2 * uses.sum() <= 24_000 and (uses == 2).sum() > 700 and (uses == 1).sum() > 700
    results = []
    for threads in (1, 3):
        set_threads(threads)
        specs = [fj.Table(24_000, 395)]
        tables = make(device, tables=specs, features=[0] * features, bad_ids="skip", **options)
        output = batch.feed(tables)
        output.backward(output.detach())
        results.append(snapshot(tables))
    assert_same_bits(*results)
