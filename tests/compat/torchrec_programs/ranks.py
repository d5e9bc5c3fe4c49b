"""DistributedModelParallel on two gloo ranks."""

import datetime
import functools
import unittest

import torch
import torch.distributed as dist
from fbgemm_gpu import split_table_batched_embeddings_ops_training as training
from torch.distributed import checkpoint
from torch.distributed.optim import _apply_optimizer_in_backward
from torchrec.distributed import DistributedModelParallel, sharding_plan
from torchrec.distributed.embedding import EmbeddingCollectionSharder
from torchrec.distributed.embeddingbag import EmbeddingBagCollectionSharder
from torchrec.distributed.fbgemm_qcomm_codec import (
    CommType,
    QCommsConfig,
    get_qcomm_codecs_registry,
)
from torchrec.distributed.types import ShardingPlan
from torchrec.optim import CombinedOptimizer, WarmupOptimizer
from torchrec.optim.optimizers import in_backward_optimizer_filter

from tests.compat.torchrec_programs import cases, models, pipelines, sharded_modules
from tests.compat.torchrec_programs.shards import CPU, kernels, parts, whole

ROWWISE = {"optimizer": training.OptimType.EXACT_ROWWISE_ADAGRAD, "learning_rate": cases.LR}
# Rules that need counts which TorchRec does not save. Unlike Adam, the CPU wheel has the first.
COUNTING = {
    "cowclip": {
        "weight_decay_mode": training.WeightDecayMode.COWCLIP,
        "cowclip_regularization": training.CowClipDefinition(
            counter_halflife=2, weight_norm_coefficient=0.1, lower_bound=0.01
        ),
    },
    "counter": {
        "weight_decay_mode": training.WeightDecayMode.COUNTER,
        "counter_based_regularization": training.CounterBasedRegularizationDefinition(
            learning_rate_mode=training.LearningRateMode.TAIL_ID_LR_INCREASE,
            max_counter_update_freq=2,
        ),
    },
}


def sharder_for(case):
    options = {}
    if case.optimizer == "lion":
        from examples.lion import Lion  # here, so that the wheel's side never imports ours

        options["fused_params"] = {"optimizer": Lion(lr=cases.LR)}
    if case.optimizer in COUNTING:
        options["fused_params"] = COUNTING[case.optimizer] | ROWWISE
    if case.collectives:
        kind = CommType(case.collectives)
        config = QCommsConfig(
            forward_precision=kind, backward_precision=kind, fp8_quantize_dim=cases.DIM
        )
        options["qcomm_codecs_registry"] = get_qcomm_codecs_registry(config, device=CPU)
    sharder = EmbeddingCollectionSharder if case.sequences else EmbeddingBagCollectionSharder
    return sharder(**options)


def plan_for(case, tables, sharder):
    kernel = "dense" if case.dense_kernel else "fused"
    placements = {
        table: {
            "table_wise": sharding_plan.table_wise(position % 2, compute_kernel=kernel),
            "row_wise": sharding_plan.row_wise(compute_kernel=kernel),
            "column_wise": sharding_plan.column_wise([1, 0], compute_kernel=kernel),
            "data_parallel": sharding_plan.data_parallel(),
        }[case.sharding_of(table)]
        for position, table in enumerate(cases.ROWS)
    }
    return sharding_plan.construct_module_sharding_plan(
        tables, placements, sharder, cases.RANKS, cases.RANKS, "cpu"
    )


def build(case):
    tables = models.collection("meta", case.sequences, case.weighted, case.mean)
    fused = case.sharding != "data_parallel" and not case.dense_kernel
    if fused and case.optimizer in models.FUSED_OPTIMIZERS:
        optimizer = models.FUSED_OPTIMIZERS[case.optimizer]
        _apply_optimizer_in_backward(optimizer, tables.parameters(), {"lr": cases.LR})
    sharder = sharder_for(case)
    plan = ShardingPlan({"tables": plan_for(case, tables, sharder)})
    model = DistributedModelParallel(
        models.Lookup(tables), device=CPU, plan=plan, sharders=[sharder]
    )
    for key, tensor in model.state_dict().items():
        for place, part in parts(tensor):
            part.copy_(cases.first_rows()[models.table_in(key)][place])
    return model


