"""The split module's optimizer: its native rule, its numbers, and its states by FBGEMM's names."""

import dataclasses
import math
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from fbgemm_jit import optim
from fbgemm_jit.compat.assertions import expect
from fbgemm_jit.compat.configs.optimizer_types import OptimType
from fbgemm_jit.compat.configs.optimizers import (
    CounterBasedRegularizationDefinition,
    CounterWeightDecayMode,
    CowClipDefinition,
    WeightDecayMode,
)
from fbgemm_jit.compat.configs.row_types import SparseType
from fbgemm_jit.compat.training import rules
from fbgemm_jit.compat.training.rules import AVERAGING, PREFIXES, OptimizerArgs
from fbgemm_jit.embedding.store import Layout
from fbgemm_jit.optim.rule import Rule, StateKind

_DO_NOT_COUNT = OptimType.EXACT_SGD, OptimType.EXACT_ADAGRAD, OptimType.LARS_SGD, OptimType.NONE


class _State(NamedTuple):
    """One of an optimizer's states, with FBGEMM's names for it.

    The first release's pickles name this class, and give it four fields.
    """

    name: str
    kind: StateKind
    # Such as "momentum1", and the tensor of it that is not in unified memory.
    prefix: str
    attribute: str
    dtype: torch.dtype = torch.float32


class FusedOptimizer:
    """The split module's rule, numbers and states. The module makes a new one at a change."""

    def __init__(
        self,
        kind: OptimType | optim.Optimizer,
        args: OptimizerArgs,
        global_decay: tuple[int, float],
        own_values: dict[str, float],
        state_dtypes: dict[str, torch.dtype],
        place: str,
    ) -> None:
        """Works out the rule and its states.

        `own_values` are the numbers of a user's optimizer, and `place` is "host" or "dev".
        """
        self.is_own = not isinstance(kind, OptimType)
        self.rule: Rule | None = None
        values = own_values
        if not isinstance(kind, OptimType):
            self.rule = rules.own_rule(kind)[0]
        elif kind is not OptimType.NONE:
            self.rule, values = rules.built_in_rule(kind, args, *global_decay)
        if self.rule and kind is OptimType.PARTIAL_ROWWISE_ADAM:
            are_narrow = (PREFIXES[slot.name] in state_dtypes for slot in self.rule.states)
            mask = sum(is_narrow << i for i, is_narrow in enumerate(are_narrow))
            self.rule = dataclasses.replace(self.rule, narrow_states=mask)
        rule, bound = self.rule, args.max_gradient if args.gradient_clipping else math.inf
        self.numbers = [bound, *values.values(), 0, 1] if rule else [math.inf]

        slots = [(slot.name, slot.kind) for slot in rule.states] if rule else []
        slots = [slot for slot in slots if self.is_own or slot[1] != "shared"]
        in_kernel = len(slots)
        if kind is OptimType.ENSEMBLE_ROWWISE_ADAGRAD:  # no kernel reads its average
            slots.append(("sparse_ema", "element"))
        self.states = []
        for name, scope in slots:
            prefix = f"state_{name}" if self.is_own else PREFIXES[name]
            attribute = prefix if scope == "shared" else f"{prefix}_{place}"
            dtype = state_dtypes.get(prefix, torch.float32)
            self.states.append(_State(name, scope, prefix, attribute, dtype))
        self.kernel_states = [state.attribute for state in self.states[:in_kernel]]

        mode = args.regularization_mode if kind is OptimType.EXACT_ROWWISE_ADAGRAD else None
        self.has_counter = mode in (WeightDecayMode.COUNTER, WeightDecayMode.COWCLIP)
        self.has_max_counter = mode == WeightDecayMode.COUNTER
        self.counts_steps = kind not in _DO_NOT_COUNT
        self.reads_step = rule is not None and rules.reads_step(rule)
        self.scales_lookup = rule is not None and rule.lookup_scale is not None
        # Global decay is off in evaluation, so there its start is put off for ever.
        self.start_slot = 0
        if rule and mode == WeightDecayMode.DECOUPLE_GLOBAL:
            self.start_slot = 1 + rule.hyperparameters.index("start_step")
        needs_step = self.reads_step or kind in (OptimType.ADAM, *AVERAGING)
        self.saves_step = needs_step and not self.has_counter
        # TorchRec saves only what `get_optimizer_state` shows.
        is_adagradw = args.weight_decay_mode == CounterWeightDecayMode.ADAGRADW
        self.shows_step = bool(self.start_slot) or (self.has_max_counter and is_adagradw)
        self.shows_step |= kind is OptimType.ROWWISE_RMSPROP_AR or (self.is_own and self.reads_step)
        self.hides_counts = self.has_max_counter or (needs_step and not self.shows_step)

    @property
    def split_states(self) -> list[_State]:
        """Gives the states that each table has a part of."""
        return [state for state in self.states if state.kind != "shared"]

    @property
    def shown_names(self) -> list[str]:
        """Gives the names under which users see `split_states`.

        FBGEMM calls RMSprop's average a sum.
        """
        others = {} if self.is_own else {"square_avg": "sum"}
        return [others.get(state.name, state.name) for state in self.split_states]

    def views(self, module: nn.Module, layout: Layout) -> list[list[Tensor]]:
        """Gives each table's part of each of `split_states`."""
        views = []
        for _, kind, prefix, attribute, _ in self.split_states:
            names = {"device": attribute, "host": f"{prefix}_uvm"}
            parts = [p.of(getattr(module, names[p.region])) for p in layout.state_parts(kind)[0]]
            views.append(parts if kind == "element" else [part.squeeze(1) for part in parts])
        return [list(table) for table in zip(*views, strict=True)]


