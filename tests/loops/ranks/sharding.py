"""Fused tables under FSDP."""

import functools

import pytest
import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel as DDP

from fbgemm_jit import Table, TableBatchedEmbedding, quantize
from fbgemm_jit.errors import InputError
from tests.fused import support as fused
from tests.loops.ranks.support import (
    LR,
    RANKS,
    ROWS,
    Model,
    assert_ranks_agree,
    batches,
    make_pair,
    scenario,
    sgd,
    steps,
    without_the_anchor,
)


def fully_shard(model, **options):
    from torch.distributed import device_mesh, fsdp

    return fsdp.fully_shard(model, mesh=device_mesh.init_device_mesh("cpu", (RANKS,)), **options)


def fsdp1(model, **options):
    from torch.distributed.fsdp import FullyShardedDataParallel

    return FullyShardedDataParallel(model, device_id=torch.device("cpu"), **options)


@scenario()
def fused_model_under_fsdp():
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard

    with pytest.raises(InputError, match=r"out of fuse\(\)"):
        fully_shard(fused.pair()[0], mesh=init_device_mesh("cpu", (RANKS,)))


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
