"""What programs call in `fbgemm_gpu.sparse_ops`. The operators bring their own fake kernels."""

import torch
from torch import Tensor


def get_source_mask(
    num_sources: Tensor, num_targets: Tensor, output_size: int | None = None
) -> Tensor:
    """Gives `num_sources[b]` trues and then `num_targets[b]` falses, for each b."""
    size = int((num_sources + num_targets).sum()) if output_size is None else output_size
    mask: Tensor = torch.ops.fbgemm_jit.get_source_mask(num_sources, num_targets, size)
    return mask


def repeat_arange(lengths: Tensor) -> Tensor:
    """Counts from 0 to below each of `lengths`, end to end."""
    ranges: Tensor = torch.ops.fbgemm_jit.repeat_arange(lengths)
    return ranges
