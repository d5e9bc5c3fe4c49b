"""Checks what is assigned or loaded into a training module, as its constructor would have."""

import dataclasses
import math
import sys
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import torch
from torch import Tensor

from fbgemm_jit import optim
from fbgemm_jit.errors import InputError
from fbgemm_jit.optim.optimizer import check_range, checked_hyperparameter
from fbgemm_jit.optim.rule import Rule

_REMEDY = "cast only 'weights' to shrink a checkpoint, or take this one's rows with warm_start"


def as_stored(number: float) -> float:
    """Gives a hyperparameter in the form in which it is stored.

    An infinity is stored as the largest float, since an average would make it NaN.
    """
    return math.copysign(sys.float_info.max, number) if math.isinf(as_read(number)) else number


def as_read(stored: float) -> float:
    """Gives the number that a stored hyperparameter stands for.

    It matches `hyperparameter` in csrc/common/rule_math.h.
    """
    return stored * math.inf if abs(stored) > 1e300 else stored


def checked_number(name: str, value: object, is_built_in: bool = False) -> float:
    """Checks a hyperparameter, against its range too if the optimizer is built in."""
    value = value.item() if isinstance(value, Tensor) and value.numel() == 1 else value
    if name == "max_gradient" and value is None:
        return math.inf
    number = as_read(checked_hyperparameter(name, value))
    if name == "max_gradient" and number <= 0:
        raise InputError(f"max_gradient must be positive, not {value!r}")
    if is_built_in:
        check_range(name, number)
    return number


def has_built_in_checks(optimizer: object) -> bool:
    """Whether an optimizer checks its arguments as the built-in ones do, and in no other way."""
    check = getattr(optimizer, "__post_init__", None)
    return check is not None and check.__module__.startswith(optim.__name__)


def is_built_in(rule: Rule | None) -> bool:
    """Guesses whether a rule is built in, for a pickle of release 0.1, which does not say."""
    kind: Any = rule and rule.name in optim.__all__ and getattr(optim, rule.name)
    return has_built_in_checks(kind) and set(rule.hyperparameters) <= {*kind.__dataclass_fields__}  # type: ignore[union-attr]


def derived_numbers(optimizer: Any, names: Iterable[str]) -> tuple[str, ...]:
    """Names the hyperparameters that `__post_init__` has made, and that are no arguments."""
    if not (dataclasses.is_dataclass(optimizer) and hasattr(optimizer, "__post_init__")):
        return ()
    if has_built_in_checks(optimizer):
        return ()
    arguments = {field.name for field in dataclasses.fields(optimizer) if field.init}
    return tuple(name for name in names if name not in arguments)


def own_constructor(optimizer: Any) -> Callable[[Mapping[str, float]], Any] | None:
    """Gives a function that makes a user's optimizer again from other numbers, to check them."""
    if has_built_in_checks(optimizer) or not hasattr(optimizer, "__post_init__"):
        return None
    try:
        template = dataclasses.replace(optimizer)
        first = {
            f.name: getattr(optimizer, f.name) for f in dataclasses.fields(optimizer) if f.init
        }
    except Exception:  # it takes other arguments than its fields
        return None
    if vars(template) != vars(optimizer):  # or it changes them
        return None

    def construct(numbers: Mapping[str, float]) -> Any:
        arguments = {
            name: int(number) if type(first[name]) is int and number.is_integer() else number
            for name, number in numbers.items()
            if name in first
        }
        try:
            return dataclasses.replace(template, **arguments)
        except Exception as error:
            raise InputError(f"{type(template).__name__} refuses {arguments}: {error}") from error

    return construct


def check_counter(name: str, tensor: Tensor) -> None:
    """Checks the step or the seed."""
    number = tensor.item() if tensor.numel() == 1 and not tensor.is_complex() else math.nan
    limit = 2 / torch.finfo(tensor.dtype).eps if tensor.is_floating_point() else 2**63
    if not 0 <= number < limit or number % 1:
        raise InputError(
            f"{name} must be an int64 from 0 to 2**63 - 1, not {number} in {tensor.dtype}"
        )


def halved_to(
    saved: Mapping[str, Tensor], own: Mapping[str, float], states: Iterable[Tensor]
) -> torch.dtype | None:
    """Tells whether a checkpoint's hyperparameters or states have been cast, and to what.

    Loaders cast each entry back to the module's dtype, so there only the values show it.
    """
    for tensor in (*saved.values(), *(state for state in states if state.numel())):
        if tensor.is_floating_point() and tensor.itemsize < 4:
            return tensor.dtype
    pairs = [(own[name], tensor.item()) for name, tensor in saved.items()]
    for dtype in (torch.float16, torch.bfloat16):
        if all(_cast(given, dtype) == given for _, given in pairs) and any(
            ours != given == _cast(ours, dtype) for ours, given in pairs
        ):
            return dtype
    return None


def before_any_cast(
    saved: Mapping[str, Tensor], own: Mapping[str, float], states: Mapping[str, Tensor]
) -> dict[str, float]:
    """Gives a checkpoint's hyperparameters. If a cast rounded them, `own` must tell from what."""
    given = {name: tensor.item() for name, tensor in saved.items()}
    halved = halved_to(saved, own, states.values())
    if halved and states:
        raise InputError(
            f"the checkpoint was cast to {halved}, which spoils {', '.join(states)}; {_REMEDY}"
        )
    for name, tensor in saved.items():
        dtype = halved or tensor.dtype
        if dtype.is_floating_point and _cast(own[name], dtype) == given[name]:
            given[name] = own[name]
        elif halved:
            raise InputError(
                f"the checkpoint was cast to {halved}, which has rounded {name} to {given[name]}; "
                f"give the constructor its true value, or {_REMEDY}"
            )
    return given


def _cast(number: float, dtype: torch.dtype) -> float:
    """Rounds a number to a dtype."""
    return float(torch.tensor(number, dtype=torch.float64, device="cpu").to(dtype))


def check_not_averaged(rule: Rule | None, entries: Mapping[str, Any]) -> None:
    """Refuses an average of checkpoints under global decay.

    An average of two steps in global decay's state would decay a row by the wrong factor.
    """
    steps = entries.get("state_prev_iter")
    if not (rule and rule.name == "GlobalDecayRowwiseAdagrad" and isinstance(steps, Tensor)):
        return
    if any(part.frac().any() for part in steps.reshape(-1).split(1 << 22)):
        raise InputError(
            "the checkpoint's state_prev_iter is not of whole steps, as after an average, which "
            "does not suit rows that owe decay; average the model with torch's AveragedModel"
        )
