"""A lookup's batch with its output's gradient, how it is kept, and how several become one."""

import functools
import itertools
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from fbgemm_jit.embedding.store import Plan, Store
from fbgemm_jit.embedding.store.batch_sizes import feature_blocks
from fbgemm_jit.ops.pooled.blocks import upload
from fbgemm_jit.ops.sparse.permute import permute_1d
from fbgemm_jit.runtime.backends import backend_of
from fbgemm_jit.runtime.memory import prefer_huge_pages


class Use(NamedTuple):
    """A lookup's ids with the gradient of its output.

    It takes memory for each id and each bag, however large the tables are.
    """

    indices: Tensor
    offsets: Tensor
    per_sample_weights: Tensor | None
    batch_sizes: Sequence[int] | None
    grad: Tensor
    # If so, each table in use has one bag, and `grad` a row for each id, padded to the widest.
    # The gradient of a padding row then counts.
    is_summed: bool = False
    # Whether all ranks of a DistributedDataParallel have it.
    is_exchanged: bool = False
    # The gradients of further batches, whose ids and bags follow those of the first.
    later: Sequence[Tensor] = ()
    # The text of its lookup's plan, if that reads the store's tables in another way than they do.
    plan: str = ""

    @property
    def nbytes(self) -> int:
        return sum(field.nbytes for field in self if isinstance(field, Tensor))

    def map(self, fn: Callable[[Tensor], Tensor]) -> "Use":
        """Gives the use with a function applied to each of its tensors."""
        return Use._make(fn(field) if isinstance(field, Tensor) else field for field in self)


def summed_use(grad: Tensor, ids: Tensor) -> Use:
    """Gives the use of a module of one table whose rows `ids` have this gradient."""
    offsets = torch.arange(2, device=ids.device) * len(ids)
    return Use(ids, offsets, None, None, grad.float().contiguous(), is_summed=True)


def plan_of(store: Store, use: Use) -> Plan:
    """Gives the plan that describes a use's features and tables."""
    return store.layout(torch.float32, use.plan).plan.joined


def clipped(use: Use, bound: float, scale: Tensor | None) -> Use:
    """Applies `max_gradient` to what the loss's scale has multiplied, and lets an overflow show."""
    if bound == math.inf:
        return use
    grad, weights = use.grad.float(), use.per_sample_weights
    if scale is None:
        weights = None if weights is None else weights.nan_to_num(0, 0, 0)
        grad = grad.clamp(-bound, bound).nan_to_num_(0)
        return use._replace(grad=grad, per_sample_weights=weights)
    limit = scale.to(grad.device, non_blocking=grad.is_cuda) * bound
    return use._replace(grad=grad.where(grad.isinf(), grad.clamp(-limit, limit)))


def owned(use: Use, store: Store) -> Use:
    """Copies what the user could overwrite before the step. A gradient is seldom theirs."""
    grad, storage, ids = use.grad, use.grad.untyped_storage(), use.indices
    count_users = getattr(torch._C, "_storage_Use_Count", None)  # torch 2.4 has it only with CUDA
    # Memory that cannot be resized is another's, such as a NumPy array's.
    is_only_user = count_users and count_users(storage._cdata) <= 2 and storage.resizable()
    is_ours = is_only_user and storage.nbytes() <= 2 * grad.nbytes
    # A CPU's lookup has refused any id that is outside its table.
    are_checked = not (store.plan.skip_bad_ids or backend_of(ids).is_gpu)
    is_narrow = are_checked and store.layout(torch.float32).total_rows < 2**31
    weights = use.per_sample_weights
    return Use(
        copy_of(ids, torch.int32 if is_narrow else None),
        copy_of(use.offsets),
        None if weights is None else copy_of(weights),
        use.batch_sizes,
        grad if is_ours else copy_of(grad),
        use.is_summed,
        plan=use.plan,
    )


def copy_of(tensor: Tensor, dtype: torch.dtype | None = None) -> Tensor:
    """Copies a tensor. Only a large one is cast to `dtype`, which is to save memory."""
    if tensor.nbytes < 1 << 14:  # where the calls cost more than the bytes
        return (tensor.detach() if tensor.requires_grad else tensor).clone()
    return prefer_huge_pages(tensor.new_empty(tensor.shape, dtype=dtype)).copy_(tensor.detach())


