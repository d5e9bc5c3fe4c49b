"""What FBGEMM's split and dense modules have in common."""

import functools
import logging
import uuid
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from fbgemm_jit.compat.assertions import expect
from fbgemm_jit.compat.common.batches import as_vector, look_up_without_strays, tables_of_features
from fbgemm_jit.compat.configs.enums import PoolingMode
from fbgemm_jit.compat.configs.row_types import SparseType, sparse_type_int_to_dtype
from fbgemm_jit.compat.training import scripting
from fbgemm_jit.compat.training.gradient_masks import limit_to_features
from fbgemm_jit.compat.training.steps import Scalars
from fbgemm_jit.compat.training.variable_batches import running_sums
from fbgemm_jit.embedding import launch, operators
from fbgemm_jit.embedding.store import (
    DTYPE_NAMES,
    Inputs,
    Plan,
    StoredModule,
    TablePlan,
    encode_rows,
    row_chunks,
)
from fbgemm_jit.runtime.memory import prefer_huge_pages

# The attributes that FBGEMM reads at each call, and that we build into the plan and its numbers.
_SETTINGS = "pooling_mode", "output_dtype", "optimizer_args", "gwd_start_iter", "gwd_lower_bound"
# The private attributes in the first release's pickles that are now kept elsewhere.
_OF_VERSION_1 = """
    _cache _cache_size _cache_writes _counts _enforce_hbm _has_max_counter _host_iter _is_pooled
    _hyperparameter_values _hyperparameters _is_sparse _kernel_states _kernel_uvm _last_capture
    _placements _plan_text _reads_step _records _scales_lookup _seed _spare_anchor _start_slot
    _states _sweep _sweep_settings _updates _uvm_names _weights_name
"""


