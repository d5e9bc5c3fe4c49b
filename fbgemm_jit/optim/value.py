"""The symbolic numbers that an optimizer computes with while it is traced."""

from __future__ import annotations

import inspect
import numbers
from collections.abc import Callable
from typing import Any, NoReturn

from fbgemm_jit.errors import TraceError
from fbgemm_jit.optim.rule import Node, Scope


def _binary(op: str) -> Callable[[Value, Value | float], Value]:
    return lambda left, right: apply(op, left, right)


def _reflected(op: str) -> Callable[[Value, Value | float], Value]:
    return lambda right, left: apply(op, left, right)


class Value:
    """A number that is known only in the kernel: one per step, one per row, or one per element.

    It follows `torch.Tensor` where it can, and `torch.NAME(value, ...)` calls the method NAME.
    Comparisons give 1 or 0. A value never changes: `x += y` makes a new one.
    """

    __slots__ = ("_inputs", "_number", "_op", "_scope")
    # NumPy's scalars then leave arithmetic to this class.
    __array_ufunc__ = None

    def __init__(
        self, op: str, scope: Scope, inputs: tuple[Value, ...] = (), number: float = 0
    ) -> None:
        self._op, self._scope, self._inputs, self._number = op, scope, inputs, number

    __add__, __radd__ = _binary("add"), _reflected("add")
    __sub__, __rsub__ = _binary("sub"), _reflected("sub")
    __mul__, __rmul__ = _binary("mul"), _reflected("mul")
    __truediv__, __rtruediv__ = _binary("div"), _reflected("div")
    __rpow__ = _reflected("pow")
    __lt__, __gt__ = _binary("lt"), _reflected("lt")
    __le__, __ge__ = _binary("le"), _reflected("le")
    __eq__, __ne__ = _binary("eq"), _binary("ne")  # type: ignore[assignment]

    def __neg__(self) -> Value:
        return apply("neg", self)

    def abs(self) -> Value:
        """The magnitude."""
        return apply("abs", self)

    __abs__ = abs

    def sign(self) -> Value:
        """1 for a positive value, -1 for a negative one, and 0 for zero."""
        return apply("sign", self)

    def floor(self) -> Value:
        """The greatest whole number that is not above this value."""
        return apply("floor", self)

    def sqrt(self) -> Value:
        """The square root."""
        return apply("sqrt", self)

    def cbrt(self) -> Value:
        """The cube root, which is negative for a negative value."""
        return apply("cbrt", self)

    def exp(self) -> Value:
        """e to the power of this value."""
        return apply("exp", self)

    def log(self) -> Value:
        """The natural logarithm."""
        return apply("log", self)

    def tanh(self) -> Value:
        """The hyperbolic tangent."""
        return apply("tanh", self)

    def maximum(self, other: Value | float) -> Value:
        """The greater of this value and `other`."""
        return apply("maximum", self, other)

    def minimum(self, other: Value | float) -> Value:
        """The lesser of this value and `other`."""
        return apply("minimum", self, other)

    def pow(self, exponent: Value | float) -> Value:
        """This value to the power of `exponent`."""
        # The general power is a library call for each element.
        quick = {2: self.square(), 3: self.square() * self, 0.5: self.sqrt(), -0.5: self.rsqrt()}
        if isinstance(exponent, int | float) and exponent in quick:
            return quick[exponent]
        return apply("pow", self, exponent)

    __pow__ = pow

    def __mod__(self, divisor: Value | float) -> Value:
        return self - (self / divisor).floor() * divisor

    def __and__(self, other: Value | bool) -> Value:
        return apply("ne", self, 0) * apply("ne", other, 0)

    def __or__(self, other: Value | bool) -> Value:
        return ~(~self & apply("eq", other, 0))

    __rand__, __ror__ = __and__, __or__

    def __invert__(self) -> Value:
        return apply("eq", self, 0)

    def square(self) -> Value:
        """This value times itself."""
        return self * self

    def rsqrt(self) -> Value:
        """The reciprocal of the square root."""
        return 1 / self.sqrt()

    def clamp(self, min: Value | float | None = None, max: Value | float | None = None) -> Value:
        """This value, raised to `min` and lowered to `max` where those are given."""
        raised = self if min is None else self.maximum(min)
        return raised if max is None else raised.minimum(max)

    def where(self, condition: Value | bool, other: Value | float) -> Value:
        """This value where `condition` holds, and `other` elsewhere."""
        return apply("where", condition, self, other)

    def sum(self) -> Value:
        """The sum over the row."""
        return self._fold("sum")

    def mean(self) -> Value:
        """The mean over the row."""
        return self.sum() / Value("dim", Scope.ROW) if self._scope == Scope.ELEMENT else self

    def norm(self) -> Value:
        """The L2 norm of the row."""
        return self.square().sum().sqrt()

    def max(self) -> Value:
        """The largest element of the row."""
        return self._fold("max")

    def min(self) -> Value:
        """The least element of the row."""
        return -(-self).max()

    def _fold(self, op: str) -> Value:
        return Value(op, Scope.ROW, (self,)) if self._scope == Scope.ELEMENT else self

    @classmethod
    def __torch_function__(
        cls, function: Any, _: object, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Value:
        name, kwargs = function.__name__, kwargs or {}
        if name == "where":
            return where(*args, **kwargs)
        if name == "norm" and inspect.isfunction(function):  # torch.norm passes on its defaults
            declared = inspect.signature(function).parameters
            kwargs = {key: v for key, v in kwargs.items() if v is not declared[key].default}
        result: Value = getattr(as_value(args[0]), name)(*args[1:], **kwargs)
        return result

    def __getattr__(self, name: str) -> NoReturn:
        known = ", ".join(method for method in dir(Value) if not method.startswith("_"))
        raise AttributeError(f"a fused optimizer cannot use {name!r}; it has {known}")

    def __bool__(self) -> NoReturn:
        raise TraceError(
            "this value is known only in the kernel, so `if`, `and`, `or`, `min` and `max` cannot "
            "test it; use torch.where, `&`, `|`, .minimum or .maximum"
        )

    def __float__(self) -> NoReturn:
        raise TraceError(
            "this value is known only in the kernel, so it cannot become a Python number; "
            "use its own methods, such as (x).sqrt() for math.sqrt(x)"
        )

    __int__ = __index__ = __float__

    def __array__(self, *_: object, **__: object) -> NoReturn:
        # Or NumPy would take a row for one object, and np.dot would multiply by elements.
        raise TraceError("NumPy cannot compute with this value; use its own methods")

    def __getitem__(self, *_: object) -> NoReturn:
        raise TraceError("a row cannot be indexed or looped over; work on all its elements at once")

    __setitem__ = __len__ = __iter__ = __getitem__


def as_value(operand: object) -> Value:
    """Gives a value or a plain number as a `Value`."""
    if isinstance(operand, Value):
        return operand
    if isinstance(operand, numbers.Real):
        return Value("constant", Scope.STEP, number=float(operand))
    raise TraceError(
        f"a fused optimizer computes with its arguments and plain numbers, "
        f"not with a {type(operand).__name__}"
    )


def apply(op: str, *operands: object) -> Value:
    """Gives the symbolic result of an operation."""
    inputs = tuple(map(as_value, operands))
    return Value(op, max(value._scope for value in inputs), inputs)


def per_element(value: Value) -> Value:
    """The same number in each element, so that a sum over the row counts them all."""
    return value if value._scope == Scope.ELEMENT else Value("spread", Scope.ELEMENT, (value,))


def where(condition: Value | bool, input: Value | float, other: Value | float) -> Value:
    """Gives `input` where `condition` holds, and `other` elsewhere."""
    return apply("where", condition, input, other)


class Graph:
    """Lists values in the order of their use, each distinct expression once."""

    def __init__(self) -> None:
        self.positions: dict[Node, int] = {}
        self._seen: dict[int, tuple[Value, int]] = {}

    def add(self, value: Value) -> int:
        """Lists a value after its inputs, unless it is listed, and gives its position."""
        if id(value) not in self._seen:
            inputs = tuple(map(self.add, value._inputs))
            node = Node(value._op, int(value._scope), inputs, value._number)
            self._seen[id(value)] = value, self.positions.setdefault(node, len(self.positions))
        return self._seen[id(value)][1]
