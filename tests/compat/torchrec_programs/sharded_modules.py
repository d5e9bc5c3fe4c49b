"""One small training program for each kind of module that TorchRec shards. `ranks` runs them.

TorchRec itself fails to shard a `FusedEmbeddingCollection`. `single` has the quantized kinds.
"""

import functools
from unittest import mock

import torch
import torch.distributed as dist
import torchrec
from torch import nn
from torch.distributed.optim import _apply_optimizer_in_backward
from torchrec.distributed import DistributedModelParallel, embedding_tower_sharding, sharding_plan
from torchrec.distributed.embedding_tower_sharding import (
    EmbeddingTowerCollectionSharder,
    EmbeddingTowerSharder,
)
from torchrec.distributed.embeddingbag import EmbeddingBagSharder
from torchrec.distributed.keyed_jagged_tensor_pool import KeyedJaggedTensorPoolSharder
from torchrec.distributed.pec_embedding import PECEmbeddingCollectionSharder
from torchrec.distributed.tensor_pool import TensorPoolSharder
from torchrec.distributed.types import ObjectPoolShardingPlan, ObjectPoolShardingType, ShardingPlan
from torchrec.modules import mc_embedding_modules, mc_modules
from torchrec.modules.embedding_tower import EmbeddingTower, EmbeddingTowerCollection
from torchrec.modules.feature_processor_ import PositionWeightedModuleCollection
from torchrec.modules.fp_embedding_modules import FeatureProcessedEmbeddingBagCollection
from torchrec.modules.fused_embedding_modules import (
    FusedEmbeddingBagCollection,
)
from torchrec.modules.keyed_jagged_tensor_pool import KeyedJaggedTensorPool
from torchrec.modules.pec_embedding_modules import PECEmbeddingCollection
from torchrec.modules.tensor_pool import TensorPool
from torchrec.optim.optimizers import in_backward_optimizer_filter

from tests.compat.torchrec_programs import cases, models
from tests.compat.torchrec_programs.shards import CPU, kernels, local_state

META = torch.device("meta")
ROW_WISE = sharding_plan.row_wise(compute_kernel="fused")


def as_vector(found):
    """Joins the numbers of whatever a module returns."""
    found = found[0] if isinstance(found, tuple) else found
    found = found.wait() if hasattr(found, "wait") else found
    if isinstance(found, dict):
        return torch.cat([as_vector(found[name]) for name in sorted(found)])
    return (found if isinstance(found, torch.Tensor) else found.values()).flatten()


class Flat(nn.Module):
    def __init__(self, tables):
        super().__init__()
        self.tables = tables

    def forward(self, *batch):
        return as_vector(self.tables(*batch))


def shard(model, placement=None, sharder=None, optimizer=torch.optim.SGD):
    """Shards `model.tables`. With no `placement` the tables take turns among the ranks."""
    sharder = sharder or sharding_plan.get_module_to_default_sharders()[type(model.tables)]
    tables = sharder.shardable_parameters(model.tables)
    if optimizer:
        _apply_optimizer_in_backward(optimizer, tables.values(), {"lr": cases.LR})
    placements = {
        name: placement or sharding_plan.table_wise(number % cases.RANKS, compute_kernel="fused")
        for number, name in enumerate(tables)
    }
    plan = sharding_plan.construct_module_sharding_plan(
        model.tables, placements, sharder, cases.RANKS, cases.RANKS, "cpu"
    )
    plan = ShardingPlan({"tables": plan})
    return DistributedModelParallel(model, device=CPU, plan=plan, sharders=[sharder])


def features(step):
    return (models.keyed(cases.batch(step, dist.get_rank())),)


def train(model, batch=features, calls=1):
    dense = [each for _, each in in_backward_optimizer_filter(model.named_parameters())]
    optimizer, outputs = torch.optim.SGD([{"params": dense}], cases.LR), []
    for step in range(cases.STEPS):
        found = torch.cat([model(*batch(calls * step + call)) for call in range(calls)])
        optimizer.zero_grad()
        cases.loss_of_vector(found).backward()
        optimizer.step()
        outputs.append(found.detach().clone())
    return {"outputs": outputs, "state": local_state(model), "kernels": kernels(model)}


def position_weighted(device=META):
    weights = PositionWeightedModuleCollection(dict.fromkeys(cases.TABLE_OF, 5), device)
    return FeatureProcessedEmbeddingBagCollection(models.collection(device, weighted=True), weights)


def feature_processed(calls):
    return train(shard(Flat(position_weighted())), calls=calls)


def bag():
    def batch(step):
        feature = cases.batch(step, dist.get_rank())["item"]
        return feature.ids, nn.functional.pad(feature.lengths.cumsum(0), (1, 0)), feature.weights

    shape = cases.ROWS["goods"], cases.DIM
    tables = nn.EmbeddingBag(*shape, mode="sum", include_last_offset=True, device=META)
    return train(shard(Flat(tables), ROW_WISE, EmbeddingBagSharder(), None), batch)


