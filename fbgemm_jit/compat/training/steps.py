"""Counts steps and fixes their numbers at the time of the lookup, as FBGEMM does."""

import array
import ctypes
import math

import torch
from torch import Tensor

from fbgemm_jit.compat.training.rules import LR_SLOT, STEP_SLOT
from fbgemm_jit.compat.training.variable_batches import upload
from fbgemm_jit.embedding.store import Plan
from fbgemm_jit.ops.declare import define
from fbgemm_jit.runtime.memory import plain_address


class Scalars:
    """What kernels read besides FBGEMM's tensors. They are no buffers, so as not to be saved."""

    # The hyperparameters, with the learning rate and the step left open.
    fixed: Tensor
    # Stands in for a frozen placeholder while the rows themselves are not frozen.
    spare_anchor: Tensor

    def __init__(self, updates: Tensor | None = None, seed: Tensor | None = None) -> None:
        # The count orders compiled updates, and with the seed makes the noise for rounding.
        self.updates = torch.tensor(0, device="meta") if updates is None else updates
        self.seed, self._has_seed = self.updates if seed is None else seed, seed is not None
        self.dtype: torch.dtype | None = None
        self.set_numbers([math.inf])

    @torch.inference_mode(False)
    def set_numbers(self, numbers: list[float]) -> None:
        """Takes new hyperparameters, in the order in which kernels read them."""
        self._numbers, self._last_capture = numbers, (math.nan, self.updates)
        self.fixed = upload(numbers, self.updates.device, torch.float64)

    @torch.inference_mode(False)
    def follow(self, weights: Tensor, plan: Plan) -> bool:
        """Goes to the device of the rows, and tells whether that is a new one."""
        device, is_new = weights.device, weights.device != self.updates.device
        self.updates, self.seed = (
            upload(0, device) if scalar.is_meta else scalar.to(device, copy=scalar.is_inference())
            for scalar in (self.updates, self.seed)
        )
        self._has_seed &= not weights.is_meta
        # A draw shifts the numbers that the program draws next, so only rows that round take one.
        rounds = plan.stochastic_rounding and weights.itemsize < 4
        if rounds and not (self._has_seed or weights.is_meta):
            self.seed, self._has_seed = torch.randint(2**63 - 1, (), device=device), True
        if is_new or self.dtype is None:
            self.spare_anchor = torch.zeros(0, device=device, requires_grad=True)
            self.set_numbers(self._numbers)
        self.dtype = weights.dtype
        return is_new

    def capture(self, lr: Tensor, steps: Tensor | None, is_eager: bool) -> Tensor:
        """Gives the hyperparameters of a lookup that is about to be counted in `steps`."""
        if not is_eager:
            return torch.ops.fbgemm_jit.embedding_capture(self.fixed, lr, steps)  # type: ignore[no-any-return]
        if not self.fixed.is_cpu:
            return _capture(self.fixed, lr, steps)
        # Nothing writes to the result, so a small step can spare making it again.
        if (rate := lr.item()) != self._last_capture[0] or steps is not None:
            # The calls of `_capture` would add a quarter to a small step.
            values = array.array("d", self._numbers)
            values[LR_SLOT] = rate
            values[STEP_SLOT] += 0 if steps is None else steps.item()
            self._last_capture = rate, torch.frombuffer(values, dtype=torch.float64)
        return self._last_capture[1]


def count(steps: Tensor, is_eager: bool) -> None:
    """Adds 1 to a step counter, without a call of torch if that is possible."""
    address = is_eager and steps.is_cpu and steps.dtype is torch.int64 and plain_address(steps)
    if address and steps.numel() == 1:
        # With cold caches, torch's addition is a fifteenth of a small step.
        ctypes.c_int64.from_address(address).value += 1
    else:
        steps.add_(1)


def _capture(fixed: Tensor, lr: Tensor, steps: Tensor | None) -> Tensor:
    """Copies the hyperparameters, and fills in this lookup's learning rate and step.

    `lr` is on the host. `steps` has yet to count this lookup, and its slot holds a 1.
    """
    values = fixed.clone()
    values[LR_SLOT].fill_(lr.item())
    if steps is not None:
        values[STEP_SLOT:].add_(steps)
    return values


# An operator, or torch.compile would trace its read on the host, or put it off until the backward.
define(
    "embedding_capture(Tensor fixed, Tensor lr, Tensor? steps) -> Tensor",
    _capture,
    lambda fixed, *_: torch.empty_like(fixed),
)
