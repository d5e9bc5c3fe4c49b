"""Training loops whose result must be that of the twin."""

import contextlib
import copy
import functools
from unittest import mock

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel as DDP

from fbgemm_jit import Feature, Table, TableBatchedEmbedding, optim
from tests.fused import support as fused
from tests.loops.ranks.support import (
    HOST,
    LR,
    RANKS,
    ROWS,
    Model,
    accumulate,
    assert_ranks_agree,
    batches,
    compare,
    make_pair,
    make_tables,
    scenario,
    sgd,
    steps,
    values,
    with_options,
)


@scenario(
    plain={},
    tied={"tie": "linear", "gradient_as_bucket_view": True},
    searched={"tie": "product", "find_unused_parameters": True},
    only_tables={"has_dense": False},
    copied={"tie": "linear", "copies": True},
    zero={"tie": "linear", "shards_optimizer": True},
)
def fused_model(tie="none", has_dense=True, copies=False, shards_optimizer=False, **options):
    from torch.distributed.optim import ZeroRedundancyOptimizer

    torch.manual_seed(dist.get_rank())
    models, data = fused.pair(tie), fused.batches()
    ddps = []
    for model in models:
        model.head.requires_grad_(has_dense)
        ddp = copy.deepcopy(DDP(model, **options)) if copies else DDP(model, **options)
        settings = {"params": list(ddp.parameters()), "lr": 0.25, "eps": 1.0}
        if shards_optimizer:
            optimizer = ZeroRedundancyOptimizer(optimizer_class=torch.optim.Adagrad, **settings)
        else:
            optimizer = torch.optim.Adagrad(**settings)
        for count, ids in enumerate(data):
            with contextlib.nullcontext() if count % 2 else ddp.no_sync():
                ddp(ids).backward()
            if count % 2:
                nn.utils.clip_grad_norm_(ddp.parameters(), 0.5)
                optimizer.step(), optimizer.zero_grad()
        ddps.append(ddp)
    fused.assert_twins(*ddps)
    assert ddps[0].module.tags.tables.step == 2
    assert not any(each is ddps[0].module.tags.weight for each in ddps[0]._module_parameters)
    own = torch.cat([each.detach().flatten() for each in ddps[0].parameters()])
    dist.all_gather(found := [torch.empty_like(own) for _ in range(RANKS)], own)
    assert torch.equal(*found), "the ranks have other bits"


@with_options(
    buffers_not_broadcast={"broadcast_buffers": False},
    static_graph={"static_graph": True},
    other_sizes={"data": {"sizes": (2, 7)}},
    one_empty={"data": {"sizes": (0, 3)}},
    all_empty={"data": {"sizes": (0, 0)}},
    weighted={"data": {"weighted": (True, True)}},
    one_weighted={"data": {"weighted": (False, True)}},
    batch_sizes={"data": {"ragged": (True, True), "sizes": (0, 3)}},
    one_with_batch_sizes={"data": {"ragged": (True, False)}},
    mean={"model": {"pooling": "mean"}},
    no_pooling={"model": {"pooling": "none"}, "data": {"sizes": (2, 7)}},
    no_pooling_one_empty={"model": {"pooling": "none"}, "data": {"sizes": (3, 0)}},
    mixed_widths={"model": {"dims": (8, 16)}, "data": {"ragged": (False, True)}},
    several_modules={"model": {"modules": 3}},
    max_gradient={"model": {"max_gradient": 0.002}},
    host_and_cached={"model": HOST},
    only_tables={"model": {"has_dense": False}},
    only_tables_bucket_view={"model": {"has_dense": False}, "gradient_as_bucket_view": True},
    checkpoint={"model": {"reentrant": False, "modules": 2}},
    reentrant_checkpoint={"model": {"reentrant": True, "modules": 2}},
    reentrant_static_graph={"model": {"reentrant": True}, "static_graph": True},
    update_step={"model": {"update": "step"}},
)
def plain_steps(**options):
    compare(**options)


