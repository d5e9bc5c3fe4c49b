"""Adam, LAMB, RMSprop and Adadelta, which divide by a moving average of squared gradients."""

from dataclasses import dataclass, field

from fbgemm_jit.optim.optimizer import BuiltIn, State
from fbgemm_jit.optim.value import Value


@dataclass(frozen=True, kw_only=True)
class _Moments(BuiltIn):
    """The base of the rules that keep Adam's two moments."""

    beta1: float = 0.9
    beta2: float = 0.999
    eps: float = 1e-8
    weight_decay: float = 0.0
    _is_rowwise = False

    def _direction(self, weight: Value, grad: Value, state: State, step: Value) -> Value:
        """Updates both moments, and gives Adam's step before the learning rate."""
        state["exp_avg"] = self.beta1 * state.per_element("exp_avg") + (1 - self.beta1) * grad
        declare = state.per_row if self._is_rowwise else state.per_element
        square = grad.square().mean() if self._is_rowwise else grad.square()
        state["exp_avg_sq"] = self.beta2 * declare("exp_avg_sq") + (1 - self.beta2) * square
        # Reciprocals, so that the corrections cost no division per element.
        mean = state["exp_avg"] * (1 / (1 - self.beta1**step))
        variance = state["exp_avg_sq"] * (1 / (1 - self.beta2**step))
        return mean / (variance.sqrt() + self.eps) + self.weight_decay * weight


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
        return weight - self.lr * self._direction(weight, grad, state, step)


@dataclass(frozen=True, kw_only=True)
class PartialRowwiseAdam(_Moments):
    """Adam with one second moment for each row."""

    _is_rowwise = True

    def update(self, weight: Value, grad: Value, state: State) -> Value:
        return weight - self.lr * self._direction(weight, grad, state, state.step)


@dataclass(frozen=True, kw_only=True)
class LAMB(_Moments):
    """Adam's direction, scaled to each row's norm. A row of zeros never moves."""

    def update(self, weight: Value, grad: Value, state: State) -> Value:
        direction = self._direction(weight, grad, state, state.step)
        ratio = (weight.norm() / direction.norm()).where(direction.norm() != 0, 0)
        return weight - self.lr * ratio * direction


@dataclass(frozen=True, kw_only=True)
class PartialRowwiseLAMB(LAMB):
    """LAMB with one second moment for each row."""

    _is_rowwise = True


@dataclass(frozen=True, kw_only=True)
class RMSprop(BuiltIn):
    """`torch.optim.RMSprop`, for the rows in the batch.

    With `momentum=0` there is no buffer for it, so momentum cannot be turned on later.
    """

    alpha: float = 0.99
    eps: float = 1e-8
    weight_decay: float = 0.0
    momentum: float = 0.0
    centered: bool = False
    _is_rowwise = False

    def _constant_fields(self) -> tuple[str, ...]:
        return () if self.momentum else ("momentum",)

    def update(self, weight: Value, grad: Value, state: State) -> Value:
        grad = grad + self.weight_decay * weight
        declare = state.per_row if self._is_rowwise else state.per_element
        variance = self.alpha * declare("square_avg") + (1 - self.alpha) * self._square(grad)
        state["square_avg"] = variance
        if self.centered:
            state["grad_avg"] = self.alpha * state.per_element("grad_avg") + (1 - self.alpha) * grad
            # Under a steady gradient, rounding can take the difference below zero.
            variance = (variance - self._square(state["grad_avg"])).clamp(min=0)
        direction = grad / (variance.sqrt() + self.eps)
        if isinstance(self.momentum, Value):  # Otherwise it is the constant 0.
            direction = self.momentum * state.per_element("momentum_buffer") + direction
            state["momentum_buffer"] = direction
        return weight - self.lr * direction

    def _square(self, value: Value) -> Value:
        return value.square().mean() if self._is_rowwise else value.square()


@dataclass(frozen=True, kw_only=True)
class RowwiseRMSprop(RMSprop):
    """RMSprop with one average of squares for each row."""

    _is_rowwise = True


@dataclass(frozen=True, kw_only=True)
class RowwiseRMSpropAR(BuiltIn):
    """Rowwise RMSprop with adaptive regularization.

    The longer a row was absent, the more its update shrinks it, down to the factor `min_shrinkage`.
    """

    ema_beta: float = 0.99
    eps: float = 1e-8
    ar_alpha: float = 0.0
    min_shrinkage: float = 0.1

    def update(self, weight: Value, grad: Value, state: State) -> Value:
        past = self.ema_beta * state.per_row("square_avg")
        state["square_avg"] = past + (1 - self.ema_beta) * grad.square().mean()
        previous = state.per_row("prev_iter")
        gap = (state.step - previous).where(previous != 0, 1).clamp(min=0)
        state["prev_iter"] = state.step
        kept = (1 - (self.lr * self.ar_alpha * gap).clamp(max=1)).clamp(min=self.min_shrinkage)
        return kept * weight - self.lr / (state["square_avg"].sqrt() + self.eps) * grad


@dataclass(frozen=True, kw_only=True)
class Adadelta(BuiltIn):
    """`torch.optim.Adadelta`, for the rows in the batch."""

    lr: float = field(default=1.0, kw_only=False)
    rho: float = 0.9
    eps: float = 1e-6
    weight_decay: float = 0.0

    def update(self, weight: Value, grad: Value, state: State) -> Value:
        grad = grad + self.weight_decay * weight
        squares, deltas = state.per_element("square_avg"), state.per_element("acc_delta")
        state["square_avg"] = self.rho * squares + (1 - self.rho) * grad.square()
        delta = (deltas + self.eps).sqrt() / (state["square_avg"] + self.eps).sqrt() * grad
        state["acc_delta"] = self.rho * deltas + (1 - self.rho) * delta.square()
        return weight - self.lr * delta
