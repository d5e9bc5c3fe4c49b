"""Makes jagged tensors from lengths alone."""

import torch
from torch import Tensor

from fbgemm_jit.ops import checks
from fbgemm_jit.ops.declare import operator
from fbgemm_jit.ops.jagged.picks import numbers
from fbgemm_jit.ops.launch import read_size
from fbgemm_jit.ops.schema import SymInt
from fbgemm_jit.ops.segments import copy_segments, offsets_of


@operator("repeat_arange")
def repeat_arange(lengths: Tensor) -> Tensor:
    """Counts from 0 to below each of `lengths`, end to end."""
    lengths = checks.flat("lengths", lengths, lengths.device)
    offsets = offsets_of("lengths", lengths)
    # Like FBGEMM's, which gives meta tensors a placeholder.
    total = 0 if lengths.is_meta else read_size(offsets)
    source = numbers(total, lengths.device, lengths.dtype)
    return copy_segments(source, 0, (total,), offsets, lengths.shape[0])


@operator("get_source_mask")
def get_source_mask(num_sources: Tensor, num_targets: Tensor, output_size: SymInt) -> Tensor:
    """Gives `num_sources[b]` trues and then `num_targets[b]` falses for each b, end to end."""
    device, limit = checks.device_of(num_sources, num_targets), ("output_size", output_size)
    sources = checks.flat("num_sources", num_sources, device)
    targets = checks.flat("num_targets", num_targets, device)
    checks.check_length("num_targets", targets, sources.shape[0], "one for each of num_sources")
    source_offsets = offsets_of("num_sources", sources, limit)
    offsets_of("num_targets", targets, limit)
    offsets = offsets_of("(num_sources + num_targets)", sources.long() + targets, limit, exact=True)
    trues = sources.new_ones(output_size, dtype=torch.bool)
    return copy_segments(trues, source_offsets, (output_size,), offsets, sources.shape[0])