def make_args(
    kind: object,
    mode: WeightDecayMode,
    counter: CounterBasedRegularizationDefinition | None,
    cowclip: CowClipDefinition | None,
    **plain: Any,
) -> OptimizerArgs:
    """Flattens the module's arguments. Those in `plain` have their field's name already."""
    counting = (counter or cowclip) if kind is OptimType.EXACT_ROWWISE_ADAGRAD else None
    counter = counter or CounterBasedRegularizationDefinition()
    cowclip = cowclip or CowClipDefinition()
    return OptimizerArgs(
        weight_decay_mode=int(counting.counter_weight_decay_mode if counting else mode),
        counter_halflife=counting.counter_halflife if counting else -1,
        adjustment_iter=counter.adjustment_iter,
        adjustment_ub=counter.adjustment_ub,
        learning_rate_mode=int(counter.learning_rate_mode),
        grad_sum_decay=int(counter.grad_sum_decay),
        tail_id_threshold=counter.tail_id_threshold.val,
        is_tail_id_thresh_ratio=int(counter.tail_id_threshold.is_ratio),
        weight_norm_coefficient=cowclip.weight_norm_coefficient,
        lower_bound=cowclip.lower_bound,
        regularization_mode=int(mode),
        **plain,
    )


def narrow_dtypes(kind: object, dtypes: dict[str, SparseType] | None) -> dict[str, torch.dtype]:
    """Checks `optimizer_state_dtypes`, and gives those of them that count and are not float32."""
    narrow = {k: v.as_dtype() for k, v in (dtypes or {}).items() if v is not SparseType.FP32}
    narrow = {k: v for k, v in narrow.items() if k in ("momentum1", "momentum2")}
    if kind is OptimType.ENSEMBLE_ROWWISE_ADAGRAD:
        return {k: v for k, v in narrow.items() if k == "momentum2"}
    expect(
        dtypes is None or kind in (OptimType.PARTIAL_ROWWISE_ADAM, OptimType.NONE),
        "optimizer_state_dtypes is for PARTIAL_ROWWISE_ADAM and ENSEMBLE_ROWWISE_ADAGRAD",
    )
    is_known = set(narrow.values()) <= {torch.bfloat16} or kind is OptimType.NONE
    expect(is_known, f"optimizer_state_dtypes must be FP32 or BF16, not {dtypes}")
    return narrow
