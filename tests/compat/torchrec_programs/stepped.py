"""Tables with update="step" on two gloo ranks, beside one unsharded model in plain torch."""

import contextlib
import datetime
import functools
from dataclasses import dataclass
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
import torchrec
from fbgemm_gpu.split_embedding_configs import EmbOptimType
from torch import nn
from torchrec.distributed import DistributedModelParallel, TrainPipelineSparseDist, sharding_plan
from torchrec.distributed.embedding import EmbeddingCollectionSharder
from torchrec.distributed.embeddingbag import EmbeddingBagCollectionSharder
from torchrec.distributed.types import ShardingPlan
from torchrec.modules.fused_embedding_modules import FusedEmbeddingBagCollection
from torchrec.optim import CombinedOptimizer, KeyedOptimizerWrapper, clipping, warmup
from torchrec.optim.optimizers import in_backward_optimizer_filter

from fbgemm_jit.compat.sharded import clip_grad_norm_
from fbgemm_jit.errors import InputError
from tests.compat.torchrec_programs import cases, models, plain, shards
from tests.compat.training import modules

STEPS, MAX_NORM = 3, 2.0
WAYS = {
    "first": sharding_plan.table_wise(0, compute_kernel="fused"),
    "second": sharding_plan.table_wise(1, compute_kernel="fused"),
    "rows": sharding_plan.row_wise(compute_kernel="fused"),
    "columns": sharding_plan.column_wise([1, 0], compute_kernel="fused"),
    "unfused": sharding_plan.row_wise(compute_kernel="dense"),
    "copies": sharding_plan.data_parallel(),
}
OPTIMIZERS = {
    "EXACT_SGD": torch.optim.SGD,
    "EXACT_ADAGRAD": functools.partial(torch.optim.Adagrad, eps=0.1),
}


@dataclass
class Case:
    ways: str = "second rows columns"
    optimizer: str = "EXACT_SGD"
    norm_type: float | None = 2.0
    sequences: bool = False
    mean: bool = False
    weighted: bool = False
    update: str = "step"


CASES = {
    "accumulated": Case(optimizer="EXACT_ADAGRAD", norm_type=None, weighted=True),
    "clipped": Case(),
    "clipped by the largest": Case(optimizer="EXACT_ADAGRAD", norm_type=torch.inf),
    "a rank with no shard": Case("first first first"),
    "beside unfused tables": Case("copies rows unfused"),
    "sequences": Case("copies rows columns", sequences=True),
}


class Head(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.eye(cases.DIM) + torch.arange(cases.DIM).cos() / 8)

    def forward(self, found):
        return cases.loss({name: found[name] @ self.weight for name in cases.TABLE_OF})


class Model(models.Lookup):
    def __init__(self, tables):
        super().__init__(tables)
        self.head = Head()

    def forward(self, features: torchrec.KeyedJaggedTensor):
        loss = self.head(super().forward(features))
        return loss, loss.detach()


def build(case):
    tables = models.collection("meta", case.sequences, case.weighted)
    fused_params = {"optimizer": EmbOptimType[case.optimizer], "update": case.update}
    kind = EmbeddingCollectionSharder if case.sequences else EmbeddingBagCollectionSharder
    sharder = kind(fused_params=fused_params | {"learning_rate": cases.LR, "eps": 0.1})
    ways = {table: WAYS[way] for table, way in zip(cases.ROWS, case.ways.split(), strict=True)}
    plan = sharding_plan.construct_module_sharding_plan(tables, ways, sharder, 2, 2, "cpu")
    model = DistributedModelParallel(
        Model(tables), device=shards.CPU, plan=ShardingPlan({"tables": plan}), sharders=[sharder]
    )
    for table, rows in tables_of(model).items():
        for place, part in shards.parts(rows):
            part.copy_(cases.first_rows()[table][place])
    dense = KeyedOptimizerWrapper(
        dict(in_backward_optimizer_filter(model.named_parameters())),
        lambda parameters: OPTIMIZERS[case.optimizer](parameters, lr=cases.LR),
    )
    return model, CombinedOptimizer([model.fused_optimizer, dense])


def tables_of(model):
    return {models.table_in(k): v for k, v in model.state_dict().items() if "head" not in k}


def features(case, number):
    return models.keyed(cases.batch(number, dist.get_rank()), case.weighted)


def assert_is_as_the_twin(case, model, norms, batches_by_step, rates):
    tables = {table: rows.requires_grad_() for table, rows in cases.first_rows().items()}
    head, twin_norms = Head(), []
    parameters = [*tables.values(), head.weight]
    optimizer = OPTIMIZERS[case.optimizer](parameters, lr=cases.LR)
    for numbers, rate in zip(batches_by_step, rates, strict=True):
        optimizer.zero_grad()
        for batch in (cases.batch(n, rank) for n in numbers for rank in range(cases.RANKS)):
            (head(plain.look_up(case, tables, batch)) / cases.RANKS).backward()
        if case.norm_type:
            twin_norms.append(nn.utils.clip_grad_norm_(parameters, MAX_NORM, case.norm_type))
            assert twin_norms[-1] > MAX_NORM
        optimizer.param_groups[0]["lr"] = rate
        optimizer.step()
    found = {table: shards.whole(rows) for table, rows in tables_of(model).items()}
    torch.testing.assert_close(
        (found, model.module.head.weight, twin_norms if norms is None else norms),
        (tables, head.weight, twin_norms),
        rtol=1e-5,
        atol=1e-5,
    )


