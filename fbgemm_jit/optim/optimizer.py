"""What the author of a fused optimizer works with."""

import dataclasses
import math
import numbers
from typing import ClassVar, Literal, get_args, get_origin

from fbgemm_jit.errors import InputError, TraceError
from fbgemm_jit.optim.rule import MAX_STATES, Scope, StateKind
from fbgemm_jit.optim.value import Value, as_value, per_element

# The built-in optimizers' arguments that lie in [0, limit).
_LIMITS = {
    **dict.fromkeys(("beta1", "beta2", "alpha", "rho", "ema_beta"), 1),
    **dict.fromkeys(("lr", "eps", "weight_decay", "momentum", "max_norm", "lower_bound"), math.inf),
    **dict.fromkeys(("trust_coefficient", "weight_norm_coefficient"), math.inf),
    **dict.fromkeys(("ar_alpha", "min_shrinkage"), math.inf),
    **dict.fromkeys(("l1", "l2", "beta", "initial_accumulator_value"), math.inf),
}


@dataclasses.dataclass
class _Declared:
    kind: StateKind
    stored: Value
    assigned: Value | None = None
    source: int = -1


class State:
    """The optimizer's state for the row that is being updated. Every state starts at zero."""

    def __init__(self) -> None:
        self._declared: dict[str, _Declared] = {}

    @property
    def step(self) -> Value:
        """The number of this update, from 1. All tables of a module share it."""
        return Value("step", Scope.STEP)

    def per_element(self, name: str) -> Value:
        """Declares a state of the row's shape, and gives its value."""
        return self._declare(name, "element", Scope.ELEMENT)

    def per_row(self, name: str) -> Value:
        """Declares a state of one number for each row, and gives its value."""
        return self._declare(name, "row", Scope.ROW)

    def largest(self, name: str, every: Value | float) -> Value:
        """The largest value of a per-row state in any table, as last measured.

        It is measured before each update whose number is a multiple of `every`.
        """
        if name not in self._declared or self._declared[name].kind != "row":
            raise TraceError(f"declare {name!r} with state.per_row before asking for its largest")
        if any(declared.kind == "shared" for declared in self._declared.values()):
            raise TraceError("an optimizer can call state.largest only once")
        period = as_value(every)
        if period._scope != Scope.STEP:
            raise TraceError("`every` cannot depend on the row")
        value = self._declare(f"largest_{name}", "shared", Scope.STEP)
        declared = self._declared[f"largest_{name}"]
        declared.assigned = (period > 0) & (self.step % period == 0)
        declared.source = list(self._declared).index(name)
        return value

    def __getitem__(self, name: str) -> Value:
        """A declared state's latest value."""
        declared = self._find(name)
        is_new = declared.assigned is not None and declared.kind != "shared"
        return as_value(declared.assigned if is_new else declared.stored)

    def __setitem__(self, name: str, value: Value | float) -> None:
        declared, value = self._find(name), as_value(value)
        if declared.kind == "shared":
            raise TraceError(f"{name!r} is kept by state.largest, and cannot be assigned")
        if declared.kind == "row" and value._scope == Scope.ELEMENT:
            raise TraceError(
                f"{name!r} holds one number per row, but this value has one per element; "
                "reduce it with .mean(), .sum(), .norm() or .max()"
            )
        declared.assigned = per_element(value) if declared.kind == "element" else value

    def _find(self, name: str) -> _Declared:
        if name not in self._declared:
            raise TraceError(f"declare {name!r} first, with state.per_element or state.per_row")
        return self._declared[name]

    def _declare(self, name: str, kind: StateKind, scope: Scope) -> Value:
        if not (isinstance(name, str) and name.isidentifier()):
            raise TraceError(f"a state's name must be a Python identifier, not {name!r}")
        if name not in self._declared:
            if len(self._declared) == MAX_STATES:
                raise TraceError(f"an optimizer can have at most {MAX_STATES} states")
            stored = Value("state", scope, number=len(self._declared))
            self._declared[name] = _Declared(kind, stored)
        if self._declared[name].kind != kind:
            raise TraceError(f"{name!r} is already declared as another kind of state")
        return self[name]


class Optimizer:
    """The base of fused optimizers. Subclass it as a dataclass, and write `update`.

    Fields that hold numbers are hyperparameters: they reach `update` as `Value`s, and can change
    between steps at no cost. Fields that hold a string, a bool or None choose the code.
    """

    # Whether `update` runs once for each use of a row, in the batch's order, with that use's
    # gradient. Otherwise it runs once for each distinct row, with the sum.
    per_occurrence: ClassVar[bool] = False

    def update(self, weight: Value, grad: Value, state: State) -> Value:
        """Returns the new row, and assigns the new states to `state`."""
        raise NotImplementedError(f"{type(self).__name__} must define update(weight, grad, state)")

    def lookup_scale(self, state: State) -> Value | None:
        """A factor on each row that a lookup reads, for decay that is applied lazily."""
        return None

    def _constant_fields(self) -> tuple[str, ...]:
        """Names the fields whose numbers are built into the kernel, and so are fixed."""
        return ()


@dataclasses.dataclass(frozen=True)
class BuiltIn(Optimizer):
    """Checks each argument against its annotation and range. Only `lr` is positional."""

    lr: float = 0.01

    def __post_init__(self) -> None:
        for field in dataclasses.fields(self):
            name, value = field.name, getattr(self, field.name)
            if field.type is bool or get_origin(field.type) is Literal:
                choices = get_args(field.type) or (False, True)
                if not any(isinstance(value, type(c)) and value == c for c in choices):
                    listed = ", ".join(map(repr, choices))
                    raise InputError(f"{name} must be one of {listed}, not {value!r}")
            elif field.type in (float, int) or (field.type == float | None and value is not None):
                check_range(name, value)


def check_range(name: str, value: object) -> None:
    """Checks an argument of a built-in optimizer."""
    number = checked_hyperparameter(name, value)
    if name in _LIMITS and not 0 <= number < _LIMITS[name]:
        raise InputError(f"{name} must lie in [0, {_LIMITS[name]}), not {value!r}")


def checked_hyperparameter(name: str, value: object) -> float:
    """Gives a hyperparameter as a float, and refuses NaN and anything but a number."""
    if not isinstance(value, numbers.Real) or isinstance(value, bool) or math.isnan(value):
        raise InputError(f"the hyperparameter {name} must be a number, not {value!r}")
    return float(value)
