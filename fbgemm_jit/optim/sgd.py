"""Optimizers that step along the gradient itself."""

from dataclasses import dataclass

from fbgemm_jit.optim.optimizer import BuiltIn, State
from fbgemm_jit.optim.value import Value


@dataclass(frozen=True, kw_only=True)
class SGD(BuiltIn):
    """Plain gradient descent."""

    def update(self, weight: Value, grad: Value, state: State) -> Value:
        return weight - self.lr * grad


@dataclass(frozen=True, kw_only=True)
class ApproxSGD(SGD):
    """SGD, applied once for each use of a row."""

    per_occurrence = True


@dataclass(frozen=True, kw_only=True)
class LARS(BuiltIn):
    """SGD with momentum, whose step is scaled to each row's norm. A row of zeros never moves."""

    momentum: float = 0.9
    weight_decay: float = 0.0
    trust_coefficient: float = 0.001

    def update(self, weight: Value, grad: Value, state: State) -> Value:
        bound = grad.norm() + self.weight_decay * weight.norm()
        rate = (self.lr * self.trust_coefficient * weight.norm() / bound).where(bound != 0, 0)
        velocity = self.momentum * state.per_element("momentum")
        state["momentum"] = velocity + rate * (grad + self.weight_decay * weight)
        return weight - state["momentum"]
