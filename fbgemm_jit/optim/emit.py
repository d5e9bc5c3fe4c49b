"""Prints a rule as one C++ struct, for any backend. Only numbers and our own spellings reach it.

Values per step are computed once, in double. Values per element are computed again in each pass
over the row that needs them, so a rule needs no temporary row. They and the values per row are
floats, unless they come from step numbers.
"""

import math
import textwrap
from collections.abc import Iterable

from fbgemm_jit.optim.rule import Rule, Scope
from fbgemm_jit.optim.steps import double_nodes, with_exact_steps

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
        *("power", "read_step", "write_step"),
    )
}
_FOLDS = {"sum": "m::Sum", "max": "m::Max"}
_LEAVES = {
    ("step", Scope.STEP): "step",
    ("dither", Scope.STEP): "m::dither(step)",
    ("given_step", Scope.STEP): "hyperparameters[{}]",
    ("hyperparameter", Scope.STEP): "m::hyperparameter(hyperparameters[{}])",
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
    """Gives the C++ of a rule, as `struct Rule`."""
    printer = _Printer(with_exact_steps(rule))
    members = [*_constants(rule), printer.update(), printer.lookup_scale()]
    # Last, since the functions above decide which values per step are needed.
    members[:0] = [printer.step_struct(), printer.prepare(), printer.is_refresh_due()]
    return _block("struct Rule", members) + ";"


def _constants(rule: Rule) -> list[str]:
    """Gives the C++ constants that tell a kernel which states and passes a rule has."""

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
    """Prints the members of `struct Rule`. Each public method gives the one of its name."""

    def __init__(self, rule: Rule) -> None:
        self.rule = rule
        self.nodes = rule.nodes
        self.doubles = double_nodes(rule)
        # The types and nodes of the members of `Step`.
        self.step_values: set[tuple[str, int]] = set()

    def step_struct(self) -> str:
        members = (f"{kind} {kind[0]}{i};" for kind, i in sorted(self.step_values))
        return _block("struct Step", members) + ";"

    def prepare(self) -> str:
        values = [i for _, i in self.step_values]
        result = ", ".join(f"{kind}(v{i})" for kind, i in sorted(self.step_values))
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
        """Gives the C++ expression of one node."""
        node = self.nodes[i]
        scope = Scope(node.scope)
        if not node.inputs:
            return _LEAVES[node.op, scope].format(int(node.number))
        if node.op in _FOLDS:
            term = self._operand(node.inputs[0], Scope.ELEMENT)
            body = [*self._statements(node.inputs, Scope.ELEMENT), f"return {term};"]
            return _block(f"row.fold({_FOLDS[node.op]}{{}}, [&](auto at)", body) + ")"
        form = _OPERATORS.get(node.op)
        form = form or f"{_FUNCTIONS[node.op]}({', '.join(['{}'] * len(node.inputs))})"
        if i not in self.doubles:
            return form.format(*(self._operand(operand, scope) for operand in node.inputs))
        operands = [self._exact_operand(operand) for operand in node.inputs]
        if scope == Scope.ROW:
            return form.format(*(f"double({x})" if x.startswith("v") else x for x in operands))
        names = "abc"[: len(operands)]
        function = f"[](double {', double '.join(names)}) {{ return {form.format(*names)}; }}"
        return f"row.in_double({function}, {', '.join(operands)})"

    def _exact_operand(self, i: int, kind: str = "double") -> str:
        """Names a value outside `prepare`. One per step comes in the type `kind`."""
        node = self.nodes[i]
        if node.op == "constant":
            return f"{kind}({_literal(node.number)})"
        if node.scope != Scope.STEP:
            return f"v{i:d}"
        self.step_values.add((kind, i))
        return f"s.{kind[0]}{i:d}"

    def _operand(self, i: int, scope: Scope) -> str:
        """Names a value, in the type of the scope that uses it."""
        node = self.nodes[i]
        if scope == Scope.STEP:
            return _literal(node.number) if node.op == "constant" else f"v{i:d}"
        text = self._exact_operand(i, "float")
        if i in self.doubles and node.scope == Scope.ROW:
            text = f"float({text})"
        is_converted = node.scope != scope or i in self.doubles
        return f"row.element({text})" if scope == Scope.ELEMENT and is_converted else text
