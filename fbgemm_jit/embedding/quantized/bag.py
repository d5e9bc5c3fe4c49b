"""What takes the place of an `nn.Embedding` or an `nn.EmbeddingBag` in a quantized model."""

import dataclasses
from typing import Any, Optional

import torch
from torch import Tensor, nn

from fbgemm_jit.embedding.quantized.module import QuantizedTableBatchedEmbedding
from fbgemm_jit.embedding.torch_calls import look_up_each, read_bags


class _OneTable(nn.Module):
    """The base of the modules that stand for one of torch's. `tables` holds its table."""

    __jit_unused_properties__ = ["weight"]  # noqa: RUF012

    def __init__(self, tables: QuantizedTableBatchedEmbedding, like: Any) -> None:
        super().__init__()
        self.tables, self.padding_idx = tables, like.padding_idx
        self.num_embeddings, self.embedding_dim = tables.tables[0].rows, tables.tables[0].dim

    @property
    def weight(self) -> Tensor:
        """A copy of the rows, which is decoded at each use, for a model that reads them itself."""
        tables = self.tables
        return tables.table_values(0).to(tables._store.plan.kernel_output(torch.uint8))


class QuantizedEmbedding(_OneTable):
    """A quantized table that is called as `nn.Embedding` is."""

    def forward(self, input: Tensor) -> Tensor:
        """Looks up each id, as `nn.Embedding` does."""
        if torch.jit.is_scripting():  # type: ignore[attr-defined]
            rows: Tensor = self.tables(input.reshape(-1))
            return rows.view(input.shape + rows.shape[1:])
        return _look_up_each(self.tables, input)


class QuantizedEmbeddingBag(_OneTable):
    """A quantized table that is called as `nn.EmbeddingBag` is."""

    def __init__(self, tables: QuantizedTableBatchedEmbedding, like: nn.EmbeddingBag) -> None:
        super().__init__(tables, like)
        self.mode = like.mode
        self.include_last_offset = like.include_last_offset

    # Older releases of torch.fx cannot pickle a trace whose signature has `Tensor | None`.
    def forward(
        self,
        input: Tensor,
        offsets: Optional[Tensor] = None,  # noqa: UP045
        per_sample_weights: Optional[Tensor] = None,  # noqa: UP045
    ) -> Tensor:
        """Pools each bag, as `nn.EmbeddingBag` does."""
        if torch.jit.is_scripting():  # type: ignore[attr-defined]
            batch = read_bags(input, offsets, per_sample_weights, self.include_last_offset)
            return self.tables(*batch)  # type: ignore[no-any-return]
        output: Tensor = _look_up_bags(
            self.tables, input, offsets, per_sample_weights, self.include_last_offset
        )
        return output

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        if self.padding_idx is not None and "tables" in self._modules:
            _give_padding(self.tables, self.padding_idx, self.mode)


def _give_padding(tables: QuantizedTableBatchedEmbedding, padding_idx: int, mode: str) -> None:
    """Moves the padding and the pooling of a pickle of release 0.1 into its table."""
    store = tables._store
    if not store.plan.has_padding:
        table = dataclasses.replace(tables.tables[0], padding_idx=padding_idx)
        tables._tables = (table,)
        store.use(store.replan(tables=(table._to_plan()[0],), pooling=mode))
        tables._adopt()


# A symbolic trace records the call, since its proxies have no shapes to branch on.
@torch.fx.wrap
def _look_up_bags(
    tables: QuantizedTableBatchedEmbedding,
    input: Tensor,
    offsets: Tensor | None,
    per_sample_weights: Tensor | None,
    include_last_offset: bool,
    uncounted_id: int | None = None,
) -> Tensor:
    if uncounted_id is not None:  # from a trace that the first release has pickled
        _give_padding(tables, uncounted_id, "mean")
    output: Tensor = tables(*read_bags(input, offsets, per_sample_weights, include_last_offset))
    return output


@torch.fx.wrap
def _look_up_each(tables: QuantizedTableBatchedEmbedding, input: Tensor) -> Tensor:
    return look_up_each(tables, input)
