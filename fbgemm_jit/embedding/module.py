"""`TableBatchedEmbedding`, the training module."""

import math
from collections.abc import Iterable, Sequence
from typing import Any, Literal

import torch
from torch import Tensor

from fbgemm_jit.embedding import convert, launch, operators
from fbgemm_jit.embedding.hyperparameters import OptimizerView, checked_value
from fbgemm_jit.embedding.inputs import Inputs
from fbgemm_jit.embedding.layout import Pooling
from fbgemm_jit.embedding.plan import Plan, dtype_name
from fbgemm_jit.embedding.stored import StoredTables
from fbgemm_jit.embedding.table import Table, find_table, integer_or_none
from fbgemm_jit.errors import InputError
from fbgemm_jit.optim import Optimizer
from fbgemm_jit.optim.trace import trace


class TableBatchedEmbedding(StoredTables):
    """Embedding tables that are looked up in one call, and updated by the backward pass.

    Args:
        tables: the tables, each a `Table`.
        optimizer: a fused optimizer from `fbgemm_jit.optim`, or your own. With None, `weights` is
            a parameter that gets a gradient, for any optimizer of torch's.
        features: the table of each feature, by position or name. By default, each table in turn.
        pooling: "sum" or "mean" over each bag, or "none" for a row per id.
        dtype: of the rows: float32, float16 or bfloat16. Sums and states are always float32.
        output_dtype: by default, that of the rows.
        sparse: with no optimizer, whether the gradient is a sparse tensor.
        stochastic_rounding: whether a fused update rounds 16-bit rows at random, without bias.
        max_gradient: clips each element of the output's gradient to this magnitude.
        bad_ids: "raise" on an id outside its table, or "skip" it as if its row were zeros.
        seed: for the first rows and the rounding. By default, drawn from torch's generator.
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
    ) -> None:
        if not (isinstance(tables, Sequence) and tables and all(type(t) is Table for t in tables)):
            raise InputError(f"tables must be a list of one or more Table, not {tables!r:.200}")
        if bad_ids not in ("raise", "skip"):
            raise InputError(f"bad_ids must be 'raise' or 'skip', not {bad_ids!r}")
        rule, hyperparameters = (None, {}) if optimizer is None else trace(optimizer)
        if "max_gradient" in hyperparameters:
            raise InputError("max_gradient is the module's hyperparameter; rename the optimizer's")
        bound = checked_value("max_gradient", max_gradient)
        chosen = range(len(tables)) if features is None else features
        if isinstance(chosen, str) or not isinstance(chosen, Iterable):
            raise InputError(f"features must be a list of positions or names, not {features!r}")
        plan = Plan(
            tables=tuple(tables),
            features=tuple(find_table(tables, table) for table in chosen),
            pooling=pooling,
            output_dtype=None if output_dtype is None else dtype_name(output_dtype, "output_dtype"),
            rule=rule,
            sparse=bool(sparse),
            stochastic_rounding=bool(stochastic_rounding),
            skip_bad_ids=bad_ids == "skip",
        )
        plan.check_row_dtype(dtype, "dtype")
        super().__init__(
            plan, {"max_gradient": bound, **hyperparameters}, _seed(seed), dtype, device
        )
        self._needs_no_bags = pooling == "none" and len(plan.features) == 1
        self.reset_parameters()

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
            result.table_weights(table).copy_(source)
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
        # Not through attributes: nn.Module's __getattr__ would add a third to a small call.
        buffers: Any = self._buffers
        anchor = self._parameters["anchor"]
        weights = self.weights if anchor is None else buffers["weights"]
        if (offsets is None) == (lengths is None):
            if offsets is not None or not self._needs_no_bags or not isinstance(indices, Tensor):
                raise InputError("pass either offsets or lengths")
            offsets = torch.arange(2, device=weights.device) * indices.numel()
        if lengths is not None:
            offsets = operators.offsets_from(lengths, weights.device)
        if per_sample_weights is not None:
            per_sample_weights = _in_float32(per_sample_weights)
        assert offsets is not None
        inputs = Inputs(
            weights,
            [buffers[key] for key in self._state_keys],
            buffers["_hyperparameter_tensor"],
            buffers["step"],
            buffers["seed"],
            indices,
            offsets,
            per_sample_weights,
            None if batch_sizes is None else _as_sizes(batch_sizes),
            self._plan_text,
            self.training,
        )
        if self._sparse and torch.compiler.is_compiling() and torch.is_grad_enabled():
            # A compiled graph cannot hold a sparse gradient.
            return torch.compiler.disable(operators.lookup)(anchor, inputs)  # type: ignore[no-any-return]
        return operators.lookup(anchor, inputs)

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
        shapes = [f"{t.name + ': ' if t.name else ''}{t.rows} x {t.dim}" for t in plan.tables]
        if len(shapes) > 8:
            shapes[6:] = [f"and {len(shapes) - 6} more"]
        parts = [f"[{', '.join(shapes)}]", f"pooling={plan.pooling!r}"]
        if plan.rule:
            values = (
                f"{name}={self.hyperparameters[name]:g}" for name in plan.rule.hyperparameters
            )
            parts.append(f"optimizer={plan.rule.name}({', '.join(values)})")
        unusual = {
            "features": plan.features != tuple(range(len(plan.tables))) and list(plan.features),
            "dtype": self.weights.dtype != torch.float32 and self.weights.dtype,
            "output_dtype": plan.output_dtype and f"torch.{plan.output_dtype}",
            "sparse": plan.sparse,
            "stochastic_rounding": not plan.stochastic_rounding and "False",
            "max_gradient": bound < math.inf and bound,
            "bad_ids": plan.skip_bad_ids and "'skip'",
        }
        return ", ".join([*parts, *(f"{name}={value}" for name, value in unusual.items() if value)])


def _seed(seed: int | None) -> int:
    if seed is None:
        return int(torch.randint(2**63 - 1, (), device="cpu"))
    value = integer_or_none(seed)
    if value is None or not 0 <= value < 2**63:
        raise InputError(f"seed must be an integer from 0 to 2**63 - 1, not {seed!r}")
    return value


def _in_float32(per_sample_weights: Tensor) -> Tensor:
    if not isinstance(per_sample_weights, Tensor):
        kind = type(per_sample_weights).__name__
        raise InputError(f"per_sample_weights must be a tensor, not {kind}")
    dtype = per_sample_weights.dtype
    is_other_float = dtype is not torch.float32 and dtype.is_floating_point
    return per_sample_weights.float() if is_other_float else per_sample_weights


def _as_sizes(batch_sizes: Any) -> list[int]:
    sizes = batch_sizes.tolist() if hasattr(batch_sizes, "tolist") else batch_sizes
    if isinstance(sizes, (list, tuple)):  # older torch.compile cannot trace a union
        sizes = [s if isinstance(s, (int, torch.SymInt)) else integer_or_none(s) for s in sizes]
        if all(size is not None for size in sizes):
            return sizes
    raise InputError(f"batch_sizes must be a list of integers, not {batch_sizes!r:.200}")
