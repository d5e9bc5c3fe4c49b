"""What two ranks run for test_ranks.py: each scenario in turn, in one pair of processes."""

import contextlib
import copy
import datetime
import functools
import gc
import json
import os
import pickle
import sys
import traceback
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel as DDP
from torch.utils.checkpoint import checkpoint

from fbgemm_jit import Feature, KeyedTable, Table, TableBatchedEmbedding, optim, quantize
from fbgemm_jit.errors import InputError
from tests.fused import support as fused
from tests.keyed import rank_scenarios

RANKS, ROWS, LR = 2, (11, 17), 0.1
SCENARIOS = dict(rank_scenarios.SCENARIOS)


def scenario(**variants):
    """Lists a function once, or once for each named set of arguments."""

    def add(function):
        for name, arguments in (variants or {"": {}}).items():
            key = function.__name__ + f"-{name}" * bool(name)
            SCENARIOS[key] = functools.partial(function, **arguments)
        return function

    return add


class Bags(nn.Module):
    """Torch's modules, behind the call of a `TableBatchedEmbedding`."""

    def __init__(self, tables, pooling, bound):
        super().__init__()
        rows = (tables.table_values(t) for t in range(len(tables.tables)))
        mode = "sum" if pooling == "none" else pooling
        self.bags = nn.ModuleList(
            nn.EmbeddingBag.from_pretrained(each, freeze=False, mode=mode) for each in rows
        )
        self.pooling, self.bound = pooling, bound

    def forward(self, indices, per_sample_weights, lengths, batch_sizes):
        by_feature = lengths.split(batch_sizes or [len(lengths) // 2] * 2)
        counts = [int(each.sum()) for each in by_feature]
        weights = [None] * 2 if per_sample_weights is None else per_sample_weights.split(counts)
        parts = [
            bag.weight[ids] if self.pooling == "none" else bag(ids, n.cumsum(0) - n, w)
            for bag, ids, n, w in zip(
                self.bags, indices.split(counts), by_feature, weights, strict=True
            )
        ]
        if self.pooling == "none":
            output = torch.cat(parts)
        else:
            output = torch.cat([p.flatten() for p in parts]) if batch_sizes else torch.cat(parts, 1)
        if self.bound:
            output.register_hook(lambda grad: grad.clamp(-self.bound, self.bound))
        return output

    def table_values(self, table):
        return self.bags[table].weight.detach()


class Model(nn.Module):
    def __init__(self, tables, has_dense=True, reentrant=None):
        super().__init__()
        self.tables, self.reentrant = nn.ModuleList(tables), reentrant
        self.dense = nn.Linear(8, 3) if has_dense else nn.Identity()

    def forward(self, batch, uses=None):
        total = torch.ones(8, requires_grad=self.reentrant is not None)
        for position, tables in enumerate(self.tables):
            if uses is None or position in uses:
                step = functools.partial(self.add, tables, batch)
                if self.reentrant is None:
                    total = step(total)
                else:
                    total = checkpoint(step, total, use_reentrant=self.reentrant)
        return self.dense(total).sin().sum()

    def add(self, tables, batch, total):
        return total + (tables(**batch).float().reshape(-1, 8) + 0.5).sin().mean(1).sum() * (
            torch.linspace(-0.1, 0.3, 8)
        )


def make_tables(rows=ROWS, dims=(8, 8), places=({}, {}), rule=None, **options):
    tables = [Table(n, dim, **place) for n, dim, place in zip(rows, dims, places, strict=True)]
    return TableBatchedEmbedding(tables, rule or optim.SGD(lr=LR), **options)


def make_pair(modules=1, has_dense=True, reentrant=None, **options):
    """A model with fused tables, and its twin. Each rank draws other values."""
    torch.manual_seed(dist.get_rank())
    model = Model([make_tables(**options) for _ in range(modules)], has_dense, reentrant)
    pooling, bound = options.get("pooling", "sum"), options.get("max_gradient")
    twin = Model([Bags(each, pooling, bound) for each in model.tables], has_dense, reentrant)
    twin.dense.load_state_dict(model.dense.state_dict())
    return model, twin


def batches(count=3, sizes=(4, 4), weighted=(False, False), ragged=(False, False), rows=ROWS):
    """This rank's. Each pair has a value for each rank."""
    rank = dist.get_rank()
    generator = torch.Generator().manual_seed(rank)
    for _ in range(count):
        bags = [sizes[rank], sizes[rank] + ragged[rank]]
        lengths = [torch.randint(4, (n,), generator=generator) for n in bags]
        pairs = zip(rows, lengths, strict=True)
        ids = torch.cat([torch.randint(n, (int(k.sum()),), generator=generator) for n, k in pairs])
        weights = torch.rand(len(ids), generator=generator) if weighted[rank] else None
        yield {
            "indices": ids,
            "per_sample_weights": weights,
            "lengths": torch.cat(lengths),
            "batch_sizes": bags if ragged[rank] else None,
        }


def values(model):
    rows = [tables.table_values(t) for tables in model.tables for t in range(2)]
    return [*rows, *(each.detach() for each in model.dense.parameters())]


def assert_ranks_agree(model):
    own = [*values(model), *model.state_dict().values()]
    data = torch.cat([each.flatten().view(torch.uint8) for each in own if each.numel()])
    found = [torch.empty_like(data) for _ in range(RANKS)]
    dist.all_gather(found, data)
    assert torch.equal(*found), "the ranks have other bits"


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


@scenario()
def fused_model_under_fsdp():
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard

    with pytest.raises(InputError, match=r"out of fuse\(\)"):
        fully_shard(fused.pair()[0], mesh=init_device_mesh("cpu", (RANKS,)))


def sgd(model):
    return torch.optim.SGD(model.parameters(), LR)


def steps(ddp, optimizer, data, **call):
    for batch in data:
        optimizer.zero_grad()
        ddp(batch, **call).backward()
        optimizer.step()


def compare(loop=steps, model=None, data=None, wrap=DDP, optimizer=sgd, agree=True, **ddp):
    """Runs a loop with both models. What it returns must match too."""
    pair, results = make_pair(**model or {}), []
    for each in pair:
        wrapped = wrap(each, **ddp)
        results.append(loop(wrapped, optimizer(wrapped), list(batches(**data or {}))))
    if agree:
        assert_ranks_agree(pair[0])
    torch.testing.assert_close(*map(values, pair))
    torch.testing.assert_close(*results)


def with_options(**others):
    """The variants that each loop runs under."""
    return scenario(
        plain={},
        bucket_view={"gradient_as_bucket_view": True},
        find_unused={"find_unused_parameters": True},
        **others,
    )


HOST = {"places": ({"placement": "host"}, {"placement": "cached"}), "cache_rows": 4}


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


def accumulate(ddp, optimizer, data, syncs=(False, False, True), set_to_none=True):
    for _ in range(2):
        for batch, sync in zip(data, syncs, strict=True):
            with contextlib.nullcontext() if sync else ddp.no_sync():
                ddp(batch).backward()
        optimizer.step()
        optimizer.zero_grad(set_to_none)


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
def files():
    def places(name):
        return {"path": f"{name}{dist.get_rank()}"}, {}

    compare(model={"places": places("same"), "seed": 5})
    with pytest.raises(InputError, match="one `seed`"):
        DDP(make_pair(places=places("other"))[0])


@scenario(drawn={"start": "drawn"}, loaded={"start": "loaded"}, buffered={"budget": 1 << 24})
def files_start_alike_and_share_a_checkpoint(start=None, budget=0):
    rank = dist.get_rank()

    def make():
        places = ({"path": f"{start}-{t}-{rank}"} for t in range(2))
        return make_pair(places=places, seed=5, file_buffer_bytes=budget)[0]

    model = make()
    if start == "drawn":
        nn.init.normal_(model.tables[0].table_weights(0))
    elif start == "loaded" and rank == 0:
        trained = make_pair(seed=6)[0]
        steps(trained, sgd(trained), batches())
        model.load_state_dict(trained.state_dict())
    first = [[each.clone() for each in values(model)]]
    dist.broadcast_object_list(first)
    for _ in range(2):
        ddp = DDP(model)
        if first:
            torch.testing.assert_close(values(model), first.pop(), rtol=0, atol=0)
        for batch in batches():
            steps(ddp, sgd(ddp), [batch])
            saved = [model.state_dict() if rank == 0 else None]
        dist.broadcast_object_list(saved)
        model.tables[0].close()
        model = make()
        model.load_state_dict(saved[0])
        assert_ranks_agree(model)


@scenario(looked_up={"start": "looked_up"}, loaded={"start": "loaded"})
def keyed_files_start_alike_and_train_as_in_memory(start):
    rank = dist.get_rank()

    def make(path):
        specs = [KeyedTable(8, max_rows=20, min_count=2, path=path), KeyedTable(8, max_rows=20)]
        torch.manual_seed(0)
        return Model([TableBatchedEmbedding(specs, optim.SGD(lr=LR), seed=5)])

    def contents(model):
        return [model.tables[0]._store.keyed.save(t) for t in range(2)]

    model, twin = make(path := f"keyed-{start}-{rank}"), make(None)
    for each in (model, twin):
        with torch.no_grad():
            for _ in range(2 + rank):
                each.tables[0](
                    torch.arange(10) + 100 * rank, lengths=torch.tensor([9 - rank, 1 + rank])
                )
    if start == "loaded" and rank == 0:
        steps(twin, sgd(twin), batches())
        model.load_state_dict(twin.state_dict())
    for _ in range(2):
        for ddp in map(DDP, (model, twin)):
            steps(ddp, sgd(ddp), batches())
        saved = [model.state_dict() if rank == 0 else None]
        dist.broadcast_object_list(saved)
        model.tables[0].close()
        model = make(path)
        model.load_state_dict(saved[0])
        torch.testing.assert_close(contents(model), contents(twin), rtol=0, atol=0)
    with pytest.raises(InputError, match="give each rank a copy"):
        model.tables[0].close()
        DDP(make(path + "new" * rank))


@scenario()
def tables_that_differ_are_refused():
    with pytest.raises(InputError, match="differ in size"):
        DDP(make_pair(rows=(11, 17 + dist.get_rank()))[0])


def without_the_anchor(ddp):
    return torch.optim.SGD([each for each in ddp.parameters() if each.numel()], LR)


@with_options(
    no_sync={"loop": accumulate},
    unused={
        "loop": lambda *args: steps(*args, uses=[0][: dist.get_rank()]),
        "find_unused_parameters": True,
    },
    reentrant_checkpoint={"model": {"reentrant": True, "modules": 2}},
)
def no_holder(**options):
    compare(optimizer=without_the_anchor, **options)


@scenario()
def holder_that_comes_late():
    def loop(ddp, _, data):
        with ddp.no_sync():
            ddp(data[0]).backward()
        optimizer = sgd(ddp)
        ddp(data[1]).backward()
        optimizer.step()

    compare(loop, optimizer=lambda ddp: None)


@scenario()
def no_holder_and_a_scaler_is_refused():
    ddp = DDP(make_pair()[0])
    with pytest.raises(InputError, match=r"model\.parameters\(\)"):
        torch.amp.GradScaler("cpu").scale(ddp(next(batches()))).backward()


@scenario(inside={"is_inside": True}, outside={"is_inside": False})
def compiled(is_inside):
    def wrap(model):
        if isinstance(model.tables[0], Bags):
            return DDP(model)
        if is_inside:
            return DDP(torch.compile(model, backend="aot_eager", fullgraph=True))
        return torch.compile(DDP(model), backend="aot_eager")

    torch.compiler.reset()
    compare(accumulate, wrap=wrap)


@scenario(plain={}, bucket_view={"parameters_as_bucket_view": True})
def zero_redundancy(**options):
    from torch.distributed.optim import ZeroRedundancyOptimizer

    def optimizer(model):
        return ZeroRedundancyOptimizer(model.parameters(), torch.optim.SGD, lr=LR, **options)

    compare(accumulate, {"modules": 2}, optimizer=optimizer)


@scenario(
    deepcopy={"duplicate": copy.deepcopy},
    pickle={"duplicate": lambda ddp: pickle.loads(pickle.dumps(ddp))},
)
def copied(duplicate):
    pair = []
    for model in make_pair():
        first = DDP(model, find_unused_parameters=True)
        steps(first, sgd(first), batches())
        second = duplicate(first)
        steps(second, sgd(second), batches(), uses=[0][: dist.get_rank()])
        pair.append(second.module)
    assert_ranks_agree(pair[0])
    torch.testing.assert_close(*map(values, pair))


@scenario(first={"kept": [0]}, second={"kept": [1]}, both={"kept": [0, 1]})
def wrapped_twice(kept):
    def loop(model, optimizer, data):
        both = [DDP(model), DDP(model)]
        both = [both[position] for position in kept]
        gc.collect()
        for ddp in both * 2:
            steps(ddp, optimizer, data[:1])

    compare(loop, wrap=lambda model: model)


@scenario()
def unwrapped_again():
    def loop(model, optimizer, data):
        steps(DDP(model), optimizer, data)
        gc.collect()
        steps(model, optimizer, data[: dist.get_rank()])

    compare(loop, wrap=lambda model: model, optimizer=without_the_anchor, agree=False)


@scenario(plain={}, buffers_not_broadcast={"broadcast_buffers": False})
def update_changed_to_step(**options):
    def wrap(model):
        ddp = DDP(model, **options)
        model.tables[0].update = "step"
        return ddp

    compare(accumulate, {"update": "backward"}, wrap=wrap)


@scenario()
def update_changed_to_backward():
    model = make_pair(has_dense=False)[0]
    ddp = DDP(model)
    model.tables[0].update = "backward"
    alone = copy.deepcopy(model)
    for each in ddp, alone:
        steps(each, sgd(each), batches())
    torch.testing.assert_close(values(model), values(alone), rtol=0, atol=0)


@scenario()
def subgroups():
    own, _ = dist.new_subgroups(1)
    compare(process_group=own, agree=False)
    compare(process_group=dist.new_group([0, 1]))


@scenario()
def join():
    ddp = DDP(make_pair()[0])
    with pytest.raises(InputError, match="throw_on_early_termination"), ddp.join():
        steps(ddp, sgd(ddp), batches(2 + dist.get_rank()))

    def loop(ddp, optimizer, data):
        with pytest.raises(RuntimeError, match="exhausted"):  # noqa: SIM117
            with ddp.join(throw_on_early_termination=True):
                steps(ddp, optimizer, data[dist.get_rank() :])

    compare(loop)


@scenario()
def other_reducers_are_refused():
    model = make_pair()[0]
    with pytest.raises(InputError, match="delay_all_reduce_named_params"):
        DDP(
            model,
            delay_all_reduce_named_params=list(model.named_parameters())[:2],
            param_to_hook_all_reduce=model.dense.weight,
        )


@scenario()
def traffic():
    def elements(rows, size):
        """All that gloo is given in two steps, whether by Python or by DDP's C++."""
        ddp = DDP(make_pair(rows=rows)[0])
        with torch.profiler.profile(record_shapes=True) as profile:
            steps(ddp, sgd(ddp), batches(2, (size, size)))
        events = [each for each in profile.events() if each.name.startswith("gloo:")]
        return sum(torch.Size(shape).numel() for each in events for shape in each.input_shapes)

    small, large, busy = elements(ROWS, 4), elements((9000, 9000), 4), elements(ROWS, 40)
    assert small == large < 9000
    assert 5 * small < busy < 15 * small


@scenario()
def replicate():
    from torch.distributed._composable import replicate

    def loop(model, optimizer, data):
        for step, batch in enumerate(data * 2):
            model.set_requires_gradient_sync(step % 2 == 1)
            model(batch, [0][: dist.get_rank()]).backward()
            if step % 2:
                optimizer.step()
                optimizer.zero_grad()

    def change_mode(model, optimizer, data):
        with torch.no_grad():
            model(data[0])
        model.tables[0].update = "step"
        steps(model, optimizer, data)

    compare(wrap=replicate)
    compare(change_mode, {"update": "backward"}, wrap=replicate)
    compare(loop, wrap=replicate, find_unused_parameters=True)


def fully_shard(model, **options):
    from torch.distributed import device_mesh, fsdp

    return fsdp.fully_shard(model, mesh=device_mesh.init_device_mesh("cpu", (RANKS,)), **options)


def fsdp1(model, **options):
    from torch.distributed.fsdp import FullyShardedDataParallel

    return FullyShardedDataParallel(model, device_id=torch.device("cpu"), **options)


@scenario(
    fsdp2={"wrap": fully_shard},
    fsdp1={"wrap": fsdp1},
    fsdp1_original_parameters={"wrap": functools.partial(fsdp1, use_orig_params=True)},
)
def sharding_is_refused(wrap):
    with pytest.raises(InputError, match="DistributedDataParallel"):
        wrap(make_pair()[0])


@scenario(holder={"optimizer": sgd}, no_holder={"optimizer": without_the_anchor})
def thawing_under_fsdp2_is_refused(optimizer):
    model = make_pair()[0]
    model.tables.requires_grad_(False)
    fully_shard(model)
    model.tables.requires_grad_(True)
    with pytest.raises(InputError, match="DistributedDataParallel"):
        steps(model, optimizer(model), batches())


@scenario()
def frozen_under_fsdp2():
    biases = []
    for model in make_pair(seed=1):
        model.tables.requires_grad_(False)
        steps(fully_shard(model), sgd(model), batches())
        biases.append(model.dense.bias.full_tensor())
    torch.testing.assert_close(*biases)


@scenario()
def no_fused_optimizer_under_fsdp2():
    twin = make_pair(seed=1)[1]
    model = Model([TableBatchedEmbedding([Table(n, 8) for n in ROWS], seed=1)])
    model.dense.load_state_dict(twin.dense.state_dict())
    for each in model, twin:
        steps(fully_shard(each), sgd(each), batches())
    rows = torch.cat([bag.weight.full_tensor() for bag in twin.tables[0].bags])
    torch.testing.assert_close(model.tables[0].weights.full_tensor().flatten(), rows.flatten())


@scenario(in_memory={"device": "cpu"}, from_meta={"device": "meta"})
def rows_under_fsdp2_are_written_or_refused(device):
    specs = [Table(n, 8) for n in ROWS]
    twin = TableBatchedEmbedding(specs, seed=1)
    tables = TableBatchedEmbedding(specs, seed=1 + dist.get_rank(), device=device)
    model = fully_shard(Model([tables], has_dense=False)).to_empty(device="cpu")
    tables.reset_parameters()
    torch.testing.assert_close(tables.weights.full_tensor(), twin.weights, rtol=0, atol=0)
    for each in tables, twin:
        each.warm_start({"1": torch.full((5, 8), 3.0)})
    with pytest.raises(InputError, match="unshard"):
        tables.table_values(1)
    for change_state in model.reshard, model.unshard:
        change_state()
        with pytest.raises(InputError, match="would be lost"):
            tables.table_weights(1)
        with pytest.raises(InputError, match="full state_dict"):
            quantize(model)
    for write in tables.reset_parameters, lambda: tables.warm_start(twin.state_dict()):
        with pytest.raises(InputError, match="reshard"):
            write()
    for t in range(2):
        torch.testing.assert_close(tables.table_values(t), twin.table_values(t), rtol=0, atol=0)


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


@scenario()
def ignored_by_fsdp2_needs_a_ddp():
    model = make_pair()[0]
    with pytest.raises(InputError, match="DistributedDataParallel"):
        fully_shard(model, ignored_params=set(model.tables.parameters()))
    model = make_pair()[0]
    model.tables[0] = DDP(model.tables[0])
    with pytest.raises(InputError, match="ignored_params"):
        fully_shard(model)


@scenario()
def ddp_within_fsdp2():
    rows = []
    for model in make_pair():
        tables = model.tables[0]
        model.tables[0] = DDP(tables)
        fully_shard(model, ignored_params=set(tables.parameters()))
        steps(model, torch.optim.SGD(model.parameters(), LR, foreach=False), batches())
        rows.append([tables.table_values(t) for t in range(2)])
        assert_ranks_agree(Model([tables], has_dense=False))
    torch.testing.assert_close(*rows)


@scenario()
def manual_all_reduce_is_refused():
    model = make_pair()[0]
    sgd(model)
    model(next(batches())).backward()
    gradient = model.tables[0].anchor.grad
    for each in gradient, gradient.data, gradient / RANKS:
        with pytest.raises(InputError, match="DistributedDataParallel"):
            dist.all_reduce(each)


@scenario()
def reducer_driven_by_lightning():
    """Its manual optimization runs backward passes that no forward of DDP has announced."""
    from lightning.pytorch.overrides.distributed import prepare_for_backward

    def loop(ddp, optimizer, data):
        for batch in data:
            optimizer.zero_grad()
            loss = ddp.module(batch, [0][: dist.get_rank()])
            prepare_for_backward(ddp, loss)
            loss.backward()
            optimizer.step()

    compare(loop, find_unused_parameters=True)


def launched():
    """The environment that torchrun would give. The group is there, so the port is not used."""
    ranks = dict.fromkeys(["RANK", "LOCAL_RANK"], str(dist.get_rank()))
    sizes = dict.fromkeys(["WORLD_SIZE", "LOCAL_WORLD_SIZE"], str(RANKS))
    others = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": "0", "OMP_NUM_THREADS": "1"}
    return mock.patch.dict(os.environ, ranks | sizes | others)


@scenario(automatic={"is_automatic": True}, manual={"is_automatic": False})
def lightning(is_automatic):
    import lightning

    class Module(lightning.LightningModule):
        def __init__(self, model):
            super().__init__()
            self.model, self.automatic_optimization = model, is_automatic

        def configure_optimizers(self):
            return sgd(self)

        def training_step(self, batch):
            if is_automatic:
                return self.model(batch)
            for _ in range(2):
                self.optimizers().zero_grad()
                self.manual_backward(self.model(batch))
                self.optimizers().step()

    def loop(model, _, data):
        options = {"accumulate_grad_batches": 2, "gradient_clip_val": 0.1} if is_automatic else {}
        trainer = lightning.Trainer(
            accelerator="cpu",
            strategy="ddp",
            devices=RANKS,
            max_epochs=1,
            barebones=True,
            **options,
        )
        trainer.fit(Module(model), iter(data * 2))
        assert trainer.global_step == (3 if is_automatic else 12)

    with launched():
        compare(loop, wrap=lambda model: model, optimizer=lambda model: None)


@scenario()
def accelerate():
    from accelerate import Accelerator

    def loop(model, optimizer, data):
        accelerator = Accelerator(cpu=True, gradient_accumulation_steps=2)
        ddp, optimizer = accelerator.prepare(model, optimizer)
        assert isinstance(ddp, DDP)
        for batch in data * 2:
            with accelerator.accumulate(ddp):
                accelerator.backward(ddp(batch))
                if accelerator.sync_gradients:
                    accelerator.clip_grad_norm_(ddp.parameters(), 0.1)
                optimizer.step()
                optimizer.zero_grad()

    with launched():
        compare(loop, wrap=lambda model: model)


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


def older_ddp():
    """Gives a scenario whose DDP is made before any table, and so before the hooks."""
    ddp = DDP(nn.Linear(2, 1))

    def run():
        make_tables()
        ddp(torch.full((2,), float(dist.get_rank()))).backward()
        assert ddp.module.weight.grad.tolist() == [[0.5, 0.5]]

    return run


NAMES = ["older_ddp", *SCENARIOS]


def main(rank, folder, names):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo0" if sys.platform == "darwin" else "lo"
    os.chdir(folder)
    torch.set_num_threads(1)
    store = dist.FileStore(str(folder / "store"), RANKS)
    store.set_timeout(datetime.timedelta(minutes=5))
    for name in names:
        gc.freeze()  # or a scenario's `gc.collect` takes a second
        # A new group for each, so that one that fails leaves no collective to the next.
        store.set(f"ready {name} {rank}", "")
        store.wait([f"ready {name} {1 - rank}"])
        dist.init_process_group(
            "gloo",
            store=dist.PrefixStore(name, store),
            rank=rank,
            world_size=RANKS,
            timeout=datetime.timedelta(seconds=60),
        )
        try:
            (older_ddp() if name == "older_ddp" else SCENARIOS[name])()
            failure = None
        except (Exception, pytest.fail.Exception):
            failure = traceback.format_exc()
        (folder / f"{name}.{rank}.json").write_text(json.dumps(failure))
        dist.destroy_process_group()
        if failure:  # closes the group's sockets, on which the other rank may be waiting
            gc.collect()


if __name__ == "__main__":
    main(int(sys.argv[1]), Path(sys.argv[2]), sys.argv[3:])
