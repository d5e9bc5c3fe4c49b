"""The members of FBGEMM's split module that hold, show and steer its optimizer."""

import dataclasses
import functools
import math
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from fbgemm_jit import optim
from fbgemm_jit.compat.assertions import expect
from fbgemm_jit.compat.configs.enums import EmbeddingLocation
from fbgemm_jit.compat.configs.optimizer_types import OptimType
from fbgemm_jit.compat.configs.optimizers import (
    CounterWeightDecayMode,
    DoesNotHavePrefix,
    WeightDecayMode,
)
from fbgemm_jit.compat.configs.row_types import SparseType
from fbgemm_jit.compat.training import rules, sweeps
from fbgemm_jit.compat.training.placement import PlacedTables, placements
from fbgemm_jit.compat.training.rules import AVERAGING, PREFIXES, OptimizerArgs
from fbgemm_jit.compat.training.split_state import Spec, apply_split_helper, construct_split_state
from fbgemm_jit.compat.training.tables import split_states
from fbgemm_jit.errors import InputError
from fbgemm_jit.optim.rule import StateKind

_SUFFIXES = "dev", "host", "uvm", "placements", "offsets"
_DO_NOT_COUNT = OptimType.EXACT_SGD, OptimType.EXACT_ADAGRAD, OptimType.LARS_SGD, OptimType.NONE


class _State(NamedTuple):
    name: str
    kind: StateKind
    prefix: str
    attribute: str


