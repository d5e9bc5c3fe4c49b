"""Finds torch's embedding modules in a model, and reads their options."""

from collections.abc import Iterable
from typing import Any

from torch import Tensor, nn

from fbgemm_jit.embedding.store.plan import Pooling
from fbgemm_jit.embedding.table import Table, lookup_options
from fbgemm_jit.errors import InputError


def table_of(module: Any, weight: Tensor, name: str | None = None) -> Table:
    """Describes the table of one of torch's modules, whose rows are `weight`."""
    options = lookup_options(
        module, len(weight), "a module" if name is None else f"module {name!r}"
    )
    return Table(len(weight), weight.shape[1], name, **options)


def pooling_of(module: Any) -> Pooling:
    return module.mode if isinstance(module, nn.EmbeddingBag) else "none"  # type: ignore[return-value]


def choose_modules(
    model: nn.Module, paths: Iterable[str] | None, kinds: tuple[type[nn.Module], ...]
) -> dict[str, nn.Module]:
    """Gives the modules of these kinds that are at or under `paths`, each by its first path."""
    if not isinstance(model, nn.Module):
        raise InputError(f"model must be an nn.Module, not {type(model).__name__}")
    found = {path: module for path, module in model.named_modules() if isinstance(module, kinds)}
    if paths is None:
        return found
    by_path, chosen = dict(model.named_modules(remove_duplicate=False)), set[nn.Module]()
    for path in [paths] if isinstance(paths, str) or not isinstance(paths, Iterable) else paths:
        under = by_path[path].modules() if isinstance(path, str) and path in by_path else ()
        if not (inside := [module for module in under if isinstance(module, kinds)]):
            raise InputError(
                f"modules has {path!r:.100}, which is no path to any of {[*found]!r:.300}"
            )
        chosen.update(inside)
    return {path: module for path, module in found.items() if module in chosen}
