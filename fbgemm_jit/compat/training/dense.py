"""FBGEMM's module whose tables get a gradient."""

import torch
from torch import Tensor, nn

from fbgemm_jit.compat.common.batches import as_offsets, as_unchecked
from fbgemm_jit.compat.configs.enums import EmbeddingLocation, PoolingMode, check_location
from fbgemm_jit.compat.configs.row_types import SparseType
from fbgemm_jit.compat.training import variable_batches
from fbgemm_jit.compat.training.scripting import in_python
from fbgemm_jit.compat.training.tables import TrainedTables
from fbgemm_jit.embedding import operators
from fbgemm_jit.embedding.store import Inputs, Names, Store
from fbgemm_jit.errors import InputError
from fbgemm_jit.runtime.backends import CPU, backend_of
from fbgemm_jit.runtime.dispatch import may_skip_dispatcher
from fbgemm_jit.runtime.memory import prefer_huge_pages

__all__ = ["DenseTableBatchedEmbeddingBagsCodegen"]


class DenseTableBatchedEmbeddingBagsCodegen(TrainedTables):
    """Tables of `(rows, dim)` in one flat parameter, `weights`, for any optimizer of torch's."""

    def __init__(
        self,
        embedding_specs: list[tuple[int, int]],
        feature_table_map: list[int] | None = None,
        weights_precision: SparseType = SparseType.FP32,
        pooling_mode: PoolingMode = PoolingMode.SUM,
        use_cpu: bool = False,
        output_dtype: SparseType = SparseType.FP32,
        use_mtia: bool = False,
    ) -> None:
        if use_mtia:
            check_location(EmbeddingLocation.MTIA)
        device = torch.device("cpu" if use_cpu else f"cuda:{torch.cuda.current_device()}")
        dtypes = weights_precision, output_dtype
        super().__init__(embedding_specs, feature_table_map, pooling_mode, *dtypes, device)
        self.embedding_specs, self.use_cpu, self.use_mtia = embedding_specs, use_cpu, use_mtia
        self._make_store()
        starts = variable_batches.running_sums([rows * dim for rows, dim in self._shapes])
        self.weights_physical_offsets = starts
        weights = torch.empty(starts[-1], dtype=weights_precision.as_dtype(), device=device)
        self.weights = nn.Parameter(prefer_huge_pages(weights).normal_())
        self.add_buffer("weights_offsets", [starts[table] for table in self.feature_table_map])
        self._adopt()

    def forward(
        self,
        indices: Tensor,
        offsets: Tensor,
        per_sample_weights: Tensor | None = None,
        feature_requires_grad: Tensor | None = None,
        batch_size_per_feature_per_rank: list[list[int]] | None = None,
    ) -> Tensor:
        """Looks up a batch, whose bags are ordered by feature and then by sample."""
        sizes = batch_size_per_feature_per_rank
        return self._look_up(indices, offsets, per_sample_weights, feature_requires_grad, sizes)

    @in_python
    def _look_up(
        self,
        indices: Tensor,
        offsets: Tensor,
        samples: Tensor | None,
        feature_requires_grad: Tensor | None,
        sizes: list[list[int]] | None,
    ) -> Tensor:
        offsets, totals, by_rank = as_offsets(offsets, indices), None, None
        if is_eager := may_skip_dispatcher(indices):
            indices, offsets, samples = as_unchecked(indices, offsets, samples)
        if sizes is not None:
            totals = variable_batches.feature_totals(sizes, self.pooling_mode, offsets)
            by_rank = variable_batches.rank_sizes(sizes, len(self._feature_dims))
        if samples is not None:
            samples = self._sample_weights(samples, feature_requires_grad, offsets, totals)
        weights, store, scalars = self._current_weights(is_eager), self._store, self._scalars
        inputs = Inputs(
            *(indices, offsets, samples, by_rank, store.text, store.handle, weights, True),
            *((), [scalars.fixed], scalars.updates, scalars.seed),
        )
        try:
            output = operators.lookup(store, None, inputs)
        except InputError:
            if not (is_eager and backend_of(weights) is CPU):
                raise
            output = self._look_up_without_strays(None, inputs)
        return output

    def _make_store(self) -> None:
        sizes = tuple((rows, rows) for rows, _ in self._shapes)
        self._store = Store(
            self._make_plan(), sizes, Names({"weights": "weights"}, {}, "D_offsets")
        )

    def _upgrade(self) -> None:
        self._take_state_of_version_1()
        self._make_store()
