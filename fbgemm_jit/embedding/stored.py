"""The tensors of a set of tables: how they are made, read, moved, saved and loaded."""

import math
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from fbgemm_jit.embedding import checkpoint
from fbgemm_jit.embedding.hyperparameters import Hyperparameters
from fbgemm_jit.embedding.plan import Plan, plan_from_text
from fbgemm_jit.embedding.table import Table, find_table, row_chunks
from fbgemm_jit.embedding.values import decode_rows, encode_rows
from fbgemm_jit.errors import InputError
from fbgemm_jit.jit.memory import prefer_huge_pages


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
        self.tables: tuple[Table, ...] = plan.tables
        self._plan_text = plan.to_text()
        self._hyperparameter_values = hyperparameters
        self._initial_seed = seed
        self._sparse = plan.sparse

        weights = prefer_huge_pages(
            torch.empty(plan.weights_shape(dtype), dtype=dtype, device=device)
        )
        if plan.rule is None:
            self.weights = nn.Parameter(weights)
            self.register_parameter("anchor", None)
        else:
            # Not a parameter, or torch's optimizers and DDP would allocate a table's worth for it.
            self.register_buffer("weights", weights)
            self.anchor = nn.Parameter(
                weights.new_empty(0, dtype=dtype if dtype.itemsize > 1 else torch.float32)
            )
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
    def hyperparameters(self) -> Hyperparameters:
        """The optimizer's numbers, and `max_gradient`. Assign to an entry to change it."""
        return Hyperparameters(self._hyperparameter_values, self._current_hyperparameter_tensor)

    def table_weights(self, table: int | str) -> Tensor:
        """A table's rows, as a view that may be written to.

        It is `[rows, dim]`, and uint8 rows end with 8 more bytes: their scale and bias.
        """
        weights, position = self.weights.detach(), find_table(self.tables, table)
        rows, _, first, stride = self._plan.placement(position, weights.dtype)
        return weights.view(-1)[first : first + rows * stride].view(rows, stride)

    def table_values(self, table: int | str) -> Tensor:
        """A table's rows, decoded into a new float32 tensor."""
        rows = self.table_weights(table)
        return rows.clone() if rows.dtype is torch.float32 else decode_rows(rows)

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
        # torch's CPU generator reads only the low half of a seed.
        seed = self._initial_seed ^ self._initial_seed >> 32
        generator = torch.Generator(self.weights.device).manual_seed(seed)
        for position, table in enumerate(self.tables):
            bound, rows = 1 / math.sqrt(table.rows), self.table_weights(position)
            if rows.itemsize > 1:
                rows.uniform_(-bound, bound, generator=generator)
                continue
            if rows.is_floating_point():  # or a large table would round to zeros
                bound = max(bound, torch.finfo(rows.dtype).smallest_normal)
            for chunk in row_chunks(table.rows, 4 * table.dim):
                values = rows.new_empty(len(rows[chunk]), table.dim, dtype=torch.float32)
                encode_rows(values.uniform_(-bound, bound, generator=generator), rows[chunk])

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
        old, new = self.weights.dtype, fn(self.weights.new_empty(0)).dtype
        self._plan.check_row_dtype(new, "the tables")
        if old != new and torch.uint8 in (old, new):
            raise InputError(f"rows cannot be cast from {old} to {new}: uint8 rows have a scaling")
        was_meta = self.weights.is_meta
        fixed = [buffer for key, buffer in self._buffers.items() if key != "weights"]
        if new.itemsize == 1:  # autograd has few operations on such an anchor
            fixed.append(self.anchor)

        def keeping_dtypes(tensor: Tensor) -> Tensor:
            if any(tensor is buffer for buffer in fixed):
                probe = fn(tensor.new_empty(0))
                if probe.dtype != tensor.dtype:
                    return tensor.to(probe.device)
            return fn(tensor)

        super()._apply(keeping_dtypes, recurse)
        self._advise_memory()
        # `to_empty` keeps no contents.
        with torch.inference_mode(self.step.is_inference()):
            for name, value in self._hyperparameter_values.items():
                self.hyperparameters[name] = value
            if was_meta:
                self._reset_optimizer()
        return self

    def __setattr__(self, name: str, value: Any) -> None:
        # nn.Module would turn the buffer into a parameter, which fused tables must not be.
        is_buffer = name in self.__dict__.get("_buffers", ())
        super().__setattr__(
            name, value.detach() if is_buffer and isinstance(value, nn.Parameter) else value
        )

    def __getstate__(self) -> dict[str, Any]:
        # The plan's text is the one stored form of the tables.
        state = {key: value for key, value in super().__getstate__().items() if key != "tables"}
        if self.weights.dtype is torch.float8_e4m3fn:  # whose storage plain pickle cannot load
            state["_buffers"] = self._buffers | {"weights": self.weights.view(torch.uint8)}
            state["_weights_dtype"] = self.weights.dtype
        return state

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        if "_weights_dtype" in state:
            self.weights = self.weights.view(self.__dict__.pop("_weights_dtype"))
        self.tables = self._plan.tables
        self._advise_memory()

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        destination.update(
            {prefix + key: value for key, value in checkpoint.layout(self._plan).items()}
        )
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
                f"{[key for key in state_dict if key not in ours]} besides; to take only the rows "
                "of another optimizer's, load {'weights': checkpoint['weights']} with strict=False"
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
        current: dict[str, Tensor] = {}
        self._save_to_state_dict(current, "", keep_vars=False)  # state_dict() would run hooks
        checkpoint.check_layout(state_dict, prefix, self._plan)
        checkpoint.check_entries(state_dict, prefix, current, assign)
        names = {f"{prefix}hyperparameter_{name}": name for name in self._hyperparameter_values}
        ours = {*(prefix + key for key in checkpoint.layout(self._plan)), *names}
        missing_keys.extend(sorted(ours - state_dict.keys()))
        others = {key: value for key, value in state_dict.items() if key not in ours}
        super()._load_from_state_dict(
            others, prefix, local_metadata, strict, missing_keys, unexpected_keys, error_msgs
        )
        if self._hyperparameter_tensor.device != self.weights.device:  # after assign=True
            self._place_hyperparameters()
        for key in names.keys() & state_dict.keys():
            if not state_dict[key].is_meta:
                self.hyperparameters[names[key]] = state_dict[key]
