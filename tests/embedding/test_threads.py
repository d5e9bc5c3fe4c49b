"""Batches that are large enough to be shared out among threads."""

import concurrent.futures

import pytest
import torch

import fbgemm_jit as fj
from tests.batches import random_batch
from tests.embedding.support import (
    ADAGRAD,
    assert_same_bits,
    batch_for,
    check_step,
    make,
    raises_for_contents,
    snapshot,
)

SHAPES = ["many tables", "one table", "one among many", "a hot row", "one long bag"]
KINDS = {
    "fused": ({"optimizer": ADAGRAD}, True),
    "dense": ({"optimizer": None}, False),
    "sparse": ({"optimizer": None, "sparse": True}, False),
}


def large_batch(shape, weighted):
    """Each is enough for seven threads."""
    specs, features, bags = [fj.Table(5000, 37)], [0], 20_000
    if shape == "many tables":
        specs = [fj.Table(300 * n, 3 * n + 1) for n in range(1, 18)]
        features, bags = [*range(17), 4, 0], 500
    elif shape == "one among many":
        specs += [fj.Table(50, 5), fj.Table(9, 130)]
        features, bags = [1, 0, 2, 0, 1], [40, 15_000, 30, 6000, 0]
    batch = random_batch([specs[t].rows for t in features], bags, weighted=weighted)
    if shape == "a hot row":
        batch.ids[0][torch.rand(len(batch.ids[0])) < 0.9] = 2500
    elif shape == "one long bag":
        batch.lengths = [torch.tensor([1, len(batch.ids[0]) - 1, 0])]
    return specs, features, batch


@pytest.mark.only_on("cpu", "cuda")
@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("shape", SHAPES)
def test_several_threads_agree_with_the_reference(device, set_threads, shape, kind):
    set_threads(3)
    options, weighted = KINDS[kind]
    specs, features, batch = large_batch(shape, weighted)
    tables = make(device, tables=specs, features=features, **options)
    # A float32 sum of 36,000 terms is off by about this much. One lost term would be 1.
    check_step(tables, batch, features, atol=5e-3 if shape == "a hot row" else 2e-5)


@pytest.mark.only_on("cpu")
@pytest.mark.parametrize("kind", [*KINDS, "stochastic"])
@pytest.mark.parametrize("shape", SHAPES)
def test_the_bits_do_not_depend_on_the_threads(device, set_threads, shape, kind):
    stochastic = {"optimizer": fj.optim.Adam(), "dtype": torch.bfloat16}, False
    options, weighted = KINDS.get(kind, stochastic)
    specs, features, batch = large_batch(shape, weighted)
    results = []
    for threads in (1, 2, 3, 7):
        set_threads(threads)
        tables = make(device, tables=specs, features=features, **options)
        if weighted:
            batch.per_sample_weights = batch.per_sample_weights.detach().requires_grad_()
        for _ in range(2):
            tables.zero_grad()
            output = batch.feed(tables)
            output.backward(output.detach())
        grad = batch.per_sample_weights.grad if weighted else tables.weights.grad
        results.append((output, snapshot(tables), None if grad is None else grad.to_dense()))
    for result in results[1:]:
        assert_same_bits(result, results[0])


@pytest.mark.only_on("cpu")
@pytest.mark.parametrize("rows", [9, 100_000], ids=["small", "large"])
@pytest.mark.parametrize("threads", [1, 40])
def test_sums_around_the_size_of_a_piece_lose_and_repeat_nothing(
    device, set_threads, threads, rows
):
    """Small integers add up exactly, in any order."""
    set_threads(threads)
    lengths = torch.tensor([4095, 0, 4096, 4097, 1, 8192, 8193, 3, 70_000])
    bags = torch.repeat_interleave(lengths)
    ids = bags[torch.randperm(len(bags))] * (
        rows // 9
    )  # so rows are used as often as bags are long
    tables = make(device, tables=[fj.Table(rows, 37)], optimizer=None)
    weights = tables.table_weights(0).random_(-3, 4)
    factors, grad = (
        torch.randint(-2, 3, ids.shape).float().requires_grad_(),
        torch.randint(-3, 4, (9, 37)),
    )
    output = tables(ids, None, factors, lengths=lengths)
    output.backward(grad.float())
    scale = factors.detach()[:, None]
    assert_same_bits(output, torch.zeros(9, 37).index_add_(0, bags, weights[ids] * scale))
    assert_same_bits(
        tables.weights.grad, torch.zeros(rows, 37).index_add_(0, ids, grad[bags] * scale)
    )
    assert_same_bits(factors.grad, (weights[ids] * grad[bags]).sum(1))


def test_a_bad_id_in_a_long_bag(device):
    specs, _, batch = large_batch("one long bag", weighted=False)
    batch.ids[0][30_000] = -1
    tables = make(device, tables=specs)
    with raises_for_contents(tables, "indices[30000] is -1"):
        batch.feed(tables)


def test_the_first_bad_id_is_reported_whichever_thread_meets_one(device, set_threads):
    set_threads(7)
    specs, _, batch = large_batch("one table", weighted=False)
    batch.ids[0][20_001::1000] = 5000
    tables = make(device, tables=specs)
    with raises_for_contents(tables, "indices[20001] is 5000"):
        batch.feed(tables)


@pytest.mark.only_on("cpu", "cuda")
def test_python_threads_train_their_own_modules_at_once(device):
    modules = [make(device, tables=[fj.Table(500, 37)]) for _ in range(5)]
    batches = [batch_for(modules[0], 3000) for _ in range(5)]

    def run(tables):
        for batch in batches:
            output = batch.feed(tables)
            output.backward(output.detach())

    run(modules[0])
    with concurrent.futures.ThreadPoolExecutor(4) as pool:
        list(pool.map(run, modules[1:]))
    for tables in modules[1:]:
        assert_same_bits(snapshot(tables), snapshot(modules[0]))
