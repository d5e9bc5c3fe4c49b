"""Each built-in optimizer beside its reference rule."""

import dataclasses
import functools

from fbgemm_jit import optim
from tests.optim import reference

# Far from the defaults, so that every term moves the result by more than the tolerance.
RATE = {"lr": 0.1, "eps": 0.03}
MOMENTS = {**RATE, "beta1": 0.8, "beta2": 0.95, "weight_decay": 0.2}
LR_MODES = {
    "equal": "equal",
    "increase": "tail_increase",
    "decrease": "tail_decrease",
    "sgd": "counter_sgd",
}


@dataclasses.dataclass
class Case:
    optimizer: optim.Optimizer
    rule: functools.partial
    # The shape of each state: "element" or "row".
    states: dict[str, str]
    per_occurrence: bool = False
    max_counter_every: int | None = None

    def __repr__(self):
        values = ",".join(f"{name}={value}" for name, value in self.rule.keywords.items())
        return f"{type(self.optimizer).__name__}({values})"


def plain(kind, rule, states, **arguments):
    return Case(kind(**arguments), functools.partial(rule, **arguments), states)


def _decay(decay):
    """Our arguments and the reference's. With FBGEMM's mode NONE, its weight_decay is ignored."""
    ours = {"weight_decay": 0.2, "weight_decay_mode": decay} if decay else {}
    return ours, {"weight_decay": 0.2, "decay": decay}


def sgd(per_occurrence=False):
    kind = optim.ApproxSGD if per_occurrence else optim.SGD
    return Case(kind(0.1), functools.partial(reference.sgd, lr=0.1), {}, per_occurrence)


def adagrad():
    return plain(optim.Adagrad, reference.adagrad, {"sum": "element"}, **RATE)


def rowwise(decay=None, max_norm=None, per_occurrence=False):
    ours, theirs = _decay(decay)
    kind = optim.ApproxRowwiseAdagrad if per_occurrence else optim.RowwiseAdagrad
    rule = functools.partial(reference.rowwise_adagrad, **RATE, **theirs, max_norm=max_norm)
    return Case(kind(**RATE, **ours, max_norm=max_norm), rule, {"sum": "row"}, per_occurrence)


def global_decay(**changes):
    arguments = {**RATE, "weight_decay": 2.0, "start_step": 0, "lower_bound": 0.0, **changes}
    states = {"sum": "row", "prev_iter": "row"}
    return plain(optim.GlobalDecayRowwiseAdagrad, reference.global_decay, states, **arguments)


def rowwise_weighted():
    kind, rule = optim.RowwiseWeightedAdagrad, reference.rowwise_weighted_adagrad
    return plain(kind, rule, {"sum": "row"}, **RATE, weight_decay=0.2)


def adam(rowwise_bias_correction=False):
    states = {"exp_avg": "element", "exp_avg_sq": "element"}
    if rowwise_bias_correction:
        states["row_counter"] = "row"
    arguments = {**MOMENTS, "rowwise_bias_correction": rowwise_bias_correction}
    return plain(optim.Adam, reference.adam, states, **arguments)


def partial_rowwise_adam():
    states = {"exp_avg": "element", "exp_avg_sq": "row"}
    return plain(optim.PartialRowwiseAdam, reference.partial_rowwise_adam, states, **MOMENTS)


def lamb(**changes):
    states = {"exp_avg": "element", "exp_avg_sq": "element"}
    return plain(optim.LAMB, reference.lamb, states, **{**MOMENTS, **changes})


def partial_rowwise_lamb(**changes):
    kind, rule = optim.PartialRowwiseLAMB, reference.partial_rowwise_lamb
    return plain(kind, rule, {"exp_avg": "element", "exp_avg_sq": "row"}, **{**MOMENTS, **changes})


def lars(weight_decay=0.2):
    shared = {"lr": 0.1, "momentum": 0.7, "weight_decay": weight_decay}
    rule = functools.partial(reference.lars, **shared, eta=0.5)
    return Case(optim.LARS(**shared, trust_coefficient=0.5), rule, {"momentum": "element"})


def adadelta():
    states = {"square_avg": "element", "acc_delta": "element"}
    return plain(optim.Adadelta, reference.adadelta, states, **RATE, rho=0.7, weight_decay=0.2)


def rmsprop(rowwise=False, momentum=0.0, centered=False):
    states = {"square_avg": "row" if rowwise else "element"}
    if centered:
        states["grad_avg"] = "element"
    if momentum:
        states["momentum_buffer"] = "element"
    kind = optim.RowwiseRMSprop if rowwise else optim.RMSprop
    rule = reference.rowwise_rmsprop if rowwise else reference.rmsprop
    arguments = {**RATE, "alpha": 0.8, "weight_decay": 0.2}
    return plain(kind, rule, states, **arguments, momentum=momentum, centered=centered)


def rmsprop_ar():
    states = {"square_avg": "row", "prev_iter": "row"}
    arguments = {**RATE, "ema_beta": 0.8, "ar_alpha": 2.0, "min_shrinkage": 0.5}
    return plain(optim.RowwiseRMSpropAR, reference.rowwise_rmsprop_ar, states, **arguments)


def ftrl():
    states = {"sum": "element", "residual": "element"}
    arguments = {"lr": 0.5, "lr_power": -0.5, "l1": 0.8, "l2": 0.4, "beta": 0.5}
    return plain(optim.FTRL, reference.ftrl, states, **arguments, initial_accumulator_value=0.3)


_COUNTING = {"sum": "row", "prev_iter": "row", "row_counter": "row"}


def counter(decay, lr_mode, is_ratio, halflife, adjustment_iter=-1, every=3):
    ours, theirs = _decay(decay)
    threshold = 0.55 if is_ratio else 1.0
    optimizer = optim.CounterRowwiseAdagrad(
        **RATE,
        **ours,
        halflife=halflife,
        lr_mode=LR_MODES[lr_mode],
        adjustment_step=adjustment_iter,
        adjustment_bound=0.25 if halflife == -2 else 3.0,
        tail_threshold=threshold,
        tail_threshold_is_ratio=is_ratio,
        max_counter_every=every,
    )
    rule = functools.partial(
        reference.counter,
        **RATE,
        **theirs,
        halflife=halflife,
        lr_mode=lr_mode,
        adjustment_iter=adjustment_iter,
        adjustment_ub=optimizer.adjustment_bound,
        threshold=threshold,
        is_ratio=is_ratio,
    )
    return Case(optimizer, rule, _COUNTING, max_counter_every=every)


# Every mode once. Each entry but the first costs a build; test_modes.py has all combinations.
COUNTER_MODES = [
    (None, "equal", False),
    ("l2", "equal", False),
    ("l2", "increase", True),
    ("decoupled", "sgd", False),
    ("adagradw", "decrease", True),
]
HALFLIVES = [-2, -1, 0, 3]


def cowclip(decay, halflife, coefficient=0.3, lower_bound=0.5):
    ours, theirs = _decay(decay)
    shared = {**RATE, "halflife": halflife, "lower_bound": lower_bound}
    optimizer = optim.CowClipRowwiseAdagrad(**shared, **ours, weight_norm_coefficient=coefficient)
    rule = functools.partial(reference.cowclip, **shared, **theirs, coefficient=coefficient)
    return Case(optimizer, rule, _COUNTING)
