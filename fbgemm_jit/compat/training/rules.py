"""From FBGEMM's choice of optimizer to a native rule, its numbers and the names of its states."""

import dataclasses
import functools
from typing import Any, NamedTuple

from fbgemm_jit import optim
from fbgemm_jit.compat.configs.optimizer_types import OptimType
from fbgemm_jit.compat.configs.optimizers import WeightDecayMode
from fbgemm_jit.optim.counter import as_in_fbgemm
from fbgemm_jit.optim.rule import GIVEN_STEP, Node, Rule, Scope
from fbgemm_jit.optim.trace import trace

# The place of each among the hyperparameters that kernels read, after `max_gradient`.
LR_SLOT, STEP_SLOT = -2, -1


class OptimizerArgs(NamedTuple):
    """The split module's `optimizer_args`: all its optimizer's settings, by FBGEMM's names."""

    stochastic_rounding: bool
    gradient_clipping: bool
    max_gradient: float
    max_norm: float
    eps: float
    beta1: float
    beta2: float
    weight_decay: float
    # Under COUNTER and COWCLIP, a `CounterWeightDecayMode`.
    weight_decay_mode: int
    eta: float
    momentum: float
    counter_halflife: int
    adjustment_iter: int
    adjustment_ub: float
    learning_rate_mode: int
    grad_sum_decay: int
    tail_id_threshold: float
    is_tail_id_thresh_ratio: int
    total_hash_size: int
    weight_norm_coefficient: float
    lower_bound: float
    # The `WeightDecayMode`.
    regularization_mode: int
    use_rowwise_bias_correction: bool
    ar_alpha: float = 0.0
    ema_beta: float = 0.99
    min_shrinkage: float = 0.1


_PLAIN = {
    OptimType.EXACT_SGD: optim.SGD,
    OptimType.EXACT_ADAGRAD: optim.Adagrad,
    OptimType.LARS_SGD: optim.LARS,
    OptimType.LAMB: optim.LAMB,
    OptimType.PARTIAL_ROWWISE_ADAM: optim.PartialRowwiseAdam,
    OptimType.PARTIAL_ROWWISE_LAMB: optim.PartialRowwiseLAMB,
    OptimType.ROWWISE_RMSPROP_AR: optim.RowwiseRMSpropAR,
}
AVERAGING = OptimType.EMAINPLACE_ROWWISE_ADAGRAD, OptimType.ENSEMBLE_ROWWISE_ADAGRAD
_ROWWISE = OptimType.EXACT_ROWWISE_ADAGRAD, *AVERAGING
SUPPORTED = *_PLAIN, OptimType.ADAM, *_ROWWISE, OptimType.NONE

# FBGEMM's names for what the native optimizers call otherwise.
PREFIXES = {
    **dict.fromkeys(("sum", "momentum", "exp_avg", "square_avg"), "momentum1"),
    **dict.fromkeys(("exp_avg_sq", "sparse_ema"), "momentum2"),
    **{name: name for name in ("prev_iter", "row_counter")},
}
_ARGUMENTS = {
    "trust_coefficient": "eta",
    "halflife": "counter_halflife",
    "adjustment_step": "adjustment_iter",
    "adjustment_bound": "adjustment_ub",
    "tail_threshold": "tail_id_threshold",
}
_LR_MODES: dict[int, Any] = {-1: "equal", 0: "tail_increase", 1: "tail_decrease", 2: "counter_sgd"}


def built_in_rule(
    kind: OptimType, args: OptimizerArgs, start_step: int, lower_bound: float
) -> tuple[Rule, dict[str, float]]:
    """Gives the rule for one of FBGEMM's optimizers, and its numbers.

    The numbers bypass the native range checks, since FBGEMM has none.
    """
    optimizer, decays = _choose(kind, args)
    rule = _cached_rule(optimizer)
    # The module refreshes the largest counter itself, at the time of the lookup.
    values: dict[str, Any] = args._asdict() | {"start_step": start_step, "max_counter_every": 0}
    if rule.lookup_scale is not None:
        values["lower_bound"] = lower_bound
    if not decays:
        values["weight_decay"] = 0
    names = rule.hyperparameters[:LR_SLOT]
    return rule, {name: float(values[_ARGUMENTS.get(name, name)]) for name in names}


def own_rule(optimizer: optim.Optimizer) -> tuple[Rule, dict[str, float]]:
    """Traces a user's optimizer, and gives its rule for the split module, and its numbers."""
    rule, values = trace(optimizer)
    return _with_slots(rule, "given_step"), values


def reads_step(rule: Rule) -> bool:
    """Whether a rule of the split module depends on the step count."""
    slot = len(rule.hyperparameters) + STEP_SLOT
    steps = (Node(op, Scope.STEP, number=slot) for op in ("hyperparameter", "given_step"))
    return any(step in rule.nodes for step in steps)


def _choose(kind: OptimType, args: OptimizerArgs) -> tuple[optim.Optimizer, bool]:
    """Gives the native optimizer for FBGEMM's arguments, and whether `weight_decay` counts."""
    if kind in _PLAIN:
        return _PLAIN[kind](), True
    if kind is OptimType.ADAM:
        return optim.Adam(rowwise_bias_correction=bool(args.use_rowwise_bias_correction)), True
    mode = args.regularization_mode if kind is OptimType.EXACT_ROWWISE_ADAGRAD else None
    forms: dict[int, Any] = {1: "l2", 2: "decoupled"}
    if mode == WeightDecayMode.COUNTER:
        forms[3] = "adagradw"
    form, decays = forms.get(args.weight_decay_mode, "l2"), args.weight_decay_mode in forms
    max_norm = 1.0 if args.max_norm > 0 else None
    if mode == WeightDecayMode.DECOUPLE_GLOBAL:
        return optim.GlobalDecayRowwiseAdagrad(max_norm=max_norm), True
    if mode == WeightDecayMode.COWCLIP:
        return optim.CowClipRowwiseAdagrad(weight_decay_mode=form), decays
    if mode == WeightDecayMode.COUNTER:
        counter = optim.CounterRowwiseAdagrad(
            weight_decay_mode=form,
            lr_mode=_LR_MODES[args.learning_rate_mode],
            tail_threshold_is_ratio=bool(args.is_tail_id_thresh_ratio),
        )
        return counter, decays
    return optim.RowwiseAdagrad(weight_decay_mode=form, max_norm=max_norm), decays


@functools.cache
def _cached_rule(optimizer: optim.Optimizer) -> Rule:
    # Kernels take this step for any other number, so `prev_iter` holds what FBGEMM's would.
    return _with_slots(trace(as_in_fbgemm(optimizer))[0], "hyperparameter")


def _with_slots(rule: Rule, step_op: str) -> Rule:
    """Gives the rule with the learning rate and the step as its last hyperparameters.

    FBGEMM counts lookups and not updates, so the step has to be given.
    """
    names = (*(name for name in rule.hyperparameters if name != "lr"), "lr", GIVEN_STEP)

    def moved(node: Node) -> Node:
        if node.op == "step":
            return node._replace(op=step_op, number=len(names) + STEP_SLOT)
        if node.op == "hyperparameter":
            return node._replace(number=names.index(rule.hyperparameters[int(node.number)]))
        return node

    return dataclasses.replace(rule, hyperparameters=names, nodes=tuple(map(moved, rule.nodes)))
