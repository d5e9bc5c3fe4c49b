"""Puts scriptable modules in the place of a model's native ones, while TorchScript compiles it.

torch would do that with whatever `__prepare_scriptable__` gives, but never puts the old ones back.
"""

import contextlib
import functools
from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch import nn

from fbgemm_jit.embedding.scripted.tables import scriptable

Module = TypeVar("Module", bound=nn.Module)


def prepare(module: Module) -> Module:
    """Hooks into `torch.jit.script`, as a native module's `__prepare_scriptable__`.

    A program that scripts none is left alone.
    """
    _wrap_torch()
    return module


@functools.cache
def _wrap_torch() -> None:
    recursive: Any = torch.jit._recursive
    recursive.create_script_module = _swapping(recursive.create_script_module)


def _is_native(module: nn.Module | None) -> bool:
    return getattr(type(module), "__prepare_scriptable__", None) is prepare


def _swapping(create: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(create)
    def create_script_module(model: nn.Module, *args: Any, **options: Any) -> Any:
        natives = [module for module in model.modules() if _is_native(module)]
        if not natives or options.get("is_tracing"):
            return create(model, *args, **options)
        twins = {module: scriptable(module, is_root=module is model) for module in natives}
        with contextlib.ExitStack() as swapped:
            for children in [parent._modules for parent in model.modules()]:
                for name, child in children.items():
                    if _is_native(child):
                        swapped.callback(children.__setitem__, name, child)
                        children[name] = twins[child]  # type: ignore[index]
            scripted = create(twins.get(model, model), *args, **options)
        # They decide when updates are made, and so have to live as long.
        vars(scripted)["_native_modules"] = natives
        return scripted

    return create_script_module