@scenario(mean={"pooling": "mean"}, max={"pooling": "max"}, none={"pooling": "none"})
def options_of_torch(pooling):
    """torch's own ranks would drift apart under max_norm, so one process is the reference."""
    options = {"padding_idx": 1, "max_norm": 0.3, "scale_grad_by_freq": True}
    model = Model([make_tables(places=(options, options), pooling=pooling, seed=0)], False)
    alone, data, everyones = copy.deepcopy(model), list(batches(4)), [None] * RANKS
    dist.all_gather_object(everyones, data)
    ddp = DDP(model)
    optimizer, its_own = sgd(ddp), sgd(alone)
    for first in (0, 2):
        with ddp.no_sync():
            ddp(data[first]).backward()
        ddp(data[first + 1]).backward()
        for batch in (batch for each in everyones for batch in each[first : first + 2]):
            (alone(batch) / RANKS).backward()
        for each in (optimizer, its_own):
            each.step()
            each.zero_grad()
    assert_ranks_agree(model)
    torch.testing.assert_close(values(model), values(alone))


@with_options(only_tables={"model": {"has_dense": False}})
def no_sync(**options):
    compare(accumulate, **options)
    compare(functools.partial(accumulate, set_to_none=False), **options)


@with_options(static_graph={"static_graph": True})
def accumulation_that_syncs(**options):
    compare(functools.partial(accumulate, syncs=(True, True, True)), **options)


@scenario(one_rank={"sizes": (60, 1)}, both={"sizes": (60, 60)})
def accumulation_that_is_summed_to_save_memory(sizes):
    with mock.patch("fbgemm_jit.embedding.updates.pending._SMALL_BYTES", 0):
        for syncs in (True, True, True), (True, False, True), (False, False, True):
            compare(functools.partial(accumulate, syncs=syncs), data={"sizes": sizes})


@scenario(
    no_sync={"syncs": (True, False, True)},
    always={"syncs": (True, True, True)},
    last={"syncs": (False, False, True)},
)
def one_rank_reads_the_gradient(syncs):
    def loop(ddp, optimizer, data):
        for batch, sync in zip(data, syncs, strict=True):
            with contextlib.nullcontext() if sync else ddp.no_sync():
                ddp(batch).backward()
            for each in ddp.parameters() if dist.get_rank() == 0 else ():
                each.grad.norm(), each.grad.abs().max()
        nn.utils.clip_grad_norm_(ddp.parameters(), 0.01)
        optimizer.step()

    compare(loop, data={"sizes": (30, 30)})


@with_options()
def dropped_batch(**options):
    def loop(ddp, optimizer, data):
        ddp(data[0]).backward()
        optimizer.zero_grad()
        with ddp.no_sync():
            ddp(data[1]).backward()
        steps(ddp, optimizer, data[2:])

    compare(loop, **options)


@scenario()
def two_forwards_and_one_backward():
    def loop(ddp, optimizer, data):
        first = ddp(data[0])
        with ddp.no_sync():
            second = ddp(data[1])
        with torch.no_grad():
            ddp(data[2])
        (first + second).backward()
        optimizer.step()

    compare(loop)


@scenario()
def chosen_inputs():
    def loop(ddp, optimizer, data):
        loss = ddp(data[0])
        torch.autograd.grad(loss, list(ddp.parameters()), retain_graph=True, allow_unused=True)
        loss.backward(inputs=list(ddp.parameters()))
        optimizer.step()

    compare(loop)


@scenario(
    one_rank={"uses": ([0, 1], [])},
    all_ranks={"uses": ([], [])},
    each_another={"uses": ([0], [1])},
    bucket_view={"uses": ([], [1]), "gradient_as_bucket_view": True},
)
def unused(uses, **options):
    def loop(ddp, optimizer, data):
        own = uses[dist.get_rank()]
        steps(ddp, optimizer, data, uses=own)
        for first in ddp.no_sync, contextlib.nullcontext:
            optimizer.zero_grad()
            with first():
                ddp(data[0]).backward()
            ddp(data[1], own).backward()
            optimizer.step()

    compare(loop, {"modules": 2}, find_unused_parameters=True, **options)


@scenario()
def unused_in_a_static_graph():
    compare(functools.partial(steps, uses=[0][: dist.get_rank()]), static_graph=True)


