"""Fused optimizers: the built-in ones, and what it takes to write your own."""

import importlib
from typing import TYPE_CHECKING, Any

from fbgemm_jit.optim.optimizer import Optimizer, State
from fbgemm_jit.optim.value import Value

if TYPE_CHECKING:
    from fbgemm_jit.optim.adagrad import (
        FTRL,
        Adagrad,
        ApproxRowwiseAdagrad,
        GlobalDecayRowwiseAdagrad,
        RowwiseAdagrad,
        RowwiseWeightedAdagrad,
    )
    from fbgemm_jit.optim.adam import (
        LAMB,
        Adadelta,
        Adam,
        PartialRowwiseAdam,
        PartialRowwiseLAMB,
        RMSprop,
        RowwiseRMSprop,
        RowwiseRMSpropAR,
    )
    from fbgemm_jit.optim.counter import CounterRowwiseAdagrad, CowClipRowwiseAdagrad
    from fbgemm_jit.optim.sgd import LARS, SGD, ApproxSGD

__all__ = [
    "FTRL",
    "LAMB",
    "LARS",
    "SGD",
    "Adadelta",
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
    "RMSprop",
    "RowwiseAdagrad",
    "RowwiseRMSprop",
    "RowwiseRMSpropAR",
    "RowwiseWeightedAdagrad",
    "State",
    "Value",
]


def __getattr__(name: str) -> Any:
    """Loads a built-in optimizer at first use.

    Making all their classes would be a seventh of the package's import.
    """
    for family in ("sgd", "adagrad", "adam", "counter") if name in __all__ else ():
        if found := getattr(importlib.import_module(f"{__name__}.{family}"), name, None):
            return globals().setdefault(name, found)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__
