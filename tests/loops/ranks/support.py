"""The list of scenarios, and the models, batches and comparisons that they share."""

import contextlib
import functools

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel as DDP
from torch.utils.checkpoint import checkpoint

from fbgemm_jit import Table, TableBatchedEmbedding, optim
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


def accumulate(ddp, optimizer, data, syncs=(False, False, True), set_to_none=True):
    for _ in range(2):
        for batch, sync in zip(data, syncs, strict=True):
            with contextlib.nullcontext() if sync else ddp.no_sync():
                ddp(batch).backward()
        optimizer.step()
        optimizer.zero_grad(set_to_none)


def without_the_anchor(ddp):
    return torch.optim.SGD([each for each in ddp.parameters() if each.numel()], LR)
