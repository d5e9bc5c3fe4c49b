"""`TableBatchedEmbedding`, the training module."""

import math
from collections.abc import Sequence
from typing import Any, Literal

import torch
from torch import Tensor

from fbgemm_jit.embedding import batch, convert, launch, operators
from fbgemm_jit.embedding.hyperparameters import OptimizerView, checked_value
from fbgemm_jit.embedding.inputs import Inputs
from fbgemm_jit.embedding.layout import Pooling, layout_fields, summarize
from fbgemm_jit.embedding.placed import launch as placed
from fbgemm_jit.embedding.placed.host import CachePolicy, HostMemory, HostOptions, cache_statistics
from fbgemm_jit.embedding.plan import Plan, dtype_name
from fbgemm_jit.embedding.saved import SavedTables
from fbgemm_jit.embedding.table import Table, integer_or_none, row_chunks
from fbgemm_jit.embedding.values import encode_rows
from fbgemm_jit.errors import InputError
from fbgemm_jit.optim import Optimizer
from fbgemm_jit.optim.trace import trace


class TableBatchedEmbedding(SavedTables):
    """Embedding tables that are looked up in one call, and updated by the backward pass.

    Args:
        tables: the tables, each a `Table`.
        optimizer: a fused optimizer from `fbgemm_jit.optim`, or your own. With None, `weights` is
            a parameter that gets a gradient, for any optimizer of torch's.
        features: the table of each feature, by position or name. By default, each table in turn.
        pooling: "sum" or "mean" over each bag, or "none" for a row per id.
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
    """

    def __init__(
        self,
        tables: Sequence[Table],
        optimizer: Optimizer | None = None,
        *,
        features: Sequence[int | str] | None = None,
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
    ) -> None:
        fields = layout_fields(tables, Table, features, pooling, bad_ids)
        rule, hyperparameters = (None, {}) if optimizer is None else trace(optimizer)
        if "max_gradient" in hyperparameters:
            raise InputError("max_gradient is the module's hyperparameter; rename the optimizer's")
        bound = checked_value("max_gradient", max_gradient)
        plan = Plan(
            **fields,
            output_dtype=None if output_dtype is None else dtype_name(output_dtype, "output_dtype"),
            rule=rule,
            sparse=bool(sparse),
            stochastic_rounding=bool(stochastic_rounding),
        )
        plan.check_row_dtype(dtype, "dtype")
        options = HostOptions(cache_rows, cache_policy, host_memory)
        numbers = {"max_gradient": bound, **hyperparameters}
        buffer_bytes = _natural("file_buffer_bytes", file_buffer_bytes)
        super().__init__(plan, numbers, _seed(seed), dtype, device, options, buffer_bytes)
        self._needs_no_bags = pooling == "none" and len(plan.features) == 1
        if self._files and seed is None:
            self._initial_seed = self._files.seed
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
        if options.get("device") is None:
            options.pop("device", None)
        options = convert.shared_options(implied, options)
        device, trains = options.pop("device", None), options.pop("requires_grad", True)
        result = cls(tables, optimizer, **options, device="meta").to_empty(device=device)
        for table, source in enumerate(rows):
            for chunk in row_chunks(len(source), source[0].nbytes):
                encode_rows(source[chunk], result.table_weights(table)[chunk])
        return result.requires_grad_(trains)

    def forward(
        self,
        indices: Tensor,
        offsets: Tensor | None = None,
        per_sample_weights: Tensor | None = None,
        *,
        lengths: Tensor | None = None,
        batch_sizes: Sequence[int] | None = None,
    ) -> Tensor:
        """Looks up a batch, whose bags are ordered by feature and then by sample.

        Args:
            indices: the ids of all bags, end to end. Each is a row of its feature's table.
            offsets: where each bag starts in `indices`, and then `len(indices)`.
            per_sample_weights: a factor for each id.
            lengths: the number of ids in each bag, in place of `offsets`.
            batch_sizes: the number of bags of each feature, if they differ.

        Returns:
            `[batch, sum of the features' dims]`. With `batch_sizes`, each feature's `[bags, dim]`
            block, flattened and end to end. Without pooling, `[len(indices), dim]`.
        """
        inputs = self._inputs(indices, offsets, per_sample_weights, lengths, batch_sizes)
        anchor = self._parameters["anchor"]
        if self._sparse and torch.compiler.is_compiling() and torch.is_grad_enabled():
            # A compiled graph cannot hold a sparse gradient.
            return torch.compiler.disable(operators.lookup)(anchor, inputs)  # type: ignore[no-any-return]
        return operators.lookup(anchor, inputs)

    def prefetch(
        self,
        indices: Tensor,
        offsets: Tensor | None = None,
        *,
        lengths: Tensor | None = None,
        batch_sizes: Sequence[int] | None = None,
    ) -> None:
        """Loads a coming batch's rows from their files, or on this stream into the cache."""
        is_traced = torch.compiler.is_compiling()
        prefetch = torch.compiler.disable(placed.prefetch) if is_traced else placed.prefetch
        prefetch(self._inputs(indices, offsets, None, lengths, batch_sizes))

    def cache_statistics(self, reset: bool = False) -> dict[str, float]:
        """The "hit_rate" of the cache, and the counts behind it. It waits for the GPU."""
        return cache_statistics(self._host, reset)

    def _inputs(
        self,
        indices: Tensor,
        offsets: Tensor | None,
        factors: Tensor | None,
        lengths: Tensor | None,
        batch_sizes: Sequence[int] | None,
    ) -> Inputs:
        # Not through attributes: nn.Module's __getattr__ would add a third to a small call.
        buffers: Any = self._buffers
        weights = self.weights if self._parameters["anchor"] is None else buffers["weights"]
        bags = batch.read(
            weights, indices, offsets, factors, lengths, batch_sizes, self._needs_no_bags
        )
        states = [buffers[key] for key in self._state_keys]
        states.extend(self._placed_operands)
        return Inputs(
            weights,
            states,
            buffers["_hyperparameter_tensor"],
            buffers["step"],
            buffers["seed"],
            indices,
            *bags,
            self._plan_text,
            self.training,
        )

    def synchronize(self) -> None:
        """Waits for the GPU, and raises any bad id or offset that it has met."""
        launch.raise_pending_fault(self._plan, self.weights)

    def as_optimizer(self) -> torch.optim.Optimizer:
        """A view of the hyperparameters for torch's learning-rate schedulers to drive."""
        if self.anchor is None:
            raise InputError("these tables have no fused optimizer; give one of torch's `weights`")
        return OptimizerView(self.anchor, self.hyperparameters)

    def extra_repr(self) -> str:
        plan, bound = self._plan, self.hyperparameters["max_gradient"]
        optimizer = None
        if plan.rule:
            values = (
                f"{name}={self.hyperparameters[name]:g}" for name in plan.rule.hyperparameters
            )
            optimizer = f"{plan.rule.name}({', '.join(values)})"
        return summarize(
            plan,
            [""] * len(plan.tables),
            optimizer=optimizer,
            dtype=self.weights.dtype != torch.float32 and self.weights.dtype,
            output_dtype=plan.output_dtype and f"torch.{plan.output_dtype}",
            sparse=plan.sparse,
            stochastic_rounding=not plan.stochastic_rounding and "False",
            max_gradient=bound < math.inf and bound,
        )


def _seed(seed: int | None) -> int:
    if seed is None:
        return int(torch.randint(2**63 - 1, (), device="cpu"))
    return _natural("seed", seed)


def _natural(name: str, given: int) -> int:
    value = integer_or_none(given)
    if value is None or not 0 <= value < 2**63:
        raise InputError(f"{name} must be an integer from 0 to 2**63 - 1, not {given!r}")
    return value
