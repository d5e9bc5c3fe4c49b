"""`TableBatchedEmbedding`, the training module."""

import contextlib
import dataclasses
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Literal

import torch
from torch import Tensor, nn

from fbgemm_jit.embedding import (
    convert,
    limits,
    operators,
    row_values,
    rules,
    trained_checkpoint,
    version1,
)
from fbgemm_jit.embedding.checks import check_ids
from fbgemm_jit.embedding.deltas.ledger import LEDGER_KEY, Ledger
from fbgemm_jit.embedding.feature import Features, direct_plan
from fbgemm_jit.embedding.hyperparameters import (
    OWN_CONSTRUCTOR,
    PREFIX,
    Hyperparameters,
    OptimizerView,
)
from fbgemm_jit.embedding.keyed import entries as keyed_entries
from fbgemm_jit.embedding.keyed.access import KeyedAccess, refuse_while_waiting
from fbgemm_jit.embedding.keyed_table import KeyedTable
from fbgemm_jit.embedding.native import NativeModule
from fbgemm_jit.embedding.store import Inputs, Plan, encode_rows, row_chunks, sharding
from fbgemm_jit.embedding.store.formats import dtype_name
from fbgemm_jit.embedding.store.magnitudes import check_cast
from fbgemm_jit.embedding.store.options import CachePolicy, HostMemory
from fbgemm_jit.embedding.store.plan import Pooling
from fbgemm_jit.embedding.store.values import write_first_rows
from fbgemm_jit.embedding.table import Table, checked_integer, plan_fields, store_options
from fbgemm_jit.embedding.torch_calls import look_up_each
from fbgemm_jit.embedding.updates import Settings, Updater, checked_mode, install_hooks
from fbgemm_jit.embedding.warm_start import Sources, WarmStart, warm_start
from fbgemm_jit.errors import InputError
from fbgemm_jit.optim import Optimizer
from fbgemm_jit.optim.rule import Rule


