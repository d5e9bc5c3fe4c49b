"""How a set of trained tables is pickled, saved and loaded."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from fbgemm_jit.embedding import checkpoint
from fbgemm_jit.embedding.placed import checkpoint as placed
from fbgemm_jit.embedding.placed.files import Files
from fbgemm_jit.embedding.placed.host import HostOptions, HostTables
from fbgemm_jit.embedding.stored import StoredTables
from fbgemm_jit.errors import InputError


class SavedTables(StoredTables):
    def __getstate__(self) -> dict[str, Any]:
        # The plan's text is the one stored form of the tables.
        state = {key: value for key, value in super().__getstate__().items() if key != "tables"}
        if self.weights.dtype is torch.float8_e4m3fn:  # whose storage plain pickle cannot load
            state["_buffers"] = self._buffers | {"weights": self.weights.view(torch.uint8)}
            state["_weights_dtype"] = self.weights.dtype
        if state.pop("_placed_operands", None):
            state["_host"] = self._host and self._host.saved()
            state["_files"] = self._files and self._files.steps
        return state

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        if "_weights_dtype" in state:
            self.weights = self.weights.view(self.__dict__.pop("_weights_dtype"))
        plan, dtype, host, files = self._plan, self.weights.dtype, None, None
        self.tables = plan.tables
        if plan.uses_host:
            options, contents = state["_host"]
            contents = contents | {"weights": contents["weights"].view(dtype)}
            host = HostTables(plan, HostOptions(**options), self.weights.device, contents, dtype)
        if plan.has_files:
            files = Files(plan, dtype, None, self._file_buffer_bytes)
            try:
                placed.check_file_steps(state["_files"], files)
            except InputError:
                files.close()
                raise
        self._adopt(host, files)
        self._advise_memory()

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        destination.update(
            {prefix + key: value for key, value in checkpoint.layout(self._plan).items()}
        )
        if self._plan.is_placed:
            destination[prefix + placed.STORES_KEY] = placed.stores(self._plan)
        for key, tensor in self._host.settle().items() if self._host else ():
            destination[prefix + placed.HOST + key] = tensor.detach()
        if self._files:
            destination[prefix + placed.STEPS_KEY] = torch.tensor(self._files.steps, device="cpu")
        # By name, so that a checkpoint does not depend on their order or their number.
        for name, value in self._hyperparameter_values.items():
            saved = torch.tensor(value, dtype=torch.float64, device="cpu")
            destination[f"{prefix}hyperparameter_{name}"] = saved

    def load_state_dict(
        self, state_dict: Mapping[str, Any], strict: bool = True, assign: bool = False
    ) -> Any:
        # torch would copy the keys that match, and only then complain of the others.
        ours = [key for key in self.state_dict() if not placed.is_about_placement(key)]
        given = list(state_dict) if isinstance(state_dict, Mapping) else ours
        given = [key for key in given if not placed.is_about_placement(str(key))]
        if strict and set(given) != set(ours):
            raise InputError(
                f"the checkpoint lacks {[key for key in ours if key not in given]}, and has "
                f"{[key for key in given if key not in ours]} besides; to take only the rows "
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
        pieces: list[tuple[str, int, Tensor]] = []
        if self._plan.is_placed or prefix + placed.STORES_KEY in state_dict:
            if assign:
                raise InputError("assign=True cannot load tables with a placement or a path")
            pieces = placed.saved_rows(state_dict, prefix, self._plan, self.weights.dtype)
            placed.check_files(state_dict, prefix, self._plan, self._files)
            keys = self._plan.parts_by_key(self.weights.dtype)
            rows_here = {key: current[key] for key in keys if prefix + key in state_dict}
            state_dict = placed.without_rows(state_dict, prefix, rows_here)
        checkpoint.check_entries(state_dict, prefix, current, assign)
        # All room on the disk is claimed before the first row changes.
        copies = [(self._view(key, table), rows) for key, table, rows in pieces]
        for target, rows in copies:
            target.copy_(rows)
        names = {f"{prefix}hyperparameter_{name}": name for name in self._hyperparameter_values}
        ours = {*(prefix + key for key in checkpoint.layout(self._plan)), *names}
        missing_keys.extend(sorted(ours - state_dict.keys()))
        others = {key: value for key, value in state_dict.items() if key not in ours}
        super()._load_from_state_dict(
            others, prefix, local_metadata, strict, missing_keys, unexpected_keys, error_msgs
        )
        for position, table in self._files.tables.items() if self._files else ():
            if any(position == loaded for _, loaded, _ in pieces):
                table.file.write_step(int(self.step))
        if self._hyperparameter_tensor.device != self.weights.device:  # after assign=True
            self._place_hyperparameters()
        for key in names.keys() & state_dict.keys():
            if not state_dict[key].is_meta:
                self.hyperparameters[names[key]] = state_dict[key]
