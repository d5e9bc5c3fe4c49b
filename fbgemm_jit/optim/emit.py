"""Prints a rule as one C++ struct, for any backend. Only numbers and our own spellings reach it.

Values per step are computed once, in double. Values per element are computed again in each pass
over the row that needs them, so a rule needs no temporary row.
"""

import math
import textwrap
from collections.abc import Iterable

from fbgemm_jit.optim.rule import Rule, Scope

_OPERATORS = {
    "add": "{} + {}",
    "sub": "{} - {}",
    "mul": "{} * {}",
    "div": "{} / {}",
    "neg": "-{}",
    "spread": "{}",
}
# Defined in csrc/common/rule_math.h.
_FUNCTIONS = {
    name: f"m::{name}"
    for name in (
        *("abs", "sign", "floor", "sqrt", "cbrt", "exp", "log", "tanh", "pow"),
        *("lt", "le", "eq", "ne", "where", "maximum", "minimum"),
    )
}
_FOLDS = {"sum": "m::Sum", "max": "m::Max"}
_LEAVES = {
    ("step", Scope.STEP): "step",
    ("hyperparameter", Scope.STEP): "hyperparameters[{}]",
    ("state", Scope.STEP): "double(*states[{}])",
    ("dim", Scope.ROW): "row.dim()",
    ("state", Scope.ROW): "row.row_state({})",
    ("weight", Scope.ELEMENT): "row.weight(at)",
    ("gradient", Scope.ELEMENT): "row.gradient(at)",
    ("state", Scope.ELEMENT): "row.element_state({}, at)",
}
# Every rule has the same members and parameters, of which a rule and a kernel use only some.
_OPTIONAL = "[[maybe_unused]]"
_STEP_PARAMETERS = f"{_OPTIONAL} const double* hyperparameters, {_OPTIONAL} double step"
_ROW_FUNCTION = "template <class Row>\nstatic FJ_INLINE {}({_} const Step& s, {_} {} row)"


def emit(rule: Rule) -> str:
    printer = _Printer(rule)
    members = [*_constants(rule), printer.update(), printer.lookup_scale()]
    # Last, since the functions above decide which values per step are needed.
    members[:0] = [printer.step_struct(), printer.prepare(), printer.is_refresh_due()]
    return _block("struct Rule", members) + ";"


def _constants(rule: Rule) -> list[str]:
    def mask(kind: str) -> int:
        return sum(1 << i for i, slot in enumerate(rule.states) if slot.kind == kind)

    shared = [(i, slot.source) for i, slot in enumerate(rule.states) if slot.kind == "shared"]
    largest, source = shared[0] if shared else (-1, -1)
    return [
        f"{_OPTIONAL} static constexpr bool kPerOccurrence = {rule.per_occurrence:d};",
        f"{_OPTIONAL} static constexpr bool kScalesLookup = {rule.lookup_scale is not None:d};",
        f"{_OPTIONAL} static constexpr uint32_t kRowStates = {mask('row')};",
        f"{_OPTIONAL} static constexpr uint32_t kElementStates = {mask('element')};",
        f"{_OPTIONAL} static constexpr uint32_t kNarrowStates = {rule.narrow_states:d};",
        f"{_OPTIONAL} static constexpr int kLargest = {largest}, kLargestOf = {source:d};",
    ]


def _block(head: str, lines: Iterable[str]) -> str:
    return f"{head} {{\n" + textwrap.indent("".join(f"{line}\n" for line in lines), "  ") + "}"


def _literal(number: float) -> str:
    if math.isfinite(number):
        return f"({float(number)!r})"
    return "double(kNaN)" if math.isnan(number) else f"double({'-' * (number < 0)}kInfinity)"


