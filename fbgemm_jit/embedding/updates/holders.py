"""Has the step of a torch optimizer that holds a module's anchor update that module's rows."""

import copy
import functools
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch._compile import _disable_dynamo
from torch.optim import Optimizer

from fbgemm_jit.embedding.updates.gradient import RowGradient
from fbgemm_jit.embedding.updates.pending import Pending
from fbgemm_jit.embedding.updates.updater import Updater, updaters_by_anchor
from fbgemm_jit.errors import InputError

Held = list[tuple[Updater, dict[str, Any]]]
# They refuse a dense gradient, or an empty one.
_TAKE_NO_GRADIENT = "SparseAdam", "Adafactor"
# Their step is one for the rows, though it need not look at the anchor.
_ALWAYS_STEP = "OptimizerView", "ZeroRedundancyOptimizer"
# In a parameter group, so that it is saved. Not every scheduler records the first rate.
_FIRST_RATE = "first_lr"
# What waits for the end of an optimizer's step, which may itself call `zero_grad`.
_in_step: "weakref.WeakKeyDictionary[Optimizer, dict[Updater, Pending]]" = (
    weakref.WeakKeyDictionary()
)
# Where an optimizer's list has an anchor in the place of a fused weight, until its step ends.
_swapped: "weakref.WeakKeyDictionary[Optimizer, list[tuple[list[Any], int, Updater]]]" = (
    weakref.WeakKeyDictionary()
)


def note_holder(
    original: Callable[..., None], optimizer: Optimizer, /, *args: Any, **kwargs: Any
) -> None:
    """Wraps the methods that give an optimizer its parameter groups."""
    original(optimizer, *args, **kwargs)
    for updater, group in _held_by(optimizer):
        updater.settings["is_held"] = True
        if updater.settings["follows_schedule"] and group.get("lr") is not None:
            group.setdefault(_FIRST_RATE, float(group["lr"]))


def before_step(optimizer: Optimizer, *_: object) -> None:
    """Puts our work after the optimizer's own hooks, which may clip."""
    hooks: Any = optimizer._optimizer_step_pre_hooks
    if -1 in hooks or _held_by(optimizer):
        hooks[-1] = _after_own_hooks
        hooks.move_to_end(-1)


@_disable_dynamo
def _after_own_hooks(optimizer: Optimizer, args: Any, kwargs: dict[str, Any]) -> Any:
    """Readies the tables for a step, or has that follow the step's closure."""
    held = [
        (u, group)
        for u, group in _held_by(optimizer)
        if u.pending or (u.mode != "backward" and u.shown.requires_grad)
    ]
    if held and isinstance(optimizer, torch.optim.LBFGS):
        raise _several_evaluations(optimizer)
    for updater, _ in held:
        updater.settings["is_held"] = True
    closure, calls = args[1] if args[1:] else kwargs.get("closure"), list[Any]()
    if not (held and callable(closure)):
        _make_ready(optimizer, held)
        return None

    def evaluate() -> Any:
        if calls:
            raise _several_evaluations(optimizer)
        calls.append(closure())
        _make_ready(optimizer, held)
        return calls[0]

    if args[1:]:
        return (args[0], evaluate, *args[2:]), kwargs
    return args, kwargs | {"closure": evaluate}


def _make_ready(optimizer: Optimizer, held: Held) -> None:
    """Readies the tables' gradients for a step, before the optimizer looks at them."""
    # Any other may yet clip or skip, so the rows wait for the end of its step.
    is_torchs = type(optimizer).step.__module__.startswith("torch.optim.")
    takes_none = _is_one_of(optimizer, _TAKE_NO_GRADIENT)
    for updater, group in held:
        updater.check_step()
        is_weight = updater.shown is not updater.anchor
        if is_weight and (is_torchs or takes_none or _is_one_of(optimizer, _ALWAYS_STEP)):
            if pending := updater.pending:
                # A copy, since the user may have kept the gradient.
                _apply(optimizer, updater, group, copy.copy(pending))
            updater.shown.grad = updater.anchor.grad = None  # so that it leaves the rows alone
            _drop_row_states(optimizer, updater)
        elif is_weight and _is_wrapper(optimizer):
            continue  # the optimizer inside it has the same weight
        elif is_torchs or takes_none:
            has_gradient, anchor = updater.anchor.grad is not None, updater.anchor
            if pending := updater.pending:
                _apply(optimizer, updater, group, pending)
            # So that it has a state for the anchor, as torch.distributed.checkpoint expects.
            is_first = has_gradient and not takes_none and anchor not in optimizer.state
            anchor.grad = anchor.new_empty(0) if is_first else None
        elif pending := updater.pending:
            pending.is_hidden, pending.was_read = True, False
            _in_step.setdefault(optimizer, {})[updater] = pending
            if is_weight:
                _swap_in_anchor(optimizer, updater, group["params"], pending)


