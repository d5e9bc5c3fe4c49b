"""Modules that remap ids before a lookup, on two ranks: hashed collisions, and pruning.

The CPU wheel can neither insert hashed ids nor prune, so each scenario checks itself.
"""

import datetime
import functools

import torch
import torch.distributed as dist
import torchrec
from torch.distributed.optim import _apply_optimizer_in_backward
from torchrec.distributed import DistributedModelParallel, itep_embeddingbag, sharding_plan
from torchrec.distributed.embedding import EmbeddingCollectionSharder
from torchrec.distributed.mc_embedding import ManagedCollisionEmbeddingCollectionSharder
from torchrec.distributed.types import ShardingPlan
from torchrec.modules import itep_embedding_modules
from torchrec.modules.hash_mc_evictions import HashZchEvictionConfig, HashZchEvictionPolicyName
from torchrec.modules.hash_mc_modules import HashZchManagedCollisionModule
from torchrec.modules.itep_modules import GenericITEPModule
from torchrec.modules.mc_embedding_modules import ManagedCollisionEmbeddingCollection
from torchrec.modules.mc_modules import (
    LFU_EvictionPolicy,
    ManagedCollisionCollection,
    MCHManagedCollisionModule,
)

from tests.compat.torchrec_programs import cases

CPU, META = torch.device("cpu"), torch.device("meta")
# The first has two features, so that the second's number is not that of its feature.
FEATURES = {"goods": ["item", "history"], "users": ["user"], "tags": ["tag"]}
NAMES = [name for names in FEATURES.values() for name in names]
ROWS, UNPRUNED, DIM = 32, 200, 8
PLACEMENTS = {
    "table_wise": lambda number: sharding_plan.table_wise(number // 2, compute_kernel="fused"),
    "row_wise": lambda _: sharding_plan.row_wise(compute_kernel="fused"),
    "column_wise": lambda _: sharding_plan.column_wise([0, 1], compute_kernel="fused"),
}


def collection(sequences, device=META):
    config = torchrec.EmbeddingConfig if sequences else torchrec.EmbeddingBagConfig
    tables = [config(ROWS, DIM, name, feature_names=names) for name, names in FEATURES.items()]
    kind = torchrec.EmbeddingCollection if sequences else torchrec.EmbeddingBagCollection
    return kind(tables, device=device)


def shard(module, sharder, way):
    tables = sharder.shardable_parameters(module)
    _apply_optimizer_in_backward(torchrec.optim.RowWiseAdagrad, tables.values(), {"lr": cases.LR})
    placements = {name: PLACEMENTS[way](number) for number, name in enumerate(FEATURES)}
    plan = sharding_plan.construct_module_sharding_plan(
        module, placements, sharder, cases.RANKS, cases.RANKS, "cpu"
    )
    plan = ShardingPlan({"": plan})
    return DistributedModelParallel(module, device=CPU, plan=plan, sharders=[sharder])


def batch(ids):
    """Every feature has these ids, one in each bag."""
    values = ids.repeat(len(NAMES))
    return torchrec.KeyedJaggedTensor(NAMES, values, lengths=torch.ones_like(values))


def look_up(model, ids):
    """Gives [features, ids, DIM]."""
    found = model(batch(ids))
    found = found[0] if isinstance(found, tuple) else found
    found = found.wait() if hasattr(found, "wait") else found
    rows = (found[name] for name in NAMES)
    return torch.stack([each if torch.is_tensor(each) else each.values() for each in rows])


def train(model, ids):
    found = look_up(model, ids)
    (found * torch.randn(found.shape)).sum().backward()
    return found.detach()


def assert_own_rows(found):
    for rows in found:
        assert len(rows.unique(dim=0)) == len(rows)


def collisions(kind, dedup=False):
    """Raw ids get rows of their own, which both ranks see and training changes."""

    def remapper(features):
        if kind == "sorted":
            return MCHManagedCollisionModule(ROWS, META, LFU_EvictionPolicy(), 1, 2**50)
        eviction = {
            "eviction_policy_name": HashZchEvictionPolicyName.LRU_EVICTION,
            "eviction_config": HashZchEvictionConfig(features, single_ttl=1),
        }
        options = eviction if kind == "hashed, with eviction" else {}
        return HashZchManagedCollisionModule(ROWS, CPU, 4, input_hash_size=2**50, **options)

    tables = collection(sequences=True)
    remappers = {name: remapper(features) for name, features in FEATURES.items()}
    remappers = ManagedCollisionCollection(remappers, tables.embedding_configs())
    inner = EmbeddingCollectionSharder(use_index_dedup=dedup)
    sharder = ManagedCollisionEmbeddingCollectionSharder(inner)
    model = shard(ManagedCollisionEmbeddingCollection(tables, remappers), sharder, "row_wise")

    ids = torch.arange(1, 9) * (2**46 + 2**45 + 11)
    for _ in range(2):
        before = train(model, ids)
    with torch.no_grad():
        order = torch.arange(len(ids)).roll(dist.get_rank())
        after = look_up(model.eval(), ids[order].repeat(2))[:, : len(ids)][:, order.argsort()]
    assert_own_rows(after)
    assert (after != before).any(2).all()
    of_rank_0 = after.clone()
    dist.broadcast(of_rank_0, 0)
    assert torch.equal(after, of_rank_0)


def pruning_module(sequences, device=META):
    pruner = GenericITEPModule(dict.fromkeys(FEATURES, UNPRUNED), pruning_interval=4)
    kinds = (
        itep_embedding_modules.ITEPEmbeddingBagCollection,
        itep_embedding_modules.ITEPEmbeddingCollection,
    )
    return kinds[sequences](collection(sequences, device), pruner)


def pruning(way, sequences=False):
    """Ids past the tables' ends share a row, until their use wins them rows of their own."""
    kinds = (
        itep_embeddingbag.ITEPEmbeddingBagCollectionSharder,
        itep_embeddingbag.ITEPEmbeddingCollectionSharder,
    )
    model = shard(pruning_module(sequences), kinds[sequences](), way)
    # None is in the sample that sets the threshold, which in so small a table is a few ids.
    early, late = torch.arange(80, 86), torch.arange(170, 176)
    # Each rank that holds a part of the rows has a shared one.
    shared = cases.RANKS if way == "row_wise" else 1

    assert all(len(rows.unique(dim=0)) <= shared for rows in train(model, early))
    for _ in range(1, 6):
        found = train(model, early)
    assert_own_rows(found)
    assert all(len(rows.unique(dim=0)) <= shared for rows in train(model, late))
    # Iteration 7 prunes, and from iteration 5 on, a row is cleared when it changes hands.
    found = train(model, torch.cat([early, late]))
    assert found[:, : len(early)].any(2).all()
    assert not found[:, len(early) :].any()
    assert_own_rows(train(model, torch.cat([early, late])))


def pruning_unsharded():
    """TorchRec prunes only through sharded lookups, so until then the ids are the rows."""
    module, ids = pruning_module(False, CPU), torch.arange(5)
    rows = module._embedding_bag_collection.embedding_bags["users"].weight
    assert torch.equal(look_up(module, ids)[NAMES.index("user")], rows[ids])


def pruning_variable_batches():
    """An id counts once for each sample that has it, though the batch holds it only once."""
    model = shard(
        pruning_module(False), itep_embeddingbag.ITEPEmbeddingBagCollectionSharder(), "table_wise"
    )
    pruner, samples = model.module._itep_module, torch.tensor([0, 1, 1, 1]).expand(len(NAMES), -1)
    features = torchrec.KeyedJaggedTensor(
        NAMES,
        torch.tensor([3, 90] * len(NAMES)),
        lengths=torch.ones(2 * len(NAMES), dtype=torch.int64),
        stride_per_key_per_rank=[[2]] * len(NAMES),
        inverse_indices=(NAMES, samples),
    )
    remapped = pruner(features, 0).to_dict()
    for table, names in FEATURES.items():
        is_here = table in pruner.table_name_to_idx
        assert remapped[names[0]].values().tolist() == [3, 0 if is_here else 90]
        if is_here:
            utilities = pruner.get_buffer(f"{table}_itp_row_util")
            assert utilities[[3, 90]].tolist() == [len(names), 3 * len(names)]


def scenarios(run):
    dist.init_process_group(
        "gloo",
        init_method=(run.output / "remapped-store").absolute().as_uri(),
        rank=run.rank,
        world_size=cases.RANKS,
        timeout=datetime.timedelta(minutes=1),
    )
    for kind in ("sorted", "hashed", "hashed, with eviction"):
        yield f"collisions {kind}", functools.partial(collisions, kind)
    yield "collisions without repeats", functools.partial(collisions, "hashed", dedup=True)
    for way in PLACEMENTS:
        yield f"pruning {way}", functools.partial(pruning, way)
    yield "pruning sequences", functools.partial(pruning, "table_wise", sequences=True)
    yield "pruning unsharded", pruning_unsharded
    yield "pruning variable batches", pruning_variable_batches
    dist.destroy_process_group()
