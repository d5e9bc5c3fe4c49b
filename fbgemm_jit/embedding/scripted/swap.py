"""Puts scriptable modules in the place of a model's native ones, while TorchScript compiles it.

torch would do that with whatever `__prepare_scriptable__` gives, but never puts the old ones back.
"""

import contextlib
import copy
import functools
from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch import nn

from fbgemm_jit.embedding.scripted.tables import scriptable
from fbgemm_jit.embedding.store import Store
from fbgemm_jit.embedding.updates import wrap_method

Module = TypeVar("Module", bound=nn.Module)


def prepare(module: Module) -> Module:
    """Hooks into `torch.jit.script`, as a native module's `__prepare_scriptable__`.

    A program that scripts none is left alone.
    """
    _wrap_torch()
    return module


@functools.cache
def _wrap_torch() -> None:
    """Has TorchScript swap native modules from now on. It acts only once."""
    recursive: Any = torch.jit._recursive
    wrap_method(recursive, "create_script_module", _create_swapped)


def _is_native(module: nn.Module | None) -> bool:
    return getattr(type(module), "__prepare_scriptable__", None) is prepare


def _create_swapped(
    create: Callable[..., Any], model: nn.Module, *args: Any, **options: Any
) -> Any:
    """Wraps how TorchScript compiles a model, to give it the scriptable modules meanwhile."""
    natives: list[Any] = [module for module in model.modules() if _is_native(module)]
    if not natives or options.get("is_tracing"):
        return create(model, *args, **options)
    twins = {module: scriptable(module, is_root=module is model) for module in natives}
    with contextlib.ExitStack() as swapped:
        for children in [parent._modules for parent in model.modules()]:
            for name, child in children.items():
                if _is_native(child):
                    swapped.callback(children.__setitem__, name, child)
                    children[name] = twins[child]
        scripted = create(twins.get(model, model), *args, **options)
    # They decide when updates are made, and so have to live as long.
    vars(scripted)["_native_modules"] = natives
    if any(module._store.plan.serves_keys for module in natives):
        for method in ("save", "save_to_buffer"):
            vars(scripted)[method] = functools.partial(_save, scripted._c, method)
    return scripted


def _save(script: Any, method: str, *args: Any, **options: Any) -> Any:
    """Saves a script with the tensors that its keyed tables have now, which its calls also use."""
    current = torch.jit._recursive.wrap_cpp_module(_with_latest_rows(script))
    return getattr(current, method)(*args, **options)


def _with_latest_rows(script: Any) -> Any:
    """Makes a shallow copy, since other threads may be calling the script itself."""
    current = copy.copy(script)
    for name, child in torch._C.ModuleDict(script).items():
        current.setattr(name, _with_latest_rows(child))
    if script._has_method("_look_up") and script.hasattr("files"):
        store = Store.of(script.getattr("handle"), script.getattr("text"))
        current.setattr("files", store.successors.latest(script.getattr("files")))
    return current