def join(uses: Sequence[Use], plan: Plan) -> Use:
    """Gives one batch for a kernel. It leaves the gradients where they are, if that can be done."""
    first = uses[0]
    forms = {(u.grad.shape, u.grad.stride(), u.grad.dtype, u.batch_sizes is None) for u in uses}
    is_usual = first.batch_sizes is None and plan.sums_bags and not first.is_summed
    # A shared table's gradients would be added in another order than in the cases that copy.
    suits = not plan.has_files and len(set(plan.features)) == len(plan.features)
    if not (uses[1:] and len(forms) == 1 and is_usual and suits) or backend_of(first.grad).is_gpu:
        return concatenate(uses, plan)
    starts = itertools.accumulate((len(use.indices) for use in uses), initial=0)
    ends = [use.offsets[1:].long() + start for use, start in zip(uses, starts, strict=False)]
    return first._replace(
        indices=_cat([use.indices for use in uses]),
        offsets=torch.cat([first.offsets[:1], *ends]),
        per_sample_weights=sample_weights(uses),
        is_exchanged=all(use.is_exchanged for use in uses),
        later=[use.grad for use in uses[1:]],
    )


def concatenate(uses: Sequence[Use], plan: Plan) -> Use:
    """Gives one batch in which each feature has the bags of all uses, in their order."""
    if len(uses) == 1:
        return uses[0]
    first = uses[0]
    is_pooled = plan.sums_bags and not first.is_summed
    features = len(set(plan.features)) if first.is_summed else len(plan.features)
    sizes = [use.batch_sizes or [(len(use.offsets) - 1) // features] * features for use in uses]

    # The ids of one feature in one use are a segment.
    pairs = zip(uses, sizes, strict=True)
    bounds = (
        use.offsets.take(upload(use.offsets, [0, *itertools.accumulate(n)])) for use, n in pairs
    )
    segments = torch.cat([each.diff() for each in bounds])
    order = torch.arange(len(segments), device=segments.device).view(-1, features).T.flatten()
    indices = _cat([use.indices for use in uses])
    weights = sample_weights(uses)
    if weights is not None and not is_pooled:  # they come from `scale_grad_by_freq`
        weights = permute_1d(order, segments, indices, weights, len(indices))[2]
    beside_ids = weights if is_pooled else _cat([use.grad for use in uses])
    _, indices, beside_ids = permute_1d(order, segments, indices, beside_ids, len(indices))

    lengths, grads = [use.offsets.diff() for use in uses], [use.grad for use in uses]
    if all(use.batch_sizes is None for use in uses):
        totals, length = None, torch.cat([each.view(features, -1) for each in lengths], 1).flatten()
        grad = _cat(grads) if is_pooled else beside_ids
    else:
        totals = [sum(of_feature) for of_feature in zip(*sizes, strict=True)]
        length = _by_feature([each.split(list(n)) for each, n in zip(lengths, sizes, strict=True)])
        blocks = (feature_blocks(use.grad, use.batch_sizes, plan.feature_dims) for use in uses)
        grad = _by_feature([*blocks]) if is_pooled else beside_ids
    assert grad is not None
    offsets = torch.constant_pad_nd(length.cumsum(0), (1, 0))
    weights, is_exchanged = beside_ids if is_pooled else weights, all(u.is_exchanged for u in uses)
    return Use(
        indices, offsets, weights, totals, grad, first.is_summed, is_exchanged, (), first.plan
    )


def _cat(tensors: Sequence[Tensor]) -> Tensor:
    """Concatenates into huge pages, since faulting small ones in takes longer than the copy."""
    dtype = functools.reduce(torch.promote_types, (tensor.dtype for tensor in tensors))
    result = tensors[0].new_empty(sum(map(len, tensors)), *tensors[0].shape[1:], dtype=dtype)
    return torch.cat(list(tensors), out=prefer_huge_pages(result))


def sample_weights(uses: Sequence[Use]) -> Tensor | None:
    """Joins the uses' weights, with ones for those that have none. It is None if none has."""
    if all(use.per_sample_weights is None for use in uses):
        return None
    return torch.cat(
        [
            torch.ones_like(use.indices, dtype=torch.float32) if given is None else given
            for use in uses
            for given in [use.per_sample_weights]
        ]
    )


def _by_feature(by_use: Sequence[Sequence[Tensor]]) -> Tensor:
    """Joins each use's part for each feature into one vector, by feature and then by use."""
    return torch.cat([part.flatten() for parts in zip(*by_use, strict=True) for part in parts])