def _swap_in_anchor(
    optimizer: Optimizer, updater: Updater, parameters: list[Any], pending: Pending
) -> None:
    """Keeps the rows from an optimizer that we do not know, which would decay them."""
    updater.anchor.grad = RowGradient.of(pending, updater.anchor)
    for place, parameter in enumerate(parameters):
        if parameter is updater.shown:
            _swapped.setdefault(optimizer, []).append((parameters, place, updater))
            parameters[place] = updater.anchor
            # It may have made its states in advance.
            optimizer.state[updater.anchor] = {
                name: each.new_empty(0) if _is_for_rows(each, parameter) else each
                for name, each in optimizer.state.pop(parameter, {}).items()
            }


def drop_first_states(
    original: Callable[..., None], optimizer: Optimizer, /, *args: Any, **kwargs: Any
) -> None:
    """Wraps the constructor of Adagrad, which makes its states at once."""
    original(optimizer, *args, **kwargs)
    for updater, _ in _held_by(optimizer):
        if updater.shown is not updater.anchor:
            _drop_row_states(optimizer, updater)


def _drop_row_states(optimizer: Optimizer, updater: Updater) -> None:
    """Deletes an optimizer's states for fused rows.

    It leaves an entry, which torch.distributed.checkpoint expects for each parameter.
    """
    state = optimizer.state[updater.shown]
    for name in [name for name, each in state.items() if _is_for_rows(each, updater.shown)]:
        del state[name]


def _is_for_rows(state: object, weight: torch.Tensor) -> bool:
    """Whether an optimizer's state has an entry for each row of a weight."""
    return isinstance(state, torch.Tensor) and state.dim() > 0 and len(state) == len(weight)


def _is_wrapper(optimizer: Optimizer) -> bool:
    """Whether an optimizer has another inside it."""
    return any(isinstance(each, Optimizer) for each in vars(optimizer).values())


def after_step(optimizer: Optimizer, *_: object) -> None:
    """Applies what waited for the end of an unknown optimizer's step, and restores its list."""
    hidden = _in_step.pop(optimizer, {})
    for parameters, place, updater in _swapped.pop(optimizer, ()):
        parameters[place], updater.anchor.grad = updater.shown, None
        optimizer.state[updater.shown] = optimizer.state.pop(updater.anchor, {})
    for updater, group in _held_by(optimizer):
        if pending := hidden.get(updater):
            pending.is_hidden = False
            # A wrapper leaves the step to the optimizer inside it, which has not taken it.
            has_stepped = pending.was_read and not _is_wrapper(optimizer)
            if has_stepped or _is_one_of(optimizer, _ALWAYS_STEP):
                _apply(optimizer, updater, group, pending)
        if not (updater.pending and updater.pending.uses):
            updater.show(None)


def _apply(optimizer: Optimizer, updater: Updater, group: dict[str, Any], pending: Pending) -> None:
    """Updates one module's rows, with the optimizer's scale, direction and schedule."""
    # A GradScaler leaves these on an optimizer that unscales and skips by itself.
    scale, found_inf = (getattr(optimizer, name, None) for name in ("grad_scale", "found_inf"))
    if isinstance(scale, torch.Tensor):
        pending.scale(scale.double().reciprocal())
    if group.get("maximize"):
        pending.scale(-1.0)
    rate_factor = None
    if updater.settings["follows_schedule"] and not _is_one_of(optimizer, ("OptimizerView",)):
        first = group.setdefault(_FIRST_RATE, float(group.get("lr") or 0))
        base = group.get("max_lr", group.get("initial_lr", first))
        if not isinstance(base, torch.Tensor) and not base:
            raise InputError("follow_schedule=True needs an optimizer with a rate that is not 0")
        rate_factor = group["lr"] / base
    updater.was_stepped = True
    updater.apply(pending, found_inf if isinstance(found_inf, torch.Tensor) else None, rate_factor)


def _held_by(optimizer: Optimizer) -> Held:
    """Gives each updater whose anchor the optimizer has, with the anchor's parameter group."""
    by_anchor = updaters_by_anchor()
    return [
        (by_anchor[key], group)
        for group in (getattr(optimizer, "param_groups", ()) if by_anchor else ())
        for key in filter(by_anchor.__contains__, map(id, group["params"]))
    ]


def _is_one_of(optimizer: Optimizer, names: tuple[str, ...]) -> bool:
    """Whether an optimizer is of one of these classes.

    It goes by name, since some of these classes are not in every torch, or are slow to import.
    """
    return not _class_names(type(optimizer)).isdisjoint(names)  # type: ignore[arg-type]


@functools.lru_cache(64)
def _class_names(kind: type) -> frozenset[str]:
    return frozenset(each.__name__ for each in kind.__mro__)


def _several_evaluations(optimizer: Optimizer) -> InputError:
    """Makes the error for an optimizer that calls its closure more than once."""
    return InputError(
        f"{type(optimizer).__name__} evaluates the loss several times in a step, which fused "
        "tables cannot follow; make them with optimizer=None, or freeze them"
    )
