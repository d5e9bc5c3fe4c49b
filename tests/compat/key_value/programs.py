"""python -m tests.compat.key_value.programs FOLDER RANK

Two such processes run TorchRec's key-value kernels: each alone, then together, then alone again.
Every scenario checks itself, and the file FOLDER/RANK.pt gets None or a traceback for each.
"""
# ruff: noqa: E402

import contextlib
import copy
import datetime
import functools
import io
import shutil
import sys
import traceback
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.format_utils import dcp_to_torch_save

import fbgemm_jit as fj
from fbgemm_jit.compat.key_value import virtual
from tests.compat.key_value import plain
from tests.compat.key_value.plain import CASES, DIM, FEATURES, NAMES, STEPS, Case

fj.install()

import torchrec
from fbgemm_gpu.split_embedding_configs import EmbOptimType
from fbgemm_gpu.tbe.ssd import SSDTableBatchedEmbeddingBags
from fbgemm_gpu.tbe.ssd.ssd_config import KVZCHTBEConfig
from torchrec.distributed import DistributedModelParallel, comm_ops, sharding_plan
from torchrec.distributed.embedding import EmbeddingCollectionSharder
from torchrec.distributed.embeddingbag import EmbeddingBagCollectionSharder
from torchrec.distributed.fused_params import FUSED_PARAM_QUANT_STATE_DICT_SPLIT_SCALE_BIAS
from torchrec.distributed.global_settings import set_propogate_device
from torchrec.distributed.quant_embeddingbag import QuantEmbeddingBagCollectionSharder
from torchrec.distributed.types import ShardingEnv2D, ShardingPlan
from torchrec.inference.modules import quantize_inference_model, shard_quant_model
from torchrec.modules import embedding_configs as configs

FOLDER, RANK = Path(sys.argv[1]), int(sys.argv[2])
CPU, META = torch.device("cpu"), torch.device("meta")
MINUTE = 60
close = functools.partial(torch.testing.assert_close, rtol=1e-5, atol=1e-5)


def collection(case, policy=None, buckets=plain.BUCKETS, device=META):
    config = torchrec.EmbeddingConfig if case.sequences else torchrec.EmbeddingBagConfig
    options = {"weight_init_min": 0.25, "weight_init_max": 0.5}
    if case.is_virtual:
        options |= {"use_virtual_table": True, "total_num_buckets": buckets}
    tables = [config(case.rows, DIM, t, feature_names=f, **options) for t, f in FEATURES.items()]
    for table in tables if case.is_virtual else ():
        table.virtual_table_eviction_policy = copy.copy(policy or configs.NoEvictionPolicy())
    if case.sequences:
        return torchrec.EmbeddingCollection(tables, device=device)
    return torchrec.EmbeddingBagCollection(tables, is_weighted=case.weighted, device=device)


def build(case, policy=None, buckets=plain.BUCKETS, trigger=2, ways=None, **options):
    torch.manual_seed(0)
    kind = EmbeddingCollectionSharder if case.sequences else EmbeddingBagCollectionSharder
    fused = {"optimizer": EmbOptimType[case.optimizer], "learning_rate": plain.LR, "eps": plain.EPS}
    fused |= {"ssd_storage_directory": str(FOLDER / "ssd@local_rank"), "ssd_rocksdb_shards": 4}
    fused |= {"l2_cache_size": 0, "kvzch_tbe_config": KVZCHTBEConfig(trigger)} if policy else {}
    module, sharder = collection(case, policy, buckets), kind(fused_params=fused | options)
    ranks = dist.get_world_size()
    way = sharding_plan.row_wise(None, case.kernel, buckets if case.is_virtual else None)
    plan = sharding_plan.construct_module_sharding_plan(
        module, ways or dict.fromkeys(FEATURES, way), sharder, ranks, ranks, "cpu"
    )
    model = torch.nn.ModuleDict({"tables": module})
    model.forward = lambda batch: model["tables"](batch)
    plan = ShardingPlan({"tables": plan})
    return DistributedModelParallel(model, device=CPU, plan=plan, sharders=[sharder])


