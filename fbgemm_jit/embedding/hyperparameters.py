"""The numbers that steer a fused update, and the two ways to change them between steps."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor

from fbgemm_jit.embedding import limits
from fbgemm_jit.embedding.limits import as_read, as_stored, checked_number
from fbgemm_jit.embedding.rules import ONLY_OWN, LeftOut
from fbgemm_jit.errors import InputError

# Of each one's buffer, and so of its key in a checkpoint.
PREFIX = "hyperparameter_"
# In the store's `prepared`, which no pickle has, since one must load without the user's class.
OWN_CONSTRUCTOR = "the constructor of a user's optimizer"


class Hyperparameters(Mapping[str, float]):
    """An optimizer's numbers by name, which read like a dict.

    Assigning to an entry takes effect at the next update.
    """

    def __init__(self, module: Any, table: int | None = None) -> None:
        """Shows the module's numbers, or those of a table that has its own optimizer."""
        self._module, self._table = module, table

    @staticmethod
    def of_groups(module: Any) -> list["Hyperparameters"]:
        """Gives the module's hyperparameters, and then those of each table that has its own."""
        own = module._store.plan.rule_groups[1:]
        return [Hyperparameters(module), *(Hyperparameters(module, *g.tables) for g in own)]

    def __getitem__(self, name: str) -> float:
        if name not in self._names():
            raise KeyError(name)
        return as_read(self._module._store.constants.read(self._module, self._key(name)))

    def __iter__(self) -> Iterator[str]:
        return iter(self._names())

    def __len__(self) -> int:
        return len([*iter(self)])

    def __repr__(self) -> str:
        return repr(dict(self))

    def __setitem__(self, name: str, value: float | Tensor | None) -> None:
        self._write(self._checked({name: value}))

    def _checked(self, values: Mapping[str, object]) -> dict[str, float]:
        """Checks new values, and gives them with any numbers that the optimizer derives anew."""
        for name in values.keys() - self.keys():
            raise InputError(f"there is no hyperparameter {name!r}; there are {', '.join(self)}")
        is_built_in, all_derived, construct = self._checks()
        numbers = {name: checked_number(name, value, is_built_in) for name, value in values.items()}
        derived = [name for name in all_derived if name not in numbers]
        if numbers and construct:
            new = construct({**self, **numbers})
            old = construct(self) if derived else new
            moved = (name for name in derived if getattr(new, name) != getattr(old, name))
            return numbers | {name: checked_number(name, getattr(new, name)) for name in moved}
        sources = numbers.keys() - {"max_gradient", *all_derived}
        if derived and any(numbers[name] != self[name] for name in sources):
            raise InputError(
                f"the optimizer's __post_init__ derived {', '.join(derived)}, and this module "
                "cannot run it again; derive numbers in `update`, or load into a new module"
            )
        return numbers

    def _checks(self) -> tuple[bool, tuple[str, ...], Any]:
        """Tells how new numbers are checked.

        That is whether the optimizer is built in; and if not, what it derives, and its constructor.
        """
        module = self._module
        if self._table is None:
            construct = module._store.prepared.get(OWN_CONSTRUCTOR)
            return module._has_built_in_checks, module._derived_numbers, construct
        optimizer = module._tables[self._table].optimizer
        if isinstance(optimizer, LeftOut):
            return optimizer.has_built_in_checks, optimizer.derived_numbers, None
        derived = limits.derived_numbers(optimizer, self)
        return limits.has_built_in_checks(optimizer), derived, limits.own_constructor(optimizer)

    def _write(self, numbers: Mapping[str, float]) -> None:
        for name, number in numbers.items():
            self._module._store.constants.write(self._module, self._key(name), as_stored(number))

    def _names(self) -> tuple[str, ...]:
        plan = self._module._store.plan
        if self._table is not None:
            return plan.tables[self._table].rule.hyperparameters  # type: ignore[no-any-return]
        return "max_gradient", *(plan.rule.hyperparameters if plan.rule else ())

    def _key(self, name: str) -> str:
        """Gives the name of a hyperparameter's buffer."""
        return PREFIX + name if self._table is None else f"{PREFIX}{self._table}_{name}"

    def __setstate__(self, state: dict[str, Any]) -> None:
        # The first release kept a method of the module.
        self._module = state["_tensor"].__self__ if "_tensor" in state else state["_module"]
        self._table = state.get("_table")


def check_by_key(module: Any, values: Mapping[str, object]) -> dict[str, float]:
    """Checks some hyperparameters of any of a module's optimizers, and gives them as stored."""
    checked: dict[str, float] = {}
    for each in Hyperparameters.of_groups(module):
        given = {name: values[key] for name in each if (key := each._key(name)) in values}
        checked |= {each._key(name): as_stored(n) for name, n in each._checked(given).items()}
    return checked


