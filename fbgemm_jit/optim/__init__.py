"""Fused optimizers: the built-in ones, and what it takes to write your own."""

from fbgemm_jit.optim.adagrad import (
    Adagrad,
    ApproxRowwiseAdagrad,
    GlobalDecayRowwiseAdagrad,
    RowwiseAdagrad,
    RowwiseWeightedAdagrad,
)
from fbgemm_jit.optim.adam import LAMB, Adam, PartialRowwiseAdam, PartialRowwiseLAMB
from fbgemm_jit.optim.counter import CounterRowwiseAdagrad, CowClipRowwiseAdagrad
from fbgemm_jit.optim.optimizer import Optimizer, State
from fbgemm_jit.optim.sgd import LARS, SGD, ApproxSGD
from fbgemm_jit.optim.value import Value

__all__ = [
    "LAMB",
    "LARS",
    "SGD",
    "Adagrad",
    "Adam",
    "ApproxRowwiseAdagrad",
    "ApproxSGD",
    "CounterRowwiseAdagrad",
    "CowClipRowwiseAdagrad",
    "GlobalDecayRowwiseAdagrad",
    "Optimizer",
    "PartialRowwiseAdam",
    "PartialRowwiseLAMB",
    "RowwiseAdagrad",
    "RowwiseWeightedAdagrad",
    "State",
    "Value",
]
