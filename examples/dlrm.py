"""Trains a sharded DLRM with TorchRec, on the CPU. Run: make demo-torchrec

This is an ordinary TorchRec program. Whichever `fbgemm-gpu` is installed runs its tables.
"""

import argparse

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.optim.apply_optimizer_in_backward import _apply_optimizer_in_backward
from torchrec import EmbeddingBagCollection, EmbeddingBagConfig, KeyedJaggedTensor
from torchrec.distributed import DistributedModelParallel, sharding_plan
from torchrec.distributed.types import ShardingPlan
from torchrec.models.dlrm import DLRM
from torchrec.optim import RowWiseAdagrad
from torchrec.optim.optimizers import in_backward_optimizer_filter

ROWS = {"user": 2000, "item": 1000, "tag": 100}
DIM, DENSE_FEATURES, BATCH, LONGEST_BAG = 16, 4, 512, 3


class Clicks:
    """Synthetic data: each id has a hidden score, and a sample's scores add up to its log-odds."""

    def __init__(self, rank: int) -> None:
        shared = torch.Generator().manual_seed(0)
        self.scores = {name: torch.randn(rows, generator=shared) for name, rows in ROWS.items()}
        self.generator = torch.Generator().manual_seed(1 + rank)

    def batch(self) -> tuple[Tensor, KeyedJaggedTensor, Tensor]:
        dense = torch.randn(BATCH, DENSE_FEATURES, generator=self.generator)
        lengths = torch.randint(1, LONGEST_BAG + 1, (len(ROWS), BATCH), generator=self.generator)
        log_odds, ids = dense[:, 0].clone(), []
        for scores, sizes in zip(self.scores.values(), lengths, strict=True):
            ids.append(torch.randint(len(scores), (int(sizes.sum()),), generator=self.generator))
            log_odds.index_add_(0, torch.repeat_interleave(sizes), scores[ids[-1]])
        sparse = KeyedJaggedTensor(list(ROWS), torch.cat(ids), lengths=lengths.flatten())
        return dense, sparse, torch.bernoulli(log_odds.sigmoid(), generator=self.generator)


def sharded_dlrm() -> DistributedModelParallel:
    configs = [
        EmbeddingBagConfig(name=name, num_embeddings=rows, embedding_dim=DIM, feature_names=[name])
        for name, rows in ROWS.items()
    ]
    tables = EmbeddingBagCollection(configs, device=torch.device("meta"))
    _apply_optimizer_in_backward(RowWiseAdagrad, tables.parameters(), {"lr": 0.1})
    placements = {
        "user": sharding_plan.row_wise(compute_kernel="fused"),
        "item": sharding_plan.column_wise(ranks=[0, 1], compute_kernel="fused"),
        "tag": sharding_plan.table_wise(rank=0, compute_kernel="fused"),
    }
    plan = sharding_plan.construct_module_sharding_plan(tables, placements, device_type="cpu")
    return DistributedModelParallel(
        DLRM(tables, DENSE_FEATURES, [32, DIM], [32, 1]),
        device=torch.device("cpu"),
        plan=ShardingPlan({"sparse_arch.embedding_bag_collection": plan}),
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=300)
    steps = parser.parse_args().steps

    dist.init_process_group("gloo")
    torch.manual_seed(dist.get_rank())
    model, clicks = sharded_dlrm(), Clicks(dist.get_rank())
    dense_parameters = dict(in_backward_optimizer_filter(model.named_parameters()))
    optimizer = torch.optim.Adam(dense_parameters.values(), lr=0.01)

    for step in range(steps + 1):
        dense, sparse, labels = clicks.batch()
        logits = model(dense, sparse).squeeze(1)
        loss = torch.nn.functional.binary_cross_entropy_with_logits(logits, labels)
        optimizer.zero_grad()
        loss.backward()  # also updates the tables
        optimizer.step()
        if step % 50 == 0:
            mean = loss.detach() / dist.get_world_size()
            dist.all_reduce(mean)
            if dist.get_rank() == 0:
                print(f"step {step:3}  loss {mean:.4f}", flush=True)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
