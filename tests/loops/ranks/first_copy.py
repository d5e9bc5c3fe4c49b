"""How all ranks get the first one's tables and files."""

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel as DDP

from fbgemm_jit import KeyedTable, TableBatchedEmbedding, optim
from fbgemm_jit.errors import InputError
from tests.loops.ranks.support import (
    LR,
    Model,
    assert_ranks_agree,
    batches,
    compare,
    make_pair,
    scenario,
    sgd,
    steps,
    values,
)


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
