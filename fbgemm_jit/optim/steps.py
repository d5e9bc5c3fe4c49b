"""Keeps a rule's arithmetic on step numbers exact, and its counts growing, past float32's 2**24.

A *step state* is one that the rule sets to the step, or to the step plus something. It stays a
float32 tensor, and csrc/common/step_codes.h defines how that holds a large step.
"""

import dataclasses
import math

from fbgemm_jit.optim.rule import MAX_STATES, Rule, Scope
from fbgemm_jit.optim.value import Graph, Value, apply, where

# Up to here, float32 has every whole number.
LAST_PLAIN_STEP = 2**24
# The module's count of updates, and one that comes as a hyperparameter.
STEPS = "step", "given_step"
_COMPARISONS = "lt", "le", "eq", "ne"
_CHOICES = "where", "maximum", "minimum", "spread"
# These are about as quick in double. A root or a logarithm needs no exact operand.
_ARITHMETIC = "add", "sub", "mul", "div", "neg", "abs", "floor", *_CHOICES
# `x + x * _NUDGE` is the next float32 after x.
_NUDGE = 2.0**-24 + 2.0**-47


def step_states(rule: Rule) -> set[int]:
    """Gives the positions of the states that hold a step number.

    `largest` compares stored numbers, so its state stays plain.
    """
    measured, found = {slot.source for slot in rule.states}, set[int]()
    slots = [(i, s) for i, s in enumerate(rule.states) if s.kind != "shared" and i not in measured]
    for _ in range(MAX_STATES):  # one may be copied into another
        steps = _step_nodes(rule, found)
        found = {i for i, slot in slots if slot.value in steps}
    return found


def with_exact_steps(rule: Rule) -> Rule:
    """Gives the rule as kernels run it."""
    coded, flags = step_states(rule), _flag_nodes(rule)
    sums = (j for i in range(len(rule.states)) if i not in coded for j in _sums(rule, i))
    counts = {j for j in sums if not flags.isdisjoint(rule.nodes[j].inputs)}
    now = next((Value(n.op, Scope.STEP, (), n.number) for n in rule.nodes if n.op in STEPS), None)
    values: list[Value] = []
    for i, node in enumerate(rule.nodes):
        inputs = tuple(values[j] for j in node.inputs)
        value = Value(node.op, Scope(node.scope), inputs, node.number)
        if node.op == "state" and node.number in coded:
            value = apply("read_step", value, now)
        elif i in counts:
            value = _counted(*inputs) if node.inputs[1] in flags else _counted(*inputs[::-1])
        elif node.op == "pow" and inputs[0]._scope < node.scope == Scope.ROW and coded:
            # Rounded to float32, a base near 1 would be far off after many steps.
            value = apply("power", *inputs, inputs[0].log() * inputs[1])
        values.append(value)

    def stored(i: int, value: Value) -> Value:
        return apply("write_step", value, now) if i in coded else value

    graph = Graph()
    states = tuple(
        slot._replace(value=graph.add(stored(i, values[slot.value])))
        for i, slot in enumerate(rule.states)
    )
    weight = graph.add(values[rule.weight])
    scale = None if rule.lookup_scale is None else graph.add(values[rule.lookup_scale])
    nodes = tuple(graph.positions)
    return dataclasses.replace(rule, nodes=nodes, weight=weight, states=states, lookup_scale=scale)


def double_nodes(rule: Rule) -> set[int]:
    """Finds the values per row and per element that need double, after `with_exact_steps`."""
    steps, large, doubles = _step_nodes(rule, set()), set[int](), set[int]()
    for i, (op, scope, inputs, _) in enumerate(rule.nodes):
        # Doubles are slow for elements, so a row's factor reaches them as a float.
        is_test = op in (*_COMPARISONS, "write_step")
        near = (
            j for j in inputs if is_test or scope in (Scope.STEP, Scope.ROW, rule.nodes[j].scope)
        )
        takes_large = not large.isdisjoint(near)
        if i in steps or (takes_large and op in _ARITHMETIC):
            large.add(i)
        if scope != Scope.STEP and (i in large or (takes_large and is_test)):
            doubles.add(i)
    return doubles


def _step_nodes(rule: Rule, states: set[int]) -> set[int]:
    """Finds the values that are a step number, if those of `states` are."""
    found, flags = set[int](), _flag_nodes(rule)
    for i, (op, _, inputs, number) in enumerate(rule.nodes):
        are_steps = [j in found for j in inputs[op == "where" :]]
        if (
            op in (*STEPS, "read_step")
            or (op == "state" and number in states)
            or (op in ("add", *_CHOICES) and any(are_steps))
            or (op == "sub" and are_steps == [True, False])
            or (op == "mul" and any(are_steps) and not flags.isdisjoint(inputs))
        ):
            found.add(i)
    return found


def _flag_nodes(rule: Rule) -> set[int]:
    """Finds the values that are 0 or 1, or made of such alone."""
    found = set[int]()
    for i, (op, _, inputs, number) in enumerate(rule.nodes):
        is_made_of_flags = op in ("mul", "sub", "spread") and found.issuperset(inputs)
        if op in _COMPARISONS or (op == "constant" and number in (0, 1)) or is_made_of_flags:
            found.add(i)
    return found


def _sums(rule: Rule, state: int) -> list[int]:
    """Finds the sums that may become a state's new value."""
    found, left = [], [rule.states[state].value]
    while left:
        op, scope, inputs, _ = rule.nodes[i := left.pop()]
        left += inputs[op == "where" :] if op in _CHOICES else ()
        found += [i] if op == "add" and scope != Scope.STEP else []
    return found


def _counted(count: Value, increment: Value) -> Value:
    """Rounds a large count up or down in turn, by the step, so that it grows at the right rate."""
    spacing = count + count * _NUDGE - count
    dithered = (1 + Value("dither", Scope.STEP) * spacing).clamp(min=0)
    is_large = (count >= LAST_PLAIN_STEP) & (count < math.inf)
    return count + increment * where(is_large, dithered, 1)
