"""Gives every rank of a DistributedDataParallel the rows' gradients of all, in the same order."""

import weakref
from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from fbgemm_jit.embedding.store import Plan, row_chunks
from fbgemm_jit.embedding.updates import keyed_uses
from fbgemm_jit.embedding.updates.engine import accumulates
from fbgemm_jit.embedding.updates.pending import Pending
from fbgemm_jit.embedding.updates.uses import Use


class Ranks:
    """Exchanges the gradients of one DDP's fused tables. It is false once the DDP is gone."""

    def __init__(self, ddp: Any, updaters: Sequence[Any]) -> None:
        self.ddp, self.updaters = weakref.ref(ddp), updaters
        # Whether DDP will average the next gradients that its parameters get.
        self.is_due = False
        # Those that it has left to DDP so far, since their `update` was "backward".
        self.waived: set[Any] = set()

    def __bool__(self) -> bool:
        return self.ddp() is not None

    def averages(self, parameter: Tensor) -> bool:
        """Whether this DDP has a parameter among its own."""
        ddp: Any = self.ddp()
        return any(each is parameter for each in ddp._module_parameters)

    def takes_exchange(self) -> bool:
        """Whether DDP averages its gradients in the backward pass that has begun."""
        ddp: Any = self.ddp()
        trained = (each for each in ddp._module_parameters if each.requires_grad)
        takes = self.is_due and any(map(accumulates, trained))
        self.is_due &= not takes
        return takes

    def exchange(self, pending: Pending, like: Tensor) -> None:
        """Replaces this rank's own uses by the mean of all ranks'. The host waits for the sizes."""
        group, plan = self.ddp().process_group, pending.store.plan  # type: ignore[union-attr]
        local = pending.take_local()
        is_keyed = pending.store.keyed is not None
        sent = keyed_uses.with_keys(pending.store, local) if local and is_keyed else local
        data, header = _pack(sent, plan, like, group.size())
        kept = [sum(len(u.indices) for u in pending.uses if u.is_summed == s) for s in (0, 1)]
        found = gather(like.new_tensor([*kept, *header], dtype=torch.int64), group).tolist()
        headers = [each[2:] for each in found]
        if any(each[:2] != kept for each in found):
            # Some rank has summed the earlier exchanges by row, maybe with its own uses. So all
            # send all they have, whose mean counts those once.
            pending.uses = [use._replace(is_exchanged=False) for use in pending.uses]
            pending.add([local] if local else [])
            return self.exchange(pending, like)
        if size := max(sum(each[:4]) for each in headers):
            padded = torch.constant_pad_nd(data, (0, size + -size % 8 - len(data)))
            pairs = zip(gather(padded, group), headers, strict=True)
            uses = [_unpack(data, header) for data, header in pairs if any(header)]
            pending.add(keyed_uses.with_rows(pending, uses) if is_keyed else uses)
        return None


def broadcast(tensor: Tensor, device: torch.device, group: Any) -> None:
    """Copies the first rank's tensor to all, in parts that pass through `device`."""
    data = _bytes(tensor)
    for chunk in row_chunks(len(data), 1):
        part = data[chunk].to(device)
        dist.broadcast(part, dist.get_global_rank(group, 0), group)
        data[chunk] = part


def gather(vector: Tensor, group: Any) -> Tensor:
    """Gives all ranks' vectors as the rows of a matrix."""
    rows = vector.new_empty(group.size(), len(vector))
    dist.all_gather(list(rows), vector, group)
    return rows


def _pack(use: Use | None, plan: Plan, like: Tensor, ranks: int) -> tuple[Tensor, list[int]]:
    """Gives a use's bytes, and a header that starts with the sizes of their four parts."""
    if use is None:
        return like.new_empty(0, dtype=torch.uint8), [0] * (6 + len(plan.features))
    weights = like.new_empty(0) if use.per_sample_weights is None else use.per_sample_weights
    fields = use.indices.long(), use.offsets.long(), weights.float(), use.grad.float() / ranks
    parts = [_bytes(field.contiguous()) for field in fields]
    width = use.grad.shape[1] if use.grad.dim() == 2 else 0
    sizes = use.batch_sizes or [-1] * len(plan.features)
    return torch.cat(parts), [*map(len, parts), use.is_summed, width, *sizes]


def _unpack(data: Tensor, header: list[int]) -> Use:
    """Makes a use from the bytes and the header of `_pack`."""
    lengths, (is_summed, width, *sizes) = header[:4], header[4:]
    ids, offsets, weights, grad = data[: sum(lengths)].split(lengths)
    grad = grad.view(torch.float32)
    return Use(
        ids.view(torch.int64),
        offsets.view(torch.int64),
        weights.view(torch.float32) if len(weights) else None,
        None if -1 in sizes else sizes,
        grad.view(-1, width) if width else grad,
        bool(is_summed),
        is_exchanged=True,
    )


def _bytes(tensor: Tensor) -> Tensor:
    # Not view(-1), which leaves any stride to a tensor of one element or none.
    return tensor.detach().as_strided([tensor.numel()], [1]).view(torch.uint8)
