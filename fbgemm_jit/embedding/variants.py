"""Chooses the kernel for a call. Row counts, batch sizes and hyperparameters play no part."""

import dataclasses
from typing import Literal

import torch

from fbgemm_jit import jit
from fbgemm_jit.embedding.plan import DTYPE_NAMES, Plan
from fbgemm_jit.optim.emit import emit
from fbgemm_jit.optim.rule import Node, Rule, Scope

Pass = Literal["lookup", "sample_gradient", "update"]

# With no optimizer, the "update" writes each row's gradient into a tensor of zeros.
_STORE_GRADIENT = Rule("", (), (Node("gradient", Scope.ELEMENT),), weight=0)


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


@dataclasses.dataclass(frozen=True)
class Lookup(_Embedding):
    kernel = "lookup"
    ids: str
    weighted: bool


@dataclasses.dataclass(frozen=True)
class SampleGradient(_Embedding):
    kernel = "sample_gradient"


@dataclasses.dataclass(frozen=True)
class Update(_Embedding):
    kernel = "update"
    weighted: bool
    stochastic_rounding: bool
    gradient: Literal["dense", "sparse"] | None


def choose_variant(
    plan: Plan,
    kind: Pass,
    dtype: torch.dtype,
    ids: torch.dtype,
    weighted: bool,
    training: bool,
    *,
    width: int,
    pack: int = 0,
) -> jit.Variant:
    rule = plan.rule
    if kind == "update":
        rule = rule or _STORE_GRADIENT
    elif not (training and rule and rule.lookup_scale is not None):
        rule = None
    common = (
        rule.name if rule else "",
        emit(rule) if rule else "",
        DTYPE_NAMES[dtype],
        plan.output_dtype or DTYPE_NAMES[dtype],
        plan.pooling,
        width,
        pack,
    )
    if kind == "lookup":
        return Lookup(*common, "int64" if ids == torch.int64 else "int32", weighted)
    if kind == "sample_gradient":
        return SampleGradient(*common)
    if plan.rule is None:
        return Update(*common, weighted, False, "sparse" if plan.sparse else "dense")
    return Update(*common, weighted, plan.stochastic_rounding and dtype != torch.float32, None)
