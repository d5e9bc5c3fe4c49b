"""One declaration gives an operator its schema, its checks, its kernel and its fake kernel."""

from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch.library import Library

from fbgemm_jit.ops.gradients import Gradient, autograd_kernel

Function = TypeVar("Function", bound=Callable[..., Any])

# An operator lasts as long as its library.
_libraries = [Library("fbgemm_jit", "FRAGMENT")]
_registrations: list[Callable[[Library], str]] = []
# Each public operator's function, whose docstring describes it.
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
    One whose name starts with _ serves only the others.
    """

    def declare(function: Function) -> Function:
        def register(library: Library) -> str:
            name: str = library.define(schema, tags=tags)
            if composite:
                library.impl(name, function, "CompositeImplicitAutograd")
            else:
                library.impl(name, function, "CompositeExplicitAutograd")
                torch.library.register_fake(f"{library.ns}::{name}", fake or function, lib=library)
            if gradient:
                kernel = autograd_kernel(library.ns, name, function, gradient)
                library.impl(name, kernel, "Autograd", with_keyset=True)
            return name

        name = register(_libraries[0])
        if not name.startswith("_"):
            declared[name] = function
            _registrations.append(register)
        return function

    return declare


def register_all(namespace: str) -> None:
    """Gives every public operator a second name, at no cost to a call."""
    _libraries.append(Library(namespace, "FRAGMENT"))
    for register in _registrations:
        register(_libraries[-1])