def look_up(model, case, ids, lengths=None, weights=None):
    """Takes each feature's ids, and gives each one's rows."""
    lengths = lengths or [torch.ones_like(each) for each in ids]
    weights = torch.cat(weights or [torch.ones(len(each)) for each in ids])
    weights = weights if case.weighted else None
    found = model(torchrec.KeyedJaggedTensor(NAMES, torch.cat(ids), weights, torch.cat(lengths)))
    return [found[name].values() if case.sequences else found[name] for name in NAMES]


def train(model, case, steps):
    """One process takes both halves of each batch, and two take one each."""
    for step in steps:
        halves = [RANK] if dist.get_world_size() == 2 else [0, 1]
        places, lengths, weights = plain.batch(step, halves)
        for group in model.fused_optimizer.param_groups:
            group["lr"] = plain.rate(step)
        model.fused_optimizer.zero_grad()
        rows = look_up(model, case, [case.ids[each] for each in places], lengths, weights)
        plain.loss(rows).backward()


@torch.no_grad()
def rows_of(model, case):
    """Gives each table's rows of `case.ids`."""
    rows = dict(zip(NAMES, look_up(model, case, [case.ids] * len(NAMES)), strict=True))
    return {table: rows[features[0]].clone() for table, features in FEATURES.items()}


def state_of(model):
    return {"model": model.state_dict(), "optimizer": model.fused_optimizer.state_dict()}


def saved_at(case, ranks):
    return FOLDER / f"{case.kernel} {case.optimizer} {case.sequences} {ranks}"


