"""Keyed tables on two ranks, beside one process that has both batches. test_ranks.py runs these."""

import contextlib
import functools

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel as DDP

import fbgemm_jit as fj
from tests.embedding.support import ADAGRAD, assert_same_bits, raises
from tests.keyed.support import by_key, held, random_keys


class Model(nn.Module):
    def __init__(self, seed, **options):
        super().__init__()
        specs = [fj.KeyedTable(3, "user", padding_idx=-1, **options), fj.Table(9, 21, "item")]
        features = {"user": "user", "friends": fj.Feature("user", "none"), "item": "item"}
        self.tables = fj.TableBatchedEmbedding(specs, ADAGRAD, features=features, seed=seed)
        self.scale = nn.Parameter(torch.ones(()))

    def forward(self, batch):
        outputs = self.tables(batch).values() if batch else ()
        return self.scale * sum(each.sin().sum() for each in outputs)


def batches(steps, universe):
    """For each step, two batches for each rank. All ranks draw the same."""
    torch.manual_seed(0)
    keys = torch.cat([torch.tensor([-1, 0]), random_keys(universe)])

    def draw():
        users, friends = keys[torch.randint(len(keys), (2, 4, 2))]
        return {"user": users, "friends": friends, "item": torch.randint(9, (4,))}

    return [[[draw(), draw()] for _ in range(2)] for _ in range(steps)]


def assert_ranks_are_equal(model):
    states = [None, None]
    dist.all_gather_object(states, model.state_dict())
    assert_same_bits(*states)


def train(options, universe, accumulates=False, is_idle=lambda step: False):
    rank = dist.get_rank()
    model, alone = Model(1 + rank, **options), Model(1, **options)
    for each, key in ((model, 5 + rank), (alone, 5)):  # DDP gives all ranks the first one's keys
        each.tables.update_rows("user", torch.tensor([key]), torch.ones(1, 3))
    ddp = DDP(model, find_unused_parameters=True)
    optimizers = [torch.optim.SGD(each.parameters(), 0) for each in (model, alone)]
    for step, by_rank in enumerate(batches(8, universe)):
        by_rank = [each[: 1 + accumulates] for each in by_rank]
        by_rank[1] = [None] * len(by_rank[1]) if is_idle(step) else by_rank[1]
        if rank == 0:  # which must neither wait for the other rank, nor part from it
            with torch.no_grad():
                model({name: ids + 1 * (name != "item") for name, ids in by_rank[0][0].items()})
        for batch in by_rank[rank]:
            is_last = batch is by_rank[rank][-1]
            with contextlib.nullcontext() if is_last else ddp.no_sync():
                ddp(batch).backward()
        (sum(alone(batch) for each in by_rank for batch in each) / 2).backward()
        for each, optimizer in zip((model, alone), optimizers, strict=True):
            torch.nn.utils.clip_grad_norm_(each.tables.parameters(), 2)
            optimizer.step()
            optimizer.zero_grad()
        assert_ranks_are_equal(model)
    return model.tables, alone.tables


def trains_as_one_process(options=None, **how):
    tables, alone = train(options or {}, 200, **how)
    torch.testing.assert_close(by_key(tables), by_key(alone))
    torch.testing.assert_close(tables.table_values("item"), alone.table_values("item"))


def admits_and_evicts_alike():
    tables, _ = train({"max_rows": 64, "min_count": 2, "max_idle_steps": 6}, 150, accumulates=True)
    assert tables.table_statistics("user")["evictions"]


def counts_over_all_ranks():
    model = Model(1, min_count=2)
    ddp, own = DDP(model), torch.tensor([[7, 10 + dist.get_rank()]])
    ddp({"user": own, "friends": own[:, :0], "item": torch.tensor([0])}).backward()
    assert held(model.tables, "user") == {7}
    assert_ranks_are_equal(model)


def refuses_too_many_keys_on_all_ranks():
    model = Model(1, max_rows=3)
    ddp, own = DDP(model), torch.tensor([[1, 2]]) + 2 * dist.get_rank()
    with raises("'user'", "max_rows=3"):
        ddp({"user": own, "friends": own, "item": torch.tensor([0])}).backward()
    assert_ranks_are_equal(model)


def steps_without_an_exchange():
    model, alone = Model(1), Model(1)
    ddp, batch = DDP(model), batches(1, 20)[0][dist.get_rank()][0]
    for each, called in ((model, ddp), (alone, alone)):
        optimizer = torch.optim.SGD(each.parameters(), 0)
        with ddp.no_sync():
            called(batch).backward()
        optimizer.step()
    torch.testing.assert_close(by_key(model.tables), by_key(alone.tables))


SCENARIOS = {
    "keyed": trains_as_one_process,
    "keyed-accumulated": functools.partial(trains_as_one_process, accumulates=True),
    "keyed-idle_keys": functools.partial(trains_as_one_process, {"max_idle_steps": 2}),
    "keyed-idle_rank": functools.partial(trains_as_one_process, is_idle=lambda step: step % 2),
    "keyed-evictions": admits_and_evicts_alike,
    "keyed-counts": counts_over_all_ranks,
    "keyed-too_many": refuses_too_many_keys_on_all_ranks,
    "keyed-no_exchange": steps_without_an_exchange,
}