@scenario(norm={"by": "norm"}, value={"by": "value"})
def clipping(by):
    def loop(ddp, optimizer, data):
        norms = []
        for batch in data:
            optimizer.zero_grad()
            ddp(batch).backward()
            norms.append(getattr(nn.utils, f"clip_grad_{by}_")(ddp.parameters(), 0.004))
            optimizer.step()
        return norms

    compare(loop)
    compare(loop, gradient_as_bucket_view=True)


@scenario(plain={}, fused={"fused": True})
def overflow_on_one_rank(**kind):
    def loop(ddp, optimizer, data):
        scaler = torch.amp.GradScaler("cpu")
        for step, batch in enumerate(data):
            optimizer.zero_grad()
            factor = torch.inf if (step, dist.get_rank()) == (1, 1) else 1
            scaler.scale(ddp(batch) * factor).backward()
            scaler.step(optimizer)
            scaler.update()
        assert scaler.get_scale() == 2**15

    def optimizer(model):
        return torch.optim.SGD(model.parameters(), LR, **kind)

    compare(loop, optimizer=optimizer)
    compare(loop, {"has_dense": False}, optimizer=optimizer)


@scenario(float32={}, stochastic_rounding={"dtype": torch.bfloat16})
def adam(**options):
    """Matches one process that has the batches of both ranks."""
    model = make_pair(has_dense=False, rule=optim.Adam(lr=LR), **options)[0]
    if dist.get_rank():  # whose step and states must give way too
        model(next(batches())).backward()
    ddp, data = DDP(model), [None] * RANKS
    alone = copy.deepcopy(model)
    steps(ddp, sgd(ddp), batches())
    dist.all_gather_object(data, list(batches()))
    steps(lambda both: sum(map(alone, both)) / RANKS, sgd(alone), zip(*data, strict=True))
    assert_ranks_agree(model)
    torch.testing.assert_close(model.state_dict(), alone.state_dict())
    assert model.tables[0].step == 3


@with_options(static_graph={"static_graph": True})
def anchor_alone_in_a_bucket(**options):
    """DDP keeps each dtype apart, so it reduces an empty bucket for these tables."""
    model = make_pair(rule=optim.Adam(lr=LR), dtype=torch.bfloat16)[0]
    ddp = DDP(model, **options)
    accumulate(ddp, sgd(ddp), list(batches()), syncs=(True, True, True))
    assert_ranks_agree(model)
    assert model.tables[0].step == 2


@scenario()
def own_rules_and_frozen_tables():
    specs = [Table(ROWS[0], 8, frozen=True), Table(ROWS[1], 8, optimizer=optim.SGD(LR))]
    model, twin = make_pair(seed=1)
    model.tables[0] = TableBatchedEmbedding(specs, optim.Adagrad(), seed=1)
    twin.tables[0].bags[0].requires_grad_(False)
    for each in model, twin:
        steps(DDP(each), sgd(each), batches())
    rows = [model.tables[0].table_values(t) for t in range(2)]
    torch.testing.assert_close(rows, [bag.weight for bag in twin.tables[0].bags])
    assert_ranks_agree(model)


class Named(nn.Module):
    """Gives a dict, of which a rank may use only a part."""

    def __init__(self, is_fused):
        super().__init__()
        features = {"sum": 0, "mean": Feature(1, "mean"), "rows": Feature(1, "none")}
        tables, rule = [Table(rows, 8) for rows in ROWS], optim.SGD(lr=LR) if is_fused else None
        tables = TableBatchedEmbedding(tables, rule, features=features, seed=1)
        self.tables = nn.ModuleList([tables])
        self.dense = nn.Identity()

    def forward(self, batch):
        return self.tables[0](batch)


@with_options(static={"static_graph": True})
def features_by_name(**options):
    models = Named(is_fused=True), Named(is_fused=False)
    for model in models:
        ddp, optimizer = DDP(model, **options), sgd(model)
        torch.manual_seed(rank := dist.get_rank())
        for _ in range(3):
            optimizer.zero_grad()
            for _ in range(2):
                outputs = ddp(
                    {n: torch.randint(11, (2 + rank, 3)) for n in ("sum", "mean", "rows")}
                )
                sum(each.sin().sum() for each in [*outputs.values()][2 * rank :]).backward()
            nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
    assert_ranks_agree(models[0])
    torch.testing.assert_close(*map(values, models))
