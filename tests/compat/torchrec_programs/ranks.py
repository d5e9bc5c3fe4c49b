"""DistributedModelParallel on two gloo ranks."""

import datetime
import functools

import torch
import torch.distributed as dist
from fbgemm_gpu.split_table_batched_embeddings_ops_training import (
    DenseTableBatchedEmbeddingBagsCodegen,
    SplitTableBatchedEmbeddingBagsCodegen,
)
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
from torchrec.distributed.types import ShardedTensor, ShardingPlan
from torchrec.optim.optimizers import in_backward_optimizer_filter

from tests.compat.torchrec_programs import cases, models

CPU = torch.device("cpu")


def sharder_for(case):
    options = {}
    if case.optimizer == "lion":
        from examples.lion import Lion  # here, so that the wheel's side never imports ours

        options["fused_params"] = {"optimizer": Lion(lr=cases.LR)}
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


def parts(tensor):
    """This rank's pieces of a tensor, each with its place in the whole."""
    if not isinstance(tensor, ShardedTensor):
        yield ..., tensor.detach()
        return
    for shard in tensor.local_shards():
        spans = zip(shard.metadata.shard_offsets, shard.metadata.shard_sizes, strict=True)
        yield tuple(slice(start, start + size) for start, size in spans), shard.tensor.detach()


def whole(tensor):
    result = torch.zeros(tensor.size())
    for place, part in parts(tensor):
        result[place] = part
    if isinstance(tensor, ShardedTensor):
        dist.all_reduce(result)
    return result


def build(case):
    tables = models.collection("meta", case.sequences, case.weighted, case.mean)
    fused = case.sharding != "data_parallel" and not case.dense_kernel
    if fused and case.optimizer != "lion":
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


def kernels(model):
    """Which kind of FBGEMM module serves this rank's tables, and which package it came from."""
    kinds = {
        SplitTableBatchedEmbeddingBagsCodegen: "fused",
        DenseTableBatchedEmbeddingBagsCodegen: "dense",
    }
    found = set()
    for lookup in model.module.tables._lookups:
        for group in getattr(lookup, "module", lookup)._emb_modules:
            kernel = type(group.emb_module)
            found.add((kinds[kernel], kernel.__module__.partition(".")[0]))
    return sorted(found)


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


def resume(case, folder):
    model = build(case)
    state = saved_state(model)
    checkpoint.load(state, checkpoint_id=folder)
    model.load_state_dict(state["model"])
    model.fused_optimizer.load_state_dict(state["optimizer"])
    # TorchRec's checkpoints do not hold Adam's count of steps.
    model.fused_optimizer.set_optimizer_step(cases.STEPS // 2)
    return train(case, model, range(cases.STEPS // 2, cases.STEPS))


def scenarios(run):
    dist.init_process_group(
        "gloo",
        init_method=(run.output / "store").absolute().as_uri(),
        rank=run.rank,
        world_size=cases.RANKS,
        timeout=datetime.timedelta(minutes=5),
    )
    for name, case in cases.CASES.items():
        if run.side == "ours" or case.oracle == "wheel":
            yield name, functools.partial(train_anew, case)
    for optimizer in ["rowwise_adagrad"] + ["adam", "lion"] * (run.side == "ours"):
        case, folder = cases.Case("mixed", optimizer), run.output / optimizer
        yield f"checkpoint {optimizer}", functools.partial(save_halfway, case, folder)
        yield f"checkpoint {optimizer} resumed", functools.partial(resume, case, folder)
    if run.side == "ours":
        case, folder = cases.Case("mixed", "rowwise_adagrad"), run.folder / "wheel/rowwise_adagrad"
        yield "checkpoint of the wheel resumed", functools.partial(resume, case, folder)
    dist.destroy_process_group()
