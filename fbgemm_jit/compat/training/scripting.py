"""Lets `torch.jit.script` take the training modules, whose work stays in Python.

TorchScript calls such a method on a stand-in that has only the attributes which it could convert.
One of those is a tensor that leads back to the module. Like FBGEMM's, the result cannot be saved.
"""

import functools
from collections.abc import Callable
from typing import Any, TypeVar, cast

import torch

from fbgemm_jit.embedding.store import tensor_of
from fbgemm_jit.errors import InputError

LINK = "_script_link"
Method = TypeVar("Method", bound=Callable[..., Any])


def link(module: Any) -> None:
    """Gives a module a tensor by which its scripted copy can find it again."""
    # torch keeps a tensor's Python attributes for as long as anything holds the tensor.
    module.__dict__[LINK] = tensor = torch.empty(0, device="cpu")
    vars(tensor)["module"] = module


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
    module: Any = getattr(getattr(scripted, LINK), "module", None)
    names = module and module._store.names
    if module is None or any(
        getattr(scripted, name) is not tensor_of(module, name)
        for name in (names.watched, *names.device.values(), *names.host.values())
    ):
        raise InputError(
            "these scripted tables have been copied, or they or the module that they came from "
            "have been given other tensors; copy, move or cast the module, and then script it"
        )
    return module
