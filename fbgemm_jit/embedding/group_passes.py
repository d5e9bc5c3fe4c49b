"""Divides an update among the rules of a module in which some tables have their own."""

import torch
from torch import Tensor

from fbgemm_jit.embedding.passes import Call, Pass
from fbgemm_jit.embedding.store.plan import Plan, RuleGroup
from fbgemm_jit.embedding.structs import STORAGE
from fbgemm_jit.runtime.backends import Backend


class GroupPasses:
    """Updates a module that has several rules, with a pass for each rule group.

    It is run like one pass. It gives each group's pass only its own states and hyperparameters.
    """

    def __init__(
        self, plan: Plan, passes: dict[RuleGroup, Pass], backend: Backend, device: torch.device
    ) -> None:
        numbers = {name: i for i, name in enumerate(plan.numbers, 1)}
        keys = (key for group in plan.rule_groups for key in group.state_keys)
        states = {key: i for i, key in enumerate(keys)}
        # Each pass gets a vector of `max_gradient` and its own hyperparameters.
        picks: list[int] = []
        self._shares = []
        for group, each in passes.items():
            self._shares.append((each, len(picks), [states[key] for key in group.state_keys]))
            picks += 0, *(numbers[name] for name in group.numbers)
        self._picks = backend.allocate_lasting(
            self, lambda: torch.tensor(picks, device=device), device
        )

    def run(self, call: Call) -> None:
        inputs, head = call.inputs, call.storage[: STORAGE.position("states")]
        numbers = torch.stack(list(inputs.hyperparameters)).take(self._picks)
        calls = []
        for each, first, positions in self._shares:
            states = [inputs.states[i] for i in positions]
            head[STORAGE.position("hyperparameters")] = (
                numbers.data_ptr() + first * numbers.itemsize
            )
            storage = [*head, *map(Tensor.data_ptr, states)]
            storage += [0] * (STORAGE.words - len(storage))
            calls.append(
                (each, call._replace(inputs=inputs._replace(states=states), storage=storage))
            )
        last, its_call = calls.pop()
        last.update_with(its_call, calls)
