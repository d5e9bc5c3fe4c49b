"""The builds of the embedding kernels. Row counts, batch sizes and hyperparameters play no part."""

import dataclasses
from typing import Literal, NamedTuple

import torch

from fbgemm_jit import jit

Pass = Literal["lookup", "sample_gradient", "update", "remap"]


class Usage(NamedTuple):
    """What a call adds to its tables' layout in the choice of a kernel."""

    kind: Pass
    dtype: torch.dtype
    ids: torch.dtype
    weighted: bool
    training: bool

    @property
    def ids_name(self) -> str:
        return "int64" if self.ids == torch.int64 else "int32"


@dataclasses.dataclass(frozen=True)
class _Embedding(jit.Variant):
    template = "embedding"
    optimizer: str = dataclasses.field(compare=False)
    rule: str = dataclasses.field(repr=False)
    weights: str
    output: str
    pooling: str
    # On the CPU, of every row; on CUDA, a bound on them. 0 stands for any.
    width: int
    # On CUDA, the columns that a thread moves at once.
    pack: int
    # Whether some table is in host memory, in a cache or in a file.
    placed: bool = dataclasses.field(default=False, kw_only=True)


@dataclasses.dataclass(frozen=True)
class Lookup(_Embedding):
    kernel = "lookup"
    ids: str
    weighted: bool
    # On CUDA, whether other kernels write parts of the same output.
    mixed: bool = False


@dataclasses.dataclass(frozen=True)
class SampleGradient(_Embedding):
    kernel = "sample_gradient"


@dataclasses.dataclass(frozen=True)
class Update(_Embedding):
    kernel = "update"
    weighted: bool
    stochastic_rounding: bool
    gradient: Literal["dense", "sparse"] | None


@dataclasses.dataclass(frozen=True)
class Remap(jit.Variant):
    template = kernel = "remap"
    entries: str
    hashed: bool
