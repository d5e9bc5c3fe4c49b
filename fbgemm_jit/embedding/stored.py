"""The tensors of a set of tables: how they are made, read, moved, saved and loaded."""

import math
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from fbgemm_jit.embedding.hyperparameters import Hyperparameters, checked_value
from fbgemm_jit.embedding.memory import prefer_huge_pages
from fbgemm_jit.embedding.plan import Plan, dtype_name, plan_from_text
from fbgemm_jit.embedding.table import Table, find_table
from fbgemm_jit.errors import InputError


class StoredTables(nn.Module):
    """Holds one flat tensor for the rows of all tables, and one for each optimizer state."""

    weights: Tensor
    step: Tensor
    seed: Tensor
    anchor: nn.Parameter | None
    _hyperparameter_tensor: Tensor

    def __init__(
        self,
        plan: Plan,
        hyperparameters: dict[str, float],
        seed: int,
        dtype: torch.dtype,
        device: torch.device | str | None,
    ) -> None:
        """Leaves the rows uninitialised."""
        super().__init__()
        self._plan_text = plan.to_text()
        self._hyperparameter_values = hyperparameters
        self._initial_seed = seed
        self._sparse = plan.sparse

        weights = prefer_huge_pages(torch.empty(plan.weights_shape, dtype=dtype, device=device))
        if plan.rule is None:
            self.weights = nn.Parameter(weights)
            self.register_parameter("anchor", None)
        else:
            # Not a parameter, or torch's optimizers and DDP would allocate a table's worth for it.
            self.register_buffer("weights", weights)
            self.anchor = nn.Parameter(weights.new_empty(0))
        slots = plan.rule.states if plan.rule else ()
        self._state_keys = [f"state_{slot.name}" for slot in slots]
        for key, slot in zip(self._state_keys, slots, strict=True):
            if hasattr(self, key):
                raise InputError(f"a state cannot be named {slot.name!r}: modules have a {key}")
            state = weights.new_empty(plan.state_size(slot.kind), dtype=torch.float32)
            self.register_buffer(key, prefer_huge_pages(state))
        self.register_buffer("step", weights.new_empty((), dtype=torch.int64))
        self.register_buffer("seed", weights.new_empty((), dtype=torch.int64))
        self.register_buffer("_hyperparameter_tensor", None, persistent=False)
        self._place_hyperparameters()

    @property
    def _plan(self) -> Plan:
        return plan_from_text(self._plan_text)

    @property
    def tables(self) -> tuple[Table, ...]:
        return self._plan.tables

    @property
    def hyperparameters(self) -> Hyperparameters:
        """The optimizer's numbers, and `max_gradient`. Assign to an entry to change it."""
        return Hyperparameters(self._hyperparameter_values, self._current_hyperparameter_tensor)

    def table_weights(self, table: int | str) -> Tensor:
        """A table's rows, as a `[rows, dim]` view. Writing to it changes the table."""
        return self._elements_of(self.weights.detach(), find_table(self.tables, table))

    def table_state(self, table: int | str) -> dict[str, Tensor]:
        """A table's optimizer states by name, as `[rows, dim]` or `[rows]` views."""
        plan, position = self._plan, find_table(self.tables, table)
        rows = slice(*plan.first_rows[position : position + 2])
        views = {}
        for key, slot in zip(self._state_keys, plan.rule.states if plan.rule else (), strict=True):
            if slot.kind == "element":
                views[slot.name] = self._elements_of(getattr(self, key), position)
            elif slot.kind == "row":
                views[slot.name] = getattr(self, key)[rows]
        return views

    def reset_parameters(self) -> None:
        """Draws rows from the seed, uniformly within ±1/sqrt(rows), and restarts the optimizer."""
        self._reset_optimizer()
        if self.weights.is_meta:
            return
        generator = torch.Generator(self.weights.device).manual_seed(self._initial_seed)
        for position, table in enumerate(self.tables):
            bound = 1 / math.sqrt(table.rows)
            self.table_weights(position).uniform_(-bound, bound, generator=generator)

    def _reset_optimizer(self) -> None:
        for key in (*self._state_keys, "step"):
            getattr(self, key).zero_()
        self.seed.fill_(self._initial_seed)

    def _elements_of(self, flat: Tensor, table: int) -> Tensor:
        start, end = self._plan.first_elements[table : table + 2]
        return flat.view(-1)[start:end].view(self.tables[table].rows, self.tables[table].dim)

    def _current_hyperparameter_tensor(self) -> Tensor:
        return self._hyperparameter_tensor

    def _place_hyperparameters(self) -> None:
        values = list(self._hyperparameter_values.values())
        self._hyperparameter_tensor = torch.tensor(
            values, dtype=torch.float64, device=self.weights.device
        )

    def _advise_memory(self) -> None:
        for key in ("weights", *self._state_keys):
            prefer_huge_pages(getattr(self, key).detach())

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Any:
        """Behind `.to`, `.half` and the like. Only the rows change their dtype."""
        dtype_name(fn(self.weights.new_empty(0)).dtype, "the tables")
        was_meta = self.weights.is_meta
        fixed = [buffer for key, buffer in self._buffers.items() if key != "weights"]

        def keeping_dtypes(tensor: Tensor) -> Tensor:
            if any(tensor is buffer for buffer in fixed):
                probe = fn(tensor.new_empty(0))
                if probe.dtype != tensor.dtype:
                    return tensor.to(probe.device)
            return fn(tensor)

        super()._apply(keeping_dtypes, recurse)
        self._advise_memory()
        # `to_empty` keeps no contents.
        self._hyperparameter_tensor.data.copy_(
            torch.tensor([*self._hyperparameter_values.values()], dtype=torch.float64, device="cpu")
        )
        if was_meta:
            self._reset_optimizer()
        return self

    def __setattr__(self, name: str, value: Any) -> None:
        # nn.Module would turn the buffer into a parameter, which fused tables must not be.
        is_buffer = name in self.__dict__.get("_buffers", ())
        super().__setattr__(
            name, value.detach() if is_buffer and isinstance(value, nn.Parameter) else value
        )

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self._advise_memory()

    def _table_shapes(self) -> Tensor:
        return torch.tensor([(table.rows, table.dim) for table in self.tables], device="cpu")

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        destination[f"{prefix}table_shapes"] = self._table_shapes()
        # By name, so that a checkpoint does not depend on their order or their number.
        for name, value in self._hyperparameter_values.items():
            saved = torch.tensor(value, dtype=torch.float64, device="cpu")
            destination[f"{prefix}hyperparameter_{name}"] = saved

    def load_state_dict(
        self, state_dict: Mapping[str, Any], strict: bool = True, assign: bool = False
    ) -> Any:
        # torch would copy the keys that match, and only then complain of the others.
        ours = self.state_dict().keys()
        if strict and isinstance(state_dict, Mapping) and state_dict.keys() != ours:
            raise InputError(
                f"the checkpoint lacks {[key for key in ours if key not in state_dict]}, and has "
                f"{[key for key in state_dict if key not in ours]} besides; if it is from another "
                "optimizer, strict=False loads what fits"
            )
        return super().load_state_dict(state_dict, strict, assign)

    def _load_from_state_dict(
        self,
        state_dict: dict[str, Any],
        prefix: str,
        local_metadata: dict[str, Any],
        strict: bool,
        missing_keys: list[str],
        unexpected_keys: list[str],
        error_msgs: list[str],
    ) -> None:
        assign = local_metadata.get("assign_to_params_buffers", False)
        self._check_checkpoint(state_dict, prefix, assign)
        names = {f"{prefix}hyperparameter_{name}": name for name in self._hyperparameter_values}
        ours = {f"{prefix}table_shapes", *names}
        missing_keys.extend(sorted(ours - state_dict.keys()))
        others = {key: value for key, value in state_dict.items() if key not in ours}
        super()._load_from_state_dict(
            others, prefix, local_metadata, strict, missing_keys, unexpected_keys, error_msgs
        )
        if self._hyperparameter_tensor.device != self.weights.device:  # after assign=True
            self._place_hyperparameters()
        for key in names.keys() & state_dict.keys():
            self.hyperparameters[names[key]] = state_dict[key]

    def _check_checkpoint(self, state_dict: Mapping[str, Any], prefix: str, assign: bool) -> None:
        """Refuses before any copy, so that a wrong checkpoint changes nothing."""
        # Flat tensors of the right size can still hold other tables.
        saved, shapes = state_dict.get(f"{prefix}table_shapes"), self._table_shapes().tolist()
        if isinstance(saved, Tensor) and saved.tolist() != shapes:
            raise InputError(
                f"the checkpoint's tables have [rows, dim] = {saved.tolist()}, not {shapes}"
            )
        current: dict[str, Tensor] = {}
        self._save_to_state_dict(current, "", keep_vars=False)  # state_dict() would run hooks
        for key, ours in current.items():
            if prefix + key not in state_dict:
                continue
            saved, owner = state_dict[prefix + key], f"the checkpoint's {prefix + key}"
            if not isinstance(saved, Tensor):
                raise InputError(f"{owner} must be a tensor, not {type(saved).__name__}")
            if saved.shape != ours.shape:
                raise InputError(
                    f"{owner} has shape {list(saved.shape)}, not {list(ours.shape)}: it is for "
                    "other tables or another optimizer"
                )
            if key.startswith("hyperparameter_"):
                checked_value(key.removeprefix("hyperparameter_"), saved.item())
            elif assign and key in ("weights", "anchor"):
                dtype_name(saved.dtype, owner)
            elif assign and saved.dtype != ours.dtype:
                raise InputError(f"{owner} must be {ours.dtype} to be assigned, not {saved.dtype}")
