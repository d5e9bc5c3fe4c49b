"""Checks what a rule reads in a call, its states and its scalars, and gives their addresses."""

import array
import ctypes
import operator
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fbgemm_jit.embedding.store import Inputs, Layout
from fbgemm_jit.embedding.store.layout import Form
from fbgemm_jit.embedding.store.tensors import address_of
from fbgemm_jit.errors import InputError
from fbgemm_jit.runtime.memory import plain_address

_COUNTER, _NUMBER = Form((), torch.int64, 1), Form((), torch.float64, 1)
_address, _dtype, _is_neg = Tensor.data_ptr, operator.attrgetter("dtype"), Tensor.is_neg


class _Checked(NamedTuple):
    """Scalars on the CPU that have passed their checks."""

    addresses: tuple[int, ...]
    # Each one's dtype and then its lazy negation, in which a view of the same memory may differ.
    readings: tuple[object, ...]
    # The memory of each hyperparameter, unless they came as one vector.
    numbers: Sequence[ctypes.c_double]
    # Their storages, so that nothing else can get those addresses.
    owners: object


class RuleInputs:
    """Finds the rule's tensors in the calls of one layout on one device."""

    def __init__(self, layout: Layout, device: torch.device, is_gpu: bool) -> None:
        forms, plan = layout.forms["device"], layout.plan
        self.states = {key: form for key, form in forms.items() if key.startswith("state_")}
        self._device, self._is_gpu = device, is_gpu
        self._vector = Form((), torch.float64, 1 + len(plan.numbers) + plan.gives_squares)
        self._checked = _Checked((), (), (), None)

    def state_addresses(self, inputs: Inputs) -> list[int]:
        if len(inputs.states) != len(self.states):
            raise InputError(
                f"the optimizer has {len(self.states)} states, not {len(inputs.states)}"
            )
        pairs = zip(inputs.states, self.states.items(), strict=False)
        return [address_of(state, key, form, self._device) for state, (key, form) in pairs]

    def scalar_addresses(self, inputs: Inputs) -> tuple[tuple[int, ...], object]:
        """Gives the addresses of the hyperparameters, the step and the seed, and an owner."""
        scalars: Any = *inputs.hyperparameters, inputs.step, inputs.seed
        try:
            addresses = tuple(map(_address, scalars))
        except (TypeError, RuntimeError):  # one is missing, or has no storage
            return self._check(inputs)
        # Checking them again would add a tenth to a small step.
        known, known_readings, numbers, _ = self._checked
        readings = *map(_dtype, scalars), *map(_is_neg, scalars)
        if addresses != known or readings != known_readings:
            result = self._check(inputs)
            self._remember(addresses, readings, scalars)
            return result
        if not numbers:
            return addresses[-3:], None
        owner = array.array("d", b"".join(numbers))
        return (owner.buffer_info()[0], addresses[-2], addresses[-1]), owner

    def _check(self, inputs: Inputs) -> tuple[tuple[int, ...], object]:
        """Checks the scalars, and gives what `scalar_addresses` does."""
        device, given = self._device, inputs.hyperparameters
        owner: Any
        if (
            len(given) == self._vector.size
            and not self._is_gpu
            and all(map(Tensor.data_ptr, given))
        ):
            owner = array.array("d", map(Tensor.item, given))
            numbers_at = owner.buffer_info()[0]
        else:
            for number in given if len(given) > 1 else ():
                address_of(number, "hyperparameters", _NUMBER, device)
            owner = given[0] if len(given) == 1 else torch.stack(list(given))
            numbers_at = address_of(owner, "hyperparameters", self._vector, device)
        step_at = address_of(inputs.step, "step", _COUNTER, device)
        return (numbers_at, step_at, address_of(inputs.seed, "seed", _COUNTER, device)), owner

    def _remember(
        self, addresses: tuple[int, ...], readings: tuple[object, ...], scalars: Sequence[Tensor]
    ) -> None:
        """Notes checked scalars on the CPU, so that later calls with them skip the checks."""
        given = scalars[:-2]
        if self._is_gpu or not all(t.is_cpu and t.dtype is torch.float64 for t in given):
            return
        if all(map(plain_address, given)):
            numbers = [*map(ctypes.c_double.from_address, addresses[:-2])] if given[1:] else ()
            owners = [*map(Tensor.untyped_storage, scalars)]
            self._checked = _Checked(addresses, readings, numbers, owners)