class _Group(dict[str, Any]):
    """A parameter group whose hyperparameters are the module's own."""

    def __init__(self, entries: Mapping[str, Any], hyperparameters: Hyperparameters) -> None:
        super().__init__(entries, params=_no_anchor())
        self.hyperparameters = hyperparameters

    def _current(self) -> dict[str, Any]:
        """Gives the group's entries, with the numbers that the module has now."""
        entries = dict(super().items()) | _group_entries(self.hyperparameters)
        module: Any = self.hyperparameters._module
        is_first = self.hyperparameters._table == _steering(module)[0]._table
        if module._settings["update"] == "step" and is_first:
            entries["params"] = [module.anchor]
        return entries

    def __getitem__(self, key: str) -> Any:
        return self._current()[key]

    def get(self, key: str, default: Any = None, /) -> Any:
        return self._current().get(key, default)

    def items(self) -> Any:
        return self._current().items()

    def values(self) -> Any:
        return self._current().values()

    def __iter__(self) -> Iterator[str]:
        # Defining it also stops `dict(group)` from copying the stale entries directly.
        return iter(self._current())

    def __repr__(self) -> str:
        return repr(self._current())

    def __setitem__(self, key: str, value: Any) -> None:
        self.update({key: value})

    def __ior__(self, entries: Any) -> "_Group":  # type: ignore[override, misc]
        self.update(entries)
        return self

    def update(self, *args: Any, **kwargs: Any) -> None:
        entries = dict(*args, **kwargs)
        self.hyperparameters._write(self.checked_numbers(entries))
        super().update(entries)

    def checked_numbers(self, entries: Mapping[str, Any]) -> dict[str, float]:
        """Gives the checked hyperparameters among a parameter group's entries."""
        numbers = {}
        for key, value in entries.items():
            if key in self.hyperparameters:
                numbers[key] = value
            elif key == "betas" and key in self:
                numbers["beta1"], numbers["beta2"] = value
        # After its last step, a linear OneCycleLR goes on down from "min_lr" to below zero.
        if "min_lr" in self and isinstance(rate := numbers.get("lr"), float):
            numbers["lr"] = 0.0 if -self["max_lr"] < rate < 0 else rate
        return self.hyperparameters._checked(numbers)

    def __reduce__(self) -> tuple[Any, ...]:
        return _Group, (dict(self), self.hyperparameters)


def _steering(module: Any) -> list[Hyperparameters]:
    """Gives the hyperparameters behind each parameter group of an `OptimizerView`."""
    return Hyperparameters.of_groups(module)[module._store.plan.rule == ONLY_OWN :]


def _no_anchor() -> list[Tensor]:
    """Gives a dummy parameter for a view that is no holder, since torch needs at least one."""
    return [torch.nn.Parameter(torch.empty(0, device="cpu"))]


def _group_entries(hyperparameters: Hyperparameters) -> dict[str, Any]:
    entries: dict[str, Any] = dict(hyperparameters)
    if "beta1" in entries and "beta2" in entries:
        # Schedulers that cycle the momentum know Adam's by this name.
        entries["betas"] = entries["beta1"], entries["beta2"]
    return entries


class OptimizerView(torch.optim.Optimizer):
    """Shows a module's hyperparameters as a torch optimizer, for schedulers to drive.

    Its `step` updates the tables only if they have update="step".
    """

    # Or schedulers warn that step() was not called first.
    _opt_called = True

    def __init__(self, module: Any) -> None:
        groups = [_Group(_group_entries(each), each) for each in _steering(module)]
        # A scheduler takes a default for something that all groups have.
        common = _group_entries(groups[0].hyperparameters)
        super().__init__(
            _no_anchor(), {k: v for k, v in common.items() if all(k in g for g in groups)}
        )
        self.param_groups = [*groups]

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        """Refuses any further group."""
        if self.param_groups:
            raise InputError("this view trains nothing; give other parameters their own optimizer")
        super().add_param_group(param_group)

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Calls the closure, if there is one. A hook of the step updates the rows."""
        with torch.enable_grad():
            return closure() if closure else None

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Loads the hyperparameters into the module, once all have been checked."""
        groups: list[Any] = self.param_groups
        for group, saved in zip(groups, state_dict["param_groups"], strict=False):
            group.checked_numbers(saved)
        super().load_state_dict(state_dict)
        for group, loaded in zip(groups, self.param_groups, strict=True):
            group.update(loaded)
        self.param_groups = groups
