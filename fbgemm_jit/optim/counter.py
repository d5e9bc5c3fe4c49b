"""Rowwise Adagrad that adapts to how often each row is updated."""

import copy
import itertools
from dataclasses import dataclass
from typing import Literal, get_args

from fbgemm_jit.optim.adagrad import RowwiseBase
from fbgemm_jit.optim.optimizer import Optimizer, State
from fbgemm_jit.optim.rule import Rule
from fbgemm_jit.optim.trace import trace
from fbgemm_jit.optim.value import Value, as_value, where

_DecayMode = Literal["l2", "decoupled", "adagradw"]
_RateMode = Literal["equal", "tail_increase", "tail_decrease", "counter_sgd"]


@dataclass(frozen=True, kw_only=True)
class _Counting(RowwiseBase):
    """The base of the rules that count each row's updates, with a half-life."""

    halflife: float = -1
    _is_fbgemms = False

    def _count(self, state: State) -> tuple[Value, Value]:
        """Counts this update. Gives the row's count, and the steps since its last update."""
        previous, count = state.per_row("prev_iter"), state.per_row("row_counter")
        elapsed = (state.step - previous).where(previous != 0, 1)
        if not self._is_fbgemms:  # An average of checkpoints can be ahead of its step.
            elapsed = elapsed.clamp(min=1)
        faded = count * 2 ** (-elapsed / self.halflife)
        state["row_counter"] = 1 + where(self.halflife > 0, faded, count * (self.halflife < 0))
        state["prev_iter"] = state.step
        return state["row_counter"], elapsed


@dataclass(frozen=True, kw_only=True)
class CounterRowwiseAdagrad(_Counting):
    """Rowwise Adagrad that adjusts each row's rate and decay by how often it is used.

    This is FBGEMM's counter-based regularization. docs/optimizers.md has the rule.
    """

    weight_decay_mode: _DecayMode = "l2"
    lr_mode: _RateMode = "equal"
    adjustment_step: int = -1
    adjustment_bound: float = 1.0
    tail_threshold: float = 0.0
    tail_threshold_is_ratio: bool = False
    max_counter_every: int = 1000

    def update(self, weight: Value, grad: Value, state: State) -> Value:
        plain_rate = self._rate(weight, grad, state, l2=self.weight_decay_mode == "l2")
        count, elapsed = self._count(state)
        rate = self._counted_rate(plain_rate, count, state)
        if self.weight_decay_mode == "adagradw":
            capped = (self.lr * count).clamp(max=self.adjustment_bound)
            rate = where(self.halflife == -2, capped / (state["sum"].sqrt() + self.eps), rate)
            rate = where(self.halflife == -1, plain_rate * count.sqrt(), rate)
            per_step = 1 - self.lr * self.weight_decay
            missed = per_step ** (elapsed.minimum(state.step - self.adjustment_step) - 1)
            rate, kept = rate * missed, per_step * missed
        else:
            decay_rate = plain_rate if self.weight_decay_mode == "l2" else self.lr
            kept = 1 - self.halflife / count * self.weight_decay * decay_rate
            if not self._is_fbgemms:  # whose factor can be above 1, or below -1
                kept = kept.where(self.halflife > 0, 1 - self.weight_decay * decay_rate).clamp(
                    min=0
                )
        adjusts = state.step > self.adjustment_step
        return kept.where(adjusts, 1) * weight - rate.where(adjusts, plain_rate) * grad

    def _counted_rate(self, plain_rate: Value, count: Value, state: State) -> Value:
        """Gives a row's learning rate as `lr_mode` adjusts it by the row's count."""
        largest = 1 + state.largest("row_counter", every=self.max_counter_every)
        power = self.adjustment_bound
        rate = {
            "equal": plain_rate,
            "tail_increase": plain_rate * ((largest / (count + 1)) ** power).clamp(1, 10),
            "tail_decrease": plain_rate * (((count + 1) / largest) ** power).clamp(0.1, 1),
            "counter_sgd": self.lr / ((power * count).sqrt() + self.eps),
        }[self.lr_mode]
        threshold = as_value(self.tail_threshold)
        if self.tail_threshold_is_ratio:
            threshold = (threshold * largest).floor()
        return rate.where(count > threshold, plain_rate)


@dataclass(frozen=True, kw_only=True)
class CowClipRowwiseAdagrad(_Counting):
    """Rowwise Adagrad that clips a row's gradient to a norm in proportion to the row's count.

    That norm is `count * max(weight_norm_coefficient * norm(row), lower_bound)`, so rows move only
    if one of the two is above zero.
    """

    weight_decay_mode: Literal["l2", "decoupled"] = "l2"
    weight_norm_coefficient: float = 1.0
    lower_bound: float = 1e-5

    def update(self, weight: Value, grad: Value, state: State) -> Value:
        l2 = self.weight_decay_mode == "l2"
        plain_rate = self._rate(weight, grad, state, l2=l2)
        count, _ = self._count(state)
        allowed = count * (self.weight_norm_coefficient * weight.norm()).clamp(min=self.lower_bound)
        norm = (grad + self.weight_decay * weight if l2 else grad).norm()
        rate = plain_rate * (allowed / norm).where(norm > allowed, 1)
        return (1 - self.weight_decay * (rate if l2 else self.lr)) * weight - rate * grad


def as_in_fbgemm(optimizer: Optimizer) -> Optimizer:
    """Gives a copy of an optimizer that keeps FBGEMM's quirks in counting."""
    twin = copy.copy(optimizer)
    object.__setattr__(twin, "_is_fbgemms", True)
    return twin


def as_today(rule: Rule) -> Rule:
    """Gives a pickled rule of the first release, which had FBGEMM's counter, its present form."""
    modes = itertools.product(get_args(_DecayMode), get_args(_RateMode), (False, True))
    for decay, rate, is_ratio in modes if rule.name == CounterRowwiseAdagrad.__name__ else ():
        optimizer = CounterRowwiseAdagrad(
            weight_decay_mode=decay, lr_mode=rate, tail_threshold_is_ratio=is_ratio
        )
        if trace(as_in_fbgemm(optimizer))[0] == rule:
            return trace(optimizer)[0]
    return rule
