"""Each of TorchRec's pipelines that a CPU can run, on one model. `ranks` runs them.

The others need pinned memory, or CUDA's streams or events: `EvalPipelineCPUSparse`,
`TrainPipelinePEC` and the three that stash memory.
"""

import contextlib
import dataclasses
import functools
from unittest import mock

import torch
import torch.distributed as dist
import torchrec
from torchrec.distributed.train_pipeline import experimental_pipelines as experimental
from torchrec.distributed.train_pipeline import gradient_accumulation, train_pipelines
from torchrec.distributed.train_pipeline.pipeline_stage import PipelineStage, SparseDataDistUtil
from torchrec.optim import CombinedOptimizer, KeyedOptimizerWrapper
from torchrec.optim.optimizers import in_backward_optimizer_filter
from torchrec.streamable import Pipelineable

from tests.compat.torchrec_programs import cases, models, sharded_modules
from tests.compat.torchrec_programs.shards import CPU, kernels, local_state

BATCHES = 6


@dataclasses.dataclass
class Batch(Pipelineable):
    features: torchrec.KeyedJaggedTensor

    def to(self, device, non_blocking=False):
        return self

    def record_stream(self, stream):
        pass


class Model(torch.nn.Module):
    def __init__(self, tables):
        super().__init__()
        self.tables, self.head = tables, torch.nn.Linear(cases.DIM * len(cases.TABLE_OF), 2)

    def forward(self, batch):
        scores = self.head(self.tables(batch.features).values())
        return (scores - 1).square().mean(), scores.detach()


# Most pipelines tell the allocator of their streams, which on a CPU raises.
@mock.patch.object(torch.Tensor, "record_stream", lambda *_: None)
def run(make, weighted=False, trains=True, dense_rate=cases.LR):
    tables = sharded_modules.position_weighted() if weighted else models.collection("meta")
    model = sharded_modules.shard(Model(tables)).train(trains)
    dense = dict(in_backward_optimizer_filter(model.named_parameters()))
    # A step on these between a lookup and its backward would make torch raise.
    positions = [dense.pop(name) for name in [*dense] if "position_weights" in name]
    optimizer = KeyedOptimizerWrapper(dense, lambda each: torch.optim.SGD(each, dense_rate))
    progress = make(model, CombinedOptimizer([model.fused_optimizer, optimizer]), CPU).progress
    batches = (Batch(models.keyed(cases.batch(step, dist.get_rank()))) for step in range(BATCHES))
    outputs = []
    with contextlib.suppress(StopIteration):
        while True:
            outputs.append(progress(batches))
    assert len(outputs) == BATCHES
    assert len(positions) == len(cases.TABLE_OF) * weighted
    state = local_state(model) | {"gradients": [each.grad for each in positions]}
    return {"outputs": outputs, "state": state, "kernels": kernels(model)}


def with_streams(kind, **options):
    """These pipelines take a stream for granted, so they get one that does nothing."""

    def make(model, optimizer, device):
        pipeline = kind(model, optimizer, device, **options)
        pipeline._data_dist_stream = mock.Mock(device=device)
        pipeline._stream_context = contextlib.nullcontext
        return pipeline

    return make


def accumulating(model, optimizer, device):
    pipeline = train_pipelines.TrainPipelineSparseDist(model, optimizer, device)
    config = gradient_accumulation.GradientAccumulationConfig(True, num_steps=2)
    return gradient_accumulation.GradientAccumulationWrapper(pipeline, optimizer, model, config)


class Staged:
    """This pipeline only prepares batches."""

    def __init__(self, model, optimizer, device):
        self.model, self.optimizer, stream = model, optimizer, torch.Stream(device)
        inputs = SparseDataDistUtil(model, stream)
        stage = PipelineStage(
            "inputs", inputs.start_sparse_data_dist, stream, inputs.wait_sdd_fill_callback
        )
        self.pipeline = train_pipelines.StagedTrainPipeline([stage], compute_stream=stream)

    def progress(self, batches):
        if (batch := self.pipeline.progress(batches)) is None:
            raise StopIteration
        self.optimizer.zero_grad()
        loss, scores = self.model(batch)
        loss.backward()
        self.optimizer.step()
        return scores


@torch._dynamo.config.patch(optimize_ddp="python_reducer")
def compiled_autograd():
    return run(train_pipelines.TrainPipelineSparseDistCompAutograd)


call = functools.partial
semi_sync = with_streams(train_pipelines.TrainPipelineSemiSync, start_batch=0)
compiled = train_pipelines.TorchCompileConfig(backend="aot_eager", compile_on_iter=BATCHES - 1)
PROGRAMS = {
    "base": call(run, train_pipelines.TrainPipelineBase),
    "sparse dist": call(run, train_pipelines.TrainPipelineSparseDist),
    "lite": call(run, train_pipelines.TrainPipelineSparseDistLite),
    "fused": call(run, with_streams(train_pipelines.TrainPipelineFusedSparseDist)),
    "semi-sync": call(run, semi_sync),
    "semi-sync with position weights": call(run, semi_sync, weighted=True),
    "prefetch": call(run, with_streams(train_pipelines.PrefetchTrainPipelineSparseDist)),
    "evaluation": call(run, train_pipelines.EvalPipelineSparseDist, trains=False),
    "fused evaluation": call(
        run, with_streams(train_pipelines.EvalPipelineFusedSparseDist), trains=False
    ),
    "hybrid": call(run, experimental.TrainEvalHybridPipelineBase),
    "threaded": call(run, experimental.TrainPipelineSparseDistT),
    # Its step races with the exchange of dense gradients, so those must not count.
    "step in the backward": call(
        run, call(experimental.TrainPipelineSparseDistBwdOpt, site_fqn="tables"), dense_rate=0
    ),
    "accumulating": call(run, accumulating),
    "staged": call(run, Staged),
}
# These are slow, and change the compiler's settings for the process.
COMPILED = {
    "compiled": call(run, call(train_pipelines.TrainPipelinePT2, compile_configs=compiled)),
    "compiled autograd": compiled_autograd,
}
