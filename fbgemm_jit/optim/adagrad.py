"""Adagrad, with the sum of squares kept per element or per row, and FTRL, which builds on it."""

import math
from dataclasses import dataclass
from typing import Literal

from fbgemm_jit.errors import InputError
from fbgemm_jit.optim.optimizer import BuiltIn, State
from fbgemm_jit.optim.value import Value, where

# Dividing `lr` by less than this could overflow float32.
_SMALLEST_DIVISOR = 1e-30


@dataclass(frozen=True, kw_only=True)
class Adagrad(BuiltIn):
    """Adagrad with a sum for each element."""

    eps: float = 1e-8

    def update(self, weight: Value, grad: Value, state: State) -> Value:
        state["sum"] = state.per_element("sum") + grad.square()
        return weight - self.lr * grad / (state["sum"].sqrt() + self.eps)


@dataclass(frozen=True, kw_only=True)
class RowwiseBase(BuiltIn):
    """The base of the rules that keep one sum of squared gradients for each row."""

    eps: float = 1e-8
    weight_decay: float = 0.0

    def _rate(self, weight: Value, grad: Value, state: State, *, l2: bool) -> Value:
        """Adds to the row's sum, and gives its learning rate."""
        decayed = grad + self.weight_decay * weight if l2 else grad
        state["sum"] = state.per_row("sum") + decayed.square().mean()
        return self.lr / (state["sum"].sqrt() + self.eps)


@dataclass(frozen=True, kw_only=True)
class _Bounded(RowwiseBase):
    max_norm: float | None = None

    def _bounded(self, weight: Value) -> Value:
        if self.max_norm is None:
            return weight
        too_long = (weight.norm() > self.max_norm) & (self.max_norm > 0)
        return weight * where(too_long, self.max_norm / weight.norm(), 1)


@dataclass(frozen=True, kw_only=True)
class RowwiseAdagrad(_Bounded):
    """Adagrad with one sum for each row. `max_norm` bounds the norm of each updated row."""

    weight_decay_mode: Literal["l2", "decoupled"] = "l2"

    def update(self, weight: Value, grad: Value, state: State) -> Value:
        l2 = self.weight_decay_mode == "l2"
        rate = self._rate(weight, grad, state, l2=l2)
        kept = 1 - (rate if l2 else self.lr) * self.weight_decay
        return self._bounded(kept * weight - rate * grad)


@dataclass(frozen=True, kw_only=True)
class ApproxRowwiseAdagrad(RowwiseAdagrad):
    """Rowwise Adagrad, applied once for each use of a row."""

    per_occurrence = True


@dataclass(frozen=True, kw_only=True)
class GlobalDecayRowwiseAdagrad(_Bounded):
    """Rowwise Adagrad whose decoupled decay makes up for the steps in which a row was absent.

    That starts at `start_step`, and never scales a row by less than `lower_bound`. Lookups
    see the decay that is due; the stored row gets it at its next update.
    """

    start_step: int = 0
    lower_bound: float = 0.0

    def update(self, weight: Value, grad: Value, state: State) -> Value:
        rate = self._rate(weight, grad, state, l2=False)
        kept = (1 - self.lr * self.weight_decay) * self.lookup_scale(state)
        state["prev_iter"] = state.step.where(self._is_active(state), state["prev_iter"])
        return self._bounded(kept * weight - rate * grad)

    def lookup_scale(self, state: State) -> Value:
        previous = state.per_row("prev_iter")
        missed = (state.step - previous - 1).clamp(min=0)
        decay = ((1 - self.lr * self.weight_decay) ** missed).clamp(min=self.lower_bound)
        return decay.where(self._is_active(state) & (previous != 0), 1)

    def _is_active(self, state: State) -> Value:
        return (state.step >= self.start_step) & (self.weight_decay > 0)


@dataclass(frozen=True, kw_only=True)
class RowwiseWeightedAdagrad(RowwiseBase):
    """Rowwise Adagrad that weighs later steps more, under a cube root. Its decay is L2."""

    def update(self, weight: Value, grad: Value, state: State) -> Value:
        emphasis = (state.step + 1).sqrt()
        square = (grad + self.weight_decay * weight).square().mean()
        state["sum"] = state.per_row("sum") + emphasis * square
        rate = self.lr * emphasis / (state["sum"].cbrt() + self.eps)
        return (1 - rate * self.weight_decay) * weight - rate * grad


@dataclass(frozen=True, kw_only=True)
class FTRL(BuiltIn):
    """FTRL-Proximal (McMahan et al., 2013): Adagrad, with an `l1` penalty that zeroes elements.

    The state `residual` is the paper's `z` plus `weight / rate`. It does not scale with `lr`, so
    `lr` can change or be zero, and training goes on from whatever the rows hold.
    """

    lr_power: float = -0.5
    l1: float = 0.0
    l2: float = 0.0
    beta: float = 0.0
    initial_accumulator_value: float = 0.1

    def __post_init__(self) -> None:
        super().__post_init__()
        if not -math.inf < self.lr_power <= 0:
            raise InputError(f"lr_power must lie in (-inf, 0], not {self.lr_power!r}")

    def _constant_fields(self) -> tuple[str, ...]:
        # So that the usual power is a square root, and not a library call for each element.
        return ("lr_power",)

    def update(self, weight: Value, grad: Value, state: State) -> Value:
        state["sum"] = state.per_element("sum") + grad.square()
        divisor = self.beta + (self.initial_accumulator_value + state["sum"]) ** -self.lr_power
        rate = (self.lr / divisor).where(divisor > _SMALLEST_DIVISOR, 0)

        residual = state.per_element("residual")
        unpenalized = weight - rate * (grad + residual)
        threshold = rate * self.l1
        new_weight = (unpenalized - unpenalized.clamp(-threshold, threshold)) / (1 + rate * self.l2)
        # Equal to (new_weight - unpenalized) / rate, whose subtraction would lose its digits.
        held_back = (-unpenalized / rate).clamp(-self.l1, self.l1) - self.l2 * new_weight
        state["residual"] = held_back.where(rate != 0, residual)
        return new_weight
