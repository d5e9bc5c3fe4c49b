"""Random batches, and the lookup in plain float64 torch."""

import dataclasses

import torch


@dataclasses.dataclass
class Batch:
    """Lives on the CPU. `ids[f]` and `lengths[f]` belong to feature f."""

    ids: list[torch.Tensor]
    lengths: list[torch.Tensor]
    per_sample_weights: torch.Tensor | None = None

    @property
    def indices(self):
        return torch.cat(self.ids)

    @property
    def offsets(self):
        return torch.cat([torch.zeros(1, dtype=torch.int64), torch.cat(self.lengths).cumsum(0)])

    @property
    def batch_sizes(self):
        """None if all features have the same."""
        sizes = [len(lengths) for lengths in self.lengths]
        return sizes if len(set(sizes)) > 1 else None

    def feed(self, tables):
        device = tables.weights.device
        weights = self.per_sample_weights
        return tables(
            self.indices.to(device),
            self.offsets.to(device),
            None if weights is None else weights.to(device),
            batch_sizes=self.batch_sizes,
        )


def random_batch(rows, bags, max_length=4, weighted=False):
    """`rows` has an entry for each feature, and `bags` one for all or one for each."""
    bags = [bags] * len(rows) if isinstance(bags, int) else bags
    lengths = [torch.randint(max_length + 1, (count,)) for count in bags]
    ids = [torch.randint(n, (int(each.sum()),)) for n, each in zip(rows, lengths, strict=True)]
    weights = torch.randn(sum(map(len, ids))) if weighted else None
    return Batch(ids, lengths, weights)


def reference_lookup(weights, batch, pooling="sum"):
    """`weights[f]` is feature f's table. Differentiable in those and in per-sample weights."""
    rows = [table.double()[ids] for table, ids in zip(weights, batch.ids, strict=True)]
    if pooling == "none":
        return torch.cat(rows)
    if batch.per_sample_weights is not None:
        factors = batch.per_sample_weights.double().split([len(ids) for ids in batch.ids])
        rows = [found * factor[:, None] for found, factor in zip(rows, factors, strict=True)]
    blocks = []
    for found, lengths in zip(rows, batch.lengths, strict=True):
        bags = torch.repeat_interleave(lengths)
        pooled = found.new_zeros(len(lengths), found.shape[1]).index_add(0, bags, found)
        blocks.append(pooled / lengths.clamp(min=1)[:, None] if pooling == "mean" else pooled)
    if batch.batch_sizes is None:
        return torch.cat(blocks, dim=1)
    return torch.cat([block.flatten() for block in blocks])


def rows_of(tables):
    """A float64 copy of each table, on the CPU."""
    return [
        tables.table_weights(i).to("cpu", torch.float64, copy=True)
        for i in range(len(tables.tables))
    ]
