"""The gradient of a module's rows, from its backward passes until its update."""

import math
from collections.abc import Callable

import torch
from torch import Tensor

from fbgemm_jit.embedding.store import Plan, Store
from fbgemm_jit.embedding.updates import kernels
from fbgemm_jit.embedding.updates.merging import merged
from fbgemm_jit.embedding.updates.uses import Use, concatenate, join, plan_of
from fbgemm_jit.errors import InputError

# Summing costs time, which so little memory is not worth.
_SMALL_BYTES = 1 << 20


class Pending:
    """Keeps each lookup's ids and the gradient of its output, and a factor for all of them.

    That is less than a row for each id, and the update sums them by row in any case.
    """

    def __init__(self, store: Store) -> None:
        self.store, self.uses = store, list[Use]()
        # A float32 scalar on the tables' device. None stands for 1.
        self.factor: Tensor | None = None
        # Whether a CUDA graph's replay fills the uses, which Python does not see.
        self.is_captured = False
        # Whether an optimizer that we do not know is stepping. It must see an empty gradient.
        self.is_hidden = False
        # Whether that one has used it, and so has not skipped its step.
        self.was_read = False
        # That of the keyed tables, as long as they hold these uses' rows for their keys.
        self.handovers = 0
        self._distinct: Use | None = None
        self._nbytes = 0

    def add(self, uses: list[Use]) -> None:
        """Takes uses whose tensors are its own, and sums all by row once that saves memory."""
        self._check_rows()
        self._fold_factor()
        self.uses += uses
        self._nbytes += sum(use.nbytes for use in uses)
        if self.uses[1:] and self._nbytes > _SMALL_BYTES and not self._is_per_occurrence:
            # Not a keyed table's capacity, on which no result may depend.
            pairs = zip(self.store.plan.tables, self.store.sizes, strict=True)
            rows = sum((t.keys.max_rows or math.inf) if t.keys else n for t, (n, _) in pairs)
            # Half as much again as a sum for each row, or each small use would cause a new sum.
            if self._nbytes > 1.5 * rows * (4 * self.store.plan.max_dim + 8):
                self._keep_distinct()

    def take_local(self) -> Use | None:
        """Takes out, as one of the store's own plan, the uses that other ranks have not seen."""
        self._fold_factor()
        local = [use for use in self.uses if not use.is_exchanged]
        self._keep([use for use in self.uses if use.is_exchanged])
        use = self._as_one(local, concatenate) if local else None
        return kernels.sum_by_row(self.store, use) if use and use.plan else use

    def copy(self) -> "Pending":
        """Gives a pending gradient of the same values, which shares no gradient's memory."""
        self._check_rows()
        twin = Pending(self.store)
        twin.handovers = self.handovers
        twin._keep([use._replace(grad=use.grad.clone()) for use in self.uses])
        twin.factor, twin.is_captured = self.factor, self.is_captured
        twin._fold_factor()
        return twin

    def move(self, device: torch.device) -> None:
        self._keep([use.map(lambda tensor: tensor.to(device)) for use in self.uses])
        self.factor = None if self.factor is None else self.factor.to(device)

    def clear(self) -> None:
        self._keep([])
        self.factor = None

    def scale(self, factor: Tensor | float) -> None:
        """Multiplies the gradient by a number, without touching the uses."""
        if not self.uses:
            return
        like = self.uses[0].grad
        if isinstance(factor, Tensor):
            factor = (
                factor.detach().to(like.device, torch.float32, like.is_cuda, copy=True).view(())
            )
        else:
            factor = like.new_full((), factor, dtype=torch.float32)
        self.factor = factor if self.factor is None else self.factor * factor

    def may_overflow(self) -> Tensor | int:
        """Whether the gradient is not finite, or so large that some row's sum might not be."""
        bounds = []
        for use in self.uses:
            parts = (t for t in (use.grad, use.per_sample_weights, self.factor) if t is not None)
            if len(use.indices) and use.grad.numel():
                largest = (torch.stack(t.aminmax()).abs().max().float() for t in parts)
                bounds.append(math.prod(largest) * len(use.indices))
        return torch.stack(bounds).sum().isfinite().logical_not() if bounds else 0  # type: ignore[arg-type]

    def norm(self) -> Tensor | None:
        """Gives the L2 norm of the rows' summed gradients, or None if there is no use."""
        use = self.as_one()
        return None if use is None else kernels.norm(self.store, use, self.factor)

    def values(self, writes: bool) -> Tensor | None:
        """Gives the summed gradients of the rows that have any, as a vector."""
        if self._is_per_occurrence and writes:
            raise InputError(
                "this optimizer replays each use of a row, so its gradient can be scaled but not "
                "edited, as clip_grad_value_ would; clip by norm, or give the tables max_gradient"
            )
        if not any(len(use.indices) for use in self.uses):
            return None
        if self._is_per_occurrence:
            sums = kernels.sum_by_row(self.store, self._as_one(self.uses)).grad.view(-1)
            sums = sums if self.factor is None else sums.mul_(self.factor)
        else:
            self._keep_distinct()
            self._fold_factor()
            sums = self.uses[0].grad.view(-1)
        return sums if len(sums) else None  # only frozen tables may have been read

    def as_one(self) -> Use | None:
        """Gives all uses as one batch for a kernel."""
        if not self.uses:
            return None
        self._check_rows()
        use = self._as_one(self.uses)
        if self.uses[1:] and not use.later:  # a copy, which the next kernel can use as well
            self._keep([use])
        return use

    def _check_rows(self) -> None:
        """Refuses uses whose rows may have gone to other keys since they were noted."""
        if (keyed := self.store.keyed) is None:
            return
        if self.uses and self.handovers != keyed.handovers:
            raise InputError(
                "this gradient was set aside while its keyed tables went on, so its rows may have "
                "gone to other keys; leave it in .grad until the step, where later ones add to it"
            )
        self.handovers = keyed.handovers

    @property
    def _is_per_occurrence(self) -> bool:
        """Whether some rule takes each use of a row by itself, so that sums would be wrong."""
        return any(group.rule.per_occurrence for group in self.store.plan.rule_groups)

    def _as_one(self, uses: list[Use], how: Callable[[list[Use], Plan], Use] = join) -> Use:
        """Joins uses into one. Those that differ in their form or plan are summed by row first."""
        store, alike = self.store, dict[tuple[bool, str], list[Use]]()
        uses = merged(store, uses) if store.plan.parts else uses
        for use in uses:
            alike.setdefault((not use.is_summed, use.plan), []).append(use)
        if len(alike) == 1:
            return how(uses, plan_of(store, uses[0]))
        summed = alike.pop((False, ""), [])
        joined = (join(each, plan_of(store, each[0])) for each in alike.values())
        return concatenate([*summed, *(kernels.sum_by_row(store, u) for u in joined)], store.plan)

    def _keep(self, uses: list[Use]) -> None:
        """Replaces the uses by these."""
        self.uses, self._distinct, self._nbytes = uses, None, sum(use.nbytes for use in uses)

    def _keep_distinct(self) -> None:
        """Replaces the uses by one that names each row once."""
        if self.uses[1:] or self.uses[0] is not self._distinct:
            self._keep([kernels.sum_by_row(self.store, self._as_one(self.uses))])
            self._distinct = self.uses[0]

    def _fold_factor(self) -> None:
        """Multiplies the uses' gradients by the factor, which then becomes 1."""
        if self.factor is not None and self.uses and self.uses[0] is self._distinct:
            self._distinct.grad.mul_(self.factor)
            self.uses[1:] = [u._replace(grad=u.grad.float() * self.factor) for u in self.uses[1:]]
        elif self.factor is not None:
            self._keep([use._replace(grad=use.grad.float() * self.factor) for use in self.uses])
        self.factor = None
