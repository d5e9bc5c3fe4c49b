"""Lets `torch.jit.script` take the training modules, whose work stays in Python.

TorchScript calls such a method on a stand-in that has only the attributes which it could convert.
One of those is a tensor that leads back to the module. Like FBGEMM's, the result cannot be saved.
"""

import copy
import functools
import types
from collections.abc import Callable
from typing import Any, TypeVar, cast

import torch

from fbgemm_jit.embedding.store import tensor_of
from fbgemm_jit.embedding.updates import wrap_method
from fbgemm_jit.errors import InputError

LINK = "_script_link"
Method = TypeVar("Method", bound=Callable[..., Any])


def link(module: Any) -> None:
    """Gives a module a tensor by which its scripted copy can find it again."""
    # torch keeps a tensor's Python attributes for as long as anything holds the tensor.
    module.__dict__[LINK] = tensor = torch.empty(0, device="cpu")
    vars(tensor)["module"] = module
    _wrap_copying()


def in_python(method: Method) -> Method:
    """Makes a method callable on the scripted module, and from TorchScript."""

    @functools.wraps(method)
    def call(self: Any, *args: Any, **kwargs: Any) -> Any:
        if not isinstance(self, torch.jit.ScriptModule):
            return method(self, *args, **kwargs)
        module = _original(self)
        mode, module.training = module.training, self.training
        try:
            return method(module, *args, **kwargs)
        finally:
            module.training = mode

    return cast(Method, torch.jit.ignore(call))


def _original(scripted: Any) -> Any:
    """Gives the module behind a scripted one, if the two still share their tensors."""
    module: Any = getattr(getattr(scripted, LINK), "module", None)
    names = module and module._store.names
    if module is None or any(
        getattr(scripted, name) is not tensor_of(module, name)
        for name in (names.watched, *names.device.values(), *names.host.values())
    ):
        raise InputError(
            "these scripted tables, or the module that they came from, have been given other "
            "tensors; move or cast the module, and then script it"
        )
    return module


@functools.cache
def _wrap_copying() -> None:
    wrap_method(torch.jit._script.RecursiveScriptModule, "__deepcopy__", _deep_copy)


def _deep_copy(original: Callable[..., Any], model: Any, memo: dict[int, Any] | None) -> Any:
    """Copies a scripted model, and gives each script of tables its module.

    torch itself copies only what TorchScript holds.
    """
    result = original(model, memo)
    copies = dict(result.named_modules(remove_duplicate=False))
    for path, source in model.named_modules(remove_duplicate=False):
        if hasattr(source, LINK):
            scripted, module = copies[path], copy.deepcopy(_original(source), memo)
            link(module)
            for name, value in (vars(module) | module._parameters | module._buffers).items():
                if isinstance(value, torch.Tensor) and hasattr(scripted, name):
                    setattr(scripted, name, value)
            for name, value in vars(source).items():
                if isinstance(value, types.MethodType):
                    vars(scripted)[name] = types.MethodType(value.__func__, scripted)
    return result