class FusedOptimizer(PlacedTables):
    embedding_specs: list[Spec]
    use_cpu: bool
    optimizer: OptimType | optim.Optimizer
    optimizer_args: OptimizerArgs
    weight_decay_mode: WeightDecayMode
    gwd_start_iter: int
    gwd_lower_bound: float
    learning_rate_tensor: Tensor
    iter: Tensor
    max_counter: Tensor
    # The numbers of a user's own optimizer.
    _own_values: dict[str, float]
    # By FBGEMM's names, of the states that are not float32.
    _state_dtypes: dict[str, torch.dtype]
    _kernel_uvm: tuple[str, ...]

    def _choose_rule(self) -> None:
        args, kind = self.optimizer_args, self.optimizer
        if kind is OptimType.NONE:
            self._make_plan(None, sparse=True, stochastic_rounding=False)
            return
        if isinstance(kind, OptimType):
            rule, values = rules.built_in_rule(
                kind, args, self.gwd_start_iter, self.gwd_lower_bound
            )
        else:
            rule, values = rules.own_rule(kind)[0], self._own_values
        if kind is OptimType.PARTIAL_ROWWISE_ADAM:
            is_narrow = (PREFIXES[slot.name] in self._state_dtypes for slot in rule.states)
            mask = sum(narrow << i for i, narrow in enumerate(is_narrow))
            rule = dataclasses.replace(rule, narrow_states=mask)
        self._make_plan(rule, sparse=False, stochastic_rounding=args.stochastic_rounding)
        bound = args.max_gradient if args.gradient_clipping else math.inf
        self._hyperparameter_values = [bound, *values.values(), 0, 1]

    def _make_storage(
        self, dtypes: dict[str, SparseType] | None, given: dict[str, Tensor], in_uvm: bool
    ) -> None:
        self._state_dtypes = self._narrow_dtypes(dtypes)
        self._placements = placements(self.embedding_specs, self.optimizer is not OptimType.NONE)
        self._choose_rule()
        kind, rule, place = self.optimizer, self._plan.rule, "host" if self.use_cpu else "dev"
        is_own = not isinstance(kind, OptimType)
        slots = [(slot.name, slot.kind) for slot in rule.states] if rule else []
        slots = [slot for slot in slots if is_own or slot[1] != "shared"]
        in_kernel = len(slots)
        if kind is OptimType.ENSEMBLE_ROWWISE_ADAGRAD:
            slots.append(("sparse_ema", "element"))
        self._states = []
        for name, scope in slots:
            prefix = f"state_{name}" if is_own else PREFIXES[name]
            attribute = prefix if scope == "shared" else f"{prefix}_{place}"
            self._states.append(_State(name, scope, prefix, attribute))
        self._kernel_states = [state.attribute for state in self._states[:in_kernel]]
        self._weights_name = f"weights_{place}"
        prefixes = ["weights", *(state.prefix for state in self._states if state.kind != "shared")]
        expect(given.keys() <= set(prefixes), f"preallocated_host_buffers may name only {prefixes}")
        wide = [state.prefix for state in self._states if state.kind == "element"]
        if in_uvm and wide:
            self._states_in_host = True
            self._choose_rule()
        if self._plan.uses_host:
            self._uvm_names = tuple(f"{prefix}_uvm" for prefix in ("weights", *wide))
            # No kernel reads ENSEMBLE's average, which is last.
            self._kernel_uvm = self._uvm_names[: len(self._uvm_names) - len(slots) + in_kernel]

        def add(prefix: str, dtype: torch.dtype, rowwise: bool, **options: Any) -> None:
            split = construct_split_state(
                self.embedding_specs, rowwise, prefix == "weights", **options
            )
            apply_split_helper(
                self.register_buffer,
                functools.partial(setattr, self),
                self.current_device,
                self.use_cpu,
                self.feature_table_map,
                split,
                prefix,
                dtype,
                self._enforce_hbm,
                uvm_host_mapped=self.uvm_host_mapped,
                preallocated_host_buffer=given.get(prefix),
            )

        add("weights", self._check_precision(), False, precision=self.weights_precision)
        if rule is None:
            rows = getattr(self, self._weights_name).detach().view(-1, self.max_D)
            setattr(self, self._weights_name, nn.Parameter(rows))
        for _, scope, prefix, _ in self._states:
            dtype = self._state_dtypes.get(prefix, torch.float32)
            if scope == "shared":
                self._add_buffer(prefix, [0], dtype)
            else:
                moved = EmbeddingLocation.MANAGED if in_uvm and scope == "element" else None
                add(prefix, dtype, scope == "row", placement=moved)
        for prefix in sorted(set(PREFIXES.values()) - set(prefixes)):
            for suffix in _SUFFIXES:
                self._add_buffer(f"{prefix}_{suffix}", [0], persistent=False)
        self._make_counters()
        self._follow_weights()

    def _narrow_dtypes(self, dtypes: dict[str, SparseType] | None) -> dict[str, torch.dtype]:
        kind = self.optimizer
        narrow = {k: v.as_dtype() for k, v in (dtypes or {}).items() if v is not SparseType.FP32}
        if kind is OptimType.ENSEMBLE_ROWWISE_ADAGRAD:  # no kernel reads its average
            return {k: v for k, v in narrow.items() if k == "momentum2"}
        expect(
            dtypes is None or kind in (OptimType.PARTIAL_ROWWISE_ADAM, OptimType.NONE),
            "optimizer_state_dtypes is for PARTIAL_ROWWISE_ADAM and ENSEMBLE_ROWWISE_ADAGRAD",
        )
        is_known = set(narrow.values()) <= {torch.bfloat16} or kind is OptimType.NONE
        expect(is_known, f"optimizer_state_dtypes must be FP32 or BF16, not {dtypes}")
        return narrow

    def _make_counters(self) -> None:
        kind, rule, mode = self.optimizer, self._plan.rule, self.weight_decay_mode
        is_rowwise = kind is OptimType.EXACT_ROWWISE_ADAGRAD
        has_counter = is_rowwise and mode in (WeightDecayMode.COUNTER, WeightDecayMode.COWCLIP)
        self._has_max_counter = is_rowwise and mode == WeightDecayMode.COUNTER
        self._reads_step = rule is not None and rules.reads_step(rule)
        self._scales_lookup = rule is not None and rule.lookup_scale is not None
        self._counts = kind not in _DO_NOT_COUNT
        # Global decay is off in evaluation, so there its start is put off for ever.
        self._start_slot = 0
        if rule and is_rowwise and self._scales_lookup:
            self._start_slot = 1 + rule.hyperparameters.index("start_step")
        is_saved = self._reads_step or kind in (OptimType.ADAM, *AVERAGING)
        self._add_buffer("max_counter", [1], torch.float32, persistent=has_counter)
        self._add_buffer("iter", [0], persistent=is_saved and not has_counter)
        self._host_iter = torch.zeros(1, dtype=torch.int64, device="cpu")

    def _load_from_state_dict(self, *args: Any, **kwargs: Any) -> None:
        super()._load_from_state_dict(*args, **kwargs)
        self._host_iter.zero_()

    def _expect_optimizer(self, action: str) -> None:
        if self.optimizer is OptimType.NONE:
            raise NotImplementedError(f"cannot {action}: with OptimType.NONE there is no optimizer")

    @property
    def iter_cpu(self) -> Tensor:
        return self.iter.cpu()

    def get_learning_rate(self) -> float:
        return self.learning_rate_tensor.item()

    def set_learning_rate(self, lr: float) -> None:
        """It counts from the next forward pass."""
        self._expect_optimizer("set the learning rate")
        self.learning_rate_tensor.fill_(lr)

    def set_optimizer_step(self, step: int) -> None:
        self._expect_optimizer("set the step")
        self.iter.fill_(step)
        self._host_iter.fill_(step)

    def update_hyper_parameters(self, params_dict: dict[str, float]) -> None:
        self._expect_optimizer("set hyperparameters")
        is_own = not isinstance(self.optimizer, OptimType)
        known = (
            self._own_values if is_own else ("eps", "beta1", "beta2", "weight_decay", "lower_bound")
        )
        for name in params_dict:
            if name != "lr" and name not in known:
                raise NotImplementedError(f"{name!r} cannot be set; there are {['lr', *known]}")
        changes: dict[str, Any] = {name: float(value) for name, value in params_dict.items()}
        if "lr" in changes:
            self.set_learning_rate(changes.pop("lr"))
        if changes and is_own:
            self._own_values = self._own_values | changes
            self._choose_rule()
            self._follow_weights()
        elif changes:
            self.__dict__["gwd_lower_bound"] = changes.pop("lower_bound", self.gwd_lower_bound)
            self.optimizer_args = self.optimizer_args._replace(**changes)

    def split_optimizer_states(self) -> list[list[Tensor]]:
        """Views of each table's states. With no state, the list is empty."""
        self._expect_optimizer("show states")
        rows, views = [rows for rows, _ in self._shapes], []
        for state in self._states:
            flat = getattr(self, state.attribute).detach()
            if state.kind == "row":
                views.append(flat.split(rows))
            elif state.kind == "element":
                views.append(split_states(flat, self._plan, getattr(self, f"{state.prefix}_uvm")))
        return [list(table) for table in zip(*views, strict=True)]

    def get_optimizer_state(self) -> list[dict[str, Tensor]]:
        """The same views by name. TorchRec saves no others, so some rules add `iter`."""
        names = [state.name for state in self._states if state.kind != "shared"]
        shared = {s.name: getattr(self, s.attribute) for s in self._states if s.kind == "shared"}
        is_adagradw = self.optimizer_args.weight_decay_mode == CounterWeightDecayMode.ADAGRADW
        is_own = not isinstance(self.optimizer, OptimType)
        if (
            self._start_slot
            or (self._has_max_counter and is_adagradw)
            or (is_own and self._reads_step)
        ):
            shared["iter"] = self.iter
        tables = self.split_optimizer_states()
        return [dict(zip(names, views, strict=True)) | shared for views in tables]

    def get_optimizer_buffer(self, state: str) -> Tensor:
        self._expect_optimizer("show a buffer")
        if state == "weights_uvm":
            self._settle()
        buffer = self._buffers.get(state)
        if buffer is None:
            raise InputError(f"the module has no buffer {state!r}")
        return buffer

    def get_states(self, prefix: str) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor]:
        if not hasattr(self, f"{prefix}_physical_offsets"):
            raise DoesNotHavePrefix(f"the module stores no {prefix!r}")
        if prefix == "weights":
            self._settle()
        dev, host, uvm = (getattr(self, f"{prefix}_{suffix}") for suffix in _SUFFIXES[:3])
        places = torch.tensor(getattr(self, f"{prefix}_physical_placements"), dtype=torch.int32)
        return dev, host, uvm, places, torch.tensor(getattr(self, f"{prefix}_physical_offsets"))

    def get_all_states(self) -> list[tuple[Tensor, Tensor, Tensor, Tensor, Tensor]]:
        prefixes = (state.prefix for state in self._states if state.kind != "shared")
        return [self.get_states(prefix) for prefix in ("weights", *prefixes)]

    def ema_inplace(self, emainplace_mode: dict[str, float]) -> None:
        settings = [emainplace_mode[name] for name in sweeps.EMA_SETTINGS]
        sweeps.average("ema", self._averaged("ema"), self._plan, int(self.iter), settings)

    def ensemble_and_swap(self, ensemble_mode: dict[str, float]) -> None:
        settings = [ensemble_mode[name] for name in sweeps.ENSEMBLE_SETTINGS]
        tensors = self._averaged("ensemble")
        sweeps.average("ensemble", tensors, self._plan, int(self.iter), settings)

    def _averaged(self, kind: str) -> list[Tensor]:
        """The tensors that `sweeps.average` takes."""
        if not torch.compiler.is_compiling():
            self._follow_outside_changes()
        names = [self._states[1].attribute] if kind == "ensemble" else []
        tensors = [self._current_weights(), *map(self._tensor, (*names, *self._uvm_names))]
        return [tensor.detach() for tensor in (*tensors, *(self._cache or ()))]

    def reset_embedding_weight_momentum(
        self,
        pruned_indices: Tensor,
        pruned_indices_offsets: Tensor,
        logical_table_ids: Tensor,
        buffer_ids: Tensor,
    ) -> None:
        """Zeroes some rows and their sums, under EXACT_ROWWISE_ADAGRAD only.

        `logical_table_ids` names features. `buffer_ids` gives each its run of `pruned_indices`.
        """
        self._expect_optimizer("reset rows")
        if self.optimizer is not OptimType.EXACT_ROWWISE_ADAGRAD:
            self._settle()  # TorchRec goes on to write these rows through views that it has kept
            return
        tables, states = self._table_views(), self.split_optimizer_states()
        ends = pruned_indices_offsets.tolist()
        with self._editing():
            for feature, run in zip(logical_table_ids.tolist(), buffer_ids.tolist(), strict=True):
                table, rows = (
                    self.feature_table_map[feature],
                    pruned_indices[ends[run] : ends[run + 1]],
                )
                rows = rows.to(self.current_device, torch.int64)
                tables[table].view(torch.uint8).index_fill_(0, rows, 0)
                states[table][0].index_fill_(0, rows, 0)
