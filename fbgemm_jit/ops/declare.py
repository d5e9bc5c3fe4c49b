"""One declaration gives an operator its schema, its checks, its kernel and its fake kernel."""

import functools
from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch.library import Library

from fbgemm_jit.ops.gradients import Gradient, autograd_kernel
from fbgemm_jit.ops.schema import signature

Function = TypeVar("Function", bound=Callable[..., Any])

if torch._C._jit_get_schemas_for_operator("fbgemm_jit::asynchronous_complete_cumsum"):
    raise ImportError(
        "this process has opened a library from export_library, whose operators have the package's "
        "names; import fbgemm_jit before that, and the package serves in the library's place"
    )
# An operator lasts as long as its library.
own_library = Library("fbgemm_jit", "FRAGMENT")
_other_libraries: list[Library] = []
_registrations: list[Callable[[Library], str]] = []
# Each public operator's function, whose docstring describes it.
declared: dict[str, Callable[..., Any]] = {}


def define(
    schema: str,
    kernel: Callable[..., Any],
    fake: Callable[..., Any],
    library: Library = own_library,
    tags: tuple[torch.Tag, ...] = (),
) -> str:
    """Registers an operator for all devices, and gives its name. It is not listed in `fj.ops`."""
    name: str = library.define(schema, tags=tags)
    library.impl(name, kernel, "CompositeExplicitAutograd")
    # Not a Meta kernel, with which fake tensors would refuse a GPU's operands in the host's memory.
    qualified = f"{library.ns}::{name}"
    try:
        # `register_fake` also reads its caller's source, which was a third of our import.
        registry: Any = torch._library.simple_registry.singleton
        registry.find(qualified).fake_impl.register(fake, __file__, library)
    except (AttributeError, TypeError):  # in a torch whose private registry differs
        torch.library.register_fake(qualified, fake, lib=library)
    return name


def operator(
    name: str,
    fake: Callable[..., Any] | None = None,
    *,
    gradient: Gradient | None = None,
    composite: bool = False,
    tags: tuple[torch.Tag, ...] = (),
) -> Callable[[Function], Function]:
    """Registers the decorated function as an operator.

    The function's signature is the schema, unless `name` is a whole one.

    The function then needs that schema's defaults: torch leaves out arguments that equal them. It
    is its own fake kernel, unless it reads a tensor's contents other than by `read_size`. Tracers
    look inside a `composite` operator, as they must if its result is one of its arguments. If that
    has a keyword-only `ops`, it is given the namespace in which it was called, so that they find
    FBGEMM's names there. An operator whose name starts with _ serves only the others.
    """

    def declare(function: Function) -> Function:
        schema = name if "(" in name else name + signature(function)

        def register(library: Library) -> str:
            if composite:
                defined: str = library.define(schema, tags=tags)
                library.impl(defined, _within(library.ns, function), "CompositeImplicitAutograd")
            else:
                defined = define(schema, function, fake or function, library, tags)
            if gradient:
                kernel = autograd_kernel(library.ns, defined, function, gradient)
                library.impl(defined, kernel, "Autograd", with_keyset=True)
            return defined

        defined = register(own_library)
        if not defined.startswith("_"):
            declared[defined] = function
            _registrations.append(register)
        return function

    return declare


def no_result(*_: object) -> None:
    """Does nothing, as the fake kernel of an operator that has no result."""


def _within(namespace: str, function: Callable[..., Any]) -> Callable[..., Any]:
    """Gives a function the operators of this namespace, if it has a parameter `ops`."""
    if "ops" not in function.__annotations__:
        return function
    return functools.partial(function, ops=getattr(torch.ops, namespace))


def register_all(namespace: str) -> None:
    """Gives every public operator a second name, at no cost to a call."""
    _other_libraries.append(Library(namespace, "FRAGMENT"))
    for register in _registrations:
        register(_other_libraries[-1])
