"""What the training and the serving module have in common: their calls, and their checkpoints."""

import contextlib
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from fbgemm_jit.embedding import checkpoint, launch, named, operators, scripted
from fbgemm_jit.embedding.checks import as_signed, check_indices, read_batch
from fbgemm_jit.embedding.feature import features_of
from fbgemm_jit.embedding.store import Inputs, Names, Options, Plan, Store, StoredModule, moving
from fbgemm_jit.embedding.store.inputs import NOT_PLACED, make_inputs
from fbgemm_jit.embedding.store.magnitudes import check_cast
from fbgemm_jit.embedding.store.plan import Sizes
from fbgemm_jit.embedding.store.store import check_device_for_files
from fbgemm_jit.embedding.store.tensors import is_plain
from fbgemm_jit.embedding.table import find_table
from fbgemm_jit.errors import InputError

_UNNAMED_ROWS = (
    "the checkpoint's rows or states came without its table_shapes and table_names, so the tables "
    "could get each other's"
)
_BY_NAME = "use warm_start(checkpoint) to take its tables by name"


class NativeModule(StoredModule):
    """The base of the training and the serving module.

    It shows each tensor of its store as a buffer, named as in a checkpoint.
    """

    weights: Tensor
    _tables: tuple[Any, ...]
    # Which of "weights" and the keys that identify the tables have come, while others have not.
    _loaded_pieces: frozenset[str] = frozenset()
    __prepare_scriptable__ = scripted.prepare

    def _make_store(self, plan: Plan, sizes: Sizes, options: Options, dtype: torch.dtype) -> Store:
        forms = Store(plan, sizes).layout(dtype).forms
        device = {key: key for key in (*forms["device"], *["step"] * (not plan.is_quantized))}
        host = {key: checkpoint.HOST + key for key in forms["host"]}
        names = Names(device, host, "table_shapes", ("anchor",) * (plan.rule is not None))
        return Store(plan, sizes, names, options)

    def _allocate(
        self, tables: Sequence[Any], plan: Plan, options: Options, dtype: torch.dtype, device: Any
    ) -> None:
        """Makes the module's store, and its tensors as buffers."""
        # Loaders make a model on the meta device first, where a file's table has no use.
        is_pointless = device is None and plan.has_files and torch.empty(0).is_meta
        device = torch.empty(0, device="cpu" if is_pointless else device).device
        check_device_for_files(plan, device)
        self._tables, sizes = tuple(tables), tuple(table._to_plan()[1] for table in tables)
        self._store = store = self._make_store(plan, sizes, options, dtype)
        for (region, key), tensor in moving.allocate(store, store.layout(dtype), device).items():
            name = key if region == "device" else store.names.host[key]
            if hasattr(self, name):
                raise InputError(f"a state cannot be named {key.removeprefix('state_')!r}")
            self.register_buffer(name, tensor)

    @property
    def tables(self) -> tuple[Any, ...]:
        """The descriptions of the module's tables, in order."""
        return self._tables

    def forward(
        self,
        indices: Any,
        offsets: Any = None,
        per_sample_weights: Any = None,
        *,
        lengths: Any = None,
        batch_sizes: Sequence[int] | None = None,
        concatenate_as: str | None = None,
    ) -> Any:
        """Looks up a flat batch, whose bags are ordered by feature and then by sample, or a dict.

        Args:
            indices: the ids of all bags, end to end. Each is a row of its feature's table. If the
                features have names, it may be a KeyedJaggedTensor or a dict of each one's ids:
                `[batch]`, `[batch, length]`, nested, or end to end. The next three are then dicts.
            offsets: where each bag starts in `indices`, and then `len(indices)`.
            per_sample_weights: a factor for each id.
            lengths: the number of ids in each bag, in place of `offsets`.
            batch_sizes: in a flat batch, the number of bags of each feature, if they differ.
            concatenate_as: in a call by name, the one key for all pooled outputs, side by side.

        Returns:
            `[batch, sum of the features' dims]`. With `batch_sizes`, each feature's `[bags, dim]`
            block, flattened and end to end. Without pooling, `[len(indices), dim]`. A call by name
            gives a dict, with `[batch, dim]` for a pooled feature, and the ids' form for another.
        """
        store = self._store
        if type(indices) is not Tensor or store.groups or concatenate_as is not None:
            requests = self._requests(indices, offsets, per_sample_weights, lengths, batch_sizes)
            if requests:
                return named.look_up(
                    store.plan.feature_names, requests, self._look_up, concatenate_as
                )
            if concatenate_as is not None:
                raise InputError("concatenate_as needs ids by name")
        inputs = self._inputs(indices, offsets, per_sample_weights, lengths, batch_sizes)
        return operators.lookup(store, self._parameters.get("anchor"), inputs)

    def prefetch(
        self,
        indices: Any,
        offsets: Any = None,
        *,
        lengths: Any = None,
        batch_sizes: Sequence[int] | None = None,
    ) -> None:
        """Loads a coming batch's rows from their files, or on this stream into the cache."""
        is_traced = torch.compiler.is_compiling()
        prefetch = torch.compiler.disable(launch.prefetch) if is_traced else launch.prefetch
        requests = self._requests(indices, offsets, None, lengths, batch_sizes)
        for request in requests:
            prefetch(self._store, self._inputs_of(request))
        if not requests:
            prefetch(self._store, self._inputs(indices, offsets, None, lengths, batch_sizes))

    def table_weights(self, table: int | str) -> Tensor:
        """Gives a table's stored rows, as a view that may be written to.

        Trained uint8 rows end with 8 more bytes, their scale and bias. Quantized rows are bytes,
        with their padding; of a served file they are a copy, which takes memory only if written to.
        """
        store, position = self._store, self._position(table)
        if store.plan.tables[position].keys:
            raise InputError(
                f"{store.plan.describe_table(position)} is keyed, so its rows have no order; use "
                "table_values and update_rows"
            )
        return store.view(self, "weights", position)

    def cache_statistics(self, reset: bool = False) -> dict[str, float]:
        """Gives the "hit_rate" of the cache, and the counts behind it. It waits for the GPU."""
        with self._store.turn(self) as cache:
            if cache is None:
                raise InputError("there is no cache: no table has placement='cached'")
            return cache.statistics(reset)

    def synchronize(self) -> None:
        """Waits for the GPU, and raises any bad id or offset that it has met."""
        launch.synchronize(self._store, self.weights)

    def load_state_dict(
        self, state_dict: Mapping[str, Any], strict: bool = True, assign: bool = False
    ) -> Any:
        """Loads a checkpoint of the same model. One that does not fit changes nothing."""
        # torch would copy the keys that match, and only then complain of the others.
        check = self._check_keys if strict else None if assign else self._check_rows_are_named
        hook = check and self._register_load_state_dict_pre_hook(check)
        with hook or contextlib.nullcontext():
            return super().load_state_dict(state_dict, strict, assign)

    def _position(self, table: int | str) -> int:
        """Finds a table for an accessor."""
        self._follow_loader()
        return find_table(self._store.positions, len(self._tables), table)

    def _requests(
        self, ids: Any, offsets: Any, weights: Any, lengths: Any, batch_sizes: Any
    ) -> list[named.Request]:
        """Gives the lookups of a call by name, and none for a flat call that can be served."""
        store = self._store
        if named.is_by_name(ids):
            if batch_sizes is not None:
                raise InputError("ids by name have their own batch sizes; leave out batch_sizes")
            if not torch.compiler.is_compiling():
                self._follow_loader()
            names, device = store.plan.feature_names, self.weights.device
            return named.read(names, store.groups, device, ids, offsets, weights, lengths)
        if store.groups[1:] or (store.groups and offsets is None and lengths is None):
            raise InputError(
                f"pass a dict with the ids of {list(store.plan.feature_names)!r:.300}, not a "
                f"{type(ids).__name__}"
            )
        if isinstance(ids, Tensor) and ids.is_nested:
            check_indices(ids, ids.device)
        return []

    def _look_up(self, request: named.Request) -> Tensor:
        anchor = None if request.group.is_frozen else self._parameters.get("anchor")
        return operators.lookup(self._store, anchor, self._inputs_of(request))

    def _inputs_of(self, request: named.Request) -> Inputs:
        indices, offsets, weights, batch_sizes, _ = request.batch
        inputs = self._inputs(indices, offsets, weights, None, None)
        fields: Any = (*inputs[:3], batch_sizes, request.group.text, *inputs[5:])
        return Inputs(*fields)

    def _inputs(
        self,
        indices: Tensor,
        offsets: Tensor | None,
        per_sample_weights: Tensor | None,
        lengths: Tensor | None,
        batch_sizes: Sequence[int] | None,
    ) -> Inputs:
        """Gathers a flat batch and the module's present tensors into the `Inputs` of a call."""
        # Not through attributes: nn.Module's __getattr__ would add a third to a small call. Nor as
        # `self._buffers`, whose sizes torch.compile would fix in its graph.
        store, buffers = self._store, self.__dict__["_buffers"]
        is_eager = not torch.compiler.is_compiling()
        if is_eager and buffers["table_shapes"] is not store.watched:
            self._follow_loader()
        if store.has_keys:
            indices = as_signed(indices)
        weights = buffers.get("weights")
        weights = self.weights if weights is None else weights
        if (
            offsets is None
            or lengths is not None
            or per_sample_weights is not None
            or batch_sizes is not None
        ):
            offsets, per_sample_weights, batch_sizes = read_batch(
                store.plan, weights, indices, offsets, per_sample_weights, lengths, batch_sizes
            )
        fields: Any = (
            (indices, offsets, per_sample_weights, batch_sizes, store.text, store.handle, weights)
            + self._own_inputs(buffers, is_eager)
            + (store.placed(self) if store.is_placed else NOT_PLACED)
        )
        return make_inputs(fields) if is_eager else Inputs(*fields)

    def _own_inputs(self, buffers: dict[str, Tensor], is_eager: bool) -> tuple[Any, ...]:
        """Gives the fields of `Inputs` from `training` to `remapping`."""
        raise NotImplementedError

    def _adopt(self) -> None:
        with torch.inference_mode(False):
            for key, value in checkpoint.describe(self._store).items():
                self._buffers[key] = torch.tensor(value, device=self.weights.device)
        self._store.adopt(self)
        if "weights" in self._loaded_pieces:
            self._store.watched = None  # so that the next use meets `_check_assigned`

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Any:
        self._follow_loader()
        store, weights = self._store, self.weights
        if is_plain(weights) and weights.is_floating_point() and not store.plan.has_files:
            probe = fn(weights.new_empty(0))
            is_cast = probe.dtype != weights.dtype and not probe.is_meta
            for t in range(len(self._tables)) if is_cast else ():
                rows = store.view(self, "weights", t, writes=False)
                check_cast(rows, probe.dtype, store.plan.describe_table(t))
        return super()._apply(fn, recurse)

    def _check_assigned(self) -> None:
        store = self._store
        if "weights" in self._loaded_pieces:
            raise InputError(
                f"{_UNNAMED_ROWS}; load the whole checkpoint, or in a new module {_BY_NAME}"
            )
        saved = checkpoint.saved_plan(store, self._buffers, "")
        if any(a.region != b.region for a, b in zip(saved.tables, store.plan.tables, strict=True)):
            raise InputError("only load_state_dict can load tables that were placed otherwise")
        if saved.row_alignment != store.plan.row_alignment:
            store.use(store.replan(row_alignment=saved.row_alignment))
            store.cache_tensors = None

    def _check_keys(self, state_dict: Mapping[str, Any], *_: object) -> None:
        """Refuses a checkpoint that lacks a key of the module's, or has others."""

        def counted(keys: Any) -> list[str]:
            own = (key for key in map(str, keys) if "." not in key and key != "_extra_state")
            return [key for key in own if not checkpoint.is_optional(key)]

        given, saved = counted(state_dict), {}  # type: ignore[var-annotated]
        torch.nn.Module._save_to_state_dict(self, saved, "", keep_vars=True)
        if set(given) != set(ours := counted(saved)):
            raise InputError(
                f"the checkpoint lacks {[key for key in ours if key not in given]}, and has "
                f"{[key for key in given if key not in ours]} besides"
                + ("" if self._store.plan.is_quantized else f"; {_BY_NAME}")
            )

    def _check_rows_are_named(self, state_dict: Mapping[str, Any], *_: object) -> None:
        """Refuses a partial checkpoint that has rows, but does not say which table each is of."""
        store = self._store
        keys = store.layout(self.weights.dtype).parts
        has_rows = any(key in state_dict or checkpoint.HOST + key in state_dict for key in keys)
        if has_rows and self._may_mix_up_tables and checkpoint.IDENTITY_KEYS - state_dict.keys():
            raise InputError(f"{_UNNAMED_ROWS}; {_BY_NAME}")

    @property
    def _may_mix_up_tables(self) -> bool:
        """Whether a partial load could give a table another's rows.

        Quantized tables load only from a whole checkpoint.
        """
        return len(self._tables) > 1 and not self._store.plan.is_quantized

    def _read_checkpoint(
        self, entries: dict[str, Any], prefix: str, assign: bool
    ) -> Callable[[], None]:
        # Some loaders give a checkpoint in shards or key by key, so the names may still come.
        whole = checkpoint.IDENTITY_KEYS | {"weights"}
        pieces = self._loaded_pieces | (whole & entries.keys())
        finish_tables = checkpoint.read(self._store, self, entries, prefix, assign)

        def finish() -> None:
            finish_tables()
            is_open = self._may_mix_up_tables and pieces != whole
            self._loaded_pieces = pieces if is_open else frozenset()

        return finish

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        for name in self._store.names.host.values():  # which beside a GPU are no buffers
            destination.setdefault(prefix + name, getattr(self, name).detach())
        for key, value in checkpoint.describe_files(self._store).items():
            destination[prefix + key] = torch.tensor(value, device="cpu")
        if "weights" in self._loaded_pieces:
            # Or a save would vouch for rows that came with no names. Loaders ask between shards.
            destination[prefix + "table_shapes"] = -self._buffers["table_shapes"]  # type: ignore[operator]

    def _summary(self, notes: Sequence[str], **options: object) -> str:
        """Describes the module for `extra_repr`, with a note for each table.

        An option that is false is left out.
        """
        plan = self._store.plan
        shapes = [
            f"{table.name + ': ' if table.name else ''}{table._describe(note)}"
            for table, note in zip(self._tables, notes, strict=True)
        ]
        if len(shapes) > 8:
            shapes[6:] = [f"and {len(shapes) - 6} more"]
        shown = {
            "pooling": not plan.poolings and repr(plan.pooling),
            "optimizer": options.pop("optimizer", None),
            "features": (features := features_of(plan)) != list(range(len(plan.tables)))
            and features,
            **options,
            "bad_ids": plan.skip_bad_ids and "'skip'",
        }
        words = (f"{name}={value}" for name, value in shown.items() if value)
        return ", ".join([f"[{', '.join(shapes)}]", *words])
