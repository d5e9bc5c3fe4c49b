"""Computes a rule's `lookup_scale` with torch, for those who read rows without a lookup."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from fbgemm_jit.optim.rule import Rule
from fbgemm_jit.optim.steps import LAST_PLAIN_STEP, step_states

# These follow csrc/common/step_codes.h.
_FIRST_CODE, _CODES_OF_A_SIGN, _PERIOD = 0x5F800000, 2**29, 2**30 - 35
_NOT_TORCHS: dict[str, Callable[..., Tensor]] = {
    "cbrt": lambda x: x.sign() * x.abs() ** (1 / 3),
    "where": lambda condition, a, b: torch.where(condition != 0, a, b),
}


def lookup_scale(
    rule: Rule, hyperparameters: Sequence[float], step: Tensor, read: Callable[[str], Tensor]
) -> Tensor:
    """Computes the float32 factors that a lookup puts on some rows.

    `step` is the coming update's, and `read` gives the rows' state.
    """
    assert rule.lookup_scale is not None
    coded, values = step_states(rule), dict[int, Tensor]()

    def compute(i: int) -> Tensor:
        op, _, inputs, number = rule.nodes[i]
        if op == "state":
            stored = read(rule.states[int(number)].name).to(step.device)
            return read_steps(stored, step) if number in coded else stored
        if op == "step":
            return step
        if not inputs:
            number = number if op == "constant" else hyperparameters[int(number)]
            return step.new_full((), number, dtype=torch.float64)
        return (_NOT_TORCHS.get(op) or getattr(torch, op))(*map(value, inputs))

    def value(i: int) -> Tensor:
        return values[i] if i in values else values.setdefault(i, compute(i).double())

    return value(rule.lookup_scale).float()


def steps_of_lookup_scale(rule: Rule) -> list[str]:
    """Names the states that hold a step, among those that `lookup_scale` reads."""
    needed, coded = {rule.lookup_scale}, step_states(rule)
    for i in reversed(range(len(rule.nodes))):
        needed.update(rule.nodes[i].inputs if i in needed else ())
    read = (node for i, node in enumerate(rule.nodes) if i in needed and node.op == "state")
    return [rule.states[int(node.number)].name for node in read if node.number in coded]


def read_steps(stored: Tensor, step: Tensor) -> Tensor:
    """Decodes a step state into float64."""
    bits = stored.view(torch.int32).long()
    place = (bits & 0x7FFFFFFF) - _FIRST_CODE
    first = LAST_PLAIN_STEP + place + (bits < 0) * _CODES_OF_A_SIGN
    periods = ((step + LAST_PLAIN_STEP - first) // _PERIOD).clamp(min=0)
    is_code = (place >= 0) & (place < _CODES_OF_A_SIGN)
    return (first + periods * _PERIOD).double().where(is_code, stored.double())


def write_step(step: int) -> Tensor:
    """Gives what a step state holds for the present step."""
    if step <= LAST_PLAIN_STEP:
        return torch.tensor(step, dtype=torch.float32, device="cpu")
    sign, place = divmod((step - LAST_PLAIN_STEP) % _PERIOD, _CODES_OF_A_SIGN)
    code = torch.tensor(_FIRST_CODE + place, dtype=torch.int32, device="cpu").view(torch.float32)
    return -code if sign else code
