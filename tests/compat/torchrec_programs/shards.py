"""Reads what one rank has of a sharded model."""

import torch
import torch.distributed as dist
from fbgemm_gpu.split_table_batched_embeddings_ops_training import (
    DenseTableBatchedEmbeddingBagsCodegen,
    SplitTableBatchedEmbeddingBagsCodegen,
)
from torchrec.distributed.types import ShardedTensor

CPU = torch.device("cpu")
_KINDS = {
    SplitTableBatchedEmbeddingBagsCodegen: "fused",
    DenseTableBatchedEmbeddingBagsCodegen: "dense",
}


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


def local_state(model):
    return {key: [p.clone() for _, p in parts(each)] for key, each in model.state_dict().items()}


def kernels(module):
    """Which kinds of FBGEMM module serve this rank's tables, and which package they came from."""
    if (kind := type(module)) in _KINDS:
        return [(_KINDS[kind], kind.__module__.partition(".")[0])]
    # TorchRec keeps its lookups from `children()`.
    inner = [*module._modules.values(), *vars(module).get("_lookups", ())]
    return sorted({found for each in inner if each is not None for found in kernels(each)})
