"""Batches whose size differs by feature and by rank.

Bags come by feature and then by rank, and the output goes by rank and then by feature. Given a size
for each rank, the kernels write it so.
"""

import itertools
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from fbgemm_jit.compat.assertions import expect
from fbgemm_jit.compat.configs.enums import PoolingMode
from fbgemm_jit.compat.configs.row_types import sparse_type_int_to_dtype
from fbgemm_jit.errors import InputError
from fbgemm_jit.ops.pooled.blocks import upload as upload_in_arguments
from fbgemm_jit.runtime.backends import backend_of

__all__ = ["check_allocated_vbe_output", "generate_vbe_metadata"]

# By feature, and then by rank.
BatchSizes = list[list[int]]


class VBEMetadata(NamedTuple):
    """Describes a batch whose size differs by feature and by rank."""

    B_offsets: Tensor | None
    output_offsets_feature_rank: Tensor | None
    B_offsets_rank_per_feature: Tensor | None
    max_B_feature_rank: int = -1
    max_B: int = -1
    output_size: int = -1
    vbe_output: Tensor | None = None
    vbe_output_offsets: Tensor | None = None


def generate_vbe_metadata(
    offsets: Tensor,
    batch_size_per_feature_per_rank: BatchSizes | None,
    pooling_mode: PoolingMode,
    feature_dims_cpu: Tensor,
    device: torch.device,
    vbe_output: Tensor | None = None,
    vbe_output_offsets: Tensor | None = None,
) -> VBEMetadata:
    """Works out the `VBEMetadata` of a batch."""
    sizes = batch_size_per_feature_per_rank
    if sizes is None:
        return VBEMetadata(None, None, None)
    totals, dims = feature_totals(sizes, pooling_mode), feature_dims_cpu.tolist()
    blocks = [
        n * dim for rank in zip(*sizes, strict=True) for n, dim in zip(rank, dims, strict=True)
    ]
    return VBEMetadata(
        upload(running_sums(totals), device, torch.int32),
        upload(running_sums(blocks), device),
        upload([running_sums(feature) for feature in sizes], device, torch.int32),
        max(map(max, sizes)),
        max(totals),
        sum(blocks),
        vbe_output,
        vbe_output_offsets,
    )


def check_allocated_vbe_output(
    output_dtype: int,
    batch_size_per_feature_per_rank: BatchSizes | None,
    vbe_output: Tensor | None = None,
    vbe_output_offsets: Tensor | None = None,
) -> None:
    """Checks an output that the caller has allocated for a variable batch."""
    sizes, output, starts = batch_size_per_feature_per_rank, vbe_output, vbe_output_offsets
    if sizes is None or output is None or starts is None:
        raise AssertionError(
            "vbe_output and vbe_output_offsets need each other, and batch_size_per_feature_per_rank"
        )
    dtype = sparse_type_int_to_dtype(output_dtype)
    if starts.shape != (len(sizes[0]), len(sizes)):
        raise AssertionError(
            f"vbe_output_offsets has shape {list(starts.shape)}, but there are {len(sizes[0])} "
            f"ranks and {len(sizes)} features"
        )
    if output.dim() != 1 or output.dtype != dtype:
        raise AssertionError(
            f"vbe_output must be a vector of {dtype}, not {list(output.shape)} of {output.dtype}"
        )
    expect(
        output.device == starts.device and output.is_contiguous() and starts.is_contiguous(),
        "vbe_output and vbe_output_offsets must be contiguous, and on one device",
    )


def running_sums(sizes: Sequence[int]) -> list[int]:
    """Gives 0, and then the sum after each of `sizes`."""
    return [0, *itertools.accumulate(sizes)]


def upload(values: object, device: torch.device, dtype: torch.dtype = torch.int64) -> Tensor:
    """Puts numbers on a device, without making the host wait."""
    on_host = torch.tensor(values, dtype=dtype, device="cpu")
    if not (dtype.is_floating_point or torch.compiler.is_compiling()):
        like = on_host.new_empty(0, device=device)
        if backend_of(like).is_capturing():  # a replay of the copy would read freed memory
            return upload_in_arguments(like, on_host.flatten().tolist(), dtype).view(on_host.shape)
    return on_host.to(device, non_blocking=True)


def feature_totals(
    sizes: BatchSizes, pooling_mode: PoolingMode, offsets: Tensor | None = None
) -> list[int]:
    """Checks a variable batch's sizes, and gives each feature's number of bags."""
    expect(pooling_mode != PoolingMode.NONE, "a variable batch needs SUM or MEAN pooling")
    expect(
        all(len(feature) == len(sizes[0]) and min(feature) >= 0 for feature in sizes),
        "batch_size_per_feature_per_rank needs as many ranks for each feature, and no size below 0",
    )
    totals = [sum(feature) for feature in sizes]
    if offsets is not None and sum(totals) != offsets.numel() - 1:
        raise AssertionError(
            f"batch_size_per_feature_per_rank adds up to {sum(totals)}, "
            f"but offsets has {offsets.numel() - 1} bags"
        )
    return totals


def rank_sizes(sizes: BatchSizes, features: int) -> list[int]:
    """Flattens the batch sizes by feature and rank, as `Inputs.batch_sizes` has them."""
    if len(sizes) != features:
        raise InputError(
            f"batch_size_per_feature_per_rank has {len(sizes)} entries, "
            f"but there are {features} features"
        )
    flat: list[int] = []
    for feature in sizes:
        flat += feature
    return flat


def write_blocks(
    output: Tensor, sizes: BatchSizes, dims: Sequence[int], destination: Tensor, starts: Tensor
) -> Tensor:
    """Copies an output that goes by feature to the places `starts` of `destination`.

    `starts` stays on its device, unread by the host.
    """
    device, count = output.device, output.numel()
    lengths = (upload(sizes, device) * upload(dims, device)[:, None]).flatten()
    shifts = starts.t().flatten() - (lengths.cumsum(0) - lengths)
    places = shifts.repeat_interleave(lengths, output_size=count) + torch.arange(
        count, device=device
    )
    return destination.index_copy_(0, places, output)
