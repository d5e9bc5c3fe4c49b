"""Runs an optimizer's Python once, on symbolic values, and records the rule that it computes."""

import copy
import dataclasses
import inspect
import linecache
import numbers
import sys
import traceback
from collections.abc import Callable
from typing import Any

from fbgemm_jit.errors import InputError, TraceError
from fbgemm_jit.optim.optimizer import Optimizer, State, checked_hyperparameter
from fbgemm_jit.optim.rule import Rule, Scope, StateSlot
from fbgemm_jit.optim.value import Graph, Value, as_value

# An error is reported at the last line that lies outside these.
_LIBRARIES = {"fbgemm_jit", "torch", "numpy", *sys.stdlib_module_names}


def trace(optimizer: Optimizer) -> tuple[Rule, dict[str, float]]:
    """Gives the optimizer's rule, and the values of its hyperparameters."""
    if not isinstance(optimizer, Optimizer):
        raise InputError(
            "optimizer must be an instance of a fbgemm_jit.optim class, such as "
            f"fbgemm_jit.optim.SGD(lr=0.1), or None; got {optimizer!r}"
        )
    hyperparameters = _hyperparameters(optimizer)
    symbolic = copy.copy(optimizer)
    for position, name in enumerate(hyperparameters):
        object.__setattr__(symbolic, name, Value("hyperparameter", Scope.STEP, number=position))

    state = State()
    scale = _run(symbolic, "lookup_scale", _check_lookup_scale, state)
    arguments = Value("weight", Scope.ELEMENT), Value("gradient", Scope.ELEMENT), state
    weight = _run(symbolic, "update", _check_update, *arguments)

    graph = Graph()
    states = tuple(
        StateSlot(name, declared.kind, graph.add(as_value(declared.assigned)), declared.source)
        for name, declared in state._declared.items()
    )
    weight_node = graph.add(as_value(weight))
    scale_node = None if scale is None else graph.add(as_value(scale))
    rule = Rule(
        name=type(optimizer).__name__,
        hyperparameters=tuple(hyperparameters),
        nodes=tuple(graph.positions),
        weight=weight_node,
        states=states,
        lookup_scale=scale_node,
        per_occurrence=bool(optimizer.per_occurrence),
        options=_options(optimizer, hyperparameters),
    )
    return rule, hyperparameters


def _fields(optimizer: Any) -> dict[str, object]:
    declared = dataclasses.fields(optimizer) if dataclasses.is_dataclass(optimizer) else ()
    return {**{f.name: getattr(optimizer, f.name) for f in declared}, **vars(optimizer)}


def _options(optimizer: Any, hyperparameters: dict[str, float]) -> str:
    """Spells the optimizer's choices of code as text.

    Defaults are left out, so that a rule can gain an option and keep its checkpoints.
    """
    declared = dataclasses.fields(optimizer) if dataclasses.is_dataclass(optimizer) else ()
    defaults = {field.name: field.default for field in declared}
    return ", ".join(
        f"{name}={float(value) if isinstance(value, numbers.Real) else value}"
        for name, value in sorted(_fields(optimizer).items())
        if name not in hyperparameters and value != defaults.get(name)
    )


def _hyperparameters(optimizer: Optimizer) -> dict[str, float]:
    """Gives an optimizer's fields that hold numbers, and refuses those that cannot be traced."""
    values, fields = {}, _fields(optimizer)
    for kind in type(optimizer).__mro__:
        for name, annotation in inspect.get_annotations(kind).items():
            is_number = type(getattr(optimizer, name, None)) in (int, float)
            if is_number and name not in fields and "ClassVar" not in str(annotation):
                raise TraceError(
                    f"{kind.__name__}.{name} would be built in as a constant; decorate the class "
                    "with @dataclass to make it a hyperparameter, or annotate it as a ClassVar"
                )
    for name, value in fields.items():
        if value is None or isinstance(value, str | bool) or name in optimizer._constant_fields():
            continue
        if not isinstance(value, numbers.Real):
            raise InputError(
                f"{type(optimizer).__name__}.{name} must be a number, a string, a bool or None, "
                f"not {value!r}"
            )
        values[name] = checked_hyperparameter(name, value)
    return values


def _check_lookup_scale(result: object, state: State) -> None:
    if result is not None and as_value(result)._scope == Scope.ELEMENT:
        raise TraceError("it must return one number per row, not one per element")
    if any(d.assigned is not None for d in state._declared.values()):
        raise TraceError("a lookup cannot change the state, or call state.largest")
    if any(d.kind == "element" for d in state._declared.values()):
        raise TraceError("a lookup cannot read a per-element state")


def _check_update(result: object, state: State) -> None:
    if result is None:
        raise TraceError("it must return the new row")
    as_value(result)
    for name, declared in state._declared.items():
        if declared.assigned is None:
            raise TraceError(f"the state {name!r} never changes; assign state[{name!r}] = ...")


def _run(
    optimizer: Optimizer, method_name: str, check: Callable[[object, State], None], *arguments: Any
) -> object:
    """Calls a method, and reports any failure at the author's own line."""
    method, fields = getattr(optimizer, method_name), _fields(optimizer)
    try:
        result = method(*arguments)
        check(result, arguments[-1])
        for name, value in _fields(optimizer).items():
            if value is not fields.get(name):
                raise TraceError(f"it runs only once, so it cannot keep self.{name}; use `state`")
    except Exception as error:
        code = inspect.unwrap(method).__code__
        places = [(code.co_filename, code.co_firstlineno)]
        for frame, line in traceback.walk_tb(error.__traceback__):
            package = frame.f_globals.get("__name__", "").partition(".")[0]
            if package not in _LIBRARIES:
                places.append((frame.f_code.co_filename, line))
        path, line = places[-1]
        raise TraceError(
            f"cannot fuse {type(optimizer).__name__}.{method_name}: {error}\n"
            f'  File "{path}", line {line}\n    {linecache.getline(path, line).strip()}'
        ) from error
    return result
