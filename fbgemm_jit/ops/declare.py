"""One declaration gives an operator its schema, its checks, its kernel and its fake kernel."""

from collections.abc import Callable
from typing import Any, TypeVar

import torch

from fbgemm_jit.ops.gradients import Gradient, autograd_kernel

Function = TypeVar("Function", bound=Callable[..., Any])

_library = torch.library.Library("fbgemm_jit", "FRAGMENT")
# Each operator's function, whose docstring describes it.
declared: dict[str, Callable[..., Any]] = {}


def operator(
    schema: str,
    fake: Callable[..., Any] | None = None,
    *,
    gradient: Gradient | None = None,
    composite: bool = False,
    tags: tuple[torch.Tag, ...] = (),
) -> Callable[[Function], Function]:
    """The function needs the schema's defaults: torch leaves out arguments that equal them.

    It is its own fake kernel, unless it reads a tensor's contents other than by `read_size`.
    Tracers look inside a `composite` operator, as they must if its result is one of its arguments.
    """

    def declare(function: Function) -> Function:
        name = _library.define(schema, tags=tags)
        if composite:
            _library.impl(name, function, "CompositeImplicitAutograd")
        else:
            _library.impl(name, function, "CompositeExplicitAutograd")
            torch.library.register_fake(f"fbgemm_jit::{name}", fake or function, lib=_library)
        if gradient:
            kernel = autograd_kernel(name, function, gradient)
            _library.impl(name, kernel, "Autograd", with_keyset=True)
        declared[name] = function
        return function

    return declare
