"""The optimizers of key-value tables. Those of virtual tables also note each row's use."""

from dataclasses import dataclass
from typing import Any

from fbgemm_jit import optim
from fbgemm_jit.compat.configs.optimizer_types import OptimType
from fbgemm_jit.compat.configs.optimizers import WeightDecayMode
from fbgemm_jit.optim import State, Value
from fbgemm_jit.optim.optimizer import BuiltIn


@dataclass(frozen=True, kw_only=True)
class _NotesUse(BuiltIn):
    """A rule that also keeps each row's count of uses and the time of its last.

    As states, the count and the time cost no pass of their own, and go when the key does.
    """

    # In seconds since the tables were made, which float32 holds exactly for half a year.
    now: float = 0.0

    def update(self, weight: Value, grad: Value, state: State) -> Value:
        updated = super().update(weight, grad, state)
        state["uses"] = state.per_row("uses") + 1
        state.per_row("last_use")
        state["last_use"] = self.now
        return updated


@dataclass(frozen=True, kw_only=True)
class VirtualRowwiseAdagrad(_NotesUse, optim.RowwiseAdagrad):
    """Rowwise Adagrad that also notes each row's use."""


@dataclass(frozen=True, kw_only=True)
class VirtualPartialRowwiseAdam(_NotesUse, optim.PartialRowwiseAdam):
    """Partial rowwise Adam that also notes each row's use."""


@dataclass(frozen=True, kw_only=True)
class VirtualAdam(_NotesUse, optim.Adam):
    """Adam that also notes each row's use."""


_RULES: dict[OptimType, tuple[type[BuiltIn], type[BuiltIn]]] = {
    OptimType.EXACT_ROWWISE_ADAGRAD: (optim.RowwiseAdagrad, VirtualRowwiseAdagrad),
    OptimType.PARTIAL_ROWWISE_ADAM: (optim.PartialRowwiseAdam, VirtualPartialRowwiseAdam),
    OptimType.ADAM: (optim.Adam, VirtualAdam),
}
_DECAYS = {WeightDecayMode.L2: "l2", WeightDecayMode.DECOUPLE: "decoupled"}


def make_optimizer(
    kind: OptimType,
    is_virtual: bool,
    decay_mode: WeightDecayMode,
    max_norm: float,
    betas: tuple[float, float],
    corrects_by_row: bool,
    **fields: Any,
) -> optim.Optimizer:
    """Makes the native optimizer for one of FBGEMM's.

    `fields` are those that all three optimizers have.
    """
    if kind not in _RULES:
        known = ", ".join(each.name for each in _RULES)
        raise NotImplementedError(f"key-value tables take the optimizers {known}, but not {kind!r}")
    if decay_mode not in (WeightDecayMode.NONE, *_DECAYS):
        raise NotImplementedError(f"key-value tables do not support {decay_mode!r}")
    if kind is OptimType.EXACT_ROWWISE_ADAGRAD:
        fields["weight_decay"] *= decay_mode in _DECAYS
        fields |= {"weight_decay_mode": _DECAYS.get(decay_mode, "l2"), "max_norm": max_norm or None}
    else:
        fields |= {"beta1": betas[0], "beta2": betas[1]}
    if kind is OptimType.ADAM:
        fields["rowwise_bias_correction"] = bool(corrects_by_row)
    return _RULES[kind][is_virtual](**fields)