def fused():
    options = torch.optim.Adagrad, {"lr": cases.LR}
    tables = FusedEmbeddingBagCollection(models.configs(), *options, device=META)
    return train(shard(Flat(tables), optimizer=None))


def cpu_replica(module, device_ids, **options):
    return nn.parallel.DistributedDataParallel(module, **options)


class Interaction(nn.Linear):
    def forward(self, pooled):
        return super().forward(pooled.values())


# TorchRec gives the dense part's DDP a device, which only a GPU may have.
@mock.patch.object(embedding_tower_sharding, "DistributedDataParallel", cpu_replica)
def towers(count):
    configs = [models.configs()] if count == 1 else [[each] for each in models.configs()]
    parts = [
        EmbeddingTower(
            torchrec.EmbeddingBagCollection(tables, device=META),
            Interaction(cases.DIM * sum(len(table.feature_names) for table in tables), 3),
        )
        for tables in configs
    ]
    tables = parts[0] if count == 1 else EmbeddingTowerCollection(parts)
    sharder = EmbeddingTowerSharder() if count == 1 else EmbeddingTowerCollectionSharder()
    return train(shard(Flat(tables), sharding_plan.table_row_wise(0), sharder))


def managed_collisions(sequences, device=META):
    """Its tables are too small for their ids, so they evict. The first has two features."""
    configs = models.configs(sequences)
    configs = [configs[1], configs[0], configs[2]]
    for table in configs:
        table.num_embeddings = 8

    policy = mc_modules.LFU_EvictionPolicy()
    remappers = {
        table.name: mc_modules.MCHManagedCollisionModule(8, device, policy, eviction_interval=1)
        for table in configs
    }
    collisions = mc_modules.ManagedCollisionCollection(remappers, configs)
    if sequences:
        tables = torchrec.EmbeddingCollection(configs, device=device)
        return mc_embedding_modules.ManagedCollisionEmbeddingCollection(tables, collisions)
    tables = torchrec.EmbeddingBagCollection(configs, device=device)
    return mc_embedding_modules.ManagedCollisionEmbeddingBagCollection(tables, collisions)


def remapped(**kind):
    return train(shard(Flat(managed_collisions(**kind)), ROW_WISE))


def eviction(sequences):
    """Gives the rows that have changed, and the sums that are zero, after one eviction."""
    optimizer = torchrec.optim.RowWiseAdagrad
    model = shard(Flat(managed_collisions(sequences)), ROW_WISE, optimizer=optimizer)
    collection = model.module.tables
    module, _ = collection._table_to_tbe_and_index["goods"]
    sums = [states["sum"].fill_(1) for states in module.get_optimizer_state()]
    before = [rows.clone() for rows in module.split_embedding_weights()]
    collection._evict({"goods": None, "users": torch.tensor([2]), "tags": torch.tensor([1, 3])})
    after = zip(module.table_names, module.split_embedding_weights(), before, sums, strict=True)
    return {
        name: [mask.nonzero().flatten().tolist() for mask in ((rows != old).any(1), own == 0)]
        for name, rows, old, own in after
    }


def prioritized():
    tables = PECEmbeddingCollection(models.collection("meta", sequences=True))
    return train(shard(Flat(tables), ROW_WISE, PECEmbeddingCollectionSharder()))


def pool(jagged):
    ids = torch.tensor([[7, 0], [2, 5]])[dist.get_rank()]
    if jagged:
        sharder, tables = KeyedJaggedTensorPoolSharder(), KeyedJaggedTensorPool(8, {"a": 3, "b": 2})
        lengths = torch.tensor([1, 3, 2, 0])
        values = torchrec.KeyedJaggedTensor(["a", "b"], torch.arange(6) + ids[0], lengths=lengths)
    else:
        sharder, tables = TensorPoolSharder(), TensorPool(8, 4, torch.float32)
        values = torch.randn(2, 4) + ids[0]
    plan = ShardingPlan({"tables": ObjectPoolShardingPlan(ObjectPoolShardingType.ROW_WISE)})
    model = DistributedModelParallel(Flat(tables), device=CPU, plan=plan, sharders=[sharder])
    model.module.tables.update(ids, values)
    return {"outputs": model(torch.tensor([5, 7, 7, 2]))}


def across_hosts(way):
    placement = sharding_plan.grid_shard([0]) if way == "grid" else sharding_plan.table_row_wise(0)
    return train(shard(Flat(models.collection("meta")), placement))


call = functools.partial
PROGRAMS = {
    "feature processed": call(feature_processed, 1),
    "feature processed twice": call(feature_processed, 2),
    "bag": bag,
    "fused bags": fused,
    "tower": call(towers, 1),
    "towers": call(towers, 3),
    "collisions bags": call(remapped, sequences=False),
    "collisions sequences": call(remapped, sequences=True),
    "prioritized": prioritized,
    "pool": call(pool, False),
    "jagged pool": call(pool, True),
    "table and row": call(across_hosts, "row"),
    "grid": call(across_hosts, "grid"),
}