class TableBatchedEmbedding(NativeModule):
    """Embedding tables that are looked up in one call, and updated by a fused optimizer.

    Args:
        tables: the tables, each a `Table` or a `KeyedTable`.
        optimizer: a fused optimizer from `fbgemm_jit.optim`, or your own. With None, `weights` is
            a parameter that gets a gradient, for any optimizer of torch's.
            A table may have its own.
        update: when a fused optimizer changes the rows: at the "step" of a torch optimizer that has
            this module's parameter, or in the "backward" pass of each lookup. "auto" is "step" once
            there is such an optimizer, and until then makes one update for each backward pass.
        follow_schedule: whether the rows' learning rate rises and falls with that optimizer's.
        features: the table of each feature, by position or name. By default, each table in turn.
            A dict gives the features names, for calls by name, and may hold `Feature`s.
        pooling: "sum", "mean" or "max" over each bag, or "none" for a row per id.
        dtype: of the rows: float32, float16 or bfloat16; or, with a fused optimizer, float8_e4m3fn
            or uint8, which gives each row a scale and a bias. Sums and states are always float32.
        output_dtype: by default that of the rows, or float32 for 8-bit rows.
        sparse: with no optimizer, whether the gradient is a sparse tensor.
        stochastic_rounding: whether a fused update rounds small rows at random, without bias.
        max_gradient: clips each element of the output's gradient to this magnitude.
        bad_ids: "raise" on an id outside its table, or "skip" it as if its row were zeros.
        seed: for the first rows and the rounding. By default, drawn from torch's generator, or
            that of the tables' files.
        cache_rows: the size of the one cache of all "cached" tables. By default, a fifth of them.
        cache_policy: evicts the least recently used row, "lru", or the least frequently, "lfu".
        host_memory: whether a GPU's host tables are pinned and "mapped", or "managed" by CUDA.
        file_buffer_bytes: the memory that may hold changes to the tables' files, which are then
            written together. That is quicker for large tables, but a kill loses what is held.
        accept_torn_files: opens files whose rows may be of different steps, as after a crash of the
            system or when they were copied at different moments, and makes a lost one anew.
    """

    step: Tensor
    seed: Tensor
    anchor: nn.Parameter | None
    _is_averaged_by_rows = True
    _has_built_in_checks = False
    _derived_numbers: tuple[str, ...] = ()

    def __init__(
        self,
        tables: Sequence[Table | KeyedTable],
        optimizer: Optimizer | None = None,
        *,
        update: Literal["auto", "step", "backward"] = "auto",
        follow_schedule: bool = False,
        features: Features | None = None,
        pooling: Pooling = "sum",
        dtype: torch.dtype = torch.float32,
        output_dtype: torch.dtype | None = None,
        sparse: bool = False,
        stochastic_rounding: bool = True,
        max_gradient: float | None = None,
        bad_ids: Literal["raise", "skip"] = "raise",
        seed: int | None = None,
        device: torch.device | str | None = None,
        cache_rows: int | None = None,
        cache_policy: CachePolicy = "lru",
        host_memory: HostMemory = "mapped",
        file_buffer_bytes: int = 0,
        accept_torn_files: bool = False,
    ) -> None:
        super().__init__()
        fields = plan_fields(tables, (Table, KeyedTable), features, pooling, bad_ids)
        traced, numbers = rules.trace_all(optimizer, tables, fields["tables"])
        numbers = {"max_gradient": limits.checked_number("max_gradient", max_gradient), **numbers}
        plan = Plan(
            **fields | traced,
            output=None if output_dtype is None else dtype_name(output_dtype, "output_dtype"),
            sparse=bool(sparse),
            stochastic_rounding=bool(stochastic_rounding),
        )
        plan.check_row_dtype(dtype, "dtype")
        rules.check(plan, bool(follow_schedule))
        self._has_built_in_checks = limits.has_built_in_checks(optimizer)
        self._derived_numbers = limits.derived_numbers(
            optimizer, plan.rule.hyperparameters if plan.rule else ()
        )
        self._settings = Settings(
            update=_checked_update(update, plan),
            is_held=False,
            follows_schedule=bool(follow_schedule),
        )
        budget = checked_integer(file_buffer_bytes, "file_buffer_bytes", 0, 2**63 - 1)
        options = store_options(cache_rows, cache_policy, host_memory, file_buffer_bytes=budget)
        self._initial_seed = _seed(seed)
        self._allocate(tables, plan, options, dtype, device)
        self._add_optimizer(numbers)
        self._store.prepared[OWN_CONSTRUCTOR] = limits.own_constructor(optimizer)
        self._store.open_files(self, self._initial_seed, bool(accept_torn_files))
        files = self._store.files
        with files.undone_on_failure() if files else contextlib.nullcontext():
            if files and seed is None:
                self._initial_seed = files.seed
            self._adopt()
            self._start()

    @classmethod
    def from_modules(
        cls, modules: convert.Modules, optimizer: Optimizer | None = None, **options: Any
    ) -> "TableBatchedEmbedding":
        """Copies `nn.EmbeddingBag` or `nn.Embedding` modules, from a list or a dict of names.

        Pooling, dtype, device and sparseness follow the modules, unless `options` say otherwise.
        """
        tables, rows, implied = convert.read_modules(modules)
        if optimizer is not None:
            options.setdefault("sparse", False)
            for t, each in enumerate(implied if any(o["requires_grad"] for o in implied) else ()):
                tables[t] = dataclasses.replace(tables[t], frozen=not each.pop("requires_grad"))
        if options.get("device") is None:
            options.pop("device", None)
        options = convert.shared_options(implied, options)
        device, trains = options.pop("device", None), options.pop("requires_grad", True)
        result = cls(tables, optimizer, **options, device="meta").to_empty(device=device)
        for table, source in enumerate(rows):
            check_cast(source, result.weights.dtype, result._store.plan.describe_table(table))
            for chunk in row_chunks(len(source), source[0].nbytes):
                encode_rows(source[chunk], result.table_weights(table)[chunk])
        return result.requires_grad_(trains)

    @property
    def update(self) -> str:
        """When the rows are updated: "step", "backward", or "auto" until an optimizer has them."""
        updater = self._store.updater
        return str(updater.mode if updater else self._settings["update"])

    @update.setter
    def update(self, mode: str) -> None:
        self._settings["update"] = _checked_update(mode, self._store.plan)

    @property
    def hyperparameters(self) -> Hyperparameters:
        """The optimizer's numbers, and `max_gradient`. Assign to an entry to change it."""
        return Hyperparameters(self)

    def table_hyperparameters(self, table: int | str) -> Hyperparameters:
        """Gives the numbers of a table's own optimizer, or the module's if it has none."""
        position = self._position(table)
        return Hyperparameters(self, position if self._store.plan.tables[position].rule else None)

    def freeze(self, table: int | str, frozen: bool = True) -> None:
        """Stops the updates of a table, or with False has them go on."""
        store, position = self._store, self._position(table)
        changed = dataclasses.replace(self._tables[position], frozen=frozen)
        if frozen == (position in store.plan.frozen):
            return
        plan = rules.with_frozen(store.plan, position, frozen)
        rules.check(plan, self._settings["follows_schedule"])
        if store.updater.pending and store.updater.pending.uses:
            raise InputError("a gradient is waiting; call freeze after the step, or zero_grad()")
        store.use(plan)
        self._tables = (*self._tables[:position], changed, *self._tables[position + 1 :])

    def table_values(
        self, table: int | str, ids: Tensor | None = None, *, differentiable: bool = False
    ) -> Tensor:
        """Gives a table's rows, or only those of `ids`, in float32 and as a lookup reads them.

        If they are `differentiable`, their gradient joins that of the lookups, in one update.
        A keyed table's are in the order of `table_keys`, and a key that it lacks has zeros,
        unless they are `differentiable`: that is a lookup, which may add it.
        """
        store, position = self._store, self._position(table)
        is_keyed = store.plan.tables[position].keys is not None
        if differentiable:
            if ids is None and is_keyed:
                ids = self.table_keys(position)
            elif ids is None:
                ids = torch.arange(self._tables[position].rows, device=self.weights.device)
            plan, anchor = direct_plan(store.text, position), self._parameters["anchor"]

            def look_up(ids: Tensor, offsets: Tensor) -> Tensor:
                fields: list[Any] = [*self._inputs(ids, offsets, None, None, None)]
                fields[4] = plan
                return operators.lookup(store, anchor, Inputs(*fields))

            return look_up_each(look_up, ids)
        if is_keyed:
            return KeyedAccess(self, position).values(ids)
        if ids is None:
            return row_values.read_all(self, position)
        check_ids(ids, store.layout(self.weights.dtype), position)
        return row_values.read(self, position, ids)

    def table_state(self, table: int | str) -> dict[str, Tensor]:
        """Gives a table's optimizer states by name, as `[rows, dim]` or `[rows]` views.

        A keyed table's are copies, in the order of `table_keys`.
        """
        position, plan, views = self._position(table), self._store.plan, {}
        for key, slot in plan.group_of(position).table_states.items() if plan.rule else ():
            if plan.tables[position].keys:
                view = KeyedAccess(self, position).state(key)
            else:
                view = self._store.view(self, key, position)
            views[slot.name] = view if slot.kind == "element" else view.squeeze(1)
        return views

    def table_keys(self, table: int | str) -> Tensor:
        """Gives the keys that have a row in a keyed table."""
        return KeyedAccess(self, self._position(table)).keys()

    def table_statistics(self, table: int | str) -> dict[str, int]:
        """Gives a keyed table's "size" in keys, and its "admissions" and "evictions" so far."""
        return KeyedAccess(self, self._position(table)).statistics()

    def update_rows(self, table: int | str, ids: Tensor, values: Tensor) -> None:
        """Overwrites the rows of some keys with floats, `[len(ids), dim]`, and adds any it lacks.

        Of a key that is repeated, the last row counts. The optimizer's states stay as they are.
        """
        KeyedAccess(self, self._position(table)).write(ids, values)

    def evict(self, table: int | str, keys: Tensor) -> int:
        """Removes keys from a keyed table, and returns how many of them it had."""
        return KeyedAccess(self, self._position(table)).evict(keys)

    def reset_parameters(self) -> None:
        """Draws rows from the seed, uniformly within ±1/sqrt(rows), and restarts the optimizer.

        Keyed tables lose all their keys.
        """
        store = self._store
        if store.files and any(store.files.steps):
            raise InputError("this would wipe out what the files have learned; delete them instead")
        if store.keyed:
            refuse_while_waiting(store, "reset_parameters")
            store.keyed.clear()
        store.flush_cache(self, empties=True)
        for name in (*self._state_keys, *list(store.names.host.values())[1:]):
            getattr(self, name).zero_()
        with sharding.gathered(self):
            self._start()

    def warm_start(
        self, state_dict: Mapping[str, Any], *, prefix: str = "", sources: Sources | None = None
    ) -> WarmStart:
        """Takes tables by name from a checkpoint of other tables, features, pooling or rule.

        States and the step come too if the rule is the same. The hyperparameters stay, as do the
        rows and tables that the checkpoint lacks. It gives a report of what it took.

        Args:
            state_dict: of a training module, of `nn.Embedding` or `nn.EmbeddingBag` modules that
                have the tables' names, or just a matrix for each name.
            prefix: what the keys begin with, such as "tables." in a whole model's checkpoint.
            sources: for some tables, their name or position in the checkpoint, or None for none.
        """
        with sharding.gathered(self):
            return warm_start(self, state_dict, prefix, sources)

    def take_delta(self) -> dict[str, Tensor]:
        """Gives the rows that have changed and the keys that have gone since the last delta.

        It is for `apply_delta` of the modules that `quantize(..., deltas=True)` has made from this
        one. Its tensors are copies, on the CPU, and `torch.save` or safetensors can store them.
        """
        return self._ledger.take(self)

    def flush(self) -> None:
        """Writes changed rows from the cache to their tables, and from memory to their files."""
        self._store.flush_cache(self)
        if self._store.files:
            self._store.files.flush()

    def close(self) -> None:
        """Flushes the files, and leaves them to another writer. Their tables are then unusable."""
        if self._store.files:
            self._store.files.close()

    def as_optimizer(self) -> torch.optim.Optimizer:
        """Gives an optimizer for schedulers to drive. With update="step", it steps the rows."""
        if self.anchor is None:
            raise InputError("these tables have no fused optimizer; give one of torch's `weights`")
        return OptimizerView(self)

    def extra_repr(self) -> str:
        """Describes the tables, and the options that are not the defaults."""
        plan, bound, show = self._store.plan, self._max_gradient(), self._describe_rule
        return self._summary(
            [
                (f" by {show(table.rule, t)}" if table.rule else "") + " (frozen)" * table.frozen
                for t, table in enumerate(plan.tables)
            ],
            optimizer=plan.rule and plan.rule != rules.ONLY_OWN and show(plan.rule),
            update=plan.rule and repr(self.update),
            follow_schedule=self._settings["follows_schedule"],
            dtype=self.weights.dtype != torch.float32 and self.weights.dtype,
            output_dtype=plan.output and f"torch.{plan.output}",
            sparse=plan.sparse,
            stochastic_rounding=not plan.stochastic_rounding and "False",
            max_gradient=bound < math.inf and bound,
        )

    @property
    def _ledger(self) -> Ledger:
        ledger: Ledger = self._store.prepared.setdefault(Ledger, Ledger())
        return ledger

    def _table_as_read(self, table: int) -> Any:
        """Gives a table with the options that its lookups have."""
        return self._store.plan.tables[table]

    def _describe_rule(self, rule: Rule, table: int | None = None) -> str:
        numbers = Hyperparameters(self, table)
        values = (f"{name}={numbers[name]:g}" for name in rule.hyperparameters)
        return f"{rule.name}({', '.join(values)})"

    @torch.inference_mode(False)
    def _add_optimizer(self, numbers: dict[str, float]) -> None:
        """Adds the parameter, and the scalars that kernels read."""
        store, weights = self._store, self.weights
        if store.plan.rule is None:
            del self.weights
            self.weights = nn.Parameter(weights)
            self.register_parameter("anchor", None)
        else:
            # As a parameter, the rows would cost torch's optimizers and DDP each as much again.
            dtype = weights.dtype if weights.itemsize > 1 else torch.float32
            self.anchor = nn.Parameter(weights.new_empty(0, dtype=dtype))
        self._state_keys = [key for key in store.names.device if key.startswith("state_")]
        self._number_keys = [PREFIX + name for name in numbers]
        for name in ("step", "seed"):
            self.register_buffer(name, weights.new_zeros((), dtype=torch.int64))
        for name, number in numbers.items():
            self.register_buffer(PREFIX + name, weights.new_empty((), dtype=torch.float64))
            store.constants.write(self, PREFIX + name, limits.as_stored(number))
        keyed_entries.add_placeholders(store, self)

    def _start(self) -> None:
        """Draws the first rows. Files keep theirs, and the step follows them."""
        store = self._store
        store.constants.write(self, "seed", self._initial_seed)
        self.step.fill_(max(store.files.steps) if store.files else 0)
        for position, table in enumerate(self._tables):
            if isinstance(table, Table) and table.path is None and not self.weights.is_meta:
                rows = store.view(self, "weights", position)
                for chunk in row_chunks(table.rows, (4 if rows.is_cuda else 32) * table.dim):
                    ids = torch.arange(chunk.start, chunk.stop, device=rows.device)
                    origin = self._initial_seed, position, table.rows
                    write_first_rows(*origin, ids, rows[chunk], table.padding_idx)

    def _own_inputs(self, buffers: dict[str, Tensor], is_eager: bool) -> tuple[Any, ...]:
        states = [buffers[key] for key in self._state_keys] if self._state_keys else ()
        # torch.compile would take a float64 scalar for a float, and trace the whole graph again.
        holder = buffers if is_eager else self._number_vectors
        numbers = [holder[key] for key in self._number_keys]
        return self.training, states, numbers, buffers["step"], buffers["seed"], None

    def _adopt(self) -> None:
        super()._adopt()
        install_hooks()
        if self._store.keyed and self._store.keyed.pieces:
            self._store.watched = None  # so that the next use meets `_check_assigned`
        if self._store.plan.rule and self._store.updater is None:
            self._store.updater = Updater(self, "anchor", self._settings)
        self._number_vectors = {key: getattr(self, key).data.view(1) for key in self._number_keys}

    def _inputs_for_update(self, indices: Tensor, offsets: Tensor) -> Inputs:
        """Gives the `Inputs` of a waiting gradient's batch, with the tensors as they are now."""
        return self._inputs(indices, offsets, None, None, None)

    def _max_gradient(self) -> float:
        return limits.as_read(self._store.constants.read(self, PREFIX + "max_gradient"))

    def _check_assigned(self) -> None:
        super()._check_assigned()
        trained_checkpoint.take_assigned(self)

    def _read_checkpoint(
        self, entries: dict[str, Any], prefix: str, assign: bool
    ) -> Callable[[], None]:
        return trained_checkpoint.read(self, entries, prefix, assign, super()._read_checkpoint)

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        trained_checkpoint.save(self, destination, prefix, keep_vars)

    def _upgrade(self) -> None:
        version1.upgrade(self, Table)
        self._has_built_in_checks = limits.is_built_in(self._store.plan.rule)
        self._settings = Settings(update="auto", is_held=False, follows_schedule=False)

    def _current_hyperparameter_tensor(self) -> None:
        """Does nothing, but release 0.1's pickles of `as_optimizer()` name this method."""

    def __getstate__(self) -> dict[str, Any]:
        pairs = zip(self._tables, self._store.plan.tables, strict=True)
        return super().__getstate__() | {
            "_tables": tuple(rules.for_pickle(*each) for each in pairs),
            LEDGER_KEY: self._ledger.entry(),
        }

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        trained_checkpoint.finish_unpickling(self)

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "_is_fsdp_managed_module":
            self._store.is_sharded |= sharding.is_divided(self._parameters.get("weights"))
            if self._store.updater:
                self._store.updater.refuse_sharding()
        if isinstance(value, nn.Parameter) and name in self.__dict__.get("_buffers", ()):
            value = value.detach()  # or nn.Module would turn the buffer into a parameter
        is_number = name in self.__dict__.get("_number_vectors", ())
        if is_number or name in ("step", "seed"):
            trained_checkpoint.check_scalar(self, name, value)
        super().__setattr__(name, value)
        if is_number:
            self._number_vectors[name] = value.data.view(1)


def _checked_update(update: object, plan: Plan) -> str:
    if checked_mode(update) != "auto" and plan.rule is None:
        raise InputError(f"update={update!r} needs a fused optimizer")
    if update == "backward" and plan.parts:
        raise InputError(
            "these features take several lookups, each of which would make an update of its own "
            'under update="backward"; leave it at "auto", or divide them among modules'
        )
    return str(update)


def _seed(seed: int | None) -> int:
    """Checks a seed, or with None draws one from torch's generator."""
    if seed is None:
        return int(torch.randint(2**63 - 1, (), device="cpu"))
    return checked_integer(seed, "seed", 0, 2**63 - 1)  # type: ignore[no-any-return]
