"""Makes one use of those that the parts of a plan have, so that one kernel updates all tables."""

import itertools
from collections.abc import Sequence

import torch
from torch import Tensor

from fbgemm_jit.embedding.store import Plan, Store
from fbgemm_jit.embedding.store.batch_sizes import feature_blocks
from fbgemm_jit.embedding.updates.uses import Use, concatenate, plan_of, sample_weights
from fbgemm_jit.runtime.memory import prefer_huge_pages


def merged(store: Store, uses: Sequence[Use]) -> list[Use]:
    """Replaces the uses of parts by one of `Plan.joined`, and keeps any others."""
    by_part: dict[tuple[int, ...], list[Use]] = {}
    for use in uses:
        by_part.setdefault(plan_of(store, use).part_of, []).append(use)
    others = by_part.pop((), [])
    if not by_part:
        return others
    chosen, blocks, sizes = [], list[Tensor](), list[int]()
    for part in store.plan.parts:
        if part.part_of not in by_part:
            sizes += [0] * len(part.features)
            continue
        use = concatenate(by_part[part.part_of], part)
        own = _blocks(use, part)
        if not part.sums_bags:  # each id has a row of the gradient, as would a bag of its own
            use = use._replace(offsets=torch.arange(len(use.indices) + 1, device=use.grad.device))
        chosen.append(use)
        blocks += own
        sizes += map(len, own)
    starts = itertools.accumulate((len(use.indices) for use in chosen), initial=0)
    ends = [use.offsets[1:].long() + start for use, start in zip(chosen, starts, strict=False)]
    indices = torch.cat([use.indices for use in chosen])
    offsets = torch.cat([ends[0].new_zeros(1), *ends])
    return [*others, Use(indices, offsets, sample_weights(chosen), sizes, _end_to_end(blocks))]


def _blocks(use: Use, plan: Plan) -> Sequence[Tensor]:
    """Gives each feature's gradient as a matrix. An unpooled part has a bag for each id."""
    grad, sizes, dims = use.grad, use.batch_sizes, plan.feature_dims
    if not plan.sums_bags:
        return [grad] if len(dims) == 1 else grad.split_with_sizes(sizes or ())
    return feature_blocks(grad, sizes, dims)


def _end_to_end(blocks: Sequence[Tensor]) -> Tensor:
    """Copies matrices into one vector, which is float32 if their dtypes differ."""
    sizes, dtypes = [block.numel() for block in blocks], {block.dtype for block in blocks}
    dtype = dtypes.pop() if len(dtypes) == 1 else torch.float32
    result = prefer_huge_pages(blocks[0].new_empty(sum(sizes), dtype=dtype))
    for target, block in zip(result.split_with_sizes(sizes), blocks, strict=True):
        target.view(block.shape).copy_(block)
    return result