def train_and_save(case):
    """Equals plain torch, and saves halfway. Of two lone processes, the first saves."""
    model, ranks = build(case), dist.get_world_size()
    first = rows_of(model, case)
    assert all(0.25 <= t.min() < t.max() <= 0.5 for t in first.values())
    train(model, case, range(STEPS // 2))
    if ranks == 2 or not RANK:
        dcp.save(state_of(model), checkpoint_id=saved_at(case, ranks))
    train(model, case, range(STEPS // 2, STEPS))
    close(last := rows_of(model, case), plain.trained(case, first))
    if not RANK:
        torch.save(last, saved_at(case, ranks) / "last.pt")
    if ranks == 2 and case.is_virtual:  # whose first values do not depend on the sharding
        close(last, torch.load(saved_at(case, 1) / "last.pt"))


def resume(case, saved_by, ways=None):
    model = build(case, ways=ways)
    train(model, case, [7])  # so that it has rows and states to lose
    state = state_of(model)
    dcp.load(state, checkpoint_id=saved_at(case, saved_by))
    model.load_state_dict(state["model"])
    model.fused_optimizer.load_state_dict(state["optimizer"])
    train(model, case, range(STEPS // 2, STEPS))
    close(rows_of(model, case), torch.load(saved_at(case, saved_by) / "last.pt"))


def local(state, name):
    return state[f"tables.embedding_bags.users.{name}"].local_shards()[0].tensor


def held_ids(model):
    """Gives those that all ranks have in one table."""
    parts = [None] * dist.get_world_size()
    dist.all_gather_object(parts, local(model.state_dict(), "weight_id").flatten().tolist())
    return sorted(key for part in parts for key in part)


def use(model, ids):
    rows = look_up(model, DRAM, [torch.tensor(ids)] * len(NAMES))
    return plain.loss(rows)


DRAM = CASES["dram bags"]
A, B, C, D = 3, 5, DRAM.rows - 5, DRAM.rows - 3


def torchrecs_entries():
    model = build(DRAM)
    use(model, [D, A, C]).backward()
    state, size = model.state_dict(), DRAM.rows // plain.BUCKETS
    ids, counts = ([A], [1, 0, 0, 0]) if not RANK else ([C, D], [0, 0, 2])
    assert local(state, "weight_id").flatten().tolist() == ids
    assert local(state, "bucket").flatten().tolist() == counts
    assert [each // size for each in (A, C)] == [0, plain.BUCKETS - 1]
    assert (local(state, "metadata") >> 32).flatten().tolist() == [1] * len(ids)
    rows = look_up(model.eval(), DRAM, [torch.tensor([*ids, B])] * len(NAMES))[NAMES.index("user")]
    close(rows[:-1], local(state, "weight").full_tensor())
    assert not rows[-1].any() and held_ids(model) == [A, C, D]


def file_of_each_rank(case):
    model, file = build(case), io.BytesIO()
    train(model, case, range(2))
    torch.save(state_of(model), file)
    train(model, case, [2])
    expected = rows_of(model, case)
    file.seek(0)
    state = torch.load(file, weights_only=False)
    model.load_state_dict(state["model"])
    model.fused_optimizer.load_state_dict(state["optimizer"])
    train(model, case, [2])
    close(rows_of(model, case), expected, rtol=0, atol=0)


def load_in_place():
    """Programs leave out `load_state_dict`, since ordinary tables do not need it."""
    model = build(DRAM)
    use(model, [A, D]).backward()
    dcp.load(state_of(model), checkpoint_id=saved_at(DRAM, 2))
    train(model, DRAM, range(STEPS // 2, STEPS))
    close(rows_of(model, DRAM), torch.load(saved_at(DRAM, 2) / "last.pt"))
    assert held_ids(model) == sorted(DRAM.ids.tolist())


def wrong_checkpoints():
    model = build(DRAM)
    use(model, [A, D]).backward()
    whole = model.state_dict()
    stock = {key: value for key, value in whole.items() if "bucket_" not in key}
    adam = build(Case(DRAM.kernel, "ADAM")).state_dict()
    for state, message in [
        (stock, r"lacks embedding_bags.goods.bucket_\d_of_7"),
        (build(DRAM, buckets=14).state_dict(), "the same total_num_buckets"),
        (adam, r"momentum1 is torch.float32 of shape \[0, 8\]"),
        ({k: v - 2**60 if k.endswith("7.weight_id") else v for k, v in whole.items()}, "outside"),
    ]:
        with pytest.raises(fj.InputError, match=message):
            model.load_state_dict(state, strict=False)
        assert held_ids(model) == [A, D]
    with pytest.raises(dcp.CheckpointException, match=r"Missing key .*_of_14"):
        dcp.load(state_of(build(DRAM, buckets=14)), checkpoint_id=saved_at(DRAM, 2))


def loads_that_lack_rows():
    """A load that fails, or that does not have the table, leaves it alone and says so."""
    model, folder = build(DRAM), FOLDER / f"no data {RANK}"
    use(model, [A, D]).backward()
    shutil.copytree(saved_at(DRAM, 2), folder, ignore=shutil.ignore_patterns("*.distcp"))
    with pytest.raises(dcp.CheckpointException, match="FileNotFoundError"):
        dcp.load(state_of(model), checkpoint_id=folder)
    assert len(model.load_state_dict({}, strict=False).missing_keys) == len(FEATURES)
    with pytest.raises(RuntimeError, match=r"Missing key.*users\.step_and_seed"):
        model.load_state_dict({})
    assert held_ids(model) == [A, D]
    state, planner = state_of(build(DRAM, buckets=14)), dcp.DefaultLoadPlanner()
    planner.allow_partial_load = True
    with pytest.raises(fj.InputError, match="the same total_num_buckets"):
        dcp.load(state, checkpoint_id=saved_at(DRAM, 2), planner=planner)


def old_state_dict():
    """An ordinary table's entry follows training, so programs keep the dict and save it again."""
    state = state_of(model := build(DRAM))
    use(model, [A, D]).backward()
    with pytest.raises(dcp.CheckpointException, match="anew for each checkpoint"):
        dcp.save(state, checkpoint_id=FOLDER / "old")


def one_file():
    """What torch joins into one file has the buckets of all ranks, and no entry of TorchRec's."""
    dcp_to_torch_save(saved_at(DRAM, 2), file := FOLDER / f"joined {RANK}")
    model = build(DRAM)
    model.load_state_dict(torch.load(file)["model"])
    train(model, DRAM, range(STEPS // 2, STEPS))
    close(rows_of(model, DRAM), torch.load(saved_at(DRAM, 2) / "last.pt"))


@contextlib.contextmanager
def clock():
    """Gives a function that lets some minutes pass."""
    with mock.patch.object(virtual, "clock", return_value=1_800_000_000) as now:
        yield lambda minutes: setattr(now, "return_value", now.return_value + minutes * MINUTE)


def evict_by_time():
    policy = configs.TimestampBasedEvictionPolicy(eviction_ttl_mins=30)
    with clock() as wait:
        model = build(DRAM, policy)
        use(model, [A, B, C, D]).backward()
        wait(20)
        use(model, [B, C]).backward()
        wait(10)
        use(model, [B]).backward()
        assert held_ids(model) == [A, B, C, D]
        wait(9)  # and a round that has freed too little is followed by ten minutes of none
        use(model, [B]).backward()
        assert held_ids(model) == [A, B, C, D]
        saved = model.state_dict()
        wait(1)
        for each in (model, resumed := build(DRAM, policy)):
            resumed.load_state_dict(saved)
            use(each, [B]).backward()
            assert held_ids(each) == [B, C]


def evict_by_count():
    model = build(
        DRAM, configs.CountBasedEvictionPolicy(eviction_threshold=2, decay_rate=0.5), trigger=3
    )
    for ids in [[A, A, A, A, B, C, D], *[[B, C, D]] * 2, [B, C], *[[C]] * 4]:
        use(model, ids).backward()
    for left in ([B, C], [C], []):  # from the counts 1, 4, 8 and 3
        SSDTableBatchedEmbeddingBags.trigger_evict_in_all_tbes()
        assert held_ids(model) == left


def evict_by_both():
    policy = configs.CountTimestampMixedEvictionPolicy(
        training_id_eviction_trigger_count=2,
        eviction_threshold=2,
        decay_rate=1,
        eviction_ttl_mins=5,
    )
    with clock() as wait:
        model = build(DRAM, policy, trigger=4)
        use(model, [A, B, D]).backward()
        use(model, [A]).backward()
        wait(30)
        use(model, [A + 1]).backward()
        # The second rank has too few ids for a round, and the first rank's rare one is recent.
        use(model, [A + 1]).backward()
        assert held_ids(model) == [A, A + 1, D]


def spare_rows_in_use():
    with clock() as wait:
        model = build(DRAM, configs.TimestampBasedEvictionPolicy(eviction_ttl_mins=1), trigger=3)
        use(model, [A, B, C, D]).backward()
        wait(5)
        loss = use(model, [A, D])
        SSDTableBatchedEmbeddingBags.trigger_evict_in_all_tbes()
        loss.backward()
        assert held_ids(model) == [A, D]
        wait(5)
        SSDTableBatchedEmbeddingBags.trigger_evict_in_all_tbes()
        assert held_ids(model) == []


def refusals():
    for name in ("FeatureL2NormBasedEvictionPolicy", "FeatureScoreBasedEvictionPolicy"):
        with pytest.raises(NotImplementedError, match=name):
            build(DRAM, getattr(configs, name)())
    with pytest.raises(NotImplementedError, match="eviction_trigger_mode 5"):
        build(DRAM, configs.CountBasedEvictionPolicy(), trigger=5)
    for name, value in [
        ("update", "step"),
        ("optimizer", EmbOptimType.LAMB),
        ("ps_hosts", (("", 0),)),
    ]:
        with pytest.raises(NotImplementedError, match=name):
            build(DRAM, **{name: value})
    with pytest.raises(NotImplementedError, match=r"ADAM.* KEY_VALUE"):
        build(Case("key_value", "ADAM"))


def replicas():
    """DMPCollection needs a GPU, so this shards as it would."""
    module, sharder = collection(CASES["key_value bags"]), EmbeddingBagCollectionSharder()
    ways = dict.fromkeys(FEATURES, sharding_plan.table_wise(0, compute_kernel="key_value"))
    plan = sharding_plan.construct_module_sharding_plan(module, ways, sharder, 1, 1, "cpu")
    environment = ShardingEnv2D(
        *[dist.group.WORLD] * 3, device_mesh=dist.init_device_mesh("cpu", (1, 1))
    )
    with pytest.raises(NotImplementedError, match="DMPCollection"):
        sharder.shard(module, plan, environment, CPU)


def serve():
    """A trainer's rows reach the shards of a quantized model, by their global ids."""
    case = Case("dram_virtual_table", "EXACT_ROWWISE_ADAGRAD")
    train(trainer := build(case), case, range(2))
    model = torch.nn.Sequential(collection(case))
    quantize_inference_model(model, quantization_dtype=torch.int8)
    sharder = QuantEmbeddingBagCollectionSharder(
        {FUSED_PARAM_QUANT_STATE_DICT_SPLIT_SCALE_BIAS: True}
    )
    ways = dict.fromkeys(FEATURES, sharding_plan.row_wise(compute_kernel="quant"))
    plan = sharding_plan.construct_module_sharding_plan(model[0], ways, sharder, 2, 2, "cpu")
    set_propogate_device(True)
    plan = ShardingPlan({"0": plan})
    model, _ = shard_quant_model(model, 2, "cpu", "cpu", [sharder], sharding_plan=plan)
    state, shards = trainer.state_dict(), list(model[0].tbes_configs())
    ids, rows = local(state, "weight_id").flatten(), local(state, "weight").full_tensor()
    rows = torch.ops.fbgemm.FloatToFusedNBitRowwiseQuantizedSBHalf(rows, 8).roll(4, 1)
    table = list(FEATURES).index("users")
    for rank, shard in enumerate(shards):
        is_here = ids // (case.rows // 2) == rank
        assert is_here.any()
        shard.embedding_inplace_update_per_table(table, ids[is_here], rows[is_here], 100 + rank)
    expected = rows_of(trainer.eval(), case)["users"]
    served = rows_of(model, case)
    close(served["users"], expected, rtol=0, atol=0.01)
    assert not served["goods"].any()
    for shard in shards:
        shard.embedding_trigger_evict(101)
    close(rows_of(model, case)["users"], served["users"] * (case.ids >= case.rows // 2)[:, None])


def serve_from_float():
    """As in FBGEMM, a small virtual table serves its ordinary rows until it is made keyed."""
    table = torchrec.EmbeddingConfig(20, DIM, "t", feature_names=["f"], use_virtual_table=True)
    model = torch.nn.Sequential(torchrec.EmbeddingCollection([table]))
    batch = torchrec.KeyedJaggedTensor(["f"], torch.tensor([3, 19]), lengths=torch.tensor([2]))
    expected = model(batch)["f"].values().detach()
    quantize_inference_model(model, quantization_dtype=torch.int8)
    close(model(batch)["f"].values(), expected, rtol=0, atol=0.01)
    (shard,) = model[0]._emb_modules
    shard.initialize_kv_embedding_cache()
    shard.embedding_inplace_update([0], [[3]], [shard.split_embedding_weights(False)[0][0][19:]])
    close(
        model(batch)["f"].values(), expected.flip(0) * torch.tensor([[1], [0]]), rtol=0, atol=0.01
    )


def whole_tables():
    """KEY_VALUE tables may be sharded in other ways, and load from row-wise shards."""
    case = CASES["key_value bags"]
    ways = (sharding_plan.table_wise(rank, compute_kernel=case.kernel) for rank in (1, 0))
    resume(case, 2, dict(zip(FEATURES, ways, strict=True)))


def beside_other_tables():
    """In a model with a dense layer, and a fused table that only the second rank has."""

    class Model(torch.nn.Module):
        def __init__(self):
            super().__init__()
            goods = torchrec.EmbeddingBagConfig(9, DIM, "goods", feature_names=FEATURES["goods"])
            users = collection(DRAM).embedding_bag_configs()[1]
            self.tables = torchrec.EmbeddingBagCollection([goods, users], device=META)
            self.head = torch.nn.Linear(len(NAMES) * DIM, 1)

        def forward(self, batch):
            return self.head(self.tables(batch).values()).square().sum()

    def make():
        model, sharder = (
            Model(),
            EmbeddingBagCollectionSharder(fused_params={"learning_rate": plain.LR}),
        )
        ways = {
            "goods": sharding_plan.table_wise(1, compute_kernel="fused"),
            "users": sharding_plan.row_wise(None, DRAM.kernel, plain.BUCKETS),
        }
        plan = sharding_plan.construct_module_sharding_plan(
            model.tables, ways, sharder, 2, 2, "cpu"
        )
        plan = ShardingPlan({"tables": plan})
        return DistributedModelParallel(model, device=CPU, plan=plan, sharders=[sharder])

    ids = torch.tensor([1, 2, 3, 4, A + RANK, D])
    batch, model = torchrec.KeyedJaggedTensor(NAMES, ids, lengths=torch.ones_like(ids)), make()
    model(batch).backward()
    dcp.save(state_of(model), checkpoint_id=FOLDER / "mixed")
    dcp.load(state := state_of(resumed := make()), checkpoint_id=FOLDER / "mixed")
    resumed.load_state_dict(state["model"])
    resumed.fused_optimizer.load_state_dict(state["optimizer"])
    for each in (model, resumed):
        each(batch).backward()
    close(resumed(batch), model(batch), rtol=0, atol=0)


def phases():
    """Gives the number of ranks, and the scenarios that they run."""

    def each_case(title, function, *arguments):
        return {
            f"{n} {title}": functools.partial(function, c, *arguments) for n, c in CASES.items()
        }

    def named(*functions):
        return {function.__name__: function for function in functions}

    yield 1, each_case("trains alone", train_and_save)
    yield 2, each_case("trains on two ranks", train_and_save)
    yield 2, each_case("resumes on more ranks", resume, 1)
    yield 2, each_case("resumes from each rank's file", file_of_each_rank)
    yield 2, named(torchrecs_entries, load_in_place, wrong_checkpoints, whole_tables, refusals)
    yield 2, named(beside_other_tables, loads_that_lack_rows, old_state_dict, one_file)
    yield 2, named(evict_by_time, evict_by_count, evict_by_both, spare_rows_in_use)
    yield 1, each_case("resumes on fewer ranks", resume, 2)
    yield 1, named(replicas, serve, serve_from_float)


def main():
    comm_ops.set_gradient_division(False)
    results = {}
    for number, (ranks, scenarios) in enumerate(phases()):
        store = dist.FileStore(str(FOLDER / f"store{number}"), 2)
        store.set(f"ready{RANK}", "")
        store.wait(["ready0", "ready1"])  # for the other's files
        dist.init_process_group(
            "gloo",
            store=store if ranks == 2 else dist.HashStore(),
            rank=RANK % ranks,
            world_size=ranks,
            timeout=datetime.timedelta(minutes=5),
        )
        for name, scenario in scenarios.items():
            try:
                results[name] = scenario()
            except (Exception, dcp.CheckpointException, pytest.fail.Exception):
                results[name] = traceback.format_exc()
                print(f"{name} failed: {results[name]}", flush=True)
        dist.destroy_process_group()
    torch.save(results, FOLDER / f"{RANK}.pt")


main()