def train(case, model, steps):
    optimizers = [model.fused_optimizer]
    if case.sharding == "data_parallel" or case.dense_kernel:
        unfused = dict(in_backward_optimizer_filter(model.named_parameters()))
        optimizers = [torch.optim.SGD(unfused.values(), cases.LR)]
    outputs = []
    for step in steps:
        for optimizer in optimizers:
            for group in optimizer.param_groups:
                group["lr"] = cases.LR * cases.LR_DECAY**step
            optimizer.zero_grad()
        batch = cases.batch(step, dist.get_rank(), case.variable)
        found = model(models.keyed(batch, case.weighted, case.variable))
        cases.loss(found).backward()
        for optimizer in optimizers:
            optimizer.step()
        outputs.append({name: tensor.detach().clone() for name, tensor in found.items()})
    states = model.fused_optimizer.state_dict()["state"]
    return {
        "outputs": outputs,
        "rows": {models.table_in(key): whole(rows) for key, rows in model.state_dict().items()},
        "states": {
            name: [part.clone() for _, part in parts(state)]
            for table in states.values()
            for name, state in table.items()
        },
        "kernels": kernels(model),
    }


def train_anew(case):
    return train(case, build(case), range(cases.STEPS))


def saved_state(model):
    return {"model": model.state_dict(), "optimizer": model.fused_optimizer.state_dict()}


def save_halfway(case, folder):
    model = build(case)
    train(case, model, range(cases.STEPS // 2))
    checkpoint.save(saved_state(model), checkpoint_id=folder)
    return train(case, model, range(cases.STEPS // 2, cases.STEPS))


def resume(case, folder, step=None):
    model = build(case)
    state = saved_state(model)
    logs = unittest.TestCase().assertLogs if step else unittest.TestCase().assertNoLogs
    with logs("fbgemm_jit", "WARNING"):
        checkpoint.load(state, checkpoint_id=folder)
    model.load_state_dict(state["model"])
    model.fused_optimizer.load_state_dict(state["optimizer"])
    if step:  # which the wheel's checkpoints lack
        model.fused_optimizer.set_optimizer_step(step)
    return train(case, model, range(cases.STEPS // 2, cases.STEPS))


def resume_from_memory(case, has_counts):
    """Through the optimizer that a program steps, and with no loader that writes in place."""
    first, second = build(case), build(case)
    train(case, first, range(cases.STEPS // 2))
    source, target = (
        WarmupOptimizer(CombinedOptimizer([("sparse", each.fused_optimizer)]), [], cases.LR)
        for each in (first, second)
    )
    state = source.state_dict()
    second.load_state_dict(first.state_dict())
    if has_counts:
        target.load_state_dict(state)
    else:
        second.fused_optimizer.set_optimizer_step(1)  # as after a trial batch
        with unittest.TestCase().assertLogs("fbgemm_jit") as logs:
            target.load_state_dict({key: state[key] for key in state.keys() - {"fused_counts"}})
        assert "call set_optimizer_step" in logs.output[0]
        second.fused_optimizer.set_optimizer_step(cases.STEPS // 2)
    return train(case, second, range(cases.STEPS // 2, cases.STEPS))


def checkpoints(run):
    call, is_ours = functools.partial, run.side != "wheel"
    for optimizer in ["rowwise_adagrad", "cowclip"] + ["adam", "lion", "counter"] * is_ours:
        case, folder = cases.Case("mixed", optimizer), run.output / optimizer
        yield f"checkpoint {optimizer}", call(save_halfway, case, folder)
        if is_ours:
            yield f"checkpoint {optimizer} resumed", call(resume, case, folder)
    for optimizer, step in [("rowwise_adagrad", None), ("cowclip", cases.STEPS // 2)] * is_ours:
        case, folder = cases.Case("mixed", optimizer), run.folder / "wheel" / optimizer
        yield f"checkpoint {optimizer} of the wheel", call(resume, case, folder, step)
    if is_ours:
        case, other = (cases.Case(way, "adam") for way in ("mixed", "row_wise"))
        yield "checkpoint adam resharded", call(resume, other, run.output / "adam")
        yield "checkpoint adam in memory", call(resume_from_memory, case, True)
        yield "checkpoint adam without counts", call(resume_from_memory, case, False)


def scenarios(run):
    dist.init_process_group(
        "gloo",
        init_method=(run.output / "store").absolute().as_uri(),
        rank=run.rank,
        world_size=cases.RANKS,
        timeout=datetime.timedelta(minutes=5),
    )
    for name, case in cases.CASES.items():
        if run.side != "wheel" or case.oracle == "wheel":
            yield name, functools.partial(train_anew, case)
    yield from checkpoints(run)
    for sequences in (False, True) if run.side != "wheel" else ():  # whose CPU cannot reset rows
        yield f"eviction {sequences}", functools.partial(sharded_modules.eviction, sequences)
    for kind, programs in (("module", sharded_modules.PROGRAMS), ("pipeline", pipelines.PROGRAMS)):
        yield from ((f"{kind} {name}", program) for name, program in programs.items())
    if run.side == "ours":
        yield from ((f"pipeline {name}", each) for name, each in pipelines.COMPILED.items())
    dist.destroy_process_group()
