"""Reads what torch's own embedding modules are made of."""

from collections.abc import Iterable, Mapping
from typing import Any

from torch import Tensor, nn

from fbgemm_jit.embedding.table import Table
from fbgemm_jit.embedding.torch_modules import pooling_of, table_of
from fbgemm_jit.errors import InputError

Modules = Iterable[nn.Module] | Mapping[str, nn.Module] | nn.Module


def read_modules(modules: Modules) -> tuple[list[Table], list[Tensor], list[dict[str, Any]]]:
    """Gives each module's table, its rows, and the options that it implies."""
    if isinstance(modules, nn.Embedding | nn.EmbeddingBag):
        modules = [modules]
    named: list[tuple[str | None, nn.Module]]
    if isinstance(modules, Mapping | nn.ModuleDict):
        named = list(modules.items())
    elif isinstance(modules, Iterable):
        named = [(None, module) for module in modules]
    else:
        named = [(None, modules)]
    tables, rows, options = [], [], []
    owners: dict[Tensor, str] = {}
    for position, (name, module) in enumerate(named):
        owner = f"module {position if name is None else repr(name)}"
        if not isinstance(module, nn.Embedding | nn.EmbeddingBag):
            raise InputError(f"{owner} is a {type(module).__name__}, not an embedding of torch's")
        weight = module.weight
        if owners.setdefault(weight, owner) != owner:
            raise InputError(
                f"{owner} shares its rows with {owners[weight]}; pass them once, and name that "
                "table twice in `features`"
            )
        tables.append(table_of(module, weight, name))
        rows.append(weight.detach())
        options.append(
            {
                "pooling": pooling_of(module),
                "dtype": weight.dtype,
                "device": weight.device,
                "sparse": module.sparse,
                "requires_grad": weight.requires_grad,
            }
        )
    return tables, rows, options


def shared_options(implied: list[dict[str, Any]], given: dict[str, Any]) -> dict[str, Any]:
    """Gives the options that the caller gave, and the others where all modules agree on them."""
    options = dict(given)
    for name in implied[0].keys() - given.keys() if implied else ():
        values = {entry[name] for entry in implied}
        if len(values) > 1:
            listed = ", ".join(sorted(map(str, values)))
            raise InputError(f"the modules differ in {name} ({listed}), which the tables share")
        options[name] = values.pop()
    return options