class TrainedTables(StoredModule):
    """The base of FBGEMM's split and dense modules.

    It keeps no pointer and no view, since TorchRec replaces the tensors.
    """

    __jit_ignored_attributes__ = "_store", "_scalars", "_optimizer", "_sweep", "_step_settings"

    def __init__(
        self,
        shapes: Sequence[tuple[int, int]],
        feature_table_map: list[int] | None,
        pooling_mode: PoolingMode,
        weights_precision: SparseType,
        output_dtype: SparseType,
        device: torch.device,
    ) -> None:
        super().__init__()
        features = tables_of_features(feature_table_map, len(shapes))
        expect(len(shapes) > 0, "embedding_specs is empty")
        expect(
            set(features) <= set(range(len(shapes))) and len(features) >= len(shapes),
            f"feature_table_map must give a feature to each of the {len(shapes)} tables, "
            f"but is {features}",
        )
        expect(
            output_dtype.as_dtype() in DTYPE_NAMES,
            f"output_dtype must be FP32, FP16 or BF16, not {output_dtype.name}",
        )
        expect(
            weights_precision.name in ("FP32", "FP16", "BF16", "INT8", "NFP8"),
            f"rows of {weights_precision.name} cannot be trained; "
            "use FP32, FP16, BF16, INT8 or NFP8",
        )
        self.uuid = str(uuid.uuid4())
        self.current_device = device
        self.feature_table_map = features
        self.pooling_mode = pooling_mode
        self.weights_precision = weights_precision
        self.output_dtype = output_dtype.as_int()
        self._shapes = [(int(rows), int(dim)) for rows, dim in shapes]
        self._feature_dims = [self._shapes[table][1] for table in features]
        self._scalars = Scalars()
        self.total_D = sum(self._feature_dims)
        self.max_D = max(dim for _, dim in self._shapes)
        *first_rows, self.total_hash_size = running_sums([rows for rows, _ in self._shapes])
        self.total_hash_size_bits = self.total_hash_size.bit_length()

        self.add_buffer("D_offsets", running_sums(self._feature_dims), torch.int32)
        starts = [first_rows[table] for table in features]
        self.add_buffer("hash_size_cumsum", [*starts, self.total_hash_size])
        self.register_buffer("feature_dims", torch.tensor(self._feature_dims, device="cpu"))

    def __setattr__(self, name: str, value: Any) -> None:
        is_change = name in self.__dict__
        super().__setattr__(name, value)
        if isinstance(value, Tensor) and not torch.compiler.is_compiling():
            prefer_huge_pages(value.detach() if type(value) is nn.Parameter else value)
        if is_change and name in _SETTINGS:
            self._store.use(self._make_plan())

    def __prepare_scriptable__(self) -> "TrainedTables":
        scripting.link(self)
        return self

    def __getstate__(self) -> dict[str, Any]:
        return {k: v for k, v in super().__getstate__().items() if k != scripting.LINK}

    @scripting.in_python
    def log(self, msg: str) -> None:
        """Logs a message about these tables, at the level INFO."""
        logging.getLogger("fbgemm_jit").info("tables %s: %s", self.uuid, msg)

    @scripting.in_python
    def split_embedding_weights(self) -> list[Tensor]:
        """Gives a view of each table. INT8 rows end with 8 more bytes: their scale and bias.

        One that is kept while a cached table trains needs `flush`.
        """
        return [self._store.view(self, "weights", table) for table in range(len(self._shapes))]

    def init_embedding_weights_uniform(self, min_val: float, max_val: float) -> None:
        """Draws all rows uniformly between two bounds."""
        for rows, (_, dim) in zip(self.split_embedding_weights(), self._shapes, strict=True):
            if rows.itemsize > 1:
                rows.uniform_(min_val, max_val)
            elif not rows.is_meta:
                for chunk in row_chunks(len(rows), 4 * dim):
                    values = rows.new_empty(len(rows[chunk]), dim, dtype=torch.float32)
                    encode_rows(values.uniform_(min_val, max_val), rows[chunk])

    def _make_plan(self, **fields: Any) -> Plan:
        """Reads the module's settings. A subclass gives the `fields` that are its own."""
        fields.setdefault("tables", tuple(TablePlan(dim) for _, dim in self._shapes))
        plan = Plan(
            **fields,
            features=tuple(map(int, self.feature_table_map)),
            pooling=("sum", "mean", "none")[PoolingMode(self.pooling_mode)],
            output=DTYPE_NAMES[sparse_type_int_to_dtype(self.output_dtype)],
        )
        plan.check_row_dtype(self.weights_precision.as_dtype(), "weights_precision")
        return plan

    def add_buffer(
        self, name: str, values: object, dtype: torch.dtype = torch.int64, persistent: bool = True
    ) -> None:
        """Registers some numbers as a buffer on the module's device."""
        tensor = torch.tensor(values, dtype=dtype, device=self.current_device)
        self.register_buffer(name, tensor, persistent)

    def _adopt(self) -> None:
        self._store.adopt(self)
        weights = self._store.weights(self)
        if self._scalars.follow(weights, self._store.plan):
            self.current_device = weights.device
        if weights.dtype != self.weights_precision.as_dtype():
            self.weights_precision = SparseType.from_dtype(weights.dtype)

    def _current_weights(self, is_eager: bool) -> Tensor:
        """Gives the device's rows, after catching up with whoever has replaced them."""
        store = self._store
        if is_eager and self._buffers["D_offsets"] is not store.watched:
            self._follow_loader()
        weights, scalars = store.weights(self), self._scalars
        if weights.device != scalars.updates.device or (
            is_eager and weights.dtype is not scalars.dtype
        ):
            # Outside any graph, which would drop an update that writes only to its own tensors.
            torch.compiler.disable(self._adopt)()
            return store.weights(self)
        return weights

    def _sample_weights(
        self, given: Tensor, wanted: Tensor | None, offsets: Tensor, totals: list[int] | None
    ) -> Tensor | None:
        """Gives the per-sample weights as kernels take them, or None if nothing is pooled."""
        if self.pooling_mode == PoolingMode.NONE:
            return None
        weights = as_vector(given if given.dtype is torch.float32 else given.float())
        if wanted is None or not weights.requires_grad:
            return weights
        return limit_to_features(weights, wanted, offsets, len(self._feature_dims), totals)

    def _look_up_without_strays(self, anchor: Tensor | None, inputs: Inputs) -> Tensor:
        launch.check(self._store, inputs)
        look_up = functools.partial(operators.lookup, self._store, anchor)
        return look_up_without_strays(look_up, inputs, self.pooling_mode != PoolingMode.NONE)

    def _take_state_of_version_1(self) -> dict[str, Any]:
        """Takes out the first release's private attributes, and keeps the rounding noise going."""
        old = {k: vars(self).pop(k) for k in _OF_VERSION_1.split() if k in vars(self)}
        self._scalars = Scalars(old["_updates"], old["_seed"])
        return old
