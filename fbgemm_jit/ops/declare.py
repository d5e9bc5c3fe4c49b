"""One declaration gives an operator its schema, its checks, its kernel and its fake kernel."""

from collections.abc import Callable
from typing import Any, TypeVar

import torch

Function = TypeVar("Function", bound=Callable[..., Any])

_library = torch.library.Library("fbgemm_jit", "FRAGMENT")
# Each operator's function, whose docstring describes it.
declared: dict[str, Callable[..., Any]] = {}


def operator(
    schema: str,
    fake: Callable[..., Any] | None = None,
    *,
    composite: bool = False,
    tags: tuple[torch.Tag, ...] = (),
) -> Callable[[Function], Function]:
    """The function needs the schema's defaults: torch leaves out arguments that equal them.

    It is its own fake kernel, unless the shape of a result depends on the contents of a tensor.
    Tracers look inside a `composite` operator, as they must if its result is one of its arguments.
    """

    def declare(function: Function) -> Function:
        name = _library.define(schema, tags=tags)
        if composite:
            _library.impl(name, function, "CompositeImplicitAutograd")
        else:
            _library.impl(name, function, "CompositeExplicitAutograd")
            torch.library.register_fake(f"fbgemm_jit::{name}", fake or function, lib=_library)
        declared[name] = function
        return function

    return declare
