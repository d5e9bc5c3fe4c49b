"""The cases' tables and batches as TorchRec's objects."""

import torch
import torchrec

from tests.compat.torchrec_programs import cases

FUSED_OPTIMIZERS = {
    "sgd": torch.optim.SGD,
    "adagrad": torch.optim.Adagrad,
    "rowwise_adagrad": torchrec.optim.RowWiseAdagrad,
    "adam": torch.optim.Adam,
}


def configs(sequences=False, mean=False):
    tables = [
        {
            "name": table,
            "num_embeddings": rows,
            "embedding_dim": cases.DIM,
            "feature_names": [name for name in cases.TABLE_OF if cases.TABLE_OF[name] == table],
        }
        for table, rows in cases.ROWS.items()
    ]
    if sequences:
        return [torchrec.EmbeddingConfig(**table) for table in tables]
    pooling = torchrec.PoolingType.MEAN if mean else torchrec.PoolingType.SUM
    return [torchrec.EmbeddingBagConfig(**table, pooling=pooling) for table in tables]


def collection(device, sequences=False, weighted=False, mean=False):
    if sequences:
        return torchrec.EmbeddingCollection(configs(True), device=torch.device(device))
    return torchrec.EmbeddingBagCollection(configs(False, mean), weighted, torch.device(device))


def keyed(batch, weighted=False, variable=False):
    keys, features = list(batch), batch.values()
    sizes = {}
    if variable:
        sizes = {
            "stride_per_key_per_rank": [[len(feature.lengths)] for feature in features],
            "inverse_indices": (keys, torch.stack([each.bag_of_sample for each in features])),
        }
    return torchrec.KeyedJaggedTensor(
        keys=keys,
        values=torch.cat([feature.ids for feature in features]),
        lengths=torch.cat([feature.lengths for feature in features]),
        weights=torch.cat([feature.weights for feature in features]) if weighted else None,
        **sizes,
    )


class Lookup(torch.nn.Module):
    """Returns a tensor for each feature, from bags or from sequences."""

    def __init__(self, tables):
        super().__init__()
        self.tables = tables
        self.sequences = isinstance(tables, torchrec.EmbeddingCollection)

    def forward(self, features: torchrec.KeyedJaggedTensor):
        found = self.tables(features)
        return {
            name: found[name].values() if self.sequences else found[name] for name in cases.TABLE_OF
        }


def table_in(key):
    (table,) = set(key.split(".")) & set(cases.ROWS)
    return table
