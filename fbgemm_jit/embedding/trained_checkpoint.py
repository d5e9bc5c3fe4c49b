"""Saves, checks and loads what a training module has beside its flat tensors.

That is its hyperparameters, step and seed, its keyed tables, and its ledger of deltas.
"""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor

from fbgemm_jit.embedding import limits
from fbgemm_jit.embedding.checkpoint import HOST
from fbgemm_jit.embedding.deltas.ledger import LEDGER_KEY
from fbgemm_jit.embedding.hyperparameters import PREFIX, check_by_key
from fbgemm_jit.embedding.keyed import entries as keyed_entries
from fbgemm_jit.embedding.store.loading import check_entries
from fbgemm_jit.embedding.store.tensors import is_plain
from fbgemm_jit.errors import InputError
from fbgemm_jit.runtime.memory import plain_address


def save(module: Any, destination: Any, prefix: str, keep_vars: bool) -> None:
    """Completes a `state_dict` that has the module's buffers and parameters."""
    if (ledger := module._ledger.entry()) is not None:
        destination[prefix + LEDGER_KEY] = ledger
    keyed_entries.save(module._store, destination, prefix)
    for key in () if keep_vars else (*module._parameters, *module._buffers):
        if is_plain(entry := destination.get(prefix + key)) and not entry.numel():
            destination[prefix + key] = _with_own_address(entry)


def read(
    module: Any,
    entries: dict[str, Any],
    prefix: str,
    assign: bool,
    read_tables: Callable[..., Callable[[], None]],
) -> Callable[[], None]:
    """Checks a checkpoint, as `StoredModule._read_checkpoint` and so `read_tables` do."""
    ours = {key: getattr(module, key) for key in module._number_keys if key in entries}
    given, store = dict(entries), module._store
    finish_tables = read_tables(entries, prefix, assign)
    scalars = ours | {"step": module.step, "seed": module.seed}
    check_entries(store, entries, prefix, scalars, assign=False, is_on_meta=True)
    numbers = _checked_numbers(module, given)
    entries.update(ours)
    ledger = entries.pop(LEDGER_KEY, None)
    finish_keyed = keyed_entries.read(store, module, entries, prefix, assign or bool(prefix))

    def finish() -> None:
        finish_tables()
        finish_keyed()
        for key, number in numbers.items():
            store.constants.write(module, key, number)
        module._ledger.load(module, ledger)

    return finish


def take_assigned(module: Any) -> None:
    """Checks and takes on the keyed tables and numbers that a loader has put in place by itself."""
    keyed_entries.take_assigned(module._store, module)
    numbers = _checked_numbers(module, module._buffers)
    for key in module._number_keys:  # which the loader may have cast
        module._buffers[key] = getattr(module, key).double()
    for key, number in numbers.items():
        module._store.constants.write(module, key, number)


def finish_unpickling(module: Any) -> None:
    """Takes on a pickle's ledger, and checks its numbers."""
    module._ledger.load(module, vars(module).pop(LEDGER_KEY, None))
    try:
        _checked_numbers(module, {k: module._buffers[k] for k in ("step", *module._number_keys)})
    except InputError:  # It opens, so that nothing is lost. Each use checks it again.
        module._store.watched = None


def check_scalar(module: Any, name: str, value: Any) -> None:
    """Checks the number in a tensor that is assigned as the step, the seed or a hyperparameter.

    Anything but a plain scalar is refused when it is used.
    """
    if is_plain(value) and value.numel() == 1 and plain_address(value):
        if name in ("step", "seed"):
            limits.check_counter(name, value)
        else:
            check_by_key(module, {name: value})


def _checked_numbers(module: Any, entries: Mapping[str, Any]) -> dict[str, float]:
    """Checks the optimizer's part of a checkpoint, and gives its hyperparameters by key."""
    store, plain = module._store, {k: v for k, v in entries.items() if is_plain(v)}
    for name in plain.keys() & {"step", "seed"}:
        limits.check_counter(name, plain[name])
    keys = {key.removeprefix(PREFIX): key for key in module._number_keys if key in plain}
    # Not from the buffers, which a loader may have replaced.
    own = {name: limits.as_read(store.constants.values[keys[name]]) for name in keys}
    saved = {name: plain[key] for name, key in keys.items()}
    states = {k: v for k, v in plain.items() if k.removeprefix(HOST) in module._state_keys}
    given = limits.before_any_cast(saved, own, states)
    numbers = check_by_key(module, {keys[name]: number for name, number in given.items()})
    limits.check_not_averaged(store.plan.rule, states)
    return numbers


def _with_own_address(empty: Tensor) -> Tensor:
    """Gives a like tensor that Accelerate saves. It takes all at address 0 for one and the same."""
    storage = torch.UntypedStorage(1, device=empty.device)[:0]
    return empty.new_empty(0).set_(storage, 0, empty.shape, empty.stride())
