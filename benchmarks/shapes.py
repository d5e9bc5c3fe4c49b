"""The cases that are measured, and their batches."""

import dataclasses
import itertools

import numpy as np
import torch
from torch import Tensor

_LEAST_ROWS = 100_000


@dataclasses.dataclass(frozen=True)
class Shape:
    name: str
    rows: int
    dims: tuple[int, ...]
    batch: int
    bag: int
    zipf: float | None = None
    # Whether lengths vary, geometrically, around `bag`.
    ragged: bool = False
    weighted: bool = False
    dtype: torch.dtype = torch.float32

    def gradient(self) -> Tensor:
        return torch.randn(self.batch, sum(self.dims))

    def with_width(self, dim: int) -> "Shape":
        """The same batches, on tables of about the same bytes but another width."""
        rows = max(self.rows * self.dims[0] // dim, min(self.rows, _LEAST_ROWS))
        return dataclasses.replace(self, name=f"width {dim}", rows=rows, dims=(dim,) * 4)


def of_widths(*dims: int) -> Shape:
    """Four tables of one width, or one of each of several, that no cache holds."""
    if len(dims) > 1:
        return Shape("widths " + ", ".join(map(str, dims)), 500_000, dims, 2048, 20)
    return Shape("", 1 << 25, (1,), 2048, 20).with_width(*dims)


LARGE = Shape("large", 1_000_000, (128,) * 8, 2048, 20)
SKEWED = dataclasses.replace(LARGE, name="skewed", zipf=1.15)
MAIN = (
    LARGE,
    SKEWED,
    Shape("one-hot", 200_000, (64,) * 26, 2048, 1),
    Shape("in cache", 10_000, (32,) * 8, 2048, 20),
    Shape("tiny", 10_000, (64,) * 4, 32, 5),
)
FURTHER = (
    Shape("ragged", 500_000, (64,) * 8, 2048, 20, ragged=True),
    Shape("mixed widths", 200_000, (4, 12, 20, 36, 64, 100, 172, 260), 2048, 20),
    Shape("one huge table", 20_000_000, (32,), 16384, 20),
    Shape("weighted", 500_000, (64,) * 8, 2048, 20, weighted=True),
    Shape("float16", 1_000_000, (128,) * 8, 2048, 20, dtype=torch.float16),
)
ODD_WIDTHS = 10, 24, 50, 100, 160, 300, 768


@dataclasses.dataclass(frozen=True)
class Batch:
    indices: Tensor
    offsets: Tensor
    weights: Tensor | None
    # Where each table's ids start, and then the end.
    bounds: list[int]

    def ids_by_table(self) -> tuple[Tensor, ...]:
        return self.indices.tensor_split(self.bounds[1:-1])

    def used_rows(self) -> list[Tensor]:
        return [ids.unique() for ids in self.ids_by_table()]


def make_batches(shape: Shape, count: int, device: str = "cpu") -> list[Batch]:
    random = np.random.default_rng(0)
    # Popular rows lie anywhere in the table, as hashed ids do.
    popularity = random.permutation(shape.rows if shape.zipf else 0)
    bags = len(shape.dims) * shape.batch
    batches = []
    for _ in range(count):
        lengths = np.full(bags, shape.bag)
        if shape.ragged:
            lengths = random.geometric(1 / (shape.bag + 1), bags) - 1
        offsets = [0, *itertools.accumulate(lengths.tolist())]
        if shape.zipf is None:
            ids = random.integers(shape.rows, size=offsets[-1])
        else:
            ids = popularity[(random.zipf(shape.zipf, offsets[-1]) - 1) % shape.rows]
        weights = torch.from_numpy(random.random(len(ids), np.float32)).to(device)
        batches.append(
            Batch(
                torch.from_numpy(ids).to(device),
                torch.tensor(offsets, device=device),
                weights if shape.weighted else None,
                offsets[:: shape.batch],
            )
        )
    return batches
