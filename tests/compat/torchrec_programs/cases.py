"""The sharded models and their data, in plain torch."""

from dataclasses import dataclass

import torch

RANKS, BATCH, STEPS, DIM = 2, 6, 4, 16
LR, LR_DECAY = 0.1, 0.75
ROWS = {"users": 23, "goods": 40, "tags": 9}
TABLE_OF = {"user": "users", "item": "goods", "tag": "tags", "history": "goods"}
SHARDINGS = "table_wise", "row_wise", "column_wise", "data_parallel"
# As float32, their halves are signalling NaNs, negative zeros and subnormals.
POOLED_INTEGERS = [2139095041, 2147483648, -(2**63), 0x7F800001_00000001]


@dataclass(frozen=True)
class Case:
    sharding: str  # "mixed" shards each table in another way
    optimizer: str = "sgd"
    sequences: bool = False
    weighted: bool = False
    mean: bool = False
    variable: bool = False
    collectives: str | None = None
    dense_kernel: bool = False
    # "plain" where the CPU wheel refuses the case or gets it wrong.
    oracle: str = "wheel"

    def sharding_of(self, table):
        mixed = dict(zip(ROWS, SHARDINGS, strict=False))
        return mixed[table] if self.sharding == "mixed" else self.sharding


CASES = {
    **{f"bags {way}": Case(way, "rowwise_adagrad") for way in SHARDINGS[:3]},
    "bags data_parallel": Case("data_parallel"),
    "bags mixed adagrad": Case("mixed", "adagrad"),
    "bags mixed adam": Case("mixed", "adam", oracle="plain"),
    "bags mixed mean": Case("mixed", mean=True),
    "bags mixed dense kernel": Case("mixed", dense_kernel=True),
    **{f"weighted {way}": Case(way, weighted=True) for way in SHARDINGS},
    **{f"sequences {way}": Case(way, sequences=True) for way in SHARDINGS[:3]},
    "sequences data_parallel": Case("data_parallel", sequences=True, oracle="plain"),
    "sequences mixed adam": Case("mixed", "adam", sequences=True, oracle="plain"),
    # Not row-wise, which gathers unequal sizes: gloo refuses that.
    "variable table_wise": Case("table_wise", "rowwise_adagrad", variable=True),
    "variable column_wise": Case("column_wise", variable=True),
    "variable weighted": Case("table_wise", variable=True, weighted=True),
    "variable adam": Case("table_wise", "adam", variable=True, oracle="plain"),
    "variable data_parallel": Case("data_parallel", variable=True, oracle="plain"),
    # Not bf16, which TorchRec replaces with fp16 on gloo.
    "collectives fp16": Case("mixed", collectives="fp16"),
    "collectives int8": Case("table_wise", collectives="int8"),
    "collectives mx4": Case("table_wise", collectives="mx4"),
    "collectives fp8": Case("table_wise", collectives="fp8", oracle="plain"),
    "collectives sequences": Case("row_wise", sequences=True, collectives="fp16"),
    "own optimizer bags": Case("mixed", "lion", oracle="plain"),
    "own optimizer sequences": Case("mixed", "lion", sequences=True, oracle="plain"),
}


@dataclass
class Feature:
    lengths: torch.Tensor
    ids: torch.Tensor
    weights: torch.Tensor
    bag_of_sample: torch.Tensor


def first_rows():
    generator = torch.Generator().manual_seed(0)
    return {table: torch.randn(rows, DIM, generator=generator) for table, rows in ROWS.items()}


def batch(step, rank=0, variable=False):
    generator = torch.Generator().manual_seed(1 + RANKS * step + rank)
    features = {}
    for position, (name, table) in enumerate(TABLE_OF.items()):
        bags = 1 + (position + 2 * rank + step) % BATCH if variable else BATCH
        lengths = torch.randint(5, (bags,), generator=generator)
        ids = torch.randint(ROWS[table], (int(lengths.sum()),), generator=generator)
        weights = torch.rand(len(ids), generator=generator)
        features[name] = Feature(lengths, ids, weights, torch.arange(BATCH) % bags)
    return features


def loss(outputs):
    """Each element has its own gradient, so one that reaches the wrong place shows."""
    return loss_of_vector(torch.cat([outputs[name].flatten() for name in TABLE_OF]))


def loss_of_vector(flat):
    return (flat - torch.arange(len(flat)).sin()).square().sum() / 8
