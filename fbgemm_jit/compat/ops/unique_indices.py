"""What programs call in `fbgemm_gpu.tbe.cache.split_embeddings_cache_ops`."""

import torch
from torch import Tensor


def get_unique_indices_v2(
    linear_indices: Tensor,
    max_indices: int,
    compute_count: bool = False,
    compute_inverse_indices: bool = False,
) -> tuple[Tensor, ...]:
    """Gives the distinct indices and their number, and if asked, their counts and inverse."""
    results = torch.ops.fbgemm_jit.get_unique_indices_with_inverse(
        linear_indices, max_indices, compute_count, compute_inverse_indices
    )
    return tuple(result for result in results if result is not None)
