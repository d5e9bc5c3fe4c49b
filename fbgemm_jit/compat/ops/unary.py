"""`BatchedUnaryEmbeddingBag`: tables of one column, with a copy of each for every task."""

import itertools
import math

import torch
from torch import Tensor, nn


def wrap_weight_to_parameter(weights: list[Tensor]) -> list[Tensor]:
    """Turns a list's tensors into parameters, in place."""
    weights[:] = (w if isinstance(w, nn.Parameter) else nn.Parameter(w) for w in weights)
    return weights


class BatchedUnaryEmbeddingBag(nn.Module):
    """Tables of one column, with a copy of each for every task."""

    table_offsets_tensor: Tensor

    def __init__(self, num_tasks: int, hash_sizes: list[int], long_index: bool = False) -> None:
        super().__init__()
        self.num_tasks, self.hash_sizes = num_tasks, hash_sizes
        starts = list(itertools.accumulate(hash_sizes, initial=0))
        dtype = torch.int64 if long_index else torch.int32
        self.register_buffer("table_offsets_tensor", torch.tensor(starts, dtype=dtype))
        # These values are replaced, but drawing them makes a seed give FBGEMM's weights.
        self.weight = nn.Parameter(torch.randn(num_tasks, starts[-1], 1))
        self.init_parameters()

    def forward(self, offsets: Tensor, input: Tensor) -> Tensor:
        """Sums each bag's rows, for each task."""
        sums: Tensor = torch.ops.fbgemm_jit.batched_unary_embeddings(
            self.weight, self.table_offsets_tensor, offsets, input
        )
        return sums

    @torch.jit.export
    def split_embedding_weights(self) -> list[Tensor]:
        """Views of the first task's tables, then of the second's, and so on."""
        return list(self.weight.detach().view(-1, 1).split(self.hash_sizes * self.num_tasks))

    @torch.jit.export
    def init_parameters(self) -> None:
        """Draws each table uniformly within ±1/sqrt(rows)."""
        for table in self.split_embedding_weights():
            bound = math.sqrt(1 / max(len(table), 1))
            table.uniform_(-bound, bound)
