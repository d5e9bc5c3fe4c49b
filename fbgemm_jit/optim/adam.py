"""Adam and LAMB, with the second moment kept per element or per row."""

from dataclasses import dataclass

from fbgemm_jit.optim.optimizer import BuiltIn, State
from fbgemm_jit.optim.value import Value


@dataclass(frozen=True, kw_only=True)
class _Moments(BuiltIn):
    beta1: float = 0.9
    beta2: float = 0.999
    eps: float = 1e-8
    weight_decay: float = 0.0

    def _direction(
        self, weight: Value, grad: Value, state: State, step: Value, *, rowwise: bool
    ) -> Value:
        state["exp_avg"] = self.beta1 * state.per_element("exp_avg") + (1 - self.beta1) * grad
        previous = state.per_row("exp_avg_sq") if rowwise else state.per_element("exp_avg_sq")
        square = grad.square().mean() if rowwise else grad.square()
        state["exp_avg_sq"] = self.beta2 * previous + (1 - self.beta2) * square
        # Reciprocals, so that the corrections cost no division per element.
        mean = state["exp_avg"] * (1 / (1 - self.beta1**step))
        variance = state["exp_avg_sq"] * (1 / (1 - self.beta2**step))
        return mean / (variance.sqrt() + self.eps) + self.weight_decay * weight

    def _trusted_step(self, weight: Value, direction: Value) -> Value:
        ratio = (weight.norm() / direction.norm()).where(direction.norm() != 0, 0)
        return weight - self.lr * ratio * direction


@dataclass(frozen=True, kw_only=True)
class Adam(_Moments):
    """Adam with decoupled weight decay, as in `torch.optim.AdamW`.

    With `rowwise_bias_correction`, the corrections count a row's own updates, not the module's.
    """

    rowwise_bias_correction: bool = False

    def update(self, weight: Value, grad: Value, state: State) -> Value:
        step = state.step
        if self.rowwise_bias_correction:
            step = state["row_counter"] = state.per_row("row_counter") + 1
        return weight - self.lr * self._direction(weight, grad, state, step, rowwise=False)


@dataclass(frozen=True, kw_only=True)
class PartialRowwiseAdam(_Moments):
    """Adam with one second moment for each row."""

    def update(self, weight: Value, grad: Value, state: State) -> Value:
        return weight - self.lr * self._direction(weight, grad, state, state.step, rowwise=True)


@dataclass(frozen=True, kw_only=True)
class LAMB(_Moments):
    """Adam's direction, scaled to each row's norm. A row of zeros never moves."""

    def update(self, weight: Value, grad: Value, state: State) -> Value:
        direction = self._direction(weight, grad, state, state.step, rowwise=False)
        return self._trusted_step(weight, direction)


@dataclass(frozen=True, kw_only=True)
class PartialRowwiseLAMB(_Moments):
    """LAMB with one second moment for each row."""

    def update(self, weight: Value, grad: Value, state: State) -> Value:
        direction = self._direction(weight, grad, state, state.step, rowwise=True)
        return self._trusted_step(weight, direction)