def loop(case):
    model, optimizer = build(case)
    norms, rates = [], [cases.LR * cases.LR_DECAY**step for step in range(STEPS)]
    for step, rate in enumerate(rates):
        model(features(case, 100))[0].backward()
        (model if step == 1 else optimizer).zero_grad()
        with model._dmp_wrapped_module.no_sync() if step else contextlib.nullcontext():
            model(features(case, 2 * step))[0].backward()
        model(features(case, 2 * step + 1))[0].backward()
        if case.norm_type:
            norms.append(clip_grad_norm_(model, MAX_NORM, case.norm_type))
        for group in optimizer.param_groups:
            group["lr"] = rate
        optimizer.step()
    assert_is_as_the_twin(case, model, norms, [(2 * n, 2 * n + 1) for n in range(STEPS)], rates)


def pipeline_with_warm_up():
    case, norms = Case(), []
    model, optimizer = build(case)
    optimizer.register_step_pre_hook(lambda *_: norms.append(clip_grad_norm_(model, MAX_NORM)))
    stages = [warmup.WarmupStage(max_iters=4, value=0.2)]
    pipeline = TrainPipelineSparseDist(
        model, warmup.WarmupOptimizer(optimizer, stages, cases.LR), shards.CPU
    )
    batches = (features(case, step) for step in range(STEPS))
    for _ in range(STEPS):
        pipeline.progress(batches)
    rates = [cases.LR * (0.2 + 0.2 * step) for step in range(STEPS)]
    assert_is_as_the_twin(case, model, norms, [[step] for step in range(STEPS)], rates)


def the_manuals_example():
    case = Case()
    model, _ = build(case)
    manual = (Path(__file__).parents[3] / "docs/migrating.md").read_text()
    section = manual.partition("## Accumulating and clipping")[2]
    steps = [(2 * step, 2 * step + 1) for step in range(STEPS)]
    names = {"loader": [[features(case, number) for number in step] for step in steps]}
    names |= {"model": model, "torch": torch}
    exec(section.split("```python")[2].partition("```")[0], names)
    assert names["norm"] > MAX_NORM
    assert_is_as_the_twin(case, model, None, steps, [cases.LR] * STEPS)


def refusals():
    case = Case()
    model, optimizer = build(case)
    model(features(case, 0))[0].backward()
    for clip in (nn.utils.clip_grad_norm_, nn.utils.clip_grad_value_):
        with pytest.raises(InputError, match=r"sharded\.clip_grad_norm_"):
            clip(model.parameters(), 1.0)
    for kind in (clipping.GradientClipping.NORM, clipping.GradientClipping.VALUE):
        with pytest.raises(InputError, match=r"sharded\.clip_grad_norm_"):
            clipping.GradientClippingOptimizer(optimizer, kind)
        clipping.GradientClippingOptimizer(optimizer.optimizers[1][1], kind)
    with pytest.raises(InputError, match="no closure"):
        optimizer.step(lambda: None)
    dense_first = KeyedOptimizerWrapper(dict(model.named_parameters()), torch.optim.SGD)
    with pytest.raises(InputError, match="in_backward_optimizer_filter"):
        dense_first.step()
    leaf = torch.zeros((), requires_grad=True)
    leaf.register_hook(lambda _: optimizer.step())
    with pytest.raises(InputError, match="backward pass has ended"):
        leaf.backward()
    with pytest.raises(InputError, match="expected a DistributedModelParallel"):
        clip_grad_norm_(model.parameters(), 1.0)
    configs = models.collection("meta").embedding_bag_configs()
    with pytest.raises(InputError, match="unsharded"):
        FusedEmbeddingBagCollection(configs, torch.optim.SGD, {"lr": 0.1, "update": "step"})


def the_default_is_as_before():
    case = Case(update="backward", norm_type=None)
    model, optimizer = build(case)
    optimizer = clipping.GradientClippingOptimizer(optimizer, clipping.GradientClipping.VALUE, 1e9)
    model(features(case, 0))[0].backward()
    with pytest.raises(InputError, match="updated these tables already"):
        clip_grad_norm_(model, 1.0)
    optimizer.step()
    assert_is_as_the_twin(case, model, [], [[0]], [cases.LR])


def replicas_under_plain_ddp():
    module, twin = (modules.split(optimizer="ADAM", update="step") for _ in range(2))
    ddp, batches = nn.parallel.DistributedDataParallel(module), []
    for _ in range(cases.RANKS):
        batches.append(modules.batch_for(module))
        (modules.feed(twin, batches[-1]).square().sum() / cases.RANKS).backward()
    ours = batches[dist.get_rank()]
    ddp(ours.indices, ours.offsets, ours.per_sample_weights).square().sum().backward()
    torch.optim.SGD([*module.parameters(), *twin.parameters()]).step()
    assert module.iter == 1
    modules.assert_same_state(module, twin)


def scenarios(run):
    dist.init_process_group(
        "gloo",
        init_method=(run.output / "stepped-store").absolute().as_uri(),
        rank=run.rank,
        world_size=cases.RANKS,
        timeout=datetime.timedelta(minutes=2),
    )
    # First, while the second rank has yet to make any fused table.
    for name in sorted(CASES, key=lambda name: "no shard" not in name):
        yield name, functools.partial(loop, CASES[name])
    for each in (
        pipeline_with_warm_up,
        the_manuals_example,
        refusals,
        the_default_is_as_before,
        replicas_under_plain_ddp,
    ):
        yield each.__name__, each
    dist.destroy_process_group()
