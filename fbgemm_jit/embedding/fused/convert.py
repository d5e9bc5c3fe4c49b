"""`fuse`, which changes a model's embedding modules in place."""

import zlib
from collections.abc import Iterable
from typing import Any, TypeVar

import torch
from torch import nn

from fbgemm_jit.embedding.fused.modules import Fused, fused_class
from fbgemm_jit.embedding.fused.table import FusedTable, check_weight
from fbgemm_jit.embedding.torch_modules import choose_modules, pooling_of, table_of
from fbgemm_jit.errors import InputError
from fbgemm_jit.optim import Optimizer

Model = TypeVar("Model", bound=nn.Module)


def fuse(
    model: Model,
    optimizer: Optimizer,
    modules: Iterable[str] | None = None,
    *,
    follow_schedule: bool = False,
    stochastic_rounding: bool = True,
    max_gradient: float | None = None,
) -> Model:
    """Gives each `nn.Embedding` and `nn.EmbeddingBag` of a model our kernels and a fused optimizer.

    It changes them in place, and returns the model. Their calls and their `weight` parameters stay.
    The `step()` of a torch optimizer that holds a weight then updates it by the fused rule.

    Args:
        optimizer: a fused optimizer from `fbgemm_jit.optim`, or your own.
        modules: the paths of those to fuse, or of modules that contain them, as in
            `named_modules`. By default, all that are not fused yet.
        follow_schedule: whether the rows' learning rate rises and falls with the torch optimizer's.
        stochastic_rounding: whether an update rounds 16-bit rows at random, without bias.
        max_gradient: clips each element of the gradient of each use to this magnitude.
    """
    if not isinstance(optimizer, Optimizer):
        given = f"the class {optimizer.__name__} itself" if isinstance(optimizer, type) else ""
        raise InputError(
            "optimizer must be a fused one, such as fbgemm_jit.optim.Adagrad(), not "
            f"{given or torch.typename(optimizer)}; torch's optimizer takes model.parameters() "
            "as before"
        )
    chosen = choose_modules(model, modules, (nn.Embedding, nn.EmbeddingBag))
    fresh = {path: module for path, module in chosen.items() if not isinstance(module, Fused)}
    if not fresh:
        raise InputError("there is no nn.Embedding or nn.EmbeddingBag that is not fused yet")
    options = {
        "follow_schedule": follow_schedule,
        "stochastic_rounding": stochastic_rounding,
        "max_gradient": max_gradient,
    }
    # Everything that can be refused comes before the first module changes.
    tables = {
        path: _make_tables(path, module, optimizer, options) for path, module in fresh.items()
    }
    for path, module in fresh.items():
        plain: Any = type(module)
        module.__class__, vars(module)["tables"] = fused_class(plain), tables[path]
        module._bind()  # type: ignore[operator]
    return model


def _make_tables(
    path: str, module: Any, optimizer: Optimizer, options: dict[str, Any]
) -> FusedTable:
    """Checks that a module can be fused, and makes its table without changing the module."""
    owner = f"module {path!r}" if path else "the module"
    check_weight(module._parameters.get("weight"), owner)
    if (shared := FusedTable.of(module.weight)) and shared._recipe != (optimizer, options):
        raise InputError(f"{owner} shares its weight with one that is fused with other arguments")
    if hasattr(module, "tables"):
        raise InputError(f"{owner} has an attribute `tables`, which a fused one needs for itself")
    # Not a draw from torch's generator, which would change the rest of a seeded run.
    seed = (torch.initial_seed() + zlib.crc32(repr(path).encode())) % 2**63
    table = table_of(module, module.weight, path or None)
    return FusedTable(table, pooling_of(module), optimizer, seed=seed, **options)
