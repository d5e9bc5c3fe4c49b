"""Has `AveragedModel` average the rows, and copy a module's other tensors whole."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from fbgemm_jit.embedding import row_values
from fbgemm_jit.embedding.store import tensor_of
from fbgemm_jit.errors import InputError
from fbgemm_jit.optim import evaluate


def update_parameters(original: Callable[..., None], averaged: Any, model: nn.Module) -> None:
    """Wraps `AveragedModel.update_parameters`."""
    pairs = list(zip(_trained_tables(averaged.module), _trained_tables(model), strict=True))
    with contextlib.ExitStack() as stack:
        for target, source in pairs:
            stack.enter_context(_with_rows_as_parameters(target, is_average=True))
            stack.enter_context(_with_rows_as_parameters(source, is_average=False))
        original(averaged, model)
    with torch.no_grad():
        for target, source in pairs:
            names = {*target._buffers, *target._store.names.host.values()} - {*_row_names(target)}
            for name in names:
                tensor_of(target, name).copy_(tensor_of(source, name))
            _owe_nothing(target)


def _trained_tables(model: nn.Module) -> list[Any]:
    return [module for module in model.modules() if getattr(module, "_is_averaged_by_rows", False)]


def _row_names(module: Any) -> list[str]:
    """Names the module's tensors of rows: that on the device, and any in the host's memory."""
    names = module._store.names
    return [group["weights"] for group in (names.device, names.host) if group]


@contextlib.contextmanager
def _with_rows_as_parameters(module: Any, is_average: bool) -> Iterator[None]:
    """Shows torch the rows as the module's only tensors, with any decay that they owe."""
    store, state = module._store, module.__dict__
    if store.plan.has_files or store.keyed or store.weights(module).itemsize == 1:
        raise InputError("AveragedModel cannot average 8-bit rows, or tables in files or with keys")
    store.flush_cache(module, empties=True)
    rows = {name: tensor_of(module, name) for name in _row_names(module)}
    if row_values.is_scaled(module):
        rows = rows if is_average else {name: tensor.clone() for name, tensor in rows.items()}
        for table, scale in _with_scales(module, rows):
            table.mul_(scale)
    before = {name: state[name] for name in ("_parameters", "_buffers")}
    state.update(_parameters=rows, _buffers={})
    try:
        yield
    finally:
        state.update(before)


def _owe_nothing(average: Any) -> None:
    """Has lookups read the averaged rows as they are: as if each had just been updated."""
    if row_values.is_scaled(average):
        for name in evaluate.steps_of_lookup_scale(average._store.plan.rule):
            tensor_of(average, f"state_{name}").copy_(evaluate.write_step(int(average.step)))
        rows = {name: tensor_of(average, name) for name in _row_names(average)}
        for table, scale in _with_scales(average, rows):
            table.div_(scale.where(scale != 0, 1))


def _with_scales(module: Any, rows: dict[str, Tensor]) -> Iterator[tuple[Tensor, Tensor]]:
    """Divides all tables in `rows` into parts, and gives each with its factors of decay."""
    store = module._store
    for t, part in enumerate(store.layout(store.weights(module).dtype).parts["weights"]):
        table = part.of(rows[getattr(store.names, part.region)["weights"]])
        yield from row_values.with_scales(module, t, table)