class _Printer:
    def __init__(self, rule: Rule) -> None:
        self.rule = rule
        self.nodes = rule.nodes
        self.step_values: set[int] = set()

    def step_struct(self) -> str:
        return _block("struct Step", (f"float v{i};" for i in sorted(self.step_values))) + ";"

    def prepare(self) -> str:
        values = sorted(self.step_values)
        result = ", ".join(f"float(v{i})" for i in values)
        head = (
            f"static FJ_INLINE Step prepare({_STEP_PARAMETERS}, {_OPTIONAL} float* const* states)"
        )
        return _block(head, [*self._statements(values, Scope.STEP), f"return {{{result}}};"])

    def is_refresh_due(self) -> str:
        due = [slot.value for slot in self.rule.states if slot.kind == "shared"]
        result = f"{self._operand(due[0], Scope.STEP)} != 0" if due else "false"
        head = f"static FJ_INLINE bool is_refresh_due({_STEP_PARAMETERS})"
        return _block(head, [*self._statements(due, Scope.STEP), f"return {result};"])

    def lookup_scale(self) -> str:
        scale = [] if self.rule.lookup_scale is None else [self.rule.lookup_scale]
        result = self._operand(scale[0], Scope.ROW) if scale else "1"
        head = _ROW_FUNCTION.format("float lookup_scale", "Row", _=_OPTIONAL)
        return _block(head, [*self._statements(scale, Scope.ROW), f"return {result};"])

    def update(self) -> str:
        slots = list(enumerate(self.rule.states))
        per_row = {i: slot.value for i, slot in slots if slot.kind == "row"}
        per_element = {i: slot.value for i, slot in slots if slot.kind == "element"}
        stored = [self.rule.weight, *per_element.values()]
        last_pass = [
            *self._statements(stored, Scope.ELEMENT),
            *(
                f"row.set_element_state({i}, at, {self._operand(value, Scope.ELEMENT)});"
                for i, value in per_element.items()
            ),
            f"row.set_weight(at, {self._operand(self.rule.weight, Scope.ELEMENT)});",
        ]
        body = [
            *self._statements([*stored, *per_row.values()], Scope.ROW),
            _block("row.for_each([&](auto at)", last_pass) + ");",
            *(
                f"row.set_row_state({i}, {self._operand(v, Scope.ROW)});"
                for i, v in per_row.items()
            ),
        ]
        head = _ROW_FUNCTION.format("void update", "Row&&", _=_OPTIONAL)
        return _block(head, body)

    def _statements(self, results: Iterable[int], scope: Scope) -> list[str]:
        """Defines the values of one scope that the results need."""
        needed = set(results)
        for i in reversed(range(len(self.nodes))):
            # Row values can hide behind element values, but not the other way round.
            if i in needed and self.nodes[i].scope >= scope:
                needed.update(self.nodes[i].inputs)
        return [
            f"const auto v{i:d} = {self._expression(i)};"
            for i in sorted(needed)
            if self.nodes[i].scope == scope and self.nodes[i].op != "constant"
        ]

    def _expression(self, i: int) -> str:
        node = self.nodes[i]
        scope = Scope(node.scope)
        if not node.inputs:
            return _LEAVES[node.op, scope].format(int(node.number))
        if node.op in _FOLDS:
            term = self._operand(node.inputs[0], Scope.ELEMENT)
            body = [*self._statements(node.inputs, Scope.ELEMENT), f"return {term};"]
            return _block(f"row.fold({_FOLDS[node.op]}{{}}, [&](auto at)", body) + ")"
        operands = [self._operand(operand, scope) for operand in node.inputs]
        if node.op in _OPERATORS:
            return _OPERATORS[node.op].format(*operands)
        return f"{_FUNCTIONS[node.op]}({', '.join(operands)})"

    def _operand(self, i: int, scope: Scope) -> str:
        """Names a value, in the type of the scope that uses it."""
        node = self.nodes[i]
        text = _literal(node.number) if node.op == "constant" else f"v{i:d}"
        if node.scope == scope:
            return text
        if node.op == "constant":
            text = f"float({text})"
        elif node.scope == Scope.STEP:
            self.step_values.add(i)
            text = f"s.{text}"
        return f"row.element({text})" if scope == Scope.ELEMENT else text
